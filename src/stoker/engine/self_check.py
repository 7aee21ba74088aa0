"""Finds out how a loss adds up over micro-batches, by one test: the loss of a batch against that of its two parts.

    A count explains it              Each micro-batch is weighted by its count.
    None does, and it is compiled    Two passes give its exact gradient (`two_passes.py`).
    None does, and it is in forward  The fit stops and names `count=`, if its updates are split.

Counts that one batch cannot tell apart all stay, and the test is repeated on the first batch on which they differ.
It is also repeated when a compiled loss changes, as one with a warm-up does.

A rule is one way to count a batch, such as its rows or its labels other than -100. To follow a test, read `plan`, which
picks the batches; `_test`, which lists the rules to try; `_rules_that_hold`, which compares the whole with its parts;
and `_adopt`, which goes on with those that held.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stoker.engine.batches import (
    Path,
    count_rows,
    fingerprint,
    join_batches,
    map_tensors,
    rows_of,
    split_batch,
    tensors_in,
)
from stoker.engine.candidates import NEAR, UNSEEN, candidate_rules, count_of, rank
from stoker.engine.compiled_loss import SMALL_BYTES, CompiledLoss
from stoker.engine.counting import (
    EXAMPLES,
    WHOLE_BATCH,
    AccumulationGroup,
    CountRule,
    count_group,
    is_stock_loss,
    labels_in,
    loss_setting,
    torch_loss_of,
)
from stoker.engine.cuts import (
    Cut,
    Losses,
    agreeing,
    best_cut,
    cropped_alike,
    cut_at,
    distinct_weightings,
    finite_variance,
    is_near,
    losses_within,
)
from stoker.engine.step_view import StepsView
from stoker.engine.targets import Aligned, Alignment, Mask, scores_in
from stoker.engine.trial import Attempt, Draws, Step, Trial, fault_of_language_model
from stoker.engine.two_passes import Joiner, Piece, bytes_in
from stoker.runtime.device import to_device
from stoker.runtime.errors import InputError
from stoker.runtime.labels import IGNORED

MOST_TESTS = 24
MOST_FORMS = 8
FEWEST_ROWS = 8
NOISY_RUNS = 6
RETEST_STEPS = frozenset(4**power for power in range(1, 16))
"""A compiled loss is tested again at these steps, since it may gain a term as training goes on."""

_ROUTER = re.compile(r"(?i:router|expert)|M[oO][eE](?![a-z])|(?<![a-z])moe(?![a-z])")
_SAY_COUNT = (
    'To weight each micro-batch\'s own loss, say what it is a mean over: count="examples", count="sum", or a function '
    "such as count=lambda X, y: (y != -100).sum()."
)


class SelfCheck:
    """What is known of a loss, in training or in evaluation. All ranks test the same batches, and so know the same."""

    alignment: Alignment
    _known_forms: int

    def __init__(self, steps: StepsView, *, is_on: bool, is_for_training: bool) -> None:
        self.steps = steps
        self.objective = steps.objective
        self.world = steps.backend.world
        self.is_on = is_on
        self.is_for_training = is_for_training
        self.trial = Trial(steps)
        self.joiner = Joiner(self.trial)
        self.loss = CompiledLoss(self.joiner)
        self.finds_targets = False
        self.is_strict = True
        """False for a run that began by weighting any loss by a count. It keeps its recipe."""
        self.unit: float | None = None
        """What counts are multiplied by, so that totals still add up when one rule takes over from another."""
        self._criterion = self.objective.criterion
        self._start_over()

    @property
    def description(self) -> str:
        if self.takes_two_passes:
            return "The loss is taken on the joined outputs of an update's micro-batches."
        return f"Micro-batches are weighted by {self.rule.description}."

    @property
    def may_take_two_passes(self) -> bool:
        return self._is_compiled_function and self.objective.count in (None, WHOLE_BATCH)

    def test_step(self, step: Step | None) -> None:
        """From now on the loss is made by `step`, or with None as it was compiled."""
        if step and self.objective.count == WHOLE_BATCH and self.is_for_training:
            raise InputError(
                f'count="{WHOLE_BATCH}" calls the compiled loss itself, so train_step cannot be overridden.'
            )
        if step != self.trial.step:
            self.trial.step = step
            self._start_over()

    def resume(self, took_two_passes: bool | None) -> None:
        """Go on as a stored run did. None is for one that never took two passes, whatever its loss."""
        self.is_strict = took_two_passes is not None
        self.takes_two_passes |= bool(took_two_passes) and self.may_take_two_passes

    def notice_changes(self) -> None:
        """Callbacks change the settings of a loss between epochs, such as its class weights."""
        if self.objective.criterion is not self._criterion:
            return  # `plan` starts over.
        if self._is_stock and self._weights != fingerprint(loss_setting(self._criterion, "weight")):
            self.objective.rule = None
            self._start_over()
        elif self._may_switch_to_two_passes:
            self._is_retest_due |= self.loss.has_changed()

    def has_new_form(self) -> bool:
        """Whether the compiled loss has lately taken other operations than ever before on this rank."""
        known, self._known_forms = self._known_forms, max(len(self.objective.loss_forms), 1)
        return known < self._known_forms <= MOST_FORMS and self._may_switch_to_two_passes

    def must_repeat(self, group: AccumulationGroup) -> bool:
        """After a new form on any rank: whether the group's gradient has to be taken again, in two passes."""
        if self.steps.backend.is_sharded or self.steps.backend.scaler:  # These cannot take a gradient back.
            self._is_retest_due = True
            return False
        own = [to_device(part.batch, torch.device("cpu")) for part in group.parts if not part.is_dummy]
        batches = list(chain.from_iterable(self.world.gather(own)))
        for batch in batches if len(batches) > 1 else ():
            if not self.takes_two_passes:
                self._is_retest_due = True
                self._test(batch)
        return self.takes_two_passes

    def plan_update(self, batches: Sequence[Any], step: int) -> AccumulationGroup | None:
        """Count this rank's micro-batches, and stop if the update would depend on how it is split."""
        is_split = len(batches) > 1 or self.world.size > 1
        self._is_retest_due |= step in RETEST_STEPS and self._may_switch_to_two_passes
        group = self.plan(batches, is_split=is_split)
        if is_split and self.fault:
            raise self.fault
        return group

    def plan(self, batches: Sequence[Any], *, is_split: bool, keeps_empty: bool = False) -> AccumulationGroup | None:
        """Count this rank's batches, after testing those that can tell something new. Every rank calls this."""
        if self.objective.criterion is not self._criterion:
            self._criterion = self.objective.criterion
            self._start_over()
        self._is_split |= is_split
        waiting = list(batches)
        while self._needs_test(is_split):
            while waiting and not self._is_worth_testing(waiting[0], is_split):
                waiting.pop(0)
            offers = self.world.gather(bool(waiting))
            if not any(offers):
                break
            source_rank = offers.index(True)
            offer = to_device(waiting.pop(0), torch.device("cpu")) if self.world.rank == source_rank else None
            before = list(self._candidates)
            self._test(self.world.broadcast(offer, source_rank))
            if list(self._candidates) != before:
                waiting = list(batches)  # Those that were passed over may now have something to tell.
        return count_group(batches, self._rule_for, self.world, keeps_empty=keeps_empty or self.takes_two_passes)

    def align(self, scores: Tensor, labels: Tensor, batch: Any) -> Aligned:
        if self.objective.has_classes_last and self.alignment.classes_second:
            self.alignment = replace(self.alignment, classes_second=False)
        return self.alignment.align(scores, labels, batch)

    def _start_over(self) -> None:
        """Forget all, for a new loss."""
        criterion, has_step = self.objective.criterion, self.trial.step is not None
        ignored = loss_setting(criterion, "ignore_index")
        self.alignment = Alignment(
            classes_second=is_stock_loss(criterion),
            loss=torch_loss_of(criterion),
            ignored=ignored if isinstance(ignored, int) else IGNORED,
        )
        counts_itself = criterion is None and hasattr(self.objective.model, "count_targets") and not has_step
        self._is_declared = self.objective.count is not None or counts_itself
        self._is_stock = is_stock_loss(criterion) and not has_step
        self._is_compiled_function = criterion is not None and not has_step
        self._is_compiled_function &= not self._is_stock or self.objective.count == WHOLE_BATCH
        self.takes_two_passes = self._is_compiled_function and self.objective.count == WHOLE_BATCH
        self.fault: Exception | None = None
        """Why the losses of several batches cannot be added up, if they cannot."""
        self.rule = EXAMPLES
        self._has_rule = False
        self._candidates: dict[CountRule, float] = {}
        """The rules that have held so far, the likeliest first, each with its count of `_first_batch`."""
        self._refuted: set[CountRule] = set()
        self._first_batch: Any = None
        self._carried_batch: Any = None
        """A batch that was too little to tell anything, and is tested again together with the next."""
        self._untested_masks: list[Mask] = []
        self._constant_labels: dict[Path, float] = {}
        """Labels that have had a single value in every test, as in batches without a positive."""
        self._weights = fingerprint(loss_setting(criterion, "weight")) if self._is_stock else None
        self._known_forms = 1
        self._tests = 0
        self._outputs_join = False
        """Whether the joined outputs of a batch's parts have given the loss of the whole, so two passes could work."""
        self._is_split = self._is_retest_due = self._has_met_empty_batch = False

    @property
    def _may_switch_to_two_passes(self) -> bool:
        """Whether a count serves for now, and two passes could take over."""
        return self._outputs_join and self._is_split and not self.takes_two_passes

    def _rule_for(self, batch: Any) -> CountRule:
        default = self.objective.rule_for(batch)
        if not self._has_rule:
            self.rule = default
        return self.rule

    # Which batches are tested.

    def _needs_test(self, is_split: bool) -> bool:
        if self.fault or (self._tests >= MOST_TESTS and not self._is_retest_due):
            return False
        if self._candidates:
            is_unsettled = (
                len(self._candidates) > 1
                or self._is_retest_due
                or self._carried_batch is not None
                or self._awaits_empty_batch()
            )
            is_unsettled |= bool(self._constant_labels)
            return bool(self._untested_masks) or (is_unsettled and not self.takes_two_passes)
        if self._is_declared:
            may_divide = self.trial.step is not None and self.is_for_training
            return self.is_on and (may_divide or (self.finds_targets and not self._is_stock))
        if self._is_stock:
            return self.is_on and is_split and self.is_for_training
        return self.is_on or (self._is_compiled_function and is_split)

    def _awaits_empty_batch(self) -> bool:
        """A batch with a count of 0 is dropped, which is right only if it then adds nothing to the loss."""
        return not self._has_met_empty_batch and next(iter(self._candidates)) not in (EXAMPLES, self.objective.rule)

    def _is_worth_testing(self, batch: Any, is_split: bool) -> bool:
        if not self._candidates:
            # A lazy layer draws its first weights in training itself, unless the first update depends on the test.
            may_wait = self._is_stock or not is_split
            return self.objective.rule_for(batch).count(batch) > 0 and not (may_wait and self.trial.has_lazy_layers())
        if self._is_retest_due or (
            self._carried_batch is not None and fingerprint(batch) != fingerprint(self._carried_batch)
        ):
            return True
        if self._constant_labels and not self._constant_labels.items() <= _constant_labels(batch).items():
            return True
        with suppress(RuntimeError, LookupError, TypeError):
            if not all(mask(batch).all() for mask in self._untested_masks):
                return True
        # The batch tells the candidates apart if its counts are not the same multiple of the first batch's for all.
        growth = [count_of(rule, batch) / first for rule, first in self._candidates.items()]
        if not growth[0] and self._awaits_empty_batch():
            return True
        is_alike = all(math.isclose(each, growth[0]) for each in growth if not math.isnan(each))
        return not is_alike or len({rule.is_sum for rule in self._candidates}) > 1

    def _sample(self, batch: Any) -> tuple[Any, int | None]:
        """`batch`, joined to another where it tells too little alone, and the row at which the two meet."""
        rules = list(self._candidates)
        is_one_row = count_rows(batch) == 1
        is_empty = bool(rules) and count_of(rules[0], batch) == 0
        is_indecisive = (
            len(rules) > 1 and not self._is_retest_due and distinct_weightings(rules, best_cut(batch, rules)) < 2
        )
        others = [self._carried_batch, self._first_batch if is_one_row or is_empty or is_indecisive else None]
        for other in (other for other in others if other is not None):
            with suppress(ValueError):
                return join_batches(*(cropped_alike(other, batch) if is_one_row else (other, batch))), count_rows(other)
        with suppress(ValueError):
            return (join_batches(batch, batch), 1) if is_one_row else (batch, None)
        return batch, None

    # The test.

    def _test(self, batch: Any) -> None:
        default = self.objective.rule_for(batch)
        is_first = not self._candidates
        if self.is_for_training:
            self.steps.training_mode.restore()
        if not self._is_retest_due:
            self._tests += 1
        self.trial.build_lazy_layers(batch)
        sample, seam = self._sample(batch)
        is_own_copy = seam is not None and self._carried_batch is None and self._first_batch is None
        self._carried_batch = None
        self._is_retest_due = False
        constant = _constant_labels(sample) if self._is_compiled_function and not self._is_declared else {}
        self._constant_labels = constant if is_first else dict(self._constant_labels.items() & constant.items())
        try:
            whole = self.trial.run(sample)
        except Exception as error:
            if is_first and self.is_on and not (self._is_declared or self._is_stock):
                error.add_note(f"This came from stoker's test of how the loss adds up. To leave that out: {_SAY_COUNT}")
                self.fault = error
            self._adopt(list(self._candidates)[:1] or [default], batch)
            self._untested_masks = []
            self._has_met_empty_batch = True
            return
        if is_first and self.is_on and self.is_strict and self.is_for_training:
            self._refuse_meaningless_loss(sample, whole)

        found = [] if self._is_declared or self._is_stock else list(candidate_rules(sample, whole.watch))
        if self.finds_targets and self.is_on:
            with suppress(Exception):
                self._find_targets(sample, whole, [rule.mask for rule in found if rule.mask])
        if self._is_declared or (self.takes_two_passes and not is_first):
            self._adopt(list(self._candidates) or [default], batch)
            return
        ranks = self._rules_to_try(default, found, sample, whole)
        rules = list(ranks)
        self._has_met_empty_batch |= any(count_of(rule, batch) == 0 for rule in list(self._candidates)[:1])
        if whole.loss == 0 or not math.isfinite(whole.loss):
            self._note_empty_loss(batch, [rule for rule in rules if ranks[rule] < UNSEEN])
            return

        holding = self._rules_that_hold(sample, seam, whole, [rule for rule in rules if count_of(rule, sample) > 0])
        self._refuted |= set(rules) - set(holding)
        self.joiner.averages_numbers = self.takes_two_passes and self._has_router()
        if not holding:  # The default only weights what is logged.
            self._adopt([default.summed() if self.rule.is_sum else default], batch)
            return
        self._adopt([rule for rule in holding if ranks[rule] < UNSEEN] or holding, batch)
        has_few_rows = self._outputs_join and count_rows(sample) < FEWEST_ROWS  # They may all be of one class.
        if is_own_copy and not self._is_stock:
            self._carried_batch = batch
        elif has_few_rows and bytes_in(Piece(whole.output, sample, 0)) < SMALL_BYTES:
            self._carried_batch = sample
        if self.finds_targets and not self._is_compiled_function:
            self._take_mask_of_rule(sample, whole)

    def _rules_to_try(
        self, default: CountRule, found: list[CountRule], sample: Any, whole: Attempt
    ) -> dict[CountRule, int]:
        """Each with its rank, the likeliest first."""
        rules = [default] if self._is_stock else [*self._candidates, default, *found, default.summed()]
        ranks = {rule: rank(rule, sample, whole.watch) for rule in rules if rule not in self._refuted}
        # Of so many rules, one that nothing speaks for would now and then hold by chance.
        plausible = (rule for rule in ranks if ranks[rule][0] < NEAR or not rule.needs_evidence)
        return {rule: ranks[rule][0] for rule in sorted(plausible, key=ranks.__getitem__)}

    def _note_empty_loss(self, batch: Any, seen: list[CountRule]) -> None:
        """A loss of 0 or NaN shows no more than that a rule which finds no target may be right."""
        without_targets = [rule for rule in self._candidates or seen if count_of(rule, batch) == 0]
        if self._candidates:
            self._adopt(without_targets or list(self._candidates)[:1], batch)
        else:
            self._carried_batch = batch
            if self.is_for_training and self._is_compiled_function:
                self._tests -= 1  # The loss may be 0 for all of a warm-up, so this test does not count.
            self.rule, self._has_rule = (without_targets[0], True) if without_targets else (self.rule, False)

    def _rules_that_hold(
        self, sample: Any, seam: int | None, whole: Attempt, rules: list[CountRule]
    ) -> list[CountRule]:
        """Those by which the parts add up to the whole. If none do, this sets `takes_two_passes` or `fault`."""
        trial = self.trial
        cut = best_cut(sample, rules, seam)
        if whole.watch.classifies_rows and count_rows(sample) > 7 and self.steps.backend.device.type != "cpu":
            cut = None  # The labels of a part would be out of range, which ends a process on a GPU.
        if self._outputs_join and cut and not any(self.joiner.axes.values()):  # A repeat needs to test only the loss.
            with suppress(Exception):
                return self._rules_of_function(cut, [self._piece(trial.run(part), part) for part in cut.parts], rules)
        may_join = self._is_compiled_function and self._depends_on_output_alone(sample, whole)
        is_noisy = not is_near(trial.run(sample, seed=1).loss, whole.loss, trial.tolerance / 10)

        holding = self._compare(cut, whole, rules, may_join=may_join, is_noisy=is_noisy)
        was_cut = holding is not None
        if was_cut and not (holding or self.takes_two_passes):
            # The rows may be steps in time, with the examples along the second axis.
            across = best_cut(sample, rules, axis=1)
            holding = self._compare(across, None, rules, may_join=may_join, is_noisy=is_noisy)
        if was_cut and not (holding or self.takes_two_passes or is_noisy):
            # A layer may take its first weights from the batch, and so differ between the whole and each part.
            with suppress(Exception), trial.sandbox():
                trial.warm_up(sample)
                holding = self._compare(cut, None, rules, may_join=may_join, is_noisy=False)
        if holding or self.takes_two_passes:
            return holding or []
        if self._has_router():  # Its balancing term is by definition a statistic of the micro-batch.
            with suppress(Exception):
                if may_join and cut:
                    self._test_without_balancing(cut, whole, rules)
            return [] if self.takes_two_passes else rules[:1]
        if was_cut and (is_noisy or not self._is_sequence(sample, whole)):
            self._fail(self._mismatch())
            return []
        return self._rules_without_cut(sample, whole, rules, may_join=may_join, is_sequence=was_cut)

    def _compare(
        self, cut: Cut | None, whole: Attempt | None, rules: list[CountRule], *, may_join: bool, is_noisy: bool
    ) -> list[CountRule] | None:
        """None if the batch cannot be cut, or its parts cannot be run."""
        if cut is None:
            return None
        trial = self.trial
        try:
            whole = whole or trial.run(cut.whole)
            parts = [trial.run(part) for part in cut.parts]
        except Exception:
            return None
        losses = losses_within(whole.loss, [part.loss for part in parts], trial.tolerance)
        if may_join:
            pieces = [self._piece(*each) for each in zip(parts, cut.parts, strict=True)]
            self.joiner.learn_axes(self._piece(whole, cut.whole), pieces)
            with suppress(Exception):
                joined, _ = self.loss.of_joined(pieces)
                others = [trial.run(cut.whole, seed=seed).loss for seed in range(NOISY_RUNS if is_noisy else 0)]
                noise = 9 * math.sqrt(finite_variance(others)) + 0.05 * abs(whole.loss) * is_noisy
                if abs(joined - whole.loss) <= losses.margin + noise:
                    self._outputs_join = True
                    return self._rules_of_function(cut, pieces, rules)
        if is_noisy:
            return self._rules_under_noise(cut, rules)
        holding = agreeing(rules, cut, losses)
        # The losses of a new model's rows are much alike. A single row stands out most.
        if holding and cut.at > 1 and not self._is_stock and count_rows(cut.parts[0]) == cut.at:
            with suppress(Exception):
                other = cut_at(cut.whole, 1)
                again = losses_within(whole.loss, [trial.run(part).loss for part in other.parts], trial.tolerance)
                holding = agreeing(holding, other, again) if all(map(math.isfinite, again.parts)) else holding
        return holding

    def _rules_of_function(self, cut: Cut, pieces: list[Piece], rules: list[CountRule]) -> list[CountRule]:
        rules = self.loss.rules_that_hold(cut, pieces, rules)
        self.takes_two_passes |= not rules and self.is_strict
        return [] if self.takes_two_passes else rules

    def _test_without_balancing(self, cut: Cut, whole: Attempt, rules: list[CountRule]) -> None:
        """The rest of a compiled loss may still need two passes. The term is among the output's single numbers."""
        pieces = [self._piece(self.trial.run(part), part) for part in cut.parts]
        self.joiner.learn_axes(self._piece(whole, cut.whole), pieces)
        outputs = [map_tensors(lambda each: each if each.ndim else each * 0, piece.output) for piece in pieces]
        pieces = [piece._replace(output=output) for piece, output in zip(pieces, outputs, strict=True)]
        self._rules_of_function(cut, pieces, rules)

    def _rules_under_noise(self, cut: Cut, rules: list[CountRule]) -> list[CountRule]:
        """Give each row the same draws in the whole and in its part. Where that fails, compare averages."""
        trial = self.trial
        with suppress(Exception):
            draws = Draws(count_rows(cut.whole))
            whole = trial.run(cut.whole, draws=draws).loss
            again = trial.run(cut.whole, seed=1, draws=draws.of_part(slice(None))).loss
            rows = (slice(cut.at), slice(cut.at, None))
            parts = [trial.run(part, draws=draws.of_part(own)).loss for part, own in zip(cut.parts, rows, strict=True)]
            is_exact = draws.is_faithful and is_near(again, whole, trial.tolerance / 10)
            if self.world.broadcast(is_exact and count_rows(cut.parts[0]) == cut.at):
                return agreeing(rules, cut, losses_within(whole, parts, trial.tolerance))
        runs = [[trial.run(batch, seed=seed) for seed in range(NOISY_RUNS)] for batch in (cut.whole, *cut.parts)]
        if len({run.watch.means[-1].divisor for run in runs[0] if run.watch.means}) > 1:
            return []  # What it is a mean over is itself drawn at random.
        values = [[run.loss for run in each if math.isfinite(run.loss)] or [math.nan] for each in runs]
        whole, *parts = map(fmean, values)
        error = math.sqrt(sum(map(finite_variance, values)) / NOISY_RUNS)
        return agreeing(rules, cut, Losses(whole, parts, 6 * error + 0.05 * abs(whole)))[:1]

    def _rules_without_cut(
        self, batch: Any, whole: Attempt, rules: list[CountRule], *, may_join: bool, is_sequence: bool
    ) -> list[CountRule]:
        """For a batch that is no stack of examples, such as a graph or a single sequence."""
        watch = whole.watch
        if self._is_stock and not watch.classifies_rows:
            return rules
        if may_join:
            self.joiner.axes = {}
            with suppress(Exception):
                pieces = self.loss.disturbed([self._piece(whole, batch)] * 2, 1.0)
                first, second = self.loss.of_joined(pieces)[0], self.loss.of_joined(pieces[::-1])[0]
                if is_near(first, second, 1e-4):  # Labels that point at rows would make the order matter.
                    # Two copies of a batch show whether the loss is a mean, but not over what.
                    divisors = {mean.divisor for mean in watch.means} - {None}
                    seen = [rule for rule in rules if rule.is_sum or divisors == {count_of(rule, batch)}]
                    return self._rules_of_function(Cut(None, (batch, batch), 0), pieces, seen)
        # A loss that is one plain mean has shown its count.
        plain = [mean for mean in watch.means if is_near(mean.value, whole.loss, 1e-6)]
        if plain and (plain[0].function or not is_sequence) and not watch.classifies_rows:
            divisor = plain[0].divisor
            counts = {rule: None if rule.is_sum else count_of(rule, batch) for rule in rules}
            exact = [rule for rule, count in counts.items() if count and divisor and is_near(count, divisor, 1e-5)]
            by_channel = [rule for rule, count in counts.items() if count and divisor and divisor % count == 0]
            if seen := exact or by_channel[:1] or [rule for rule in rules if rule.is_sum and divisor is None]:
                return seen
        self._fail(
            self._mismatch()
            if watch.classifies_rows or is_sequence
            else "To accumulate gradients correctly, stoker must know what your loss averages over. It cannot test "
            f"that on a batch that it cannot slice, such as a graph. {_SAY_COUNT}"
        )
        return []

    def _fail(self, message: str) -> None:
        self.fault = InputError(message) if self.is_on and self.is_strict else None

    def _mismatch(self) -> str:
        start = "This loss depends on how a batch is split, and no count of its examples or labels makes up for that."
        if self.objective.criterion is not None and self.trial.step is None:
            return (
                f"{start} The model mixes the rows of a batch, or the loss reads more than the model's output. For the "
                "result of one large batch, have the model return each row's own values, as tensors or a tuple of "
                f"them, and combine the rows in the loss. {_SAY_COUNT}"
            )
        place = "forward" if self.trial.step is None else "train_step" if self.is_for_training else "eval_step"
        return (
            f"{start} For the result of one large batch, move the loss out of {place} and give it to "
            f"compile(loss=...). {_SAY_COUNT}"
        )

    def _depends_on_output_alone(self, sample: Any, whole: Attempt) -> bool:
        """Not so a loss that reads what the forward pass has left in the model, as `vae.kl`."""
        try:
            apart, again = (self.loss.of(whole.output, whole.y, seed) for seed in (0, 1))
        except Exception:
            return False
        if apart == again and not is_near(apart, whole.loss, 1e-6):
            return False
        with suppress(ValueError):
            sample = rows_of(sample, slice(2))  # An evaluation's batch may be too large for a graph.
        return self.steps.backend.is_sharded or not self.trial.loss_reads_more_than_output(sample)

    def _is_sequence(self, sample: Any, whole: Attempt) -> bool:
        """The order of examples does not matter to a loss. That of the steps of one sequence does."""
        with suppress(Exception):
            return not is_near(self.trial.run(rows_of(sample, slice(None, None, -1))).loss, whole.loss, 1e-5)
        return False

    def _has_router(self) -> bool:
        modules = self.objective.model.named_modules()
        return any(_ROUTER.search(f"{name.rpartition('.')[2]} {type(module).__name__}") for name, module in modules)

    def _piece(self, attempt: Attempt, batch: Any) -> Piece:
        output = map_tensors(lambda each: each.float() if each.dtype.itemsize == 2 else each, attempt.output)
        return Piece(output, attempt.y, count_rows(batch))

    def _adopt(self, rules: list[CountRule], batch: Any) -> None:
        """Go on with the first of `rules`, in the unit that counts have had so far."""
        default = self.objective.rule_for(batch)
        earlier = next(iter(self._candidates), None)
        if earlier is None:
            self._first_batch = tree_map_only(Tensor, torch.clone, batch)
        counts = {rule: count_of(rule, self._first_batch) for rule in rules}
        growth = {rule: count_of(rule, batch) / count for rule, count in counts.items() if count > 0}
        # Rules that differ on a batch which has not told them apart never will be.
        likeliest = next(iter(growth.values()), 0.0)
        self._candidates = {rule: counts[rule] for rule in growth if math.isclose(growth[rule], likeliest)}
        self._candidates = self._candidates or {rules[0]: 1.0}
        best, count = next(iter(self._candidates.items()))
        if earlier not in (None, best):
            self.unit = self.rule.count(self._first_batch) / count or 1.0
        elif self.unit is None:
            keeps_unit = default not in self._refuted and (self.objective.criterion is not None or default is EXAMPLES)
            self.unit = (count_of(default, batch) / count if keeps_unit else 0) or 1.0

        def count_in_unit(batch: Any) -> float:
            counted = count_of(best, batch)
            # Validation data may come in another form than the batch that was tested.
            return default.count(batch) if math.isnan(counted) else counted * (self.unit or 1.0)

        self.rule = best if best is default and self.unit == 1 else replace(best, count=count_in_unit)
        self._has_rule = True

    # What else the test shows.

    def _refuse_meaningless_loss(self, sample: Any, whole: Attempt) -> None:
        steps, fault = self.steps, None
        if self.trial.step is None:
            with suppress(Exception):
                fault = None if self._is_declared else fault_of_language_model(self.trial, sample, whole)
        elif (accumulation := steps.grad_accumulation_steps) > 1 and whole.loss:
            with self.trial.sandbox():
                steps.grad_accumulation_steps = 1
                undivided = [self.trial.run(sample).loss]
            # Two is left out, since half of a loss is a loss too.
            if accumulation > 2 and (means := whole.watch.means) and means[-1].divisor == accumulation:
                undivided += [mean.value for mean in means[:-1] if mean.divisor]
            if any(is_near(whole.loss * accumulation, loss, 1e-4) for loss in undivided):
                fault = (
                    "train_step divides its loss by the accumulation, but each micro-batch is weighted already. "
                    "Take the division out."
                )
        if fault:
            raise InputError(fault)

    def _find_targets(self, sample: Any, whole: Attempt, masks: list[Mask]) -> None:
        """Which output belongs to which label, and which labels the loss leaves out, for the metrics."""
        masks, self._untested_masks = self._untested_masks if self._candidates else masks, []
        scores, labels, watch = scores_in(whole.output), labels_in(sample), whole.watch
        if scores is None or labels is None:
            return
        labels = labels.to(scores.device)
        if not self._candidates:
            alignment = replace(self.alignment, masks=())
            if len(set(watch.ignored)) == 1:
                alignment = replace(alignment, ignored=watch.ignored[0])
            only_loss = watch.losses[0] if len(set(watch.losses)) == 1 else None
            self.alignment = replace(alignment.measured(scores, labels, watch.picks), loss=alignment.loss or only_loss)

        def loss_with(changed: Tensor) -> float:
            output = map_tensors(lambda tensor: changed if tensor is scores else tensor, whole.output)
            return self.loss.of(output, whole.y)

        # A mask picks the targets if the outputs that it leaves out have no bearing on the loss.
        for mask in masks if self._is_compiled_function else ():
            changed = scores.clone()
            aligned = self.alignment.align(changed, labels, sample)
            kept = self.alignment.fit_mask(mask(sample), aligned.labels)
            if kept is not None and kept.all():
                self._untested_masks.append(mask)
            elif kept is not None and kept.any():
                noise = torch.rand(aligned.scores[~kept].shape, generator=torch.Generator().manual_seed(0))
                aligned.scores[~kept] = noise.to(changed)
                if loss_with(scores) == loss_with(changed) and not torch.equal(changed, scores):
                    self.alignment = replace(self.alignment, masks=(*self.alignment.masks, mask))

    def _take_mask_of_rule(self, sample: Any, whole: Attempt) -> None:
        """For a loss inside the model: the places that the rule counts are the targets, if it scored just so many."""
        mask = self.rule.mask
        is_scored = mask and any(len(labels) == mask(sample).sum() for _, labels in whole.watch.picks)
        self.alignment = replace(self.alignment, masks=(mask,) if mask and is_scored else ())


def _constant_labels(batch: Any) -> dict[Path, float]:
    labels = {path: each for path, each in tensors_in(split_batch(batch)[1]).items() if each.layout == torch.strided}
    firsts = {path: each.flatten()[0].item() for path, each in labels.items() if each.ndim and each.numel()}
    return {path: first for path, first in firsts.items() if (labels[path] == first).all()}
