"""Streams JSON Lines and JSON arrays. The content decides which it is, since extensions are often wrong."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.data.text.fields import TEXT, Record
from stoker.data.text.streams import MAX_RECORD_CHARACTERS, Reading, read_text, too_long
from stoker.runtime.errors import InputError

MAX_NESTING = 100

_SPACE = re.compile("[ \t\n\ufeff]*")  # Files joined with cat keep their byte-order marks.
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_LONGEST_LITERAL = len("-Infinity") + len(r"\ud83d\ude00")
_DECODER = json.JSONDecoder()


def read_json_records(path: Path, reading: Reading) -> Iterator[Record]:
    """Each object or string of a file that holds a run of them, or arrays of them."""
    scanner = _Scanner(path, read_text(path, reading), reading.text_field or TEXT)
    while start := scanner.peek():
        if start == "[":
            yield from _array(scanner)
        else:
            yield scanner.record()


def _array(scanner: "_Scanner") -> Iterator[Record]:
    scanner.skip()
    number = 0
    while scanner.peek() != "]":
        if not scanner.peek():
            raise scanner.invalid("the file ends inside an array, so it may be cut short")
        number += 1
        yield scanner.record(number)
        if scanner.peek() == ",":
            scanner.skip()
        elif scanner.peek() not in ("]", ""):
            raise scanner.invalid(f"expecting a comma after item {number}")
    scanner.skip()


class _Scanner:
    """Parses one value at a time from a window that slides over the text."""

    def __init__(self, path: Path, blocks: Iterator[str], text_field: str) -> None:
        self._path, self._blocks, self._text_field = path, blocks, text_field
        self._window, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            space = _SPACE.match(self._window, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._window) or not self._widen():
                return self._window[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def record(self, item: int | None = None) -> Record:
        """The value that starts here, which may be the `item`th of an array."""
        position = f"line {self._line} (item {item})" if item else None
        record = Record({}, self._path, self._line, position)
        value, end = self._parse(record)
        if not isinstance(value, dict | str):
            raise InputError(f"{record.place}: {value!r:.60} is not an object or a string. Mend or remove the row.")
        record.fields = value if isinstance(value, dict) else {self._text_field: value}
        if end - self._at > 2 * MAX_NESTING and _is_too_deep(record.fields):
            raise _too_deep(record)
        if _SURROGATE.search(self._window, self._at, end):
            _check_characters(record)
        self._move_to(end)
        return record

    def invalid(self, cause: str, place: str | None = None) -> InputError:
        place = place or f"{self._path}, line {self._line}"
        return InputError(f"{place}: not valid JSON: {cause}. Mend or remove the row.")

    def _parse(self, record: Record) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos >= len(self._window) - _LONGEST_LITERAL
                if ran_out and len(self._window) - self._at > MAX_RECORD_CHARACTERS:
                    raise too_long(record.place) from error
                if not (ran_out and self._widen()):
                    raise self.invalid(self._describe(error), record.place) from error
            except RecursionError as error:
                raise _too_deep(record) from error
            except ValueError as error:
                raise self.invalid("a number has too many digits", record.place) from error
            else:
                if end - self._at > MAX_RECORD_CHARACTERS:
                    raise too_long(record.place)
                return value, end

    def _describe(self, error: json.JSONDecodeError) -> str:
        before = self._window[self._at : error.pos].rstrip()
        cause = error.msg.lower().removesuffix(" at").removesuffix(" starting")
        if self._window[error.pos : error.pos + 1] == "\n":
            cause = "the line ends inside a string"
        near = self._window[max(self._at, error.pos - 25) : error.pos + 15]
        later = before.count("\n")
        return f"{cause}{f' in line {self._line + later},' if later else ''} near {near!r}"

    def _move_to(self, position: int) -> None:
        self._line += self._window.count("\n", self._at, position)
        self._at = position

    def _widen(self) -> bool:
        """Read at least as much again as is unparsed, so that a long record costs linear time."""
        unparsed, added = len(self._window) - self._at, 0
        wanted = max(1, min(unparsed, MAX_RECORD_CHARACTERS + 1 - unparsed))
        parts = [self._window[self._at :]]
        for block in self._blocks:
            parts.append(block)
            added += len(block)
            if added >= wanted:
                break
        if added:
            self._window, self._at = "".join(parts), 0
        return added > 0


def _is_too_deep(fields: dict[str, Any]) -> bool:
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        members = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for children in members for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def _too_deep(record: Record) -> InputError:
    return InputError(
        f"{record.place}: the record is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
    )


def _check_characters(record: Record) -> None:
    """JSON can spell half of a surrogate pair, which is no character and which no tokenizer takes."""
    try:
        json.dumps(record.fields, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{record.place}: {error.object[error.start]!a} is half of a character, as when an emoji is cut in two. "
            "Remove it."
        ) from error
