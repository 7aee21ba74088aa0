"""`--time-budget` as a job sees it: the time that is left, and the arithmetic that it buys on this machine."""

import time
from dataclasses import dataclass

import torch

from stoker.runtime import clock
from stoker.runtime.device import HALF_DTYPES

SHARE_OF_PEAK = 0.35
"""What training makes of the rate of a plain matrix product."""
SHARE_OF_CPU_PEAK = 0.5


@dataclass(frozen=True)
class Budget:
    """It is the same on every rank. Whatever a job chooses by it must go into a setting, to be stored."""

    seconds: float
    spent: float
    """When the job is built."""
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
    """The rate of a matrix product, over about a fifth of a second."""
    dtype = HALF_DTYPES.get(precision, torch.float32)
    size = 512
    # An accelerator shows its rate only in products that take far longer than starting one and waiting for it.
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
