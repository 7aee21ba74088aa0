"""A checkpoint folder: written under a temporary name, checksummed, synced and renamed, so it is whole or absent.

Frozen weights are stored once in a run. Each checkpoint names that file, and holds only what differs from it.
"""

import json
import zlib
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stoker.runtime import console
from stoker.runtime.errors import InputError, TrainingError, check_format_version
from stoker.runtime.files import (
    atomic_file,
    crc_of_file,
    publish_folder,
    read_json,
    remove,
    rename,
    sync,
    temporary_path,
)
from stoker.runtime.run_folder import MANIFEST, RunFolder
from stoker.runtime.weights import WEIGHTS_FILE, frozen_file_of, read_weights, write_weights
from stoker.runtime.world import World

CHECKPOINT_FORMAT = 2
"""Version 2 adds the frozen weights in the run folder. A checkpoint that stands alone is still of version 1."""


class DamagedCheckpointError(InputError):
    """A checkpoint's files are not the ones that were written."""


def write_checkpoint(folder: Path, world: World, fill: Callable[[Path], None], facts: dict[str, Any]) -> None:
    """Have every rank `fill` a temporary folder, then seal it as `folder`. `facts` go in the manifest."""
    temporary = temporary_path(folder)

    def start() -> None:
        remove(temporary)
        temporary.mkdir()

    try:
        world.on_main(start)
        world.together(lambda: fill(temporary))
        world.on_main(lambda: _seal(temporary, folder, facts))
    except OSError as error:
        raise TrainingError(
            f"Could not save {folder}: {error}. Earlier checkpoints are whole. Free some space or mend the "
            "permissions, then run the same command again."
        ) from error
    finally:
        if world.is_main:
            remove(temporary)


def read_manifest(folder: Path) -> dict[str, Any]:
    """A checkpoint's manifest: its step, its files and the facts that it was given."""
    try:
        manifest = read_json(folder / MANIFEST)
    except InputError as error:
        raise _damaged(folder, f"{MANIFEST} is missing or unreadable") from error
    if manifest.pop("crc32", None) != _crc_of_json(manifest):
        raise _damaged(folder, f"{MANIFEST} does not match its checksum")
    check_format_version(manifest.get("format_version"), CHECKPOINT_FORMAT, folder)
    return manifest


def verify_checkpoint(folder: Path) -> dict[str, Any]:
    """Check every file against the manifest, and return that."""
    manifest = read_manifest(folder)
    for name, expected in manifest["files"].items():
        if not (folder / name).is_file():
            raise _damaged(folder, f"{name} is missing")
        if (size := (folder / name).stat().st_size) != expected["bytes"]:
            raise _damaged(folder, f"{name} has {size:,} bytes, not {expected['bytes']:,}")
    with ThreadPoolExecutor() as pool:
        found = pool.map(crc_of_file, [folder / name for name in manifest["files"]])
        for (name, expected), crc in zip(manifest["files"].items(), found, strict=True):
            if crc != expected["crc32"]:
                raise _damaged(folder, f"{name} does not match its checksum")
    return manifest


def newest_valid_checkpoint(run: RunFolder) -> tuple[Path | None, dict[Path, str]]:
    """The checkpoint to continue from, and the damaged ones after it with their faults."""
    damaged: dict[Path, str] = {}
    for checkpoint in reversed(run.checkpoints().values()):
        try:
            verify_checkpoint(checkpoint)
        except DamagedCheckpointError as error:
            damaged[checkpoint] = str(error)
        else:
            return checkpoint, damaged
    return None, damaged


def set_aside_damaged(damaged: Mapping[Path, str]) -> None:
    for checkpoint, fault in damaged.items():
        console.say(f"{fault} It is set aside as {set_aside(checkpoint, 'damaged').name}.")


def set_aside(checkpoint: Path, reason: str) -> Path:
    """Rename a checkpoint so that no run continues from it. It is never deleted."""
    name = f"{reason}-{checkpoint.name}"
    taken = len(list(checkpoint.parent.glob(f"{name}*")))
    return rename(checkpoint, checkpoint.with_name(f"{name}.{taken}" if taken else name))


def _seal(temporary: Path, folder: Path, facts: dict[str, Any]) -> None:
    paths = sorted(path for path in temporary.rglob("*") if path.is_file())
    with ThreadPoolExecutor(8) as pool:  # The checksums are taken while the disk is busy.
        synced = pool.map(sync, paths)
        crcs = pool.map(crc_of_file, paths)
        files = {
            path.relative_to(temporary).as_posix(): {"bytes": path.stat().st_size, "crc32": crc}
            for path, crc, _ in zip(paths, crcs, synced, strict=True)
        }
    if frozen := frozen_file_of(temporary / WEIGHTS_FILE):
        files[f"../{frozen.name}"] = {"bytes": frozen.stat().st_size, "crc32": crc_in_name(frozen)}
    manifest = {"format_version": CHECKPOINT_FORMAT if frozen else 1, **facts, "files": files}
    text = json.dumps(manifest | {"crc32": _crc_of_json(manifest)}, indent=1)
    (temporary / MANIFEST).write_text(text, encoding="utf-8")
    publish_folder(temporary, folder)


def _crc_of_json(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _damaged(folder: Path, reason: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{folder} is damaged: {reason}.")


LEAST_FROZEN_SHARE = 0.1
"""Below this, a checkpoint that stands alone is worth more than the room."""


def write_beside_frozen(weights: Mapping[str, Tensor], path: Path, *, run: RunFolder, frozen: Collection[str]) -> None:
    """Write a checkpoint's weights. Those that have changed since they were stored go in too, frozen or not."""
    fixed = {name: weights[name] for name in frozen if name in weights}
    if _size(fixed) <= LEAST_FROZEN_SHARE * _size(weights):
        write_weights(weights, path)
        return
    file = _valid_frozen_file(run) or _store_frozen(fixed, run)
    stored = read_weights(file)
    own = {name: weight for name, weight in weights.items() if not _are_equal(weight, stored.get(name))}
    write_weights(own, path, frozen_file=file.name)


def crc_in_name(file: Path) -> int:
    return int(file.stem.removeprefix("frozen-"), 16)


def _valid_frozen_file(run: RunFolder) -> Path | None:
    checkpoints = run.checkpoints()
    file = frozen_file_of(checkpoints[max(checkpoints)] / WEIGHTS_FILE) if checkpoints else None
    return file if file and file.is_file() and crc_of_file(file) == crc_in_name(file) else None


def _store_frozen(weights: Mapping[str, Tensor], run: RunFolder) -> Path:
    """The file is named for its checksum, so it never replaces another that a checkpoint still needs."""
    unnamed = run.path / ".frozen.safetensors"
    with atomic_file(unnamed) as temporary:
        write_weights(weights, temporary)
    return rename(unnamed, run.path / f"frozen-{crc_of_file(unnamed):08x}.safetensors")


def _are_equal(weight: Tensor, stored: Tensor | None) -> bool:
    return stored is not None and stored.dtype == weight.dtype and torch.equal(weight.cpu(), stored)


def _size(weights: Mapping[str, Tensor]) -> int:
    return sum(each.nbytes for each in weights.values() if getattr(each, "layout", None) == torch.strided)
