"""Streams JSON Lines and JSON arrays. The content decides which it is, since extensions are often wrong."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from stoker.data.readers.fields import Record
from stoker.data.readers.read_options import TEXT, ReadOptions, plain_name
from stoker.data.readers.streams import MAX_RECORD_CHARACTERS, Source, read_row_text, too_long
from stoker.runtime.errors import InputError

MAX_NESTING = 100

_ROW_LISTS = ("data", "rows", "records", "examples")
_SPACE = re.compile("[ \t\n\ufeff]*")  # Files joined with cat keep their byte-order marks.
_NEXT_ROW = re.compile(r"\n(?=[^\s}\]])")  # The lines of a row that spans several are indented.
_LONGEST_LITERAL = len("-Infinity") + len(r"\ud83d\ude00")
_CONTAINERS = frozenset([dict, list])
_DECODER = json.JSONDecoder()


class _BadRowError(InputError):
    """A row is at fault, and the next may be sound."""


def read_json_records(source: Source, read_options: ReadOptions) -> Iterator[Record]:
    """Each object or string of a file that holds a run of them, arrays of them, or one object around an array."""
    scanner = _Scanner(source, read_options)
    if not read_options.legacy and (wrapped := _wrapped_list(source, read_options.quietly())):
        read_options.report.note(f"Rows: the list {wrapped!r} in", source.name)
        for key in scanner.members():
            if key == wrapped:
                yield from _array(scanner, read_options)
                return
            scanner.pass_value()
    while start := scanner.peek():
        if start == "[":
            yield from _array(scanner, read_options)
            continue
        try:
            yield scanner.record()
        except _BadRowError as error:
            read_options.bad_row(error)
            scanner.pass_line()


def _array(scanner: "_Scanner", read_options: ReadOptions) -> Iterator[Record]:
    for number in scanner.items():
        try:
            yield scanner.record(number)
        except _BadRowError as error:
            scanner.pass_value()  # Fails again where the syntax is broken, since the next item cannot be found then.
            read_options.bad_row(error)


def _wrapped_list(source: Source, read_options: ReadOptions) -> str | None:
    """The key of the rows, if the file is one object like {"version": 2, "data": [...]} and no record itself."""
    scanner = _Scanner(source, read_options)
    if scanner.peek() != "{":
        return None
    lists = []
    has_prose = False
    try:
        for key in scanner.members():
            if plain_name(key) in read_options.wanted:
                return None
            value = scanner.pass_value()
            has_prose |= isinstance(value, str) and " " in value
            if isinstance(value, list) and value and isinstance(value[0], dict | str if key in _ROW_LISTS else dict):
                lists.append(key)
    except _BadRowError:
        return None  # Reading it as a record will name the fault.
    if scanner.peek():
        return None
    lists = [key for key in lists if key in _ROW_LISTS] or ([] if has_prose else lists)
    if len(lists) > 1:
        raise InputError(f"{source.path} holds several lists of rows: {lists}. Save each as a file of its own.")
    return lists[0] if lists else None


class _Scanner:
    """Parses one value at a time from a window that slides over the text."""

    def __init__(self, source: Source, read_options: ReadOptions) -> None:
        self._path = source.path
        self._blocks = read_row_text(source, read_options)
        self._text_field = read_options.text_field or TEXT
        self._window = ""
        self._at = 0
        self._line = 1

    def peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            space = _SPACE.match(self._window, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._window) or not self._widen():
                return self._window[self._at : self._at + 1]

    def items(self, closer: str = "]") -> Iterator[int]:
        """Stop before each item of the array that starts here, for the caller to take it."""
        self._at += 1
        for number in count(1):
            if self.peek() == closer:
                break
            if not self.peek():
                raise self._invalid("the file ends inside a list, so it may be cut short")
            yield number
            if self.peek() == ",":
                self._at += 1
            elif self.peek() not in (closer, ""):
                raise self._invalid(f"expecting a comma after item {number}")
        self._at += 1

    def members(self) -> Iterator[str]:
        """Stop before each value of the object that starts here."""
        self.peek()
        for _ in self.items("}"):
            key = self.pass_value()
            if not isinstance(key, str) or self.peek() != ":":
                raise self._invalid("expecting a name and a colon")
            self._at += 1
            self.peek()
            yield key

    def pass_value(self) -> Any:
        """Move past a value and return it. Of an array, which may be of any length, only the first item is kept."""
        if self.peek() != "[":
            return self._take()
        first: list[Any] = []
        for _ in self.items():
            item = self._take()
            first = first or [item]
        return first

    def pass_line(self) -> None:
        """Move to the next line on which a row can start."""
        while not (found := _NEXT_ROW.search(self._window, self._at)):
            self._move_to(max(self._at, len(self._window) - 1))
            if not self._widen():
                self._move_to(len(self._window))
                return
        self._move_to(found.end())

    def record(self, item: int | None = None) -> Record:
        """The value that starts here, which may be the `item`th of an array."""
        position = f"line {self._line} (item {item})" if item else None
        record = Record({}, self._path, self._line, position)
        value, end = self._parse(record)
        if not isinstance(value, dict | str):
            raise _BadRowError(f"{record.place}: {value!r:.60} is not an object or a string. Mend or remove the row.")
        record.fields = value if isinstance(value, dict) else {self._text_field: value}
        record.is_bare = isinstance(value, str)
        if not _CONTAINERS.isdisjoint(map(type, record.fields.values())) and _is_too_deep(record.fields):
            raise _too_deep(record)
        self._move_to(end)
        return record

    def _take(self) -> Any:
        if len(self._window) - self._at < _LONGEST_LITERAL:
            self._widen()  # A number that the window cuts in two would pass for a whole one.
        value, end = self._parse(Record({}, self._path, self._line))
        self._move_to(end)
        return value

    def _invalid(self, cause: str, place: str | None = None) -> InputError:
        place = place or f"{self._path}, line {self._line}"
        return _BadRowError(f"{place}: not valid JSON: {cause}. Mend or remove the row.")

    def _parse(self, record: Record) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos >= len(self._window) - _LONGEST_LITERAL
                if ran_out and len(self._window) - self._at > MAX_RECORD_CHARACTERS:
                    raise too_long(record.place) from error
                if not (ran_out and self._widen()):
                    raise self._invalid(self._describe(error), record.place) from error
            except RecursionError as error:
                raise _too_deep(record) from error
            except ValueError as error:
                raise self._invalid("a number has too many digits", record.place) from error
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
        unparsed = len(self._window) - self._at
        added = 0
        wanted = max(1, min(unparsed, MAX_RECORD_CHARACTERS + 1 - unparsed))
        parts = [self._window[self._at :]]
        for block in self._blocks:
            parts.append(block)
            added += len(block)
            if added >= wanted:
                break
        if added:
            self._window = "".join(parts)
            self._at = 0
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
    return _BadRowError(
        f"{record.place}: the record is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
    )
