"""Decides, with all ranks, when a run saves, stops for a signal, resumes or rolls back."""

import math
import time
from pathlib import Path
from typing import Any

from stoker.engine.feed import Feed
from stoker.engine.keeper import Keeper
from stoker.engine.stepper import Stepper
from stoker.run.checkpoint import verify_checkpoint, write_checkpoint
from stoker.run.identity import Identity
from stoker.run.run import Run, checkpoint_to_fork, parse_steps, position_of_fork, set_aside
from stoker.run.snapshot import Snapshot, write_snapshot
from stoker.runtime import console
from stoker.runtime.errors import InputError, NonFiniteError
from stoker.runtime.files import discard_folder
from stoker.runtime.signals import Interrupted, StopSignals

MOST_ROLLBACKS = 8


class RunKeeper(Keeper):
    def __init__(self, trainer: Stepper, feed: Feed, run: Run, signals: StopSignals) -> None:
        super().__init__(trainer, feed)
        self.run, self.signals = run, signals
        self.skip_steps, self.rollbacks = parse_steps(run.skip_steps), 0
        self.snapshot: Snapshot | None = None
        self._agreed_signal, self._updates_saved = 0, -1
        self._saved_at, self._save_is_due = time.monotonic(), False

    def open(self, identity: Identity) -> None:
        """Find where the run stands, and set `trainer.progress` to that. The rest is loaded by `restore`."""
        self._fingerprints = dict(identity.fingerprints)
        checkpoint, is_fork = self.trainer.world.on_main(lambda: self._find_start(identity))
        if checkpoint is None:
            self.find_start()
            return
        self.snapshot = Snapshot(checkpoint, is_fork=is_fork)
        self.trainer.progress = self.snapshot.progress
        if is_fork and self.trainer.steps_done >= (self.trainer.total_steps or math.inf):
            raise InputError(f"{checkpoint} is already at the end of this run. Ask for more steps or epochs.")
        if not is_fork:
            self.skip_steps, self.rollbacks = self.snapshot.shared["skip_steps"], self.snapshot.shared["rollbacks"]
        if not self.run.is_finished():
            console.say(
                f"{'Forking' if is_fork else 'Resuming'} from {checkpoint}, after step {self.trainer.steps_done}."
            )

    def restore(self) -> None:
        snapshot, self.snapshot = self.snapshot, None
        if snapshot is None:
            super().restore()
        else:
            snapshot.restore(self.trainer, self.feed)
        is_own = snapshot is not None and not snapshot.is_fork
        # A fork must outlive its parent, and a rollback needs somewhere to go.
        if not is_own and (snapshot is not None or self.trainer.on_nonfinite == "rollback"):
            self.save()

    def leaves_out(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.skip_steps)

    def after_step(self) -> bool:
        stop = self._agree()
        self._save_is_due |= bool(self.run.save_steps) and self.trainer.steps_done % (self.run.save_steps or 1) == 0
        if stop:
            return True  # The run's last checkpoint is about to come.
        if self._agreed_signal:
            self._save_and_exit()
        if self._save_is_due:
            self.save()
        return False

    def after_failed_read(self) -> None:
        # The signal has killed the loader's workers too. Other ranks would not be here to save with this one.
        if self.signals.received and self.trainer.world.size == 1:
            self._agreed_signal = self.signals.received
            self._save_and_exit()

    def after_epoch(self) -> None:
        self._agree()
        if self._agreed_signal and not self.trainer.progress.finished:
            self._save_and_exit()
        if self._save_is_due or self.run.save_each_epoch or self.trainer.progress.finished:
            self.save()

    def roll_back(self, error: NonFiniteError) -> None:
        step = self.trainer.steps_done
        # Trouble straight after a skipped stretch has a wider cause, before or after: skip twice as much again.
        width = max((last - first + 1 for first, last in self.skip_steps if last == step - 1), default=0)
        checkpoint = self.trainer.world.on_main(lambda: self._checkpoint_before(step - 2 * width))
        if checkpoint is None or self.rollbacks == MOST_ROLLBACKS:
            raise NonFiniteError(
                f"The loss or gradient is not finite at step {step}, and {self.rollbacks} rollbacks have not cured it. "
                "Fork an earlier checkpoint with a lower learning rate, or check the data."
            ) from error
        self.rollbacks += 1
        self.snapshot = Snapshot(checkpoint)
        self.trainer.progress = self.snapshot.progress
        first, last = max(step - 2 * width, self.trainer.steps_done + 1), step + width
        self.skip_steps.append([first, last])
        left_out = f"step {step}" if first == last else f"steps {first} to {last}"
        console.warn(f"step {step} is not finite. Rolling back to {checkpoint.name} and leaving out {left_out}.")
        self.trainer.callbacks("on_rollback", self.trainer.steps_done)

    def save(self) -> Path:
        """Write the checkpoint of this step, and only then prune the old ones."""
        trainer, folder = self.trainer, self.run.folder.checkpoint(self.trainer.steps_done)

        def fill(draft: Path) -> None:
            write_snapshot(trainer, self.feed, draft, self.skip_steps, self.rollbacks)
            if trainer.world.is_main and self.run.describe_model:
                self.run.describe_model(draft)

        facts = {"step": trainer.steps_done, "position": self.feed.position, "examples": self.feed.size}
        write_checkpoint(folder, trainer.world, fill, facts | {"fingerprints": self._fingerprints})
        # While every step is being skipped, the old checkpoints may be the only sound ones.
        updates, updates_before = trainer.steps_done - trainer.skipped_steps, self._updates_saved
        self._updates_saved = updates
        if trainer.world.is_main and self.run.keep_checkpoints and updates != updates_before:
            for old in list(self.run.folder.checkpoints().values())[: -self.run.keep_checkpoints]:
                discard_folder(old)
        self._saved_at, self._save_is_due = time.monotonic(), False
        return folder

    def _checkpoint_before(self, step: int) -> Path | None:
        """The newest checkpoint before `step`, or else the oldest. Later ones may hold the damage, and go aside."""
        for number, checkpoint in list(self.run.folder.checkpoints().items())[1:]:
            if number >= step:
                set_aside(checkpoint, "abandoned")
        return self.run.newest_sound_checkpoint()

    def _agree(self) -> bool:
        """Share stop requests, signals and the clock, since each may be true on one rank only."""
        overdue = 0 < self.run.save_minutes * 60 <= time.monotonic() - self._saved_at
        votes = self.trainer.world.gather((self.trainer.stop_training, self.signals.received, overdue))
        stops, signals, overdues = zip(*votes, strict=True)
        self.trainer.stop_training, self._agreed_signal = any(stops), max(signals)
        self._save_is_due |= any(overdues)
        return self.trainer.stop_training

    def _save_and_exit(self) -> None:
        console.say(f"Stopped by a signal, and saved {self.save()}. The same command continues the run.")
        raise Interrupted(self._agreed_signal)

    def _find_start(self, identity: Identity) -> tuple[Path | None, bool]:
        run = self.run
        parent: dict[str, Any] | None = None
        if run.fork and not run.folder.checkpoints():
            source = checkpoint_to_fork(run.fork)
            manifest = verify_checkpoint(source)
            identity.refuse_other_meaning(source, manifest["fingerprints"])
            position = position_of_fork(manifest, self.feed.size)
            parent = {"checkpoint": str(source.resolve()), "step": manifest["step"], "position": position}
        elif run.fork and run.folder.has_work() and not run.folder.config().get("parent"):
            raise InputError(f"{run.path} already holds a run that is not a fork. Give the fork a new folder.")
        had_begun = run.folder.exists()
        run.register(identity, parent)
        if parent:
            return source, True
        if had_begun and (failure := run.folder.summary().get("error")):
            console.say(f"The last attempt ended with: {failure}")
        checkpoint = run.newest_sound_checkpoint()
        if checkpoint is None and run.fork:
            return self._find_start(identity)
        if checkpoint is None and had_begun and not run.is_finished():
            if self.trainer.steps_done:
                raise InputError(
                    f"{run.path} has no checkpoint, and this Trainer has already changed its model, so the run cannot "
                    "start over. Build the model and the optimizer anew, or choose another run_dir to train on."
                )
            console.say(f"{run.path} has no sound checkpoint, so the run starts from the beginning.")
        return checkpoint, False
