"""One row of a file, which of its fields could be content, and which holds the text."""

import json
import math
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from stoker.data.readers.read_options import IN_MEMORY, TEXT, ReadOptions, plain_name, quoted, shown_path
from stoker.data.readers.streams import MAX_RECORD_CHARACTERS, too_long
from stoker.runtime.errors import InputError, did_you_mean

_PEEKED_ROWS = 200
_PEEKED_CHARACTERS = 2**20

_MISSING = re.compile(
    r"#(N/[ABD]|NV|Н/Д|¿?(NAME|NOM|NOME|NOMBRE|NAAM|ИМЯ)\?)|Err:5\d\d"
    r"|#¡?(NULL|REF|RIF|BEZUG|VERW|ССЫЛКА|VALUE|VALEUR|VALORE?|WERT|WAARDE|ЗНАЧ|DIV/0|NUM|ZAHL|SPILL|CALC|ERROR)!"
    r"|[Nn]/[Aa]|nan|NaN|NaT|<NA>|null|NULL|\\N"
)
_METADATA_NAME = re.compile(
    r"|unnamed: \d+|(.*[ _.-])?(id|uuid|idx|index|url|link|path|file|filename|date|time|timestamp|at|lang|language"
    r"|label|label_text|category|categories|topic|tag|split|author|name|title|licen[cs]e|meta|metadata)s?"
)
_CONTENT_NAME = re.compile(r"(.*[ _.-])?(context|passage|choices|options|schema|evidence)")
_TIMESTAMP = re.compile(r"(?=.*\b(19|20)\d\d\b)(?=.*\d:\d\d).{,50}")
_IDEOGRAPHS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# Where a script has no spaces, two characters count as a word.
_WORD = re.compile(rf"[{_IDEOGRAPHS}]{{1,2}}|(?<!\S)[^\s{_IDEOGRAPHS}]*?[^\W\d_{_IDEOGRAPHS}][^\s{_IDEOGRAPHS}]*")
_NOT_WORDS = re.compile(r"[\W\d]+(e[-+]?\d+)?|\W*(nan|n/?a|inf(inity)?|null|none|true|false)\W*", re.IGNORECASE)
_PHRASE_WORDS = 4
_SENTENCE_WORDS = 8
_PARAGRAPH_WORDS = 40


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
        path = str(self.path)
        if IN_MEMORY in path:
            return f"{shown_path(path)}, row {self.line}"
        return f"{path}, {self.position or f'line {self.line}'}"


class DoubtfulCell(str):
    """The stored value of a workbook's cell that may be shown otherwise. That matters only if it is used."""

    __slots__ = ("problem",)
    problem: str


def find_field(record: Record, name: str) -> str | None:
    """The key of the field called `name` in any letter case, or None. An exact match wins."""
    if name in record.fields:
        return name
    matches = [key for key in record.fields if plain_name(key) == plain_name(name)]
    if len(matches) > 1:
        raise InputError(f"{record.place}: {name!r} could be any of the fields {quoted(matches)}. Name one exactly.")
    return matches[0] if matches else None


def is_missing(value: object) -> bool:
    """Whether this is null, NaN, or how a spreadsheet, pandas or a database spells an error or a value it lacks."""
    if isinstance(value, str):
        return len(value) < 16 and bool(_MISSING.fullmatch(value.strip()))
    return value is None or (isinstance(value, float) and math.isnan(value))


def check_characters(record: Record, value: Any) -> None:
    """Refuse a value, or a list of them, that is about to be used and is not the text that its author saw.

    That is a doubtful cell, or half of a surrogate pair, which JSON can spell but no tokenizer takes.
    """
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, DoubtfulCell):
            raise InputError(f"{record.place}: {item.problem}")
        try:
            (item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, default=repr)).encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{record.place}: {error.object[error.start]!a} is half of a character, as when an emoji is cut in "
                "two. Remove it."
            ) from error


def peek_rows(records: Iterable[Record]) -> tuple[list[Record], Iterator[Record]]:
    """The first rows, to judge the fields by, and an iterator over all of the rows."""
    rest = iter(records)
    first: list[Record] = []
    size = 0
    for record in rest:
        first.append(record)
        size += sum(map(len, strings_in(record.fields)))
        if len(first) == _PEEKED_ROWS or size > _PEEKED_CHARACTERS:
            break
    return first, chain(first, rest)


