"""A run tests itself: what its loss is a mean over, which labels are targets, and whether the split matters.

The loss of a batch is taken whole and in two uneven parts. A rule is right if the weighted parts give the whole. Rules
that one batch cannot tell apart all stay, until a batch comes on which they differ.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stoker.backends.base import Backend
from stoker.engine.batches import count_examples, fingerprint, first_tensor, join_batches, rows_of, split_batch
from stoker.engine.counting import EXAMPLES, CountRule, is_stock_loss, labels_in, loss_setting, torch_loss_of
from stoker.engine.language_check import fault_of_language_model
from stoker.engine.objective import Objective
from stoker.engine.targets import Aligned, Alignment, Mask, scores_in
from stoker.engine.tracing import DIVISOR, Tracer
from stoker.engine.trial import Attempt, Step, Trial, with_scores
from stoker.engine.window import Window, plan_window
from stoker.runtime import console
from stoker.runtime.device import to_device
from stoker.runtime.labels import IGNORED

MOST_CHECKS = 8
MOST_TRACED_RULES = 8
CUTS_TRIED = 8


class Split(NamedTuple):
    cut: int
    parts: tuple[Any, ...]
    camps: int
    """Into how many groups the rules fall by the shares that they give the parts."""


class SelfCheck:
    """What is known of a loss. All ranks test the same batches, and so know the same."""

    alignment: Alignment

    def __init__(
        self, objective: Objective, backend: Backend, *, is_on: bool = True, moves_batches: bool = True
    ) -> None:
        self.objective = objective
        self.backend = backend
        self.is_on = is_on
        self.trial = Trial(objective, backend, moves_batches)
        self.finds_targets = False
        self.unit: float | None = None
        """What counts are multiplied by, so that totals still add up when one rule takes over from another."""
        self._plain: SelfCheck | None = None
        """For the check of an overridden step, that of the loss as it was compiled."""
        self._is_doubted: Callable[[bool], bool] = lambda is_split: False
        self._start_over(None)

    def of_step(self, step: Step, is_doubted: Callable[[bool], bool]) -> "SelfCheck":
        """The check of a loss that `step` makes in its own way. This one still finds the metrics' targets.

        `is_doubted(is_split)` tells whether the step may count otherwise than the compiled loss.
        """
        check = SelfCheck(self.objective, self.backend, is_on=self.is_on)
        check.trial = replace(self.trial, step=step)
        check._plain = self
        check._is_doubted = is_doubted
        return check

    def plan(self, batches: Sequence[Any], *, is_split: bool = False, keeps_empty: bool = False) -> Window | None:
        """Count this rank's batches, after testing those that can tell something new. Every rank calls this."""
        if plain := self._plain:
            # The user's step may do more than make a loss, so it is run out of turn only if there is cause for doubt.
            plain._examine(batches, is_split)
            if not (plain._doubts_declared_rule or self.backend.world.any(self._is_doubted(is_split))):
                return plain.plan(batches, is_split=is_split, keeps_empty=keeps_empty)
        self._examine(batches, is_split)
        if is_split and self._may_warn:
            self._warn_of_split(len(batches))
        return plan_window(batches, self.rule_for, self.backend.world, keeps_empty=keeps_empty)

    @property
    def description(self) -> str:
        return (self._plain if self._plain and not self._checks else self).rule.description

    def rule_for(self, batch: Any) -> CountRule:
        if (declared := self.objective.rule_for(batch)) is not self._declared:
            self._start_over(declared)
        return self.rule

    def align(self, scores: Tensor, labels: Tensor, batch: Any) -> Aligned:
        if self.objective.has_classes_last and self.alignment.classes_second:
            self.alignment = replace(self.alignment, classes_second=False)
        return self.alignment.align(scores, labels, batch)

    def _start_over(self, declared: CountRule | None) -> None:
        """Forget all, for a new loss."""
        criterion = self.objective.criterion
        ignored = loss_setting(criterion, "ignore_index")
        self._is_stock = is_stock_loss(criterion)
        self.alignment = Alignment(
            classes_second=self._is_stock,
            loss=torch_loss_of(criterion),
            ignored=ignored if isinstance(ignored, int) else IGNORED,
        )
        self.rule = declared or EXAMPLES
        self._declared = declared
        self._checks = 0
        self._first_batch: Any = None
        self._standing: dict[CountRule, float] = {}
        """The rules that have held so far, the likeliest first, each with its count of the first batch."""
        self._untested_masks: list[Mask] = []
        self._wants_second_row = False
        """Whether the only test so far was of a single row beside its own copy."""
        self._mismatch: str | None = None
        self._unknown: str | None = None
        """Why no test could tell what the loss is a mean over, if tracing did not show it either."""
        self._seen_means: list[CountRule] = []
        self._refuted: list[CountRule] = []
        self._has_met_void = False
        self._doubts_declared_rule = False
        self._may_warn = self.is_on
        self._has_sought_batch_norm = False

    def _examine(self, batches: Sequence[Any], is_split: bool) -> None:
        if self.objective.rule is not self._declared:
            self._start_over(self.objective.rule)
        world = self.backend.world
        waiting = list(batches)
        while self._has_questions(is_split):
            while waiting and not self._could_answer(waiting[0], is_split):
                waiting.pop(0)
            offers = world.gather(bool(waiting))
            if not any(offers):
                break
            lender = offers.index(True)
            offered = to_device(waiting.pop(0), torch.device("cpu")) if world.rank == lender else None
            before = list(self._standing)
            self._check(world.broadcast(offered, lender))
            if list(self._standing) != before:
                waiting = list(batches)  # Those that were passed over may now have something to tell.

    def _has_questions(self, is_split: bool) -> bool:
        if not self.is_on or self._checks == MOST_CHECKS:
            return False
        if self._standing:
            is_open = len(self._standing) > 1 or bool(self._untested_masks)
            return is_open or self._wants_second_row or self._awaits_void()
        return is_split or not self._is_stock or self.trial.step is not None

    def _awaits_void(self) -> bool:
        """A batch with a divisor of 0 is dropped, which is right only if it then has no loss."""
        return next(iter(self._standing)).description == DIVISOR and not self._has_met_void

    def _could_answer(self, batch: Any, is_split: bool) -> bool:
        self.rule_for(batch)
        if not self._standing:
            rule = self.objective.rule_for(batch)
            if rule.is_declared and not (is_split or self.finds_targets or self.trial.step):
                return False
            # A lazy layer must draw its first weights in training itself.
            return rule.count(batch) > 0 and not any(map(nn.parameter.is_lazy, self.backend.module.parameters()))
        if self._wants_second_row and fingerprint(batch) != fingerprint(self._first_batch):
            return True
        with suppress(RuntimeError, LookupError, TypeError):
            if not all(mask(batch).all() for mask in self._untested_masks):
                return True
        growth = [_count(rule, batch) / first for rule, first in self._standing.items()]
        if 0 in growth and self._awaits_void():
            return True
        if all(math.isclose(each, growth[0]) for each in growth):
            return len({rule.is_sum for rule in self._standing}) > 1
        if 0 in growth or _most_telling_split(self._sample(batch), list(self._standing)).camps > 1:
            return True
        self._note_unknown("its batches fit several rules")
        return False

    def _check(self, batch: Any) -> None:
        self.rule_for(batch)
        self._checks += 1
        self._wants_second_row = False
        sample = self._sample(batch)
        try:
            whole = self._run_whole(sample)
        except Exception as error:  # Training will meet a real fault itself.
            self._adopt(list(self._standing) or [self.rule], batch)
            self._doubts_declared_rule = True
            self._note_unknown(f"a trial of it failed with {error!r:.100}")
            return
        if self._checks == 1 and not self.trial.step:
            with suppress(Exception):
                if fault := fault_of_language_model(self.trial, sample, whole):
                    console.warn(f"{fault} compile(self_check=False) hides this.")
        if whole.tracer.counts_by_output and not self.objective.count:
            self._mismatch = "the loss is a mean over what the model's own output picks"
        if self.finds_targets:
            with suppress(Exception), self.trial.sandbox():
                self._find_targets(sample, whole.output, whole.tracer)
        traced, likeliest = self._candidates(whole.tracer, sample)
        # Only a rule that finds no target can explain a loss of 0 or NaN, and none of those can explain another.
        is_void = whole.loss == 0 or not math.isfinite(whole.loss)
        self._has_met_void |= any(_count(rule, sample) == 0 for rule in self._standing)
        standing = [rule for rule in self._standing if (_count(rule, sample) == 0) == is_void] or list(self._standing)
        if not is_void:
            new = [rule for rule in traced if _count(rule, sample) > 0 and rule not in self._refuted]
            right = self._rules_that_hold(sample, whole, standing + new)
            self._refuted += [rule for rule in standing + new if right and rule not in right]
            self._wants_second_row = bool(right) and not standing and sample is not batch
            self._adopt([rule for rule in right if rule in standing] or right or standing[:1] or [likeliest], batch)
            if not right:
                self._note_unknown("its batch cannot be cut into rows")
        elif standing:
            self._adopt(standing, batch)
        else:
            self.rule = likeliest  # For now. The next batch is tested as if it were the first.

    def _run_whole(self, sample: Any) -> Attempt:
        try:
            return self.trial.run(sample, 0, is_traced=True)
        except Exception:
            if self.trial.in_train_mode or not self.backend.module.training:
                raise
        attempt = replace(self.trial, in_train_mode=True).run(sample, 0, is_traced=True)
        self.trial.in_train_mode = True
        return attempt

    def _note_unknown(self, reason: str) -> None:
        rule = next(iter(self._standing))
        if not (self.objective.count or rule in self._seen_means or (rule.is_declared and not self.trial.step)):
            self._unknown = reason

    def _candidates(self, tracer: Tracer, sample: Any) -> tuple[list[CountRule], CountRule]:
        """The rules to test, the likeliest first, and the one to go by if none can be shown to hold."""
        declared = self.objective.rule_for(sample)
        if declared.is_declared and (self.objective.count or not self.trial.step):
            return [declared], declared
        means = [rule for rule in reversed(tracer.means) if _count(rule, sample) >= 0]
        others = [rule for rule in reversed(tracer.other_rules) if _count(rule, sample) >= 0]
        self._seen_means += means
        likeliest = means[0] if means and not declared.is_sum else declared
        rules = [likeliest, *means[:MOST_TRACED_RULES], declared, EXAMPLES, *others[:MOST_TRACED_RULES]]
        return list(dict.fromkeys([*rules, declared.summed()])), likeliest

    def _rules_that_hold(self, sample: Any, whole: Attempt, rules: list[CountRule]) -> list[CountRule]:
        """None do if the batch cannot be cut into rows, or if the split matters."""
        split = _most_telling_split(sample, rules)
        try:
            head, tail = (self.trial.run(part, row) for part, row in zip(split.parts, (0, split.cut), strict=True))
        except Exception:
            return []
        if right := self._agreeing(rules, split, whole, head, tail):
            return right
        with suppress(Exception):
            # If the model carries the first rows into the last, they may be steps in time, with the examples second.
            if not _ends_alike(whole.output, tail.output, self.trial.tolerance):
                across = _most_telling_split(sample, rules, axis=1)
                if not across.parts and _is_one_column(sample):
                    return []
                attempts = [self.trial.run(part, None) for part in (sample, *across.parts)]
                if right := self._agreeing(rules, across, *attempts):
                    return right
        self._mismatch = (
            f"a test batch has a loss of {whole.loss:.6g}, its first {split.cut} rows {head.loss:.6g} and the rest "
            f"{tail.loss:.6g}"
        )
        return []

    def _agreeing(self, rules: list[CountRule], split: Split, whole: Attempt, *parts: Attempt) -> list[CountRule]:
        losses = [part.loss for part in parts]
        size = max(abs(loss) for loss in (whole.loss, *losses) if math.isfinite(loss))
        errors = [abs(_weighted_sum(rule, split.parts, losses) - whole.loss) for rule in rules]
        holds = self.backend.world.broadcast([error <= self.trial.tolerance * size + 1e-6 for error in errors])
        return [rule for rule, is_right in zip(rules, holds, strict=True) if is_right]

    def _adopt(self, rules: list[CountRule], batch: Any) -> None:
        """Go on with the first of `rules`, in the unit that counts have had so far."""
        earlier = next(iter(self._standing), None)
        if earlier is None:
            self._first_batch = tree_map_only(Tensor, torch.clone, batch)
        counts = {rule: _count(rule, self._first_batch) for rule in rules}
        self._standing = {rule: count for rule, count in counts.items() if count > 0} or {rules[0]: 1.0}
        best, count = next(iter(self._standing.items()))
        declared = self.objective.rule_for(batch)
        self._doubts_declared_rule = declared not in rules or self._mismatch is not None
        if earlier not in (None, best):
            self.unit = self.rule.count(self._first_batch) / count
        elif self.unit is None:
            # The totals in checkpoints of 0.1.0 are in the declared rule's unit, but for a model's own tokens.
            keeps_unit = declared in rules and (self.objective.criterion is not None or declared is EXAMPLES)
            self.unit = counts[declared] / count if keeps_unit and counts[declared] > 0 else 1.0

        def count_in_unit(batch: Any) -> float:
            counted = _count(best, batch)
            # Validation data may come in another form than the batch that was traced.
            return declared.count(batch) if math.isnan(counted) else counted * (self.unit or 1.0)

        self.rule = best if best is declared and self.unit == 1 else replace(best, count=count_in_unit)

    def _find_targets(self, sample: Any, output: Any, tracer: Tracer) -> None:
        scores = scores_in(output)
        labels = labels_in(sample)
        if scores is None or labels is None:
            return
        labels = labels.to(scores.device)
        masks = self._untested_masks
        if not self._standing:
            self.alignment = replace(self.alignment, masks=()).measured(scores, labels, tracer.picks)
            only_loss = tracer.losses[0] if len(set(tracer.losses)) == 1 else None
            self.alignment = replace(self.alignment, loss=self.alignment.loss or only_loss)
            if len(tracer.target_masks) == 1:
                self.alignment = replace(self.alignment, masks=tuple(tracer.target_masks))
            masks = [] if self.objective.criterion is None else tracer.masks + tracer.target_masks[1:]
        self._untested_masks = []
        y = to_device(split_batch(sample)[1], scores.device)
        for mask in masks:  # One picks the targets if the outputs that it leaves out have no bearing on the loss.
            changed = scores.clone()
            aligned = self.alignment.align(changed, labels, sample)
            kept = self.alignment.fit_mask(mask(sample), aligned.labels)
            if kept is not None and kept.all():
                self._untested_masks.append(mask)
            elif kept is not None and kept.any():
                aligned.scores[~kept] = torch.rand_like(aligned.scores[~kept])
                before, after = (self.objective.loss(each, y)[0] for each in (output, with_scores(output, changed)))
                if torch.equal(before, after) and not torch.equal(changed, scores):
                    self.alignment = replace(self.alignment, masks=(*self.alignment.masks, mask))

    def _sample(self, batch: Any) -> Any:
        """`batch`, joined to another if it is a single row, or if its rows are too alike to tell the rules apart."""
        is_one_row = count_examples(*split_batch(batch)) == 1
        if is_one_row or (len(self._standing) > 1 and _most_telling_split(batch, list(self._standing)).camps == 1):
            for other in (self._first_batch, batch) if is_one_row else (self._first_batch,):
                with suppress(ValueError):
                    return join_batches(other, batch)
        return batch

    def _warn_of_split(self, micro_batches: int) -> None:
        if self._mismatch:
            cause = (
                f"{self._mismatch}. If the loss is a plain mean, say over what with compile(count=...). If it compares "
                "rows, or adds means over different things, the size of a micro-batch is part of the recipe."
            )
        elif self._unknown:
            cause = (
                f"what the loss is a mean over could not be measured, since {self._unknown}. It is taken for "
                f'{self.rule.description}; say it with compile(count=...), as "examples", "sum" or a function.'
            )
        elif micro_batches > 1 and not self._has_sought_batch_norm:
            self._has_sought_batch_norm = True
            layers = self.backend.module.modules()
            if not any(isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training for layer in layers):
                return
            cause = "BatchNorm takes its statistics from each micro-batch. Keep them large, or use GroupNorm."
        else:
            return
        self._may_warn = False
        console.warn(f"the split into micro-batches matters here: {cause} compile(self_check=False) hides this.")


