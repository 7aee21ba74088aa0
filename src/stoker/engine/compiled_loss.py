"""Tests a compiled loss without the model. That is cheap, so it also gets outputs that training may give only later."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stoker.engine.batches import Path, map_tensors, tensors_in
from stoker.engine.counting import CountRule
from stoker.engine.cuts import Cut, agreeing, losses_within
from stoker.engine.trial import DIVIDING
from stoker.engine.two_passes import Joiner, Piece, bytes_in

SMALL_BYTES = 2**22

_MULTIPLYING = {"mul", "multiply", "__mul__", "__rmul__"}
_PIECEWISE = {"abs", "relu", "clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum", "gt", "ge", "lt", "le"}


class CompiledLoss:
    def __init__(self, joiner: Joiner) -> None:
        self.joiner = joiner
        self.trial = joiner.trial
        self.objective = joiner.trial.steps.objective
        self._probe: tuple[Piece, float] | None = None
        """Outputs from the last test with their loss, if they are small enough to keep."""

    def of(self, output: Any, y: Any, seed: int = 0) -> float:
        return self.trial.loss(lambda: self.objective.loss(output, y)[0], seed)[0]

    def of_joined(self, pieces: list[Piece]) -> tuple[float, bool]:
        """The loss, and whether it reads trained weights itself."""
        return self.trial.loss(lambda: self.joiner.loss(pieces)[0])

    def has_changed(self) -> bool:
        """Whether the same outputs may give another loss than at the last test."""
        with suppress(Exception):  # The model may have moved to another device since.
            return self._probe is None or self.of(*self._probe[0][:2]) != self._probe[1]
        return True

    def rules_that_hold(self, cut: Cut, pieces: list[Piece], rules: list[CountRule]) -> list[CountRule]:
        """Those that explain the loss of the two parts' outputs, whatever becomes of these."""
        tolerance = 5e-6 if self.trial.steps.backend.device.type == "cpu" else 1e-4
        head, tail = pieces
        self._probe = None
        with suppress(RuntimeError, ValueError, AssertionError):
            self._probe = (head, self.of(head.output, head.y)) if bytes_in(head) < SMALL_BYTES else None
        many = (0, 1, 0, 0, 1)
        variants: list[tuple[Sequence[int], list[Piece], AbstractContextManager[Any]]] = [
            ((0, 1), pieces, nullcontext()),
            ((0, 1), [self._improved(head), tail], nullcontext()),
            ((0, 1), self.disturbed(pieces, 30.0), nullcontext()),
            (many, self.disturbed([pieces[number] for number in many], 1.0), _AllTermsOn()),
        ]
        for order, variant, mode in variants:
            if not rules:
                break
            with suppress(RuntimeError, ValueError, AssertionError):  # A changed output may be out of its range.
                with mode:
                    whole, reads_weights = self.of_joined(variant)
                    parts = [self.of(piece.output, piece.y) for piece in variant]
                if math.isfinite(whole):
                    repeated = cut._replace(parts=tuple(cut.parts[number] for number in order))
                    rules = agreeing(rules, repeated, losses_within(whole, parts, tolerance, floor=0))
                # A penalty on the weights, however small, would be added once for each micro-batch.
                rules = [rule for rule in rules if not (rule.is_sum and reads_weights)]
        return [] if rules and self._bends_a_statistic(pieces) else rules

    def _bends_a_statistic(self, pieces: list[Piece]) -> bool:
        """As `relu(kl.mean() - budget)` and `loss / loss.detach()` do, whose values may add up for a long time.

        A statistic changes with the outputs, and keeps its shape when there are more rows.
        """
        watches = [_Bends() for _ in range(3)]
        variants = [pieces, self.disturbed(pieces, 1.0), pieces * 2]
        with suppress(RuntimeError, ValueError, AssertionError):
            for watch, variant in zip(watches, variants, strict=True):
                with self.trial.sandbox(), torch.enable_grad():
                    variant = [self._with_gradients(piece) for piece in variant]
                    with watch:
                        self.joiner.loss(variant)
        plain, disturbed, doubled = (watch.seen for watch in watches)
        bends = zip(plain, disturbed, doubled, strict=True) if len(plain) == len(disturbed) == len(doubled) else ()
        found = any(a.shape == b.shape == c.shape and a.total != b.total for a, b, c in bends)
        return self.trial.steps.backend.world.broadcast(found)

    def disturbed(self, pieces: list[Piece], strength: float) -> list[Piece]:
        """The outputs of the pieces go up and down in turn, at random."""
        generator = torch.Generator().manual_seed(0)

        def disturbed(piece: Piece, sign: int) -> Piece:
            shapes = {path: tensor.shape for path, tensor in self._of_rows(piece).items()}
            noise = {path: 2 * torch.rand(shape, generator=generator) - 1 for path, shape in shapes.items()}
            return _moved(piece, {path: strength * (1 + sign / 2) * (each + sign) for path, each in noise.items()})

        return [disturbed(piece, (-1) ** number) for number, piece in enumerate(pieces)]

    def _improved(self, piece: Piece) -> Piece:
        """With outputs that have gone a long way against the loss's gradient."""
        with suppress(RuntimeError, ValueError), self.trial.sandbox(), torch.enable_grad():
            copy = self._with_gradients(piece)
            tensors = self._of_rows(copy)
            loss, _ = self.objective.loss(copy.output, copy.y)
            gradients = torch.autograd.grad(loss, list(tensors.values()), materialize_grads=True)
            return _moved(piece, {path: -5 * each.sign() for path, each in zip(tensors, gradients, strict=True)})
        return piece

    def _of_rows(self, piece: Piece) -> dict[Path, Tensor]:
        tensors = tensors_in(piece.output).items()
        floats = {path: each for path, each in tensors if each.is_floating_point() and each.ndim and each.numel()}
        return {path: each for path, each in floats.items() if self.joiner.axes.get((0, *path), 0) is not None}

    def _with_gradients(self, piece: Piece) -> Piece:
        copy = piece._replace(output=map_tensors(Tensor.detach, piece.output))
        for tensor in self._of_rows(copy).values():
            tensor.requires_grad_()
        return copy


