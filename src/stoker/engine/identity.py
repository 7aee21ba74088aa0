"""What makes a run the same run, and the refusal to continue it as another."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from stoker.backends.wrappers import plain_name
from stoker.engine.batches import fingerprint
from stoker.engine.dealing import length_of
from stoker.engine.stepper import Stepper, as_list
from stoker.runtime.errors import InputError
from stoker.runtime.run_folder import RunFolder, settings_in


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
        "clip_grad_norm": trainer.backend.max_grad_norm,
        "precision": trainer.backend.precision,
    }
    follows_device = {"precision"} if getattr(trainer, "mixed_precision", None) is True else set()
    model = model_fingerprint(trainer.unwrap_model())
    return Identity("fit", settings, {"model": model}, frozenset(follows_device))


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
