"""Finds the columns of a table that hold its labels, and reads them, whatever else the table holds."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from stoker.data.readers import Record, Source, check_characters, class_names, find_field, is_missing, shown_path
from stoker.data.readers.read_options import quoted
from stoker.runtime.errors import InputError, did_you_mean
from stoker.tasks.classify.labels import class_name

# In order of preference, in lower case and without spaces or underscores.
PATH_COLUMNS = ("path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img", "imagename", "paths")
LABEL_COLUMNS = ("label", "class", "classname", "labelname", "category", "target", "labels")
ID_COLUMNS = ("filepaths", "filenames", "imageid", "imgid", "id")
ABOUT_THE_ROW = re.compile(r"|unnamed:\d+|index|idx")

_FLAG_WORDS = {"true": True, "yes": True, "false": False, "no": False}
_BINARY_TABLES = (".parquet", ".pq", ".arrow", ".feather")
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|(\d{1,9})(?:\.0?)?(?![\d.])""")
_LIST = re.compile(rf"\[((?:{_ITEM.pattern}|[\s,])*+)\]")


class Evidence(IntEnum):
    """What says that some columns hold the labels, from the strongest."""

    NAME = 0
    ONE_HOT = 1
    NO_OTHER = 2
    NONE = 3


@dataclass(frozen=True)
class LabelColumns:
    """One column of labels, or a yes or no for each class. Without evidence, all that are left to choose from."""

    names: tuple[str, ...]
    evidence: Evidence
    is_one_hot: bool = False


class LabelReader:
    """Reads the labels of one table's rows."""

    def __init__(self, source: Source, records: Sequence[Record], columns: LabelColumns, separator: str | None) -> None:
        self.columns = columns
        self.separator = separator
        self.class_names = class_names(source).get(columns.names[0]) if source.suffix in _BINARY_TABLES else None
        self.has_flag_lists = _holds_flag_lists(records, columns.names[0])

    def __call__(self, record: Record) -> tuple[str, ...]:
        names = self.columns.names
        check_characters(record, [record.fields.get(name) for name in names])
        if self.columns.is_one_hot:
            return tuple(sorted(class_name(name) for name in names if _flag(record, name)))
        cell = as_list(record.fields.get(names[0]))
        if self.separator and isinstance(cell, str | None):
            cell = [part for part in (cell or "").split(self.separator) if part.strip()]
        values = cell if isinstance(cell, list) else [cell]
        if self.has_flag_lists:
            values = [number for number, flag in enumerate(values) if flag]
        return tuple(sorted({_label(value, self.class_names, record) for value in values}))


def as_list(cell: Any) -> Any:
    """The list that a cell spells, as pandas and NumPy write one into a CSV. Any other cell as it is."""
    if isinstance(cell, str) and (listed := _LIST.fullmatch(cell.strip())):
        return [int(number) if number else single or double for single, double, number in _ITEM.findall(listed[1])]
    return cell


def column_named(columns: Iterable[str], names: Sequence[str]) -> str | None:
    """The column with the first of these names that there is."""
    present = {plain(column): column for column in columns}
    return next((present[name] for name in names if name in present), None)


def find_label_columns(
    records: Sequence[Record], taken: Sequence[str | None], label_field: str | None, separator: str | None
) -> LabelColumns:
    """The labels among the columns that are not `taken`."""
    first = records[0]
    free = tuple(
        column
        for column in first.fields
        if column not in taken and not ABOUT_THE_ROW.fullmatch(plain(column)) and plain(column) not in PATH_COLUMNS
    )
    if label_field:
        if column := find_field(first, label_field):
            return LabelColumns((column,), Evidence.NAME)
        listed = [find_field(first, name) for name in label_field.split(",")]
        if all(listed):
            return LabelColumns(tuple(filter(None, listed)), Evidence.NAME, is_one_hot=True)
        return LabelColumns(free, Evidence.NONE)
    if column := column_named(free, LABEL_COLUMNS):
        return LabelColumns((column,), Evidence.NAME)
    free = tuple(column for column in free if plain(column) not in ID_COLUMNS)
    flags = tuple(column for column in free if holds_flags(records, column))
    if len(flags) > 1 and not any(repeats(records, column) for column in free if column not in flags):
        return LabelColumns(flags, Evidence.ONE_HOT, is_one_hot=True)
    if len(free) == 1 and (separator or repeats(records, free[0])):
        return LabelColumns(free, Evidence.NO_OTHER)
    return LabelColumns(free, Evidence.NONE)


def no_labels(record: Record, choices: Sequence[str], label_field: str | None) -> InputError:
    """The refusal of a table in which `find_label_columns` finds none."""
    columns = quoted(record.fields)
    if name := label_field:
        hint = did_you_mean(name, record.fields)
        return InputError(
            f"{shown_path(record.path)} has no column {name!r} for --label-field. Its columns are {columns}.{hint}"
        )
    if not choices:
        return InputError(
            f"{shown_path(record.path)} has no column of labels, only {columns}. Add one with the header label."
        )
    return InputError(
        f"{shown_path(record.path)}: cannot tell which column holds the labels: "
        f"{quoted(choices)}. Name it with --label-field, or one-hot columns as a,b,c."
    )


def _as_flag(cell: Any) -> bool | None:
    """The yes or no in a one-hot column, or None if the cell holds something else."""
    text = str(cell).strip().lower()
    try:
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    except ValueError:
        return _FLAG_WORDS.get(text)


def _holds_flag_lists(records: Sequence[Record], column: str) -> bool:
    """Whether every cell is a list with a 0 or 1 for each class."""
    cells = [as_list(record.fields.get(column)) for record in records]
    if not all(isinstance(cell, list) and all(item in (0, 1) for item in cell) for cell in cells):
        return False
    lengths = {len(cell or ()) for cell in cells}
    return len(lengths) == 1 and min(lengths) > 1


def repeats(records: Sequence[Record], column: str) -> bool:
    """Whether a column's values recur as labels do, and captions or measurements do not."""
    values = [value for record in records if (value := record.fields.get(column)) not in (None, "")]
    return any(isinstance(as_list(value), list) for value in values) or 0 < 2 * len(set(map(str, values))) <= len(
        values
    )


def holds_flags(records: Sequence[Record], column: str) -> bool:
    """A few other cells are faults in their rows, and are reported as such."""
    faults = sum(_as_flag(record.fields.get(column)) is None for record in records)
    return faults <= max(len(records) // 10, len(records) > 4)


def plain(column: str) -> str:
    return re.sub(r"[\s_-]", "", column.lower())


def _label(value: Any, names: list[str] | None, record: Record) -> str:
    if names and isinstance(value, int):
        if not 0 <= value < len(names):
            raise InputError(f"{record.place}: the label {value} is none of the {len(names)} classes. Mend the row.")
        value = names[value]
    elif not isinstance(value, str | int | float | None):
        raise InputError(f"{record.place}: {value!r:.60} is no label. Name another column with --label-field.")
    elif value is None or not str(value).strip():
        raise InputError(f"{record.place}: the label is empty. Fill it in, or remove the row.")
    elif is_missing(value):
        raise InputError(f"{record.place}: the label is {value!r}, a missing value. Fill it in, or remove the row.")
    return class_name(str(value).strip())


def _flag(record: Record, column: str) -> bool:
    cell = record.fields.get(column)
    flag = _as_flag(cell)
    if flag is None:
        raise InputError(f"{record.place}: the one-hot column {column!r} holds {cell!r:.60}. Make it 0 or 1.")
    return flag
