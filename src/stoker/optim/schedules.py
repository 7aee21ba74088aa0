"""The named schedules as a torch scheduler."""

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoker.optim.schedule_shapes import rate_factor, schedule_name
from stoker.runtime.errors import InputError


class Schedule(LRScheduler):
    """Sets each group's rate to its initial rate times a function of the step. Its state dict is plain data."""

    state_key = "Schedule"

    def __init__(
        self, name: str, optimizer: Optimizer, warmup_steps: int, total_steps: int, min_lr_ratio: float = 0.0
    ) -> None:
        if warmup_steps < 0 or total_steps < 0:
            raise InputError(f"warmup_steps ({warmup_steps}) and total_steps ({total_steps}) cannot be negative.")
        if not 0 <= min_lr_ratio <= 1:
            raise InputError(
                f"The lowest rate must lie between 0 and the peak, but is {min_lr_ratio:g} times the peak."
            )
        self.name = schedule_name(name)
        self.warmup_steps, self.total_steps, self.min_lr_ratio = warmup_steps, total_steps, min_lr_ratio
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        """The rates of the next update."""
        factor = rate_factor(self.name, self.last_epoch, self.warmup_steps, self.total_steps, self.min_lr_ratio)
        return [rate * factor for rate in self.base_lrs]

    def seek(self, step: int) -> None:
        """Stand where `step` updates would have left the schedule, and give the optimizer those rates."""
        self.last_epoch = step
        self._last_lr = self.get_lr()
        for group, peak, rate in zip(self.optimizer.param_groups, self.base_lrs, self._last_lr, strict=True):
            group["initial_lr"], group["lr"] = peak, rate


def get_scheduler(
    name: str, optimizer: Optimizer, warmup_steps: int, total_steps: int, *, min_lr_ratio: float = 0.0
) -> Schedule:
    """A schedule by its case-insensitive name, to be stepped once per update.

    Decay ends at `min_lr_ratio` times the peak. An unknown name is a `ValueError` that lists the known ones.
    """
    return Schedule(name, optimizer, warmup_steps, total_steps, min_lr_ratio)
