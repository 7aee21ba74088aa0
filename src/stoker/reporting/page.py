"""Fills page.html with runs. The result needs no other file, no server and no network."""

import base64
import copy
import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

import stoker
from stoker.reporting import charts
from stoker.reporting.history import (
    CLASSIFICATION_FILE,
    RunHistory,
    best_scores,
    fitting,
    is_cross_validated,
    is_solved_for,
    label,
    most_notable,
    number,
    scores_in,
    settings_in_effect,
)
from stoker.reporting.inspection import printable
from stoker.reporting.paths import PathRemover, short_names
from stoker.reporting.ranking import ranking_lines, rankings
from stoker.run.tables import Table
from stoker.runtime import console
from stoker.runtime.console import duration
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_file
from stoker.runtime.run_folder import RunFolder

MOST_EVENTS = 100
_TITLE_END = " · stoker</title>".encode()
# They stay apart for readers with any common kind of colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555")


def write_report(runs: Sequence[str], name: str | None, show: Callable[[str], None] = console.say) -> Path:
    """Write the page of these runs, and return where it is. `show` is given each line of their ranking."""
    distinct = {Path(path).expanduser().resolve(): path for path in runs}
    histories = [RunHistory(path) for path in distinct.values()]
    output = Path(name).expanduser() if name else _default_output(histories)
    if output.is_dir() or (output.exists() and output.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"{output} exists and is not an HTML file. Give --output a name that ends in .html.")
    named = dict(zip(short_names(list(distinct)), histories, strict=True))
    if len(named) > 1:
        for line in ranking_lines(named):
            show(printable(line))
        for line in _cautions(named):
            console.say(printable(line))
    page = render(histories)
    try:
        with atomic_file(output) as temporary:
            temporary.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another place with --output.") from error
    return output


def _default_output(histories: Sequence[RunHistory]) -> Path:
    """A run's own page is kept in it. A comparison belongs to no run, even if it is asked for from inside one."""
    here = Path.cwd()
    around = [folder for folder in (here, *here.parents) if RunFolder(folder).exists()]
    folder = histories[0].path if len(histories) == 1 else around[-1].parent if around else Path()
    output = folder / "report.html"
    if output.is_file() and _TITLE_END not in output.read_bytes():
        raise InputError(f"{output} is not a page of stoker's, and would be replaced. Name another with --output.")
    return output


def render(histories: Sequence[RunHistory]) -> str:
    """The page of one run, or the comparison of several."""
    remover = PathRemover([[history.config, str(history.path.resolve())] for history in histories])
    histories = [_without_paths(history, remover) for history in histories]
    named = dict(zip(short_names([history.path.resolve() for history in histories]), histories, strict=True))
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
        ranks={
            name: f"{rank} of {len(names)} by {label(criterion.score)}"
            for criterion, names in rankings(named)
            for rank, name in enumerate(names, 1)
        },
        cautions=_cautions(named),
        settings=settings_table(histories),
        axes=axes,
        charts=curves,
        data={"runs": drawn, "charts": curves, "colours": COLOURS},
        version=stoker.__version__,
        style=_asset("page.css"),
        script=_asset("page.js"),
        plotly=_plotly(),
    )


def _without_paths(history: RunHistory, remover: PathRemover) -> RunHistory:
    """A page is made to be sent to others. In samples, what only looks like a path is the user's text, and stays."""
    clean = copy.copy(history)
    clean.config = remover.clean(history.config)
    clean.summary = remover.clean(history.summary)
    clean.classification = remover.clean(history.classification)
    clean.events = [remover.clean(event, only_known=event["kind"] == "sample") for event in history.events]
    clean.tables = [Table(**remover.clean(vars(table), only_known=True)) for table in history.tables]
    clean.metrics = {remover.clean(tag): series for tag, series in history.metrics.items()}
    return clean


def _run(name: str, history: RunHistory, place: int, axes: Sequence[str]) -> dict[str, Any]:
    entries, omitted = most_notable(history, MOST_EVENTS)
    summary = history.summary
    evaluation = best_scores(summary) or summary.get("last_evaluation") or {}
    scored = evaluation or summary.get("test_evaluation")
    step = scored["step"] if scored else None
    return {
        "name": name,
        "colour": COLOURS[place % len(COLOURS)],
        "task": history.config["job"],
        "status": history.status,
        "error": summary.get("error"),
        "verdict": summary.get("verdict"),
        "step": step,
        "which_step": _scored_model(history) if scored else None,
        "shown_at": charts.places(history, np.array([] if step is None else [step], float), axes),
        "scores": _headline(history, evaluation) if scored else _training_figure(history),
        "commonest": (history.classification or {}).get("commonest"),
        "costs": _costs(history),
        "data": summary.get("data"),
        "events": entries,
        "omitted": omitted,
        "marks": charts.marks(history, entries, axes),
        "maps": charts.heat_maps(history, axes),
        "samples": _samples(history, step),
        "tables": history.tables,
        "classification": _classes(history),
    }


