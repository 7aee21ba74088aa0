"""The device of this rank, and its coarse class. Defaults follow the class and not a measurement, so they repeat."""

import math
import os
from dataclasses import replace
from typing import TypeVar

import torch

from stoker.runner import budget
from stoker.runtime import memory
from stoker.runtime.device import choose_device
from stoker.runtime.errors import InputError
from stoker.runtime.world import World
from stoker.settings import TrainingSettings


def own_device(settings: TrainingSettings) -> torch.device:
    name = settings.device
    if settings.nproc > 1 and name.startswith(("cuda:", "mps")):
        raise InputError(
            f"--device {name} is one device, and --nproc {settings.nproc} needs one for each process. "
            "Leave out either. To choose among GPUs, set CUDA_VISIBLE_DEVICES."
        )
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name in ("auto", "cuda") and 0 < gpus < ranks:
        flag = "--nproc" if settings.nproc > 1 else "--nproc-per-node"
        raise InputError(
            f"{ranks} processes need a GPU each, and torch finds {gpus}. Use {flag} {gpus}, or --device cpu."
        )
    return choose_device(name)


S = TypeVar("S", bound=TrainingSettings)

TFLOPS_CLASSES = (0.8, 3.0, 12.0, 50.0, 200.0, 800.0, 3200.0)
"""Rates of a matrix product. They are far enough apart that few devices lie on a border."""


def with_device_class(settings: S, device: torch.device, world: World) -> S:
    """The settings with the class of the weakest rank's device, unless the run has one already."""
    if device.type == "cpu" or (settings.device_tflops and settings.device_memory_gb):
        return settings
    own = (budget.peak_flops(device, settings.precision), memory.available(device))
    rates, memories = zip(*world.gather(own), strict=True)
    tflops = min(TFLOPS_CLASSES, key=lambda rate: abs(math.log(rate * 1e12 / min(rates))))
    memory_gb = 2.0 ** math.floor(math.log2(max(min(memories) / 1e9, 1)))
    return replace(
        settings,
        device_tflops=settings.device_tflops or tflops,
        device_memory_gb=settings.device_memory_gb or memory_gb,
    )


def training_rate(settings: TrainingSettings) -> float | None:
    """The FLOPs per second that training can expect of one device of the run's class."""
    return settings.device_tflops and budget.SHARE_OF_PEAK * settings.device_tflops * 1e12
