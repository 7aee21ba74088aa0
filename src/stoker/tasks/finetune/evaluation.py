"""`stoker evaluate` on conversations or pairs: how likely the model finds their answers, and what it writes."""

from functools import partial
from pathlib import Path

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.dataset import load_held_out
from stoker.data.chat.rows import Columns
from stoker.data.loader import SeekableLoader
from stoker.data.readers import ReadOptions
from stoker.models.huggingface.scoring import score_targets_only
from stoker.models.language import context_length, load_language_model, prepare_for_decoding
from stoker.runner.plan import scoring_trainer
from stoker.runtime import console
from stoker.runtime.device import autocast, choose_device, choose_precision
from stoker.tasks.finetune import ChatEvaluationSettings
from stoker.tasks.finetune.batches import Batches, pair_loss
from stoker.tasks.finetune.recipe import rows_at_once
from stoker.tasks.finetune.scores import answer_scores

BATCH_SIZE = 32


def evaluate(folder: Path, settings: ChatEvaluationSettings) -> dict[str, float]:
    """Score the model in a folder. Pairs get written answers only if `--max-scored` asks for them."""
    device = choose_device(settings.device)
    precision = choose_precision(settings.precision, device)
    chat = ChatFormat.load(folder, system=settings.system)
    model = load_language_model(folder)
    columns = Columns(settings.prompt_field, settings.response_field)
    if columns == Columns():
        columns = chat.columns
    read_options = ReadOptions.from_settings(settings)
    block_size = getattr(settings, "block_size", None)
    examples, chat = load_held_out(
        settings.data, chat, read_options, columns, context=context_length(model), block_size=block_size
    )
    read_options.report.say()

    score_targets_only(model)
    prepare_for_decoding(model, device, precision)
    loader = SeekableLoader(Batches(examples), settings.batch_size or rows_at_once(examples, BATCH_SIZE, device))
    if examples.is_pairs:
        found = scoring_trainer(model, precision, partial(pair_loss, 1.0), "examples").evaluate(loader)
        scores = {"preference_accuracy": found["preference_accuracy"], "pairs": len(examples)}
    else:
        scores = scoring_trainer(model, precision).evaluate(loader) | {"count": int(examples.target_counts.sum())}
    max_scored = settings.max_scored or 0 if examples.is_pairs else settings.max_scored
    if max_scored and max_scored < len(examples.rows):
        console.say(f"Exact match, chrF and ended are from answers to {max_scored:,} of {len(examples.rows):,} rows.")
    with autocast(device, precision):
        written, _ = answer_scores(
            model,
            chat,
            examples.rows,
            max_scored,
            max_new_tokens=settings.max_new_tokens,
            rows_at_once=settings.batch_size,
        )
    return scores | written
