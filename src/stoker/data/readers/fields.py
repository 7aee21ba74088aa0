"""One row of a file, and finding the field in it that holds the text."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from stoker.data.readers.read_options import TEXT, ReadOptions, plain_name
from stoker.data.readers.streams import MAX_RECORD_CHARACTERS, too_long
from stoker.runtime.errors import InputError, did_you_mean

_ABOUT_THE_TEXT = re.compile(
    r"|unnamed: \d+|(.*[ _-])?(id|uuid|index|url|date|time|timestamp|source|lang|language|label|category|split|author)"
)
_ROWS_LOOKED_AT = 20
_NOT_WORDS = re.compile(r"[\W\d]+(e[-+]?\d+)?|\W*(nan|n/?a|inf(inity)?|null|none|true|false)\W*", re.IGNORECASE)


@dataclass(slots=True)
class Record:
    """One row, JSON value or line of plain text."""

    fields: dict[str, Any]
    path: Path
    line: int
    """Where it starts, counted from 1. In Parquet, the number of its row."""
    position: str | None = None
    """How to find it when the line alone would not do."""
    is_bare: bool = False
    """Whether it is a line of plain text or a JSON string, whose one field has no name of its own."""

    @property
    def place(self) -> str:
        """The file and the line, for a message."""
        return f"{self.path}, {self.position or f'line {self.line}'}"


def find_field(record: Record, name: str) -> str | None:
    """The key of the field called `name` in any letter case, or None. An exact match wins."""
    if name in record.fields:
        return name
    matches = [key for key in record.fields if plain_name(key) == plain_name(name)]
    if len(matches) > 1:
        raise InputError(f"{record.place}: {name!r} could be any of the fields {_listed(matches)}. Name one exactly.")
    return matches[0] if matches else None


def check_characters(record: Record, value: Any) -> None:
    """Refuse half of a surrogate pair, which JSON can spell but which is no character, and no tokenizer takes."""
    try:
        (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)).encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{record.place}: {error.object[error.start]!a} is half of a character, as when an emoji is cut in two. "
            "Remove it."
        ) from error


class TextField:
    """Reads the text of each record: the named field, else the one called text, else a file's only field of prose."""

    def __init__(self, read_options: ReadOptions, *, besides: Collection[str] = ()) -> None:
        """`besides` names fields that are known to hold something else."""
        self._read_options = read_options
        self._besides = {plain_name(other) for other in besides}
        self._first: Record | None = None
        self._key = TEXT
        self._is_inferred = False
        self._seen_ahead: str | None = None

    def looking_ahead(self, records: Iterable[Record]) -> Iterable[Record]:
        """The same records. Where bad rows are skipped, a file's first row may be one, so later ones are consulted."""
        return self._look_ahead(records) if self._read_options.skip_bad_rows else records

    def _look_ahead(self, records: Iterable[Record]) -> Iterator[Record]:
        for _, rows in groupby(records, lambda record: record.path):
            first = list(islice(rows, _ROWS_LOOKED_AT))
            self._seen_ahead = next(filter(None, (find_field(record, TEXT) for record in first)), None)
            yield from chain(first, rows)  # noqa: B031

    def read(self, record: Record) -> str | None:
        """The record's text, which is empty if the field is blank or null. None for a bad row that is skipped."""
        if self._first is None or (record.path is not self._first.path and record.path != self._first.path):
            self._first = record
            named = self._read_options.text_field or find_field(record, TEXT) or self._seen_ahead
            self._key = named or self._only_prose(record)
            self._is_inferred = not self._read_options.text_field and plain_name(self._key) != TEXT
            if self._is_inferred:
                self._read_options.report.note(f"Text: the field {self._key!r}; --text-field names another.")
            elif not record.is_bare:
                self._read_options.report.note(f"Text: the field {self._key!r}.")
        if self._is_inferred and find_field(record, TEXT):
            raise _lacks(self._first, TEXT)  # The choice was made from a faulty row.
        try:
            return _text_in(record, self._key)
        except InputError as error:
            self._read_options.bad_row(error)
        return None

    def _only_prose(self, record: Record) -> str:
        keys = [key for key in record.fields if plain_name(key) not in self._besides]
        prose = [key for key in keys if _could_be_prose(key, record.fields[key])] if len(keys) > 1 else keys
        if len(prose) == 1 and not self._read_options.legacy:
            # A title beside a list of paragraphs, or a system prompt beside its turns, is not plainly the text.
            lists = [key for key in keys if key not in prose and isinstance(record.fields[key], list)]
            length = _longest_string(record.fields[prose[0]])
            prose += [key for key in lists if _longest_string(record.fields[key]) > length]
        if len(prose) != 1:
            raise InputError(
                f"{record.place}: cannot tell which field holds the text. The fields are {_listed(record.fields)}. "
                "Name one with --text-field."
            )
        return prose[0]


def _text_in(record: Record, name: str) -> str:
    text = record.fields.get(name)
    if not isinstance(text, str):
        key = find_field(record, name)
        if key is None:
            raise _lacks(record, name)
        text = _as_text(record, key)
    if len(text) > MAX_RECORD_CHARACTERS:
        raise too_long(record.place)
    if not text.isascii():
        check_characters(record, text)
    return text


def _lacks(record: Record, name: str) -> InputError:
    return InputError(
        f"{record.place}: there is no field {name!r}; the fields are {_listed(record.fields)}."
        f"{did_you_mean(name, record.fields)} Mend the row, or name another with --text-field."
    )


def _could_be_prose(key: str, value: Any) -> bool:
    if _ABOUT_THE_TEXT.fullmatch(plain_name(key)):
        return False
    if isinstance(value, list):
        return all(isinstance(item, str) for item in value)
    return value is None or isinstance(value, bytes) or (isinstance(value, str) and not _NOT_WORDS.fullmatch(value))


def _longest_string(value: Any) -> int:
    if isinstance(value, dict | list):
        return max(map(_longest_string, value.values() if isinstance(value, dict) else value), default=0)
    return len(value) if isinstance(value, str | bytes) else 0


def _as_text(record: Record, key: str) -> str:
    value = record.fields[key]
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, bytes):  # Some Parquet writers don't mark their strings as such.
        try:
            return value.decode()
        except UnicodeDecodeError:
            pass
    raise InputError(
        f"{record.place}: the field {key!r} holds {value!r:.60}, which is not text. "
        f"Mend the row, or name another of {_listed(record.fields)} with --text-field."
    )


def _listed(keys: Iterable[str]) -> str:
    names = [f"{key!r:.60}" for key in keys]
    return ", ".join([*names[:40], "..."] if len(names) > 40 else names) or "(none)"
