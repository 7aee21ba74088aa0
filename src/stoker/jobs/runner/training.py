"""Runs a training job: the run folder, resuming, forking, logging and saving are the same for all."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stoker.backends.choose import choose_backend
from stoker.callbacks.base import Callback, Logs
from stoker.callbacks.progress import StepBar
from stoker.callbacks.spikes import Spikes
from stoker.callbacks.throughput import Throughput
from stoker.callbacks.validation import Validation
from stoker.jobs.options import Layer, flag_of
from stoker.jobs.runner.dry_run import dry_run
from stoker.jobs.runner.first_evaluation import FirstEvaluation
from stoker.jobs.runner.job import Job, Workspace
from stoker.jobs.runner.keeping_models import KeepModels
from stoker.jobs.runner.plan import Plan, build_trainer, make_plan
from stoker.jobs.settings import TrainingSettings
from stoker.optim.schedules import schedule_name
from stoker.run.identity import Identity, model_fingerprint
from stoker.run.run import Run
from stoker.run.start import Start, open_run
from stoker.runtime import console
from stoker.runtime.device import choose_device, choose_precision, has_native_bf16
from stoker.runtime.errors import InputError, TrainingError
from stoker.runtime.run_folder import DATA
from stoker.runtime.weights import count_parameters
from stoker.runtime.world import World
from stoker.trainer import Trainer

_ANNOUNCED = ("batch_size", "optimizer", "learning_rate", "scheduler", "warmup_steps")


class _KeepNotes(Callback):
    """Puts the account of the data into summary.json."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes

    def on_train_begin(self, logs: Logs) -> None:
        if self._notes and self.trainer.run_log:
            self.trainer.run_log.summary["data"] = self._notes


def train(name: str, typed: TrainingSettings, build: Callable[[Any, Workspace], Job]) -> None:
    """Start, continue or fork the run that the flags and their config file describe."""
    device = choose_device(typed.device)
    backend = choose_backend(typed.backend, typed.deepspeed_config)
    world = backend.world
    run = Run(typed.output_dir, fork=typed.fork)
    with open_run(run, world, name, read_only=typed.dry_run) as start, tempfile.TemporaryDirectory() as scratch:
        settings = _settings_for(typed, start, device)
        leaves_no_trace = settings.dry_run and not run.folder.has_work()
        data = world.broadcast(Path(scratch, DATA) if leaves_no_trace else run.folder.path / DATA)
        stored = run.folder.config()["fingerprints"] if run.folder.has_work() else {}
        workspace = Workspace(data, device, world.size, start.checkpoint, fingerprints=stored)
        job = _main_first(world, lambda: build(settings, workspace))
        plan = make_plan(job, world.size, start)
        identity = _identity(name, plan, follows_device=typed.precision == "auto")
        world.on_main(lambda: start.refuse_changes(identity))
        if start.kind == "finished" and not settings.dry_run:
            console.say(f"The run in {run.path} has already finished. To train on, --fork it into a new folder.")
            return
        trainer = build_trainer(plan, backend, device)
        _announce(plan, trainer)
        if settings.dry_run:
            dry_run(plan, trainer)
            return
        model = f"{model_fingerprint(trainer.unwrap_model())}-{job.attention_heads or 0}"
        identity = replace(identity, fingerprints={**job.fingerprints, "model": model})
        _fit(plan, trainer, replace(start, identity=identity), device)


def _fit(plan: Plan, trainer: Trainer, start: Start, device: torch.device) -> None:
    settings = plan.settings
    run = Run(
        settings.output_dir,
        save_steps=settings.save_steps,
        save_minutes=settings.save_minutes,
        save_each_epoch=settings.save_each_epoch,
        keep_checkpoints=settings.keep_checkpoints,
        logging_steps=settings.logging_steps,
        log_to=settings.log_to,
        fork=settings.fork,
        skip_steps=settings.skip_steps,
        describe_model=partial(plan.job.describe_model, trainer.unwrap_model()),
    )
    callbacks = _callbacks(plan, trainer, run)
    try:
        trainer.fit(plan.job.loader, callbacks=callbacks, run_dir=replace(start, run=run), max_steps=plan.total_steps)
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            f"{device} ran out of memory. Run again with a smaller --batch-size and --global-batch-size "
            f"{settings.global_batch_size}, which gives the same updates, or with --activation-checkpointing."
        ) from error
    console.say(f"Finished. The models are in {run.folder.path / 'best'} and {run.folder.path / 'final'}.")


