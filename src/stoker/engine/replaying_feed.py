"""The feed of any iterable. It cannot seek, so it resumes by replaying the pass from its random state."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from stoker.engine.batches import fingerprint
from stoker.engine.feed import Feed
from stoker.engine.sharding import length_of, shard_loader
from stoker.engine.state import Progress
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.randomness import RandomState, random_state, set_random_state
from stoker.runtime.world import World

MOST_REPLAYED = 200
"""Batches after which a loader that has a state is asked for it again, since that may be costly."""


@dataclass
class ReplayingFeed(Feed):
    """Windows from a DataLoader, a list or a generator. `current_loader` is asked anew, so it may be replaced."""

    current_loader: Callable[[], Iterable[Any]]
    accumulation: int
    world: World
    endless: bool
    on_end: Callable[[], None]
    resumable: bool = False

    def __post_init__(self) -> None:
        self.passes = 0
        self.reshuffles_dataset = True
        self.loader: Any = object()
        self._batches: Iterator[Any] | None = None
        self._marked_random: RandomState | None = None
        self._asked: dict[str, Any] | None = None
        self._follow_loader()
        if self.resumable and getattr(self.loader, "persistent_workers", False):
            console.warn(
                "with persistent_workers=True the workers' random state cannot be saved, so a resumed run "
                "will not equal an unbroken one. Set it to False for an exact resume."
            )

    def steps_per_pass(self) -> int | None:
        length = max(self.world.gather(length_of(self.source) or 0))
        return math.ceil(length / self.accumulation) or None

    def next_window(self) -> list[Any]:
        self._follow_loader()
        window = self._read(self.accumulation)
        while self.endless and len(window) < self.accumulation:
            self.end_pass()
            window += self._read(self.accumulation - len(window))
        return [batch for batch in window if batch is not None] if self.world.size > 1 else window

    def skip_window(self) -> bool:
        return self.world.any(bool(self.next_window()))

    def end_pass(self) -> None:
        self.passes += 1
        self._batches = None
        self.on_end()
        self._follow_loader()

    def fast_forward(self, progress: Progress) -> None:
        if self.endless and (batches := length_of(self.current_loader())):
            # Windows that run on across passes come round to the same batches after this many.
            period = batches // math.gcd(batches, self.accumulation)
            progress = Progress(steps=progress.steps % period)
        super().fast_forward(progress)

    def empty_pass_error(self) -> InputError:
        if not (self.passes and isinstance(self.loader, Iterator)):
            return super().empty_pass_error()
        return InputError(
            "The loader is a generator, and it has run out. To go over the data again, pass a list or a DataLoader, "
            "or replace trainer.train_dataloader in on_dataloader_end."
        )

    def state_dict(self) -> dict[str, Any]:
        state = {"passes": self.passes, "ranks": self.world.size, "own_generators": self._own_generator_states()}
        state["reshuffles_dataset"] = self.reshuffles_dataset
        if self._batches is None:
            return state
        if hasattr(self.source, "state_dict"):
            return state | {"consumed": self._consumed, "loader": self.source.state_dict()}
        last = {"random": self._before_last_read, "size": len(self._last_read), "hash": fingerprint(self._last_read)}
        return state | {"consumed": self._consumed, "pass_start": self._pass_start, "last_read": last}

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
        self.passes = state.get("passes", 0)
        self.reshuffles_dataset = state.get("reshuffles_dataset", False)  # A run of 0.1.0 keeps its order.
        self._batches = None
        if "loader" in state:
            self.source.load_state_dict(state["loader"])  # type: ignore[attr-defined]
            self._start_pass()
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
        batches = self._start_pass()
        last = state["last_read"]
        same_ranks = state["ranks"] == self.world.size
        consumed = math.ceil(state["consumed"] * state["ranks"] / self.world.size)
        self._consumed = sum(1 for _ in islice(batches, consumed - last["size"] if same_ranks else consumed))
        if not same_ranks:
            return
        if self._consumed:  # Otherwise the pass began with the last read, and the generators are right as they are.
            set_random_state(last["random"])
        if fingerprint(self._read(last["size"])) != last["hash"]:
            console.say(
                "Warning: the loader did not give the same batch again where the checkpoint was taken, so this "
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
        self.source = shard_loader(self.loader, self.world)
        self._dataset_epoch = 0
        self._batches = None

    def _start_pass(self) -> Iterator[Any]:
        for holder in (self.loader, *self._samplers()):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(self.passes)
        self._reshuffle_dataset()
        if self.resumable:
            self._pass_start = {"random": random_state(), "own_generators": self._own_generator_states()}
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
            dataset.set_epoch(self.passes)
            self._dataset_epoch = self.passes

    def _read(self, wanted: int) -> list[Any]:
        batches = self._start_pass() if self._batches is None else self._batches
        before = self._marked_random or (random_state() if self.resumable else None)
        self._marked_random = None
        read = list(islice(batches, wanted))
        if read:
            self._last_read = read
            self._before_last_read = before
            self._consumed += len(read)
        elif self.endless and wanted and not self._consumed:
            raise self.empty_pass_error()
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
