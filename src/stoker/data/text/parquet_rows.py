"""Streams the rows of a Parquet file."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from stoker.data.text.fields import TEXT, Record, plain_name
from stoker.data.text.streams import BLOCK_BYTES, Reading, open_bytes
from stoker.runtime.errors import InputError

_BATCH_BYTES, _MAX_BATCH_ROWS = 2**22, 1024


def read_parquet_records(path: Path, reading: Reading, *, text_only: bool) -> Iterator[Record]:
    """Each row. With `text_only`, the other columns stay on disk when the text column is known by name."""
    import pyarrow

    with ExitStack() as stack:
        stream, raw = stack.enter_context(open_bytes(path))
        if stream is not raw:  # Parquet is read from its end, and a compressed stream seeks by starting over.
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, unpacked)
            stream = unpacked
        number = 0
        try:
            for number, fields in enumerate(_rows(stream, reading, path.stat().st_size, text_only), 1):
                yield Record(fields, path, number, f"row {number}")
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            place = f"{path}, after row {number}" if number else path
            raise InputError(
                f"{place}: not readable as Parquet ({str(error).strip():.200}). Copy or download it again."
            ) from error


def _rows(stream: IO[bytes], reading: Reading, size: int, text_only: bool) -> Iterator[dict[str, Any]]:
    from pyarrow import parquet

    table = parquet.ParquetFile(stream, buffer_size=BLOCK_BYTES, pre_buffer=False)
    wanted = [name for name in table.schema_arrow.names if plain_name(name) == plain_name(reading.text_field or TEXT)]
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows = min(_MAX_BATCH_ROWS, _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1))
        columns = wanted if text_only and wanted else None
        for batch in table.iter_batches(max(rows, 1), [index], columns, use_threads=False):
            yield from batch.to_pylist()
            reading.advance(size * len(batch) / max(table.metadata.num_rows, 1))
