"""From a batch to an output and a loss, whatever form the model and the loss take."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stoker.engine.batches import LABEL_KEYS, label_key, split_batch
from stoker.engine.counting import (
    CLASS_LOSSES,
    Count,
    CountRule,
    check_count,
    choose_rule,
    is_stock_loss,
    torch_loss_of,
)
from stoker.runtime.errors import InputError

T = TypeVar("T")

_count_operations = torch._C._autograd._get_sequence_nr
_WANTS_GRADIENTS = re.compile(r"requires?[ _]grad")


class Objective:
    """Knows how to call the model, how to read its loss, and what that loss is a mean over."""

    def __init__(self, model: nn.Module, criterion: Any = None, count: Count = None) -> None:
        if criterion is not None and not callable(criterion):
            raise InputError(f"loss must be a function of (output, y), or None for the model's own, not {criterion!r}.")
        check_count(count, criterion)
        self.model = model
        self.criterion = criterion
        self.count = count
        self.has_classes_last = False
        """Whether outputs have come with their classes last, where torch's losses want them second."""
        self.changes_output = False
        """Whether the loss has been seen to change the output in place, as `logits /= temperature` does."""
        self._is_keyword_batch = False
        self._label_key: str | None = None
        self._needs_gradients = False

    @property
    def criterion(self) -> Any:
        return self._criterion

    @criterion.setter
    def criterion(self, loss: Any) -> None:
        self._criterion = loss
        self.rule: CountRule | None = None
        self.loss_forms: set[int] = set()
        """Each number of operations that the loss has taken in training. A new one may be a new term."""

    def rule_for(self, batch: Any) -> CountRule:
        """The declared counting rule, which the form of the first batch settles."""
        if self.rule is None:
            self.rule = choose_rule(self.count, self.criterion, self.model, batch)
        return self.rule

    def split(self, batch: Any) -> tuple[Any, Any]:
        """The inputs and the labels. In a dict the labels are "labels", or a like key that the model does not take."""
        X, y = split_batch(batch)
        self._is_keyword_batch = X is batch and isinstance(batch, Mapping)
        if not self._is_keyword_batch:
            return X, y
        key = self._label_key = label_key(batch)
        if key == "labels" or is_stock_loss(self.criterion):
            return X, y
        if self.criterion is None or key in self._argument_names:
            self._label_key = None
        return X, y if self._label_key else None

    def forward(self, module: Callable[..., Any], X: Any) -> Any:
        """Call `module`, which is the model or a wrapper of it."""
        if isinstance(X, Tensor):
            return module(X)
        if isinstance(X, tuple | list):
            return module(*X)
        if not isinstance(X, Mapping) or (not self._is_keyword_batch and self._argument_names.isdisjoint(X)):
            return module(X)
        labels = self._label_key if self._is_keyword_batch else "labels"
        if self.criterion is not None and labels not in self._argument_names:
            X = {key: value for key, value in X.items() if key != labels}
        if len(X) == 1 and self._argument_names.isdisjoint(X) and not self._takes_any_keyword:
            return module(*X.values())
        return module(**X)

    def without_gradients(self, run: Callable[[], T]) -> T:
        """Call `run` under `no_grad`, unless the model or the loss turns out to take gradients itself."""
        if not self._needs_gradients:
            try:
                with torch.no_grad():
                    return run()
            except RuntimeError as error:
                if not _WANTS_GRADIENTS.search(str(error)):
                    raise
            self._needs_gradients = True
        with torch.enable_grad():
            return run()

    def loss(self, output: Any, y: Any) -> tuple[Tensor, dict[str, Any]]:
        """The loss to minimise, and further terms to log."""
        if self.criterion is None:
            result = _own_loss(output)
        elif y is None and is_stock_loss(self.criterion):
            raise InputError(
                "The loss needs labels, and the batch has none. Make it (X, y), or a dict with the labels under one "
                f"of: {', '.join(LABEL_KEYS)}."
            )
        else:
            if self.changes_output:
                output = tree_map_only(Tensor, torch.clone, output)
            result = self.criterion(self._as_criterion_takes(output, y), y)
        if isinstance(result, Tensor):
            loss, detail = result, {}
        elif isinstance(result, Mapping) and "loss" in result:
            loss, detail = result["loss"], {name: term for name, term in result.items() if name != "loss"}
        elif isinstance(result, tuple | list) and result:
            loss, detail = result[0], {f"loss{number}": term for number, term in enumerate(result[1:], start=1)}
        else:
            raise InputError(f'The loss must be a tensor, a dict with "loss" or a tuple, not {result!r:.80}.')
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"type {type(loss).__name__}"
            raise InputError(f'The loss must be a tensor of one number, but has {found}. Use reduction="mean".')
        return loss, detail

    def training_loss(self, output: Any, y: Any) -> tuple[Tensor, dict[str, Any]]:
        before = _count_operations()
        result = self.loss(output, y)
        self.loss_forms.add(_count_operations() - before)
        return result

    def _as_criterion_takes(self, output: Any, y: Any) -> Any:
        """torch's own losses take a tensor, with the classes second."""
        is_wrapped = not isinstance(output, Tensor)
        if is_wrapped and hasattr(output, "logits") and torch_loss_of(self.criterion):
            output = output.logits
        if not isinstance(output, Tensor) or output.ndim < 3 or output.shape[:-1] != getattr(y, "shape", None):
            return output
        if not (is_stock_loss(self.criterion) and torch_loss_of(self.criterion) in CLASS_LOSSES.values()):
            return output
        fits_second = (output.shape[0], *output.shape[2:]) == y.shape
        # transformers gives the logits of a sequence with the classes last.
        self.has_classes_last |= not fits_second or (is_wrapped and output.ndim == 3)
        return output.movedim(-1, 1) if self.has_classes_last else output

    @cached_property
    def _argument_names(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.model.forward).parameters)

    @cached_property
    def _takes_any_keyword(self) -> bool:
        parameters = inspect.signature(self.model.forward).parameters.values()
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _own_loss(output: Any) -> Any:
    if isinstance(output, Tensor) and output.numel() == 1:
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise InputError(
            'With loss=None the model must return its own .loss, and it did not. Put "labels" in the batch, '
            "or give compile a loss. If train_step makes the loss, evaluation needs an eval_step that does so too."
        )
    return loss
