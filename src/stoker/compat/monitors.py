"""CoLLiE's monitors: their base, the callback that drives them, and the nine themselves."""

import re
import time
from collections.abc import Collection, Iterable, Mapping
from types import TracebackType
from typing import Any

import psutil
import torch

from stoker.callbacks.base import Callback, Logs, validation_scores
from stoker.callbacks.throughput import SHORTEST_SECONDS
from stoker.compat.monitor_writers import RunWriter, get_monitor, has_destination
from stoker.run.writers import LogWriter
from stoker.run.writers.base import as_number
from stoker.runtime.aliases import accepts_aliases
from stoker.runtime.errors import InputError

Item = dict[str, Any]


class BaseMonitor:
    """A context manager around one step, which writes what it measured to `self.monitor`.

    `self.item` describes the step: `step` (updates done once it is over), `mode` ("train" or "eval"), `batch`, `loss`,
    `lr` and `eval_result`. The `Monitors` callback fills it in; in a loop of your own, you do. A subclass overrides
    `measure`, or `__enter__` and `__exit__` themselves.

    Args:
        config: Where to write, as for `get_monitor`. Without one, it writes to the run folder.

    Example:
        >>> class Perplexity(BaseMonitor):
        ...     def measure(self):
        ...         return {"Perplexity": math.exp(self.item["loss"])}
        >>> with Perplexity(config) as item:
        ...     item.update(step=step, loss=train_one_step(batch))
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
    """The callback that enters and leaves each monitor around every step and every evaluation.

    Args:
        monitors: One monitor or several.
        config: Where monitors without a config of their own write. If unset, where DeepSpeed's config says, or else to
            the run folder at its logging steps.
        run_callback: False switches the callback off, for example on all ranks but one.

    Example:
        >>> trainer.fit(loader, run_dir="runs/a", callbacks=[Monitors([StepTimeMonitor(), MemoryMonitor()])])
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
        self._has_config = config is not None
        self._default = config if isinstance(config, LogWriter) else get_monitor(config)
        self._entered: list[BaseMonitor] = []
        self._open_step: Item = {}

    def on_train_begin(self, logs: Logs) -> None:
        if not (self.trainer.run_log or self._has_config or self.trainer.backend.monitor_config):
            for monitor in filter(needs_a_writer, self.monitors):
                name = type(monitor).__name__
                raise InputError(f"{name} has nowhere to write. Give fit a run_dir, or give the monitor a config.")
        places = (self._default, get_monitor(self.trainer.backend.monitor_config))
        default = next(filter(has_destination, places), RunWriter(self))
        for monitor in self.monitors:
            if not has_destination(monitor.monitor):
                monitor.monitor = default
            if isinstance(monitor.monitor, LogWriter):
                self.trainer.fit_recorder.add(monitor.monitor)

    def on_batch_begin(self, global_step: int, local_step: int, logs: Logs) -> None:
        batches = [part.batch for part in self.trainer.accumulation_group.parts if part.count]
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


def needs_a_writer(monitor: BaseMonitor) -> bool:
    """Whether it measures with no place to write. A config that enables no writer switches a monitor off."""
    measures = type(monitor).measure is not BaseMonitor.measure
    return measures and monitor.config is None and not has_destination(monitor.monitor)


class TimedMonitor(BaseMonitor):
    """A monitor that needs to know how long its step took."""

    def __enter__(self) -> Item:
        self._began = settled_clock()
        return super().__enter__()

    def seconds(self) -> float:
        """The step's time so far, with the wait for batches that were fetched before this monitor was entered."""
        return self.seconds_inside() + self.item.get("data_seconds", 0)

    def seconds_inside(self) -> float:
        return max(settled_clock() - self._began, SHORTEST_SECONDS)


class StepTimeMonitor(TimedMonitor):
    """Records `Step Time`, in seconds, including the wait for data.

    Args:
        config: Where to write, as for `get_monitor`. Without one, it writes to the run folder.

    Example:
        >>> trainer.fit(loader, run_dir="runs/a", callbacks=[Monitors(StepTimeMonitor())])
    """

    def measure(self) -> dict[str, Any]:
        return {"Step Time": self.seconds()}


