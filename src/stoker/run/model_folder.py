"""Finds the model folder behind a MODEL argument."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from stoker.backends.base import checkpoint_weights
from stoker.run.checkpoint import verify_checkpoint
from stoker.runtime.adapter_folder import is_adapter, weights_file
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike, lasting_scratch_folder
from stoker.runtime.hub import DESCRIPTION_FILES, WEIGHT_FILES, local_folder
from stoker.runtime.run_folder import CONFIG, MANIFEST, RunFolder, is_checkpoint
from stoker.runtime.weights import write_weights

MODEL_FILES = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.j*"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("chat.json", "framing.json", "keywords.json", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"),
)
"""The files that make up a model. Whatever else lies in its folder is the user's, and is not exported."""


def model_folder(model: PathLike) -> Path:
    """A local model folder for a run (its best model), a checkpoint, a model folder or a Hugging Face name."""
    folder = stored_model(model)
    if is_checkpoint(folder) and not weights_file(folder).exists():
        whole = lasting_scratch_folder()
        copy_model(folder, whole, (*DESCRIPTION_FILES, *WEIGHT_FILES))
        folder = whole
    if not (folder / CONFIG).is_file() and not is_adapter(folder):
        if RunFolder(folder.parent).exists() and RunFolder(folder.parent).config()["job"] == "fit":
            raise InputError(f"{folder} has the weights of a Trainer's own module. Load them with its load_weights.")
        raise InputError(f"{folder} has no {CONFIG}, so it is not a model. Give a run, a checkpoint or a model folder.")
    return folder


def stored_model(model: PathLike) -> Path:
    """The folder that holds MODEL's weights, which may be sharded. A checkpoint is verified."""
    path = Path(model).expanduser()
    if not path.exists() and path.parent != Path() and RunFolder(path.parent).exists():
        raise InputError(
            f"The run {path.parent} has no {path.name} yet. Continue it, or name the run for its latest model."
        )
    folder = local_folder(model)
    if RunFolder(folder).exists():
        RunFolder(folder).config()
        folder = RunFolder(folder).best_model()
    if is_checkpoint(folder):
        verify_checkpoint(folder)
    return folder


def copy_model(source: Path, target: Path, patterns: Iterable[str]) -> None:
    """Fill `target` with the model's files that match. A checkpoint's shards are joined."""
    if is_checkpoint(source) and not weights_file(source).exists():
        write_weights(checkpoint_weights(source), target / weights_file(source).name)
    for path in matching(source, patterns):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file() and path.name != MANIFEST]
