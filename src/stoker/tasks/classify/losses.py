"""The losses of a classifier. Training's targets are probabilities, and evaluation's are integers."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.models.vision.classifier import class_scores
from stoker.tasks.classify.images.dataset import ImageSet


@dataclass(frozen=True)
class ClassLoss:
    """Cross-entropy over the classes, or with `multi_label` the mean of that of each class's yes or no."""

    multi_label: bool = False
    offsets: Tensor | None = None
    """Added to the logits in training only, so that the model need not learn how common each class is."""

    @classmethod
    def for_training(cls, images: ImageSet, *, balance: bool) -> Self:
        if not balance:
            return cls(images.multi_label)
        sizes = torch.from_numpy(images.class_sizes()).clamp(min=1)
        offsets = (sizes / sizes.max()).log()
        # Halfway for several labels: a rare one that is given on every doubt would seldom be right.
        return cls(images.multi_label, offsets / 2 if images.multi_label else offsets)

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
