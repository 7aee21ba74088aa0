"""Losses and metrics as sums and counts, so that how the data was cut up never shows in a mean."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from stoker.backends.base import stack

Totals = dict[str, list[float]]
"""Each name's [sum, count]."""

SUMMED = -1.0
"""The count of a value that is a plain sum. Being negative, it stays recognisable when counts are added."""


def merge(into: Totals, others: Iterable[Totals]) -> Totals:
    """Add `others` to `into`, and return it."""
    for other in others:
        for name, (total, count) in other.items():
            if name in into:
                into[name][0] += total
                into[name][1] += count
            else:
                into[name] = [total, count]
    return into


def means(totals: Totals) -> dict[str, float]:
    """Each sum over its count. A plain sum stays a sum, and what was never counted is left out."""
    return {name: total / count if count > 0 else total for name, (total, count) in totals.items() if count}


class Readings:
    """Values that may still be on the device. They reach the host together, in one read."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, Any, float, Any]] = []

    def add_mean(self, name: str, mean: Any, count: float) -> bool:
        """Note a mean over `count` targets, or a plain sum if `count` is `SUMMED`. False if it is not one number."""
        is_number = mean.numel() == 1 if isinstance(mean, Tensor) else isinstance(mean, Real)
        if is_number:
            self._entries.append((name, mean, abs(count), count))
        return is_number

    def add_sum(self, name: str, total: Tensor, count: Tensor | float) -> None:
        self._entries.append((name, total, 1.0, count))

    def read(self) -> Totals:
        """Everything noted, summed by name."""
        tensors = [_scalar(part) for entry in self._entries for part in entry[1::2] if isinstance(part, Tensor)]
        with torch.no_grad():
            numbers = iter(stack(tensors).tolist() if tensors else ())
        totals: Totals = {}
        for name, value, factor, count in self._entries:
            total = factor * (next(numbers) if isinstance(value, Tensor) else float(value))
            count = next(numbers) if isinstance(count, Tensor) else count
            entry = totals.setdefault(name, [0.0, 0.0])
            entry[0] += total
            entry[1] += count
        return totals


def _scalar(tensor: Tensor) -> Tensor:
    tensor = tensor.reshape(()) if tensor.ndim else tensor
    # Half precision would round counts.
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
