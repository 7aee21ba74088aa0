"""The one evaluation pass: every example once, on any number of ranks, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stoker.data.loader import SeekableLoader
from stoker.engine.counting import EXAMPLES
from stoker.engine.metrics import Metrics
from stoker.engine.overrides import is_step_result, takes_inputs_and_labels
from stoker.engine.sharding import length_of, shard_loader
from stoker.engine.totals import Readings, Totals, means, merge
from stoker.engine.trial import Step
from stoker.engine.update import MicroStep, Steps, inputs_and_labels
from stoker.engine.window import MicroBatch, plan_window
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.modes import evaluating
from stoker.runtime.randomness import forked_random
from stoker.runtime.signals import stop_point
from stoker.runtime.world import World

Results = Iterator[tuple[MicroBatch, MicroStep]]


class Evaluation:
    """The step that scores a batch, and the check of its loss. A subclass's `eval_step` is taken if it is one."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.step: Step = partial(Steps.eval_step, steps)
        self.check = steps.self_check
        self.is_overridden = False
        self._tried: Any = None

    def choose_step(self, batches: list[Any]) -> None:
        """Programs older than `eval_step` may have a method of that name, which only its result can tell apart."""
        steps = self.steps
        own = steps.override("eval_step")
        if own is not None and own != self._tried and takes_inputs_and_labels(own):
            self._tried = own
            window = plan_window(batches, lambda batch: EXAMPLES, steps.backend.world)
            faults = steps.backend.world.gather(self._fault_of(own, window.parts[0].batch) if window else None)
            if fault := next(filter(None, faults), None):
                console.warn(f"eval_step {fault}, so evaluation does not use it. If it is for other ends, rename it.")
            else:
                self.step = own
                self.check = steps.self_check.of_step(own, lambda is_split: True)
                self.is_overridden = True
        if steps.train_step_watch and not self.is_overridden:
            steps.train_step_watch.warn_of_other_loss()

    def score(self, part: MicroBatch) -> MicroStep:
        result = MicroStep(*inputs_and_labels(self.steps, part.batch))
        if part.count or self.is_overridden:
            result.output, result.loss, detail = self.step(result.X, result.y)
            result.detail = detail or {}
        else:  # A loss may fail on a batch without targets.
            with self.steps.backend.autocast():
                result.output = self.steps.objective.forward(self.steps.backend.inference_module(), result.X)
        return result

    def _fault_of(self, own: Step, batch: Any) -> str | None:
        self.steps.objective.note_form(batch)
        try:
            with replace(self.check.trial, step=own).sandbox():
                result = own(*inputs_and_labels(self.steps, tree_map_only(Tensor, torch.clone, batch)))
        except Exception as error:
            return f"fails on (X, y) with {error!r:.200}"
        return None if is_step_result(result) else "does not return (output, loss, detail)"


@contextmanager
def evaluation_pass(
    steps: Steps, loader: Iterable[Any], *, quiet: bool = False, without_targets: bool = False
) -> Iterator[Results]:
    """Yield this rank's batches, each with what the model made of it. Training's random state is left as it was.

    A batch that has no targets is passed over, or with `without_targets` comes with a count of 0.
    """
    evaluation = steps.evaluation_step
    world = steps.backend.world

    def results(advance: Callable[[float], None]) -> Results:
        batches = _own_batches(loader, world, steps.largest_evaluation_batch)
        own = next_batch(batches)
        evaluation.choose_step(own)
        keeps_empty = world.any(without_targets)
        while window := evaluation.check.plan(own, keeps_empty=keeps_empty):
            for part in window.parts:
                result = evaluation.score(part)
                if own and part.batch is own[0]:  # Not a filler.
                    yield part, result
            advance(world.size)
            stop_point(on_all_ranks=True)
            own = next_batch(batches)

    progress = console.progress("Evaluating", length_of(loader), quiet=quiet)
    with world.detecting_lost_ranks(), evaluating(steps.module), forked_random(), progress as advance:
        yield results(advance)


def mean_scores(
    results: Results, metrics: Metrics, world: World, on_batch: Callable[[Any, Any, Any], None] | None
) -> dict[str, float]:
    """The loss and each metric, as if all ranks' batches were one."""
    totals: Totals = {}
    metrics.reset()
    for part, result in results:
        if part.count:
            readings = Readings()
            result.measure(part, metrics, readings)
            merge(totals, [readings.read()])
        if on_batch:
            on_batch(result.X, result.y, result.output)
    scores = means(merge({}, world.gather(totals)))
    if not scores:
        raise InputError("The evaluation data is empty, used up, or has no targets. Pass a list or a DataLoader.")
    return scores | metrics.compute()


def _own_batches(loader: Iterable[Any], world: World, largest: int | None) -> Iterator[Any]:
    if isinstance(loader, SeekableLoader):
        loader = copy(loader)
        loader.batch_size = min(loader.batch_size, largest or loader.batch_size)
        return map(loader.examples.fetch, loader.batch_indices(0, len(loader.examples), world.rank, world.size))
    return iter(shard_loader(loader, world, for_evaluation=True))


def next_batch(batches: Iterator[Any]) -> list[Any]:
    return [batch for batch in islice(batches, 1) if batch is not None]
