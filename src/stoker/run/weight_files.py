"""The Trainer's methods for files that a user names or another trainer wrote, and how their names fit a model."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from stoker.backends.wrappers import plain_name
from stoker.engine.batches import as_list
from stoker.engine.state import Duration, FitProgress
from stoker.runtime.aliases import accepts_aliases
from stoker.runtime.console import say, warn
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import PathLike, atomic_file
from stoker.runtime.state_files import read_state, write_state
from stoker.runtime.weights import WEIGHTS_FILE, count_parameters, read_weights, write_weights

State = dict[str, Any]
KeyMapping = Mapping[str, str] | Callable[[str], str] | None

WRAPPER_NAMES = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
NAMES_SHOWN = 5
STEPS_FORMAT_VERSION = 1
FILES_IN_FOLDER = ("model.pt", "optimizer.pt", "scheduler.pt", "steps_params.pt")


class WeightFiles:
    """A base of `Trainer`. Call its methods on every rank; only the main one writes."""

    backend: Any
    world: Any
    optimizer: Any
    scheduler: Any
    unwrap_model: Callable[..., nn.Module]
    progress: FitProgress
    steps_per_epoch: Any

    resume_step = 0
    resume_epoch = 0

    @accepts_aliases
    def save_weights(
        self, save_path: PathLike, mapping: KeyMapping = None, trainable_only: bool = False, verbose: int = 1
    ) -> None:
        """Write the weights as a plain state dict, renamed by `mapping`: a dict or a function of the name.

        Args:
            save_path: The file. A name that ends in .safetensors gets that format.
            mapping: New names for weights.
            trainable_only: Leave out the frozen weights.
            verbose: With `trainable_only`, 0 hides the line that says so.

        Example:
            >>> trainer.save_weights("model.safetensors")
        """
        state = self.backend.full_state_dict()
        if trainable_only:
            trainable = {name for name, weight in every_name(self.unwrap_model()) if weight.requires_grad}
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

        Args:
            load_path: A file, a model folder, or a list of them.
            strict: Whether the names must match exactly.
            mapping: New names for the stored weights: a dict or a function of the name.

        Example:
            >>> trainer.load_weights("runs/a/final")
        """
        paths = list(load_path) if isinstance(load_path, list | tuple) else [load_path]
        # A rank of several may hold only shards. One alone may hold more than shapes: lazy layers and extra state.
        own = self.backend.shapes() if self.world.size > 1 else self.backend.full_state_dict()
        state: State = {}
        for path in paths:
            state |= fitted(renamed(read_weight_file(path), mapping), own)
        state = with_tied_names(state, self.unwrap_model())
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
        """Write where training stands, so that a later `fit` goes on after the update that is now ending.

        Args:
            save_path: The file.

        Example:
            >>> trainer.save_steps_params("steps_params.pt")
        """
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
        """Make the next `fit` start where the file says, and return that position.

        Args:
            save_path: A file that `save_steps_params` wrote.

        Example:
            >>> trainer.load_steps_params("steps_params.pt")
        """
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

        Args:
            model_path, optimizer_path, scheduler_path, step_params_path: A file for each part. Each is optional.
            mapping: New names for weights: a dict or a function of the name.
            verbose: 1 prints the paths.
            save_dir: A folder for the parts that have no path.
            trainable_only: Leave out the frozen weights.

        Example:
            >>> trainer.save_to_checkpoint(save_dir="saved")
        """
        paths = four_paths(save_dir, model_path, optimizer_path, scheduler_path, step_params_path)
        if paths[0]:
            self.save_weights(paths[0], mapping, trainable_only, verbose)
        if paths[1]:
            self._write_states(self.backend.optimizer_states(), paths[1])
        if paths[2]:
            self._write_states([scheduler.state_dict() for scheduler in as_list(self.scheduler)], paths[2])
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
        """Load what `save_to_checkpoint` wrote. Call it after `compile` and before `fit`.

        Args:
            model_path, optimizer_path, scheduler_path, step_params_path: A file for each part. Each is optional.
            mapping: New names for weights: a dict or a function of the name.
            verbose: 1 prints the paths.
            save_dir: A folder for the parts that have no path.
            strict: Whether the weights' names must match exactly.

        Example:
            >>> trainer.resume_from_checkpoint(save_dir="saved")
        """
        paths = four_paths(save_dir, model_path, optimizer_path, scheduler_path, step_params_path)
        if self.scheduler is None and not (paths[2] and paths[2].exists() and scheduler_path):
            paths[2] = None  # Saving without a scheduler writes no such file.
        # Everything is read first, so that a missing or damaged file leaves the trainer as it was.
        optimizer_states = read_states(paths[1], len(as_list(self.optimizer)), "optimizer")
        scheduler_states = read_states(paths[2], len(as_list(self.scheduler)), "scheduler")
        position = read_position(paths[3]) if paths[3] else None
        if paths[0]:
            self.load_weights(paths[0], strict, mapping)
        if optimizer_states:
            try:
                self.backend.load_optimizer_states(optimizer_states)
            except (ValueError, KeyError) as error:
                raise InputError(
                    f"{paths[1]} does not fit the optimizer ({error}). Build it as it was then."
                ) from error
        for scheduler, state in zip(as_list(self.scheduler), scheduler_states, strict=False):
            scheduler.load_state_dict(state)
        if position:
            self._start_from(position)
        if verbose:
            say(f"Loaded {', '.join(str(path) for path in paths if path)}.")

    def print_trainable_parameters(self) -> None:
        """Print how many of the model's parameters are trained.

        Example:
            >>> trainer.print_trainable_parameters()
        """
        if self.world.is_main:
            print(f"Trainable: {trainable_share(self.unwrap_model())}")

    def _progress_to_start_from(self, duration: Duration) -> FitProgress:
        """Where `resume_epoch` and `resume_step` point."""
        epoch = self.resume_epoch
        if finished := epoch >= duration.epochs:
            say(f"There is nothing to train: {epoch} epochs are done, and {duration.epochs} were asked for.")
        return FitProgress(
            steps=epoch * (duration.steps_per_epoch or 0) + self.resume_step,
            epoch=epoch,
            steps_in_epoch=self.resume_step,
            in_epoch=self.resume_step > 0,
            finished=finished,
        )

    def _write_states(self, states: list[State], path: Path) -> None:
        if states and self.world.is_main:
            write_file(states if len(states) > 1 else states[0], path)

    def _start_from(self, position: dict[str, int]) -> None:
        self.resume_step = position["resume_step"]
        self.resume_epoch = position["resume_epoch"]


def write_file(state: Any, path: PathLike) -> None:
    """Write a file that is whole or absent: safetensors if its name says so, else torch's format."""
    if Path(path).is_dir():
        raise InputError(f"Cannot save to {path}: it is a folder. Name a file, such as {Path(path, 'model.pt')}.")
    with atomic_file(path) as temporary:
        (write_weights if Path(path).suffix == ".safetensors" else write_state)(state, temporary)


