"""What `stoker inspect` finds in a run's files alone: first as plain data, then as lines for a terminal."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

import numpy as np

from stoker.callbacks.spikes import SPIKE_TAG
from stoker.reporting.history import BLOCK_TAG, Entry, RunHistory, by_block, label, number, scores_in, timeline
from stoker.runtime.console import duration
from stoker.runtime.errors import InputError

_EVALUATIONS = {
    "first_evaluation": "First evaluation",
    "best_evaluation": "Best evaluation",
    "last_evaluation": "Last evaluation",
    "closing_evaluation": "Saved model",
    "test_evaluation": "Test split",
}
RECORDS_BEFORE = 20
"""How many earlier records of a block say what its usual gradient is."""


def describe_run(history: RunHistory) -> dict[str, Any]:
    """The state of a run."""
    summary = history.summary
    return {
        "run": str(history.path),
        "job": history.config["job"],
        "status": history.status,
        "step": history.step,
        "seconds": history.seconds,
        "loss": history.last("train/loss"),
        **({} if history.figure == "loss" else {history.figure: history.last(f"train/{history.figure}")}),
        **{key: summary.get(key) for key in ("total_steps", "parameters", *_EVALUATIONS, "verdict", "error")},
        "parent": history.parent,
        "checkpoints": list(history.folder.checkpoints()),
        "spikes": [asdict(spike) for spike in history.spikes],
        "events": [asdict(entry) for entry in timeline(history) if entry.kind != "spike"],
    }


def describe_step(history: RunHistory, step: int) -> dict[str, Any]:
    """What was logged of one step, and how to train on without it."""
    _check_is_own(history, step)
    logged = {tag: series.at(step) for tag, series in history.metrics.items() if not BLOCK_TAG.fullmatch(tag)}
    events = [entry for entry in timeline(history) if entry.step <= step <= entry.last_step]
    return {
        "run": str(history.path),
        "step": step,
        "taken": step <= history.step,
        "logged": {tag: value for tag, value in logged.items() if value is not None and tag != SPIKE_TAG},
        "events": [asdict(entry) for entry in events],
        "blocks": _blocks_by_change(history, step),
        "repair": _repair(history, step),
    }


def _check_is_own(history: RunHistory, step: int) -> None:
    if history.parent and step <= history.parent["step"]:
        raise InputError(
            f"{history.path} was forked after step {history.parent['step']}, so step {step} is its parent's. "
            f"Inspect the run that holds {history.parent['checkpoint']}."
        )
    last = history.step if history.status == "finished" else history.summary.get("total_steps")
    if last is not None and step > last:
        raise InputError(f"{history.path} ends with step {last}, so it has no step {step}. Give an earlier one.")


def _blocks_by_change(history: RunHistory, step: int) -> list[dict[str, Any]]:
    """Each block's gradient norm at the first record from `step` on, against its median before; greatest rise first."""
    blocks = []
    cosines = by_block(history.metrics, "grad_cos_sim")
    for block, (steps, norms) in by_block(history.metrics, "grad_norm").items():
        place = int(np.searchsorted(steps, step))
        # Statistics that were switched on only later say nothing of this step.
        if place == len(steps) or (place == 0 and steps[0] - step >= history.config.get("gradient_stats_steps", 1)):
            continue
        usual = float(np.median(norms[max(place - RECORDS_BEFORE, 0) : place])) if place else None
        blocks.append(
            {
                "block": block,
                "name": history.block_name(block),
                "step": int(steps[place]),
                "grad_norm": float(norms[place]),
                "usual": usual,
                "ratio": float(norms[place] / usual) if usual else None,
                "cosine": cosines[block].at(int(steps[place])) if block in cosines else None,
            }
        )
    return sorted(blocks, key=lambda block: (-(block["ratio"] or 0), -block["grad_norm"]))


def _repair(history: RunHistory, step: int) -> str | None:
    """The command for a fork without this step, or without the whole spike that it is part of."""
    spikes = [(spike.step, spike.last_step) for spike in history.spikes if spike.step <= step <= spike.last_step]
    first, last = spikes[0] if spikes else (step, step)
    earlier = [path for saved, path in history.folder.checkpoints().items() if saved < first]
    if not earlier or not history.is_of_a_command:
        return None
    skips = [*history.config.get("skip_steps", ()), f"{first}-{last}" if last > first else str(first)]
    fork = ["--fork", str(earlier[-1]), "--skip-steps", *dict.fromkeys(skips), "--output-dir", "NEW_RUN"]
    return shlex.join(["stoker", history.config["job"], *fork])


MOST_LISTED = 10
MOST_BLOCKS = 5
SHOWN_CHARACTERS = 240


