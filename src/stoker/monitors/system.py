"""Monitors of the machine: memory, network and disks."""

from collections.abc import Collection
from typing import Any

import psutil
import torch

from stoker.monitors.base import BaseMonitor, Item
from stoker.monitors.training import TimedMonitor
from stoker.runtime.errors import InputError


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
        seconds = self.elapsed()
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
