"""Fills page.html with runs. The result needs no other file, no server and no network."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

import stoker
from stoker.reporting import charts
from stoker.reporting.classes import read_classes
from stoker.reporting.comparison import cautions, settings_table, short_names
from stoker.reporting.events import most_notable, number
from stoker.reporting.history import RunHistory
from stoker.reporting.samples import read_samples
from stoker.reporting.scores import Score, headline, shown_evaluation, which_step
from stoker.runtime import console
from stoker.runtime.console import duration
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_file

MOST_EVENTS = 100
# They stay apart for readers with any common kind of colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555")


def write_report(runs: Sequence[str], name: str | None) -> Path:
    """Write the page of these runs, and return where it is. A comparison belongs to none of them."""
    distinct = {Path(path).expanduser().resolve(): path for path in runs}
    records = [RunHistory(path) for path in distinct.values()]
    output = Path(name).expanduser() if name else (records[0].path if len(records) == 1 else Path()) / "report.html"
    if output.is_dir() or (output.exists() and output.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"{output} exists and is not an HTML file. Give --output a name that ends in .html.")
    for caution in cautions(dict(zip(short_names(list(distinct)), records, strict=True))):
        console.warn(caution)
    page = render(records)
    try:
        with atomic_file(output) as temporary:
            temporary.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another place with --output.") from error
    return output


def render(histories: Sequence[RunHistory]) -> str:
    """The page of one run, or the comparison of several."""
    named = dict(zip(short_names([history.path for history in histories]), histories, strict=True))
    axes = charts.common_axes(histories)
    curves = charts.curve_charts(histories)
    runs = [_run(name, history, place, axes) for place, (name, history) in enumerate(named.items())]
    drawn = [
        {
            "name": charts.as_chart_text(run["name"]),
            **{key: run[key] for key in ("colour", "marks", "maps", "shown_at")},
        }
        for run in runs
    ]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = number
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string(_asset("page.html")).render(
        runs=runs,
        score_names=list(dict.fromkeys(score.name for run in runs for score in run["scores"])),
        cost_names=list(dict.fromkeys(name for run in runs for name in run["costs"])),
        cautions=cautions(named),
        settings=settings_table(histories),
        axes=axes,
        charts=curves,
        data={"runs": drawn, "charts": curves, "colours": COLOURS},
        version=stoker.__version__,
        style=_asset("page.css"),
        script=_asset("page.js"),
        plotly=_plotly(),
    )


def _run(name: str, history: RunHistory, place: int, axes: Sequence[str]) -> dict[str, Any]:
    entries, omitted = most_notable(history, MOST_EVENTS)
    evaluation = shown_evaluation(history)
    step = evaluation["step"] if evaluation else None
    return {
        "name": name,
        "colour": COLOURS[place % len(COLOURS)],
        "job": history.config["job"],
        "status": history.status,
        "error": history.summary.get("error"),
        "verdict": history.summary.get("verdict"),
        "step": step,
        "which_step": None if step is None else which_step(history, step),
        "shown_at": charts.places(history, np.array([] if step is None else [step], float), axes),
        "scores": headline(history, evaluation) if evaluation else _training_loss(history),
        "commonest": (history.classification or {}).get("commonest"),
        "costs": _costs(history),
        "data": history.summary.get("data"),
        "events": entries,
        "omitted": omitted,
        "marks": charts.marks(history, entries, axes),
        "maps": charts.heat_maps(history, axes),
        "samples": read_samples(history, step),
        "classification": read_classes(history),
    }


def _training_loss(history: RunHistory) -> list[Score]:
    loss = history.last("train/loss")
    return [] if loss is None else [Score("training loss", number(loss), None, None)]


def _costs(history: RunHistory) -> dict[str, str]:
    """How far the run has come, and what that took."""
    summary = history.summary
    total = summary.get("total_steps")
    figures = {"steps": f"{history.step:,}" + (f" of {total:,}" if total and total != history.step else "")}
    counts = {"tokens trained on": history.last("train/tokens"), "images seen": history.last("train/images")}
    figures |= {name: _large(n) for name, n in (counts | {"parameters": summary.get("parameters")}).items() if n}
    return figures | {"training time": duration(history.seconds)}


def _large(count: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if count >= size:
            return f"{count / size:.4g} {suffix}"
    return f"{count:,.0f}"


def _asset(name: str) -> str:
    return files("stoker.reporting").joinpath(name).read_text(encoding="utf-8")


def _plotly() -> str:
    from plotly.offline import get_plotlyjs

    return get_plotlyjs()
