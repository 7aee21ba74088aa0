"""What `stoker finetune` picks when it is not told: the learning rate, the length, and the size of an update."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.data.chat.dataset import ChatDataset
from stoker.data.chat.loading import ChatData
from stoker.data.chat.messages import sides
from stoker.models.huggingface.packing import Pack
from stoker.runner.device import Budget
from stoker.runner.memory import measures_memory
from stoker.runner.task import Workspace
from stoker.runtime.weights import count_parameters
from stoker.tasks.finetune import FinetuneSettings
from stoker.tasks.finetune.judging import are_labels
from stoker.tasks.finetune.scores import room_for
from stoker.tasks.text.pretrained import lora_learning_rate

FULL_TUNING_FACTOR = 0.1
DPO_FACTOR = 0.1

ROWS_PER_UPDATE = 16
SMALL_FILE = 500
TINY_FILE = 150
# Tokens in a forward pass whose memory is not measured. On a CPU more are no faster, and only take memory.
CPU_TOKENS = 2048
ACCELERATOR_TOKENS = 4096
# The validation rows that get a generated answer hold about this many target tokens.
GENERATED_TOKENS = 2000
# Of a time budget, for each evaluation. A generated token costs about the time of this many training FLOPs a weight.
GENERATING_SHARE = 0.03
GENERATING_FLOPS = 12


class Length(NamedTuple):
    fewest_updates: int
    most_epochs: int


def with_recipe(settings: FinetuneSettings, data: ChatData, meta_model: Any, workspace: Workspace) -> FinetuneSettings:
    """The settings with all that depends on the model and the data."""
    train = data.train
    per_update = _rows_per_update(len(train))
    settings = settings.suggest(
        block_size=data.block_size,
        learning_rate=_learning_rate(settings, meta_model, train.is_pairs),
        scheduler="warmuplinear",
        weight_decay=0.0,
        betas=(0.9, 0.999),
        max_scored=max(_scored_rows(val, meta_model, workspace.budget) for val in (data.val, data.earlier_val)),
        global_batch_size=per_update,
    )
    if not settings.is_given("batch_size"):
        most = settings.global_batch_size or per_update
        # A GPU is offered the whole update, which `MicroBatchFinder` then splits to fit its memory.
        is_measured = workspace.device.type != "cpu" and measures_memory(settings)
        settings = settings.suggest(batch_size=most if is_measured else rows_at_once(train, most, workspace.device))
    length = length_for(train)
    wanted = length.fewest_updates * settings.batch_plan(workspace.ranks).examples_per_update
    return settings.suggest(num_epochs=min(length.most_epochs, math.ceil(wanted / len(train))))


def length_for(examples: ChatDataset) -> Length:
    """Labels go on improving long after free text has been learnt by heart."""
    if examples.is_pairs:
        return Length(fewest_updates=100, most_epochs=3)
    if has_labels(examples):
        return Length(fewest_updates=500, most_epochs=8)
    return Length(fewest_updates=150, most_epochs=5)


def has_labels(examples: ChatDataset) -> bool:
    """Whether the answers come from a small set, as in classification."""
    answers = [sides(row)[0].messages[-1]["content"].strip() for row in examples.rows]
    return not examples.is_pairs and are_labels(answers)


def rows_at_once(examples: ChatDataset, most: int, device: torch.device) -> int:
    """How many rows, up to `most`, usually fit one forward pass once their common beginning is counted once."""
    budget = CPU_TOKENS if device.type == "cpu" else ACCELERATOR_TOKENS
    sample = np.random.default_rng(0).permutation(len(examples))[:256]
    rows = most
    while rows > 1:
        groups = np.array_split(sample, math.ceil(len(sample) / rows))
        sizes = [
            len(Pack([sequence.ids for index in group for sequence in examples.sequences(index)])) for group in groups
        ]
        if np.quantile(sizes, 0.9) <= budget:
            break
        rows = math.ceil(rows / 2)
    return rows


def _rows_per_update(rows: int) -> int:
    """A small file gets smaller updates, of a size that does not end each epoch with one made of a row or two."""
    if rows >= SMALL_FILE:
        return ROWS_PER_UPDATE
    sizes = (8, 7, 9, 6, 10) if rows >= TINY_FILE else (4, 5, 3)
    return next((size for size in sizes if not 0 < rows % size < size / 2), sizes[0])


def _learning_rate(settings: FinetuneSettings, meta_model: Any, is_pairs: bool) -> float:
    learning_rate = lora_learning_rate(meta_model)
    if not settings.lora_rank:
        learning_rate *= FULL_TUNING_FACTOR
    if is_pairs:
        learning_rate *= DPO_FACTOR
    return float(f"{learning_rate:.1e}")


def _scored_rows(val: ChatDataset | None, meta_model: Any, budget: Budget | None) -> int:
    if val is None or val.is_pairs:
        return 0
    tokens = float(val.target_counts.mean())
    rows = max(8, round(GENERATED_TOKENS / tokens))
    if budget is not None:
        # Before training, a model goes on far beyond a short answer.
        flops_per_row = GENERATING_FLOPS * count_parameters(meta_model.parameters()) * room_for(int(tokens))
        rows = min(rows, int(GENERATING_SHARE * budget.flops() / flops_per_row))
    return min(rows, len(val))
