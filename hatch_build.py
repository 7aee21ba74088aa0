"""Compiles the C kernels into the wheel, or beside their sources for an editable install."""

import runpy
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        libraries = runpy.run_path(str(Path(self.root, "src/stoker/kernels/native/build.py")))["compile_all"]()
        if libraries and version != "editable":
            build_data["artifacts"] += [library.name for library in libraries]
            build_data.update(pure_python=False, tag="py3-none-linux_x86_64")
