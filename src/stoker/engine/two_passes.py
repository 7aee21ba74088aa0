"""Gradient caching: the exact gradient of any `loss(output, y)`, in the memory of one micro-batch plus the outputs.

The first pass runs every micro-batch without a graph. The loss is taken once, on the joined outputs of all ranks. The
second pass runs each micro-batch again with the same random state, and feeds it its slice of the outputs' gradient.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from operator import mul
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.engine.batches import (
    Path,
    count_rows,
    first_tensor,
    has_one_item_for_each_row,
    is_integer,
    map_tensors,
    parts_of,
    rebuilt,
    tensors_in,
)
from stoker.engine.counting import AccumulationGroup
from stoker.engine.totals import SUMMED, Readings
from stoker.engine.trial import LossWatch, Trial, graph_of
from stoker.runtime import memory
from stoker.runtime.device import to_device
from stoker.runtime.errors import InputError
from stoker.runtime.modes import leaving_no_trace
from stoker.runtime.randomness import RandomState, forked_random, random_state, set_random_state

COPIES_OF_OUTPUTS = 4
"""The outputs, their join, their gradient, and a temporary of the loss."""
SURELY_FITTING_BYTES = 2**26

BY_MICRO_BATCH = 'To take the loss of each micro-batch by itself instead, compile with count="examples".'


class CannotJoinError(InputError):
    """The outputs of several batches cannot be had as one."""


class Piece(NamedTuple):
    """What the loss takes of one batch."""

    output: Any
    y: Any
    rows: int


@dataclass
class Cache:
    """What the first pass leaves for the second."""

    loss: Tensor
    detail: dict[str, Any]
    random_before: list[RandomState]
    random_after: RandomState
    gradients: list[dict[Path, Tensor]]
    used: set[Path]
    """The places in an output that the loss depends on."""
    loss_of_weights: Tensor | None
    """The loss with its graph, if it reads weights itself, as a penalty or a learned temperature does."""
    first_output: Any
    """The first micro-batch's output, if that has kept its graph."""


