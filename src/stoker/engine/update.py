"""One optimizer update, and the steps that a subclass of Trainer may override."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from math import isfinite
from typing import Any

import torch
from torch import Tensor, nn

from stoker.backends.base import Backend
from stoker.backends.wrappers import unwrap
from stoker.engine.batches import as_list, split_batch
from stoker.engine.callback_list import CallbackList
from stoker.engine.metrics import Metrics
from stoker.engine.objective import Objective
from stoker.engine.overrides import TrainStepWatch, hands_on_loss, held_optimizers
from stoker.engine.self_check import SelfCheck
from stoker.engine.totals import Readings, Totals, means, merge
from stoker.engine.trial import loss_of
from stoker.engine.window import MicroBatch, Window
from stoker.optim.schedules import Schedule
from stoker.runtime.device import to_device
from stoker.runtime.errors import InputError
from stoker.runtime.modes import RunningStatistics
from stoker.runtime.randomness import forked_random

_has_accelerator = cache(torch.accelerator.is_available)


@dataclass(slots=True)
class Outcome:
    """What came of an update. All ranks get the same."""

    totals: Totals
    applied: bool
    nonfinite: str | None = None
    """"loss" or "gradient", unless all was finite or the loss scale explains it."""


def update(window: Window, steps: "Steps", statistics: RunningStatistics, logs: dict[str, Any]) -> Outcome:
    """One update, equal to that of the window taken as a single batch. Nothing that is not finite is applied."""
    backend = steps.backend
    statistics.keep()
    totals = _accumulate(window, steps)
    logs.update(means(totals))
    del totals["grad_norm"]
    steps.grad_norm = logs["grad_norm"]

    nonfinite = _first_nonfinite(logs)
    if nonfinite:
        backend.clear_gradients()
        statistics.put_back()
    else:
        steps.callbacks("on_before_update", logs)
        steps.step_closure = _Closure(window, steps, logs["loss"])
        steps.is_stepping = True
        steps.step()
        steps.is_stepping = False
    scale_was_too_high = backend.update_loss_scale(overflowed=nonfinite == "gradient")
    return Outcome(totals, applied=not nonfinite, nonfinite=None if scale_was_too_high else nonfinite)


def dry_update(window: Window, steps: "Steps") -> bool:
    """Take the gradient of an update without applying it. Returns whether it is finite."""
    logs = means(_accumulate(window, steps))
    steps.grad_norm = logs["grad_norm"]
    steps.step_closure = _Closure(window, steps, logs["loss"])
    return not _first_nonfinite(logs)


def _accumulate(window: Window, steps: "Steps", *, is_repeat: bool = False) -> Totals:
    """Take the window's gradient. Returns its loss, its metrics and the gradient's norm, over all ranks."""
    backend = steps.backend
    readings = Readings()
    for number, part in enumerate(window.parts, start=1):
        is_filler = not part.count  # It only keeps pace with other ranks, and must not change what real batches draw.
        with backend.micro_batch(is_last=number == len(window.parts)), forked_random() if is_filler else nullcontext():
            _forward_backward(steps, part, window.share(part) * backend.loss_factor, is_first=number == 1)
        if is_repeat and not is_filler:
            readings.add_mean("loss", steps.last_micro_step.loss, part.count)
        elif not is_filler:
            steps.last_micro_step.measure(part, steps.metrics, readings)
            steps.callbacks("on_train_step_end")

    readings.norms = as_list(backend.finish_gradients())
    totals = readings.read()  # The update's only wait for the device.
    return merge({}, backend.world.gather(totals)) if backend.world.size > 1 else totals


@dataclass(slots=True)
class _Closure:
    """Goes over the window again for LBFGS. Its first call is answered by the update's own pass."""

    window: Window
    steps: "Steps"
    loss: float
    calls: int = 0

    def __call__(self) -> float:
        self.calls += 1
        if self.calls > 1:
            self.steps.backend.clear_gradients()
            values = means(_accumulate(self.window, self.steps, is_repeat=True))
            self.steps.backend.clip(values["grad_norm"])
            self.loss = values["loss"]
        return self.loss


def _first_nonfinite(logs: dict[str, Any]) -> str | None:
    if not isfinite(logs["loss"]):
        return "loss"
    return None if isfinite(logs["grad_norm"]) else "gradient"


@dataclass(slots=True)
class MicroStep:
    """One micro-batch on its way through the model."""

    X: Any = None
    y: Any = None
    output: Any = None
    loss: Any = None
    detail: dict[str, Any] = field(default_factory=dict)
    weight: float = 1.0
    """What `loss_backward` has yet to multiply the loss by. Its public signature has no room for that."""
    backward_by: str | None = None
    """"loss_backward", or "train_step" if an override of that has called `loss.backward()` itself."""

    def measure(self, part: MicroBatch, metrics: Metrics, readings: Readings) -> None:
        """Add the loss, its further terms and the metrics to `readings`, each with its count."""
        readings.add_mean("loss", self.loss, part.count)
        for name, term in self.detail.items():
            readings.add_mean(name, term, part.count)
        if not metrics.is_empty:
            metrics.measure(readings, self.output, self.X, self.y, part)