def content_fields(sample: Sequence[Record]) -> list[str]:
    """The fields of these rows that hold prose, as opposed to ids, numbers, dates, addresses, titles or categories."""
    columns: dict[str, list[str]] = {}
    for record in sample:
        for key, value in record.fields.items():
            longest = max(strings_in(value), key=len, default="")[:1000].strip()
            columns.setdefault(key, []).extend([longest] if longest and not is_missing(longest) else [])
    return [key for key, texts in columns.items() if texts and _is_prose(plain_name(key), texts)]


def _is_prose(name: str, texts: Sequence[str]) -> bool:
    if _CONTENT_NAME.fullmatch(name):
        return True
    lengths = [0 if _is_name_or_timestamp(text) else len(_WORD.findall(text)) for text in texts]
    if _METADATA_NAME.fullmatch(name):
        return 2 * sum(length >= _PARAGRAPH_WORDS for length in lengths) > len(texts)
    # The names of categories may have several words too, but they recur.
    fewest = _SENTENCE_WORDS if 2 * len(set(texts)) <= len(texts) else _PHRASE_WORDS
    prose = sum(
        length >= fewest or (length > 1 and text[-1] in ".?!。？！" and not text.istitle())
        for text, length in zip(texts, lengths, strict=True)
    )
    return 5 * prose >= len(texts)


def _is_name_or_timestamp(text: str) -> bool:
    """As "California Department of Public Health" and "Tuesday, March 5, 2024 at 3:00 PM", which are no sentences."""
    if len(text) > 80 or text[-1] in ".?!":
        return False
    words = [word for word in text.split() if len(word) > 3 and word.isalpha()]
    return (len(words) > 1 and all(map(str.istitle, words))) or bool(_TIMESTAMP.fullmatch(text))


def strings_in(value: Any) -> Iterator[str]:
    """Every text in a value, at any depth."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
    elif isinstance(value, str):
        yield value
    elif isinstance(value, bytes):  # Some Parquet writers don't mark their strings as such.
        with suppress(UnicodeDecodeError):
            yield value.decode()


def join_texts(parts: Sequence[str]) -> str:
    """Several fields of a row as one text."""
    return parts[0] if len(parts) == 1 else "\n\n".join(part for part in parts if part.strip())


class TextField:
    """Reads the text of each record: the fields that the user names, or else the only one that could be it.

    Every other field is named in the report as left out.
    """

    def __init__(self, read_options: ReadOptions, *, besides: Collection[str] = ()) -> None:
        """`besides` names fields that the task uses for something else."""
        self._read_options = read_options
        self._besides = {plain_name(other) for other in besides}
        self._first: Record | None = None
        self._keys = [TEXT]
        self._seen: set[str] = set()

    def looking_ahead(self, records: Iterable[Record]) -> Iterator[Record]:
        """The same records. The field is then chosen by the first rows of each file, and not by one alone."""
        for _, of_file in groupby(records, lambda record: record.path):
            sample, rows = peek_rows(of_file)
            self.choose(sample)
            yield from rows

    def choose(self, sample: Sequence[Record]) -> list[str]:
        """Settle which fields hold the text in the file that begins with these rows."""
        if not sample:
            return []
        self._first = sample[0]
        keys = list(dict.fromkeys(key for record in sample for key in record.fields))
        self._seen = set(keys)
        keys = [key for key in keys if plain_name(key) not in self._besides]
        if named := self._read_options.text_field:
            is_one = plain_name(named) in map(plain_name, keys)
            self._keys = [named] if is_one else [name.strip() for name in named.split(",")]
        else:
            self._keys = [self._only_text(sample, keys)]
        if not self._first.is_bare:
            advice = "" if named or plain_name(self._keys[0]) == TEXT else "; --text-field names another"
            self._read_options.report.note(
                f"Text: the field{'s' * (len(self._keys) > 1)} {quoted(self._keys)}{advice}."
            )
        self._leave_out(keys)
        return self._keys

    def read(self, record: Record) -> str | None:
        """The record's text, which is empty if it is blank or missing. None for a bad row that is skipped."""
        parts = self.read_parts(record)
        return None if parts is None else join_texts(parts)

    def read_parts(self, record: Record) -> tuple[str, ...] | None:
        """The same, with the text of each field by itself."""
        if self._first is None or (record.path is not self._first.path and record.path != self._first.path):
            self.choose([record])
        elif not self._seen.issuperset(record.fields):
            self._meet_new_fields(self._first, record)
        try:
            return tuple(_text_in(record, key) for key in self._keys)
        except InputError as error:
            self._read_options.bad_row(error)
        return None

    def _only_text(self, sample: Sequence[Record], keys: list[str]) -> str:
        if len(keys) == 1 and (len(sample[0].fields) == 1 or not _METADATA_NAME.fullmatch(plain_name(keys[0]))):
            return keys[0]
        called_text = next(filter(None, (find_field(record, TEXT) for record in sample)), None)
        # A row that lacks the text is a bad row, and no sign of what the other fields hold.
        rows = [record for record in sample if not called_text or find_field(record, TEXT)]
        found = [key for key in content_fields(rows) if key in keys and plain_name(key) != TEXT]
        if called_text:
            found.insert(0, called_text)
        else:  # With no name to go by, short texts count too, and titles if there is nothing else.
            found = [key for key in keys if key in found or _has_short_texts(key, sample)]
            found = found or [key for key in keys if plain_name(key) in ("name", "title")]
        if len(found) != 1:
            raise _ambiguous(sample[0], found, keys)
        return found[0]

    def _meet_new_fields(self, first: Record, record: Record) -> None:
        new = [key for key in record.fields if key not in self._seen and plain_name(key) not in self._besides]
        self._seen.update(record.fields)
        chosen = self._keys[0]
        if not self._read_options.text_field:
            if plain_name(chosen) != TEXT and find_field(record, TEXT):
                raise _lacks(first, TEXT)
            rivals = [key for key in content_fields([record]) if key in new and plain_name(key) != plain_name(chosen)]
            if rivals and find_field(record, chosen):
                raise _ambiguous(record, [chosen, *rivals], record.fields)
        self._leave_out(new)

    def _leave_out(self, keys: Iterable[str]) -> None:
        used = set(map(plain_name, self._keys))
        self._read_options.report.leave_out_fields(key for key in keys if plain_name(key) not in used)


