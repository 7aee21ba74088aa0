"""Tables that hold all their splits, and name each row's in a column."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from stoker.data.readers.fields import find_field
from stoker.data.readers.names import split_named
from stoker.data.readers.read_options import ReadOptions
from stoker.data.readers.streams import HEAD_BYTES, read_head
from stoker.data.readers.tables import DataFile, read_file

OTHER = "other"
"""The split of a row whose cell names none."""

_COLUMN = "split"
_MAX_VALUES = 100


def divide_by_column(files: Sequence[DataFile], read_options: ReadOptions) -> list[DataFile]:
    """Each table as one file for each split in it, if the tables have several between them."""
    parts = [
        _parts(file, read_options.quietly()) if file.split is None and file.format != "text" else [] for file in files
    ]
    if len({part.split for own in parts for part in own} - {OTHER}) < 2:
        return list(files)
    advice = read_options.advice("To take all rows, name the file and add --include '*'.")
    read_options.report.note(f"Splits: by the column {_COLUMN!r}.{advice}")
    return [part for file, own in zip(files, parts, strict=True) for part in own or [file]]


def _parts(file: DataFile, read_options: ReadOptions) -> list[DataFile]:
    head = read_head(file.source)
    shows_all_names = file.format in ("csv", "tsv") or (file.format == "json" and len(head) < HEAD_BYTES)
    if shows_all_names and _COLUMN.encode() not in head.lower().replace(b"\0", b""):
        return []  # Opening a table costs more than this look.
    records = read_file(file, read_options, only=[_COLUMN])
    first = next(records, None)
    if first is None or (column := find_field(first, _COLUMN)) is None:
        return []
    values: set[str] = set()
    for record in chain([first], records):
        values.add(str(record.fields.get(column)))
        if len(values) > _MAX_VALUES:
            return []
    splits = defaultdict(set)
    for value in sorted(values):
        splits[split_named(value) or OTHER].add(value)
    return [replace(file, split=split, rows_with=(column, frozenset(own))) for split, own in splits.items()]
