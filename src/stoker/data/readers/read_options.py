"""How files are to be read, and the report of what was taken from them and what was left out."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from stoker.runtime import console
from stoker.runtime.errors import InputError

TEXT = "text"
BAD_ROWS = "rows that cannot be read"
BLANK = "blank documents"
IN_MEMORY = ".in-memory"
"""Marks a temporary file that holds a program's rows, as in data.in-memory.jsonl."""

_FLAGS = ("encoding", "text_field", "include", "exclude", "skip_bad_rows")
_COLUMN_FLAGS = ("--text-field", "--prompt-field", "--label-field")
_NAMES_SHOWN = 3
_FIELDS_SHOWN = 40


class LoadReport:
    """What a person needs to know of how their data was understood."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        """How much was left out for each reason."""
        self.listed: list[Any] = []
        """Every `Source` that the inputs hold, whether it was taken or left out."""
        self.bad_rows: set[int] = set()
        """A hash of each one's error. A table with a column of splits is read once for each, and they count once."""
        self._notes: dict[str, dict[str, None]] = {}
        self._first_names: dict[str, list[str]] = {}
        self._unused_fields: dict[str, None] = {}

    def note(self, line: str, name: str | None = None) -> None:
        """Keep a line, once. The names of the files that it holds for are listed behind it."""
        self._notes.setdefault(line, {}).update({name: None} if name else {})

    def leave_out(self, reason: str, name: str) -> None:
        """Count a file or row. The reason is a plural, such as "hidden files"."""
        self.counts[reason] += 1
        if self.counts[reason] <= _NAMES_SHOWN:
            self._first_names.setdefault(reason, []).append(name)

    def leave_out_fields(self, names: Iterable[str]) -> None:
        """Name fields or columns that are not used. One line lists them all, each once."""
        self._unused_fields.update(dict.fromkeys(names))

    def forget(self, reason: str) -> None:
        """Take back what was left out for this reason."""
        del self.counts[reason], self._first_names[reason]

    def say(self) -> None:
        """Print the lines, for a command that keeps no run."""
        for line in self.lines():
            console.say(line)

    def lines(self) -> list[str]:
        """The notes, then a line for each reason."""
        lines = [f"{line}: {some_of(list(names))}" if names else line for line, names in self._notes.items()]
        if self._unused_fields:
            lines.append(f"Left out the field{'s' * (len(self._unused_fields) > 1)} {quoted(self._unused_fields)}.")
        for reason, count in self.counts.items():
            names = some_of(self._first_names[reason], count)
            lines.append(f"Left out {names} ({reason})" if count == 1 else f"Left out {count:,} {reason}: {names}")
        return lines


@dataclass(frozen=True)
class ReadOptions:
    """The flags of the same names, and what the task that reads is looking for."""

    encoding: str | None = None
    text_field: str | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    skip_bad_rows: bool = False
    columns: Sequence[str] = ()
    """Other fields than the text that the task knows by name."""
    named_columns: Sequence[str] = ()
    """The columns that the user has named, with any flag."""
    flags: Collection[str] = tuple(f"--{name.replace('_', '-')}" for name in _FLAGS)
    """The flags of the command in use, which are the only ones that a message may advise."""
    report: LoadReport = field(default_factory=LoadReport, compare=False)
    advance: Callable[[float], None] = lambda amount: None
    """Told how many more bytes of a file have been read."""

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError) as error:
            raise InputError(
                f"--encoding {self.encoding} is not a text encoding. Use a name such as gbk, cp1252 or shift_jis."
            ) from error

    @classmethod
    def from_settings(cls, settings: object, **others: Any) -> Self:
        """The options that a command's settings have."""
        given = vars(settings)
        options = {name: given[name] for name in _FLAGS if given.get(name)}
        options["named_columns"] = [value for name, value in given.items() if name.endswith("_field") and value]
        options["flags"] = frozenset(f"--{name.replace('_', '-')}" for name in given)
        return cls(**options | others)

    @cached_property
    def named(self) -> set[str]:
        """The plain names of the columns that the user has asked for. Commas may separate several."""
        typed = filter(None, (self.text_field, *self.named_columns))
        return {plain_name(name) for names in typed for name in (names, *names.split(","))}

    @cached_property
    def wanted(self) -> set[str]:
        """The plain names of all the fields that the task looks for."""
        return self.named | {plain_name(name) for name in (self.text_field or TEXT, *self.columns)}

    @property
    def column_flag(self) -> str:
        """The flag with which this command names its main column."""
        if {"query", "document"} <= set(
            self.columns
        ):  # `evaluate` and `predict` have the flags of every kind of model.
            return "--query-field"
        return next((flag for flag in _COLUMN_FLAGS if flag in self.flags), _COLUMN_FLAGS[0])

    @property
    def takes_names_whole(self) -> bool:
        """Whether every input is read as it is named, whatever its name or a column in it says of splits."""
        return "*" in self.include

    def wants_any(self, names: Iterable[str]) -> bool:
        """Whether one of these fields or cells has a name that the task looks for."""
        return not self.wanted.isdisjoint(map(plain_name, names))

    def quietly(self) -> Self:
        """For a look at a file that is going to be read again."""
        return replace(self, report=LoadReport(), advance=lambda amount: None)

    def advice(self, sentence: str) -> str:
        """The sentence with a space before it, or nothing if it names a flag that the command lacks."""
        return f" {sentence}" if all(flag in self.flags for flag in re.findall(r"--[a-z-]+", sentence)) else ""

    def bad_row(self, error: InputError) -> None:
        """Stop at a row that cannot be used, or count it if such rows are skipped."""
        if not self.skip_bad_rows:
            raise InputError(str(error) + self.advice("--skip-bad-rows leaves out such rows.")) from error
        if hash(str(error)) not in self.report.bad_rows:
            self.report.bad_rows.add(hash(str(error)))
            self.report.leave_out(BAD_ROWS, str(error).partition(": ")[0])


def shown_path(path: object) -> str:
    """What messages call a file: its path, or the name of the argument if it holds rows that were given in memory."""
    stem, mark, _ = str(path).rpartition(IN_MEMORY + ".")
    return Path(stem).name if mark else str(path)


def plain_name(name: str) -> str:
    """A field's name without the differences that people don't mean."""
    return name.strip().casefold()


def some_of(names: Sequence[object], count: int | None = None) -> str:
    """The first few of `count` names, and how many more there are."""
    more = (count or len(names)) - _NAMES_SHOWN
    listed = ", ".join(map(str, names[:_NAMES_SHOWN]))
    return f"{listed} and {more:,} more" if more > 0 else listed


def quoted(keys: Iterable[str]) -> str:
    """The names of some fields, for a message."""
    names = [f"{key!r:.60}" for key in keys]
    return ", ".join([*names[:_FIELDS_SHOWN], "..."] if len(names) > _FIELDS_SHOWN else names) or "(none)"
