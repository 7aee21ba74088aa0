"""Runs a training job: the run folder, resuming, forking, logging and saving are the same for all."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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
from stoker.options import flag_of
from stoker.run.identity import Identity, model_fingerprint
from stoker.run.run import Run
from stoker.run.start import Start, open_run
from stoker.runner.budget import measure_budget
from stoker.runner.device import own_device, with_device_class
from stoker.runner.dry_run import dry_run
from stoker.runner.first_evaluation import FirstEvaluation
from stoker.runner.keeping_models import KeepModels
from stoker.runner.opening import absolute, building_afresh, goes_by_own_data, names_no_data, settings_for
from stoker.runner.pacing import EXIT_SECONDS, Pacer, Replay, plan_for_budget
from stoker.runner.plan import Plan, build_trainer, make_plan
from stoker.runner.splitting import Splitter, memory_cap, refuse_too_large
from stoker.runner.task import Job, Workspace
from stoker.runner.verdict import Verdict
from stoker.runtime import clock, console
from stoker.runtime.device import deterministic_kernels, varying_shapes
from stoker.runtime.files import scratch_folder
from stoker.runtime.run_folder import DATA
from stoker.runtime.weights import count_parameters
from stoker.runtime.world import World
from stoker.settings import TrainingSettings
from stoker.trainer import Trainer

_ANNOUNCED = ("batch_size", "optimizer", "learning_rate", "scheduler", "warmup_steps")


class _KeepNotes(Callback):
    """Puts the account of the data into summary.json."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes

    def on_train_begin(self, logs: Logs) -> None:
        if self.trainer.run_log:
            self.trainer.run_log.summary["data"] = self._notes


def train(name: str, typed: TrainingSettings, build: Callable[[Any, Workspace], Job]) -> None:
    """Start, continue or fork the run that the flags and their config file describe."""
    device = own_device(typed)
    backend = choose_backend(typed.backend, typed.deepspeed_config)
    world = backend.world
    run = Run(typed.output_dir, fork=typed.fork)
    identify = partial(_identity, name, follows_device=typed.precision == "auto")
    opened = open_run(run, world, name, read_only=typed.dry_run, needs_config=names_no_data(typed))
    with opened as start, scratch_folder() as scratch, ExitStack() as kernels:
        settings = with_device_class(settings_for(typed, start, device), device, world)
        if settings.deterministic:
            kernels.enter_context(deterministic_kernels())
        with _built_job(settings, start, build, scratch, device, world) as job:
            if job.tokens_per_example is None:
                kernels.enter_context(varying_shapes())
            plan = make_plan(job, world.size, start)
            world.on_main(lambda: start.refuse_changes(identify(plan)))
            if start.kind == "finished" and not settings.dry_run:
                console.say(f"The run in {run.path} has already finished. To train on, --fork it into a new folder.")
                return
            cap = memory_cap(plan.settings, device, world)
            refuse_too_large(job, cap, device, world)
            trainer = build_trainer(plan, backend, device)
            splitter = Splitter(plan, trainer, cap)
            plan = splitter.fit(is_resumed=start.kind == "resume")
            if plan.settings.time_budget and not plan.settings.plan_changes:
                plan = plan_for_budget(plan, trainer)
        _announce(plan, trainer)
        if settings.dry_run:
            dry_run(plan, trainer)
            return
        model = f"{model_fingerprint(trainer.unwrap_model())}-{job.attention_heads or 0}"
        identity = replace(identify(plan), fingerprints={**job.fingerprints, "model": model})
        _fit(plan, trainer, replace(start, identity=identity, make_room=splitter.make_room))


@contextmanager
def _built_job(
    settings: TrainingSettings,
    start: Start,
    build: Callable[[Any, Workspace], Job],
    scratch: Path,
    device: torch.device,
    world: World,
) -> Iterator[Job]:
    """Rank 0 prepares the data; the others then find it ready. A refusal within the block keeps what was there."""
    folder = start.run.folder
    is_reopened = goes_by_own_data(settings, start)
    is_fresh = not (folder.has_work() or is_reopened)
    data = world.broadcast((scratch if settings.dry_run and is_fresh else folder.path) / DATA)
    stored = {} if is_fresh else start.config["fingerprints"]
    budget = None
    if settings.time_budget and not settings.plan_changes and start.kind == "new":
        seconds = clock.seconds_in(settings.time_budget)
        budget = world.broadcast(measure_budget(seconds, device, settings.precision, world.size))
    workspace = Workspace(data, device, world.size, start.checkpoint, is_reopened, budget, stored)
    build_own: Callable[[], Job] = partial(build, settings, workspace)
    with ExitStack() as held:
        if world.is_main and is_fresh and data.exists():
            build_own = held.enter_context(building_afresh(folder, build_own, may_reuse=settings.checks_its_data))
        built: list[Job] = []
        world.on_main(lambda: built.append(build_own()))
        world.together(lambda: None if built else built.append(build_own()))
        yield built[0]


