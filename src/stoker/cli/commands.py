"""The table of commands. Each reads its flags, calls one function and prints. None imports torch until it runs."""

import csv
import io
import json
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stoker import registry
from stoker.cli import demo, generate
from stoker.options import Settings, argument, option
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import without_nan
from stoker.runtime.run_folder import RunFolder
from stoker.settings import ExportSettings
from stoker.tasks.text import GenerateSettings, PrepareSettings

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Command:
    summary: str
    settings_class: Any
    run: Callable[[Any], object]


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    """Draw a run, finished or in progress, as one HTML page that needs no network. Several runs are compared."""

    runs: tuple[str, ...] = argument((), "RUN", "One or more run folders.")
    output: str | None = option(
        None, "The page to write. If unset, report.html in the run; for several runs, in the working directory."
    )


@dataclass(frozen=True, kw_only=True)
class InspectSettings(Settings):
    """Show the state of a run and its spikes, or what one update saw and did. Nothing in the run is changed."""

    run: str = argument("", "RUN", "A run folder, finished or in progress.")
    step: int | None = option(None, "Show this update's examples, ranked by loss.", at_least=1)
    examples: int = option(8, "How many examples to print; --json has all of them.", at_least=0)
    device: str = option("auto", "Where to score the examples; auto is the CPU while the run is in progress.")
    json: bool = option(False, "Print the findings as JSON.")


def commands() -> dict[str, Command]:
    tasks = {task.name: Command(task.summary, task.settings_class(), partial(_train, task)) for task in registry.TASKS}
    return {
        "demo": Command(
            "Train a small GPT on text that every Python has, and print a sample.", demo.DemoSettings, demo.run
        ),
        "prepare": Command("Turn text files into token files.", PrepareSettings, _prepare),
        **tasks,
        "generate": Command("Generate text with a model.", GenerateSettings, generate.generate),
        "chat": Command("Talk with a model.", generate.ChatSettings, generate.chat),
        "predict": Command(
            "Answer each row of a table, or classify images, as CSV.", registry.predict_settings(), _predict
        ),
        "evaluate": Command("Score a model on data.", registry.evaluate_settings(), _evaluate),
        "export": Command("Write a model as a folder, as GGUF or as ONNX.", ExportSettings, _export),
        "report": Command("Draw runs as one offline HTML page.", ReportSettings, _report),
        "inspect": Command("Show the state of a run, or what one update saw.", InspectSettings, _inspect),
    }


def _train(task: registry.TaskPackage, settings: Any) -> None:
    from stoker.runner.train import train

    train(task, settings)


def _prepare(settings: PrepareSettings) -> None:
    from stoker.tasks.text.prepare import prepare_folder

    meta = prepare_folder(settings)
    if settings.json:
        print(json.dumps(meta))


def _predict(settings: Any) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # File names go out as they came in.
    for number, row in enumerate(registry.open_model(settings).predict()):
        console.status("")
        if not number:
            _print_csv_row(list(row))
        _print_csv_row(
            [
                f"{value:.4f}" if name == "probability" and isinstance(value, float) else value
                for name, value in row.items()
            ]
        )
    sys.stdout.flush()


def _print_csv_row(values: Sequence[Any]) -> None:
    cells = [as_text_cell(value) for value in values]
    # Some spreadsheets split on semicolons or tabs, which would let a formula start in the middle of a cell.
    risky = any(mark in cell for cell in cells for mark in ";\t\r")
    csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL if risky else csv.QUOTE_MINIMAL).writerow(cells)


def as_text_cell(value: Any) -> str:
    """A value as text, behind an apostrophe if a spreadsheet would take it for a formula."""
    text = (
        json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, list | dict)
        else ""
        if value is None
        else str(value)
    )
    is_formula = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r", "\n"))
    return f"'{text}" if is_formula and not _NUMBER.fullmatch(text) else text


def _evaluate(settings: Any) -> None:
    model = registry.open_model(settings)
    scores, details, *_ = model.evaluate()
    if _is_own_data(model.stored, settings.data):
        console.say("The run was trained from this data. Unless it has a held-out split, the scores will flatter.")
    if settings.json:
        print(json.dumps(without_nan(scores), ensure_ascii=False))
        return
    if details:
        print(details)
    numbers = {name: value for name, value in scores.items() if isinstance(value, int | float)}
    width = max(map(len, numbers))
    for name, value in numbers.items():  # Bare numbers, since scripts read this output.
        print(f"{name.replace('_', ' '):<{width}}  {value:{',' if isinstance(value, int) else '.4f'}}")


def _is_own_data(folder: Path, data: Sequence[str]) -> bool:
    try:
        config = RunFolder(folder.parent).config()
        own = config[registry.task_named(config["job"]).settings_class().data_setting()]
    except (InputError, OSError, KeyError):  # It is not part of a task's run.
        return False
    return not {str(Path(name).expanduser().absolute()) for name in data}.isdisjoint(
        [own] if isinstance(own, str) else own
    )


def _export(settings: ExportSettings) -> None:
    from stoker.exporting.export import export_model

    export_model(registry.open_model(settings))


def _report(settings: ReportSettings) -> None:
    from stoker.reporting.page import write_report

    print(write_report(settings.runs, settings.output))


def _inspect(settings: InspectSettings) -> None:
    from stoker.reporting.history import RunHistory
    from stoker.reporting.inspection import describe_run, describe_step, format_run, format_step, printable

    record = RunHistory(settings.run)
    if settings.step is None:
        found = describe_run(record)
        lines = format_run(found)
    else:
        found = describe_step(record, settings.step)
        from stoker.runner.inspecting import rank_examples

        found |= rank_examples(record, settings.step, settings.device)
        lines = format_step(found, settings.examples)
    print(json.dumps(without_nan(found)) if settings.json else "\n".join(map(printable, lines)))
