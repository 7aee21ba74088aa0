"""Flags a jump in the loss. One rule serves a run as it goes and its logs afterwards, without torch."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from math import isfinite
from typing import Any

from stoker.callbacks.base import Callback, Logs
from stoker.runtime import console

WARM_UP = 20
NOISE_MULTIPLE = 5.0
"""In mean differences between neighbouring losses, which is 5.6 standard deviations of normal noise."""
PEAK_MULTIPLE = 2.0
PEAK_DECAY = 0.9995
HIGHEST_PEAK = 10.0
"""Small batches have a long tail of hard ones, so a spike must also stand well above the highest of recent rises."""
LEAST_SHARE_OF_LEVEL = 0.03
LEAST_SHARE_OF_START = 0.02
"""A very smooth curve, or one near zero, has bumps that are large against its noise and matter to nobody."""
LEAST_RISE_BELOW_START = 0.05
"""A run that starts from a fitted model has a small loss throughout."""
SAME_SPIKE_STEPS = 5
MOST_WARNINGS = 10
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
    peak: float = 0.0
    """The highest recent rise that was no spike, as a multiple of the noise."""

    def observe(self, loss: float) -> float | None:
        """Take the next loss. If it is a spike, return the level that was expected instead."""
        if not isfinite(loss):
            return None
        if not self.count:
            self.start = self.level = self.previous = loss
        expected = self.level
        margin = max(
            max(NOISE_MULTIPLE, PEAK_MULTIPLE * self.peak) * self.noise,
            LEAST_SHARE_OF_LEVEL * abs(expected),
            LEAST_SHARE_OF_START * abs(self.start),
            min(LEAST_RISE_BELOW_START, self.start - expected),
        )
        is_spike = self.count >= WARM_UP and loss > expected + margin > expected
        if self.noise and self.count >= WARM_UP // 2 and not is_spike:
            self.peak = max(PEAK_DECAY * self.peak, min((loss - expected) / self.noise, HIGHEST_PEAK))
        self.count = self.count + 1
        self.streak = self.streak + 1 if is_spike else 0
        # One spike must not hide the next, yet a lasting rise becomes the new level.
        capped = expected + margin if is_spike else loss
        self.level += ((loss if self.streak > SAME_SPIKE_STEPS else capped) - expected) * max(0.1, 1 / self.count)
        self.noise += (abs(capped - self.previous) - self.noise) * max(0.03, 1 / self.count)
        self.previous = capped
        return expected if is_spike else None


class Spikes(Callback):
    """Warns of each spike with the command that explains it, and has its step logged whatever the logging interval."""

    state_key = "Spikes"

    def __init__(self) -> None:
        self.detector = SpikeDetector()
        self.last_step = 0
        self.warnings = 0

    def on_before_update(self, logs: Logs) -> None:
        # This early, a later callback can still look at the step's gradient.
        if (expected := self.detector.observe(logs["loss"])) is not None:
            logs[SPIKE_TAG] = expected

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        if SPIKE_TAG not in logs:
            return
        step = self.trainer.steps_done
        if step - self.last_step > SAME_SPIKE_STEPS:
            self._flag(step, logs["loss"], logs[SPIKE_TAG])
        self.last_step = step

    def state_dict(self) -> dict[str, Any]:
        return {"detector": asdict(self.detector), "last_step": self.last_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.detector = SpikeDetector(**state["detector"])
        self.last_step = state["last_step"]

    def _flag(self, step: int, loss: float, expected: float) -> None:
        if (run_log := self.trainer.run_log) is None:
            return
        run_log.event("spike", loss=loss, expected=expected)
        command = f"stoker inspect {shlex.quote(str(run_log.run.folder.path))} --step {step}"
        message = f"the loss jumped to {loss:.4g} at step {step}, from about {expected:.4g}. To see why: {command}"
        self.warnings += 1
        (console.warn if self.warnings <= MOST_WARNINGS else console.record)(message)
        if self.warnings == MOST_WARNINGS:
            console.say("Further spikes go to the run's log only.")
