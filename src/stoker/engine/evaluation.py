"""The one evaluation pass: every example once, on any number of ranks, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from stoker.data.loader import SeekableLoader
from stoker.engine.metrics import Metrics
from stoker.engine.sharding import length_of, shard_loader
from stoker.engine.totals import Readings, Totals, means, merge
from stoker.engine.update import MicroStep, Steps, inputs_and_labels
from stoker.engine.window import MicroBatch
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.modes import evaluating
from stoker.runtime.randomness import forked_random
from stoker.runtime.signals import stop_point
from stoker.runtime.world import World

Results = Iterator[tuple[MicroBatch, MicroStep]]


@contextmanager
def evaluation_pass(steps: Steps, loader: Iterable[Any], *, quiet: bool = False) -> Iterator[Results]:
    """Yield this rank's batches, each with what the model made of it. Training's random state is left as it was."""
    backend = steps.backend
    objective = steps.objective

    def results(advance: Callable[[float], None]) -> Results:
        batches = _own_batches(loader, backend.world)
        while window := steps.self_check.plan(_next_batch(batches)):
            for part in window.parts:
                result = MicroStep(*inputs_and_labels(steps, part.batch))
                with backend.autocast():
                    result.output = objective.forward(backend.inference_module(), result.X)
                    result.loss, result.detail = objective.loss(result.output, result.y)
                if part.count:
                    yield part, result
            advance(backend.world.size)
            stop_point(on_all_ranks=True)

    progress = console.progress("Evaluating", length_of(loader), quiet=quiet)
    with backend.world.detecting_lost_ranks(), evaluating(steps.module), forked_random(), progress as advance:
        yield results(advance)


def mean_scores(
    results: Results, metrics: Metrics, world: World, on_batch: Callable[[Any, Any, Any], None] | None
) -> dict[str, float]:
    """The loss and each metric, as if all ranks' batches were one."""
    totals: Totals = {}
    metrics.reset()
    for part, result in results:
        readings = Readings()
        result.measure(part, metrics, readings)
        merge(totals, [readings.read()])
        if on_batch:
            on_batch(result.X, result.y, result.output)
    scores = means(merge({}, world.gather(totals)))
    if not scores:
        raise InputError("The evaluation data is empty, used up, or has no targets. Pass a list or a DataLoader.")
    return scores | metrics.compute()


def _own_batches(loader: Iterable[Any], world: World) -> Iterator[Any]:
    if isinstance(loader, SeekableLoader):
        return map(loader.examples.fetch, loader.draws(0, len(loader.examples), world.rank, world.size))
    return iter(shard_loader(loader, world, for_evaluation=True))


def _next_batch(batches: Iterator[Any]) -> list[Any]:
    return [batch for batch in islice(batches, 1) if batch is not None]
