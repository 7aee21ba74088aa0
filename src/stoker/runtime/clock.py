"""The one clock that budgets and limits read, and the way in which people write a duration."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.runtime.errors import InputError

_UNITS = {"h": 3600, "m": 60, "s": 1}
_PART = re.compile(r"(\d{1,9}(?:\.\d*)?|\.\d+)\s*(h|m|s)(?:ours?|in(?:ute)?s?|ec(?:ond)?s?)?\s*")

now = time.monotonic
_began = now()


@contextmanager
def timing_command() -> Iterator[None]:
    """Within the block, `elapsed` counts from its start. A callback may run one command inside another."""
    global _began
    outer, _began = _began, now()
    try:
        yield
    finally:
        _began = outer


def elapsed() -> float:
    """Seconds since the command started."""
    return now() - _began


def seconds_in(duration: str) -> float:
    """The seconds in a text such as 90s, 5m, 1.5h or 1h30m."""
    text = duration.strip().lower()
    seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
    if _PART.sub("", text) or not seconds:
        raise InputError(f"{duration!r} is not a duration. Give a number above 0 with s, m or h, such as 5m.")
    return seconds


def spelt(seconds: float) -> str:
    """A duration as a flag takes it, in the largest unit that fits it whole."""
    unit = next((unit for unit, size in _UNITS.items() if seconds % size == 0), "s")
    return f"{round(seconds / _UNITS[unit], 6):f}".rstrip("0").rstrip(".") + unit
