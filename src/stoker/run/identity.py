"""What makes a run the same run, and the refusal to continue it as another."""

import dis
import inspect
import json
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import TensorDataset

from stoker.backends.wrappers import plain_name
from stoker.engine.batches import as_list, fingerprint
from stoker.engine.counting import is_stock_loss
from stoker.engine.loop import Steps
from stoker.engine.sharding import length_of
from stoker.runtime.errors import InputError
from stoker.runtime.run_folder import RunFolder, settings_in
from stoker.runtime.state_files import state_key

FIT = "fit"
"""The task of a run that `Trainer.fit` made by itself."""

_DATA = ("train", "val")
_LAYER_SETTINGS = (
    *("p", "dropout", "negative_slope", "approximate", "alpha", "beta", "dim", "eps", "momentum", "num_heads"),
    *("stride", "padding", "dilation", "kernel_size", "padding_idx", "num_groups", "batch_first", "norm_first"),
    *("reduction", "ignore_index", "label_smoothing", "delta", "margin"),
)
_FIRST_SEEN: WeakKeyDictionary[Any, dict[Any, str]] = WeakKeyDictionary()
_SCHEDULES: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
"""Each scheduler's settings as first seen, since some change them as they go."""


@dataclass(frozen=True)
class Identity:
    """What config.json records, and a resume must match."""

    task: str
    settings: Mapping[str, Any]
    fingerprints: Mapping[str, str]
    may_change: frozenset[str] = frozenset()
    """The settings that may change, because the result does not depend on them."""
    before: Mapping[str, Any] = field(default_factory=dict)
    """What each setting was in effect for runs from before it existed; None for one that is not named."""

    recipe: Mapping[str, str] = field(default_factory=dict)
    """Further fingerprints, which a fork may change."""
    code: Mapping[str, str] = field(default_factory=dict)
    """Fingerprints of the user's own code. An unfinished run may change it, since that is how an error is mended."""

    def is_longer_than(self, config: Mapping[str, Any]) -> bool:
        """Whether this asks for more steps than a stored fit did, or for more epochs."""
        name = "epochs" if self.settings["max_steps"] is None else "max_steps"
        is_same_measure = (config.get("max_steps") is None) == (name == "epochs")
        return is_same_measure and self.settings[name] > (config.get(name) or math.inf)

    def edited_code(self, config: Mapping[str, Any]) -> str:
        """Whose code differs from that of a stored run, in words."""
        stored = config["fingerprints"]
        edited = (name.split()[0] for name, value in self.code.items() if stored.get(name, value) != value)
        return " and the ".join(dict.fromkeys(edited))

    def refuse_changes(self, folder: RunFolder, *, is_finished: bool = False) -> None:
        """Raise if continuing the run in `folder` as this one would alter its result."""
        stored = folder.config()
        had = {**self.before, **settings_in(stored)}
        changes = []
        for name, value in self.settings.items():
            old = json.dumps(had.get(name), default=str)
            new = json.dumps(value, default=str)
            if old != new and name not in self.may_change:
                changes.append(f"  {name}: was {old}, is now {new}")
        if is_finished and (edited := self.edited_code(stored)):
            changes.append(f"  the code of the {edited} has changed")
        for name, value in {**self.fingerprints, **self.recipe}.items():
            if stored["fingerprints"].get(name, value) != value:
                changes.append(f"  the {name} data has changed" if name in _DATA else f"  the {name} has changed")
        if changes:
            fork = "run_dir=Run(NEW, fork=OLD)" if self.task == FIT else f"--fork {folder.path} --output-dir NEW"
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
    schedulers = as_list(steps.scheduler)
    recipe = {
        "make-up of the model": _first_seen(backend.module, _layer_settings),
        "loss's setting": _first_seen(criterion, _layer_settings),
        "schedule": fingerprint(
            [steps.scheduler_interval == "epoch", *(_first_seen(each, _factors) for each in schedulers)]
        ),
    }
    # Another Python compiles the same source to other instructions.
    owners = {"model": backend.module, "loss": criterion, "train_step": steps.override("train_step")}
    code = {
        f"{name} code ({sys.implementation.cache_tag})": _first_seen(each, code_of) for name, each in owners.items()
    }
    may_change = frozenset(["precision"] if follows_device else [])
    return Identity(FIT, {**settings, **seen}, fingerprints, may_change, recipe=recipe, code=code)


