"""Fills page.html with runs. The result needs no other file, no server and no network."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2

import stoker
from stoker.report import charts, exhibits
from stoker.report.comparison import cautions, settings_table, short_names
from stoker.report.events import most_telling, number, scores_of
from stoker.report.history import RunHistory
from stoker.runtime.console import duration

MOST_HAPPENINGS = 100
# They stay apart for readers with any common kind of colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555")


def render(records: Sequence[RunHistory]) -> str:
    """The page of one run, or the comparison of several."""
    named = dict(zip(short_names([record.path for record in records]), records, strict=True))
    axes, curves = charts.common_axes(records), charts.curve_charts(records)
    runs = [_run(name, record, place, axes) for place, (name, record) in enumerate(named.items())]
    drawn = [
        {"name": charts.as_chart_text(run["name"]), **{key: run[key] for key in ("colour", "marks", "maps")}}
        for run in runs
    ]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = number
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string(_asset("page.html")).render(
        runs=runs,
        figure_names=list(dict.fromkeys(name for run in runs for name in run["figures"])),
        cautions=cautions(named),
        settings=settings_table(records),
        axes=axes,
        charts=curves,
        data={"runs": drawn, "charts": curves},
        version=stoker.__version__,
        style=_asset("page.css"),
        script=_asset("page.js"),
        plotly=_plotly(),
    )


def _run(name: str, record: RunHistory, place: int, axes: Sequence[str]) -> dict[str, Any]:
    told, untold = most_telling(record, MOST_HAPPENINGS)
    return {
        "name": name,
        "colour": COLOURS[place % len(COLOURS)],
        "job": record.config["job"],
        "status": record.status,
        "error": record.summary.get("error"),
        "figures": _figures(record),
        "happenings": told,
        "untold": untold,
        "marks": charts.marks(record, told, axes),
        "maps": charts.heat_maps(record, axes),
        "samples": exhibits.samples(record),
        "classification": exhibits.classification(record),
    }


def _figures(record: RunHistory) -> dict[str, str]:
    """The headline: the best scores first, then what they cost."""
    summary, total = record.summary, record.summary.get("total_steps")
    figures = {}
    if evaluation := summary.get("best_evaluation") or summary.get("last_evaluation"):
        figures = {"validation loss" if name == "loss" else name: text for name, text in scores_of(evaluation).items()}
        figures["best at step" if "best_evaluation" in summary else "scored at step"] = f"{evaluation['step']:,}"
    elif (loss := record.last("train/loss")) is not None:
        figures["training loss"] = number(loss)
    figures["steps"] = f"{record.step:,}" + (f" of {total:,}" if total and total != record.step else "")
    counts = {unit: record.last(f"train/{unit}") for unit in ("tokens", "images")}
    figures |= {name: _large(n) for name, n in (counts | {"parameters": summary.get("parameters")}).items() if n}
    return figures | {"time": duration(record.seconds)}


def _large(count: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if count >= size:
            return f"{count / size:.4g} {suffix}"
    return f"{count:,.0f}"


def _asset(name: str) -> str:
    return files("stoker.report").joinpath(name).read_text(encoding="utf-8")


def _plotly() -> str:
    from plotly.offline import get_plotlyjs

    return get_plotlyjs()
