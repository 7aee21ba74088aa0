"""The metrics that have names."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.engine.batches import is_integer
from stoker.engine.targets import Aligned
from stoker.engine.totals import ALTERNATIVE, EVIDENCE, Readings
from stoker.runtime.errors import InputError
from stoker.runtime.world import World

_EPSILON = 1e-7

ERRORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mae": lambda guess, truth: (guess - truth).abs(),
    "mse": lambda guess, truth: (guess - truth).square(),
    "mape": lambda guess, truth: 100 * (guess - truth).abs() / truth.abs().clamp(min=_EPSILON),
    "msle": lambda guess, truth: (guess.clamp(min=_EPSILON).log1p() - truth.clamp(min=_EPSILON).log1p()).square(),
}
LONG_NAMES = {
    "accuracy": "acc",
    "balanced_accuracy": "balanced_acc",
    "mean_absolute_error": "mae",
    "mean_squared_error": "mse",
    "mean_absolute_percentage_error": "mape",
    "mean_squared_logarithmic_error": "msle",
}


def add_error(readings: Readings, name: str, kind: str, pairs: Aligned) -> None:
    """Add the summed error of a regression, and the number of targets."""
    if pairs.has_classes:
        raise InputError(f"The metric {kind} needs one output for each label, and there are {pairs.scores.shape[-1]}.")
    errors = ERRORS[kind](pairs.scores.float(), pairs.labels.float())
    readings.add_sum(name, errors.where(pairs.counted, 0).sum(), pairs.counted.sum())


def add_accuracy(readings: Readings, name: str, pairs: Aligned) -> None:
    """Add how many targets were predicted, and how many there are."""
    scores, labels, counted, are_logits = pairs
    count = counted.sum()

    def add(key: str, hits: Tensor) -> None:
        readings.add_sum(key, (hits & counted).sum(), count)

    if pairs.has_classes:
        add(name, scores.argmax(-1) == labels)
    elif is_integer(scores):
        add(name, scores == labels)
    elif are_logits:
        add(name, (scores > 0) == (labels > 0.5))
    else:
        # Probabilities, unless some output lies outside 0 to 1. One batch cannot tell, so both are tallied.
        add(name, (scores > 0.5) == (labels > 0.5))
        add(name + ALTERNATIVE, (scores > 0) == (labels > 0.5))
        add(name + EVIDENCE, (scores < 0) | (scores > 1))


class WholeSetMetric:
    """One that is no mean over batches. Its state has the form of torchmetrics', so both are checkpointed alike."""

    state_names: tuple[str, ...]

    def __init__(self, kind: str, world: World) -> None:
        self.kind = kind
        self.world = world
        self.reset()

    @property
    def metric_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.state_names}

    def reset(self) -> None:
        raise NotImplementedError

    def update(self, pairs: Aligned) -> None:
        raise NotImplementedError

    def compute(self) -> float:
        """Over all that every rank has seen since `reset`. All ranks call this."""
        raise NotImplementedError


class Perplexity(WholeSetMetric):
    """e to the mean cross-entropy of the targets, whatever else the loss adds."""

    state_names = ("total", "count")

    def reset(self) -> None:
        self.total: Any = 0.0
        self.count: Any = 0

    def update(self, pairs: Aligned) -> None:
        if not pairs.has_classes:
            raise InputError("The metric perplexity needs a score for each class. Have the model return its logits.")
        labels = pairs.labels.long().where(pairs.counted, -1).flatten()
        losses = F.cross_entropy(pairs.scores.flatten(0, -2).float(), labels, ignore_index=-1, reduction="none")
        self.total += losses.sum(dtype=torch.float64 if losses.is_cpu else None)
        self.count += pairs.counted.sum()

    def compute(self) -> float:
        totals, counts = zip(*self.world.gather((float(self.total), int(self.count))), strict=True)
        return torch.tensor(sum(totals), dtype=torch.float64).div(sum(counts)).exp().item()


