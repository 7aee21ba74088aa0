"""Finds out what a subclass's own `train_step` and `eval_step` do, where that bears on the numbers."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from math import isclose, isfinite
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stoker.backends.base import Backend
from stoker.engine.batches import as_list
from stoker.engine.objective import Objective
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.modes import leaving_no_trace
from stoker.runtime.randomness import forked_random

_TAKE_TURNS = (
    'Leave the stepping to stoker: with compile(optimizer={"d": ..., "g": ...}) the optimizers take turns, and '
    "train_step reads self.optimizer_name and returns that one's loss."
)


def hands_on_loss(train_step: Callable[..., Any]) -> bool:
    """Whether an override calls the inherited step or the compiled loss, rather than making a loss of its own."""
    names = getattr(getattr(train_step, "__code__", None), "co_names", ())
    return "train_step" in names or "criterion" in names


def takes_inputs_and_labels(method: Any) -> bool:
    try:
        inspect.signature(method).bind("X", "y")
    except (TypeError, ValueError):
        return False
    return True


def is_step_result(result: Any) -> bool:
    """Whether `result` is (output, loss, detail)."""
    if not (isinstance(result, tuple) and len(result) == 3):
        return False
    _, loss, detail = result
    return isinstance(loss, Tensor) and loss.numel() == 1 and isinstance(detail, Mapping | None)


def held_optimizers(holders: list[Any], compiled: list[Optimizer]) -> dict[str, Any]:
    """The optimizers that are attributes and were not given to `compile`, and their schedulers."""
    found = {}
    for holder in holders:
        for name, value in vars(holder).items():
            members = dict(value) if isinstance(value, dict) else dict(enumerate(as_list(value)))
            for key, member in members.items():
                optimizer = member.optimizer if isinstance(member, LRScheduler) else member
                if isinstance(optimizer, Optimizer) and not _is_among(optimizer, compiled):
                    found[f"{name}.{key}"] = member
    return found


class TrainStepWatch:
    """Sees an overridden `train_step` at work: the optimizers that it steps, and whether it keeps the compiled loss."""

    def __init__(self, objective: Objective, backend: Backend, *, steps_them_later: bool) -> None:
        self.objective = objective
        self.backend = backend
        self.steps_them_later = steps_them_later
        """False if `step` is overridden too, and so may well leave the optimizers alone."""
        self.stepped: dict[Optimizer, bool] = {}
        """Those that `train_step` steps and `compile` was not given, and whether a checkpoint has looked for each."""
        self.losses: tuple[float, float] | None = None
        """What the step returned for its first micro-batch, and what the compiled loss makes of the same output."""

    @property
    def changes_loss(self) -> bool:
        return bool(self.losses and isfinite(self.losses[1]) and not isclose(*self.losses, rel_tol=1e-3, abs_tol=1e-6))

    @contextmanager
    def around(self, micro: Any) -> Iterator[None]:
        applied: list[tuple[Optimizer, list[Any]]] = []

        def note(optimizer: Optimizer, *_: Any) -> None:
            if self.backend.accumulation > 1 or self.backend.world.size > 1:
                raise InputError(
                    "train_step steps an optimizer itself, which under accumulation or on several ranks would apply "
                    f"only a part of the gradient. {_TAKE_TURNS}"
                )
            if _is_among(optimizer, self.backend.optimizers):
                applied.append((optimizer, [(grad, grad._version) for grad in _gradients(optimizer)]))
            else:
                self.stepped.setdefault(optimizer, False)

        with register_optimizer_step_pre_hook(note):
            yield
        if self.steps_them_later and any(self._would_step_twice(*each) for each in applied):
            raise InputError(f"train_step steps an optimizer that stoker would then step again. {_TAKE_TURNS}")
        if self.losses is None:
            self.losses = (float(micro.loss.detach()) if isinstance(micro.loss, Tensor) else 0.0, self._compiled(micro))

    def _would_step_twice(self, optimizer: Optimizer, applied: list[tuple[Tensor, int]]) -> bool:
        gradients = _gradients(optimizer)
        if len(self.backend.optimizers) > 1:
            return bool(gradients) or not self.backend.gradients()
        # A lone optimizer may be meant to step twice on one batch, the second time with new gradients.
        seen = {(id(grad), version) for grad, version in applied}
        return all((id(grad), grad._version) in seen for grad in gradients)

    def _compiled(self, micro: Any) -> float:
        """NaN if the compiled loss cannot be taken of this output, which an evaluation will say itself."""
        objective = self.objective
        with forked_random(), leaving_no_trace(objective.criterion), suppress(Exception):
            with torch.no_grad(), self.backend.autocast():
                loss, _ = objective.loss(micro.output, micro.y)
            return loss.item()
        return float("nan")

    def warn_of_other_loss(self) -> None:
        if self.losses and self.changes_loss:
            console.warn(
                f"train_step returned a loss of {self.losses[0]:.4g} where the compiled loss is {self.losses[1]:.4g}, "
                "and evaluation reports the compiled one. To make them agree, override eval_step(X, y) too."
            )
            self.losses = (0.0, 0.0)


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [weight.grad for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]


def _is_among(optimizer: Optimizer, others: list[Any]) -> bool:
    # A wrapper, such as Accelerate's, shares the groups of the optimizer inside it.
    return any(optimizer.param_groups is other.param_groups for other in others)
