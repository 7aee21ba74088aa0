"""What an evaluation of a classifier finds: loss, accuracy, confusion, and the worst mistakes."""

import base64
import heapq
import io
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from stoker.data.images.dataset import ImageSet
from stoker.data.images.examples import EvaluationExamples
from stoker.data.loader import SeekableLoader
from stoker.models.vision.classifier import class_scores
from stoker.trainer import Trainer

_MISTAKES_KEPT = 24
_THUMBNAIL_EDGE = 64
_LARGEST_MATRIX = 1000  # Classes. The matrix grows with their square.


class Mistake(NamedTuple):
    """Ordered from the mildest to the worst."""

    loss: float
    image: int
    predicted: int
    probability: float


@dataclass
class Scores:
    """Sums and counts, so that neither the batch size nor the number of ranks changes the result."""

    loss_sum: float = 0.0
    top_five: int = 0
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)
    """How often each true class was given each predicted one."""
    mistakes: list[Mistake] = field(default_factory=list)

    @classmethod
    def of_batch(cls, indices: Iterable[int], logits: Tensor, labels: Tensor) -> "Scores":
        log_probabilities = logits.cpu().log_softmax(1)
        losses = -log_probabilities.gather(1, labels[:, None])[:, 0].double()
        best = log_probabilities.max(1)
        leading = log_probabilities.topk(min(5, logits.shape[1])).indices
        guesses = map(Mistake, losses.tolist(), indices, best.indices.tolist(), best.values.exp().tolist())
        return cls(
            losses.sum().item(),
            int((leading == labels[:, None]).sum()),
            Counter(zip(labels.tolist(), best.indices.tolist(), strict=True)),
            [guess for guess, label in zip(guesses, labels.tolist(), strict=True) if guess.predicted != label],
        )

    def add(self, other: "Scores") -> None:
        self.loss_sum += other.loss_sum
        self.top_five += other.top_five
        self.pairs.update(other.pairs)
        self.mistakes = heapq.nlargest(_MISTAKES_KEPT, self.mistakes + other.mistakes)

    def means(self, classes: int) -> dict[str, float]:
        """Loss and accuracy in percent. Top-5 is left out where it could only be 100."""
        count = self.pairs.total()
        right = sum(times for (label, predicted), times in self.pairs.items() if label == predicted)
        means = {"loss": self.loss_sum / count, "acc1": 100 * right / count}
        return means | ({"acc5": 100 * self.top_five / count} if classes > 5 else {})

    def details(self, images: ImageSet, *, thumbnails: bool) -> dict[str, Any]:
        """The classes, their recall, the confusion matrix (a row per true class) and the worst mistakes."""
        numbers = range(len(images.classes))
        sizes = np.bincount(images.labels, minlength=len(numbers)).tolist()
        is_small = len(numbers) <= _LARGEST_MATRIX
        return {
            "classes": list(images.classes),
            "confusion": [[self.pairs[row, column] for column in numbers] for row in numbers] if is_small else None,
            "recall": [100 * self.pairs[row, row] / sizes[row] if sizes[row] else None for row in numbers],
            "mistakes": [_describe(mistake, images, thumbnails) for mistake in self.mistakes],
        }


def cross_entropy(output: Any, targets: Tensor) -> Tensor:
    return F.cross_entropy(class_scores(output), targets)


def accuracy(output: Any, targets: Tensor) -> Tensor:
    """In percent. Training's targets are a probability for each class, evaluation's the number of one."""
    labels = targets.argmax(1) if targets.ndim > 1 else targets
    return 100 * (class_scores(output).argmax(1) == labels).mean(dtype=torch.float32)


def score_images(trainer: Trainer, examples: EvaluationExamples, batch_size: int) -> Scores:
    """The scores of all the images. Every rank must call it."""
    loader = SeekableLoader(examples, batch_size)
    draws = loader.draws(0, len(examples), trainer.world.rank, trainer.world.size)
    own = Scores()

    def add_batch(pixels: Tensor, labels: Tensor, output: Any) -> None:
        own.add(Scores.of_batch(next(draws).indices.tolist(), class_scores(output), labels.cpu()))

    trainer.evaluate(loader, on_batch=add_batch)
    scores = Scores()
    for part in trainer.world.gather(own):
        scores.add(part)
    return scores


def _describe(mistake: Mistake, images: ImageSet, with_thumbnail: bool) -> dict[str, Any]:
    described = {
        "source": images.names[mistake.image],
        "label": images.classes[images.labels[mistake.image]],
        "predicted": images.classes[mistake.predicted],
        "probability": round(mistake.probability, 4),
    }
    if not with_thumbnail:
        return described
    thumbnail = Image.fromarray(images.pixels(mistake.image))
    thumbnail.thumbnail((_THUMBNAIL_EDGE, _THUMBNAIL_EDGE))
    png = io.BytesIO()
    thumbnail.save(png, "PNG")
    return described | {"thumbnail": base64.b64encode(png.getvalue()).decode()}
