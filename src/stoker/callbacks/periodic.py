"""The base of callbacks that act after each epoch or every so many updates, and how they show their logs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stoker.callbacks.base import Callback, Logs
from stoker.monitors.writer import as_number
from stoker.runtime.errors import InputError

if TYPE_CHECKING:
    from stoker.trainer import Trainer

METHODS = ("epoch", "step")


class PeriodicCallback(Callback):
    """Calls `process` after each epoch, or after every `interval` updates when `method` is "step"."""

    def __init__(self, method: str, interval: int, run_callback: bool = True) -> None:
        super().__init__(run_callback=run_callback)
        self.method = one_of(self, "method", method, METHODS)
        self.interval = at_least(self, "interval", interval, 1)

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        if self.method == "step" and (global_step + 1) % self.interval == 0:
            self.process(global_step + 1, logs)

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        if self.method == "epoch":
            self.process(epoch + 1, logs)

    def process(self, number: int, logs: Logs) -> None:
        """Act on the end of epoch or step `number`, counted from 1."""
        raise NotImplementedError


def one_of(owner: object, name: str, value: str, choices: tuple[str, ...]) -> str:
    """`value`, if it is among `choices`."""
    if value not in choices:
        raise InputError(f"{type(owner).__name__} got {name}={value!r}. Choose from: {', '.join(choices)}.")
    return value


def at_least(owner: object, name: str, value: int, least: int) -> int:
    """`value`, if it is a number no smaller than `least`."""
    if as_number(value) is None or value < least:
        raise InputError(f"{type(owner).__name__} got {name}={value!r}. It must be {least} or more.")
    return value


def numbers_in(logs: Mapping[str, Any] | None) -> dict[str, float]:
    """The entries of `logs` worth reporting, as plain numbers. `size` only weighs the others."""
    numbers = {name: as_number(value) for name, value in (logs or {}).items() if name != "size"}
    return {name: number for name, number in numbers.items() if number is not None}


def readable(number: float, decimals: int = 5) -> str:
    """A number with a fixed count of decimals, or with an exponent where those would hide it."""
    if isinstance(number, int):
        return str(number)
    return f"{number:.{decimals}f}" if number == 0 or 1e-3 <= abs(number) < 1e6 else f"{number:.{decimals - 2}e}"


def continues_own_run(trainer: "Trainer") -> bool:
    """Whether this fit takes up where an earlier one left off. A fork has a past, but its logs start afresh."""
    run = trainer.run_log and trainer.run_log.run
    return trainer.steps_done > 0 and not (run and run.fork and not run.folder.checkpoints())
