"""Shards a loader between ranks, so that a script needs no change under torchrun."""

import math
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from stoker.engine.batches import fingerprint
from stoker.runtime.randomness import forked_random
from stoker.runtime.world import World


def length_of(loader: Any) -> int | None:
    """The number of batches, if the loader knows it. A DataLoader has `__len__` even when it does not."""
    try:
        return len(loader)
    except TypeError:
        return None


class ShardedLoader:
    """Shares out the batches that every rank holds alike: rank r takes r, r + size, and so on.

    Where the last round does not reach a rank it gets None, never a duplicate, so all ranks end together.
    """

    def __init__(self, loader: Iterable[Any], world: World) -> None:
        self.loader = loader
        self.world = world

    def __len__(self) -> int:
        return math.ceil(len(self.loader) / self.world.size)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.loader, DataLoader) and _has_listable_batches(self.loader):
            yield from self._load_own_batches(self.loader)
            return
        rank, size = self.world.rank, self.world.size
        if isinstance(self.loader, list | tuple):
            yield from islice(chain(self.loader[rank::size], [None]), len(self))
            return
        # Only rank 0 reads: a stream may shuffle with random numbers that differ between the ranks.
        batches = iter(self.loader if self.world.is_main else ())
        while True:
            shares = list(islice(batches, size))
            is_round, own = self.world.scatter([(bool(shares), batch) for batch in (shares + [None] * size)[:size]])
            if not is_round:
                return
            yield own

    def _load_own_batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        # These two draws are those of iter(loader), so the order is the one that a single process gets.
        worker_seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        order = self.world.broadcast(list(loader.batch_sampler or ()))
        own = order[self.world.rank :: self.world.size]
        generator = torch.Generator().manual_seed(worker_seed ^ self.world.rank)
        yield from with_batches(loader, own, generator)
        yield from [None] * (math.ceil(len(order) / self.world.size) - len(own))


def shard_loader(loader: Iterable[Any], world: World, *, for_evaluation: bool = False) -> Iterable[Any]:
    """This rank's batches: a share of the loader if all ranks hold the same data, else the loader itself."""
    if world.size == 1:
        return loader
    batch_sampler: Any = getattr(loader, "batch_sampler", None)
    if isinstance(loader, DataLoader) and hasattr(batch_sampler, "even_batches"):
        # Accelerate has prepared it, and would fill the last round with examples that were seen already.
        return ShardedLoader(with_batches(loader, batch_sampler.batch_sampler), world)
    sampler = getattr(batch_sampler, "sampler", None)
    if isinstance(loader, DataLoader) and isinstance(sampler, DistributedSampler):
        if not for_evaluation:
            return loader
        # Its padding would count some examples twice.
        size = len(sampler.dataset)  # type: ignore[arg-type]
        step = loader.batch_size or 1
        batches = [list(range(first, min(first + step, size))) for first in range(0, size, step)]
        return with_batches(loader, batches[world.rank :: world.size])
    if isinstance(loader, Iterator):
        first = list(islice(loader, 1))
        sample, loader = fingerprint(first), chain(first, loader)
    else:
        sample = _sample_of(loader)
    return ShardedLoader(loader, world) if len(set(world.gather((length_of(loader), sample)))) == 1 else loader


def _sample_of(loader: Iterable[Any]) -> str:
    """A fingerprint that ranks share if they hold the same data, however they shuffle and augment it."""
    with forked_random(seed=0):
        if isinstance(loader, list | tuple):
            return fingerprint(loader)
        if not (isinstance(loader, DataLoader) and _has_listable_batches(loader)):
            return fingerprint(list(islice(loader, 1)))
        sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
        if type(sampler) in (RandomSampler, SequentialSampler):
            indices: list[Any] = list(range(len(sampler)))  # type: ignore[arg-type]
        else:
            indices = sorted({index for batch in loader.batch_sampler or () for index in batch})
        spread = indices[:: max(1, len(indices) // 8)]
        return fingerprint([spread, [loader.dataset[index] for index in spread]])


def _has_listable_batches(loader: DataLoader[Any]) -> bool:
    is_indexed = not isinstance(loader.dataset, IterableDataset) and isinstance(loader.batch_sampler, Sized)
    return is_indexed and length_of(loader) is not None


def with_batches(loader: DataLoader[Any], batches: Iterable[Any], generator: Any = None) -> DataLoader[Any]:
    kept = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor")
    settings = {name: getattr(loader, name) for name in (*kept, "multiprocessing_context")}
    return DataLoader(loader.dataset, batch_sampler=batches, generator=generator, **settings)