class _AllTermsOn(TorchFunctionMode):
    """Takes a term's weight of 0 for 1, since a warm-up will raise it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _MULTIPLYING and len(args) == 2:
            factors = [torch.as_tensor(factor) for factor in args]
            if all(factor.numel() == 1 for factor in factors) and sum(bool(factor == 0) for factor in factors) == 1:
                return factors[0] + factors[1]
        return func(*args, **(kwargs or {}))


class _Operand(NamedTuple):
    shape: torch.Size
    total: float


class _Bends(TorchFunctionMode):
    """Notes what a loss clamps, compares or divides by on its way from the outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[_Operand] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        operands = args[1:2] if name in DIVIDING else args[:2] if name.strip("_") in _PIECEWISE else ()
        if operands and any(getattr(each, "requires_grad", False) for each in args):
            for operand in (torch.as_tensor(each).detach() for each in operands if each is not None):
                self.seen.append(_Operand(operand.shape, operand.sum().nan_to_num().item()))
        return func(*args, **(kwargs or {}))


def _moved(piece: Piece, steps: dict[Path, Tensor]) -> Piece:
    """With these steps added to its outputs. Probabilities stay probabilities."""
    by_tensor = {id(tensor): steps[path] for path, tensor in tensors_in(piece.output).items() if path in steps}

    def move(tensor: Tensor) -> Tensor:
        if id(tensor) not in by_tensor:
            return tensor
        step = by_tensor[id(tensor)].to(tensor)
        if tensor.min() >= 0 and tensor.max() <= 1:
            return (tensor.logit(1e-4) + step).sigmoid().clamp(1e-4, 1 - 1e-4)
        return tensor + step

    return piece._replace(output=map_tensors(move, piece.output))
