"""The scores of a keyword model: its loss, whether the keywords lower that, and the text that it generates."""

import random
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
from torch import Tensor

from stoker.data.loader import BatchIndices, Integers, SeekableLoader
from stoker.generation.generator import Generator, Prompt
from stoker.generation.keywords.matching import coverage, has_unspaced_script, is_unspaced, split_words, word_key
from stoker.generation.keywords.requirements import Requirements, can_spell
from stoker.generation.options import DecodingOptions
from stoker.runtime import console
from stoker.tasks.keywords.dataset import KeywordDataset
from stoker.tasks.keywords.rows import KeywordRow
from stoker.tasks.text.model import perplexity
from stoker.trainer import Trainer

KeywordSets = Sequence[Sequence[KeywordRow]]
"""Rows with the same keywords are one set's references."""


def loss_scores(
    trainer: Trainer, generator: Generator, sets: KeywordSets, block_size: int, batch_size: int
) -> dict[str, float]:
    """The loss of each passage after its own keywords, and after another set's."""
    assert generator.prompt_format is not None
    rows = [row for group in sets for row in group]
    examples = KeywordDataset(rows, generator.tokenizer, generator.prompt_format, block_size)
    if examples.cut:
        console.say(
            f"Rows that are longer than {block_size:,} tokens, of which only the start is scored: {examples.cut:,}."
        )
    own = [examples.prompt(index) for index in range(len(rows))]
    by_length = np.argsort(examples.lengths, kind="stable")

    def loss_after(prompts: Sequence[list[int]]) -> float:
        return trainer.evaluate(SeekableLoader(_Prompted(examples, prompts, by_length), batch_size))["loss"]

    loss = loss_after(own)
    count = sum(len(examples.targets(index)) for index in range(len(rows)))
    scores = {"loss": loss, "perplexity": perplexity(loss), "count": count}
    if len(sets) > 1:
        strangers = [own[index] for index in _rows_of_other_sets([len(group) for group in sets])]
        scores["shuffled_loss"] = loss_after(strangers)
    return scores


def generate_for(
    generator: Generator, sets: KeywordSets, options: DecodingOptions, *, require_keywords: bool = False
) -> list[str]:
    """A passage for each set."""
    prompts = [Prompt(keywords=rows[0].keywords, place=rows[0].place) for rows in sets]
    asked = _within_reach(prompts, generator, options) if require_keywords else prompts
    completions = generator.generate(asked, options, require_keywords=require_keywords, progress="Generating")
    return [completion.text for completion in completions]


def text_scores(texts: Sequence[str], sets: KeywordSets) -> dict[str, Any]:
    """How well the passages that were generated for some sets hold their keywords and resemble their references."""
    bleu, signature = corpus_bleu(texts, [[row.text for row in rows] for rows in sets])
    return {
        "coverage": coverage([rows[0].keywords for rows in sets], texts),
        "bleu": bleu,
        "repetition": repetition(texts),
        "reference_repetition": repetition(row.text for rows in sets for row in rows),
        "keyword_sets": len(sets),
        "bleu_signature": signature,
    }


def corpus_bleu(texts: Sequence[str], references: Sequence[Sequence[str]]) -> tuple[float, str]:
    """Return the score, from 0 to 100, and sacrebleu's signature of how it was computed."""
    from sacrebleu.metrics import BLEU

    unspaced = is_unspaced(text for group in references for text in group)
    metric = BLEU(tokenize="zh" if unspaced else "13a", force=True)
    # A set with fewer references is filled with None. An empty text would count as a very short reference.
    score = metric.corpus_score(texts, [list(stream) for stream in zip_longest(*references)])
    return score.score, str(metric.get_signature())


def repeated_share(sequences: Iterable[Sequence[Hashable]], size: int) -> float:
    """Return the share of all runs of `size` items that stand earlier in their own sequence too."""
    total = distinct = 0
    for items in sequences:
        runs = [tuple(items[start : start + size]) for start in range(len(items) - size + 1)]
        total += len(runs)
        distinct += len(set(runs))
    return 1 - distinct / total if total else 0.0


def repetition(texts: Iterable[str]) -> float:
    """Return the percentage of pairs of neighbouring words, or Chinese characters, that their text already had."""
    return 100 * repeated_share(map(_units, texts), 2)


def _units(text: str) -> list[str]:
    words = split_words(word_key(text))
    return [unit for word in words for unit in (word if has_unspaced_script(word) else [word])]


def _within_reach(prompts: Sequence[Prompt], generator: Generator, options: DecodingOptions) -> list[Prompt]:
    """Return the prompts without the keywords that cannot be written, which then count as missing in their own set."""
    reachable = []
    failures = []
    for prompt in prompts:
        kept = [keyword for keyword in prompt.keywords if can_spell(keyword, generator.tokenizer)]
        if unspelt := [keyword for keyword in prompt.keywords if keyword not in kept]:
            failures.append(f"{prompt.place}: the tokenizer cannot spell {unspelt[0]!r}")
        while Requirements(kept, generator.tokenizer, ()).progress(()).needed > options.max_new_tokens:
            failures.append(f"{prompt.place}: {kept.pop()!r} does not fit in --max-new-tokens {options.max_new_tokens}")
        reachable.append(replace(prompt, keywords=tuple(kept)))
    if failures:
        failed = sum(asked != prompt for asked, prompt in zip(reachable, prompts, strict=True))
        console.say(
            f"{failed:,} of {len(prompts):,} sets have keywords that cannot be required, and count as missing. "
            f"The first is at {failures[0]}."
        )
    return reachable


def _rows_of_other_sets(sizes: Sequence[int]) -> list[int]:
    """Return for each row the first row of another set, so that no passage keeps its keywords by chance."""
    ring = random.Random(0).sample(range(len(sizes)), len(sizes))
    partner = dict(zip(ring, ring[1:] + ring[:1], strict=True))
    firsts = np.cumsum([0, *sizes]).tolist()
    return [firsts[partner[number]] for number, size in enumerate(sizes) for _ in range(size)]


@dataclass(frozen=True)
class _Prompted:
    """The passages in `order`, each after the given prompt rather than its own."""

    examples: KeywordDataset
    prompts: Sequence[list[int]]
    order: Integers

    def __len__(self) -> int:
        return len(self.order)

    def fetch(self, batch: BatchIndices) -> dict[str, Tensor]:
        indices = self.order[batch.indices]
        return self.examples.batch(indices, [self.prompts[index] for index in indices])
