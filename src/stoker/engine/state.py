"""Where a fit stands, how long it is, and what the loop asks of whatever keeps it."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

from stoker.engine.counting import AccumulationGroup
from stoker.engine.totals import Totals
from stoker.runtime.errors import NonFiniteError
from stoker.runtime.world import World


@dataclass
class FitProgress:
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

    def begin_epoch(self) -> None:
        self.in_epoch = True
        self.steps_in_epoch = 0
        self.epoch_totals = {}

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
    """The steps after which an epoch is cut, if it does not simply last until the data ends."""

    @classmethod
    def of(cls, epochs: int, epoch_length: int | None, max_steps: int | None, steps_in_data: int | None) -> Self:
        steps_per_epoch = epoch_length or steps_in_data
        if max_steps and steps_per_epoch:
            epochs = math.ceil(max_steps / steps_per_epoch)
        total_steps = max_steps or (steps_per_epoch and steps_per_epoch * epochs)
        return cls(epochs, steps_per_epoch, total_steps, max_steps, epoch_length)

    def ends_epoch(self, progress: FitProgress) -> bool:
        return progress.steps_in_epoch == self.epoch_length

    def has_no_step_left(self, progress: FitProgress) -> bool:
        return progress.steps == self.max_steps

    def is_over(self, progress: FitProgress) -> bool:
        return progress.epoch >= self.epochs if self.max_steps is None else progress.steps >= self.max_steps

    def is_last_epoch(self, progress: FitProgress) -> bool:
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
class UnfinishedHooks:
    """The end of a step or an epoch, which only some callbacks have seen. Checkpoints hold these fields by name."""

    hook: str
    logs: dict[str, Any]
    seen: dict[str, list[str]]
    """For that hook and those that it called, the callbacks that got through."""
    should_stop: bool
    finished: bool = False
    is_cut_short: bool = False


@dataclass
class FitState:
    duration: Duration = field(default_factory=Duration)
    progress: FitProgress = field(default_factory=FitProgress)
    position: Position = field(default_factory=Position)
    group: AccumulationGroup = field(default_factory=lambda: AccumulationGroup([], 0, 0, 0))
    """The micro-batches of the update in progress, and their counts."""
    should_stop: bool = False
    ending_epoch: tuple[dict[str, Any], bool] | None = None
    """While the callbacks see the end of an epoch: its logs, and whether it was cut short."""
    unfinished_hooks: UnfinishedHooks | None = None


class Checkpointer:
    """What the loop calls to keep a run, written as for a fit that keeps none. `run/checkpointer.py` has the other."""

    def __init__(self, state: FitState, world: World) -> None:
        self.state = state
        self.world = world

    def restore(self) -> bool:
        """Load the checkpoint that training goes on from. False if there is none."""
        return False

    def before_training(self) -> None:
        """Everything is in place for the first step, or for the first after a rollback."""

    def guarding_epoch(self) -> AbstractContextManager[None]:
        """Around an epoch. Saves the last good state if an error or a signal ends it, and afterwards if that is due."""
        return nullcontext()

    def before_step(self) -> None:
        """Note what a step changes before it changes the weights, so that it can be undone."""

    def leaves_out(self, step: int) -> bool:
        return False

    def make_room(self, error: Exception) -> bool:
        """Whether `error` is a failure to allocate, and updates could be split further."""
        return False

    def undo_step(self) -> None:
        """Go back to `before_step`."""

    def after_step(self) -> None:
        """Share between the ranks whether to stop. Save, or save and exit, if that is due."""
        self.state.should_stop = self.world.any(self.state.should_stop)

    def roll_back_or_raise(self, error: NonFiniteError) -> int:
        """Choose the checkpoint that `restore` loads next, and return its step."""
        raise error
