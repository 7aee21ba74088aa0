"""The base of monitors, the writer that they share under a `monitor_config`, and the callback that drives them."""

import atexit
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

from stoker.callbacks.base import Callback, Logs, validation_scores
from stoker.compat.aliases import accepts_aliases
from stoker.run.writers import CsvWriter, LogWriter, TensorboardWriter, WandbWriter, WriterGroup
from stoker.run.writers.base import Event
from stoker.runtime.console import is_main_process, warn
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json

Item = dict[str, Any]

COMMON_KEYS = ("enabled", "output_path", "job_name")
KEYS = {
    "tensorboard": COMMON_KEYS,
    "csv_monitor": COMMON_KEYS,
    "wandb": (*COMMON_KEYS, "project", "team", "group", "mode"),
}
DEFAULT_JOB_NAME = "stoker"


class SharedWriter(WriterGroup):
    """A group that, unless `rewind` says a run continues, first sets aside what an earlier run left in its place."""

    def __init__(self, writers: Iterable[LogWriter]) -> None:
        super().__init__(writers)
        self._placed = False

    def write_events(self, events: Iterable[Event]) -> None:
        if not self._placed:
            self.set_aside()
        super().write_events(events)

    def rewind(self, step: int) -> None:
        self._placed = True
        super().rewind(step)

    def set_aside(self) -> None:
        self._placed = True
        super().set_aside()


_writers: dict[str, SharedWriter] = {}


def get_monitor(config: Any = None) -> WriterGroup:
    """The writer for `config`: the same object for equal configs, and one that discards events if nothing is enabled.

    `config` is a `monitor_config` mapping, a DeepSpeed config that holds one, the path of such a JSON file, or an
    object with the config as its `ds_config`. Only rank 0 writes.
    """
    settings = monitor_settings(config)
    blocks = {name: checked_keys(f"monitor_config's {name!r}", settings.get(name), keys) for name, keys in KEYS.items()}
    blocks = {name: block for name, block in blocks.items() if block.get("enabled")}
    if not blocks or not is_main_process():
        return WriterGroup([])
    tag = str(settings.get("tag") or "")
    key = json.dumps([Path.cwd(), tag, blocks], sort_keys=True, default=str)
    if key not in _writers:
        _writers[key] = SharedWriter(build_writer(name, block, tag) for name, block in blocks.items())
        atexit.register(_writers[key].close)
    return _writers[key]


def monitor_settings(config: Any) -> Mapping[str, Any]:
    """The mapping that holds `tag` and the blocks, wherever `config` keeps it."""
    config = getattr(config, "ds_config", config)
    if isinstance(config, str | os.PathLike):
        config = read_json(Path(config))
    if hasattr(config, "monitor_config"):
        config = {"monitor_config": config.monitor_config}
    if config is None:
        return {}
    if not isinstance(config, Mapping):
        raise InputError(f"A monitor's config must be a dict or the path of a JSON file, not {type(config).__name__}.")
    if "monitor_config" not in config:
        return config  # DeepSpeed itself keeps the blocks at the top level, among settings that are not ours.
    return checked_keys("monitor_config", config["monitor_config"], ("tag", "enabled", *KEYS))


def checked_keys(place: str, settings: Any, known: tuple[str, ...]) -> Mapping[str, Any]:
    """`settings` as a mapping that holds only `known` keys."""
    if settings is None:
        return {}
    if not isinstance(settings, Mapping):
        raise InputError(f"{place} must be a dict with keys among {', '.join(known)}, not {settings!r}.")
    for key in settings:
        if key not in known:
            raise InputError(f"{place} has an unknown key {key!r}. It takes: {', '.join(known)}.")
    return settings


def build_writer(name: str, block: Mapping[str, Any], tag: str) -> LogWriter:
    """The writer of one block. It writes under `output_path/job_name`, and `tag` stands in for a missing job name."""
    job_name = str(block.get("job_name") or tag or DEFAULT_JOB_NAME)
    folder = Path(block.get("output_path") or "logs", job_name).expanduser().absolute()
    if name == "tensorboard":
        return TensorboardWriter(folder, series="monitors")
    if name == "csv_monitor":
        return CsvWriter(folder / "monitors.csv")
    options = {key: block[key] for key in ("project", "group", "mode") if key in block}
    return WandbWriter(folder, name=job_name, entity=block.get("team"), **options)


class BaseMonitor:
    """A context manager around one step, which writes what it measured to `self.monitor`.

    `self.item` describes the step: `step` (updates done once it is over), `mode` ("train" or "eval"), `batch`, `loss`,
    `lr` and `eval_result`. The `Monitors` callback fills it in. In a loop of your own, fill it in yourself:

        with monitor as item:
            item.update(step=step, loss=train_one_step(batch))

    A subclass overrides `measure`, or `__enter__` and `__exit__` themselves.
    """

    mode = "train"
    """The kind of step that `measure` is called for."""

    def __init__(self, config: Any = None) -> None:
        self.config = config
        self.monitor: LogWriter = get_monitor(config)
        self.item: Item = {}
        self._steps_seen = 0

    def __enter__(self) -> Item:
        return self.item

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        mode = self.item.get("mode", "train")
        if error_type is not None:
            return
        self._steps_seen += mode == "train"
        if mode == self.mode:
            step = self.item.get("step", self.item.get("global_batch_idx", self._steps_seen))
            if events := [(tag, value, step) for tag, value in self.measure().items() if value is not None]:
                self.monitor.write_events(events)

    def measure(self) -> dict[str, Any]:
        """The numbers to record for the step that has just ended, by tag. A value of None is left out."""
        return {}


class Monitors(Callback):
    """Enters each monitor before an update and leaves it afterwards, and does the same for each evaluation.

    A monitor built without a config writes where `config` or DeepSpeed's says, or else to the run at its logging steps.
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
        self._default = config if isinstance(config, LogWriter) else get_monitor(config)
        self._entered: list[BaseMonitor] = []
        self._open_step: Item = {}

    def on_train_begin(self, logs: Logs) -> None:
        places = (self._default, get_monitor(self.trainer.backend.monitor_config))
        default = next(filter(has_destination, places), RunWriter(self))
        for monitor in self.monitors:
            if not has_destination(monitor.monitor):
                monitor.monitor = default
            if isinstance(monitor.monitor, LogWriter):
                self.trainer.fit_recorder.add(monitor.monitor)
        if self.trainer.run_log is None and not all(has_destination(monitor.monitor) for monitor in self.monitors):
            warn("a monitor has nowhere to write. Give it a config with a writer enabled, or give fit a run_dir.")

    def on_batch_begin(self, global_step: int, local_step: int, logs: Logs) -> None:
        batches = [part.batch for part in self.trainer.window.parts if part.count]
        self._open_step = self._enter(
            "train", global_step + 1, batch=batches[-1] if batches else None, micro_batches=batches
        )
        self._open_step["data_seconds"] = self.trainer.data_seconds

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        self._leave_step(logs)

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        self.report_evaluation(validation_scores(logs), logs)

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


class RunWriter(LogWriter):
    """Passes events to the run folder's writers, which open after this callback starts and are not its to close."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback

    def write_events(self, events: Iterable[Event]) -> None:
        if run_log := self._callback.trainer.run_log:
            run_log.writer.write_events(events)


def has_destination(writer: object) -> bool:
    """Whether `writer` was given a place of its own to write to."""
    return bool(writer.writers) if isinstance(writer, WriterGroup) else not isinstance(writer, RunWriter)
