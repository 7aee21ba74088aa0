"""`--dry-run`: what a run would do and cost."""

import math
import shutil
from pathlib import Path

from stoker.runner.pacing import AIM, ending_seconds, evaluation_cost
from stoker.runner.plan import Plan
from stoker.runner.rehearsal import heaviest_draws, rehearse, seconds_per_update
from stoker.runner.stretching import parse_changes
from stoker.runtime import clock, console, memory
from stoker.runtime.weights import count_parameters
from stoker.trainer import Trainer

SHOWN_CHARACTERS = 300
TIMED_SECONDS = 3.0
LONGEST_TIMED_EVALUATION = 30.0
"""One that is expected to take longer is not run."""


def dry_run(plan: Plan, trainer: Trainer) -> None:
    """Make a few updates of the real model, evaluate it, and print the estimates."""
    job = plan.job
    starting = clock.elapsed()
    with memory.watching_peak(trainer.device) as peak:
        batches = [job.loader.examples.fetch(batch_indices) for batch_indices in heaviest_draws(job, plan.total_steps)]
        rehearse(trainer, batches[:1], trainer.step)  # After this the optimizer has its state.
        for batch in batches:
            rehearse(trainer, [batch] * min(plan.batch.accumulation, 2), trainer.step)
        seconds = starting + _run_seconds(plan, trainer)
        if plan.settings.time_budget and plan.total_steps < plan.most_steps:
            seconds = AIM * clock.seconds_in(plan.settings.time_budget)  # The plan would be changed to fit.
        expected_memory = max(trainer.world.gather(peak()))
    rule = trainer.objective.rule
    if not trainer.world.is_main or rule is None:
        return
    parameters = count_parameters(trainer.module.parameters())
    moments = [value for state in trainer.optimizer.state.values() for value in state.values()]
    size = sum(getattr(tensor, "nbytes", 0) for tensor in [*trainer.module.state_dict().values(), *moments])
    folder = Path(plan.settings.output_dir).expanduser().absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    draws = list(job.loader.batch_indices(*job.loader.span(0, plan.batch.examples_per_update)))
    targets = sum(rule.count(job.loader.examples.fetch(batch_indices)) for batch_indices in draws)
    split = f"{plan.batch.accumulation} x {plan.batch.micro_batch_size} examples"
    facts = {
        "Parameters": f"{parameters:,}",
        f"{job.unit.capitalize()} per update": f"{targets:,.0f}",
        "Updates": f"{plan.total_steps:,}",
        "Estimated time": console.duration(seconds),
        "Estimated memory": f"{console.byte_size(expected_memory)}, with updates in {split}",
        "Checkpoint size": f"{console.byte_size(size)}, with {console.byte_size(free)} free on the disk",
    }
    for name, value in facts.items():
        print(f"{name + ':':<22}{value}")
    print("First batch:")
    for example in job.show(draws[0]):
        print(f"  {example.source}: {example.text[:SHOWN_CHARACTERS]!r}")
    if size * (plan.settings.keep_checkpoints + 1) + 8 * parameters > free:
        console.warn("the disk is too small for these checkpoints. Free some space, or lower --keep-checkpoints.")


def _run_seconds(plan: Plan, trainer: Trainer) -> float:
    job = plan.job
    pace = seconds_per_update(job, trainer, TIMED_SECONDS, steps_optimizer=True)
    evaluation = evaluation_cost(plan) * pace
    if job.evaluate and evaluation < LONGEST_TIMED_EVALUATION:
        began = clock.now()
        job.evaluate(trainer)
        evaluation = clock.now() - began
    seconds = (plan.total_steps - plan.first_step) * pace + _evaluations(plan) * evaluation
    return seconds + ending_seconds(trainer)


def _evaluations(plan: Plan) -> int:
    changes = parse_changes(plan.settings.plan_changes)
    intervals = [changes[-1].eval_steps if changes else plan.settings.eval_steps]
    if plan.evaluates_each_epoch:
        intervals.append(math.ceil(len(plan.job.loader.examples) / plan.batch.examples_per_update))
    between = sum(
        (plan.total_steps - 1) // interval - plan.first_step // interval for interval in intervals if interval
    )
    return between + (2 if plan.job.starts_trained and not plan.first_step else 1)
