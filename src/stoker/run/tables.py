"""Tables of rows that a task keeps in its run, such as its worst answers. The report draws whichever it finds."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import read_json, write_json

TABLES_FILE = "tables.json"
TABLES_FORMAT = 1
MOST_ROWS = 50
LONGEST_CELL = 2000
# Scripts without spaces are compared letter by letter, and others word by word.
_PIECE = re.compile(r"[^\W\u0e00-\u0eff\u2e80-\u9fff]+|\s+|.")


class Piece(NamedTuple):
    """Part of a cell. `change` is "same", "added" to the expected text, or "missing" from what was given for it."""

    text: str
    change: str = "same"


@dataclass(frozen=True)
class Table:
    """Rows for a person to read, the most telling first. A cell is text, a number, a list of texts, or None."""

    title: str
    rows: Sequence[Mapping[str, Any]]
    note: str = ""
    """How to read it, in a few words."""
    compared: Sequence[str] = ()
    """The column with the expected text, then those that are compared with it. Differences are marked."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def pieces(self, row: Mapping[str, Any], column: str) -> list[Piece]:
        """The expected cell shows what the last compared one lacks, and the others what they add to it."""
        text = _cell_text(row.get(column))
        if column not in self.compared:
            return [Piece(text)]
        if column == self.compared[0]:
            return differences(text, _cell_text(row.get(self.compared[-1])), "missing")
        return differences(text, _cell_text(row.get(self.compared[0])), "added")


def differences(text: str, other: str, change: str) -> list[Piece]:
    """A text in pieces, of which those that `other` lacks have this change."""
    own = _PIECE.findall(text)
    steps = SequenceMatcher(None, own, _PIECE.findall(other), autojunk=False).get_opcodes()
    return [
        Piece("".join(own[start:stop]), "same" if kind == "equal" else change)
        for kind, start, stop, _, _ in steps
        if stop > start
    ]


def store_tables(run: Path, tables: Sequence[Table]) -> None:
    """Keep the first rows of each table in a run, in place of any table of the same title. Call it on rank 0."""
    if not tables:
        return
    by_title = {table.title: table for table in (*read_tables(run), *tables)}
    stored = [
        vars(table) | {"rows": [{name: _cut(cell) for name, cell in row.items()} for row in table.rows[:MOST_ROWS]]}
        for table in by_title.values()
        if table.rows
    ]
    write_json(run / TABLES_FILE, {"format_version": TABLES_FORMAT, "tables": stored})


def read_tables(run: Path) -> list[Table]:
    path = run / TABLES_FILE
    if not path.exists():
        return []
    stored = read_json(path)
    check_format_version(stored.get("format_version"), TABLES_FORMAT, path)
    try:
        return [Table(**table | {"rows": list(map(dict, table["rows"]))}) for table in stored["tables"]]
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Delete it to draw the rest.") from error


def _cut(cell: Any) -> Any:
    if isinstance(cell, list | tuple):
        return list(map(_cut, cell))
    return f"{cell[:LONGEST_CELL]} ..." if isinstance(cell, str) and len(cell) > LONGEST_CELL + 4 else cell


def _cell_text(cell: Any) -> str:
    if isinstance(cell, list | tuple):
        return "\n".join(map(_cell_text, cell))
    if isinstance(cell, float):
        return f"{cell:.3g}" if abs(cell) < 100 else f"{cell:,.0f}"
    return "" if cell is None else cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
