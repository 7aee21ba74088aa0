"""The device of this rank, and how much arithmetic it does in a second.

Defaults follow an accelerator's coarse class and not a measurement, so that they repeat.
"""

import math
import os
import time
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from stoker.kernels.native.diagnosis import why_no_kernels
from stoker.runtime import clock, console, memory
from stoker.runtime.device import HALF_DTYPES, choose_device
from stoker.runtime.errors import InputError
from stoker.runtime.world import World
from stoker.settings import TrainingSettings


def own_device(settings: TrainingSettings) -> torch.device:
    """What would fail on some ranks is refused on all, so that none waits for another."""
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
    device = choose_device(name)
    if device.type == "cpu" and (cause := why_no_kernels()):
        console.say(cause)
    return device


S = TypeVar("S", bound=TrainingSettings)

TFLOPS_CLASSES = (0.8, 3.0, 12.0, 50.0, 200.0, 800.0, 3200.0)
"""Speeds of a matrix product. They are far enough apart that few devices lie on a border."""


def with_device_class(settings: S, device: torch.device, world: World) -> S:
    """The settings with the class of the weakest rank's device, unless the run has one already."""
    if device.type == "cpu" or (settings.device_tflops and settings.device_memory_gb):
        return settings
    own = (peak_flops(device, settings.precision), memory.available(device))
    rates, memories = zip(*world.gather(own), strict=True)
    tflops = min(TFLOPS_CLASSES, key=lambda rate: abs(math.log(rate * 1e12 / min(rates))))
    memory_gb = 2.0 ** math.floor(math.log2(max(min(memories) / 1e9, 1)))
    return replace(
        settings,
        device_tflops=settings.device_tflops or tflops,
        device_memory_gb=settings.device_memory_gb or memory_gb,
    )


def training_flops(settings: TrainingSettings) -> float | None:
    """The FLOPs per second that training can expect of one device of the run's class."""
    return settings.device_tflops and SHARE_OF_PEAK * settings.device_tflops * 1e12


SHARE_OF_PEAK = 0.35
"""What training makes of the speed of a plain matrix product."""
SHARE_OF_CPU_PEAK = 0.5


@dataclass(frozen=True)
class Budget:
    """The time that `--time-budget` leaves, and the arithmetic that it buys.

    It is the same on every rank. Whatever a task chooses by it must go into a setting, to be stored.
    """

    seconds: float
    spent: float
    """When the task is built."""
    flops_per_second: float
    """In training, on all ranks together."""

    def seconds_left(self) -> float:
        return max(self.seconds - self.spent, 0.0)

    def flops(self) -> float:
        return self.seconds_left() * self.flops_per_second


def measure_budget(seconds: float, device: torch.device, precision: str, ranks: int) -> Budget:
    share = SHARE_OF_CPU_PEAK if device.type == "cpu" else SHARE_OF_PEAK
    rate = share * ranks * peak_flops(device, precision)
    return Budget(seconds, clock.elapsed(), rate)


def peak_flops(device: torch.device, precision: str) -> float:
    """The FLOP/s of a matrix product, over about a fifth of a second."""
    dtype = HALF_DTYPES.get(precision, torch.float32)
    size = 512
    # An accelerator shows its speed only in products that take far longer than starting one and waiting for it.
    while device.type != "cpu" and size < 8192 and _seconds_per_product(size, device, dtype, 0.01) < 0.002:
        size *= 2
    return 2 * size**3 / _seconds_per_product(size, device, dtype, 0.2)


def _seconds_per_product(size: int, device: torch.device, dtype: torch.dtype, for_seconds: float) -> float:
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    (matrix @ matrix)[0, 0].item()
    start = time.perf_counter()
    products = 0
    while (seconds := time.perf_counter() - start) < for_seconds or not products:
        (matrix @ matrix)[0, 0].item()
        products += 1
    return seconds / products
