"""Keeps track of the best score, for all that stop, save or lower the learning rate by one."""

import math
import re

from stoker.callbacks.base import one_of

MODES = ("auto", "min", "max")
LOWER_IS_BETTER = re.compile(r"loss|err|perplex|bits|(?<![a-z])(ppl|nll|mae|r?mse|mape|msle|[wc]er)(?![a-z])")
HIGHER_IS_BETTER = re.compile(r"acc|auc|auroc|precision|recall|bleu|rouge|coverage|reward|perf|(?<![a-z])(f1|m?iou)")


class BestScore:
    """The `best` score so far, and in `wait` the number of scores since. `mode` is "min" or "max"."""

    def __init__(self, mode: str, min_delta: float = 0) -> None:
        self.mode = mode
        self.min_delta = abs(min_delta)
        self.forget()

    def forget(self) -> None:
        self.best = math.inf if self.mode == "min" else -math.inf
        self.wait = 0

    def update(self, score: float) -> bool:
        """Count one score, and tell whether it beats the best by more than `min_delta`. NaN never does."""
        improved = score < self.best - self.min_delta if self.mode == "min" else score > self.best + self.min_delta
        if improved:
            self.best = score
            self.wait = 0
        else:
            self.wait += 1
        return improved


def direction(owner: object, monitor: str, mode: str, otherwise: str = "min") -> str:
    """Whether the best value is the "min" or the "max": as `mode` says, or for "auto" as the name suggests."""
    if one_of(owner, "mode", mode, MODES) != "auto":
        return mode
    if LOWER_IS_BETTER.search(monitor.lower()):
        return "min"
    return "max" if HIGHER_IS_BETTER.search(monitor.lower()) else otherwise
