"""What each release stored still opens and resumes. The folders under stored/ are never edited."""

import json
import os
import signal
from pathlib import Path

import pytest
from toys import rows_of

from stoker import Trainer

KINDS = ["pretrain", "keywords", "classify"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_run_opens_and_resumes_to_the_same_losses(cli, expected, kind):
    run = Path(f"{kind}-run")
    assert json.loads(cli("inspect", run, "--json").out)["step"] == 3
    assert "after step 3" in cli(*expected[kind]["command"].split(), "--output-dir", run).err
    assert [row["train/loss"] for row in rows_of(run)] == pytest.approx(expected[kind]["losses"], rel=1e-3)


@pytest.mark.parametrize("kind", KINDS)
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
    for tag in ("time", "train/images" if kind == "classify" else "train/tokens"):
        values = [row[tag] for row in rows_of(run)]
        assert values == sorted(set(values)), tag


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_model_scores_as_it_did(cli, expected, kind):
    data = expected[kind]["command"].split()[1]
    scores = json.loads(cli("evaluate", f"{kind}-model", data, "--json", "--precision", "fp32").out)
    assert scores["loss"] == pytest.approx(expected[kind]["loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["pretrain-run/config.json", "corpus/meta.json"])
def test_a_format_from_the_future_is_refused(cli, expected, name):
    Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | {"format_version": 99}))
    refusal = cli(*expected["pretrain"]["command"].split(), "--output-dir", "pretrain-run", status=2)
    assert "Upgrade stoker" in refusal.err
