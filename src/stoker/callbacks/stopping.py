"""Callbacks that end training early."""

import copy
import math
from typing import Any

import torch

from stoker.callbacks.base import Callback, Logs
from stoker.callbacks.watching import PatientCallback
from stoker.runtime.aliases import accepts_aliases
from stoker.runtime.console import say, warn


class EarlyStopping(PatientCallback):
    """Stops once `monitor` has gone `patience` checks without beating its best, or `baseline`, by `min_delta`.

    With `restore_best_weights`, stopping puts back the weights of the best check.
    """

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
        if self.note(value):
            if self.restore_best_weights:
                self.best_weights = copied_to_cpu(self.trainer.backend.full_state_dict())
        elif self.wait >= self.patience:
            self._stop(number)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"best_weights": self.best_weights, "stopped_iteration": self.stopped_iteration}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.best_weights, self.stopped_iteration = state["best_weights"], state["stopped_iteration"]

    def _reset(self) -> None:
        super()._reset()
        self.best = self.best if self.baseline is None else float(self.baseline)
        self.best_weights = None
        self.stopped_iteration = 0

    def _stop(self, number: int) -> None:
        self.trainer.stop_training = True
        self.stopped_iteration = number - 1
        if self.best_weights is not None:
            self.trainer.backend.load_full_state_dict(self.best_weights, True)
        if self.verbose:
            restored = "" if self.best_weights is None else " The best weights are restored."
            say(f"Stopping early at {self.method} {number}: {self.monitor} has not beaten {self.best:.5g}.{restored}")


class TerminateOnNaN(Callback):
    """Ends `fit` without an error once the loss is NaN or infinite. No update is made from such a loss."""

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        loss = logs.get("loss")
        if loss is not None and not math.isfinite(loss):
            warn(f"The loss is {float(loss)} at step {global_step + 1}, so training stops.")
            self.trainer.stop_training = True


def copied_to_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """A snapshot that takes no room on the accelerator."""
    return {
        name: value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)
        for name, value in state.items()
    }
