"""A run that starts from trained weights shows how good they were."""

import json

import pytest
from toys import rows_of


def test_trained_weights_are_scored_at_step_0_and_never_become_the_best(cli, small, tmp_path):
    base = tmp_path / "base"
    tuned = tmp_path / "tuned"
    cli(*small, "--output-dir", base)
    ruinous = ["--lr", 3, "--max-steps", 4, "--eval-steps", 2, "--patience", 1, "--block-size", 16]
    cli("pretrain", small[2], "--pretrained-model", base, *ruinous, "--output-dir", tuned)
    before, after = (json.loads((run / "summary.json").read_text()) for run in (base, tuned))

    assert "first_evaluation" not in before
    assert after["first_evaluation"]["loss"] == pytest.approx(before["best_evaluation"]["loss"], rel=5e-3)
    assert (rows_of(tuned)[0]["step"], rows_of(tuned)[0]["eval/loss"]) == (0, after["first_evaluation"]["loss"])
    assert after["best_evaluation"]["loss"] > after["first_evaluation"]["loss"]
    assert after["step"] == 4
