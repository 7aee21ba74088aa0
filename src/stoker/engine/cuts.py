"""Cuts a batch in two, and tells by which counts the losses of the parts add up to that of the whole."""

import math
from collections.abc import Sequence
from contextlib import suppress
from statistics import variance
from typing import Any, NamedTuple

from stoker.engine.batches import count_rows, join_batches, rows_of
from stoker.engine.candidates import count_of
from stoker.engine.counting import CountRule

CUTS_TRIED = 8


class Cut(NamedTuple):
    """A batch and its two parts."""

    whole: Any
    parts: tuple[Any, ...]
    at: int


class Losses(NamedTuple):
    """Of a cut, and how far rounding or noise may set the whole and the weighted parts apart."""

    whole: float
    parts: Sequence[float]
    margin: float


def losses_within(whole: float, parts: Sequence[float], tolerance: float, floor: float = 0.005) -> Losses:
    """`floor` is for a loss near 0, whose terms may still be large."""
    size = max(abs(loss) for loss in (whole, *parts, 0.0) if math.isfinite(loss))
    return Losses(whole, parts, tolerance * (size + floor))


def agreeing(rules: list[CountRule], cut: Cut, losses: Losses) -> list[CountRule]:
    def weighted(rule: CountRule) -> float:
        return sum(share * loss for share, loss in zip(_shares(rule, cut), losses.parts, strict=True) if share)

    return [rule for rule in rules if abs(weighted(rule) - losses.whole) <= losses.margin]


def _shares(rule: CountRule, cut: Cut) -> list[float]:
    counts = [count_of(rule, part) for part in cut.parts]
    if rule.is_sum:
        return [float(count != 0) for count in counts]
    return [count / sum(counts) if count and sum(counts) else 0.0 for count in counts]


def distinct_weightings(rules: Sequence[CountRule], cut: Cut | None) -> int:
    """In how many different ways the rules would weight the parts."""
    return len({str([round(share, 9) for share in _shares(rule, cut)]) for rule in rules}) if cut else 0


def cut_at(batch: Any, at: int, axis: int = 0) -> Cut:
    return Cut(batch, (rows_of(batch, slice(at), axis), rows_of(batch, slice(at, None), axis)), at)


def best_cut(batch: Any, rules: Sequence[CountRule], seam: int | None = None, axis: int = 0) -> Cut | None:
    """The two uneven parts on whose shares the rules disagree most. None if the batch cannot be cut."""
    try:
        if axis and count_rows(batch, axis) == 1:
            batch = join_batches(batch, batch, axis)
        rows = count_rows(batch, axis)
        places = [seam] if seam else sorted(range(1, rows), key=lambda at: abs(3 * at - rows))[:CUTS_TRIED]
        cuts = [cut_at(batch, at, axis) for at in places]
    except ValueError:
        return None
    return max(cuts, key=lambda cut: distinct_weightings(rules, cut), default=None)


def cropped_alike(first: Any, second: Any) -> tuple[Any, Any]:
    """Two sequences, each alone in its batch, cut to the end that the shorter one covers."""
    length = min(count_rows(first, 1), count_rows(second, 1))
    with suppress(ValueError):
        return rows_of(first, slice(-length, None), 1), rows_of(second, slice(-length, None), 1)
    return first, second


def is_near(first: float, second: float, tolerance: float) -> bool:
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=tolerance / 20)


def finite_variance(values: Sequence[float]) -> float:
    finite = [value for value in values if math.isfinite(value)]
    return variance(finite) if len(finite) > 1 else 0.0
