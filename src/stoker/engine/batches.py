"""The forms that a batch may take."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.runtime.errors import InputError
from stoker.runtime.labels import IGNORED


def split_batch(batch: Any) -> tuple[Any, Any]:
    """A batch as inputs and labels. A dict is all inputs, and its labels are looked up in it."""
    if isinstance(batch, tuple | list):
        if len(batch) == 2:
            return batch[0], batch[1]
        if len(batch) == 1:
            return batch[0], None
        raise InputError(
            f"A batch has {len(batch)} parts, but should be (X, y) or a dict. "
            "To give the model several inputs, group them: ((x1, x2), y)."
        )
    return batch, batch.get("labels") if isinstance(batch, Mapping) else None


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
    if isinstance(one_or_many, list | tuple):
        return list(one_or_many)
    return [] if one_or_many is None else [one_or_many]


def rows_of(batch: Any, chosen: slice, rows: int, axis: int = 0) -> Any:
    """Some of a batch's `rows`, which lie along `axis`. Raises ValueError if it holds more than rows and scalars."""
    if isinstance(batch, Tensor | np.ndarray) and batch.ndim:
        if batch.shape[axis : axis + 1] != (rows,):
            raise ValueError("not a batch of rows")
        return batch[(slice(None),) * axis + (chosen,)]
    if isinstance(batch, Mapping):
        return {key: rows_of(item, chosen, rows, axis) for key, item in batch.items()}
    if isinstance(batch, list | tuple):
        if len(batch) == rows and first_tensor(batch) is None:  # Such as the texts or the names of the examples.
            return batch[chosen]
        return _same_kind(batch, [rows_of(item, chosen, rows, axis) for item in batch])
    if not isinstance(batch, Tensor | str | int | float | None):
        raise ValueError("not a batch of rows")
    return batch


def join_batches(first: Any, second: Any) -> Any:
    """The rows of both. Raises ValueError if they differ in form."""
    if isinstance(second, Tensor) and second.ndim:
        if not isinstance(first, Tensor) or first.shape[1:] != second.shape[1:]:
            raise ValueError("not batches of one form")
        return torch.cat([first, second])
    if isinstance(second, Mapping) and isinstance(first, Mapping) and first.keys() == second.keys():
        return {key: join_batches(first[key], item) for key, item in second.items()}
    if isinstance(second, list | tuple) and isinstance(first, list | tuple):
        if first_tensor(second) is None:
            return [*first, *second]
        return _same_kind(second, [join_batches(*pair) for pair in zip(first, second, strict=True)])
    if not isinstance(second, Tensor | str | int | float | None):
        raise ValueError("not batches of one form")
    return second


def _same_kind(sequence: list[Any] | tuple[Any, ...], items: list[Any]) -> Any:
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)
