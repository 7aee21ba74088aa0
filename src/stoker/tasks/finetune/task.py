"""The fine-tuning task: conversations or pairs, and a chat model for them."""

from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.dataset import ChatData, encode_split, read_split
from stoker.data.chat.preview import marked, preview
from stoker.data.chat.rows import Columns
from stoker.data.chat.stored_rows import read_rows, write_rows
from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.data.readers import ReadOptions
from stoker.model_kind import ModelKind
from stoker.models.huggingface.scoring import score_targets_only
from stoker.models.language import context_length
from stoker.runner.task import Example, MonitoredMetric, Task, Workspace
from stoker.runtime import console
from stoker.runtime.device import autocast, choose_precision, varying_shapes
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_file, read_json, write_json
from stoker.runtime.modes import uncompiled
from stoker.runtime.weights import read_weights, write_weights
from stoker.tasks.finetune import FinetuneSettings
from stoker.tasks.finetune.batches import Batches, pair_loss
from stoker.tasks.finetune.model import ChatModel
from stoker.tasks.finetune.recipe import has_labels, length_for, with_recipe
from stoker.tasks.finetune.scores import answer_scores
from stoker.trainer import Trainer

# Generating an answer takes about as long as scoring this many.
GENERATING_COST = 6
KEPT_ANSWERS = 8


class FinetuneTask(Task[FinetuneSettings]):
    """Supervised fine-tuning (SFT) on conversations, or DPO on pairs of answers."""

    initial_weights = "pretrained"

    def __init__(self, settings: FinetuneSettings, workspace: Workspace) -> None:
        self.model = ChatModel.choose(settings, workspace.device, workspace.origin)
        meta_model = self.model.meta_model()
        self.data = data = _load(self.model, context_length(meta_model), workspace)
        self.settings = settings = with_recipe(self.model.settings, data, meta_model, workspace)

        reference = {}
        if data.train.is_pairs:
            reference = _reference(settings, data, workspace)
            self.loss = partial(pair_loss, settings.dpo_beta)
            self.count = "examples"
            self.unit = "pairs"
        self.loader = SeekableLoader(Batches(data.train, reference.get("train")), settings.batch_size, shuffle=True)
        self.val_reference = reference.get("val")

        self.val_rows = len(data.val or ())
        self.answered_rows = min(settings.max_scored or 0, self.val_rows)
        self.validation_size = self.val_rows + GENERATING_COST * self.answered_rows
        # On labels the loss rises with the model's confidence while its answers still improve.
        if 2 * self.answered_rows >= self.val_rows > 0 and has_labels(data.train):
            self.monitored = MonitoredMetric("exact_match", "max")

        self.fingerprints = {
            "train": data.train.fingerprint,
            "val": data.val.fingerprint if data.val else "",
            "tokenizer": data.chat.tokenizer.fingerprint,
            **self.model.fingerprints,
        }
        self.description = data.description
        self.announced = ("model", "lora_rank", "num_epochs" if settings.max_steps == -1 else "max_steps", "max_scored")
        self.size = self.model.size(meta_model)
        self.max_useful_epochs = length_for(data.train).most_epochs
        self.example_lengths = np.asarray(data.train.lengths)

    def build_model(self) -> nn.Module:
        return self.model.build(self.data.chat, self.data.train)

    def save_config(self, model: nn.Module, folder: Path) -> None:
        self.model.describe(self.data.chat, model, folder)

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        """Every rank generates the same answers, so that sharded weights are gathered in step."""
        val = self.data.val
        assert val is not None
        batch_size = self.settings.eval_batch_size or self.settings.batch_size
        scores = trainer.evaluate(SeekableLoader(Batches(val, self.val_reference), batch_size))
        if not val.is_pairs:
            scores["count"] = int(val.target_counts.sum())
        with uncompiled(), trainer.backend.autocast():
            of_answers, answers = answer_scores(
                trainer.unwrap_model(), self.data.chat, val.rows, self.settings.max_scored
            )
        if trainer.run_log:
            for answer in answers[:: max(1, len(answers) // KEPT_ANSWERS)][:KEPT_ANSWERS]:
                trainer.run_log.event("sample", prompt=answer.prompt, text=answer.written, expected=answer.expected)
        return scores | of_answers

    def evaluate_saved(self, saved: ModelKind) -> dict[str, float]:
        model = saved.load()
        score_targets_only(model)
        return self.evaluate(saved.trainer(model, self.loss, self.count))

    def notes(self, examples_trained_on: int) -> list[str]:
        notes = list(self.data.notes)
        if 0 < self.answered_rows < self.val_rows:
            share = f"{self.answered_rows:,} of the {self.val_rows:,}"
            notes.append(f"Exact match, chrf and ended are of {share} validation rows (--max-scored).")
        return [*notes, preview(self.data.train, self.data.chat.tokenizer)]

    def show(self, batch: BatchIndices) -> list[Example]:
        shown = []
        for index in batch.indices:
            texts = [marked(thread, self.data.chat.tokenizer) for thread in self.data.train.threads(index)]
            shown.append(Example("\n".join(texts), self.data.train.rows[index].place))
        return shown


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
