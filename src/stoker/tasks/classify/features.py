"""What a frozen backbone gives the head for each example, whatever its inputs are. It is computed once."""

import hashlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor, nn

from stoker.data.loader import BatchDataset, BatchIndices, Integers
from stoker.models.huggingface.scoring import takes_host_batches
from stoker.models.vision.classifier import class_scores
from stoker.runtime import console
from stoker.runtime.device import Precision, autocast, to_device
from stoker.runtime.files import atomic_file, remove
from stoker.runtime.modes import evaluating
from stoker.runtime.randomness import forked_random

_BATCH_SIZE = 16
_LARGER_ON_GPU = 8
_BATCHES_IN_GPU_CHUNK = 32
_MOST_WORKERS = 8
_UNFINISHED = ".features"
"""Beside a run's data, which is cleared if the run is stopped before it has begun."""

Batching = Callable[[int], Iterable[Integers]]
"""All the examples in batches, which are so many times as large as suits a CPU."""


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
        mode = evaluating(self.model) if self.model.training else nullcontext()
        with self.head.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0])), mode:
            self.model(inputs)
        return given[-1].float()

    def accept_features(self, head: nn.Module | None = None) -> None:
        """Have the model take a batch of features as well as one of examples. Its state dict stays as it is.

        Give `head` if more than the linear layer follows the features.
        """
        head = head or self.head
        whole = self.model.forward

        def forward(inputs: Tensor) -> Any:
            return head(inputs) if inputs.dim() == 2 and inputs.is_floating_point() else whole(inputs)

        self.model.forward = forward


class Features:
    """What the head is given for each example. Until `load`, they are computed as they are asked for."""

    def __init__(
        self,
        frozen: FrozenModel,
        examples: BatchDataset,
        identity: tuple[Any, ...],
        precision: Precision,
        batching: Batching | None = None,
    ) -> None:
        """`identity` tells these examples from any others, for the name of the cache."""
        self.identity = identity
        self.frozen = frozen
        self.examples = examples
        self.precision = precision
        self._batching = batching or (lambda factor: _parts(np.arange(len(examples)), factor * _BATCH_SIZE))
        self._values: NDArray[np.float32] | None = None

    def __getitem__(self, indices: Integers) -> Tensor:
        if self._values is not None:
            return torch.from_numpy(self._values[indices])
        return self._compute(_parts(indices, _BATCH_SIZE))

    def load(self, folder: Path) -> None:
        """Map the features that `folder` has for these examples and this backbone, having computed them if need be."""
        described = (self.frozen.fingerprint(), *self.identity)
        path = folder / f"features-{hashlib.sha256(ascii(described).encode()).hexdigest()[:16]}.npy"
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):  # One rank computes them, and the others wait.
            with suppress(OSError, ValueError, EOFError):
                self._values = np.load(path, mmap_mode="r")
                return
            values = self._compute_all(
                folder.with_name(_UNFINISHED) / f"{path.stem}-{self.precision}-{self._device.type}"
            )
            with atomic_file(path) as temporary, temporary.open("wb") as file:
                np.save(file, values)
        self._values = np.load(path, mmap_mode="r")

    def sample(self) -> float:
        """For a dry run: have one batch stand for all the examples, and return the seconds that all would take."""
        chunks = self._chunks()
        batch = chunks[len(chunks) // 2][0]
        self._compute([batch[:1]])  # The first call is slow.
        start = time.perf_counter()
        first = self._compute([batch]).numpy()
        seconds = time.perf_counter() - start
        self._values = np.broadcast_to(first[:1], (len(self.examples), first.shape[1]))
        return seconds * sum(map(len, chunks))

    @property
    def _device(self) -> torch.device:
        return self.frozen.head.weight.device

    def _chunks(self) -> list[list[Integers]]:
        """The batches that are computed before anything waits for the device or the disk."""
        if self._device.type == "cpu":
            return _parts(list(self._batching(1)), 1)
        return _parts(list(self._batching(_LARGER_ON_GPU)), _BATCHES_IN_GPU_CHUNK)

    def _compute_all(self, path: Path) -> NDArray[np.float32]:
        """Append each chunk to `path`, after the whole ones that a stopped launch has left there."""
        count, width = len(self.examples), self.frozen.head.in_features
        row_bytes = 4 * width
        chunks = self._chunks()
        path.parent.mkdir(exist_ok=True)
        with (
            path.open("ab") as file,
            console.progress(f"Computing the features of {count:,} examples", sum(map(len, chunks))) as advance,
            evaluating(self.frozen.model),
        ):
            stored, done = file.tell() // row_bytes, 0
            for chunk in chunks:
                size = sum(map(len, chunk))
                if done + size > stored:
                    file.truncate(done * row_bytes)
                    file.write(self._compute(chunk).numpy().tobytes())
                    file.flush()
                    os.fsync(file.fileno())
                done += size
                advance(len(chunk))  # Batches take about equally long, and texts do not.
        order = np.concatenate([batch for chunk in chunks for batch in chunk])
        return np.memmap(path, np.float32, "r", shape=(count, width))[order.argsort()]

    def _compute(self, batches: Sequence[Integers]) -> Tensor:
        is_moved = not takes_host_batches(self.frozen.model)
        with autocast(self._device, self.precision):
            all_inputs = (to_device(inputs, self._device) if is_moved else inputs for inputs in self._inputs(batches))
            return torch.cat([self.frozen.features(inputs) for inputs in all_inputs]).cpu()

    def _inputs(self, batches: Sequence[Integers]) -> Iterator[Tensor]:
        """Threads prepare the next few batches, since one cannot keep a GPU busy."""
        workers = min(os.cpu_count() or 1, _MOST_WORKERS)
        with ThreadPoolExecutor(workers) as pool:
            ahead = deque[Future[Any]]()
            for part in batches:
                ahead.append(pool.submit(self.examples.fetch, BatchIndices(part, part)))
                if len(ahead) > workers:
                    yield ahead.popleft().result()[0]
            yield from (batch.result()[0] for batch in ahead)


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

    def whole(self) -> tuple[Tensor, Tensor]:
        indices = np.arange(len(self))
        return self.fetch(BatchIndices(indices, indices))

    def fetch(self, batch: BatchIndices) -> tuple[Tensor, Tensor]:
        return self.features[batch.indices], torch.from_numpy(self.targets(batch.indices))


def _parts(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]
