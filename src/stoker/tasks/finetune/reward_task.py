"""Fine-tuning on a reward: its prompts, its recipe and its scores. The method itself is in grpo.py."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from stoker.callbacks.base import Logs
from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.loading import finetuning_run_of
from stoker.data.chat.round_trip import RoundTrip
from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.data.readers import ReadOptions
from stoker.data.rows import RowStore, SplitRows, are_few
from stoker.engine.batches import fingerprint
from stoker.generation.chat import ChatPrompter
from stoker.generation.options import DecodingOptions
from stoker.model_kind import Evaluation, ModelKind
from stoker.models.language import context_length
from stoker.options import flag_of
from stoker.reporting.intervals import mean_scores
from stoker.run.tables import Table
from stoker.runner.task import Example, MonitoredMetric, Sample, Task, Workspace
from stoker.runtime.console import counted
from stoker.runtime.errors import InputError, naming
from stoker.runtime.run_folder import DATA, RunFolder
from stoker.tasks.finetune import FinetuneSettings
from stoker.tasks.finetune.grpo import (
    Batch,
    Group,
    Prompts,
    Rollout,
    Rollouts,
    count_tokens,
    figures_of,
    grpo_loss,
    record,
)
from stoker.tasks.finetune.model import ChatModel
from stoker.tasks.finetune.recipe import FULL_TUNING_FACTOR
from stoker.tasks.finetune.rewards import Reward, RewardError, RewardParser, RewardRow, needs_answers, reward_name
from stoker.tasks.finetune.rows import rows_of_run
from stoker.tasks.finetune.scores import room_for, scored_rows
from stoker.tasks.text.pretrained import lora_learning_rate
from stoker.trainer import Trainer

REWARD_FLAGS = ("num_generations", "max_new_tokens", "temperature", "kl_beta")
LEARNING_RATE = 1.5e-3
ON_CPU = {"global_batch_size": 4, "max_steps": 40, "max_new_tokens": 64, "max_scored": 64}
ON_ACCELERATOR = {"global_batch_size": 16, "max_steps": 200, "max_new_tokens": 256, "max_scored": 256}
SAMPLES = 8
BEFORE = "before"


class RewardTask(Task[FinetuneSettings]):
    """An example is a prompt. Validation is by the reward of greedy answers, which are what a user gets."""

    initial_weights = "pretrained"
    monitored = MonitoredMetric("reward", "max", later_wins_ties=True)
    figures = ("reward", "kl", "length")
    announced = ("model", "lora_rank", "max_steps", *REWARD_FLAGS, "max_scored")

    def __init__(self, settings: FinetuneSettings, workspace: Workspace) -> None:
        refuse_flags(settings, ("dpo_beta", "train_on"), "does not apply to training on a reward. Leave it out.")
        if settings.is_sharded:
            raise InputError("With --reward each rank samples by itself, and needs a whole model. Use --backend ddp.")
        reward = Reward(settings)
        self.model = ChatModel.choose(settings, workspace.device, workspace.origin)
        meta_model = self.model.meta_model()
        store = RowStore(workspace.data, RewardRow.to_json, RewardRow.from_json)
        parser_of = partial(RewardParser, answers_needed=needs_answers(settings) or bool(settings.response_field))
        rows, chat, read_options = rows_of_run(
            self.model, workspace, store, partial(_with_replayed, settings), parser_of=parser_of
        )
        reward.check(every_row := rows.train + rows.replayed + rows.val + rows.test)
        self.chat = chat.extended_for([row.conversation for row in every_row])

        self.settings = settings = _with_recipe(self.model.settings, rows.train, self.chat, meta_model, workspace)
        encode = partial(_prompts, self.chat, settings, context_length(meta_model), read_options)
        self.train = encode(rows.train + rows.replayed)
        # With too few prompts to hold any out, the user must still see what the reward bought.
        scored = rows.val or (rows.train if settings.val_fraction != 0 else [])
        self.val = encode(scored_rows(scored, settings.max_scored))
        self.test = encode(rows.test)
        if not self.train:
            raise InputError("The training data has no prompt that can be used. Leave out --skip-bad-rows to see why.")
        if not workspace.fingerprints:
            store.write(rows)

        columns = {name: type(value) for row in every_row for name, value in row.columns.items()}
        self.rollouts = Rollouts(settings, self.chat, reward, list(columns))
        self.callbacks = [self.rollouts]
        self.loader = SeekableLoader(self.train, settings.batch_size, shuffle=True)
        self.loss = partial(grpo_loss, settings.kl_beta)
        self.count = count_tokens
        # The forward pass stays exact, or its noise would count as drift from the reference.
        self.int8_passes = "backward" if self.model.has_plain_base else None
        self.users_code = reward.fingerprints
        self.fingerprints = {
            "train": _fingerprint(self.train),
            "val": _fingerprint(self.val),
            "tokenizer": self.chat.tokenizer.fingerprint,
            **self.model.fingerprints,
        }

        # A greedy answer costs about half of one of the answers that a prompt is trained on.
        self.validation_size = len(self.val) and max(3 * len(self.val) // (2 * settings.num_generations), 1)
        self.has_test_split = bool(self.test)
        self.description = f"{counted(len(self.train), 'prompt')} for training and {len(self.val):,} for validation"
        if self.val and not rows.val:
            self.description = f"{counted(len(self.train), 'prompt')} for training, which are also the ones scored"
            self.score_notes = ["These are of the training prompts, as none were held out. Expect less on new ones."]
        elif 0 < len(self.val) < len(rows.val):
            self.score_notes = [
                f"These are of {len(self.val):,} of the {len(rows.val):,} validation prompts (--max-scored)."
            ]
        self._notes = [*self.chat.notes, *read_options.report.lines()]
        if rows.replayed:
            self._notes.append(
                f"{len(rows.replayed):,} prompts of the model's own run are replayed. --no-replay leaves them out."
            )
        # With their types, since a number or a list in a CSV file arrives as text.
        given = ", ".join(f"{name!r:.60} ({kind.__name__})" for name, kind in columns.items())
        self._notes.append(f"Reward: {' + '.join(reward.functions)}. It is given the columns {given}.")
        size = self.model.size(meta_model)
        self.size = size._replace(frozen_bytes=size.frozen_bytes + 4 * size.trained)  # The reference.
        self.example_lengths = np.array([len(prompt.tokens) for prompt in self.train.prompts])

    def build_model(self) -> nn.Module:
        model = self.model.build(self.chat)
        self.rollouts.take_reference(model)
        return model

    def save_config(self, model: nn.Module, folder: Path) -> None:
        self.model.describe(self.chat, model, folder)

    def prepare_step(self, trainer: Trainer, batches: list[Any], logs: Logs) -> list[Batch]:
        return self.rollouts.prepare_step(trainer, batches, logs)

    def heaviest(self, batch: BatchIndices) -> Batch:
        """Answers of full length that share no token."""
        count = self.settings.num_generations
        answers = [[number % self.chat.tokenizer.vocab_size] * self.rollouts.longest for number in range(count)]
        return self.rollouts.batch_of([Group(prompt, answers, [1.0] * count) for _, prompt in self.train.fetch(batch)])

    def evaluate(self, trainer: Trainer) -> dict[str, Any]:
        scores, answers = self._judge(trainer, self.val)
        if "reward" not in scores:
            raise RewardError(
                f"The reward was None for every validation row, such as {answers[0].source}, so no model can be "
                "chosen by it. Return numbers for the rows that it applies to."
            )
        if trainer.run_log and not trainer.steps_done:
            record(trainer, BEFORE, answers)
        return scores

    def load_saved(self, saved: ModelKind) -> Trainer:
        return saved.trainer(saved.load_for_inference())

    def evaluate_saved(self, trainer: Trainer) -> Evaluation:
        scores, answers = self._judge(trainer, self.val)
        before = RunFolder(Path(self.settings.output_dir).expanduser()).rollouts(BEFORE) or [{}] * len(answers)
        rows = [
            {
                "prompt": new.prompt,
                "before": old.get("text"),
                "its reward": old.get("reward"),
                "after": new.text,
                "reward": new.reward,
            }
            for old, new in zip(before, answers, strict=True)
        ]
        note = "Greedy answers to validation prompts. Read them: a model can earn a reward in ways that were not meant."
        return Evaluation(scores, tables=[Table("What the reward bought", rows, note)])

    def evaluate_test(self, trainer: Trainer) -> dict[str, Any]:
        return self._judge(trainer, self.test)[0]

    def notes(self, examples_trained_on: int) -> list[str]:
        first = self.chat.template.render(self.chat.prepared(self.train.rows[0].conversation), prompt=True)
        return [*self._notes, f"The first prompt, as the model gets it:\n{first.rstrip()[-1000:]}"]

    def show(self, batch: BatchIndices) -> list[Example]:
        return [Example(row.question, row.place) for row, _ in self.train.fetch(batch)]

    def _judge(self, trainer: Trainer, held_out: Prompts) -> tuple[dict[str, Any], list[Rollout]]:
        """Each row is judged on one rank only, so the ranks agree even on a reward that is random."""
        settings = self.settings
        world = trainer.world
        start, stop = (len(held_out) * rank // world.size for rank in (world.rank, world.rank + 1))
        asked = list(zip(held_out.rows[start:stop], held_out.prompts[start:stop], strict=True))
        options = DecodingOptions(max_new_tokens=self.rollouts.longest, temperature=0)
        rows_at_once = settings.eval_batch_size or 2 * self.loader.batch_size * settings.num_generations
        own, logged = zip(*world.gather(self.rollouts.sample(trainer, asked, options, rows_at_once)), strict=True)
        rollouts = [rollout for of_rank in own for rollout in of_rank]
        shown = list(zip(held_out.rows, rollouts, strict=True))[:: max(1, len(rollouts) // SAMPLES)][:SAMPLES]
        self.samples = [Sample(row.question, each.text, row.expected or "", each.reward) for row, each in shown]
        return mean_scores(figures_of(rollouts, logged)), rollouts


def refuse_flags(settings: FinetuneSettings, names: Sequence[str], why: str) -> None:
    if given := settings.asked_for(names):
        raise InputError(f"{flag_of(given[0])} {why}")


def _with_replayed(settings: FinetuneSettings, rows: SplitRows[RewardRow]) -> SplitRows[RewardRow]:
    """Where --model is a run on the same reward, its prompts are trained on again. Another reward may not suit them."""
    run = finetuning_run_of(Path(settings.model or "").expanduser())
    names = sorted(map(reward_name, settings.reward))
    if not (run and settings.replay and sorted(map(reward_name, run.config().get("reward", ()))) == names):
        return rows
    earlier = RowStore(run.path / DATA, RewardRow.to_json, RewardRow.from_json).read() or SplitRows()
    asked = {json.dumps(row.conversation.messages) for row in rows.train + rows.val + rows.test}
    replayed = [row for row in earlier.train + earlier.replayed if json.dumps(row.conversation.messages) not in asked]
    return replace(rows, replayed=replayed)


def _with_recipe(
    settings: FinetuneSettings, rows: Sequence[RewardRow], chat: ChatFormat, meta_model: Any, workspace: Workspace
) -> FinetuneSettings:
    sizes = dict(ON_CPU if workspace.device.type == "cpu" else ON_ACCELERATOR)
    longest = len(chat.tokenizer.encode(max((row.expected or "" for row in rows), key=len)))
    sizes["max_new_tokens"] = min(max(sizes["max_new_tokens"], room_for(longest)), context_length(meta_model) // 2)
    learning_rate = lora_learning_rate(meta_model, LEARNING_RATE) * (1 if settings.lora_rank else FULL_TUNING_FACTOR)
    settings = settings.suggest(
        **sizes,
        learning_rate=float(f"{learning_rate:.1e}"),
        scheduler="warmuplinear",
        weight_decay=0.0,
        betas=(0.9, 0.999),
        logging_steps=1,
    )
    if settings.max_new_tokens is None:  # A fork has inherited that from a run without a reward.
        settings = replace(settings, max_new_tokens=sizes["max_new_tokens"])
    return settings.suggest(
        batch_size=min(settings.global_batch_size or sizes["global_batch_size"], sizes["global_batch_size"])
    )


def _prompts(
    chat: ChatFormat, settings: FinetuneSettings, context: int, read_options: ReadOptions, rows: Sequence[RewardRow]
) -> Prompts:
    """Those that leave room for an answer. A prompt is never cut, since its end is what asks."""
    prompter = ChatPrompter(chat)
    round_trip = RoundTrip(chat.template)
    size = min(settings.block_size or context, context)
    kept = []
    too_long = []
    for row in rows:
        try:
            with naming(row.place):
                round_trip.check_question(chat.prepared(row.conversation))
            prompt = prompter.prompt(row.conversation)
        except InputError as error:
            read_options.bad_row(error)
            continue
        if len(prompt.tokens) + (settings.max_new_tokens or 1) <= size:
            kept.append((row, prompt))
        else:
            too_long.append(row.place)
            read_options.report.leave_out(f"prompts that leave no room for an answer within {size:,} tokens", row.place)
    if too_long and not (kept and (settings.block_size or are_few(len(too_long), len(rows)))):
        raise InputError(
            f"{len(too_long):,} of {len(rows):,} prompts leave no room for an answer of {settings.max_new_tokens:,} "
            f"tokens within {size:,}, first {too_long[0]}. Shorten them, lower --max-new-tokens, or give "
            f"--block-size {size} to have them left out."
        )
    return Prompts([row for row, _ in kept], [prompt for _, prompt in kept])


def _fingerprint(prompts: Prompts) -> str:
    pairs = zip(prompts.rows, prompts.prompts, strict=True)
    return fingerprint([json.dumps([prompt.tokens, row.columns], default=str) for row, prompt in pairs])
