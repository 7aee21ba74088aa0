"""The loop with a run folder: all ranks together restore, save, stop, rescue and roll back."""

import math
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

from stoker.engine.loop import Loop
from stoker.run.checkpoint import newest_sound_checkpoint, set_aside, set_aside_damaged, write_checkpoint
from stoker.run.first_error import is_first_to_tell
from stoker.run.identity import Identity
from stoker.run.rescue import Mark, Unfinished, what_is_left
from stoker.run.run import parse_steps
from stoker.run.snapshot import Snapshot, write_snapshot
from stoker.run.start import Start
from stoker.run.time_limit import TimeLimit
from stoker.runtime import clock, console, memory
from stoker.runtime.errors import InputError, NonFiniteError
from stoker.runtime.files import discard_folder
from stoker.runtime.signals import Interrupted, OutOfTime, StopSignals, asked_at_stop_points
from stoker.runtime.world import LostRankError, OtherRankError

MOST_ROLLBACKS = 8


class _StopNow(BaseException):
    """Leaves an evaluation, on all ranks together. No `except Exception` of the user's stops it."""


@dataclass
class CheckpointingLoop(Loop):
    start: Start
    identity: Identity
    signals: StopSignals
    time_limit: TimeLimit | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settings = self.start.run
        self.folder = self.start.run.folder
        self.skip_steps = parse_steps(self.settings.skip_steps)
        self.rollbacks = 0
        self._snapshot: Snapshot | None = None
        self._signal = 0
        self._save_is_due = False
        self._saved_at = time.monotonic()
        self._updates_saved = -1
        self._is_out_of_time = False
        self._first_step = self._saved_step = 0
        self._is_saving = False
        self._mark: Mark | None = None
        self._ending_epoch: tuple[dict[str, Any], bool] | None = None
        self._unfinished: Unfinished | None = None
        self.steps.is_stepping = False

    def run(self) -> None:
        checkpoint = self.start.checkpoint
        is_fork = self.start.kind == "fork"
        if checkpoint:
            snapshot = self._go_to(Snapshot(checkpoint, is_fork=is_fork))
            step = snapshot.progress.steps
            if not is_fork:
                self.skip_steps = snapshot.shared["skip_steps"]
                self.rollbacks = snapshot.shared["rollbacks"]
            elif step >= (self.state.duration.total_steps or math.inf):
                raise InputError(f"{checkpoint} is already at the end of this run. Ask for more steps or epochs.")
            console.say(f"{'Forking' if is_fork else 'Resuming'} from {checkpoint}, after step {step}.")
        with asked_at_stop_points(self._stop_if_asked):
            super().run()

    def restore(self) -> None:
        snapshot = self._snapshot
        self._snapshot = None
        if snapshot:
            self.reenter_epoch()
            snapshot.restore(self)
            stored = snapshot.shared.get("unfinished")
            self._unfinished = stored and Unfinished(**stored)
            if self._unfinished and snapshot.is_fork:
                self._unfinished.finished = self._unfinished.should_stop = False
        else:
            super().restore()
        self._first_step = self._saved_step = self.state.progress.steps
        self._mark = None
        if self.time_limit:
            self.time_limit.is_near()  # The first wait begins.
        # A fork must outlive its parent, and a rollback needs somewhere to go.
        if snapshot.is_fork if snapshot else self.on_nonfinite == "rollback":
            self.save()

    def run_epoch(self) -> dict[str, Any]:
        try:
            logs = self._run_rest_of_epoch()
            self._agree()
        except NonFiniteError as error:
            if self.on_nonfinite != "rollback":
                raise
            self._roll_back(error)
            return {}
        except _StopNow:
            self._save_and_exit()
        except (Interrupted, LostRankError):
            raise
        except (Exception, SystemExit) as error:
            self._rescue(error)
            raise
        if self._must_exit() and not self.state.progress.finished:
            self._save_and_exit()
        if self._save_is_due or self.settings.save_each_epoch or self.state.progress.finished:
            self.save()
        return logs

    def end_epoch(self, logs: dict[str, Any], is_cut_short: bool) -> None:
        self._mark = None
        self._ending_epoch = (logs, is_cut_short)
        super().end_epoch(logs, is_cut_short)
        self._ending_epoch = None

    def run_step(self) -> bool:
        step = self.state.progress.steps + 1
        self._mark = mark = Mark.of(self)
        if any(first <= step <= last for first, last in self.skip_steps):
            return self.leave_out_step()
        try:
            return super().run_step()
        except Exception as error:
            # Other ranks would be waiting in the backward pass, and can't be called back.
            may_repeat = memory.is_allocation_failure(error) and self.world.size == 1 and mark.can_undo(self)
            if not (may_repeat and self.start.make_room and self.start.make_room()):
                raise
        self.feed.load_state_dict(mark.feed_state())
        mark.undo(self)
        self.callbacks.failures.clear()
        memory.release(self.steps.backend.device)
        return self.run_step()

    def read_window(self) -> list[Any]:
        try:
            return super().read_window()
        except Exception:
            # The signal has killed the loader's workers too. Other ranks would not be here to save with this one.
            if self.signals.received and self.world.size == 1:
                self._signal = self.signals.received
                self._save_and_exit()
            raise

    def after_step(self) -> bool:
        self._agree()
        if self.settings.save_steps and self.state.progress.steps % self.settings.save_steps == 0:
            self._save_is_due = True
        if self.state.should_stop:
            return True  # The run's last checkpoint is about to come.
        if self._must_exit():
            self._save_and_exit()
        if self._save_is_due:
            self.save()
        return False

    def save(self) -> Path:
        """Write the checkpoint of this step, and only then prune the old ones."""
        progress = self.state.progress
        checkpoint = self.folder.checkpoint(progress.steps)
        began = clock.now()
        self._is_saving = True
        feed = self._mark.feed_state() if self._mark and self._mark.can_undo(self) else self.feed.state_dict()
        unfinished = self._unfinished and asdict(self._unfinished)

        def fill(temporary: Path) -> None:
            write_snapshot(
                self,
                temporary,
                self.settings,
                feed,
                skip_steps=self.skip_steps,
                rollbacks=self.rollbacks,
                unfinished=unfinished,
            )
            if self.world.is_main and self.settings.describe_model:
                self.settings.describe_model(temporary)

        facts = {
            "step": progress.steps,
            "position": self.feed.position and feed["position"],
            "examples": self.feed.size,
            "fingerprints": dict(self.identity.fingerprints),
        }
        write_checkpoint(checkpoint, self.world, fill, facts)
        # While every step is being skipped, the old checkpoints may be the only sound ones.
        updates = progress.steps - progress.skipped
        if self.world.is_main and self.settings.keep_checkpoints and updates != self._updates_saved:
            for old in list(self.folder.checkpoints().values())[: -self.settings.keep_checkpoints]:
                discard_folder(old)
        self._updates_saved = updates
        self._saved_at = time.monotonic()
        self._save_is_due = self._is_saving = False
        self._saved_step = progress.steps
        if self.time_limit:
            self.time_limit.save_seconds = clock.now() - began
        return checkpoint

    def _run_rest_of_epoch(self) -> dict[str, Any]:
        if unfinished := self._unfinished:
            self._unfinished = None
            logs = unfinished.finish(self)
            if unfinished.hook == "on_epoch_end":
                return logs
            self.after_step()
        return super().run_epoch()

    def _rescue(self, error: BaseException) -> None:
        """Save the last good state. If that fails too, the first error is still the one to show."""
        is_in_update = self._mark and self._mark.can_undo(self) and self._mark.window is not self.state.window
        if self._is_saving or self.steps.is_stepping or (is_in_update and self.world.size > 1):
            return
        if memory.is_allocation_failure(error):
            traceback.clear_frames(error.__traceback__)
        if self.world.size > 1 and not isinstance(error, OtherRankError) and is_first_to_tell():
            console.say(f"Rank {self.world.rank} failed, and waits for the others to save: {error}", every_rank=True)
        try:
            self._go_back_to_good_state()
            self.world.report(error)
            steps = set(self.world.gather(self.state.progress.steps))
            if len(steps) == 1 and steps != {self._saved_step}:
                console.say(f"Saved {self.save()} after an error. The same command continues the run.")
        except Exception as second:
            console.warn(f"the run could not be saved after its error: {second}")

    def _go_back_to_good_state(self) -> None:
        progress = self.state.progress
        if self._mark and self._mark.can_undo(self):
            self._mark.undo(self)
            return
        self._unfinished = what_is_left(self, self._ending_epoch)
        if self._unfinished:
            progress.finished = False
        elif "on_epoch_begin" in self.callbacks.failures:
            progress.in_epoch = False

    def _stop_if_asked(self, on_all_ranks: bool) -> None:
        if on_all_ranks or self.world.size == 1:
            self._agree()
            if self._must_exit():
                raise _StopNow

    def _must_exit(self) -> bool:
        # Each launch makes an update, so that a run ends even if its slots are shorter than an evaluation.
        return bool(self._signal) or (self._is_out_of_time and self.state.progress.steps > self._first_step)

    def _go_to(self, snapshot: Snapshot) -> Snapshot:
        """Take the snapshot's progress now, so that callbacks know the step. `restore` loads the rest."""
        self._snapshot = snapshot
        self.state.progress = snapshot.progress
        return snapshot

    def _roll_back(self, error: NonFiniteError) -> None:
        step = self.state.progress.steps
        # Trouble straight after a skipped stretch has a wider cause, before or after: skip twice as much again.
        width = max((last - first + 1 for first, last in self.skip_steps if last == step - 1), default=0)
        checkpoint = self.world.on_main(lambda: self._checkpoint_before(step - 2 * width))
        if checkpoint is None or self.rollbacks == MOST_ROLLBACKS:
            raise NonFiniteError(
                f"The loss or gradient is not finite at step {step}, and {self.rollbacks} rollbacks have not cured it. "
                "Fork an earlier checkpoint with a lower learning rate, or check the data."
            ) from error
        self.rollbacks += 1
        saved_step = self._go_to(Snapshot(checkpoint)).progress.steps
        first = max(step - 2 * width, saved_step + 1)
        last = step + width
        self.skip_steps.append([first, last])
        left_out = f"step {step}" if first == last else f"steps {first} to {last}"
        console.warn(f"step {step} is not finite. Rolling back to {checkpoint.name} and leaving out {left_out}.")
        self.callbacks("on_rollback", saved_step)
        self.restore()

    def _checkpoint_before(self, step: int) -> Path | None:
        """The newest checkpoint before `step`, or else the oldest. Later ones may hold the damage, and go aside."""
        for number, later in list(self.folder.checkpoints().items())[1:]:
            if number >= step:
                set_aside(later, "abandoned")
        checkpoint, damaged = newest_sound_checkpoint(self.folder)
        set_aside_damaged(damaged)
        return checkpoint

    def _agree(self) -> None:
        """Share stop requests, signals and the clock, since each may be true on one rank only."""
        is_overdue = 0 < self.settings.save_minutes * 60 <= time.monotonic() - self._saved_at
        is_late = self.time_limit is not None and self.time_limit.is_near()
        votes = self.world.gather((self.state.should_stop, self.signals.received, is_overdue, is_late))
        stops, signals, overdues, lates = zip(*votes, strict=True)
        self._is_out_of_time = any(lates)
        self.state.should_stop = any(stops)
        self._signal = max(signals)
        self._save_is_due |= any(overdues)

    def _save_and_exit(self) -> NoReturn:
        self._go_back_to_good_state()
        cause = "by a signal" if self._signal else "at the time limit"
        saved = f"and saved {self.save()}" if self.state.progress.steps else "before the first update"
        console.say(f"Stopped {cause}, {saved}. The same command continues the run.")
        raise Interrupted(self._signal) if self._signal else OutOfTime()
