"""The attributes that torch4keras scripts read and set on a trainer. Most are views of the engine's own state."""

from operator import attrgetter
from typing import Any

from stoker.engine.state import Duration, Progress
from stoker.runtime import console


def view(path: str) -> Any:
    """A property that reads and writes the attribute at the dotted `path`."""
    holder, _, name = path.rpartition(".")
    return property(attrgetter(path), lambda self, value: setattr(attrgetter(holder)(self), name, value))


class Attributes:
    global_step = view("fit_state.position.global_step")
    local_step = view("fit_state.position.local_step")
    epoch = view("fit_state.position.epoch")
    epochs = view("fit_state.duration.epochs")
    steps_per_epoch = view("fit_state.duration.steps_per_epoch")
    total_steps = view("fit_state.duration.total_steps")
    stop_training = view("fit_state.should_stop")

    train_X = view("last_micro_step.X")
    train_y = view("last_micro_step.y")
    output = view("last_micro_step.output")
    loss = view("last_micro_step.loss")
    loss_detail = view("last_micro_step.detail")

    criterion = view("objective.criterion")
    clip_grad_norm = view("backend.max_grad_norm")
    run_callbacks = view("callbacks.enabled")

    resume_step = 0
    resume_epoch = 0

    def _progress_to_start_from(self, duration: Duration) -> Progress:
        """Where `resume_epoch` and `resume_step` point."""
        epoch = self.resume_epoch
        if finished := epoch >= duration.epochs:
            console.say(f"There is nothing to train: {epoch} epochs are done, and {duration.epochs} were asked for.")
        return Progress(
            steps=epoch * (duration.steps_per_epoch or 0) + self.resume_step,
            epoch=epoch,
            steps_in_epoch=self.resume_step,
            in_epoch=self.resume_step > 0,
            finished=finished,
        )
