"""Read a CSV that lists images and their labels."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from stoker.data.images.files import ImageFile
from stoker.data.readers import Reading, Record, Source, read_table
from stoker.runtime import console
from stoker.runtime.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv")

# In order of preference, in lower case and without spaces or underscores.
_PATH_COLUMNS = ("path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img", "imagename", "paths")
_LABEL_COLUMNS = ("label", "class", "classname", "labelname", "category", "target", "labels")
_SPLIT_COLUMNS = ("split", "set", "subset")
_HEADER_ADVICE = "Begin the file with the header path,label (or path,label,split)."


@dataclass(frozen=True)
class LabelRow:
    """One row of the table. `split` is empty where none is given."""

    file: ImageFile
    label: str
    split: str
    line: int


def class_name(name: str) -> str:
    """A label or a folder's name, in the one spelling that its class goes by."""
    # macOS stores accents apart from their letters, and a Linux name may hold bytes that are no text at all.
    return unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()


def read_label_table(path: Path, encoding: str | None) -> list[LabelRow]:
    """The rows of the table, with relative paths taken from the folder that it lies in."""
    reading = Reading(encoding, "label")
    try:
        records = list(read_table(Source.on_disk(path), reading))
    except InputError as error:
        if "--text-field" not in str(error):
            raise
        raise InputError(f"{path}, line 1: there is no header row. {_HEADER_ADVICE}") from error
    for line in reading.account.lines():
        console.say(line)
    if not records:
        raise InputError(f"{path} lists no images. {_HEADER_ADVICE} Then give a row for each image.")
    columns = [_find_column(records[0], names) for names in (_PATH_COLUMNS, _LABEL_COLUMNS, _SPLIT_COLUMNS)]
    if None in columns[:2]:
        raise InputError(
            f"{path} has no column of {'labels' if columns[0] else 'paths'}; its header is "
            f"{','.join(records[0].fields)}. {_HEADER_ADVICE}"
        )
    rows = [_read_row(record, columns) for record in records]
    _check_one_label_each(rows, path)
    return rows


def _find_column(record: Record, names: tuple[str, ...]) -> str | None:
    present = {re.sub(r"[\s_-]", "", key.lower()): key for key in record.fields}
    return next((present[name] for name in names if name in present), None)


def _read_row(record: Record, columns: list[str | None]) -> LabelRow:
    name, label, split = (record.fields[column].strip() if column else "" for column in columns)
    if not name or not label:
        raise InputError(f"{record.place}: the {'label' if name else 'path'} is empty. Fill it in, or remove the row.")
    name = name.replace("\\", "/")
    return LabelRow(ImageFile.on_disk(record.path.parent / name, name), class_name(label), split, record.line)


def _check_one_label_each(rows: list[LabelRow], path: Path) -> None:
    first_rows: dict[str, LabelRow] = {}
    for row in rows:
        first = first_rows.setdefault(row.file.name, row)
        if first.label != row.label:
            raise InputError(
                f"{path}, line {row.line}: {row.file.name} is labelled {row.label!r} here and {first.label!r} on "
                f"line {first.line}. Keep one label for each image."
            )
