"""A model folder, with an adapter merged in, its weights in a chosen number format, and a model card."""

import shutil
from pathlib import Path

import torch
from torch import Tensor

from stoker.exporting.card import model_card
from stoker.exporting.checking import compare
from stoker.exporting.destination import new_folder
from stoker.generation.context_settings import ContextSettings
from stoker.model_kind import ModelKind
from stoker.models.language import merge_adapter, read_state
from stoker.run.model_folder import copy_model
from stoker.runtime.adapter_folder import is_adapter
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json, remove, write_json
from stoker.runtime.run_folder import CONFIG, is_checkpoint
from stoker.runtime.weights import WEIGHTS_FILE, write_weights

_CARD = "README.md"
_DESCRIPTIONS = ("config.json", "tokenizer.json", "chat.json", "keywords.json")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export_folder(model: ModelKind, path: Path, dtype: str | None) -> float | None:
    """Write the model, and return how far the copy's logits are from its own.

    Of a model that stoker has no way to run, such as a `Trainer`'s, the weights are only read again.
    """
    stored = model.stored
    with new_folder(path) as temporary:
        for file in stored.glob("*.json"):
            if file.name.endswith(_DESCRIPTIONS):
                read_json(file)  # Running the model does not read them all.
        expected = model.probe()
        whole = stored if expected is None else model.folder
        if expected is None and not is_checkpoint(stored):
            read_state(stored)  # So that the message about a damaged file names the user's own.
        (merge_adapter if is_adapter(whole) else copy_model)(whole, temporary)
        if (context_settings := ContextSettings.load(stored)).block_size:
            context_settings.save(temporary)  # 0.1.0 kept it in the run alone.
        if dtype:
            _convert(temporary, dtype)
        exported = type(model)(temporary, model.settings)
        _write_card(stored, exported, path.resolve().name)
        for file in temporary.glob("*.safetensors"):
            shutil.copymode(temporary / _CARD, file)  # safetensors makes files that a server's user could not read.
        if expected is None or (found := exported.probe()) is None:
            read_state(temporary)
            return None
        return compare(found, expected, dtype or "fp32")


def _convert(folder: Path, dtype: str) -> None:
    state = read_state(folder)
    # Tied weights stay one tensor, which is stored once.
    distinct = {id(tensor): tensor for tensor in state.values()}
    converted = {key: _rounded(tensor, dtype) for key, tensor in distinct.items()}
    state = {name: converted[id(tensor)] for name, tensor in state.items()}
    for pattern in ("model*.safetensors", "pytorch_model*.bin", "*.index.json"):
        for file in list(folder.glob(pattern)):
            remove(file)
    write_weights(state, folder / WEIGHTS_FILE)
    # transformers loads a model in the format that its config.json names.
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    if keys := config.keys() & {"dtype", "torch_dtype"}:
        write_json(folder / CONFIG, config | dict.fromkeys(keys, str(_DTYPES[dtype]).removeprefix("torch.")))


def _rounded(value: Tensor, dtype: str) -> Tensor:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return value
    rounded = value.to(_DTYPES[dtype] if value.is_floating_point() else value.dtype, copy=True)
    if (rounded.isinf() & value.isfinite()).any():
        raise InputError(f"The model has weights that are too large for {dtype}. Use --dtype bf16 or fp32.")
    return rounded


def _write_card(stored: Path, exported: ModelKind, title: str) -> None:
    """A model that has a card, as an earlier export has, keeps it."""
    temporary = exported.stored
    if (stored / _CARD).is_file() and not is_adapter(stored):
        (temporary / _CARD).write_bytes((stored / _CARD).read_bytes())
    else:
        (temporary / _CARD).write_text(model_card(title, exported, stored), encoding="utf-8", errors="replace")
