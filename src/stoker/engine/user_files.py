"""Files that a user names or another trainer wrote: reading and writing them, and fitting their names to a model."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from stoker.backends.wrappers import plain_name
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike, atomic_file
from stoker.runtime.state_files import read_state, write_state
from stoker.runtime.weights import read_weights, write_weights

State = dict[str, Any]
KeyMapping = Mapping[str, str] | Callable[[str], str] | None

WRAPPER_NAMES = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
NAMES_SHOWN = 5


def write_file(state: Any, path: PathLike) -> None:
    """Write a file that is whole or absent: safetensors if its name says so, else torch's format."""
    if Path(path).is_dir():
        raise InputError(f"Cannot save to {path}: it is a folder. Name a file, such as {Path(path, 'model.pt')}.")
    with atomic_file(path) as draft:
        (write_weights if Path(path).suffix == ".safetensors" else write_state)(state, draft)


def read_file(path: PathLike) -> Any:
    """Read a file of tensors and plain values onto the CPU."""
    if not Path(path).is_file():
        raise InputError(f"Cannot read {path}: there is no such file. Check the path.")
    if Path(path).suffix == ".safetensors":
        return read_weights(path)
    # A schedule computed with NumPy leaves its scalars in the optimizer's state.
    numpy_scalars: list[Any] = [np.float64().__reduce__()[0], np.dtype, *(type(np.dtype(code)) for code in "dfli?")]
    try:
        with torch.serialization.safe_globals(numpy_scalars):
            return read_state(Path(path))
    except (OSError, LookupError, ValueError) as error:
        if refused := re.search(r"GLOBAL (\S+)", str(error.__cause__)):
            raise InputError(
                f"{path} holds a pickled {refused[1]}, and loading that could run code. "
                "Save tensors and plain values only, as in torch.save(model.state_dict(), path)."
            ) from error
        raise InputError(f"{path} is damaged, or was not written by torch.save. Restore it from a copy.") from error


def renamed(state: Mapping[str, Any], mapping: KeyMapping) -> State:
    """`state` under the names that `mapping` gives. A name that it does not mention stays as it is."""
    if not mapping:
        return dict(state)
    result: State = {}
    for name, value in state.items():
        new_name = mapping.get(name, name) if isinstance(mapping, Mapping) else mapping(name)
        if new_name in result:
            raise InputError(f"The mapping gives two weights the name {new_name!r}. Give each a name of its own.")
        result[new_name] = value
    return result


def fitted(state: State, expected: Collection[str]) -> State:
    """`state` without the traces of other trainers: wrappers' prefixes, and a loss saved with the model."""
    result: State = {}
    for name, value in state.items():
        unwrapped = WRAPPER_NAMES.sub("", name)
        spellings = (name, unwrapped, unwrapped.removeprefix("module."))
        match = next((spelling for spelling in spellings if spelling in expected), None)
        if match or not name.startswith("criterion."):
            result[match or name] = value
    return result


def every_name(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """The parameters under their plain names; a tied one appears under each of its names."""
    return [(plain_name(model, name), value) for name, value in model.named_parameters(remove_duplicate=False)]


def with_tied_names(state: State, model: nn.Module) -> State:
    """`state` with every name of a tied parameter, since safetensors files hold only one of them."""
    named = [(name, id(parameter)) for name, parameter in every_name(model)]
    loaded = {identity: state[name] for name, identity in named if name in state}
    return {name: loaded[identity] for name, identity in named if identity in loaded} | state


def check_shapes(state: State, own: State, source: str) -> None:
    """Refuse a weight whose shape is not the model's."""
    for name in state.keys() & own.keys():
        saved, current = state[name], own[name]
        if not isinstance(current, torch.Tensor) or nn.parameter.is_lazy(current):
            continue
        if getattr(saved, "shape", None) != current.shape:
            raise InputError(
                f"{source} has {name} with shape {tuple(getattr(saved, 'shape', ()))}, and the model needs "
                f"{tuple(current.shape)}. Build the model as it was when saved."
            )


def name_difference(state: State, own: State) -> str:
    """In words, the names that only one side has; empty if there are none."""
    missing, extra = [name for name in own if name not in state], [name for name in state if name not in own]
    parts = [f"{words} {listed(names)}" for words, names in (("it lacks", missing), ("it also has", extra)) if names]
    return "; ".join(parts)


def listed(names: Collection[str]) -> str:
    """The first few of `names`, and how many more there are."""
    shown = ", ".join(list(names)[:NAMES_SHOWN])
    return shown if len(names) <= NAMES_SHOWN else f"{shown} and {len(names) - NAMES_SHOWN} more"
