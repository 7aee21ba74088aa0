"""The ranks of a run, and how they agree. One process is a world of one, in which agreeing costs nothing."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stoker.runtime.errors import StokerError, TrainingError

T = TypeVar("T")

TIMEOUT_SECONDS = 1800


class World:
    """Exchanges small host values over gloo, so that agreeing never waits for a GPU."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank()
        self.size = 1 if group is None else dist.get_world_size()
        self.is_main = self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        """One rank's value, on every rank."""
        holder = [value]
        if self.size > 1:
            dist.broadcast_object_list(holder, src=source, group=self.group)
        return holder[0]

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def together(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank and gather the results. If it fails on one, it raises on all."""
        if self.size == 1:
            return [action()]
        try:
            result, failure = action(), None
        except Exception as error:
            explained = isinstance(error, StokerError | OSError)
            self.gather((None, error if explained else TrainingError(f"Rank {self.rank} failed: {error!r}")))
            raise
        outcomes = self.gather((result, failure))
        for _, remote_failure in outcomes:
            if remote_failure is not None:
                raise remote_failure
        return [result for result, _ in outcomes]

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 while the others wait. All get its result, or its error."""
        results: list[Any] = self.together(action if self.is_main else lambda: None)  # type: ignore[arg-type]
        return results[0]


_joined: tuple[Any, World] | None = None


def join_world() -> World:
    """The world of this process. Under torchrun the first call meets the other ranks."""
    global _joined
    if not dist.is_available() or not (dist.is_initialized() or int(os.environ.get("WORLD_SIZE", "1")) > 1):
        return World()
    timeout = timedelta(seconds=float(os.environ.get("STOKER_TIMEOUT_SECONDS", TIMEOUT_SECONDS)))
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=timeout)
    if _joined is None or _joined[0] is not dist.group.WORLD:
        _joined = dist.group.WORLD, World(dist.new_group(backend="gloo", timeout=timeout))
    return _joined[1]