def read_file(path: PathLike) -> Any:
    """Read a file of tensors and plain values onto the CPU."""
    if not Path(path).is_file():
        raise InputError(f"Cannot read {path}: there is no such file. Check the path.")
    if Path(path).suffix == ".safetensors":
        return read_weights(path)
    # A schedule computed with NumPy leaves its scalars in the optimizer's state.
    numpy_scalars: list[Any] = [np.float64().__reduce__()[0], np.dtype, *(type(np.dtype(code)) for code in "dfli?")]
    try:
        with torch.serialization.safe_globals(numpy_scalars):
            return read_state(Path(path))
    except (OSError, LookupError, ValueError) as error:
        if refused := re.search(r"GLOBAL (\S+)", str(error.__cause__)):
            raise InputError(
                f"{path} holds a pickled {refused[1]}, and loading that could run code. "
                "Save tensors and plain values only, as in torch.save(model.state_dict(), path)."
            ) from error
        raise InputError(f"{path} is damaged, or was not written by torch.save. Restore it from a copy.") from error


def renamed(state: Mapping[str, Any], mapping: KeyMapping) -> State:
    """`state` under the names that `mapping` gives. A name that it does not mention stays as it is."""
    if not mapping:
        return dict(state)
    result: State = {}
    for name, value in state.items():
        new_name = mapping.get(name, name) if isinstance(mapping, Mapping) else mapping(name)
        if new_name in result:
            raise InputError(f"The mapping gives two weights the name {new_name!r}. Give each a name of its own.")
        result[new_name] = value
    return result


