"""The optimizers of a dict take turns, as in a GAN."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import hypot
from typing import Any

from stoker.engine.batches import as_list
from stoker.engine.counting import AccumulationGroup
from stoker.engine.metrics import Metrics
from stoker.engine.step_view import Outcome, StepsView
from stoker.engine.totals import Totals, means, merge


def update_in_turns(steps: StepsView, group: AccumulationGroup, logs: dict[str, Any]) -> Outcome:
    """A whole update by each optimizer. One that is not finite ends the step."""
    totals: Totals = {}
    loss = 0.0
    norms: list[float] = []
    for name in steps.optimizer_turns:
        steps.is_stepping = bool(norms)  # From the first turn's update on, an error leaves the step half made.
        with _turn(steps, name):
            outcome = steps.make_update(group, logs)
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
    return replace(outcome, totals=totals)


@contextmanager
def _turn(steps: StepsView, name: str) -> Iterator[None]:
    """Within the block the trainer has only this optimizer and its schedulers. Metrics see the first turn."""
    optimizer = steps.optimizer_turns[name]
    optimizers, schedulers, metrics = steps.backend.optimizers, steps.scheduler, steps.metrics
    steps.optimizer_name = name
    steps.backend.optimizers = [optimizer]
    steps.scheduler = [each for each in as_list(schedulers) if getattr(each, "optimizer", optimizers[-1]) is optimizer]
    if optimizer is not optimizers[0]:
        steps.metrics = Metrics(None, steps.self_check, steps.backend.world)
    try:
        yield
    finally:
        steps.optimizer_name = None
        steps.backend.optimizers, steps.scheduler, steps.metrics = optimizers, schedulers, metrics
