"""Refuses what `compile` and `fit` cannot work with, and says what to write instead."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, MultiStepLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader

from stoker.backends.base import Backend, needs_closure
from stoker.backends.sharded import ShardedBackend
from stoker.engine.batches import as_list
from stoker.engine.counting import is_stock_loss
from stoker.runtime import console
from stoker.runtime.errors import InputError

_LOADER = "DataLoader(TensorDataset(torch.as_tensor(X), torch.as_tensor(y)), batch_size=32{})"
_HALF_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_FEWEST_UPDATES_TO_TELL = 4
_VANISHED = 1e-6
"""No one means the rate to end below this share of its start."""


def check_whole_number(name: str, value: Any) -> None:
    if not hasattr(value, "__index__") or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise InputError(f"{name} cannot be {value!r}. Choose from: {', '.join(map(repr, choices))}.")


def check_optimizers(optimizer: Any, scheduler: Any, clip_grad_norm: float | None) -> None:
    for each in as_list(optimizer):
        if not hasattr(each, "param_groups"):
            raise InputError(f"optimizer must be an optimizer, such as AdamW(model.parameters()), not {each!r}.")
    for each in as_list(scheduler):
        if isinstance(each, ReduceLROnPlateau):
            raise InputError("torch's ReduceLROnPlateau needs a score. Use stoker's callback of that name instead.")
        if not hasattr(each, "step"):
            raise InputError(f"scheduler must have a step method, as get_scheduler's result has, not be {each!r}.")
    if clip_grad_norm is not None and not clip_grad_norm >= 0:
        raise InputError(
            f"clip_grad_norm must be a positive number, or None or 0 for no clipping, not {clip_grad_norm}."
        )


def check_schedules(scheduler: Any, epochs: int, total_steps: int | None) -> None:
    """Warn of torch's schedulers where their numbers seem to be epochs, as they are in most other loops."""
    if not total_steps or total_steps < _FEWEST_UPDATES_TO_TELL * epochs:
        return
    for each in as_list(scheduler):
        if _counts_epochs(each, epochs, total_steps):
            console.warn(
                f"{type(each).__name__} seems to count epochs, but schedulers step once per update. "
                f"Give its lengths in updates, of which an epoch has {total_steps // epochs:,}."
            )


def _counts_epochs(scheduler: Any, epochs: int, total_steps: int) -> bool:
    match scheduler:
        case StepLR() | ExponentialLR():
            period = getattr(scheduler, "step_size", 1)
            return period <= epochs and scheduler.gamma < _VANISHED ** (period / total_steps)
        case MultiStepLR():
            return 0 < max(scheduler.milestones, default=0) <= epochs
        case CosineAnnealingLR():
            return scheduler.T_max <= epochs
    return False


def check_backend(backend: Backend, optimizer: Any, mixed_precision: bool | str, *, takes_turns: bool) -> None:
    """Refuse the optimizers that go over a batch more than once, where the back end cannot."""
    searching = [type(each).__name__ for each in as_list(optimizer) if needs_closure(each)]
    if isinstance(backend, ShardedBackend) and (takes_turns or searching):
        what = searching[0] if searching else "A dict of optimizers"
        raise InputError(f'{what} does not work with FSDP or DeepSpeed. Use backend="ddp".')
    if searching and mixed_precision == "fp16":
        raise InputError(f"{searching[0]} cannot work with fp16's scaled loss. Use bf16, or no mixed_precision.")


def check_weight_format(backend: Backend) -> None:
    """Updates of weights in half precision are lost to rounding, unless the optimizer keeps a copy in fp32."""
    for optimizer in backend.optimizers:
        if not type(optimizer).__module__.startswith(("torch.optim", "stoker")):
            continue  # Other libraries' optimizers may make up for it.
        for group in optimizer.param_groups:
            dtypes = (weight.dtype for weight in group["params"] if weight.requires_grad)
            if not (name := next((_HALF_FORMATS[dtype] for dtype in dtypes if dtype in _HALF_FORMATS), None)):
                continue
            remedy = f'Load the model in fp32, or call model.float(), and compile with mixed_precision="{name}".'
            if name == "fp16" and 0 < torch.tensor(group.get("eps", 1.0)).max() < 2**-25 and not group.get("fused"):
                raise InputError(
                    f"The weights to train are in fp16, where the eps of {type(optimizer).__name__} rounds to 0 and "
                    f"its updates are not finite. {remedy}"
                )
            console.warn(f"the weights to train are in {name}, where small updates are rounded away. {remedy}")
            return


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


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and bool(getattr(value, "shape", None))


def _are_inputs_and_labels(pair: Any, needs_labels: bool) -> bool:
    """Two tensors of one kind could also be two batches, for a loss that needs no labels."""
    X, y = pair
    if not (_is_array(X) and _is_array(y) and len(X) == len(y)):
        return False
    return needs_labels or not isinstance(X, Tensor) or X.ndim != y.ndim or X.dtype != y.dtype
