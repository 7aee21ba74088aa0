"""Runs a subclass's own `train_step`, and watches it where what it does bears on the numbers."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import isclose, isfinite
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stoker.engine.batches import as_list
from stoker.engine.step_view import MicroStep, StepsView
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.modes import leaving_no_trace
from stoker.runtime.randomness import forked_random

_TAKE_TURNS = (
    'Leave the stepping to stoker: with compile(optimizer={"d": ..., "g": ...}) the optimizers take turns, and '
    "train_step reads self.optimizer_name and returns that one's loss."
)


def spreading(step: Any, name: str) -> Callable[[Any, Any], Any] | None:
    """For a step with an argument for each part of a batch, as in (x, y, weight): the same as a function of (X, y)."""
    if step is None or _takes(step, 2):
        return None
    if not any(_takes(step, parts) for parts in range(3, 10)):
        raise InputError(f"{name} must be a method that takes (X, y). If yours is for other ends, rename it.")
    return lambda X, y: step(X, *as_list(y))


def _takes(step: Any, arguments: int) -> bool:
    try:
        inspect.signature(step).bind(*range(arguments))
    except TypeError:
        return False
    return True


def held_optimizers(steps: StepsView) -> dict[str, Any]:
    """The optimizers that are attributes and were not given to `compile`, and their schedulers."""
    found = {}
    for holder in (steps, steps.backend.module):
        for name, value in vars(holder).items():
            members = dict(value) if isinstance(value, dict) else dict(enumerate(as_list(value)))
            for key, member in members.items():
                optimizer = member.optimizer if isinstance(member, LRScheduler) else member
                if isinstance(optimizer, Optimizer) and not _is_among(optimizer, steps.backend.optimizers):
                    found[f"{name}.{key}"] = member
    return found


class TrainStepWatch:
    """Sees which optimizers an overridden `train_step` steps, and whether it keeps the compiled loss."""

    def __init__(self, steps: StepsView, step: Any, *, is_resumable: bool) -> None:
        self.step = spreading(step, "train_step") or step
        self.steps = steps
        self.backend = steps.backend
        self.is_resumable = is_resumable
        self._ran_own_backward = False
        self._stepped_before: WeakSet[Optimizer] = WeakSet()
        self._reachable: WeakSet[Optimizer] = WeakSet()
        self._losses: tuple[float, float] | None = None
        """What the step returned for its first micro-batch, and what the compiled loss makes of the same output."""

    def run(self, micro: MicroStep, *, is_first: bool) -> None:
        """The step may leave the backward pass to us, or call `loss.backward()` itself."""
        with self._watching(micro):
            micro.output, micro.loss, detail = self.step(micro.X, micro.y)
        micro.detail = detail or {}
        may_be_own = not micro.has_gone_backward and (is_first or self._ran_own_backward)
        self._ran_own_backward = may_be_own and bool(self.backend.gradients())
        if not (micro.has_gone_backward or self._ran_own_backward):
            self.steps.weigh_and_backward(micro.loss)
        elif self._ran_own_backward and (micro.weight != 1.0 or self.backend.scaler):
            raise InputError(
                "train_step calls loss.backward() itself, so accumulation, ranks and fp16 cannot weight its gradient. "
                "Call self.loss_backward(loss) with the micro-batch's mean loss instead."
            )

    @contextmanager
    def _watching(self, micro: MicroStep) -> Iterator[None]:
        applied: list[tuple[Optimizer, list[Any]]] = []
        others: list[Optimizer] = []

        def note(optimizer: Optimizer, *_: Any) -> None:
            if self.backend.accumulation > 1 or self.backend.world.size > 1:
                raise InputError(
                    "train_step steps an optimizer itself, which under accumulation or on several ranks would apply "
                    f"only a part of the gradient. {_TAKE_TURNS}"
                )
            if _is_among(optimizer, self.backend.optimizers):
                applied.append((optimizer, [(grad, grad._version) for grad in _gradients(optimizer)]))
            else:
                self._refuse_if_unreachable(optimizer)
                others.append(optimizer)

        with register_optimizer_step_pre_hook(note):
            yield
        self._stepped_before.update(others)
        # If `step` is overridden too, it may well leave the optimizers alone.
        if any(self._would_step_twice(*each) for each in applied) and not self.steps.override("step"):
            raise InputError(f"train_step steps an optimizer that stoker would then step again. {_TAKE_TURNS}")
        if self._losses is None:
            self._losses = (micro.loss.item() if isinstance(micro.loss, Tensor) else 0.0, self._compiled(micro))

    def tell_of_other_loss(self) -> None:
        """For an evaluation without an `eval_step` to match."""
        if self._losses and isfinite(self._losses[1]) and not isclose(*self._losses, rel_tol=1e-3, abs_tol=1e-6):
            console.say(
                f"Evaluation reports the compiled loss, which was {self._losses[1]:.4g} where train_step returned "
                f"{self._losses[0]:.4g}. To report that one, override eval_step(X, y) too."
            )
            self._losses = (0.0, 0.0)

    def _refuse_if_unreachable(self, optimizer: Optimizer) -> None:
        """One that is made anew in every step has nothing to lose, so only a second sight of it tells."""
        if not self.is_resumable or optimizer not in self._stepped_before or optimizer in self._reachable:
            return
        saved = set(self.backend.module.parameters())
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        if (optimizer.state or not saved.issuperset(weights)) and optimizer not in held_optimizers(self.steps).values():
            raise InputError(
                f"train_step steps an optimizer ({type(optimizer).__name__}) that checkpoints cannot reach, so a "
                "resume would lose its state. Keep it as an attribute of the trainer, or give it to compile."
            )
        self._reachable.add(optimizer)

    def _would_step_twice(self, optimizer: Optimizer, applied: list[tuple[Tensor, int]]) -> bool:
        gradients = _gradients(optimizer)
        if len(self.backend.optimizers) > 1:
            return bool(gradients) or not self.backend.gradients()
        # A lone optimizer may be meant to step twice on one batch, the second time with new gradients.
        seen = {(id(grad), version) for grad, version in applied}
        return all((id(grad), grad._version) in seen for grad in gradients)

    def _compiled(self, micro: MicroStep) -> float:
        """NaN if the compiled loss cannot be taken of this output, which an evaluation will say itself."""
        objective = self.steps.objective
        with forked_random(own=self.steps.own_generators), leaving_no_trace(objective.criterion), suppress(Exception):
            with torch.no_grad(), self.backend.autocast():
                loss, _ = objective.loss(micro.output, micro.y)
            return loss.item()
        return float("nan")


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [weight.grad for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]


def _is_among(optimizer: Optimizer, others: list[Any]) -> bool:
    # A wrapper, such as Accelerate's, shares the groups of the optimizer inside it.
    return any(optimizer.param_groups is other.param_groups for other in others)
