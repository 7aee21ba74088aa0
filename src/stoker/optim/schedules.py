"""The named learning-rate schedules: plain functions of the step, and a torch scheduler on them."""

import math
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoker.runtime.errors import InputError

_RESTART_CYCLES = 2
_DECAY_SHARE = 0.6


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


# Each maps the progress after warm-up, from 0 to 1, to a share of the way from the floor to the peak.
_SHAPES: dict[str, Callable[[float], float]] = {
    "constantlr": lambda progress: 1.0,
    "warmupconstant": lambda progress: 1.0,
    "warmuplinear": lambda progress: 1 - progress,
    "warmupcosine": _cosine,
    "warmupcosinewithhardrestarts": lambda progress: _cosine(progress * _RESTART_CYCLES % 1) if progress < 1 else 0.0,
    "warmupstabledecay": lambda progress: min(1.0, (1 - progress) / _DECAY_SHARE),
}
SCHEDULE_NAMES = tuple(_SHAPES)


def schedule_name(name: str) -> str:
    """The name as `SCHEDULE_NAMES` spells it."""
    if name.lower() not in _SHAPES:
        raise InputError(f"Unknown scheduler {name!r}. Choose from: {', '.join(SCHEDULE_NAMES)}.")
    return name.lower()


def lr_factor(name: str, step: float, warmup_steps: int, total_steps: int, min_lr_ratio: float = 0.0) -> float:
    """The share of the peak learning rate for the update that follows `step` finished ones.

    No update of a run is wasted at zero: warm-up starts one notch up, and decay reaches its floor just past the end.
    """
    if step < warmup_steps and name != "constantlr":
        return min((step + 1) / warmup_steps, 1.0)
    progress = 1.0 if step >= total_steps else max(0, step - warmup_steps) / max(1, total_steps - warmup_steps)
    return min_lr_ratio + (1 - min_lr_ratio) * _SHAPES[name](progress)


class Schedule(LRScheduler):
    """Sets each group's learning rate to its peak times a function of the step. Its state dict is plain data."""

    state_key = "Schedule"

    def __init__(
        self, name: str, optimizer: Optimizer, warmup_steps: int, total_steps: int, min_lr_ratio: float = 0.0
    ) -> None:
        if warmup_steps < 0 or total_steps < 0:
            raise InputError(f"warmup_steps ({warmup_steps}) and total_steps ({total_steps}) cannot be negative.")
        if not 0 <= min_lr_ratio <= 1:
            raise InputError(
                f"The lowest learning rate must lie between 0 and the peak, but is {min_lr_ratio:g} times the peak."
            )
        self.name = schedule_name(name)
        self.warmup_steps, self.total_steps, self.min_lr_ratio = warmup_steps, total_steps, min_lr_ratio
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        """The learning rates of the next update."""
        self.take_new_groups()
        factor = self._factor()
        return [peak * factor for peak in self.base_lrs]

    def take_new_groups(self) -> None:
        """A group that was added to the optimizer joins the schedule where that stands. Its `lr` is its peak."""
        for group in self.optimizer.param_groups[len(self.base_lrs) :]:
            self.base_lrs.append(group.setdefault("initial_lr", group["lr"]))
            group["lr"] = self.base_lrs[-1] * self._factor()

    def _factor(self) -> float:
        return lr_factor(self.name, self.last_epoch, self.warmup_steps, self.total_steps, self.min_lr_ratio)

    def seek(self, step: int) -> None:
        """Stand where `step` updates would have left the schedule, and give the optimizer those learning rates."""
        self.last_epoch = step
        self._last_lr = self.get_lr()
        for group, peak, lr in zip(self.optimizer.param_groups, self.base_lrs, self._last_lr, strict=True):
            group["initial_lr"], group["lr"] = peak, lr


def get_scheduler(
    name: str, optimizer: Optimizer, warmup_steps: int, total_steps: int, *, min_lr_ratio: float = 0.0
) -> Schedule:
    """Build a learning-rate scheduler by name. It is stepped once per optimizer step.

    Args:
        name: "constantlr", "warmupconstant", "warmuplinear", "warmupcosine", "warmupcosinewithhardrestarts" or
            "warmupstabledecay", in any case. Another name raises a `ValueError` that lists these.
        optimizer: Its learning rates are the peaks of the schedule.
        warmup_steps: The steps over which the learning rate rises to its peak.
        total_steps: The steps of the whole run, warm-up included.
        min_lr_ratio: Where the decay ends, as a share of the peak.

    Example:
        >>> scheduler = get_scheduler("warmupcosine", optimizer, warmup_steps=100, total_steps=2000)
        >>> trainer.compile(loss, optimizer, scheduler)
    """
    return Schedule(name, optimizer, warmup_steps, total_steps, min_lr_ratio)
