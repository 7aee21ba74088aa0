"""Optimizers that take turns, as a GAN's do. Each makes a whole update from the same micro-batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import hypot
from typing import Any

from stoker.engine.batches import as_list
from stoker.engine.metrics import Metrics
from stoker.engine.totals import Totals, means, merge
from stoker.engine.update import Outcome, Steps, update
from stoker.engine.window import Window
from stoker.runtime.modes import RunningStatistics


def update_in_turns(window: Window, steps: Steps, statistics: RunningStatistics, logs: dict[str, Any]) -> Outcome:
    """Each turn's loss is logged as NAME_loss, and their sum as the loss. One that is not finite ends the step."""
    totals: Totals = {}
    loss = 0.0
    norms: list[float] = []
    for name in steps.optimizer_turns:
        steps.is_stepping = bool(norms)  # From the first turn's update on, an error leaves the step half made.
        with _turn(steps, name):
            outcome = update(window, steps, statistics, logs)
        steps.backend.clear_gradients()  # A generator's loss also reaches the weights of its discriminator.
        own = outcome.totals[f"{name}_loss"] = outcome.totals.pop("loss")
        merge(totals, [outcome.totals])
        loss += own[0]
        totals["loss"] = [loss, own[1]]
        norms.append(logs["grad_norm"])
        if not outcome.applied:
            break
    steps.is_stepping = False
    logs.update(means(totals), grad_norm=hypot(*norms))
    return Outcome(totals, outcome.applied, outcome.nonfinite)


@contextmanager
def _turn(steps: Steps, name: str) -> Iterator[None]:
    """Within the block the trainer has only this optimizer and its schedulers. Metrics see the first turn."""
    backend = steps.backend
    optimizer = steps.optimizer_turns[name]
    optimizers = backend.optimizers
    scheduler = steps.scheduler
    metrics = steps.metrics
    steps.optimizer_name = name
    backend.optimizers = [optimizer]
    steps.scheduler = [each for each in as_list(scheduler) if getattr(each, "optimizer", optimizers[-1]) is optimizer]
    if optimizer is not optimizers[0]:
        steps.metrics = Metrics(None, steps.self_check, backend.world)
    try:
        yield
    finally:
        steps.optimizer_name = None
        backend.optimizers = optimizers
        steps.scheduler = scheduler
        steps.metrics = metrics
