"""Streams the rows of a Parquet or an Arrow file."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from stoker.data.readers.fields import Record
from stoker.data.readers.json_rows import json_in_cell
from stoker.data.readers.read_options import ReadOptions, plain_name
from stoker.data.readers.streams import BLOCK_BYTES, Source, open_seekable
from stoker.runtime.errors import InputError

ARROW_SUFFIXES = (".arrow", ".feather")

_BATCH_BYTES = 2**22
_MAX_BATCH_ROWS = 1024


def read_arrow_records(source: Source, read_options: ReadOptions, only: Collection[str] | None) -> Iterator[Record]:
    """Each row, as JSON Lines would give it. If the file has any of the columns in `only`, others are left out."""
    number = 0
    wanted = {plain_name(name) for name in only or ()}
    with _opened(source) as file:
        columns = [name for name in _schema(source, file).names if plain_name(name) in wanted] or None
        batches = _arrow_batches if source.suffix in ARROW_SUFFIXES else _parquet_batches
        for batch, share in batches(file, columns):
            unlike_json = [(column.name, convert) for column in batch.schema if (convert := _to_json(column.type))]
            for fields in batch.to_pylist():
                number += 1
                for name, convert in unlike_json:
                    if fields[name] is not None:
                        fields[name] = convert(fields[name])
                yield Record(fields, source.path, number, f"row {number}")
            read_options.advance(source.size * share)


def class_names(source: Source) -> dict[str, list[str]]:
    """For each column of class numbers, the names that the `datasets` library stored with it."""
    with _opened(source) as file:
        metadata = _schema(source, file).metadata or {}
    names = {}
    with suppress(KeyError, TypeError, AttributeError, ValueError, RecursionError):
        for column, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            while isinstance(feature, list) or "feature" in feature:  # A list of labels.
                feature = feature[0] if isinstance(feature, list) else feature["feature"]
            if feature.get("_type") == "ClassLabel":
                names[column] = [str(name) for name in feature["names"]]
    return names


def _to_json(kind: Any) -> Callable[[Any], Any] | None:
    """What turns a value of this Arrow type into the one that JSON would hold. None if it is that already."""
    from pyarrow import types

    if types.is_struct(kind):
        # A struct has every member that any row has, and fills those that this row lacks with null.
        members = {member.name: _to_json(member.type) for member in kind}
        return lambda struct: {key: _apply(members[key], value) for key, value in struct.items() if value is not None}
    if types.is_map(kind):
        item = _to_json(kind.item_type)
        return lambda pairs: {str(key): _apply(item, value) for key, value in pairs}
    if types.is_nested(kind) and hasattr(kind, "value_type"):
        item = _to_json(kind.value_type)
        return item and (lambda values: [_apply(item, value) for value in values])
    if types.is_timestamp(kind):  # Arrow's JSON reader makes a timestamp of "2024-05-01".
        return lambda moment: moment.isoformat().removesuffix("T00:00:00")
    if types.is_temporal(kind):
        return str
    if types.is_decimal(kind):
        return int if kind.scale <= 0 else float
    return json_in_cell if getattr(kind, "extension_name", None) == "arrow.json" else None


def _apply(convert: Callable[[Any], Any] | None, value: Any) -> Any:
    return value if convert is None or value is None else convert(value)


@contextmanager
def _opened(source: Source) -> Iterator[IO[bytes]]:
    import pyarrow

    with open_seekable(source) as file:
        try:
            yield file
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            kind = "Arrow" if source.suffix in ARROW_SUFFIXES else "Parquet"
            raise InputError(
                f"{source.path}: not readable as {kind} ({str(error).strip():.200}). Copy or download it again."
            ) from error


def _schema(source: Source, file: IO[bytes]) -> Any:
    from pyarrow import parquet

    return _open_arrow(file).schema if source.suffix in ARROW_SUFFIXES else parquet.ParquetFile(file).schema_arrow


def _open_arrow(file: IO[bytes]) -> Any:
    """`datasets` writes Arrow's stream format, and pandas and Polars its file format."""
    from pyarrow import ArrowInvalid, ipc

    with suppress(ArrowInvalid):
        return ipc.open_file(file)
    file.seek(0)
    return ipc.open_stream(file)


def _arrow_batches(file: IO[bytes], columns: list[str] | None) -> Iterator[tuple[Any, float]]:
    """Batches of rows, each with its share of the file."""
    size = file.seek(0, 2)
    reader = _open_arrow(file)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if hasattr(reader, "get_batch") else reader:
        batch.validate(full=True)  # Arrow trusts the offsets in a file, and a damaged one would crash it.
        chosen = batch.select(columns) if columns else batch
        for start in range(0, len(batch), _MAX_BATCH_ROWS):
            part = chosen.slice(start, _MAX_BATCH_ROWS)
            yield part, batch.nbytes / size * len(part) / len(batch)


def _parquet_batches(file: IO[bytes], columns: list[str] | None) -> Iterator[tuple[Any, float]]:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False)
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows = min(_MAX_BATCH_ROWS, _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1))
        for batch in table.iter_batches(max(rows, 1), [index], columns, use_threads=False):
            yield batch, len(batch) / max(table.metadata.num_rows, 1)
