"""Takes the loss of a batch in a way that leaves no trace, and notes what the loss divided by on the way."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from stoker.engine.batches import is_integer, map_tensors, tensors_in
from stoker.engine.counting import CLASS_LOSSES, ELEMENT_LOSSES
from stoker.engine.step_view import StepsView
from stoker.engine.targets import Alignment, scores_in
from stoker.runtime.labels import IGNORED
from stoker.runtime.modes import evaluating, leaving_no_trace, uncompiled
from stoker.runtime.randomness import forked_random

Step = Callable[[Any, Any], tuple[Any, Tensor, Any]]

_STEADIED = (_BatchNorm, nn.MultiheadAttention, nn.RNNBase)
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout, torch.dropout}
DIVIDING = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"}
_COMPARING = {"eq", "ne", "gt", "ge", "lt", "le"}


class Attempt(NamedTuple):
    loss: float
    output: Any
    y: Any
    watch: "LossWatch"


@dataclass
class Trial:
    """Runs the model in the mode that it is in, with real random draws, and in the precision of its weights.

    Only dropout and BatchNorm hold still, since they say nothing about how a loss adds up.
    """

    steps: StepsView
    step: Step | None = None
    """A method that makes the loss in place of the compiled one. It is run as far as its backward pass."""

    @property
    def tolerance(self) -> float:
        """How far, relative to their size, rounding may set two losses apart."""
        if self._has_half_weights():
            return 3e-2
        return 2e-5 if self.steps.backend.device.type == "cpu" else 2e-3  # GPUs multiply in TF32.

    def run(self, batch: Any, *, seed: int = 0, draws: "Draws | None" = None) -> Attempt:
        """Every rank calls this with the same batch, and gets rank 0's loss."""
        try:
            attempt = self._run(batch, seed, draws, with_gradients=False)
        except Exception:  # The model may take gradients itself, as for a gradient penalty.
            attempt = self._run(batch, seed, draws, with_gradients=True)
        return attempt._replace(loss=self.steps.backend.world.broadcast(attempt.loss))

    def loss(self, take: Callable[[], Tensor], seed: int = 0) -> tuple[float, bool]:
        """The value of a loss that runs no model, and whether it reads trained weights itself."""
        with self.sandbox(seed), torch.enable_grad(), self.steps.backend.autocast():
            loss = take()
        return self.steps.backend.world.broadcast(loss.item()), loss.requires_grad

    def loss_reads_more_than_output(self, batch: Any) -> bool:
        """Whether the compiled loss reaches into the forward pass by another way, such as an attribute of the model."""
        steps = self.steps
        with suppress(Exception), self.sandbox(), torch.enable_grad(), steps.backend.autocast():
            X, y = self.inputs_and_labels(batch)
            output = map_tensors(Tensor.detach, steps.objective.forward(steps.backend.inference_module(), X))
            # Autograd numbers its nodes in the order in which they are made.
            after_forward: Any = torch.zeros((), requires_grad=True).clone().grad_fn
            loss, _ = steps.objective.loss(output, y)
            return any(node._sequence_nr() < after_forward._sequence_nr() for node in graph_of(loss))
        return False

    def build_lazy_layers(self, batch: Any) -> None:
        """A trial cannot take back the first call of a lazy layer, so that call is made for good."""
        steps = self.steps
        if self.has_lazy_layers():
            with forked_random(own=steps.own_generators), evaluating(steps.module), suppress(Exception):
                steps.objective.forward(steps.backend.inference_module(), self.inputs_and_labels(batch)[0])

    def has_lazy_layers(self) -> bool:
        return any(map(nn.parameter.is_lazy, self.steps.backend.module.parameters()))

    def inputs_and_labels(self, batch: Any) -> tuple[Any, Any]:
        """Of a copy, since the model may change its input in place."""
        return self.steps.inputs_and_labels(tree_map_only(Tensor, torch.clone, batch))

    @contextmanager
    def sandbox(self, seed: int = 0) -> Iterator[None]:
        steps, backend = self.steps, self.steps.backend
        beside = [value for value in vars(steps).values() if isinstance(value, nn.Module) and value is not steps.module]
        holders = (steps, backend, backend.module, steps.objective.criterion, *beside)
        restoring = leaving_no_trace(*holders, with_weights=not backend.is_sharded)
        with (
            forked_random(seed, steps.own_generators),
            restoring,
            uncompiled(),
            warnings.catch_warnings(action="ignore"),
        ):
            for module in (module for model in (backend.module, *beside) for module in model.modules()):
                module.training &= not isinstance(module, _STEADIED)
            vars(backend)["backward"] = _stop_at_backward
            if not self._has_half_weights():
                backend.precision = "fp32"  # Half precision would drown the differences that tell rules apart.
            yield

    def warm_up(self, batch: Any) -> None:
        """Within a sandbox, let the layers that take their first weights from data, such as ActNorm, do so."""
        with torch.no_grad(), LossWatch():
            self._call(*self.inputs_and_labels(batch))

    def _run(self, batch: Any, seed: int, draws: "Draws | None", *, with_gradients: bool) -> Attempt:
        X, y = self.inputs_and_labels(batch)
        watch = LossWatch()
        with self.sandbox(seed), torch.set_grad_enabled(with_gradients), watch, draws or nullcontext():
            output, loss = self._call(X, y)
        return Attempt(loss.item(), map_tensors(Tensor.detach, output), y, watch)

    def _call(self, X: Any, y: Any) -> tuple[Any, Tensor]:
        objective, backend = self.steps.objective, self.steps.backend
        if self.step is None:
            with backend.autocast():
                output = objective.forward(backend.inference_module(), X)
                versions = _versions(output)
                loss, _ = objective.loss(output, y)
            if _versions(output) != versions and not objective.changes_output:
                objective.changes_output = True
                return self._call(X, y)
            return output, loss
        outputs = [None]  # A step that is stopped returns none.
        with backend.module.register_forward_hook(lambda _, inputs, output: outputs.append(output)):
            try:
                with register_optimizer_step_pre_hook(_refuse_step):
                    return self.step(X, y)[:2]
            except _BackwardCalled as called:
                return outputs[-1], called.loss

    def _has_half_weights(self) -> bool:
        return any(weight.dtype in (torch.bfloat16, torch.float16) for weight in self.steps.backend.module.parameters())


