"""What a loss is a mean over, and the counting of an update's micro-batches on all ranks before any of them runs.

Weighting each micro-batch by its count makes gradient accumulation exact. Where nobody has declared the count, the
rule here is only the default, and `self_check.py` tests it.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.engine.batches import count_examples, count_labels, first_tensor, is_integer, label_key, split_batch
from stoker.engine.totals import SUMMED
from stoker.runtime.device import to_device
from stoker.runtime.errors import InputError
from stoker.runtime.labels import IGNORED
from stoker.runtime.world import World

Count = Callable[..., Any] | str | None

WHOLE_BATCH = "whole_batch"
"""The `count` of a loss that compares rows or is no mean, and so must see all outputs of an update at once."""

CLASS_LOSSES: dict[type, Any] = {nn.CrossEntropyLoss: F.cross_entropy, nn.NLLLoss: F.nll_loss}
ELEMENT_LOSSES: dict[type, Any] = {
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
_TORCH_LOSSES = CLASS_LOSSES | ELEMENT_LOSSES


@dataclass(frozen=True)
class CountRule:
    """Counts a batch before its forward pass."""

    description: str
    count: Callable[[Any], float] = field(compare=False)
    is_sum: bool = False
    """A summed loss needs no weighting: its count only tells whether a batch has targets."""
    count_targets: Callable[[Any], float] | None = field(default=None, compare=False)
    """What metrics are means over, where the loss's own weights make that another number."""
    is_declared: bool = False
    """Whether the user, the model or the settings of one of torch's losses say so."""
    mask: Callable[[Any], Tensor] | None = field(default=None, compare=False)
    """The positions that it counts, if it counts positions."""
    needs_evidence: bool = False
    """Whether it is a candidate only if the loss is seen to divide by its count."""

    def summed(self) -> "CountRule":
        count = self.count_targets or self.count
        return replace(self, description="nothing, since the loss is a sum", count=count, is_sum=True)


EXAMPLES = CountRule("examples", lambda batch: count_examples(*split_batch(batch)))


def torch_loss_of(criterion: Any) -> Callable[..., Tensor] | None:
    """The function of torch's that `criterion` is, as a module, a partial or itself. A subclass counts too."""
    function = criterion.func if isinstance(criterion, partial) else criterion
    return next((twin for kind, twin in _TORCH_LOSSES.items() if function is twin or isinstance(function, kind)), None)


def is_stock_loss(criterion: Any) -> bool:
    """Whether `criterion` is one of torch's losses with nothing added, so that its settings tell all."""
    function = criterion.func if isinstance(criterion, partial) else criterion
    return type(function) in _TORCH_LOSSES or any(function is twin for twin in _TORCH_LOSSES.values())


def loss_setting(criterion: Any, name: str, default: Any = None) -> Any:
    if isinstance(criterion, partial):
        return criterion.keywords.get(name, default)
    return getattr(criterion, name, default)


def check_count(count: Count, criterion: Any) -> None:
    if not (count is None or callable(count) or count in ("sum", "examples", WHOLE_BATCH)):
        raise InputError(f'count must be a function of the batch, "examples", "sum" or "{WHOLE_BATCH}", not {count!r}.')
    if count == WHOLE_BATCH and criterion is None:
        raise InputError(
            f'count="{WHOLE_BATCH}" needs a loss(output, y) to call on the joined outputs. Give loss= too.'
        )


def choose_rule(count: Count, criterion: Any, model: nn.Module, batch: Any) -> CountRule:
    """The rule for this loss and this form of batch, as far as it can be told without running them."""
    if callable(count):
        return CountRule("what count= returns", _as_function_of_batch(count), is_declared=True)
    if count in ("examples", WHOLE_BATCH):
        return replace(EXAMPLES, is_declared=True)
    if criterion is None:
        rule = _rule_of_model(model, batch)
    else:
        rule = replace(_rule_of_loss(criterion, split_batch(batch)[1]), is_declared=is_stock_loss(criterion))
    if count == "sum":
        return replace(rule.summed(), is_declared=True)
    return rule.summed() if loss_setting(criterion, "reduction") == "sum" else rule


def rule_of_classes(labels_of: Callable[[Any], Tensor], ignored: int, weight: Tensor | None = None) -> CountRule:
    """The rule of a cross-entropy over the labels that `labels_of` finds in a batch."""
    rule = CountRule(f"labels other than {ignored}", lambda batch: count_labels(labels_of(batch), ignored))
    if weight is None:
        return rule
    weights = weight.detach().cpu().double().numpy()

    def sum_weights(batch: Any) -> float:
        labels = labels_of(batch).cpu().numpy()
        return float(weights[labels[labels != ignored]].sum())

    return CountRule("the class weights of the labels", sum_weights, count_targets=rule.count)


