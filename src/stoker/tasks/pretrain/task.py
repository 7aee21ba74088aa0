"""Builds the job: a corpus or a mixture of several, cut into windows, and a language model for it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from torch import nn

from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.data.text.prepared import is_prepared
from stoker.data.text.token_file import TokenFile
from stoker.data.tokenizer import Tokenizer
from stoker.generation.context_settings import ContextSettings
from stoker.models.gpt.cooccurrence import start_from_text
from stoker.models.gpt.model import GPT
from stoker.runner.task import Example, Job, Workspace
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.run_folder import RunFolder
from stoker.tasks.pretrain import PretrainSettings
from stoker.tasks.pretrain.corpus import Corpus, TextOptions, holds_tokens, open_corpus
from stoker.tasks.pretrain.evaluation import LanguageScores
from stoker.tasks.pretrain.mixture import MixedWindows, Mixture, open_mixture
from stoker.tasks.pretrain.windows import TokenWindows
from stoker.tasks.text.generating import SampleLogger
from stoker.tasks.text.model import TextModel, check_tokens_fit, describe, perplexity
from stoker.tasks.text.presets import CPU_FLOPS, MOST_PASSES_IN_A_BUDGET, largest_vocabulary
from stoker.trainer import Trainer

_SIZE_OF_RUN = ("preset", "model_size", "model_config", "n_layer", "n_embd", "max_steps", "num_epochs")


def build(settings: PretrainSettings, workspace: Workspace) -> Job:
    model = TextModel.choose(settings, workspace.origin)
    if model.pretrained and settings.is_passed("init") and settings.init != "random":
        raise InputError("--init is for a new model, and this one is pretrained. Leave it out.")
    inputs = [[name] for name in settings.train_file] if settings.weights else [settings.train_file]
    if not settings.is_given("tokenizer") and not workspace.is_reopened and any(map(holds_tokens, inputs)):
        model = replace(model, settings=replace(model.settings, tokenizer=None))  # Tokens come with their own.
    _warn_of_dropped_weights(settings, workspace)
    largest = _largest_vocabulary(settings, workspace)
    data = _open_data(model, workspace, largest)
    corpora = data.sources if isinstance(data, Mixture) else {", ".join(settings.train_file): data}
    train_tokens = sum(len(corpus.train) for corpus in corpora.values())
    model = model.fitted_to(data.tokenizer, train_tokens, workspace)
    settings = model.settings
    if data.tokenizer.vocab_size == largest:
        settings = settings.suggest(vocab_size=data.tokenizer.vocab_size)  # So that a replay learns the same.

    windows = [_windows(name, corpus, settings) for name, corpus in corpora.items()]
    own = {name: corpus.val for name, corpus in corpora.items() if settings.weights}
    held = [file for file in (data.val, *own.values()) if file and len(file) > 1]
    batch_size = settings.eval_batch_size or settings.batch_size
    scores = {file: LanguageScores(file, settings.block_size, batch_size, settings.start_token) for file in held}
    for file in [*(corpus.train for corpus in corpora.values()), *held]:
        check_tokens_fit(file, model.embeddings)
    context_settings = ContextSettings(settings.block_size, settings.start_token, from_scratch=not model.pretrained)
    job = Job(
        settings=settings,
        build_model=partial(_build_model, model, [corpus.train for corpus in corpora.values()]),
        describe_model=partial(_describe, data.tokenizer, context_settings),
        loader=SeekableLoader(windows[0], settings.batch_size, shuffle=True),
        fingerprints=data.fingerprints,
        show=partial(_show, windows[0]),
        description=(
            f"{train_tokens:,} training and {sum(map(len, held)):,} validation tokens, "
            f"from a vocabulary of {data.tokenizer.vocab_size:,}"
        ),
        notes=data.notes,
        announced=model.announced if model.pretrained else (*model.announced, "init", "betas", "momentum"),
        size=model.size,
        most_passes=4 if model.pretrained else MOST_PASSES_IN_A_BUDGET,
        starts_trained=bool(model.pretrained),
        attention_heads=settings.n_head,
        tokens_per_example=settings.block_size,
        callbacks=[SampleLogger.of_text(held[0])] if held else [],
        evaluate=scores[held[0]] if held else None,
        validation_examples=sum(len(score.loader.examples) for score in scores.values()),
    )
    if isinstance(data, Corpus):
        return job
    mixed = MixedWindows(windows, data.shares)
    return replace(
        job,
        loader=SeekableLoader(mixed, settings.batch_size),  # Each source shuffles itself.
        show=partial(_show_mixed, mixed),
        notes_on_length=partial(mixed.describe, list(corpora)),
        evaluate=partial(_score_mixture, data, scores) if held else None,
    )


def _build_model(choice: TextModel[PretrainSettings], files: Sequence[TokenFile]) -> nn.Module:
    model = choice.build()
    if choice.settings.init == "text" and not choice.origin:
        if choice.pretrained or not isinstance(model, GPT) or model.config.tied:
            raise InputError("--init text needs a new modern or llama model with an untied head. Give --init random.")
        start_from_text(model, [file.tokens for file in files])
    return model


def _largest_vocabulary(settings: PretrainSettings, workspace: Workspace) -> int | None:
    """What the run can afford, where its arithmetic is known before its data."""
    if workspace.budget:
        return largest_vocabulary(workspace.budget.flops())
    is_all_picked = not any(map(settings.is_given, _SIZE_OF_RUN))
    return largest_vocabulary(CPU_FLOPS) if is_all_picked and workspace.device.type == "cpu" else None


def _warn_of_dropped_weights(settings: PretrainSettings, workspace: Workspace) -> None:
    if not workspace.origin or settings.weights or len(settings.train_file) < 2:
        return
    parent = RunFolder(workspace.origin.parent)
    if parent.exists() and (weights := parent.config().get("weights")):
        console.warn(
            f"the parent mixed its inputs by --weights {' '.join(f'{weight:g}' for weight in weights)}, but this fork "
            "names its own, and reads them as one corpus. Give --weights again for a mixture."
        )


def _open_data(model: TextModel[PretrainSettings], workspace: Workspace, largest: int | None) -> Corpus | Mixture:
    settings = model.settings
    train = settings.train_file
    options = replace(TextOptions.from_settings(settings), tokenizer=model.tokenizer_name, largest_vocabulary=largest)
    if settings.weights:
        return open_mixture(
            train, settings.weights, settings.val_file, options, workspace.data, as_kept=workspace.is_reopened
        )
    if workspace.is_reopened and is_prepared(workspace.data):
        kept = open_corpus([str(workspace.data)], (), TextOptions(), workspace.data)
        if kept.val or workspace.fingerprints.get("val", "none") == "none":  # Else it validates on others' tokens.
            return kept
    return workspace.read_data(
        lambda legacy: open_corpus(train, settings.val_file, replace(options, legacy=legacy), workspace.data),
        lambda corpus: corpus.fingerprints,
    )


def _describe(tokenizer: Tokenizer, context_settings: ContextSettings, model: nn.Module, folder: Path) -> None:
    describe(tokenizer, model, folder)
    context_settings.save(folder)


def _windows(name: str, corpus: Corpus, settings: PretrainSettings) -> TokenWindows:
    windows = TokenWindows(corpus.train, settings.block_size, for_training=True, start_token=settings.start_token)
    if not len(windows):
        raise InputError(
            f"{name} gives {len(corpus.train):,} training tokens, too short for one block of "
            f"{settings.block_size} and the token after it. Give more text, or a smaller --block-size."
        )
    return windows


def _score_mixture(mixture: Mixture, scores: dict[TokenFile, LanguageScores], trainer: Trainer) -> dict[str, float]:
    """Each source's loss. The loss of the whole is that on --val-file, or else theirs in the shares of training."""
    losses = {name: scores[c.val](trainer)["loss"] for name, c in mixture.sources.items() if c.val in scores}
    by_source = {f"loss/{name}": loss for name, loss in losses.items()}
    if mixture.val in scores:
        return scores[mixture.val](trainer) | by_source
    shares = [share for name, share in zip(mixture.sources, mixture.shares, strict=True) if name in losses]
    loss = fmean(losses.values(), shares if any(shares) else None)
    return {"loss": loss, "perplexity": perplexity(loss)} | by_source


def _show_mixed(mixed: MixedWindows, batch: BatchIndices) -> list[Example]:
    shown: dict[int, Example] = {}
    for windows, part, rows in mixed.parts(batch):
        shown.update(zip(rows.tolist(), _show(windows, part), strict=True))
    return [shown[row] for row in sorted(shown)]


def _show(windows: TokenWindows, batch: BatchIndices) -> list[Example]:
    file = windows.file
    length = windows.stride + 1
    return [
        Example(
            file.tokenizer.decode(windows.tokens_at(start), show_special=True),
            ", ".join(file.sources(start, start + length)),
        )
        for start in windows.starts(batch).tolist()
    ]
