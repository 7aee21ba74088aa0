"""The keywords task: rows of keywords and text, and a language model for them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.data.readers import ReadOptions
from stoker.data.rows import RowStore, are_few
from stoker.data.text.special_tokens import with_special_tokens
from stoker.data.tokenizer import build_tokenizer, is_named
from stoker.generation.generator import Generator
from stoker.generation.keywords.matching import coverage, is_unspaced
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.model_kind import Evaluation, ModelKind
from stoker.models.huggingface.tuning import ready_for_rows
from stoker.runner.task import Example, Sample, Task, Workspace, fingerprint_with_heads
from stoker.runtime.errors import InputError
from stoker.runtime.labels import IGNORED
from stoker.runtime.modes import uncompiled
from stoker.tasks.keywords import KeywordsSettings
from stoker.tasks.keywords.dataset import KeywordDataset, LengthGroupedLoader
from stoker.tasks.keywords.recipe import fit_to_rows
from stoker.tasks.keywords.rows import KeywordRow, fingerprint, read_split, sample_sets
from stoker.tasks.keywords.scores import generate_for, loss_scores, text_scores
from stoker.tasks.text import DEFAULT_BEAMS, DecodingSettings
from stoker.tasks.text.model import TextModel, describe, perplexity
from stoker.trainer import Trainer

# Generating costs far more than scoring, so an evaluation does it for this many keyword sets only.
GENERATED_SETS = 64
SAMPLES = 4
GENERATING_COST = 6
"""Generating a passage greedily takes about as long as scoring this many."""


class KeywordsTask(Task[KeywordsSettings]):
    """A language model learns to generate each passage after its keywords."""

    evaluates_each_epoch = True

    def __init__(self, settings: KeywordsSettings, workspace: Workspace) -> None:
        model = TextModel.choose(settings, workspace.origin)
        is_resumed = bool(workspace.fingerprints)
        name = model.tokenizer_name
        if workspace.origin and is_named(name) and not Path(str(name)).exists() and is_resumed:
            name = str(workspace.origin)  # The checkpoint has a copy.
        tokenizer = build_tokenizer(name, list, model.settings.vocab_size) if is_named(name) else None

        read_options = ReadOptions.from_settings(settings)
        store = RowStore(workspace.data, vars, KeywordRow.from_json)
        is_checked = not is_resumed or store.path.exists()  # A run with no copy of its rows must read them as it did.
        read_files = partial(read_split, settings, read_options, tokenizer, is_checked=is_checked)
        self.rows = rows = store.rows_for_run(read_files, is_reopened=workspace.is_reopened, is_resumed=is_resumed)

        spaced = not is_unspaced(row.text for row in rows.train[:: max(1, len(rows.train) // 200)])
        if tokenizer is None:
            # By characters, a keyword is a long string to copy; as a token or two, it is learnt much sooner.
            texts = partial(_texts, rows.train + rows.val, spaced)
            tokenizer = build_tokenizer(name or ("bpe" if spaced else None), texts, model.settings.vocab_size)
        passages = (row.text for row in rows.train + rows.val)
        tokenizer = with_special_tokens(tokenizer, passages, settings.special_tokens, read_options)
        self.model, prompt_format = fit_to_rows(model, tokenizer, rows.train, spaced, workspace)
        self.settings = settings = self.model.settings
        prompt_format = replace(
            prompt_format, keywords_field=settings.keywords_field or "", text_field=settings.text_field or ""
        )

        dataset = partial(
            KeywordDataset, tokenizer=tokenizer, prompt_format=prompt_format, block_size=settings.block_size
        )
        self.examples = dataset(rows.train, shuffle_keywords=True, extra_keywords=settings.extra_keywords)
        val_examples = dataset(sorted(rows.val, key=lambda row: len(row.text)))
        _account_for_cut_rows(self.examples, val_examples, settings, read_options)
        self.loader = LengthGroupedLoader(self.examples, settings.batch_size, shuffle=True)
        self.val_loader = SeekableLoader(val_examples, settings.eval_batch_size or settings.batch_size)
        self.load_report = read_options.report
        if not is_resumed:
            store.write(rows)

        self.fingerprints = {
            "train": fingerprint(rows.train),
            "val": fingerprint(rows.val),
            "tokenizer": tokenizer.fingerprint,
        }
        self.description = (
            f"{len(rows.train):,} training and {len(rows.val):,} validation rows, "
            f"from a vocabulary of {tokenizer.vocab_size:,}"
        )
        if (sets := len(sample_sets(rows.val))) > GENERATED_SETS:
            self.score_notes = [f"Coverage, BLEU and repetition are of {GENERATED_SETS} of the {sets:,} keyword sets."]
        self.announced = self.model.announced
        self.initial_weights = "pretrained" if model.pretrained else "random"
        self.max_useful_epochs = 4 if model.pretrained else 20
        self.size = self.model.size
        self.example_lengths = np.asarray(self.examples.lengths)
        self.validation_size = len(rows.val) + GENERATING_COST * min(GENERATED_SETS, len(rows.val))
        self.has_test_split = bool(self.rows.test)

    def build_model(self) -> nn.Module:
        model = ready_for_rows(self.model.build()).train()
        if self.settings.freeze_embeddings:
            model.get_input_embeddings().requires_grad_(False)
            model.get_output_embeddings().requires_grad_(False)
        return model

    def save_config(self, model: nn.Module, folder: Path) -> None:
        describe(self.examples.tokenizer, model, folder)
        self.examples.format.save(folder)

    def model_fingerprint(self, model: nn.Module) -> str:
        return fingerprint_with_heads(model, self.settings.n_head)

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        """The weights before training get every score, for the closing table. On the way, the quick ones will do."""
        if not trainer.steps_done:
            scores = self._all_scores(trainer, self.rows.val)
            return {name: value for name, value in scores.items() if not isinstance(value, str)}
        loss = trainer.evaluate(self.val_loader)["loss"]
        sets, texts = self._generate(trainer, self.rows.val, num_beams=1)
        covered = coverage([rows[0].keywords for rows in sets], texts)
        return {"loss": loss, "perplexity": perplexity(loss), "coverage": covered}

    def load_saved(self, saved: ModelKind) -> Trainer:
        return saved.trainer(ready_for_rows(saved.load()))

    def evaluate_saved(self, trainer: Trainer) -> Evaluation:
        return Evaluation(self._all_scores(trainer, self.rows.val))

    def evaluate_test(self, trainer: Trainer) -> dict[str, Any]:
        return self._all_scores(trainer, self.rows.test)

    def notes(self, examples_trained_on: int) -> list[str]:
        return self.load_report.lines()

    def show(self, batch: BatchIndices) -> list[Example]:
        tensors = self.examples.fetch(batch)
        shown = []
        for index, inputs, labels in zip(batch.indices, tensors["input_ids"], tensors["shift_labels"], strict=True):
            last = int((labels != IGNORED).nonzero()[-1])
            text = self.examples.tokenizer.decode([*inputs[: last + 1], labels[last]], show_special=True)
            shown.append(Example(text, self.examples.rows[index].place))
        return shown

    def _all_scores(self, trainer: Trainer, rows: Sequence[KeywordRow]) -> dict[str, Any]:
        """Those of `stoker evaluate`. A time budget is better spent on training than on beams."""
        sets, texts = self._generate(trainer, rows, num_beams=1 if self.settings.time_budget else DEFAULT_BEAMS)
        batch_size = self.val_loader.batch_size
        of_loss = loss_scores(
            trainer, self._generator(trainer), sample_sets(rows), self.settings.block_size, batch_size
        )
        return of_loss | text_scores(texts, sets)

    def _generate(
        self, trainer: Trainer, rows: Sequence[KeywordRow], num_beams: int
    ) -> tuple[list[list[KeywordRow]], list[str]]:
        """Every rank generates the same text, so that sharded weights are gathered in step."""
        sets = sample_sets(rows, GENERATED_SETS)
        options = DecodingSettings(num_beams=num_beams, temperature=0).decoding(self.examples.format)
        with uncompiled(), trainer.backend.autocast():
            texts = generate_for(self._generator(trainer), sets, options)
        samples = [Sample(", ".join(own[0].keywords), text, own[0].text) for own, text in zip(sets, texts, strict=True)]
        self.samples = samples[:: max(1, len(samples) // SAMPLES)][:SAMPLES]
        return sets, texts

    def _generator(self, trainer: Trainer) -> Generator:
        return Generator(trainer.unwrap_model(), self.examples.tokenizer, self.examples.format, rows=GENERATED_SETS)


def _account_for_cut_rows(
    train: KeywordDataset, val: KeywordDataset, settings: KeywordsSettings, read_options: ReadOptions
) -> None:
    if not (cut := train.cut + val.cut):
        return
    total = len(train) + len(val)
    too_long = f"{cut:,} of {total:,} rows are longer than {settings.block_size:,} tokens"
    if not (are_few(cut, total) or settings.is_given("block_size")):
        raise InputError(
            f"{too_long}, and would lose their end. Shorten them, raise --block-size if the model allows, "
            f"or give --block-size {settings.block_size} to have them cut."
        )
    read_options.report.note(f"{too_long} (--block-size), and are cut.")


def _texts(rows: Sequence[KeywordRow], spaced: bool) -> Iterator[str]:
    """Yield all that a new tokenizer must be able to spell, spaced as the model will see it."""
    form = PromptFormat(space=" " if spaced else "")
    yield form.separator
    for row in rows:
        yield form.keyword_text(row.keywords) + form.space + form.closer + form.space + row.text
