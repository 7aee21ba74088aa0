"""What `stoker keywords` picks when it is not told: the recipe, the block size and the limits of decoding."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from stoker.data.tokenizer import Tokenizer
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.generation.options import PENALTY_WINDOW
from stoker.models.language import context_length, new_language_model
from stoker.runner.task import Workspace
from stoker.tasks.keywords import KeywordsSettings
from stoker.tasks.keywords.rows import KeywordRow
from stoker.tasks.keywords.scores import repeated_share
from stoker.tasks.text.model import TextModel

MEASURED_ROWS = 2000
LONGEST_PICKED_BLOCK = 1024
# Passages are short, so it takes this many to give the matrix products and the optimizer's step their due.
FINE_TUNING_BATCH = 32
# Copying keywords is a new skill, and takes a higher learning rate than a new subject does. Larger models get less.
FINE_TUNING_LEARNING_RATE = 3e-4
TUNED_ON_PARAMETERS = 82e6
LARGE_VOCABULARY = 30_000


def fit_to_rows(
    model: TextModel[KeywordsSettings],
    tokenizer: Tokenizer,
    rows: Sequence[KeywordRow],
    spaced: bool,
    workspace: Workspace,
) -> tuple[TextModel[KeywordsSettings], PromptFormat]:
    """Return the model with every setting resolved, and the prompt format for it."""
    form = (model.pretrained and PromptFormat.load(model.pretrained)) or PromptFormat.for_tokenizer(
        tokenizer, spaced=spaced, start_token=model.settings.start_token
    )
    sample = rows[:: max(1, len(rows) // MEASURED_ROWS)]
    passages = [form.passage_ids(tokenizer, row.text) for row in sample]
    lengths = [
        len(form.prompt_ids(tokenizer, row.keywords)) + len(ids) for row, ids in zip(sample, passages, strict=True)
    ]
    model = model.fitted_to(tokenizer, int(np.mean(lengths) * len(rows)), workspace)
    if model.pretrained:
        settings = _for_fine_tuning(model, len(rows), spaced, workspace.ranks)
    else:
        settings = _from_scratch(model.settings, len(rows), lengths, workspace.ranks)
        form = replace(form, frequency_penalty=0.0 if spaced else _frequency_penalty(sample))
    form = replace(form, max_new_tokens=_with_room([*map(len, passages)]), no_repeat_ngram_size=_rare_repeat(passages))
    # A new model learns to copy its keywords far sooner if a token is read and written by the same weights.
    return replace(model, settings=settings, tie_embeddings=True), form


def _for_fine_tuning(model: TextModel[KeywordsSettings], rows: int, spaced: bool, ranks: int) -> KeywordsSettings:
    settings = model.settings
    with torch.device("meta"):
        meta_model = new_language_model(model.pretrained or "")
    # A pretrained embedding knows the words that training never shows, and staying put keeps them usable as keywords.
    # It also spares the head's gradient and its share of the optimizer. On a script it hardly knows, it must learn.
    knows_the_words = spaced and model.vocab_size >= LARGE_VOCABULARY
    settings = settings.suggest(freeze_embeddings=knows_the_words, block_size=context_length(meta_model))
    if settings.model_size:
        return settings
    if settings.optimizer == "adamw":
        parameters = sum(weight.numel() for weight in meta_model.parameters())
        learning_rate = FINE_TUNING_LEARNING_RATE * min(1.0, math.sqrt(TUNED_ON_PARAMETERS / parameters))
        settings = settings.suggest(learning_rate=float(f"{learning_rate:.1e}"))
    settings = settings.suggest(batch_size=FINE_TUNING_BATCH, scheduler="warmuplinear")
    per_update = settings.batch_plan(ranks).examples_per_update
    settings = settings.suggest(num_epochs=_epochs(rows, per_update, fewest_updates=100, most_epochs=3))
    epochs = settings.num_epochs if settings.max_steps == -1 else settings.max_steps * per_update / rows
    # Nothing is overfitted in a single epoch, so dropout would only slow it.
    return settings.suggest(dropout=0.0) if epochs <= 1 else settings


def _from_scratch(settings: KeywordsSettings, rows: int, lengths: Sequence[int], ranks: int) -> KeywordsSettings:
    settings = settings.suggest(freeze_embeddings=False)
    if settings.model_size:
        return settings
    limit = LONGEST_PICKED_BLOCK
    if settings.model_config:
        with torch.device("meta"):
            limit = context_length(new_language_model(settings.model_config))
    # A batch is padded to its own longest row, so a roomy block costs nothing.
    settings = settings.suggest(block_size=min(limit, _with_room(lengths)))
    if settings.preset:
        return settings
    epochs = _epochs(rows, settings.batch_plan(ranks).examples_per_update, fewest_updates=600, most_epochs=20)
    return settings.suggest(max_steps=-1, num_epochs=epochs)


def _epochs(rows: int, per_update: int, *, fewest_updates: int, most_epochs: int) -> int:
    return min(most_epochs, math.ceil(fewest_updates * per_update / rows))


def _with_room(lengths: Sequence[int]) -> int:
    """Return a round length that holds all but the rarest of these, with a quarter to spare."""
    return 32 * math.ceil(1.25 * max(1.0, float(np.quantile(lengths, 0.99))) / 32)


def _rare_repeat(passages: Sequence[Sequence[int]]) -> int:
    """Return the shortest run of tokens that under 5% of the passages repeat, or 0 if they repeat even long ones.

    Beam search drifts into loops. Banning what real passages hardly do stops that, for any tokenizer and genre.
    """
    repeating = passages
    for size in range(2, 33):
        repeating = [ids for ids in repeating if repeated_share([ids], size)]
        if len(repeating) < 0.05 * len(passages):
            return size
    return 0


def _frequency_penalty(rows: Sequence[KeywordRow]) -> float:
    """Return a penalty that is higher the less the passages reuse their characters: 1.4 at 6%, and 0.7 at 24%.

    A small model of characters soon learns that they recur, and its likeliest text then reuses half of them. A ban
    on repeated runs only makes it shuffle the same few.
    """
    passages = [[each for each in row.text[:PENALTY_WINDOW] if each.isalnum()] for row in rows]
    share = repeated_share(passages, 1)
    return round(math.log(1 / max(share, 0.02)) / 2, 1)
