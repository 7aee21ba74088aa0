"""Works out the size of an update and the length of a run, and builds the Trainer for them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from stoker.backends.base import Backend
from stoker.engine.counting import Count
from stoker.models.huggingface.scoring import takes_host_batches
from stoker.optim.build import build_optimizer
from stoker.optim.schedules import schedule_name
from stoker.options import Layer
from stoker.run.run import parse_steps
from stoker.run.snapshot import Snapshot
from stoker.run.start import Start
from stoker.runner.device import training_rate
from stoker.runner.stretching import StretchedSchedule, parse_changes
from stoker.runner.task import Job
from stoker.runtime import clock, console
from stoker.runtime.device import Precision, choose_precision
from stoker.runtime.errors import InputError
from stoker.runtime.randomness import seed_everything
from stoker.runtime.weights import count_parameters
from stoker.settings import BatchPlan, TrainingSettings
from stoker.trainer import Trainer

WARMUP_SHARE = 0.05
FEWEST_BEFORE_OVERFITTING = 100
"""Updates. With fewer a model is hardly trained, however often it has seen a tiny data set."""
SECONDS_THAT_REPAY_COMPILING = 300
"""Of training, against a minute to compile."""


@dataclass(frozen=True)
class Plan:
    """A job with every setting resolved."""

    job: Job
    settings: TrainingSettings
    batch: BatchPlan
    total_steps: int
    first_step: int = 0
    """For a fork, its parent's step."""
    most_steps: int = 0
    """What a time budget may lengthen the run to."""
    seconds_per_update: float | None = None
    """Measured where a budget's first plan is made."""

    @property
    def evaluates_each_epoch(self) -> bool:
        return self.settings.save_each_epoch or (self.job.evaluates_each_epoch and not self.settings.plan_changes)

    @property
    def notes(self) -> list[str]:
        """The job's account of its data."""
        examples = self.job.loader.span(self.total_steps - 1, self.batch.examples_per_update)[1]
        return [*self.job.notes, *self.job.notes_on_length(examples)]


def make_plan(job: Job, ranks: int, start: Start) -> Plan:
    """Resolve the batch and the length, and set up the job's loader for them."""
    job = replace(job, settings=_with_decay(job.settings, start))
    settings = job.settings
    batch = settings.batch_plan(ranks)
    loader = job.loader
    loader.batch_size = batch.micro_batch_size
    loader.global_batch_size = batch.examples_per_update
    loader.seed = settings.seed
    loader.num_workers = settings.num_workers

    first_step, origin = start.origin(len(loader.examples))
    most = settings.max_steps
    if settings.time_budget and not settings.plan_changes and not _is_length_typed(settings):
        updates_per_pass = math.ceil(len(loader.examples) / batch.examples_per_update)
        most = first_step + max(math.ceil(job.most_passes * updates_per_pass), FEWEST_BEFORE_OVERFITTING)
        settings = replace(settings, max_steps=most)
    elif most == -1:
        end = settings.num_epochs * len(loader.examples)
        most = first_step + loader.updates_between(origin, end, batch.examples_per_update)
    changes = parse_changes(settings.plan_changes)
    total = changes[-1].total if changes else most
    _check(job, first_step, total)
    if settings.layer_of("decay_steps") > Layer.STORED and (settings.decay_steps or 0) > most - first_step:
        raise InputError(
            f"--decay-steps {settings.decay_steps} is more than the run's {most - first_step:,} updates. "
            "Lower it, or give a larger --max-steps."
        )
    eval_steps: int | None = _evaluation_interval(job, total)
    if settings.time_budget or changes:
        eval_steps = settings.eval_steps if settings.is_given("eval_steps") else None  # None leaves it to the plan.

    # On other ranks, a stored accumulation must still match the flag that the run was started with.
    is_factor = settings.global_batch_size is None and settings.is_given("gradient_accumulation")
    keeps_accumulation = is_factor or settings.layer_of("global_batch_size") is Layer.STORED
    resolved = replace(
        settings,
        global_batch_size=batch.examples_per_update,
        gradient_accumulation=settings.gradient_accumulation if keeps_accumulation else batch.accumulation,
        warmup_steps=int(total * WARMUP_SHARE) if settings.warmup_steps is None else settings.warmup_steps,
        eval_steps=eval_steps,
        logging_steps=_logging_interval(settings, total - first_step),
    )
    return Plan(job, resolved, batch, total, first_step, most)


def build_trainer(plan: Plan, backend: Backend, device: torch.device) -> Trainer:
    """The model, its optimizer and its schedule, compiled into a Trainer."""
    job = plan.job
    settings = plan.settings
    seed_everything(settings.seed)
    backend.precision = choose_precision(settings.precision, device)  # FSDP shards for it.
    model = backend.build_model(job.build_model, device, recompute=settings.activation_checkpointing)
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
        lr_scale=job.lr_scale,
    )
    trainer = Trainer(model)
    trainer.compile(
        job.loss,
        optimizer,
        StretchedSchedule(optimizer, settings, plan.total_steps),
        clip_grad_norm=settings.max_grad_norm or None,
        mixed_precision=False if settings.precision == "fp32" else settings.precision,
        metrics=job.metrics,
        grad_accumulation_steps=plan.batch.accumulation,
        bar=None,
        count=job.count,
        backend=backend,
        on_nonfinite=settings.on_nonfinite,
        to_model_device=not takes_host_batches(model),
        self_check=False,  # A job declares its count.
    )
    return trainer


