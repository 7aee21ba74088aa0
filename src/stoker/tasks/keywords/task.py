"""The keywords task: rows of keywords and text, and a language model for them."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.data.text.special_tokens import with_special_tokens
from stoker.data.tokenizer import build_tokenizer, is_named
from stoker.generation.generator import Prompt
from stoker.generation.keywords.matching import coverage, is_unspaced
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.generation.options import DecodingOptions
from stoker.model_kind import ModelKind
from stoker.models.huggingface.tuning import ready_for_rows
from stoker.runner.task import Example, Task, Workspace, fingerprint_with_heads
from stoker.runtime import console
from stoker.runtime.labels import IGNORED
from stoker.tasks.keywords import KeywordsSettings
from stoker.tasks.keywords.data import read_data
from stoker.tasks.keywords.examples import KeywordExamples, LengthGroupedLoader
from stoker.tasks.keywords.recipe import fit_to_rows
from stoker.tasks.keywords.rows import KeywordRow, sample_sets
from stoker.tasks.keywords.word_rules import WORD_RULES
from stoker.tasks.text.generating import SampleLogger, generate_in_training
from stoker.tasks.text.model import TextModel, describe, perplexity
from stoker.trainer import Trainer

# Generating costs far more than scoring, so each evaluation does it, greedily, for this many validation sets only.
COVERAGE_SETS = 64
SAMPLED_SETS = 4
GENERATING_COST = 6
"""Generating a passage takes about as long as scoring this many."""


class KeywordsTask(Task[KeywordsSettings]):
    """A language model learns to write each passage after its keywords."""

    evaluates_each_epoch = True

    def __init__(self, settings: KeywordsSettings, workspace: Workspace) -> None:
        model = TextModel.choose(settings, workspace.origin)
        data = read_data(settings, workspace)
        train_rows = data.train
        val_rows = data.val
        spaced = not is_unspaced(row.text for row in train_rows[:: max(1, len(train_rows) // 200)])
        # By characters, a keyword is a long string to copy; as a token or two, it is learnt much sooner.
        name = model.tokenizer_name or ("bpe" if spaced else None)
        if workspace.origin and is_named(name) and not Path(str(name)).exists() and workspace.fingerprints:
            name = str(workspace.origin)  # The checkpoint has a copy.
        tokenizer = build_tokenizer(name, partial(_texts, train_rows + val_rows, spaced), model.settings.vocab_size)
        texts = (row.text for row in train_rows + val_rows)
        tokenizer = with_special_tokens(tokenizer, texts, settings.special_tokens, data.read_options)
        model, form = fit_to_rows(model, tokenizer, train_rows, spaced, workspace)
        settings = model.settings

        rules = WORD_RULES[settings.word_rules]
        examples = KeywordExamples(
            train_rows,
            tokenizer,
            form,
            settings.block_size,
            shuffle_keywords=True,
            extra_keywords=settings.extra_keywords,
            rules=rules,
        )
        val_examples = KeywordExamples(
            sorted(val_rows, key=lambda row: len(row.text)), tokenizer, form, settings.block_size, rules=rules
        )
        if examples.cut or val_examples.cut:
            console.warn(
                f"{examples.cut:,} training and {val_examples.cut:,} validation rows are longer than "
                f"--block-size {settings.block_size}, and were cut."
            )
        greedy = DecodingOptions(
            temperature=0,
            max_new_tokens=form.max_new_tokens,
            no_repeat_ngram_size=form.no_repeat_ngram_size,
            frequency_penalty=form.frequency_penalty,
        )

        self.settings = settings
        self.model = model
        self.examples = examples
        self.loader = LengthGroupedLoader(examples, settings.batch_size, shuffle=True)
        self.val_loader = SeekableLoader(val_examples, settings.eval_batch_size or settings.batch_size)
        self.val_prompts = _prompts(val_rows, COVERAGE_SETS)
        self.greedy = greedy
        self.load_report = data.read_options.report

        self.fingerprints = data.fingerprints | {"tokenizer": tokenizer.fingerprint}
        self.description = (
            f"{len(train_rows):,} training and {len(val_rows):,} validation rows, "
            f"from a vocabulary of {tokenizer.vocab_size:,}"
        )
        self.announced = model.announced
        self.initial_weights = "pretrained" if model.pretrained else "random"
        self.max_useful_epochs = 4 if model.pretrained else 20
        self.size = model.size
        self.example_lengths = np.asarray(examples.lengths)
        self.validation_size = len(val_rows) + GENERATING_COST * min(COVERAGE_SETS, len(val_rows))
        passages = [group[0].text for group in sample_sets(val_rows, SAMPLED_SETS)]
        self.callbacks = [SampleLogger(tokenizer, _prompts(val_rows, SAMPLED_SETS), greedy, form, passages)]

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
        loss = trainer.evaluate(self.val_loader)["loss"]
        prompts = self.val_prompts
        completions = generate_in_training(trainer, self.examples.tokenizer, prompts, self.greedy, self.examples.format)
        covered = coverage([prompt.keywords for prompt in prompts], [completion.text for completion in completions])
        return {"loss": loss, "perplexity": perplexity(loss), "coverage": covered}

    def evaluate_saved(self, saved: ModelKind) -> dict[str, float]:
        return self.evaluate(saved.trainer(ready_for_rows(saved.load())))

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


def _texts(rows: Sequence[KeywordRow], spaced: bool) -> Iterator[str]:
    """Yield all that a new tokenizer must be able to write, spaced as the model will see it."""
    form = PromptFormat(space=" " if spaced else "")
    yield form.separator
    for row in rows:
        yield form.keyword_text(row.keywords) + form.space + form.closer + form.space + row.text


def _prompts(rows: Sequence[KeywordRow], most: int) -> list[Prompt]:
    return [Prompt(keywords=group[0].keywords) for group in sample_sets(rows, most)]
