"""Multiple-choice questions: rows of `query`, `choices` and `gold`, and their tokens."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.data.readers import Reading, Record, check_characters, find_field, find_held_out, is_table, read_records
from stoker.data.tokenizer import Tokenizer
from stoker.runtime.errors import InputError

_FIELDS = ("query", "choices", "gold")
_WHOLE_NUMBER = re.compile(r"\s*([0-9]{1,9})([.,]0*)?\s*")


class _OnePastTheLastError(InputError):
    """A `gold` that would be the last choice, if it counted from 1."""


@dataclass(frozen=True)
class Question:
    """`gold` is the index of the right choice."""

    query: str
    choices: tuple[str, ...]
    gold: int
    place: str = ""

    def rows(self, tokenizer: Tokenizer, context: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each choice, its tokens after the query's, and which of them are its own.

        They are cut as lm-evaluation-harness cuts them, so that scores compare: a choice has the tokens of the whole
        text beyond the query's count, and a row that outgrows the context loses its beginning.
        """
        query, *wholes = tokenizer.encode_batch([self.query.rstrip(), *(f"{self.query} {c}" for c in self.choices)])
        opening = [*tokenizer.opening_ids, *query] or [tokenizer.end_id]
        rows = []
        for choice, whole in zip(self.choices, wholes, strict=True):
            own = whole[len(query) :]
            if not 0 < len(own) <= context:
                raise InputError(
                    f"{self.place}: the choice {choice!r:.60} has {len(own):,} tokens, and this model can score "
                    f"1 to {context:,}. Change it."
                )
            ids = np.array([*opening, *own][-context - 1 :])
            rows.append((ids, np.arange(len(ids)) >= len(ids) - len(own)))
        return rows


def holds_questions(names: Sequence[str], reading: Reading) -> bool:
    """Whether the first row has choices, and so is meant as a question. Data that cannot be read is none."""
    if reading.text_field:
        return False
    reading = replace(reading.quietly(), columns=_FIELDS)
    with suppress(InputError):
        tables = [file for file in find_held_out(names, reading) if is_table(file.source)]
        for record in read_records(tables[:1], reading):
            is_whole = all(find_field(record, name) for name in _FIELDS)
            return is_whole or bool(find_field(record, "choices") and not find_field(record, "text"))
    return False


def read_questions(names: Sequence[str], reading: Reading) -> list[Question]:
    """The questions in some files or folders."""
    reading = replace(reading, columns=_FIELDS)
    questions = []
    one_past = []
    for record in read_records(find_held_out(names, reading), reading):
        try:
            questions.append(_question(record))
        except InputError as error:
            reading.bad_row(error)
            if isinstance(error, _OnePastTheLastError):
                one_past.append(record.place)
    if len(one_past) > 1 and all(question.gold for question in questions):
        raise InputError(
            f'"gold" seems to count from 1: it is never 0, and is one past the last choice in {len(one_past):,} rows '
            f"({one_past[0]} is the first). Skipping those would leave the others wrong, so subtract 1 in every row."
        )
    if not questions:
        raise InputError(f"{', '.join(names)} has no usable question. Give rows of query, choices and gold.")
    return questions


def _question(record: Record) -> Question:
    query, choices, gold = (_value(record, name) for name in _FIELDS)
    if not isinstance(query, str):
        raise InputError(f'{record.place}: "query" must be text, not {query!r:.60}. Put it in quotes.')
    choices = _choices(record, choices)
    check_characters(record, [query, *choices])
    number = _WHOLE_NUMBER.fullmatch(str(gold))
    if not number or int(number[1]) >= len(choices):
        kind = _OnePastTheLastError if number and int(number[1]) == len(choices) else InputError
        raise kind(
            f'{record.place}: "gold" must be the index of the right choice, from 0 to {len(choices) - 1}, '
            f"not {gold!r:.60}. Change it."
        )
    return Question(query, choices, int(number[1]), record.place)


def _value(record: Record, name: str) -> Any:
    key = find_field(record, name)
    if key is None:
        raise InputError(f'{record.place}: the row has no "{name}". A question needs query, choices and gold.')
    return record.fields[key]


def _choices(record: Record, value: Any) -> tuple[str, ...]:
    if isinstance(value, str):  # A table's cell.
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list) or len(value) < 2 or any(type(item) not in (str, int, float) for item in value):
        raise InputError(
            f'{record.place}: "choices" must be a list of two or more texts, such as ["yes", "no"], not {value!r:.60}.'
        )
    if not all(str(item).strip() for item in value):
        raise InputError(f"{record.place}: one of the choices is empty. Fill it in, or remove it.")
    return tuple(map(str, value))
