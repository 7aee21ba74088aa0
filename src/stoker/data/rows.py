"""What all tasks that train on rows share: holding rows out, limits on what may be lost, and the run's own copy."""

import gzip
import json
import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from stoker import migrations
from stoker.data.readers import ReadOptions
from stoker.data.tokenizer import name_characters
from stoker.runtime import console
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import atomic_file

FILE_NAME = "rows.jsonl.gz"
FORMAT_VERSION = 2
# Tokenizing takes about 240 bytes for each character.
MOST_CHARACTERS = 1_000_000
FEW_ROWS = 2
FEW_SHARE = 0.02


class HasPlace(Protocol):
    @property
    def place(self) -> str:
        """The file and line that the row came from."""


R = TypeVar("R", bound=HasPlace)


@dataclass
class SplitRows(Generic[R]):
    """A run's rows, by the part that they play."""

    train: list[R] = field(default_factory=list)
    val: list[R] = field(default_factory=list)
    test: list[R] = field(default_factory=list)
    """Scored once, when training has ended."""
    replayed: list[R] = field(default_factory=list)
    """What the run that this one continues was trained on."""
    earlier_val: list[R] = field(default_factory=list)
    """What that run was validated on."""
    is_outdated: bool = False
    """Whether an earlier release read them. Their run must get the tokens that it had, so no newer check applies."""


_PARTS = ("train", "val", "test", "replayed", "earlier_val")


def hold_out(rows: Sequence[R], keys: Iterable[Any], count: int, *, at_most: int) -> tuple[list[R], list[R]]:
    """Rows for training, and about `count` for validation. Rows with the same key stay on one side.

    Groups are held out in the order of their keys. Where those are digests, neither a seed nor the rows' order has a
    say. A group that would take validation beyond `at_most` rows is passed over.
    """
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    in_order = [groups[key] for key in sorted(groups)]
    held: set[int] = set()
    for group in in_order:
        if len(held) < count and len(held) + len(group) <= min(at_most, len(rows) - 1):
            held.update(group)
    if count and not held and len(groups) > 1:
        smallest = min(in_order, key=len)
        held.update(smallest)
    return [row for index, row in enumerate(rows) if index not in held], [rows[index] for index in sorted(held)]


def without_shared(
    rows: Sequence[R], is_shared: Callable[[R], Hashable], reason: str, read_options: ReadOptions
) -> list[R]:
    """The rows that held-out data does not share. The others are counted, unless that would leave none."""
    shared = list(map(is_shared, rows))
    kept = [row for row, is_in_both in zip(rows, shared, strict=True) if not is_in_both]
    for row, is_in_both in zip(rows, shared, strict=True):
        if is_in_both and kept:
            read_options.report.leave_out(reason, row.place)
    return kept


def read_test_split(read: Callable[[], list[R]], read_options: ReadOptions) -> list[R]:
    """A test split often comes without its answers, and that is no reason not to train."""
    try:
        return read()
    except InputError as error:
        read_options.report.note(f"The test split is not scored, as it cannot be read: {error}")
        return []


def are_few(count: int, total: int) -> bool:
    """Whether so many rows may be cut or left out, with a note, where the user did not ask for that."""
    return count <= max(FEW_ROWS, FEW_SHARE * total) and 2 * count <= total


def check_length(text: str) -> None:
    """Refuse a text that is too long to be tokenized in little memory."""
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"a text has {len(text):,} characters, and a row can take {MOST_CHARACTERS:,}. Shorten it.")


class SpellingCheck:
    """Refuses a text that would not come back from its tokens, since the tokenizer lacks a character of it."""

    def __init__(self, can_spell: Callable[[str], bool]) -> None:
        self._can_spell = can_spell
        self._is_lost = cache(self._loses)
        self._has_ascii = not any(map(self._is_lost, map(chr, range(128))))

    def __call__(self, text: str) -> None:
        if not (self._has_ascii and text.isascii()) and (lost := sorted(filter(self._is_lost, set(text)))):
            raise InputError(
                f"the tokenizer has no token for {name_characters(lost)}, so the model could not learn it."
            )

    def _loses(self, character: str) -> bool:
        is_visible = unicodedata.category(character)[0] not in "CZ"
        return is_visible and not self._can_spell(character)


@dataclass(frozen=True)
class RowStore(Generic[R]):
    """A run's own copy of its rows, with which it resumes, is inspected and is replayed when the files have gone."""

    folder: Path
    to_json: Callable[[R], dict[str, Any]]
    from_json: Callable[[dict[str, Any]], R]

    @property
    def path(self) -> Path:
        return self.folder / FILE_NAME

    def rows_for_run(
        self, read_files: Callable[[], SplitRows[R]], *, is_reopened: bool, is_resumed: bool
    ) -> SplitRows[R]:
        """The copy where that will do, and otherwise the files, whose fingerprint the runner then compares."""
        stored = self.read() if is_reopened or is_resumed else None
        if stored is None:
            return read_files()
        if is_reopened:
            return stored
        if stored.is_outdated:
            return _stored_unless_grown(stored, read_files)
        rows = read_files()
        rows.replayed = stored.replayed
        rows.earlier_val = stored.earlier_val
        return rows

    def read(self) -> SplitRows[R] | None:
        """None if the run has no copy."""
        rows = SplitRows[R]()
        try:
            lines = migrations.keyword_rows_of_0_2_0(self.folder) or self._lines()
            if (header := next(lines, None)) is None:
                return None
            check_format_version(header.get("format_version"), FORMAT_VERSION, self.path)
            rows.is_outdated = header["format_version"] < FORMAT_VERSION
            for line in lines:
                vars(rows)[line["part"]].append(self.from_json(line))
        except InputError:
            raise
        except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"The run's copy of its rows in {self.folder} is damaged ({error}). "
                "Delete that copy, and give the data files again."
            ) from error
        return rows

    def write(self, rows: SplitRows[R]) -> None:
        """A line for the version, then one for each row. A copy that is there is kept."""
        if self.path.exists():
            return
        encode = json.JSONEncoder(default=str).encode
        with atomic_file(self.path) as temporary, gzip.open(temporary, "wt", compresslevel=1, encoding="ascii") as file:
            file.write(encode({"format_version": FORMAT_VERSION}) + "\n")
            for part in _PARTS:
                file.writelines(encode({"part": part, **self.to_json(row)}) + "\n" for row in getattr(rows, part))

    def _lines(self) -> Iterator[dict[str, Any]]:
        if self.path.exists():
            with gzip.open(self.path, "rt", encoding="ascii") as file:
                yield from map(json.loads, file)


def _stored_unless_grown(stored: SplitRows[R], read_files: Callable[[], SplitRows[R]]) -> SplitRows[R]:
    """Newer checks refuse rows, drop them or read them otherwise. Only rows from new places show other data."""

    def places(rows: SplitRows[R]) -> set[str]:
        return {re.split(r"[/\\]", row.place)[-1] for row in rows.train + rows.val}

    try:
        if not places(fresh := read_files()) <= places(stored):
            return fresh
    except InputError:
        pass
    console.say("An earlier release began this run, so it goes on with the rows that it stored, and not the files'.")
    return stored
