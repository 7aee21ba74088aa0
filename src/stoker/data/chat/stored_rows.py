"""A run's own copy of its rows, with which it resumes and is inspected when the files have gone."""

import gzip
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from stoker.data.chat.messages import Conversation, Preference, Row, sides
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import atomic_file

FORMAT_VERSION = 1


class SplitRows(NamedTuple):
    train: list[Row]
    val: list[Row]


def write_rows(rows: SplitRows, path: Path) -> None:
    """A line for the version, then one for each row."""
    with atomic_file(path) as temporary, gzip.open(temporary, "wt", compresslevel=1, encoding="ascii") as file:
        print(json.dumps({"format_version": FORMAT_VERSION}), file=file)
        for part, members in rows._asdict().items():
            for row in members:
                conversations = [{"messages": side.messages, "tools": side.tools} for side in sides(row)]
                print(json.dumps({"part": part, "place": row.place, "sides": conversations}, default=str), file=file)


def read_rows(path: Path) -> SplitRows:
    rows = SplitRows([], [])
    try:
        with gzip.open(path, "rt", encoding="ascii") as file:
            check_format_version(json.loads(file.readline()).get("format_version"), FORMAT_VERSION, path)
            for stored in map(json.loads, file):
                getattr(rows, stored["part"]).append(_row(stored))
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"Cannot read the run's rows in {path} ({error}). Give the data files again.") from error
    return rows


def _row(stored: dict[str, Any]) -> Row:
    first, *others = (
        Conversation(tuple(side["messages"]), tuple(side["tools"]), stored["place"]) for side in stored["sides"]
    )
    return Preference(first, *others) if others else first