def _callbacks(plan: Plan, trainer: Trainer, run: Run) -> list[Callback]:
    job = plan.job
    settings = plan.settings
    callbacks: list[Callback] = [Throughput(job.unit, settings.logging_steps), StepBar(job.unit), Spikes()]
    if settings.gradient_stats_steps:
        from stoker.callbacks.gradient_stats import GradientStats

        callbacks.append(GradientStats(settings.gradient_stats_steps))
    callbacks += [_KeepNotes(plan.notes), *job.callbacks]
    if (score := job.evaluate) is not None:

        def evaluate() -> Any:
            with job.published_weights():
                return score(trainer)

        if job.starts_trained:
            callbacks.insert(0, FirstEvaluation(evaluate))
        each_epoch = job.evaluates_each_epoch or settings.save_each_epoch
        callbacks.append(Validation(evaluate, every_steps=settings.eval_steps or 0, each_epoch=each_epoch))
    if settings.monitors:
        from stoker.compat.monitoring import Monitors
        from stoker.compat.monitors import monitors_by_name

        callbacks.append(Monitors(monitors_by_name(settings.monitors)))
    return [*callbacks, KeepModels(job, run)]


def _announce(plan: Plan, trainer: Trainer) -> None:
    """Say what is about to be trained, and what was picked for the user."""
    settings = plan.settings
    for line in plan.notes:
        console.say(line)
    console.say(f"Data: {plan.job.description}.")
    untyped = [name for name in (*plan.job.announced, *_ANNOUNCED) if settings.layer_of(name) < Layer.FILE]
    picked = [f"{flag_of(name)} {value}" for name in untyped if (value := getattr(settings, name)) is not None]
    if picked:
        console.say("Picked: " + " ".join(picked))
    parameters = count_parameters(trainer.module.parameters())
    ranks = f"{trainer.world.size} ranks of " if trainer.world.size > 1 else ""
    console.say(
        f"Training {parameters:,} parameters for {plan.total_steps:,} updates of {settings.global_batch_size} "
        f"examples, on {ranks}{settings.device} in {settings.precision}."
    )


def _settings_for(typed: TrainingSettings, start: Start, device: torch.device) -> TrainingSettings:
    """Add the stored layer, resolve the precision, and switch on what the device does well."""
    settings = typed.with_stored(start.config) if start.config else typed
    for name, about in settings.options().items():
        if about.required and not getattr(settings, name):
            raise InputError(f"{flag_of(name)} is required, since the checkpoint to fork has no run folder around it.")
    schedule_name(settings.scheduler)  # A misspelt name is refused before the data is prepared.
    precision = settings.precision
    is_native = device.type == "cuda" if precision == "fp16" else precision != "bf16" or has_native_bf16(device)
    if typed.precision == "auto" and not is_native:
        precision = "auto"  # The run has moved to hardware that lacks the format it began in.
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")
        settings = settings.suggest(num_workers=2)
    device_name = device.type if typed.device == "auto" else typed.device
    return replace(settings, device=device_name, precision=choose_precision(precision, device))


def _identity(name: str, plan: Plan, *, follows_device: bool) -> Identity:
    options = plan.settings.options()
    values = {key: _absolute(value) if options[key].is_path else value for key, value in plan.settings.values().items()}
    harmless = {key for key, about in options.items() if about.harmless}
    if follows_device:
        harmless.add("precision")
    if plan.settings.max_steps != -1:
        harmless.add("num_epochs")
    if not plan.settings.patience:
        harmless.add("eval_steps")
    return Identity(name, values, plan.job.fingerprints, frozenset(harmless), plan.settings.values_before())


def _absolute(paths: str | tuple[str, ...] | None) -> Any:
    if isinstance(paths, tuple):
        return [_absolute(path) for path in paths]
    return paths and str(Path(paths).expanduser().absolute())


def _main_first(world: World, build: Callable[[], Job]) -> Job:
    """Rank 0 prepares the data; the others then find it ready."""
    built: list[Job] = []
    world.on_main(lambda: built.append(build()))
    world.together(lambda: None if built else built.append(build()))
    return built[0]
