"""`stoker export`: a checkpoint's model, without its training state."""

from pathlib import Path

from stoker.jobs.export_settings import ExportSettings
from stoker.jobs.model_source import copy_model, stored_model
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_folder


def run(settings: ExportSettings) -> None:
    source, target = stored_model(settings.model), Path(settings.folder).expanduser()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already holds something, which export would replace. Choose a new or empty folder.")
    with atomic_folder(target) as draft:
        copy_model(source, draft)
        if not any(path.suffix in (".safetensors", ".bin") for path in draft.iterdir()):
            raise InputError(f"{source} holds no weights. Give a checkpoint, a run or a model folder.")
    console.say(f"Wrote the model in {source} to {target}.")
