"""The records of whatever a user names, for a command that only reads them."""

from collections.abc import Iterator, Sequence

from stoker.data import readers
from stoker.data.readers import ReadOptions, Record, find_field
from stoker.runtime.files import PathLike

__all__ = ["Record", "find_field", "read_records"]


def read_records(
    inputs: Sequence[PathLike], encoding: str | None = None, text_field: str | None = None
) -> Iterator[Record]:
    """`text_field` helps to find a table's header, and is the key under which bare strings and lines arrive."""
    read_options = ReadOptions(encoding, text_field, include=["*"], flags=["--encoding"])
    yield from readers.read_records(readers.find_held_out(inputs, read_options), read_options)
    read_options.report.say()
