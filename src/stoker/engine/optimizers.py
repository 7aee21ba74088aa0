"""Optimizers and schedulers that need more than a call of `step`, and those that cannot work as they were given."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import isclose
from typing import Any

import torch
from torch import Tensor
from torch.optim import lr_scheduler

from stoker.backends.base import Backend
from stoker.engine.batches import as_list
from stoker.runtime import console
from stoker.runtime.errors import InputError

_STOCK = ("torch.optim", "stoker")
_HALF_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_VANISHED = 1e-6
"""No one means to train on below this share of the peak learning rate."""


@cache
def closure_use(kind: Any) -> str | None:
    """torch's own optimizers get a closure only if they require one. Another may default to None and still need it."""
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        return "required"
    return None if closure is None or kind.step.__module__.startswith(_STOCK) else "optional"


class Closure:
    """Gives an optimizer the loss and the gradients of the whole update, at the weights as they are when it calls.

    The update's own pass answers the first call, unless the optimizer has already moved, as SAM does.
    """

    def __init__(self, optimizer: Any, backend: Backend, loss: float, take_gradient: Callable[[], float]) -> None:
        self.name = type(optimizer).__name__
        self.backend = backend
        self.loss = loss
        self.take_gradient = take_gradient
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        self._witnesses = [(weight, weight.detach().clone(), weight.grad.clone()) for weight in weights[-1:]]
        self._was_called = False

    def __call__(self) -> Tensor:
        if self._was_called or not all(_is_unchanged(*witness) for witness in self._witnesses):
            _refuse_repeats(self.name, self.backend.is_sharded, self.backend.scaler is not None)
            with torch.enable_grad():
                self.loss = self.take_gradient()
        self._was_called = True
        return torch.tensor(self.loss, dtype=torch.float64)


def _is_unchanged(weight: Tensor, value: Tensor, gradient: Tensor) -> bool:
    if weight.grad is None:
        return False
    return torch.equal(weight, value) and (gradient.is_sparse or torch.equal(weight.grad, gradient))


class ScheduleFree:
    """Optimizers with `train` and `eval` methods, which keep other weights in the model for training than for use."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self.optimizers = [
            each for each in optimizers if all(callable(getattr(each, name, None)) for name in ("train", "eval"))
        ]
        self.is_training = False

    def train(self) -> None:
        for optimizer in self.optimizers:
            optimizer.train()
        self.is_training = bool(self.optimizers)

    def eval(self) -> None:
        for optimizer in self.optimizers:
            optimizer.eval()
        self.is_training = False

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within the block the model has the weights for use."""
        if not self.is_training:
            yield
            return
        weights = [weight for each in self.optimizers for group in each.param_groups for weight in group["params"]]
        kept = [weight.detach().clone() for weight in weights]
        self.eval()
        try:
            yield
        finally:
            self.train()
            with torch.no_grad():  # The way back rounds, and a run must not depend on how often it was evaluated.
                torch._foreach_copy_(weights, kept)


def check_optimizers(optimizer: Any, scheduler: Any, clip_grad_norm: float | None) -> None:
    for each in as_list(optimizer):
        if not hasattr(each, "param_groups"):
            raise InputError(f"optimizer must be an optimizer, such as AdamW(model.parameters()), not {each!r}.")
    for each in as_list(scheduler):
        if isinstance(each, lr_scheduler.ReduceLROnPlateau):
            raise InputError("torch's ReduceLROnPlateau needs a score. Use stoker's callback of that name instead.")
        if not hasattr(each, "step"):
            raise InputError(f"scheduler must have a step method, as get_scheduler's result has, not be {each!r}.")
    if clip_grad_norm is not None and not clip_grad_norm >= 0:
        raise InputError(
            f"clip_grad_norm must be a positive number, or None or 0 for no clipping, not {clip_grad_norm}."
        )


def check_backend(backend: Backend, optimizer: Any, mixed_precision: bool | str, *, takes_turns: bool) -> None:
    """Refuse the optimizers that go over a batch more than once, where the back end cannot."""
    if takes_turns:
        _refuse_repeats("A dict of optimizers", backend.is_sharded, has_loss_scale=False)
    for each in as_list(optimizer):
        if closure_use(each.__class__) == "required":
            _refuse_repeats(type(each).__name__, backend.is_sharded, mixed_precision == "fp16")


def _refuse_repeats(name: str, is_sharded: bool, has_loss_scale: bool) -> None:
    if is_sharded:
        raise InputError(f'{name} does not work with FSDP or DeepSpeed. Use backend="ddp".')
    if has_loss_scale:
        raise InputError(f"{name} cannot work with fp16's scaled loss. Use bf16, or no mixed_precision.")


