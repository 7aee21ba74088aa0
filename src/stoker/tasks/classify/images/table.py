"""Reads tables that give images their labels: which columns hold the image, its labels and its split, then the rows."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from stoker.data.readers import (
    TEST,
    TRAIN,
    VAL,
    ReadOptions,
    Record,
    Source,
    check_characters,
    class_names,
    find_field,
    is_missing,
    read_table,
    shown_path,
    some_of,
    split_named,
)
from stoker.data.readers.read_options import quoted
from stoker.runtime.errors import InputError, did_you_mean
from stoker.tasks.classify.images.files import IMAGE_SUFFIXES, LabelledImages
from stoker.tasks.classify.images.folders import HELD_OUT_WORDS
from stoker.tasks.classify.images.lookup import ImageFinder, StoredImages, bytes_in, folder_split, path_in
from stoker.tasks.classify.labels import LabelledFile, class_name, spelling_key

# In order of preference, in lower case and without spaces or underscores.
_PATH_COLUMNS = ("path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img", "imagename", "paths")
_LABEL_COLUMNS = ("label", "class", "classname", "labelname", "category", "target", "labels")
_SPLIT_COLUMNS = ("split", "set", "subset")

_ID_COLUMNS = ("filepaths", "filenames", "imageid", "imgid", "id")
_PERHAPS_SPLIT = ("dataset", "datasplit", "partition", "usage", "phase")
_ABOUT_THE_ROW = re.compile(r"|unnamed:\d+|index|idx")
_FLAG_WORDS = {"true": True, "yes": True, "false": False, "no": False}

_SAMPLE_ROWS = 50
_BINARY_TABLES = (".parquet", ".pq", ".arrow", ".feather")
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|(\d{1,9})(?:\.0?)?(?![\d.])""")
_LIST = re.compile(rf"\[((?:{_ITEM.pattern}|[\s,])*+)\]")  # As pandas and NumPy write one into a CSV.
_WITHHELD = "test images without labels"
_PRECEDENCE = (None, TRAIN, VAL, TEST)


@dataclass(frozen=True)
class LabelOptions:
    """The flags that say how to read a table of labels."""

    image_field: str | None = None
    label_field: str | None = None
    label_separator: str | None = None
    multi_label: bool = False
    """Whether the images are for a model that is known to give several labels."""
    folders_give_splits: bool = True
    """Whether a row without a split takes the one that its image's folder is named after."""

    @property
    def header_names(self) -> list[str]:
        """What a header row is known by."""
        usual = [*_PATH_COLUMNS, *_LABEL_COLUMNS, "file_name", "file name", "file_path", "image_path", "image_id", "id"]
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


def _column_named(columns: Iterable[str], names: Sequence[str]) -> str | None:
    """The column with the first of these names that there is."""
    present = {_plain(column): column for column in columns}
    return next((present[name] for name in names if name in present), None)


def _image_column(sample: Sequence[Record], fields: LabelOptions, exists: Callable[[str], bool]) -> str | None:
    """The column that holds images, or paths or ids for which one `exists`."""
    first = sample[0]
    if fields.image_field:
        return find_field(first, fields.image_field)
    columns = [column for column in first.fields if not _ABOUT_THE_ROW.fullmatch(_plain(column))]
    columns = [column for column in columns if _plain(column) not in _LABEL_COLUMNS and column != fields.label_field]
    cells = {column: [record.fields.get(column) for record in sample] for column in columns}
    candidates = [column for column in columns if any(isinstance(cell, Source) for cell in cells[column])]
    if not candidates:
        paths = {column: set(map(path_in, cells[column])) - {""} for column in columns}
        for name in (*_PATH_COLUMNS, *_ID_COLUMNS):
            if (column := _column_named(columns, [name])) and any(map(exists, paths[column])):
                return column
        candidates = [column for column in columns if 2 * sum(map(exists, paths[column])) > len(sample)]
    if len(candidates) > 1 and not _column_named(candidates, _PATH_COLUMNS):
        raise InputError(
            f"{shown_path(first.path)}: the images could be those of {' or '.join(map(repr, candidates))}. "
            "Name the column with --image-field."
        )
    return _column_named(candidates, _PATH_COLUMNS) or next(iter(candidates), None)