def _fit(plan: Plan, trainer: Trainer, start: Start) -> None:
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
    limit = None
    if settings.time_limit:
        limit = max(clock.seconds_in(settings.time_limit) - clock.elapsed() - 2 * EXIT_SECONDS, 0)
    start = replace(start, run=run)
    trainer.fit(plan.job.loader, callbacks=callbacks, run_dir=start, max_steps=plan.total_steps, time_limit=limit)
    if run.is_finished():
        console.say(f"Finished. The models are in {run.folder.path / 'best'} and {run.folder.path / 'final'}.")


def _callbacks(plan: Plan, trainer: Trainer, run: Run) -> list[Callback]:
    job = plan.job
    settings = plan.settings
    spikes = Spikes()
    callbacks: list[Callback] = [Throughput(job.unit, settings.logging_steps), StepBar(job.unit), spikes]
    if settings.gradient_stats_steps:
        from stoker.callbacks.gradient_stats import GradientStats

        callbacks.append(GradientStats(settings.gradient_stats_steps))
    callbacks += [_KeepNotes([*plan.notes, f"{job.description}."]), *job.callbacks]
    first = validation = None
    if (score := job.evaluate) is not None:

        def evaluate() -> Any:
            with job.published_weights():
                return score(trainer)

        if job.starts_trained:
            first = FirstEvaluation(evaluate)
            callbacks.insert(0, first)
        validation = Validation(evaluate, every_steps=settings.eval_steps or 0, each_epoch=plan.evaluates_each_epoch)
        callbacks.append(validation)
    if settings.monitors:
        from stoker.compat.monitoring import Monitors
        from stoker.compat.monitors import monitors_by_name

        callbacks.append(Monitors(monitors_by_name(settings.monitors)))
    callbacks += [KeepModels(job, run), Verdict(plan, spikes)]
    if settings.plan_changes:
        callbacks.append(Pacer(plan, validation, first) if settings.time_budget else Replay(plan, validation))
    return callbacks


def _announce(plan: Plan, trainer: Trainer) -> None:
    """Say what is about to be trained, and what was picked for the user."""
    settings = plan.settings
    for line in plan.notes:
        console.say(line)
    console.say(f"Data: {plan.job.description}.")
    untyped = [name for name in (*plan.job.announced, *_ANNOUNCED) if not settings.is_passed(name)]
    if trainer.world.size > 1 and "batch_size" in untyped:  # As a flag, it would be for each rank.
        untyped[untyped.index("batch_size")] = "global_batch_size"
    values = {name: value for name in untyped if (value := getattr(settings, name)) is not None}
    picked = [_as_typed(flag_of(name), value) for name, value in values.items()]
    if picked:
        console.say("Picked: " + " ".join(picked))
    parameters = count_parameters(trainer.module.parameters())
    trained = count_parameters(weight for weight in trainer.module.parameters() if weight.requires_grad)
    count = f"{trained:,} of {parameters:,}" if trained < parameters else f"{parameters:,}"
    ranks = f"{trainer.world.size} ranks of " if trainer.world.size > 1 else ""
    about = "about " if settings.time_budget else ""
    console.say(
        f"Training {count} parameters for {about}{plan.total_steps:,} updates of {settings.global_batch_size} "
        f"examples, on {ranks}{settings.device} in {settings.precision}."
    )
    if (idle := trainer.world.size - plan.batch.examples_per_update) > 0:
        console.warn(f"an update has no example for {idle} of the ranks. Take fewer, or a larger --global-batch-size.")


def _as_typed(flag: str, value: object) -> str:
    if isinstance(value, bool):
        return flag if value else flag.replace("--", "--no-")
    return " ".join(map(str, (flag, *value) if isinstance(value, tuple) else (flag, value)))


def _identity(name: str, plan: Plan, *, follows_device: bool) -> Identity:
    options = plan.settings.options()
    values = {key: absolute(value) if options[key].is_path else value for key, value in plan.settings.values().items()}
    may_change = {key for key, about in options.items() if about.may_change}
    if follows_device:
        may_change.add("precision")
    if plan.settings.max_steps != -1:
        may_change.add("num_epochs")
    if not plan.settings.patience:
        may_change.add("eval_steps")
    return Identity(name, values, plan.job.fingerprints, frozenset(may_change), plan.settings.values_before())