class ClassScore(WholeSetMetric):
    """Precision, recall, F1 or balanced accuracy.

    With two classes the first three are the positive class's. With more classes, or several labels for each example,
    they are the mean over those that occur.
    """

    state_names = ("counts", "counts_as_logits", "has_logits")

    def reset(self) -> None:
        self.counts = torch.zeros(3, 0, 0, dtype=torch.int64)
        """Hits, predictions and labels, by column of the labels and by class."""
        self.counts_as_logits = self.counts
        """The same if single outputs turn out to be logits, which only the whole set can tell."""
        self.has_logits: Any = False

    def update(self, pairs: Aligned) -> None:
        scores, labels, counted, are_logits = pairs
        if pairs.has_classes:
            new = as_logits = _class_counts(scores.argmax(-1), labels, counted, 1, scores.shape[-1])
        elif is_integer(scores):
            classes = max(int(scores.max()), int(labels.max()), 1) + 1
            new = as_logits = _class_counts(scores, labels, counted, 1, classes)
        else:
            columns = labels.shape[1] if labels.ndim == 2 else 1
            new = _class_counts(scores > 0.5, labels > 0.5, counted, columns, 2)
            as_logits = _class_counts(scores > 0, labels > 0.5, counted, columns, 2)
            self.has_logits = (((scores < 0) | (scores > 1)) & counted).any() | are_logits | self.has_logits
        self.counts = _added(self.counts, new)
        self.counts_as_logits = _added(self.counts_as_logits, as_logits)

    def compute(self) -> float:
        has_logits = self.world.any(bool(self.has_logits))
        counts = torch.zeros(3, 0, 0, dtype=torch.int64)
        for from_rank in self.world.gather((self.counts_as_logits if has_logits else self.counts).cpu()):
            counts = _added(counts, from_rank)
        if not counts.any():
            return math.nan
        if self.kind == "balanced_acc":
            return (counts[0].double() / counts[2]).nanmean(1).nanmean().item()
        is_binary = counts.shape[2] == 2
        hits, predicted, actual = counts[..., 1].double() if is_binary else counts[:, 0].double()
        out_of = {"precision": predicted, "recall": actual, "f1": (predicted + actual) / 2}[self.kind]
        values = (hits / out_of).nan_to_num(0)
        return (values if is_binary else values[predicted + actual > 0]).mean().item()


def _class_counts(predicted: Tensor, labels: Tensor, counted: Tensor, columns: int, classes: int) -> Tensor:
    predicted, labels = (part.long().where(counted, 0).reshape(-1, columns).T for part in (predicted, labels))
    ones = counted.long().reshape(-1, columns).T
    counts = ones.new_zeros(3, columns, classes)
    counts[0].scatter_add_(1, labels, ones * (predicted == labels))
    counts[1].scatter_add_(1, predicted, ones)
    counts[2].scatter_add_(1, labels, ones)
    return counts


def _added(counts: Tensor, more: Tensor) -> Tensor:
    if not (counts.numel() and more.numel()):
        return more if more.numel() else counts
    if counts.shape[1] != more.shape[1]:  # Columns that vary in number are positions in a sequence, not labels.
        counts, more = (part.sum(1, keepdim=True) for part in (counts, more))
    classes = max(counts.shape[2], more.shape[2])
    return F.pad(counts, (0, classes - counts.shape[2])) + F.pad(more, (0, classes - more.shape[2]))


class Auc(WholeSetMetric):
    """Area under the ROC curve over all scores seen; with several classes or labels, the mean of each one's."""

    state_names = ("scores", "positives")

    def reset(self) -> None:
        self.scores: list[Tensor] = []
        self.positives: list[Tensor] = []

    def update(self, pairs: Aligned) -> None:
        scores, labels, counted, _ = pairs
        if pairs.has_classes:
            self.scores.append(scores[counted].float().log_softmax(-1))
            self.positives.append(labels[counted][:, None] == torch.arange(scores.shape[-1], device=labels.device))
        else:
            columns = labels.shape[1] if labels.ndim == 2 and counted.all() else 1
            self.scores.append(scores[counted].float().reshape(-1, columns))
            self.positives.append(labels[counted].reshape(-1, columns) > 0.5)

    def compute(self) -> float:
        pairs = [(scores.cpu(), positives.cpu()) for scores, positives in zip(self.scores, self.positives, strict=True)]
        pairs = [pair for from_rank in self.world.gather(pairs) for pair in from_rank]
        if not pairs:
            return math.nan
        if len({scores.shape[1] for scores, _ in pairs}) > 1:  # Positions in sequences, of which some were padded.
            pairs = [(scores.reshape(-1, 1), positives.reshape(-1, 1)) for scores, positives in pairs]
        scores, positives = (torch.cat(parts).T for parts in zip(*pairs, strict=True))
        return torch.stack([_area(*column) for column in zip(scores, positives, strict=True)]).nanmean().item()


def _area(scores: Tensor, positive: Tensor) -> Tensor:
    """The chance that a positive outscores a negative, ties counting half. NaN if either kind is absent."""
    negatives = scores[~positive].sort().values
    positives = scores[positive]
    beaten = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return beaten.double().sum() / (2 * len(negatives) * len(positives))


WHOLE_SET: dict[str, type[WholeSetMetric]] = {
    "auc": Auc,
    "perplexity": Perplexity,
    **dict.fromkeys(("f1", "precision", "recall", "balanced_acc"), ClassScore),
}
