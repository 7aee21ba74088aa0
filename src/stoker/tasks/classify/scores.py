"""What an evaluation of a classifier finds: loss, scores by class, and the most confident mistakes."""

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
from stoker.tasks.classify.images.dataset import ImageSet
from stoker.trainer import Trainer

_MISTAKES_KEPT = 24
_LARGEST_MATRIX = 1000  # Classes. The matrix grows with their square.


class Mistake(NamedTuple):
    """Ordered from the least confident to the most."""

    probability: float
    image: int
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
            [Mistake(chance, image, (answer,)) for chance, image, answer, label in guesses if answer != label],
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

    def by_class(self, images: ImageSet) -> dict[str, Any]:
        """The confusion matrix has a row per true class."""
        numbers = range(len(images.classes))
        is_small = len(numbers) <= _LARGEST_MATRIX
        commonest, baseline = commonest_class(images)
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
                Mistake(chance, image, tuple(np.flatnonzero(row).tolist()))
                for chance, image, row, wrong in guesses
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

    def by_class(self, images: ImageSet) -> dict[str, Any]:
        hits, given, there = self.tallies
        return {
            "confusion": None,
            "recall": [
                share if size else None for share, size in zip(_percent(hits, there).tolist(), there, strict=True)
            ],
            "precision": _percent(hits, given).tolist(),
            "f1": _percent(2 * hits, given + there).tolist(),
        }


def score_images(
    trainer: Trainer, examples: BatchDataset, images: ImageSet, batch_size: int
) -> Scores | MultiLabelScores:
    """The scores of all the images, of which `examples` are the batches. Every rank must call it."""
    kind: Any = MultiLabelScores if images.multi_label else Scores
    loader = SeekableLoader(examples, batch_size)
    draws = loader.batch_indices(0, len(examples), trainer.world.rank, trainer.world.size)
    own = kind()

    def add_batch(pixels: Tensor, labels: Tensor, output: Any) -> None:
        own.add(kind.of_batch(next(draws).indices.tolist(), class_scores(output), labels.cpu()))

    trainer.evaluate(loader, on_batch=add_batch)
    scores = kind()
    for part in trainer.world.gather(own):
        scores.add(part)
    return scores


def details_of(scores: Scores | MultiLabelScores, images: ImageSet) -> dict[str, Any]:
    """The classes, the figures of each, and the most confident mistakes."""

    def named(names: Sequence[str]) -> Any:
        return names if images.multi_label else names[0]

    mistakes = [
        {
            "source": images.names[mistake.image],
            "label": named(images.label_names(mistake.image)),
            "predicted": named([images.classes[number] for number in mistake.predicted]),
            "probability": round(mistake.probability, 4),
        }
        for mistake in scores.mistakes
    ]
    sizes = images.class_sizes().tolist()
    return {"classes": list(images.classes), "support": sizes, **scores.by_class(images), "mistakes": mistakes}


def commonest_class(images: ImageSet) -> tuple[str, dict[str, float]]:
    """Its name, and the scores of always giving it."""
    sizes = images.class_sizes()
    scores = {"acc1": 100 * int(sizes.max()) / len(images), "balanced_acc": 100 / int(np.count_nonzero(sizes))}
    return images.classes[sizes.argmax()], scores


def _percent(part: NDArray[np.int64], whole: NDArray[np.int64]) -> NDArray[np.float64]:
    return 100 * part / np.maximum(whole, 1)