def _count(rule: CountRule, batch: Any) -> float:
    """NaN if the rule, traced on another batch, does not fit this one."""
    try:
        return rule.count(batch)
    except (RuntimeError, LookupError, TypeError, ValueError):
        return math.nan


def _is_one_column(batch: Any) -> bool:
    """Whether inputs and labels both have the shape of a single example with its steps in time first."""
    return all((tensor := first_tensor(part)) is not None and tensor.shape[1:2] == (1,) for part in split_batch(batch))


def _ends_alike(whole: Any, tail: Any, tolerance: float) -> bool:
    """Whether the last rows of a batch had the same output without the first."""
    within, alone = scores_in(whole), scores_in(tail)
    if within is None or alone is None:
        return False
    return torch.allclose(within[-len(alone) :], alone, atol=tolerance * within.abs().max().item())


def _shares(rule: CountRule, parts: Sequence[Any]) -> list[float]:
    counts = [_count(rule, part) for part in parts]
    if rule.is_sum:
        return [float(count != 0) for count in counts]
    return [count / sum(counts) if count else 0.0 for count in counts]


def _weighted_sum(rule: CountRule, parts: Sequence[Any], losses: Sequence[float]) -> float:
    return sum(share * loss for share, loss in zip(_shares(rule, parts), losses, strict=True) if share)


def _most_telling_split(batch: Any, rules: Sequence[CountRule], axis: int = 0) -> Split:
    """The two parts on whose shares the rules disagree most. There are no parts if the batch cannot be cut."""
    best = Split(0, (), 0)
    labels = labels_in(batch)
    rows = count_examples(*split_batch(batch))
    if axis:
        rows = labels.shape[axis] if labels is not None and labels.ndim > axis else 0
    for cut in sorted(range(1, rows), key=lambda cut: abs(3 * cut - rows))[:CUTS_TRIED]:
        with suppress(ValueError):
            parts = (rows_of(batch, slice(cut), rows, axis), rows_of(batch, slice(cut, rows), rows, axis))
            camps = len({str([round(share, 9) for share in _shares(rule, parts)]) for rule in rules})
            if camps > best.camps:
                best = Split(cut, parts, camps)
    return best