@dataclass
class TwoPasses:
    trial: Trial
    joiner: "Joiner"
    _needs_graph: bool | None = None

    def first_pass(self, group: AccumulationGroup, readings: Readings) -> Cache:
        steps = self.trial.steps
        backend, own_generators = steps.backend, steps.own_generators
        if self._needs_graph is None:
            self._needs_graph = self._find_if_graph_is_needed(group.parts[0].batch)

        random_before = []
        own: list[Piece] = []
        first_output = None
        if backend.world.size == 1 and not (self._needs_graph or backend.is_sharded):
            # There is room for one graph, so the first micro-batch keeps its own and runs only once.
            random_before.append(random_state(own_generators))
            X, y = self.trial.inputs_and_labels(group.parts[0].batch)
            first_output = self._forward_for_good(X)
            own.append(Piece(map_tensors(_kept, first_output), y, count_rows(group.parts[0].batch)))
        with leaving_no_trace(backend.module):  # It is the second pass that moves BatchNorm's statistics.
            for part in group.parts[len(own) :]:
                random_before.append(random_state(own_generators))
                piece = self._forward(part.batch, with_graph=self._needs_graph)
                if part.is_dummy:
                    set_random_state(random_before[-1], own_generators)
                    continue
                own.append(piece)
                refuse_too_large(bytes_in(piece) * len(group.parts) * backend.world.size, backend.device)

        pieces = gather_pieces(own, backend)
        places = {id(piece): number for number, piece in enumerate(own)}
        leaves = [
            (places.get(id(piece)), path, tensor.requires_grad_())
            for piece in pieces
            for path, tensor in tensors_in(piece.output).items()
            if tensor.is_floating_point() or tensor.is_complex()
        ]
        # Every rank takes the same loss, so a loss that draws must draw the same everywhere.
        shared = backend.world.size > 1 and backend.world.broadcast(random_state(own_generators))
        with nullcontext() if backend.world.is_main else forked_random(own=own_generators):
            if shared:
                set_random_state(shared, own_generators)
            with backend.autocast():
                loss, detail = self.joiner.loss(pieces)

        outputs = {id(leaf) for *_, leaf in leaves}
        reads_weights = any(id(node.variable) not in outputs for node in graph_of(loss) if hasattr(node, "variable"))
        scale = backend.scaler.get_scale() if backend.scaler else 1.0  # Small gradients would vanish in fp16.
        found: Sequence[Tensor | None] = [None] * len(leaves)
        if loss.requires_grad and leaves:
            tensors = [leaf for *_, leaf in leaves]
            found = torch.autograd.grad(loss * scale, tensors, retain_graph=reads_weights, allow_unused=True)
        gradients: list[dict[Path, Tensor]] = [{} for _ in group.parts]
        used = set()
        for (number, path, _), gradient in zip(leaves, found, strict=True):
            if gradient is not None:
                used.add(path)
                if number is not None:  # Ranks average their gradients, which `loss_factor` undoes.
                    wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
                    gradients[number][path] = wide * (backend.loss_factor / scale)

        if backend.world.is_main:
            count = SUMMED if any(part.count == SUMMED for part in group.parts) else group.count
            for name, value in {"loss": loss, **detail}.items():
                readings.add_mean(name, value, count)
        of_weights = loss * (backend.loss_factor / backend.world.size) if reads_weights else None
        detail = map_tensors(Tensor.detach, detail)
        return Cache(
            loss.detach(),
            detail,
            random_before,
            random_state(own_generators),
            gradients,
            used,
            of_weights,
            first_output,
        )

    def second_pass(self, cache: Cache, number: int, X: Any) -> tuple[Any, Tensor]:
        """A micro-batch's output, and a number whose gradient is that micro-batch's share of the loss's."""
        output, cache.first_output = cache.first_output, None
        if output is None:
            set_random_state(cache.random_before[number], self.trial.steps.own_generators)
            output = self._forward_for_good(X)
        gradients, cache.gradients[number] = cache.gradients[number], {}
        tensors = {path: tensor for path, tensor in tensors_in(output).items() if tensor.requires_grad}
        # A dummy batch has no gradient, but must go back through the same layers as the other ranks.
        paths = [path for path in tensors if path in cache.used] or list(tensors)
        terms = [(tensors[path].conj() * gradients.get(path, 0.0)).real.sum() for path in paths]
        if cache.loss_of_weights is not None and number == len(cache.gradients) - 1:
            terms.append(cache.loss_of_weights)
        return output, sum(terms[1:], terms[0]) if terms else torch.zeros((), requires_grad=True)

    def finish(self, cache: Cache) -> None:
        set_random_state(cache.random_after, self.trial.steps.own_generators)

    def _forward_for_good(self, X: Any) -> Any:
        steps = self.trial.steps
        with steps.backend.autocast():
            return steps.objective.forward(steps.backend.runner, X)

    def _forward(self, batch: Any, *, with_graph: bool) -> Piece:
        steps = self.trial.steps
        X, y = self.trial.inputs_and_labels(batch)
        with torch.set_grad_enabled(with_graph), steps.backend.autocast():
            output = steps.objective.forward(steps.backend.inference_module(), X)
        return Piece(map_tensors(_kept, output), y, count_rows(batch))

    def _find_if_graph_is_needed(self, batch: Any) -> bool:
        """Whether only a pass with a graph gives the outputs of the second. Stops if not even that does."""
        steps = self.trial.steps

        def outputs(with_graph: bool) -> list[Tensor]:
            with forked_random(own=steps.own_generators), leaving_no_trace(steps.backend.module):
                return list(tensors_in(self._forward(batch, with_graph=with_graph).output).values())

        def are_alike(first: list[Tensor], second: list[Tensor], tolerance: float) -> bool:
            return len(first) == len(second) and all(map(_are_close, first, second, [tolerance] * len(first)))

        self.trial.build_lazy_layers(batch)
        expected = outputs(with_graph=True)
        is_same_without = False
        with suppress(RuntimeError):
            is_same_without = are_alike(expected, outputs(with_graph=False), 0.0)
        if not steps.backend.world.any(not is_same_without):
            return False
        tolerance = self.trial.tolerance if steps.backend.precision == "fp32" else 3e-2
        if steps.backend.world.any(not are_alike(expected, outputs(with_graph=True), tolerance)):
            raise InputError(
                "This loss needs all outputs of an update at once, so each micro-batch must run twice, but the model "
                "gave another output the second time. Keep its random generators as attributes, and its state in "
                f"buffers. {BY_MICRO_BATCH}"
            )
        return True


class Padding(NamedTuple):
    """How tensors of different lengths become one: padded at their end, or with each position as a row of its own."""

    pads: bool
    output_filling: float = 0.0
    label_filling: int = 0


