"""Ends a run by answering "did it help?": best/ is loaded as a user would load it, scored, and set beside the start."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stoker.model_kind import Evaluation, ModelKind
from stoker.registry import open_model
from stoker.reporting.history import fitting, is_cross_validated, scores_in
from stoker.reporting.inspection import printable
from stoker.run.tables import store_tables
from stoker.runner.memory import memory_cap
from stoker.runner.result import CLOSING, TEST
from stoker.runner.task import ModelSize, Task
from stoker.runner.time_budget import seconds_to_limit
from stoker.runtime import clock, console, memory
from stoker.runtime.files import write_json
from stoker.runtime.run_folder import SUMMARY, Criterion, RunFolder
from stoker.runtime.weights import count_parameters
from stoker.runtime.world import World
from stoker.settings import ModelUseSettings
from stoker.trainer import Trainer

SHOWN_SAMPLES = 3
LINE_WIDTH = 108

Evaluations = Mapping[str, Mapping[str, Any]]


def is_closing_pending(folder: RunFolder) -> bool:
    """Whether a finished run ended before it had scored its saved model."""
    summary = folder.summary()
    return CLOSING in summary and summary[CLOSING] is None


def close_run(task: Task[Any], folder: RunFolder, device: torch.device, world: World) -> None:
    if task.validation_size or task.has_test_split:
        weights = world.on_main(lambda: folder.summary()["parameters"])
        if _has_room(task, weights, device, world):
            saved = open_model(ModelUseSettings(model=str(folder.path), device=str(device), precision="fp32"))
            _score(task, saved, folder, world)
        else:
            console.say("There is no room to load and score the saved model here. `stoker evaluate` does that.")
    if world.is_main:
        _print_before_and_after(folder, task.score_notes)
        # Only now, so that a caller who turns warnings into errors still gets a finished run.
        if message := folder.summary().get("verdict", {}).get("message"):
            console.warn(message[0].lower() + message[1:])


def will_close(task: Task[Any], trainer: Trainer) -> bool:
    """Whether a run that ends now will score its saved model. All ranks ask together."""
    return _has_room(task, count_parameters(trainer.module.parameters()), trainer.device, trainer.world)


def _has_room(task: Task[Any], weights: int, device: torch.device, world: World) -> bool:
    """Whether a whole second model fits in the run's memory, and an evaluation in its time limit."""
    size = task.size or ModelSize(weights)
    # Loading briefly holds the weights twice.
    most_in_use = memory_cap(task.settings, device, world) - 2 * (4 * size.trained + size.frozen_bytes)
    if memory.in_use(device) > most_in_use:
        gc.collect()
        memory.release(device)
    seconds = seconds_to_limit(task.settings)
    return not world.any(memory.in_use(device) > most_in_use or (seconds is not None and seconds < clock.elapsed() / 4))


def _score(task: Task[Any], saved: ModelKind, folder: RunFolder, world: World) -> None:
    """Add the scores to the run's summary, and the saved model's samples to its events."""
    began = clock.now()
    trainer = task.load_saved(saved)
    closing = task.evaluate_saved(trainer) if task.validation_size else Evaluation({})
    samples = task.take_samples()
    evaluations = {CLOSING: closing.scores, TEST: task.evaluate_test(trainer) if task.has_test_split else {}}

    def record() -> None:
        summary = folder.summary()
        step = summary.get("best_evaluation", summary)["step"]
        summary |= {name: {"step": step, **scores} for name, scores in evaluations.items() if scores}
        if closing.scores:
            criteria = closing.criteria or _usual_criteria(task, folder)
            summary |= {"criteria": criteria, "unfit_scores": closing.unfit, "baselines": closing.baselines}
        if "budget" in summary:
            summary["budget"]["spent"] = round(summary["budget"]["spent"] + clock.now() - began, 3)
        store_tables(folder.path, closing.tables)
        if not _samples_at(step, folder.events()):
            for sample in samples:
                folder.add_event("sample", step, **sample._asdict())
        write_json(folder.path / SUMMARY, summary)  # Last, since it says that the closing is done.

    world.on_main(record)


def _usual_criteria(task: Task[Any], folder: RunFolder) -> list[Criterion]:
    """The score that picked best/, if the task can tell its validation data from other data."""
    if not task.fingerprints.get("val"):
        return []
    name, mode, _ = task.monitored
    return [Criterion.on_validation(name, mode, folder.config()["job"], task.fingerprints, *task.users_code.values())]


def _print_before_and_after(folder: RunFolder, notes: Sequence[str]) -> None:
    """It prints what the run's folder holds, so a resumed run tells the same."""
    summary = folder.summary()
    if not (after := summary.get(CLOSING) or summary.get("best_evaluation")):
        if test := summary.get(TEST):
            console.say(f"On the test split: {console.scores(scores_in(test))}")
        return
    evaluations = {"before": summary.get("first_evaluation"), "after": after, "test": summary.get(TEST)}
    known = {name: fitting(scores, summary) for name, scores in evaluations.items() if scores}
    table = _score_lines(summary.get("baselines", {}) | known)
    how = "" if summary.get(CLOSING) else ", as scored during training"
    heading = f"On the validation data, with the best model (step {after['step']:,}){how}"
    console.say("\nBy cross-validation:" if is_cross_validated(folder.config()) else f"\n{heading}:")
    console.say("\n".join([*table, *(f"  {note}" for note in notes), *_sample_lines(known, folder.events()), ""]))
    if "test" in known:
        console.say("The test split played no part in training or in choosing the model.")


def _score_lines(evaluations: Evaluations) -> list[str]:
    after = evaluations["after"]
    names = list(scores_in(console.numbers_in(after)))
    width = max(20, *map(len, names))
    heading = " " * (width + 2) + "".join(f"{name:>12}" for name in evaluations)
    lines = [heading + ("    95% interval of after" if after.get("intervals") else "")]
    for name in names:
        cells = (
            "" if scores.get(name) is None else console.score(name, scores[name]) for scores in evaluations.values()
        )
        figures = "".join(f"{cell:>12}" for cell in cells)
        lines.append(f"  {name.replace('_', ' '):<{width}}{figures}    {console.interval(name, after)}".rstrip())
    return lines


def _samples_at(step: float, events: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return [event for event in events if event["kind"] == "sample" and event["step"] == step]


def _sample_lines(evaluations: Evaluations, events: Sequence[Mapping[str, Any]]) -> list[str]:
    """The samples that have an expected text or a reward to be judged by, or else one that continues a text."""
    samples = {name: _samples_at(scores["step"], events) for name, scores in evaluations.items() if name != "test"}
    lines = []
    for number, sample in enumerate(samples["after"][:SHOWN_SAMPLES]):
        if sample.get("expected") or sample.get("reward") is not None:
            texts = {name: sample[name] for name in ("prompt", "expected") if sample.get(name)}
            texts |= {name: _with_reward(own[number]) for name, own in samples.items() if number < len(own)}
            lines += ["", *(f"  {name:<10}{_one_line(text)}" for name, text in texts.items())]
        elif sample.get("continues") and number == 0:
            lines += ["", f"  {'sample':<10}{_one_line(sample['prompt'] + sample['text'])}"]
    return lines


def _with_reward(sample: Mapping[str, Any]) -> str:
    return sample["text"] if sample.get("reward") is None else f"(reward {sample['reward']:.3g}) {sample['text']}"


def _one_line(text: str) -> str:
    """The start and the end of a text."""
    line = printable(" ".join(text.split()))
    half = (LINE_WIDTH - 5) // 2
    return line if len(line) <= LINE_WIDTH else f"{line[:half]} ... {line[-half:]}"
