"""Nested state in torch's file format, limited to what loads without running code."""

import pickle
from collections import Counter, deque
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from stoker.runtime.errors import InputError

_KIND = "__stoker_kind__"
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


def state_key(holder: object) -> str:
    """The name that state is stored under: the `state_key` in the body of its class, or else the class's name.

    stoker's own classes spell theirs out, so that renaming one loses no run its state.
    """
    return vars(type(holder)).get("state_key", type(holder).__name__)


def write_state(state: Any, path: Path) -> None:
    """Save `state`. What could not be loaded again is refused now, not at the resume that needs it."""
    packed = _pack(state, path.name)
    try:
        torch.save(packed, path)
    except RuntimeError as error:  # torch's writer reports a failed write in its own words.
        raise OSError(f"{path} could not be written; the disk may be full ({error})") from error


def read_state(path: Path) -> Any:
    try:
        return _unpack(torch.load(path, map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise InputError(f"{path} is damaged, or holds more than tensors and plain data: it is not loaded.") from error


def _pack(value: Any, place: str) -> Any:
    if type(value) in _PLAIN or isinstance(value, torch.Tensor | Counter):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {_KIND: "array", "items": torch.from_numpy(value.copy())}
    if isinstance(value, PurePath):
        return {_KIND: "path", "items": str(value)}
    if isinstance(value, Mapping):
        return {_pack(key, place): _pack(item, f"{place}[{key!r}]") for key, item in value.items()}
    for kind in (list, tuple, set, deque):
        if isinstance(value, kind):
            items = [item if type(item) in _PLAIN else _pack(item, place) for item in value]
            return {_KIND: "deque", "items": items, "limit": value.maxlen} if isinstance(value, deque) else kind(items)
    raise InputError(
        f"Cannot checkpoint the {type(value).__name__} in {place}: loading it would have to run code. "
        "Have state_dict() return tensors, arrays, numbers, text, lists and dicts."
    )


def _unpack(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unpack, value))
    if type(value) is not dict:
        return value
    match value.get(_KIND):
        case "array":
            return value["items"].numpy()
        case "path":
            return Path(value["items"])
        case "deque":
            return deque(_unpack(value["items"]), value["limit"])
    return {key: _unpack(item) for key, item in value.items()}
