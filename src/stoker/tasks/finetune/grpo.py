"""GRPO (Shao and others, 2024): sample a group of answers to each prompt, and make the better ones likelier.

    advantage = (reward - the mean of its group) / the spread of those differences over the whole step
    loss      = the mean over tokens of  -advantage * log p  +  beta * (log p - log p_reference)^2 / 2

This form differs from the paper's in six ways:

1. Each sample serves one update, by the very model that drew it. PPO's ratio is then 1, so there is none, and no clip.
2. The mean is over all of a step's tokens, as in DAPO. A mean for each answer would let a bad one hide in its length.
   This one is a sum and a count, so micro-batches and ranks do not change it.
3. The spread is the step's, not each group's, which would blow up the smallest difference within a group. The scale
   of a reward still does not matter, so one learning rate and one beta suit a score out of 1 and one out of 100.
4. A group whose rewards are all equal teaches nothing. It is in neither the sum nor the count, and is never run.
5. The gradient of the square is that of each token's KL divergence from the reference. The paper's estimator has the
   gradient of the opposite divergence, which explodes on a token that has become rare. It is only logged, as "kl".
6. While most of a step's answers end, one that is cut off counts as the worst of its group. More words tend to meet
   more of a check, so a model would otherwise unlearn within ten steps how to end its turn.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from math import isclose, sqrt
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stoker.callbacks.base import Callback, Logs
from stoker.data.chat.chat_format import ChatFormat
from stoker.data.loader import BatchIndices
from stoker.engine.batches import count_labels
from stoker.generation.generator import Generator, Prompt
from stoker.generation.options import DecodingOptions
from stoker.models.huggingface.scoring import RowScores, padded
from stoker.runtime import console
from stoker.runtime.device import to_device
from stoker.runtime.errors import NothingLearntError
from stoker.runtime.files import discard_folder, write_json
from stoker.runtime.labels import IGNORED
from stoker.runtime.modes import evaluating, uncompiled
from stoker.runtime.run_folder import ROLLOUTS
from stoker.tasks.finetune import FinetuneSettings
from stoker.tasks.finetune.rewards import Answered, Reward, RewardRow
from stoker.trainer import Trainer

MOST_TIED_STEPS = 8
TIED = "tied rewards"
# Generating keeps only keys and values, so it has room for the answers of several micro-batches.
SAMPLED_MICRO_BATCHES = 4

Asked = tuple[RewardRow, Prompt]
Batch = tuple[dict[str, Any], dict[str, Tensor]]
"""The model's inputs and the loss's. Tensors are (prompts, answers, positions)."""


class Rollout(NamedTuple):
    """One answer, and what the reward made of it."""

    source: str
    prompt: str
    text: str
    ids: Sequence[int]
    ended: bool
    reward: float | None
    parts: dict[str, float | None]
    """Each function's share of it."""


class Group(NamedTuple):
    prompt: Prompt
    answers: Sequence[Sequence[int]]
    advantages: Sequence[float | None]


def counted_rewards(groups: Sequence[Sequence[Rollout]]) -> list[list[float | None]]:
    """Where most answers are cut off, the limit is taken to be meant, and every reward counts as it is."""
    most_end = fmean(each.ended for group in groups for each in group) > 0.5
    counted = []
    for group in groups:
        worst = min((each.reward for each in group if each.reward is not None), default=None)
        counted.append([each.reward if each.ended or each.reward is None or not most_end else worst for each in group])
    return counted


def advantages_of(groups: Sequence[Sequence[float | None]]) -> list[list[float | None]]:
    """From the rewards of all of a step's groups. None marks an answer that is not trained on."""
    differences: list[list[float | None]] = []
    for group in groups:
        known = [reward for reward in group if reward is not None]
        is_tied = not known or isclose(min(known), max(known), abs_tol=1e-12)
        differences.append([None if is_tied or reward is None else reward - fmean(known) for reward in group])
    spread = sqrt(fmean([each**2 for group in differences for each in group if each is not None] or [1]))
    return [[each and each / spread for each in group] for group in differences]


def grpo_loss(beta: float, output: RowScores, targets: dict[str, Tensor]) -> dict[str, Tensor]:
    """The mean over a micro-batch's tokens. Log-probabilities are 0 wherever there is no token to train on."""
    log_probs = output.token_log_probs
    targets = to_device(targets, log_probs.device)
    drift = log_probs - targets["reference"]
    losses = -targets["advantages"] * log_probs + beta * drift.square() / 2
    kl = (-drift).expm1() + drift
    count = targets["is_trained"].sum()
    return {"loss": losses.sum() / count, "kl": kl.detach().sum() / count}


def count_tokens(inputs: dict[str, Any], targets: dict[str, Tensor]) -> int:
    return count_labels(inputs["shift_labels"])


