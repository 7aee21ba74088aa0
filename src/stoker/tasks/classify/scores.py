"""A classifier's loss and scores, whatever its inputs are: means, figures by class, and the most confident mistakes."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from stoker.data.loader import BatchDataset, SeekableLoader
from stoker.models.vision.classifier import class_scores
from stoker.tasks.classify.labels import LabelledSet
from stoker.trainer import Trainer

_MISTAKES_KEPT = 24
_MISTAKES_SHOWN = 10
_WIDEST_MATRIX = 20
_LARGEST_MATRIX = 1000  # Classes. The matrix grows with their square.


@dataclass(frozen=True)
class ClassLoss:
    """Cross-entropy over the classes, or with `multi_label` the mean of that of each class's yes or no."""

    multi_label: bool = False
    offsets: Tensor | None = None
    """Added to the logits in training only, so that the model need not learn how common each class is."""

    @classmethod
    def for_training(cls, labelled: LabelledSet, *, balance: bool) -> Self:
        if not balance:
            return cls(labelled.multi_label)
        sizes = torch.from_numpy(labelled.class_sizes()).clamp(min=1)
        offsets = (sizes / sizes.max()).log()
        # Halfway for several labels: a rare one that is given on every doubt would seldom be right.
        return cls(labelled.multi_label, offsets / 2 if labelled.multi_label else offsets)

    def __call__(self, output: Any, targets: Tensor) -> Tensor:
        logits = class_scores(output)
        if self.offsets is not None and targets.is_floating_point():
            logits = logits + self.offsets.to(logits.device, non_blocking=True)
        if self.multi_label:
            return F.binary_cross_entropy_with_logits(logits, targets.float())
        return F.cross_entropy(logits, targets)


def accuracy(output: Any, targets: Tensor) -> Tensor:
    """In percent."""
    labels = targets.argmax(1) if targets.ndim > 1 else targets
    return 100 * (class_scores(output).argmax(1) == labels).mean(dtype=torch.float32)


class Mistake(NamedTuple):
    """Ordered from the least confident to the most."""

    probability: float
    example: int
    predicted: tuple[int, ...]


@dataclass
class Scores:
    """Sums and counts, so that neither the batch size nor the number of ranks changes the result."""

    loss_sum: float = 0.0
    top_five: int = 0
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)
    """How often each true class was given each predicted one."""
    mistakes: list[Mistake] = field(default_factory=list)

    @classmethod
    def of_batch(cls, indices: Iterable[int], logits: Tensor, labels: Tensor) -> Self:
        log_probabilities = logits.cpu().double().log_softmax(1)
        best = log_probabilities.max(1)
        leading = log_probabilities.topk(min(5, logits.shape[1])).indices
        answers = best.indices.tolist()
        guesses = zip(best.values.exp().tolist(), indices, answers, labels.tolist(), strict=True)
        return cls(
            F.nll_loss(log_probabilities, labels, reduction="sum").item(),
            int((leading == labels[:, None]).sum()),
            Counter(zip(labels.tolist(), answers, strict=True)),
            [Mistake(chance, example, (answer,)) for chance, example, answer, label in guesses if answer != label],
        )

    def add(self, other: Self) -> None:
        self.loss_sum += other.loss_sum
        self.top_five += other.top_five
        self.pairs.update(other.pairs)
        self.mistakes = heapq.nlargest(_MISTAKES_KEPT, self.mistakes + other.mistakes)

    def means(self, classes: int) -> dict[str, float]:
        """Loss, and accuracies in percent. Top-5 is left out where it could only be 100."""
        count = self.pairs.total()
        right = sum(times for (label, predicted), times in self.pairs.items() if label == predicted)
        means = {"loss": self.loss_sum / count, "acc1": 100 * right / count}
        if classes > 5:
            means["acc5"] = 100 * self.top_five / count
        return means | {"balanced_acc": fmean(self._recall().values())}

    def by_class(self, labelled: LabelledSet) -> dict[str, Any]:
        """The confusion matrix has a row per true class."""
        numbers = range(len(labelled.classes))
        is_small = len(numbers) <= _LARGEST_MATRIX
        commonest, baseline = _commonest_class(labelled)
        return {
            "confusion": [[self.pairs[row, column] for column in numbers] for row in numbers] if is_small else None,
            "recall": list(map(self._recall().get, numbers)),
            "commonest": commonest,
            "baseline": baseline,
        }

    def _recall(self) -> dict[int, float]:
        sizes = Counter[int]()
        for (label, _), times in self.pairs.items():
            sizes[label] += times
        return {label: 100 * self.pairs[label, label] / size for label, size in sizes.items()}


