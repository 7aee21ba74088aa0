"""How well a model answers conversations: the scores that a fine-tuning run and `stoker evaluate` share."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from torch import Tensor, nn

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.dataset import ChatDataset
from stoker.data.chat.messages import Row, sides
from stoker.data.loader import SeekableLoader
from stoker.generation.generator import Generator, Prompt
from stoker.generation.options import DecodingOptions
from stoker.models.language import context_length, vocabulary_size
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.tasks.finetune.batches import Batches
from stoker.tasks.finetune.prompts import ChatPrompter
from stoker.trainer import Trainer

# An answer may be this much longer than the longest expected one before it counts as never ending.
_ROOM_FACTOR, _ROOM_TOKENS = 1.5, 16
# Every step of generating reads all the weights, so short rows go in larger batches, of about so many tokens.
_FEWEST_ROWS, _BATCH_TOKENS = 32, 8192


@dataclass(frozen=True)
class Answer:
    """What a model generated for a row's last turn, beside what the row has there."""

    prompt: str
    """The turn that was answered."""
    expected: str
    generated: str
    ended: bool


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


def answer_scores(
    model: nn.Module,
    chat: ChatFormat,
    rows: Sequence[Row],
    max_scored: int | None,
    *,
    max_new_tokens: int | None = None,
    rows_at_once: int | None = None,
) -> tuple[dict[str, float], list[Answer]]:
    """Generate greedy answers to at most `max_scored` rows, and score them. Call it under the model's autocast."""
    chosen = scored_rows(rows, max_scored)
    answers = generate_answers(model, chat, chosen, max_new_tokens=max_new_tokens, rows_at_once=rows_at_once)
    return summarize(answers), answers


def scored_rows(rows: Sequence[Row], most: int | None) -> list[Row]:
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
    *,
    max_new_tokens: int | None = None,
    rows_at_once: int | None = None,
) -> list[Answer]:
    """The greedy answer to each row's last turn. For a pair, the chosen answer is the expected one."""
    if not rows:
        return []
    prompter = ChatPrompter(chat)
    prompts, expected = _questions(prompter, rows)
    # An answer that is cut at the context in the data has no more room here.
    limit = max_new_tokens or room_for(min(max(map(len, expected)), context_length(model)))
    length = int(fmean(len(prompt.tokens) for prompt in prompts)) + limit
    rows_at_once = rows_at_once or max(_FEWEST_ROWS, _BATCH_TOKENS // length)
    generator = Generator(model, chat.tokenizer, rows=rows_at_once, other_end_ids=chat.end_ids)
    # Prompts of a like length share a batch, which then has little padding.
    order = sorted(range(len(rows)), key=lambda index: len(prompts[index].tokens))
    outputs = generator.generate(
        [prompts[index] for index in order], DecodingOptions(max_new_tokens=limit, temperature=0)
    )
    answers = {}
    with console.progress("Generating answers", len(rows)) as advance:
        for index, output in zip(order, outputs, strict=True):
            wanted = prompter.answer_text(output.prompt.tokens, expected[index])
            answers[index] = Answer(output.prompt.text, wanted.strip(), output.text.strip(), output.ended)
            if len(answers) % rows_at_once == 0:  # A batch's answers all come at once.
                advance(rows_at_once)
    return [answers[index] for index in range(len(rows))]


def summarize(answers: Sequence[Answer]) -> dict[str, float]:
    """`exact_match`, `chrf` and `ended`, in percent. Space around an answer does not count."""
    if not answers:
        return {}
    from sacrebleu.metrics import CHRF

    generated = [answer.generated for answer in answers]
    expected = [answer.expected for answer in answers]
    return {
        "exact_match": 100 * sum(answer.generated == answer.expected for answer in answers) / len(answers),
        "chrf": CHRF().corpus_score(generated, [expected]).score,
        "ended": 100 * sum(answer.ended for answer in answers) / len(answers),
    }


def _questions(prompter: ChatPrompter, rows: Sequence[Row]) -> tuple[list[Prompt], list[list[int]]]:
    """The prompt of each row's last answer, and that answer's tokens without the one that ends it."""
    conversations = [sides(row)[0] for row in rows]
    examples = ChatDataset(conversations, prompter.chat, np.iinfo(np.int32).max, train_on="last", is_checked=False)
    prompts = [prompter.prompt(each.before(each.answers()[-1])) for each in conversations]
    return prompts, [
        ids[len(prompt.tokens) : -1].tolist() for prompt, [(ids, _)] in zip(prompts, examples, strict=True)
    ]
