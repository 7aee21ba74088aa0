"""The feed of any iterable. It cannot seek, so it resumes by replaying the pass from its random state."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from stoker.engine.batches import fingerprint
from stoker.engine.sharding import length_of, own_batches
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.randomness import random_state, set_random_state
from stoker.runtime.world import World


class ReplayingFeed:
    """Windows from a DataLoader, a list or a generator. `current_loader` is asked anew, so it may be replaced."""

    size = position = None

    def __init__(
        self,
        current_loader: Callable[[], Iterable[Any]],
        accumulation: int,
        world: World,
        *,
        endless: bool,
        on_end: Callable[[], None],
        resumable: bool = False,
    ) -> None:
        self.current_loader, self.accumulation, self.world = current_loader, accumulation, world
        self.endless, self.on_end, self.resumable = endless, on_end, resumable
        self.passes = 0
        self._batches: Iterator[Any] | None = None
        self._take_loader()
        if resumable and getattr(self.loader, "persistent_workers", False):
            console.warn(
                "with persistent_workers=True the workers' random state cannot be saved, so a resumed run "
                "will not equal an unbroken one. Set it to False for an exact resume."
            )

    def steps_per_pass(self) -> int | None:
        length = max(self.world.gather(length_of(self.source) or 0))
        return -(-length // self.accumulation) or None

    def next_window(self) -> list[Any]:
        if self.current_loader() is not self.loader:
            self._take_loader()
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
        if self.current_loader() is not self.loader:
            self._take_loader()

    def state_dict(self) -> dict[str, Any]:
        state = {"passes": self.passes, "ranks": self.world.size, "own_generators": self._own_generator_states()}
        if self._batches is None:
            return state
        if hasattr(self.source, "state_dict"):
            return state | {"consumed": self._consumed, "loader": self.source.state_dict()}
        last = {"random": self._before_last_read, "size": len(self._last_read), "hash": fingerprint(self._last_read)}
        return state | {"consumed": self._consumed, "pass_start": self._pass_start, "last_read": last}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Stand where `state` was taken. This uses the global generators, so restore them afterwards."""
        if self.current_loader() is not self.loader:
            self._take_loader()
        self.passes, self._batches = state.get("passes", 0), None
        if "loader" in state:
            self.source.load_state_dict(state["loader"])  # type: ignore[attr-defined]
            self._start_pass()
            self._consumed = state["consumed"]
        elif "pass_start" in state:
            self._replay(state)
        else:
            self._set_own_generators(state.get("own_generators", ()))

    def _replay(self, state: Mapping[str, Any]) -> None:
        set_random_state(state["pass_start"]["random"])
        self._set_own_generators(state["pass_start"]["own_generators"])
        batches, last = self._start_pass(), state["last_read"]
        same_ranks = state["ranks"] == self.world.size
        consumed = -(-state["consumed"] * state["ranks"] // self.world.size)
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

    def _take_loader(self) -> None:
        self.loader = self.current_loader()
        if not isinstance(self.loader, Iterable) and not hasattr(self.loader, "__getitem__"):
            raise InputError(f"The loader must be an iterable of batches, not {type(self.loader).__name__}.")
        self.source = own_batches(self.loader, self.world)
        self._batches = None

    def _start_pass(self) -> Iterator[Any]:
        for holder in (self.loader, *self._samplers()):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(self.passes)
        if self.resumable:
            self._pass_start = {"random": random_state(), "own_generators": self._own_generator_states()}
        self._batches, self._consumed = iter(self.source), 0
        self._last_read: list[Any] = []
        self._before_last_read: Any = None
        return self._batches

    def _read(self, wanted: int) -> list[Any]:
        batches = self._start_pass() if self._batches is None else self._batches
        before = random_state() if self.resumable else None
        read = list(islice(batches, wanted))
        if read:
            self._last_read, self._before_last_read = read, before
            self._consumed += len(read)
        elif self.endless and wanted and not self._consumed:
            raise no_batches_error(self.loader, self.passes)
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


def no_batches_error(loader: Any, passes: int) -> InputError:
    if passes and isinstance(loader, Iterator):
        return InputError(
            "The loader is a generator, and it has run out. To go over the data again, pass a list or a DataLoader, "
            "or replace trainer.train_dataloader in on_dataloader_end."
        )
    return InputError("The loader is empty. Check the data set, and that drop_last does not drop its only batch.")
