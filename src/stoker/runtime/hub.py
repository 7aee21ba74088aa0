"""Turns a folder or a Hugging Face name into a local folder."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike

DESCRIPTION_FILES = ("*.json", "*.txt", "*.model", "*.jinja")
WEIGHT_FILES = ("model*.safetensors", "adapter_model.safetensors")

NO_DOWNLOADED_CODE = {"trust_remote_code": False, "use_kernels": False}
"""For `from_pretrained`. On a GPU, transformers would swap in kernels from the Hub, which none of our checks saw."""

# sentence-transformers keeps its modules in numbered subfolders. Others hold copies in other formats.
_SUBFOLDERS = ["[!0-9]*/*"]
_MODULE_WEIGHTS = ("[0-9]_Dense/model.safetensors", "[0-9]_Dense/pytorch_model.bin")
_HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")
_SHORT_NAMES = {name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")} | {
    "distilgpt2": "distilbert/distilgpt2"
}


def local_folder(name_or_folder: PathLike, *, weights: bool = True, revision: str | None = None) -> Path:
    """The folder itself, or the cached download of a Hub name: configuration, tokenizer and, if asked, weights."""
    name, path = str(name_or_folder), Path(name_or_folder).expanduser()
    if path.is_dir():
        return path
    if path.exists() and path.suffix.lower() in (".gguf", ".onnx"):
        raise InputError(f"{name} is an export for other programs. Give the run or the model folder that it came from.")
    if path.exists():
        raise InputError(f"{name} is a file. Give the folder that holds it, or a Hugging Face name.")
    if not _HUB_NAME.fullmatch(name):
        raise InputError(f"There is no folder {name}. Check the path, or give a Hugging Face name such as gpt2.")
    name = _SHORT_NAMES.get(name, name)
    folder = _download(name, DESCRIPTION_FILES + (WEIGHT_FILES + _MODULE_WEIGHTS if weights else ()), revision)
    if weights and not any(folder.glob("*.safetensors")):
        folder = _download(name, ("pytorch_model*.bin", "adapter_model.bin"), revision)  # Read with weights_only=True.
    return folder


def downloaded_name(name: str) -> str | None:
    """The full Hugging Face name, if a model was downloaded under `name`. A relative path can look like one."""
    is_cached = any((snapshot / "config.json").exists() for snapshot in cached_snapshots(name))
    return _SHORT_NAMES.get(name, name) if is_cached else None


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Within, transformers shows no progress bars and logs only errors. Afterwards it is as the caller had it."""
    from transformers.utils.logging import EmptyTqdm, set_tqdm_hook

    # As PEFT imports it, bitsandbytes advises to trust remote code that nothing here needs.
    levels = {
        logger: logger.level for logger in map(logging.getLogger, ("transformers", "bitsandbytes.backends.cpu.ops"))
    }
    hook = set_tqdm_hook(lambda factory, args, options: EmptyTqdm(*args, **options))
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
        set_tqdm_hook(hook)


def cached_snapshots(name: str) -> list[Path]:
    """The folder of each commit of a Hugging Face model that has been downloaded."""
    if not _HUB_NAME.fullmatch(name):
        return []
    return sorted(_cache().glob(f"models--{_SHORT_NAMES.get(name, name).replace('/', '--')}/snapshots/*"))


def name_and_commit(folder: Path) -> tuple[str, str] | None:
    """What a folder is a download of, if it is one of `cached_snapshots`."""
    folder = folder.resolve()
    if not folder.match("models--*/snapshots/*") or folder.parents[2] != _cache().resolve():
        return None
    return folder.parents[1].name.removeprefix("models--").replace("--", "/"), folder.name


def _cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _download(name: str, patterns: Sequence[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import tqdm

    class DelayedBar(tqdm):
        """A model that is in the cache shows no bar."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 3})

    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=list(patterns),
                ignore_patterns=_SUBFOLDERS,
                tqdm_class=DelayedBar,
            )
        )
    except GatedRepoError as error:
        raise InputError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, "
            "then log in with `hf auth login`, or set HF_TOKEN."
        ) from error
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise InputError(
            f"{name} is not a folder here, and it could not be downloaded from Hugging Face ({cause}). "
            "Check the name and the network, log in if it is private, or give the path of a local model folder."
        ) from error
