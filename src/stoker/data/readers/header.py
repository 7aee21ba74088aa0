"""Turns rows of cells into records: finds the header below any title, and holds each row to it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from stoker.data.readers.fields import Record
from stoker.data.readers.read_options import ReadOptions, plain_name
from stoker.runtime.errors import InputError

SAMPLE_ROWS = 60

Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""

_MAX_TITLE_ROWS = 20
_EXAMPLE_HEADERS = {
    "--text-field": "text",
    "--prompt-field": "question,answer",
    "--label-field": "path,label",
    "--query-field": "query,document",
}
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")
_SENTENCE = re.compile(r".{41,}|(\S+\s+){4,}.*|.{6,}[.!?]|.*[。！？，\n].*", re.DOTALL)
# Nothing but its name tells the header of a single column from its first row.
_TEXT_COLUMNS = re.compile(
    r"(\w+_)?(text|content|body|sentence|review|comment|document|article|passage|paragraph|message|tweet|post|line"
    r"|story|poem|lyric|quote|title|headline|description|summary|abstract|prompt|question|caption|name|word|data)s?"
    r"|文本|内容|正文|句子|评论"
)


def find_header(rows: Sequence[Row], read_options: ReadOptions) -> Row | None:
    """The row that names the columns. No row is passed over on the way to it that could be a row of the table."""
    filled = Counter(_filled(cells) for _, cells in rows)
    needed = min(2, max(filled, key=lambda count: (filled[count], count), default=0))
    full = next((row for row in rows if _filled(row[1]) >= needed or _lacks_only_first(row[1])), None)
    first = full if full and _reads_as_names(full[1]) else None
    for number, (line, cells) in enumerate(rows[:_MAX_TITLE_ROWS]):
        if read_options.wants_any(cells):
            if _is_data(cells, rows[number + 1 :], read_options):
                return first if first and first[0] < line else None
            if all(_is_title(above, cells) for _, above in rows[:number]):
                return line, cells
            break
    if first and len(first[1]) == 1 and not _TEXT_COLUMNS.fullmatch(plain_name(first[1][0])):
        return None
    return first


def no_header(path: Path, rows: Sequence[Row], read_options: ReadOptions) -> InputError:
    """The refusal of a table in which `find_header` finds none."""
    line, cells = rows[0]
    flag = read_options.column_flag
    example = _EXAMPLE_HEADERS[flag].replace(",", "<tab>" if "\t" in cells[0] else ",")
    return InputError(
        f"{path}, line {line}: found no header row with the names of the columns; the first row is {cells!r:.100}. "
        f"Add one above it, such as: {example}."
        + read_options.advice(f"If that row is the header, name one of its columns with {flag}.")
    )


def records_below(
    header: Row, rows: Iterable[Row], path: Path, read_options: ReadOptions, remedy: str = ""
) -> Iterator[Record]:
    """The rows that follow the header, which may be among them."""
    header_line, header_cells = header
    names = _field_names(header_cells)
    for line, cells in rows:
        if line <= header_line or (cells == header_cells and len(cells) > 1):  # Files joined with cat repeat it.
            continue
        if len(cells) != len(names) and (len(cells) < len(names) or any(map(str.strip, cells[len(names) :]))):
            problem = f"the header has {len(names)} cells and this row has {len(cells)}"
            read_options.bad_row(InputError(f"{path}, line {line}: {problem}. Mend the row{remedy}."))
        else:
            yield Record(dict(zip(names, cells, strict=False)), path, line)


def note_title(header: Row, rows: Sequence[Row], path: Path, read_options: ReadOptions) -> None:
    """Say so if anything stands above the header."""
    if rows[0][0] < header[0]:
        read_options.report.note("Left out the title above the header in", str(path))


def _is_data(cells: list[str], below: Sequence[Row], read_options: ReadOptions) -> bool:
    """Whether a row that has a wanted name shows that this is only a value: it is numbered, or the value recurs."""
    if read_options.named or len(cells) == 1:
        return False
    named = {place for place, cell in enumerate(cells) if plain_name(cell) in read_options.wanted}
    others = [row for _, row in below if len(row) == len(cells) and row != cells]
    recurs = any(all(row[place] == cells[place] for place in named) for row in others)
    is_worded = any(" " in cell.strip() for cell in cells)
    return bool(_NUMBER.fullmatch(cells[0].strip())) or (recurs and is_worded)


def _is_title(cells: list[str], header: list[str]) -> bool:
    """Whether a row above `header` shows by its shape that it is no part of the table."""
    if _filled(cells) < min(2, len(header)) and not _lacks_only_first(cells):
        return True
    if not _reads_as_names(header, sentences=True):
        return False
    if len(cells) == 1 or _width(cells) != _width(header):
        return len(header) > 1 or not _TEXT_COLUMNS.fullmatch(plain_name(cells[0]))
    is_sentence_with_commas = all(cell.startswith(" ") for cell in cells[1:]) and not header[-1].startswith(" ")
    is_labelled_value = cells[0].rstrip().endswith(":") or bool(_NUMBER.fullmatch(cells[-1].strip()))
    return is_sentence_with_commas or (is_labelled_value and _reads_as_names(header))


def _reads_as_names(cells: list[str], *, sentences: bool = False) -> bool:
    stripped = [cell.strip() for cell in cells]
    if sentences:  # A survey's questions are names too, and years may be. A row's number is none.
        return not _NUMBER.fullmatch(stripped[0])
    return not any(_NUMBER.fullmatch(cell) or _SENTENCE.fullmatch(cell) for cell in stripped)


def _field_names(header: list[str]) -> list[str]:
    names = [cell.strip() for cell in header[: _width(header)]]
    counts = Counter(names)
    return [f"{name} (column {n})" if name and counts[name] > 1 else name for n, name in enumerate(names, 1)]


def _width(cells: list[str]) -> int:
    return max(number for number, cell in enumerate(cells, 1) if cell.strip())


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _lacks_only_first(cells: list[str]) -> bool:
    """pandas leaves the name of its first column empty."""
    return _filled(cells[1:]) == len(cells) - 1 > 0
