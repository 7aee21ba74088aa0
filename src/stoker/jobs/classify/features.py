"""Training a head on features that the backbone computes once."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stoker.data.images.cache import writing
from stoker.data.images.examples import EvaluationExamples, TrainingExamples
from stoker.data.loader import Draw, Integers
from stoker.models.vision.frozen import FrozenModel
from stoker.runtime import console
from stoker.runtime.device import Precision, autocast
from stoker.runtime.files import atomic_file

_BATCH_SIZE = 16
_HEAD_PENALTY = 0.05
_HEAD_ITERATIONS = 100


class Features:
    """What the head is given for each image. Until `load`, they are computed as they are asked for."""

    def __init__(self, frozen: FrozenModel, examples: EvaluationExamples, precision: Precision) -> None:
        self.frozen = frozen
        self.examples = examples
        self.precision = precision
        self._values: NDArray[np.float32] | None = None

    def __getitem__(self, indices: Integers) -> Tensor:
        if self._values is not None:
            return torch.from_numpy(self._values[indices])
        return torch.cat([self._compute(part) for part in _batches(indices)])

    def load(self, folder: Path) -> None:
        """Map the features that `folder` has for these images and this backbone, having computed them if need be."""
        described = (self.frozen.fingerprint(), self.examples.preprocessing, self.examples.images.fingerprint())
        path = folder / f"features-{hashlib.sha256(ascii(described).encode()).hexdigest()[:16]}.npy"
        with writing(path):
            with suppress(OSError, ValueError, EOFError):
                self._values = np.load(path, mmap_mode="r")
                return
            with atomic_file(path) as draft:
                self._write(draft)
        self._values = np.load(path, mmap_mode="r")

    def sample(self) -> float:
        """For a dry run: have one batch stand for all the images, and return the seconds that all would take."""
        indices = np.arange(len(self.examples))
        self._compute(indices[:1])  # The first call is slow.
        start = time.perf_counter()
        first = self._compute(indices[:_BATCH_SIZE]).numpy()
        seconds = time.perf_counter() - start
        self._values = np.broadcast_to(first[:1], (len(indices), first.shape[1]))
        return seconds * len(indices) / len(first)

    def _write(self, path: Path) -> None:
        count = len(self.examples)
        values = np.lib.format.open_memmap(path, "w+", np.float32, (count, self.frozen.head.in_features))
        with console.progress(f"Computing the features of {count:,} images", count) as advance:
            for indices in _batches(np.arange(count)):
                values[indices] = self._compute(indices).numpy()
                advance(len(indices))
        values.flush()

    def _compute(self, indices: Integers) -> Tensor:
        device = self.frozen.head.weight.device
        pixels, _ = self.examples.fetch(Draw(indices, indices))
        with autocast(device, self.precision):
            return self.frozen.features(pixels.to(device)).cpu()


@dataclass(frozen=True)
class FeatureExamples:
    """The batches of `examples`, with features in place of pixels."""

    examples: TrainingExamples | EvaluationExamples
    features: Features

    def __len__(self) -> int:
        return len(self.examples)

    def fetch(self, draw: Draw) -> tuple[Tensor, Tensor]:
        return self.features[draw.indices], torch.from_numpy(self.examples.targets(draw.indices))


def fit_head(head: nn.Linear, examples: FeatureExamples, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Solve for the best head on the backbone as it is, which is where tuning both then starts."""
    indices = np.arange(len(examples))
    features, targets = (part.to(head.weight.device) for part in examples.fetch(Draw(indices, indices)))
    solver = torch.optim.LBFGS(head.parameters(), max_iter=_HEAD_ITERATIONS, line_search_fn="strong_wolfe")
    penalty = _HEAD_PENALTY * features.var(0).sum() / len(features)

    def objective() -> Tensor:
        solver.zero_grad()
        total = loss(head(features), targets) + penalty * head.weight.square().sum() / 2
        total.backward()
        return total

    solver.step(objective)
    solver.zero_grad()


def _batches(indices: Integers) -> list[Integers]:
    return [indices[start : start + _BATCH_SIZE] for start in range(0, len(indices), _BATCH_SIZE)]
