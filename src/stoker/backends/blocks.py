"""The repeated blocks of a model: the units in which it is sharded, and in which activations are recomputed."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from stoker.runtime.errors import InputError
from stoker.runtime.modes import RunningStatistics


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost members of lists and sequences that are themselves made of layers with weights."""
    is_list = isinstance(model, nn.ModuleList | nn.Sequential)
    blocks = []
    for child in model.children():
        is_callable = type(child).forward is not nn.Module.forward
        if is_list and is_callable and any(True for part in child.children() for _ in part.parameters()):
            blocks.append(child)
        else:
            blocks += repeated_blocks(child)
    return list(dict.fromkeys(blocks))


def separable_blocks(model: nn.Module) -> list[nn.Module]:
    """The blocks that share no weight with the rest of the model, and so can be gathered and freed by themselves."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [block for block in repeated_blocks(model) if all(everywhere[key] == n for key, n in uses(block).items())]


def recompute_blocks(model: Any) -> None:
    """From now on keep only each block's input for the backward pass, and run the block again there."""
    if getattr(model, "supports_gradient_checkpointing", False):
        # transformers 5.17 has only the second name, and 5.27 warns of it.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
        if getattr(model.config, "use_cache", False):
            model.register_forward_pre_hook(_without_cache, with_kwargs=True)
        return
    if not (blocks := repeated_blocks(model)):
        raise InputError(
            f"Activation checkpointing found no blocks in {type(model).__name__}. "
            "Keep the model's repeated parts in an nn.ModuleList or nn.Sequential, or leave it off."
        )
    for block in blocks:
        block.forward = _Recomputed(block)


def _without_cache(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A second run would fill the cache twice. transformers turns it off too, but with a warning on every rank."""
    return args, {"use_cache": False} | kwargs if model.training else kwargs


class _Recomputed:
    """Stands in for a block's `forward`, so that the names of its weights stay as they are."""

    def __init__(self, block: nn.Module) -> None:
        self.block = block
        self.has_statistics = any(getattr(layer, "track_running_stats", False) for layer in block.modules())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from torch.utils.checkpoint import checkpoint

        forward = type(self.block).forward.__get__(self.block)
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if self.has_statistics:
            kwargs["context_fn"] = lambda: (nullcontext(), self._keeping_statistics())
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    @contextmanager
    def _keeping_statistics(self) -> Iterator[None]:
        """BatchNorm has counted this batch once already."""
        statistics = RunningStatistics(self.block)
        try:
            yield
        finally:
            statistics.put_back()
