"""Multiple-choice questions: rows of `query`, `choices` and `gold`, scored as lm-evaluation-harness scores them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from stoker.data.readers import (
    ReadOptions,
    Record,
    check_characters,
    content_fields,
    find_field,
    find_held_out,
    is_missing,
    is_table,
    json_in_cell,
    peek_rows,
    read_records,
)
from stoker.data.readers.read_options import plain_name
from stoker.data.tokenizer import Tokenizer
from stoker.model_kind import PREDICTION
from stoker.models.huggingface.scoring import padded, score_targets_only
from stoker.models.language import context_length
from stoker.reporting.intervals import joined, mean_scores
from stoker.runtime import console
from stoker.runtime.errors import InputError, StokerError, naming

FIELDS = ("query", "choices", "gold")
_ABOUT_THE_ANSWER = re.compile("answer|explanation|rationale|solution", re.IGNORECASE)
_LONGEST_QUESTION = 500_000  # In characters. Tokenizing takes hundreds of bytes for each.
_WHOLE_NUMBER = re.compile(r"\s*([0-9]{1,9})([.,]0*)?\s*")
_TOKENS_AT_ONCE = 1024

Row = tuple[np.ndarray, np.ndarray]


class _OnePastTheLastError(InputError):
    """A `gold` that would be the last choice, if it counted from 1."""


@dataclass(frozen=True)
class Question:
    """`gold` is the index of the right choice."""

    query: str
    choices: tuple[str, ...]
    gold: int
    place: str = ""

    def rows(self, tokenizer: Tokenizer, context: int) -> list[Row]:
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


def holds_questions(names: Sequence[str], read_options: ReadOptions) -> bool:
    """Whether the first row has choices, and so is meant as a question. Data that cannot be read is none."""
    if read_options.text_field:
        return False
    read_options = replace(read_options.quietly(), columns=FIELDS)
    with suppress(InputError):
        tables = [file for file in find_held_out(names, read_options) if is_table(file.source)]
        for record in read_records(tables[:1], read_options):
            is_whole = all(find_field(record, name) for name in FIELDS)
            return is_whole or bool(find_field(record, "choices") and not find_field(record, "text"))
    return False


def read_questions(names: Sequence[str], read_options: ReadOptions) -> list[Question]:
    """The questions in some files or folders."""
    read_options = replace(read_options, columns=FIELDS)
    questions = []
    one_past = []
    for record in _checking_other_fields(read_records(find_held_out(names, read_options), read_options), read_options):
        try:
            questions.append(_question(record))
        except InputError as error:
            read_options.bad_row(error)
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


def _checking_other_fields(records: Iterable[Record], read_options: ReadOptions) -> Iterator[Record]:
    """The same records. Other fields are named as left out, and refused if a question may need them."""
    sample, records = peek_rows(records)
    seen: set[str] = set()
    for record in records:
        if new := [key for key in record.fields if key not in seen and plain_name(key) not in FIELDS]:
            seen.update(new)
            prose = content_fields([*sample, record])
            if needed := [key for key in new if key in prose and not _ABOUT_THE_ANSWER.search(key)]:
                raise InputError(
                    f"{record.place}: the field {needed[0]!r} holds text that the model would not see. Put it into "
                    '"query" if the question needs it, and remove the field.'
                )
            read_options.report.leave_out_fields(new)
        yield record


def _question(record: Record) -> Question:
    query, choices, gold = (_value(record, name) for name in FIELDS)
    if not isinstance(query, str):
        raise InputError(f'{record.place}: "query" must be text, not {query!r:.60}. Put it in quotes.')
    if is_missing(query):
        raise InputError(f'{record.place}: "query" is {query!r}, which stands for a missing value. Fill it in.')
    choices = _choices(record, choices)
    check_characters(record, [query, *choices])
    if (size := sum(len(query) + len(choice) for choice in choices)) > _LONGEST_QUESTION:
        raise InputError(
            f"{record.place}: the query with each of its choices has {size:,} characters, and the limit is "
            f"{_LONGEST_QUESTION:,}. Shorten it."
        )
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
        with naming(record.place):
            value = json_in_cell(value)
    if not isinstance(value, list) or len(value) < 2 or any(type(item) not in (str, int, float) for item in value):
        raise InputError(
            f'{record.place}: "choices" must be a list of two or more texts, such as ["yes", "no"], not {value!r:.60}.'
        )
    if not all(str(item).strip() and item == item for item in value):
        raise InputError(f"{record.place}: one of the choices is empty. Fill it in, or remove it.")
    return tuple(map(str, value))


def choice_scores(results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The means of `choice_results`."""
    means = mean_scores({name: [own[name] for own in results] for name in ("acc", "acc_norm")})
    return joined(means, {"count": len(results)})


def choice_results(
    model: nn.Module, tokenizer: Tokenizer, questions: Sequence[Question], batch_size: int | None = None
) -> list[dict[str, Any]]:
    """For each question the likeliest choice, and 100 or 0 as the right one is that, or the likeliest per character."""
    found = choice_log_probabilities(model, tokenizer, questions, batch_size)
    return [
        {
            PREDICTION: question.choices[scores.argmax()],
            "acc": 100.0 * (int(scores.argmax()) == question.gold),
            "acc_norm": 100.0 * (int((scores / list(map(len, question.choices))).argmax()) == question.gold),
        }
        for question, scores in zip(questions, found, strict=True)
    ]


@torch.no_grad()
def choice_log_probabilities(
    model: nn.Module, tokenizer: Tokenizer, questions: Sequence[Question], batch_size: int | None = None
) -> list[np.ndarray]:
    """Those of each question's choices. Where the model takes packed rows, a query is computed once for them all."""
    context = context_length(model)
    rows = [question.rows(tokenizer, context) for question in questions]
    packs = bool(score_targets_only(model).packs)
    device = next(model.parameters()).device
    found: dict[int, np.ndarray] = {}
    with console.progress("Scoring", len(questions)) as advance:
        for batch in _batches(rows, packs, batch_size):
            inputs = padded([row for index in batch for row in rows[index]])
            scores = model(**{name: tensor.to(device) for name, tensor in inputs.items()}, by_row=True).log_probs
            if scores.isnan().any():
                raise StokerError("The model's scores are not finite. Try --precision fp32, or an earlier checkpoint.")
            parts = scores.cpu().double().split([len(rows[index]) for index in batch])
            found |= {index: part.numpy() for index, part in zip(batch, parts, strict=True)}
            advance(len(batch))
    return [found[index] for index in range(len(questions))]


def _batches(rows: list[list[Row]], packs: bool, batch_size: int | None) -> Iterator[list[int]]:
    """Whole questions, of similar lengths so that rows that are not packed need little padding."""
    batch: list[int] = []
    tokens = 0
    for index in sorted(range(len(rows)), key=lambda index: max(len(ids) for ids, _ in rows[index])):
        if packs:
            cost = len(rows[index][0][0]) + sum(int(is_own.sum()) for _, is_own in rows[index][1:])
        else:
            cost = sum(len(ids) for ids, _ in rows[index])
        is_full = len(batch) == batch_size if batch_size else tokens + cost > _TOKENS_AT_ONCE
        if batch and is_full:
            yield batch
            batch = []
            tokens = 0
        batch.append(index)
        tokens += cost
    yield batch