class Mean(NamedTuple):
    """One number that was made of many."""

    value: float
    divisor: float | None
    """None for a sum."""
    function: Any = None
    """Which of torch's losses made it, if one did."""


class LossWatch(TorchFunctionMode):
    """Notes the numbers that show what a loss may be a mean over. It also switches dropout and batch statistics off."""

    def __init__(self) -> None:
        super().__init__()
        self.means: list[Mean] = []
        self.other_divisors: set[float] = set()
        self.conditions: dict[tuple[str, Any, int], None] = {}
        """Each comparison with a constant: its name, the constant, and the size of the tensor."""
        self.class_weights: list[Tensor] = []
        self.ignored: list[int] = []
        self.losses: list[Any] = []
        self.picks: list[tuple[Tensor, Tensor]] = []
        """For each scoring of classes, the class predicted and the label beside it, at the positions that count."""
        self.classifies_rows = False
        """Whether a cross-entropy had row n as the right class of row n, as a contrastive loss has."""
        self.largest_bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.backward:
            raise _BackwardCalled(args[0])
        if func in _DROPOUTS:
            return args[0]
        if func is F.scaled_dot_product_attention and len(args) < 5:
            kwargs = kwargs | {"dropout_p": 0.0}
        elif func is F.batch_norm and (kwargs.get("training") or args[1] is None):
            return args[0]
        result = func(*args, **kwargs)
        with suppress(TypeError, ValueError, RuntimeError, LookupError):  # An odd call costs only its own hint.
            self._note(func, args, kwargs, result)
        return result

    def _note(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = getattr(func, "__name__", "")
        if not isinstance(result, Tensor):
            return
        self.largest_bytes = max(self.largest_bytes, result.nbytes)
        if func in CLASS_LOSSES.values() or func in ELEMENT_LOSSES.values() or func is F.ctc_loss:
            call = inspect.signature(func).bind(*args, **kwargs)
            call.apply_defaults()
            self._note_loss(func, call.arguments, result)
        elif name == "mean" and result.ndim == 0:
            self.means.append(Mean(result.item(), args[0].numel()))
        elif name in DIVIDING and torch.as_tensor(args[1]).numel() == 1:
            if result.numel() == 1:
                self.means.append(Mean(result.item(), float(args[1])))
            else:
                self.other_divisors.add(float(args[1]))
        elif name.strip("_") in _COMPARING and args[0].ndim and torch.as_tensor(args[1]).ndim == 0:
            self.conditions[name.strip("_"), torch.as_tensor(args[1]).item(), args[0].numel()] = None
        elif name in ("isnan", "isfinite"):
            self.conditions["finite", None, args[0].numel()] = None
        elif name == "gather" and args[-1].shape[args[1]] == 1:
            self.picks.append((args[0].argmax(args[1]).flatten(), args[-1].flatten()))
        elif name == "__getitem__" and getattr(args[1], "dtype", None) == torch.int64 and args[0].ndim == 1:
            self.class_weights += [args[0]] if args[0].is_floating_point() else []

    def _note_loss(self, func: Any, arguments: dict[str, Any], result: Tensor) -> None:
        self.losses.append(func)
        reduction = arguments["reduction"]
        scores, target = list(arguments.values())[:2]
        divisor: float
        if func is F.ctc_loss:
            divisor = len(arguments["target_lengths"])
        elif func not in CLASS_LOSSES.values():
            divisor = len(scores) if reduction == "batchmean" else scores.numel()
        elif not is_integer(target):
            divisor = scores[:, 0].numel()
        else:
            counted = target != arguments["ignore_index"]
            self.ignored.append(arguments["ignore_index"])
            self.picks.append((scores.argmax(min(1, scores.ndim - 1))[counted], target[counted]))
            is_square = target.ndim == 1 and 1 < len(target) == scores.shape[1]
            self.classifies_rows |= is_square and target.tolist() == list(range(len(target)))
            weights = arguments["weight"]
            self.class_weights += [] if weights is None else [weights]
            divisor = float(counted.sum() if weights is None else weights[target[counted]].sum())
        if reduction != "none":
            self.means.append(Mean(result.item(), None if reduction == "sum" else divisor, func))


class Draws(TorchDispatchMode):
    """Records torch's random draws for a whole batch, and gives each of its parts the draws of its own rows."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.is_faithful = True
        """False once a draw has turned out not to belong to single rows, as a permutation does not."""
        self._recorded: list[tuple[Any, Any]] = []
        self._part: slice | None = None
        self._used = 0

    def of_part(self, part: slice) -> "Draws":
        self._part = part
        return self

    def __enter__(self) -> Any:
        self._used = 0
        if self._part is None:
            self._recorded = []
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags or not isinstance(result, Tensor):
            return result
        form = (func, [each.shape[1:] if isinstance(each, Tensor) else each for each in args if type(each) is not list])
        if self._part is None:
            self._recorded.append((form, result.clone()))
            return result
        self._used += 1
        recorded_form, drawn = self._recorded[self._used - 1] if self._used <= len(self._recorded) else (None, result)
        if drawn.shape != result.shape and drawn.shape[:1] == (self.rows,):
            drawn = drawn[self._part]
        self.is_faithful &= recorded_form == form and drawn.shape == result.shape
        return result.copy_(drawn) if self.is_faithful else result


def _versions(output: Any) -> list[int]:
    return [tensor._version for tensor in tensors_in(output).values() if not tensor.is_inference()]


def graph_of(loss: Tensor) -> set[Any]:
    """The nodes of autograd's graph that lead to `loss`."""
    nodes: set[Any] = set()
    pending: list[Any] = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [following for following, _ in node.next_functions]
    return nodes


def loss_of(step: Step, X: Any, y: Any) -> Tensor:
    """Within a trial, the loss that `step` returns or hands to its backward pass."""
    try:
        return step(X, y)[1]
    except _BackwardCalled as called:
        return called.loss


def fault_of_language_model(trial: Trial, batch: Any, whole: Attempt) -> str | None:
    """What lets a model that is given its inputs as labels read the answers off them. None if nothing does."""
    model: Any = trial.steps.objective.model
    scores = scores_in(whole.output)
    if not (isinstance(batch, Mapping) and scores is not None and hasattr(model, "can_generate")):
        return None
    ids, labels = batch["input_ids"], batch["labels"]
    is_own_input = ids.shape == labels.shape and torch.equal(ids[labels != IGNORED], labels[labels != IGNORED])
    if model.config.is_encoder_decoder or not (model.can_generate() and is_own_input and whole.watch.picks):
        return None
    name = type(model).__name__
    if not Alignment().measured(scores, labels.to(scores.device), whole.watch.picks).is_shifted:
        return (
            f"The loss of {name} compares each position with the token that it was just given, so it would fall to 0 "
            "and mean nothing. Shift the labels one to the left, and end each row with -100."
        )
    rows = torch.arange(len(ids))
    last = (labels != IGNORED).cumsum(1).argmax(1)
    other_ids = ids.clone()
    other_ids[rows, last] = ids[rows, last - 1]
    with evaluating(model):  # In train mode a router may drop tokens, and which it drops depends on all of them.
        before, after = (scores_in(trial.run({**batch, "input_ids": each}).output) for each in (ids, other_ids))
    assert before is not None and after is not None
    is_earlier = (torch.arange(ids.shape[1]) < last[:, None]) & (labels.roll(-1, 1) != IGNORED)
    if (after - before)[is_earlier.to(scores.device)].abs().max() > trial.tolerance * before.std():
        return (
            f"{name} sees ahead: changing a row's last token moved its earlier outputs, so its loss means nothing. "
            "Use a causal model, or build this one with is_decoder=True."
        )
    return None


class _BackwardCalled(BaseException):
    """Ends a `train_step` before it can change anything. No `except Exception` of the user's stops it."""

    def __init__(self, loss: Tensor) -> None:
        self.loss = loss


def _stop_at_backward(loss: Tensor, retain_graph: bool = False) -> None:
    raise _BackwardCalled(loss)


def _refuse_step(*_: Any) -> None:
    raise _BackwardCalled(torch.tensor(math.nan))
