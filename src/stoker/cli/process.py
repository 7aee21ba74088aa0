"""Process-wide settings. They belong to the command line's own process, never to `import stoker`."""

import ctypes
import gc
import os
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4  # From glibc's malloc.h.


def tune_process() -> None:
    """Set up the allocator and the libraries. Call it before torch is imported."""
    _keep_freed_memory()
    gc.set_threshold(200_000, 20, 20)  # Importing torch makes a million objects that are never garbage.
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _keep_freed_memory() -> None:
    """Have glibc reuse large blocks: faulting fresh pages in for every temporary costs as much as the arithmetic."""
    if platform.system() != "Linux" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_TOP_PAD, 16 * 2**20)
