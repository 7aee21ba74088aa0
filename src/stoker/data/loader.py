"""Data addressed by position: the order is a function of seed and epoch, and randomness one of seed and position."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker.runtime.errors import InputError

Integers = NDArray[np.int64]

_LARGEST_STORED_ORDER = 2**20


def scramble(values: NDArray[Any], *keys: int) -> NDArray[np.uint64]:
    """Hash each value with the keys (SplitMix64's finaliser). Unlike a generator, it has no state to save."""
    mixed = values.astype(np.uint64)
    for key in keys:
        mixed = mixed + np.uint64((key + 1) * 0x9E3779B97F4A7C15 % 2**64)
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        mixed = mixed ^ (mixed >> np.uint64(31))
    return mixed


class Order(Protocol):
    """Says which examples stand at some places of an epoch. A NumPy array will do."""

    def __getitem__(self, places: Integers, /) -> Integers: ...


class Shuffle:
    """A permutation of `range(size)` in bounded memory, however large the size."""

    def __init__(self, size: int, *keys: int) -> None:
        self.size, self.keys = size, keys
        small = size <= _LARGEST_STORED_ORDER
        self._stored = np.argsort(scramble(np.arange(size), *keys), kind="stable") if small else None

    def __getitem__(self, places: Integers, /) -> Integers:
        if self._stored is not None:
            return self._stored[places]
        # A Feistel network permutes a power of four; what lands beyond the size goes through it again.
        values = self._feistel(places.astype(np.uint64))
        while (beyond := values >= self.size).any():
            values[beyond] = self._feistel(values[beyond])
        return values.astype(np.int64)

    def _feistel(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        bits = ((self.size - 1).bit_length() + 1) // 2
        half, mask = np.uint64(bits), np.uint64(2**bits - 1)
        left, right = values >> half, values & mask
        for round_number in range(4):
            left, right = right, left ^ (scramble(right, *self.keys, round_number) & mask)
        return (left << half) | right


@dataclass(frozen=True)
class BatchIndices:
    """The examples of one micro-batch, and the randomness that belongs to them."""

    indices: Integers
    positions: Integers
    """Each example's place in the whole run: epochs done times their length, plus its place in this epoch."""
    epoch: int = 0
    seed: int = 0

    def uniform(self, columns: int, stream: int = 0) -> NDArray[np.float64]:
        """Numbers in [0, 1), a row per example, that no batch size or number of ranks changes.

        Give each use its own `stream`.
        """
        rows = scramble(self.positions, self.seed, stream)
        cells = scramble(rows[:, None] + np.arange(columns, dtype=np.uint64), stream)
        return (cells >> np.uint64(11)) / 2.0**53


class BatchDataset(Protocol):
    """A data set that builds any batch on request, from its indices alone."""

    def __len__(self) -> int: ...

    def fetch(self, batch: BatchIndices) -> Any: ...


class SeekableLoader:
    """Batches of `examples` that can be reached from any position without reading what came before.

    An update takes the next `global_batch_size` examples of the epoch, however they are cut into micro-batches
    and dealt to ranks. Left unset, it is the batch size times the accumulation times the ranks.
    """

    def __init__(
        self,
        examples: BatchDataset,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        global_batch_size: int | None = None,
        num_workers: int = 0,
    ) -> None:
        if batch_size < 1:
            raise InputError(f"The batch size must be at least 1, not {batch_size}.")
        self.examples, self.batch_size, self.shuffle, self.seed = examples, batch_size, shuffle, seed
        self.global_batch_size, self.num_workers = global_batch_size, num_workers
        self._cached_order: tuple[int, Order] | None = None

    def __len__(self) -> int:
        return math.ceil(len(self.examples) / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        """The first epoch, for use outside a Trainer."""
        return map(self.examples.fetch, self.batch_indices(0, len(self.examples)))

    def order(self, epoch: int) -> Order:
        """The order of one shuffled epoch. Override it to group examples, for instance by length."""
        return Shuffle(len(self.examples), self.seed, epoch)

    def batch_indices(self, start: int, stop: int, rank: int = 0, ranks: int = 1) -> Iterator[BatchIndices]:
        """One rank's micro-batches of the positions from `start` up to `stop`, which lie in one epoch."""
        epoch = start // len(self.examples)
        for first in range(start + rank * self.batch_size, stop, ranks * self.batch_size):
            positions = np.arange(first, min(first + self.batch_size, stop), dtype=np.int64)
            places = positions - epoch * len(self.examples)
            yield BatchIndices(self._order_of(epoch)[places] if self.shuffle else places, positions, epoch, self.seed)

    def span(self, update: int, global_batch_size: int, origin: int = 0) -> tuple[int, int]:
        """The positions that an update covers, counting updates from 0 at the position `origin`.

        An epoch ends with a short update rather than spill over.
        """
        size = len(self.examples)
        start, epoch_end = origin + update * global_batch_size, (origin // size + 1) * size
        if start >= epoch_end:
            left_in_first_epoch = self.updates_between(origin, epoch_end, global_batch_size)
            epochs, within = divmod(update - left_in_first_epoch, math.ceil(size / global_batch_size))
            start, epoch_end = epoch_end + epochs * size + within * global_batch_size, epoch_end + (epochs + 1) * size
        return start, min(start + global_batch_size, epoch_end)

    def updates_between(self, origin: int, epoch_end: int, global_batch_size: int) -> int:
        """How many updates lead from the position `origin` to the end of some epoch."""
        size = len(self.examples)
        epochs, rest = divmod(max(epoch_end - origin, 0), size)
        return epochs * math.ceil(size / global_batch_size) + math.ceil(rest / global_batch_size)

    def _order_of(self, epoch: int) -> Order:
        if self._cached_order is None or self._cached_order[0] != epoch:
            self._cached_order = epoch, self.order(epoch)
        return self._cached_order[1]