@dataclass
class MultiLabelScores:
    """The same for several labels. A class is given where its logit is above 0."""

    loss_sum: float = 0.0
    count: int = 0
    exact: int = 0
    tallies: Any = 0
    """For each class: how often it was rightly given, how often it was given, and how often it was there."""
    mistakes: list[Mistake] = field(default_factory=list)

    @classmethod
    def of_batch(cls, indices: Iterable[int], logits: Tensor, labels: Tensor) -> Self:
        logits = logits.cpu().double()
        given = logits > 0
        there = labels.bool()
        is_wrong = (given != there).any(1)
        confidence = logits.abs().where(given != there, 0).amax(1).sigmoid()
        guesses = zip(confidence.tolist(), indices, given.numpy(), is_wrong.tolist(), strict=True)
        return cls(
            F.binary_cross_entropy_with_logits(logits, labels.double(), reduction="none").mean(1).sum().item(),
            len(labels),
            int((~is_wrong).sum()),
            torch.stack([given & there, given, there]).sum(1).numpy(),
            [
                Mistake(chance, example, tuple(np.flatnonzero(row).tolist()))
                for chance, example, row, wrong in guesses
                if wrong
            ],
        )

    def add(self, other: Self) -> None:
        self.loss_sum += other.loss_sum
        self.count += other.count
        self.exact += other.exact
        self.tallies = self.tallies + other.tallies
        self.mistakes = heapq.nlargest(_MISTAKES_KEPT, self.mistakes + other.mistakes)

    def means(self, classes: int) -> dict[str, float]:
        """In percent. As in scikit-learn, a mean is over all classes, and a ratio of nothing is 0."""
        hits, given, there = self.tallies
        absent = self.count - there
        sides = _percent(hits, there) + _percent(absent - (given - hits), absent)
        return {
            "loss": self.loss_sum / self.count,
            "f1": float(_percent(2 * hits, given + there).mean()),
            "f1_micro": float(_percent(2 * hits.sum(), given.sum() + there.sum())),
            "precision": float(_percent(hits, given).mean()),
            "recall": float(_percent(hits, there).mean()),
            "exact_match": 100 * self.exact / self.count,
            "balanced_acc": float((sides / np.count_nonzero([there, absent], axis=0)).mean()),
        }

    def by_class(self, labelled: LabelledSet) -> dict[str, Any]:
        hits, given, there = self.tallies
        return {
            "confusion": None,
            "recall": [
                share if size else None for share, size in zip(_percent(hits, there).tolist(), there, strict=True)
            ],
            "precision": _percent(hits, given).tolist(),
            "f1": _percent(2 * hits, given + there).tolist(),
        }


def score_examples(
    trainer: Trainer, examples: BatchDataset, labelled: LabelledSet, batch_size: int
) -> Scores | MultiLabelScores:
    """The scores of the whole set, of which `examples` are the batches. Every rank must call it."""
    kind: Any = MultiLabelScores if labelled.multi_label else Scores
    loader = SeekableLoader(examples, batch_size)
    batches = loader.batch_indices(0, len(examples), trainer.world.rank, trainer.world.size)
    own = kind()

    def add_batch(inputs: Tensor, labels: Tensor, output: Any) -> None:
        own.add(kind.of_batch(next(batches).indices.tolist(), class_scores(output), labels.cpu()))

    trainer.evaluate(loader, on_batch=add_batch)
    scores = kind()
    for part in trainer.world.gather(own):
        scores.add(part)
    return scores


