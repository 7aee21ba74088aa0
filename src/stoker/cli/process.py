"""Process-wide settings. They belong to the command line's own process, never to `import stoker`."""

import gc
import io
import logging
import os
import platform
import sys

from stoker.runtime.memory import keep_freed_memory


def tune_process() -> None:
    """Set up the allocator and the libraries. Call it before torch is imported."""
    _open_closed_streams()
    keep_freed_memory()
    gc.set_threshold(200_000, 20, 20)  # Importing torch makes a million objects that are never garbage.
    tune_gpu_allocator()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # PEFT imports it in every run. On a CPU with bf16, it then advises to trust remote code that nothing here needs.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    if not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        # A pipe on Windows, or an old locale, could not take most of what a model writes.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    if isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.encoding != "utf-8" and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8", errors="replace")


def tune_gpu_allocator() -> None:
    """Expandable segments fragment less. They fail under WSL and on Jetson boards, and on Windows torch warns."""
    if sys.platform != "linux" or any(mark in platform.release().lower() for mark in ("microsoft", "tegra")):
        return
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # The older name.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")


def _open_closed_streams() -> None:
    """A closed standard stream is None in Python, and the next file to be opened would get its number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, encoding="utf-8"))
