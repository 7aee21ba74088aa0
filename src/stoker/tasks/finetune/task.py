"""Builds the job: conversations or pairs, and a chat model for them."""

from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.dataset import ChatData, encode_split, read_split
from stoker.data.chat.preview import marked, preview
from stoker.data.chat.rows import Columns
from stoker.data.chat.stored_rows import read_rows, write_rows
from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.data.readers import ReadOptions
from stoker.models.language import context_length
from stoker.runner.task import Example, Job, Workspace
from stoker.runtime import console
from stoker.runtime.device import autocast, choose_precision, varying_shapes
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_file, read_json, write_json
from stoker.runtime.weights import read_weights, write_weights
from stoker.tasks.finetune import FinetuneSettings
from stoker.tasks.finetune.batches import Batches, pair_loss
from stoker.tasks.finetune.model import ChatModel
from stoker.tasks.finetune.recipe import has_labels, length_for, with_recipe
from stoker.tasks.finetune.validation import BeforeAndAfter, validate

# Writing an answer takes about as long as scoring this many.
WRITING_COST = 6


def build(settings: FinetuneSettings, workspace: Workspace) -> Job:
    """Read the rows in the model's template, and choose the recipe for them."""
    model = ChatModel.choose(settings, workspace.device, workspace.origin)
    meta_model = model.meta_model()
    data = _load(model, context_length(meta_model), workspace)
    settings = with_recipe(model.settings, data, meta_model, workspace)

    is_pairs = data.train.is_pairs
    reference = _reference(settings, data, workspace) if is_pairs else {}
    rows = len(data.val or ())
    evaluate = None
    if data.val:
        loader = SeekableLoader(
            Batches(data.val, reference.get("val")), settings.eval_batch_size or settings.batch_size
        )
        evaluate = partial(validate, loader, data.val, data.chat, settings.max_scored)
    scored = min(settings.max_scored or 0, rows)
    sampled = []
    if 0 < scored < rows:
        sampled = [f"Exact match, chrf and ended are of {scored:,} of the {rows:,} validation rows (--max-scored)."]
    # On labels the loss rises with the model's confidence while its answers still improve.
    watches_answers = 2 * scored >= rows > 0 and has_labels(data.train)
    return Job(
        settings=settings,
        build_model=partial(model.build, data.chat),
        describe_model=partial(model.describe, data.chat),
        loader=SeekableLoader(Batches(data.train, reference.get("train")), settings.batch_size, shuffle=True),
        fingerprints={
            "train": data.train.fingerprint,
            "val": data.val.fingerprint if data.val else "",
            "tokenizer": data.chat.tokenizer.fingerprint,
            **model.fingerprints,
        },
        show=partial(_show, data),
        description=data.description,
        notes=[*data.notes, *sampled, preview(data.train, data.chat.tokenizer)],
        announced=("model", "lora_rank", "num_epochs" if settings.max_steps == -1 else "max_steps", "max_scored"),
        loss=partial(pair_loss, settings.dpo_beta) if is_pairs else None,
        count="examples" if is_pairs else None,
        unit="pairs" if is_pairs else "tokens",
        tokens_per_example=None,
        starts_trained=True,
        size=model.size(meta_model),
        most_passes=length_for(data.train).most_epochs,
        lengths=data.train.lengths,
        callbacks=[BeforeAndAfter(sampled)],
        evaluate=evaluate,
        validation_examples=rows + WRITING_COST * scored,
        watched="exact_match" if watches_answers else "loss",
        higher_is_better=watches_answers,
    )


def _load(model: ChatModel, context: int, workspace: Workspace) -> ChatData:
    settings = model.settings
    # A checkpoint holds the template in full, should the file be gone.
    is_stored = workspace.origin is not None and not settings.is_passed("chat_template")
    chat = ChatFormat.load(
        model.folder,
        template_file=None if is_stored else settings.chat_template,
        system=settings.system,
        today=_first_day(workspace.data),
    )
    chat = replace(chat, prompt_field=settings.prompt_field, response_field=settings.response_field)
    read_options = ReadOptions.from_settings(settings)
    copy = workspace.data / "rows.jsonl.gz"
    if workspace.is_reopened and copy.exists():
        rows = read_rows(copy)
    else:
        columns = Columns(settings.prompt_field, settings.response_field)
        rows = read_split(
            settings.train_file, read_options, columns, val_inputs=settings.val_file, val_fraction=settings.val_fraction
        )
    data = encode_split(
        rows, chat, read_options, context=context, train_on=settings.train_on, block_size=settings.block_size
    )
    if not workspace.fingerprints and not copy.exists():
        write_rows(rows, copy)
    if settings.is_passed("dpo_beta") and not data.train.is_pairs:
        raise InputError('--dpo-beta is for rows with a "chosen" and a "rejected" answer, and these have none.')
    return data


def _first_day(folder: Path) -> date:
    """Some templates print the date, and a run that is resumed tomorrow must see the same tokens."""
    path = folder / "first_day.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_json(path, {"date": date.today().isoformat()})
    return date.fromisoformat(read_json(path)["date"])


@varying_shapes()
def _reference(settings: FinetuneSettings, data: ChatData, workspace: Workspace) -> dict[str, Tensor]:
    """Each answer's log-probability under the model that the run names. Stored, it spares DPO a second model."""
    path = workspace.data / f"reference-{data.fingerprint}.safetensors"
    if path.exists():
        return read_weights(path)
    if settings.dry_run:
        return {}
    device = workspace.device
    model = ChatModel.choose(settings, device).load().to(device)
    parts = {"train": data.train} | ({"val": data.val} if data.val else {})
    reference = {}
    progress = console.progress("Scoring the pairs before training", sum(map(len, parts.values())))
    with torch.no_grad(), autocast(device, choose_precision(settings.precision, device)), progress as advance:
        for name, examples in parts.items():
            sums = []
            for inputs, _ in SeekableLoader(Batches(examples), settings.batch_size):
                sums.append(model(**inputs).log_probs.sum(-1).cpu())
                advance(len(sums[-1]))
            reference[name] = torch.cat(sums)
    with atomic_file(path) as temporary:
        write_weights(reference, temporary)
    return reference


def _show(data: ChatData, batch: BatchIndices) -> list[Example]:
    shown = []
    for index in batch.indices:
        texts = [marked(thread, data.chat.tokenizer) for thread in data.train.threads(index)]
        shown.append(Example("\n".join(texts), data.train.rows[index].place))
    return shown
