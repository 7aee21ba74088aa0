"""State dicts as safetensors files, which hold a tied weight only once."""

import io
import json
import pickle
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike

WEIGHTS_FILE = "model.safetensors"
_OTHERS = "__sparse_and_extra_state__"
"""What safetensors has no form for, in torch's format, as one tensor of bytes."""


def write_weights(state: Mapping[str, torch.Tensor], path: PathLike, *, frozen_file: str | None = None) -> None:
    """Write each tensor under its first name, as transformers does, and note its other names in the header.

    `frozen_file` names the file, one folder up, that holds the rest of the model.
    """
    tensors: dict[str, torch.Tensor] = {}
    first_names: dict[object, str] = {}
    ties: dict[str, str] = {}
    storages: set[object] = set()
    others = {name: value for name, value in state.items() if getattr(value, "layout", None) != torch.strided}
    if others:
        torch.save(others, packed := io.BytesIO())
        tensors[_OTHERS] = torch.frombuffer(bytearray(packed.getvalue()), dtype=torch.uint8)
    for name, tensor in state.items():
        if name in others:
            continue
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        view = (storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        if tensor.numel() and view in first_names:
            ties[name] = first_names[view]
            continue
        first_names[view] = name
        # safetensors refuses different views of one storage.
        tensors[name] = (tensor.clone() if storage in storages else tensor).detach().contiguous()
        storages.add(storage)
    notes = {"format": "pt", "ties": ties and json.dumps(ties), "frozen": frozen_file}
    try:
        save_file(tensors, path, metadata={name: note for name, note in notes.items() if note})
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from error


def read_weights(path: PathLike) -> dict[str, torch.Tensor]:
    """Read a safetensors file onto the CPU, with the tied names and the frozen weights that its header notes."""
    # On Windows a mapped file can be neither replaced nor deleted, for as long as a model lives on its tensors.
    backend = "pread" if sys.platform == "win32" else "mmap"
    try:
        with safe_open(Path(path), framework="pt", backend=backend) as file:
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            ties = json.loads((file.metadata() or {}).get("ties", "{}"))
        if _OTHERS in state:
            state |= torch.load(io.BytesIO(state.pop(_OTHERS).numpy().tobytes()), "cpu", weights_only=True)
        state |= {name: state[first] for name, first in ties.items()}
    except (OSError, SafetensorError, ValueError, KeyError, pickle.UnpicklingError) as error:
        raise InputError(f"Cannot read the weights in {path}: {error}. Check that the file is whole.") from error
    if (frozen := frozen_file_of(path)) is None:
        return state
    if not frozen.is_file():
        raise InputError(f"{path} lacks the frozen weights, which are in its run folder's {frozen.name}. Put it back.")
    return read_weights(frozen) | state


def read_weights_or_bin(path: Path) -> dict[str, torch.Tensor]:
    """Read a model folder's weights from safetensors, or from the `.bin` of older models, which runs no code."""
    if path.suffix != ".bin":
        return read_weights(path)
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # Unpickling fails in many ways.
        raise InputError(f"{path} is damaged or holds more than weights. Save the model as safetensors.") from error


def frozen_file_of(path: PathLike) -> Path | None:
    """The file in the run folder that holds the rest of a checkpoint's weights, if they name one."""
    try:
        with safe_open(Path(path), framework="pt") as file:
            name = (file.metadata() or {}).get("frozen", "")
    except (OSError, SafetensorError):
        return None
    return Path(path).resolve().parent.parent / name if re.fullmatch(r"frozen-[0-9a-f]{8}\.safetensors", name) else None


def count_parameters(parameters: Iterable[nn.Parameter]) -> int:
    """How many numbers the parameters hold, also when DeepSpeed has split them up or a lazy layer has none yet."""
    return sum(getattr(each, "ds_numel", None) or each.numel() for each in parameters if not nn.parameter.is_lazy(each))
