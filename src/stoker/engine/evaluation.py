"""Scores a model on data: every example once, on any number of ranks, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from stoker.data.loader import SeekableLoader
from stoker.engine.metrics import Metrics
from stoker.engine.sharding import length_of, own_batches
from stoker.engine.stepper import Stepper
from stoker.engine.totals import Readings, Totals, means, merge
from stoker.engine.update import inputs_and_labels, note_micro_batch
from stoker.engine.window import plan_window
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.modes import evaluating
from stoker.runtime.randomness import forked_random
from stoker.runtime.world import World


def evaluate(
    trainer: Stepper, loader: Iterable[Any], metrics: Metrics, on_batch: Callable[[Any, Any, Any], None] | None
) -> dict[str, float]:
    """The loss and each metric, as if the data were one batch. Training's random state is left as it was."""
    backend, objective, world = trainer.backend, trainer.objective, trainer.world
    totals: Totals = {}
    progress = console.progress("Evaluating", length_of(loader), quiet=not trainer.verbose)
    with evaluating(trainer.module), forked_random(), progress as advance:
        batches = _batches(loader, world)
        while window := plan_window(_next_batch(batches), objective, world):
            for part in window.parts:
                X, y = inputs_and_labels(part, trainer)
                with backend.autocast():
                    output = objective.forward(backend.inference_module(), X)
                    loss, detail = objective.loss(output, y)
                if part.count:
                    note_micro_batch(readings := Readings(), metrics, part, X, y, output, loss, detail)
                    merge(totals, [readings.read()])
                    if on_batch:
                        on_batch(X, y, output)
            advance(world.size)
        results = means(merge({}, world.gather(totals)))
        if not results:
            raise InputError("The evaluation data is empty, used up, or has no targets. Pass a list or a DataLoader.")
        return results | metrics.compute()


def _batches(loader: Iterable[Any], world: World) -> Iterator[Any]:
    if isinstance(loader, SeekableLoader):
        return map(loader.examples.fetch, loader.draws(0, len(loader.examples), world.rank, world.size))
    return iter(own_batches(loader, world, for_evaluation=True))


def _next_batch(batches: Iterator[Any]) -> list[Any]:
    batch = next(batches, None)
    return [] if batch is None else [batch]
