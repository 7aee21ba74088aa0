"""How well a model answers conversations: the scores that a fine-tuning run and `stoker evaluate` share."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from torch import nn

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.examples import ChatDataset
from stoker.data.chat.messages import Conversation, Row, sides
from stoker.generation.characters import Continuation
from stoker.generation.generator import Generator, Prompt
from stoker.generation.options import DecodingOptions
from stoker.runtime import console
from stoker.runtime.errors import naming

# An answer may be this much longer than the longest expected one before it counts as never ending.
_ROOM_FACTOR, _ROOM_TOKENS = 1.5, 16
# Every step of writing reads all the weights, so short rows go in larger batches, of about so many tokens.
_FEWEST_ROWS, _BATCH_TOKENS = 32, 8192


@dataclass(frozen=True)
class Answer:
    """What a model wrote for a row's last turn, beside what the row has there."""

    prompt: str
    """The turn that was answered."""
    expected: str
    written: str
    ended: bool


def chat_prompt(chat: ChatFormat, conversation: Conversation) -> Prompt:
    """What has the model write the conversation's next turn."""
    with naming(conversation.place):
        tokens = tuple(chat.prompt_ids(conversation))
    question = conversation.messages[-1]["content"] if conversation.messages else ""
    opening = chat.template.opening
    return Prompt(question, place=conversation.place, tokens=tokens, lead=opening if opening.isspace() else "")


def answer_scores(
    model: nn.Module,
    chat: ChatFormat,
    rows: Sequence[Row],
    max_scored: int | None,
    *,
    max_new_tokens: int | None = None,
    rows_at_once: int | None = None,
) -> tuple[dict[str, float], list[Answer]]:
    """Write greedy answers to at most `max_scored` rows, and score them. Call it under the model's autocast."""
    chosen = scored_rows(rows, max_scored)
    answers = write_answers(model, chat, chosen, max_new_tokens=max_new_tokens, rows_at_once=rows_at_once)
    return summarize(answers), answers


def scored_rows(rows: Sequence[Row], most: int | None) -> list[Row]:
    """A fixed sample from the whole of the rows, as files are often sorted by their answer."""
    if most is None or most >= len(rows):
        return list(rows)
    return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), most))]


def room_for(longest_answer: int) -> int:
    """How many tokens a model may write for each row."""
    return int(_ROOM_FACTOR * longest_answer) + _ROOM_TOKENS


def write_answers(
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
    prompts, expected = zip(*(_question(chat, row) for row in rows), strict=True)
    limit = max_new_tokens or room_for(max(map(len, expected)))
    length = int(fmean(len(prompt.tokens) for prompt in prompts)) + limit
    rows_at_once = rows_at_once or max(_FEWEST_ROWS, _BATCH_TOKENS // length)
    generator = Generator(model, chat.tokenizer, rows=rows_at_once, other_end_ids=chat.end_ids)
    # Prompts of a like length share a batch, which then has little padding.
    order = sorted(range(len(rows)), key=lambda index: len(prompts[index].tokens))
    outputs = generator.generate(
        [prompts[index] for index in order], DecodingOptions(max_new_tokens=limit, temperature=0)
    )
    opening = chat.template.opening.strip()
    answers = {}
    with console.progress("Writing answers", len(rows)) as advance:
        for index, output in zip(order, outputs, strict=True):
            wanted = Continuation(chat.tokenizer, output.prompt.tokens).text(expected[index])
            texts = (text.strip().removeprefix(opening).strip() for text in (wanted, output.text))
            answers[index] = Answer(output.prompt.text, next(texts), next(texts), output.ended)
            if len(answers) % rows_at_once == 0:  # A batch's answers all come at once.
                advance(rows_at_once)
    return [answers[index] for index in range(len(rows))]


def summarize(answers: Sequence[Answer]) -> dict[str, float]:
    """`exact_match`, `chrf` and `ended`, in percent. Space around an answer does not count."""
    if not answers:
        return {}
    from sacrebleu.metrics import CHRF

    written = [answer.written for answer in answers]
    expected = [answer.expected for answer in answers]
    return {
        "exact_match": 100 * sum(answer.written == answer.expected for answer in answers) / len(answers),
        "chrf": CHRF().corpus_score(written, [expected]).score,
        "ended": 100 * sum(answer.ended for answer in answers) / len(answers),
    }


def _question(chat: ChatFormat, row: Row) -> tuple[Prompt, list[int]]:
    """The prompt of a row's last answer, and that answer's tokens without the one that ends it."""
    conversation = sides(row)[0]
    position = conversation.answers()[-1]
    prompt = chat_prompt(chat, conversation.before(position))
    [thread] = ChatDataset([conversation.before(position + 1)], chat, 2**31, train_on="last")[0]
    return prompt, thread.ids[len(prompt.tokens) : -1].tolist()
