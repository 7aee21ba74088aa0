"""Reads tables that give images their labels: which columns hold the image, its labels and its split, then the rows."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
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
    find_field,
    read_table,
    shown_path,
    some_of,
    split_named,
)
from stoker.data.readers.read_options import quoted
from stoker.runtime.errors import InputError
from stoker.tasks.classify.images.files import IMAGE_SUFFIXES, LabelledImages
from stoker.tasks.classify.images.folders import HELD_OUT_WORDS
from stoker.tasks.classify.images.lookup import ImageFinder, StoredImages, bytes_in, folder_split, path_in
from stoker.tasks.classify.label_columns import (
    ABOUT_THE_ROW,
    ID_COLUMNS,
    LABEL_COLUMNS,
    PATH_COLUMNS,
    Evidence,
    LabelColumns,
    LabelReader,
    as_list,
    column_named,
    find_label_columns,
    no_labels,
    plain,
)
from stoker.tasks.classify.labels import LabelledFile, class_name, spelling_key

_SPLIT_COLUMNS = ("split", "set", "subset")

_PERHAPS_SPLIT = ("dataset", "datasplit", "partition", "usage", "phase")

_SAMPLE_ROWS = 50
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
        usual = [*PATH_COLUMNS, *LABEL_COLUMNS, "file_name", "file name", "file_path", "image_path", "image_id", "id"]
        return [*usual, *filter(None, (self.image_field, self.label_field))]


def _image_column(sample: Sequence[Record], fields: LabelOptions, exists: Callable[[str], bool]) -> str | None:
    """The column that holds images, or paths or ids for which one `exists`."""
    first = sample[0]
    if fields.image_field:
        return find_field(first, fields.image_field)
    columns = [column for column in first.fields if not ABOUT_THE_ROW.fullmatch(plain(column))]
    columns = [column for column in columns if plain(column) not in LABEL_COLUMNS and column != fields.label_field]
    cells = {column: [record.fields.get(column) for record in sample] for column in columns}
    candidates = [column for column in columns if any(isinstance(cell, Source) for cell in cells[column])]
    if not candidates:
        paths = {column: set(map(path_in, cells[column])) - {""} for column in columns}
        for name in (*PATH_COLUMNS, *ID_COLUMNS):
            if (column := column_named(columns, [name])) and any(map(exists, paths[column])):
                return column
        candidates = [column for column in columns if 2 * sum(map(exists, paths[column])) > len(sample)]
    if len(candidates) > 1 and not column_named(candidates, PATH_COLUMNS):
        raise InputError(
            f"{shown_path(first.path)}: the images could be those of {' or '.join(map(repr, candidates))}. "
            "Name the column with --image-field."
        )
    return column_named(candidates, PATH_COLUMNS) or next(iter(candidates), None)


def _split_column(records: Sequence[Record]) -> str | None:
    """One that is called split, or has a name of that kind and holds nothing but splits."""
    columns = records[0].fields
    if column := column_named(columns, _SPLIT_COLUMNS):
        return column
    column = column_named(columns, _PERHAPS_SPLIT)
    return column if column and all(split_named(str(record.fields.get(column))) for record in records) else None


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
                    f"{shown_path(source.path)} lists no images or texts. Below the header path,label or "
                    "text,label, give a row for each."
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
        if not column_named([column], PATH_COLUMNS) and self.finder.find(column, source):
            raise _no_header(source)  # The first row is one of ids.
        records = [*sample, *rows]
        split_column = _split_column(records)
        labels = find_label_columns(
            records, (column, split_column), self.fields.label_field, self.fields.label_separator
        )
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
                    else:
                        record.fields[name] = as_list(cell)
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
        column = None if self.fields.image_field else column_named(record.fields, PATH_COLUMNS)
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
            raise no_labels(leading.records[0], leading.labels.names, self.fields.label_field)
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
        labels_of = LabelReader(table.source, table.records, table.labels, self.fields.label_separator)
        rows = []
        for record in table.records:
            if self._is_unwanted(table, record):
                continue
            split = None
            try:
                split = self._split(table, record)
                labels = labels_of(record)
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


def _no_header(table: Source) -> InputError:
    return InputError(
        f"{table.path}: found no header row. Begin the file with the header path,label (or path,label,split), "
        "or for texts with text,label."
    )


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
