"""Writes a stream of predictions as Parquet, in flat memory."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import feather, parquet

from stoker.exporting.destination import new_files
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike

_ROWS_AT_ONCE = 4096


def write_parquet(rows: Iterable[Mapping[str, Any]], target: PathLike) -> None:
    """A column's type is known only when all rows have been seen, so they wait on the disk until then."""
    path = Path(target).expanduser()
    if path.suffix.lower() != ".parquet":
        raise InputError(f"--output writes a FILE.parquet, not {path}. For CSV, leave it out and redirect with >.")
    stream = iter(rows)
    with new_files(path) as temporary:
        parts: list[Path] = []
        types = defaultdict(list)
        while chunk := list(islice(stream, _ROWS_AT_ONCE)):
            names = dict.fromkeys(name for row in chunk for name in row)
            table = pa.table({name: _column(name, [row.get(name) for row in chunk]) for name in names})
            parts.append(temporary / f"{len(parts)}.arrow")
            feather.write_feather(table, parts[-1], compression="uncompressed")
            for column in table.schema:
                types[column.name].append(column.type)
        schema = pa.schema({name: _common_type(found) for name, found in types.items()})
        count = 0
        with parquet.ParquetWriter(temporary / path.name, schema, use_dictionary=False) as writer:
            for part in parts:
                table = feather.read_table(part, memory_map=False)
                writer.write_table(pa.table([_converted(table, column) for column in schema], schema))
                count += len(table)
                part.unlink()
    console.say(f"Wrote {console.counted(count, 'row')} to {path}.")


def _column(name: str, values: list[Any]) -> pa.Array:
    """Values of several kinds become text, and so do objects, whose keys may vary."""
    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError):
        return _as_text(values)
    if name == "prediction" and array.type == pa.list_(pa.float64()):
        return array.cast(pa.list_(pa.float32()))
    return _as_text(values) if "struct" in str(array.type) else array


def _common_type(types: list[pa.DataType]) -> pa.DataType:
    try:
        return pa.unify_schemas([pa.schema({"": each}) for each in types], promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()


def _converted(table: pa.Table, column: pa.Field) -> Any:
    if column.name not in table.column_names:
        return pa.nulls(len(table), column.type)
    values = table[column.name]
    if column.type == pa.string() != values.type:
        return _as_text(values.to_pylist())
    return values.cast(column.type, safe=False)


def _as_text(values: list[Any]) -> pa.Array:
    texts = [
        each if isinstance(each, str | None) else json.dumps(each, ensure_ascii=False, default=str) for each in values
    ]
    return pa.array(texts, pa.string())
