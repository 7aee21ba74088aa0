"""Reads passages with their keywords, and splits them for validation."""

import ast
import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from stoker.data.readers import (
    DataFile,
    ReadOptions,
    Record,
    TextField,
    check_characters,
    find_data,
    find_field,
    find_held_out,
    is_missing,
    read_records,
    shown_path,
    some_of,
)
from stoker.data.rows import SpellingCheck, SplitRows, check_length, hold_out, read_test_split, without_shared
from stoker.data.tokenizer import Tokenizer
from stoker.generation.keywords.matching import coverage, normalize, word_key
from stoker.runtime.errors import InputError, did_you_mean, naming
from stoker.tasks.keywords import KeywordsSettings
from stoker.tasks.keywords.extraction import extract_keywords

KEYWORD_FIELDS = ("keywords", "keyword", "concepts", "关键词", "关键字", "關鍵詞", "關鍵字")
VAL_FRACTION = 0.05
MOST_VAL_ROWS = 1000

# The commas of "1,000" and "4,5 kg" separate nothing, but that of "2019,2020" does.
_SEPARATOR = re.compile(r"[;，；、\n]|(?<!\d),|,(?!\d)|(?<=\d\d),(?=\d{4})")
# A list may be typed like a sentence, but the last stop of "U.S." belongs to it.
_FULL_STOP = re.compile(r"(?<=\w\w)\.$|。$")


@dataclass(frozen=True)
class KeywordRow:
    """A passage and the keywords to generate it from."""

    keywords: tuple[str, ...]
    text: str
    place: str = ""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(tuple(stored["keywords"]), stored["text"], stored["place"])

    @property
    def keyword_set(self) -> tuple[str, ...]:
        """Equal for the same keywords in any order and letter case."""
        return tuple(sorted(map(normalize, self.keywords)))


def read_split(
    settings: KeywordsSettings, read_options: ReadOptions, tokenizer: Tokenizer | None, *, is_checked: bool = True
) -> SplitRows[KeywordRow]:
    """A run's rows. Without --val-file or a validation split, some keyword sets are held out."""
    read_options = for_keywords(read_options, settings.keywords_field)
    files = find_data(settings.train_file, settings.val_file, read_options, own_val=settings.val_fraction != 0)
    read = partial(rows_in, read_options=read_options, keywords_field=settings.keywords_field)
    can_spell = tokenizer and (lambda character: not tokenizer.unknown_characters(character))
    train = read(files.train, check_text=SpellingCheck(can_spell) if can_spell and is_checked else None)
    test = read_test_split(partial(read, files.test), read_options) if files.test else []
    train = _apart(train, test, "test", read_options)
    if not files.val:
        return SplitRows(*split_rows(train, settings.val_fraction), test)
    if settings.val_fraction and not settings.val_file:
        read_options.report.note("--val-fraction has no effect, since the data has a validation split.")
    val = read(files.val)
    return SplitRows(_apart(train, val, "validation", read_options) if is_checked else train, val, test)


def read_rows(
    inputs: Sequence[str], read_options: ReadOptions | None = None, *, keywords_field: str | None = None
) -> list[KeywordRow]:
    """Read the passages to score a model on: the test split, else the validation split, else all."""
    read_options = for_keywords(read_options or ReadOptions(), keywords_field)
    return rows_in(find_held_out(inputs, read_options), read_options, keywords_field)


def for_keywords(read_options: ReadOptions, keywords_field: str | None) -> ReadOptions:
    """Return read options that know a table's header by its column of keywords too."""
    return replace(read_options, columns=[keywords_field] if keywords_field else KEYWORD_FIELDS)


def rows_in(
    files: Sequence[DataFile],
    read_options: ReadOptions,
    keywords_field: str | None,
    check_text: Callable[[str], None] | None = None,
) -> list[KeywordRow]:
    """Read every passage. Those that come without keywords get them extracted."""
    passages = TextField(read_options, besides=read_options.columns)
    rows = []
    fields: dict[str, None] = {}
    keywords_keys = set()
    for record in passages.looking_ahead(read_records(files, read_options)):
        fields.update(dict.fromkeys(record.fields))
        if (text := passages.read(record)) is None:
            continue
        if not text.strip():
            read_options.report.leave_out("rows with no text", record.place)
            continue
        try:
            keywords_keys.add(key := keywords_key(record, keywords_field))
            keywords = keywords_in(record, key)
            with naming(record.place):
                check_length(text)
                if check_text:
                    check_text(text + "".join(keywords))
            rows.append(KeywordRow(keywords, text.strip(), record.place))
        except InputError as error:
            read_options.bad_row(error)
    unused = (key for key in fields if key.strip().casefold() in read_options.columns and key not in keywords_keys)
    read_options.report.leave_out_fields(unused)
    source = some_of([shown_path(file.source.path) for file in files])
    if not rows:
        raise InputError(f'{source} holds no passage. Give rows like {{"keywords": ["cat"], "text": "A cat sleeps."}}.')
    if keywords_field and not any(row.keywords for row in rows):
        raise InputError(
            f"No row of {source} has keywords in a field {keywords_field!r}; the fields are {list(fields)}."
            f"{did_you_mean(keywords_field, fields)} Name another, or drop --keywords-field to have them extracted."
        )
    _check_coverage(rows, source, read_options)
    return _with_extracted_keywords(rows, source, read_options, has_other_fields=len(fields) > 1)


