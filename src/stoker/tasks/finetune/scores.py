"""Puts conversations to a model, for a fine-tuning run and `stoker evaluate` alike: how likely it finds their answers,
and which it generates itself."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.dataset import ChatDataset
from stoker.data.chat.messages import TOOL, Conversation, Row, sides
from stoker.data.chat.template import END_THINK
from stoker.data.loader import SeekableLoader
from stoker.generation.chat import ChatPrompter
from stoker.generation.generator import Generator, Prompt
from stoker.generation.options import DecodingOptions
from stoker.models.language import context_length, vocabulary_size
from stoker.runtime.errors import InputError
from stoker.tasks.finetune.batches import Batches
from stoker.tasks.finetune.judging import Answer, Call, Turn
from stoker.trainer import Trainer

AnyRow = TypeVar("AnyRow", bound=Row)

GREEDY = DecodingOptions(temperature=0)
# An answer may be this much longer than the longest expected one before it counts as never ending.
_ROOM_FACTOR, _ROOM_TOKENS = 1.5, 16
# Every step of generating reads all the weights, so short rows go in larger batches, of about so many tokens.
_FEWEST_ROWS, _BATCH_TOKENS = 32, 8192


def require_embeddings(model: nn.Module, chat: ChatFormat, *parts: ChatDataset | None) -> None:
    """Refuse rows with a token that was added to the tokenizer and not to the model."""
    if (size := vocabulary_size(model)) >= chat.tokenizer.vocab_size:
        return
    for examples in filter(None, parts):
        for index, row in enumerate(examples.rows):
            if (largest := max(ids.max() for ids, _ in examples.sequences(index))) >= size:
                raise InputError(
                    f"{row.place} holds {chat.tokenizer.tokens[largest]}, which the tokenizer has and the model has no "
                    "embedding for. Call `model.resize_token_embeddings(len(tokenizer))` and save the model again."
                )


def likelihood_scores(
    trainer: Trainer, examples: ChatDataset, batch_size: int, reference: Tensor | None = None
) -> dict[str, float]:
    """How likely the model finds the rows' answers. Of pairs, only the accuracy means anything without a reference."""
    scores = trainer.evaluate(SeekableLoader(Batches(examples, reference), batch_size))
    if not examples.is_pairs:
        return scores | {"count": int(examples.target_counts.sum())}
    if reference is None:
        scores = {"preference_accuracy": scores["preference_accuracy"]}
    return scores | {"pairs": len(examples)}


def scored_rows(rows: Sequence[AnyRow], most: int | None) -> list[AnyRow]:
    """A fixed sample from the whole of the rows, as files are often sorted by their answer."""
    if most is None or most >= len(rows):
        return list(rows)
    return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), most))]


def room_for(longest_answer: int) -> int:
    """How many tokens a model may generate for each row."""
    return int(_ROOM_FACTOR * longest_answer) + _ROOM_TOKENS


def generate_answers(
    model: nn.Module,
    chat: ChatFormat,
    rows: Sequence[Row],
    options: DecodingOptions = GREEDY,
    max_new_tokens: int | None = None,
    rows_at_once: int | None = None,
) -> list[Answer]:
    """An answer in place of each row's last one, or after its last turn. Call it under the model's autocast.

    For a pair, the chosen answer is the expected one. A row that calls a tool and then ends in text gets two answers.
    """
    if not rows:
        return []
    prompter = ChatPrompter(chat)
    asked = [each for row in rows for each in _turns_to_judge(sides(row)[0])]
    prompts = [prompter.prompt(row.before(row.answers()[-1]) if row.answers() else row) for row, _ in asked]
    expected = [_answer_ids(chat, row, prompt) for (row, _), prompt in zip(asked, prompts, strict=True)]
    # An answer that is cut at the context in the data has no more room here.
    room = room_for(min(max(map(len, expected)), context_length(model)))
    # A constraint may call for longer answers than the expected ones.
    limit = max_new_tokens or max(room, options.max_new_tokens if options.constraint else 0)
    length = int(fmean(len(prompt.tokens) for prompt in prompts)) + (max_new_tokens or room)
    rows_at_once = rows_at_once or max(_FEWEST_ROWS, _BATCH_TOKENS // length)
    generator = Generator(model, chat.tokenizer, rows=rows_at_once, other_end_ids=chat.end_ids)
    outputs = generator.generate(prompts, replace(options, max_new_tokens=limit), progress="Generating answers")
    # Rows may call tools that they never declare.
    called = [{"function": {"name": name}} for name in {call["name"] for row, _ in asked for call in _calls(row)}]
    answers = []
    for (row, is_last), ids, output in zip(asked, expected, outputs, strict=True):
        tools = chat.with_defaults(row).tools or called
        wanted = None
        if row.answers():
            wanted = replace(_turn(chat, prompter.answer_text(output.prompt.tokens, ids), tools), calls=_calls(row))
        generated = replace(_turn(chat, output.text, tools), may_be_fenced=wanted is not None and wanted.is_fenced)
        may_call = bool(tools and wanted) and row.messages[row.answers()[-1] - 1]["role"] != TOOL
        answers.append(
            Answer(output.prompt.text, wanted, generated, output.ended, row.place, output.token_ids, may_call, is_last)
        )
    return answers


def _turns_to_judge(row: Conversation) -> Iterator[tuple[Conversation, bool]]:
    """The row, and the row up to its last call if an answer follows that. Each with whether it is the whole row."""
    yield row, True
    calling = [position for position in row.answers() if "tool_calls" in row.messages[position]]
    if calling and calling[-1] != row.answers()[-1]:
        yield row.before(calling[-1] + 1), False


def _calls(row: Conversation) -> list[Call]:
    """Those of the row's last answer."""
    last = (row.messages[position] for position in row.answers()[-1:])
    return [call["function"] for message in last for call in message.get("tool_calls", ())]


def _answer_ids(chat: ChatFormat, row: Conversation, prompt: Prompt) -> list[int]:
    """The tokens of a row's last answer, without the one that ends it."""
    if not row.answers():
        return []
    [(ids, _)] = ChatDataset([row], chat, np.iinfo(np.int32).max, train_on="last", is_checked=False).sequences(0)
    return ids[len(prompt.tokens) : -1].tolist()


def _turn(chat: ChatFormat, text: str, tools: Sequence[dict[str, Any]]) -> Turn:
    # Some templates open the reasoning in the prompt.
    reply = chat.replies.parse(text, tools, is_thinking=END_THINK in text)
    return Turn(text.strip(), reply.content.strip(), reply.calls)
