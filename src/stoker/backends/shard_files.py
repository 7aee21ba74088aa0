"""A checkpoint in shards: each rank writes its own, and any number of ranks reads them.

The tensors go through torch.distributed.checkpoint as safetensors, since its default format would load a pickle.
An index holds everything else, with a reference in the place of each sharded tensor.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stoker.optim.shards import local
from stoker.runtime.errors import check_format_version
from stoker.runtime.state_files import read_state, write_state
from stoker.runtime.world import World

SHARDS, INDEX, SHARDS_FORMAT = "shards", "index.pt", 1

_KEY = "__stoker_shards__"
_FILES_PER_RANK = 8  # The writer holds two more copies of whatever goes into one file.


def is_sharded(folder: Path) -> bool:
    """Whether this checkpoint was written by `write_shards`."""
    return (folder / SHARDS / INDEX).is_file()


def write_shards(folder: Path, world: World, weights: Mapping[str, Any], optimizers: Sequence[Any]) -> None:
    """Write a model's and its optimizers' state dicts, in which tensors may be sharded. Every rank calls this."""
    from torch.distributed import checkpoint

    sharded: dict[str, Tensor] = {}
    references: dict[int, dict[str, Any]] = {}

    def refer(value: Any, place: str) -> Any:
        if not isinstance(value, Tensor):
            return value
        if local(value) is value:
            return value.detach()
        if id(value) not in references:  # A tied weight is written once.
            sharded[place] = value.detach()
            references[id(value)] = {_KEY: place, "shape": value.shape, "dtype": value.dtype}
        return references[id(value)]

    index = {"format_version": SHARDS_FORMAT, **_mapped({"weights": weights, "optimizers": optimizers}, refer)}
    files = {place: 1 + number * _FILES_PER_RANK // len(sharded) for number, place in enumerate(sharded)}
    writer = checkpoint.HuggingFaceStorageWriter(str(folder / SHARDS), files or None, save_distributed=True)
    try:
        checkpoint.save(sharded, storage_writer=writer, process_group=world.group)
    except checkpoint.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"rank {rank} could not write its shards ({cause})") from error
    world.on_main(lambda: write_state(index, folder / SHARDS / INDEX))


def read_weight_shards(folder: Path, into: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """The weights, each whole on the CPU, unless `into` has a sharded tensor to fill under its name."""
    return _read(folder, "weights", lambda place, shape: (into or {}).get(place))


def read_optimizer_shards(folder: Path, parameters: Sequence[Sequence[Tensor]] = ()) -> list[dict[str, Any]]:
    """The optimizers' states: whole, or sharded as each optimizer's `parameters` are."""

    def like_its_parameter(place: str, shape: torch.Size) -> Tensor | None:
        optimizer, _, number, *_ = place.split("/")
        parameter = parameters[int(optimizer)][int(number)] if parameters else None
        return torch.empty_like(parameter) if parameter is not None and parameter.shape == shape else None

    return _read(folder, "optimizers", like_its_parameter)


def _read(folder: Path, part: str, target_for: Callable[[str, torch.Size], Tensor | None]) -> Any:
    from torch.distributed import checkpoint

    index = read_state(folder / SHARDS / INDEX)
    check_format_version(index.get("format_version"), SHARDS_FORMAT, folder / SHARDS)
    targets: dict[str, Tensor] = {}

    def allocate(value: Any, place: str) -> Any:
        if not _is_reference(value):
            return value
        if value[_KEY] not in targets:
            target = target_for(place, value["shape"])
            targets[value[_KEY]] = torch.empty(value["shape"], dtype=value["dtype"]) if target is None else target
        return targets[value[_KEY]]

    state = _mapped(index[part], allocate)
    if targets:
        with warnings.catch_warnings(action="ignore"):  # It warns that one process is reading, which is meant.
            reader = checkpoint.HuggingFaceStorageReader(str(folder / SHARDS))
            checkpoint.load(targets, storage_reader=reader, no_dist=True)
    return state


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and _KEY in value


def _mapped(value: Any, change: Callable[[Any, str], Any], *path: object) -> Any:
    """A nest of dicts and lists, with `change(leaf, "its/place")` for each leaf."""
    if isinstance(value, Mapping) and not _is_reference(value):
        return {key: _mapped(item, change, *path, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change, *path, number) for number, item in enumerate(value)]
    return change(value, "/".join(map(str, path)))
