"""The timeline of a run, and the wording of its figures."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.reporting.history import RunHistory

SOURCE_LOSS = "loss/"
"""What the validation loss of one source of data begins with. The rest is the user's name for it."""
_LABELS = {
    "acc1": "top-1 accuracy",
    "acc5": "top-5 accuracy",
    "balanced_acc": "balanced accuracy",
    "f1": "F1",
    "f1_micro": "micro F1",
    "chrf": "chrF",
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


def scores_of(evaluation: dict[str, Any]) -> dict[str, str]:
    """An evaluation in the summary, as labelled numbers."""
    return {label(name): number(value) for name, value in evaluation.items() if name != "step"}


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
