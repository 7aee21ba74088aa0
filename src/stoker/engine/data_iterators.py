"""Hands the loop the batches of one update after another, and knows where in the data it stands.

A `SeekableLoader` resumes by position. Any other iterable resumes by replaying the epoch from its random state.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from torch.utils.data import DataLoader

from stoker.data.loader import SeekableLoader
from stoker.engine.batches import fingerprint
from stoker.engine.sharding import length_of, shard_loader
from stoker.engine.state import FitProgress
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.randomness import RandomState, random_state, set_random_state
from stoker.runtime.world import World

UPDATES_AHEAD = 2


class DataIterator(Protocol):
    """A source of batches. At the end of an epoch it is empty until `end_epoch` is called, unless it is endless."""

    endless: bool
    size: int | None = None
    """Examples in an epoch, if they are addressed by position."""
    position: int | None = None
    """Examples consumed over all epochs, if they are addressed by position."""

    def steps_in_data(self) -> int | None: ...

    def next_batches(self) -> list[Any]:
        """This rank's batches for the next update."""

    def skip_batches(self) -> bool:
        """Move past the next update's batches. False if the epoch had none left."""

    def end_epoch(self) -> None: ...

    def fast_forward(self, progress: FitProgress) -> None:
        """Go to where `progress` stands, when there is no stored state to load."""
        for _ in range(progress.steps if self.endless else progress.steps_in_epoch):
            self.skip_batches()

    def empty_epoch_error(self) -> InputError:
        return InputError("The loader is empty. Check the data set, and that drop_last does not drop its only batch.")

    def state_dict(self) -> dict[str, Any]: ...

    def mark(self, random: RandomState) -> Callable[[], dict[str, Any]]:
        """A function that gives the present state, also after more is read. It is called just before each read.

        `random` is the generators' present state, which is too costly to take twice.
        """
        return self.state_dict().copy

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class SeekingIterator(DataIterator):
    """The iterator of a `SeekableLoader`. Its whole state is one number, whatever the number of ranks."""

    def __init__(
        self, loader: SeekableLoader, accumulation: int, world: World, *, endless: bool, on_end: Callable[[], None]
    ) -> None:
        self.size: int = len(loader.examples)
        if not self.size:
            raise InputError("The data has no examples. Check the files, and any filter or split applied to them.")
        self.loader = loader
        self.world = world
        self.endless = endless
        self.on_end = on_end
        self.examples_per_update = loader.global_batch_size or loader.batch_size * accumulation * world.size
        self.position: int = 0
        self.epoch_end = self.size
        self._pool = ThreadPoolExecutor(loader.num_workers, "stoker-data") if loader.num_workers else None
        self._ahead: dict[int, list[Future[Any]]] = {}

    def steps_in_data(self) -> int:
        return math.ceil(self.size / self.examples_per_update)

    def next_batches(self) -> list[Any]:
        start = self.position
        if not self.skip_batches():
            return []
        if self._pool is None:
            return [self.loader.examples.fetch(batch) for batch in self._batch_indices(start)]
        wanted = [self.loader.span(ahead, self.examples_per_update, start)[0] for ahead in range(UPDATES_AHEAD + 1)]
        fetch = self.loader.examples.fetch
        self._ahead = {
            first: self._ahead.get(first) or [self._pool.submit(fetch, batch) for batch in self._batch_indices(first)]
            for first in wanted
        }
        return [future.result() for future in self._ahead.pop(start)]

    def skip_batches(self) -> bool:
        if self.position == self.epoch_end:
            if not self.endless:
                return False
            self.end_epoch()
        self.position = min(self.position + self.examples_per_update, self.epoch_end)
        return True

    def end_epoch(self) -> None:
        self.epoch_end = self.position + self.size
        self.on_end()

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "pass_end": self.epoch_end, "size": self.size}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._ahead = {}  # They may have been cut to another batch size.
        if state.get("size") == self.size:  # A fork onto other data starts at its beginning.
            self.position = state["position"]
            self.epoch_end = state["pass_end"]

    def _batch_indices(self, start: int) -> Any:
        return self.loader.batch_indices(
            *self.loader.span(0, self.examples_per_update, start), self.world.rank, self.world.size
        )


