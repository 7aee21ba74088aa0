"""Streams CSV and TSV as spreadsheets save them: any common delimiter, titles above the header, blank rows."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from stoker.data.readers.fields import Record
from stoker.data.readers.header import SAMPLE_ROWS, Row, find_header, no_header, note_title, records_below
from stoker.data.readers.read_options import ReadOptions
from stoker.data.readers.streams import MAX_RECORD_CHARACTERS, Source, marked_encoding, read_head, read_lines, too_long
from stoker.runtime.errors import InputError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # Unicode promises that this is never a character.
_SAMPLE_CHARACTERS = 2**18
_DECLARED_DELIMITER = re.compile(r'"?sep=([^"\n])"?\s*', re.IGNORECASE)


class _QuoteError(InputError):
    """A quote is where the CSV rules allow none."""


class _StrayQuoteError(_QuoteError):
    """Text follows a closing quote."""


def read_csv_records(source: Source, read_options: ReadOptions, usual: str) -> Iterator[Record]:
    """Each row below the header. `usual` is the delimiter that the file's name promises."""
    lines = _first_lines(source, read_options.quietly())
    if not "".join(lines).strip(_DELIMITERS + ' \n"'):
        return
    delimiters = usual + _DELIMITERS
    if declared := _DECLARED_DELIMITER.fullmatch(lines[0]):
        delimiters = declared[1]
        lines[0] = "\n"
    samples = {delimiter: _sample(lines, delimiter) for delimiter in (*delimiters, _NO_DELIMITER)}
    if not samples[_NO_DELIMITER]:
        return
    delimiter, header = _find_table(source.path, samples, read_options)
    note_title(header, samples[delimiter], source.path, read_options)
    dialect: dict[str, Any] = {"delimiter": delimiter}
    # As typed by hand, in "id, text".
    dialect["skipinitialspace"] = len(header[1]) > 1 and all(cell.startswith(" ") for cell in header[1][1:])
    if "\t" in (delimiter, usual) and not _uses_quotes(source, read_options.quietly(), header, dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    rows = _rows(source.path, read_lines(source, read_options), header[0], dialect, read_options.bad_row)
    remedy = f"; a cell that holds {delimiter!r} or a line break needs double quotes around it"
    yield from records_below(header, rows, source.path, read_options, remedy)


def is_saved_sheet(source: Source, read_options: ReadOptions) -> bool:
    """Whether a text file is a table with tabs, as Excel's "Unicode Text" and "Tab delimited" are."""
    head = read_head(source)
    if source.suffix != ".txt" or b"\t" not in head:
        return False
    rows = _sample(_first_lines(source, read_options.quietly()), "\t")
    header = find_header(rows, read_options)
    if header is None or len(header[1]) < 2 or any(len(cells) != len(header[1]) for _, cells in rows[1:-1]):
        return False
    return marked_encoding(head) == "utf-16-le" or read_options.wants_any(header[1])


def _first_lines(source: Source, read_options: ReadOptions) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARACTERS))
    lines = []
    size = 0
    for line in read_lines(source, read_options):
        lines.append(line[:_SAMPLE_CHARACTERS])
        size += len(line)
        if size > _SAMPLE_CHARACTERS:
            break
    return lines


def _sample(lines: list[str], delimiter: str) -> list[Row]:
    """The first rows, read leniently: the sample may end inside a cell, and the delimiter may be the wrong one."""
    rows = _rows(Path(), lines, 1, {"delimiter": delimiter, "strict": False}, _refuse)
    return list(islice(rows, SAMPLE_ROWS))


def _find_table(path: Path, samples: dict[str, list[Row]], read_options: ReadOptions) -> tuple[str, Row]:
    """The delimiter under which there is a header that the rows fit.

    Each is tried, since the libraries that detect dialects are misled by titles and by prose.
    """
    merits = {}
    for delimiter, rows in samples.items():
        header = find_header(rows, read_options)
        # A single column has no delimiter, so commas in it are text.
        if header and (len(header[1]) == 1) == (delimiter == _NO_DELIMITER):
            fitting = [len(cells) == len(header[1]) for line, cells in rows if line >= header[0]]
            is_named = read_options.wants_any(header[1])
            if is_named or delimiter != _NO_DELIMITER or not set(header[1][0]) & set(_DELIMITERS):
                merits[delimiter] = (is_named, len(header[1]) > 1, sum(fitting) / len(fitting), sum(fitting)), header
    if not merits:
        raise no_header(path, samples[_NO_DELIMITER], read_options)
    best = max(merits, key=lambda delimiter: merits[delimiter][0])
    return best, merits[best][1]


def _rows(
    path: Path, lines: Iterable[str], first: int, dialect: dict[str, Any], on_error: Callable[[InputError], None]
) -> Iterator[Row]:
    """The rows that are not blank, from line `first` on."""
    start = first
    size = 0

    def within_limit() -> Iterator[str]:
        nonlocal size
        for line in islice(lines, first - 1, None):
            size += len(line)
            if size > MAX_RECORD_CHARACTERS:
                raise too_long(f"{path}, line {start}")
            yield line

    dialect = {"strict": True, **dialect}
    reader = csv.reader(within_limit(), **dialect)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            remedy = 'Put the whole cell in double quotes, and write a quote inside it as "".'
            if "expected after" not in str(error):
                raise _QuoteError(f"{path}, line {start}: a quote is never closed. {remedy}") from error
            stray = _StrayQuoteError(f"{path}, line {start}: text follows a closing quote. {remedy}")
            if first + reader.line_num - start > 1:  # Skipping it would lose the rows that it has swallowed.
                raise stray from error
            on_error(stray)
        else:
            if any(map(str.strip, cells)):
                yield start, cells
        start = first + reader.line_num
        size = 0


def _uses_quotes(source: Source, read_options: ReadOptions, header: Row, dialect: dict[str, Any]) -> bool:
    """Spreadsheets quote TSV cells, and most programs don't. Only the whole file can tell which wrote it."""

    def rows(**options: Any) -> Iterator[Row]:
        return _rows(source.path, read_lines(source, read_options), header[0], dialect | options, _refuse)

    joined = None
    with suppress(_QuoteError):
        try:
            for line, cells in rows():
                if joined is None and any("\n" in cell for cell in cells):
                    joined = line
        except _StrayQuoteError:
            return False
        if joined is None:
            return True
    lines_fit = all(len(cells) == len(header[1]) for _, cells in rows(quoting=csv.QUOTE_NONE))
    if lines_fit and joined:
        raise InputError(
            f"{source.path}, line {joined}: a quote opens here and closes on a later line, so these lines are either "
            "one row, or several with quotes in their text. Save the table as CSV or JSON Lines, which leave no doubt."
        )
    return not lines_fit


def _refuse(error: InputError) -> None:
    raise error
