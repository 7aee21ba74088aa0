"""All that a run folder says about its run, read without torch and without writing."""

import os
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from stoker.callbacks.spikes import SAME_SPIKE_STEPS, SPIKE_TAG, SpikeDetector
from stoker.reporting.metrics import Series, read_metrics
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import PathLike, read_json
from stoker.runtime.run_folder import LOCK, METRICS, RunFolder

CLASSIFICATION_FILE = "classification.json"
CLASSIFICATION_FORMAT = 1


@dataclass
class Spike:
    """A stretch of steps with a high loss. `step` is where it began, and `loss` its highest."""

    step: int
    last_step: int
    loss: float
    expected: float


class RunHistory:
    """A run as it stood when it was read. It may be in progress."""

    def __init__(self, path: PathLike) -> None:
        self.folder = RunFolder(Path(path).expanduser())
        self.path = self.folder.path
        if not self.folder.exists() and RunFolder(self.path.parent).exists():
            raise InputError(f"{self.path} is inside a run folder. Give the run itself: {self.path.parent}")
        self.config = self.folder.config()
        self.summary = self.folder.summary()
        self.events = self.folder.events()
        self.metrics: dict[str, Series] = read_metrics(self.path / METRICS)
        self.parent: dict[str, Any] | None = self.config.get("parent")

    @cached_property
    def status(self) -> str:
        """The summary's, unless that says running of a process that was killed."""
        status = self.summary.get("status", "running")
        return "stopped" if status == "running" and not _is_locked(self.path / LOCK) else status

    @property
    def is_of_a_command(self) -> bool:
        """Whether a training command made the run, and not a program's own `fit`."""
        return self.config["job"] != "fit"

    @cached_property
    def classification(self) -> dict[str, Any] | None:
        """The details of a classifier's evaluation."""
        path = self.path / CLASSIFICATION_FILE
        if not path.exists():
            return None
        details = read_json(path)
        check_format_version(details.get("format_version"), CLASSIFICATION_FORMAT, path)
        if not isinstance(details.get("step"), int):
            raise InputError(f"{path} is damaged: it names no step. Delete it to draw the rest.")
        return details

    @property
    def step(self) -> int:
        """The steps done. The metrics are written more often than the summary."""
        return int(max([self.summary.get("step", 0), *(series.steps[-1] for series in self.metrics.values())]))

    @property
    def seconds(self) -> float:
        return max(self.summary.get("seconds", 0.0), self.last("time") or 0.0)

    def last(self, tag: str) -> float | None:
        return float(self.metrics[tag].values[-1]) if tag in self.metrics else None

    def block_name(self, number: int) -> str:
        names = self.summary.get("blocks", ())
        return names[number] if number < len(names) else f"block {number}"

    @cached_property
    def spikes(self) -> list[Spike]:
        """Those flagged during training, where every step is seen, and those that show in the logged losses."""
        if (losses := self.metrics.get("train/loss")) is None:
            return []
        # A command has judged every step, which tells its noise better than a tenth of them can.
        is_judged = self.is_of_a_command and len(losses.steps) > 1 and np.median(np.diff(losses.steps)) > 1
        levels = map(SpikeDetector().observe, [] if is_judged else losses.values.tolist())
        expected = {int(losses.steps[place]): level for place, level in enumerate(levels) if level is not None}
        if flagged := self.metrics.get(SPIKE_TAG):
            expected.update(zip(map(int, flagged.steps), flagged.values.tolist(), strict=True))
        spikes: list[Spike] = []
        for step in sorted(expected):
            loss = losses.at(step) or expected[step]
            if spikes and step - spikes[-1].last_step <= SAME_SPIKE_STEPS:
                spikes[-1].last_step = step
                spikes[-1].loss = max(loss, spikes[-1].loss)
            else:
                spikes.append(Spike(step, step, loss, expected[step]))
        return spikes


def _is_locked(path: Path) -> bool:
    """Whether a process may hold the run's lock. Where that cannot be told, it is taken to."""
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return os.path.lexists(path)
    return False
