"""All that a run folder says about its run: metrics, spikes, events and scores. Reading it needs no torch."""

import json
import math
import os
import re
import sys
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.callbacks.spikes import SAME_SPIKE_STEPS, SPIKE_TAG, SpikeDetector
from stoker.run.tables import Table, read_tables
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import PathLike, read_json
from stoker.runtime.run_folder import LOCK, METRICS, RunFolder, settings_in

Numbers = NDArray[np.float64]

BLOCK_TAG = re.compile(r"(grad_norm|grad_cos_sim|update_ratio)_block_(\d{1,6})")


class Series(NamedTuple):
    """The finite values of one tag, in the order of their steps."""

    steps: Numbers
    values: Numbers

    def at(self, step: int) -> float | None:
        place = int(np.searchsorted(self.steps, step))
        return float(self.values[place]) if place < len(self.steps) and self.steps[place] == step else None


def read_metrics(path: Path) -> dict[str, Series]:
    """Every tag's series. A line that is torn, or that is being written just now, is passed over."""
    pieces = defaultdict(list)
    for tags, cells in _rows_by_tags(path).items():
        table = np.frombuffer(cells).reshape(-1, len(tags))
        for tag, column in zip(tags, table.T, strict=True):
            pieces[tag].append((table[:, tags.index("step")], column))
    joined = {tag: _join(parts) for tag, parts in pieces.items() if tag != "step"}
    return {tag: series for tag, series in joined.items() if len(series.steps)}


def by_block(metrics: Mapping[str, Series], figure: str) -> dict[int, Series]:
    """One of the gradient statistics, by block number."""
    matches = filter(None, map(BLOCK_TAG.fullmatch, metrics))
    return dict(sorted((int(match[2]), metrics[match[0]]) for match in matches if match[1] == figure))


def _rows_by_tags(path: Path) -> dict[tuple[str, ...], "array[float]"]:
    """Rows with the same tags share one flat array, so that reading costs one call per row rather than per value."""
    tables: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
    if not path.exists():
        return tables
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line in file:
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(row, dict) and "step" in row:
                try:
                    tables[tuple(row)].fromlist(list(row.values()))
                except (TypeError, OverflowError):
                    tables[tuple(row)].fromlist([*map(_number, row.values())])
    return tables


def _number(value: Any) -> float:
    return value if isinstance(value, int | float) and abs(value) < 1e308 else math.nan


def _join(parts: list[tuple[Numbers, Numbers]]) -> Series:
    steps, values = map(np.concatenate, zip(*parts, strict=True))
    finite = np.flatnonzero(np.isfinite(steps) & np.isfinite(values))
    order = finite[np.argsort(steps[finite], kind="stable")]
    return Series(steps[order], values[order])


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

    @property
    def figure(self) -> str:
        """What tells how training goes. Where a reward is raised, the loss only hovers about 0."""
        return "reward" if self.is_of_a_command and "train/reward" in self.metrics else "loss"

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

    @cached_property
    def tables(self) -> list[Table]:
        return read_tables(self.path)

    @property
    def step(self) -> int:
        """The steps done. The metrics are written more often than the summary."""
        return int(max([self.summary.get("step", 0), *(series.steps[-1] for series in self.metrics.values())]))

    @property
    def seconds(self) -> float:
        return max(self.summary.get("seconds", 0.0), self.last("time") or 0.0)

    def last(self, tag: str) -> float | None:
        return float(self.metrics[tag].values[-1]) if tag in self.metrics else None

    @property
    def units(self) -> list[str]:
        """What the run counts as it trains, such as tokens or images."""
        rates = (re.fullmatch(r"train/(\w+)_per_sec", tag) for tag in self.metrics)
        return [rate[1] for rate in rates if rate and f"train/{rate[1]}" in self.metrics]

    def block_name(self, number: int) -> str:
        names = self.summary.get("blocks", ())
        return names[number] if number < len(names) else f"block {number}"

    @cached_property
    def spikes(self) -> list[Spike]:
        """Those flagged during training, where every step is seen, and those that show in the logged losses."""
        if (losses := self.metrics.get("train/loss")) is None or self.figure != "loss":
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


def is_solved_for(config: dict[str, Any]) -> bool:
    """Whether the weights were computed at once. Such a run takes one step that changes nothing."""
    return config.get("learning_rate") == 0 and config.get("max_steps") == 1


def is_cross_validated(config: dict[str, Any]) -> bool:
    """Whether each validation row is a training row, scored by weights that were solved for without it."""
    fingerprints = config.get("fingerprints", {})
    return is_solved_for(config) and fingerprints.get("val", "") == fingerprints.get("train")


def settings_in_effect(config: dict[str, Any], summary: dict[str, Any]) -> dict[str, Any]:
    """A run's settings, with its length as it came to be."""
    settings = settings_in(config)
    if settings.get("time_budget"):
        settings["max_steps"] = summary.get("total_steps", settings.get("max_steps"))  # The setting was only a cap.
    if settings.get("max_steps", -1) != -1:
        settings.pop("num_epochs", None)
    return settings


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


