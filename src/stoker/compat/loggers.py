"""Callbacks that log to a text file, TensorBoard or wandb. The recorder keeps these logs in step with the run."""

import logging
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from stoker.callbacks.base import Logs, numbers_in, one_of, readable
from stoker.callbacks.validation import validated_names
from stoker.compat.keras_callbacks import PeriodicCallback
from stoker.run.writers import LogWriter, TensorboardWriter, WandbWriter
from stoker.runtime.aliases import accepts_aliases
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike, atomic_file

LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
START = " Start Training ".center(40, "=")
POSITION = re.compile(rb"\[[^]]*\] (step|epoch)=(\d+)")


class DashboardCallback(PeriodicCallback):
    """Sends the logs to a writer on rank 0.

    Left unsaid, `method` is "step" if an interval is given and "epoch" if not.
    """

    counts_epochs = True
    """Whether an epoch's values stand at the epoch's number, and not at its last step's."""

    def __init__(self, method: str | None, interval: int | None, usual_interval: int, run_callback: bool) -> None:
        method = method or ("epoch" if interval is None else "step")
        super().__init__(method, usual_interval if interval is None else interval, run_callback)
        self.writer: LogWriter = LogWriter()
        self._logged_per_step: set[str] = set()
        self._validated: set[str] = set()
        """The scores that the latest step has brought."""

    def open_writer(self) -> LogWriter:
        """The writer for one fit."""
        raise NotImplementedError

    def tagged(self, logs: Logs) -> dict[str, float]:
        """What to write for `logs`, by tag."""
        return numbers_in(logs)

    def on_train_begin(self, logs: Logs) -> None:
        if self.trainer.world.is_main:
            self.writer = self.trainer.fit_recorder.add(self.open_writer(), position=self._position)

    def on_step_end(self, step: int, logs: Logs) -> None:
        self._validated = validated_names(self.trainer) & logs.keys()
        if self._validated and self.method == "step":
            self._write(step, {name: logs[name] for name in self._validated})

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        step = self.trainer.steps_done
        if self.method == "epoch":
            self._write(epoch + 1 if self.counts_epochs else step, logs)
        else:  # What only an epoch's end knows, such as validation, joins the curves at that step.
            routine = {"lr", *self.trainer.progress.epoch_totals, *self._logged_per_step, *self._validated}
            self._write(step, {name: value for name, value in logs.items() if name not in routine})

    def process(self, number: int, logs: Logs) -> None:
        self._logged_per_step.update(logs)
        self._write(number, logs)

    def _position(self, step: int) -> int:
        return self.trainer.progress.epoch if self.method == "epoch" and self.counts_epochs else step

    def _write(self, position: int, logs: Logs) -> None:
        if self.trainer.world.is_main:
            self.writer.write_events([(tag, value, position) for tag, value in self.tagged(logs).items()])


class Tensorboard(DashboardCallback):
    """Writes the logs to TensorBoard, each step once even across resumes.

    Args:
        log_dir: The folder for the event files. Those of an earlier run are moved to `earlier-1/`.
        method: "step" or "epoch". If unset, it is "step" when `interval` is given.
        interval: The steps between writes, for "step". 10 if unset.
        prefix: The section for names that have no slash.
        on_epoch_end_scalar_epoch: Whether an epoch's values are plotted at its number, and not at its last step.
        run_callback: False switches the callback off, for example on all ranks but one.

    Example:
        >>> trainer.fit(loader, callbacks=[Tensorboard("logs", interval=50)])
    """

    @accepts_aliases
    def __init__(
        self,
        log_dir: PathLike,
        method: str | None = None,
        interval: int | None = None,
        prefix: str = "train",
        on_epoch_end_scalar_epoch: bool = True,
        *,
        run_callback: bool = True,
    ) -> None:
        super().__init__(method, interval, 10, run_callback)
        self.log_dir = log_dir
        self.prefix = prefix.strip()
        self.counts_epochs = on_epoch_end_scalar_epoch

    def open_writer(self) -> LogWriter:
        return TensorboardWriter(self.log_dir, series=re.sub(r"\W", "_", f"{self.prefix}_{self.method}"))

    def tagged(self, logs: Logs) -> dict[str, float]:
        numbers = numbers_in(logs).items()
        return {name if "/" in name or not self.prefix else f"{self.prefix}/{name}": value for name, value in numbers}