def _scored_model(history: RunHistory) -> str:
    summary = history.summary
    if is_cross_validated(history.config):
        return "by cross-validation"
    if summary.get("closing_evaluation") or summary.get("test_evaluation"):
        return "the model in best/, loaded as saved"
    return "the model in best/" if summary.get("best_evaluation") else "the latest evaluation"


def _costs(history: RunHistory) -> dict[str, str]:
    """How far the run has come, and what that took."""
    summary = history.summary
    total = summary.get("total_steps")
    figures = {"steps": f"{history.step:,}" + (f" of {total:,}" if total and total != history.step else "")}
    counts = {f"{unit} trained on": history.last(f"train/{unit}") for unit in history.units}
    if is_solved_for(history.config):
        figures, counts = {}, {}
    figures |= {name: _large(n) for name, n in (counts | {"parameters": summary.get("parameters")}).items() if n}
    if most := history.config.get("max_scored"):
        figures["generated answers scored"] = f"at most {most}"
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


@dataclass(frozen=True)
class Score:
    """One figure of the headline, as text."""

    name: str
    value: str | None
    test: str | None = None
    before: str | None = None
    baseline: str | None = None
    interval: str = ""
    others: Sequence[str] = ()
    """What simpler methods score."""


def _training_figure(history: RunHistory) -> list[Score]:
    value = history.last(f"train/{history.figure}")
    return [] if value is None else [Score(f"training {history.figure}", number(value))]


def _headline(history: RunHistory, evaluation: dict[str, Any]) -> list[Score]:
    """Each score, beside those on the test split, of the starting weights and of a model which has learnt nothing."""
    first = history.summary.get("first_evaluation") or {}
    test = fitting(history.summary.get("test_evaluation") or {}, history.summary)
    baseline = (history.classification or {}).get("baseline") or {}
    methods = history.summary.get("baselines", {})

    def spelt(scores: dict[str, Any], name: str) -> str | None:
        value = scores.get(name)
        if console.is_percent(name) and history.is_of_a_command and isinstance(value, int | float):
            return console.score(name, value)
        return number(value) if name in scores else None

    return [
        Score(
            "validation loss" if name == "loss" and name in evaluation else label(name),
            value=spelt(evaluation, name),
            test=spelt(test, name),
            before=spelt(first, name),
            baseline=spelt(baseline, name),
            interval=console.interval(name, evaluation),
            others=[f"{spelt(own, name)} by {method}" for method, own in methods.items() if name in own],
        )
        for name in scores_in(evaluation | test)
    ]


def settings_table(histories: Sequence[RunHistory]) -> dict[str, list[str]]:
    """Each setting's value in each run: all the settings of one run, or only those in which several differ."""
    runs = [{"task": each.config["job"], **settings_in_effect(each.config, each.summary)} for each in histories]
    names = dict.fromkeys(name for run in runs for name in run if name != "output_dir")
    table = {name: [_spell(run.get(name)) for run in runs] for name in names}
    return {name: values for name, values in table.items() if len(histories) == 1 or len(set(values)) > 1}


def _cautions(runs: dict[str, RunHistory]) -> list[str]:
    """The reasons why these runs' scores should not be read against each other."""

    def fingerprint(name: str) -> Callable[[RunHistory], Any]:
        return lambda history: history.config.get("fingerprints", {}).get(name)

    found = []
    if groups := _groups(runs, lambda history: history.config["job"]):
        found.append(f"These are different tasks ({groups}), so their losses do not measure the same thing.")
    if tokenizers := _groups(runs, fingerprint("tokenizer")):
        found.append(
            f"The tokenizers differ ({tokenizers}), so loss and perplexity per token are not comparable. "
            "Bits per byte is, on the same text."
        )
    is_one_ranking = any(len(names) == len(runs) for _, names in rankings(runs))
    if not is_one_ranking and (groups := _groups(runs, fingerprint("val"))):
        doubt = ", or is the same text in other tokens" if groups == tokenizers else ""
        found.append(f"The validation data differs ({groups}){doubt}. Scores on different data are not comparable.")
    return found


