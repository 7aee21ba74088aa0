"""Turns the first SIGTERM or Ctrl-C into a request to stop after the update."""

import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, Self

from stoker.runtime import console


class Interrupted(SystemExit):
    """A signal stopped the run, after a checkpoint. The exit status is 128 plus its number."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class StopSignals:
    """While entered, a signal only sets `received`. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Any] = {}
        self._owner = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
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
                os.write(2, b"\nFinishing this update and saving. Press Ctrl-C again to quit at once.\n")
