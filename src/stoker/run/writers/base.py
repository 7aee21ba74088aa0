"""What every destination for logged numbers can do, and a group of them that acts as one."""

import itertools
import numbers
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from stoker.runtime.console import warn
from stoker.runtime.errors import InputError

Event = tuple[str, float, int]
Row = dict[str, float | None]

MOST_UNWRITTEN = 1000


class LogWriter:
    """Takes `(tag, value, step)` events. This base class discards them.

    A killed process loses no event for which `write_events` has returned.
    A closed writer opens again when it is next used.
    """

    def write_events(self, events: Iterable[Event]) -> None:
        """Record each value under its tag, at its step."""

    def rewind(self, step: int) -> None:
        """Forget everything after `step`, so that a resumed run logs each step once."""

    def set_aside(self) -> None:
        """Start an empty log, keeping what an earlier run wrote here under another name."""

    def flush(self) -> None:
        """Wait until what was written would survive a power cut. Worth calling before a checkpoint."""

    def close(self) -> None:
        """Release files and connections."""


class WriterGroup(LogWriter):
    """Sends the same events to several writers. One whose disk fails is reported, and training goes on.

    What it could not write is tried again with the next events, and before a checkpoint.
    """

    def __init__(self, writers: Iterable[LogWriter]) -> None:
        self.writers = list(writers)
        self._reported: set[LogWriter] = set()
        self._unwritten: dict[LogWriter, list[Event]] = {}

    def write_events(self, events: Iterable[Event]) -> None:
        listed = list(events)
        self._each(lambda writer: self._write(writer, listed))

    def rewind(self, step: int) -> None:
        self._unwritten = {key: [item for item in kept if item[2] <= step] for key, kept in self._unwritten.items()}
        self._each(lambda writer: writer.rewind(step))

    def set_aside(self) -> None:
        self._each(lambda writer: writer.set_aside())

    def flush(self) -> None:
        if self._unwritten:
            self.write_events([])
        self._each(lambda writer: writer.flush())

    def close(self) -> None:
        self._each(lambda writer: writer.close())

    def _write(self, writer: LogWriter, events: list[Event]) -> None:
        events = self._unwritten.pop(writer, []) + events
        try:
            writer.write_events(events)
        except OSError:
            self._unwritten[writer] = events[-MOST_UNWRITTEN:]
            raise

    def _each(self, action: Callable[[LogWriter], None]) -> None:
        for writer in self.writers:
            try:
                action(writer)
            except OSError as error:
                if writer not in self._reported:
                    self._reported.add(writer)
                    warn(f"{type(writer).__name__} cannot write, so its log may have a gap: {error}")


def as_number(value: Any) -> float | None:
    """The plain number in a Python, NumPy or torch scalar; None for anything else."""
    if type(value) in (float, int):
        return value
    try:
        value = value.item() if hasattr(value, "item") else value
    except (ValueError, RuntimeError):
        return None
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def rows_by_step(events: Iterable[Event]) -> dict[int, Row]:
    """Gather events into one row of plain numbers per step."""
    rows: dict[int, Row] = {}
    for tag, value, step in events:
        number = as_number(value)
        if number is None:
            raise InputError(f"Cannot log {tag!r} at step {step}: its value must be a single number, not {value!r}.")
        if tag != "step":
            rows.setdefault(int(step), {})[str(tag)] = number
    return rows


def unused_path(folder: Path, pattern: str) -> Path:
    """The first of `pattern` filled with 1, 2, ... that names nothing in `folder`."""
    candidates = (folder / pattern.replace("{}", str(number)) for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())
