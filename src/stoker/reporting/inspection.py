"""What `stoker inspect` finds in a run's files alone, as plain data."""

import shlex
from dataclasses import asdict
from typing import Any

import numpy as np

from stoker.callbacks.spikes import SPIKE_TAG
from stoker.reporting.events import timeline
from stoker.reporting.history import RunHistory
from stoker.reporting.metrics import BLOCK_TAG, by_block
from stoker.runtime.errors import InputError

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
        **{key: summary.get(key) for key in ("total_steps", "parameters", "best_evaluation", "last_evaluation")},
        **{key: summary.get(key) for key in ("first_evaluation", "verdict", "error")},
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
