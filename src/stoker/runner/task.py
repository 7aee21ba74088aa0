"""What a training command supplies. Everything else about a run is the same for all of them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import nn

from stoker.callbacks.base import Callback
from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.engine.counting import Count
from stoker.runner.budget import Budget
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.settings import TrainingSettings
from stoker.trainer import Trainer

T = TypeVar("T")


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
    """True when what `data` holds will do: the run is only looked at, or resumes without its raw files."""
    budget: Budget | None = None
    """For a new run with `--time-budget`. The runner sets the length; the job may choose the rest by it."""
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """Those of the run that is continued or looked at. Empty for a new run or a new fork."""

    def read_data(self, read: Callable[[bool], T], fingerprints_of: Callable[[T], Mapping[str, str]]) -> T:
        """`read(False)`, unless only `read(True)`, which reads files as 0.1.0 did, gives this run's own data."""

        def is_own(data: T) -> bool:
            return all(self.fingerprints.get(name, value) == value for name, value in fingerprints_of(data).items())

        if not self.fingerprints:
            return read(False)
        refusal = None
        try:
            if is_own(data := read(False)):
                return data
        except InputError as error:
            refusal = error
        with suppress(InputError):
            if is_own(earlier := read(True)):
                console.warn("stoker 0.1.0 began this run and read its files otherwise. The run keeps that data.")
                return earlier
        if refusal:
            raise refusal
        return data


class ModelSize(NamedTuple):
    trained: int
    """How many weights are trained."""
    frozen_bytes: int = 0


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
    show: Callable[[BatchIndices], Sequence[Example]]
    """The examples of a draw, for `--dry-run` and `inspect`."""
    description: str
    """The data in a few words, for the opening message."""
    notes: Sequence[str] = ()
    """What was taken from the inputs and what was left out. It is said before training, and kept in the run."""
    notes_on_length: Callable[[int], Sequence[str]] = lambda examples: ()
    """More of those, given how many examples the whole run draws."""
    announced: Sequence[str] = ()
    """Its own settings whose values the opening message tells, where they were picked for the user."""
    attention_heads: int | None = None
    """Part of the model's fingerprint: their number changes what weights mean, but none of their shapes."""
    starts_trained: bool = False
    """Whether the model has been trained before. A new run is then evaluated at step 0."""
    start_may_be_best: bool = False
    """Whether building the model has fitted it to this very data, so that best/ is step 0 until that is beaten."""
    size: ModelSize | None = None
    """Known before `build_model`, so that a model that can't fit is refused before it is allocated."""
    lengths: ArrayLike | None = None
    """The tokens of each example, where they differ. The split for memory must hold the longest."""
    most_passes: float = 8
    """Beyond so many passes over the data, more of a time budget would only go into overfitting."""

    loss: Callable[..., Any] | None = None
    count: Count = None
    metrics: Any = None
    lr_scale: Callable[[str], float] | None = None
    callbacks: Sequence[Callback] = ()
    unit: str = "tokens"
    """What the loss counts, for throughput."""
    tokens_per_example: int | None = 1
    """Tells whether torch.compile will pay. None where lengths vary, and neither it nor cuDNN's attention would."""

    evaluate: Callable[[Trainer], Mapping[str, float]] | None = None
    """Scores the validation data, on all ranks together. Names are without a prefix."""
    describe_best: Callable[[], None] | None = None
    """Called on rank 0 when the last evaluation has made best/, to store more about it."""
    validation_examples: int = 0
    """How many there are, which sets how often a job that does not evaluate each epoch can afford to."""
    evaluates_each_epoch: bool = False
    watched: str = "loss"
    """The score that picks best/ and drives `--patience`."""
    higher_is_better: bool = False
    published_weights: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Entered to evaluate and to write best/ and model_epochN/, for weights that are not the trained ones."""
