"""Frozen weights are stored once in a run. Each checkpoint's weights name that file, and hold only what differs."""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from stoker.runtime.files import atomic_file, crc_of_file, rename
from stoker.runtime.run_folder import RunFolder
from stoker.runtime.weights import WEIGHTS_FILE, frozen_file_of, read_weights, write_weights

LEAST_FROZEN_SHARE = 0.1
"""Below this, a checkpoint that stands alone is worth more than the room."""


def write_beside_frozen(weights: Mapping[str, Tensor], path: Path, *, run: RunFolder, frozen: Collection[str]) -> None:
    """Write a checkpoint's weights. Those that have changed since they were stored go in too, frozen or not."""
    fixed = {name: weights[name] for name in frozen if name in weights}
    if _size(fixed) <= LEAST_FROZEN_SHARE * _size(weights):
        write_weights(weights, path)
        return
    file = _sound_file(run) or _store(fixed, run)
    stored = read_weights(file)
    own = {name: weight for name, weight in weights.items() if not _are_equal(weight, stored.get(name))}
    write_weights(own, path, frozen_file=file.name)


def crc_in_name(file: Path) -> int:
    return int(file.stem.removeprefix("frozen-"), 16)


def _sound_file(run: RunFolder) -> Path | None:
    checkpoints = run.checkpoints()
    file = frozen_file_of(checkpoints[max(checkpoints)] / WEIGHTS_FILE) if checkpoints else None
    return file if file and file.is_file() and crc_of_file(file) == crc_in_name(file) else None


def _store(weights: Mapping[str, Tensor], run: RunFolder) -> Path:
    """The file is named for its checksum, so it never replaces another that a checkpoint still needs."""
    unnamed = run.path / ".frozen.safetensors"
    with atomic_file(unnamed) as temporary:
        write_weights(weights, temporary)
    return rename(unnamed, run.path / f"frozen-{crc_of_file(unnamed):08x}.safetensors")


def _are_equal(weight: Tensor, stored: Tensor | None) -> bool:
    return stored is not None and stored.dtype == weight.dtype and torch.equal(weight.cpu(), stored)


def _size(weights: Mapping[str, Tensor]) -> int:
    return sum(each.nbytes for each in weights.values() if getattr(each, "layout", None) == torch.strided)
