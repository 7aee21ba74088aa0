"""What `stoker inspect` finds in a run's files alone, as plain data."""

import shlex
from dataclasses import asdict
from typing import Any

import numpy as np

from stoker.callbacks.spikes import SPIKE_TAG
from stoker.report.events import happenings
from stoker.report.history import RunHistory
from stoker.report.metrics import BLOCK_TAG, by_block
from stoker.runtime.errors import InputError

RECORDS_BEFORE = 20
"""How many earlier records of a block say what its usual gradient is."""


def describe_run(record: RunHistory) -> dict[str, Any]:
    """The state of a run."""
    summary = record.summary
    return {
        "run": str(record.path),
        "job": record.config["job"],
        "status": record.status,
        "step": record.step,
        "seconds": record.seconds,
        "loss": record.last("train/loss"),
        **{key: summary.get(key) for key in ("total_steps", "parameters", "best_evaluation", "last_evaluation")},
        "error": summary.get("error"),
        "parent": record.parent,
        "checkpoints": list(record.folder.checkpoints()),
        "spikes": [asdict(spike) for spike in record.spikes],
        "events": [asdict(happening) for happening in happenings(record) if happening.kind != "spike"],
    }


def describe_step(record: RunHistory, step: int) -> dict[str, Any]:
    """What was logged of one step, and how to train on without it."""
    _check_is_own(record, step)
    logged = {tag: series.at(step) for tag, series in record.metrics.items() if not BLOCK_TAG.fullmatch(tag)}
    events = [happening for happening in happenings(record) if happening.step <= step <= happening.last_step]
    return {
        "run": str(record.path),
        "step": step,
        "taken": step <= record.step,
        "logged": {tag: value for tag, value in logged.items() if value is not None and tag != SPIKE_TAG},
        "events": [asdict(happening) for happening in events],
        "blocks": _blocks_by_change(record, step),
        "repair": _repair(record, step),
    }


def _check_is_own(record: RunHistory, step: int) -> None:
    if record.parent and step <= record.parent["step"]:
        raise InputError(
            f"{record.path} was forked after step {record.parent['step']}, so step {step} is its parent's. "
            f"Inspect the run that holds {record.parent['checkpoint']}."
        )
    last = record.step if record.status == "finished" else record.summary.get("total_steps")
    if last is not None and step > last:
        raise InputError(f"{record.path} ends with step {last}, so it has no step {step}. Give an earlier one.")


def _blocks_by_change(record: RunHistory, step: int) -> list[dict[str, Any]]:
    """Each block's gradient norm at the first record from `step` on, against its median before; greatest rise first."""
    blocks = []
    cosines = by_block(record.metrics, "grad_cos_sim")
    for block, (steps, norms) in by_block(record.metrics, "grad_norm").items():
        place = int(np.searchsorted(steps, step))
        # Statistics that were switched on only later say nothing of this step.
        if place == len(steps) or (place == 0 and steps[0] - step >= record.config.get("gradient_stats_steps", 1)):
            continue
        usual = float(np.median(norms[max(place - RECORDS_BEFORE, 0) : place])) if place else None
        blocks.append(
            {
                "block": block,
                "name": record.block_name(block),
                "step": int(steps[place]),
                "grad_norm": float(norms[place]),
                "usual": usual,
                "ratio": float(norms[place] / usual) if usual else None,
                "cosine": cosines[block].at(int(steps[place])) if block in cosines else None,
            }
        )
    return sorted(blocks, key=lambda block: (-(block["ratio"] or 0), -block["grad_norm"]))


def _repair(record: RunHistory, step: int) -> str | None:
    """The command for a fork without this step, or without the whole spike that it is part of."""
    spikes = [(spike.step, spike.last_step) for spike in record.spikes if spike.step <= step <= spike.last_step]
    first, last = spikes[0] if spikes else (step, step)
    earlier = [path for saved, path in record.folder.checkpoints().items() if saved < first]
    if not earlier or record.config["job"] == "fit":
        return None
    skips = [*record.config.get("skip_steps", ()), f"{first}-{last}" if last > first else str(first)]
    fork = ["--fork", str(earlier[-1]), "--skip-steps", *dict.fromkeys(skips), "--output-dir", "NEW_RUN"]
    return shlex.join(["stoker", record.config["job"], *fork])
