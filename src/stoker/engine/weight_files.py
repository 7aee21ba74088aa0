"""The Trainer's methods for files that the user names: weights, and the four-file checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stoker.backends.wrappers import plain_name
from stoker.engine.stepper import Progress, as_list
from stoker.engine.user_files import KeyMapping, State, fitted, listed, read_file, renamed, write_file
from stoker.runtime.aliases import accepts_aliases
from stoker.runtime.console import say, warn
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import PathLike
from stoker.runtime.weights import WEIGHTS_FILE

STEPS_FORMAT_VERSION = 1
FILES_IN_FOLDER = ("model.pt", "optimizer.pt", "scheduler.pt", "steps_params.pt")


class WeightFiles:
    """Saving and loading for `Trainer`. Call these on every rank; only the main one writes."""

    backend: Any
    world: Any
    optimizer: Any
    scheduler: Any
    unwrap_model: Callable[..., nn.Module]
    progress: Progress
    steps_per_epoch: Any
    resume_step: int
    resume_epoch: int

    @accepts_aliases
    def save_weights(
        self, save_path: PathLike, mapping: KeyMapping = None, trainable_only: bool = False, verbose: int = 1
    ) -> None:
        """Write the weights as a plain state dict, renamed by `mapping`: a dict or a function of the name."""
        state = self.backend.full_state_dict()
        if trainable_only:
            trainable = {name for name, parameter in every_name(self.unwrap_model()) if parameter.requires_grad}
            state = {name: value for name, value in state.items() if name in trainable}
        if self.world.is_main:
            write_file(renamed(state, mapping), save_path)
        if trainable_only and verbose:
            say(f"Saved only the trainable weights to {save_path}: {trainable_share(self.unwrap_model())}.")

    @accepts_aliases
    def load_weights(
        self, load_path: PathLike | Sequence[PathLike], strict: bool | None = None, mapping: KeyMapping = None
    ) -> None:
        """Load weights from a file, or from several of which the later ones win. Nothing is loaded if they do not fit.

        Missing or extra names are an error for one file and a warning for a list, unless `strict` is given.
        """
        paths = list(load_path) if isinstance(load_path, list | tuple) else [load_path]
        model = self.unwrap_model()
        own = {plain_name(model, name): value for name, value in model.state_dict().items()}
        state: State = {}
        for path in paths:
            state |= fitted(renamed(read_weight_file(path), mapping), own)
        state = with_tied_names(state, model)
        source = ", ".join(map(str, paths))
        check_shapes(state, own, source)
        if difference := name_difference(state, own):
            if strict or (strict is None and not isinstance(load_path, list | tuple)):
                raise InputError(
                    f"{source} does not fit the model: {difference}. "
                    "Rename weights with mapping=, or load those that fit with strict=False."
                )
            if strict is None or own.keys().isdisjoint(state):
                warn(f"{source} does not cover the model exactly: {difference}.")
        self.backend.load_full_state_dict({name: state[name] for name in own if name in state}, not difference)

    def save_steps_params(self, save_path: PathLike) -> None:
        """Write where training stands, so that a later `fit` goes on after the update that is now ending."""
        epoch, step = self.progress.epoch, self.progress.steps_in_epoch
        if not self.progress.steps:
            epoch, step = self.resume_epoch, self.resume_step
        elif not self.progress.in_epoch:
            step = 0
        elif step == self.steps_per_epoch:
            epoch, step = epoch + 1, 0
        position = {"resume_step": step, "resume_epoch": epoch}
        if self.world.is_main:
            write_file({"version": STEPS_FORMAT_VERSION, **position}, save_path)

    def load_steps_params(self, save_path: PathLike) -> dict[str, int]:
        """Make the next `fit` start where the file says, and return that position."""
        position = read_position(save_path)
        self._start_from(position)
        return position

    @accepts_aliases
    def save_to_checkpoint(
        self,
        model_path: PathLike | None = None,
        optimizer_path: PathLike | None = None,
        scheduler_path: PathLike | None = None,
        step_params_path: PathLike | None = None,
        mapping: KeyMapping = None,
        verbose: int = 0,
        *,
        save_dir: PathLike | None = None,
        trainable_only: bool = False,
    ) -> None:
        """Write the weights, optimizer, scheduler and position, each to its path or else into `save_dir`.

        Each file is whole or absent. For a checkpoint that is whole as a set, and exact, use `fit(run_dir=...)`.
        """
        paths = four_paths(save_dir, model_path, optimizer_path, scheduler_path, step_params_path)
        if paths[0]:
            self.save_weights(paths[0], mapping, trainable_only, verbose)
        for path, owner in zip(paths[1:3], (self.optimizer, self.scheduler), strict=True):
            if path and owner is not None and self.world.is_main:
                several = isinstance(owner, list | tuple)
                write_file([each.state_dict() for each in owner] if several else owner.state_dict(), path)
        if paths[3]:
            self.save_steps_params(paths[3])
        if verbose:
            say(f"Saved {', '.join(str(path) for path in paths if path and path.exists())}.")

    @accepts_aliases
    def resume_from_checkpoint(
        self,
        model_path: PathLike | None = None,
        optimizer_path: PathLike | None = None,
        scheduler_path: PathLike | None = None,
        step_params_path: PathLike | None = None,
        *,
        save_dir: PathLike | None = None,
        mapping: KeyMapping = None,
        strict: bool = True,
        verbose: int = 0,
    ) -> None:
        """Load what `save_to_checkpoint` wrote. Call it after `compile` and before `fit`."""
        paths = four_paths(save_dir, model_path, optimizer_path, scheduler_path, step_params_path)
        if self.scheduler is None and not (paths[2] and paths[2].exists() and scheduler_path):
            paths[2] = None  # Saving without a scheduler writes no such file.
        # Everything is read first, so that a missing or damaged file leaves the trainer as it was.
        restorations = [
            *read_owned_states(paths[1], self.optimizer, "optimizer"),
            *read_owned_states(paths[2], self.scheduler, "scheduler"),
        ]
        position = read_position(paths[3]) if paths[3] else None
        if paths[0]:
            self.load_weights(paths[0], strict, mapping)
        for path, owner, state in restorations:
            try:
                owner.load_state_dict(state)
            except (ValueError, KeyError) as error:
                raise InputError(
                    f"{path} does not fit this {type(owner).__name__} ({error}). Build it as it was when saved."
                ) from error
        if position:
            self._start_from(position)
        if verbose:
            say(f"Loaded {', '.join(str(path) for path in paths if path)}.")

    def print_trainable_parameters(self) -> None:
        """Print how many of the model's parameters are trained."""
        if self.world.is_main:
            print(f"Trainable: {trainable_share(self.unwrap_model())}")

    def _start_from(self, position: dict[str, int]) -> None:
        self.resume_step, self.resume_epoch = position["resume_step"], position["resume_epoch"]


