"""Ends a run by answering "did it help?": best/ is loaded as a user would load it, scored, and set beside the start."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.data.chat.preview import one_line
from stoker.model_kind import ModelKind
from stoker.runner.task import Task
from stoker.runtime import console
from stoker.runtime.files import without_nan, write_json
from stoker.runtime.run_folder import SUMMARY, RunFolder
from stoker.runtime.world import World

SHOWN_SAMPLES = 3

Evaluations = Mapping[str, Mapping[str, float]]


def score_saved_model(task: Task[Any], saved: ModelKind, folder: RunFolder, world: World) -> None:
    """Add "closing_evaluation" to the run's summary."""
    scores = task.evaluate_saved(saved)

    def record() -> None:
        summary = folder.summary()
        summary["closing_evaluation"] = {"step": summary["best_evaluation"]["step"], **scores}
        write_json(folder.path / SUMMARY, without_nan(summary))

    world.on_main(record)


def print_before_and_after(folder: RunFolder) -> None:
    """It prints what the run's folder holds, so a resumed run tells the same."""
    summary = folder.summary()
    if not (after := summary.get("closing_evaluation") or summary.get("best_evaluation")):
        return
    evaluations = {"before": summary.get("first_evaluation"), "after": after}
    known = {name: scores for name, scores in evaluations.items() if scores}
    how = "" if "closing_evaluation" in summary else ", as scored during training"
    console.say(f"\nOn the validation data, with the best model (step {after['step']:,}){how}:")
    console.say("\n".join([*_score_lines(known), *_sample_lines(known, folder.events()), ""]))


def _score_lines(evaluations: Evaluations) -> list[str]:
    names = [name for name in evaluations["after"] if name not in ("step", "count", "block_size")]
    width = max(20, *map(len, names))
    lines = [" " * (width + 2) + "".join(f"{name:>12}" for name in evaluations)]
    for name in names:
        values = (math.nan if scores.get(name) is None else scores[name] for scores in evaluations.values())
        lines.append(f"  {name.replace('_', ' '):<{width}}" + "".join(f"{console.score(name, v):>12}" for v in values))
    return lines


def _sample_lines(evaluations: Evaluations, events: Sequence[Mapping[str, Any]]) -> list[str]:
    """Only samples that have an expected text to be judged by."""
    samples = {
        name: [each for each in events if each["kind"] == "sample" and each["step"] == scores["step"]]
        for name, scores in evaluations.items()
    }
    lines = []
    for number, sample in enumerate(samples["after"][:SHOWN_SAMPLES]):
        if sample.get("expected"):
            texts = {"prompt": sample["prompt"], "expected": sample["expected"]}
            texts |= {name: own[number]["text"] for name, own in samples.items() if number < len(own)}
            lines += ["", *(f"  {name:<10}{one_line(text)}" for name, text in texts.items())]
    return lines