def labels_in(batch: Any) -> Tensor | None:
    """The labels of a batch, wherever its form keeps them."""
    X, y = split_batch(batch)
    if isinstance(X, Mapping):
        y = X.get("shift_labels", X.get(label_key(X)) if y is None else y)
    return y if isinstance(y, Tensor) else first_tensor(y)


def _labels(batch: Any) -> Tensor:
    if (labels := labels_in(batch)) is None:
        raise InputError("This batch has no labels, though the first one had. Give every batch the same form.")
    return labels


def _rule_of_model(model: nn.Module, batch: Any) -> CountRule:
    if callable(own_count := getattr(model, "count_targets", None)):
        return CountRule("the targets that the model counts", lambda batch: float(own_count(batch)), is_declared=True)
    labels = labels_in(batch)
    return rule_of_classes(_labels, IGNORED) if labels is not None and is_integer(labels) else EXAMPLES


def _rule_of_loss(criterion: Any, y: Any) -> CountRule:
    function = torch_loss_of(criterion) if isinstance(y, Tensor) else None
    labels = first_tensor(y)
    if labels is None or loss_setting(criterion, "reduction") == "batchmean" or isinstance(criterion, nn.CTCLoss):
        return EXAMPLES
    if function in ELEMENT_LOSSES.values():
        return CountRule("elements of the labels", lambda batch: _labels(batch).numel())
    if not is_integer(labels):
        if function is None:
            return EXAMPLES
        return CountRule("rows of class probabilities", lambda batch: _labels(batch).numel() // y.shape[1])
    ignored = loss_setting(criterion, "ignore_index")
    weight = loss_setting(criterion, "weight") if function else None
    return rule_of_classes(_labels, ignored if isinstance(ignored, int) else IGNORED, weight)


def _as_function_of_batch(count: Callable[..., Any]) -> Callable[[Any], float]:
    try:
        inspect.signature(count).bind("batch")
    except TypeError:
        return lambda batch: float(count(*split_batch(batch)))
    return lambda batch: float(count(batch))


@dataclass(slots=True)
class MicroBatch:
    batch: Any
    count: float = 0.0
    """What its loss is a mean over, or `SUMMED`. It is 0 without targets, and for a dummy batch."""
    targets: float = 0.0
    """What its metrics are means over."""
    is_dummy: bool = False
    """A dummy batch only keeps this rank in step with ranks that have more micro-batches."""


@dataclass(slots=True)
class AccumulationGroup:
    """This rank's micro-batches of one update. The totals are over all ranks."""

    parts: list[MicroBatch]
    count: float
    targets: float
    examples: int
    data_seconds: float = 0.0
    """How long the update waited for its batches."""

    def share(self, part: MicroBatch) -> float:
        """A mean over n targets, times n over the total, is that micro-batch's share of the whole mean."""
        if part.count == SUMMED:
            return 1.0
        return part.count / self.count if part.count else 0.0


def count_group(
    batches: Sequence[Any], rule_for: Callable[[Any], CountRule], world: World, *, keeps_empty: bool = False
) -> AccumulationGroup | None:
    """Count this rank's batches and agree with the others. None when no rank has a batch left.

    A batch without targets is dropped, unless `keeps_empty`.
    """
    parts = []
    count = targets = 0.0
    examples = 0
    for batch in batches:
        rule = rule_for(batch)
        examples += count_examples(*split_batch(batch))
        # A batch without targets has a NaN for its mean, and 0 times NaN is NaN: it must not run at all.
        if (own := rule.count(batch)) > 0:
            own_targets = own if rule.count_targets is None else rule.count_targets(batch)
            parts.append(MicroBatch(batch, SUMMED if rule.is_sum else own, own_targets))
            count += own
            targets += own_targets
        elif keeps_empty:
            parts.append(MicroBatch(batch))
    if world.size == 1:
        return AccumulationGroup(parts, count, targets, examples) if batches else None

    offered, lengths, counts, target_counts, sizes = zip(
        *world.gather((len(batches), len(parts), count, targets, examples)), strict=True
    )
    if min(lengths) < max(lengths):
        source_rank = lengths.index(max(lengths))
        offer = to_device(parts[0].batch, torch.device("cpu")) if world.rank == source_rank else None
        dummy = world.broadcast(offer, source_rank)
        rule_for(dummy)
        parts += [MicroBatch(dummy, is_dummy=True) for _ in range(max(lengths) - len(parts))]
    return AccumulationGroup(parts, sum(counts), sum(target_counts), sum(sizes)) if any(offered) else None
