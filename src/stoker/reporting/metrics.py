"""Reads metrics.jsonl into arrays, and thins a long curve without losing its peaks."""

import json
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]

BLOCK_TAG = re.compile(r"(grad_norm|grad_cos_sim|update_ratio)_block_(\d{1,6})")


class Series(NamedTuple):
    """The finite values of one tag, in the order of their steps."""

    steps: Numbers
    values: Numbers

    def at(self, step: int) -> float | None:
        place = int(np.searchsorted(self.steps, step))
        return float(self.values[place]) if place < len(self.steps) and self.steps[place] == step else None


def read_metrics(path: Path) -> dict[str, Series]:
    """Every tag's series. A line that is torn, or that is being written just now, is passed over."""
    pieces = defaultdict(list)
    for tags, cells in _rows_by_tags(path).items():
        table = np.frombuffer(cells).reshape(-1, len(tags))
        for tag, column in zip(tags, table.T, strict=True):
            pieces[tag].append((table[:, tags.index("step")], column))
    joined = {tag: _join(parts) for tag, parts in pieces.items() if tag != "step"}
    return {tag: series for tag, series in joined.items() if len(series.steps)}


def by_block(metrics: Mapping[str, Series], figure: str) -> dict[int, Series]:
    """One of the gradient statistics, by block number."""
    matches = filter(None, map(BLOCK_TAG.fullmatch, metrics))
    return dict(sorted((int(match[2]), metrics[match[0]]) for match in matches if match[1] == figure))


def thinned(series: Series, most: int) -> Series:
    """At most `most` of the points: the two ends, and the least and the greatest of each stretch between."""
    count = len(series.steps)
    if count <= most:
        return series
    width = math.ceil(count / (most // 2 - 1))
    stretches = np.pad(series.values, (0, -count % width), mode="edge").reshape(-1, width)
    starts = np.arange(len(stretches)) * width
    kept = np.unique(np.concatenate([[0, count - 1], starts + stretches.argmin(1), starts + stretches.argmax(1)]))
    return Series(series.steps[kept], series.values[kept])


def smoothed(series: Series, most: int) -> Series:
    """A running median at up to `most` places. Its window narrows at the ends, so that it neither lags nor leads."""
    count = len(series.steps)
    places = np.unique(np.linspace(0, count - 1, min(most, count)).astype(np.int64))
    reaches = np.minimum(max(count // 100, 3), np.minimum(places, count - 1 - places))
    windows = (series.values[place - reach : place + reach + 1] for place, reach in zip(places, reaches, strict=True))
    return Series(series.steps[places], np.array([np.median(window[:: len(window) // 500 + 1]) for window in windows]))


def _rows_by_tags(path: Path) -> dict[tuple[str, ...], "array[float]"]:
    """Rows with the same tags share one flat array, so that reading costs one call per row rather than per value."""
    tables: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
    if not path.exists():
        return tables
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line in file:
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(row, dict) and "step" in row:
                try:
                    tables[tuple(row)].fromlist(list(row.values()))
                except (TypeError, OverflowError):
                    tables[tuple(row)].fromlist([*map(_number, row.values())])
    return tables


def _number(value: Any) -> float:
    return value if isinstance(value, int | float) and abs(value) < 1e308 else math.nan


def _join(parts: list[tuple[Numbers, Numbers]]) -> Series:
    steps, values = map(np.concatenate, zip(*parts, strict=True))
    finite = np.flatnonzero(np.isfinite(steps) & np.isfinite(values))
    order = finite[np.argsort(steps[finite], kind="stable")]
    return Series(steps[order], values[order])
