"""The one training loop."""

import time
import warnings
from typing import Any

from stoker.engine.feed import Feed
from stoker.engine.keeper import Keeper
from stoker.engine.replaying_feed import no_batches_error
from stoker.engine.stepper import Stepper
from stoker.engine.totals import means, merge
from stoker.engine.update import Updater
from stoker.engine.window import Window, plan_window
from stoker.runtime import console
from stoker.runtime.errors import InputError, NonFiniteError
from stoker.runtime.modes import TrainingMode

MOST_SKIPS_IN_A_ROW = 100


class Loop:
    """Runs epochs of steps from wherever `trainer.progress` stands. The `keeper` saves and restores it."""

    def __init__(
        self, trainer: Stepper, feed: Feed, keeper: Keeper, epoch_length: int | None, max_steps: int | None
    ) -> None:
        self.trainer, self.feed, self.keeper, self.hooks = trainer, feed, keeper, trainer.callbacks
        self.epoch_length, self.max_steps = epoch_length, max_steps
        self.updater, trainer.mode = Updater(trainer), TrainingMode(trainer.unwrap_model())
        self.skips_in_a_row, self.has_seen_targets = 0, False

    def run(self) -> None:
        try:
            with self.trainer.world.in_touch(), console.speaking(self.trainer.shows_progress):
                self._run_epochs()
        except BaseException as error:
            self.hooks("on_train_abort", error)
            raise

    def _run_epochs(self) -> None:
        trainer = self.trainer
        logs: dict[str, Any] = {}
        self._show_position()
        self.hooks("on_train_begin", logs)
        self._take_up()
        while not trainer.progress.finished:
            try:
                logs = self._run_epoch()
            except NonFiniteError as error:
                if trainer.on_nonfinite != "rollback":
                    raise
                self.keeper.roll_back(error)
                self._take_up()
        self._check_ending()
        self.hooks("on_train_end", logs)
        trainer.resume_epoch = trainer.resume_step = 0  # They have served; a later fit starts at its beginning.

    def _take_up(self) -> None:
        # The state goes over whatever on_epoch_begin does, so a hook that must run once per epoch counts once.
        if self.trainer.progress.in_epoch and not self.trainer.progress.finished:
            self._begin_epoch()
        self.keeper.restore()

    def _begin_epoch(self) -> None:
        self._show_position()
        self.trainer.metrics.reset()
        self.hooks("on_epoch_begin", self.trainer.global_step, self.trainer.epoch, {})
        self.trainer.mode.refresh()

    def _run_epoch(self) -> dict[str, Any]:
        trainer, progress = self.trainer, self.trainer.progress
        if not progress.in_epoch:
            progress.in_epoch, progress.steps_in_epoch, progress.epoch_totals = True, 0, {}
            self._begin_epoch()
        stop = self.keeper.agree_to_stop()
        while not (stop or progress.steps == self.max_steps or progress.steps_in_epoch == self.epoch_length):
            if not self._run_step():
                self._end_pass()
                break
            stop = self.keeper.after_step()
        is_whole = not stop and (progress.steps != self.max_steps or progress.steps_in_epoch == self.epoch_length)

        last_epoch = self.max_steps is None and progress.epoch + 1 >= trainer.epochs
        progress.finished = stop or last_epoch or progress.steps == self.max_steps
        latest = {name: value for name, value in progress.last_values.items() if name in trainer.stateful_metrics}
        logs = means(progress.epoch_totals) | trainer.metrics.compute() | latest
        logs["lr"] = progress.last_values.get("lr", self._learning_rate())
        self.hooks("on_epoch_end", trainer.global_step, trainer.epoch, logs)
        progress.finished |= self.keeper.agree_to_stop()
        if is_whole:  # A cut epoch stays open, so that a fork can go on with it.
            progress.epoch, progress.in_epoch = progress.epoch + 1, False
        self.keeper.after_epoch()
        return logs

    def _run_step(self) -> bool:
        """Take the next step. False if the pass over the data has ended instead."""
        trainer, progress = self.trainer, self.trainer.progress
        asked = time.perf_counter()
        if self.keeper.leaves_out(progress.steps + 1):
            if not self.feed.skip_window():
                return False
            with warnings.catch_warnings(action="ignore"):  # torch warns of a scheduler stepped before its optimizer.
                trainer.step_schedulers()
            progress.scheduler_steps += 1
            self._pass_over("left out")
        elif (window := plan_window(self._read_window(), trainer.objective, trainer.world)) is None:
            return False
        elif window.parts:
            trainer.data_seconds = time.perf_counter() - asked
            self._update(window)
        else:
            self._pass_over("no targets")
        return True

    def _read_window(self) -> list[Any]:
        try:
            return self.feed.next_window()
        except Exception:
            self.keeper.after_failed_read()
            raise

    def _update(self, window: Window) -> None:
        trainer, progress = self.trainer, self.trainer.progress
        self._show_position()
        trainer.window = window
        if not self.has_seen_targets:
            self.has_seen_targets = True
            trainer.objective.state_rule(aloud=bool(trainer.verbose) and len(window.parts) * trainer.world.size > 1)
        logs: dict[str, Any] = {"size": window.examples, "lr": self._learning_rate()}
        self.hooks("on_batch_begin", trainer.global_step, trainer.local_step, logs)
        self.trainer.mode.restore()
        logs["lr"] = self._learning_rate()  # A callback may just have set it.
        outcome = self.updater.update(window, logs)
        self._count_step(outcome.applied)
        if outcome.applied:
            progress.scheduler_steps += 1
            progress.last_values = dict(logs)
            merge(progress.epoch_totals, [outcome.totals])
        else:
            logs["skipped"] = f"non-finite {outcome.nonfinite}" if outcome.nonfinite else "fp16 overflow"
        self.hooks("on_batch_end", trainer.global_step, trainer.local_step, logs)
        if outcome.nonfinite:
            self._act_on_nonfinite(outcome.nonfinite)
        self.hooks("on_step_end", progress.steps, logs)

    def _pass_over(self, reason: str) -> None:
        self._show_position()
        self._count_step(applied=False)
        self.hooks("on_step_end", self.trainer.progress.steps, {"skipped": reason})

    def _count_step(self, applied: bool) -> None:
        progress = self.trainer.progress
        progress.steps += 1
        progress.steps_in_epoch += 1
        progress.skipped += not applied
        if applied:
            self.skips_in_a_row = 0

    def _act_on_nonfinite(self, what: str) -> None:
        self.skips_in_a_row += 1
        may_skip = self.trainer.on_nonfinite == "skip" and self.skips_in_a_row <= MOST_SKIPS_IN_A_ROW
        if may_skip:
            console.warn(f"the {what} is not finite at step {self.trainer.progress.steps}, so that step is skipped.")
        elif not self.keeper.agree_to_stop():
            raise NonFiniteError(
                f"The {what} is not finite at step {self.trainer.progress.steps}, so no update was made from it. "
                "Lower the learning rate or check that step's data; to pass over such steps, set on_nonfinite "
                f"(--on-nonfinite) to skip or rollback. Skipping gives up after {MOST_SKIPS_IN_A_ROW} in a row."
            )

    def _check_ending(self) -> None:
        progress = self.trainer.progress
        if self.skips_in_a_row and progress.skipped == progress.steps and not self.trainer.stop_training:
            raise NonFiniteError("No step was finite, so no update was made. Check the data and the loss.")
        if self.skips_in_a_row > 1:
            console.warn(f"the last {self.skips_in_a_row} steps were not finite: the model has probably diverged.")

    def _end_pass(self) -> None:
        trainer, progress = self.trainer, self.trainer.progress
        if not progress.steps_in_epoch:
            raise no_batches_error(trainer.train_dataloader, progress.epoch)
        if not (self.has_seen_targets or progress.scheduler_steps or trainer.resume_step):
            raise InputError("No batch has a target, so no update was made. Check that the labels are not all masked.")
        self.feed.end_pass()

    def _show_position(self) -> None:
        trainer, progress = self.trainer, self.trainer.progress
        trainer.global_step, trainer.local_step, trainer.epoch = progress.steps, progress.steps_in_epoch, progress.epoch

    def _learning_rate(self) -> float:
        return float(self.trainer.backend.optimizers[0].param_groups[0]["lr"])