def details_of(scores: Scores | MultiLabelScores, labelled: LabelledSet) -> dict[str, Any]:
    """The classes, the figures of each, and the most confident mistakes."""

    def named(names: Sequence[str]) -> Any:
        return names if labelled.multi_label else names[0]

    mistakes = [
        {
            "source": labelled.names[mistake.example],
            "label": named(labelled.label_names(mistake.example)),
            "predicted": named([labelled.classes[number] for number in mistake.predicted]),
            "probability": round(mistake.probability, 4),
        }
        for mistake in scores.mistakes
    ]
    sizes = labelled.class_sizes().tolist()
    return {"classes": list(labelled.classes), "support": sizes, **scores.by_class(labelled), "mistakes": mistakes}


def _commonest_class(labelled: LabelledSet) -> tuple[str, dict[str, float]]:
    """Its name, and the scores of always giving it."""
    sizes = labelled.class_sizes()
    scores = {"acc1": 100 * int(sizes.max()) / len(labelled), "balanced_acc": 100 / int(np.count_nonzero(sizes))}
    return labelled.classes[sizes.argmax()], scores


def _percent(part: NDArray[np.int64], whole: NDArray[np.int64]) -> NDArray[np.float64]:
    return 100 * part / np.maximum(whole, 1)


def baseline_line(labelled: LabelledSet) -> str:
    """What a score has to beat to mean anything."""
    name, scores = _commonest_class(labelled)
    return (
        f"Always giving the commonest class, {name}, scores {scores['acc1']:.1f}% on the {len(labelled):,} examples "
        f"that are scored, and {scores['balanced_acc']:.1f}% balanced."
    )


def tables_of(details: dict[str, Any], labelled: LabelledSet) -> str:
    """The figures of each class, and the most confident mistakes."""
    lines = _label_table(details) if labelled.multi_label else [*_recall_table(details), "", baseline_line(labelled)]
    if details["mistakes"]:
        lines += ["", "Most confident mistakes:"]
    for mistake in details["mistakes"][:_MISTAKES_SHOWN]:
        label, predicted = (_joined(mistake[key]) for key in ("label", "predicted"))
        lines.append(f"  {mistake['source']}: {label} taken for {predicted} ({mistake['probability']:.0%})")
    return "\n".join(lines).encode(errors="backslashreplace").decode() + "\n"


def _recall_table(details: dict[str, Any]) -> list[str]:
    """With the confusion matrix, if that fits a screen."""
    classes = details["classes"]
    width = max(map(len, classes))
    columns = range(len(classes) if len(classes) <= _WIDEST_MATRIX else 0)
    cell = len(str(max(map(max, details["confusion"])))) + 2 if columns else 0
    lines = [f"{'':<{width + 4}}recall" + "".join(f"{column:>{cell}}" for column in columns)]
    for number, (name, recall) in enumerate(zip(classes, details["recall"], strict=True)):
        if recall is not None:
            row = "".join(f"{details['confusion'][number][column]:>{cell}}" for column in columns)
            lines.append(f"{number:>3} {name:<{width}}{recall:6.1f}{row}")
    return lines


def _label_table(details: dict[str, Any]) -> list[str]:
    width = max(map(len, details["classes"]))
    lines = [f"{'':<{width}}  precision  recall     f1   count"]
    rows = zip(*(details[key] for key in ("classes", "precision", "recall", "f1", "support")), strict=True)
    for name, precision, recall, f1, size in rows:
        lines.append(f"{name:<{width}}{precision:11.1f}{recall or 0:8.1f}{f1:7.1f}{size:8,}")
    return lines


def _joined(labels: str | list[str]) -> str:
    return labels if isinstance(labels, str) else " + ".join(labels) or "nothing"
