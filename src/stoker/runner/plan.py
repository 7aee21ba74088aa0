"""Works out the size of an update and the length of a run, and builds the Trainer for them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stoker.backends.base import Backend
from stoker.data.loader import BatchIndices
from stoker.models.huggingface.scoring import takes_host_batches
from stoker.optim.build import build_optimizer
from stoker.run.run import parse_steps
from stoker.run.snapshot import Snapshot
from stoker.run.start import Start
from stoker.runner.device import training_flops
from stoker.runner.schedule import ResizableSchedule, parse_changes
from stoker.runner.task import Task
from stoker.runtime import clock, console
from stoker.runtime.device import HALF_DTYPES, choose_precision
from stoker.runtime.errors import InputError
from stoker.runtime.randomness import seed_everything
from stoker.runtime.weights import count_parameters
from stoker.settings import BatchPlan, TrainingSettings
from stoker.trainer import Trainer

WARMUP_SHARE = 0.05
FEWEST_EVALUATIONS = 4
FEWEST_BEFORE_OVERFITTING = 100
"""Updates. With fewer a model is hardly trained, however often it has seen a tiny data set."""
SECONDS_THAT_REPAY_COMPILING = 300
"""Of training, against a minute to compile."""


@dataclass(frozen=True)
class Plan:
    """A task with every setting resolved."""

    task: Task[Any]
    settings: TrainingSettings
    batch: BatchPlan
    total_steps: int
    first_step: int = 0
    """For a fork, its parent's step."""
    max_steps: int = 0
    """What a time budget may lengthen the run to."""
    seconds_per_update: float | None = None
    """Measured where a budget's first plan is made."""

    @property
    def evaluates_each_epoch(self) -> bool:
        return self.settings.save_each_epoch or (self.task.evaluates_each_epoch and not self.settings.plan_changes)

    @property
    def evaluates_first(self) -> bool:
        """Whether the weights are scored before the first step."""
        return bool(self.task.validation_size) and self.task.initial_weights != "random" and not self.first_step

    @property
    def notes(self) -> list[str]:
        """What the task says of its data."""
        examples = self.task.loader.span(self.total_steps - 1, self.batch.examples_per_update)[1]
        return list(self.task.notes(examples))

    def micro_batches(self, steps: Iterable[int]) -> Iterator[BatchIndices]:
        """Those that the run takes in these steps, on all ranks."""
        loader = self.task.loader
        size = min(self.batch.examples_per_update, len(loader.examples))
        return (batch for step in steps for batch in loader.batch_indices(*loader.span(step, size)))


def make_plan(task: Task[Any], ranks: int, start: Start) -> Plan:
    """Resolve the batch and the length, and set up the task's loader for them."""
    settings = task.settings = task.settings.with_decay(start.parent["step"] if start.parent else None)
    if settings.decay_steps and settings.is_passed("decay_steps") and start.kind == "fork" and start.checkpoint:
        _tell_unless_stable(start.checkpoint)
    batch = settings.batch_plan(ranks)
    loader = task.loader
    loader.batch_size = batch.micro_batch_size
    loader.global_batch_size = batch.examples_per_update
    loader.seed = settings.seed
    loader.num_workers = settings.num_workers

    first_step, origin = start.origin(len(loader.examples))
    most = settings.max_steps
    if settings.time_budget and not settings.plan_changes and not settings.is_length_passed:
        updates_per_epoch = math.ceil(len(loader.examples) / batch.examples_per_update)
        most = first_step + max(math.ceil(task.max_useful_epochs * updates_per_epoch), FEWEST_BEFORE_OVERFITTING)
        settings = replace(settings, max_steps=most)
    elif most == -1:
        end = settings.num_epochs * len(loader.examples)
        most = first_step + loader.updates_between(origin, end, batch.examples_per_update)
    changes = parse_changes(settings.plan_changes)
    total = changes[-1].total if changes else most
    _check(task, first_step, total)
    if settings.is_passed("decay_steps") and (settings.decay_steps or 0) > most - first_step:
        raise InputError(
            f"--decay-steps {settings.decay_steps} is more than the run's "
            f"{console.counted(most - first_step, 'update')}. Lower it, or give a larger --max-steps."
        )
    eval_steps: int | None = _evaluation_interval(task, total)
    if settings.time_budget or changes:
        eval_steps = settings.eval_steps if settings.is_given("eval_steps") else None  # None leaves it to the plan.

    # On other ranks, a stored accumulation must still match the flag that the run was started with.
    is_factor = settings.global_batch_size is None and settings.is_given("gradient_accumulation")
    keeps_accumulation = is_factor or settings.is_inherited("global_batch_size")
    resolved = replace(
        settings,
        global_batch_size=batch.examples_per_update,
        gradient_accumulation=settings.gradient_accumulation if keeps_accumulation else batch.accumulation,
        warmup_steps=int(total * WARMUP_SHARE) if settings.warmup_steps is None else settings.warmup_steps,
        eval_steps=eval_steps,
        logging_steps=_logging_interval(settings, total - first_step),
    )
    return Plan(task, resolved, batch, total, first_step, most)


