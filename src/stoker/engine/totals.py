"""Losses and metrics as sums and counts, so that how the data was cut up never shows in a mean."""

from collections.abc import Iterable
from math import hypot
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from stoker.backends.base import stack

Totals = dict[str, list[float]]
"""Each name's [sum, count]."""

_EXACT_ENOUGH = (torch.float32, torch.float64)

SUMMED = -1.0
"""The count of a value that is a plain sum. Being negative, it stays recognisable when counts are added."""
ALTERNATIVE, EVIDENCE = "/alternative", "/evidence"
"""Suffixes for a value that has two readings. The second counts if any of the data gave evidence for it."""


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
    result = {name: total / count if count > 0 else total for name, (total, count) in totals.items() if count}
    for name in [name.removesuffix(ALTERNATIVE) for name in result if name.endswith(ALTERNATIVE)]:
        alternative, evidence = result.pop(name + ALTERNATIVE), result.pop(name + EVIDENCE)
        result[name] = alternative if evidence else result[name]
    return result


class Readings:
    """Values that may still be on the device. They reach the host together, in one read."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, Any, float, Any]] = []
        self._tensors: list[Tensor] = []
        self.norms: list[Tensor] = []
        """Parts of the gradient's norm. Joining them on the host saves two calls into torch."""

    def add_mean(self, name: str, mean: Any, count: float) -> bool:
        """Note a mean over `count` targets, or a plain sum if `count` is `SUMMED`. False if it is not one number."""
        is_number = mean.numel() == 1 if isinstance(mean, Tensor) else isinstance(mean, Real)
        if is_number:
            self._entries.append((name, self._hold(mean), abs(count), count))
        return is_number

    def add_sum(self, name: str, total: Tensor, count: Tensor | float) -> None:
        self._entries.append((name, self._hold(total), 1.0, self._hold(count)))

    def read(self) -> Totals:
        """Everything noted, summed by name."""
        tensors = self._tensors + self.norms
        numbers = iter(stack(tensors).tolist() if tensors else ())
        totals: Totals = {}
        for name, value, factor, count in self._entries:
            total = factor * (next(numbers) if value is None else value)
            count = next(numbers) if count is None else count
            entry = totals.setdefault(name, [0.0, 0.0])
            entry[0] += total
            entry[1] += count
        if self.norms:
            totals["grad_norm"] = [hypot(*numbers), 1.0]
        return totals

    def _hold(self, value: Any) -> float | None:
        """A number as it is. A tensor is kept for `read`, and None stands in its place."""
        if not isinstance(value, Tensor):
            return float(value)
        value = value.detach().reshape(()) if value.ndim else value.detach()
        # Half precision would round counts.
        self._tensors.append(value if value.dtype in _EXACT_ENOUGH else value.float())
        return None