def format_run(run: dict[str, Any]) -> Iterator[str]:
    yield _fact("Run", f"{run['run']} ({run['job']})")
    yield _fact("Status", run["status"] + (f": {run['error']}" if run["error"] else ""))
    if run["verdict"]:
        yield _fact("Warning", run["verdict"]["message"])
    yield _fact("Progress", _progress(run))
    if run["parent"]:
        yield _fact("Forked from", run["parent"]["checkpoint"])
    figure = "reward" if "reward" in run else "loss"
    if run[figure] is not None:
        yield _fact(f"Training {figure}", number(run[figure]))
    for key, title in _EVALUATIONS.items():
        repeats_best = key in ("first_evaluation", "last_evaluation") and run[key] == run["best_evaluation"]
        if run[key] and not repeats_best:
            scores = ", ".join(f"{label(name)} {number(value)}" for name, value in scores_in(run[key]).items())
            yield _fact(title, f"{scores}, after step {run[key]['step']}")
    yield _fact("Checkpoints", ", ".join(map(str, run["checkpoints"])) or "none")
    yield from _events(run["events"][-MOST_LISTED:], len(run["events"]))
    yield from _spikes(run["spikes"], run["run"])


def format_step(found: dict[str, Any], most_examples: int) -> Iterator[str]:
    names = ("reward", "kl", "length") if "train/reward" in found["logged"] else ("loss",)
    logged = {name: found["logged"].get(f"train/{name}") for name in (*names, "lr", "grad_norm")}
    figures = ", ".join(f"{label(name)} {number(value)}" for name, value in logged.items() if value is not None)
    state = figures or ("no figures were logged" if found["taken"] else "not taken yet")
    yield f"Step {found['step']} of {found['run']}: {state}"
    yield from (f"  {event['kind']}: {event['text']}" for event in found["events"])
    yield from ("", found["note"])
    if found["examples"] and "reward" in found["examples"][0]:
        yield from _rewarded_answers(found["examples"], most_examples)
        return
    for place, example in enumerate(found["examples"][:most_examples]):
        loss = f"loss {number(example['loss'])}  " if found["checkpoint"] else ""
        # The worst is shown whole, since what is wrong with it may begin anywhere.
        text = example["text"][: SHOWN_CHARACTERS if place else None]
        yield f"{place + 1:>3}. {loss}{example['source']}"
        yield f"     {text!r}" if text == example["text"] else f"     {text!r} ..."
    if (rest := len(found["examples"]) - most_examples) > 0:
        lowest = f", down to a loss of {number(found['examples'][-1]['loss'])}" if found["checkpoint"] else ""
        yield f"     and {rest} more{lowest}; --examples shows more of them."
    yield from _blocks(found["blocks"])
    if found["repair"]:
        yield from ("", "To train on without it:", f"  {found['repair']}")


def printable(line: str) -> str:
    """A line without the control characters that would drive a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def _rewarded_answers(examples: list[dict[str, Any]], most_prompts: int) -> Iterator[str]:
    for (source, prompt), answers in islice(groupby(examples, itemgetter("source", "prompt")), most_prompts):
        yield from ("", f"{source}: {prompt[-SHOWN_CHARACTERS:]!r}")
        for answer in answers:
            reward = "none" if answer["reward"] is None else number(answer["reward"])
            yield f"  {reward:>7}  {answer['text']!r}" + ("" if answer["ended"] else " (cut off)")


def _fact(name: str, text: str) -> str:
    return f"{name + ':':<18}{text}"


def _progress(run: dict[str, Any]) -> str:
    step = run["step"]
    total = run["total_steps"]
    text = f"step {step}" + (f" of {total} ({step * 100 // total}%)" if total else "")
    text += f" in {duration(run['seconds'])}"
    if run["status"] == "running" and total and step:
        text += f", about {duration(run['seconds'] / step * max(total - step, 0))} left"
    return text + ("; the same training command continues it" if run["status"] in ("stopped", "interrupted") else "")


def _events(shown: list[dict[str, Any]], count: int) -> Iterator[str]:
    if shown:
        yield _fact("Events", f"{count}" + (f", the last {len(shown)} shown" if count > len(shown) else ""))
    for event in shown:
        yield f"  step {Entry(**event).steps}: {event['text']}"


def _spikes(spikes: list[dict[str, Any]], run: str) -> Iterator[str]:
    largest = sorted(spikes, key=lambda spike: spike["expected"] - spike["loss"])[:MOST_LISTED]
    cut = f", the largest {MOST_LISTED} shown" if len(spikes) > MOST_LISTED else ""
    yield _fact("Spikes", f"{len(spikes) or 'none'}{cut}")
    for spike in sorted(largest, key=lambda spike: spike["step"]):
        until = f"-{spike['last_step']}" if spike["last_step"] > spike["step"] else ""
        yield f"  step {spike['step']}{until}: loss {number(spike['loss'])}, from about {number(spike['expected'])}"
    if largest:
        yield f"To see what the largest one trained on: stoker inspect {shlex.quote(run)} --step {largest[0]['step']}"


def _blocks(blocks: list[dict[str, Any]]) -> Iterator[str]:
    if blocks:
        yield from ("", f"Blocks whose gradient rose most, as recorded at step {blocks[0]['step']}:")
    for block in blocks[:MOST_BLOCKS]:
        rise = f", {block['ratio']:.1f} times its usual {number(block['usual'])}" if block["ratio"] else ""
        yield f"  {block['block']:>3}  {block['name']}: norm {number(block['grad_norm'])}{rise}"