def build_trainer(plan: Plan, backend: Backend, device: torch.device) -> Trainer:
    """The model, its optimizer and its schedule, compiled into a Trainer."""
    task = plan.task
    settings = plan.settings
    seed_everything(settings.seed)
    backend.precision = choose_precision(settings.precision, device)  # FSDP shards for it.
    model = backend.build_model(task.build_model, device, recompute=settings.activation_checkpointing)
    if settings.precision == "int8":
        task.multiply_in_8_bits(model, HALF_DTYPES.get(backend.precision, torch.float32))
    if backend.world.rank:
        seed_everything(settings.seed + backend.world.rank * 2**32 + backend.world.rank)  # Its own dropout masks.
    if _wants_compiling(plan, model, device):
        model.compile()
    optimizer = build_optimizer(
        model,
        settings.optimizer,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        betas=settings.betas,
        momentum=settings.momentum,
        eps=settings.eps,
        lr_scale=task.lr_scale,
    )
    trainer = Trainer(model)
    trainer.compile(
        task.loss,
        optimizer,
        ResizableSchedule(optimizer, settings, plan.total_steps),
        clip_grad_norm=settings.max_grad_norm or None,
        mixed_precision=False if backend.precision == "fp32" else backend.precision,
        metrics=task.metrics,
        grad_accumulation_steps=plan.batch.accumulation,
        bar=None,
        count=task.count,
        backend=backend,
        on_nonfinite=settings.on_nonfinite,
        to_model_device=not takes_host_batches(model),
        self_check=False,  # A task declares its count.
    )
    trainer.prepare_batches = partial(task.prepare_step, trainer)
    return trainer


def _tell_unless_stable(checkpoint: Path) -> None:
    [schedule] = Snapshot(checkpoint).shared["schedulers"]
    share = max(schedule["_last_lr"]) / (max(schedule["base_lrs"]) or 1)
    if share < 0.99:
        console.say(
            f"{checkpoint} is not in a stable phase: its learning rate is at {share:.0%} of the peak, and the decay "
            "starts from the peak. For a smooth one, fork a run that has --scheduler warmupconstant."
        )


def _check(task: Task[Any], first_step: int, total: int) -> None:
    settings = task.settings
    skipped = parse_steps(settings.skip_steps)
    if skipped and settings.is_passed("skip_steps") and (first := min(skipped)[0]) <= first_step:
        raise InputError(
            f"--skip-steps cannot leave out step {first}: the checkpoint to fork is from after step {first_step}. "
            f"Fork one from before step {first}; `stoker inspect` lists a run's checkpoints."
        )
    if total <= first_step:
        raise InputError(
            f"The run would make no update: it starts after step {first_step} and ends there or sooner. "
            "Give a larger --max-steps or --epochs."
        )
    if any(first <= first_step + 1 and total <= last for first, last in skipped):
        raise InputError("--skip-steps leaves out every step, so the run would make no update.")
    settings.check_optimizer()
    if settings.patience and not task.validation_size:
        raise InputError("--patience needs validation data. Give some, or a --val-fraction above 0.")


def _logging_interval(settings: TrainingSettings, steps: int) -> int:
    """A short run logs often enough to give a curve."""
    if settings.is_given("logging_steps"):
        return settings.logging_steps
    return next((interval for interval in (settings.logging_steps, 5, 2) if steps >= 20 * interval), 1)


def _evaluation_interval(task: Task[Any], total: int) -> int:
    """Up to ten evaluations, in about a twentieth of the time."""
    settings = task.settings
    needs_more = settings.patience and not settings.save_each_epoch and not settings.is_given("eval_steps")
    if task.evaluates_each_epoch or (settings.eval_steps is not None and not needs_more):
        return settings.eval_steps or 0
    if needs_more:
        return settings.eval_steps or max(total // 20, 1)  # Patience counts evaluations, whatever they cost.
    # Scoring an example costs about a third of training on it.
    affordable = 20 * task.validation_size // (3 * (task.loader.global_batch_size or 1))
    interval = 50 * math.ceil(max(affordable, total / 10) / 50)
    if total >= FEWEST_EVALUATIONS * interval:
        return interval
    # A short run too should give a curve, so it may spend more. Even steps keep its last two points apart.
    evaluations = min(FEWEST_EVALUATIONS, total // max(affordable // 8, 10))
    return math.ceil(total / evaluations) if evaluations > 1 else 0


def repays_compiling(settings: TrainingSettings, flops: float) -> bool:
    """Whether a run in which each rank does so much arithmetic is long enough, on its class of device."""
    rate = training_flops(settings)
    seconds = flops / rate if rate else 0.0
    if settings.time_budget:
        seconds = min(seconds, clock.seconds_in(settings.time_budget))
    return seconds >= SECONDS_THAT_REPAY_COMPILING


def _wants_compiling(plan: Plan, model: nn.Module, device: torch.device) -> bool:
    settings = plan.settings
    if settings.compile is not None:
        return settings.compile
    length = plan.task.example_lengths
    if device.type != "cuda" or not isinstance(length, int) or settings.is_sharded or settings.backend == "accelerate":
        return False
    from torch.utils._triton import has_triton

    tokens = (plan.total_steps - plan.first_step) * plan.batch.micro_batch_size * plan.batch.accumulation * length
    return repays_compiling(settings, 6 * tokens * count_parameters(model.parameters())) and has_triton()
