"""Measures whether mirror images and random crops keep an image's class, as training on them assumes.

A quick classifier, ridge regression on random convolutions, learns from a sample of the images. Each image is scored
by the classifier that the others give, once as it is and once changed. An augmentation does harm if many more images
turn wrong than turn right, as arrows, digits and letters do in a mirror. It all takes about a second.
"""

import zlib
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from stoker.models.vision.preprocessing import Pixels, Preprocessing
from stoker.tasks.classify.images.batches import Augmentation
from stoker.tasks.classify.images.cache import decode_files
from stoker.tasks.classify.labels import LabelledFile, label_array

_SAMPLE = 600
_SAMPLE_PER_CLASS = 20
_LARGEST_SAMPLE = 3000  # The regression inverts a matrix with a row for each image.
_DECODED = Preprocessing(64, 64)
_EDGE = 32
_PENALTIES = (0.1, 0.5)  # For shapes, and for positions.

# What counts as harm: deviations of a sign test, and the share of the images that turn wrong on balance.
_MIRROR_HARM = ((2.8, 0.15), (2.4, 0.5))  # Six images are enough if all turn wrong.
_MIRROR_HARM_IN_CLASS = (3.5, 0.3)  # Each class is one more chance of a false alarm.
_CROP_HARM = (2.8, 0.07)
_FEWEST_RECOGNISED = 6


class InvarianceTest:
    """Nothing is decoded until a question is asked."""

    def __init__(self, files: Sequence[LabelledFile], classes: Sequence[str]) -> None:
        self._files = files
        self._classes = classes

    @property
    def is_conclusive(self) -> bool:
        """Whether enough images are recognised for harm to show."""
        return len(self._sample[0]) >= _FEWEST_RECOGNISED and self._recognised >= _FEWEST_RECOGNISED

    @property
    def accuracy(self) -> float:
        """The share of the labels that the quick classifier finds."""
        return self._recognised / int(self._sample[1].sum())

    @cached_property
    def mirror_harms(self) -> bool:
        """Whether mirror images are taken for other classes, overall or in any one class."""
        if not self.is_conclusive:
            return False
        images, labels = self._sample
        mirrored = _features([_DECODED.frame(image)[:, ::-1] for image in images])
        sizes = labels.sum(0)
        for plain, changed, before, penalty in zip(self._plain, mirrored, self._hits, _PENALTIES, strict=True):
            after = _leave_one_out(plain, changed, labels, penalty)
            lost, won = (before & ~after).sum(0), (after & ~before).sum(0)
            overall = any(_is_loss(lost.sum(), won.sum(), sizes.sum(), *harm) for harm in _MIRROR_HARM)
            if overall or _is_loss(lost, won, sizes, *_MIRROR_HARM_IN_CLASS):
                return True
        return False

    def crop_harms(self, size: int) -> bool:
        """Whether the crops for this input size double the errors, as where a class is a place or a size."""
        if not self.is_conclusive:
            return False
        images, labels = self._sample
        size = min(size, _DECODED.size)
        chance = np.random.default_rng(0).random((len(images), 4))
        crops = Augmentation().views(images, Preprocessing(size, size), chance, np.zeros(len(images), bool))
        # Any classifier is thrown by crops that it has not learnt from, so this one learns from them.
        before, after = max(self._hits, key=torch.sum), max(_hits(_features(list(crops)), labels), key=torch.sum)
        lost, won = (before & ~after).sum(), (after & ~before).sum()
        return bool(lost - won >= (labels & ~before).sum()) and _is_loss(lost, won, labels.sum(), *_CROP_HARM)

    @property
    def _recognised(self) -> int:
        return max(int(hits.sum()) for hits in self._hits)

    @cached_property
    def _hits(self) -> list[Tensor]:
        return _hits(self._plain, self._sample[1])

    @cached_property
    def _plain(self) -> tuple[Tensor, Tensor]:
        return _features([_DECODED.frame(image) for image in self._sample[0]])

    @cached_property
    def _sample(self) -> tuple[list[Pixels], Tensor]:
        """Images from each class in turn, and a row for each with a yes or no for every class."""
        size = min(max(_SAMPLE, _SAMPLE_PER_CLASS * len(self._classes)), _LARGEST_SAMPLE)
        files = _taking_turns(self._files, size)
        decoded = zip(files, decode_files([item.file for item in files], _DECODED), strict=True)
        # By content: a copy would give its twin away, and a folder and an archive of it have different orders.
        distinct = {image.content: (image.pixels, item.labels) for item, image in decoded if not image.problem}
        rows = [distinct[content] for content in sorted(distinct)]
        labels = label_array([names for _, names in rows], self._classes, multi_label=True)
        return [pixels for pixels, _ in rows], torch.from_numpy(labels)


