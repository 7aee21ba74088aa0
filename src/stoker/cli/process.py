"""Process-wide settings. They belong to the command line's own process, never to `import stoker`."""

import ctypes
import gc
import io
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4  # From glibc's malloc.h.
# Faulting fresh pages in for every temporary costs as much as the arithmetic, so freed memory is kept.
_FAST = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1, _M_TOP_PAD: 16 * 2**20}
_FRUGAL = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**20}


def tune_process() -> None:
    """Set up the allocator and the libraries. Call it before torch is imported."""
    _set_allocator(_FAST)
    gc.set_threshold(200_000, 20, 20)  # Importing torch makes a million objects that are never garbage.
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        # A pipe on Windows, or an old locale, could not take most of what a model writes.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")


def spare_memory() -> None:
    """Give large blocks back when they are freed. Kept, the buffers of a sharded model fragment the heap threefold."""
    _set_allocator(_FRUGAL)


def _set_allocator(options: dict[int, int]) -> None:
    if platform.system() != "Linux" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in options.items():
            mallopt(option, value)
