"""How much memory this process holds and may have, on a CPU or an accelerator."""

import ctypes
import os
import platform
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4  # From glibc's malloc.h.
_KEEPING = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1, _M_TOP_PAD: 16 * 2**20}
_FRUGAL = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**20}
# Tensors of ever new sizes fragment the heap even below a megabyte.
_TIGHT = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**16, _M_TRIM_THRESHOLD: 2**22, _M_TOP_PAD: 2**20}
# Where glibc's own thresholds end up in a process that uses large blocks. Once set, they cannot be unset.
_ORDINARY = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26, _M_TOP_PAD: 2**17}

_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED", re.I)
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""For version 2 and version 1: the limit, the use, and the part of the use that the system can take back."""


def keep_freed_memory() -> None:
    """Faulting fresh pages in for every temporary costs as much as the arithmetic."""
    _set_allocator(_KEEPING)


def spare_memory() -> None:
    """Give large blocks back when they are freed. Kept, they can fragment the heap threefold."""
    _set_allocator(_FRUGAL)


def hold_no_spare_memory() -> None:
    """Keep the process close to what it really uses, at the cost of more page faults."""
    _set_allocator(_TIGHT)


def restore_allocator() -> None:
    """Give freed memory back again, for a program that goes on after training."""
    _set_allocator(_ORDINARY)
    if trim := _of_glibc("malloc_trim"):
        trim(0)


def is_allocation_failure(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))


def release(device: "torch.device") -> None:
    """Give back what the allocator keeps, so that `in_use` tells what is needed."""
    import torch

    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).empty_cache()
    elif trim := _of_glibc("malloc_trim"):
        trim(0)


def in_use(device: "torch.device") -> int:
    """Bytes that this process holds: all of it on a CPU, and what torch has reserved on an accelerator."""
    import psutil
    import torch

    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return int(psutil.Process().memory_info().rss)


def available(device: "torch.device") -> int:
    """What `in_use` may grow to. The ranks of a machine share its main memory equally."""
    import psutil
    import torch

    if device.type == "cuda":
        return in_use(device) + torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    free = min([psutil.virtual_memory().available, *_free_in_cgroups()]) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if sys.platform == "linux":
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            free = min(free, limit - process.memory_info().vms)
    return in_use(device) + int(free)


@contextmanager
def watching_peak(device: "torch.device") -> Iterator[Callable[[], int]]:
    """Yield a function that gives the most that has been `in_use` within the block."""
    import torch

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_reserved(device)
        return
    peak = in_use(device)
    done = threading.Event()

    def sample() -> None:
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, in_use(device))

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield lambda: max(peak, in_use(device))
    finally:
        done.set()
        thread.join()


def _free_in_cgroups() -> list[int]:
    """The room in each control group around this process, as a container or a scheduler sets them."""
    found = []
    for line in os.fsdecode(_OWN_CGROUPS.read_bytes()).splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, used, reclaimable = _CGROUP_FILES[controller]
        inner = Path(group.lstrip("/"))
        for folder in (_CGROUPS / controller / each for each in (inner, *inner.parents)):
            with suppress(OSError, ValueError):  # It is not visible from here, or its limit is "max".
                room = int((folder / limit).read_bytes()) - int((folder / used).read_bytes())
                counts = dict(map(str.split, (folder / "memory.stat").read_text("ascii").splitlines()))
                found.append(room + int(counts.get(reclaimable, 0)))
    return found


def _set_allocator(options: dict[int, int]) -> None:
    if not any(name.startswith("MALLOC_") for name in os.environ) and (mallopt := _of_glibc("mallopt")):
        for option, value in options.items():
            mallopt(option, value)


def _of_glibc(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), name, None) if platform.system() == "Linux" else None
