"""A folder in PEFT's format: an adapter, which refers to its base model by name and holds no copy of it."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Self

from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import PathLike, read_json, write_json
from stoker.runtime.hub import cached_snapshots, local_folder, name_and_commit
from stoker.runtime.run_folder import RunFolder

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER_WEIGHTS = "adapter_model.bin"
BASE_RECORD = "base_model.json"
BASE_VARIABLE = "STOKER_BASE_MODEL"
FORMAT_VERSION = 2

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_NAME = "base_model_name_or_path"


@dataclass(frozen=True)
class BaseRecord:
    """What stoker notes beside an adapter that it trained. PEFT's own folders have no such note."""

    fingerprint: str | None = None
    load_in_4bit: bool = False
    double_quant: bool = True
    """Whether the scales of the 4-bit weights are quantised too. Version 1 has no such key, and they were not."""

    @classmethod
    def load(cls, adapter: Path) -> Self:
        if not (adapter / BASE_RECORD).exists():
            return cls()
        stored = read_json(adapter / BASE_RECORD)
        check_format_version(stored.get("format_version"), FORMAT_VERSION, adapter / BASE_RECORD)
        in_4bit = bool(stored.get("load_in_4bit"))
        return cls(stored.get("fingerprint"), in_4bit, bool(stored.get("double_quant", not in_4bit)))

    def save(self, adapter: Path) -> None:
        write_json(adapter / BASE_RECORD, {"format_version": FORMAT_VERSION} | asdict(self))


def is_adapter(folder: Path) -> bool:
    """Whether the folder holds an adapter. A whole model beside one wins."""
    return (folder / ADAPTER_CONFIG).is_file() and not whole_weight_files(folder)


def weights_file(folder: Path) -> Path:
    """Where a folder that stoker writes has its weights, be they a whole model's or an adapter's."""
    return folder / (ADAPTER_WEIGHTS if is_adapter(folder) else "model.safetensors")


def whole_model_folder(folder: Path) -> Path:
    """The folder itself, or for an adapter that of its base model."""
    return base_folder(folder) if is_adapter(folder) else folder


def tokenizer_folder(folder: Path) -> Path:
    """The folder itself, unless it is an adapter that was saved without a tokenizer: then its base model's."""
    return folder if any((folder / name).exists() for name in _TOKENIZER_FILES) else whole_model_folder(folder)


def base_reference(base: Path, adapter: Path) -> dict[str, str | None]:
    """The entries of adapter_config.json that name a base. They travel, so they say as little as will find it again.

    A download gets its Hugging Face name and commit. A folder gets its path from the working directory, which is how
    PEFT reads it, if the adapter lies there too: stoker then finds it from anywhere, by looking above the adapter.
    """
    if download := name_and_commit(base):
        return {_NAME: download[0], "revision": download[1]}
    here, path = Path.cwd(), base.absolute()
    is_near = len(here.parts) > 1 and path.parts[:2] == here.parts[:2]
    if is_near and adapter.resolve().is_relative_to(here):
        # Without the dot, a folder that is missing would be looked up on the Hub.
        return {_NAME: f"./{Path(os.path.relpath(path, here)).as_posix()}", "revision": None}
    return {_NAME: str(path), "revision": None}


def base_folder(adapter: Path, moved_to: Path | None = None) -> Path:
    """The local folder of the very model that an adapter was trained on. `moved_to` is one more place to look."""
    config = read_json(adapter / ADAPTER_CONFIG)
    name, expected = config.get(_NAME), BaseRecord.load(adapter).fingerprint
    elsewhere = os.environ.get(BASE_VARIABLE)
    if expected:
        for folder in _places(adapter, [moved_to, elsewhere]):
            if has_fingerprint(folder, expected):
                return folder
    remedy = f"If it is elsewhere, set {BASE_VARIABLE} to its folder; to resume, give it to `stoker finetune --model`."
    try:
        if not name or not isinstance(name, str):
            raise InputError(f"Its {ADAPTER_CONFIG} does not say where that is.")
        folder = local_folder(name, revision=config.get("revision"))
        read_json(folder / "config.json")
    except InputError as error:
        if elsewhere and not expected:
            return local_folder(elsewhere)  # PEFT's own folders record nothing to check it against.
        cause = f"{BASE_VARIABLE}={elsewhere} is not that model." if elsewhere else error
        raise InputError(f"{adapter} is an adapter for the base model {name}. {cause} {remedy}") from error
    if expected and expected != base_fingerprint(folder):
        raise InputError(
            f"The base model {name} has changed since the adapter in {adapter} was trained on it, and only the "
            f"original will do. {remedy}"
        )
    return folder


def _places(adapter: Path, others: Sequence[PathLike | None]) -> Iterator[Path]:
    """Where a base may be found without a download, the likeliest first."""
    yield from _named_places(adapter)
    yield from (Path(other).expanduser() for other in others if other)
    if RunFolder(adapter.parent).exists():
        # A run that was resumed with a moved base has its new place in the later checkpoints only.
        for config in sorted(adapter.parent.glob(f"*/{ADAPTER_CONFIG}")):
            with suppress(InputError):
                yield from _named_places(config.parent)


def _named_places(adapter: Path) -> Iterator[Path]:
    config = read_json(adapter / ADAPTER_CONFIG)
    name = str(config.get(_NAME))
    yield Path(name).expanduser()
    if name.startswith("./"):
        yield from (folder / name for folder in adapter.resolve().parents)
    yield from sorted(cached_snapshots(name), key=lambda snapshot: snapshot.name != config.get("revision"))


def has_fingerprint(folder: Path, fingerprint: str | None) -> bool:
    """Whether the folder holds the model of which this fingerprint was taken."""
    return (folder / "config.json").is_file() and base_fingerprint(folder) == fingerprint


def base_fingerprint(folder: Path) -> str:
    """Of every byte of a model's weights, and of its configuration."""
    config = read_json(folder / "config.json")
    settings = {name: value for name, value in config.items() if name not in ("transformers_version", "_name_or_path")}
    digests = [
        _digest(path.resolve(), path.stat().st_size, path.stat().st_ctime_ns) for path in whole_weight_files(folder)
    ]
    return hashlib.sha256(json.dumps([settings, digests], sort_keys=True).encode()).hexdigest()[:16]


def whole_weight_files(folder: Path) -> list[Path]:
    """The files of a whole model's weights."""
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


@cache
def _digest(path: Path, size: int, changed: int) -> str:
    """The size and the time are there to tell the cache when the file is another."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
