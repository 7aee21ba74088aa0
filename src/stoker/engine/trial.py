"""Takes the loss of a batch, and of parts of it, in a way that leaves no trace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from stoker.backends.base import Backend
from stoker.engine.batches import count_examples, split_batch
from stoker.engine.objective import Objective
from stoker.engine.targets import scores_in
from stoker.engine.tracing import RANDOM_DRAWS, Tracer
from stoker.runtime.device import to_device
from stoker.runtime.modes import evaluating, leaving_no_trace, uncompiled
from stoker.runtime.randomness import forked_random

Step = Callable[[Any, Any], tuple[Any, Tensor, Any]]


class Attempt(NamedTuple):
    loss: float
    output: Any
    tracer: Tracer


@dataclass
class Trial:
    """Runs in eval mode, without gradients, and in full precision where the weights have it."""

    objective: Objective
    backend: Backend
    moves_batches: bool
    step: Step | None = None
    """A method that makes the loss in place of `objective`. It is run as far as its backward pass."""
    in_train_mode: bool = False
    """For a model that makes its loss only then, as detectors do. Dropout and BatchNorm still hold still."""

    @property
    def tolerance(self) -> float:
        """How far, relative to their size, rounding may set two losses apart."""
        if self._has_half_weights():
            return 3e-2
        return 2e-5 if self.backend.device.type == "cpu" else 2e-3  # GPUs multiply in TF32.

    def run(self, batch: Any, first_row: int | None, *, is_traced: bool = False) -> Attempt:
        """Run rows that are numbered from `first_row`. With None, their outputs reach the loss undisturbed."""
        batch = tree_map_only(Tensor, torch.clone, batch)  # The model may change its input in place.
        if self.moves_batches:
            batch = to_device(batch, self.backend.device)
        X, y = split_batch(batch)
        tracer = Tracer(batch)
        seen: list[Any] = []
        with self.sandbox(), tracer if is_traced else nullcontext(), _WithoutNoise():
            if self.step:  # Its output is out of reach once it is stopped. The sandbox takes the hook off again.
                self.backend.module.register_forward_hook(lambda _, inputs, output: seen.append(output))
            try:
                output, loss = self.step(X, y)[:2] if self.step else self._forward(X, y, first_row)
            except _BackwardCalled as called:
                output = seen[-1] if seen else None
                loss = called.loss
        return Attempt(loss.item(), output, tracer)

    @contextmanager
    def sandbox(self) -> Iterator[None]:
        backend = self.backend
        holders = (backend, backend.module, self.objective.criterion, getattr(self.step, "__self__", None))
        was_training = [module for module in backend.module.modules() if module.training]
        with forked_random(seed=0), evaluating(backend.module), leaving_no_trace(*holders), uncompiled():
            for module in was_training if self.in_train_mode else ():
                module.training = not isinstance(module, _BatchNorm)
            vars(backend)["backward"] = _stop_at_backward
            if not self._has_half_weights():
                backend.precision = "fp32"  # Half precision would drown the differences that tell rules apart.
            yield

    def _forward(self, X: Any, y: Any, first_row: int | None) -> tuple[Any, Tensor]:
        with self.backend.autocast():
            output = self.objective.forward(self.backend.inference_module(), X)
            scores = scores_in(output)
            if self.objective.criterion is not None and first_row is not None and scores is not None:
                has_rows = scores.is_floating_point() and scores.shape[:1] == (count_examples(X, y),)
                output = with_scores(output, _set_apart(scores, first_row)) if has_rows else output
            return output, self.objective.loss(output, y)[0]

    def _has_half_weights(self) -> bool:
        return any(weight.dtype in (torch.bfloat16, torch.float16) for weight in self.backend.module.parameters())


def loss_of(step: Step, X: Any, y: Any) -> Tensor:
    """Within a trial, the loss that `step` returns or hands to its backward pass."""
    try:
        return step(X, y)[1]
    except _BackwardCalled as called:
        return called.loss


def with_scores(output: Any, scores: Tensor) -> Any:
    """A model's output with other scores in place of its own."""
    own = scores_in(output)
    return tree_map_only(Tensor, lambda tensor: scores if tensor is own else tensor, output)


def _set_apart(scores: Tensor, first_row: int) -> Tensor:
    """Disturb each row in its own way, since a new model's losses are too alike to show how they are weighted.

    What a row gets depends only on its number, and probabilities stay probabilities.
    """
    places = [torch.arange(1.0, size + 1, device=scores.device) for size in scores.shape]
    numbers = (places[0] + first_row).view(-1, *[1] * (scores.ndim - 1))
    pattern = numbers * 0.618
    for axis in {1, scores.ndim - 1} - {0} if scores.ndim > 1 else ():
        pattern = pattern + numbers * 0.377 * places[axis].view(-1, *[1] * (scores.ndim - 1 - axis))
    return ((scores + pattern % 1 * (numbers * 0.414 % 1)) / 2).to(scores.dtype)


class _BackwardCalled(BaseException):
    """Ends a `train_step` before it can change anything. No `except Exception` of the user's stops it."""

    def __init__(self, loss: Tensor) -> None:
        self.loss = loss


def _stop_at_backward(loss: Tensor, retain_graph: bool = False) -> None:
    raise _BackwardCalled(loss)


class _WithoutNoise(TorchFunctionMode):
    """Gives every random draw one value, so that a row gets the same noise whatever shares its batch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward:
            raise _BackwardCalled(args[0])
        name = getattr(func, "__name__", "")
        if "dropout" in name:
            return args[0]
        if name not in RANDOM_DRAWS:
            return func(*args, **(kwargs or {}))
        torch.manual_seed(0)
        drawn = func(*args, **(kwargs or {}))
        return drawn.fill_(0.5 if drawn.is_floating_point() else drawn.flatten()[0].item())
