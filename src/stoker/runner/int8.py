"""When a run multiplies by its frozen weights in 8 bits. Its task sees only the float type that all else is in."""

from dataclasses import replace

import torch

from stoker.kernels.int8 import has_fast_int8
from stoker.run.start import Start
from stoker.runner.plan import Plan
from stoker.runtime.device import HALF_DTYPES
from stoker.runtime.errors import InputError
from stoker.runtime.world import World

# In a smaller model, rounding the rows takes as long as the products save.
_FEWEST_FROZEN_BYTES = 5e7


def with_int8(plan: Plan, asked: str, start: Start, device: torch.device, world: World) -> Plan:
    """The plan in the precision int8, if that was asked for, or began the run, or is the fastest for a new one."""
    task = plan.task
    if asked == "int8" and device.type != "cpu":
        raise InputError("--precision int8 is for CPUs. Leave it out, and on a GPU the fastest format is taken.")
    if asked == "int8" and not task.int8_passes:
        raise InputError(
            "--precision int8 is for the frozen weights under a LoRA adapter or in an encoder's lower layers, "
            "neither quantised nor sharded, and this run has none. Leave it out."
        )
    if asked == "auto" and device.type == "cpu" and task.int8_passes and task.size:
        stored = start.config.get("precision")
        suits = stored == "int8" if stored else task.size.frozen_bytes >= _FEWEST_FROZEN_BYTES
        if world.broadcast(suits and has_fast_int8(HALF_DTYPES.get(plan.settings.precision, torch.float32))):
            asked = "int8"
    return replace(plan, settings=replace(plan.settings, precision="int8")) if asked == "int8" else plan
