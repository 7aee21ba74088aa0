"""What the loop asks between steps, answered for a fit that has no run folder."""

from math import gcd

from stoker.engine.feed import Feed
from stoker.engine.sharding import length_of
from stoker.engine.stepper import Progress, Stepper
from stoker.runtime import console
from stoker.runtime.errors import NonFiniteError


class Keeper:
    """Keeps nothing. `RunKeeper` adds checkpoints."""

    def __init__(self, trainer: Stepper, feed: Feed) -> None:
        self.trainer, self.feed = trainer, feed

    def find_start(self) -> None:
        """Set `trainer.progress` to where `resume_epoch` and `resume_step` point."""
        trainer, epoch, step = self.trainer, self.trainer.resume_epoch, self.trainer.resume_step
        steps = epoch * (trainer.steps_per_epoch or 0) + step
        if finished := epoch >= trainer.epochs:
            console.say(f"There is nothing to train: {epoch} epochs are done, and {trainer.epochs} were asked for.")
        trainer.progress = Progress(steps, epoch=epoch, steps_in_epoch=step, in_epoch=step > 0, finished=finished)

    def restore(self) -> None:
        """Load the state that belongs to `trainer.progress`. Without a checkpoint, that is the place in the data."""
        progress = self.trainer.progress
        if progress.steps and not progress.finished:
            # Windows that run on across passes come round to the same batches after this many.
            batches = length_of(self.trainer.train_dataloader) or 0
            period = batches // gcd(batches, self.trainer.grad_accumulation_steps) or progress.steps + 1
            for _ in range(progress.steps % period if self.feed.endless else progress.steps_in_epoch):
                self.feed.skip_window()

    def leaves_out(self, step: int) -> bool:
        return False

    def agree_to_stop(self) -> bool:
        """Whether any rank has asked to stop; if so, all now have."""
        self.trainer.stop_training = self.trainer.world.any(self.trainer.stop_training)
        return self.trainer.stop_training

    def after_step(self) -> bool:
        """Called when every callback has seen the step. Returns whether to stop."""
        return self.agree_to_stop()

    def after_failed_read(self) -> None:
        """Called when the feed has raised, before the error goes on."""

    def after_epoch(self) -> None:
        """Called when every callback has seen the epoch's end."""

    def roll_back(self, error: NonFiniteError) -> None:
        """Set `trainer.progress` back to a checkpoint, or raise."""
        raise error
