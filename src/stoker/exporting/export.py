"""`stoker export`: picks the format by the target's name, and says what was written."""

import shlex
from pathlib import Path

from stoker.exporting.folder import export_folder
from stoker.model_kind import ModelKind
from stoker.runtime import console
from stoker.runtime.errors import InputError


def export_model(model: ModelKind) -> Path:
    settings = model.settings
    target = Path(settings.folder).expanduser()
    suffix = "" if target.is_dir() else target.suffix.lower()
    if settings.quantize and suffix != ".gguf":
        raise InputError("--quantize is for GGUF. Leave it out, or export to a name that ends in .gguf.")
    is_file = suffix in (".gguf", ".onnx")
    difference = model.export_file(target) if is_file else export_folder(model, target, settings.dtype)

    size = sum(file.stat().st_size for file in ([target] if is_file else target.iterdir()))
    console.say(f"Wrote the model in {settings.model} to {target} ({console.byte_size(size)}).")
    if difference is not None:
        console.say(f"Loaded again, its logits differ from the model's by {difference:.2%}, which is rounding.")
    if suffix == ".gguf":
        console.say(f"For llama.cpp: llama-server -m {shlex.quote(str(target))}")
        console.say(f"For Ollama: ollama create NAME -f {shlex.quote(str(target.with_suffix('.Modelfile')))}")
    return target
