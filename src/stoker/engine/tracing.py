"""Watches one forward pass for what the loss works out from the batch alone: its masks, targets and divisors.

Each can be worked out again for any other batch, on the host and without the model. They are only candidates for what
the loss is a mean over. `self_check.py` tests them.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial, reduce
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from stoker.engine.batches import is_integer
from stoker.engine.counting import CLASS_LOSSES, ELEMENT_LOSSES, EXAMPLES, CountRule, rule_of_classes

MOST_OPERATIONS = 16
"""Masks and counts take a few operations. A longer chain is the model at work on its inputs."""

DIVISOR = "the number that the loss divides by"
RANDOM_DRAWS = {"rand", "rand_like", "randn", "randn_like", "normal", "normal_", "uniform_", "randint", "randint_like"}
_RESHAPING = {"view", "reshape"}
_DIVIDING = {"div", "div_", "__truediv__", "__itruediv__", "true_divide"}
_CLAMPING = {"clamp", "clamp_min", "clip", "max", "maximum"}
_MOVING = {"to", "cuda", "type_as"}


class Recipe(NamedTuple):
    """How a tensor follows from a batch."""

    of: Callable[[Any], Tensor]
    operations: int = 0
    path: tuple[Any, ...] | None = None
    """Where the batch holds it, if it is one of the batch's own."""


