"""`--dry-run`: what a run would do and cost."""

import math
import shutil
from itertools import islice
from pathlib import Path

from stoker.data.loader import BatchIndices
from stoker.runner.plan import Plan
from stoker.runner.schedule import parse_changes
from stoker.runner.time_budget import AIM, LAST_EVALUATIONS, ending_seconds, evaluation_cost, seconds_per_update
from stoker.runtime import clock, console, memory
from stoker.runtime.weights import count_parameters
from stoker.trainer import Trainer

SHOWN_CHARACTERS = 300
SEARCHED_BATCHES = 2000
TIMED_SECONDS = 3.0
LONGEST_TIMED_EVALUATION = 30.0
"""One that is expected to take longer is not run."""


def dry_run(plan: Plan, trainer: Trainer) -> None:
    """Make a few updates of the real model, evaluate it, and print the estimates."""
    task = plan.task
    starting = clock.elapsed()
    with memory.watching_peak(trainer.device) as peak:
        batches = [task.heaviest(batch_indices) for batch_indices in _heaviest_batches(plan)]
        trainer.dry_step(batches[:1], step_optimizer=True)  # After this the optimizer has its state.
        for batch in batches:
            trainer.dry_step([batch] * min(plan.batch.accumulation, 2), step_optimizer=True)
        seconds = starting + _run_seconds(plan, trainer)
        if plan.settings.time_budget and plan.total_steps < plan.max_steps:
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
    first_update = list(plan.micro_batches([0]))
    targets = sum(rule.count(task.heaviest(batch_indices)) for batch_indices in first_update)
    split = f"{plan.batch.accumulation} x {console.counted(plan.batch.micro_batch_size, 'example')}"
    facts = {
        "Parameters": f"{parameters:,}",
        f"{task.unit.capitalize()} per update": f"{targets:,.0f}",
        "Updates": f"{plan.total_steps:,}",
        "Estimated time": console.duration(seconds),
        "Estimated memory": f"{console.byte_size(expected_memory)}, with updates in {split}",
        "Checkpoint size": f"{console.byte_size(size)}, with {console.byte_size(free)} free on the disk",
    }
    for name, value in facts.items():
        print(f"{name + ':':<22}{value}")
    print("First batch:")
    for example in task.show(first_update[0]):
        print(f"  {example.source}: {example.text[:SHOWN_CHARACTERS]!r}")
    if size * (plan.settings.keep_checkpoints + 1) + 8 * parameters > free:
        console.warn("the disk is too small for these checkpoints. Free some space, or lower --keep-checkpoints.")


def _heaviest_batches(plan: Plan) -> list[BatchIndices]:
    """Of the micro-batches that the run really takes, those with the most tokens when packed and when padded."""
    planned = plan.micro_batches(range(plan.total_steps))
    lengths = plan.task.example_lengths
    if isinstance(lengths, int):
        return [next(planned)]
    batches = list(islice(planned, SEARCHED_BATCHES))
    return [
        max(batches, key=lambda batch: lengths[batch.indices].sum()),
        max(batches, key=lambda batch: lengths[batch.indices].max() * len(batch.indices)),
    ]


def _run_seconds(plan: Plan, trainer: Trainer) -> float:
    task = plan.task
    step_time = seconds_per_update(plan, trainer, TIMED_SECONDS, step_optimizer=True)
    evaluation = evaluation_cost(plan) * step_time
    if task.validation_size and evaluation < LONGEST_TIMED_EVALUATION:
        began = clock.now()
        task.evaluate(trainer)
        evaluation = clock.now() - began
    seconds = (plan.total_steps - plan.first_step) * step_time + _evaluations(plan) * evaluation
    return seconds + ending_seconds(trainer)


def _evaluations(plan: Plan) -> int:
    changes = parse_changes(plan.settings.plan_changes)
    intervals = [changes[-1].eval_steps if changes else plan.settings.eval_steps]
    if plan.evaluates_each_epoch:
        intervals.append(math.ceil(len(plan.task.loader.examples) / plan.batch.examples_per_update))
    between = sum(
        (plan.total_steps - 1) // interval - plan.first_step // interval for interval in intervals if interval
    )
    return between + plan.evaluates_first + LAST_EVALUATIONS
