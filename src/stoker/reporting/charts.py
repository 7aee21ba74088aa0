"""Turns runs into the plain data that page.js draws: curves and heat maps of a bounded size."""

import html
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.callbacks.spikes import SPIKE_TAG
from stoker.reporting.history import (
    BLOCK_TAG,
    SOURCE_LOSS,
    Entry,
    Numbers,
    RunHistory,
    Series,
    by_block,
    is_solved_for,
    label,
)

POINTS_IN_A_PAGE = 60_000
MOST_POINTS = 3000
FEWEST_POINTS = 200
SMOOTH_POINTS = 300
CELLS_IN_A_MAP = 20_000
MOST_COLUMNS = 400

_BY_SOURCE = "validation loss by source"
_HEAT_MAPS = {
    "grad_norm": "Gradient norm",
    "grad_cos_sim": "Cosine with the previous gradient",
    "update_ratio": "Update size relative to the weights",
}


def common_axes(histories: Sequence[RunHistory]) -> list[str]:
    """What the runs can be drawn against."""
    logged = [_axes_of(history) for history in histories if history.metrics]
    return ["step", *(axis for axis in (logged[0] if logged else ()) if all(axis in axes for axes in logged))]


def _axes_of(history: RunHistory) -> dict[str, str]:
    """The tag of each."""
    tags = {unit: f"train/{unit}" for unit in history.units} | {"epoch": "epoch", "time": "time"}
    return {axis: tag for axis, tag in tags.items() if tag in history.metrics}


def _drawn_tags(history: RunHistory) -> list[str]:
    if is_solved_for(history.config):
        return []
    undrawn = {*_axes_of(history).values(), SPIKE_TAG, "eval/count"}
    undrawn |= {f"eval/{name}" for name in history.summary.get("unfit_scores", ())}
    return [tag for tag in history.metrics if tag not in undrawn and not BLOCK_TAG.fullmatch(tag)]


def curve_charts(histories: Sequence[RunHistory]) -> list[dict[str, Any]]:
    """A chart for each quantity, in which training and validation, and all the runs, lie over each other."""
    tags = [_drawn_tags(history) for history in histories]
    points = min(max(POINTS_IN_A_PAGE // max(sum(map(len, tags)), 1), FEWEST_POINTS), MOST_POINTS)
    axes = common_axes(histories)
    curves: dict[str, list[dict[str, Any]]] = {}
    for run, history in enumerate(histories):
        for tag in sorted(tags[run], key=lambda tag: tag.startswith("eval/")):
            quantity = tag.removeprefix("train/").removeprefix("eval/")
            about: dict[str, Any] = {"run": run}
            if quantity.startswith(SOURCE_LOSS) and len(histories) == 1:
                about["source"] = as_chart_text(quantity.removeprefix(SOURCE_LOSS))
                quantity = _BY_SOURCE
            curves.setdefault(quantity, []).extend(
                {**about, "style": style, "x": places(history, series.steps, axes), "y": _rounded(series.values)}
                for style, series in _styled(tag, history.metrics[tag], points).items()
            )
    # A score that was taken once is in the headline, and would be a chart of one dot.
    drawn = [name for name in curves if name == "loss" or any(len(curve["y"]) > 1 for curve in curves[name])]
    is_validated = {name: any(curve["style"] == "validation" for curve in curves[name]) for name in drawn}
    # The first is drawn large. A loss that is not validated, beside a score that is, is no measure of progress.
    order = sorted(drawn, key=lambda name: (not is_validated[name], name != "loss"))
    return [{"quantity": name, "title": _capital(label(name)), "curves": curves[name]} for name in order]


def marks(history: RunHistory, entries: Sequence[Entry], axes: Sequence[str]) -> dict[str, Any]:
    """Where the events go on the loss chart."""
    return {
        "x": places(history, np.array([entry.step for entry in entries], float), axes),
        "kind": [entry.kind for entry in entries],
        "text": [as_chart_text(f"{entry.kind} at {entry.steps}: {entry.text:.90}") for entry in entries],
    }


def heat_maps(history: RunHistory, axes: Sequence[str]) -> list[dict[str, Any]]:
    """Each gradient statistic by block and step. A cell for several steps has their mean cosine, or their peak."""
    maps = []
    for figure, title in _HEAT_MAPS.items():
        if not (blocks := by_block(history.metrics, figure)):
            continue
        steps = np.unique(np.concatenate([series.steps for series in blocks.values()]))
        columns = min(MOST_COLUMNS, max(CELLS_IN_A_MAP // len(blocks), 1))
        starts = steps[:: math.ceil(len(steps) / columns)]
        is_signed = figure == "grad_cos_sim"
        maps.append(
            {
                "title": title,
                "signed": is_signed,
                "x": places(history, starts, axes),
                "blocks": list(blocks),
                "names": [as_chart_text(history.block_name(block)) for block in blocks],
                "z": [_rounded(_cells(series, starts, is_signed), 3) for series in blocks.values()],
            }
        )
    return maps


def as_chart_text(text: str) -> str:
    """Plotly reads tags in its labels, links among them."""
    return html.escape(text, quote=False)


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


def _smoothed(series: Series, most: int) -> Series:
    """A running median at up to `most` places. Its window narrows at the ends, so that it neither lags nor leads."""
    count = len(series.steps)
    places = np.unique(np.linspace(0, count - 1, min(most, count)).astype(np.int64))
    reaches = np.minimum(max(count // 100, 3), np.minimum(places, count - 1 - places))
    windows = (series.values[place - reach : place + reach + 1] for place, reach in zip(places, reaches, strict=True))
    return Series(series.steps[places], np.array([np.median(window[:: len(window) // 500 + 1]) for window in windows]))


def _styled(tag: str, series: Series, points: int) -> dict[str, Series]:
    if tag.startswith("eval/"):
        return {"validation": thinned(series, points)}
    if tag != "train/lr" and len(series.steps) >= 100 and tag.startswith("train/"):
        return {"raw": thinned(series, points), "trend": _smoothed(series, SMOOTH_POINTS)}
    return {"plain": thinned(series, points)}


def _cells(series: Series, starts: Numbers, take_mean: bool) -> Numbers:
    columns = np.searchsorted(starts, series.steps, side="right") - 1
    cells = np.full(len(starts), np.nan)
    if take_mean:
        counts = np.bincount(columns, minlength=len(starts))
        return np.divide(np.bincount(columns, series.values, len(starts)), counts, out=cells, where=counts > 0)
    np.fmax.at(cells, columns, series.values)
    return cells


def places(history: RunHistory, steps: Numbers, axes: Sequence[str]) -> dict[str, list[float | None]]:
    """Where these steps lie on each axis."""
    others = {axis: history.metrics.get(_axes_of(history).get(axis, "")) for axis in axes[1:]}
    found = {axis: _rounded(np.interp(steps, *series), 7) if series else [] for axis, series in others.items()}
    return {"step": steps.astype(np.int64).tolist(), **found}


def _rounded(values: Numbers, digits: int = 5) -> list[float | None]:
    return [float(f"{value:.{digits}g}") if value == value else None for value in values.tolist()]


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