def fitted(state: State, expected: Collection[str]) -> State:
    """`state` without the traces of other trainers: wrappers' prefixes, and a loss saved with the model."""
    result: State = {}
    for name, value in state.items():
        unwrapped = WRAPPER_NAMES.sub("", name)
        spellings = (name, unwrapped, unwrapped.removeprefix("module."))
        match = next((spelling for spelling in spellings if spelling in expected), None)
        if match or not name.startswith("criterion."):
            result[match or name] = value
    return result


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
        if getattr(saved, "shape", None) != current.shape:
            raise InputError(
                f"{source} has {name} with shape {tuple(getattr(saved, 'shape', ()))}, and the model needs "
                f"{tuple(current.shape)}. Build the model as it was when saved."
            )


def name_difference(state: State, own: State) -> str:
    """In words, the names that only one side has; empty if there are none."""
    missing = [name for name in own if name not in state]
    extra = [name for name in state if name not in own]
    parts = [f"{words} {listed(names)}" for words, names in (("it lacks", missing), ("it also has", extra)) if names]
    return "; ".join(parts)


def listed(names: Collection[str]) -> str:
    """The first few of `names`, and how many more there are."""
    shown = ", ".join(list(names)[:NAMES_SHOWN])
    return shown if len(names) <= NAMES_SHOWN else f"{shown} and {len(names) - NAMES_SHOWN} more"


def four_paths(folder: PathLike | None, *given: PathLike | None) -> list[Path | None]:
    """The paths of weights, optimizer, scheduler and position: as given, else inside `folder`, else None."""
    if not folder and not any(given):
        raise InputError("A checkpoint needs a place: pass save_dir= for a folder, or model_path= and the other paths.")
    defaults = [Path(folder, name) if folder else None for name in FILES_IN_FOLDER]
    return [Path(path) if path else default for path, default in zip(given, defaults, strict=True)]


def read_weight_file(path: Any) -> Mapping[str, Any]:
    """The state dict in a file, or in the weights file of a folder."""
    if Path(path).is_dir():
        path = Path(path, WEIGHTS_FILE if Path(path, WEIGHTS_FILE).exists() else FILES_IN_FOLDER[0])
    state = read_file(path)
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise InputError(f"{path} holds a {type(state).__name__}, not weights by name. Save a model's state_dict().")
    nested = state.get("state_dict")  # As in Lightning's checkpoints.
    return nested if isinstance(nested, Mapping) else state


def read_position(path: PathLike) -> dict[str, int]:
    """The epoch and step in a file of step parameters. torch4keras' files have no version."""
    stored = read_file(path)
    if isinstance(stored, dict):
        check_format_version(stored.pop("version", STEPS_FORMAT_VERSION), STEPS_FORMAT_VERSION, path)
        if all(isinstance(stored.get(key), int) for key in ("resume_step", "resume_epoch")):
            return stored
    raise InputError(f"{path} holds no resume_step and resume_epoch. Name the file that save_steps_params wrote.")


def read_states(path: Path | None, count: int, kind: str) -> list[State]:
    """The states of `count` optimizers or schedulers; none without a path."""
    if path is None:
        return []
    if not count:
        raise InputError(f"There is no {kind} to load {path} into. Call compile({kind}=...) first.")
    states = as_list(read_file(path))
    if len(states) != count:
        raise InputError(f"{path} holds {len(states)} {kind} states, and compile() was given {count}.")
    for state in states:
        # A scheduler takes any dict as its attributes, so swapped files would otherwise load in silence.
        if not isinstance(state, dict) or ("param_groups" in state) != (kind == "optimizer"):
            raise InputError(f"{path} does not hold the state of a {kind}. Check the order of the paths.")
    return states


def trainable_share(model: nn.Module) -> str:
    """Such as `1,024 of 4,096 parameters (25.00%)`."""
    total = count_parameters(model.parameters())
    trainable = count_parameters(parameter for parameter in model.parameters() if parameter.requires_grad)
    return f"{trainable:,} of {total:,} parameters ({trainable / max(total, 1):.2%})"
