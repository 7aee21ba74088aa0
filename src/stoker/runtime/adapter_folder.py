"""A folder in PEFT's format: an adapter, which refers to its base model by name and holds no copy of it."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Self

from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import read_json, write_json
from stoker.runtime.hub import local_folder

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER_WEIGHTS = "adapter_model.bin"
BASE_RECORD = "base_model.json"
FORMAT_VERSION = 1

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_NAME = "base_model_name_or_path"


@dataclass(frozen=True)
class BaseRecord:
    """What stoker notes beside an adapter that it trained. PEFT's own folders have no such note."""

    fingerprint: str | None = None
    load_in_4bit: bool = False

    @classmethod
    def load(cls, adapter: Path) -> Self:
        if not (adapter / BASE_RECORD).exists():
            return cls()
        stored = read_json(adapter / BASE_RECORD)
        check_format_version(stored.get("format_version"), FORMAT_VERSION, adapter / BASE_RECORD)
        return cls(stored.get("fingerprint"), bool(stored.get("load_in_4bit")))

    def save(self, adapter: Path) -> None:
        write_json(adapter / BASE_RECORD, {"format_version": FORMAT_VERSION} | asdict(self))


def is_adapter(folder: Path) -> bool:
    """Whether the folder holds an adapter. A whole model beside one wins."""
    return (folder / ADAPTER_CONFIG).is_file() and not _weight_files(folder)


def weights_file(folder: Path) -> Path:
    """Where a folder that stoker writes has its weights, be they a whole model's or an adapter's."""
    return folder / (ADAPTER_WEIGHTS if is_adapter(folder) else "model.safetensors")


def tokenizer_folder(folder: Path) -> Path:
    """The folder itself, unless it is an adapter that was saved without a tokenizer: then its base model's."""
    is_bare = is_adapter(folder) and not any((folder / name).exists() for name in _TOKENIZER_FILES)
    return base_folder(folder) if is_bare else folder


def base_name(adapter: Path) -> str:
    """The Hugging Face name or the path of the model that an adapter was trained on."""
    name = read_json(adapter / ADAPTER_CONFIG).get(_NAME)
    if not name or not isinstance(name, str):
        raise InputError(f'{adapter / ADAPTER_CONFIG} names no base model. Set "{_NAME}" there to its name or folder.')
    return name


def base_folder(adapter: Path) -> Path:
    """The local folder of an adapter's base model, once it is clear that this is still the same model."""
    name = base_name(adapter)
    remedy = f'Put the original back, or set "{_NAME}" in {adapter / ADAPTER_CONFIG} to a folder that holds it.'
    try:
        folder = local_folder(name)
        read_json(folder / "config.json")
    except InputError as error:
        raise InputError(f"{adapter} is an adapter for the base model {name}. {error} {remedy}") from error
    expected = BaseRecord.load(adapter).fingerprint
    if expected and expected != base_fingerprint(folder):
        raise InputError(
            f"The base model {name} has changed since the adapter in {adapter} was trained on it. {remedy}"
        )
    return folder


def base_fingerprint(folder: Path) -> str:
    """Of every byte of a model's weights, and of its configuration."""
    config = read_json(folder / "config.json")
    settings = {name: value for name, value in config.items() if name not in ("transformers_version", "_name_or_path")}
    digests = [_digest(path.resolve(), path.stat().st_size, path.stat().st_ctime_ns) for path in _weight_files(folder)]
    return hashlib.sha256(json.dumps([settings, digests], sort_keys=True).encode()).hexdigest()[:16]


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


@cache
def _digest(path: Path, size: int, changed: int) -> str:
    """The size and the time are there to tell the cache when the file is another."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
