"""The table of commands. Each reads its flags, calls one function and prints. None imports torch until it runs."""

import io
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from stoker import registry
from stoker.cli import demo, generate, serve
from stoker.options import Settings, argument, option
from stoker.reporting.evaluation import evaluate_model, open_with_own_flags, write_csv
from stoker.runtime import console
from stoker.runtime.files import without_nan
from stoker.settings import ExportSettings
from stoker.tasks.text import GenerateSettings, PrepareSettings


@dataclass(frozen=True)
class Command:
    summary: str
    settings_class: Any
    run: Callable[[Any], object]


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    """Draw a run, finished or in progress, as one HTML page that needs no network. Several runs are ranked."""

    example = "runs/a runs/b"

    runs: tuple[str, ...] = argument((), "RUN", "One or more run folders.")
    output: str | None = option(
        None,
        "The page to write. If unset, report.html in the run; for several runs, in the working directory.",
        metavar="FILE",
    )


@dataclass(frozen=True, kw_only=True)
class InspectSettings(Settings):
    """Show the state of a run and its spikes, or what one update saw and did. Nothing in the run is changed."""

    example = "runs/a --step 250"

    run: str = argument("", "RUN", "A run folder, finished or in progress.")
    step: int | None = option(None, "Show this update's examples, ranked by loss.", at_least=1)
    examples: int = option(8, "How many examples to print; --json has all of them.", at_least=0)
    device: str = option(
        "auto", "Where to score the examples; auto is the CPU while the run is in progress.", metavar="NAME"
    )
    json: bool = option(False, "Print the findings as JSON.")


def commands() -> dict[str, Command]:
    tasks = {task.name: Command(task.summary, task.settings_class(), partial(_train, task)) for task in registry.TASKS}
    return {
        "demo": Command(
            "Train a small GPT on text that every Python has, and print a sample.", demo.DemoSettings, demo.run
        ),
        **tasks,
        "prepare": Command("Tokenize a corpus once, for several runs of pretrain.", PrepareSettings, _prepare),
        "generate": Command("Generate text with a model.", GenerateSettings, generate.generate),
        "chat": Command("Talk with a model.", generate.ChatSettings, generate.chat),
        "serve": Command("Serve a model over HTTP, with OpenAI's API.", serve.ServeSettings, serve.run),
        "predict": Command("Run a model on each row of a table, or on images.", registry.predict_settings(), _predict),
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
    rows = open_with_own_flags(settings).predict()
    if getattr(settings, "output", None):
        from stoker.exporting.parquet import write_parquet

        write_parquet(rows, settings.output)
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # File names go out as they came in.
    write_csv(rows, sys.stdout)
    sys.stdout.flush()


def _evaluate(settings: Any) -> None:
    evaluation = evaluate_model(settings)
    scores = evaluation.scores
    if settings.json:
        print(json.dumps(without_nan(scores), ensure_ascii=False))
        return
    if evaluation.details:
        print(evaluation.details)
    numbers = {name: value for name, value in console.numbers_in(scores).items() if name not in evaluation.unfit}
    width = max(map(len, numbers))
    for name, value in numbers.items():  # Bare numbers, since scripts read this output.
        print(f"{name.replace('_', ' '):<{width}}  {value:{',' if isinstance(value, int) else '.4f'}}", flush=True)
    if intervals := [f"{name} {ends}" for name in numbers if (ends := console.interval(name, scores))]:
        console.say(f"95% intervals: {', '.join(intervals).replace('_', ' ')}.")


def _export(settings: ExportSettings) -> None:
    from stoker.exporting.export import export_model

    export_model(registry.open_model(settings))


def _report(settings: ReportSettings) -> None:
    from stoker.reporting.page import write_report

    print(write_report(settings.runs, settings.output, show=print))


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
