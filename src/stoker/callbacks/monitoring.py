"""The callback that drives monitors."""

from collections.abc import Iterable
from typing import Any

from stoker.callbacks.base import Callback, Logs
from stoker.callbacks.periodic import continues_own_run
from stoker.monitors.base import BaseMonitor, Item
from stoker.monitors.shared_writer import get_monitor
from stoker.monitors.writer import Event, Writer, WriterGroup
from stoker.runtime.aliases import accepts_aliases
from stoker.runtime.console import warn
from stoker.runtime.errors import InputError


class Monitors(Callback):
    """Enters each monitor before an update and leaves it afterwards, and does the same for each evaluation.

    A monitor built without a config writes to `config`'s writer, or else to the run folder at its logging steps.
    """

    @accepts_aliases
    def __init__(
        self, monitors: BaseMonitor | Iterable[BaseMonitor], config: Any = None, *, run_callback: bool = True
    ) -> None:
        super().__init__(run_callback=run_callback)
        self.monitors = list(monitors) if isinstance(monitors, Iterable) else [monitors]
        for monitor in self.monitors:
            if not isinstance(monitor, BaseMonitor):
                raise InputError(f"Monitors takes instances of BaseMonitor, such as LossMonitor(), not {monitor!r}.")
        self._default = config if isinstance(config, Writer) else get_monitor(config)
        self._writers: list[Writer] = []
        self._entered: list[BaseMonitor] = []
        self._open_step: Item = {}

    def fall_back_on(self, writer: Writer) -> None:
        """Have the monitors that were given no place write to `writer`."""
        if not has_destination(self._default):
            self._default = writer

    def on_train_begin(self, logs: Logs) -> None:
        for monitor in self.monitors:
            if not has_destination(monitor.monitor):
                monitor.monitor = self._default if has_destination(self._default) else RunWriter(self)
        writers = {id(monitor.monitor): monitor.monitor for monitor in self.monitors}.values()
        if self.trainer.run_log is None and any(isinstance(writer, RunWriter) for writer in writers):
            warn("a monitor has nowhere to write. Give it a config with a writer enabled, or give fit a run_dir.")
        self._writers = [writer for writer in writers if isinstance(writer, Writer) and self.trainer.world.is_main]
        for writer in self._writers:
            if continues_own_run(self.trainer):
                writer.rewind(self.trainer.steps_done)
            else:
                writer.set_aside()

    def on_rollback(self, step: int) -> None:
        for writer in self._writers:
            writer.rewind(step)

    def on_batch_begin(self, global_step: int, local_step: int, logs: Logs) -> None:
        batches = [part.batch for part in self.trainer.window.parts if part.count]
        self._open_step = self._enter(
            "train", global_step + 1, batch=batches[-1] if batches else None, micro_batches=batches
        )
        self._open_step["data_seconds"] = self.trainer.data_seconds

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        self._leave_step(logs)

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        scores = {name.removeprefix("val_"): value for name, value in logs.items() if name.startswith("val_")}
        self.report_evaluation(scores, logs)

    def on_train_end(self, logs: Logs) -> None:
        self._close()

    def on_train_abort(self, error: BaseException) -> None:
        self._close()

    def report_evaluation(self, result: dict[str, Any], logs: Logs) -> None:
        """Show the monitors the scores of an evaluation that has just ended."""
        self._leave_step(logs)
        self._enter("eval", self.trainer.steps_done, eval_result=result)
        self._leave()

    def _enter(self, mode: str, step: int, **fields: Any) -> Item:
        trainer = self.trainer
        position = {"step": step, "global_batch_idx": step, "epoch_idx": trainer.epoch, "batch_idx": trainer.local_step}
        item = {"mode": mode, "device": trainer.backend.device, **position, **fields}
        self._entered = [monitor for monitor in self.monitors if self._is_due(monitor, mode, step)]
        for monitor in self._entered:
            monitor.item = item
            monitor.__enter__()
        return item

    def _is_due(self, monitor: BaseMonitor, mode: str, step: int) -> bool:
        trainer = self.trainer
        if mode == "train" and trainer.run_log and isinstance(monitor.monitor, RunWriter):
            is_logged = step % trainer.run_log.run.logging_steps == 0 or step == trainer.total_steps
            return is_logged and trainer.world.is_main
        return trainer.world.is_main

    def _leave_step(self, logs: Logs) -> None:
        """End the update's measurement, once: an `Evaluator` earlier in the list gets here before `on_batch_end`."""
        item, self._open_step = self._open_step, {}
        if item:
            item.update(loss=logs.get("loss"), lr=logs.get("lr"))
            self._leave()

    def _leave(self) -> None:
        for monitor in self._entered:
            monitor.__exit__(None, None, None)

    def _close(self) -> None:
        for writer in self._writers:
            writer.close()


class RunWriter(Writer):
    """Passes events to the run folder's writers, which open after this callback starts and are not its to close."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback

    def write_events(self, events: Iterable[Event]) -> None:
        if run_log := self._callback.trainer.run_log:
            run_log.writer.write_events(events)


def has_destination(writer: object) -> bool:
    """Whether `writer` was given a place of its own to write to."""
    return bool(writer.writers) if isinstance(writer, WriterGroup) else not isinstance(writer, RunWriter)