SOURCE_LOSS = "loss/"
"""What the validation loss of one source of data begins with. The rest is the user's name for it."""
_LABELS = {
    "acc1": "top-1 accuracy",
    "acc5": "top-5 accuracy",
    "balanced_acc": "balanced accuracy",
    "f1": "F1",
    "f1_micro": "micro F1",
    "valid_json": "valid JSON",
    "field_f1": "field F1",
    "tool_acc": "right tool",
    "argument_f1": "argument F1",
    "call_acc": "right calls",
    "no_call_acc": "right to call none",
    "kl": "KL divergence",
    "chrf": "chrF",
    "bleu": "BLEU",
    "ended": "answers that end",
    "coverage": "keyword coverage",
    "lr": "learning rate",
    "grad_norm": "gradient norm",
}


@dataclass
class Entry:
    """An event, or a run of like events at neighbouring steps."""

    kind: str
    step: int
    last_step: int
    text: str

    @property
    def steps(self) -> str:
        return f"{self.step}" if self.step == self.last_step else f"{self.step}-{self.last_step}"


def timeline(history: RunHistory) -> list[Entry]:
    """Spikes, skips, rollbacks, resumes and the like, in the order of their steps."""
    entries: list[Entry] = []
    for event in history.events:
        kind = event["kind"]
        step = event["step"]
        text = _describe(event, history)
        if kind == "skip" and entries and (entries[-1].text, entries[-1].last_step) == (text, step - 1):
            entries[-1].last_step = step
        elif kind == "replan" and entries and entries[-1].kind == kind:
            entries[-1] = Entry(kind, entries[-1].step, step, text)
        elif kind not in ("sample", "spike"):
            entries.append(Entry(kind, step, step, text))
    for spike in history.spikes:
        text = f"The loss rose to {number(spike.loss)} from about {number(spike.expected)}."
        entries.append(Entry("spike", spike.step, spike.last_step, text))
    return sorted(entries, key=lambda entry: entry.step)


def most_notable(history: RunHistory, most: int) -> tuple[list[Entry], int]:
    """Up to `most` entries, and how many are left out. Skips and the mildest spikes go first."""
    entries = timeline(history)
    rises = {spike.step: spike.loss - spike.expected for spike in history.spikes}
    ranked = sorted(entries, key=lambda h: (h.kind == "skip", h.kind == "spike", -rises.get(h.step, 0.0)))
    return sorted(ranked[:most], key=lambda entry: entry.step), max(len(entries) - most, 0)


def scores_in(evaluation: dict[str, Any]) -> dict[str, Any]:
    """An evaluation without its whole numbers, which only say how it was taken. None was not finite."""
    return {name: value for name, value in evaluation.items() if isinstance(value, float | None)}


def best_scores(summary: dict[str, Any]) -> dict[str, Any]:
    """The "step" and validation scores of best/: those of the saved folder, and the others as training took them."""
    return fitting((summary.get("best_evaluation") or {}) | (summary.get("closing_evaluation") or {}), summary)


def fitting(evaluation: dict[str, Any], summary: dict[str, Any]) -> dict[str, Any]:
    """An evaluation without the scores that would mislead on the run's data."""
    return {name: value for name, value in evaluation.items() if name not in summary.get("unfit_scores", ())}


def label(name: str) -> str:
    if name.startswith(SOURCE_LOSS):
        return f"loss on {name.removeprefix(SOURCE_LOSS)}"
    return _LABELS.get(name, name.replace("_per_sec", " per second").replace("_", " "))


def number(value: Any) -> str:
    """Four significant digits, without an exponent where one is not needed."""
    if not isinstance(value, int | float):
        return "not finite" if value is None else str(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _describe(event: dict[str, Any], history: RunHistory) -> str:
    match event["kind"]:
        case "resume":
            return "Resumed from the checkpoint of this step."
        case "fork":
            return f"Forked from {Path(*Path((history.parent or {}).get('checkpoint', '')).parts[-2:])}."
        case "rollback":
            return f"Rolled back to here, since step {event.get('from_step')} was not finite."
        case "skip":
            return f"No update: {event.get('reason')}."
        case "interrupt":
            return "Stopped by a signal or the time limit."
        case "replan":
            return f"Planned anew for the time budget: {event.get('total_steps')} steps in all."
        case "split":
            ways = [f"batches of {size}"] if (size := event.get("micro_batch_size")) else []
            ways += ["recomputed activations"] if event.get("activation_checkpointing") else []
            return f"Fitted into memory with {' and '.join(ways) or 'the batches as given'}."
        case "failure" | "stop" | "restore":
            return str(event.get("message"))
    return ", ".join(f"{name} {value}" for name, value in event.items() if name not in ("kind", "step", "time"))
