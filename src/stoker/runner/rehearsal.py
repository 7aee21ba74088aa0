"""Runs the real model on real batches before training, to learn what an update costs. It leaves no trace."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.engine.update import MicroStep, update
from stoker.runner.task import Job
from stoker.runtime import clock
from stoker.runtime.modes import RunningStatistics, TrainingMode, uncompiled
from stoker.runtime.randomness import forked_random
from stoker.trainer import Trainer

_MOST_DRAWS = 2000


def rehearse(trainer: Trainer, batches: Sequence[Any], step: Callable[[], None] | None = None) -> None:
    """An update on all ranks, with `step` in place of the optimizer's."""
    with _restoring(trainer):
        vars(trainer)["step"] = step or (lambda: None)
        window = trainer.self_check.plan(batches)
        if window and window.parts:
            update(window, trainer, RunningStatistics(trainer.module), {})


def longest_batch(job: Job, size: int) -> Any:
    """The micro-batch of `size` examples that takes the most memory."""
    examples = job.loader.examples
    places = np.arange(min(size, len(examples)))
    indices = places if job.lengths is None else np.argsort(job.lengths, kind="stable")[::-1][places]
    return examples.fetch(BatchIndices(indices, places))


def heaviest_draws(job: Job, updates: int) -> list[BatchIndices]:
    """Of the micro-batches that so many updates really take, those with the most tokens when packed and when padded."""
    planned = _draws(job.loader, range(updates))
    if job.lengths is None:
        return [next(planned)]
    draws = list(islice(planned, _MOST_DRAWS))
    lengths = np.asarray(job.lengths)
    return [
        max(draws, key=lambda batch: lengths[batch.indices].sum()),
        max(draws, key=lambda batch: lengths[batch.indices].max() * len(batch.indices)),
    ]


def seconds_per_update(job: Job, trainer: Trainer, seconds: float, *, steps_optimizer: bool = False) -> float:
    """Time the run's first micro-batches for about so many `seconds`. Only a dry run may step the optimizer."""
    loader = job.loader
    step_seconds = []

    def timed_step() -> None:
        began = clock.now()
        type(trainer).step(trainer)
        if trainer.device.type != "cpu":
            torch.accelerator.synchronize()
        step_seconds.append(clock.now() - began)

    examples = 0
    start = clock.now()
    for batch in islice(_draws(loader, count()), 100):
        rehearse(trainer, [loader.examples.fetch(batch)], timed_step if steps_optimizer else None)
        examples += len(batch.indices)
        if trainer.world.any(clock.now() - start >= seconds):
            break
    per_example = (clock.now() - start - sum(step_seconds)) / examples
    own = per_example * _per_update(loader) / trainer.world.size + float(np.mean(step_seconds or [0]))
    return max(*trainer.world.gather(own), 1e-6)


def _per_update(loader: SeekableLoader) -> int:
    return min(loader.global_batch_size or loader.batch_size, len(loader.examples))


def _draws(loader: SeekableLoader, updates: Iterable[int]) -> Iterator[BatchIndices]:
    return (batch for number in updates for batch in loader.batch_indices(*loader.span(number, _per_update(loader))))


@contextmanager
def _restoring(trainer: Trainer) -> Iterator[None]:
    backend = trainer.backend
    modes = [(module, module.training) for module in backend.module.modules()]
    statistics = RunningStatistics(backend.module)
    loss_scale = backend.state_dict()
    TrainingMode(backend.module)
    try:
        with forked_random(), uncompiled():
            yield
    finally:
        del vars(trainer)["step"]
        trainer.last_micro_step = MicroStep()
        trainer.metrics.reset()
        backend.clear_gradients()
        backend.load_state_dict(loss_scale)
        statistics.put_back()
        for module, was_training in modes:
            module.training = was_training
