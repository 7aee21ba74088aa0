"""Sees through the wrappers that torch.compile and the parallel classes put around a module."""

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from stoker.runtime.errors import InputError


def _wrapped_child(module: nn.Module) -> str | None:
    if isinstance(module, DataParallel | DistributedDataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def unwrap(module: nn.Module) -> nn.Module:
    """The user's own module, from inside any number of wrappers."""
    while child := _wrapped_child(module):
        module = getattr(module, child)
    return module


def plain_name(root: nn.Module, key: str) -> str:
    """A state-dict key without the parts that wrappers added, at any depth."""
    kept, module = [], root
    for part in key.split("."):
        if part != _wrapped_child(module):
            kept.append(part)
        child = module._modules.get(part)
        module = module if child is None else child
    return ".".join(kept)


def refuse_parallel_wrapper(module: nn.Module, engine: str) -> None:
    """An engine that exchanges gradients cannot run inside another."""
    if isinstance(module, DataParallel | DistributedDataParallel):
        raise InputError(f"{engine} cannot train a model wrapped in {type(module).__name__}. Pass the model itself.")
