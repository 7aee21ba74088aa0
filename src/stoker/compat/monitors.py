"""CoLLiE's nine monitors, of the training and of the machine, and their names on the command line."""

import re
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import psutil
import torch

from stoker.callbacks.throughput import RateMeter
from stoker.compat.monitoring import BaseMonitor, Item
from stoker.run.writers.base import as_number
from stoker.runtime.errors import InputError


class TimedMonitor(BaseMonitor):
    """A monitor that needs to know how long its step took."""

    def __enter__(self) -> Item:
        self.meter = RateMeter(settled_clock)
        return super().__enter__()

    def time_step(self, count: float = 0) -> RateMeter:
        """The meter at the step's end, with the wait for batches that were fetched before this monitor was entered."""
        self.meter.add(count, waited=self.item.get("data_seconds", 0))
        return self.meter


class StepTimeMonitor(TimedMonitor):
    """Records `Step Time`, in seconds."""

    def measure(self) -> dict[str, Any]:
        return {"Step Time": self.time_step().seconds}


class TGSMonitor(TimedMonitor):
    """Records `TGS`: real tokens per second per device.

    Padding is what the batch's `attention_mask` marks, or else ids equal to `pad_token_id`. The devices of one
    pipeline or tensor-parallel group work on the same tokens, so the rate is divided by `pp_size * tp_size`;
    both are read from `config` when they are not given.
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
        return {"TGS": self.time_step(tokens).rate / (self.pp_size * self.tp_size) if tokens else None}


class LossMonitor(BaseMonitor):
    """Records `Training Loss`."""

    def measure(self) -> dict[str, Any]:
        return {"Training Loss": self.item.get("loss")}


class LRMonitor(BaseMonitor):
    """Records `Learning Rate`."""

    def measure(self) -> dict[str, Any]:
        return {"Learning Rate": self.item.get("lr")}


class EvalMonitor(BaseMonitor):
    """Records `Metric {name}` for each number among the results of an evaluation."""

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
    """Records `Memory Allocated`: bytes held by tensors on the accelerator, or on a CPU by the whole process."""

    def measure(self) -> dict[str, Any]:
        given = self.item.get("memory_allocated")
        return {"Memory Allocated": memory_allocated(self.item.get("device")) if given is None else given}


class CPUMemoryMonitor(BaseMonitor):
    """Records `CPU Memory Used`: bytes in use on the whole machine, which includes the loader's workers."""

    def measure(self) -> dict[str, Any]:
        return {"CPU Memory Used": psutil.virtual_memory().used}


class TrafficMonitor(TimedMonitor):
    """Turns counters of bytes into rates over one step."""

    def __enter__(self) -> Item:
        self._before = self.counters()
        return super().__enter__()

    def measure(self) -> dict[str, Any]:
        self.meter.add(0)
        seconds = self.meter.seconds
        return {tag: max(count - self._before.get(tag, count), 0) / seconds for tag, count in self.counters().items()}

    def counters(self) -> dict[str, int]:
        """Bytes moved so far, by tag."""
        raise NotImplementedError


class NetworkIOMonitor(TrafficMonitor):
    """Records bytes per second sent and received by the whole machine, on one interface or on all."""

    def __init__(self, config: Any = None, interface: str | None = None) -> None:
        super().__init__(config)
        self.interface = known_name("network interface", interface, psutil.net_io_counters(pernic=True))

    def counters(self) -> dict[str, int]:
        moved = psutil.net_io_counters(pernic=True).get(self.interface) if self.interface else psutil.net_io_counters()
        if moved is None:
            return {}
        return {"Network IO (Sent) bytes/second": moved.bytes_sent, "Network IO (Recv) bytes/second": moved.bytes_recv}


class DiskIOMonitor(TrafficMonitor):
    """Records bytes per second read and written by the whole machine, on one disk or on all."""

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