def _split_column(records: Sequence[Record]) -> str | None:
    """One that is called split, or has a name of that kind and holds nothing but splits."""
    columns = records[0].fields
    if column := _column_named(columns, _SPLIT_COLUMNS):
        return column
    column = _column_named(columns, _PERHAPS_SPLIT)
    return column if column and all(split_named(str(record.fields.get(column))) for record in records) else None


def _label_columns(records: Sequence[Record], taken: Sequence[str | None], fields: LabelOptions) -> LabelColumns:
    """The labels among the columns that are not `taken`."""
    first = records[0]
    free = tuple(
        column
        for column in first.fields
        if column not in taken and not _ABOUT_THE_ROW.fullmatch(_plain(column)) and _plain(column) not in _PATH_COLUMNS
    )
    if fields.label_field:
        if column := find_field(first, fields.label_field):
            return LabelColumns((column,), Evidence.NAME)
        listed = [find_field(first, name) for name in fields.label_field.split(",")]
        if all(listed):
            return LabelColumns(tuple(filter(None, listed)), Evidence.NAME, is_one_hot=True)
        return LabelColumns(free, Evidence.NONE)
    if column := _column_named(free, _LABEL_COLUMNS):
        return LabelColumns((column,), Evidence.NAME)
    free = tuple(column for column in free if _plain(column) not in _ID_COLUMNS)
    flags = tuple(column for column in free if _holds_flags(records, column))
    if len(flags) > 1 and not any(_repeats(records, column) for column in free if column not in flags):
        return LabelColumns(flags, Evidence.ONE_HOT, is_one_hot=True)
    if len(free) == 1 and (fields.label_separator or _repeats(records, free[0])):
        return LabelColumns(free, Evidence.NO_OTHER)
    return LabelColumns(free, Evidence.NONE)


def _no_labels(record: Record, choices: Sequence[str], fields: LabelOptions) -> InputError:
    """The refusal of a table in which `_label_columns` finds none."""
    columns = quoted(record.fields)
    if name := fields.label_field:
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
    cells = [record.fields.get(column) for record in records]
    if not all(isinstance(cell, list) and all(item in (0, 1) for item in cell) for cell in cells):
        return False
    lengths = {len(cell or ()) for cell in cells}
    return len(lengths) == 1 and min(lengths) > 1


def _repeats(records: Sequence[Record], column: str) -> bool:
    """Whether a column's values recur as labels do, and captions or measurements do not."""
    values = [value for record in records if (value := record.fields.get(column)) not in (None, "")]
    return any(isinstance(value, list) for value in values) or 0 < 2 * len(set(map(str, values))) <= len(values)


