"""What counts as a spike in the loss. One rule serves a run as it goes and its logs afterwards, without torch."""

from dataclasses import dataclass
from math import isfinite

WARM_UP = 20
NOISE_MULTIPLE = 5.0
"""In mean differences between neighbouring losses, which is 5.6 standard deviations of normal noise."""
LEAST_SHARE_OF_LEVEL, LEAST_SHARE_OF_START = 0.03, 0.02
"""A very smooth curve, or one near zero, has bumps that are large against its noise and matter to nobody."""
SAME_SPIKE_STEPS = 5
SPIKE_TAG = "spike_above"
"""In the logs of a flagged step only: the loss that was expected."""


@dataclass(slots=True)
class SpikeDetector:
    """Follows the level and the noise of a loss, at a fixed cost per value."""

    count: int = 0
    start: float = 0.0
    level: float = 0.0
    noise: float = 0.0
    previous: float = 0.0
    streak: int = 0

    def observe(self, loss: float) -> float | None:
        """Take the next loss. If it is a spike, return the level that was expected instead."""
        if not isfinite(loss):
            return None
        if not self.count:
            self.start = self.level = self.previous = loss
        expected = self.level
        margin = max(
            NOISE_MULTIPLE * self.noise, LEAST_SHARE_OF_LEVEL * abs(expected), LEAST_SHARE_OF_START * abs(self.start)
        )
        is_spike = self.count >= WARM_UP and loss > expected + margin > expected
        self.count, self.streak = self.count + 1, self.streak + 1 if is_spike else 0
        # One spike must not hide the next, yet a lasting rise becomes the new level.
        capped = expected + margin if is_spike else loss
        self.level += ((loss if self.streak > SAME_SPIKE_STEPS else capped) - expected) * max(0.1, 1 / self.count)
        self.noise += (abs(capped - self.previous) - self.noise) * max(0.03, 1 / self.count)
        self.previous = capped
        return expected if is_spike else None
