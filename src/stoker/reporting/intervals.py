"""95% intervals, which say how far a score on few rows can be trusted. They travel in the scores, under "intervals"."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean
from typing import Any

import numpy as np

from stoker.runtime.console import is_percent

INTERVALS = "intervals"
_QUANTILE = 0.975


def mean_scores(by_row: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """The mean of each score over its rows, and their intervals. A score in percent is 0 to 100 for each row."""
    present = {name: values for name, values in by_row.items() if len(values)}
    intervals = {name: found for name, values in present.items() if (found := _interval(name, values))}
    return joined({name: fmean(values) for name, values in present.items()}, {INTERVALS: intervals})


def joined(*parts: Mapping[str, Any]) -> dict[str, Any]:
    """Several sets of scores as one. `|` would keep only the intervals of the last."""
    scores = {name: value for part in parts for name, value in part.items() if name != INTERVALS}
    intervals = {name: ends for part in parts for name, ends in part.get(INTERVALS, {}).items()}
    return scores | {INTERVALS: intervals} if intervals else scores


def share_interval(right: int, count: int) -> list[float]:
    """Wilson's interval in percent. Unlike the usual one, it has a width even where every row is right."""
    z = NormalDist().inv_cdf(_QUANTILE)
    middle = right + z**2 / 2
    reach = z * math.sqrt(right * (count - right) / count + z**2 / 4)
    low, high = (100 * end / (count + z**2) for end in (middle - reach, middle + reach))
    return [0.0 if right == 0 else low, 100.0 if right == count else high]


def _interval(name: str, by_row: Sequence[float]) -> list[float] | None:
    """Wilson's where each row is right or wrong, and otherwise Student's t, which takes two rows."""
    values = np.asarray(by_row, dtype=float)
    if is_percent(name) and np.isin(values, (0, 100)).all():
        return share_interval(int(np.count_nonzero(values)), len(values))
    if len(values) < 2 or not np.isfinite(values).all():
        return None
    from scipy.special import stdtrit

    reach = stdtrit(len(values) - 1, _QUANTILE) * values.std(ddof=1) / math.sqrt(len(values))
    ends = np.array([values.mean() - reach, values.mean() + reach])
    if is_percent(name):
        return ends.clip(0, 100).tolist()
    return (ends.clip(0) if name in ("loss", "length") else ends).tolist()
