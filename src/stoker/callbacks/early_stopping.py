"""Early stopping, and the base of all callbacks that wait for a logged number to stop improving."""

import copy
from typing import Any

import torch

from stoker.callbacks.averaging import averaged_weights
from stoker.callbacks.base import METHODS, Callback, Logs, StoredAttributes, at_least, numbers_in, one_of
from stoker.callbacks.best import BestScore, direction
from stoker.callbacks.validation import is_validated_by_steps
from stoker.run.writers.base import as_number
from stoker.runtime.aliases import accepts_aliases
from stoker.runtime.console import say
from stoker.runtime.errors import InputError, did_you_mean


def not_logged(owner: object, monitor: str, available: list[str]) -> InputError:
    """The error for a monitored metric that is not in the logs."""
    return InputError(
        f"{type(owner).__name__} monitors {monitor!r}, which is not logged.{did_you_mean(monitor, available)} "
        f"Available: {', '.join(available)}. Names that start with val_ need fit(validation_data=...) with "
        "eval_steps or method='epoch', and a callback that adds a name must come earlier in the list."
    )


def agreed(callback: Callback, value: Any) -> Any:
    """Rank 0's `value`, so that every rank decides alike even from a score that each worked out for itself."""
    trainer = callback.trainer
    is_shared = trainer.world.size > 1 and type(callback).__name__ in trainer.callbacks.on_every_rank
    return trainer.world.broadcast(value) if is_shared else value


class PatientCallback(Callback, StoredAttributes, BestScore):
    """Has `judge` called with the value of `monitor` after each epoch, or each update when `method` is "step".

    A score of a fit with `eval_steps` is judged at each validation instead.
    """

    _stored: tuple[str, ...] = ("best", "wait", "_ever_logged", "_latest")
    _latest: float | None
    _available: list[str]

    def __init__(
        self, monitor: str, mode: str, min_delta: float, patience: int, method: str, run_callback: bool
    ) -> None:
        Callback.__init__(self, run_callback)
        BestScore.__init__(self, direction(self, monitor, mode), min_delta)
        self.monitor = monitor
        self.method = one_of(self, "method", method, METHODS)
        self.interval = 1
        self.patience = at_least(self, "patience", patience, 0)
        self._reset()

    def on_train_begin(self, logs: Logs) -> None:
        self._reset()

    def on_step_end(self, step: int, logs: Logs) -> None:
        # Not on_batch_end: only now have validation and every callback added to the logs.
        if is_validated_by_steps(self.trainer, self.monitor):
            return
        if self.method == "epoch":
            self._latest = as_number(logs.get(self.monitor, self._latest))
        elif "skipped" not in logs:
            self.process(step, logs)

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        if is_validated_by_steps(self.trainer, self.monitor):
            self.process(step, logs)

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        if is_validated_by_steps(self.trainer, self.monitor):
            return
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
        """Act on the monitored metric at epoch or step `number`."""
        raise NotImplementedError

    def moment(self, number: int) -> str:
        return f"{'step' if is_validated_by_steps(self.trainer, self.monitor) else self.method} {number}"

    def _reset(self) -> None:
        self.forget()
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


class EarlyStopping(PatientCallback):
    """Stops once `monitor` has gone `patience` checks without beating its best, or `baseline`, by `min_delta`.

    Args:
        monitor: The name of a logged value, such as "val_loss".
        min_delta: The least change that counts as better.
        patience: How many checks may pass without one.
        verbose: 1 says when it stops.
        mode: "min", "max", or "auto" to tell from the name.
        method: Check after each "epoch" or each "step". With `eval_steps`, a "val_" name is checked at each validation.
        baseline: A score that must be beaten too.
        restore_best_weights: End the fit on the weights of the best check, also if its epochs run out first.

    Example:
        >>> trainer.fit(loader, epochs=50, validation_data=held_out, callbacks=[EarlyStopping("val_loss", patience=3)])
    """

    state_key = "EarlyStopping"
    _stored = (*PatientCallback._stored, "best_weights", "stopped_iteration")
    best_weights: dict[str, Any] | None

    @accepts_aliases
    def __init__(
        self,
        monitor: str = "loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: str = "auto",
        method: str = "epoch",
        baseline: float | None = None,
        restore_best_weights: bool = False,
        *,
        run_callback: bool = True,
    ) -> None:
        self.verbose = verbose
        self.baseline = baseline
        self.restore_best_weights = restore_best_weights
        super().__init__(monitor, mode, min_delta, patience, method, run_callback)

    def judge(self, value: float, number: int) -> None:
        if self.update(value):
            if self.restore_best_weights:
                with averaged_weights(self.trainer):
                    self.best_weights = copied_to_cpu(self.trainer.backend.full_state_dict())
        elif self.wait >= self.patience:
            self._stop(number)

    def on_train_end(self, logs: Logs) -> None:
        super().on_train_end(logs)
        self._restore_best()
        if self.best_weights is not None and self.trainer.run_log:
            message = f"The final model has the weights with the best {self.monitor}, {self.best:.5g}."
            self.trainer.run_log.event("restore", message=message)

    def _restore_best(self) -> None:
        if self.best_weights is not None:
            self.trainer.backend.load_full_state_dict(self.best_weights, True)

    def _reset(self) -> None:
        super()._reset()
        if self.baseline is not None:
            self.best = float(self.baseline)
        self.best_weights = None
        self.stopped_iteration = 0

    def _stop(self, number: int) -> None:
        self.trainer.stop_training = True
        self.stopped_iteration = number - 1
        self._restore_best()
        if self.trainer.run_log:
            self.trainer.run_log.event("stop", message=f"Stopped early: {self.monitor} has not beaten {self.best:.5g}.")
        if self.verbose:
            restored = "" if self.best_weights is None else " The best weights are restored."
            say(f"Stopping early at {self.moment(number)}: {self.monitor} has not beaten {self.best:.5g}.{restored}")


def copied_to_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """A snapshot that takes no room on the accelerator."""
    return {
        name: value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)
        for name, value in state.items()
    }
