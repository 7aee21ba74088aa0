"""Counts the micro-batches of one update, on all ranks, before any of them runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stoker.engine.batches import count_examples, split_batch
from stoker.engine.counting import CountRule
from stoker.engine.totals import SUMMED
from stoker.runtime.device import to_device
from stoker.runtime.world import World


@dataclass(slots=True)
class MicroBatch:
    batch: Any
    count: float = 0.0
    """What its loss is a mean over, or `SUMMED`. A filler, run only to keep pace with other ranks, has 0."""
    targets: float = 0.0
    """What its metrics are means over."""


@dataclass(slots=True)
class Window:
    """This rank's part of an update. The totals are over all ranks."""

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


def plan_window(
    batches: Sequence[Any], rule_for: Callable[[Any], CountRule], world: World, *, keeps_empty: bool = False
) -> Window | None:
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
        return Window(parts, count, targets, examples) if batches else None

    offered, lengths, counts, target_counts, sizes = zip(
        *world.gather((len(batches), len(parts), count, targets, examples)), strict=True
    )
    if min(lengths) < max(lengths):
        lender = lengths.index(max(lengths))
        lent = to_device(parts[0].batch, torch.device("cpu")) if world.rank == lender else None
        filler = world.broadcast(lent, lender)
        rule_for(filler)
        parts += [MicroBatch(filler)] * (max(lengths) - len(parts))
    return Window(parts, sum(counts), sum(target_counts), sum(sizes)) if any(offered) else None
