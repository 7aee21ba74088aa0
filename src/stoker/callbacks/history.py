"""The record of epochs that `fit` returns."""

from typing import Any

from stoker.callbacks.base import Callback, Logs, numbers_in


class History(Callback):
    """`history` maps each logged name to its value at the end of every epoch, and `epoch` lists those, from 1.

    Args:
        run_callback: False switches it off.

    Example:
        >>> trainer.fit(loader, epochs=2).history["loss"]
        [0.93, 0.41]
    """

    state_key = "History"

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
