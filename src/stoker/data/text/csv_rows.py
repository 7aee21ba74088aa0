"""Streams CSV and TSV as spreadsheets save them: any common delimiter, titles above the header, blank rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from stoker.data.text.fields import TEXT, Record, plain_name
from stoker.data.text.streams import MAX_RECORD_CHARACTERS, Reading, read_lines, too_long
from stoker.runtime.errors import InputError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # Unicode promises that this is never a character.
_SAMPLE_ROWS, _SAMPLE_CHARACTERS, _MAX_TITLE_ROWS = 60, 2**18, 20
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_SENTENCE_OR_NUMBER = re.compile(r".{41,}|(\S+\s+){4,}.*|.{6,}[.!?]|.*[。！？，\n].*|[-+]?\d[\d.,:/ -]*", re.DOTALL)

Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: Row
    quoted: bool = True


class _QuoteError(InputError):
    """A quote is where the CSV rules allow none."""

    stray = False
    """Whether text follows a closing quote, as opposed to a quote that is never closed."""


def read_csv_records(path: Path, reading: Reading, *, tabs: bool) -> Iterator[Record]:
    """Each row below the header. `tabs` says which delimiter to prefer."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARACTERS))
    layout = _find_layout(path, reading, "\t" if tabs else ",")
    if layout is None:
        return
    header_line, header = layout.header
    names = _field_names(header)
    spaced = all(cell.startswith(" ") for cell in header[1:])  # Typed by hand, as in "id, text".
    rows = _rows(path, read_lines(path, reading), layout, first=header_line, spaced=spaced and len(header) > 1)
    for line, cells in islice(rows, 1, None):
        if len(cells) != len(names) and (len(cells) < len(names) or any(map(str.strip, cells[len(names) :]))):
            raise InputError(
                f"{path}, line {line}: the header has {len(names)} cells and this row has {len(cells)}. "
                f"Mend the row; a cell that holds {layout.delimiter!r} or a line break needs double quotes around it."
            )
        if cells != header or len(header) == 1:  # Files joined with cat repeat their header.
            yield Record(dict(zip(names, cells, strict=False)), path, line)


def _field_names(header: list[str]) -> list[str]:
    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    counts = Counter(names)
    return [f"{name} (column {n})" if name and counts[name] > 1 else name for n, name in enumerate(names, 1)]


def _rows(path: Path, lines: Iterable[str], layout: _Layout, first: int = 1, spaced: bool = False) -> Iterator[Row]:
    """The rows that are not blank, from line `first` on."""
    start, size = first, 0

    def within_limit() -> Iterator[str]:
        nonlocal size
        for line in islice(lines, first - 1, None):
            size += len(line)
            if size > MAX_RECORD_CHARACTERS:
                raise too_long(f"{path}, line {start}")
            yield line

    quoting: Any = csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE
    reader = csv.reader(
        within_limit(), delimiter=layout.delimiter, quoting=quoting, strict=True, skipinitialspace=spaced
    )
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start, size = first + reader.line_num, 0
    except csv.Error as error:
        stray = "expected after" in str(error)
        cause = "text follows a closing quote" if stray else "a quote is never closed"
        refusal = _QuoteError(
            f'{path}, line {start}: {cause}. Put the whole cell in double quotes, and write a quote inside it as "".'
        )
        refusal.stray = stray
        raise refusal from error


