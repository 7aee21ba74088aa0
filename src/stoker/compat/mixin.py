"""What a plain Trainer offers of torch4keras and CoLLiE: weight files, four-file checkpoints, `monitor_config`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from stoker.compat import weight_files as files
from stoker.compat.aliases import accepts_aliases
from stoker.compat.monitoring import Monitors
from stoker.compat.weight_files import KeyMapping, State
from stoker.engine.batches import as_list
from stoker.engine.state import Progress
from stoker.runtime.console import say, warn
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike


class CompatMixin:
    """A base of `Trainer`. Call its methods on every rank; only the main one writes."""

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
        """Write the weights as a plain state dict, files.renamed by `mapping`: a dict or a function of the name."""
        state = self.backend.full_state_dict()
        if trainable_only:
            trainable = {name for name, weight in files.every_name(self.unwrap_model()) if weight.requires_grad}
            state = {name: value for name, value in state.items() if name in trainable}
        if self.world.is_main:
            files.write_file(files.renamed(state, mapping), save_path)
        if trainable_only and verbose:
            say(f"Saved only the trainable weights to {save_path}: {files.trainable_share(self.unwrap_model())}.")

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
            state |= files.fitted(files.renamed(files.read_weight_file(path), mapping), own)
        state = files.with_tied_names(state, self.unwrap_model())
        source = ", ".join(map(str, paths))
        files.check_shapes(state, own, source)
        if difference := files.name_difference(state, own):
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
            files.write_file({"version": files.STEPS_FORMAT_VERSION, **position}, save_path)

    def load_steps_params(self, save_path: PathLike) -> dict[str, int]:
        """Make the next `fit` start where the file says, and return that position."""
        position = files.read_position(save_path)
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
        paths = files.four_paths(save_dir, model_path, optimizer_path, scheduler_path, step_params_path)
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
        paths = files.four_paths(save_dir, model_path, optimizer_path, scheduler_path, step_params_path)
        if self.scheduler is None and not (paths[2] and paths[2].exists() and scheduler_path):
            paths[2] = None  # Saving without a scheduler writes no such file.
        # Everything is read first, so that a missing or damaged file leaves the trainer as it was.
        optimizer_states = files.read_states(paths[1], len(as_list(self.optimizer)), "optimizer")
        scheduler_states = files.read_states(paths[2], len(as_list(self.scheduler)), "scheduler")
        position = files.read_position(paths[3]) if paths[3] else None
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
            print(f"Trainable: {files.trainable_share(self.unwrap_model())}")

    def _with_config_monitors(self, callbacks: list[Any]) -> list[Any]:
        """`callbacks`, with monitors of the loss and the rate for a `monitor_config` that has none to record."""
        if not self.backend.monitor_config or any(isinstance(each, Monitors) for each in callbacks):
            return callbacks
        from stoker.compat.monitors import LossMonitor, LRMonitor  # Late, because it brings psutil.

        return [*callbacks, Monitors([LossMonitor(), LRMonitor()])]

    def _write_states(self, states: list[State], path: Path) -> None:
        if states and self.world.is_main:
            files.write_file(states if len(states) > 1 else states[0], path)

    def _start_from(self, position: dict[str, int]) -> None:
        self.resume_step, self.resume_epoch = position["resume_step"], position["resume_epoch"]