class SystemStateCallback(DashboardCallback):
    """Writes the use of processor, memory, disk and GPUs to TensorBoard.

    Args:
        log_dir: The folder for the event files.
        interval: The steps between readings.
        gpu_id_list: The GPUs to measure. If unset, the one in use.
        pids: The processes to measure. If unset, this one.
        run_callback: False switches the callback off, for example on all ranks but one.

    Example:
        >>> trainer.fit(loader, callbacks=[SystemStateCallback("logs", interval=20)])
    """

    @accepts_aliases
    def __init__(
        self,
        log_dir: PathLike,
        interval: int = 100,
        gpu_id_list: Sequence[int] | None = None,
        pids: int | Sequence[int] | None = None,
        *,
        run_callback: bool = True,
    ) -> None:
        super().__init__("step", interval, interval, run_callback)
        self.log_dir = log_dir
        self.gpu_id_list = gpu_id_list
        self.pids = [pids] if isinstance(pids, int) else pids

    def open_writer(self) -> LogWriter:
        try:
            watched = {f"Pid_{pid}": psutil.Process(pid) for pid in self.pids or ()}
        except psutil.Error as error:
            raise InputError(f"SystemStateCallback cannot watch a process in pids: {error}.") from error
        if not set(self.gpu_id_list or ()) <= set(range(torch.cuda.device_count())):
            raise InputError(f"gpu_id_list is {self.gpu_id_list}, and there are {torch.cuda.device_count()} GPUs.")
        self._processes = watched or {"Process": psutil.Process()}
        self._last_io: dict[str, tuple[float, Any]] = {}
        self.tagged({})  # Rates are measured from the reading before.
        return TensorboardWriter(self.log_dir, series="system")

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        if self.trainer.steps_done % self.interval:  # So that a run shorter than the interval is measured too.
            self._write(self.trainer.steps_done, logs)

    def tagged(self, logs: Logs) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, process in self._processes.items():
            with suppress(psutil.Error):  # A watched process may end before training does.
                values[f"{name}/CPU percent"] = process.cpu_percent()
                values[f"{name}/Memory percent"] = process.memory_percent()
                values[f"{name}/Memory bytes"] = process.memory_info().rss
                values |= self._disk_rates(name, process)
        in_use = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        for gpu in in_use if self.gpu_id_list is None else self.gpu_id_list:
            free, total = torch.cuda.mem_get_info(gpu)
            values[f"GPU_{gpu}/Memory bytes"] = total - free
            with suppress(ImportError, RuntimeError):  # This figure needs the package nvidia-ml-py.
                values[f"GPU_{gpu}/Utilisation percent"] = torch.cuda.utilization(gpu)
        return values

    def _disk_rates(self, name: str, process: psutil.Process) -> dict[str, float]:
        try:
            now = time.monotonic()
            counters = process.io_counters()
        except (AttributeError, ValueError, RuntimeError):  # macOS and some containers keep no such counters.
            return {}
        then, before = self._last_io.get(name, (now, counters))
        self._last_io[name] = (now, counters)
        seconds = max(now - then, 1e-9)
        return {
            f"{name}/Read bytes per second": (counters.read_bytes - before.read_bytes) / seconds,
            f"{name}/Written bytes per second": (counters.write_bytes - before.write_bytes) / seconds,
        }


class WandbCallback(DashboardCallback):
    """Logs to Weights & Biases. With `fit(run_dir=...)`, a resumed fit continues the same wandb run.

    Args:
        method: "step" or "epoch". If unset, it is "step" when `interval` is given.
        project: The wandb project.
        trial_name: The name of the wandb run.
        run_name: Its group, and its name if `trial_name` is unset.
        watch: Which histograms wandb also records: "gradients", "parameters", "all" or "false".
        interval: The steps between writes, for "step". 100 if unset.
        save_code: Whether wandb stores your script.
        config: Hyperparameters to record beside the trainer's own.
        run_callback: False switches the callback off, for example on all ranks but one.

    Example:
        >>> trainer.fit(loader, run_dir="runs/a", callbacks=[WandbCallback(project="lamps", interval=10)])
    """

    @accepts_aliases
    def __init__(
        self,
        method: str | None = None,
        project: str | None = None,
        trial_name: str | None = None,
        run_name: str | None = None,
        watch: str | bool | None = "gradients",
        interval: int | None = None,
        save_code: bool = False,
        config: Mapping[str, Any] | None = None,
        *,
        run_callback: bool = True,
    ) -> None:
        super().__init__(method, interval, 100, run_callback)
        self.project = project
        self.trial_name = trial_name
        self.run_name = run_name
        self.watch = one_of(self, "watch", str(watch or "false"), ("gradients", "parameters", "all", "false"))
        self.save_code = save_code
        self.config = dict(config or {})
        self.run_id: str | None = None

    def open_writer(self) -> LogWriter:
        trainer = self.trainer
        settings = ("epochs", "steps_per_epoch", "batch_size", "grad_accumulation_steps")
        self._wandb = WandbWriter(
            trainer.run_log.run.folder.path / "logs" / "wandb-callback" if trainer.run_log else None,
            project=self.project,
            name=self.trial_name or self.run_name,
            group=self.run_name,
            save_code=self.save_code,
            config={name: getattr(trainer, name) for name in settings} | self.config,
        )
        return self._wandb

    def on_train_begin(self, logs: Logs) -> None:
        super().on_train_begin(logs)
        if self.trainer.world.is_main:
            self.run_id = self._wandb.run.id
            if self.watch != "false":
                self._wandb.watch(self.model, log=self.watch, log_freq=max(100, self.interval))


