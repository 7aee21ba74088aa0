"""Everything that affects the future of a run, put into a checkpoint's files and taken out again."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from stoker.backends.base import Backend
from stoker.engine.batches import as_list
from stoker.engine.counting import is_stock_loss
from stoker.engine.data_iterators import DataIterator
from stoker.engine.loop import Steps
from stoker.engine.overrides import held_optimizers
from stoker.engine.state import FitProgress, UnfinishedHooks
from stoker.run.checkpoint import write_beside_frozen
from stoker.run.run import Run
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.randomness import random_state, seed_everything, set_random_state
from stoker.runtime.state_files import read_state, state_key, write_state

SHARED_FILE = "trainer.pt"


def write_snapshot(steps: Steps, folder: Path, run: Run, data_state: dict[str, Any], more: dict[str, Any]) -> None:
    """Every rank calls this. Each writes what is its own, and rank 0 also what they share, with `more`."""
    world = steps.backend.world
    frozen = [] if run.describe_model else steps.backend.frozen_names()  # A model folder must hold all of its weights.
    steps.backend.save(folder, partial(write_beside_frozen, run=run.folder, frozen=frozen))
    callbacks = steps.callbacks.state_dict()
    own = {"random": random_state(steps.own_generators), "feed": data_state, "metrics": steps.metrics.state_dict()}
    write_state(own, _rank_file(folder, world.rank))
    if world.is_main:
        shared = {
            "schedulers": [scheduler.state_dict() for scheduler in _stateful(steps.scheduler)],
            "criterion": [loss.state_dict() for loss in _stateful(steps.objective.criterion)],
            "backend": steps.backend.state_dict(),
            "callbacks": callbacks,
            "held_optimizers": {name: held.state_dict() for name, held in held_optimizers(steps).items()},
            "outside_weights": [weight.detach() for weight in _outside_weights(steps)],
            "optimizer_layout": _optimizer_layout(steps.backend),
            "group_names": _group_names(steps.backend),
            "mode": steps.training_mode.state_dict(),
            "count_units": [steps.self_check.unit],
            "two_passes": steps.self_check.takes_two_passes if steps.self_check.is_strict else None,
            "ranks": world.size,
        }
        write_state(shared | more, folder / SHARED_FILE)


class Snapshot:
    """A verified checkpoint, about to be continued or forked."""

    def __init__(self, folder: Path, *, is_fork: bool = False) -> None:
        self.folder = folder
        self.is_fork = is_fork
        self.shared = read_state(folder / SHARED_FILE)
        self.progress = FitProgress(**self.shared["progress"])
        self.unfinished_hooks = UnfinishedHooks(**stored) if (stored := self.shared.get("unfinished")) else None
        if is_fork:
            self.progress.finished = False
            if self.unfinished_hooks:
                self.unfinished_hooks.finished = self.unfinished_hooks.should_stop = False

    def restore(self, steps: Steps, data: DataIterator) -> None:
        world = steps.backend.world
        if self.is_fork:
            self._load_under_new_settings(steps)
        else:
            steps.training_mode.load_state_dict(self.shared["mode"])
            _add_missing_groups(steps.backend, self.shared["group_names"])
            steps.backend.load(self.folder)
            for scheduler, state in zip(_stateful(steps.scheduler), self.shared["schedulers"], strict=True):
                scheduler.load_state_dict(state)
            steps.self_check.resume(self.shared.get("two_passes"))
        steps.self_check.unit = self.shared.get("count_units", [None])[-1]
        self._load_criterion(steps.objective.criterion)
        self._load_what_the_script_holds(steps)
        steps.backend.load_state_dict(self.shared["backend"])
        steps.callbacks.load_state_dict(self.shared["callbacks"], is_fork=self.is_fork)

        same_ranks = world.size == self.shared["ranks"]
        is_own_file = same_ranks or world.is_main
        own = read_state(_rank_file(self.folder, world.rank if same_ranks else 0))
        if is_own_file:
            steps.metrics.load_state_dict(own["metrics"], steps.backend.device)
        if not self.progress.finished:
            data.load_state_dict(own["feed"])
        set_random_state(own["random"], steps.own_generators if is_own_file else ())
        if not is_own_file:
            seed_everything(self.progress.steps * world.size + world.rank)

    def _load_criterion(self, criterion: Any) -> None:
        stored = self.shared["criterion"][0] if self.shared["criterion"] else {}
        known = criterion.state_dict() if hasattr(criterion, "state_dict") else {}
        if unclaimed := [name for name in stored if name not in known]:
            self._cannot_restore(f"the loss's {', '.join(unclaimed)}, which this loss does not take")
        if self.is_fork and is_stock_loss(criterion):
            return  # Its class weights are settings, and a fork has its own.
        if stored and hasattr(criterion, "load_state_dict"):
            criterion.load_state_dict(stored, strict=False)

    def _load_what_the_script_holds(self, steps: Steps) -> None:
        """The optimizers that `train_step` steps itself, and weights that are trained outside the model."""
        held = held_optimizers(steps)
        for name, state in self.shared.get("held_optimizers", {}).items():
            if name in held:
                held[name].load_state_dict(state)
            else:
                self._cannot_restore(f"the state of the attribute {name}, which this trainer lacks")
        weights = _outside_weights(steps)
        stored = self.shared.get("outside_weights", [])
        if [weight.shape for weight in weights] == [weight.shape for weight in stored]:
            for weight, value in zip(weights, stored, strict=True):
                weight.data.copy_(value)
        elif stored:
            self._cannot_restore("trained weights outside the model, which differ in shape from this run's")

    def _cannot_restore(self, what: str) -> None:
        if not self.is_fork:
            raise InputError(
                f"{self.folder} has {what}. Undo the change to continue, or branch off with run_dir=Run(NEW, fork=OLD)."
            )
        console.say(f"The fork starts without {what}.")

    def _load_under_new_settings(self, steps: Steps) -> None:
        """Take the weights and the optimizer's moments, but keep this run's own learning rates and schedule."""
        backend = steps.backend
        fits = _optimizer_layout(backend) == self.shared["optimizer_layout"]
        if not fits:
            console.say("The optimizer differs from the parent's, so it starts without the parent's moments.")
        # A schedule-free optimizer keeps some of its state among its settings.
        state = ("params", "train_mode", "k", "weight_sum", "lr_max") if steps.schedule_free.optimizers else ("params",)
        chosen = [{key: value for key, value in group.items() if key not in state} for group in _groups(backend)]
        backend.load(self.folder, with_optimizers=fits)
        for group, settings in zip(_groups(backend), chosen, strict=True):
            group.update(settings)
        for scheduler in as_list(steps.scheduler):
            _advance(scheduler, self.progress.scheduler_steps)


def _outside_weights(steps: Steps) -> list[Any]:
    criterion = steps.objective.criterion
    modules = [steps.backend.module, *([criterion] if isinstance(criterion, nn.Module) else [])]
    inside = {id(weight) for module in modules for weight in module.parameters()}
    held = [group["params"] for each in held_optimizers(steps).values() for group in getattr(each, "param_groups", ())]
    return [weight for group in steps.backend.parameter_groups() + held for weight in group if id(weight) not in inside]


def _advance(scheduler: Any, steps: int) -> None:
    if hasattr(scheduler, "seek"):
        scheduler.seek(steps)
        return
    with warnings.catch_warnings(action="ignore"):  # torch warns of a scheduler stepped before its optimizer.
        for _ in range(steps):
            scheduler.step()


def _groups(backend: Backend) -> list[dict[str, Any]]:
    return [group for optimizer in backend.optimizers for group in optimizer.param_groups]


def _group_names(backend: Backend) -> list[list[list[str | None]]]:
    names = {id(parameter): name for name, parameter in backend.module.named_parameters()}
    return [
        [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]
        for optimizer in backend.optimizers
    ]


def _add_missing_groups(backend: Backend, stored: list[list[list[str]]]) -> None:
    """Add again the groups that callbacks had added, as gradual unfreezing does."""
    for optimizer, groups in zip(backend.optimizers, stored, strict=True):
        for names in groups[len(optimizer.param_groups) :]:
            optimizer.add_param_group({"params": [backend.module.get_parameter(name) for name in names]})


def _optimizer_layout(backend: Backend) -> list[Any]:
    kinds = [state_key(optimizer) for optimizer in backend.optimizers]
    return [kinds, [len(group) for group in backend.parameter_groups()]]


def _stateful(one_or_many: Any) -> list[Any]:
    return [item for item in as_list(one_or_many) if hasattr(item, "state_dict")]


def _rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.pt"