def keywords_key(record: Record, name: str | None = None) -> str | None:
    """Return the key of the record's field for keywords, if it has one."""
    return next(filter(None, (find_field(record, each) for each in ([name] if name else KEYWORD_FIELDS))), None)


def keywords_in(record: Record, key: str | None) -> tuple[str, ...]:
    """Return the keywords under a key. A cell such as #N/A holds none."""
    if key is None or is_missing(value := record.fields[key]):
        return ()
    check_characters(record, value)
    with naming(record.place):
        return split_keywords(value)


def split_keywords(value: object) -> tuple[str, ...]:
    """Return the distinct keywords of a list, or of a string with commas or semicolons between them."""
    if isinstance(value, str):
        check_length(value := value.strip())
        value = _spelt_list(value) or _SEPARATOR.split(_FULL_STOP.sub("", value.removeprefix("[]")))
    keywords: dict[str, str] = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, bool) or not isinstance(item, str | int | float | None):
            raise InputError(
                f'{item!r:.60} is not a keyword. Give a list like ["cat", "red door"], or "cat, red door".'
            )
        if item is not None and item == item and (keyword := " ".join(str(item).split())):  # NaN is a blank cell.
            keywords.setdefault(word_key(keyword), keyword)
    return tuple(keywords.values())


def by_keyword_set(rows: Iterable[KeywordRow]) -> dict[tuple[str, ...], list[KeywordRow]]:
    """Group the rows that have the same keywords, in any order and letter case."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.keyword_set].append(row)
    return dict(groups)


def split_rows(rows: Sequence[KeywordRow], val_fraction: float | None) -> tuple[list[KeywordRow], list[KeywordRow]]:
    """Return training and validation rows. No keyword set is on both sides, and the seed has no say."""
    wanted = min(VAL_FRACTION * len(rows), MOST_VAL_ROWS) if val_fraction is None else val_fraction * len(rows)
    train, val = hold_out(rows, (_digest(row.keyword_set) for row in rows), math.ceil(wanted), at_most=len(rows))
    if val_fraction and not val:
        raise InputError(
            "All rows have the same keywords, so none can be held out. Give --val-file or --val-fraction 0."
        )
    return train, val


def sample_sets(rows: Sequence[KeywordRow], most: int | None = None) -> list[list[KeywordRow]]:
    """Return the rows of each keyword set: all sets, or `most` of them spread evenly over the data."""
    groups = list(by_keyword_set(rows).values())
    if most is None or most >= len(groups):
        return groups
    return [groups[number * len(groups) // most] for number in range(most)]


def fingerprint(rows: Sequence[KeywordRow]) -> str:
    """Return a name for the rows' content, wherever their files are."""
    return _digest([(row.keywords, row.text) for row in rows])


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def _spelt_list(text: str) -> list[object]:
    """Return the items of a list that was written into a table's cell, as pandas and JSON write it."""
    if text.startswith("[") and text.endswith("]"):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            # NumPy leaves the commas out, and Python would then join the strings.
            return list(ast.literal_eval(re.sub(r"""(['"])\s+(['"])""", r"\1, \2", text)))
    return []


def _apart(train: list[KeywordRow], held: list[KeywordRow], name: str, read_options: ReadOptions) -> list[KeywordRow]:
    if not (sets := {row.keyword_set for row in held}):
        return train
    reason = f"training rows whose keywords are also in the {name} data"
    if kept := without_shared(train, lambda row: row.keyword_set in sets, reason, read_options):
        return kept
    read_options.report.note(f"The {name} data has every keyword set of training, so it says nothing about new ones.")
    return train


def _check_coverage(rows: Sequence[KeywordRow], source: str, read_options: ReadOptions) -> None:
    """Keywords may be topics that the passage never spells, but not single words that were read as one phrase."""
    sample = [row for row in rows[:: max(1, len(rows) // 100)] if row.keywords]
    texts = [row.text for row in sample]
    if (share := coverage([row.keywords for row in sample], texts)) >= 50:
        return
    are_single = all(len(row.keywords) == 1 for row in sample)
    if are_single and coverage([row.keywords[0].split() for row in sample], texts) >= 80:
        raise InputError(
            f"{sample[0].place}: the keywords were read as {list(sample[0].keywords)}, one phrase that the passage "
            "lacks, and so were those of most rows. Put commas between keywords."
        )
    read_options.report.note(f"About {share:.0f}% of the keywords in {source} appear in their passages.")


def _with_extracted_keywords(
    rows: list[KeywordRow], source: str, read_options: ReadOptions, has_other_fields: bool
) -> list[KeywordRow]:
    lacking = sum(not row.keywords for row in rows)
    if not lacking:
        return rows
    found = extract_keywords([row.text for row in rows])
    hint = " If a field holds them, name it with --keywords-field." if has_other_fields and lacking == len(rows) else ""
    read_options.report.note(f"Extracted keywords for {lacking:,} of the {len(rows):,} passages in {source}.{hint}")
    return [row if row.keywords else replace(row, keywords=own) for row, own in zip(rows, found, strict=True)]