def _has_short_texts(key: str, sample: Sequence[Record]) -> bool:
    """Whether a field holds words that are too few for prose, and vary too much for categories."""
    if _METADATA_NAME.fullmatch(plain_name(key)) or plain_name(key) == "source":
        return False
    values = [record.fields[key] for record in sample if not isinstance(record.fields.get(key, {}), dict)]
    texts = [text for text in strings_in(values) if text.strip() and not _NOT_WORDS.fullmatch(text)]
    return 2 * len(set(texts)) > len(texts)


def _text_in(record: Record, name: str) -> str:
    text = record.fields.get(name)
    if type(text) is not str:
        key = find_field(record, name)
        if key is None:
            raise _lacks(record, name)
        text = _as_text(record, key)
    if len(text) > MAX_RECORD_CHARACTERS:
        raise too_long(record.place)
    if not text.isascii():
        check_characters(record, text)
    return "" if len(text) < 16 and not record.is_bare and is_missing(text) else text


def _as_text(record: Record, key: str) -> str:
    value = record.fields[key]
    if isinstance(value, str):
        check_characters(record, value)
        return value
    if is_missing(value):
        return ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    raise InputError(
        f"{record.place}: the field {key!r} holds {value!r:.60}, which is not text. "
        f"Mend the row, or name another of {quoted(record.fields)} with --text-field."
    )


def _ambiguous(record: Record, candidates: Sequence[str], keys: Iterable[str]) -> InputError:
    if not candidates:
        return InputError(f"{record.place}: none of the fields {quoted(keys)} looks like text. Give --text-field.")
    return InputError(
        f"{record.place}: the fields {quoted(candidates)} could each hold the text. Name one with --text-field, or "
        f"several to read together, as in --text-field {shlex.quote(','.join(candidates[:2]))}."
    )


def _lacks(record: Record, name: str) -> InputError:
    return InputError(
        f"{record.place}: there is no field {name!r}; the fields are {quoted(record.fields)}."
        f"{did_you_mean(name, record.fields)} Mend the row, or name another with --text-field."
    )