class TGSMonitor(TimedMonitor):
    """Records `TGS`: tokens per second per device, without padding.

    Args:
        config: Where to write, as for `get_monitor`. Without one, it writes to the run folder.
        pp_size: The devices in a pipeline, which all work on the same tokens. If unset, what `config` says, or 1.
        tp_size: The same for tensor parallelism.
        pad_token_id: The id of padding, for a batch that has no `attention_mask`.

    Example:
        >>> trainer.fit(loader, run_dir="runs/a", callbacks=[Monitors(TGSMonitor())])
    """

    def __init__(
        self,
        config: Any = None,
        pp_size: int | None = None,
        tp_size: int | None = None,
        pad_token_id: int | None = None,
    ) -> None:
        super().__init__(config)
        self.pp_size = group_size("pp_size", pp_size, config)
        self.tp_size = group_size("tp_size", tp_size, config)
        self.pad_token_id = pad_token_id

    def measure(self) -> dict[str, Any]:
        batches = self.item.get("micro_batches") or [self.item.get("batch")]
        tokens = sum(count_tokens(batch, self.pad_token_id) for batch in batches)
        return {"TGS": tokens / self.seconds() / (self.pp_size * self.tp_size) if tokens else None}


class LossMonitor(BaseMonitor):
    """Records `Training Loss`.

    Args:
        config: Where to write, as for `get_monitor`. Without one, it writes to the run folder.

    Example:
        >>> trainer.fit(loader, run_dir="runs/a", callbacks=[Monitors(LossMonitor())])
    """

    def measure(self) -> dict[str, Any]:
        return {"Training Loss": self.item.get("loss")}


class LRMonitor(BaseMonitor):
    """Records `Learning Rate`.

    Args:
        config: Where to write, as for `get_monitor`. Without one, it writes to the run folder.

    Example:
        >>> trainer.fit(loader, run_dir="runs/a", callbacks=[Monitors(LRMonitor())])
    """

    def measure(self) -> dict[str, Any]:
        return {"Learning Rate": self.item.get("lr")}


class EvalMonitor(BaseMonitor):
    """Records `Metric {name}` for each number that validation or an `Evaluator` gives.

    Args:
        config: Where to write, as for `get_monitor`. Without one, it writes to the run folder.

    Example:
        >>> trainer.fit(loader, validation_data=val_loader, run_dir="runs/a", callbacks=[Monitors(EvalMonitor())])
    """

    mode = "eval"

    def measure(self) -> dict[str, Any]:
        return {f"Metric {name}": as_number(value) for name, value in (self.item.get("eval_result") or {}).items()}


