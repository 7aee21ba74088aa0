"""Compiles the C files beside this one. Installing runs it, and so does `python build.py`. Imports no torch."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent
_FLAGS = "-O3 -shared -fPIC -fno-math-errno -fno-strict-aliasing -Wall -mfma -mprefer-vector-width=512"


class Build(NamedTuple):
    """One way to compile the same sources."""

    dtype: str
    """In which it multiplies."""
    features: tuple[str, ...]
    """What the processor must have, as `torch.cpu.get_capabilities` names it."""

    @property
    def library(self) -> Path:
        """The compiled file. Its name follows the sources, so that one from other sources is never loaded."""
        sources = b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.[ch]")))
        return FOLDER / f"{self.features[-1]}-{hashlib.sha256(sources).hexdigest()[:12]}.so"

    def command(self, output: Path) -> list[str]:
        flags = [*_FLAGS.split(), *(f"-m{feature.replace('_', '')}" for feature in self.features)]
        sources = map(str, sorted(FOLDER.glob("*.c")))
        compiler = shlex.split(os.environ.get("CC") or ("gcc" if shutil.which("gcc") else "clang"))
        is_clang = b"clang" in subprocess.check_output([*compiler, "--version"])
        # GCC's calls of OpenMP are left unlinked. They find the runtime that torch has loaded, so the kernels run on
        # torch's own threads and a wheel needs nothing but glibc. clang can only call LLVM's runtime, and links it.
        return [*compiler, "-fopenmp" if is_clang else "-Wp,-fopenmp", *flags, *sources, "-lm", "-o", str(output)]


BUILDS = (
    Build("bfloat16", ("avx512_f", "avx512_bw", "avx512_vl", "avx512_dq", "avx512_vnni", "avx512_bf16")),
    Build("float32", ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vnni")),
    Build("float32", ("avx512_f", "avx512_bw", "avx512_dq")),
    Build("float32", ("avx2", "avx_vnni")),
    Build("float32", ("avx2",)),
)
"""The faster come first."""


def compile_all(reuse: bool = False) -> list[Path]:
    """Compile each of `BUILDS`, where this system and its compiler can. `reuse` keeps a full set of these sources."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return []
    if reuse and all(build.library.exists() for build in BUILDS):
        return [build.library for build in BUILDS]
    for old in FOLDER.glob("*.so"):
        old.unlink()
    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(subprocess.check_call, [build.command(build.library) for build in BUILDS]))
    except (OSError, subprocess.CalledProcessError) as error:
        print(
            f"stoker's C kernels need GCC 11 or later, or clang with libomp, and PyTorch's will run instead: {error}",
            file=sys.stderr,
        )
    return sorted(FOLDER.glob("*.so"))


if __name__ == "__main__":
    compile_all()
