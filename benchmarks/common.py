"""What the benchmarks share: naming the machine, and stating a figure with its spread."""

import os
import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median


def machine() -> str:
    """The processor, its cores, whether it has native bf16, and the torch version."""
    cpuinfo = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    names = [line.split(":", 1)[1].strip() for line in cpuinfo.splitlines() if line.startswith("model name")]
    bf16 = "with" if "avx512_bf16" in cpuinfo or "amx_bf16" in cpuinfo else "without"
    name = names[0] if names else platform.processor()
    return f"{name}, {os.cpu_count()} cores, {bf16} native bf16, torch {version('torch')}"


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, then the least and the greatest."""
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
