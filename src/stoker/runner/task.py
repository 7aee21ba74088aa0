"""What a training command supplies. Everything else about a run is the same for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import torch
from numpy.typing import NDArray
from torch import nn

from stoker.callbacks.base import Callback, Logs
from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.engine.counting import Count
from stoker.model_kind import Evaluation, ModelKind
from stoker.models.huggingface import tuning
from stoker.run.identity import model_fingerprint
from stoker.runner.device import Budget
from stoker.settings import TrainingSettings
from stoker.trainer import Trainer

S = TypeVar("S", bound=TrainingSettings)


@dataclass(frozen=True)
class Workspace:
    """Where a task is built."""

    data: Path
    """A folder, perhaps not yet there, for prepared data and caches. It is kept with the run."""
    device: torch.device
    ranks: int = 1
    origin: Path | None = None
    """The checkpoint whose weights the run is about to load. It describes the model, should its source be gone."""
    is_reopened: bool = False
    """True when what `data` holds will do: the run is only looked at, or resumes without its raw files."""
    budget: Budget | None = None
    """For a new run with `--time-budget`. The runner sets the length; the task may choose the rest by it."""
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """Those of the run that is continued or looked at. Empty for a new run or a new fork."""


class ModelSize(NamedTuple):
    trained: int
    """How many weights are trained."""
    frozen_bytes: int = 0


class MonitoredMetric(NamedTuple):
    """The validation score that picks best/ and drives `--patience`."""

    name: str
    mode: Literal["min", "max"] = "min"
    later_wins_ties: bool = False
    """Among equal scores, take the later model and not the one with the lower loss."""


class Example(NamedTuple):
    """One training example as a person would read it."""

    text: str
    source: str


class Sample(NamedTuple):
    """What the model generated for a validation example."""

    prompt: str
    text: str
    expected: str
    reward: float | None = None


class Task(ABC, Generic[S]):
    """A model, its data, its loss and its scores.

    A subclass's `__init__(settings, workspace)` reads the data and picks the recipe. It sets the first four attributes
    below, and any others that apply. Rank 0 builds it first, then the other ranks, so it must use no collective.
    """

    settings: S
    """With presets and automatic choices applied."""
    loader: SeekableLoader
    """The runner sets its batch sizes, seed and workers."""
    fingerprints: Mapping[str, str]
    """"train", "val", and whatever else gives ids their meaning. A fork may change only the first two."""
    description: str
    """The data in a few words, for the opening message."""

    loss: Callable[..., Any] | None = None
    """As for `Trainer.compile`, like `count` and `metrics`. None takes the loss that the model returns."""
    count: Count = None
    metrics: Any = None
    callbacks: Sequence[Callback] = ()
    users_code: Mapping[str, str] = {}
    """Fingerprints of functions that the user gave. They may change in a fork, or to mend a run that failed."""
    initial_weights: Literal["random", "pretrained", "fitted"] = "random"
    """All but random ones are evaluated before training. Those fitted to this very data are best/ until beaten."""

    validation_size: int = 0
    """How many examples an evaluation scores, or as many as would take as long. 0 without validation data."""
    has_test_split = False
    monitored = MonitoredMetric("loss")
    evaluates_each_epoch = False
    score_notes: Sequence[str] = ()
    """What to know in reading the scores. It is said below the closing table."""
    samples: Sequence[Sample] = ()
    """A few from the latest evaluation, for the report and the closing table."""

    figures: Sequence[str] = ("loss",)
    """What a step's progress line shows. A loss that is not among them is no measure of progress, nor watched."""
    unit = "tokens"
    """What the loss counts, for throughput."""
    example_lengths: int | NDArray[Any] = 1
    """The tokens in every example, or in each one where they differ."""
    size: ModelSize | None = None
    """Known before `build_model`, so that a model that can't fit is refused before it is allocated."""
    int8_passes: Literal["backward", "both"] | None = None
    """Where frozen weights may be multiplied in 8 bits. A loss that compares with a reference needs exact logits."""
    max_useful_epochs: float = 8
    """Beyond these, more of a time budget would only go into overfitting."""
    announced: Sequence[str] = ()
    """Its own settings whose values the opening message tells, where they were picked for the user."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Called once, after seeding. The model's state dict is the weights of its model folder."""

    @abstractmethod
    def save_config(self, model: nn.Module, folder: Path) -> None:
        """Write the rest of a model folder: configuration, and tokenizer or image processor."""

    @abstractmethod
    def show(self, batch: BatchIndices) -> Sequence[Example]:
        """The examples of a batch, for `--dry-run` and `inspect`."""

    @abstractmethod
    def evaluate(self, trainer: Trainer) -> Mapping[str, float]:
        """Score the validation data, on all ranks together."""

    def multiply_in_8_bits(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Have the model's frozen weights multiply in 8 bits while it trains, in `int8_passes`."""
        tuning.multiply_in_8_bits(model, dtype, both_ways=self.int8_passes == "both")

    def prepare_step(self, trainer: Trainer, batches: list[Any], logs: Logs) -> list[Any]:
        """What to train on in place of this rank's micro-batches of an update, such as answers sampled for prompts.

        All ranks call it together, also one that has no batch. It may be called out of turn to time it, so it must
        leave nothing behind that training depends on. What it puts in `logs` is logged with the step.
        """
        return batches

    def heaviest(self, batch: BatchIndices) -> Any:
        """A prepared micro-batch that takes as much memory as these examples ever can."""
        return self.loader.examples.fetch(batch)

    def take_samples(self) -> Sequence[Sample]:
        """Those of the latest evaluation, once."""
        samples, self.samples = self.samples, ()
        return samples

    def load_saved(self, saved: ModelKind) -> Trainer:
        """What scores best/, loaded as a user would load it. It is called once, when the run has finished."""
        return saved.trainer(saved.load_for_inference(), self.loss, self.count, self.metrics)

    def evaluate_saved(self, trainer: Trainer) -> Evaluation:
        """The run's closing scores on the validation data, with any tables for its report."""
        return Evaluation(dict(self.evaluate(trainer)))

    def evaluate_test(self, trainer: Trainer) -> Mapping[str, Any]:
        """The scores on the test split, which nothing else in the run has seen. Only with `has_test_split`."""
        raise NotImplementedError

    def may_be_best(self) -> bool:
        """Whether the weights of the last evaluation can become best/. A gain that may be chance can be refused."""
        return True

    def on_new_best(self) -> None:
        """Called on rank 0 when the last evaluation has made best/, to store more about it."""

    def notes(self, examples_trained_on: int) -> Sequence[str]:
        """What was taken from the inputs and what was left out. It is said before training, and kept in the run."""
        return ()

    def lr_scale(self, parameter_name: str) -> float:
        return 1.0

    def model_fingerprint(self, model: nn.Module) -> str:
        """What must stay the same for stored weights to keep their meaning."""
        return fingerprint_with_heads(model, None)

    @property
    def mixes_examples(self) -> bool:
        """Whether a batch's examples are blended, as by mixup, so that its size matters."""
        return False


def fingerprint_with_heads(model: nn.Module, attention_heads: int | None) -> str:
    """The number of heads changes what weights mean, but none of their shapes."""
    return f"{model_fingerprint(model)}-{attention_heads or 0}"
