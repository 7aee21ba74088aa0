"""How each block of a network learns: the size and steadiness of its gradient, and how far its weights move."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stoker.backends.base import stack
from stoker.backends.wrappers import plain_name
from stoker.callbacks.base import Callback, Logs
from stoker.callbacks.spikes import SPIKE_TAG
from stoker.runtime import console
from stoker.runtime.errors import InputError

_CONTAINERS = (nn.ModuleList, nn.Sequential)

Pieces = dict[str, Tensor]
"""This rank's flat share of a tensor for each parameter, by the parameter's name."""


class GradientStats(Callback):
    """Logs three figures for each block `i` at every `every_steps`-th step, and at each flagged spike.

    - `grad_norm_block_{i}`: the norm of the update's whole gradient, unscaled and before clipping.
    - `grad_cos_sim_block_{i}`: its cosine with the gradient of the update before.
    - `update_ratio_block_{i}`: the norm of the change in the weights, over the norm of the weights.

    Nothing in training changes. With several ranks, all of them must have this callback.

    Args:
        every_steps: How often to measure.
        pattern: A regular expression for the blocks' module names, where they are not found unaided.

    Example:
        >>> trainer.fit(loader, run_dir="runs/a", callbacks=[GradientStats(every_steps=50)])
    """

    state_key = "GradientStats"

    def __init__(self, every_steps: int = 10, pattern: str | None = None) -> None:
        if not isinstance(every_steps, int) or every_steps < 1:
            raise InputError(f"every_steps must be a whole number of at least 1, not {every_steps!r}.")
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise InputError(f"The pattern {pattern!r} is not a regular expression: {error}.") from error
        self.every_steps = every_steps
        self.pattern = pattern
        self.blocks: dict[str, nn.Module] = {}
        """The blocks by name, in the order of their numbers, once training has begun."""
        self._previous: Pieces = {}
        self._previous_update = -1
        self._weights_before: Pieces = {}
        self._figures: dict[str, float] = {}

    def on_train_begin(self, logs: Logs) -> None:
        if type(self).__name__ not in self.trainer.callbacks.on_every_rank:
            raise InputError("GradientStats sums over the ranks, so give it to all of them, with run_callbacks on.")
        self.blocks = find_blocks(self.model, self.pattern)
        names = {weight: plain_name(self.model, name) for name, weight in self.model.named_parameters()}
        self._members = [[names[weight] for weight in block.parameters()] for block in self.blocks.values()]
        if not any(weight.requires_grad for block in self.blocks.values() for weight in block.parameters()):
            console.say("Every block is frozen, so there are no gradient statistics.")
        self._previous = {}
        self._weights_before = {}

    @torch.no_grad()
    def on_before_update(self, logs: Logs) -> None:
        step = self.trainer.steps_done + 1
        update = self.trainer.steps_done - self.trainer.skipped_steps
        reports_now = step % self.every_steps == 0 or SPIKE_TAG in logs
        reports_next = (step + 1) % self.every_steps == 0
        previous = self._previous if self._previous_update == update - 1 else {}
        self._previous = {}
        if not (reports_now or reports_next):
            return
        pieces = self.trainer.backend.gradient_pieces()
        gradients = {name: pieces[name] for names in self._members for name in names if name in pieces}
        if reports_now:
            self._figures = self._gradient_figures(gradients, previous)
            del previous  # So that at most one copy of the gradient is held beside that of the weights.
            weights = self.trainer.backend.weight_pieces()
            self._weights_before = {name: weights[name].clone() for name in gradients}
        if reports_next:
            self._previous = {name: grad.clone() for name, grad in gradients.items()}
            self._previous_update = update

    @torch.no_grad()
    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        changes, self._weights_before = self._weights_before, {}
        if not changes:
            return
        weights = self.trainer.backend.weight_pieces()
        sizes = self._dot_by_block(changes, changes)
        for name, before in changes.items():
            before.sub_(weights[name])
        moved = self._dot_by_block(changes, changes)
        ratios = {f"update_ratio_block_{i}": math.sqrt(moved[i] / size) for i, size in sizes.items() if size}
        logs.update(self._figures | ratios)
        if self.trainer.run_log:
            self.trainer.run_log.summary["blocks"] = list(self.blocks)

    def state_dict(self) -> dict[str, Any]:
        """Empty of tensors, unless the very next step reports."""
        by_rank = self.trainer.world.gather({name: piece.cpu() for name, piece in self._previous.items()})
        return {"update": self._previous_update, "layout": self._layout(), "previous": by_rank}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # Under another layout the gradient is cut up differently, and one cosine is left out.
        own = state["previous"][self.trainer.world.rank] if state["layout"] == self._layout() else {}
        self._previous = own
        self._previous_update = state["update"]

    def _layout(self) -> str:
        return f"{type(self.trainer.backend).__name__} on {self.trainer.world.size}"

    def _gradient_figures(self, now: Pieces, before: Pieces) -> dict[str, float]:
        squares = self._dot_by_block(now, now)
        earlier_squares = self._dot_by_block(before, before)
        figures = {f"grad_norm_block_{i}": math.sqrt(square) for i, square in squares.items()}
        for i, product in self._dot_by_block(now, before).items():
            if lengths := math.sqrt(squares[i] * earlier_squares[i]):
                figures[f"grad_cos_sim_block_{i}"] = max(-1.0, min(product / lengths, 1.0))
        return figures

    def _dot_by_block(self, left: Pieces, right: Pieces) -> dict[int, float]:
        """Each block's dot product, over the parameters that both sides have and over all ranks."""
        shared = [
            (i, name) for i, names in enumerate(self._members) for name in names if name in left and name in right
        ]
        own = stack([_dot(left[name], right[name]) for _, name in shared]).tolist() if shared else []
        totals: dict[int, float] = defaultdict(float)
        for products in self.trainer.world.gather(own):
            for (block, _), product in zip(shared, products, strict=True):
                totals[block] += product
        return totals


