"""Gives a run the length that its time budget allows, changes that on the way, and records it for a replay."""

import math
from dataclasses import dataclass, replace
from itertools import count, islice
from statistics import fmean
from typing import Any

from stoker.callbacks.base import Callback, Logs
from stoker.callbacks.validation import Validation
from stoker.run.run import Run
from stoker.runner.callbacks import FirstEvaluation
from stoker.runner.plan import WARMUP_SHARE, Plan
from stoker.runner.schedule import PlanChange, ResizableSchedule
from stoker.runtime import clock, console
from stoker.runtime.errors import InputError
from stoker.runtime.weights import count_parameters
from stoker.settings import TrainingSettings
from stoker.trainer import Trainer

AIM = 0.95
"""The share of the budget at which a run is planned to end."""
EARLIEST = 0.91
LATEST = 0.97
"""The plan stands while the expected end lies between these."""
LEAST_CHANGE = 0.1
"""Of the updates that are left. A smaller error can still be made up later."""
FEWEST_UPDATES = 3
EVALUATION_SHARE = 0.04
LAST_EVALUATIONS = 2
"""One after the last step, and one of the saved model."""
EXIT_SECONDS = 1.0
SAVED_BYTES_PER_SECOND = 2e8


def seconds_to_limit(settings: TrainingSettings) -> float | None:
    """What `--time-limit` leaves."""
    if not settings.time_limit:
        return None
    return max(clock.seconds_in(settings.time_limit) - clock.elapsed() - 2 * EXIT_SECONDS, 0)


def ending_seconds(trainer: Trainer) -> float:
    """To write best/, final/ and the last checkpoint, and to leave Python."""
    trained = count_parameters(weight for weight in trainer.module.parameters() if weight.requires_grad)
    return EXIT_SECONDS + 20 * trained / SAVED_BYTES_PER_SECOND


def evaluation_cost(plan: Plan) -> float:
    """In updates, before one has been timed. Scoring an example costs about a third of training on it."""
    return max(size / (3 * plan.batch.examples_per_update), 0.1) if (size := plan.task.validation_size) else 0.0


def seconds_per_update(plan: Plan, trainer: Trainer, seconds: float, *, step_optimizer: bool = False) -> float:
    """Time the run's first micro-batches for about so many `seconds`. Only a dry run may step the optimizer."""
    dataset = plan.task.loader.examples
    optimizer_seconds = []
    examples = 0
    start = clock.now()
    for batch in islice(plan.micro_batches(count()), 100):
        prepared = trainer.prepare_batches([dataset.fetch(batch)], {})
        optimizer_seconds.append(trainer.dry_step(prepared, step_optimizer=step_optimizer))
        examples += len(batch.indices)
        if trainer.world.any(clock.now() - start >= seconds):
            break
    per_example = (clock.now() - start - sum(optimizer_seconds)) / examples
    per_rank = min(plan.batch.examples_per_update, len(dataset)) / trainer.world.size
    return max(*trainer.world.gather(per_example * per_rank + fmean(optimizer_seconds)), 1e-6)


