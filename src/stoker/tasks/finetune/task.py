"""The fine-tuning task: conversations or pairs, and a chat model for them."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.dataset import ChatDataset
from stoker.data.chat.loading import (
    ChatData,
    encode_held_out,
    encode_split,
    stored_rows_of,
    with_earlier_rows,
)
from stoker.data.chat.messages import Row, row_from_json, row_to_json, sides
from stoker.data.chat.preview import marked, preview
from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.data.readers import ReadOptions
from stoker.data.rows import RowStore, SplitRows
from stoker.model_kind import Evaluation, ModelKind
from stoker.models.huggingface.scoring import score_targets_only
from stoker.models.language import context_length
from stoker.reporting.intervals import joined
from stoker.run.model_folder import stored_model
from stoker.runner.closing import will_close
from stoker.runner.task import Example, MonitoredMetric, Sample, Task, Workspace
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.modes import uncompiled
from stoker.runtime.run_folder import Criterion
from stoker.tasks.finetune import FinetuneSettings
from stoker.tasks.finetune.batches import Batches
from stoker.tasks.finetune.dpo import pair_loss, with_reference
from stoker.tasks.finetune.judging import JudgedAnswers
from stoker.tasks.finetune.model import ChatModel
from stoker.tasks.finetune.recipe import has_labels, length_for, with_recipe
from stoker.tasks.finetune.reward_task import REWARD_FLAGS, RewardTask, refuse_flags
from stoker.tasks.finetune.rows import rows_of_run
from stoker.tasks.finetune.scores import generate_answers, likelihood_scores, require_embeddings, scored_rows
from stoker.trainer import Trainer

# Generating an answer takes about as long as scoring this many.
GENERATING_COST = 6
SAMPLES = 8
EARLIER_SCORES = ("loss", "exact_match", "call_acc", "tool_acc", "argument_f1", "field_f1", "preference_accuracy")


class FinetuneTask(Task[FinetuneSettings]):
    """Supervised fine-tuning (SFT) on conversations, or DPO on pairs of answers.

    In SFT the loss is the model's own: the mean cross-entropy of the targets in a batch from `Batches`.
    """

    initial_weights = "pretrained"

    def __new__(cls, settings: FinetuneSettings, workspace: Workspace) -> Any:
        return RewardTask(settings, workspace) if settings.reward else super().__new__(cls)

    def __init__(self, settings: FinetuneSettings, workspace: Workspace) -> None:
        refuse_flags(settings, REWARD_FLAGS, "is for training on a reward. Give --reward too, or leave it out.")
        self.model = ChatModel.choose(settings, workspace.device, workspace.origin)
        meta_model = self.model.meta_model()
        data, self.test_rows = _load(self.model, context_length(meta_model), workspace)
        settings = with_recipe(self.model.settings, data, meta_model, workspace)
        self.fingerprints = {
            "train": data.train.fingerprint,
            "val": data.val.fingerprint if data.val else "",
            "tokenizer": data.chat.tokenizer.fingerprint,
            **self.model.fingerprints,
        }

        self.reference: dict[str, Tensor] = {}
        if data.train.is_pairs:
            settings, data, self.reference = with_reference(settings, data, workspace)
            self.loss = partial(pair_loss, settings.dpo_beta)
            self.count = "examples"
            self.unit = "pairs"
        self.settings = settings
        self.data = data
        batches = Batches(data.train, self.reference.get("train"))
        self.loader = SeekableLoader(batches, settings.batch_size, shuffle=True)

        self.validation_size = val_rows = len(data.val or ())
        answered_rows = min(settings.max_scored or 0, val_rows)
        # On labels the loss rises with the model's confidence while its answers still improve.
        if 2 * answered_rows >= val_rows > 0 and has_labels(data.train):
            self.monitored = MonitoredMetric("exact_match", "max")
            self.validation_size += GENERATING_COST * answered_rows

        self.has_test_split = bool(self.test_rows)
        self.score_notes = _score_notes(data, answered_rows)
        self.description = data.description
        self.announced = ("model", "lora_rank", "num_epochs" if settings.max_steps == -1 else "max_steps", "max_scored")
        self.size = self.model.size(meta_model)
        if self.model.has_plain_base:
            self.int8_passes = "backward" if data.train.is_pairs else "both"
        self.max_useful_epochs = length_for(data.train).most_epochs
        self.example_lengths = np.asarray(data.train.lengths)

    def build_model(self) -> nn.Module:
        data = self.data
        model = self.model.build(data.chat, data.train)
        require_embeddings(model, data.chat, data.train, data.val, data.earlier_val)
        return model

    def save_config(self, model: nn.Module, folder: Path) -> None:
        self.model.describe(self.data.chat, model, folder)

    def evaluate(self, trainer: Trainer) -> dict[str, Any]:
        """Generating is slow, so after the start it is left to the saved model, unless best/ is chosen by it."""
        assert self.data.val is not None
        is_last = trainer.steps_done == trainer.fit_state.duration.total_steps
        if not trainer.steps_done or (is_last and not will_close(self, trainer)):
            return self.evaluate_saved(trainer).scores
        generates = self.monitored.name == "exact_match"
        return self._scores(trainer, self.data.val, self.data.chat, self.reference.get("val"), generates=generates)[0]

    def load_saved(self, saved: ModelKind) -> Trainer:
        model = saved.load_for_inference()
        score_targets_only(model)
        return saved.trainer(model, self.loss, self.count)

    def evaluate_saved(self, trainer: Trainer) -> Evaluation:
        data = self.data
        assert data.val is not None
        earlier = self._scores(trainer, data.earlier_val, data.chat)[0] if data.earlier_val else {}
        scores, judged = self._scores(trainer, data.val, data.chat, self.reference.get("val"))
        kept = {f"earlier_{name}": earlier[name] for name in EARLIER_SCORES if name in earlier}
        return Evaluation(
            joined(scores, kept), tables=judged.tables(), unfit=judged.unfit, criteria=self._criteria(judged)
        )

    def evaluate_test(self, trainer: Trainer) -> dict[str, Any]:
        read_options = ReadOptions(skip_bad_rows=True)
        size = self.data.block_size
        try:
            test, chat = encode_held_out(
                self.test_rows, replace(self.data.chat, notes=()), read_options, context=size, block_size=size
            )
            require_embeddings(trainer.unwrap_model(), chat, test)
        except InputError as error:
            console.say(f"The test split is not scored. {error}")
            return {}
        read_options.report.say()
        return self._scores(trainer, test, chat)[0]

    def notes(self, examples_trained_on: int) -> list[str]:
        advice = ["These answers are labels, which `stoker classify` learns faster, and gives with probabilities."]
        notes = [*self.data.notes, *(advice if has_labels(self.data.train) else ())]
        return [*notes, preview(self.data.train, self.data.chat.tokenizer)]

    def show(self, batch: BatchIndices) -> list[Example]:
        shown = []
        for index in batch.indices:
            texts = [marked(sequence, self.data.chat.tokenizer) for sequence in self.data.train.sequences(index)]
            shown.append(Example("\n".join(texts), self.data.train.rows[index].place))
        return shown

    def _criteria(self, judged: JudgedAnswers) -> list[Criterion]:
        """Free text has many good answers, so there the loss says more. DPO's depends on the reference and on beta."""
        if self.data.train.is_pairs:
            return [Criterion.on_validation("preference_accuracy", "max", "finetune", self.fingerprints)]
        by_loss = Criterion.on_validation("loss", "min", "finetune", self.fingerprints)
        return [by_loss, judged.criterion] if judged.form == "text" else [judged.criterion, by_loss]

    def _scores(
        self,
        trainer: Trainer,
        examples: ChatDataset,
        chat: ChatFormat,
        reference: Tensor | None = None,
        *,
        generates: bool = True,
    ) -> tuple[dict[str, Any], JudgedAnswers]:
        """Every rank generates the same answers, so that sharded weights are gathered in step."""
        settings = self.settings
        scores = likelihood_scores(trainer, examples, settings.eval_batch_size or settings.batch_size, reference)
        rows = scored_rows(examples.rows, settings.max_scored if generates else 0)
        with uncompiled(), trainer.backend.autocast():
            answers = generate_answers(trainer.unwrap_model(), chat, rows)
        shown = answers[:: max(1, len(answers) // SAMPLES)][:SAMPLES]
        self.samples = [Sample(own.prompt, own.generated.text, own.expected.text) for own in shown if own.expected]
        judged = JudgedAnswers(answers)
        return joined(scores, judged.scores()), judged


def _score_notes(data: ChatData, answered_rows: int) -> list[str]:
    notes = []
    if data.val and 0 < answered_rows < len(data.val):
        share = f"{answered_rows:,} of the {len(data.val):,}"
        notes.append(f"The scores of generated answers are of {share} validation rows (--max-scored).")
    if data.earlier_val:
        count = len(data.earlier_val)
        notes.append(f'The "earlier" scores are on {count:,} validation rows of the run that this one continues.')
    return notes


def _load(model: ChatModel, context: int, workspace: Workspace) -> tuple[ChatData, list[Row]]:
    """The datasets, and the rows of the test split."""
    settings = model.settings
    store = RowStore(workspace.data, row_to_json, row_from_json)
    rows, chat, read_options = rows_of_run(
        model, workspace, store, partial(_with_rows_of_model, settings, workspace.origin)
    )
    data = encode_split(
        rows, chat, read_options, context=context, train_on=settings.train_on, block_size=settings.block_size
    )
    if not data.train.is_pairs:
        refuse_flags(
            settings, ["dpo_beta"], 'is for rows with a "chosen" and a "rejected" answer, and these have none.'
        )
    if not workspace.fingerprints:
        store.write(rows)
    return data, rows.test


def _with_rows_of_model(settings: FinetuneSettings, origin: Path | None, rows: SplitRows[Row]) -> SplitRows[Row]:
    """Where --model is a fine-tuning run or one of its models, that run's rows are replayed and scored."""
    path = Path(settings.model or "").expanduser()
    if (earlier := stored_rows_of(path)) is None:
        if origin and (forked := stored_rows_of(origin)) and forked.replayed:  # That run has gone; its rows have not.
            earlier = SplitRows(forked.replayed, forked.earlier_val)
            return with_earlier_rows(rows, earlier, ChatFormat.load(origin), replay=settings.replay)
        return rows
    if earlier.train and not any(sides(row)[0].answers() for row in earlier.train):
        return rows  # It was trained on a reward.
    if earlier.train:
        return with_earlier_rows(rows, earlier, ChatFormat.load(stored_model(path)), replay=settings.replay)
    if settings.replay:
        raise InputError(
            f"The run of {path} has lost the copy of its rows, so they cannot be replayed, and the model would "
            "forget them. Give their files beside the new ones, and add --no-replay."
        )
    return rows
