"""What a loss is a mean over. Weighting each micro-batch by that count makes accumulation exact."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from stoker.engine.batches import count_examples, count_labels, first_tensor, is_integer, split_batch
from stoker.runtime.errors import InputError
from stoker.runtime.labels import IGNORED

Count = Callable[..., Any] | str | None

_CLASS_LOSSES: dict[type, Any] = {nn.CrossEntropyLoss: F.cross_entropy, nn.NLLLoss: F.nll_loss}
_ELEMENT_LOSSES: dict[type, Any] = {
    nn.MSELoss: F.mse_loss,
    nn.L1Loss: F.l1_loss,
    nn.SmoothL1Loss: F.smooth_l1_loss,
    nn.HuberLoss: F.huber_loss,
    nn.BCELoss: F.binary_cross_entropy,
    nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
    nn.KLDivLoss: F.kl_div,
    nn.PoissonNLLLoss: F.poisson_nll_loss,
    nn.SoftMarginLoss: F.soft_margin_loss,
}


@dataclass(frozen=True)
class CountRule:
    """Counts a batch before its forward pass."""

    description: str
    count: Callable[[Any], float]
    is_sum: bool = False
    """A summed loss needs no weighting: its count only tells whether a batch has targets."""
    count_targets: Callable[[Any], float] | None = None
    """What metrics are means over, where the loss's own weights make that another number."""


def torch_loss_of(criterion: Any) -> Callable[..., Tensor] | None:
    """The function of torch's that `criterion` is, as a module, a partial or itself."""
    function = criterion.func if isinstance(criterion, partial) else criterion
    known = _CLASS_LOSSES | _ELEMENT_LOSSES
    return next((twin for kind, twin in known.items() if function is twin or isinstance(function, kind)), None)


def loss_setting(criterion: Any, name: str, default: Any = None) -> Any:
    return (
        criterion.keywords.get(name, default) if isinstance(criterion, partial) else getattr(criterion, name, default)
    )


def shifts_labels(model: nn.Module, batch: Any) -> bool:
    """Whether the model scores each position against the next label, as causal language models do."""
    if not isinstance(batch, Mapping) or "labels" not in batch or batch["labels"].ndim != 2:
        return False
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    return any(
        getattr(module, "loss_type", None) == "ForCausalLM"
        or any(kind.__name__.endswith(("ForCausalLM", "LMHeadModel")) for kind in type(module).__mro__)
        for module in model.modules()
    )


def check_count(count: Count) -> None:
    if not (count is None or callable(count) or count in ("sum", "examples")):
        raise InputError(f'count must be a function of the batch, "sum" or "examples", not {count!r}.')


def choose_rule(count: Count, criterion: Any, model: nn.Module, batch: Any) -> CountRule:
    """The rule for this loss and this form of batch. It is chosen once and then used for every batch."""
    if callable(count):
        return CountRule("what count= returns", _as_function_of_batch(count))
    if count == "examples":
        return _EXAMPLES
    rule = _rule_of_model(model, batch) if criterion is None else _rule_of_loss(criterion, split_batch(batch)[1])
    if count == "sum" or loss_setting(criterion, "reduction") == "sum":
        return CountRule("nothing, since the loss is a sum", rule.count_targets or rule.count, is_sum=True)
    return rule


_EXAMPLES = CountRule("examples", lambda batch: count_examples(*split_batch(batch)))


def _labels(batch: Any) -> Tensor:
    X, y = split_batch(batch)
    labels = X.get("labels") if y is None and isinstance(X, Mapping) else y
    found = labels if isinstance(labels, Tensor) else first_tensor(labels)
    if found is None:
        raise InputError("This batch has no labels, though the first one had. Give every batch the same form.")
    return found


def _rule_of_model(model: nn.Module, batch: Any) -> CountRule:
    if callable(own_count := getattr(model, "count_targets", None)):
        return CountRule("the targets that the model counts", lambda batch: float(own_count(batch)))
    inputs, labels = split_batch(batch)
    if isinstance(inputs, Mapping):
        if "shift_labels" in inputs:
            return CountRule("target tokens", lambda batch: count_labels(split_batch(batch)[0]["shift_labels"]))
        if shifts_labels(model, inputs):
            return CountRule("target tokens, after the shift", lambda batch: count_labels(_labels(batch)[:, 1:]))
        labels = inputs.get("labels", labels)
    return _rule_of_labels(labels, IGNORED)


def _rule_of_loss(criterion: Any, y: Any) -> CountRule:
    function = torch_loss_of(criterion) if isinstance(y, Tensor) else None
    ignored = loss_setting(criterion, "ignore_index", IGNORED)
    if loss_setting(criterion, "reduction") == "batchmean" or isinstance(criterion, nn.CTCLoss):
        return _EXAMPLES
    if function in _ELEMENT_LOSSES.values():
        return CountRule("elements of the labels", lambda batch: _labels(batch).numel())
    if function is not None and not is_integer(y):
        return CountRule("rows of class probabilities", lambda batch: _labels(batch).numel() // y.shape[1])
    rule = _rule_of_labels(y, ignored if isinstance(ignored, int) else IGNORED)
    if function is not None and (weight := loss_setting(criterion, "weight")) is not None:
        weights = weight.detach().cpu().double().numpy()

        def sum_weights(batch: Any) -> float:
            labels = _labels(batch).cpu().numpy()
            return float(weights[labels[labels != ignored]].sum())

        return CountRule("the class weights of the labels", sum_weights, count_targets=rule.count)
    return rule


def _rule_of_labels(y: Any, ignored: int) -> CountRule:
    labels = first_tensor(y)
    if labels is None or not is_integer(labels):
        return _EXAMPLES
    return CountRule(f"labels other than {ignored}", lambda batch: count_labels(_labels(batch), ignored))


def _as_function_of_batch(count: Callable[..., Any]) -> Callable[[Any], float]:
    try:
        inspect.signature(count).bind("batch")
    except TypeError:
        return lambda batch: float(count(*split_batch(batch)))
    return lambda batch: float(count(batch))
