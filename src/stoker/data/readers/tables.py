"""Which format a file has, and its records in any of them."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from stoker.data.readers.arrow_rows import ARROW_SUFFIXES, read_arrow_records
from stoker.data.readers.csv_rows import is_saved_sheet, read_csv_records
from stoker.data.readers.fields import Record
from stoker.data.readers.json_rows import read_json_records
from stoker.data.readers.read_options import TEXT, ReadOptions
from stoker.data.readers.streams import Source, looks_binary, read_head, read_lines
from stoker.data.readers.workbook_rows import read_workbook_records
from stoker.runtime.errors import InputError

Format = Literal["text", "json", "csv", "tsv", "parquet", "arrow", "workbook"]

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys(ARROW_SUFFIXES, "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
    ".csv": "csv",
}
_BINARY_SUFFIXES = (".bin", ".pdf", ".png", ".jpg", ".jpeg", ".zip", ".tar", ".npy")  # Their start may pass for text.
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\s+oid sha256:")


@dataclass(frozen=True)
class DataFile:
    """A file to read, and how."""

    source: Source
    format: Format
    split: str | None = None
    is_named: bool = False
    """Whether the user named this very file, and not a folder, archive or pattern."""
    rows_with: tuple[str, frozenset[str]] | None = None
    """For one split of a table that holds several: the column that tells, and its values in that split."""


def is_table(source: Source) -> bool:
    """Whether a file is named like one that holds rows."""
    return source.suffix in _FORMATS


def format_of(source: Source, read_options: ReadOptions, *, named: bool) -> Format | None:
    """None for a binary file that was not asked for by name."""
    head = read_head(source)
    by_name = _FORMATS.get(source.suffix)
    if _LFS_POINTER.match(head) and (by_name or named or source.suffix == ".txt"):
        raise InputError(f"{source.path} is a Git LFS pointer, not the file itself. Fetch it with: git lfs pull")
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if by_name in ("parquet", "arrow", "workbook"):
        return by_name
    if source.suffix in _BINARY_SUFFIXES or looks_binary(head, read_options.encoding):
        if not named:
            return None
        is_text_by_name = by_name or source.suffix == ".txt"
        is_mostly_zeros = head.count(0) > max(1, len(head) / 4)  # A text may have a few.
        if not is_text_by_name or is_mostly_zeros or looks_binary(head.replace(b"\0", b" "), read_options.encoding):
            raise InputError(
                f"{source.path} is binary, not text. Save a document as plain text. If it is UTF-16 with no "
                "byte-order mark, add --encoding utf-16-le, or utf-16-be."
            )
    is_shard = not source.suffix.strip(".0123456789") and _JSON_OBJECT.match(head)  # Such as part-00001.
    return "json" if is_shard else by_name or "text"


def read_table(source: Source, read_options: ReadOptions, *, only: Collection[str] | None = None) -> Iterator[Record]:
    """The records of one file. Columns that `only` does not name may be left out, where that is faster."""
    return read_file(DataFile(source, format_of(source, read_options, named=True) or "text"), read_options, only)


def read_records(files: Iterable[DataFile], read_options: ReadOptions) -> Iterator[Record]:
    """The records of some files. Each line of plain text that is not blank is one."""
    for file in files:
        yield from read_file(file, read_options)


def read_file(file: DataFile, read_options: ReadOptions, only: Collection[str] | None = None) -> Iterator[Record]:
    """The records of a file whose format is known."""
    source = file.source
    if file.rows_with:
        column, values = file.rows_with
        records = read_file(replace(file, rows_with=None), read_options)
        return (record for record in records if str(record.fields.get(column)) in values)
    match file.format:
        case "json":
            return read_json_records(source, read_options)
        case "parquet" | "arrow":
            return read_arrow_records(source, read_options, only)
        case "workbook":
            return read_workbook_records(source, read_options)
        case "csv":
            return read_csv_records(source, read_options, ",")
    if file.format == "tsv" or is_saved_sheet(source, read_options):
        return read_csv_records(source, read_options, "\t")
    key = read_options.text_field or TEXT
    lines = ((number, line) for number, line in enumerate(read_lines(source, read_options), 1) if line.strip())
    return (Record({key: line.removesuffix("\n")}, source.path, number, is_bare=True) for number, line in lines)