def scoring_trainer(model: nn.Module, precision: Precision, loss: Any = None, count: Count = None) -> Trainer:
    """A Trainer for a model that is only evaluated."""
    trainer = Trainer(model)
    trainer.compile(
        loss,
        mixed_precision=False if precision == "fp32" else precision,
        count=count,
        to_model_device=not takes_host_batches(model),
        self_check=False,
    )
    return trainer


def _is_length_typed(settings: TrainingSettings) -> bool:
    has_steps = settings.max_steps != -1 and settings.layer_of("max_steps") > Layer.STORED
    return has_steps or settings.layer_of("num_epochs") > Layer.STORED


def _with_decay(settings: TrainingSettings, start: Start) -> TrainingSettings:
    """`--decay-steps` chooses the schedule, and a fork's length, unless those are given beside it."""
    layer = settings.layer_of("decay_steps")
    if not settings.decay_steps:
        return settings
    if settings.layer_of("scheduler") < layer:
        settings = settings.with_layer(layer, {"scheduler": "warmupstabledecay"})
    if schedule_name(settings.scheduler) != "warmupstabledecay" and settings.layer_of("scheduler") > layer:
        return replace(settings, decay_steps=None)
    if schedule_name(settings.scheduler) != "warmupstabledecay":
        raise InputError(f"--decay-steps is for warmupstabledecay, not for {settings.scheduler}. Leave one out.")
    if start.parent and layer > Layer.STORED and not _is_length_typed(settings):
        settings = settings.with_layer(layer, {"max_steps": start.parent["step"] + settings.decay_steps})
    if start.kind == "fork" and start.checkpoint and layer > Layer.STORED:
        [schedule] = Snapshot(start.checkpoint).shared["schedulers"]
        share = max(schedule["_last_lr"]) / (max(schedule["base_lrs"]) or 1)
        if share < 0.99:
            console.warn(
                f"{start.checkpoint} is not in a stable phase: its rate is at {share:.0%} of the peak, and the decay "
                "starts from the peak. For a smooth one, fork a run that has --scheduler warmupconstant."
            )
    return settings


def _check(job: Job, first_step: int, total: int) -> None:
    settings = job.settings
    skipped = parse_steps(settings.skip_steps)
    if skipped and settings.layer_of("skip_steps") > Layer.STORED and (first := min(skipped)[0]) <= first_step:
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
    if settings.min_lr > settings.learning_rate:
        raise InputError(f"--min-lr {settings.min_lr:g} is above --learning-rate {settings.learning_rate:g}. Lower it.")
    if settings.momentum is not None and settings.optimizer == "adamw" and settings.layer_of("momentum") is Layer.FLAG:
        raise InputError("--momentum is for Muon and SGD, and this run uses AdamW. Give --betas instead.")
    if settings.patience and job.evaluate is None:
        raise InputError("--patience needs validation data. Give some, or a --val-fraction above 0.")


def _logging_interval(settings: TrainingSettings, steps: int) -> int:
    """A short run logs often enough to give a curve."""
    if settings.is_given("logging_steps"):
        return settings.logging_steps
    return next((interval for interval in (settings.logging_steps, 5, 2) if steps >= 20 * interval), 1)


def _evaluation_interval(job: Job, total: int) -> int:
    """Up to ten evaluations, but never so many that they take over a tenth of the time."""
    settings = job.settings
    needs_more = settings.patience and not settings.save_each_epoch and not settings.is_given("eval_steps")
    if job.evaluates_each_epoch or (settings.eval_steps is not None and not needs_more):
        return settings.eval_steps or 0
    if needs_more:
        return settings.eval_steps or max(total // 20, 1)  # Patience counts evaluations, whatever they cost.
    # Scoring an example costs about a third of training on it.
    affordable = 10 * job.validation_examples // (3 * (job.loader.global_batch_size or 1))
    unit = 20 if 60 <= total < 200 else 50  # A short run too should give a curve.
    interval = max(affordable, math.ceil(total / 10), unit)
    return unit * math.ceil(interval / unit) if interval < total else 0


def repays_compiling(settings: TrainingSettings, flops: float) -> bool:
    """Whether a run in which each rank does so much arithmetic is long enough, on its class of device."""
    rate = training_rate(settings)
    seconds = flops / rate if rate else 0.0
    if settings.time_budget:
        seconds = min(seconds, clock.seconds_in(settings.time_budget))
    return seconds >= SECONDS_THAT_REPAY_COMPILING


def _wants_compiling(plan: Plan, model: nn.Module, device: torch.device) -> bool:
    settings = plan.settings
    if settings.compile is not None:
        return settings.compile
    length = plan.job.tokens_per_example
    if device.type != "cuda" or length is None or settings.is_sharded or settings.backend == "accelerate":
        return False
    from torch.utils._triton import has_triton

    tokens = (plan.total_steps - plan.first_step) * plan.batch.micro_batch_size * plan.batch.accumulation * length
    return repays_compiling(settings, 6 * tokens * count_parameters(model.parameters())) and has_triton()
