"""`--time-budget` as a job sees it: the time that is left, and the arithmetic that it buys on this machine."""

import time
from dataclasses import dataclass

import torch

from stoker.runtime import clock
from stoker.runtime.device import HALF_DTYPES

SHARE_OF_PEAK = 0.35
"""What training makes of the rate of a plain matrix product."""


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
    rate = SHARE_OF_PEAK * ranks * peak_flops(device, precision)
    return Budget(seconds, clock.elapsed(), rate)


def peak_flops(device: torch.device, precision: str) -> float:
    """The rate of a matrix product, over about a fifth of a second."""
    size = 512 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=HALF_DTYPES.get(precision, torch.float32))
    (matrix @ matrix)[0, 0].item()
    start = time.perf_counter()
    products = 0
    while (seconds := time.perf_counter() - start) < 0.2:
        (matrix @ matrix)[0, 0].item()
        products += 1
    return 2 * size**3 * products / seconds
