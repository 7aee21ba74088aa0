"""What classifying texts and images share: balancing, frozen features, scores, and what a run tells at its end."""

import json
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch import nn

from stoker.callbacks.base import Callback, Logs
from stoker.data.loader import BatchDataset
from stoker.model_kind import Evaluation
from stoker.reporting.history import CLASSIFICATION_FILE
from stoker.runner.task import MonitoredMetric, Task, Workspace
from stoker.runtime import console
from stoker.runtime.device import choose_precision
from stoker.runtime.files import atomic_file, without_nan
from stoker.runtime.run_folder import RunFolder
from stoker.tasks.classify import ClassifySettings
from stoker.tasks.classify.features import Batching, Features, FrozenModel, drop_unfinished
from stoker.tasks.classify.labels import LabelledSet
from stoker.tasks.classify.scores import (
    AnyScores,
    ClassLoss,
    Loss,
    NumberLoss,
    NumberScores,
    accuracy,
    advice_lines,
    baseline_line,
    details_of,
    evaluation_of,
)
from stoker.trainer import Trainer

CLASSIFICATION_FORMAT = 1

L = TypeVar("L", bound=LabelledSet)


class ClassificationTask(Task[ClassifySettings], Generic[L]):
    """A subclass reads its examples, picks its recipe, and hands both to `__init__`."""

    count = "examples"

    def __init__(
        self, settings: ClassifySettings, workspace: Workspace, train: L, val: L | None, test: L | None
    ) -> None:
        self.settings = settings
        self.workspace = workspace
        self.run_folder = Path(settings.output_dir).expanduser()
        self.train = train = train.with_random_labels(settings.random_labels, settings.seed)
        self.val = val
        self.test = test
        self.validation_size = len(val or ())
        self.has_test_split = bool(test)
        self.callbacks = [KeepData(self.keep_data)]

        self.head_loss: Loss
        if train.is_regression:
            self.head_loss = NumberLoss(float(train.labels.std()) or 1.0)
            self.monitored = MonitoredMetric("mae")
        else:
            self.head_loss = ClassLoss.for_training(train, balance=bool(settings.balance))
            metric = "f1" if train.multi_label else "balanced_acc" if settings.balance else "acc1"
            self.monitored = MonitoredMetric(metric, "max", settings.later_wins_ties)
            self.metrics = None if train.multi_label else {"acc1": accuracy}
        self.loss = self.head_loss
        # Evenly spread smoothing would give a rare class more weight than its own examples do, and more so if balanced.
        self.smoothing_shares = train.class_sizes() / len(train) if settings.balance else None
        self._features: list[Features] = []
        self._last_evaluation: tuple[int, AnyScores] | None = None

    @abstractmethod
    def score(self, trainer: Trainer) -> AnyScores:
        """The scores of the model in training on the validation data. Every rank must call it."""

    @abstractmethod
    def score_saved(self, trainer: Trainer, labelled: L) -> AnyScores:
        """The same for a saved model, on any examples."""

    @abstractmethod
    def keep_data(self) -> None:
        """Store what the run needs to go on without the user's files and its base model."""

    def illustrate(self, indices: Sequence[int]) -> list[dict[str, str]]:
        """What the report shows of these validation examples, beyond `LabelledSet.describe`."""
        return [{} for _ in indices]

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        scores = self.score(trainer)
        self._last_evaluation = trainer.steps_done, scores
        return scores.means(len(self.train.classes))

    def evaluate_saved(self, trainer: Trainer) -> Evaluation:
        assert self.val
        evaluation = evaluation_of(self.score_saved(trainer, self.val), self.val)
        self.score_notes = notes = advice_lines(evaluation.scores, self.val)
        if self.initial_weights == "fitted" and not RunFolder(self.run_folder).summary()["best_evaluation"]["step"]:
            notes.append("Tuning did not beat the fitted head, so best/ is that. final/ is tuned.")
        return evaluation

    def evaluate_test(self, trainer: Trainer) -> dict[str, Any]:
        assert self.test
        return evaluation_of(self.score_saved(trainer, self.test), self.test).scores

    def on_new_best(self) -> None:
        """Keep the figures of each class and the worst mistakes, for the report."""
        assert self.val and self._last_evaluation
        step, scores = self._last_evaluation
        if isinstance(scores, NumberScores):
            return
        details = {"format_version": CLASSIFICATION_FORMAT, "step": step, **details_of(scores, self.val)}
        illustrations = self.illustrate([mistake.example for mistake in scores.mistakes])
        for described, illustration in zip(details["mistakes"], illustrations, strict=True):
            described |= illustration
            if (path := Path(described["source"])).is_absolute():  # Reports are passed on.
                described["source"] = f"{path.parent.name}/{path.name}"
        with atomic_file(self.run_folder / CLASSIFICATION_FILE) as temporary:
            temporary.write_text(json.dumps(without_nan(details)), encoding="utf-8")

    def notes(self, examples_trained_on: int) -> list[str]:
        notes = []
        if self.settings.balance:
            sizes = sorted(zip(self.train.class_sizes().tolist(), self.train.classes, strict=True))
            score = "F1" if self.train.multi_label else "balanced accuracy"
            notes.append(
                f"Classes have from {sizes[0][0]:,} ({sizes[0][1]}) to {sizes[-1][0]:,} ({sizes[-1][1]}) training "
                f"{self.unit}. Training makes up for that, and {score} picks the best model; --no-balance turns it off."
            )
        if self.val and not self.val.multi_label:
            notes.append(baseline_line(self.val))
        return notes

    def add_features(
        self, frozen: FrozenModel, examples: BatchDataset, identity: tuple[Any, ...], batching: Batching | None = None
    ) -> Features:
        """Features that `compute_features` is to compute."""
        precision = choose_precision(self.settings.precision, self.workspace.device)
        self._features.append(Features(frozen, examples, identity, precision, batching))
        return self._features[-1]

    def compute_features(self, model: nn.Module) -> None:
        model.to(self.workspace.device)
        if self.settings.dry_run:
            seconds = console.duration(sum(features.sample() for features in self._features))
            console.say(f"Before the first update, the backbone sees each {self.unit[:-1]} once: about {seconds}.")
            return
        if not self.workspace.origin:  # This takes long, so wrong classes should show before it.
            console.say(f"Computing features for {self.description}.")
        for features in self._features:
            features.load(self.workspace.data)
        drop_unfinished(self.workspace.data)


class KeepData(Callback):
    """Has the task store its data, once the run has really begun."""

    def __init__(self, keep: Callable[[], None]) -> None:
        self.keep = keep

    def on_train_begin(self, logs: Logs) -> None:
        self.trainer.world.on_main(self.keep)
