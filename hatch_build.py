"""Compiles the C kernels into the wheel, or beside their sources for an editable install."""

import re
import runpy
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

OF_GLIBC = {b"libc", b"libm", b"libpthread"}


class CompileKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        compile_all = runpy.run_path(str(Path(self.root, "src/stoker/kernels/native/build.py")))["compile_all"]
        libraries = compile_all(reuse=version == "editable")  # Each extra that is added installs the checkout again.
        if libraries and version != "editable":
            build_data["artifacts"] += [library.name for library in libraries]
            build_data.update(pure_python=False, tag=f"py3-none-{platform_tag(libraries)}")


def platform_tag(libraries: list[Path]) -> str:
    """manylinux, for the newest glibc that the libraries call on. An index takes no other tag for Linux."""
    content = b"".join(library.read_bytes() for library in libraries)
    versions = [int(minor) for minor in re.findall(rb"GLIBC_2\.(\d+)", content)]
    if not versions or not set(re.findall(rb"\0(lib\w+)\.so", content)) <= OF_GLIBC:
        return "linux_x86_64"  # Built on musl, or with clang's OpenMP: it is for this machine.
    return f"manylinux_2_{max(17, *versions)}_x86_64"
