"""Images as batches for a `SeekableLoader`, with random crops, flips and mixing.

All randomness comes from the seed and the position in the data, so any batch can be rebuilt.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from stoker.data.loader import BatchIndices, Integers, scramble
from stoker.models.vision.preprocessing import Pixels, Preprocessing
from stoker.tasks.classify.images.dataset import ImageSet

SMALL_IMAGE = 48  # Up to this size, resampling a crop blurs away what detail there is, so images are shifted.
_LEAST_AREA = 0.4
_MOST_SKEW = math.log(4 / 3)
_OWN_VIEW, _PARTNER, _PARTNER_VIEW, _MIXING, _SIDE = range(5)


@dataclass(frozen=True)
class Augmentation:
    """What is done to a training example. `mixup` and `cutmix` are the alphas of Beta distributions; 0 is off."""

    crop: bool = True
    flip: bool = True
    mixup: float = 0.0
    cutmix: float = 0.0
    smoothing: float = 0.0

    @property
    def mixes(self) -> bool:
        return self.mixup > 0 or self.cutmix > 0

    def views(
        self,
        images: Sequence[Pixels],
        preprocessing: Preprocessing,
        chance: NDArray[np.float64],
        flips: NDArray[np.bool_],
    ) -> Pixels:
        """A batch of squares, given four random numbers and a side for each image."""
        if self.crop and preprocessing.size > SMALL_IMAGE:
            crops = zip(images, chance.tolist(), strict=True)
            batch = np.stack([_resized_crop(image, preprocessing, *numbers) for image, numbers in crops])
        else:
            batch = np.stack([preprocessing.frame(image) for image in images])
            batch = _shift(batch, chance[:, :2]) if self.crop else batch
        if self.flip:
            batch[flips] = batch[flips, :, ::-1]
        return batch

    def mix(self, image: Pixels, partner: Pixels, generator: np.random.Generator) -> float:
        """Blend or patch `partner` into `image` in place, and return the share of it that is still its own."""
        if self.cutmix > 0 and (self.mixup == 0 or generator.random() < 0.5):
            size = len(image)
            side = round(size * math.sqrt(1 - generator.beta(self.cutmix, self.cutmix)))
            top, left = generator.integers(size - side + 1, size=2).tolist()
            image[top : top + side, left : left + side] = partner[top : top + side, left : left + side]
            return 1 - (side / size) ** 2
        share = float(generator.beta(self.mixup, self.mixup))
        image[:] = np.rint(np.float32(share) * image + np.float32(1 - share) * partner)
        return share


def _shift(batch: Pixels, chance: NDArray[np.float64]) -> Pixels:
    """Move each image by up to a sixteenth of its size, mirroring the border into the gap."""
    size = batch.shape[1]
    reach = size // 16
    padded = np.pad(batch, ((0, 0), (reach, reach), (reach, reach), (0, 0)), mode="reflect")
    corners = (chance * (2 * reach + 1)).astype(int).tolist()
    return np.stack([padded[row, top : top + size, left : left + size] for row, (top, left) in enumerate(corners)])


def _resized_crop(
    pixels: Pixels, preprocessing: Preprocessing, area: float, skew: float, across: float, down: float
) -> Pixels:
    height, width = pixels.shape[:2]
    zoom = math.sqrt(_LEAST_AREA + (1 - _LEAST_AREA) * area)
    ratio = math.exp((skew - 0.5) * _MOST_SKEW)
    full_width, full_height = (width, height) if preprocessing.stretch else (min(width, height),) * 2
    box_width, box_height = min(full_width * zoom * ratio, width), min(full_height * zoom / ratio, height)
    left, top = across * (width - box_width), down * (height - box_height)
    box = (left, top, min(left + box_width, width), min(top + box_height, height))
    return np.asarray(Image.fromarray(pixels).resize((preprocessing.size,) * 2, preprocessing.resample, box))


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
        return self.images.smoothed(indices, self.augmentation.smoothing, self.shares)
