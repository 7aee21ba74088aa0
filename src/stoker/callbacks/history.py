"""The record of epochs that `fit` returns."""

from collections.abc import Iterable
from typing import Any

from stoker.callbacks.base import Callback, Logs
from stoker.callbacks.periodic import numbers_in


class History(Callback):
    """`history` maps each logged name to its value at the end of every epoch, and `epoch` lists those, from 1."""

    def __init__(self, run_callback: bool = True) -> None:
        super().__init__(run_callback=run_callback)
        self._take({})

    def on_train_begin(self, logs: Logs) -> None:
        self._take({})

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        row = {name: value for name, value in logs.items() if isinstance(value, str)} | numbers_in(logs)
        if epoch + 1 in self._rows:  # A fork has finished an epoch that its parent cut short.
            self._take({number: old for number, old in self._rows.items() if number <= epoch})
        self._add(epoch + 1, row)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": dict(self._rows)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._take(state["rows"])

    def _take(self, rows: dict[int, Logs]) -> None:
        self._rows: dict[int, Logs] = {}
        self.epoch: list[int] = []
        self.history: dict[str, list[Any]] = {}
        for number, row in rows.items():
            self._add(number, row)

    def _add(self, number: int, row: Logs) -> None:
        self._rows[number] = row
        self.epoch.append(number)
        for name, value in row.items():
            self.history.setdefault(name, []).append(value)


class BaseLogger(Callback):
    """Adds to an epoch's logs the mean, weighted by batch size, of each number that callbacks logged per update.

    The loss and the metrics need no such help: the loop averages those exactly. For a name in `stateful_metrics`,
    the last value is reported instead of a mean.
    """

    def __init__(self, stateful_metrics: Iterable[str] | None = None, run_callback: bool = True) -> None:
        super().__init__(run_callback=run_callback)
        self.stateful_metrics = {stateful_metrics} if isinstance(stateful_metrics, str) else set(stateful_metrics or ())
        self._totals: dict[str, tuple[float, float]] = {}

    def on_epoch_begin(self, global_step: int, epoch: int, logs: Logs) -> None:
        self._totals = {}

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        if "skipped" in logs:
            return
        size = logs.get("size") or 1
        for name, value in numbers_in(logs).items():
            total, count = self._totals.get(name, (0, 0))
            self._totals[name] = (value, 1) if name in self.stateful_metrics else (total + value * size, count + size)

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        for name, (total, count) in self._totals.items():
            if name in self.stateful_metrics or name not in logs:
                logs[name] = total / count

    def state_dict(self) -> dict[str, Any]:
        return {"totals": dict(self._totals)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = dict(state["totals"])
