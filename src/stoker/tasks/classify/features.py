"""Trains a linear head on features that a frozen backbone computes once, whatever its inputs are."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor, nn

from stoker.data.loader import BatchDataset, BatchIndices, Integers
from stoker.models.vision.classifier import class_scores
from stoker.runtime import console
from stoker.runtime.device import Precision, autocast
from stoker.runtime.files import atomic_file, remove
from stoker.runtime.modes import evaluating
from stoker.runtime.randomness import forked_random

_BATCH_SIZE = 16
_HEAD_PENALTY = 0.05
_HEAD_ITERATIONS = 100
_UNFINISHED = ".features"
"""Beside a run's data, which is cleared if the run is stopped before it has begun."""


@dataclass(frozen=True)
class FrozenModel:
    """A model in which only `head` learns, and whose output is that layer's."""

    model: nn.Module
    head: nn.Linear

    @classmethod
    def of(cls, model: nn.Module, inputs: Tensor) -> "FrozenModel | None":
        """None unless training on features would equal training on examples, as tried on these."""
        learning = [
            layer for layer in model.modules() if any(weight.requires_grad for weight in layer.parameters(False))
        ]
        if len(learning) != 1 or not isinstance(learning[0], nn.Linear):
            return None
        frozen = cls(model, learning[0])
        with torch.no_grad(), forked_random():
            expected = frozen.head(frozen.features(inputs))
            in_training = class_scores(model.train()(inputs))
        return frozen if torch.equal(in_training, expected) else None

    @classmethod
    def under_new_head(cls, model: nn.Module, new_weights: Iterable[str], inputs: Tensor) -> "FrozenModel | None":
        """A model that is yet to be tuned whole. None unless all that is new in it is one layer at its end."""
        new = [model.get_submodule(name) for name in {name.rpartition(".")[0] for name in new_weights}]
        if len(new) != 1 or not isinstance(new[0], nn.Linear):
            return None
        frozen = cls(model, new[0])
        with torch.no_grad(), evaluating(model):
            return frozen if torch.equal(class_scores(model(inputs)), frozen.head(frozen.features(inputs))) else None

    def fingerprint(self) -> str:
        """Of the first few values of each weight below the head, which any tuning changes."""
        own = {id(weight) for weight in self.head.parameters()}
        starts = [weight.detach().flatten()[:16].cpu() for weight in self.model.parameters() if id(weight) not in own]
        return hashlib.sha256(torch.cat(starts).float().numpy().tobytes()).hexdigest()

    @torch.no_grad()
    def features(self, inputs: Tensor) -> Tensor:
        """What the head is given for each of these examples."""
        given: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0])), evaluating(self.model):
            self.model(inputs)
        return given[-1].float()

    def accept_features(self) -> None:
        """Have the model take a batch of features as well as one of examples. Its state dict stays as it is."""
        whole = self.model.forward

        def forward(inputs: Tensor) -> Any:
            return self.head(inputs) if inputs.dim() == 2 and inputs.is_floating_point() else whole(inputs)

        self.model.forward = forward


class Features:
    """What the head is given for each example. Until `load`, they are computed as they are asked for."""

    def __init__(
        self, frozen: FrozenModel, examples: BatchDataset, identity: tuple[Any, ...], precision: Precision
    ) -> None:
        """`identity` tells these examples from any others, for the name of the cache."""
        self.identity = identity
        self.frozen = frozen
        self.examples = examples
        self.precision = precision
        self._values: NDArray[np.float32] | None = None

    def __getitem__(self, indices: Integers) -> Tensor:
        if self._values is not None:
            return torch.from_numpy(self._values[indices])
        return torch.cat([self._compute(part) for part in _batches(indices)])

    def load(self, folder: Path) -> None:
        """Map the features that `folder` has for these examples and this backbone, having computed them if need be."""
        described = (self.frozen.fingerprint(), *self.identity)
        path = folder / f"features-{hashlib.sha256(ascii(described).encode()).hexdigest()[:16]}.npy"
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):  # One rank computes them, and the others wait.
            with suppress(OSError, ValueError, EOFError):
                self._values = np.load(path, mmap_mode="r")
                return
            values = self._compute_all(folder.with_name(_UNFINISHED) / f"{path.stem}-{self.precision}")
            with atomic_file(path) as temporary, temporary.open("wb") as file:
                np.save(file, values)
        self._values = np.load(path, mmap_mode="r")

    def sample(self) -> float:
        """For a dry run: have one batch stand for all the examples, and return the seconds that all would take."""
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
        with (
            path.open("ab") as file,
            console.progress(f"Computing the features of {count:,} examples", count) as advance,
        ):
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
        inputs, _ = self.examples.fetch(BatchIndices(indices, indices))
        with autocast(device, self.precision):
            return self.frozen.features(inputs.to(device)).cpu()


def drop_unfinished(folder: Path) -> None:
    """For when all features are whole in `folder`."""
    remove(folder.with_name(_UNFINISHED))


@dataclass(frozen=True)
class FeatureExamples:
    """Batches with features in place of inputs."""

    features: Features
    targets: Callable[[Integers], NDArray[Any]]

    def __len__(self) -> int:
        return len(self.features.examples)

    def fetch(self, batch: BatchIndices) -> tuple[Tensor, Tensor]:
        return self.features[batch.indices], torch.from_numpy(self.targets(batch.indices))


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
