"""Tells when a run must stop to be saved within its time limit."""

from numbers import Real
from typing import Any, Self

from torch import nn

from stoker.runtime import clock
from stoker.runtime.errors import InputError
from stoker.runtime.weights import count_parameters

SLOW_DISK_BYTES_PER_SECOND = 1e8
MARGIN_SHARE = 0.02
LARGEST_MARGIN_SECONDS = 30.0


def checkpoint_bytes(model: nn.Module) -> int:
    """At most: each weight, and two moments of each that is trained."""
    return sum(count_parameters([weight]) * (12 if weight.requires_grad else 4) for weight in model.parameters())


class TimeLimit:
    """It is asked between updates and between the batches of an evaluation, and learns how long such a wait can be."""

    def __init__(self, seconds: float, saved_bytes: int) -> None:
        self._asked_at: float | None = None
        self._longest_wait = 0.0
        self._deadline = clock.now() + seconds - min(MARGIN_SHARE * seconds, LARGEST_MARGIN_SECONDS)
        self.save_seconds = saved_bytes / SLOW_DISK_BYTES_PER_SECOND
        """A guess, until a save has been timed."""

    @classmethod
    def of_fit(cls, seconds: Any, model: nn.Module, *, has_run: bool) -> Self:
        if not has_run:
            raise InputError("time_limit needs a place to save the unfinished run. Give fit a run_dir too.")
        if not (isinstance(seconds, Real) and float(seconds) >= 0):
            raise InputError(f"time_limit is a number of seconds, such as 3600, not {seconds!r}.")
        return cls(float(seconds), checkpoint_bytes(model))

    def is_near(self) -> bool:
        now = clock.now()
        if self._asked_at is not None:
            self._longest_wait = max(self._longest_wait, now - self._asked_at)
        self._asked_at = now
        # A run that ends instead writes its models besides the checkpoint.
        return now + self._longest_wait + 2 * self.save_seconds >= self._deadline