def four_paths(folder: PathLike | None, *given: PathLike | None) -> list[Path | None]:
    """The paths of weights, optimizer, scheduler and position: as given, else inside `folder`, else None."""
    if not folder and not any(given):
        raise InputError("A checkpoint needs a place: pass save_dir= for a folder, or model_path= and the other paths.")
    defaults = [Path(folder, name) if folder else None for name in FILES_IN_FOLDER]
    return [Path(path) if path else default for path, default in zip(given, defaults, strict=True)]


def read_weight_file(path: Any) -> Mapping[str, Any]:
    """The state dict in a file, or in the weights file of a folder."""
    if Path(path).is_dir():
        path = next(filter(Path.exists, [Path(path, WEIGHTS_FILE)]), Path(path, FILES_IN_FOLDER[0]))
    state = read_file(path)
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise InputError(f"{path} holds a {type(state).__name__}, not weights by name. Save a model's state_dict().")
    return state


def read_position(path: PathLike) -> dict[str, int]:
    """The epoch and step in a file of step parameters. torch4keras' files have no version."""
    stored = read_file(path)
    if isinstance(stored, dict):
        check_format_version(stored.pop("version", STEPS_FORMAT_VERSION), STEPS_FORMAT_VERSION, path)
        if all(isinstance(stored.get(key), int) for key in ("resume_step", "resume_epoch")):
            return stored
    raise InputError(f"{path} holds no resume_step and resume_epoch. Name the file that save_steps_params wrote.")


def read_owned_states(path: Path | None, owner: Any, kind: str) -> list[tuple[Path, Any, State]]:
    """Each optimizer or scheduler in `owner`, with its state from `path`."""
    if path is None:
        return []
    if owner is None:
        raise InputError(f"There is no {kind} to load {path} into. Call compile({kind}=...) first.")
    stored = read_file(path)
    owners, states = as_list(owner), as_list(stored)
    if len(owners) != len(states):
        raise InputError(f"{path} holds {len(states)} {kind} states, and compile() was given {len(owners)}.")
    for state in states:
        # A scheduler takes any dict as its attributes, so swapped files would otherwise load in silence.
        if not isinstance(state, dict) or ("param_groups" in state) != (kind == "optimizer"):
            raise InputError(f"{path} does not hold the state of a {kind}. Check the order of the paths.")
    return [(path, each, state) for each, state in zip(owners, states, strict=True)]


def every_name(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """The parameters under their plain names; a tied one appears under each of its names."""
    return [(plain_name(model, name), value) for name, value in model.named_parameters(remove_duplicate=False)]


def with_tied_names(state: State, model: nn.Module) -> State:
    """`state` with every name of a tied parameter, since safetensors files hold only one of them."""
    named = [(name, id(parameter)) for name, parameter in every_name(model)]
    loaded = {identity: state[name] for name, identity in named if name in state}
    return {name: loaded[identity] for name, identity in named if identity in loaded} | state


def check_shapes(state: State, own: State, source: str) -> None:
    """Refuse a weight whose shape is not the model's."""
    for name in state.keys() & own.keys():
        saved, current = state[name], own[name]
        if not isinstance(current, torch.Tensor) or nn.parameter.is_lazy(current):
            continue
        # A sharded or offloaded parameter may be empty here, and its back end knows the real shape.
        if current.numel() and getattr(saved, "shape", None) != current.shape:
            raise InputError(
                f"{source} has {name} with shape {tuple(getattr(saved, 'shape', ()))}, and the model needs "
                f"{tuple(current.shape)}. Build the model as it was when saved."
            )


def name_difference(state: State, own: State) -> str:
    """In words, the names that only one side has; empty if there are none."""
    missing, extra = [name for name in own if name not in state], [name for name in state if name not in own]
    parts = [f"{words} {listed(names)}" for words, names in (("it lacks", missing), ("it also has", extra)) if names]
    return "; ".join(parts)


def trainable_share(model: nn.Module) -> str:
    """Such as `1,024 of 4,096 parameters (25.00%)`."""
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return f"{trainable:,} of {total:,} parameters ({trainable / max(total, 1):.2%})"
