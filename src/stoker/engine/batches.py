"""The forms that a batch or an output may take, and how to cut and join them."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.runtime.errors import InputError
from stoker.runtime.labels import IGNORED

Path = tuple[Any, ...]

SEQUENCES = (tuple, list)
"""For checks in every step, where building `tuple | list` anew would show."""
LABEL_KEYS = ("labels", "label", "targets", "target", "y")


def split_batch(batch: Any) -> tuple[Any, Any]:
    """A batch as inputs and labels. A dict is all inputs, and its labels are looked up in it."""
    if isinstance(batch, SEQUENCES):
        if len(batch) == 2:
            return batch[0], batch[1]
        if not batch:
            raise InputError("A batch is empty, but should be (X, y) or a dict.")
        return batch[0], tuple(batch[1:]) or None
    return batch, batch.get(label_key(batch)) if isinstance(batch, Mapping) else None


def label_key(batch: Mapping[Any, Any]) -> str | None:
    return next((key for key in LABEL_KEYS if key in batch), None)


def first_tensor(value: Any) -> Tensor | None:
    """The first tensor with a batch dimension in a nest of lists and dicts."""
    if isinstance(value, Tensor):
        return value if value.ndim else None
    if isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            if (found := first_tensor(item)) is not None:
                return found
    return None


def count_examples(X: Any, y: Any) -> int:
    """How many examples a batch holds: the length of its labels, or else of its inputs."""
    for part in (y, X):
        if (tensor := first_tensor(part)) is not None:
            return tensor.shape[0]
    return len(y) if isinstance(y, list | np.ndarray) else 1


def count_labels(labels: Tensor, ignored: int = IGNORED) -> int:
    """How many labels are targets. Batches are counted on the host, so this waits for no device."""
    return int(np.count_nonzero((labels.numpy() if labels.is_cpu else labels.cpu().numpy()) != ignored))


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def fingerprint(value: Any) -> str:
    """A hash of the tensors, arrays, numbers and text in a batch."""
    digest = hashlib.blake2b(digest_size=16)
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            dense = item.detach().cpu().to_dense().reshape(-1).clone(memory_format=torch.contiguous_format)
            digest.update(dense.view(torch.uint8).numpy().tobytes())
        elif isinstance(item, np.ndarray) and item.dtype != object:
            digest.update(item.tobytes())
        elif isinstance(item, Mapping | tuple | list):
            pending.extend(item.values() if isinstance(item, Mapping) else item)
        elif isinstance(item, str | bytes | int | float | np.generic):
            digest.update(repr(item).encode())
    return digest.hexdigest()


def as_list(one_or_many: Any) -> list[Any]:
    if isinstance(one_or_many, SEQUENCES):
        return list(one_or_many)
    return [] if one_or_many is None else [one_or_many]


def parts_of(value: Any) -> dict[Any, Any] | None:
    """What a dataclass, dict, list or tuple holds, by key. None for anything else."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def rebuilt(like: Any, parts: dict[Any, Any]) -> Any:
    """The opposite of `parts_of`."""
    kind: Any = type(like)
    if dataclasses.is_dataclass(like):
        return kind(**parts)
    if isinstance(like, Mapping):
        return parts
    return kind(*parts.values()) if hasattr(like, "_fields") else kind(parts.values())


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `function` of each tensor. Objects that are not plain data, such as a cache, become None."""
    if isinstance(value, Tensor):
        return function(value)
    if (parts := parts_of(value)) is not None:
        return rebuilt(value, {key: map_tensors(function, part) for key, part in parts.items()})
    return value if isinstance(value, str | int | float) or hasattr(value, "__array__") else None


def tensors_in(value: Any, path: Path = ()) -> dict[Path, Tensor]:
    """Each tensor in a nest, under the keys that lead to it."""
    if isinstance(value, Tensor):
        return {path: value}
    parts = parts_of(value) or {}
    return {place: found for key, part in parts.items() for place, found in tensors_in(part, (*path, key)).items()}


def has_one_item_for_each_row(items: list[Any], rows: int) -> bool:
    """As a detector's boxes or a decoder's texts, and unlike a list of heads that each cover all rows."""
    tensors = [first_tensor(item) for item in items]
    covers_all = rows > 1 and all(tensor is not None and len(tensor) == rows for tensor in tensors)
    return len(items) == rows and not (covers_all and isinstance(items[0], Tensor))


def count_rows(batch: Any, axis: int = 0) -> int:
    """The size of a batch along `axis`, going by its inputs. 0 if they have no such axis."""
    X, y = split_batch(batch)
    tensor = first_tensor((X, y))
    if tensor is None:
        return 0 if axis else count_examples(X, y)
    return tensor.shape[axis] if tensor.ndim > axis else 0


def rows_of(batch: Any, chosen: slice, axis: int = 0) -> Any:
    """Some of a batch's rows, which lie along `axis`. Raises ValueError if it holds more than rows and scalars."""
    rows = count_rows(batch, axis)

    def select(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray) and value.ndim:
            if value.shape[axis : axis + 1] != (rows,):
                raise ValueError("not a batch of rows")
            if isinstance(value, Tensor) and chosen.step:  # torch takes no negative step.
                return value.index_select(axis, torch.tensor(range(rows)[chosen], device=value.device))
            return value[(slice(None),) * axis + (chosen,)]
        if value is not batch and _is_list_of_examples(value) and len(value) == rows:
            return value[chosen]
        if (parts := parts_of(value)) is not None:
            return rebuilt(value, {key: select(part) for key, part in parts.items()})
        if not isinstance(value, Tensor | str | int | float | None):
            raise ValueError("not a batch of rows")
        return value

    return select(batch)


def join_batches(first: Any, second: Any, axis: int = 0) -> Any:
    """The rows of both. Raises ValueError if they differ in form."""
    if isinstance(second, Tensor) and second.ndim:
        try:
            return torch.cat([first, second], axis)
        except (RuntimeError, TypeError, IndexError) as error:
            raise ValueError("not batches of one form") from error
    if _is_list_of_examples(first) and _is_list_of_examples(second):
        return [*first, *second]
    if (parts := parts_of(second)) is not None and parts.keys() == (others := parts_of(first) or {}).keys():
        return rebuilt(second, {key: join_batches(others[key], part, axis) for key, part in parts.items()})
    if not isinstance(second, Tensor | str | int | float | None):
        raise ValueError("not batches of one form")
    return second


def _is_list_of_examples(value: Any) -> bool:
    """Such as the texts, the lengths or the annotations of the examples."""
    if not isinstance(value, list | tuple):
        return False
    return first_tensor(value) is None or (isinstance(value, list) and all(isinstance(item, dict) for item in value))
