"""Labelled images as the batches that a `SeekableLoader` asks for."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.data.loader import BatchIndices, Integers, scramble
from stoker.models.vision.preprocessing import Pixels, Preprocessing
from stoker.tasks.classify.images.augmentation import Augmentation
from stoker.tasks.classify.images.dataset import ImageSet

_OWN_VIEW, _PARTNER, _PARTNER_VIEW, _MIXING, _SIDE = range(5)


@dataclass(frozen=True)
class EvaluationExamples:
    """Batches of the central view of each image, and its labels as integers."""

    images: ImageSet
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return len(self.images)

    def targets(self, indices: Integers) -> NDArray[np.int64]:
        return self.images.labels[indices].astype(np.int64)

    def fetch(self, batch: BatchIndices) -> tuple[torch.Tensor, torch.Tensor]:
        views = np.stack([self.preprocessing.frame(self.images.pixels(index)) for index in batch.indices])
        return torch.from_numpy(self.preprocessing.normalise(views)), torch.from_numpy(self.targets(batch.indices))


@dataclass(frozen=True)
class TrainingExamples:
    """Batches of augmented images, and for each a probability per class, with smoothing and mixing applied.

    An example is mixed with one from the whole set rather than from its batch, so it is the same at any batch size.
    """

    images: ImageSet
    preprocessing: Preprocessing
    augmentation: Augmentation
    shares: NDArray[np.float64] | None = None
    """How common each class is, for smoothing to go by. Without them it is spread evenly."""

    def __len__(self) -> int:
        return len(self.images)

    def fetch(self, batch: BatchIndices) -> tuple[torch.Tensor, torch.Tensor]:
        views = self._views(batch.indices, batch, _OWN_VIEW)
        targets = self.targets(batch.indices)
        if self.augmentation.mixes:
            partners = (batch.uniform(1, _PARTNER)[:, 0] * len(self)).astype(np.int64)
            generators = map(np.random.default_rng, scramble(batch.positions, batch.seed, _MIXING).tolist())
            mixed = map(self.augmentation.mix, views, self._views(partners, batch, _PARTNER_VIEW), generators)
            shares = np.fromiter(mixed, np.float32)[:, None]
            targets = shares * targets + (1 - shares) * self.targets(partners)
        return torch.from_numpy(self.preprocessing.normalise(views)), torch.from_numpy(targets)

    def _views(self, indices: Integers, batch: BatchIndices, stream: int) -> Pixels:
        # Each image changes sides every epoch: a coin would repeat the last view half of the time.
        flips = scramble(indices, batch.seed, _SIDE) % 2 != batch.epoch % 2
        images = [self.images.pixels(index) for index in indices]
        return self.augmentation.views(images, self.preprocessing, batch.uniform(4, stream), flips)

    def targets(self, indices: Integers) -> NDArray[np.float32]:
        classes = len(self.images.classes)
        smoothing = self.augmentation.smoothing
        if self.images.multi_label:
            spread = smoothing * (0.5 if self.shares is None else self.shares)
            return (self.images.labels[indices] * (1 - smoothing) + spread).astype(np.float32)
        spread = smoothing / classes if self.shares is None else smoothing * self.shares
        targets = np.full((len(indices), classes), spread, np.float32)
        targets[np.arange(len(indices)), self.images.labels[indices]] += 1 - smoothing
        return targets
