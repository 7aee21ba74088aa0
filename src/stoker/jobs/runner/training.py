"""Runs a training job: the run folder, resuming, forking, logging and saving are the same for all three."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from stoker.backends.choose import choose_backend
from stoker.callbacks.base import Callback
from stoker.callbacks.spikes import Spikes
from stoker.callbacks.validation import Validation
from stoker.jobs.runner.dry_run import rehearse
from stoker.jobs.runner.inheritance import check_skips, inherit
from stoker.jobs.runner.job import Job, Workspace
from stoker.jobs.runner.keeping_models import KeepModels
from stoker.jobs.runner.narration import Narrator, Throughput, announce
from stoker.jobs.runner.plan import Plan, build_trainer, make_plan
from stoker.jobs.settings import TrainingSettings
from stoker.optim.schedule_shapes import schedule_name
from stoker.run.identity import Identity, model_fingerprint
from stoker.run.run import Run
from stoker.run.start import Start, open_run
from stoker.runtime import console
from stoker.runtime.device import choose_device, choose_precision, has_native_bf16
from stoker.runtime.errors import TrainingError
from stoker.runtime.run_folder import DATA
from stoker.runtime.world import World
from stoker.trainer import Trainer

S = TypeVar("S", bound=TrainingSettings)

_DATA_SETTINGS = ("train_file", "val_file", "data_path")


def train(name: str, typed: S, build: Callable[[S, Workspace], Job]) -> None:
    """Start, continue or fork the run that the settings describe."""
    device = choose_device(typed.device)
    backend = choose_backend(typed.backend, typed.deepspeed_config)
    world = backend.world
    run = Run(typed.output_dir, fork=typed.fork)
    with open_run(run, world, name, read_only=typed.dry_run) as start, tempfile.TemporaryDirectory() as scratch:
        settings = _for_device(inherit(typed, dict(start.config)), typed, device)
        is_aside = settings.dry_run and not run.folder.has_work()
        data = world.broadcast(Path(scratch, DATA) if is_aside else run.folder.path / DATA)
        workspace = Workspace(data, device, start.checkpoint)
        job = _main_first(world, lambda: build(settings, workspace))
        check_skips(typed.skip_steps, start.parent)
        is_inherited = "global_batch_size" in settings.given - typed.given
        plan = make_plan(job, world.size, start, keeps_accumulation=is_inherited)
        identity = _identity(name, plan, follows_device=settings.precision != typed.precision)
        world.on_main(lambda: start.refuse_changes(identity))
        if start.kind == "finished" and not settings.dry_run:
            console.say(f"The run in {run.path} has already finished. To train on, --fork it into a new folder.")
            return
        trainer = build_trainer(plan, backend, device)
        # The number of heads changes what weights mean, but none of their shapes.
        model = f"{model_fingerprint(trainer.unwrap_model())}-{getattr(plan.settings, 'n_head', None) or 0}"
        start = replace(start, identity=replace(identity, fingerprints={**job.fingerprints, "model": model}))
        announce(plan, trainer, typed)
        if settings.dry_run:
            rehearse(plan, trainer)
            return
        try:
            _fit(plan, trainer, start)
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                f"{device} ran out of memory. Run again with a smaller --batch-size and --global-batch-size "
                f"{plan.settings.global_batch_size}, which gives the same updates, or with --activation-checkpointing."
            ) from error


def _fit(plan: Plan, trainer: Trainer, start: Start) -> None:
    job, settings, run = plan.job, plan.settings, start.run
    for name in ("save_steps", "save_minutes", "save_each_epoch", "keep_checkpoints", "logging_steps", "log_to"):
        setattr(run, name, getattr(settings, name))
    run.fork, run.skip_steps = settings.fork, settings.skip_steps
    run.describe_model = partial(job.describe_model, trainer.unwrap_model())
    trainer.fit(job.loader, callbacks=_callbacks(plan, trainer, run), run_dir=start, max_steps=plan.total_steps)
    console.say(f"Finished. The models are in {run.folder.path / 'best'} and {run.folder.path / 'final'}.")


def _callbacks(plan: Plan, trainer: Trainer, run: Run) -> list[Callback]:
    job, settings = plan.job, plan.settings
    callbacks: list[Callback] = [
        Throughput(job.unit, settings.logging_steps),
        Narrator(job.unit, settings.logging_steps),
        Spikes(),
    ]
    if settings.gradient_stats_steps:
        from stoker.callbacks.gradient_stats import GradientStats

        callbacks.append(GradientStats(settings.gradient_stats_steps))
    callbacks += job.callbacks
    if (score := job.evaluate) is not None:

        def evaluate() -> Any:
            with job.published_weights():
                return score(trainer)

        each_epoch = job.evaluates_each_epoch or settings.save_each_epoch
        callbacks.append(Validation(evaluate, every_steps=settings.eval_steps or 0, each_epoch=each_epoch))
    if settings.monitors:
        from stoker.compat.monitoring import Monitors
        from stoker.compat.monitors import monitors_by_name

        callbacks.append(Monitors(monitors_by_name(settings.monitors)))
    return [*callbacks, KeepModels(job, run)]


def _for_device(settings: S, typed: S, device: torch.device) -> S:
    """Resolve the precision, and switch on what the device does well."""
    schedule_name(settings.scheduler)  # A misspelt name is refused before the data is prepared.
    precision = settings.precision
    is_native = device.type == "cuda" if precision == "fp16" else precision != "bf16" or has_native_bf16(device)
    if typed.precision == "auto" and not is_native:
        precision = "auto"  # The run has moved to hardware that lacks the format it began in.
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")
        settings = settings.suggest(num_workers=2)
    name = device.type if typed.device == "auto" else typed.device
    return replace(settings, device=name, precision=choose_precision(precision, device))


def _identity(name: str, plan: Plan, *, follows_device: bool) -> Identity:
    values = plan.settings.values()
    for key in values.keys() & set(_DATA_SETTINGS):  # A fork or `inspect` may be run from another folder.
        paths = values[key]
        values[key] = paths and (_absolute(paths) if isinstance(paths, str) else [*map(_absolute, paths)])
    harmless = {key for key, (_, about) in plan.settings.options().items() if about.harmless}
    if follows_device:
        harmless.add("precision")
    if plan.settings.max_steps != -1:
        harmless.add("num_epochs")
    if not plan.settings.patience:
        harmless.add("eval_steps")
    return Identity(name, values, plan.job.fingerprints, frozenset(harmless))


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _main_first(world: World, build: Callable[[], Job]) -> Job:
    """Rank 0 prepares the data; the others then find it ready."""
    built: list[Job] = []
    world.on_main(lambda: built.append(build()))
    world.together(lambda: None if built else built.append(build()))
    return built[0]
