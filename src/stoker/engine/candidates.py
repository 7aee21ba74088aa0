"""What a loss could be a mean over: the counts that a batch offers, ranked by what the loss was seen to divide by."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.engine.batches import Path, is_integer
from stoker.engine.counting import EXAMPLES, CountRule, rule_of_classes
from stoker.engine.trial import LossWatch

Field = Callable[[Any], Tensor]

NEAR = 3
"""The rank of a rule if the loss was seen to divide by a multiple of its count."""
UNSEEN = 5
"""The rank of a rule whose count the loss was not seen to divide by."""

_OPPOSITES = {"eq": "ne", "ne": "eq", "gt": "le", "le": "gt", "lt": "ge", "ge": "lt"}
_SYMBOLS = {"eq": "==", "ne": "!=", "gt": ">", "le": "<=", "lt": "<", "ge": ">="}


def candidate_rules(batch: Any, watch: LossWatch) -> Iterator[CountRule]:
    """Each is worked out from a batch alone, without the model."""
    yield EXAMPLES
    fields = list(_fields(batch))[::-1]  # Labels come last in a batch, and are the likeliest.
    for path, tensor in fields:
        name, field = "batch" + "".join(f"[{key!r}]" for key in path), partial(_look_up, path)
        yield from _rules_of_values(name, field, tensor, watch)
        if tensor.ndim == 2:  # A language model has no prediction for the first position.
            yield from _rules_of_values(f"{name}[:, 1:]", partial(_shifted, field), tensor[:, 1:], watch, len(tensor))
        if tensor.ndim == 1 and is_integer(tensor):
            yield _rule_of_sum(f"{name} - 1", field, lambda lengths: lengths - 1)
        if len(tensor) != EXAMPLES.count(batch):
            yield CountRule(f"the rows of {name}", partial(_size, field, slice(1)))
        if tensor.ndim > 1:
            yield CountRule(f"the columns of {name}", partial(_size, field, slice(1, 2)), needs_evidence=True)


def rank(rule: CountRule, batch: Any, watch: LossWatch) -> tuple[int, float]:
    """Lower is likelier."""
    if rule.is_sum:
        return UNSEEN - 1, 0
    count = count_of(rule, batch)

    def is_among(divisors: Sequence[float | None]) -> bool:
        return any(each is not None and math.isclose(each, count, rel_tol=1e-5, abs_tol=1e-3) for each in divisors)

    divisors = [mean.divisor for mean in watch.means]
    if is_among([mean.divisor for mean in watch.means if mean.function]):
        return 0, 0
    if is_among(divisors):
        return 1, 0
    if is_among(list(watch.other_divisors)):
        return 2, 0
    if count > 0 and any(divisor and divisor % count == 0 for divisor in divisors):  # As with several channels.
        return NEAR, -count
    return UNSEEN, 0


def count_of(rule: CountRule, batch: Any) -> float:
    """NaN if the rule, found on another batch, does not fit this one."""
    try:
        return rule.count(batch)
    except (RuntimeError, LookupError, TypeError, ValueError):
        return math.nan


def _rules_of_values(name: str, field: Field, tensor: Tensor, watch: LossWatch, cut: int = 0) -> Iterator[CountRule]:
    """A model may pad shifted labels again, by the `cut` elements that they lost, before it compares them."""
    if tensor.dtype in (torch.int64, torch.uint8, torch.int32):
        for ignored in dict.fromkeys(watch.ignored):
            yield _rule_of_mask(f"{name} != {ignored}", partial(_compare, field, "ne", ignored))
        ignorable = [*watch.ignored, *(value for _, value, _ in watch.conditions if type(value) is int)] or [-100]
        for number, weights in enumerate(watch.class_weights[:4], start=1):
            for ignored in list(dict.fromkeys(ignorable))[:4]:
                description = f"the class weights ({number}) of {name} != {ignored}"
                yield replace(rule_of_classes(field, ignored, weights), description=description, needs_evidence=True)
    conditions = [(kind, value) for kind, value, size in watch.conditions if size - cut <= tensor.numel() <= 2 * size]
    is_mask = bool(((tensor == 0) | (tensor == 1)).all())
    for kind, value in dict.fromkeys([*conditions, *([("ne", 0)] if is_mask else [])]):
        if kind == "finite":
            yield _rule_of_mask(f"{name} is finite", lambda batch: field(batch).isfinite())
            continue
        for way in (kind, _OPPOSITES[kind]):
            mask = partial(_compare, field, way, value)
            yield _rule_of_mask(f"{name} {_SYMBOLS[way]} {value}", mask)
            if tensor.ndim > 1:
                yield CountRule(f"the rows with any {name} {_SYMBOLS[way]} {value}", partial(_rows_with, mask))
    if tensor.dtype != torch.bool and not tensor.is_complex():  # Lengths, or weights.
        yield _rule_of_sum(name, field, lambda values: values)
        yield _rule_of_sum(f"|{name}|", field, torch.abs)
    for axes in range(tensor.ndim, 1, -1):
        yield CountRule(f"the elements in {axes} axes of {name}", partial(_size, field, slice(axes)))


def _rule_of_sum(name: str, field: Field, change: Callable[[Tensor], Tensor]) -> CountRule:
    return CountRule(
        f"the sum of {name}", lambda batch: float(change(field(batch)).sum(dtype=torch.float64)), needs_evidence=True
    )


def _rule_of_mask(condition: str, mask: Field) -> CountRule:
    return CountRule(
        f"the places where {condition}", lambda batch: int(np.count_nonzero(mask(batch).numpy())), mask=mask
    )


def _fields(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """The tensors and lists of numbers in a batch. `...` in a path stands for every item of a list."""
    if isinstance(value, Tensor):
        if value.ndim and value.layout == torch.strided:
            yield path, value.cpu()
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _fields(item, (*path, key))
    elif isinstance(value, list | tuple) and value:
        if all(type(item) in (int, float) for item in value):
            yield path, torch.tensor(value)
        elif isinstance(value, list) and path and all(isinstance(item, Mapping) for item in value):
            for inner, _ in _fields(value[0]):
                if all(item.keys() == value[0].keys() for item in value):
                    yield (*path, ..., *inner), _look_up((..., *inner), value)
        else:
            for index, item in enumerate(value):
                yield from _fields(item, (*path, index))


def _look_up(path: Path, value: Any) -> Tensor:
    for place, key in enumerate(path):
        if key is ...:
            items = [_look_up(path[place + 1 :], item) for item in value]
            return torch.cat(items if len({item.shape[1:] for item in items}) == 1 else [*map(torch.flatten, items)])
        value = value[key]
    return value.cpu() if isinstance(value, Tensor) else torch.tensor(value)


def _shifted(field: Field, batch: Any) -> Tensor:
    return field(batch)[:, 1:]


def _compare(field: Field, kind: str, value: float, batch: Any) -> Tensor:
    return torch.from_numpy(getattr(operator, kind)(_as_array(field(batch)), value))


def _as_array(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def _rows_with(mask: Field, batch: Any) -> int:
    return int(mask(batch).flatten(1).numpy().any(1).sum())


def _size(field: Field, axes: slice, batch: Any) -> int:
    return math.prod(field(batch).shape[axes])