class Logger(PeriodicCallback):
    """Writes the logs to a text file, each line once even across resumes. `self.logger` takes your own messages.

    Args:
        log_path: The file.
        interval: The steps between lines. Each epoch and each validation gets one too.
        mode: "a" keeps the lines of earlier runs, and "w" does not.
        separator: What stands between the values on a line.
        verbosity: 0, 1 or 2, for the levels DEBUG, INFO and WARNING.
        name: Makes `self.logger` the process's `logging.getLogger(name)`, and not a logger of its own.
        level: A level by name, such as "ERROR", in place of `verbosity`.
        run_callback: False switches the callback off, for example on all ranks but one.

    Example:
        >>> trainer.fit(loader, callbacks=[Logger("train.log", interval=100)])
    """

    @accepts_aliases
    def __init__(
        self,
        log_path: PathLike,
        interval: int = 10,
        mode: str = "a",
        separator: str = "\t",
        verbosity: int = 1,
        name: str | None = None,
        *,
        level: str | None = None,
        run_callback: bool = True,
    ) -> None:
        super().__init__("step", interval, run_callback)
        self.log_path = Path(log_path)
        self.separator = separator
        self.name = name
        self.mode = one_of(self, "mode", mode, ("a", "w"))
        one_of(self, "verbosity", str(verbosity), ("0", "1", "2"))
        self.level = one_of(self, "level", level or LEVELS[verbosity], LEVELS)
        self.logger = logging.Logger("stoker")  # Unregistered, so that it shares nothing with the process's loggers.

    def on_train_begin(self, logs: Logs) -> None:
        if self.trainer.world.is_main:
            self.logger = self.logger if self.name is None else logging.getLogger(self.name)
            self.logger.setLevel(self.level)
            self.trainer.fit_recorder.add(TextWriter(self))

    def process(self, number: int, logs: Logs) -> None:
        self._write(f"step={number}", logs)

    def on_step_end(self, step: int, logs: Logs) -> None:
        if scores := {name: logs[name] for name in sorted(validated_names(self.trainer) & logs.keys())}:
            self._write(f"step={step}", scores)

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        self._write(f"epoch={epoch + 1}", logs)

    def on_train_end(self, logs: Logs) -> None:
        self.logger.info(" Finish Training ".center(40, "="))

    def on_train_abort(self, error: BaseException) -> None:
        self.logger.error("Training ended with %r", error)

    def _write(self, position: str, logs: Logs) -> None:
        values = [f"{name}={readable(value)}" for name, value in numbers_in(logs).items()]
        self.logger.info(self.separator.join([position, *values]))


class TextWriter(LogWriter):
    """The file of a `Logger`. Its lines come through `logging`, and not as events."""

    def __init__(self, callback: Logger) -> None:
        self.callback = callback
        self.path = callback.log_path
        self._handler: logging.Handler = logging.NullHandler()

    def set_aside(self) -> None:
        self._open(self.callback.mode, START)

    def rewind(self, step: int) -> None:
        self.close()
        if self.path.is_file():
            forget_after(self.path, {b"step": step, b"epoch": self.callback.trainer.progress.epoch})
        self._open("a", f" Resume after step {step} ".center(40, "="))

    def close(self) -> None:
        self.callback.logger.removeHandler(self._handler)
        self._handler.close()

    def _open(self, mode: str, heading: str) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._handler = logging.FileHandler(self.path, mode, encoding="utf-8")
        except OSError as error:
            raise InputError(f"Logger cannot write {self.path}: {error.strerror}. Choose another path.") from error
        self._handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s"))
        self.callback.logger.addHandler(self._handler)
        self.callback.logger.info(heading)


def forget_after(path: Path, last_kept: dict[bytes, int]) -> None:
    """Drop the lines of the latest run in the file whose step or epoch is about to be done again."""
    earlier_runs, start, latest = path.read_bytes().rpartition(START.encode())

    def is_kept(line: bytes) -> bool:
        position = POSITION.match(line)
        return line.endswith(b"\n") and (not position or int(position[2]) <= last_kept[position[1]])

    kept = [line for line in latest.splitlines(keepends=True) if is_kept(line)]
    with atomic_file(path) as temporary:
        temporary.write_bytes(earlier_runs + start + b"".join(kept))
