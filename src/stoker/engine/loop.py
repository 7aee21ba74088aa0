"""The one training loop."""

import math
import time
import warnings
from dataclasses import dataclass
from typing import Any

from stoker.engine.batches import as_list
from stoker.engine.feed import Feed
from stoker.engine.state import FitState, Position
from stoker.engine.totals import means, merge
from stoker.engine.turns import update_in_turns
from stoker.engine.update import Steps, update
from stoker.engine.window import Window
from stoker.runtime import console
from stoker.runtime.errors import InputError, NonFiniteError
from stoker.runtime.modes import RunningStatistics, TrainingMode

MOST_SKIPS_IN_A_ROW = 100


@dataclass
class Loop:
    """Runs epochs of steps from wherever `state` stands. A fit with a run folder adds checkpoints in a subclass."""

    steps: Steps
    state: FitState
    feed: Feed
    on_nonfinite: str
    stateful_metrics: frozenset[str]

    def __post_init__(self) -> None:
        self.callbacks = self.steps.callbacks
        self.world = self.steps.backend.world
        self.mode = TrainingMode(self.steps.backend.module)
        self.statistics = RunningStatistics(self.steps.backend.module)
        self.check = self.steps.check_of_training()
        self.update = update_in_turns if self.steps.optimizer_turns else update
        self.zero_rate_step: float = -1
        self.skips_in_a_row = 0
        self.has_seen_targets = False

    def run(self) -> None:
        logs: dict[str, Any] = {}
        try:
            with self.world.detecting_lost_ranks():
                self._mark_position()
                self.callbacks("on_train_begin", logs)
                self.restore()
                while not self.state.progress.finished:
                    logs = self.run_epoch()
                self._check_ending()
                self.callbacks("on_train_end", logs)
        except BaseException as error:
            self.callbacks("on_train_abort", error)
            raise

    def run_epoch(self) -> dict[str, Any]:
        progress = self.state.progress
        duration = self.state.duration
        if not progress.in_epoch:
            progress.in_epoch = True
            progress.steps_in_epoch = 0
            progress.epoch_totals = {}
            self.begin_epoch()
        stop = self.agree_to_stop()
        while not (stop or duration.has_no_step_left(progress) or duration.ends_epoch(progress)):
            if not self.run_step():
                self._end_pass()
                break
            stop = self.after_step()
        is_cut_short = stop or (duration.has_no_step_left(progress) and not duration.ends_epoch(progress))

        progress.finished = stop or duration.is_last_epoch(progress)
        latest = {name: value for name, value in progress.last_values.items() if name in self.stateful_metrics}
        logs = means(progress.epoch_totals) | self.steps.metrics.compute() | latest
        logs["lr"] = progress.last_values.get("lr", self._learning_rate())
        self.end_epoch(logs, is_cut_short)
        return logs

    def end_epoch(self, logs: dict[str, Any], is_cut_short: bool) -> None:
        progress = self.state.progress
        self.callbacks("on_epoch_end", self.state.position.global_step, self.state.position.epoch, logs)
        progress.finished |= self.agree_to_stop()
        if not is_cut_short:  # A cut epoch stays open, so that a fork can go on with it.
            progress.epoch += 1
            progress.in_epoch = False

    def run_step(self) -> bool:
        """Take the next step. False if the pass over the data has ended instead."""
        asked = time.perf_counter()
        batches = self.read_window()
        data_seconds = time.perf_counter() - asked
        window = self.check.plan(batches, is_split=len(batches) > 1 or self.world.size > 1)
        if window is None:
            return False
        window.data_seconds = data_seconds
        if window.parts:
            self._train_on(window)
        else:
            self._pass_over("no targets")
        return True

    def leave_out_step(self) -> bool:
        """As `run_step`, but only the data, the schedule and the step number move on."""
        if not self.feed.skip_window():
            return False
        with warnings.catch_warnings(action="ignore"):  # torch warns of a scheduler stepped before its optimizer.
            self.steps.step_schedulers()
        self.state.progress.scheduler_steps += 1
        self._pass_over("left out")
        return True

    def restore(self) -> None:
        """Get ready to go on from where `state` stands."""
        self.reenter_epoch()
        if not self.state.progress.finished:
            self.feed.fast_forward(self.state.progress)

    def reenter_epoch(self) -> None:
        # Stored state is loaded after this, so a hook that must run once per epoch counts once.
        if self.state.progress.in_epoch and not self.state.progress.finished:
            self.begin_epoch()

    def begin_epoch(self) -> None:
        position = self._mark_position()
        self.steps.metrics.reset()
        self.callbacks("on_epoch_begin", position.global_step, position.epoch, {})
        self.mode.refresh()

    def read_window(self) -> list[Any]:
        return self.feed.next_window()

    def after_step(self) -> bool:
        """Called when every callback has seen the step. Returns whether to stop."""
        return self.agree_to_stop()

    def agree_to_stop(self) -> bool:
        """Whether any rank has asked to stop; if so, all now have."""
        self.state.should_stop = self.world.any(self.state.should_stop)
        return self.state.should_stop

    def _train_on(self, window: Window) -> None:
        progress = self.state.progress
        position = self._mark_position()
        self.state.window = window
        logs: dict[str, Any] = {"size": window.examples, "lr": self._learning_rate()}
        self.callbacks("on_batch_begin", position.global_step, position.local_step, logs)
        self.mode.restore()
        logs["lr"] = self._learning_rate()  # A callback may just have set it.
        if not logs["lr"]:
            self._notice_ended_schedule()

        if self.has_seen_targets:
            outcome = self.update(window, self.steps, self.statistics, logs)
        else:
            self.has_seen_targets = True
            console.record(f"Micro-batches are weighted by {self.check.description}.")
            with self.mode.finding_teachers():
                outcome = self.update(window, self.steps, self.statistics, logs)

        progress.count_step(applied=outcome.applied)
        if outcome.applied:
            self.skips_in_a_row = 0
            progress.scheduler_steps += 1
            progress.last_values = dict(logs)
            merge(progress.epoch_totals, [outcome.totals])
        else:
            logs["skipped"] = f"non-finite {outcome.nonfinite}" if outcome.nonfinite else "fp16 overflow"
        self.callbacks("on_batch_end", position.global_step, position.local_step, logs)
        if outcome.nonfinite:
            self._act_on_nonfinite(outcome.nonfinite)
        self.callbacks("on_step_end", progress.steps, logs)

    def _notice_ended_schedule(self) -> None:
        """A single step at rate 0 belongs to a warm-up or a restart, unless it is the first of a new fit."""
        step = self.state.progress.steps
        groups = [group for optimizer in self.steps.backend.optimizers for group in optimizer.param_groups]
        has_moved = any(getattr(each, "last_epoch", 0) > 0 for each in as_list(self.steps.scheduler))
        if step == self.zero_rate_step + 1 and has_moved and not any(group["lr"] for group in groups):
            console.warn(
                f"the learning rate is 0 at step {step + 1}, so training changes nothing. If the schedule has ended, "
                "compile with a new scheduler that lasts for the whole fit."
            )
            self.zero_rate_step = math.inf
        self.zero_rate_step = max(self.zero_rate_step, step)

    def _pass_over(self, reason: str) -> None:
        self._mark_position()
        self.state.progress.count_step(applied=False)
        self.callbacks("on_step_end", self.state.progress.steps, {"skipped": reason})

    def _act_on_nonfinite(self, what: str) -> None:
        step = self.state.progress.steps
        self.skips_in_a_row += 1
        if self.on_nonfinite == "skip" and self.skips_in_a_row <= MOST_SKIPS_IN_A_ROW:
            console.warn(f"the {what} is not finite at step {step}, so that step is skipped.")
        elif not self.agree_to_stop():
            raise NonFiniteError(
                f"The {what} is not finite at step {step}, so no update was made from it. "
                "Lower the learning rate or check that step's data; to pass over such steps, set on_nonfinite "
                f"(--on-nonfinite) to skip or rollback. Skipping gives up after {MOST_SKIPS_IN_A_ROW} in a row."
            )

    def _check_ending(self) -> None:
        progress = self.state.progress
        if self.skips_in_a_row and progress.skipped == progress.steps and not self.state.should_stop:
            raise NonFiniteError("No step was finite, so no update was made. Check the data and the loss.")
        if self.skips_in_a_row > 1:
            console.warn(f"the last {self.skips_in_a_row} steps were not finite: the model has probably diverged.")

    def _end_pass(self) -> None:
        progress = self.state.progress
        if not progress.steps_in_epoch:
            raise self.feed.empty_pass_error()
        if progress.skipped == progress.steps and not (self.has_seen_targets or progress.scheduler_steps):
            raise InputError("No batch has a target, so no update was made. Check that the labels are not all masked.")
        self.feed.end_pass()

    def _mark_position(self) -> Position:
        progress = self.state.progress
        self.state.position = Position(progress.steps, progress.steps_in_epoch, progress.epoch)
        return self.state.position

    def _learning_rate(self) -> float:
        return float(self.steps.backend.optimizers[0].param_groups[0]["lr"])
