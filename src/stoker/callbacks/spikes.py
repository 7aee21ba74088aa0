"""Flags a jump in the loss as it happens."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from stoker.callbacks.base import Callback, Logs
from stoker.callbacks.spike_detector import SAME_SPIKE_STEPS, SPIKE_TAG, SpikeDetector
from stoker.runtime import console

MOST_WARNINGS = 10


class Spikes(Callback):
    """Warns of each spike with the command that explains it, and has its step logged whatever the logging interval."""

    def __init__(self) -> None:
        self.detector, self.last_step, self.warnings = SpikeDetector(), 0, 0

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
        self.detector, self.last_step = SpikeDetector(**state["detector"]), state["last_step"]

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
