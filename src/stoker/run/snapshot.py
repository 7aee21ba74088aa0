"""Everything that affects the future of a run, put into a checkpoint's files and taken out again."""

import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stoker.engine.feed import Feed
from stoker.engine.stepper import Progress, Stepper, as_list
from stoker.runtime import console
from stoker.runtime.randomness import random_state, seed_everything, set_random_state
from stoker.runtime.state_files import read_state, write_state

SHARED_FILE = "trainer.pt"


def write_snapshot(trainer: Stepper, feed: Feed, folder: Path, skip_steps: list[list[int]], rollbacks: int) -> None:
    """Every rank calls this. Each writes what is its own, and rank 0 also what they share."""
    trainer.backend.save(folder)
    callbacks = trainer.callbacks.state_dict()
    own = {"random": random_state(), "feed": feed.state_dict(), "metrics": trainer.metrics.state_dict()}
    write_state(own, _rank_file(folder, trainer.world.rank))
    if trainer.world.is_main:
        shared = {
            "progress": asdict(trainer.progress),
            "schedulers": [scheduler.state_dict() for scheduler in _stateful(trainer.scheduler)],
            "criterion": [loss.state_dict() for loss in _stateful(trainer.criterion)],
            "backend": trainer.backend.state_dict(),
            "callbacks": callbacks,
            "optimizer_layout": _optimizer_layout(trainer),
            "group_names": _group_names(trainer),
            "mode": trainer.mode.state_dict(),
            "ranks": trainer.world.size,
            "skip_steps": skip_steps,
            "rollbacks": rollbacks,
        }
        write_state(shared, folder / SHARED_FILE)


class Snapshot:
    """A verified checkpoint, about to be continued or forked."""

    def __init__(self, folder: Path, *, is_fork: bool = False) -> None:
        self.folder, self.is_fork = folder, is_fork
        self.shared = read_state(folder / SHARED_FILE)
        self.progress = Progress(**self.shared["progress"])
        self.progress.finished &= not is_fork

    def restore(self, trainer: Stepper, feed: Feed) -> None:
        if self.is_fork:
            self._load_under_new_settings(trainer)
        else:
            trainer.mode.load_state_dict(self.shared["mode"])
            _add_missing_groups(trainer, self.shared["group_names"])
            trainer.backend.load(self.folder)
            for scheduler, state in zip(_stateful(trainer.scheduler), self.shared["schedulers"], strict=True):
                scheduler.load_state_dict(state)
        for loss, state in zip(_stateful(trainer.criterion), self.shared["criterion"], strict=False):
            loss.load_state_dict(state, strict=False)
        trainer.backend.load_state_dict(self.shared["backend"])
        trainer.callbacks.load_state_dict(self.shared["callbacks"], is_fork=self.is_fork)

        rank, same_ranks = trainer.world.rank, trainer.world.size == self.shared["ranks"]
        own = read_state(_rank_file(self.folder, rank if same_ranks else 0))
        if same_ranks or rank == 0:
            trainer.metrics.load_state_dict(own["metrics"], trainer.backend.device)
        if not self.progress.finished:
            feed.load_state_dict(own["feed"])
        set_random_state(own["random"])
        if rank and not same_ranks:
            seed_everything(self.progress.steps * trainer.world.size + rank)

    def _load_under_new_settings(self, trainer: Stepper) -> None:
        """Take the weights and the optimizer's moments, but keep this run's own rates and schedule."""
        fits = _optimizer_layout(trainer) == self.shared["optimizer_layout"]
        if not fits:
            console.warn("the optimizer differs from the parent's, so it starts without the parent's moments.")
        chosen = [{key: value for key, value in group.items() if key != "params"} for group in _groups(trainer)]
        trainer.backend.load(self.folder, with_optimizers=fits)
        for group, settings in zip(_groups(trainer), chosen, strict=True):
            group.update(settings)
        for scheduler in as_list(trainer.scheduler):
            _advance(scheduler, self.progress.scheduler_steps)


def _advance(scheduler: Any, steps: int) -> None:
    if hasattr(scheduler, "seek"):
        scheduler.seek(steps)
        return
    with warnings.catch_warnings(action="ignore"):  # torch warns of a scheduler stepped before its optimizer.
        for _ in range(steps):
            scheduler.step()


def _groups(trainer: Stepper) -> list[dict[str, Any]]:
    return [group for optimizer in as_list(trainer.optimizer) for group in optimizer.param_groups]


def _group_names(trainer: Stepper) -> list[list[list[str | None]]]:
    names = {id(parameter): name for name, parameter in trainer.unwrap_model().named_parameters()}
    return [
        [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]
        for optimizer in as_list(trainer.optimizer)
    ]


def _add_missing_groups(trainer: Stepper, stored: list[list[list[str]]]) -> None:
    """Add again the groups that callbacks had added, as gradual unfreezing does."""
    model = trainer.unwrap_model()
    for optimizer, groups in zip(as_list(trainer.optimizer), stored, strict=True):
        for names in groups[len(optimizer.param_groups) :]:
            optimizer.add_param_group({"params": [model.get_parameter(name) for name in names]})


def _optimizer_layout(trainer: Stepper) -> list[Any]:
    kinds = [type(optimizer).__name__ for optimizer in as_list(trainer.optimizer)]
    return [kinds, [len(group) for group in trainer.backend.parameter_groups()]]


def _stateful(one_or_many: Any) -> list[Any]:
    return [item for item in as_list(one_or_many) if hasattr(item, "state_dict")]


def _rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.pt"
