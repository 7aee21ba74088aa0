"""Logs with one line per step, in step order: JSON Lines and CSV."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from stoker.run.writers.base import Event, LogWriter, Row, rows_by_step, unused_path
from stoker.runtime.files import PathLike, atomic_file, rename, without_nan

BLOCK_BYTES = 1024


class TableWriter(LogWriter):
    """Keeps a file at one line per step by rewriting its end.

    The file is only ever read backwards, as far as the step in question, so a long log costs no more than a short one.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._file: BinaryIO | None = None
        self._rows_start = 0

    def write_events(self, events: Iterable[Event]) -> None:
        rows = rows_by_step(events)
        if not rows:
            return
        self._make_room_for(rows.values())
        offset, written, foreign = self._read_tail(min(rows))
        for step, row in rows.items():
            written.setdefault(step, {}).update(row)
        self._replace_tail(offset, foreign + b"".join(self._encode(step, written[step]) for step in sorted(written)))

    def rewind(self, step: int) -> None:
        if self.path.exists():
            offset, _, foreign = self._read_tail(step + 1)
            self._replace_tail(offset, foreign)

    def rows_from(self, step: int) -> list[tuple[int, Row]]:
        """The rows of `step` and later ones, in order."""
        return sorted(self._read_tail(step)[1].items()) if self.path.exists() else []

    def set_aside(self) -> None:
        self.close()
        if self.path.exists() and self.path.stat().st_size:
            rename(self.path, unused_path(self.path.parent, f"{self.path.stem}.earlier-{{}}{self.path.suffix}"))

    def flush(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _encode(self, step: int, row: Row) -> bytes:
        raise NotImplementedError

    def _decode(self, line: bytes) -> tuple[int, Row]:
        raise NotImplementedError

    def _make_room_for(self, rows: Iterable[Row]) -> None:
        """Prepare the file for tags that it has not held before."""

    def _read_header(self, file: BinaryIO) -> None:
        """Note what stands before the first row."""

    def _open(self) -> BinaryIO:
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
            self._file = self.path.open("r+b", buffering=0)
            self._read_header(self._file)
        return self._file

    def _read_tail(self, first_step: int) -> tuple[int, dict[int, Row], bytes]:
        """Where the rows from `first_step` on begin, those rows, and any lines among them that are not ours."""
        rows: dict[int, Row] = {}
        foreign = b""
        file = self._open()
        for offset, line in lines_backwards(file, self._rows_start):
            # A kill leaves a line without its end, and a power cut can leave zeros.
            if not line.endswith(b"\n") or b"\0" in line:
                continue
            try:
                step, row = self._decode(line)
            except (ValueError, LookupError, TypeError, AttributeError, csv.Error):
                foreign = line + foreign
                continue
            if step < first_step:
                return offset + len(line), rows, foreign
            rows[step] = row | rows.get(step, {})
        return self._rows_start, rows, foreign

    def _replace_tail(self, offset: int, content: bytes) -> None:
        file = self._open()
        file.seek(offset)
        # Writing before cutting means that no moment exists at which a finished row is missing.
        while content:
            content = content[file.write(content) :]
        file.truncate()


class JsonlWriter(TableWriter):
    """One JSON object per step: `step` and every tag. A value that is not finite is written as null."""

    def _encode(self, step: int, row: Row) -> bytes:
        return json.dumps({"step": step, **without_nan(row)}).encode() + b"\n"

    def _decode(self, line: bytes) -> tuple[int, Row]:
        row = json.loads(line)
        return int(row.pop("step")), row


class CsvWriter(TableWriter):
    """One row per step and one column per tag. Earlier rows get an empty cell for a tag that appears late."""

    _columns: list[str]

    def write_events(self, events: Iterable[Event]) -> None:
        super().write_events((column_name(tag), value, step) for tag, value, step in events)

    def _encode(self, step: int, row: Row) -> bytes:
        return csv_line([step, *(row.get(column) for column in self._columns)])

    def _decode(self, line: bytes) -> tuple[int, Row]:
        step, *cells = next(csv.reader([line.decode()]))
        return int(step), {name: parse_number(cell) for name, cell in zip(self._columns, cells, strict=False) if cell}

    def _read_header(self, file: BinaryIO) -> None:
        header = file.readline()
        header = header if header.endswith(b"\n") else b""
        self._columns = next(csv.reader([header.decode("utf-8-sig", "replace")]), [])[1:]
        self._rows_start = len(header)

    def _make_room_for(self, rows: Iterable[Row]) -> None:
        self._open()
        added = list(dict.fromkeys(tag for row in rows for tag in row if tag not in self._columns))
        if not added:
            return
        self.close()
        with atomic_file(self.path) as temporary, temporary.open("wb") as wider, self.path.open("rb") as old:
            wider.write(csv_line(["step", *self._columns, *added]))
            old.seek(self._rows_start)
            wider.writelines(line.rstrip(b"\r\n") + b"," * len(added) + b"\n" for line in old if line.endswith(b"\n"))


def lines_backwards(file: BinaryIO, start: int) -> Iterator[tuple[int, bytes]]:
    """Each line after offset `start`, with its own offset, last line first."""
    position = file.seek(0, os.SEEK_END)
    unread = b""
    while unread or position > start:
        cut = unread.rfind(b"\n", 0, -1) + 1
        if cut or position == start:
            yield position + cut, unread[cut:]
            unread = unread[:cut]
        else:
            size = min(BLOCK_BYTES, position - start)
            position = file.seek(position - size)
            unread = file.read(size) + unread


def column_name(tag: str) -> str:
    """A tag as a heading that stays on one line, and that a spreadsheet does not take for a formula."""
    name = " ".join(str(tag).split())
    return "'" + name if name.startswith(("=", "+", "-", "@")) else name


def csv_line(cells: Iterable[object]) -> bytes:
    """One CSV record, quoted where needed."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue().encode()


def parse_number(cell: str) -> float:
    """The number in a cell; a whole number stays an int, so that it is written back as it was."""
    return int(cell) if cell.lstrip("-").isdigit() else float(cell)