@dataclass
class Joiner:
    """Takes the compiled loss of several batches' outputs and labels, as if they were one batch's."""

    trial: Trial
    axes: dict[Path, int | None] = field(default_factory=dict)
    """Along which axis each tensor has its rows, if not the first. None for one that belongs to no row."""
    averages_numbers: bool = False
    """Whether an output of one number, such as a router's balancing term, is joined as the mean over the rows."""
    _padding: Padding | None = None

    def learn_axes(self, whole: Piece, parts: Sequence[Piece]) -> None:
        """From the outputs of a batch and of its parts: the axis whose sizes add up is that of the rows."""
        self.axes = {}
        of_parts = [tensors_in(part[:2]) for part in parts]
        for path, tensor in tensors_in(whole[:2]).items():
            shapes = [tensors[path].shape for tensors in of_parts if path in tensors]
            if all(len(shape) == tensor.ndim for shape in shapes):
                axes = [axis for axis, size in enumerate(tensor.shape) if sum(shape[axis] for shape in shapes) == size]
                self.axes[path] = axes[0] if len(axes) == 1 else None

    def loss(self, pieces: Sequence[Piece]) -> tuple[Tensor, dict[str, Any]]:
        try:
            output, y = self._join(pieces, self._padding)
        except CannotJoinError:
            self._padding = self._find_padding(pieces)
            output, y = self._join(pieces, self._padding)
        return self.trial.steps.objective.loss(output, y)

    def _join(self, pieces: Sequence[Piece], padding: Padding | None, only: int | None = None) -> tuple[Any, Any]:
        """With `only`, that one piece in the form that it has in the join."""
        chosen = slice(None) if only is None else slice(only, only + 1)

        def join(values: Sequence[Any], path: Path) -> Any:
            first = values[0]
            if isinstance(first, Tensor):
                if self.averages_numbers and first.is_floating_point() and not any(value.ndim for value in values):
                    rows = [piece.rows for piece in pieces[chosen]]
                    return sum(map(mul, values[chosen], rows)) / sum(rows)
                return self._join_tensors(values, path, padding, chosen)
            if isinstance(first, np.ndarray) and first.ndim:
                return np.concatenate(values[chosen])
            if (parts := parts_of(first)) is None:
                return first if all(value is first or value == first for value in values) else None
            if isinstance(first, list | tuple) and all(map(_lists_examples, values, pieces)):
                return list(chain.from_iterable(values[chosen]))
            every = [parts_of(value) or {} for value in values]
            return rebuilt(first, {key: join([each[key] for each in every], (*path, key)) for key in parts})

        return join([piece.output for piece in pieces], (0,)), join([piece.y for piece in pieces], (1,))

    def _join_tensors(self, tensors: Sequence[Tensor], path: Path, padding: Padding | None, chosen: slice) -> Any:
        ndim = max(tensor.ndim for tensor in tensors)
        axis = self.axes.get(path, 0 if ndim else None)
        if axis is None:  # Such as a learned temperature, if it is the same for all, or else a batch's own loss.
            return tensors[0] if all(_are_close(tensors[0], other, 1e-6) for other in tensors[1:]) else None
        # squeeze() takes the axis of the rows off a batch of one row.
        tensors = [tensor.unsqueeze(axis) if tensor.ndim < ndim else tensor for tensor in tensors]
        sizes = list(zip(*(tensor.shape for tensor in tensors), strict=True))
        uneven = [other for other in range(ndim) if other != axis and len(set(sizes[other])) > 1]
        if not uneven:
            return torch.cat(list(tensors[chosen]), axis)
        if padding is None:
            raise CannotJoinError
        if not padding.pads:
            return torch.cat([_positions_as_rows(tensor, axis, uneven) for tensor in tensors[chosen]], axis)
        filling: float = 0
        if path[0] == 0 and tensors[0].is_floating_point():
            filling = padding.output_filling
        elif path[0] == 1 and is_integer(tensors[0]) and tensors[0].dtype != torch.bool:
            filling = padding.label_filling
        longest = {other: max(sizes[other]) for other in uneven}
        return torch.cat([padded_to(tensor, longest, filling) for tensor in tensors[chosen]], axis)

    def _find_padding(self, pieces: Sequence[Piece]) -> Padding:
        """One is right if it leaves the loss of every piece as it is."""
        objective = self.trial.steps.objective
        pieces = [piece._replace(output=map_tensors(_at_least_fp32, piece.output)) for piece in pieces]

        def loss_of(output: Any, y: Any) -> float:
            return self.trial.loss(lambda: objective.loss(output, y)[0])[0]

        with LossWatch() as watch, self.trial.sandbox(), torch.no_grad():
            objective.loss(*pieces[0][:2])
        expected = [loss_of(piece.output, piece.y) for piece in pieces]
        # Only values that the loss is known to take, since a label out of range ends a process on a GPU.
        ignored = [*watch.ignored, *(value for kind, value, _ in watch.conditions if type(value) is int)]
        labels = [y for piece in pieces for y in tensors_in(piece.y).values() if is_integer(y) and y.numel()]
        fillings = dict.fromkeys([*watch.ignored, 0, *(int(y.min()) for y in labels[:4])])
        fillings |= {value: None for value in ignored if any((y == value).any() for y in labels)}
        paddings = [Padding(True, output, label) for output in (0.5, 0.0) for label in fillings]
        for padding in [*paddings, Padding(False)] if any(expected) else ():
            with suppress(RuntimeError, LookupError, ValueError, TypeError):
                found = (loss_of(*self._join(pieces, padding, only)) for only in range(len(pieces)))
                if all(map(_is_same_loss, found, expected)):
                    return padding
        raise CannotJoinError(
            "This loss needs the outputs of several batches at once, but they differ in length, and the loss changes "
            f"if they are padded. Pad all batches to one length, or have the loss ignore padding. {BY_MICRO_BATCH}"
        )


