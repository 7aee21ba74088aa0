"""A run that an earlier release left unfinished ends as that release would have ended it.

scripts/store_unfinished_runs.py wrote the folders under unfinished/, and they are never edited. In each, start/ has
the runs and their data, and results/ has what the release itself made of them.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from stored_fits import FITS
from toys import assert_identical, rows_of

from stoker import Run

UNFINISHED = Path(__file__).with_name("unfinished")
ROUNDING = {"rel": 1e-4, "abs": 1e-5}
every_release = pytest.mark.parametrize("results", sorted(path.name for path in UNFINISHED.iterdir()), indirect=True)


@pytest.fixture
def results(request, tmp_path, monkeypatch):
    """Work in a copy of what one release left unfinished. Gives the folder of its results."""
    shutil.copytree(UNFINISHED / request.param / "start", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return UNFINISHED / request.param / "results"


def every_task(*, forks):
    """Each command whose result a release has recorded."""
    cases = [
        (path.parents[2].name, path.parent.name.removeprefix("fork-of-"))
        for path in sorted(UNFINISHED.glob("*/results/*/about.json"))
        if "command" in read(path) and path.parent.name.startswith("fork-of-") == forks
    ]
    return pytest.mark.parametrize(("results", "name"), cases, indirect=["results"])


def read(path):
    return json.loads(path.read_text())


def weights_in(folder):
    """An encoder's folder has a file for its head too."""
    files = {path.relative_to(folder).as_posix(): load_file(path) for path in folder.rglob("*.safetensors")}
    assert files
    return {f"{file}: {name}": weight for file, weights in files.items() for name, weight in weights.items()}


def effective(weights):
    """Softmax cancels a key's bias. Its gradient is only this processor's rounding, which Adam blows up."""
    return {name: weight for name, weight in weights.items() if not name.endswith(("key.bias", "k_proj.bias"))}


def events_of(run):
    events = map(json.loads, (run / "events.jsonl").read_text().splitlines())
    return [(event["kind"], event["step"]) for event in events]


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_holds(found, expected, where):
    """`found` has all that `expected` has, within rounding and but for timings and prose. It may have more."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if key not in ("time", "seconds", "data", "message") and not key.endswith("_per_sec"):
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
    torch.testing.assert_close(
        effective(weights_in(run / "final")), effective(weights_in(result)), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize(
    "with_flags",
    [pytest.param(True, id="the same command", marks=pytest.mark.sweep), pytest.param(False, id="no flags")],
)
@every_task(forks=False)
def test_a_task_continues_with_its_recipe_data_order_and_best_score(cli, results, name, with_flags):
    run = Path(name)
    about = read(results / name / "about.json")
    best = weights_in(run / "best")
    command = about["command"].split()
    if not with_flags:
        command = command[: 3 if "--fork" in command else 2] + re.findall(r"--reward=\S+", about["command"])

    outcome = cli(*command, "--output-dir", run)

    assert f"after step {about['cut']}" in outcome.err
    assert_ends_as(run, results / name)
    assert read(run / "summary.json")["best_evaluation"]["step"] < about["cut"]
    assert_identical(weights_in(run / "best"), best)


@every_release
@pytest.mark.parametrize("name", FITS)
def test_a_fit_continues_with_its_data_order_and_the_state_of_every_callback(results, name):
    returned = FITS[name](name)

    assert_holds(returned, read(results / name / "about.json")["returned"], "returned")
    assert_ends_as(Path(name), results / name)


@pytest.mark.sweep
@every_task(forks=True)
def test_a_fork_of_a_task_keeps_the_moments_and_leaves_the_parent_alone(cli, results, name):
    result = results / f"fork-of-{name}"
    parent = contents_of(Path(name))

    cli(*read(result / "about.json")["command"].split(), "--output-dir", "fork")

    assert_ends_as(Path("fork"), result)
    assert contents_of(Path(name)) == parent


@every_release
@pytest.mark.parametrize("name", FITS)
def test_a_fork_of_a_fit_keeps_the_moments_and_what_callbacks_hand_on(results, name):
    result = results / f"fork-of-{name}"

    returned = FITS[name](Run("fork", fork=name))

    assert_holds(returned, read(result / "about.json")["returned"], "returned")
    assert_ends_as(Path("fork"), result)
