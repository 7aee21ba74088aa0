"""The names and formats inside a run folder. Reading one needs no torch."""

import json
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import PathLike, read_json, without_nan, write_json

RUN_FORMAT = 1

CONFIG, SUMMARY, METRICS, EVENTS, LOG, LOCK = (
    "config.json",
    "summary.json",
    "metrics.jsonl",
    "events.jsonl",
    "log.txt",
    ".stoker.lock",
)
DATA = "data"
ROLLOUTS = "rollouts"
"""In a run on rewards, a file STEP.json for each step, with its answers."""
MANIFEST = "manifest.json"
"""The file that makes a folder a checkpoint."""
RECORD_KEYS = ("format_version", "job", "versions", "fingerprints", "parent")
"""The keys of config.json that describe the run. All the others are its settings."""


class Criterion(NamedTuple):
    """A score by which a run can be ranked among those that have the same one. summary.json keeps its "criteria"."""

    score: str
    mode: Literal["min", "max"]
    basis: str
    """Equal where the scores measure the same thing on the same data."""

    @classmethod
    def on_validation(
        cls, score: str, mode: Literal["min", "max"], task: str, fingerprints: Mapping[str, str], *more: str
    ) -> Self:
        """A loss is a mean over tokens, so it also depends on the tokenizer."""
        tokenizer = fingerprints.get("tokenizer", "") if score == "loss" else ""
        return cls(score, mode, " ".join([task, fingerprints["val"], tokenizer, *more]))


def settings_in(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in RECORD_KEYS}


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def config_of_run(model: Path) -> dict[str, Any]:
    """That of the run which holds this model folder or checkpoint. Empty if none does."""
    run = RunFolder(model.parent)
    return run.config() if run.exists() else {}


class RunFolder:
    """A run folder, finished or in progress."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)

    def exists(self) -> bool:
        """Whether a run has started here. Model folders have a config.json too, but name no job in it."""
        try:
            return "job" in read_json(self.path / CONFIG)
        except InputError:
            return (self.path / CONFIG).exists() and (self.path / SUMMARY).exists()  # A run whose config is damaged.

    def config(self) -> dict[str, Any]:
        if not self.exists():
            raise InputError(f"{self.path} is not a run folder. Give the output folder of a training command.")
        config = read_json(self.path / CONFIG)
        check_format_version(config.get("format_version"), RUN_FORMAT, self.path / CONFIG)
        return config

    def summary(self) -> dict[str, Any]:
        return read_json(self.path / SUMMARY) if (self.path / SUMMARY).exists() else {}

    def has_work(self) -> bool:
        """Whether there is a run to continue. One that ended before its first save may be started otherwise."""
        return self.exists() and bool(self.checkpoints() or (self.path / "final").exists())

    def amend_config(self, **settings: Any) -> None:
        """Record what a run has decided on its way. Call it on rank 0."""
        write_json(self.path / CONFIG, self.config() | settings)

    def events(self) -> list[dict[str, Any]]:
        """What happened besides training: objects with "kind", "step" and "time"."""
        path = self.path / EVENTS
        events = []
        for line in path.read_bytes().splitlines() if path.exists() else ():
            try:
                event = json.loads(line)
            except (ValueError, RecursionError):
                continue  # A kill tore this line.
            if isinstance(event, dict) and isinstance(event.get("kind"), str) and isinstance(event.get("step"), int):
                events.append(event)
        return events

    def add_event(self, kind: str, step: int, **details: Any) -> None:
        """Add a line to events.jsonl. Call it on rank 0."""
        event = {"kind": kind, "step": step, "time": round(time.time(), 3), **details}
        with (self.path / EVENTS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(without_nan(event)) + "\n")

    def rollouts(self, name: int | str) -> list[dict[str, Any]]:
        """The answers that a step has sampled, with their rewards. Empty if it has not been taken."""
        path = self.path / ROLLOUTS / f"{name}.json"
        return read_json(path).get("answers", []) if path.exists() else []

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def checkpoints(self) -> dict[int, Path]:
        """Checkpoint folders by step, oldest first."""
        names = (re.fullmatch(r"checkpoint-(\d+)", entry.name) for entry in self.path.glob("checkpoint-*"))
        return {step: self.checkpoint(step) for step in sorted(int(name[1]) for name in names if name)}

    def best_model(self) -> Path:
        """best/, or else the latest weights that the run has."""
        for folder in (self.path / "best", self.path / "final", *reversed(self.checkpoints().values())):
            if folder.is_dir():
                return folder
        raise InputError(f"The run {self.path} has saved no model yet. Let it train to its first checkpoint.")
