"""Weights that an engine holds in bf16 or fp16: which of them autocast would round anyway, and fp32 for the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.hooks import RemovableHandle

_MATRIX_LAYERS = {"Linear", "Conv1D", "Conv1d", "Conv2d", "Conv3d"}
"""By name, which covers torch's, ours and transformers'."""
_WEIGHTS = ("weight", "bias")


def matrix_layers(block: nn.Module) -> list[nn.Module]:
    """The layers whose weight and bias autocast rounds before it uses them."""
    return [layer for layer in block.modules() if _MATRIX_LAYERS & {kind.__name__ for kind in type(layer).__mro__}]


def weights_of(layers: Sequence[nn.Module]) -> set[nn.Parameter]:
    return {weight for layer in layers for name in _WEIGHTS if (weight := layer._parameters.get(name)) is not None}


def widen_norms(model: nn.Module) -> list[RemovableHandle]:
    """A norm with fp32 weights takes any input. One with half weights refuses fp32 inputs and running statistics."""
    norms = [layer for layer in model.modules() if isinstance(layer, _NormBase | nn.LayerNorm | nn.GroupNorm)]
    return [handle for norm in norms for handle in _widen(norm, [norm], lambda: True)]


def widen_outside_autocast(block: nn.Module, device: torch.device) -> None:
    """Have the matrix layers compute in fp32 wherever autocast is off, as in `predict`."""

    def is_off() -> bool:
        return not torch.is_autocast_enabled(device.type)

    layers = matrix_layers(block)
    _widen(block, layers, is_off)  # It may read a layer's weight without calling the layer.
    for layer in layers:
        _widen(layer, [layer], is_off)  # The block may switch autocast off for one part.


def _widen(module: nn.Module, layers: Sequence[nn.Module], is_wanted: Callable[[], bool]) -> list[RemovableHandle]:
    """While `module` runs, fp32 copies hide the weights of `layers`. Gradients pass through to the weights."""
    hidden: list[tuple[nn.Module, str]] = []

    def hide(*_: Any) -> None:
        for layer in layers if is_wanted() else ():
            for name in _WEIGHTS:
                if name not in vars(layer) and (weight := layer._parameters.get(name)) is not None:
                    vars(layer)[name] = weight.float()
                    hidden.append((layer, name))

    def reveal(*_: Any) -> None:
        while hidden:
            layer, name = hidden.pop()
            del vars(layer)[name]

    return [module.register_forward_pre_hook(hide), module.register_forward_hook(reveal, always_call=True)]
