"""Runs a task: the run folder, resuming, forking, logging and saving are the same for all."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stoker.backends.choose import choose_backend
from stoker.callbacks.base import Callback
from stoker.callbacks.progress import StepBar
from stoker.callbacks.spikes import Spikes
from stoker.callbacks.throughput import Throughput
from stoker.callbacks.validation import Validation
from stoker.options import as_arguments
from stoker.registry import TaskPackage
from stoker.run.identity import Identity
from stoker.run.run import Run
from stoker.run.start import Start, open_run
from stoker.runner.callbacks import Diagnosis, FirstEvaluation, KeepNotes, SaveModels
from stoker.runner.closing import close_run, is_closing_pending
from stoker.runner.device import measure_budget, own_device, with_device_class
from stoker.runner.dry_run import dry_run
from stoker.runner.int8 import with_int8
from stoker.runner.memory import MicroBatchFinder, memory_cap, refuse_too_large
from stoker.runner.plan import Plan, build_trainer, make_plan
from stoker.runner.result import RunResult
from stoker.runner.resuming import absolute, build_or_reopen, building_afresh, goes_by_own_data, settings_for
from stoker.runner.task import Task, Workspace
from stoker.runner.time_budget import FollowPlan, TimeBudget, plan_for_budget, seconds_to_limit
from stoker.runtime import clock, console, memory
from stoker.runtime.device import deterministic_kernels, varying_shapes
from stoker.runtime.files import scratch_folder
from stoker.runtime.run_folder import DATA
from stoker.runtime.weights import count_parameters
from stoker.runtime.world import World
from stoker.settings import TrainingSettings
from stoker.trainer import Trainer

_ANNOUNCED = ("batch_size", "optimizer", "learning_rate", "scheduler", "warmup_steps")


def train(package: TaskPackage, passed: TrainingSettings, callbacks: Sequence[Callback] = ()) -> RunResult:
    """Start, continue or fork the run that the settings describe."""
    device = own_device(passed)
    backend = choose_backend(passed.backend, passed.deepspeed_config)
    world = backend.world
    run = Run(passed.output_dir, fork=passed.fork)
    opened = open_run(run, world, package.name, read_only=passed.dry_run, needs_config=bool(passed.missing()))
    with opened as start, scratch_folder() as scratch, ExitStack() as kernels:
        identify = partial(_identity, package.name, start, follows_device=passed.precision == "auto")
        settings = with_device_class(settings_for(passed, start, device), device, world)
        if settings.deterministic:
            kernels.enter_context(deterministic_kernels())

        with _built_task(package.build_task, settings, start, scratch, device, world) as task:
            if not isinstance(task.example_lengths, int):
                kernels.enter_context(varying_shapes())
            plan = with_int8(make_plan(task, world.size, start), passed.precision, start, device, world)
            world.on_main(lambda: start.refuse_changes(identify(plan)))
            if start.kind == "finished" and not settings.dry_run:
                if world.on_main(lambda: is_closing_pending(run.folder)):
                    close_run(task, run.folder, device, world)
                console.say(f"The run in {run.path} has already finished. To train on, --fork it into a new folder.")
                return RunResult.read(run.path)

            cap = memory_cap(plan.settings, device, world)
            refuse_too_large(task, cap, device, world)
            trainer = build_trainer(plan, backend, device)
            finder = MicroBatchFinder(plan, trainer, cap)
            plan = finder.fit(is_resumed=start.kind == "resume")
            if plan.settings.time_budget and not plan.settings.plan_changes:
                plan = plan_for_budget(plan, trainer)

        _announce(plan, trainer)
        if settings.dry_run:
            dry_run(plan, trainer)
            return RunResult.read(run.path)

        fingerprints = {**task.fingerprints, "model": task.model_fingerprint(trainer.unwrap_model())}
        identity = replace(identify(plan), fingerprints=fingerprints)
        _fit(plan, trainer, replace(start, identity=identity, make_room=finder.make_room), callbacks)
        if world.on_main(run.is_finished):
            if not settings.is_sharded:
                # A caller's own callback may still want the model.
                _free_training_memory(trainer, drops_base=bool(task.size and task.size.frozen_bytes and not callbacks))
            close_run(task, run.folder, device, world)
            console.say(f"Finished. The models are in {run.folder.path / 'best'} and {run.folder.path / 'final'}.")
    return RunResult.read(run.path)


def _free_training_memory(trainer: Trainer, *, drops_base: bool) -> None:
    """Free what training is done with, so that the saved model can be loaded in its place."""
    trainer.optimizer.state.clear()
    for layer in trainer.module.modules() if drops_base else ():
        vars(layer).pop("int8", None)
        for weight in layer.parameters(recurse=False):
            if not weight.requires_grad:
                weight.data = weight.data.new_empty(0)
    memory.release(trainer.device)


def _fit(plan: Plan, trainer: Trainer, start: Start, callbacks: Sequence[Callback]) -> None:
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
        describe_model=partial(plan.task.save_config, trainer.unwrap_model()),
    )
    trainer.fit(
        plan.task.loader,
        callbacks=_callbacks(plan, trainer, run, callbacks),
        run_dir=replace(start, run=run),
        max_steps=plan.total_steps,
        time_limit=seconds_to_limit(settings),
    )


@contextmanager
def _built_task(
    build: Callable[[Any, Workspace], Task[Any]],
    settings: TrainingSettings,
    start: Start,
    scratch: Path,
    device: torch.device,
    world: World,
) -> Iterator[Task[Any]]:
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
    build_own: Callable[[], Task[Any]] = partial(build_or_reopen, build, settings, workspace, start)
    with ExitStack() as held:
        if world.is_main and is_fresh and data.exists():
            build_own = held.enter_context(building_afresh(folder, build_own, may_reuse=settings.checks_its_data))
        built: list[Task[Any]] = []
        world.on_main(lambda: built.append(build_own()))
        world.together(lambda: None if built else built.append(build_own()))
        yield built[0]


def _callbacks(plan: Plan, trainer: Trainer, run: Run, users_own: Sequence[Callback]) -> list[Callback]:
    task = plan.task
    settings = plan.settings
    spikes = Spikes()
    callbacks: list[Callback] = [Throughput(task.unit, settings.logging_steps), StepBar(task.unit, task.figures)]
    if "loss" in task.figures:
        callbacks.append(spikes)
    if settings.gradient_stats_steps:
        from stoker.callbacks.gradient_stats import GradientStats

        callbacks.append(GradientStats(settings.gradient_stats_steps))
    callbacks += [KeepNotes([*plan.notes, f"{task.description}."]), *task.callbacks]
    first = validation = None
    if task.validation_size:
        evaluate = partial(_evaluate, task, trainer)
        if task.initial_weights != "random":
            first = FirstEvaluation(evaluate)
            callbacks.insert(0, first)
        validation = Validation(
            lambda: console.numbers_in(evaluate()),
            every_steps=settings.eval_steps or 0,
            each_epoch=plan.evaluates_each_epoch,
        )
        callbacks.append(validation)
    if settings.monitors:
        from stoker.compat.monitors import Monitors, monitors_by_name

        callbacks.append(Monitors(monitors_by_name(settings.monitors)))
    if trainer.backend.monitor_config:
        from stoker.compat.distributed import with_config_monitors

        callbacks = with_config_monitors(callbacks, trainer.backend)
    callbacks += [*users_own, SaveModels(task, run), Diagnosis(plan, spikes)]
    if settings.plan_changes:
        callbacks.append(TimeBudget(plan, validation, first) if settings.time_budget else FollowPlan(plan, validation))
    return callbacks


def _evaluate(task: Task[Any], trainer: Trainer) -> Mapping[str, float]:
    scores = task.evaluate(trainer)
    assert trainer.run_log is not None
    for sample in task.take_samples():
        trainer.run_log.event("sample", **sample._asdict())
    return scores


def _announce(plan: Plan, trainer: Trainer) -> None:
    """Say what is about to be trained, and what was picked for the user."""
    settings = plan.settings
    for line in plan.notes:
        console.say(line)
    console.say(f"Data: {plan.task.description}.")
    if not settings.learning_rate:  # The task has solved for its weights, and there is no training to tell of.
        return
    picked = [name for name in (*plan.task.announced, *_ANNOUNCED) if not settings.is_passed(name)]
    if settings.time_budget:  # The clock ends the run, and any number of steps is only a ceiling.
        picked = [name for name in picked if name != "max_steps"]
    if trainer.world.size > 1 and "batch_size" in picked:  # As a flag, it would be for each rank.
        picked[picked.index("batch_size")] = "global_batch_size"
    if arguments := as_arguments({name: getattr(settings, name) for name in picked}):
        console.say("Picked: " + " ".join(arguments))
    parameters = count_parameters(trainer.module.parameters())
    trained = count_parameters(weight for weight in trainer.module.parameters() if weight.requires_grad)
    count = f"{trained:,} of {parameters:,}" if trained < parameters else f"{parameters:,}"
    ranks = f"{trainer.world.size} ranks of " if trainer.world.size > 1 else ""
    about = "about " if settings.time_budget else ""
    console.say(
        f"Training {count} parameters for {about}{console.counted(plan.total_steps, 'update')} of "
        f"{console.counted(plan.batch.examples_per_update, 'example')}, "
        f"on {ranks}{settings.device} in {settings.precision}."
    )
    if (idle := trainer.world.size - plan.batch.examples_per_update) > 0:
        console.warn(f"an update has no example for {idle} of the ranks. Take fewer, or a larger --global-batch-size.")


def _identity(name: str, start: Start, plan: Plan, *, follows_device: bool) -> Identity:
    options = plan.settings.options()
    values = {key: absolute(value) if options[key].is_path else value for key, value in plan.settings.values().items()}
    may_change = {key for key, about in options.items() if about.may_change}
    if follows_device:
        may_change.add("precision")
    if plan.settings.max_steps != -1:
        may_change.add("num_epochs")
    if not plan.settings.patience:
        may_change.add("eval_steps")
    identity = Identity(name, values, plan.task.fingerprints, frozenset(may_change), plan.settings.values_before())
    if not plan.task.users_code:
        return identity
    has_failed = start.run.folder.summary().get("status") == "failed"
    return (
        replace(identity, code=plan.task.users_code) if has_failed else replace(identity, recipe=plan.task.users_code)
    )
