"""Finds the model folder behind a MODEL argument."""

import shutil
from pathlib import Path

from stoker.backends.base import checkpoint_weights
from stoker.run.checkpoint import verify_checkpoint
from stoker.runtime.adapter_folder import is_adapter, weights_file
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike, lasting_scratch_folder
from stoker.runtime.hub import DESCRIPTION_FILES, WEIGHT_FILES, local_folder
from stoker.runtime.run_folder import CONFIG, MANIFEST, RunFolder, is_checkpoint
from stoker.runtime.weights import write_weights


def model_folder(model: PathLike) -> Path:
    """A local model folder for a run (its best model), a checkpoint, a model folder or a Hugging Face name."""
    folder = stored_model(model)
    if is_checkpoint(folder) and not weights_file(folder).exists():
        whole = lasting_scratch_folder()
        copy_model(folder, whole)
        folder = whole
    if not (folder / CONFIG).is_file() and not is_adapter(folder):
        if RunFolder(folder.parent).exists() and RunFolder(folder.parent).config()["job"] == "fit":
            raise InputError(f"{folder} has the weights of a Trainer's own module. Load them with its load_weights.")
        raise InputError(f"{folder} has no {CONFIG}, so it is not a model. Give a run, a checkpoint or a model folder.")
    return folder


def stored_model(model: PathLike) -> Path:
    """The folder that holds MODEL's weights, which may be sharded. A checkpoint is verified."""
    folder = local_folder(model)
    if RunFolder(folder).exists():
        RunFolder(folder).config()
        folder = RunFolder(folder).best_model()
    if is_checkpoint(folder):
        verify_checkpoint(folder)
    return folder


def copy_model(source: Path, target: Path) -> None:
    """Fill `target` with the model in `source`, leaving out a checkpoint's training state."""
    if is_checkpoint(source) and not weights_file(source).exists():
        write_weights(checkpoint_weights(source), target / weights_file(source).name)
    for pattern in (*DESCRIPTION_FILES, *WEIGHT_FILES, "pytorch_model*.bin"):
        for path in source.glob(pattern):
            if path.name != MANIFEST:
                shutil.copyfile(path, target / path.name)
