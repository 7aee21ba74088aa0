"""`stoker export`: a checkpoint's model, without its training state."""

from dataclasses import dataclass
from pathlib import Path

from stoker.jobs.options import Settings, argument
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_folder, read_json


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    """Write any checkpoint, sharded or not, as a model folder."""

    model: str = argument("", "MODEL", "A checkpoint, a run folder (its best model) or a model folder.")
    folder: str = argument("", "DIR", "The model folder to write. It must be new or empty.")


def run(settings: ExportSettings) -> None:
    from stoker.jobs.model_source import copy_model, stored_model

    source = stored_model(settings.model)
    target = Path(settings.folder).expanduser()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already holds something, which export would replace. Choose a new or empty folder.")
    _refuse_damage(source)
    with atomic_folder(target) as draft:
        copy_model(source, draft)
        if not any(path.suffix in (".safetensors", ".bin") for path in draft.iterdir()):
            raise InputError(f"{source} holds no weights. Give a checkpoint, a run or a model folder.")
    console.say(f"Wrote the model in {source} to {target}.")


def _refuse_damage(source: Path) -> None:
    """Only a checkpoint has checksums. Any other folder's files must at least be whole, or the copy would not load."""
    from safetensors import SafetensorError, safe_open

    for path in source.glob("*.json"):
        if path.name.endswith(("config.json", "tokenizer.json")):
            read_json(path)
    for path in source.glob("model*.safetensors"):
        try:
            safe_open(path, framework="pt")
        except SafetensorError as error:
            raise InputError(f"Cannot read the weights in {path}: {error}. Check that the file is whole.") from error
