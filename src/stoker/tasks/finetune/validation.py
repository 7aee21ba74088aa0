"""Answers "did it help?" during a run: scores and written answers, and at its end those from before beside the best."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.callbacks.base import Callback, Logs
from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.examples import ChatDataset
from stoker.data.chat.preview import one_line
from stoker.data.loader import SeekableLoader
from stoker.runtime import console
from stoker.runtime.modes import uncompiled
from stoker.tasks.finetune.scores import answer_scores
from stoker.trainer import Trainer

KEPT_ANSWERS = 8
SHOWN_ANSWERS = 3


def validate(
    loader: SeekableLoader, examples: ChatDataset, chat: ChatFormat, max_scored: int | None, trainer: Trainer
) -> dict[str, float]:
    """Every rank writes the same answers, so that sharded weights are gathered in step."""
    scores = trainer.evaluate(loader)
    if not examples.is_pairs:
        scores["count"] = int(examples.target_counts.sum())
    with uncompiled(), trainer.backend.autocast():
        written, answers = answer_scores(trainer.unwrap_model(), chat, examples.rows, max_scored)
    if trainer.run_log:
        for answer in answers[:: max(1, len(answers) // KEPT_ANSWERS)][:KEPT_ANSWERS]:
            trainer.run_log.event("sample", prompt=answer.prompt, text=answer.written, expected=answer.expected)
    return scores | written


class BeforeAndAfter(Callback):
    """Prints what the run's log holds, so a resumed run tells the same."""

    def __init__(self, footnotes: Sequence[str] = ()) -> None:
        super().__init__()
        self._footnotes = footnotes

    def on_train_end(self, logs: Logs) -> None:
        run_log = self.trainer.run_log
        if run_log is None or not self.trainer.world.is_main or "best_evaluation" not in run_log.summary:
            return
        after = run_log.summary["best_evaluation"]
        evaluations = {"before": run_log.summary.get("first_evaluation"), "after": after}
        known = {name: scores for name, scores in evaluations.items() if scores}
        console.say(f"\nOn the validation data, with the best model (step {after['step']:,}):")
        table = [*_score_lines(known), *(f"  {note}" for note in self._footnotes)]
        console.say("\n".join([*table, *_answer_lines(known, run_log.run.folder.events()), ""]))


def _score_lines(evaluations: Mapping[str, Mapping[str, float]]) -> list[str]:
    lines = [" " * 22 + "".join(f"{name:>10}" for name in evaluations)]
    for name in evaluations["after"]:
        if name not in ("step", "count"):
            values = (f"{console.score(name, scores.get(name, math.nan)):>10}" for scores in evaluations.values())
            lines.append(f"  {name.replace('_', ' '):<20}{''.join(values)}")
    return lines


def _answer_lines(evaluations: Mapping[str, Mapping[str, float]], events: Sequence[Mapping[str, Any]]) -> list[str]:
    samples = {
        name: [event for event in events if event["kind"] == "sample" and event["step"] == scores["step"]]
        for name, scores in evaluations.items()
    }
    lines = []
    for number, sample in enumerate(samples["after"][:SHOWN_ANSWERS]):
        texts = {"prompt": sample["prompt"], "expected": sample["expected"]}
        texts |= {name: written[number]["text"] for name, written in samples.items() if number < len(written)}
        lines += ["", *(f"  {name:<10}{one_line(text)}" for name, text in texts.items())]
    return lines
