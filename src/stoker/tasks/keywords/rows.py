"""Reads passages with their keywords, and splits them for validation."""

import ast
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from stoker.data.readers import (
    DataFile,
    ReadOptions,
    Record,
    TextField,
    check_characters,
    find_field,
    find_held_out,
    read_records,
    some_of,
)
from stoker.generation.keywords.matching import coverage, normalize
from stoker.runtime import console
from stoker.runtime.errors import InputError, did_you_mean, naming
from stoker.tasks.keywords.extraction import extract_keywords
from stoker.tasks.keywords.word_rules import CURRENT, WordRules

KEYWORD_FIELDS = ("keywords", "keyword", "concepts", "关键词", "关键字", "關鍵詞", "關鍵字")
VAL_FRACTION, MOST_VAL_ROWS = 0.05, 1000

# A list may be typed like a sentence, but the last stop of "U.S." belongs to it.
_FULL_STOP = re.compile(r"(?<=\w\w)\.$|。$")


@dataclass(frozen=True)
class KeywordRow:
    """A passage and the keywords to write it from."""

    keywords: tuple[str, ...]
    text: str
    place: str = ""


def read_rows(
    inputs: Sequence[str], read_options: ReadOptions | None = None, *, keywords_field: str | None = None
) -> list[KeywordRow]:
    """Read the passages to score a model on: the test split, else the validation split, else all."""
    read_options = for_keywords(read_options or ReadOptions(), keywords_field)
    return rows_in(find_held_out(inputs, read_options), read_options, keywords_field)


def for_keywords(read_options: ReadOptions, keywords_field: str | None) -> ReadOptions:
    """Return a reading that knows a table's header by its column of keywords too."""
    return replace(read_options, columns=[keywords_field] if keywords_field else KEYWORD_FIELDS)


def rows_in(
    files: Sequence[DataFile], read_options: ReadOptions, keywords_field: str | None, rules: WordRules = CURRENT
) -> list[KeywordRow]:
    """Read every passage. Those that come without keywords get them extracted."""
    passages = TextField(read_options, besides=read_options.columns)
    rows, blank, fields = [], [], dict[str, None]()
    for record in passages.looking_ahead(read_records(files, read_options)):
        fields.update(dict.fromkeys(record.fields))
        if (text := passages.read(record)) is None:
            continue
        if not text.strip():
            blank.append(record.place)
            continue
        try:
            keywords = keywords_of(record, keywords_field, rules) or ()
            check_characters(record, "".join(keywords))
            rows.append(KeywordRow(keywords, text.strip(), record.place))
        except InputError as error:
            read_options.bad_row(error)
    source = some_of([file.source.path for file in files])
    if not rows:
        raise InputError(f'{source} holds no passage. Give rows like {{"keywords": ["cat"], "text": "A cat sleeps."}}.')
    if keywords_field and not any(row.keywords for row in rows):
        raise InputError(
            f"No row of {source} has keywords in a field {keywords_field!r}; the fields are {list(fields)}."
            f"{did_you_mean(keywords_field, fields)} Name another, or drop --keywords-field to have them extracted."
        )
    if blank:
        console.warn(f"Left out {len(blank):,} rows with no text, the first at {blank[0]}.")
    _warn_of_unused_keywords(rows, source)
    return _with_extracted_keywords(rows, source, rules, has_other_fields=len(fields) > 1)


def keywords_of(record: Record, name: str | None = None, rules: WordRules = CURRENT) -> tuple[str, ...] | None:
    """Return a record's keywords, or None if it has no field for them."""
    keys = (find_field(record, candidate) for candidate in ([name] if name else KEYWORD_FIELDS))
    key = next((key for key in keys if key is not None), None)
    with naming(record.place):
        return None if key is None else split_keywords(record.fields[key], rules)


def split_keywords(value: object, rules: WordRules = CURRENT) -> tuple[str, ...]:
    """Return the distinct keywords of a list, or of a string with commas or semicolons between them."""
    if isinstance(value, str):
        value = value.strip()
        value = _spelt_list(value) or rules.separator.split(_FULL_STOP.sub("", value.removeprefix("[]")))
    keywords: dict[str, str] = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, bool) or not isinstance(item, str | int | float | None):
            raise InputError(
                f'{item!r:.60} is not a keyword. Give a list like ["cat", "red door"], or "cat, red door".'
            )
        if item is not None and item == item and (keyword := " ".join(str(item).split())):  # NaN is a blank cell.
            keywords.setdefault(rules.key(keyword), keyword)
    return tuple(keywords.values())


def by_keyword_set(rows: Iterable[KeywordRow]) -> dict[tuple[str, ...], list[KeywordRow]]:
    """Group the rows that have the same keywords, in any order and letter case."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(sorted(map(normalize, row.keywords)))].append(row)
    return dict(groups)


def split_rows(rows: Sequence[KeywordRow], val_fraction: float | None) -> tuple[list[KeywordRow], list[KeywordRow]]:
    """Return training and validation rows. No keyword set is on both sides, and the seed has no say."""
    wanted = min(VAL_FRACTION * len(rows), MOST_VAL_ROWS) if val_fraction is None else val_fraction * len(rows)
    groups = by_keyword_set(rows)
    if val_fraction and len(groups) < 2:
        raise InputError(
            "All rows have the same keywords, so none can be held out. Give --val-file or --val-fraction 0."
        )
    held: set[KeywordRow] = set()
    count = 0
    for key in sorted(groups, key=_digest)[:-1]:
        if count >= wanted:
            break
        held.update(groups[key])
        count += len(groups[key])
    return [row for row in rows if row not in held], [row for row in rows if row in held]


def sample_sets(rows: Sequence[KeywordRow], most: int | None) -> list[list[KeywordRow]]:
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


def _warn_of_unused_keywords(rows: Sequence[KeywordRow], source: str) -> None:
    sample = [row for row in rows[:: max(1, len(rows) // 100)] if row.keywords]
    share = coverage([row.keywords for row in sample], [row.text for row in sample])
    if share < 50:
        console.warn(
            f"Only about {share:.0f}% of the keywords in {source} appear in their passages, so a model will learn to "
            f"leave them out. {sample[0].place} was read as {list(sample[0].keywords)}; commas separate keywords."
        )


def _with_extracted_keywords(
    rows: list[KeywordRow], source: str, rules: WordRules, has_other_fields: bool
) -> list[KeywordRow]:
    lacking = sum(not row.keywords for row in rows)
    if not lacking:
        return rows
    found = extract_keywords([row.text for row in rows], rules)
    hint = " If a field holds them, name it with --keywords-field." if has_other_fields and lacking == len(rows) else ""
    console.say(f"Extracted keywords for {lacking:,} of the {len(rows):,} passages in {source}.{hint}")
    return [row if row.keywords else replace(row, keywords=own) for row, own in zip(rows, found, strict=True)]
