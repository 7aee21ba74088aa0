"""The named learning-rate schedules, as plain functions of the step. Imports no torch."""

import math
from collections.abc import Callable

from stoker.runtime.errors import InputError

_RESTART_CYCLES = 2
_DECAY_SHARE = 0.6


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


# Each maps the progress after warm-up, from 0 to 1, to a share of the way from the lowest rate to the peak.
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


def rate_factor(name: str, step: int, warmup_steps: int, total_steps: int, min_lr_ratio: float = 0.0) -> float:
    """The share of the peak rate for the update that follows `step` finished ones.

    No update of a run is wasted at rate 0: warm-up starts one notch up, and decay reaches its floor just past the end.
    """
    if step < warmup_steps and name != "constantlr":
        return (step + 1) / warmup_steps
    progress = 1.0 if step >= total_steps else max(0, step - warmup_steps) / max(1, total_steps - warmup_steps)
    return min_lr_ratio + (1 - min_lr_ratio) * _SHAPES[name](progress)
