"""The one evaluation that a report shows, and what each of its scores is to be read against."""

from dataclasses import dataclass
from typing import Any

from stoker.reporting.events import label, number
from stoker.reporting.history import RunHistory
from stoker.runtime import console


@dataclass(frozen=True)
class Score:
    """One figure of the headline, as text."""

    name: str
    value: str
    before: str | None
    baseline: str | None


def shown_evaluation(history: RunHistory) -> dict[str, Any] | None:
    """That of the best model. Where a classifier's details are of another step, as in 0.1.0, it is that step's."""
    kept = [history.summary[key] for key in ("best_evaluation", "last_evaluation") if history.summary.get(key)]
    if history.classification is None:
        return next(iter(kept), None)
    step = history.classification["step"]
    logged = {tag[5:]: series.at(step) for tag, series in history.metrics.items() if tag.startswith("eval/")}
    from_log = {"step": step, **{name: value for name, value in logged.items() if value is not None}}
    return next((evaluation for evaluation in kept if evaluation["step"] == step), from_log)


def which_step(history: RunHistory, step: int) -> str:
    """Says how the shown step stands to the run's models."""
    best = history.summary.get("best_evaluation")
    if not best:
        return "the latest evaluation"
    return "the model in best/" if best["step"] == step else f"but best/ is from step {best['step']:,}"


def headline(history: RunHistory, evaluation: dict[str, Any]) -> list[Score]:
    """Each score, beside that of the starting weights and that of a model which has learnt nothing."""
    first = history.summary.get("first_evaluation") or {}
    baseline = (history.classification or {}).get("baseline") or {}

    def spelt(scores: dict[str, Any], name: str) -> str | None:
        value = scores.get(name)
        if name in console.IN_PERCENT and history.is_of_a_command and isinstance(value, int | float):
            return console.score(name, value)
        return number(value) if name in scores else None

    return [
        Score(
            "validation loss" if name == "loss" else label(name),
            spelt(evaluation, name) or "",
            spelt(first, name),
            spelt(baseline, name),
        )
        for name in evaluation
        if name not in ("step", "count")
    ]
