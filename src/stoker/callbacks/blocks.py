"""Finds the repeated units of a network: the layers of a transformer, the residual blocks of a ResNet."""

import re
from collections.abc import Iterator

from torch import nn

from stoker.backends.wrappers import plain_name
from stoker.runtime.errors import InputError

_CONTAINERS = (nn.ModuleList, nn.Sequential)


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
