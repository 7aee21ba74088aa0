"""`evaluate` for any kind of model, and the tables of predictions that it and `predict` write."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from stoker import registry
from stoker.options import flag_of
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_file, without_nan
from stoker.runtime.run_folder import RunFolder
from stoker.settings import EvaluationSettings, FileSettings, PredictionSettings

if TYPE_CHECKING:
    from stoker.model_kind import Evaluation, ModelKind

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
_HARMLESS = re.compile(r"[+-][\d .,()-]*([eE][+-]?\d+|%)?|@\w+ +[\w@#][^(|\[]*")
"""Numbers, phone numbers, and prose after a mention. Without a bracket or a bar, no formula can call or link."""


def evaluate_model(settings: EvaluationSettings) -> "Evaluation":
    """Score the model that the settings name, and write its predictions if they ask for that."""
    target = _predictions_file(settings)
    model = open_with_own_flags(settings)
    evaluation = model.evaluate()
    if _is_own_data(model.stored, settings.data):
        console.say("The run was trained from this data. Scores on the rows that it trained on will flatter.")
    if target:
        if evaluation.rows is None:
            raise InputError(
                f"{settings.model} gives no prediction for each row of this data. Leave out --predictions."
            )
        _write_predictions(evaluation.rows, target)
    return evaluation


def open_with_own_flags(settings: EvaluationSettings | PredictionSettings) -> "ModelKind":
    """`evaluate` and `predict` have the flags of every kind of model. One that this kind would ignore is refused."""
    model = registry.open_model(settings)
    task = next(task for task in reversed(registry.TASKS) if isinstance(model, task.kinds())).settings_class()
    own = task.evaluation if isinstance(settings, EvaluationSettings) else task.prediction
    for name in settings.options():
        if settings.is_passed(name) and name not in own.options() | FileSettings.options():
            raise model.unused_flag(flag_of(name))
    return model


def write_csv(rows: Iterable[Mapping[str, Any]], file: TextIO) -> None:
    """Each row is written as it comes. All have the keys of the first."""
    for number, row in enumerate(rows):
        console.status("")
        if not number:
            _write_csv_row(list(row), file)
        values = (
            f"{value:.4f}" if name == "probability" and isinstance(value, float) else value
            for name, value in row.items()
        )
        _write_csv_row(values, file)


def as_text_cell(value: Any) -> str:
    """A value as text, behind an apostrophe if a spreadsheet would take it for a formula."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    text = "" if value is None else str(value)
    is_formula = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r", "\n"))
    return f"'{text}" if is_formula and not _HARMLESS.fullmatch(text) else text


def _write_csv_row(values: Iterable[Any], file: TextIO) -> None:
    cells = [as_text_cell(value) for value in values]
    # Some spreadsheets split on semicolons or tabs, which would let a formula start in the middle of a cell.
    risky = any(mark in cell for cell in cells for mark in ";\t\r")
    csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL if risky else csv.QUOTE_MINIMAL).writerow(cells)


def _predictions_file(settings: EvaluationSettings) -> Path | None:
    """It is checked before the scoring, which may be long. Only earlier predictions are ever replaced."""
    if settings.predictions is None:
        return None
    path = Path(settings.predictions).expanduser()
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise InputError(f"--predictions writes a FILE.csv or a FILE.jsonl, not {path}. Name one.")
    if path.resolve() in {Path(name).expanduser().resolve() for name in settings.data}:
        raise InputError(f"{path} is the data, and would be replaced. Give --predictions another file.")
    if path.is_dir() or (path.is_file() and not _holds_predictions(path)):
        raise InputError(f"{path} holds something else, and would be replaced. Give --predictions another file.")
    return path


def _holds_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        first = file.readline()
    return not first or re.search(rb'(^|,)"?prediction"?(,|\s*$)|"prediction":', first) is not None


def _write_predictions(rows: Iterable[Mapping[str, Any]], path: Path) -> None:
    rows = list(rows)
    blank = dict.fromkeys(name for row in rows for name in row)
    try:
        with (
            atomic_file(path) as temporary,
            temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            whole = (blank | dict(row) for row in rows)
            if path.suffix.lower() == ".csv":
                write_csv(whole, file)
            else:
                file.writelines(json.dumps(without_nan(row), ensure_ascii=False, default=str) + "\n" for row in whole)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give --predictions another file.") from error
    answered = sum("prediction" in row for row in rows)
    share = f" Only {answered:,} were answered." if 0 < answered < len(rows) else ""
    console.say(f"Wrote {console.counted(len(rows), 'row')} to {path}.{share}")


def _is_own_data(folder: Path, data: Sequence[str]) -> bool:
    try:
        config = RunFolder(folder.parent).config()
        own = config[registry.task_named(config["job"]).settings_class().data_setting()]
    except (InputError, OSError, KeyError):  # It is not part of a task's run.
        return False
    return not {str(Path(name).expanduser().absolute()) for name in data}.isdisjoint(
        [own] if isinstance(own, str) else own
    )
