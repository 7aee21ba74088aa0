"""The loop with a run folder: all ranks together restore, save, stop for a signal and roll back."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.engine.loop import Loop
from stoker.run.checkpoint import newest_sound_checkpoint, set_aside, set_aside_damaged, write_checkpoint
from stoker.run.identity import Identity
from stoker.run.run import parse_steps
from stoker.run.snapshot import Snapshot, write_snapshot
from stoker.run.start import Start
from stoker.runtime import console
from stoker.runtime.errors import InputError, NonFiniteError
from stoker.runtime.files import discard_folder
from stoker.runtime.signals import Interrupted, StopSignals

MOST_ROLLBACKS = 8


@dataclass
class CheckpointingLoop(Loop):
    start: Start
    identity: Identity
    signals: StopSignals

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
        super().run()

    def restore(self) -> None:
        snapshot = self._snapshot
        self._snapshot = None
        if snapshot:
            self.reenter_epoch()
            snapshot.restore(self)
        else:
            super().restore()
        # A fork must outlive its parent, and a rollback needs somewhere to go.
        if snapshot.is_fork if snapshot else self.on_nonfinite == "rollback":
            self.save()

    def run_epoch(self) -> dict[str, Any]:
        try:
            logs = super().run_epoch()
        except NonFiniteError as error:
            if self.on_nonfinite != "rollback":
                raise
            self._roll_back(error)
            return {}
        self._agree()
        if self._signal and not self.state.progress.finished:
            self._save_and_exit()
        if self._save_is_due or self.settings.save_each_epoch or self.state.progress.finished:
            self.save()
        return logs

    def run_step(self) -> bool:
        step = self.state.progress.steps + 1
        if any(first <= step <= last for first, last in self.skip_steps):
            return self.leave_out_step()
        return super().run_step()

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
        if self._signal:
            self._save_and_exit()
        if self._save_is_due:
            self.save()
        return False

    def save(self) -> Path:
        """Write the checkpoint of this step, and only then prune the old ones."""
        progress = self.state.progress
        checkpoint = self.folder.checkpoint(progress.steps)

        def fill(draft: Path) -> None:
            write_snapshot(self, draft, skip_steps=self.skip_steps, rollbacks=self.rollbacks)
            if self.world.is_main and self.settings.describe_model:
                self.settings.describe_model(draft)

        facts = {
            "step": progress.steps,
            "position": self.feed.position,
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
        self._save_is_due = False
        return checkpoint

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
        votes = self.world.gather((self.state.should_stop, self.signals.received, is_overdue))
        stops, signals, overdues = zip(*votes, strict=True)
        self.state.should_stop = any(stops)
        self._signal = max(signals)
        self._save_is_due |= any(overdues)

    def _save_and_exit(self) -> None:
        console.say(f"Stopped by a signal, and saved {self.save()}. The same command continues the run.")
        raise Interrupted(self._signal)