def _find_layout(path: Path, reading: Reading, usual: str) -> _Layout | None:
    """None for a file with nothing in it."""
    quiet = Reading(reading.encoding)
    lines = _first_lines(path, quiet)
    if not "".join(lines).strip(_DELIMITERS + ' \n"'):
        return None
    declared = _DECLARED_DELIMITER.fullmatch(lines[0])
    delimiters = declared[1] if declared and declared[1] not in '"\n' else usual + _DELIMITERS
    if declared:
        lines[0] = "\n"
    wanted = plain_name(reading.text_field or TEXT)
    samples = {delimiter: _sample(lines, delimiter) for delimiter in (*delimiters, _NO_DELIMITER)}
    headers = _find_headers(samples, wanted)
    if not headers:
        raise InputError(
            f"{path}, line 1: found no header row with the names of the columns. Add one, or name the column with "
            "--text-field, or rename the file to .txt to read it as plain text."
        )

    def merit(delimiter: str) -> tuple[bool, bool, float]:
        line, header = headers[delimiter]
        fitting = [len(cells) == len(header) for start, cells in samples[delimiter] if start >= line]
        return wanted in map(plain_name, header), len(header) > 1, sum(fitting) / len(fitting)

    delimiter = max(headers, key=merit)
    if any(line < headers[delimiter][0] for line, _ in samples[delimiter]):
        reading.note(f"{path}: the header is on line {headers[delimiter][0]}, and the title above it was left out.")
    layout = _Layout(delimiter, headers[delimiter])
    return replace(layout, quoted=_uses_quotes(path, quiet, layout)) if "\t" in (delimiter, usual) else layout


def _first_lines(path: Path, reading: Reading) -> list[str]:
    lines, size = [], 0
    for line in read_lines(path, reading):
        lines.append(line[:_SAMPLE_CHARACTERS])
        size += len(line)
        if size > _SAMPLE_CHARACTERS:
            break
    return lines


def _sample(lines: list[str], delimiter: str) -> list[Row]:
    """The first rows, read leniently: the sample may end inside a cell, and the delimiter is only a guess."""
    reader, start = csv.reader(lines, delimiter=delimiter), 1
    rows: list[Row] = []
    for cells in reader:
        if any(map(str.strip, cells)):
            rows.append((start, cells))
        if len(rows) == _SAMPLE_ROWS:
            break
        start = reader.line_num + 1
    return rows


def _find_header(rows: list[Row], wanted: str) -> Row | None:
    """The row that names the wanted column, or else the first one that is as full as the table and reads as names."""
    filled = Counter(_filled(cells) for _, cells in rows)
    needed = min(2, max(filled, key=lambda count: (filled[count], count), default=0))
    full = next((row for row in rows if _filled(row[1]) >= needed or _lacks_only_first(row[1])), None)
    header = None if not full or any(_SENTENCE_OR_NUMBER.fullmatch(cell.strip()) for cell in full[1]) else full
    named = next((row for row in rows[:_MAX_TITLE_ROWS] if wanted in map(plain_name, row[1])), None)
    if named and header and header[0] < named[0] and len(header[1]) == len(named[1]) > 1 and _is_terse(header[1]):
        return header  # The wanted name is only a value in a later row.
    return named or header


def _find_headers(samples: dict[str, list[Row]], wanted: str) -> dict[str, Row]:
    """The header under each delimiter that gives a plausible one."""
    headers = {delimiter: row for delimiter, rows in samples.items() if (row := _find_header(rows, wanted))}
    # A single column has no delimiter, so commas in it are text.
    headers = {
        delimiter: row for delimiter, row in headers.items() if (len(row[1]) == 1) == (delimiter == _NO_DELIMITER)
    }
    widths = [{len(cells) for _, cells in rows[1:]} for rows in samples.values() if len(rows) > 3]
    is_table = any(len(found) == 1 and found != {1} for found in widths)
    if _NO_DELIMITER in headers:
        [name] = headers[_NO_DELIMITER][1]
        if plain_name(name) != wanted and (is_table or set(name) & set(_DELIMITERS)):
            del headers[_NO_DELIMITER]
    return headers


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _lacks_only_first(cells: list[str]) -> bool:
    """pandas leaves the name of its first column empty."""
    return _filled(cells[1:]) == len(cells) - 1 > 0


def _is_terse(cells: list[str]) -> bool:
    return all(cell.strip().isidentifier() for cell in cells)


def _uses_quotes(path: Path, reading: Reading, layout: _Layout) -> bool:
    """Spreadsheets quote TSV cells, and most programs don't. Only the whole file can tell which wrote it."""
    try:
        for _ in _rows(path, read_lines(path, reading), layout, first=layout.header[0]):
            pass
    except _QuoteError as error:
        return not error.stray
    return True
