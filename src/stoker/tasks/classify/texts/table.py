"""Reads a table of texts: which columns hold the text and the labels, what kind of labels they are, then the rows."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from stoker.data.readers import (
    DataFile,
    ReadOptions,
    Record,
    TextField,
    content_fields,
    find_field,
    peek_rows,
    read_records,
    shown_path,
)
from stoker.data.readers.read_options import quoted
from stoker.data.rows import check_length
from stoker.runtime.errors import InputError, naming
from stoker.tasks.classify.label_columns import (
    LABEL_COLUMNS,
    Evidence,
    LabelColumns,
    LabelReader,
    find_label_columns,
    holds_flags,
    no_labels,
    plain,
    repeats,
)
from stoker.tasks.classify.labels import LabelledText

_USUAL_LABELS = re.compile(
    r"(intent|sentiment|emotion|topic|tag|score|rating|star|polarity|genre|similarity|relevance)s?|categories|classes"
)
_ABOUT_THE_ROW = re.compile(r"split|(.*[ _.-])?(id|uuid|url|link|date|time|timestamp|at|created|updated|author|email)")
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?")
_CLASS_NAME = re.compile(r".*(class|category|code|id|intent|topic|type)")
_PAIRS = re.compile(r"(.*)1,\1[2]|(.*)a,\2b|premise,hypothesis|(query|question),(passage|document)")
_NUMBER = re.compile(r"[$€£¥]?\s*([-+]?[\d.,]*\d\.?(?:[eE][-+]?\d+)?)\s*[%$€£¥]?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_TITLES = ("title", "subject", "headline")
_MOST_GRADES = 20
_ALIKE_LENGTHS = 1.5


@dataclass(frozen=True)
class Columns:
    """Where a table has its texts and labels, and how they are read."""

    text: tuple[str, ...]
    labels: LabelColumns
    separator: str | None

    @property
    def text_field(self) -> str:
        return ",".join(self.text)

    @property
    def label_field(self) -> str:
        return ",".join(self.labels.names)


def looking_for_texts(read_options: ReadOptions) -> ReadOptions:
    return replace(read_options, columns=LABEL_COLUMNS)


def find_columns(
    records: Sequence[Record], read_options: ReadOptions, label_field: str | None, separator: str | None
) -> Columns:
    """Those that are named, or else the only ones that could be meant."""
    first = records[0]
    sample, _ = peek_rows(records[:: max(len(records) // 200, 1)])
    named = [find_field(first, name.strip()) for name in (read_options.text_field or "").split(",") if name]
    if read_options.text_field:
        texts = [find_field(first, read_options.text_field), *named]
    else:
        prose = content_fields(sample)
        texts = [name for name in first.fields if name in prose or plain(name) == "text"]
    labels = _label_columns(records, texts, label_field, separator)

    others = [name for name in texts if name and name not in labels.names]
    if not read_options.text_field and _are_named_as_pair(others):
        read_options = replace(read_options, text_field=",".join(others))
    text = TextField(read_options.quietly(), besides=labels.names).choose(sample)
    if not read_options.text_field:
        text = [*(name for name in _titles(sample) if name not in (*text, *labels.names)), *text]
    kind = "the one-hot fields" if labels.is_one_hot else "the field"
    read_options.report.note(f"Labels: {kind} {quoted(labels.names)}.")
    return Columns(tuple(find_field(first, name) or name for name in text), labels, separator)


def _titles(sample: Sequence[Record]) -> list[str]:
    """A ticket's subject often says more than its body. One that recurs, as a film's title over reviews, does not."""
    cells = {
        name: [record.fields.get(name) for record in sample] for name in sample[0].fields if plain(name) in _TITLES
    }
    return [
        name
        for name, own in cells.items()
        if all(isinstance(cell, str | None) for cell in own) and 2 * len(set(own)) > len(own)
    ]


def read_rows(
    files: Iterable[tuple[DataFile, list[Record]]], columns: Columns, split: str, read_options: ReadOptions
) -> list[LabelledText]:
    """Rows that nobody has labelled yet, and those without text, are counted and left out."""
    report = read_options.report
    texts = TextField(replace(read_options, text_field=columns.text_field), besides=columns.labels.names)
    rows = []
    for file, records in files:
        labels = _same_columns(records, columns.labels)
        labels_of = LabelReader(file.source, records, labels, columns.separator)
        for record in records:
            if (parts := texts.read_parts(record)) is None:
                continue
            if not any(map(str.strip, parts)):
                report.leave_out("rows without text", record.place)
            elif not columns.separator and all(_is_blank(record.fields.get(name)) for name in labels.names):
                report.leave_out("rows without a label", record.place)
            else:
                try:
                    with naming(record.place):
                        check_length(max(parts, key=len))
                    rows.append(LabelledText(parts, labels_of(record), split, record.place))
                except InputError as error:
                    read_options.bad_row(error)
    return rows


def open_tables(files: Iterable[DataFile], read_options: ReadOptions) -> list[tuple[DataFile, list[Record]]]:
    """Each file that has rows, with them."""
    tables = [(file, list(read_records([file], read_options))) for file in files]
    return [(file, records) for file, records in tables if records]


def is_regression(rows: Sequence[LabelledText], columns: Columns, read_options: ReadOptions) -> bool:
    """Whether labels are measurements. Few whole numbers are classes, and where both would fit, the user must say."""
    if columns.labels.is_one_hot or any(len(row.labels) != 1 for row in rows):
        return False
    numbers = [number for row in rows if (number := number_in(row.labels[0])) is not None]
    if len(numbers) < 0.9 * len(rows):
        return False
    name = columns.label_field
    distinct = set(numbers)
    are_whole = all(number.is_integer() for number in distinct)
    is_called_class = bool(_CLASS_NAME.fullmatch(plain(name)))
    recur = len(distinct) ** 2 <= 4 * len(numbers)
    if len(distinct) <= 2 or (are_whole and is_called_class):
        return False
    if are_whole and (len(distinct) <= _MOST_GRADES or (plain(name) == "label" and recur)):
        read_options.report.note(
            f"The {len(distinct)} numbers in {name!r} are taken as classes. If they are a scale, such as stars, "
            "--regression predicts a number instead."
        )
        return False
    if not are_whole and not is_called_class and (len(distinct) > _MOST_GRADES or not recur):
        read_options.report.note(f"{name!r} is taken as a number to predict. --no-regression takes it as classes.")
        return True
    raise InputError(
        f"The {len(distinct):,} values of {name!r}, from {min(distinct):g} to {max(distinct):g}, could be amounts or "
        "the names of classes. Add --regression to predict a number, or --no-regression for classes."
    )


def with_numbers(rows: Sequence[LabelledText], read_options: ReadOptions) -> list[LabelledText]:
    """The rows of a regression, with each label spelt as Python reads it."""
    kept = []
    for row in rows:
        if len(row.labels) == 1 and (number := number_in(row.labels[0])) is not None:
            kept.append(replace(row, labels=(repr(number),)))
        else:
            label = ", ".join(row.labels)
            read_options.bad_row(InputError(f"{row.place}: the label {label!r:.60} is not a number. Mend the row."))
    return kept


def number_in(label: str) -> float | None:
    """As a spreadsheet shows it: 3.5, 3,5, 1,200, $19.90 or 15%."""
    if not (found := _NUMBER.fullmatch(label)):
        return None
    try:
        number = float(found[1].replace(",", "" if _THOUSANDS.fullmatch(found[1]) else "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def is_pair(columns: Sequence[str], rows: Sequence[LabelledText], *, is_regression: bool) -> bool:
    """Whether two columns are texts to compare, and not the parts of one, as a subject and a body are."""
    if len(columns) != 2 or not is_regression:
        return _are_named_as_pair(columns)
    shorter, longer = sorted(median(len(row.parts[side]) for row in rows) for side in (0, -1))
    return _are_named_as_pair(columns) or longer < _ALIKE_LENGTHS * shorter


def _are_named_as_pair(columns: Sequence[str]) -> bool:
    return len(columns) == 2 and bool(_PAIRS.fullmatch(",".join(map(plain, columns))))


def _label_columns(
    records: Sequence[Record], texts: Sequence[str | None], label_field: str | None, separator: str | None
) -> LabelColumns:
    first = records[0]
    taken = [name for name in texts if name and plain(name) not in LABEL_COLUMNS]
    if (found := find_label_columns(records, taken, label_field, separator)).evidence == Evidence.NAME:
        return found
    if not label_field:
        free = [name for name in first.fields if name not in taken and _could_be_labels(records, name, separator)]
        flags = [name for name in free if holds_flags(records, name)]
        usual = [name for name in free if _USUAL_LABELS.fullmatch(plain(name))]
        if len(flags) > 1 and flags == free:
            return LabelColumns(tuple(flags), Evidence.ONE_HOT, is_one_hot=True)
        if len(usual) == 1 or len(free) == 1:
            return LabelColumns(((usual or free)[0],), Evidence.NO_OTHER)
        found = LabelColumns(tuple(free or found.names), Evidence.NONE)
    raise no_labels(first, found.names, label_field)


def _could_be_labels(records: Sequence[Record], name: str, separator: str | None) -> bool:
    cells = [str(cell) for record in records if not _is_blank(cell := record.fields.get(name))]
    is_numbering = len(cells) > 2 and all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)
    if not cells or _ABOUT_THE_ROW.fullmatch(name.strip().lower()) or is_numbering or all(map(_DATE.fullmatch, cells)):
        return False
    is_listed = bool(separator) and any(separator in cell for cell in cells)  # type: ignore[operator]
    return is_listed or repeats(records, name) or all(number_in(cell) is not None for cell in cells)


def _same_columns(records: Sequence[Record], labels: LabelColumns) -> LabelColumns:
    """The columns of labels as another file spells them."""
    names = [next(filter(None, (find_field(record, name) for record in records)), None) for name in labels.names]
    if not all(names):
        first = records[0]
        raise InputError(
            f"{shown_path(first.path)} lacks the labels {quoted(labels.names)}. It has {quoted(first.fields)}."
        )
    return replace(labels, names=tuple(filter(None, names)))


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