def check_weight_format(backend: Backend, *, is_deliberate: bool) -> None:
    """Updates of weights in half precision are lost to rounding, unless the optimizer keeps a copy in fp32."""
    # Other libraries' optimizers may make up for it.
    optimizers = [each for each in backend.optimizers if type(each).__module__.startswith(_STOCK)]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        dtypes = (weight.dtype for weight in group["params"] if weight.requires_grad)
        if not (name := next((_HALF_FORMATS[dtype] for dtype in dtypes if dtype in _HALF_FORMATS), None)):
            continue
        remedy = f'Call model.float() before building the optimizer, and compile with mixed_precision="{name}"'
        if name == "fp16" and 0 < torch.tensor(group.get("eps", 1.0)).max() < 2**-25 and not group.get("fused"):
            raise InputError(f"The weights to train are in fp16, where the optimizer's eps rounds to 0. {remedy}.")
        fault = f"The weights to train are in {name}, where small updates are rounded away."
        if not is_deliberate:
            raise InputError(f"{fault} {remedy}.")
        console.say(fault)
        return


def check_schedules(scheduler: Any, epochs: int, total_steps: int | None) -> None:
    """Refuse torch's schedulers where their numbers seem to be epochs, as they are in most other loops."""
    if total_steps and total_steps < (2 if epochs >= 10 else 4) * epochs:
        return  # With so few updates, a schedule in epochs looks too much like one in updates.
    for each in as_list(scheduler):
        if _counts_epochs(each, epochs, total_steps):
            length = f", of which an epoch has {total_steps // epochs:,}" if total_steps else ""
            raise InputError(
                f"{type(each).__name__} seems to count epochs, but would be stepped after every update{length}. "
                'Say which you mean with compile(scheduler_interval="epoch") or scheduler_interval="step".'
            )


def check_schedule_has_not_ended(scheduler: Any, optimizers: Sequence[Any]) -> None:
    """For a fit that starts anew with a scheduler that an earlier one has used."""
    has_moved = any(getattr(each, "last_epoch", 0) > 0 for each in as_list(scheduler))
    if has_moved and not any(group["lr"] for optimizer in optimizers for group in optimizer.param_groups):
        raise InputError(
            "The schedule has ended and the learning rate is 0, so this fit would change nothing. Compile with a new "
            'optimizer and scheduler, or with scheduler_interval="step" if the schedule is meant to rise again.'
        )


def outlasts(scheduler: Any, steps: int) -> bool:
    """Whether a schedule is still under way at the last of so many of its steps."""
    if inner := getattr(scheduler, "_schedulers", None):
        return outlasts(inner[-1], steps - getattr(scheduler, "_milestones", [0])[-1])
    if isinstance(scheduler, lr_scheduler.LambdaLR):
        return any(factor(steps - 1) > 0 for factor in scheduler.lr_lambdas)
    names = ("total_steps", "T_max", *(["total_iters"] if isinstance(scheduler, lr_scheduler.PolynomialLR) else []))
    return all(getattr(scheduler, name, steps) >= steps for name in names)


def _counts_epochs(scheduler: Any, epochs: int, total_steps: int | None) -> bool:
    if inner := getattr(scheduler, "_schedulers", None):  # A warm-up may well be short. What follows it tells.
        return _counts_epochs(inner[-1], epochs, total_steps)
    match scheduler:
        case lr_scheduler.StepLR() | lr_scheduler.ExponentialLR() if total_steps:
            period = getattr(scheduler, "step_size", 1)
            steps = total_steps if period <= epochs else total_steps / 2
            return scheduler.gamma < _VANISHED ** (period / steps)
        case lr_scheduler.MultiStepLR():
            return 0 < max(scheduler.milestones, default=0) <= epochs
        case lr_scheduler.CosineAnnealingLR():
            return scheduler.T_max <= epochs
        case lr_scheduler.CosineAnnealingWarmRestarts():
            return epochs >= scheduler.T_0 and (total_steps or 0) // epochs > scheduler.T_0
        case lr_scheduler.PolynomialLR():
            return scheduler.total_iters <= epochs
        case lr_scheduler.LinearLR():
            return scheduler.end_factor < scheduler.start_factor and scheduler.total_iters <= epochs
        case lr_scheduler.OneCycleLR():
            return scheduler.total_steps <= epochs
        case lr_scheduler.LambdaLR():
            return any(_factor_counts_epochs(factor, epochs, total_steps) for factor in scheduler.lr_lambdas)
        case lr_scheduler.MultiplicativeLR() if total_steps:
            return any(factor(epochs) < _VANISHED ** (1 / total_steps) for factor in scheduler.lr_lambdas)
    return False


def _factor_counts_epochs(factor: Callable[[int], float], epochs: int, total_steps: int | None) -> bool:
    early = [factor(step) for step in range(epochs)]
    names_epochs = "epoch" in next(iter(inspect.signature(factor).parameters), "")
    if total_steps is None:
        return names_epochs and len(set(early)) > 1
    try:
        late = [factor(step) for step in range(total_steps // 2, total_steps, total_steps // 32 + 1)]
    except (LookupError, ArithmeticError):  # Such as a table with an entry for each epoch.
        return True
    has_fallen = early[-1] < max(early)
    if any(isinstance(value, complex) for value in late):
        return True
    if names_epochs and len({*early, *late}) > 1:
        return True
    has_settled = all(isclose(value, early[-1]) for value in late)
    has_run_its_course = early[-1] < max(early) / 4 < max(late) / 2 or min(late) < 0
    return has_fallen and (max(late) < _VANISHED * max(early) or has_settled or has_run_its_course)