def settled_clock() -> float:
    """The time once queued GPU work is done; without waiting, a step would seem to end when it was merely launched."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def group_size(name: str, given: int | None, config: Any) -> int:
    """How many devices share one batch: as given, as `config` says, or 1."""
    configured = config.get(name, 1) if isinstance(config, Mapping) else getattr(config, name, 1)
    size = configured if given is None else given
    if not isinstance(size, int) or size < 1:
        raise InputError(f"{name} is a number of devices, 1 or more, not {size!r}.")
    return size


def count_tokens(batch: Any, pad_token_id: int | None) -> int:
    """The positions in a batch that are not padding. The ids are its `input_ids`, or else its first tensor."""
    if isinstance(batch, Mapping):
        mask = batch.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.ndim <= 2:
            return int(mask.count_nonzero())
        return count_tokens(batch.get("input_ids", list(batch.values())), pad_token_id)
    if isinstance(batch, list | tuple):
        return next(filter(None, (count_tokens(part, pad_token_id) for part in batch)), 0)
    if not isinstance(batch, torch.Tensor) or batch.ndim == 0:
        return 0
    if batch.is_floating_point():
        # Embeddings have a token per position; anything else, such as an image, counts once per example.
        return batch.shape[0] * (batch.shape[1] if batch.ndim == 3 else 1)
    return batch.numel() if pad_token_id is None else int((batch != pad_token_id).sum())


class MemoryMonitor(BaseMonitor):
    """Records `Memory Allocated`: bytes held by tensors on the accelerator, or on a CPU by the whole process.

    Args:
        config: Where to write, as for `get_monitor`. Without one, it writes to the run folder.

    Example:
        >>> trainer.fit(loader, run_dir="runs/a", callbacks=[Monitors(MemoryMonitor())])
    """

    def measure(self) -> dict[str, Any]:
        given = self.item.get("memory_allocated")
        return {"Memory Allocated": memory_allocated(self.item.get("device")) if given is None else given}


class CPUMemoryMonitor(BaseMonitor):
    """Records `CPU Memory Used`: bytes in use on the whole machine, which includes the loader's workers.

    Args:
        config: Where to write, as for `get_monitor`. Without one, it writes to the run folder.

    Example:
        >>> trainer.fit(loader, run_dir="runs/a", callbacks=[Monitors(CPUMemoryMonitor())])
    """

    def measure(self) -> dict[str, Any]:
        return {"CPU Memory Used": psutil.virtual_memory().used}


class TrafficMonitor(TimedMonitor):
    """Turns counters of bytes into rates over one step."""

    def __enter__(self) -> Item:
        self._before = self.counters()
        return super().__enter__()

    def measure(self) -> dict[str, Any]:
        seconds = self.seconds_inside()
        return {tag: max(count - self._before.get(tag, count), 0) / seconds for tag, count in self.counters().items()}

    def counters(self) -> dict[str, int]:
        """Bytes moved so far, by tag."""
        raise NotImplementedError


class NetworkIOMonitor(TrafficMonitor):
    """Records `Network IO (Sent) bytes/second` and `(Recv)`, for the whole machine.

    Args:
        config: Where to write, as for `get_monitor`. Without one, it writes to the run folder.
        interface: One network interface, such as "eth0". If unset, all.

    Example:
        >>> trainer.fit(loader, run_dir="runs/a", callbacks=[Monitors(NetworkIOMonitor())])
    """

    def __init__(self, config: Any = None, interface: str | None = None) -> None:
        super().__init__(config)
        self.interface = known_name("network interface", interface, psutil.net_io_counters(pernic=True))

    def counters(self) -> dict[str, int]:
        moved = psutil.net_io_counters(pernic=True).get(self.interface) if self.interface else psutil.net_io_counters()
        if moved is None:
            return {}
        return {"Network IO (Sent) bytes/second": moved.bytes_sent, "Network IO (Recv) bytes/second": moved.bytes_recv}


class DiskIOMonitor(TrafficMonitor):
    """Records `Disk IO (Read) bytes/second` and `(Write)`, for the whole machine.

    Args:
        config: Where to write, as for `get_monitor`. Without one, it writes to the run folder.
        disk: One disk, such as "nvme0n1". If unset, all.

    Example:
        >>> trainer.fit(loader, run_dir="runs/a", callbacks=[Monitors(DiskIOMonitor())])
    """

    def __init__(self, config: Any = None, disk: str | None = None) -> None:
        super().__init__(config)
        self.disk = known_name("disk", disk, disk_counters())

    def counters(self) -> dict[str, int]:
        disks = disk_counters()
        # psutil's own total leaves out partitions, whose traffic their disks already count.
        moved = disks.get(self.disk) if self.disk else psutil.disk_io_counters() if disks else None
        read, written = (moved.read_bytes, moved.write_bytes) if moved else (0, 0)
        return {"Disk IO (Read) bytes/second": read, "Disk IO (Write) bytes/second": written}


def disk_counters() -> dict[str, Any]:
    """Counters by disk; none in a container that shows no disks."""
    try:
        return psutil.disk_io_counters(perdisk=True) or {}
    except (NotImplementedError, OSError):
        return {}


def known_name(kind: str, name: str | None, known: Collection[str]) -> str | None:
    """`name`, if this machine has such a device."""
    if name is not None and name not in known:
        raise InputError(f"This machine has no {kind} {name!r}. It has: {', '.join(sorted(known)) or 'none'}.")
    return name


def memory_allocated(device: torch.device | None = None) -> int:
    """Bytes in use on `device`, which by default is the GPU if one has been used."""
    device = device or torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    return torch.mps.current_allocated_memory() if device.type == "mps" else torch.accelerator.memory_allocated(device)


MONITORS: dict[str, type[BaseMonitor]] = {
    "step-time": StepTimeMonitor,
    "tgs": TGSMonitor,
    "memory": MemoryMonitor,
    "cpu-memory": CPUMemoryMonitor,
    "loss": LossMonitor,
    "lr": LRMonitor,
    "eval": EvalMonitor,
    "network-io": NetworkIOMonitor,
    "disk-io": DiskIOMonitor,
}


def monitors_by_name(names: Iterable[str]) -> list[BaseMonitor]:
    """One monitor per name. `step-time`, `step_time` and `StepTimeMonitor` are the same name, and `all` is all nine."""
    by_letters = {letters(name): [kind] for name, kind in MONITORS.items()}
    by_letters["all"] = list(MONITORS.values())
    kinds = []
    for name in names:
        if letters(name) not in by_letters:
            raise InputError(f"There is no monitor {name!r}. Choose from: {', '.join(MONITORS)}, all.")
        kinds += by_letters[letters(name)]
    return [kind() for kind in dict.fromkeys(kinds)]


def letters(name: str) -> str:
    """A name without its case, its punctuation, and the endings that may be left off."""
    return re.sub(r"[^a-z0-9]", "", name.lower()).removesuffix("monitor").removesuffix("io")
