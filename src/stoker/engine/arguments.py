"""Refuses what `compile` and `fit` cannot work with, and says what to write instead."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset, default_collate

from stoker.data.loader import SeekableLoader
from stoker.engine.counting import is_stock_loss
from stoker.runtime.errors import InputError

_LOADER = "DataLoader(TensorDataset(torch.as_tensor(X), torch.as_tensor(y)), batch_size=32{})"


def check_whole_number(name: str, value: Any) -> None:
    if not hasattr(value, "__index__") or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise InputError(f"{name} cannot be {value!r}. Choose from: {', '.join(map(repr, choices))}.")


def check_loader(name: str, loader: Any, criterion: Any, labels: Any = None) -> None:
    """Refuse arrays where batches belong. `labels` is what followed `loader` in the call."""
    needs_labels = is_stock_loss(criterion)
    has_labels = _is_array(labels) or isinstance(labels, list)
    is_table = _is_array(loader) and not isinstance(loader, Tensor) and loader.ndim == 2
    is_pair = isinstance(loader, tuple | list) and len(loader) == 2 and _are_inputs_and_labels(loader, needs_labels)
    if is_pair or is_table or has_labels:
        line = _LOADER.format(", shuffle=True" if name == "fit" else "")
        raise InputError(f"{name} takes a loader of batches, not arrays. Write {line}.")
    if isinstance(labels, DataLoader):
        raise InputError("fit's second argument is steps_per_epoch. Give a second loader as validation_data=.")


def named_loaders(validation_data: Any, criterion: Any) -> dict[str, Any]:
    """Each loader of `validation_data` under the prefix of its scores."""
    if isinstance(validation_data, list | tuple) and any(_is_loader(each, criterion) for each in validation_data):
        raise InputError('Several loaders as validation_data need names. Pass a dict, as in {"a": first, "b": second}.')
    if not isinstance(validation_data, Mapping):
        check_loader("validation_data", validation_data, criterion)
        return {"": validation_data}
    for name, loader in validation_data.items():
        if not (name and isinstance(name, str)) or _is_array(loader):
            raise InputError(
                f'A dict as validation_data maps names to loaders, as in {{"news": loader}}, and {name!r} does not. '
                "If the dict is one batch, put it in a list."
            )
        check_loader(f"validation_data[{name!r}]", loader, criterion)
    if not validation_data:
        raise InputError("validation_data is an empty dict. Give it a loader, or leave it out.")
    return {f"{name}_": loader for name, loader in validation_data.items()}


def first_batch_at_hand(loader: Any) -> Any:
    """A batch or a row that shows the loader's form, where reading one can have no effects. Otherwise None."""
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, TensorDataset) and loader.collate_fn is default_collate and len(dataset):
        return dataset[0]
    return loader[0] if isinstance(loader, list | tuple) and loader else None


def _is_loader(value: Any, criterion: Any) -> bool:
    """As opposed to a batch. Two pairs could also be ((x1, x2), (y1, y2)), but not for one of torch's losses."""
    if isinstance(value, DataLoader | SeekableLoader | Iterator):
        return True
    is_of_batches = isinstance(value, list) and all(isinstance(item, tuple | list | Mapping) for item in value)
    return is_of_batches and (len(value) > 2 or is_stock_loss(criterion))


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and bool(getattr(value, "shape", None))


def _are_inputs_and_labels(pair: Any, needs_labels: bool) -> bool:
    """Two tensors of one kind could also be two batches, for a loss that needs no labels."""
    X, y = pair
    if not (_is_array(X) and _is_array(y) and len(X) == len(y)):
        return False
    return needs_labels or not isinstance(X, Tensor) or X.ndim != y.ndim or X.dtype != y.dtype
