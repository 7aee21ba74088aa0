"""Which layer of settings wins, and the size of an update."""

from itertools import combinations

import pytest
import torch

from stoker.options import Layer
from stoker.runner.task import Workspace
from stoker.settings import TrainingSettings
from stoker.tasks.keywords import KeywordsSettings
from stoker.tasks.keywords.task import KeywordsTask


def resolve(flag=(), file=(), stored=None, recipe=()):
    settings = TrainingSettings.from_values(dict(flag)).with_layer(Layer.FILE, dict(file))
    return (settings if stored is None else settings.with_stored(stored)).suggest(**dict(recipe))


@pytest.mark.parametrize(("lower", "higher"), list(combinations(["recipe", "stored", "file", "flag"], 2)))
def test_the_higher_layer_wins_also_by_another_name(lower, higher):
    below = {"seed": 1, "max_steps": 7, "global_batch_size": 64, "batch_size": 4}
    above = {"seed": 2, "num_epochs": 3, "batch_size": 4, "gradient_accumulation": 2}
    settings = resolve(**{lower: below, higher: above})
    assert (settings.seed, settings.max_steps, settings.batch_plan(1).examples_per_update) == (2, -1, 8)


def test_a_runs_own_batch_flags_keep_its_update_on_other_ranks():
    stored = {"batch_size": 4, "gradient_accumulation": 2, "global_batch_size": 8}
    assert resolve({"batch_size": 4, "gradient_accumulation": 2}, stored=stored).batch_plan(2) == (8, 4, 1)


def test_a_batch_size_flag_only_splits_the_update_of_a_file():
    assert resolve({"batch_size": 4}, {"global_batch_size": 30}).batch_plan(2) == (30, 4, 4)


@pytest.mark.parametrize(
    ("flag", "on_one", "on_four"),
    [
        ({}, (32, 16, 2), (32, 8, 1)),
        ({"gradient_accumulation": 8}, (128, 16, 8), (128, 16, 2)),
        ({"batch_size": 16}, (32, 16, 2), (128, 16, 2)),
    ],
)
def test_ranks_share_a_recipe_s_batch_and_each_take_a_typed_one(flag, on_one, on_four):
    settings = resolve(flag, recipe={"batch_size": 16, "gradient_accumulation": 2})
    assert (settings.batch_plan(1), settings.batch_plan(4)) == (on_one, on_four)


def test_a_run_that_began_with_a_recipe_s_batch_on_each_rank_keeps_it():
    stored = {"batch_size": 16, "gradient_accumulation": 1, "global_batch_size": 32}
    assert resolve(stored=stored, recipe={"batch_size": 16}).batch_plan(2) == (32, 16, 1)


def test_the_keyword_recipe_counts_the_ranks_but_leaves_a_stored_run_its_epochs(write_rows, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"keywords": ["cat"], "text": f"cat {n}"} for n in range(600)])
    flags = {"train_file": str(rows), "tokenizer": "char", "val_fraction": 0, "batch_size": 4}
    new = KeywordsSettings.from_values(flags)

    def built(settings, ranks):
        return KeywordsTask(settings, Workspace(tmp_path / "data", torch.device("cpu"), ranks)).settings

    alone = built(new, 1)
    assert (alone.num_epochs, built(new, 2).num_epochs) == (4, 8)  # Both are 600 updates.
    assert built(new.with_stored(alone.values()), 2).num_epochs == 4
