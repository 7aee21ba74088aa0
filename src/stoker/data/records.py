"""The one reader of text files: plain text, JSON Lines, JSON arrays, CSV, TSV and Parquet, as a stream of records."""

from collections.abc import Iterator, Sequence
from functools import cache

from stoker.data.text.csv_rows import read_csv_records
from stoker.data.text.fields import TEXT, Record, TextField, find_field
from stoker.data.text.inputs import InputFile, find_inputs
from stoker.data.text.json_rows import read_json_records
from stoker.data.text.parquet_rows import read_parquet_records
from stoker.data.text.streams import Reading, read_lines
from stoker.runtime import console
from stoker.runtime.files import PathLike

__all__ = ["Record", "TextField", "find_field", "read_file", "read_records"]


def read_records(
    inputs: Sequence[PathLike], encoding: str | None = None, text_field: str | None = None
) -> Iterator[Record]:
    """The records of files, folders and patterns. Each line of plain text that is not blank is one.

    `text_field` helps to find a table's header, and is the key under which bare strings and lines arrive.
    """
    reading = Reading(encoding, text_field, note=cache(console.say))
    found = find_inputs(inputs, encoding)
    for sentence in found.describe_skipped():
        console.say(sentence)
    for file in found.files:
        yield from read_file(file, reading)


def read_file(file: InputFile, reading: Reading, *, text_only: bool = False) -> Iterator[Record]:
    """The records of one file. `text_only` allows the other fields to be left out where that is faster."""
    match file.format:
        case "json":
            return read_json_records(file.path, reading)
        case "csv" | "tsv":
            return read_csv_records(file.path, reading, tabs=file.format == "tsv")
        case "parquet":
            return read_parquet_records(file.path, reading, text_only=text_only)
    lines, key = enumerate(read_lines(file.path, reading), 1), reading.text_field or TEXT
    return (Record({key: line.removesuffix("\n")}, file.path, number) for number, line in lines if line.strip())
