"""Lowering the learning rate when progress stalls."""

from typing import Any

from stoker.callbacks.watching import PatientCallback
from stoker.engine.stepper import as_list
from stoker.runtime.aliases import accepts_aliases
from stoker.runtime.console import say
from stoker.runtime.errors import InputError


class ReduceLROnPlateau(PatientCallback):
    """Multiplies every rate by `factor`, down to `min_lr`, once `monitor` has gone `patience` checks without improving.

    It then rests for `cooldown` checks. A scheduler carries on from the lowered rates instead of undoing them.
    """

    cooldown_counter: int

    @accepts_aliases
    def __init__(
        self,
        monitor: str = "loss",
        factor: float = 0.1,
        patience: int = 10,
        method: str = "epoch",
        verbose: int = 0,
        mode: str = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0,
        *,
        run_callback: bool = True,
    ) -> None:
        if not 0 < factor < 1:
            raise InputError(f"ReduceLROnPlateau got factor={factor!r}. It must lie between 0 and 1, such as 0.5.")
        super().__init__(monitor, mode, min_delta, patience, method, run_callback)
        self.factor = factor
        self.verbose = verbose
        self.cooldown = cooldown
        self.min_lr = min_lr

    def judge(self, value: float, number: int) -> None:
        if self.cooldown_counter:
            self.cooldown_counter, self.wait = self.cooldown_counter - 1, 0
        if self.note(value) or self.cooldown_counter or self.wait < self.patience:
            return
        if lowered := [rate for optimizer in as_list(self.trainer.optimizer) for rate in self._lower(optimizer)]:
            self.cooldown_counter, self.wait = self.cooldown, 0
            if self.verbose:
                say(f"{self.monitor} has stalled at {self.method} {number}, so the rate is now {lowered[0]:.4g}.")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"cooldown_counter": self.cooldown_counter}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.cooldown_counter = state["cooldown_counter"]

    def _reset(self) -> None:
        super()._reset()
        self.cooldown_counter = 0

    def _lower(self, optimizer: Any) -> list[float]:
        """Lower the rates that are above the floor, and return their new values."""
        lowered = []
        for index, group in enumerate(optimizer.param_groups):
            rate = float(group.get("lr", 0))
            if rate <= self.min_lr:
                continue
            lowered.append(max(rate * self.factor, self.min_lr))
            group["lr"] = group["lr"].fill_(lowered[-1]) if hasattr(group["lr"], "fill_") else lowered[-1]
            # Most schedulers work each rate out afresh from a base rate.
            for scheduler in all_schedulers(self.trainer.scheduler):
                if hasattr(scheduler, "base_lrs") and scheduler.optimizer.param_groups is optimizer.param_groups:
                    scheduler.base_lrs[index] = scheduler.base_lrs[index] * lowered[-1] / rate
        return lowered


def all_schedulers(schedulers: Any) -> list[Any]:
    """Each scheduler, and those inside a sequential or chained one."""
    outer = as_list(schedulers)
    return outer + [inner for scheduler in outer for inner in all_schedulers(getattr(scheduler, "_schedulers", None))]
