"""Where a fit stands, and how long it is. Only the loop moves it on."""

import math
from dataclasses import dataclass, field
from typing import Self

from stoker.engine.totals import Totals
from stoker.engine.window import Window


@dataclass
class Progress:
    """How far a run has come. Checkpoints hold these fields by name."""

    steps: int = 0
    skipped: int = 0
    """Steps that changed no weight: left out, without targets, or not finite."""
    scheduler_steps: int = 0
    epoch: int = 0
    steps_in_epoch: int = 0
    in_epoch: bool = False
    finished: bool = False
    epoch_totals: Totals = field(default_factory=dict)
    last_values: dict[str, float] = field(default_factory=dict)

    def count_step(self, *, applied: bool) -> None:
        self.steps += 1
        self.steps_in_epoch += 1
        if not applied:
            self.skipped += 1


@dataclass
class Duration:
    """The length of a fit. `steps_per_epoch` and `total_steps` are None where the loader does not tell."""

    epochs: int = 0
    steps_per_epoch: int | None = None
    total_steps: int | None = None
    max_steps: int | None = None
    epoch_length: int | None = None
    """The steps after which an epoch is cut, if it does not simply last for a pass over the data."""

    @classmethod
    def of(cls, epochs: int, epoch_length: int | None, max_steps: int | None, steps_per_pass: int | None) -> Self:
        steps_per_epoch = epoch_length or steps_per_pass
        if max_steps and steps_per_epoch:
            epochs = math.ceil(max_steps / steps_per_epoch)
        total_steps = max_steps or (steps_per_epoch and steps_per_epoch * epochs)
        return cls(epochs, steps_per_epoch, total_steps, max_steps, epoch_length)

    def ends_epoch(self, progress: Progress) -> bool:
        return progress.steps_in_epoch == self.epoch_length

    def has_no_step_left(self, progress: Progress) -> bool:
        return progress.steps == self.max_steps

    def is_last_epoch(self, progress: Progress) -> bool:
        if self.max_steps is None:
            return progress.epoch + 1 >= self.epochs
        return self.has_no_step_left(progress)


@dataclass(slots=True)
class Position:
    """The step in progress as hooks count it: from 0, and unchanged until the next step begins."""

    global_step: int = 0
    local_step: int = 0
    epoch: int = 0


@dataclass
class FitState:
    duration: Duration = field(default_factory=Duration)
    progress: Progress = field(default_factory=Progress)
    position: Position = field(default_factory=Position)
    window: Window = field(default_factory=lambda: Window([], 0, 0, 0))
    """The micro-batches of the update in progress, and their counts."""
    should_stop: bool = False