def _first_seen(owner: Any, describe: Callable[[Any], list[Any]]) -> str:
    """A fingerprint from the first fit of `owner`, since training changes it and it may be fitted again."""
    if not isinstance(owner, nn.Module | LRScheduler):
        return fingerprint(describe(owner))
    known = _FIRST_SEEN.setdefault(owner, {})
    if describe not in known:
        known[describe] = fingerprint(describe(owner))
    return known[describe]


def _layer_settings(owner: Any) -> list[Any]:
    """The kinds and settings of torch's own layers and losses, whatever wraps or shards them."""
    if isinstance(owner, partial):
        return [repr(sorted(owner.keywords)), *(owner.keywords[name] for name in sorted(owner.keywords))]
    found: list[Any] = []
    for module in owner.modules() if isinstance(owner, nn.Module) else ():
        kind = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn.modules"))
        if kind is not nn.Module and not kind.__module__.endswith("container"):
            names = [*_LAYER_SETTINGS, *(("weight", "pos_weight") if kind.__module__.endswith("loss") else ())]
            values = (getattr(module, name, None) for name in names)
            found += [kind.__name__.removeprefix("Lazy"), *(each for each in values if not isinstance(each, nn.Module))]
            found.append(getattr(vars(module).get("activation"), "__name__", None))
    return found


def _factors(scheduler: Any) -> list[Any]:
    """A schedule that is a function shows itself in a few of its values."""
    found: list[Any] = []
    for factor in getattr(scheduler, "lr_lambdas", ()):
        if isinstance(factor, partial):  # As transformers builds them.
            found += _layer_settings(factor)
        else:
            with suppress(LookupError, ArithmeticError, TypeError):
                found += [f"{factor(step):.6g}" for step in (0, 1, 2, 10, 100)]
    return found


def code_of(owner: Any) -> list[Any]:
    """What the user's own functions and modules do, and the fractions and functions that they were given."""
    if isinstance(owner, nn.Module):
        modules = list(owner.modules())
        kinds = dict.fromkeys(kind for module in modules for kind in type(module).__mro__ if _is_users(kind))
        functions = [vars(kind)["forward"] for kind in kinds if "forward" in vars(kind)]
        own = [module for module in modules if not kinds.keys().isdisjoint(type(module).__mro__)]
        settings = [_setting(value) for module in own for name, value in vars(module).items() if name[0] != "_"]
        # Another library's activation, such as transformers', shows only in its name.
        leaves = (module for module in modules if not (module._modules or module._parameters))
        return [*map(code_of, functions), *settings, *(type(module).__name__ for module in leaves)]
    function = getattr(owner, "__func__", None) or getattr(owner, "func", owner)
    if not (isinstance(function, FunctionType) and _is_users(function)):
        return []
    instructions = _instructions(function.__code__)
    reached = inspect.getclosurevars(function)
    given = [
        *(function.__defaults__ or ()),
        *reached.nonlocals.values(),
        *dict(sorted(reached.globals.items())).values(),
    ]
    return [instructions, *map(_setting, given)]


def _instructions(code: CodeType) -> list[Any]:
    """Without lines, comments and docstrings."""
    arguments = ((each.opname, each.argval) for each in dis.get_instructions(code) if each.opname != "NOP")
    return [
        _instructions(value) if isinstance(value, CodeType) else (name, None if "JUMP" in name else value)
        for name, value in arguments
    ]


def _setting(value: Any) -> Any:
    """Whole numbers, text and flags are left out: they are as often counters and paths as settings."""
    if isinstance(value, FunctionType | BuiltinFunctionType):
        return value.__name__
    if isinstance(value, nn.Module) and is_stock_loss(value):
        return _layer_settings(value)
    is_class_weights = (
        type(value) is Tensor and value.ndim == 1 and value.is_floating_point() and not value.requires_grad
    )
    return (
        [f"{each:.4g}" for each in value[:64].tolist()] if is_class_weights else value if type(value) is float else None
    )


def _is_users(kind: Any) -> bool:
    """Not a library's, whose code changes with its version."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return kind.__module__.partition(".")[0] not in ("stoker", "torch", "builtins") and "-packages" not in file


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
