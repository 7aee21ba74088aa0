"""What stands between DeepSpeed's engine and a model, so that any model and any form of output will do."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stoker.runtime.errors import InputError


class Inside(nn.Module):
    """The module that the engine holds.

    The engine switches autocast off, and hooks its backward pass only onto tensors in tuples, lists and dicts.
    """

    def __init__(self, model: nn.Module, autocast: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self.model, self.autocast = model, autocast
        self.half_dtype: torch.dtype | None = None
        """The format that ZeRO has turned the weights into, which inputs must then have too."""

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Tensor]]:
        if self.half_dtype is not None:
            args, kwargs = tree_map_only(Tensor, self._halved, (args, kwargs))
        with self.autocast():  # Half weights need it too, for what the model computes or keeps in fp32.
            output = self.model(*args, **kwargs)
        hides_tensors = is_dataclass(output) and not isinstance(output, Mapping)
        values = {field.name: getattr(output, field.name) for field in fields(output)} if hides_tensors else {}
        return output, {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def _halved(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.half_dtype) if tensor.is_floating_point() else tensor


class Outside(nn.Module):
    """Calls the engine, and returns the model's own output with the tensors that the engine has hooked."""

    def __init__(self, engine: nn.Module) -> None:
        super().__init__()
        self.engine = engine

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Under autocast the engine warns that it is switching it off.
        with torch.autocast(self.engine.device.type, enabled=False):  # type: ignore[arg-type]
            output, hooked = self.engine(*args, **kwargs)
        for name, tensor in hooked.items():
            object.__setattr__(output, name, tensor)
        return output


def can_be_leaf(block: nn.Module) -> bool:
    """Whether stage 3 may treat the block as one layer. One that looks up ids has no input to take a gradient."""
    return not any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in block.modules())


def give_input_a_gradient(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Stage 3 collects a leaf's gradients when those of its inputs arrive, or with none, before they are computed."""
    places = [place for place, value in enumerate(args) if isinstance(value, Tensor) and value.is_floating_point()]
    is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in block.parameters())
    if not is_trained or any(args[place].requires_grad for place in places):
        return args
    if not places:
        raise InputError(
            f"ZeRO stage 3 needs {type(block).__name__} to take a floating-point tensor as a positional argument. "
            "Call it so, or use stage 2 or the fsdp back end."
        )
    return tuple(value.detach().requires_grad_() if place == places[0] else value for place, value in enumerate(args))
