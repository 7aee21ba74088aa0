"""The findings of `stoker inspect` as lines for a terminal."""

import shlex
from collections.abc import Iterator
from typing import Any

from stoker.reporting.events import Entry, label, number, scores_of
from stoker.runtime.console import duration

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
    if run["loss"] is not None:
        yield _fact("Training loss", number(run["loss"]))
    evaluations = {"First": run["first_evaluation"], "Best": run["best_evaluation"], "Last": run["last_evaluation"]}
    for which, evaluation in evaluations.items():
        if evaluation and (which == "Best" or evaluation != evaluations["Best"]):
            scores = ", ".join(f"{name} {value}" for name, value in scores_of(evaluation).items())
            yield _fact(f"{which} evaluation", f"{scores}, after step {evaluation['step']}")
    yield _fact("Checkpoints", ", ".join(map(str, run["checkpoints"])) or "none")
    yield from _events(run["events"][-MOST_LISTED:], len(run["events"]))
    yield from _spikes(run["spikes"], run["run"])


def format_step(found: dict[str, Any], most_examples: int) -> Iterator[str]:
    logged = {name: found["logged"].get(f"train/{name}") for name in ("loss", "lr", "grad_norm")}
    figures = ", ".join(f"{label(name)} {number(value)}" for name, value in logged.items() if value is not None)
    state = figures or ("no figures were logged" if found["taken"] else "not taken yet")
    yield f"Step {found['step']} of {found['run']}: {state}"
    yield from (f"  {event['kind']}: {event['text']}" for event in found["events"])
    yield from ("", found["note"])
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
