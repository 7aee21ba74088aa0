"""What the model wrote during a run: at the shown step, beside what was expected and what it wrote before training."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from stoker.reporting.history import RunHistory

MOST_OTHER_STEPS = 40


@dataclass(frozen=True)
class Sample:
    """A prompt and the texts that belong to it, by their headings."""

    prompt: str
    texts: dict[str, str]
    continues: bool
    """Whether the prompt is the beginning of each text."""


@dataclass(frozen=True)
class Samples:
    """Those of the shown step, and of an even spread of the others, newest first."""

    step: int
    shown: list[Sample]
    others: dict[int, list[Sample]]


def read_samples(history: RunHistory, step: int | None) -> Samples | None:
    """With no step to go by, the latest is shown."""
    by_step = defaultdict(list)
    for event in history.events:
        if event["kind"] == "sample":
            by_step[event["step"]].append(event)
    if not by_step:
        return None
    step = max(by_step) if step is None else step

    def samples_of(own: int, *, is_compared: bool) -> list[Sample]:
        samples = []
        for place, event in enumerate(by_step.get(own, [])):
            texts = {"written": event.get("text", "")}
            if is_compared:
                first = by_step.get(0, [])[place : place + 1] if own else []
                before = next(
                    (other.get("text") for other in first if other.get("prompt") == event.get("prompt")), None
                )
                texts |= {"expected": event.get("expected"), "before training": before}
            known = {name: str(text) for name, text in texts.items() if text is not None}
            samples.append(Sample(str(event.get("prompt", "")), known, bool(event.get("continues"))))
        return samples

    steps = sorted(by_step.keys() - {step}, reverse=True)
    places = np.linspace(0, len(steps) - 1, min(len(steps), MOST_OTHER_STEPS)).round().astype(int)
    others = {steps[place]: samples_of(steps[place], is_compared=False) for place in places}
    return Samples(step, samples_of(step, is_compared=True), others)
