"""A saved model that generates from keywords."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stoker.data.readers import LoadReport, ReadOptions, Record, find_field, find_held_out, read_records
from stoker.data.text.special_tokens import with_special_tokens
from stoker.generation.generator import Generator, Prompt
from stoker.generation.keywords.matching import coverage
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.generation.options import DecodingOptions
from stoker.model_kind import PREDICTION, Evaluation
from stoker.models.huggingface.scoring import score_targets_only
from stoker.models.language import context_length
from stoker.runtime import console
from stoker.tasks.keywords.rows import (
    KEYWORD_FIELDS,
    for_keywords,
    keywords_in,
    keywords_key,
    read_rows,
    sample_sets,
    split_keywords,
)
from stoker.tasks.keywords.scores import generate_for, loss_scores, text_scores
from stoker.tasks.text import PromptSettings
from stoker.tasks.text.kind import LanguageKind, wants_chat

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

    @cached_property
    def remembered(self) -> PromptFormat:
        """It has the columns that were named for training, which count in any table that has them."""
        return PromptFormat.load(self.folder) or PromptFormat()

    def read_options(self) -> ReadOptions:
        columns = filter(None, (self.remembered.keywords_field, *KEYWORD_FIELDS))
        return replace(super().read_options(), columns=tuple(columns))

    def prompt_of_text(self, text: str) -> Prompt:
        keywords = [keyword for typed in self.settings.keywords for keyword in split_keywords(typed)]
        return Prompt(text, split_keywords(keywords))

    def prompts_of_rows(self, rows: Sequence[Record]) -> list[Prompt]:
        prompts = []
        report = LoadReport()
        for row in rows:
            key = keywords_key(row, self.remembered.keywords_field) or keywords_key(row)
            beginning_key = find_field(row, self.settings.prompt_field or "prompt")
            beginning = self.prompt_in(row) if beginning_key or key is None else ""
            prompts.append(Prompt(beginning, keywords_in(row, key), row.place))
            report.leave_out_fields(name for name in row.fields if name not in (key, beginning_key))
        report.say()
        return prompts

    def decoding_options(self, prompts: Sequence[Prompt]) -> DecodingOptions:
        if self.generator.prompt_format is None and not self.settings.require_keywords:
            raise self.untrained_on_keywords()
        if not any(prompt.keywords for prompt in prompts):
            console.say("This model generates from keywords, and was given none.")
        return super().decoding_options(prompts)

    def evaluate_on_own_data(self) -> Evaluation:
        settings = self._with_remembered_fields(self.settings)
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
        of_text = {}
        results = {}
        if settings.max_scored != 0:
            with self.autocast():
                texts = generate_for(generator, sets, options, require_keywords=settings.require_keywords)
            of_text = text_scores(texts, sets)
            results = {
                row.place: {PREDICTION: text, "coverage": coverage([row.keywords], [text])}
                for own, text in zip(sets, texts, strict=True)
                for row in own
            }
        trainer = self.trainer(generator.model)
        context = context_length(generator.model)
        block_size = min(settings.block_size or context, context)
        of_loss = loss_scores(trainer, generator, sets, block_size, settings.batch_size or BATCH_SIZE)
        return Evaluation(
            of_loss | of_text, rows=self.rows_with(results, for_keywords(read_options, settings.keywords_field))
        )

    def _with_remembered_fields(self, settings: Any) -> Any:
        fields = {"keywords_field": self.remembered.keywords_field, "text_field": self.remembered.text_field}
        if not any(fields.values()):
            return settings
        read_options = replace(ReadOptions.from_settings(settings), columns=",".join(fields.values()).split(","))
        row = next(iter(read_records(find_held_out(settings.data, read_options), read_options)), None)
        has_all = {name: row and all(find_field(row, key) for key in keys.split(",")) for name, keys in fields.items()}
        return settings.suggest(**{name: keys for name, keys in fields.items() if keys and has_all[name]})


KINDS = (KeywordKind,)
