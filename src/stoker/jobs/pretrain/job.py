"""Builds the job: a corpus, cut into windows, and a language model for it."""

from dataclasses import replace
from functools import partial

from stoker.data.corpus import Corpus, TextOptions, holds_tokens, open_corpus
from stoker.data.loader import Draw, SeekableLoader
from stoker.data.text.prepared import is_prepared
from stoker.data.windows import TokenWindows
from stoker.jobs.pretrain import PretrainSettings
from stoker.jobs.pretrain.evaluation import LanguageScores
from stoker.jobs.runner.job import Example, Job, Workspace
from stoker.jobs.text.model import TextModel, describe
from stoker.jobs.text.writing import Samples
from stoker.runtime.errors import InputError


def build(settings: PretrainSettings, workspace: Workspace) -> Job:
    model = TextModel.choose(settings, workspace.origin)
    if not settings.is_given("tokenizer") and not workspace.is_reopened and holds_tokens(settings.train_file):
        model = replace(model, settings=replace(model.settings, tokenizer=None))  # Tokens come with their own.
    corpus = _open_corpus(model, workspace)
    model = model.fitted_to(corpus.tokenizer, len(corpus.train), workspace.device)
    settings = model.settings

    windows = TokenWindows(corpus.train, settings.block_size, for_training=True)
    if not len(windows):
        raise InputError(
            f"{', '.join(settings.train_file)} gives {len(corpus.train):,} training tokens, too short for one block of "
            f"{settings.block_size} and the token after it. Give more text, or a smaller --block-size."
        )
    has_validation = corpus.val is not None and len(corpus.val) > 1
    batch_size = settings.eval_batch_size or settings.batch_size
    scores = LanguageScores(corpus.val, settings.block_size, batch_size) if corpus.val and has_validation else None
    return Job(
        settings=settings,
        build_model=model.build,
        describe_model=partial(describe, corpus.tokenizer),
        loader=SeekableLoader(windows, settings.batch_size, shuffle=True),
        fingerprints=corpus.fingerprints,
        show=partial(_show, windows),
        description=(
            f"{len(corpus.train):,} training and {len(corpus.val or ()):,} validation tokens, "
            f"from a vocabulary of {corpus.tokenizer.vocab_size:,}"
        ),
        announced=model.announced,
        attention_heads=settings.n_head,
        tokens_per_example=settings.block_size,
        callbacks=[Samples.of_text(corpus.val)] if corpus.val and scores else [],
        evaluate=scores,
        validation_examples=len(scores.loader.examples) if scores else 0,
    )


def _open_corpus(model: TextModel[PretrainSettings], workspace: Workspace) -> Corpus:
    settings = model.settings
    if workspace.is_reopened and is_prepared(workspace.data):
        return open_corpus([str(workspace.data)], (), TextOptions(), workspace.data)
    options = replace(TextOptions.from_settings(settings), tokenizer=model.tokenizer_name)
    return open_corpus(settings.train_file, settings.val_file, options, workspace.data)


def _show(windows: TokenWindows, draw: Draw) -> list[Example]:
    file = windows.file
    length = windows.block_size + 1
    return [
        Example(
            file.tokenizer.decode(file.tokens[start : start + length].tolist(), show_special=True),
            ", ".join(file.sources(start, start + length)),
        )
        for start in windows.starts(draw).tolist()
    ]
