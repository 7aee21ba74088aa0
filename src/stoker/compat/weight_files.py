"""Files that a user names or another trainer wrote: reading and writing them, and fitting their names to a model."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from stoker.backends.wrappers import plain_name
from stoker.engine.batches import as_list
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import PathLike, atomic_file
from stoker.runtime.state_files import read_state, write_state
from stoker.runtime.weights import WEIGHTS_FILE, count_parameters, read_weights, write_weights

State = dict[str, Any]
KeyMapping = Mapping[str, str] | Callable[[str], str] | None

WRAPPER_NAMES = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
NAMES_SHOWN = 5
STEPS_FORMAT_VERSION = 1
FILES_IN_FOLDER = ("model.pt", "optimizer.pt", "scheduler.pt", "steps_params.pt")


def write_file(state: Any, path: PathLike) -> None:
    """Write a file that is whole or absent: safetensors if its name says so, else torch's format."""
    if Path(path).is_dir():
        raise InputError(f"Cannot save to {path}: it is a folder. Name a file, such as {Path(path, 'model.pt')}.")
    with atomic_file(path) as temporary:
        (write_weights if Path(path).suffix == ".safetensors" else write_state)(state, temporary)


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
    missing = [name for name in own if name not in state]
    extra = [name for name in state if name not in own]
    parts = [f"{words} {listed(names)}" for words, names in (("it lacks", missing), ("it also has", extra)) if names]
    return "; ".join(parts)


def listed(names: Collection[str]) -> str:
    """The first few of `names`, and how many more there are."""
    shown = ", ".join(list(names)[:NAMES_SHOWN])
    return shown if len(names) <= NAMES_SHOWN else f"{shown} and {len(names) - NAMES_SHOWN} more"


def four_paths(folder: PathLike | None, *given: PathLike | None) -> list[Path | None]:
    """The paths of weights, optimizer, scheduler and position: as given, else inside `folder`, else None."""
    if not folder and not any(given):
        raise InputError("A checkpoint needs a place: pass save_dir= for a folder, or model_path= and the other paths.")
    defaults = [Path(folder, name) if folder else None for name in FILES_IN_FOLDER]
    return [Path(path) if path else default for path, default in zip(given, defaults, strict=True)]


def read_weight_file(path: Any) -> Mapping[str, Any]:
    """The state dict in a file, or in the weights file of a folder."""
    if Path(path).is_dir():
        path = Path(path, WEIGHTS_FILE if Path(path, WEIGHTS_FILE).exists() else FILES_IN_FOLDER[0])
    state = read_file(path)
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise InputError(f"{path} holds a {type(state).__name__}, not weights by name. Save a model's state_dict().")
    nested = state.get("state_dict")  # As in Lightning's checkpoints.
    return nested if isinstance(nested, Mapping) else state


def read_position(path: PathLike) -> dict[str, int]:
    """The epoch and step in a file of step parameters. torch4keras' files have no version."""
    stored = read_file(path)
    if isinstance(stored, dict):
        check_format_version(stored.pop("version", STEPS_FORMAT_VERSION), STEPS_FORMAT_VERSION, path)
        if all(isinstance(stored.get(key), int) for key in ("resume_step", "resume_epoch")):
            return stored
    raise InputError(f"{path} holds no resume_step and resume_epoch. Name the file that save_steps_params wrote.")


def read_states(path: Path | None, count: int, kind: str) -> list[State]:
    """The states of `count` optimizers or schedulers; none without a path."""
    if path is None:
        return []
    if not count:
        raise InputError(f"There is no {kind} to load {path} into. Call compile({kind}=...) first.")
    states = as_list(read_file(path))
    if len(states) != count:
        raise InputError(f"{path} holds {len(states)} {kind} states, and compile() was given {count}.")
    for state in states:
        # A scheduler takes any dict as its attributes, so swapped files would otherwise load in silence.
        if not isinstance(state, dict) or ("param_groups" in state) != (kind == "optimizer"):
            raise InputError(f"{path} does not hold the state of a {kind}. Check the order of the paths.")
    return states


def trainable_share(model: nn.Module) -> str:
    """Such as `1,024 of 4,096 parameters (25.00%)`."""
    total = count_parameters(model.parameters())
    trainable = count_parameters(parameter for parameter in model.parameters() if parameter.requires_grad)
    return f"{trainable:,} of {total:,} parameters ({trainable / max(total, 1):.2%})"