class Steps:
    """A model with its loss, metrics and optimizers. It is a plain object, so none of it leaks into a state dict."""

    metrics: Metrics
    evaluation_step: Any
    largest_evaluation_batch: int | None = None
    """For a `SeekableLoader`, once updates have been split to fit in memory."""
    optimizer_name: str | None = None
    """Whose turn it is, if `compile` was given a dict of optimizers."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.backend = Backend()
        self.backend.attach(module, [])
        self.objective = Objective(unwrap(module))
        self.self_check = SelfCheck(self.objective, self.backend)
        self.callbacks = CallbackList()
        self.scheduler: Any = None
        self.to_model_device = True
        self.retain_graph = False
        self.grad_norm = 0.0
        self.is_stepping = False
        """True while the weights change. After an error there, they are neither the old ones nor the new."""
        self.last_micro_step = MicroStep()
        self.optimizer_turns: dict[str, Any] = {}
        self.step_closure: Callable[[], float] | None = None
        self.train_step_watch: TrainStepWatch | None = None

    def train_step(self, train_X: Any, train_y: Any) -> tuple[Any, Tensor, dict[str, Any]]:
        """Run one micro-batch forward and backward. Returns the output, its own unweighted loss, and further terms."""
        with self.backend.autocast():
            output = self.objective.forward(self.backend.runner, train_X)
            loss, detail = self.objective.loss(output, train_y)
        _weigh_and_backward(self, loss)
        return output, loss, detail

    def eval_step(self, X: Any, y: Any) -> tuple[Any, Tensor, dict[str, Any]]:
        """Score one batch, in eval mode and without gradients. Returns what `train_step` does."""
        with self.backend.autocast():
            output = self.objective.forward(self.backend.inference_module(), X)
            return output, *self.objective.loss(output, y)

    def loss_backward(self, loss: Tensor) -> Tensor:
        """Add the gradient of a micro-batch's mean loss, weighted by that micro-batch's share."""
        self.backend.backward(_weighted(loss, self.last_micro_step.weight), self.retain_graph)
        self.last_micro_step.backward_by = "loss_backward"
        return loss

    def step(self) -> None:
        """Clip, update the weights and move the schedulers. It is called only when everything is finite."""
        for scheduler in as_list(self.scheduler):
            if isinstance(scheduler, Schedule):
                scheduler.take_new_groups()
        self.backend.apply(self.grad_norm, self.step_closure)
        self.step_schedulers()

    def step_schedulers(self) -> None:
        for scheduler in as_list(self.scheduler):
            scheduler.step()

    def check_of_training(self) -> SelfCheck:
        """The check of the loss that training takes, which an overridden `train_step` makes itself."""
        self.train_step_watch = None
        if not (own := self.override("train_step")):
            return self.self_check
        watch = TrainStepWatch(self.objective, self.backend, steps_them_later=not self.override("step"))
        self.train_step_watch = watch

        def is_doubted(is_split: bool) -> bool:
            return watch.changes_loss or (is_split and not hands_on_loss(own))

        return self.self_check.of_step(self._try_train_step, is_doubted)

    def override(self, name: str) -> Any:
        """What a subclass has under the name of one of these steps, if anything."""
        own = self._step_named(name)
        return None if getattr(own, "__func__", None) is getattr(Steps, name) else own

    def held_optimizers(self) -> dict[str, Any]:
        return held_optimizers([self, self.backend.module], self.backend.optimizers)

    def _try_train_step(self, X: Any, y: Any) -> tuple[Any, Tensor, dict[str, Any]]:
        self.last_micro_step = MicroStep(X, y)
        if not self.optimizer_turns:
            return self.train_step(X, y)
        losses = []
        for name in self.optimizer_turns:
            self.optimizer_name = name
            losses.append(loss_of(self.train_step, X, y).reshape(()))
        return None, torch.stack(losses).sum(), {}

    def _step_named(self, name: str) -> Any:
        return getattr(self, name)


def inputs_and_labels(steps: Steps, batch: Any) -> tuple[Any, Any]:
    may_move = steps.to_model_device and (_has_accelerator() or steps.backend.device.type != "cpu")
    return split_batch(to_device(batch, steps.backend.device) if may_move else batch)


def _forward_backward(steps: Steps, part: MicroBatch, weight: float, *, is_first: bool) -> None:
    """Run `train_step`. An override may leave the backward pass to us, or call `loss.backward()` itself."""
    ran_own_backward = steps.last_micro_step.backward_by == "train_step"
    # Replacing the last micro-batch frees it before this one takes its memory.
    steps.last_micro_step = micro = MicroStep(*inputs_and_labels(steps, part.batch), weight=weight)
    with steps.train_step_watch.around(micro) if steps.train_step_watch else nullcontext():
        micro.output, micro.loss, detail = steps.train_step(micro.X, micro.y)
    micro.detail = detail or {}
    if micro.backward_by:
        return
    if not (steps.backend.gradients() if is_first else ran_own_backward):
        _weigh_and_backward(steps, micro.loss)
    elif weight == 1.0 and steps.backend.scaler is None:
        micro.backward_by = "train_step"
    else:
        raise InputError(
            "train_step calls loss.backward() itself, so accumulation, ranks and fp16 cannot weight its gradient. "
            "Call self.loss_backward(loss) with the micro-batch's mean loss instead."
        )


def _weigh_and_backward(steps: Steps, loss: Tensor) -> None:
    # Weighted before the call, so that an override of loss_backward that never reaches ours is exact too.
    micro = steps.last_micro_step
    weight = micro.weight
    micro.weight = 1.0
    steps.loss_backward(_weighted(loss, weight))
    micro.weight = weight
    micro.backward_by = "loss_backward"


def _weighted(loss: Tensor, weight: float) -> Tensor:
    return loss if weight == 1.0 else loss * weight
