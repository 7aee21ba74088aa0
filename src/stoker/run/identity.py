"""What makes a run the same run, and the refusal to continue it as another."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import TensorDataset

from stoker.backends.wrappers import plain_name
from stoker.engine.batches import as_list, fingerprint
from stoker.engine.sharding import length_of
from stoker.engine.update import Steps
from stoker.runtime.errors import InputError
from stoker.runtime.run_folder import RunFolder, settings_in
from stoker.runtime.state_files import state_key

FIT = "fit"
"""The job of a run that `Trainer.fit` made by itself."""

_DATA = ("train", "val")
_SCHEDULES: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
"""Each scheduler's settings as first seen, since some change them as they go."""


@dataclass(frozen=True)
class Identity:
    """What config.json records, and a resume must match."""

    job: str
    settings: Mapping[str, Any]
    fingerprints: Mapping[str, str]
    may_change: frozenset[str] = frozenset()
    """The settings that may change, because the result does not depend on them."""
    before: Mapping[str, Any] = field(default_factory=dict)
    """What each setting was in effect for runs from before it existed; None for one that is not named."""

    def refuse_changes(self, folder: RunFolder) -> None:
        """Raise if continuing the run in `folder` as this one would alter its result."""
        stored = folder.config()
        had = {**self.before, **settings_in(stored)}
        changes = []
        for name, value in self.settings.items():
            old = json.dumps(had.get(name), default=str)
            new = json.dumps(value, default=str)
            if old != new and name not in self.may_change:
                changes.append(f"  {name}: was {old}, is now {new}")
        for name, value in self.fingerprints.items():
            if stored["fingerprints"].get(name, value) != value:
                changes.append(f"  the {name} data has changed" if name in _DATA else f"  the {name} has changed")
        if changes:
            fork = "run_dir=Run(NEW, fork=OLD)" if self.job == FIT else f"--fork {folder.path} --output-dir NEW"
            raise InputError(
                "\n".join([f"{folder.path} holds a run that differs from this one:", *changes])
                + f"\nUndo the change to continue it, choose another folder to start afresh, or branch off with {fork}."
            )

    def refuse_other_meaning(self, checkpoint: Path, fingerprints: Mapping[str, str]) -> None:
        """Raise unless a checkpoint's weights mean to this run what they meant to its own. The data may differ."""
        for name, stored in fingerprints.items():
            if name not in _DATA and self.fingerprints.get(name, stored) != stored:
                remedy = f"add --tokenizer {checkpoint}" if name == "tokenizer" else f"leave the {name} as it was"
                raise InputError(f"The {name} differs from that of {checkpoint}. To fork it, {remedy}.")


def model_fingerprint(model: nn.Module) -> str:
    """Of the parameters' names and shapes, whatever wraps or shards them."""
    shapes = {
        name: () if is_lazy(weight) else getattr(weight, "ds_shape", weight.shape)
        for name, weight in model.named_parameters()
    }
    return fingerprint([(plain_name(model, name), *shape) for name, shape in shapes.items()])


def identify_fit(steps: Steps, loader: Any, settings: Mapping[str, Any], *, follows_device: bool) -> Identity:
    """The identity of a plain `fit`: its `settings`, and as much of the rest as can be seen from outside."""
    backend = steps.backend
    criterion = steps.objective.criterion
    dataset = getattr(loader, "dataset", loader)
    seen = {
        "data_length": length_of(dataset),
        "loss": None if criterion is None else getattr(criterion, "__name__", state_key(criterion)),
        "optimizer": [state_key(optimizer) for optimizer in backend.optimizers],
        "optimizer_settings": [_first_settings(optimizer) for optimizer in backend.optimizers],
        "scheduler": [state_key(scheduler) for scheduler in as_list(steps.scheduler)],
        "scheduler_settings": [_first_schedule(scheduler) for scheduler in as_list(steps.scheduler)],
        "clip_grad_norm": backend.max_grad_norm,
        "precision": backend.precision,
    }
    fingerprints = {"model": model_fingerprint(backend.module)}
    # Reading any other kind of data set could have effects, or give other noise each time.
    if isinstance(dataset, list | tuple | TensorDataset):
        sample = range(0, len(dataset), len(dataset) // 64 + 1)
        fingerprints["train"] = fingerprint([dataset[index] for index in sample])
    return Identity(FIT, {**settings, **seen}, fingerprints, frozenset(["precision"] if follows_device else []))


def _first_settings(optimizer: Any) -> list[dict[str, Any]]:
    """Each group's settings as first seen: schedules move them, and the same objects may be fitted again."""
    if not hasattr(optimizer, "_stoker_first_settings"):
        names = ("lr", "weight_decay", "momentum", "betas", "eps")
        optimizer._stoker_first_settings = [
            {name: group.get(f"initial_{name}", group[name]) for name in names if name in group}
            for group in optimizer.param_groups
        ]
    return optimizer._stoker_first_settings


def _first_schedule(scheduler: Any) -> dict[str, Any]:
    if scheduler not in _SCHEDULES:
        fields = {name: value for name, value in vars(scheduler).items() if not name.startswith(("_", "last_"))}
        _SCHEDULES[scheduler] = {name: value for name, value in fields.items() if isinstance(value, str | int | float)}
    return _SCHEDULES[scheduler]
