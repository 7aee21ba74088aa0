"""One row of a file, and finding the field in it that holds the text."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.data.text.streams import MAX_RECORD_CHARACTERS, too_long
from stoker.runtime.errors import InputError, did_you_mean

TEXT = "text"

_ABOUT_THE_TEXT = re.compile(
    r"|unnamed: \d+|(.*[ _-])?(id|uuid|index|url|date|time|timestamp|source|lang|language|label|category|split|author)"
)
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

    @property
    def place(self) -> str:
        """The file and the line, for a message."""
        return f"{self.path}, {self.position or f'line {self.line}'}"


def plain_name(name: str) -> str:
    """A field's name without the differences that people don't mean."""
    return name.strip().casefold()


def find_field(record: Record, name: str) -> str | None:
    """The key of the field called `name` in any letter case, or None. An exact match wins."""
    if name in record.fields:
        return name
    matches = [key for key in record.fields if plain_name(key) == plain_name(name)]
    if len(matches) > 1:
        raise InputError(f"{record.place}: {name!r} could be any of the fields {_listed(matches)}. Name one exactly.")
    return matches[0] if matches else None


class TextField:
    """Reads the text of each record: the named field, else the one called text, else a file's only field of prose."""

    def __init__(self, name: str | None = None, *, besides: Collection[str] = ()) -> None:
        """`besides` names fields that are known to hold something else."""
        self._name, self._besides = name, {plain_name(other) for other in besides}
        self._first: Record | None = None
        self.key = name or TEXT
        """The field in use for the latest file."""

    def read(self, record: Record) -> str:
        """The record's text, which is empty if the field is blank or null."""
        if self._first is None or (record.path is not self._first.path and record.path != self._first.path):
            self._first, self.key = record, self._name or find_field(record, TEXT) or self._only_prose(record)
        if self._name is None and plain_name(self.key) != TEXT and find_field(record, TEXT):
            raise _lacks(self._first, TEXT)  # The choice was made from a faulty row.
        key = find_field(record, self.key)
        if key is None:
            raise _lacks(record, self.key)
        text = _as_text(record, key)
        if len(text) > MAX_RECORD_CHARACTERS:
            raise too_long(record.place)
        return text

    def _only_prose(self, record: Record) -> str:
        keys = [key for key in record.fields if plain_name(key) not in self._besides]
        prose = [key for key in keys if _could_be_prose(key, record.fields[key])] if len(keys) > 1 else keys
        if len(prose) != 1:
            raise InputError(
                f"{record.place}: cannot tell which field holds the text. The fields are {_listed(record.fields)}. "
                "Name one with --text-field."
            )
        return prose[0]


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
    return ", ".join(names[:40]) + ", ..." * (len(names) > 40) if names else "(none)"