def _taking_turns(files: Sequence[LabelledFile], count: int) -> list[LabelledFile]:
    """As many of each class as there are room and images for, in the order of `files`."""
    keys = [zlib.crc32(item.file.path.name.encode(errors="replace")) for item in files]
    taken = Counter[tuple[str, ...]]()
    turns = {}
    for place in sorted(range(len(files)), key=lambda place: (keys[place], files[place].file.name)):
        taken[files[place].labels] += 1
        turns[place] = taken[files[place].labels]
    return [files[place] for place in sorted(sorted(turns, key=turns.__getitem__)[:count])]


def _features(images: Sequence[Pixels]) -> tuple[Tensor, Tensor]:
    """Which shapes each image holds, wherever they are, and where its edges and colours are."""
    generator = torch.Generator().manual_seed(0)
    edges = F.avg_pool2d(torch.randn(16, 1, 4, 4, generator=generator), 2, stride=1)
    edges[:12] -= edges[:12].mean((2, 3), keepdim=True)
    colours = torch.cat([torch.ones(12, 3, 1, 1), torch.randn(4, 3, 1, 1, generator=generator)])
    first = (
        F.normalize(edges.flatten(1)).view_as(edges) * colours
    )  # Twelve filters for grey edges, and four for colours.
    second = torch.randn(128, 16, 4, 4, generator=generator)
    second -= second.mean((1, 2, 3), keepdim=True)

    resized = (Image.fromarray(image).resize((_EDGE, _EDGE), Image.Resampling.BILINEAR) for image in images)
    small = np.stack([np.asarray(image) for image in resized])
    shapes, positions = [], []
    for batch in torch.from_numpy(small).permute(0, 3, 1, 2).split(64):
        colour = batch.float().mean((2, 3), keepdim=True)
        x = batch - colour
        x = F.avg_pool2d(F.conv2d(x / (x.std((1, 2, 3), keepdim=True) + 4), first).abs(), 2)
        positions.append(torch.cat([F.adaptive_avg_pool2d(x, 4).flatten(1), colour.flatten(1) / 255], 1))
        x = F.conv2d(x, second).relu()
        shapes.append(torch.cat([x.amax((2, 3)), x.square().mean((2, 3)).sqrt()], 1))
    return torch.cat(shapes), torch.cat(positions)


def _hits(features: Sequence[Tensor], labels: Tensor) -> list[Tensor]:
    return [_leave_one_out(own, own, labels, penalty) for own, penalty in zip(features, _PENALTIES, strict=True)]


def _leave_one_out(learnt: Tensor, scored: Tensor, labels: Tensor, penalty: float) -> Tensor:
    """Which labels of each row of `scored` are found by a ridge regression on all other rows of `learnt`."""
    mean, spread = learnt.mean(0), learnt.std(0)
    scale = (spread + 0.1 * spread.mean() + 1e-6) * learnt.shape[1] ** 0.5
    learnt, scored = ((learnt - mean) / scale).double(), ((scored - mean) / scale).double()
    inverse = torch.linalg.inv(learnt @ learnt.T + 1 + penalty * torch.eye(len(learnt)))
    weights = inverse @ labels.double()
    kernel = scored @ learnt.T + 1
    # Taking one row out of a ridge regression has a closed form.
    scores = kernel @ weights - ((kernel * inverse).sum(1) / inverse.diag())[:, None] * weights
    ranks = scores.argsort(1, descending=True).argsort(1)
    return labels & (ranks < labels.sum(1, keepdim=True))


def _is_loss(lost: Tensor, won: Tensor, size: Tensor, deviations: float, share: float) -> bool:
    """Whether anywhere more was lost than won: by more than chance explains, and by `share` of `size`."""
    return bool(((lost - won > deviations * (lost + won).sqrt()) & (lost - won >= share * size)).any())
