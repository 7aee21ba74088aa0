"""What each release stored still opens and resumes. The folders under stored/ are never edited."""

import json
import os
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file
from stored_fits import fit_with_frozen_weights
from torch.testing import assert_close
from toys import rows_of

from stoker import Trainer

STORED = {
    path.parent.name: json.loads(path.read_text()) for path in Path(__file__).parent.glob("stored/*/expected.json")
}
KINDS = [(release, kind) for release in sorted(STORED) for kind in STORED[release]]
every_kind = pytest.mark.parametrize(("expected", "kind"), KINDS, indirect=["expected"])
since_the_second_release = pytest.mark.parametrize("expected", sorted(STORED)[1:], indirect=True)


def logged(run, tag):
    return [row[tag] for row in rows_of(run) if row["step"]]


@every_kind
def test_a_stored_run_opens_and_resumes_to_the_same_losses(cli, expected, kind):
    run = Path(f"{kind}-run")
    assert json.loads(cli("inspect", run, "--json").out)["step"] == 3
    assert "after step 3" in cli(*expected[kind]["command"].split(), "--output-dir", run).err
    assert logged(run, "train/loss") == pytest.approx(expected[kind]["losses"], rel=1e-3)


@every_kind
def test_a_stored_run_keeps_its_totals_its_clock_and_its_scores(cli, expected, kind, monkeypatch):
    """These are the state of its callbacks. test_unfinished_runs.py has runs that end on an earlier best score."""
    run = Path(f"{kind}-run")
    before = json.loads((run / "summary.json").read_text())
    step = Trainer.step

    def step_and_terminate(trainer):
        step(trainer)
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Trainer, "step", step_and_terminate)
    cli(*expected[kind]["command"].split(), "--output-dir", run, "--eval-steps", 100, status=128 + signal.SIGTERM)

    after = json.loads((run / "summary.json").read_text())
    assert after["step"] == 4
    assert after["best_evaluation"] == before["best_evaluation"]
    assert after["last_evaluation"] == before["last_evaluation"]
    (total,) = (tag.removesuffix("_per_sec") for tag in rows_of(run)[-1] if tag.endswith("_per_sec"))
    for tag in ("time", total):
        values = logged(run, tag)
        assert values == sorted(set(values)), tag


@every_kind
def test_a_stored_model_scores_as_it_did(cli, expected, kind):
    data = expected[kind].get("scored_on", expected[kind]["command"].split()[1])
    scores = json.loads(cli("evaluate", f"{kind}-model", data, "--json", "--precision", "fp32").out)
    assert scores["loss"] == pytest.approx(expected[kind]["loss"], rel=1e-4)


@pytest.mark.sweep
@since_the_second_release
def test_a_finished_run_is_left_as_it_is_and_can_be_drawn_inspected_and_forked(cli, expected):
    for kind, about in expected.items():
        task, run = about["command"].split()[0], Path(f"{kind}-finished")
        assert "finished" in cli(task, "--output-dir", run).err
        assert logged(run, "train/loss") == about["losses"]
        assert json.loads(cli("inspect", run, "--step", 2, "--json").out)["examples"]
        cli("report", run)
        cli(task, "--fork", run, "--max-steps", 7, "--output-dir", f"{kind}-fork")
        assert rows_of(Path(f"{kind}-fork"))[-1]["step"] == 7


@since_the_second_release
def test_a_sharded_checkpoint_goes_on_in_one_process(cli, expected):
    cli("pretrain", "--fork", "sharded-run/checkpoint-3", "--output-dir", "fork")
    assert_close(
        *(load_file(f"{run}/final/model.safetensors") for run in ("fork", "sharded-run")), rtol=1e-3, atol=1e-4
    )


@since_the_second_release
@pytest.mark.parametrize("run", ["frozen-run", "frozen-finished"])
def test_a_fit_whose_frozen_weights_are_stored_once(expected, run):
    assert list(Path(run).glob("frozen-*.safetensors"))
    finished = load_file("frozen-finished/final/model.safetensors")
    assert_close(dict(fit_with_frozen_weights(run)), finished, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["pretrain-run/config.json", "corpus/meta.json"])
def test_a_format_from_the_future_is_refused(cli, expected, name):
    Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | {"format_version": 99}))
    refusal = cli(*expected["pretrain"]["command"].split(), "--output-dir", "pretrain-run", status=2)
    assert "Upgrade stoker" in refusal.err