MOST_REPLAYED = 200
"""Batches after which a loader that has a state is asked for it again, since that may be costly."""


@dataclass
class ReplayingIterator(DataIterator):
    """Reads a DataLoader, a list or a generator. `current_loader` is asked anew, so it may be replaced."""

    current_loader: Callable[[], Iterable[Any]]
    accumulation: int
    world: World
    endless: bool
    on_end: Callable[[], None]
    resumable: bool = False

    def __post_init__(self) -> None:
        self.epochs_read = 0
        self.reshuffles_dataset = True
        self.loader: Any = object()
        self._batches: Iterator[Any] | None = None
        self._marked_random: RandomState | None = None
        self._asked: dict[str, Any] | None = None
        self._follow_loader()

    def steps_in_data(self) -> int | None:
        length = max(self.world.gather(length_of(self.source) or 0))
        return math.ceil(length / self.accumulation) or None

    def next_batches(self) -> list[Any]:
        self._follow_loader()
        batches = self._read(self.accumulation)
        while self.endless and len(batches) < self.accumulation:
            self.end_epoch()
            batches += self._read(self.accumulation - len(batches))
        return [batch for batch in batches if batch is not None] if self.world.size > 1 else batches

    def skip_batches(self) -> bool:
        return self.world.any(bool(self.next_batches()))

    def end_epoch(self) -> None:
        self.epochs_read += 1
        self._batches = None
        self.on_end()
        self._follow_loader()

    def fast_forward(self, progress: FitProgress) -> None:
        if self.endless and (batches := length_of(self.current_loader())):
            # Updates that run on across epochs come round to the same batches after this many.
            period = batches // math.gcd(batches, self.accumulation)
            progress = FitProgress(steps=progress.steps % period)
        super().fast_forward(progress)

    def empty_epoch_error(self) -> InputError:
        if not (self.epochs_read and isinstance(self.loader, Iterator)):
            return super().empty_epoch_error()
        return InputError(
            "The loader is a generator, and it has run out. To go over the data again, pass a list or a DataLoader, "
            "or replace trainer.train_dataloader in on_dataloader_end."
        )

    def state_dict(self) -> dict[str, Any]:
        state = {"passes": self.epochs_read, "ranks": self.world.size, "own_generators": self._own_generator_states()}
        state["reshuffles_dataset"] = self.reshuffles_dataset
        if self._batches is None:
            return state
        if hasattr(self.source, "state_dict"):
            return state | {"consumed": self._consumed, "loader": self.source.state_dict()}
        last = {"random": self._before_last_read, "size": len(self._last_read), "hash": fingerprint(self._last_read)}
        return state | {"consumed": self._consumed, "pass_start": self._epoch_start, "last_read": last}

    def mark(self, random: RandomState) -> Callable[[], dict[str, Any]]:
        self._marked_random = random
        if self._batches is None:
            return self.state_dict().copy
        if not hasattr(self.source, "state_dict"):
            return copy.copy(self).state_dict
        if self._asked is None or self._consumed - self._asked["consumed"] > MOST_REPLAYED:
            self._asked = copy.deepcopy(self.state_dict())
        return (self._asked | {"read_since": self._consumed - self._asked["consumed"]}).copy

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Stand where `state` was taken. This uses the global generators, so restore them afterwards."""
        self._follow_loader()
        self.epochs_read = state.get("passes", 0)
        self.reshuffles_dataset = state.get("reshuffles_dataset", False)  # A run of 0.1.0 keeps its order.
        self._batches = None
        if "loader" in state:
            self.source.load_state_dict(state["loader"])  # type: ignore[attr-defined]
            self._start_epoch()
            self._consumed = state["consumed"]
            for _ in range(state.get("read_since", 0)):
                self._read(1)
        elif "pass_start" in state:
            self._replay(state)
        else:
            self._set_own_generators(state.get("own_generators", ()))

    def _replay(self, state: Mapping[str, Any]) -> None:
        set_random_state(state["pass_start"]["random"])
        self._set_own_generators(state["pass_start"]["own_generators"])
        batches = self._start_epoch()
        last = state["last_read"]
        same_ranks = state["ranks"] == self.world.size
        consumed = math.ceil(state["consumed"] * state["ranks"] / self.world.size)
        self._consumed = sum(1 for _ in islice(batches, consumed - last["size"] if same_ranks else consumed))
        if not same_ranks:
            return
        if self._consumed:  # Otherwise the epoch began with the last read, and the generators are right as they are.
            set_random_state(last["random"])
        if fingerprint(self._read(last["size"])) != last["hash"]:
            console.say(
                "The loader did not give the same batch again where the checkpoint was taken, so this "
                "resume is not exact. The data has changed, or the loader has random state of its own; "
                "give it state_dict and load_state_dict.",
                every_rank=True,
            )

    def _follow_loader(self) -> None:
        if self.current_loader() is self.loader:
            return
        self.loader = self.current_loader()
        if not isinstance(self.loader, Iterable) and not hasattr(self.loader, "__getitem__"):
            raise InputError(f"The loader must be an iterable of batches, not {type(self.loader).__name__}.")
        self.source = shard_loader(_with_fresh_workers(self.loader) if self.resumable else self.loader, self.world)
        self._dataset_epoch = 0
        self._batches = None

    def _start_epoch(self) -> Iterator[Any]:
        for holder in (self.loader, *self._samplers()):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(self.epochs_read)
        self._reshuffle_dataset()
        if self.resumable:
            self._epoch_start = {"random": random_state(), "own_generators": self._own_generator_states()}
        self._batches = iter(self.source)
        self._consumed = 0
        self._last_read: list[Any] = []
        self._before_last_read: Any = None
        self._asked = self._marked_random = None
        return self._batches

    def _reshuffle_dataset(self) -> None:
        """A stream shuffles by its epoch. If that is not what was last set here, the script looks after it."""
        dataset: Any = getattr(self.loader, "dataset", None)
        is_ours = getattr(dataset, "epoch", 0) in (0, self._dataset_epoch)
        if self.reshuffles_dataset and hasattr(dataset, "set_epoch") and is_ours:
            dataset.set_epoch(self.epochs_read)
            self._dataset_epoch = self.epochs_read

    def _read(self, wanted: int) -> list[Any]:
        batches = self._start_epoch() if self._batches is None else self._batches
        before = self._marked_random or (random_state() if self.resumable else None)
        self._marked_random = None
        read = list(islice(batches, wanted))
        if read:
            self._last_read = read
            self._before_last_read = before
            self._consumed += len(read)
        elif self.endless and wanted and not self._consumed:
            raise self.empty_epoch_error()
        return list(read)

    def _samplers(self) -> list[Any]:
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        return [getattr(self.loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]

    def _own_generators(self) -> list[Any]:
        candidates = (getattr(holder, "generator", None) for holder in (self.loader, *self._samplers()))
        return [generator for generator in candidates if hasattr(generator, "get_state")]

    def _own_generator_states(self) -> list[Any]:
        return [generator.get_state() for generator in self._own_generators()]

    def _set_own_generators(self, states: Iterable[Any]) -> None:
        for generator, state in zip(self._own_generators(), states, strict=False):
            generator.set_state(state)


def _with_fresh_workers(loader: Any) -> Any:
    """Persistent workers carry their random state into the next epoch, where no checkpoint can reach it."""
    if not (isinstance(loader, DataLoader) and loader.persistent_workers):
        return loader
    console.say("The loader's workers start anew in each epoch, so that the run can resume exactly.")
    loader = copy.copy(loader)
    vars(loader)["persistent_workers"] = False  # A DataLoader refuses plain assignment once it is built.
    return loader
