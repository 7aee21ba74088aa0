"""Builds the job: rows of keywords and text, and a language model for them."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from torch import nn

from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.data.text.special_tokens import with_special_tokens
from stoker.data.tokenizer import Tokenizer, build_tokenizer, is_named
from stoker.generation.generator import Prompt
from stoker.generation.keywords.matching import coverage, is_unspaced
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.generation.options import DecodingOptions
from stoker.models.huggingface.tuning import ready_for_rows
from stoker.runner.task import Example, Job, Workspace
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

# Writing costs far more than scoring, so each evaluation writes, greedily, for this many validation sets only.
COVERAGE_SETS = 64
SAMPLED_SETS = 4
WRITING_COST = 6
"""Writing a passage takes about as long as scoring this many."""


def build(settings: KeywordsSettings, workspace: Workspace) -> Job:
    """Read the rows, and choose the tokenizer, the model and the recipe for them."""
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
    passages = (row.text for row in train_rows + val_rows)
    tokenizer = with_special_tokens(tokenizer, passages, settings.special_tokens, data.read_options)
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
    val_loader = SeekableLoader(val_examples, settings.eval_batch_size or settings.batch_size)
    score = partial(_score, val_loader, val_examples, _prompts(val_rows, COVERAGE_SETS), greedy)
    passages_of_samples = [group[0].text for group in sample_sets(val_rows, SAMPLED_SETS)]
    return Job(
        settings=settings,
        build_model=partial(_build_model, model),
        describe_model=partial(_describe, tokenizer, form),
        loader=LengthGroupedLoader(examples, settings.batch_size, shuffle=True),
        fingerprints=data.fingerprints | {"tokenizer": tokenizer.fingerprint},
        show=partial(_show, examples),
        description=(
            f"{len(train_rows):,} training and {len(val_rows):,} validation rows, "
            f"from a vocabulary of {tokenizer.vocab_size:,}"
        ),
        notes=data.read_options.report.lines(),
        announced=model.announced,
        starts_trained=bool(model.pretrained),
        size=model.size,
        lengths=examples.lengths,
        attention_heads=settings.n_head,
        tokens_per_example=None,
        callbacks=[SampleLogger(tokenizer, _prompts(val_rows, SAMPLED_SETS), greedy, form, passages_of_samples)],
        evaluate=score if val_rows else None,
        validation_examples=len(val_rows) + WRITING_COST * min(COVERAGE_SETS, len(val_rows)),
        most_passes=4 if model.pretrained else 20,
        evaluates_each_epoch=True,
    )


def _texts(rows: Sequence[KeywordRow], spaced: bool) -> Iterator[str]:
    """Yield all that a new tokenizer must be able to write, spaced as the model will see it."""
    form = PromptFormat(space=" " if spaced else "")
    yield form.separator
    for row in rows:
        yield form.keyword_text(row.keywords) + form.space + form.closer + form.space + row.text


def _prompts(rows: Sequence[KeywordRow], most: int) -> list[Prompt]:
    return [Prompt(keywords=group[0].keywords) for group in sample_sets(rows, most)]


def _build_model(choice: TextModel[KeywordsSettings]) -> nn.Module:
    model = ready_for_rows(choice.build()).train()
    if choice.settings.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)
    return model


def _describe(tokenizer: Tokenizer, form: PromptFormat, model: nn.Module, folder: Path) -> None:
    describe(tokenizer, model, folder)
    form.save(folder)


def _score(
    loader: SeekableLoader,
    examples: KeywordExamples,
    prompts: Sequence[Prompt],
    options: DecodingOptions,
    trainer: Trainer,
) -> dict[str, float]:
    loss = trainer.evaluate(loader)["loss"]
    outputs = generate_in_training(trainer, examples.tokenizer, prompts, options, examples.format)
    covered = coverage([prompt.keywords for prompt in prompts], [output.text for output in outputs])
    return {"loss": loss, "perplexity": perplexity(loss), "coverage": covered}


def _show(examples: KeywordExamples, batch_indices: BatchIndices) -> list[Example]:
    batch = examples.fetch(batch_indices)
    shown = []
    for index, inputs, labels in zip(batch_indices.indices, batch["input_ids"], batch["shift_labels"], strict=True):
        last = int((labels != IGNORED).nonzero()[-1])
        text = examples.tokenizer.decode([*inputs[: last + 1], labels[last]], show_special=True)
        shown.append(Example(text, examples.rows[index].place))
    return shown
