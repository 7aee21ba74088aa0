"""The Trainer's methods for files that the user names: weights, and the four-file checkpoint."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from stoker.engine.stepper import Progress, as_list
from stoker.engine.user_files import (
    KeyMapping,
    State,
    check_shapes,
    every_name,
    fitted,
    name_difference,
    read_file,
    renamed,
    with_tied_names,
    write_file,
)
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
        """Load what `save_to_checkpoint` wrote. Call it after `compile` and before `fit`."""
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
        """Print how many of the model's parameters are trained."""
        if self.world.is_main:
            print(f"Trainable: {trainable_share(self.unwrap_model())}")

    def _write_states(self, states: list[State], path: Path) -> None:
        if states and self.world.is_main:
            write_file(states if len(states) > 1 else states[0], path)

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


def count_parameters(parameters: Iterable[nn.Parameter]) -> int:
    """How many numbers the parameters hold, also when DeepSpeed has split them up or a lazy layer has none yet."""
    return sum(getattr(each, "ds_numel", None) or each.numel() for each in parameters if not nn.parameter.is_lazy(each))


def trainable_share(model: nn.Module) -> str:
    """Such as `1,024 of 4,096 parameters (25.00%)`."""
    total = count_parameters(model.parameters())
    trainable = count_parameters(parameter for parameter in model.parameters() if parameter.requires_grad)
    return f"{trainable:,} of {total:,} parameters ({trainable / max(total, 1):.2%})"
