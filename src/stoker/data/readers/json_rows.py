"""Streams JSON Lines and JSON arrays. The content decides which it is, since extensions are often wrong.

The standard library parses each row. ijson is not used, because it refuses the NaN that Python writes, turns half of
a character into "?", and knows no line numbers.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any

from stoker.data.readers.fields import Record
from stoker.data.readers.read_options import TEXT, ReadOptions
from stoker.data.readers.streams import MAX_RECORD_CHARACTERS, Source, read_row_text, too_long
from stoker.runtime.errors import InputError

MAX_NESTING = 100

_TOO_DEEP = f"JSON is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
_ROW_LISTS = ("data", "rows", "records", "examples")
_NOT_SPACE = re.compile("[^ \t\n\ufeff]")  # Files joined with cat keep their byte-order marks.
_NEXT_ITEM = re.compile("[^ \t\n,:]")
_NEXT_ROW = re.compile(r"\n(?=[^\s}\]])")  # The lines of a row that spans several are indented.
_LONGEST_LITERAL = 32
_CONTAINERS = frozenset([dict, list])
_decode = json.JSONDecoder().raw_decode


class _InvalidJsonError(InputError):
    """One value is at fault, and the next line may be valid."""


def read_json_records(source: Source, read_options: ReadOptions) -> Iterator[Record]:
    """Each object or string of a file that holds a run of them, arrays of them, or one object around an array."""
    for value, line, item in _values(source, read_options):
        is_bare = isinstance(value, str)
        fields = {read_options.text_field or TEXT: value} if is_bare else value
        record = Record(fields, source.path, line, f"line {line} (item {item})" if item else None, is_bare)
        if not isinstance(fields, dict):
            problem = f"{value!r:.60} is not an object or a string. Mend or remove the row."
            read_options.bad_row(InputError(f"{record.place}: {problem}"))
        elif not _CONTAINERS.isdisjoint(map(type, fields.values())) and _is_too_deep(fields):
            read_options.bad_row(InputError(f"{record.place}: {_TOO_DEEP}"))
        else:
            yield record


def json_in_cell(text: str) -> Any:
    """The value that a table's cell spells as JSON, or else the text itself. Nesting beyond the limit is refused."""
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise InputError(_TOO_DEEP) from error
    except ValueError:
        return text
    if isinstance(value, dict | list) and _is_too_deep(value):
        raise InputError(_TOO_DEEP)
    return value


def _values(source: Source, read_options: ReadOptions) -> Iterator[tuple[Any, int, int | None]]:
    """Each row with its line, and its number if it is in an array."""
    text = _JsonText(source, read_options)
    if wrapped := _wrapped_list(source, read_options.quietly()):
        read_options.report.note(f"Rows: the list {wrapped!r} in", source.name)
        yield from next(rows for key, rows in text.members() if key == wrapped)
        return
    while start := text.seek(_NOT_SPACE):
        if start == "[":
            yield from text.items()
            continue
        line = text.line
        try:
            yield text.take(), line, None
        except _InvalidJsonError as error:
            read_options.bad_row(error)
            text.seek(_NEXT_ROW)


def _wrapped_list(source: Source, read_options: ReadOptions) -> str | None:
    """The key of the rows, if the file is one object like {"version": 2, "data": [...]} and no record itself."""
    text = _JsonText(source, read_options)
    if text.seek(_NOT_SPACE) != "{":
        return None
    lists = []
    has_prose = False
    try:
        for key, value in text.members():
            if read_options.wants_any([key]):
                return None
            has_prose |= isinstance(value, str) and " " in value
            first = next(value, [None])[0] if isinstance(value, Iterator) else None
            if isinstance(first, dict | str if key in _ROW_LISTS else dict):
                lists.append(key)
    except _InvalidJsonError:
        return None  # Reading it as a record will name the fault.
    if text.seek(_NOT_SPACE):
        return None
    lists = [key for key in lists if key in _ROW_LISTS] or ([] if has_prose else lists)
    if len(lists) > 1:
        raise InputError(f"{source.path} holds several lists of rows: {lists}. Save each as a file of its own.")
    return lists[0] if lists else None


class _JsonText:
    """A buffer over a file's text, from which `json` parses one value at a time."""

    def __init__(self, source: Source, read_options: ReadOptions) -> None:
        self.line = 1
        self._path = source.path
        self._blocks = read_row_text(source, read_options)
        self._buffer = ""
        self._at = 0

    def seek(self, pattern: re.Pattern[str]) -> str:
        """Move to the next character that matches, and return it. Empty at the end of the file."""
        while not (found := pattern.search(self._buffer, self._at)):
            self._move_to(max(self._at, len(self._buffer) - 1))
            if not self._read_more():
                self._move_to(len(self._buffer))
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self) -> Any:
        """Parse the value that starts here."""
        while True:
            try:
                value, end = _decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos >= len(self._buffer) - _LONGEST_LITERAL
                if not (is_cut and self._read_more()):
                    near = self._buffer[max(self._at, error.pos - 25) : error.pos + 15]
                    raise self._invalid(f"{error.msg.lower().removesuffix(' at')} near {near!r}") from error
            except RecursionError as error:
                raise _InvalidJsonError(f"{self._path}, line {self.line}: {_TOO_DEEP}") from error
            except ValueError as error:
                raise self._invalid("a number has too many digits") from error
            else:
                # A number that the buffer's end cuts in two would pass for a whole one.
                if end < len(self._buffer) - _LONGEST_LITERAL or not self._read_more():
                    self._move_to(end)
                    return value

    def items(self) -> Iterator[tuple[Any, int, int]]:
        """Each item of the array that starts here, with its line and its number."""
        for number in self._until("]"):
            line = self.line
            yield self.take(), line, number

    def members(self) -> Iterator[tuple[str, Any]]:
        """Each key and value of the object that starts here. An array may be of any length, so it comes as `items`."""
        for _ in self._until("}"):
            key = str(self.take())
            value = self.items() if self.seek(_NEXT_ITEM) == "[" else self.take()
            yield key, value
            if isinstance(value, Iterator):
                deque(value, maxlen=0)  # Move past the items that the caller has left.

    def _until(self, closer: str) -> Iterator[int]:
        self.seek(_NOT_SPACE)
        self._at += 1
        for number in count(1):
            following = self.seek(_NEXT_ITEM)
            if following == closer:
                break
            if not following:
                raise self._invalid(f"the file ends before a closing {closer}, so it may be cut short")
            yield number
        self._at += 1

    def _invalid(self, cause: str) -> InputError:
        return _InvalidJsonError(f"{self._path}, line {self.line}: not valid JSON: {cause}. Mend or remove the row.")

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """At least double what is unparsed, so that a long record costs linear time."""
        parts = [self._buffer[self._at :]]
        size = unparsed = len(parts[0])
        if unparsed > MAX_RECORD_CHARACTERS:
            raise too_long(f"{self._path}, line {self.line}")
        for block in self._blocks:
            parts.append(block)
            size += len(block)
            if size > min(2 * unparsed, MAX_RECORD_CHARACTERS):
                break
        if size > unparsed:
            self._buffer, self._at = "".join(parts), 0
        return size > unparsed


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        members = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for children in members for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
