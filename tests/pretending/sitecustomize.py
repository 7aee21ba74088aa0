"""Has a process that a test starts agree with the test on whether the processor has bf16. See tests/conftest.py."""

import os
import sys


class BeforeStokerAsks:
    """Waits for stoker's import of torch, since some commands must start without it."""

    def find_spec(self, name, path, target=None):
        if name == "stoker.runtime.device":
            import torch

            import stoker.kernels.native  # noqa: F401  It must go by what the processor really has.

            has_bf16 = os.environ["STOKER_TEST_PROCESSOR"] == "bf16"
            features = {**torch.cpu.get_capabilities(), "avx512_bf16": has_bf16, "amx_bf16": False}
            torch.cpu.get_capabilities = lambda: features


sys.meta_path.insert(0, BeforeStokerAsks())
