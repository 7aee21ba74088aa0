"""What FSDP and DeepSpeed share: a model that is spread over the ranks, and weights held in half precision."""

import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils.hooks import RemovableHandle

from stoker.backends.parallel import ParallelBackend
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.world import World


class ShardedBackend(ParallelBackend):
    """Only rank 0 ever holds a whole state dict, and it holds it in host memory."""

    is_sharded = True

    def gathered(self, tensor: Any) -> Tensor:
        """The whole of a parameter or buffer. Every rank calls this."""
        raise NotImplementedError

    def overwrite(self, tensor: Any, value: Tensor) -> None:
        """Set a parameter or buffer to the whole `value`, which every rank has."""
        raise NotImplementedError

    @torch.no_grad()
    def full_state_dict(self) -> dict[str, Tensor]:
        named, copies = self._named_state(), {}
        for key, tensor in {id(tensor): tensor for tensor in named.values()}.items():  # Tied weights stay one.
            whole = self.gathered(tensor) if isinstance(tensor, Tensor) else tensor
            if self.world.is_main:
                copies[key] = whole.detach().cpu() if isinstance(whole, Tensor) else whole
        return {name: copies[id(tensor)] for name, tensor in named.items()} if self.world.is_main else {}

    @torch.no_grad()
    def load_full_state_dict(self, state: Mapping[str, Tensor], strict: bool = True) -> Any:
        """Load rank 0's `state`. The others' is not looked at."""
        named, shapes = self._named_state(), self.shapes()
        difference = self.world.on_main(lambda: _compare(state, shapes, strict))
        for name, blank in shapes.items():
            if name not in difference.missing_keys:
                dtype = torch.promote_types(blank.dtype, torch.float32) if blank.is_floating_point() else blank.dtype
                value = torch.empty(blank.shape, dtype=dtype, device=self.device)
                self.copy_from_main([value.copy_(state[name]) if self.world.is_main else value])
                self.overwrite(named[name], value)
        return difference


def _compare(state: Mapping[str, Tensor], own: Mapping[str, Tensor], strict: bool) -> Any:
    missing, extra = [name for name in own if name not in state], [name for name in state if name not in own]
    misfits = [name for name in own if name in state and state[name].shape != own[name].shape]
    if wrong := misfits + (missing + extra) * strict:
        raise InputError(f"The weights do not fit the model at {', '.join(wrong[:3])}. Load this model's own weights.")
    return _IncompatibleKeys(missing, extra)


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
