"""Turns the first signal into a request to stop after the update, or inside an evaluation."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, Self

from stoker.runtime import console

OTHER_SIGNALS = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, name)]
"""A closed terminal and schedulers send these. They are taken only where they would end the process, unlike nohup's."""

_ask_to_stop: Callable[[bool], None] | None = None
_is_stoppable = False


@contextmanager
def asked_at_stop_points(ask: Callable[[bool], None]) -> Iterator[None]:
    """Within the block, `stop_point` calls `ask`, which raises to stop."""
    global _ask_to_stop
    before = _ask_to_stop
    _ask_to_stop = ask
    try:
        yield
    finally:
        _ask_to_stop = before


@contextmanager
def stoppable() -> Iterator[None]:
    """Around work that changes nothing and is done again on resuming, such as validation."""
    global _is_stoppable
    _is_stoppable = True
    try:
        yield
    finally:
        _is_stoppable = False


def stop_point(*, on_all_ranks: bool = False) -> None:
    """A signal or the time limit may end `stoppable` work here. Ranks stop only where all come equally often."""
    if _is_stoppable and _ask_to_stop:
        _ask_to_stop(on_all_ranks)


class Interrupted(SystemExit):
    """A signal stopped the run, after a checkpoint. The exit status is 128 plus its number."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class OutOfTime(Interrupted):
    """The time limit stopped the run, after a checkpoint. That is no failure."""

    def __init__(self) -> None:
        SystemExit.__init__(self, 0)


class StopSignals:
    """While entered, a signal only sets `received`. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Any] = {}
        self._owner = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            fatal = [number for number in OTHER_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
            for number in (signal.SIGINT, signal.SIGTERM, *fatal):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._owner:
            # A forked worker outlives Ctrl-C, to serve the update in progress, but its parent may terminate it.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)
            return
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.received and hasattr(signal, "SIGCHLD"):
            # Schedulers signal a loader's workers too, and torch would raise mid-update as soon as one has died.
            self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.received = self.received or number
        if console.is_main_process():
            with suppress(OSError):  # Unbuffered, since the signal may have come in the middle of a print.
                os.write(2, b"\nSaving as soon as it is safe. Press Ctrl-C again to quit at once.\n")
