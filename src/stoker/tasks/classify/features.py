"""Training a head on features that the backbone computes once."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stoker.data.loader import BatchIndices, Integers
from stoker.models.vision.frozen import FrozenModel
from stoker.runtime import console
from stoker.runtime.device import Precision, autocast
from stoker.runtime.files import atomic_file, remove
from stoker.tasks.classify.images.cache import writing
from stoker.tasks.classify.images.examples import EvaluationExamples, TrainingExamples

_BATCH_SIZE = 16
_HEAD_PENALTY = 0.05
_HEAD_ITERATIONS = 100
_UNFINISHED = ".features"
"""Beside a run's data, which is cleared if the run is stopped before it has begun."""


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
            values = self._compute_all(folder.with_name(_UNFINISHED) / f"{path.stem}-{self.precision}")
            with atomic_file(path) as temporary, temporary.open("wb") as file:
                np.save(file, values)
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

    def _compute_all(self, path: Path) -> NDArray[np.float32]:
        """Append each batch to `path`, after the whole ones that a stopped launch has left there."""
        count, width = len(self.examples), self.frozen.head.in_features
        row_bytes = 4 * width
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file, console.progress(f"Computing the features of {count:,} images", count) as advance:
            done = file.tell() // row_bytes // _BATCH_SIZE * _BATCH_SIZE
            file.truncate(done * row_bytes)
            advance(done)
            for indices in _batches(np.arange(done, count)):
                file.write(self._compute(indices).float().numpy().tobytes())
                file.flush()
                os.fsync(file.fileno())
                advance(len(indices))
        return np.memmap(path, np.float32, "r", shape=(count, width))

    def _compute(self, indices: Integers) -> Tensor:
        device = self.frozen.head.weight.device
        pixels, _ = self.examples.fetch(BatchIndices(indices, indices))
        with autocast(device, self.precision):
            return self.frozen.features(pixels.to(device)).cpu()


def drop_unfinished(folder: Path) -> None:
    """For when the run has begun, and so keeps the features in `folder`."""
    remove(folder.with_name(_UNFINISHED))


@dataclass(frozen=True)
class FeatureExamples:
    """The batches of `examples`, with features in place of pixels."""

    examples: TrainingExamples | EvaluationExamples
    features: Features

    def __len__(self) -> int:
        return len(self.examples)

    def fetch(self, batch: BatchIndices) -> tuple[Tensor, Tensor]:
        return self.features[batch.indices], torch.from_numpy(self.examples.targets(batch.indices))


def fit_head(head: nn.Linear, examples: FeatureExamples, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Solve for the best head on the backbone as it is, which is where tuning both then starts."""
    indices = np.arange(len(examples))
    features, targets = (part.to(head.weight.device) for part in examples.fetch(BatchIndices(indices, indices)))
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