def _groups(runs: dict[str, RunHistory], key: Callable[[RunHistory], Any]) -> str:
    """The runs in groups that agree on `key`, as text. Empty if all that have it agree."""
    groups = defaultdict(list)
    for name, history in runs.items():
        if (value := key(history)) not in (None, "none"):
            groups[value].append(name)
    return " against ".join(", ".join(names) for names in groups.values()) if len(groups) > 1 else ""


def _spell(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_spell, value)) or "none"
    return "none" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


MOST_OTHER_STEPS = 40


@dataclass(frozen=True)
class Sample:
    """A prompt and the texts that belong to it, by their headings."""

    prompt: str
    texts: dict[str, str]
    continues: bool
    """Whether the prompt is the beginning of each text."""


@dataclass(frozen=True)
class SamplesByStep:
    """Those of the shown step, and of an even spread of the others, newest first."""

    step: int
    shown: list[Sample]
    others: dict[int, list[Sample]]


def _samples(history: RunHistory, step: int | None) -> SamplesByStep | None:
    """With no step to go by, the latest is shown."""
    by_step = defaultdict(list)
    for event in history.events:
        if event["kind"] == "sample":
            by_step[event["step"]].append(event)
    if not by_step:
        return None
    step = max(by_step) if step is None else step

    def samples_of(own: int, *, is_compared: bool) -> list[Sample]:
        samples = []
        for place, event in enumerate(by_step.get(own, [])):
            texts = {_heading("generated", event): event.get("text", "")}
            if is_compared:
                first = by_step.get(0, [])[place : place + 1] if own else []
                before = next((other for other in first if other.get("prompt") == event.get("prompt")), {})
                texts["expected"] = event.get("expected") or None
                texts[_heading("before training", before)] = before.get("text")
            known = {name: str(text) for name, text in texts.items() if text is not None}
            samples.append(Sample(str(event.get("prompt", "")), known, bool(event.get("continues"))))
        return samples

    steps = sorted(by_step.keys() - {step}, reverse=True)
    places = np.linspace(0, len(steps) - 1, min(len(steps), MOST_OTHER_STEPS)).round().astype(int)
    others = {steps[place]: samples_of(steps[place], is_compared=False) for place in places}
    return SamplesByStep(step, samples_of(step, is_compared=True), others)


def _heading(which: str, sample: dict[str, Any]) -> str:
    return which if sample.get("reward") is None else f"{which} (reward {number(sample['reward'])})"


MOST_CLASSES = 24
_CLASS_SCORES = {"recall": "recall", "precision": "precision", "f1": "F1"}
_LARGEST_ICON = 64


def _classes(history: RunHistory) -> dict[str, Any] | None:
    """Of many classes, those with the lowest recall are kept."""
    if (details := history.classification) is None:
        return None
    try:
        return _class_table(details)
    except (LookupError, TypeError, ValueError, OSError) as error:
        raise InputError(
            f"{history.path / CLASSIFICATION_FILE} is damaged ({error!r}). Delete it to draw the rest."
        ) from error


def _class_table(details: dict[str, Any]) -> dict[str, Any]:
    classes = details["classes"]
    recall = details["recall"]
    matrix = details["confusion"]
    sizes = [sum(row) for row in matrix] if matrix else details.get("support")
    scores = {title: details[name] for name, title in _CLASS_SCORES.items() if details.get(name)}
    by_recall = sorted(range(len(classes)), key=lambda row: (recall[row] is None, recall[row]))
    shown = sorted(by_recall[:MOST_CLASSES])
    rows = [
        {
            "name": classes[row],
            "size": sizes[row] if sizes else None,
            "scores": [values[row] for values in scores.values()],
            "counts": [matrix[row][column] for column in shown] if matrix else [],
        }
        for row in shown
    ]
    return {
        "step": details["step"],
        "classes": len(classes),
        "has_matrix": bool(matrix),
        "scores": list(scores),
        "rows": rows,
        "mistakes": [_mistake(mistake) for mistake in details["mistakes"]],
    }


def _mistake(mistake: dict[str, Any]) -> dict[str, Any]:
    names = {key: mistake[key] for key in ("label", "predicted")}
    shown: dict[str, Any] = {
        key: name if isinstance(name, str) else ", ".join(name) or "nothing" for key, name in names.items()
    }
    shown |= {"probability": mistake.get("probability"), "source": mistake["source"]}
    if "thumbnail" not in mistake:
        return shown | {"text": mistake["text"]}
    from PIL import Image

    with Image.open(io.BytesIO(base64.b64decode(mistake["thumbnail"])), formats=["PNG", "JPEG"]) as picture:
        address = f"data:{picture.get_format_mimetype()};base64,{mistake['thumbnail']}"
        return shown | {"picture": address, "is_tiny": max(picture.size) < _LARGEST_ICON}
