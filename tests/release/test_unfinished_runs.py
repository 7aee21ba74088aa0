"""A run that an earlier release left unfinished ends as that release would have ended it.

scripts/store_unfinished_runs.py wrote the folders under unfinished/, and they are never edited. In each, start/ has
the runs and their data, and results/ has what the release itself made of them.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from stored_fits import FITS
from toys import assert_identical, rows_of

from stoker import Run

UNFINISHED = Path(__file__).with_name("unfinished")
TASKS = ["pretrain", "keywords", "classify"]
ROUNDING = {"rel": 1e-4, "abs": 1e-5}


@pytest.fixture(params=sorted(path.name for path in UNFINISHED.iterdir()))
def results(request, tmp_path, monkeypatch):
    """Work in a copy of what one release left unfinished. Gives the folder of its results."""
    shutil.copytree(UNFINISHED / request.param / "start", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return UNFINISHED / request.param / "results"


def read(path):
    return json.loads(path.read_text())


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def events_of(run):
    events = map(json.loads, (run / "events.jsonl").read_text().splitlines())
    return [(event["kind"], event["step"]) for event in events]


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_holds(found, expected, where):
    """`found` has all that `expected` has, within rounding and but for timings. A later release may log more."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if key not in ("time", "seconds") and not key.endswith("_per_sec"):
                assert key in found, f"{where} lacks {key}"
                assert_holds(found[key], value, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, value in enumerate(expected):
            assert_holds(found[index], value, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, **ROUNDING), where
    else:
        assert found == expected, where


def assert_ends_as(run, result):
    """Each step's loss is that of its own examples, so the same rows mean the same data order."""
    assert_holds(rows_of(run), rows_of(result), "metrics")
    assert_holds(read(run / "summary.json"), read(result / "summary.json"), "summary")
    kinds = {kind for kind, _ in events_of(result)}
    assert [event for event in events_of(run) if event[0] in kinds] == events_of(result)
    torch.testing.assert_close(weights_in(run / "final"), weights_in(result), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("with_flags", [True, False], ids=["the same command", "no flags"])
@pytest.mark.parametrize("name", [*TASKS, "pretrain-fork"])
def test_a_task_continues_with_its_recipe_data_order_and_best_score(cli, results, name, with_flags):
    run = Path(name)
    about = read(results / name / "about.json")
    best = weights_in(run / "best")
    command = about["command"].split()
    if not with_flags:
        command = command[:3] if "--fork" in command else command[:2]

    outcome = cli(*command, "--output-dir", run)

    assert f"after step {about['cut']}" in outcome.err
    assert_ends_as(run, results / name)
    assert read(run / "summary.json")["best_evaluation"]["step"] < about["cut"]
    assert_identical(weights_in(run / "best"), best)


@pytest.mark.parametrize("name", FITS)
def test_a_fit_continues_with_its_data_order_and_the_state_of_every_callback(results, name):
    returned = FITS[name](name)

    assert_holds(returned, read(results / name / "about.json")["returned"], "returned")
    assert_ends_as(Path(name), results / name)


@pytest.mark.parametrize("name", TASKS)
def test_a_fork_of_a_task_keeps_the_moments_and_leaves_the_parent_alone(cli, results, name):
    result = results / f"fork-of-{name}"
    parent = contents_of(Path(name))

    cli(*read(result / "about.json")["command"].split(), "--output-dir", "fork")

    assert_ends_as(Path("fork"), result)
    assert contents_of(Path(name)) == parent


@pytest.mark.parametrize("name", FITS)
def test_a_fork_of_a_fit_keeps_the_moments_and_what_callbacks_hand_on(results, name):
    result = results / f"fork-of-{name}"

    returned = FITS[name](Run("fork", fork=name))

    assert_holds(returned, read(result / "about.json")["returned"], "returned")
    assert_ends_as(Path("fork"), result)