def plan_for_budget(plan: Plan, trainer: Trainer) -> Plan:
    """The first plan of a run with a budget: time a few updates, and take as many as will fit."""
    settings = plan.settings
    first_step = plan.first_step
    budget = clock.seconds_in(settings.time_budget or "")
    step_time = seconds_per_update(plan, trainer, min(budget / 100, 1.0))
    cost = evaluation_cost(plan)
    evaluations = plan.evaluates_first + LAST_EVALUATIONS
    fixed = max(trainer.world.gather(clock.elapsed())) + ending_seconds(trainer) + evaluations * cost * step_time
    room = (AIM * budget - fixed) / step_time
    if room < min(FEWEST_UPDATES, plan.max_steps - first_step):
        least = 1.2 * (fixed + FEWEST_UPDATES * step_time) / AIM  # No two starts take quite the same time.
        rounded = math.ceil(least) if least < 300 else 60 * math.ceil(least / 60)
        raise InputError(
            f"--time-budget {settings.time_budget} is too short: starting, evaluating and saving take about "
            f"{console.duration(fixed)}, and an update {step_time:.2g} s. "
            f"The least that would do is {clock.spelt(rounded)}."
        )
    interval = settings.eval_steps
    if interval is None:
        interval = _interval(min(int(room), plan.max_steps - first_step), cost, is_timed=plan.evaluates_first)
    total = min(_last_step(first_step, room, interval, cost), plan.max_steps)
    warmup = settings.warmup_steps
    if plan.task.settings.warmup_steps is None:
        warmup = int(total * WARMUP_SHARE)
    elif settings.is_picked("warmup_steps"):
        warmup = min(warmup or 0, total // 4)
    change = PlanChange(first_step, total, interval)
    settings = replace(settings, plan_changes=(str(change),), warmup_steps=warmup)
    trainer.scheduler.begin_with(change, warmup or 0)
    return replace(plan, settings=settings, total_steps=total, seconds_per_update=step_time)


class FollowPlan(Callback):
    """Gives a run the length and the evaluations that its changes of plan say."""

    def __init__(self, plan: Plan, validation: Validation | None) -> None:
        self.plan = plan
        self.validation = validation

    @property
    def changes(self) -> list[PlanChange]:
        schedule: ResizableSchedule = self.scheduler
        return schedule.changes

    def on_train_begin(self, logs: Logs) -> None:
        self._follow(self.trainer.steps_done)

    def on_rollback(self, step: int) -> None:
        self._follow(step)

    def on_after_step(self, step: int) -> None:
        if any(change.step == step for change in self.changes):
            self._follow(step)

    def _follow(self, step: int) -> None:
        self.present = [self.changes[0], *(change for change in self.changes if change.step <= step)][-1]
        duration = self.trainer.fit_state.duration
        duration.max_steps = duration.total_steps = self.present.total
        duration.epochs = math.ceil(self.present.total / duration.steps_per_epoch)
        if self.validation and self.plan.settings.eval_steps is None:
            self.validation.every_steps = self.present.eval_steps


@dataclass
class _StepTime:
    """Seconds per update, of late."""

    seconds: float = 0.0
    updates: float = 0.0

    @property
    def value(self) -> float:
        return max(self.seconds / self.updates, 1e-6)

    def add(self, seconds: float, horizon: float) -> None:
        kept = math.exp(-seconds / max(horizon, 3 * seconds, 1e-6))
        self.seconds = kept * self.seconds + seconds
        self.updates = kept * self.updates + 1


class TimeBudget(FollowPlan):
    """Makes the changes of plan itself, by rank 0's clock, and writes each to config.json before it takes effect."""

    def __init__(self, plan: Plan, validation: Validation | None, first: FirstEvaluation | None) -> None:
        super().__init__(plan, validation)
        self.first = first
        self.budget = clock.seconds_in(plan.settings.time_budget or "")
        self.folder = Run(plan.settings.output_dir).folder
        self.spent_before = 0.0
        if plan.seconds_per_update is None:
            self.spent_before = self.folder.summary().get("budget", {}).get("spent", 0.0)
        self.step_time = _StepTime(plan.seconds_per_update, 1) if plan.seconds_per_update else _StepTime()
        self.stored_spent = 0.0
        self.timed_updates = 0
        self.timed_seconds = 0.0
        self.evaluation_seconds = 0.0
        """Of an evaluation that has yet to be counted in updates. In those it keeps up if the machine slows down."""
        self.cost = evaluation_cost(plan)
        self.is_cost_timed = False
        self.has_evaluated = False
        self.updated_at = 0.0
        self.ended_at: float | None = None

    @property
    def spent(self) -> float:
        return self.spent_before + clock.elapsed()

    def on_train_begin(self, logs: Logs) -> None:
        self.ending_seconds = ending_seconds(self.trainer)  # type: ignore[arg-type]
        if self.spent_before:
            console.say(f"{console.duration(max(self.budget - self.spent, 0))} of the time budget is left.")
        self._note_time()
        self.on_rollback(self.trainer.steps_done)

    def on_rollback(self, step: int) -> None:
        self._record([self.changes[0], *(change for change in self.changes[1:] if change.step <= step)], step)
        self.ended_at = None

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        now = clock.now()
        if self.ended_at is not None:  # A launch's first update pays for warming up and compiling.
            self.step_time.add(now - self.ended_at, horizon=(self.budget - self.spent) / 5)
            self.timed_updates += 1
            self.timed_seconds += now - self.ended_at
        self.updated_at = now

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        self.has_evaluated = True
        self._note_time()

    def on_after_step(self, step: int) -> None:
        if self.first and self.first.seconds:
            self.evaluation_seconds = self.first.seconds
            self.first = None
        if self.has_evaluated and self.ended_at is not None and self.updated_at > self.ended_at:
            self.evaluation_seconds = clock.now() - self.updated_at
        self.has_evaluated = False
        self._note_time()
        if self.spent - self.stored_spent > max(self.budget / 100, 1.0):  # So that time before a kill counts too.
            self.stored_spent = self.spent
            self.trainer.run_log.write_summary("running")
        if change := self.trainer.world.gather(self._better_plan(step))[0]:
            self._record([*self.changes, change], step)
            self.trainer.run_log.event("replan", total_steps=change.total, eval_steps=change.eval_steps)
            console.record(f"After step {step}, the run is planned for {console.counted(change.total, 'update')}.")
        self.ended_at = clock.now()

    def on_train_abort(self, error: BaseException) -> None:
        self._note_time()

    def on_train_end(self, logs: Logs) -> None:
        self._note_time()
        if self.trainer.steps_done == self.plan.max_steps and self.spent < 0.85 * self.budget:
            console.say("The run ends before its time is up, since more epochs would overfit or were not asked for.")
        elif self.spent > 1.03 * self.budget:
            console.say(f"The run took {console.duration(self.spent)}, which is more than its budget.")

    def _better_plan(self, step: int) -> PlanChange | None:
        present = self.present
        is_timed = self.timed_updates >= 10 or self.timed_seconds > self.budget / 50
        if step >= present.total or not (is_timed or self.spent > AIM * self.budget):
            return None
        step_time = self.step_time.value if self.step_time.updates else math.inf
        if self.evaluation_seconds:
            self.cost = self.evaluation_seconds / step_time
            self.is_cost_timed = True
            self.evaluation_seconds = 0.0

        def last_step(share: float, interval: int) -> int:
            room = (share * self.budget - self.spent - self.ending_seconds) / step_time - LAST_EVALUATIONS * self.cost
            return min(_last_step(step, room, interval, self.cost), self.plan.max_steps)

        interval = self.validation.every_steps if self.validation else 0
        is_ours = self.validation and self.plan.settings.eval_steps is None
        is_too_often = is_ours and self.is_cost_timed and 0 < interval < self.cost / (2 * EVALUATION_SHARE)
        is_on_time = last_step(EARLIEST, interval) <= present.total <= last_step(LATEST, interval)
        error = abs(last_step(AIM, interval) - present.total) / (present.total - step)
        if not is_too_often and (is_on_time or error < LEAST_CHANGE):
            return None
        if is_ours:
            wanted = _interval(last_step(AIM, 0) - self.changes[0].step, self.cost, is_timed=self.is_cost_timed)
            # A new interval can put an evaluation right after the last, so a small gain is not worth one.
            interval = interval if interval / 2 < wanted < 2 * interval else wanted
        return PlanChange(step, last_step(AIM, interval), interval)

    def _record(self, changes: list[PlanChange], step: int) -> None:
        if changes != self.changes and self.trainer.world.is_main:
            self.folder.amend_config(plan_changes=[str(change) for change in changes])
        self.changes[:] = changes
        self._follow(step)

    def _note_time(self) -> None:
        summary: dict[str, Any] = self.trainer.run_log.summary
        summary["budget"] = {"seconds": self.budget, "spent": round(self.spent, 3)}


def _interval(updates: int, cost: float, *, is_timed: bool) -> int:
    """Up to ten evaluations, in a small share of the time. A guess at their cost is put to the test halfway."""
    interval = max(updates / 10, cost / EVALUATION_SHARE, 10)
    if not is_timed and cost < 2 * EVALUATION_SHARE * updates:
        interval = min(interval, max(updates / 2, 1))
    return math.ceil(interval) if cost else 0


def _last_step(step: int, room: float, interval: int, cost: float) -> int:
    """How far the time of `room` updates leads from `step`, if every `interval` there is an evaluation of `cost`."""
    to_next = interval - step % interval if interval else math.inf
    if room <= to_next + cost:
        return step + max(int(min(room, to_next)), 1)
    rounds, rest = divmod(room - to_next - cost, interval + cost)
    return step + int(to_next + rounds * interval + min(rest, interval))
