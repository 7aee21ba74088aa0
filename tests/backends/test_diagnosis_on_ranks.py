"""Gradient statistics, rollback and inspect, with two ranks against one."""

import json
from unittest.mock import patch

import pytest
import torch
from rank_models import assert_near, command, engines, final_weights, train_tagger
from toys import rows_of

from stoker import GradientStats
from stoker.runtime.run_folder import RunFolder
from stoker.tasks.text.model import TextModel

pytestmark = pytest.mark.slow


def train_with_statistics(backend, **options):
    return train_tagger(backend, callbacks=[GradientStats(2)], **options)["weights"]


def logged_figures(run):
    return {(row["step"], tag): value for row in rows_of(run) for tag, value in row.items() if "_block_" in tag}


@pytest.mark.parametrize("backend", engines("ddp", "fsdp", "accelerate", "zero2", "zero3"))
def test_gradient_statistics_are_those_of_one_process_even_across_a_resume(pair, backend, tmp_path):
    weights = train_with_statistics("auto", run_dir=tmp_path / "one")
    pair(train_with_statistics, backend, run_dir=tmp_path / "two", crash_at=3)
    assert_near(pair(train_with_statistics, backend, run_dir=tmp_path / "two")[0], weights)
    expected = logged_figures(tmp_path / "one")
    assert len(expected) == 3 * 2 * 3  # Steps, blocks and figures.
    assert logged_figures(tmp_path / "two") == pytest.approx(expected, abs=2e-5)


def train_with_planted_nan(*arguments):
    """The loss is NaN whenever a micro-batch has a window of one repeated character."""
    build = TextModel.build

    def poison(model, args, kwargs, output):
        ids = kwargs.get("input_ids", torch.zeros(0, 1))
        if model.training and (ids == ids[:, :1]).all(1).any():
            output.loss = output.loss * torch.nan

    def build_poisoned(self):
        model = build(self)
        model.register_forward_hook(poison, with_kwargs=True)
        return model

    with patch.object(TextModel, "build", build_poisoned):
        return command(*arguments)


@pytest.mark.parametrize("backend", engines("ddp", "fsdp"))
@pytest.mark.sweep
def test_rollback_passes_over_a_planted_nan_on_two_ranks_as_on_one(pair, pretrain, cli, backend, tmp_path):
    text = "the quick brown fox jumps over a lazy dog. " * 20
    (tmp_path / "planted.txt").write_text(text[:400] + "~" * 17 + text[:352])  # 48 windows; the 26th is planted.
    flags = [*pretrain, "--train-file", tmp_path / "planted.txt", "--val-fraction", 0, "--save-steps", 2]
    flags += ["--on-nonfinite", "rollback", "--keep-checkpoints", 0]
    train_with_planted_nan(*flags, "--output-dir", tmp_path / "one")
    pair(train_with_planted_nan, *flags, "--backend", backend, "--output-dir", tmp_path / "two")

    for run in (RunFolder(tmp_path / "one"), RunFolder(tmp_path / "two")):
        rollback, skip = run.events()
        assert (rollback["kind"], skip["kind"], rollback["from_step"]) == ("rollback", "skip", skip["step"])
        assert (run.summary()["status"], run.summary()["step"]) == ("finished", 6)
        found = json.loads(cli("inspect", run.path, "--step", skip["step"], "--json").out)
        assert "~" * 17 in [example["text"] for example in found["examples"]]
    assert_near(final_weights(tmp_path / "two"), final_weights(tmp_path / "one"))
