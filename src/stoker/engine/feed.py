"""Hands the loop one window of batches after another, and knows where in the data it stands."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from stoker.data.loader import SeekableLoader
from stoker.engine.state import Progress
from stoker.runtime.errors import InputError
from stoker.runtime.randomness import RandomState
from stoker.runtime.world import World

WINDOWS_AHEAD = 2


class Feed(Protocol):
    """A source of windows. At the end of a pass it is empty until `end_pass` is called, unless it is endless."""

    endless: bool
    size: int | None = None
    """Examples in a pass, if they are addressed by position."""
    position: int | None = None
    """Examples consumed over all passes, if they are addressed by position."""

    def steps_per_pass(self) -> int | None: ...

    def next_window(self) -> list[Any]:
        """This rank's batches for the next update."""

    def skip_window(self) -> bool:
        """Move past the next update's batches. False if the pass had none left."""

    def end_pass(self) -> None: ...

    def fast_forward(self, progress: Progress) -> None:
        """Go to where `progress` stands, when there is no stored state to load."""
        for _ in range(progress.steps if self.endless else progress.steps_in_epoch):
            self.skip_window()

    def empty_pass_error(self) -> InputError:
        return InputError("The loader is empty. Check the data set, and that drop_last does not drop its only batch.")

    def state_dict(self) -> dict[str, Any]: ...

    def mark(self, random: RandomState) -> Callable[[], dict[str, Any]]:
        """A function that gives the present state, also after more is read. It is called just before each read.

        `random` is the generators' present state, which is too costly to take twice.
        """
        return self.state_dict().copy

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class SeekingFeed(Feed):
    """The feed of a `SeekableLoader`. Its whole state is one number, whatever the number of ranks."""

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
        self.window_size = loader.global_batch_size or loader.batch_size * accumulation * world.size
        self.position: int = 0
        self.pass_end = self.size
        self._pool = ThreadPoolExecutor(loader.num_workers, "stoker-feed") if loader.num_workers else None
        self._ahead: dict[int, list[Future[Any]]] = {}

    def steps_per_pass(self) -> int:
        return math.ceil(self.size / self.window_size)

    def next_window(self) -> list[Any]:
        start = self.position
        if not self.skip_window():
            return []
        if self._pool is None:
            return [self.loader.examples.fetch(batch) for batch in self._draws(start)]
        wanted = [self.loader.span(ahead, self.window_size, start)[0] for ahead in range(WINDOWS_AHEAD + 1)]
        fetch = self.loader.examples.fetch
        self._ahead = {
            first: self._ahead.get(first) or [self._pool.submit(fetch, batch) for batch in self._draws(first)]
            for first in wanted
        }
        return [future.result() for future in self._ahead.pop(start)]

    def skip_window(self) -> bool:
        if self.position == self.pass_end:
            if not self.endless:
                return False
            self.end_pass()
        self.position = min(self.position + self.window_size, self.pass_end)
        return True

    def end_pass(self) -> None:
        self.pass_end = self.position + self.size
        self.on_end()

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "pass_end": self.pass_end, "size": self.size}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._ahead = {}  # They may have been cut to another batch size.
        if state.get("size") == self.size:  # A fork onto other data starts at its beginning.
            self.position = state["position"]
            self.pass_end = state["pass_end"]

    def _draws(self, start: int) -> Any:
        return self.loader.batch_indices(
            *self.loader.span(0, self.window_size, start), self.world.rank, self.world.size
        )