@dataclass(frozen=True)
class Prompts:
    """Rows as the model reads them. Each gets its seed from its place in the run, so a resumed run samples alike."""

    rows: Sequence[RewardRow]
    prompts: Sequence[Prompt]

    def __len__(self) -> int:
        return len(self.rows)

    def fetch(self, batch: BatchIndices) -> list[Asked]:
        seeds = (batch.uniform(1)[:, 0] * 2**53).astype(np.int64).tolist()
        pairs = zip(batch.indices, seeds, strict=True)
        return [(self.rows[index], replace(self.prompts[index], seed=seed)) for index, seed in pairs]


class Rollouts(Callback):
    """Turns each step's prompts into batches of answers. Its state is the reference, and the count of tied steps."""

    state_key = "Rollouts"

    def __init__(self, settings: FinetuneSettings, chat: ChatFormat, reward: Reward, columns: Sequence[str]) -> None:
        self.settings = settings
        self.longest = settings.max_new_tokens or 1
        self.chat = chat
        self.reward = reward
        self.columns = columns
        self.reference: dict[str, Tensor] = {}
        """The trained weights as they began. A new adapter's add nothing, so they give the model without it."""
        self.tied_steps = 0
        self._latest: list[Rollout] = []

    def prepare_step(self, trainer: Trainer, batches: list[list[Asked]], logs: Logs) -> list[Batch]:
        settings = self.settings
        size = settings.num_generations
        asked = [pair for batch in batches for pair in batch]
        options = DecodingOptions(max_new_tokens=self.longest, temperature=settings.temperature, num_samples=size)
        rows_at_once = SAMPLED_MICRO_BATCHES * max(map(len, batches), default=1) * size
        own, logged = self.sample(trainer, asked, options, rows_at_once)

        # The spread is that of the whole step, so each rank needs the rewards of all.
        by_rank, logged_by_rank = zip(*trainer.world.gather((own, logged)), strict=True)
        rollouts = [rollout for of_rank in by_rank for rollout in of_rank]
        if not rollouts:
            return []  # The epoch has ended.
        advantages = advantages_of(counted_rewards(_groups(rollouts, size)))
        first = sum(map(len, by_rank[: trainer.world.rank])) // size
        groups = (
            Group(prompt, [each.ids for each in group], advantages[first + number])
            for number, ((_, prompt), group) in enumerate(zip(asked, _groups(own, size), strict=True))
        )
        prepared = [self.batch_of(list(islice(groups, len(batch)))) for batch in batches]
        with self._as_reference(trainer.unwrap_model()) as model, trainer.backend.autocast():
            for inputs, targets in prepared:
                if count_tokens(inputs, targets):
                    targets["reference"] = model(**inputs).token_log_probs

        tied = [all(each is None for each in group) for group in advantages]
        figures = {name: fmean(values) for name, values in figures_of(rollouts, logged_by_rank).items()}
        figures["tied"] = 100 * fmean(tied)
        logs |= figures | ({"skipped": TIED} if all(tied) else {})
        if trainer.run_log:  # There is none while a step is only timed.
            trainer.run_log.routine.update(figures)
            record(trainer, trainer.steps_done + 1, rollouts)
            self._latest = rollouts
        return prepared

    def sample(
        self, trainer: Trainer, asked: Sequence[Asked], options: DecodingOptions, rows_at_once: int
    ) -> tuple[list[Rollout], dict[str, list[float]]]:
        """Answers to these prompts with their rewards, and whatever else the functions have logged."""
        generator = Generator(
            trainer.unwrap_model(), self.chat.tokenizer, rows=rows_at_once, other_end_ids=self.chat.end_ids
        )
        with uncompiled(), trainer.backend.autocast():
            outputs = list(generator.generate([prompt for _, prompt in asked], options))
        rows = [row for row, _ in asked for _ in range(options.num_samples)]
        answers = [Answered(row, output.text, output.token_ids) for row, output in zip(rows, outputs, strict=True)]
        judged = self.reward(answers, columns=self.columns, step=trainer.steps_done, max_steps=trainer.total_steps or 0)
        rollouts = []
        for number, (row, text, ids) in enumerate(answers):
            parts = {name: rewards[number] for name, rewards in judged.parts.items()}
            rollouts.append(
                Rollout(row.place, row.question, text, ids, outputs[number].ended, judged.totals[number], parts)
            )
        return rollouts, judged.logged

    def batch_of(self, groups: Sequence[Group]) -> Batch:
        """The model packs it, and so reads each prompt once, and no answer that is not trained on."""
        sequences = []
        for prompt, answers, advantages in groups:
            for answer, advantage in zip(answers, advantages, strict=True):
                ids = np.array([*prompt.tokens, *answer])
                sequences.append((ids, (np.arange(len(ids)) >= len(prompt.tokens)) & (advantage is not None)))
        inputs = {name: tensor.unflatten(0, (len(groups), -1)) for name, tensor in padded(sequences).items()}
        is_trained = inputs["shift_labels"] != IGNORED
        return inputs | {"by_row": True, "temperature": self.settings.temperature}, {
            "advantages": torch.tensor([[[each or 0.0] for each in group.advantages] for group in groups]),
            "reference": torch.zeros(is_trained.shape),
            "is_trained": is_trained,
        }

    def take_reference(self, model: nn.Module) -> None:
        """A checkpoint's own then replaces it."""
        self.reference = {
            name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad
        }

    @contextmanager
    def _as_reference(self, model: nn.Module) -> Iterator[nn.Module]:
        """The model with the weights that it began with. They only change places, so nothing is copied."""
        weights = dict(model.named_parameters())

        def swap() -> None:
            for name, other in self.reference.items():
                weights[name].data, self.reference[name] = other.to(weights[name].device), weights[name].data

        swap()
        try:
            with evaluating(model), uncompiled():
                yield model
        finally:
            swap()

    def on_train_begin(self, logs: Logs) -> None:
        (self.trainer.run_log.run.folder.path / ROLLOUTS).mkdir(exist_ok=True)

    def on_step_end(self, step: int, logs: Logs) -> None:
        self.tied_steps = self.tied_steps + 1 if logs.get("skipped") == TIED else 0

    def on_after_step(self, step: int) -> None:
        if self.tied_steps >= MOST_TIED_STEPS:
            self.on_before_train_end()
            console.say(f"Stopping early: for {self.tied_steps} steps, the answers to each prompt had equal rewards.")
            self.trainer.stop_training = True

    def on_before_train_end(self) -> None:
        if self.tied_steps and self.trainer.skipped_steps == self.trainer.steps_done:
            # They hold only the first weights, and would bind the folder to the settings that have failed.
            if self.trainer.world.is_main:
                for checkpoint in self.trainer.run_log.run.folder.checkpoints().values():
                    discard_folder(checkpoint)
            raise NothingLearntError(
                "Nothing can be learnt: GRPO compares the answers to a prompt, and so far those have always had equal "
                f"rewards. {_why_tied(self._latest, self.settings)}"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"reference": self.reference, "tied_steps": self.tied_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reference = dict(state["reference"])
        self.tied_steps = state["tied_steps"]


def figures_of(rollouts: Sequence[Rollout], logged: Sequence[Mapping[str, list[float]]]) -> dict[str, list[float]]:
    """For each answer: the reward, each function's if there are several, its tokens, and whether it ended."""
    values: dict[str, list[Any]] = {"reward": [rollout.reward for rollout in rollouts]}
    if len(names := rollouts[0].parts) > 1:
        values |= {f"reward_{name}": [rollout.parts[name] for rollout in rollouts] for name in names}
    values["length"] = [len(rollout.ids) for rollout in rollouts]
    values["ended"] = [100 * rollout.ended for rollout in rollouts]
    for name in dict.fromkeys(name for of_rank in logged for name in of_rank):
        values.setdefault(f"reward_{name}", [value for of_rank in logged for value in of_rank.get(name, ())])
    known = {name: [value for value in own if value is not None] for name, own in values.items()}
    return {name: own for name, own in known.items() if own}


def record(trainer: Trainer, name: int | str, rollouts: Sequence[Rollout]) -> None:
    """Keep answers in the run, so that showing them needs neither the model nor the reward's code."""
    if trainer.world.is_main and trainer.run_log:
        answers = [{key: value for key, value in each._asdict().items() if key != "ids"} for each in rollouts]
        write_json(trainer.run_log.run.folder.path / ROLLOUTS / f"{name}.json", {"answers": answers})


def _groups(rollouts: Sequence[Rollout], size: int) -> list[Sequence[Rollout]]:
    return [rollouts[start : start + size] for start in range(0, len(rollouts), size)]


def _why_tied(rollouts: Sequence[Rollout], settings: FinetuneSettings) -> str:
    if not rollouts:
        return "Give partial credit, or raise --temperature."
    first = rollouts[0]
    if all(rollout.reward is None for rollout in rollouts):
        advice = "The reward was None for every answer. Return numbers for the rows that it applies to."
    elif all(len({each.text for each in group}) == 1 for group in _groups(rollouts, settings.num_generations)):
        advice = "The answers to each prompt were all the same. Raise --temperature."
    elif not any(rollout.ended for rollout in rollouts):
        advice = (
            f"All were cut off at {settings.max_new_tokens} tokens. Raise --max-new-tokens, or give partial credit."
        )
    else:
        advice = (
            "If the answers are all right, give harder prompts. If they are all wrong, give partial credit, take a "
            "larger model, or first fine-tune on some good answers."
        )
    return (
        f"{advice}\n  A row: {first.source}: {first.prompt!r:.200}\n"
        f"  An answer, with a reward of {first.reward}: {first.text!r:.500}"
    )
