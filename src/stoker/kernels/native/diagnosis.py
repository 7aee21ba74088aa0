"""Why the kernels in C do not run on a machine that could run them. pip hides what installing says of that."""

import ctypes
import os
import platform
import sys

import torch

from stoker.kernels.native.build import BUILDS, FOLDER


def why_no_kernels() -> str | None:
    """The cause and the remedy. None if they load, are turned off, or are not written for this system or processor."""
    features = torch.cpu.get_capabilities()
    fitting = [build for build in BUILDS if all(map(features.get, build.features))]
    if not fitting or (sys.platform, platform.machine()) != ("linux", "x86_64") or os.getenv("STOKER_NATIVE") == "0":
        return None
    compiled = [build.library for build in fitting if build.library.exists()]
    cause = "are not compiled: installing found no compiler that works, or their source has changed"
    if compiled:
        try:
            ctypes.CDLL(str(compiled[0]))
            return None
        except OSError as error:
            cause = f"do not load ({error})"
    return (
        f"Training is slower than it could be, since stoker's C kernels {cause}. Install GCC 10 or later, or clang "
        f"with libomp, and run: {sys.executable} {FOLDER / 'build.py'}"
    )
