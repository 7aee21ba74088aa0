"""Fills page.html with runs. The result needs no other file, no server and no network."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

import stoker
from stoker.report import charts
from stoker.report.comparison import cautions, settings_table, short_names
from stoker.report.events import most_notable, number, scores_of
from stoker.report.history import RunHistory
from stoker.runtime.console import duration
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import read_json

CLASSIFICATION_FILE = "classification.json"
CLASSIFICATION_FORMAT = 1
MOST_SAMPLED_STEPS = 40
MOST_CLASSES = 24
MOST_EVENTS = 100
# They stay apart for readers with any common kind of colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555")


def render(histories: Sequence[RunHistory]) -> str:
    """The page of one run, or the comparison of several."""
    named = dict(zip(short_names([history.path for history in histories]), histories, strict=True))
    axes = charts.common_axes(histories)
    curves = charts.curve_charts(histories)
    runs = [_run(name, history, place, axes) for place, (name, history) in enumerate(named.items())]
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
        settings=settings_table(histories),
        axes=axes,
        charts=curves,
        data={"runs": drawn, "charts": curves},
        version=stoker.__version__,
        style=_asset("page.css"),
        script=_asset("page.js"),
        plotly=_plotly(),
    )


def _run(name: str, history: RunHistory, place: int, axes: Sequence[str]) -> dict[str, Any]:
    entries, omitted = most_notable(history, MOST_EVENTS)
    return {
        "name": name,
        "colour": COLOURS[place % len(COLOURS)],
        "job": history.config["job"],
        "status": history.status,
        "error": history.summary.get("error"),
        "figures": _figures(history),
        "events": entries,
        "omitted": omitted,
        "marks": charts.marks(history, entries, axes),
        "maps": charts.heat_maps(history, axes),
        "samples": _samples(history),
        "classification": _classification(history),
    }


def _figures(history: RunHistory) -> dict[str, str]:
    """The headline: the best scores first, then what they cost."""
    summary = history.summary
    total = history.summary.get("total_steps")
    figures = {}
    if evaluation := summary.get("best_evaluation") or summary.get("last_evaluation"):
        figures = {"validation loss" if name == "loss" else name: text for name, text in scores_of(evaluation).items()}
        figures["best at step" if "best_evaluation" in summary else "scored at step"] = f"{evaluation['step']:,}"
    elif (loss := history.last("train/loss")) is not None:
        figures["training loss"] = number(loss)
    figures["steps"] = f"{history.step:,}" + (f" of {total:,}" if total and total != history.step else "")
    counts = {unit: history.last(f"train/{unit}") for unit in ("tokens", "images")}
    figures |= {name: _large(n) for name, n in (counts | {"parameters": summary.get("parameters")}).items() if n}
    return figures | {"time": duration(history.seconds)}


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


def _samples(history: RunHistory) -> list[tuple[int, list[tuple[str, str]]]]:
    """Steps, newest first, each with its prompts and texts. Of many, an even spread that has the first and the last."""
    by_step = defaultdict(list)
    for event in history.events:
        if event["kind"] == "sample":
            by_step[event["step"]].append((str(event.get("prompt", "")), str(event.get("text", ""))))
    steps = sorted(by_step, reverse=True)
    places = np.linspace(0, len(steps) - 1, min(len(steps), MOST_SAMPLED_STEPS)).round().astype(int)
    return [(steps[place], by_step[steps[place]]) for place in places]


def _classification(history: RunHistory) -> dict[str, Any] | None:
    """The last evaluation of a classifier. Of many classes, the matrix keeps those with the lowest recall."""
    path = history.path / CLASSIFICATION_FILE
    if not path.exists():
        return None
    details = read_json(path)
    check_format_version(details.get("format_version"), CLASSIFICATION_FORMAT, path)
    try:
        classes = details["classes"]
        recall = details["recall"]
        matrix = details["confusion"]
        by_recall = sorted(range(len(classes)), key=lambda row: (recall[row] is None, recall[row]))
        shown = sorted(by_recall[:MOST_CLASSES])
        rows = [
            {
                "name": classes[row],
                "recall": recall[row],
                "counts": [matrix[row][column] for column in shown] if matrix else [],
                "total": sum(matrix[row]) if matrix else 0,
            }
            for row in shown
        ]
        return {"step": details["step"], "classes": len(classes), "rows": rows, "mistakes": details["mistakes"]}
    except (LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Delete it; the next evaluation writes it anew.") from error
