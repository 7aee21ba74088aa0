"""How each block of a network learns: the size and steadiness of its gradient, and how far its weights move."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stoker.backends.base import stack
from stoker.callbacks.base import Callback, Logs
from stoker.callbacks.blocks import find_blocks
from stoker.optim.shards import local, placed_like, whole
from stoker.runtime import console
from stoker.runtime.errors import InputError

Key = tuple[int, str]
"""A block's number, and the name of a parameter inside it."""


class GradientStats(Callback):
    """Logs three figures for each block `i` at every `every_steps`-th step. It changes nothing in training.

    - `grad_norm_block_{i}`: the norm of the update's whole gradient, unscaled and before clipping.
    - `grad_cos_sim_block_{i}`: its cosine with the gradient of the update before.
    - `update_ratio_block_{i}`: the norm of the change in the weights, over the norm of the weights.

    `pattern` is a regular expression for the blocks' module names, where they are not found unaided.
    """

    def __init__(self, every_steps: int = 10, pattern: str | None = None) -> None:
        if not isinstance(every_steps, int) or every_steps < 1:
            raise InputError(f"every_steps must be a whole number of at least 1, not {every_steps!r}.")
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise InputError(f"The pattern {pattern!r} is not a regular expression: {error}.") from error
        self.every_steps, self.pattern = every_steps, pattern
        self.blocks: dict[str, nn.Module] = {}
        """The blocks by name, in the order of their numbers, once training has begun."""

    def on_train_begin(self, logs: Logs) -> None:
        if hasattr(self.trainer.backend, "engine"):
            raise InputError("Gradient statistics need gradients that DeepSpeed keeps to itself. Use ddp or fsdp.")
        self.blocks = find_blocks(self.model, self.pattern)
        if not any(weight.requires_grad for weight in self._parameters().values()):
            console.warn("every block is frozen, so there are no gradient statistics.")
        self._previous: dict[Key, Tensor] = {}
        self._previous_update = -1
        self._weights_before: dict[Key, Tensor] = {}
        self._figures: dict[str, float] = {}

    @torch.no_grad()
    def on_before_update(self, logs: Logs) -> None:
        step, update = self.trainer.steps_done + 1, self.trainer.steps_done - self.trainer.skipped_steps
        reports_now, reports_next = step % self.every_steps == 0, (step + 1) % self.every_steps == 0
        previous, self._previous = self._previous if self._previous_update == update - 1 else {}, {}
        if not (reports_now or reports_next):
            return
        weights = self._parameters()
        gradients = {key: _dense(weight.grad) for key, weight in weights.items() if weight.grad is not None}
        if reports_now:
            self._figures = self._gradient_figures(gradients, previous)
            del previous  # So that at most one copy of the gradient is held beside that of the weights.
            self._weights_before = {key: weights[key].detach().clone() for key in gradients}
        if reports_next:
            self._previous, self._previous_update = {key: grad.clone() for key, grad in gradients.items()}, update

    @torch.no_grad()
    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        changes, self._weights_before = self._weights_before, {}
        if not changes:
            return
        weights, sizes = self._parameters(), self._dot_by_block(changes, changes)
        for key, before in changes.items():
            local(before).sub_(local(weights[key]))
        moved = self._dot_by_block(changes, changes)
        ratios = {f"update_ratio_block_{i}": math.sqrt(moved[i] / size) for i, size in sizes.items() if size}
        logs.update(self._figures | ratios)
        if self.trainer.run_log:
            self.trainer.run_log.summary["blocks"] = list(self.blocks)

    def state_dict(self) -> dict[str, Any]:
        """Empty of tensors, unless the very next step reports."""
        return {"update": self._previous_update, "previous": {key: whole(g).cpu() for key, g in self._previous.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        weights, saved = self._parameters(), state["previous"]
        fits = all(key in weights and weights[key].shape == grad.shape for key, grad in saved.items())
        self._previous = {key: placed_like(weights[key], saved[key].to(weights[key].device)) for key in saved if fits}
        self._previous_update = state["update"]

    def _parameters(self) -> dict[Key, nn.Parameter]:
        # Looked up at each use, since sharding replaces a module's parameters.
        blocks = enumerate(self.blocks.values())
        return {(i, name): weight for i, block in blocks for name, weight in block.named_parameters()}

    def _gradient_figures(self, now: dict[Key, Tensor], before: dict[Key, Tensor]) -> dict[str, float]:
        squares, earlier_squares = self._dot_by_block(now, now), self._dot_by_block(before, before)
        figures = {f"grad_norm_block_{i}": math.sqrt(square) for i, square in squares.items()}
        for i, product in self._dot_by_block(now, before).items():
            if lengths := math.sqrt(squares[i] * earlier_squares[i]):
                figures[f"grad_cos_sim_block_{i}"] = max(-1.0, min(product / lengths, 1.0))
        return figures

    def _dot_by_block(self, left: dict[Key, Tensor], right: dict[Key, Tensor]) -> dict[int, float]:
        """Each block's dot product, over the parameters that both sides have and over all shards."""
        keys = [key for key in left if key in right]
        products = stack([_dot(left[key], right[key]) for key in keys]).tolist() if keys else []
        shards = [_shard_count(left[key]) for key in keys]
        if any(count > 1 for count in shards):
            products = _sum_over_shards(self.trainer.world.gather(products), shards)
        totals: dict[int, float] = {}
        for (block, _), product in zip(keys, products, strict=True):
            totals[block] = totals.get(block, 0.0) + product
        return totals


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


def _dot(left: Tensor, right: Tensor) -> Tensor:
    kind = torch.promote_types(left.dtype, torch.float32)  # A sum of squares overflows in half precision.
    return torch.vdot(local(left).flatten().to(kind), local(right).flatten().to(kind)).real


def _shard_count(tensor: Any) -> int:
    placements = enumerate(getattr(tensor, "placements", ()))
    return math.prod(tensor.device_mesh.size(axis) for axis, placement in placements if not placement.is_replicate())


def _sum_over_shards(by_rank: Sequence[Sequence[float]], shards: Sequence[int]) -> list[float]:
    """A shard that several ranks hold counts once."""
    return [sum(parts) * count / len(by_rank) for *parts, count in zip(*by_rank, shards, strict=True)]
