"""Rebuilds a run's task to find the examples of one update, and scores each under a checkpoint."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from stoker import registry
from stoker.backends.base import checkpoint_weights
from stoker.data.loader import BatchIndices, SeekableLoader
from stoker.engine.counting import WHOLE_BATCH
from stoker.model_kind import scoring_trainer
from stoker.reporting.history import RunHistory
from stoker.run.checkpoint import read_manifest, verify_checkpoint
from stoker.run.identity import FIT
from stoker.runner.task import Task, Workspace
from stoker.runtime import console
from stoker.runtime.device import choose_device, varying_shapes
from stoker.runtime.errors import InputError, naming
from stoker.runtime.files import scratch_folder
from stoker.runtime.run_folder import DATA, ROLLOUTS, is_checkpoint


def rank_examples(record: RunHistory, step: int, device_name: str) -> dict[str, Any]:
    """The "examples" of a step from the highest loss down, the "checkpoint" that scored them, and a "note" on that."""
    if record.config["job"] == FIT:
        note = "Its examples cannot be shown: the run was made by fit, from a loader that only its script has."
        return {"checkpoint": None, "note": note, "examples": []}
    if (record.path / ROLLOUTS).is_dir():
        answers = record.folder.rollouts(step) if step <= record.step + 1 else []
        note = f"Its {len(answers)} answers, with their rewards:" if answers else "It has sampled no answers."
        return {"checkpoint": None, "note": note, "examples": answers}
    # A run in progress may need all of its accelerator's memory.
    device = choose_device("cpu" if device_name == "auto" and record.status == "running" else device_name)
    saved, checkpoint, weights = _nearest_checkpoint(record, step)
    with _reopened(record, device, checkpoint) as task, varying_shapes():
        batches = list(task.loader.batch_indices(*_span(record, task.loader, step)))
        shown = [example for batch in batches for example in task.show(batch)]
        is_of_whole_batch = task.count == WHOLE_BATCH
        checkpoint = None if is_of_whole_batch else checkpoint
        losses = _losses(task, weights, batches, device) if checkpoint else [math.nan] * len(batches)
    examples: list[dict[str, Any]] = [
        {"loss": loss, "source": example.source, "text": example.text}
        for loss, example in zip(losses, shown, strict=True)
    ]
    examples.sort(key=lambda example: -math.inf if math.isnan(example["loss"]) else -example["loss"])
    if is_of_whole_batch:
        note = "in the order of training, since their loss is one of the whole batch"
    elif checkpoint is None:
        note = "in the order of training, since the run has no valid checkpoint to score them with"
    else:
        note = f"by loss under {checkpoint}"
        if saved >= step:
            note += " (the run keeps no earlier checkpoint, so this one has seen them)"
    return {
        "checkpoint": checkpoint and str(checkpoint),
        "note": f"Its {console.counted(len(examples), 'example')}, {note}:",
        "examples": examples,
    }


@contextmanager
def _reopened(record: RunHistory, device: torch.device, checkpoint: Path | None) -> Iterator[Task[Any]]:
    """The task, built over links to the run's data, so that whatever it writes lands outside the run."""
    config = record.config
    package = registry.task_named(config["job"])
    with scratch_folder() as scratch:
        data = scratch / DATA
        if (record.path / DATA).is_dir():
            shutil.copytree(record.path / DATA, data, copy_function=_link, ignore=shutil.ignore_patterns(".*"))
        with naming(f"The examples of {record.path} cannot be read again"):
            settings = package.settings_class()(output_dir=str(scratch)).with_stored(config)
            workspace = Workspace(
                data, device, origin=checkpoint, is_reopened=True, fingerprints=config["fingerprints"]
            )
            task = package.build_task(settings, workspace)
        for part, fingerprint in task.fingerprints.items():
            if part != "val" and config["fingerprints"].get(part, fingerprint) != fingerprint:
                raise InputError(
                    f"The {'training data' if part == 'train' else part} of {record.path} has changed since the run, "
                    "so its examples would not be the ones that were trained on. Put the files back as they were."
                )
        task.loader.batch_size = 1
        task.loader.seed = config["seed"]
        task.loader.global_batch_size = config["global_batch_size"]
        yield task


def _link(source: str, link: str) -> None:
    try:
        Path(link).symlink_to(Path(source).absolute())
    except OSError:
        shutil.copy2(source, link)


def _span(record: RunHistory, loader: SeekableLoader, step: int) -> tuple[int, int]:
    """The positions in the data that a step covers."""
    window = record.config["global_batch_size"]
    first, origin = (record.parent["step"], record.parent["position"] or 0) if record.parent else (0, 0)
    # A fork onto other data starts at its beginning instead, which shows in the position that it has reached.
    for saved, checkpoint in record.folder.checkpoints().items():
        with suppress(InputError):
            expected = loader.span(saved - first - 1, window, origin)[1] if saved > first else origin
            if read_manifest(checkpoint)["position"] != expected:
                origin = 0
            break
    return loader.span(step - first - 1, window, origin)


def _nearest_checkpoint(record: RunHistory, step: int) -> tuple[int, Path | None, dict[str, torch.Tensor]]:
    """The last valid checkpoint before the step, or else the first after it."""
    checkpoints = record.folder.checkpoints()
    if record.parent and is_checkpoint(source := Path(record.parent["checkpoint"])):
        checkpoints.setdefault(record.parent["step"], source)
    for saved in sorted(checkpoints, key=lambda saved: (saved >= step, abs(step - saved))):
        try:
            verify_checkpoint(checkpoints[saved])
            return saved, checkpoints[saved], checkpoint_weights(checkpoints[saved])
        except (InputError, FileNotFoundError) as error:  # A run in progress may have just pruned it.
            console.warn(f"{error} It is not used.")
    return 0, None, {}


def _losses(
    task: Task[Any], weights: dict[str, torch.Tensor], batches: Sequence[BatchIndices], device: torch.device
) -> list[float]:
    model = task.build_model()
    model.load_state_dict(weights)
    trainer = scoring_trainer(model.to(device), "fp32", task.loss, task.count)
    with trainer.evaluation_loop.results([task.loader.examples.fetch(batch) for batch in batches]) as results:
        return [result.loss.item() for _, result in results]
