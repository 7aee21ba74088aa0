"""What makes a run the same run, and the refusal to continue it as another."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import TensorDataset

from stoker.backends.wrappers import plain_name
from stoker.engine.batches import fingerprint
from stoker.engine.sharding import length_of
from stoker.engine.stepper import Stepper, as_list
from stoker.runtime.errors import InputError
from stoker.runtime.run_folder import RunFolder, settings_in

_SCHEDULES: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
"""Each scheduler's settings as first seen, since some change them as they go."""


@dataclass(frozen=True)
class Identity:
    """What config.json records, and a resume must match."""

    job: str
    settings: Mapping[str, Any]
    fingerprints: Mapping[str, str]
    harmless: frozenset[str] = frozenset()
    """The settings that may change, because the result does not depend on them."""

    def refuse_changes(self, folder: RunFolder) -> None:
        """Raise if continuing the run in `folder` as this one would alter its result."""
        stored = folder.config()
        if stored["job"] != self.job:
            raise InputError(f"{folder.path} holds a {stored['job']} run, not a {self.job} run. Choose another folder.")
        before = {name: json.dumps(value) for name, value in settings_in(stored).items()}
        now = {name: json.dumps(value, default=str) for name, value in self.settings.items()}
        changes = [
            f"  {name}: was {before[name]}, is now {now[name]}"
            for name in now
            if name not in self.harmless and before.get(name, now[name]) != now[name]
        ] + [
            f"  the {name}{' data' * (name in ('train', 'val'))} has changed"
            for name, value in self.fingerprints.items()
            if stored["fingerprints"].get(name, value) != value
        ]
        if changes:
            fork = "run_dir=Run(NEW, fork=OLD)" if self.job == "fit" else f"--fork {folder.path} --output-dir NEW"
            raise InputError(
                "\n".join([f"{folder.path} holds a run that differs from this one:", *changes])
                + f"\nUndo the change to continue it, choose another folder to start afresh, or branch off with {fork}."
            )

    def refuse_other_meaning(self, checkpoint: Path, fingerprints: Mapping[str, str]) -> None:
        """Raise unless a checkpoint's weights mean to this run what they meant to its own. The data may differ."""
        for name, stored in fingerprints.items():
            if name not in ("train", "val") and self.fingerprints.get(name, stored) != stored:
                remedy = f"add --tokenizer {checkpoint}" if name == "tokenizer" else f"leave the {name} as it was"
                raise InputError(f"The {name} differs from that of {checkpoint}. To fork it, {remedy}.")


def model_fingerprint(model: nn.Module) -> str:
    """Of the parameters' names and shapes, whatever wraps or shards them."""
    shapes = {
        name: () if is_lazy(weight) else getattr(weight, "ds_shape", weight.shape)
        for name, weight in model.named_parameters()
    }
    return fingerprint([(plain_name(model, name), *shape) for name, shape in shapes.items()])


def identify_fit(
    trainer: Stepper, steps_per_epoch: int | None, max_steps: int | None, skip_steps: Sequence[int | str]
) -> Identity:
    """The identity of a plain `fit`: as much of its settings and data as can be seen from outside."""
    loader, batches = trainer.train_dataloader, trainer.grad_accumulation_steps * trainer.world.size
    settings = {
        "epochs": trainer.epochs,
        "steps_per_epoch": steps_per_epoch,
        "max_steps": max_steps,
        "skip_steps": list(skip_steps),
        "examples_per_update": trainer.batch_size and trainer.batch_size * batches,
        "batches_per_update": batches,
        "data_length": length_of(getattr(loader, "dataset", loader)),
        "loss": _name_of(trainer.criterion),
        "optimizer": [_name_of(optimizer) for optimizer in as_list(trainer.optimizer)],
        "optimizer_settings": [_first_settings(optimizer) for optimizer in as_list(trainer.optimizer)],
        "scheduler": [_name_of(scheduler) for scheduler in as_list(trainer.scheduler)],
        "scheduler_settings": [_first_schedule(scheduler) for scheduler in as_list(trainer.scheduler)],
        "clip_grad_norm": trainer.backend.max_grad_norm,
        "precision": trainer.backend.precision,
    }
    follows_device = {"precision"} if getattr(trainer, "mixed_precision", None) is True else set()
    fingerprints = {"model": model_fingerprint(trainer.unwrap_model())}
    # Reading any other kind of data set could have effects, or give other noise each time.
    if isinstance(items := getattr(loader, "dataset", loader), list | tuple | TensorDataset):
        fingerprints["train"] = fingerprint([items[index] for index in range(0, len(items), len(items) // 64 + 1)])
    return Identity("fit", settings, fingerprints, frozenset(follows_device))


def _name_of(thing: Any) -> str | None:
    return None if thing is None else getattr(thing, "__name__", type(thing).__name__)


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
