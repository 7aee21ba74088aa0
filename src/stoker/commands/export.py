"""`stoker export`: a model in the form in which it is served."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stoker.options import Settings, argument, option
from stoker.runtime import console
from stoker.runtime.errors import InputError, require


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    """Write a model as a folder for transformers, as GGUF for llama.cpp and Ollama, or as ONNX. Adapters are merged."""

    model: str = argument("", "MODEL", "A run folder (its best model), checkpoint, model folder or Hugging Face name.")
    folder: str = argument("", "TARGET", "A new or empty folder, a new FILE.gguf, or for a classifier a new FILE.onnx.")
    dtype: Literal["fp32", "bf16", "fp16"] | None = option(
        None, "Number format of the weights. If unset, a folder keeps the model's and GGUF is fp32."
    )
    quantize: Literal["q8_0"] | None = option(None, "For GGUF: 8 bits a weight, about a quarter of the size in fp32.")


def run(settings: ExportSettings) -> None:
    target = Path(settings.folder).expanduser()
    suffix = "" if target.is_dir() else target.suffix.lower()
    if settings.quantize and suffix != ".gguf":
        raise InputError("--quantize is for GGUF. Leave it out, or export to a name that ends in .gguf.")
    {".gguf": _to_gguf, ".onnx": _to_onnx}.get(suffix, _to_folder)(settings, target)


def _to_folder(settings: ExportSettings, target: Path) -> None:
    from stoker.exporting.folder import export_folder
    from stoker.run.model_folder import stored_model

    source = stored_model(settings.model)
    _report(settings.model, target, export_folder(source, target, settings.dtype))


def _to_gguf(settings: ExportSettings, target: Path) -> None:
    require("gguf", "gguf")
    from stoker.exporting.gguf.file import export_gguf, modelfile_beside
    from stoker.models.kinds import kind_of
    from stoker.run.model_folder import model_folder

    source = model_folder(settings.model)
    if kind_of(source) == "classifier":
        raise InputError(f"{settings.model} is an image classifier, which llama.cpp does not run. Export a FILE.onnx.")
    _report(settings.model, target, export_gguf(source, target, settings.dtype, settings.quantize))
    console.say(f"For llama.cpp: llama-server -m {shlex.quote(str(target))}")
    console.say(f"For Ollama: ollama create NAME -f {shlex.quote(str(modelfile_beside(target)))}")


def _to_onnx(settings: ExportSettings, target: Path) -> None:
    if settings.dtype not in (None, "fp32"):
        raise InputError("ONNX files are written in fp32. Leave out --dtype, or export a model folder.")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime would report the check to its makers.
    require("onnxruntime", "onnx")
    require("onnxscript", "onnx")
    from stoker.exporting.onnx import export_onnx
    from stoker.models.kinds import kind_of
    from stoker.run.model_folder import model_folder

    source = model_folder(settings.model)
    if kind_of(source) == "language":
        raise InputError(f"{settings.model} is a language model, and ONNX is for classifiers. Export a FILE.gguf.")
    _report(settings.model, target, export_onnx(source, target))


def _report(source: str, target: Path, difference: float | None) -> None:
    size = sum(file.stat().st_size for file in (target.iterdir() if target.is_dir() else [target]))
    console.say(f"Wrote the model in {source} to {target} ({console.byte_size(size)}).")
    if difference is not None:
        console.say(f"Loaded again, its logits differ from the model's by {difference:.2%}, which is rounding.")
