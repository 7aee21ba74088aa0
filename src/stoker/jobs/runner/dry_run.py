"""`--dry-run`: what a run would do and cost."""

import shutil
import time
from pathlib import Path

from stoker.engine.update import update
from stoker.jobs.runner.plan import Plan
from stoker.runtime import console
from stoker.runtime.modes import RunningStatistics
from stoker.runtime.weights import count_parameters
from stoker.trainer import Trainer

SHOWN_CHARACTERS = 300


def dry_run(plan: Plan, trainer: Trainer) -> None:
    """Time a few short updates of the real model on the first batch, and print the estimates."""
    job = plan.job
    draws = list(job.loader.draws(*job.loader.span(0, plan.batch.examples_per_update)))
    seconds = _seconds_per_update(plan, trainer, job.loader.examples.fetch(draws[0]))
    rule = trainer.objective.rule
    if not trainer.world.is_main or rule is None:
        return
    parameters = count_parameters(trainer.module.parameters())
    moments = [value for state in trainer.optimizer.state.values() for value in state.values()]
    size = sum(getattr(tensor, "nbytes", 0) for tensor in [*trainer.module.state_dict().values(), *moments])
    folder = Path(plan.settings.output_dir).expanduser().absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    targets = sum(rule.count(job.loader.examples.fetch(draw)) for draw in draws)
    facts = {
        "Parameters": f"{parameters:,}",
        f"{job.unit.capitalize()} per update": f"{targets:,.0f}",
        "Updates": f"{plan.total_steps:,}",
        "Estimated time": f"{console.duration(seconds * plan.total_steps)}, without evaluation",
        "Checkpoint size": f"{console.byte_size(size)}, with {console.byte_size(free)} free on the disk",
    }
    for name, value in facts.items():
        print(f"{name + ':':<22}{value}")
    print("First batch:")
    for example in job.show(draws[0]):
        print(f"  {example.source}: {example.text[:SHOWN_CHARACTERS]!r}")
    if size * (plan.settings.keep_checkpoints + 1) + 8 * parameters > free:
        console.warn("the disk is too small for these checkpoints. Free some space, or lower --keep-checkpoints.")


def _seconds_per_update(plan: Plan, trainer: Trainer, batch: object) -> float:
    """Windows of one and two micro-batches tell the cost of each, and of the optimizer."""
    statistics = RunningStatistics(trainer.module)
    seconds = []
    trainer.module.train()
    for size in (1, 1, 2) if plan.batch.accumulation > 1 else (1, 1, 1):  # The first only warms up.
        start = time.perf_counter()
        if window := trainer.self_check.plan([batch] * size):
            update(window, trainer, statistics, {})
        seconds.append(time.perf_counter() - start)
    if plan.batch.accumulation == 1:
        return min(seconds)
    return seconds[1] + max(seconds[2] - seconds[1], seconds[2] / 4) * (plan.batch.accumulation - 1)
