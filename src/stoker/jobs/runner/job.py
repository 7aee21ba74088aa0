"""What a training command supplies. Everything else about a run is the same for all of them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stoker.callbacks.base import Callback
from stoker.data.loader import Draw, SeekableLoader
from stoker.engine.counting import Count
from stoker.jobs.settings import TrainingSettings
from stoker.trainer import Trainer


@dataclass(frozen=True)
class Workspace:
    """Where a job is built."""

    data: Path
    """A folder, perhaps not yet there, for prepared data and caches. It is kept with the run."""
    device: torch.device
    ranks: int = 1
    origin: Path | None = None
    """The checkpoint whose weights the run is about to load. It describes the model, should its source be gone."""
    is_reopened: bool = False
    """True when a run is only being looked at, so that what `data` holds will do if the raw files are gone."""


@dataclass(frozen=True)
class Example:
    """One training example as a person would read it."""

    text: str
    source: str


@dataclass(frozen=True, kw_only=True)
class Job:
    """A model, its data and its scoring. Rank 0 builds it first, then the others; building uses no collective."""

    settings: TrainingSettings
    """With presets and automatic choices applied."""
    build_model: Callable[[], nn.Module]
    """Called once, after seeding. The model's state dict is the weights of its model folder."""
    describe_model: Callable[[nn.Module, Path], None]
    """Writes the rest of a model folder: configuration, and tokenizer or image processor."""
    loader: SeekableLoader
    """Its batch size, global batch size, seed and workers are set from the settings before the first draw."""
    fingerprints: Mapping[str, str]
    """"train", "val", and whatever else gives ids their meaning. A fork may change only the first two."""
    show: Callable[[Draw], Sequence[Example]]
    """The examples of a draw, for `--dry-run` and `inspect`."""
    description: str
    """The data in a few words, for the opening message."""
    announced: Sequence[str] = ()
    """Its own settings whose values the opening message tells, where they were picked for the user."""
    attention_heads: int | None = None
    """Part of the model's fingerprint: their number changes what weights mean, but none of their shapes."""

    loss: Callable[..., Any] | None = None
    count: Count = None
    metrics: Any = None
    lr_scale: Callable[[str], float] | None = None
    callbacks: Sequence[Callback] = ()
    unit: str = "tokens"
    """What the loss counts, for throughput."""
    tokens_per_example: int | None = 1
    """Tells whether torch.compile will pay. None where lengths vary, and it would not."""

    evaluate: Callable[[Trainer], Mapping[str, float]] | None = None
    """Scores the validation data, on all ranks together. Names are without a prefix."""
    validation_examples: int = 0
    """How many there are, which sets how often a job that does not evaluate each epoch can afford to."""
    evaluates_each_epoch: bool = False
    watched: str = "loss"
    """The score that picks best/ and drives `--patience`."""
    higher_is_better: bool = False
    published_weights: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Entered to evaluate and to write best/ and model_epochN/, for weights that are not the trained ones."""
