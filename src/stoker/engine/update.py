"""One optimizer update, equal to that of the window taken as a single batch."""

from dataclasses import dataclass
from functools import cache
from math import isfinite
from typing import Any

import torch

from stoker.engine.batches import split_batch
from stoker.engine.metrics import Metrics
from stoker.engine.stepper import Stepper, as_list
from stoker.engine.totals import Readings, Totals, means, merge
from stoker.engine.window import MicroBatch, Window
from stoker.runtime.device import to_device
from stoker.runtime.errors import InputError
from stoker.runtime.modes import RunningStatistics
from stoker.runtime.randomness import forked_random


@dataclass(slots=True)
class Outcome:
    """What came of an attempt. All ranks get the same."""

    totals: Totals
    applied: bool
    nonfinite: str | None = None
    """"loss" or "gradient", unless all was finite or the loss scale explains it."""


class Updater:
    def __init__(self, trainer: Stepper) -> None:
        self.trainer = trainer
        self.statistics = RunningStatistics(trainer.unwrap_model())
        self._runs_own_backward = False

    def update(self, window: Window, logs: dict[str, Any]) -> Outcome:
        """Attempt the update and put its figures in `logs`. Nothing that is not finite reaches the weights."""
        trainer, backend, readings = self.trainer, self.trainer.backend, Readings()
        self.statistics.keep()
        for number, part in enumerate(window.parts, start=1):
            trainer.loss_weight = window.share(part) * backend.loss_factor
            with backend.micro_batch(number == len(window.parts)):
                if part.count:
                    self._run(part, is_first=number == 1)
                else:
                    with forked_random():  # A filler must not change what real batches draw.
                        self._run(part, is_first=number == 1)
            if part.count:
                step = trainer.train_X, trainer.train_y, trainer.output, trainer.loss, trainer.loss_detail
                note_micro_batch(readings, trainer.metrics, part, *step)
                trainer.callbacks("on_train_step_end")

        readings.norms = as_list(backend.finish_gradients())
        totals = readings.read()  # The update's only wait for the device.
        if backend.world.size > 1:
            totals = merge({}, backend.world.gather(totals))
        logs.update(means(totals))
        del totals["grad_norm"]
        trainer.grad_norm = logs["grad_norm"]

        nonfinite = None if isfinite(logs["grad_norm"]) else "gradient"
        nonfinite = nonfinite if isfinite(logs["loss"]) else "loss"
        if nonfinite:
            backend.clear_gradients()
            self.statistics.put_back()
        else:
            trainer.callbacks("on_before_update", logs)
            trainer.step()
        scale_was_too_high = backend.update_loss_scale(overflowed=nonfinite == "gradient")
        return Outcome(totals, applied=not nonfinite, nonfinite=None if scale_was_too_high else nonfinite)

    def _run(self, part: MicroBatch, is_first: bool) -> None:
        trainer = self.trainer
        trainer.output = trainer.loss = None  # Free the last micro-batch before the next takes its memory.
        trainer.backward_has_run = False
        trainer.train_X, trainer.train_y = inputs_and_labels(part, trainer)
        trainer.output, trainer.loss, detail = trainer.train_step(trainer.train_X, trainer.train_y)
        trainer.loss_detail = detail or {}
        if not trainer.backward_has_run:
            self._complete_overridden_step(is_first)

    def _complete_overridden_step(self, is_first: bool) -> None:
        """A user's train_step may leave the backward pass to us, or call `loss.backward()` itself."""
        trainer = self.trainer
        if is_first:
            self._runs_own_backward = bool(trainer.backend.gradients())
        if not self._runs_own_backward:
            trainer.backward_share(trainer.loss)
        elif trainer.loss_weight != 1.0 or trainer.backend.scaler is not None:
            raise InputError(
                "train_step calls loss.backward() itself, so accumulation, ranks and fp16 cannot weight its gradient. "
                "Call self.loss_backward(loss) with the micro-batch's mean loss instead."
            )


def inputs_and_labels(part: MicroBatch, trainer: Stepper) -> tuple[Any, Any]:
    may_move = trainer.to_model_device and (_has_accelerator() or trainer.backend.device.type != "cpu")
    return split_batch(to_device(part.batch, trainer.backend.device) if may_move else part.batch)


_has_accelerator = cache(torch.accelerator.is_available)


def note_micro_batch(
    readings: Readings, metrics: Metrics, part: MicroBatch, X: Any, y: Any, output: Any, loss: Any, detail: Any
) -> None:
    """Note a micro-batch's loss, its further terms and its metrics, each with its count."""
    readings.add_mean("loss", loss, part.count)
    for name, term in detail.items():
        readings.add_mean(name, term, part.count)
    if not metrics.is_empty:
        metrics.measure(readings, output, X, y, part.targets)
