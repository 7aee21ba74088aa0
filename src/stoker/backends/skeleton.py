"""Builds a model once, on rank 0, and gives the other ranks its structure without its weights."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from stoker.runtime import console
from stoker.runtime.world import World


def build_once(build: Callable[[], nn.Module], world: World) -> nn.Module:
    """The model on rank 0, as one process would have it. Elsewhere its parameters have shapes and take no memory."""
    built: list[nn.Module] = []

    def build_and_describe() -> bytes | None:
        built.append(build())
        try:
            _WithoutWeights(buffer := io.BytesIO()).dump(built[0])
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            console.record(f"Each rank builds the whole model before sharding it, since it cannot be sent: {error}")
            return None
        return buffer.getvalue()

    skeleton = world.on_main(build_and_describe)
    return built[0] if built else build() if skeleton is None else pickle.loads(skeleton)


class _WithoutWeights(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, nn.Parameter):
            return NotImplemented
        return _hollow_parameter, (value.shape, value.dtype, value.requires_grad)


def _hollow_parameter(shape: torch.Size, dtype: torch.dtype, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(torch.zeros((), dtype=dtype).expand(shape), requires_grad)
