"""Scores a language model on multiple-choice questions, as lm-evaluation-harness defines the scores."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from stoker.data.questions import Question
from stoker.data.tokenizer import Tokenizer
from stoker.models.language import context_length
from stoker.models.published.scoring import padded, score_targets_only
from stoker.runtime import console
from stoker.runtime.errors import StokerError

Row = tuple[np.ndarray, np.ndarray]

_TOKENS_AT_ONCE = 1024


def choice_scores(
    model: nn.Module, tokenizer: Tokenizer, questions: Sequence[Question], batch_size: int | None = None
) -> dict[str, float]:
    """In percent: how often the right choice is the likeliest (`acc`), and the likeliest per character."""
    found = choice_log_probabilities(model, tokenizer, questions, batch_size)
    right = right_per_character = 0
    for question, scores in zip(questions, found, strict=True):
        right += int(scores.argmax() == question.gold)
        right_per_character += int((scores / [len(choice) for choice in question.choices]).argmax() == question.gold)
    count = len(questions)
    return {"acc": 100 * right / count, "acc_norm": 100 * right_per_character / count, "count": count}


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
