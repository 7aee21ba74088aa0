"""Print what programs may rely on in the installed release, for every later release to be checked against.

Run it once for a release: `python scripts/store_surface.py > tests/release/surfaces/NAME.json`.
"""

import contextlib
import inspect
import io
import json
import os
import re
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stoker
from stoker.cli.main import main

Facts = Iterator[tuple[str, Any]]

TRAINER_METHODS = """
    compile fit evaluate predict train_step loss_backward step unwrap_model print_trainable_parameters
    save_weights load_weights save_steps_params load_steps_params save_to_checkpoint resume_from_checkpoint
"""
TRAINER_ATTRIBUTES = """
    global_step local_step epoch steps_done epochs steps_per_epoch total_steps batch_size resume_step resume_epoch
    train_X train_y output loss loss_detail criterion optimizer scheduler device module callbacks verbose
    stop_training train_dataloader retain_graph run_callbacks grad_accumulation_steps clip_grad_norm to_model_device
"""
OTHER_METHODS = """
    set_trainer set_model set_optimizer set_scheduler set_params state_dict load_state_dict
    evaluate measure load_data prepare forward __enter__ __exit__
"""
CALLBACK_ARGUMENTS = {
    "EmailCallback": ["someone@example.org"],
    "Logger": ["train.log"],
    "Monitors": [[]],
    "SystemStateCallback": ["logs"],
    "Tensorboard": ["logs"],
}
PLUMBING = ("writer", "run_id", "counts_epochs", "logs_irregularly")
"""Attributes of callbacks that only stoker's own code reads."""
HOOKS = [name for name in dir(stoker.Callback) if name.startswith("on_")]
PRESENT = "present"


def parameters(function: Any) -> dict[str, list[str]]:
    """Each parameter as it would be written, without its annotation."""
    found: dict[str, list[str]] = {"positional": [], "others": []}
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name != "self":
            is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            written = str(parameter.replace(annotation=parameter.empty))
            found["positional" if is_positional else "others"].append(written)
    return found


def attributes(owner: str, thing: Any, names: list[str]) -> Facts:
    for name in names:
        if hasattr(thing, name):
            value = getattr(thing, name)
            is_plain = isinstance(value, int | float | str | None)
            yield f"{owner}.{name}", repr(value) if is_plain else PRESENT


def names_and_signatures() -> Facts:
    exported = {name: getattr(stoker, name) for name in stoker.__all__}
    kinds = {name: thing for name, thing in exported.items() if isinstance(thing, type)}
    bases = kinds | {"nn.Module": nn.Module, "ValueError": ValueError, "RuntimeError": RuntimeError}
    for name, thing in exported.items():
        is_error = name in kinds and issubclass(thing, Exception)
        yield name, PRESENT if is_error else parameters(thing)
    for name, kind in kinds.items():
        for base_name, base in bases.items():
            if base is not kind and issubclass(kind, base):
                yield f"{name} is a {base_name}", PRESENT
        yield from methods(name, kind)


def methods(owner: str, kind: type) -> Facts:
    names = OTHER_METHODS.split()
    if issubclass(kind, stoker.Trainer):
        names += TRAINER_METHODS.split()
    if kind is stoker.Callback:
        names += HOOKS
    for name in names:
        method = getattr(kind, name, None)
        if getattr(method, "__module__", "").startswith("stoker."):
            yield f"{owner}.{name}", parameters(method)


def new_callbacks() -> Facts:
    for name in stoker.__all__:
        kind = getattr(stoker, name)
        if isinstance(kind, type) and issubclass(kind, stoker.Callback):
            callback = kind(*CALLBACK_ARGUMENTS.get(name, ()))
            public = [key for key in dir(callback) if not key.startswith("_") and key not in PLUMBING]
            data = [key for key in public if not inspect.ismethod(getattr(callback, key))]
            yield from attributes(f"{name}()", callback, data)


class Listener(stoker.Callback):
    """Notes each hook's counters, and the names in its logs."""

    def __init__(self) -> None:
        self.calls: list[str] = []
        self.logged: set[str] = set()
        for hook in HOOKS:
            setattr(self, hook, self.noting(hook))

    def noting(self, hook: str) -> Any:
        def note(*arguments: Any) -> None:
            counters = [str(argument) for argument in arguments if isinstance(argument, int)]
            self.calls.append(" ".join([hook, *counters]))
            for logs in arguments:
                if isinstance(logs, dict):
                    self.logged.update(f"{hook} sees {name}" for name in logs)

        return note


def after_a_fit(name: str, wrap: Any) -> Facts:
    net = nn.Linear(2, 2)
    trainer = wrap(net)
    trainer.compile(nn.CrossEntropyLoss(), torch.optim.SGD(net.parameters(), 0.1), None, 1.0, False, ["acc"], None, 2)
    loader = DataLoader(TensorDataset(torch.ones(12, 2), torch.zeros(12, dtype=torch.long)), batch_size=3)
    listener = Listener()
    trainer.fit(loader, epochs=2, callbacks=[listener], verbose=0, validation_data=loader)
    yield from attributes(f"fitted {name}", trainer, [*TRAINER_METHODS.split(), *TRAINER_ATTRIBUTES.split()])
    if name == "Trainer":
        yield from attributes("fitted Trainer.world", trainer.world, ["is_main", "rank", "size"])
        yield from attributes("fitted Callback", listener, ["trainer", "model", "optimizer", "scheduler"])
        yield from ((f"fitted Callback.params[{key}]", repr(value)) for key, value in listener.params.items())
        yield from ((sight, PRESENT) for sight in sorted(listener.logged))
        yield "hooks in order", listener.calls


def help_of(*command: str) -> str:
    with patch.dict(os.environ, COLUMNS="1000"), contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*command, "--help"]) == 0
    return printed.getvalue()


def flags() -> Facts:
    for command in re.findall(r"^  (\w+)  ", help_of(), re.MULTILINE):
        for spellings, text in re.findall(r"^  (--.*?)(?:\n? {2,}(?!-)(.*))?$", help_of(command), re.MULTILINE):
            default = re.search(r"(?:Default|Otherwise): (.*)\.$", text)
            names = re.findall(r"--[\w-]+", spellings)
            for flag in names:
                yield f"stoker {command} {flag}", default and default[1]
            if choices := re.search(r"[\w-]+(\|[\w-]+)+", spellings):
                yield from ((f"stoker {command} {names[0]} {choice}", PRESENT) for choice in choices[0].split("|"))


def surface() -> dict[str, Any]:
    found = dict(names_and_signatures())
    found.update(new_callbacks())
    for name in ("Trainer", "BaseModel", "add_trainer"):
        found.update(after_a_fit(name, getattr(stoker, name)))
    found.update(flags())
    return found


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(fact)}" for name, fact in surface().items()]
    print("{", ",\n".join(lines), "}", sep="\n")