def _holds_flags(records: Sequence[Record], column: str) -> bool:
    """A few other cells are faults in their rows, and are reported as such."""
    faults = sum(_as_flag(record.fields.get(column)) is None for record in records)
    return faults <= max(len(records) // 10, len(records) > 4)


def _plain(column: str) -> str:
    return re.sub(r"[\s_-]", "", column.lower())


@dataclass(frozen=True)
class Table:
    """A table that lists images. Where it holds the images themselves, their cells are files in `records`."""

    source: Source
    split: str | None
    """The split that its name or its folder gives."""
    records: list[Record]
    image_column: str
    split_column: str | None
    labels: LabelColumns

    @cached_property
    def has_flag_lists(self) -> bool:
        return _holds_flag_lists(self.records, self.labels.names[0])

    @property
    def holds_images(self) -> bool:
        return any(isinstance(record.fields.get(self.image_column), Source) for record in self.records)


@dataclass(frozen=True)
class _Row:
    file: Source
    labels: tuple[str, ...]
    split: str | None
    record: Record


class TableReader:
    """Reads the tables of one data set."""

    def __init__(
        self, finder: ImageFinder, read_options: ReadOptions, fields: LabelOptions, unwanted: Collection[Source] = ()
    ) -> None:
        """The rows of `unwanted` images are passed over."""
        self._unwanted = ImageFinder(lambda: list(unwanted)) if unwanted else None
        self._unwanted_names = {file.name for file in unwanted}
        self.finder = finder
        self.read_options = replace(read_options, columns=fields.header_names)
        self.fields = fields
        self._stored = StoredImages(self.read_options)

    def open(self, source: Source, split: str | None = None, *, named: bool = False) -> Table | None:
        """None if the table lists no images. One that the user `named` is refused instead."""
        rows = self._records(source)
        sample = list(islice(rows, _SAMPLE_ROWS))
        if not sample:
            if named:
                raise InputError(
                    f"{shown_path(source.path)} lists no images. Below the header path,label, give a row for each."
                )
            return None
        if source.suffix != ".json" and any(
            PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES for name in sample[0].fields
        ):
            raise _no_header(source)
        column = _image_column(sample, self.fields, lambda path: bool(self.finder.find(path, source)))
        if column is None and named:
            column = self._column_of_missing_files(sample[0])
        if column is None:
            return None
        if not _column_named([column], _PATH_COLUMNS) and self.finder.find(column, source):
            raise _no_header(source)  # The first row is one of ids.
        records = [*sample, *rows]
        split_column = _split_column(records)
        labels = _label_columns(records, (column, split_column), self.fields)
        return Table(source, split, records, column, split_column, labels)

    def images_of(self, table: Table, record: Record, split: str | None = None) -> list[Source]:
        """The images that a row may stand for."""
        cell = record.fields.get(table.image_column)
        if isinstance(cell, Source):
            return [cell]
        return self.finder.find(path, table.source, split or table.split) if (path := path_in(cell)) else []

    def label(self, tables: Sequence[Table]) -> LabelledImages:
        """The images of those of the tables that hold labels."""
        labelled = self._with_labels(tables)
        rows = [row for table in labelled for row in self._rows(table)]
        if not rows:
            raise InputError(
                f"No row of {shown_path(labelled[0].source.path)} has both an image and a label. Check its columns."
            )
        sources = {table.source for table in labelled}
        held_out = self._held_out([table for table in tables if table.source not in sources])
        rows = [replace(row, split=row.split or held_out.get(row.file.name)) for row in rows]
        rows = self._each_image_once(_split_by_folders(rows) if self.fields.folders_give_splits else rows)
        if not (self.fields.label_separator or self.fields.multi_label or any(len(row.labels) > 1 for row in rows)):
            for row in rows:
                if not row.labels:
                    self._pass_over_unlabelled(row)
            rows = [row for row in rows if row.labels]
        files = [LabelledFile(row.file, row.labels, row.split or TRAIN) for row in rows]
        return LabelledImages(files, multi_label=any(len(item.labels) != 1 for item in files), from_table=True)

    def _records(self, source: Source) -> Iterator[Record]:
        """Memory must not grow with the images, so their bytes become files that are read again when needed."""
        try:
            for record in read_table(source, self.read_options):
                for name, cell in record.fields.items():
                    if content := bytes_in(cell):
                        record.fields[name] = self._stored.source(source, record, name, len(content))
                    elif isinstance(cell, str) and (listed := _LIST.fullmatch(cell.strip())):
                        record.fields[name] = _items(listed[1])
                yield record
        except InputError as error:
            if "no header row" in str(error):
                raise _no_header(source) from error
            raise

    def _pass_over_unlabelled(self, row: _Row) -> None:
        """Where no image has two labels, one with none may show no class, or may just not have been labelled."""
        if row.split == TEST:
            self.read_options.report.leave_out(_WITHHELD, row.record.place)
            return
        remedy = "If it shows none of the classes, add --label-separator ';' to learn a yes or no for each."
        self.read_options.bad_row(InputError(f"{row.record.place}: the image has no label. {remedy}"))

    def _held_out(self, lists: Sequence[Table]) -> dict[str, str | None]:
        """The splits that tables without labels give, as a test.csv of ids does beside one table of all labels."""
        return {
            file.name: table.split
            for table in lists
            if table.split in (VAL, TEST)
            for record in table.records
            for file in self.images_of(table, record)
        }

    def _column_of_missing_files(self, record: Record) -> str:
        column = None if self.fields.image_field else _column_named(record.fields, _PATH_COLUMNS)
        if column is None:
            wanted = f"no column {self.fields.image_field!r}" if self.fields.image_field else "no column of paths"
            raise InputError(
                f"{shown_path(record.path)} has {wanted} that leads to images. Its columns are "
                f"{quoted(record.fields)}. Begin the file with the header path,label, "
                "or name the column with --image-field."
            )
        return column

    def _with_labels(self, tables: Sequence[Table]) -> list[Table]:
        report = self.read_options.report
        leading = min(tables, key=lambda table: (table.split == TEST, table.labels.evidence, table.split != TRAIN))
        if leading.labels.evidence == Evidence.NONE:
            raise _no_labels(leading.records[0], leading.labels.names, self.fields)
        chosen = []
        for table in tables:
            if not leading.labels.is_one_hot and set(leading.labels.names) <= table.records[0].fields.keys():
                table = replace(table, labels=leading.labels)
            if table.labels.evidence != leading.labels.evidence:
                report.leave_out("tables without labels", table.source.name)
            elif table.split is None and leading.split == TRAIN:
                report.leave_out("tables of no split", table.source.name)
            else:
                chosen.append(table)
        _refuse_several_sets(chosen)
        for table in chosen:
            used = {table.image_column, table.split_column, *table.labels.names}
            report.leave_out_fields(name for record in table.records for name in record.fields if name not in used)
        labels = leading.labels
        kind = "one-hot columns" if labels.is_one_hot else "column"
        names = some_of([shown_path(table.source.name) for table in chosen])
        report.note(
            f"Labels: the {kind} {quoted(labels.names)} of {names}, for the images in {leading.image_column!r}."
        )
        return chosen

    def _rows(self, table: Table) -> list[_Row]:
        names = class_names(table.source) if table.source.suffix in _BINARY_TABLES else {}
        rows = []
        for record in table.records:
            if self._is_unwanted(table, record):
                continue
            split = None
            try:
                split = self._split(table, record)
                check_characters(record, [record.fields.get(name) for name in table.labels.names])
                labels = self._labels(table, record, names)
            except InputError as error:
                if split == TEST:  # Competitions withhold these.
                    self.read_options.report.leave_out(_WITHHELD, record.place)
                else:
                    self.read_options.bad_row(error)
                continue
            try:
                rows.append(_Row(self.image_of(table, record, split, labels), labels, split, record))
            except InputError as error:
                self.read_options.bad_row(error)
        return rows

    def _is_unwanted(self, table: Table, record: Record) -> bool:
        path = path_in(record.fields.get(table.image_column))
        if not self._unwanted or not path:
            return False
        found = self.images_of(table, record) or self._unwanted.find(path, table.source, table.split)
        return bool(found) and all(file.name in self._unwanted_names for file in found)

    def _split(self, table: Table, record: Record) -> str | None:
        cell = str(record.fields.get(table.split_column or "") or "").strip() if table.split_column else ""
        if cell and not split_named(cell):
            raise InputError(f"{record.place}: unknown split {cell!r}. Use train, val or test.")
        return split_named(cell) or table.split

    def image_of(self, table: Table, record: Record, split: str | None = None, labels: Sequence[str] = ()) -> Source:
        """The one image of a row. Its split and labels choose among files of the same name."""
        found = self.images_of(table, record, split)
        path = path_in(cell := record.fields.get(table.image_column))
        if path and not found:
            check_characters(record, cell)
        if len(found) > 1:
            found = [file for file in found if class_name(file.path.parent.name) in labels] or found
        if len(found) > 1:
            names = " or ".join(file.name for file in found[:3])
            raise InputError(f"{record.place}: {path!r} could be {names}. Give its path, or --exclude the others.")
        if found:
            return found[0]
        if not path:
            raise InputError(f"{record.place}: the path is empty. Fill it in, or remove the row.")
        if self.read_options.skip_bad_rows:
            raise InputError(f"{record.place}: there is no image {path!r}.")
        return Source(path, table.source.path.parent / path, 0, "missing", _missing)  # Listed with the broken files.

    def _labels(self, table: Table, record: Record, names: dict[str, list[str]]) -> tuple[str, ...]:
        if table.labels.is_one_hot:
            return tuple(sorted(class_name(name) for name in table.labels.names if _flag(record, name)))
        (column,) = table.labels.names
        cell = record.fields.get(column)
        separator = self.fields.label_separator
        if separator and isinstance(cell, str | None):
            cell = [part for part in (cell or "").split(separator) if part.strip()]
        values = cell if isinstance(cell, list) else [cell]
        if table.has_flag_lists:
            values = [number for number, flag in enumerate(values) if flag]
        return tuple(sorted({_label(value, names.get(column), record) for value in values}))

    def _each_image_once(self, rows: Sequence[_Row]) -> list[_Row]:
        """An image that two splits list stays in the one that is held out."""
        kept: dict[str, _Row] = {}
        for row in rows:
            first = kept.setdefault(row.file.name, row)
            if first is row:
                continue
            labels = tuple(sorted({*first.labels, *row.labels})) if self.fields.label_separator else first.labels
            if not set(map(spelling_key, row.labels)) <= set(map(spelling_key, labels)):
                raise InputError(
                    f"{row.record.place}: {row.file.name} is labelled {', '.join(row.labels)!r} here and "
                    f"{', '.join(first.labels)!r} in {first.record.place}. Keep one row for each image, or add "
                    "--label-separator ';' to give it the labels of all its rows."
                )
            if labels == first.labels:
                self.read_options.report.leave_out("rows that list an image again", row.record.place)
            kept[row.file.name] = replace(
                first, labels=labels, split=max(first.split, row.split, key=_PRECEDENCE.index)
            )
        return list(kept.values())


def _items(listed: str) -> list[str | int]:
    return [int(number) if number else single or double for single, double, number in _ITEM.findall(listed)]


def _no_header(table: Source) -> InputError:
    return InputError(
        f"{table.path}: found no header row. Begin the file with the header path,label (or path,label,split)."
    )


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


def _split_by_folders(rows: list[_Row]) -> list[_Row]:
    """Rows that no table gives a split take that of their image's folder, unless the folder is their class."""
    if any(row.split in (VAL, TEST) for row in rows):
        return rows
    splits = Counter(folder_split(row.file) for row in rows)
    are_all_in_splits = TRAIN in splits and None not in splits

    def split_of(row: _Row) -> str | None:
        folders = set(row.file.name.lower().split("/")[:-1]) - {label.lower() for label in row.labels}
        is_plain = folders.intersection(HELD_OUT_WORDS) and len(splits) > 1
        return folder_split(row.file) if is_plain or are_all_in_splits else None

    return [row if row.split else replace(row, split=split_of(row)) for row in rows]


def _refuse_several_sets(tables: Sequence[Table]) -> None:
    """A Hugging Face repository can hold several data sets, each in a folder with splits of its own."""
    folders = sorted({str(table.source.path.parent) for table in tables if table.holds_images and table.split == TRAIN})
    if len(folders) > 1:
        raise InputError(f"{some_of(folders)} each hold a training split. Name one of them, or choose with --include.")


def _missing() -> Any:
    raise FileNotFoundError(2, "No such file")