def gather_pieces(own: list[Piece], backend: Any) -> list[Piece]:
    """Every rank's pieces in the order of the data, with this rank's own among them as they are."""
    world = backend.world
    if world.size == 1:
        return own

    def moved(pieces: list[Piece], device: torch.device) -> list[Piece]:
        return [Piece(map_tensors(lambda t: t.to(device), out), to_device(y, device), rows) for out, y, rows in pieces]

    gathered = world.gather(moved(own, torch.device("cpu")))
    by_rank = [own if rank == world.rank else moved(pieces, backend.device) for rank, pieces in enumerate(gathered)]
    return [piece for piece in chain.from_iterable(zip_longest(*by_rank)) if piece is not None]


def bytes_in(piece: Piece) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(piece[:2]).values())


def refuse_too_large(output_bytes: float, device: torch.device) -> None:
    needed = COPIES_OF_OUTPUTS * output_bytes
    if (
        needed > SURELY_FITTING_BYTES
        and needed > (free := memory.available(device) - memory.in_use(device)) + output_bytes
    ):
        raise CannotJoinError(
            f"This loss needs the outputs of all batches at once, which would take about {needed / 1e9:.1f} GB where "
            f"{free / 1e9:.1f} GB are free. Have the model return less, or take fewer batches. {BY_MICRO_BATCH}"
        )


def padded_to(tensor: Tensor, sizes: dict[int, int], filling: float) -> Tensor:
    """`tensor`, filled at the end of each of these axes up to its size."""
    missing = [sizes.get(axis, size) - size for axis, size in enumerate(tensor.shape)]
    widths = [width for after in reversed(missing) for width in (0, after)]
    return F.pad(tensor, widths, value=filling) if any(missing) else tensor


def _kept(tensor: Tensor) -> Tensor:
    """A copy, since a view would keep all that it was cut from, and a weight is not ours to mark."""
    return tensor.detach().clone()


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.detach()


def _lists_examples(items: Any, piece: Piece) -> bool:
    if first_tensor(items) is None and not tensors_in(items):
        return True
    is_of_dicts = all(isinstance(item, dict) for item in items)
    return isinstance(items, list) and (is_of_dicts or has_one_item_for_each_row(items, piece.rows))


def _positions_as_rows(tensor: Tensor, axis: int, uneven: list[int]) -> Tensor:
    moved = [axis, *uneven]
    first = list(range(len(moved)))
    tensor = tensor.movedim(moved, first)
    return tensor.reshape(-1, *[1] * len(uneven), *tensor.shape[len(moved) :]).movedim(first, moved)


def _are_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    if first.shape != second.shape:
        return False
    if not (first.is_floating_point() and first.numel()):
        return torch.equal(first, second)
    margin = tolerance and tolerance * first.detach().nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(first, second, rtol=0, atol=margin, equal_nan=True)


def _is_same_loss(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=2e-5, abs_tol=1e-7) or (math.isnan(first) and math.isnan(second))
