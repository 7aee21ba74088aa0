"""`stoker export`: picks the format by the target's name, writes a model folder, and checks what any format wrote."""

import shlex
import shutil
from pathlib import Path

import torch
from torch import Tensor

from stoker.exporting.card import CARD, model_card
from stoker.exporting.destination import new_folder
from stoker.generation.context_settings import ContextSettings
from stoker.model_kind import ModelKind
from stoker.models.language import merge_adapter, precision_for_export, read_state
from stoker.run.model_folder import MODEL_FILES, copy_model, matching
from stoker.runtime import console
from stoker.runtime.adapter_folder import is_adapter
from stoker.runtime.device import Precision
from stoker.runtime.errors import InputError, StokerError
from stoker.runtime.files import read_json, remove, write_json
from stoker.runtime.run_folder import CONFIG, is_checkpoint
from stoker.runtime.weights import WEIGHTS_FILE, write_weights


def export_model(model: ModelKind) -> Path:
    settings = model.settings
    target = Path(settings.folder).expanduser()
    suffix = "" if target.is_dir() else target.suffix.lower()
    if settings.quantize and suffix != ".gguf":
        raise InputError("--quantize is for GGUF. Leave it out, or export to a name that ends in .gguf.")
    is_file = suffix in (".gguf", ".onnx")
    difference = model.export_file(target) if is_file else _export_folder(model, target, settings.dtype)

    size = sum(file.stat().st_size for file in ([target] if is_file else target.rglob("*")) if file.is_file())
    console.say(f"Wrote the model in {settings.model} to {target} ({console.byte_size(size)}).")
    if difference is not None:
        console.say(f"Loaded again, its outputs differ from the model's by {difference:.2%}, which is rounding.")
    if suffix == ".gguf":
        file = shlex.quote(str(target))
        console.say(f"For llama.cpp: llama-server -m {file}, or llama-completion -m {file} -p TEXT")
        if (modelfile := target.with_suffix(".Modelfile")).exists():
            console.say(f"For Ollama: ollama create NAME -f {shlex.quote(str(modelfile))}")
    return target


# Rounding stays well below these; weights in the wrong place give differences near 1.
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.2}
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _export_folder(model: ModelKind, path: Path, dtype: Precision | None) -> float | None:
    """Write the model, and return how far the copy's logits are from its own.

    Of a model that stoker has no way to run, such as a `Trainer`'s, the weights are only read again.
    """
    stored = model.stored
    patterns = (*MODEL_FILES, *model.own_files)
    with new_folder(path) as temporary:
        for file in matching(stored, MODEL_FILES):
            if file.suffix == ".json":
                read_json(file)  # Running the model does not read them all.
        expected = model.probe()
        whole = stored if expected is None else model.folder
        if expected is None and not is_checkpoint(stored):
            read_state(stored)  # So that the message about a damaged file names the user's own.
        if is_adapter(whole):
            precision = precision_for_export(whole, dtype)
            dtype = dtype or precision
            merge_adapter(whole, temporary, precision)
            for file in set(temporary.iterdir()).difference(matching(temporary, patterns)):
                remove(file)
        else:
            copy_model(whole, temporary, patterns)
            model.finish_export(temporary)
        if (context_settings := ContextSettings.load(stored)).block_size:
            context_settings.save(temporary)  # It may have come from the run around the folder.
        _convert(temporary, dtype)
        _drop_source_paths(temporary)
        exported = type(model)(temporary, model.settings)
        card = model_card(path.resolve().name, exported, stored)
        (temporary / CARD).write_text(card, encoding="utf-8", errors="replace")
        for file in temporary.rglob("*.safetensors"):
            shutil.copymode(temporary / CARD, file)  # safetensors makes files that a server's user could not read.
        if expected is None or (found := exported.probe()) is None:
            read_state(temporary)
            return None
        return compare(found, expected, dtype or "fp32")


def _convert(folder: Path, dtype: str | None) -> None:
    """Check the weights, and store them in `dtype` if one is given."""
    state = read_state(folder)
    # Tied weights stay one tensor, which is stored once.
    distinct = {id(tensor): name for name, tensor in state.items()}
    converted = {key: _rounded(name, state[name], dtype) for key, name in distinct.items()}
    if dtype is None:
        return
    state = {name: converted[id(tensor)] for name, tensor in state.items()}
    for pattern in ("model*.safetensors", "pytorch_model*.bin", "*.index.json"):
        for file in list(folder.glob(pattern)):
            remove(file)
    write_weights(state, folder / WEIGHTS_FILE)
    # transformers loads a model in the format that its config.json names.
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    if keys := config.keys() & {"dtype", "torch_dtype"}:
        write_json(folder / CONFIG, config | dict.fromkeys(keys, str(_DTYPES[dtype]).removeprefix("torch.")))


def _rounded(name: str, value: Tensor, dtype: str | None) -> Tensor:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return value
    if not value.is_floating_point():
        return value
    rounded = value.to(_DTYPES[dtype]) if dtype else value
    for weights, stored in zip(value.flatten().split(2**22), rounded.flatten().split(2**22), strict=True):
        is_mask = weights.float().isneginf()  # A module may keep its attention mask among its buffers.
        check_weights(
            name, weights.float().masked_fill(is_mask, 0), stored.float().masked_fill(is_mask, 0), dtype or ""
        )
    return rounded


def _drop_source_paths(folder: Path) -> None:
    """transformers notes the files that a model and its tokenizer were loaded from."""
    for path in folder.glob("*config.json"):
        config = read_json(path)
        sources = {key for key in config if key.endswith(("name_or_path", "_file")) and isinstance(config[key], str)}
        if sources:
            write_json(path, {key: value for key, value in config.items() if key not in sources})


def check_weights(name: str, weights: Tensor, stored: Tensor, number_format: str) -> None:
    """Refuse weights that are not finite, or that no longer are once `stored` in the export's format."""
    if not weights.isfinite().all():
        raise InputError(
            f"The weights {name} are not finite, so the model was not exported. Try an earlier checkpoint."
        )
    if not stored.isfinite().all():
        raise InputError(f"The weights {name} are too large for {number_format}. Use --dtype bf16 or fp32.")


def compare(found: Tensor, expected: Tensor, number_format: str) -> float:
    """How far an export's logits are from the model's, relative to their size. It raises unless that is rounding."""
    if not expected.isfinite().all():
        raise InputError("The model's scores are not finite, so it was not exported. Try an earlier checkpoint.")
    # The logits of a model that has hardly been trained are near zero, and no measure of anything.
    size = expected.square().mean().sqrt().clamp(min=0.1)
    difference = float((found - expected).square().mean().sqrt() / size)
    if not difference <= _TOLERANCES[number_format]:
        remedy = "Export a model folder instead." if number_format == "fp32" else "Try a wider number format."
        raise StokerError(
            f"The export failed its check, and was removed: in {number_format} its outputs differ from the model's "
            f"by {difference:.1%}. {remedy}"
        )
    return difference
