"""Which columns of a table hold the image, its labels and its split."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from stoker.data.readers import Record, Source, find_field, some_of, split_named
from stoker.runtime.errors import InputError, did_you_mean
from stoker.tasks.classify.images.lookup import path_in

# In order of preference, in lower case and without spaces or underscores.
PATH_COLUMNS = ("path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img", "imagename", "paths")
LABEL_COLUMNS = ("label", "class", "classname", "labelname", "category", "target", "labels")
SPLIT_COLUMNS = ("split", "set", "subset")

_ID_COLUMNS = ("filepaths", "filenames", "imageid", "imgid", "id")
_PERHAPS_SPLIT = ("dataset", "datasplit", "partition", "usage", "phase")
_ABOUT_THE_ROW = re.compile(r"|unnamed:\d+|index|idx")
_FLAG_WORDS = {"true": True, "yes": True, "false": False, "no": False}


@dataclass(frozen=True)
class Fields:
    """The flags that say how to read a table of labels."""

    image_field: str | None = None
    label_field: str | None = None
    label_separator: str | None = None
    multi_label: bool = False
    """Whether the images are for a model that is known to give several labels."""

    @property
    def header_names(self) -> list[str]:
        """What a header row is known by."""
        usual = [*PATH_COLUMNS, *LABEL_COLUMNS, "file_name", "file name", "file_path", "image_path", "image_id", "id"]
        return [*usual, *filter(None, (self.image_field, self.label_field))]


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


def named(columns: Iterable[str], names: Sequence[str]) -> str | None:
    """The column with the first of these names that there is."""
    present = {_plain(column): column for column in columns}
    return next((present[name] for name in names if name in present), None)


def image_column(sample: Sequence[Record], fields: Fields, exists: Callable[[str], bool]) -> str | None:
    """The column that holds images, or paths or ids for which one `exists`."""
    first = sample[0]
    if fields.image_field:
        return find_field(first, fields.image_field)
    columns = [column for column in first.fields if not _ABOUT_THE_ROW.fullmatch(_plain(column))]
    columns = [column for column in columns if _plain(column) not in LABEL_COLUMNS and column != fields.label_field]
    cells = {column: [record.fields.get(column) for record in sample] for column in columns}
    candidates = [column for column in columns if any(isinstance(cell, Source) for cell in cells[column])]
    if not candidates:
        paths = {column: set(map(path_in, cells[column])) - {""} for column in columns}
        for name in (*PATH_COLUMNS, *_ID_COLUMNS):
            if (column := named(columns, [name])) and any(map(exists, paths[column])):
                return column
        candidates = [column for column in columns if 2 * sum(map(exists, paths[column])) > len(sample)]
    if len(candidates) > 1 and not named(candidates, PATH_COLUMNS):
        raise InputError(
            f"{first.path}: the images could be those of {' or '.join(map(repr, candidates))}. "
            "Name the column with --image-field."
        )
    return named(candidates, PATH_COLUMNS) or next(iter(candidates), None)


def split_column(records: Sequence[Record]) -> str | None:
    """One that is called split, or has a name of that kind and holds nothing but splits."""
    columns = records[0].fields
    if column := named(columns, SPLIT_COLUMNS):
        return column
    column = named(columns, _PERHAPS_SPLIT)
    return column if column and all(split_named(str(record.fields.get(column))) for record in records) else None


def label_columns(records: Sequence[Record], taken: Sequence[str | None], fields: Fields) -> LabelColumns:
    """The labels among the columns that are not `taken`."""
    first = records[0]
    free = tuple(
        column
        for column in first.fields
        if column not in taken and not _ABOUT_THE_ROW.fullmatch(_plain(column)) and _plain(column) not in PATH_COLUMNS
    )
    if fields.label_field:
        if column := find_field(first, fields.label_field):
            return LabelColumns((column,), Evidence.NAME)
        listed = [find_field(first, name) for name in fields.label_field.split(",")]
        if all(listed):
            return LabelColumns(tuple(filter(None, listed)), Evidence.NAME, is_one_hot=True)
        return LabelColumns(free, Evidence.NONE)
    if column := named(free, LABEL_COLUMNS):
        return LabelColumns((column,), Evidence.NAME)
    free = tuple(column for column in free if _plain(column) not in _ID_COLUMNS)
    flags = tuple(column for column in free if _holds_flags(records, column))
    if len(flags) > 1 and not any(repeats(records, column) for column in free if column not in flags):
        return LabelColumns(flags, Evidence.ONE_HOT, is_one_hot=True)
    if len(free) == 1 and (fields.label_separator or repeats(records, free[0])):
        return LabelColumns(free, Evidence.NO_OTHER)
    return LabelColumns(free, Evidence.NONE)


def no_labels(record: Record, choices: Sequence[str], fields: Fields) -> InputError:
    """The refusal of a table in which `label_columns` finds none."""
    columns = some_of([repr(column) for column in record.fields], 20)
    if name := fields.label_field:
        hint = did_you_mean(name, record.fields)
        return InputError(f"{record.path} has no column {name!r} for --label-field. Its columns are {columns}.{hint}")
    if not choices:
        return InputError(f"{record.path} has no column of labels, only {columns}. Add one with the header label.")
    return InputError(
        f"{record.path}: cannot tell which column holds the labels: "
        f"{some_of([repr(column) for column in choices], 20)}. Name it with --label-field, or one-hot columns as a,b,c."
    )


def as_flag(cell: Any) -> bool | None:
    """The yes or no in a one-hot column, or None if the cell holds something else."""
    text = str(cell).strip().lower()
    try:
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    except ValueError:
        return _FLAG_WORDS.get(text)


def holds_flag_lists(records: Sequence[Record], column: str) -> bool:
    """Whether every cell is a list with a 0 or 1 for each class."""
    cells = [record.fields.get(column) for record in records]
    if not all(isinstance(cell, list) and all(item in (0, 1) for item in cell) for cell in cells):
        return False
    lengths = {len(cell or ()) for cell in cells}
    return len(lengths) == 1 and min(lengths) > 1


def repeats(records: Sequence[Record], column: str) -> bool:
    """Whether a column's values recur as labels do, and captions or measurements do not."""
    values = [value for record in records if (value := record.fields.get(column)) not in (None, "")]
    return any(isinstance(value, list) for value in values) or 0 < 2 * len(set(map(str, values))) <= len(values)


def _holds_flags(records: Sequence[Record], column: str) -> bool:
    """A few other cells are faults in their rows, and are reported as such."""
    faults = sum(as_flag(record.fields.get(column)) is None for record in records)
    return faults <= max(len(records) // 10, len(records) > 4)


def _plain(column: str) -> str:
    return re.sub(r"[\s_-]", "", column.lower())
