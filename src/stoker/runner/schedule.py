"""A schedule that keeps its shape, and has no jump, while the length of the run changes."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer

from stoker.optim.schedules import Schedule, lr_factor
from stoker.runtime.errors import InputError
from stoker.settings import TrainingSettings


class PlanChange(NamedTuple):
    """After `step` updates, the run is planned to end at `total`, and to be evaluated every `eval_steps`."""

    step: int
    total: int
    eval_steps: int

    def __str__(self) -> str:
        return ":".join(map(str, self))


def parse_changes(texts: Sequence[str]) -> list[PlanChange]:
    changes: list[PlanChange] = []
    for text in texts:
        match = re.fullmatch(r"(\d{1,18}):(\d{1,18}):(\d{1,18})", text)
        change = match and PlanChange(*map(int, match.groups()))
        is_in_order = change and (not changes or changes[-1].step <= change.step < changes[-1].total)
        if not (change and is_in_order and change.step < change.total):
            raise InputError(f"plan_changes cannot hold {text!r} there. Leave the list as the run recorded it.")
        changes.append(change)
    return changes


class ResizableSchedule(Schedule):
    """The schedule of the first plan. Each change spreads what is left of it over the updates that are left."""

    state_key = "Schedule"

    def __init__(self, optimizer: Optimizer, settings: TrainingSettings, total_steps: int) -> None:
        self.changes = parse_changes(settings.plan_changes)
        self.decay_steps = settings.decay_steps
        first_total = self.changes[0].total if self.changes else total_steps
        floor = settings.min_lr / settings.learning_rate if settings.min_lr else 0.0
        super().__init__(settings.scheduler, optimizer, settings.warmup_steps or 0, first_total, floor)

    def begin_with(self, first: PlanChange, warmup_steps: int) -> None:
        self.changes = [first]
        self.total_steps = first.total
        self.warmup_steps = warmup_steps
        self.seek(0)

    def _factor(self) -> float:
        position = self._position() if self.changes else self.last_epoch
        if self.decay_steps and position >= self.warmup_steps:
            share = min(max(self.total_steps - position, 0) / self.decay_steps, 1.0)
            return self.min_lr_ratio + (1 - self.min_lr_ratio) * share
        return lr_factor(self.name, position, self.warmup_steps, self.total_steps, self.min_lr_ratio)

    def _position(self) -> float:
        step = 0
        position = 0.0
        speed = 1.0
        for change in self.changes[1:]:
            if change.step >= self.last_epoch:
                break
            position += (change.step - step) * speed
            step = change.step
            speed = (self.total_steps - position) / (change.total - step)
        return position + (self.last_epoch - step) * speed

    def state_dict(self) -> dict[str, Any]:
        """The changes are in the run's config.json."""
        return {name: value for name, value in super().state_dict().items() if name != "changes"}
