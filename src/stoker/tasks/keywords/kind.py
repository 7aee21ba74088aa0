"""A model that writes from keywords. It is scored on its loss, whether the keywords lower that, and its text."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from stoker.data.loader import BatchIndices, Integers, SeekableLoader
from stoker.data.readers import ReadOptions, Record, find_field
from stoker.data.text.special_tokens import with_special_tokens
from stoker.generation.generator import Generator, Prompt
from stoker.generation.keywords.matching import coverage
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.generation.keywords.requirements import Requirements, can_spell
from stoker.generation.options import DecodingOptions
from stoker.models.huggingface.scoring import score_targets_only
from stoker.models.language import context_length
from stoker.runtime import console
from stoker.tasks.keywords.bleu import corpus_bleu
from stoker.tasks.keywords.examples import KeywordExamples
from stoker.tasks.keywords.repetition import repetition
from stoker.tasks.keywords.rows import KeywordRow, keywords_of, read_rows, sample_sets, split_keywords
from stoker.tasks.text import PromptSettings
from stoker.tasks.text.kind import LanguageKind, wants_chat
from stoker.tasks.text.model import perplexity
from stoker.trainer import Trainer

BATCH_SIZE = 32


class KeywordKind(LanguageKind):
    @classmethod
    def claims(cls, folder: Path, settings: Any) -> bool:
        """Keywords can also be required of a model that was not trained on them."""
        is_trained = (folder / "keywords.json").exists()
        if not isinstance(settings, PromptSettings):
            return is_trained
        has_keywords = settings.require_keywords or bool(getattr(settings, "keywords", ()))
        return (is_trained or has_keywords) and not wants_chat(folder, settings)

    @cached_property
    def generator(self) -> Generator:
        generator = super().generator
        generator.prompt_format = PromptFormat.load(self.folder)
        return generator

    def prompt_of_text(self, text: str) -> Prompt:
        keywords = [keyword for typed in self.settings.keywords for keyword in split_keywords(typed)]
        return Prompt(text, split_keywords(keywords))

    def prompts_of_rows(self, rows: Sequence[Record]) -> list[Prompt]:
        prompts = []
        for row in rows:
            keywords = keywords_of(row)
            has_beginning = keywords is None or find_field(row, self.settings.prompt_field or "prompt")
            prompts.append(Prompt(self.prompt_in(row) if has_beginning else "", keywords or (), row.place))
        return prompts

    def decoding_options(self, prompts: Sequence[Prompt]) -> DecodingOptions:
        if self.generator.prompt_format is None and not self.settings.require_keywords:
            raise self.untrained_on_keywords()
        if not any(prompt.keywords for prompt in prompts):
            console.warn("This model writes from keywords, and was given none. Add --keywords.")
        return super().decoding_options(prompts)

    def scores(self) -> dict[str, float | str]:
        """Rows with the same keywords are one set's references."""
        settings = self.settings
        read_options = ReadOptions.from_settings(settings)
        rows = read_rows(settings.data, read_options, keywords_field=settings.keywords_field)
        sets = sample_sets(rows, settings.max_scored or None)
        generator = self.generator
        texts = [row.text for row in rows]
        generator.tokenizer = with_special_tokens(generator.tokenizer, texts, settings.special_tokens, read_options)
        read_options.report.say()
        generator.rows = settings.batch_size or 2 * BATCH_SIZE
        score_targets_only(generator.model)
        options = settings.decoding(generator.prompt_format)
        with self.autocast():
            of_text = (
                {} if settings.max_scored == 0 else _text_scores(generator, sets, options, settings.require_keywords)
            )
        trainer = self.trainer(generator.model)
        return {**_loss_scores(trainer, generator, sets, settings.batch_size or BATCH_SIZE), **of_text}


KINDS = (KeywordKind,)


def _text_scores(
    generator: Generator, sets: Sequence[Sequence[KeywordRow]], options: DecodingOptions, require_keywords: bool
) -> dict[str, float | str]:
    prompts = [Prompt(keywords=rows[0].keywords, place=rows[0].place) for rows in sets]
    asked = _within_reach(prompts, generator, options) if require_keywords else prompts
    texts = []
    with console.progress("Generating", len(prompts)) as advance:
        for output in generator.generate(asked, options, require_keywords=require_keywords):
            texts.append(output.text)
            advance(1)
    bleu, signature = corpus_bleu(texts, [[row.text for row in rows] for rows in sets])
    covered = coverage([prompt.keywords for prompt in prompts], texts)
    return {
        "coverage": covered,
        "bleu": bleu,
        "repetition": repetition(texts),
        "reference_repetition": repetition(row.text for rows in sets for row in rows),
        "keyword_sets": len(sets),
        "bleu_signature": signature,
    }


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
        console.warn(
            f"{failed:,} of {len(prompts):,} sets have keywords that cannot be required, and count as missing. "
            f"The first is at {failures[0]}."
        )
    return reachable


def _loss_scores(
    trainer: Trainer, generator: Generator, sets: Sequence[Sequence[KeywordRow]], batch_size: int
) -> dict[str, float]:
    assert generator.prompt_format is not None
    rows = [row for group in sets for row in group]
    examples = KeywordExamples(rows, generator.tokenizer, generator.prompt_format, context_length(generator.model))
    if examples.cut:
        console.warn(f"{examples.cut:,} rows are longer than the model's context, and only their start is scored.")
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


def _rows_of_other_sets(sizes: Sequence[int]) -> list[int]:
    """Return for each row the first row of another set, so that no passage keeps its keywords by chance."""
    ring = random.Random(0).sample(range(len(sizes)), len(sizes))
    partner = dict(zip(ring, ring[1:] + ring[:1], strict=True))
    firsts = np.cumsum([0, *sizes]).tolist()
    return [firsts[partner[number]] for number, size in enumerate(sizes) for _ in range(size)]


@dataclass(frozen=True)
class _Prompted:
    """The passages in `order`, each after the given prompt rather than its own."""

    examples: KeywordExamples
    prompts: Sequence[list[int]]
    order: Integers

    def __len__(self) -> int:
        return len(self.order)

    def fetch(self, batch: BatchIndices) -> dict[str, Tensor]:
        indices = self.order[batch.indices]
        return self.examples.batch(indices, [self.prompts[index] for index in indices])
