"""The base of callbacks that wait for a logged number to stop improving."""

import math
import re
from typing import Any

from stoker.callbacks.base import Callback, Logs
from stoker.callbacks.periodic import PeriodicCallback, at_least, numbers_in, one_of
from stoker.monitors.writer import as_number
from stoker.runtime.errors import InputError, did_you_mean

MODES = ("auto", "min", "max")
LOWER_IS_BETTER = re.compile(r"loss|err|perplex|bits|(?<![a-z])(ppl|nll|mae|r?mse|mape|msle|[wc]er)(?![a-z])")
HIGHER_IS_BETTER = re.compile(r"acc|auc|auroc|precision|recall|bleu|rouge|coverage|reward|perf|(?<![a-z])(f1|m?iou)")


def direction(owner: object, monitor: str, mode: str, otherwise: str = "min") -> str:
    """Whether the best value is the "min" or the "max": as `mode` says, or for "auto" as the name suggests."""
    if one_of(owner, "mode", mode, MODES) != "auto":
        return mode
    if LOWER_IS_BETTER.search(monitor.lower()):
        return "min"
    return "max" if HIGHER_IS_BETTER.search(monitor.lower()) else otherwise


def not_logged(owner: object, monitor: str, available: list[str]) -> InputError:
    """The error for a watched name that is not in the logs."""
    return InputError(
        f"{type(owner).__name__} watches {monitor!r}, which is not logged.{did_you_mean(monitor, available)} "
        f"Available: {', '.join(available)}. Names that start with val_ need fit(validation_data=...) and "
        "method='epoch', and a callback that adds a name must come earlier in the list."
    )


def agreed(callback: Callback, value: Any) -> Any:
    """Rank 0's `value`, so that every rank decides alike even from a score that each worked out for itself."""
    trainer = callback.trainer
    is_shared = trainer.world.size > 1 and type(callback).__name__ in trainer.callbacks.on_every_rank
    return trainer.world.broadcast(value) if is_shared else value


class PatientCallback(PeriodicCallback):
    """Counts in `wait` the checks since `monitor` last improved by more than `min_delta`."""

    best: float
    wait: int
    _latest: float | None
    _available: list[str]

    def __init__(
        self, monitor: str, mode: str, min_delta: float, patience: int, method: str, run_callback: bool
    ) -> None:
        super().__init__(method, 1, run_callback)
        self.monitor = monitor
        self.mode = direction(self, monitor, mode)
        self.min_delta = abs(min_delta)
        self.patience = at_least(self, "patience", patience, 0)
        self._reset()

    def on_train_begin(self, logs: Logs) -> None:
        self._reset()

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        """The check waits for `on_step_end`, when validation and every callback have added to the logs."""

    def on_step_end(self, step: int, logs: Logs) -> None:
        if self.method == "epoch":
            self._latest = as_number(logs.get(self.monitor, self._latest))
        elif "skipped" not in logs:
            self.process(step, logs)

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        if self.method == "epoch":  # A score from within the epoch will do, if its end has none.
            self.process(epoch + 1, {self.monitor: self._latest, **logs})
            self._latest = None
        if not self._ever_logged and not self._may_be_logged_later():
            raise not_logged(self, self.monitor, self._available)

    def on_train_end(self, logs: Logs) -> None:
        if self._available and not self._ever_logged and not self.trainer.stop_training:
            raise not_logged(self, self.monitor, self._available)

    def process(self, number: int, logs: Logs) -> None:
        value = agreed(self, as_number(logs.get(self.monitor)))
        if value is not None:
            self._ever_logged = True
            self.judge(value, number)
        elif not self._ever_logged:
            self._available = list(dict.fromkeys([*self._available, *numbers_in(logs)]))

    def judge(self, value: float, number: int) -> None:
        """Act on the watched value at epoch or step `number`."""
        raise NotImplementedError

    def note(self, value: float) -> bool:
        """Count one check, and tell whether it is the best so far. NaN never is."""
        improved = value < self.best - self.min_delta if self.mode == "min" else value > self.best + self.min_delta
        self.best, self.wait = (value, 0) if improved else (self.best, self.wait + 1)
        return improved

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "wait": self.wait, "ever_logged": self._ever_logged, "latest": self._latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.wait = state["best"], state["wait"]
        self._ever_logged, self._latest = state["ever_logged"], state["latest"]

    def _reset(self) -> None:
        self.best = math.inf if self.mode == "min" else -math.inf
        self.wait = 0
        self._ever_logged = False
        self._latest = None
        self._available = []

    def _may_be_logged_later(self) -> bool:
        """Whether a callback may add the name only now and then, so that one epoch without it proves nothing."""
        return any(
            getattr(callback, "logs_irregularly", not type(callback).__module__.startswith("stoker."))
            or getattr(callback, "every_steps", 0)
            for callback in self.trainer.callbacks
            if callback is not self
        )