def _dot(left: Tensor, right: Tensor) -> Tensor:
    kind = torch.promote_types(left.dtype, torch.float32)  # A sum of squares overflows in half precision.
    left, right = left.to(kind), right.to(left.device, kind)
    return torch.vdot(left, right).real if left.is_complex() else torch.dot(left, right)


def find_blocks(model: nn.Module, pattern: str | None = None) -> dict[str, nn.Module]:
    """The model's blocks by name, in the order of their definition.

    With `pattern`, they are the outermost modules in whose name that regular expression is found.
    """
    names = {module: plain_name(model, name) for name, module in model.named_modules()}
    blocks = _guess(model) if pattern is None else list(_matching(model, re.compile(pattern), names))
    if not blocks:
        examples = ", ".join(names[block] or "(the model itself)" for block in _guess(model)[:4])
        raise InputError(
            f"The pattern {pattern!r} matches no module that has parameters. "
            f"It is searched for in names as model.named_modules() gives them, such as {examples}."
        )
    return {names[block] or type(block).__name__: block for block in blocks}


def _matching(module: nn.Module, pattern: re.Pattern[str], names: dict[nn.Module, str]) -> Iterator[nn.Module]:
    for part in _parts(module):
        yield from [part] if pattern.search(names[part]) else _matching(part, pattern, names)


def _guess(model: nn.Module) -> list[nn.Module]:
    while len(parts := _parts(model)) == 1 and _parts(parts[0]) and not isinstance(model, nn.ModuleList):
        model = parts[0]
    stacks = [stack for stack in _outermost_containers(model) if any(map(_parts, _parts(stack)))]
    if stacks:
        return [block for stack in stacks for member in _parts(stack) for block in _opened_if_stage(member)]
    # Nothing is built of larger units, so each layer counts as a block.
    layers = [layer for part in parts for layer in (_parts(part) if isinstance(part, _CONTAINERS) else [part])]
    return layers or [model]


def _outermost_containers(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, _CONTAINERS):
        yield module
    else:
        for part in _parts(module):
            yield from _outermost_containers(part)


def _opened_if_stage(member: nn.Module) -> list[nn.Module]:
    """A stage is mostly a row of like blocks, as in ResNet, ConvNeXt and Swin."""
    for row in (member, *_parts(member)):
        inner = _parts(row) if isinstance(row, _CONTAINERS) else []
        are_alike = len(set(map(_kind, inner))) == 1 and all(map(_parts, inner))
        if are_alike and 2 * _size(row) > _size(member):
            return inner
    return [member]


def _kind(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP")  # Sharding gives a module a subclass of its own.


def _parts(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if next(child.parameters(), None) is not None]


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