class Tracer(TorchFunctionMode):
    """While entered, follows every tensor that is made from `batch` and constants alone."""

    def __init__(self, batch: Any) -> None:
        super().__init__()
        self.means: list[CountRule] = []
        """What each mean was taken over, or each sum divided by, in the order in which they were seen."""
        self.other_rules: list[CountRule] = []
        """What else the loss could be a mean over."""
        self.losses: list[Any] = []
        """torch's own losses that were called."""
        self.masks: list[Callable[[Any], Tensor]] = []
        """Each may be what picks the positions that count."""
        self.target_masks: list[Callable[[Any], Tensor]] = []
        """The positions that a cross-entropy did count."""
        self.picks: list[tuple[Tensor, Tensor]] = []
        """For each scoring of classes, the class predicted and the label beside it, at the positions that count."""
        self.counts_by_output = False
        """Whether a mean was over what the model's own output had picked, which no batch can tell beforehand."""
        self._batch = batch
        self._choices = _Choices()
        self._inputs = dict(_tensors_by_path(batch))
        self._largest = max((tensor.numel() for tensor in self._inputs.values()), default=0)
        # A tensor that the model has made maps to None. One that is not in here is a constant.
        self._recipes = WeakIdKeyDictionary()
        self._noted = WeakIdKeyDictionary()
        for path, tensor in self._inputs.items():
            self._recipes[tensor] = Recipe(partial(_look_up, path), path=path)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name in _MOVING:
            tensors = tensors[:1]  # Another tensor only lends its type.
        from_batch = [tensor for tensor in tensors if self._recipes.get(tensor)]
        from_model = name in RANDOM_DRAWS or name == "arange" or any(map(self._is_from_model, tensors))
        result = func(*args, **kwargs)
        made = args[0] if name == "__setitem__" else result
        self.counts_by_output |= self._choices.follow(name, tensors, result)
        if from_model:
            with suppress(TypeError, RuntimeError, LookupError):  # An odd call costs only its own candidates.
                self._note_use(func, args, kwargs, from_batch, result)
        elif from_batch and name in ("item", "__int__", "__float__"):
            self.other_rules.append(self._rule_of_number(args[0]))
        elif from_batch and name in _CLAMPING and from_batch[0].ndim == 0:
            self.other_rules.append(self._rule_of_number(from_batch[0]))  # A count that is kept from being 0.
        if from_model or from_batch:
            recipe = None if from_model else self._recipe(func, args, kwargs, made, from_batch)
            for leaf in tree_leaves(made):
                if isinstance(leaf, Tensor) and (name.endswith("_") or leaf not in self._recipes):
                    self._recipes[leaf] = recipe
        return result

    def _is_from_model(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or (tensor in self._recipes and self._recipes[tensor] is None)

    def _recipe(self, func: Any, args: Any, kwargs: Any, made: Any, from_batch: list[Tensor]) -> Recipe | None:
        operations = 1 + sum(self._recipes[tensor].operations for tensor in from_batch)
        if not isinstance(made, Tensor) or made.numel() > 2 * self._largest or operations > MOST_OPERATIONS:
            return None
        if func.__name__ in _MOVING:
            func, args, kwargs = Tensor.to, (args[0], made.dtype), {}
        args = tuple(map(self._as_whole_list, args))
        arguments = tree_map_only(Tensor, lambda tensor: _Argument(self._recipes.get(tensor), tensor), (args, kwargs))
        return Recipe(partial(_replay, func, arguments), operations)

    def _as_whole_list(self, argument: Any) -> Any:
        """A list with one tensor of each of the batch's items stands for all items, however many a batch has."""
        if not (isinstance(argument, list | tuple) and argument and all(isinstance(each, Tensor) for each in argument)):
            return argument
        paths = [getattr(self._recipes.get(tensor), "path", None) or () for tensor in argument]
        for place in range(len(paths[0])):
            before, after = paths[0][:place], paths[0][place + 1 :]
            items = reduce(getitem, before, self._batch)
            if paths == [(*before, index, *after) for index in range(len(items))]:
                return _Argument(Recipe(partial(_look_up_all, before, after)), argument[0])
        return argument

    def _note_use(self, func: Any, args: Any, kwargs: Any, from_batch: list[Tensor], result: Any) -> None:
        """Look at an operation in which the model's tensors take part."""
        is_one_number = isinstance(result, Tensor) and result.ndim == 0
        if func in CLASS_LOSSES.values():
            self.losses.append(func)
            call = inspect.signature(func).bind(*args, **kwargs)
            call.apply_defaults()
            self._note_cross_entropy(**call.arguments)
        elif func is F.ctc_loss:
            call = inspect.signature(func).bind(*args, **kwargs)
            call.apply_defaults()
            self._note_ctc(call.arguments["target_lengths"], call.arguments["reduction"])
        elif func in ELEMENT_LOSSES.values():
            self.losses.append(func)
            if kwargs.get("reduction") == "mean":
                self._note_mean_over(args[0].numel())
        elif func in (torch.gather, Tensor.gather) and from_batch and args[-1].shape[args[1]] == 1:
            self.picks.append((args[0].argmax(args[1]).flatten(), args[-1].flatten()))
        elif is_one_number and func.__name__ == "mean":
            self._note_mean_over(args[0].numel())
        elif is_one_number and func.__name__ in _DIVIDING:
            if isinstance(args[1], int | float):
                self._note_mean_over(args[1])
            elif self._recipes.get(args[1]):
                self.means.append(self._rule_of_number(args[1]))
            else:
                self._note_sum_of_lengths(float(args[1]))
        else:
            for tensor in from_batch:
                self._note_mask(tensor)

    def _note_cross_entropy(self, input: Tensor, target: Tensor, weight: Any, ignore_index: int, **rest: Any) -> None:
        is_mean = rest["reduction"] == "mean"
        if not is_integer(target):
            if is_mean:
                self._note_mean_over(input[:, 0].numel())
            return
        counted = target != ignore_index
        self.picks.append((input.argmax(min(1, input.ndim - 1))[counted], target[counted]))
        if recipe := self._recipes.get(target):
            self.target_masks.append(lambda batch: recipe.of(batch) != ignore_index)
            rule = rule_of_classes(recipe.of, ignore_index, weight if is_mean else None)
            (self.means if is_mean else self.other_rules).append(rule)
        elif is_mean and weight is None:
            self._note_sum_of_lengths(int(counted.sum()))

    def _note_ctc(self, lengths: Any, reduction: str) -> None:
        """Its mean is over the examples, whose targets may come end to end."""
        recipe = self._recipes.get(lengths) if isinstance(lengths, Tensor) else None
        rule = CountRule("examples", lambda batch: len(recipe.of(batch))) if recipe else EXAMPLES
        self.other_rules.append(rule)
        if reduction != "none":
            self.means.append(rule if reduction == "mean" else rule.summed())

    def _note_sum_of_lengths(self, count: float) -> None:
        """A mask made with arange, or a packed sequence, counts what the batch's lengths add up to."""
        for path, lengths in _lengths_by_path(self._batch):
            for less in (0, 1):  # Shifted labels are one shorter.
                if lengths.sum() - less * len(lengths) == count:
                    self.means.append(CountRule("the lengths in the batch", partial(_sum_lengths, path, less)))

    def _note_mask(self, tensor: Tensor) -> None:
        if tensor in self._noted or tensor.numel() > self._largest:
            return
        self._noted[tensor] = True
        if tensor.ndim == 0:
            self.other_rules.append(self._rule_of_number(tensor))
        elif ((tensor == 0) | (tensor == 1)).all():
            work_out = self._recipes[tensor].of
            for mask in (lambda batch: work_out(batch) == 0, lambda batch: work_out(batch) != 0):
                self.masks.append(mask)
                self.other_rules.append(CountRule("the positions in the loss's mask", partial(_count_true, mask)))

    def _note_mean_over(self, count: float) -> None:
        """Find what the batch has `count` of. Later findings are the likelier, and labels come last in a batch."""
        self.means += [rule for rule in self.other_rules if rule.count(self._batch) == count]
        for path, tensor in self._inputs.items():
            for dimensions in range(2, tensor.ndim + 1):
                if tensor.shape[:dimensions].numel() == count > len(tensor):
                    self.means.append(CountRule("elements", partial(_count_elements, path, dimensions)))
        if EXAMPLES.count(self._batch) == count:
            self.means.append(EXAMPLES)

    def _rule_of_number(self, tensor: Tensor) -> CountRule:
        work_out = self._recipes[tensor].of
        return CountRule(DIVISOR, lambda batch: float(work_out(batch)))


class _Choices:
    """Follows the comparisons that the weights have a part in, to the counts and selections made of them."""

    def __init__(self) -> None:
        self._kinds = WeakIdKeyDictionary()

    def follow(self, name: str, tensors: list[Tensor], result: Any) -> bool:
        """Note one operation. True if it takes the mean of an output over such a choice."""
        kinds = ["output" if isinstance(tensor, nn.Parameter) else self._kinds.get(tensor) for tensor in tensors]
        if not any(kinds):
            return False
        for made in tree_leaves(result):
            if not isinstance(made, Tensor) or any(made is tensor for tensor in tensors) or name.startswith("new_"):
                continue
            if name.endswith("_like") or (name in _MOVING and not kinds[0]):
                continue  # It takes only a shape or a type.
            if made.dtype == torch.bool or set(kinds) <= {"choice", None}:
                self._kinds[made] = "choice"
            else:
                self._kinds[made] = "chosen" if name == "__getitem__" and "choice" in kinds else "output"
        is_one_number = isinstance(result, Tensor) and result.ndim == 0
        is_divided = name in _DIVIDING and kinds == ["output", "choice"]
        return is_one_number and (is_divided or (name == "mean" and kinds == ["chosen"]))


class _Argument:
    """A tensor in a traced call: made from the batch, or else a constant."""

    def __init__(self, recipe: Recipe | None, tensor: Tensor) -> None:
        self.of = recipe.of if recipe else lambda _: tensor.cpu()


def _replay(func: Any, arguments: Any, batch: Any) -> Tensor:
    args, kwargs = tree_map_only(_Argument, lambda argument: argument.of(batch), arguments)
    name = func.__name__
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or name.startswith("__i"):
        args = (args[0].clone(), *args[1:])
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    try:
        result = func(*args, **kwargs)
    except RuntimeError:
        if name not in _RESHAPING:
            raise
        return args[0].flatten()  # The shape was spelt out for the traced batch. A count needs only the elements.
    return args[0] if result is None else result


def _tensors_by_path(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_by_path(item, (*path, key))


def _look_up(path: tuple[Any, ...], batch: Any) -> Tensor:
    return reduce(getitem, path, batch).cpu()


def _look_up_all(before: tuple[Any, ...], after: tuple[Any, ...], batch: Any) -> Any:
    return [_look_up(after, item) for item in reduce(getitem, before, batch)]


def _lengths_by_path(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    is_list = isinstance(value, list | tuple) and value and all(type(item) is int for item in value)
    if is_list or (isinstance(value, Tensor) and value.ndim == 1 and is_integer(value)):
        yield path, torch.as_tensor(value)
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _lengths_by_path(item, (*path, key))


def _sum_lengths(path: tuple[Any, ...], less: int, batch: Any) -> int:
    return int((torch.as_tensor(reduce(getitem, path, batch)) - less).sum())


def _count_true(mask: Callable[[Any], Tensor], batch: Any) -> int:
    return int(mask(batch).numpy().sum())


def _count_elements(path: tuple[Any, ...], dimensions: int, batch: Any) -> int:
    return reduce(getitem, path, batch).shape[:dimensions].numel()
