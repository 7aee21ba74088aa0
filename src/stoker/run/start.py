"""Opens a run: the one place that decides whether it is new, resumed, forked or finished."""

import platform
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

import stoker
from stoker.run.checkpoint import newest_valid_checkpoint, set_aside_damaged, verify_checkpoint
from stoker.run.identity import FIT, Identity
from stoker.run.run import Run
from stoker.run.writers.base import unused_path
from stoker.runtime import console, run_folder as names
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike, clear_leftovers, remove, rename, write_json
from stoker.runtime.run_folder import RunFolder, is_checkpoint
from stoker.runtime.world import World

_WRITTEN_BY_FIT = (names.CONFIG, names.SUMMARY, names.METRICS, names.EVENTS, "best", "final")


@dataclass(frozen=True)
class Start:
    """How a run starts. It is the same on every rank."""

    kind: Literal["new", "resume", "fork", "finished"]
    run: Run
    checkpoint: Path | None = None
    """The verified checkpoint to go on from."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """The config.json of this run, or else of the one being forked. Empty for a run that has neither."""
    parent: Mapping[str, Any] | None = None
    """For a run that is a fork: the "checkpoint" that it came from, with its "step" and "position"."""
    damaged: Mapping[Path, str] = field(default_factory=dict)
    """Checkpoints that were passed over, each with its fault."""
    has_own_config: bool = False
    """Whether `config` is this run's, and not its parent's."""
    identity: Identity | None = None
    """A command fills this in. Otherwise `fit` does."""
    is_lengthened: bool = False
    """Whether a fit asks for more epochs or steps than the run had, and for nothing else."""
    make_room: Callable[[], bool] | None = None
    """From a command: splits updates further after a failure to allocate, and tells whether it could."""

    def origin(self, examples: int | None) -> tuple[int, int]:
        """The step and the position in the data at which the run's own steps begin."""
        if not self.parent:
            return 0, 0
        is_same_data = self.parent.get("examples", examples) == examples  # Other data is read from its beginning.
        return self.parent["step"], (self.parent["position"] or 0) if is_same_data else 0

    def refuse_changes(self, identity: Identity) -> None:
        """Raise if `identity` would alter the run in the folder, or the meaning of the weights being forked."""
        if self.run.folder.has_work():
            identity.refuse_changes(self.run.folder, is_finished=self.kind == "finished" or self.is_lengthened)
        if self.kind == "fork" and self.parent:
            identity.refuse_other_meaning(Path(self.parent["checkpoint"]), self.parent["fingerprints"])

    def register(self, identity: Identity, examples: int | None) -> None:
        """Make the first changes to the folder, unless the run is refused. Call it on rank 0."""
        self.refuse_changes(identity)
        folder = self.run.folder
        if self.kind == "finished":
            return
        if folder.exists() and (failure := folder.summary().get("error")):
            console.say(f"The last attempt ended with: {failure}")
        if self.is_lengthened:
            remove(folder.path / names.SUMMARY)  # First, so that a kill cannot leave the longer run as finished.
        elif self.kind == "resume" and (edited := identity.edited_code(self.config)):
            console.say(f"The code of the {edited} has changed since the run began. The run goes on with the new code.")
        set_aside_damaged(self.damaged)
        if self.kind != "resume" and folder.exists():
            console.say(f"{self.run.path} has no valid checkpoint, so the run starts from the beginning.")
            _shelve_attempt(self.run, keeps_logs=bool(self.damaged))
        step, position = self.origin(examples)
        config = {
            "format_version": names.RUN_FORMAT,
            "job": identity.task,
            **identity.settings,
            "versions": {"stoker": stoker.__version__, "torch": torch.__version__, "python": platform.python_version()},
            "fingerprints": {**identity.fingerprints, **identity.recipe, **identity.code},
            "parent": self.parent and {"checkpoint": self.parent["checkpoint"], "step": step, "position": position},
        }
        write_json(folder.path / names.CONFIG, config)
        console.log_to(folder.path / names.LOG)


@contextmanager
def open_run(
    run: Run, world: World, task: str = FIT, *, read_only: bool = False, needs_config: bool = False
) -> Iterator[Start]:
    """Lock the folder and find how the run starts. If it never registers, nothing is left behind.

    The settings of an attempt that saved nothing count only for a command that `needs_config`, having none of its own.
    """
    with ExitStack() as held:
        held.enter_context(console.transcript())

        def find_start() -> Start:
            _refuse_foreign_files(run.folder, task)
            if not read_only:
                held.enter_context(_locked(run.folder, owns_data=task != FIT))
            # The user's own function need not survive the trip to the other ranks.
            return _find_start(replace(run, describe_model=None), task, needs_config or task == FIT)

        yield replace(world.on_main(find_start), run=run)


def _find_start(run: Run, task: str, needs_config: bool) -> Start:
    repeats_attempt = needs_config and not run.fork
    config = _stored_config(run.folder, task) if run.folder.has_work() or repeats_attempt else {}
    is_own = bool(config)
    parent = config.get("parent")
    checkpoint, damaged = newest_valid_checkpoint(run.folder)
    if run.fork and checkpoint and not parent:
        raise InputError(f"{run.path} already holds a run that is not a fork. Give the fork a new folder.")
    if run.is_finished():
        return Start("finished", run, checkpoint, config, parent, damaged, has_own_config=True)
    if checkpoint:
        return Start("resume", run, checkpoint, config, parent, damaged, has_own_config=True)
    if not (run.fork or parent):
        return Start("new", run, None, config, None, damaged, is_own)

    source = _checkpoint_to_fork(run.fork or config["parent"]["checkpoint"])
    parent = verify_checkpoint(source) | {"checkpoint": str(source.resolve())}
    if not config and task != FIT:  # `fit` takes no settings from its parent, so any kind of run will do.
        config = _stored_config(RunFolder(source.parent), task)
    return Start("fork", run, source, config, parent, damaged, is_own)


def _stored_config(folder: RunFolder, task: str) -> dict[str, Any]:
    if not folder.exists():
        return {}
    config = folder.config()
    if config["job"] != task:
        raise InputError(f"{folder.path} holds a {config['job']} run, not a {task} run. Choose another folder.")
    return config


def _shelve_attempt(run: Run, *, keeps_logs: bool) -> None:
    """Move the models and logs of an earlier attempt out of the way of one that starts over."""
    path = run.folder.path
    models = [entry for pattern in ("best", "final", "model_epoch*") for entry in path.glob(pattern) if entry.is_dir()]
    if not (models or keeps_logs):
        return
    shelf = unused_path(path, "attempt-{}")
    shelf.mkdir()
    shutil.copyfile(path / names.CONFIG, shelf / names.CONFIG)
    logs = [names.METRICS, names.EVENTS, names.SUMMARY, *(["logs"] if run.log_to else [])]
    for entry in [*(path / name for name in logs), *models]:
        if entry.exists():
            rename(entry, shelf / entry.name)
    console.say(f"The models and logs of the earlier attempt are kept in {shelf}.")


def _checkpoint_to_fork(source: PathLike) -> Path:
    """The checkpoint that `source` names: itself, or a run's newest."""
    path = Path(source).expanduser()
    if is_checkpoint(path):
        return path
    if checkpoints := RunFolder(path).checkpoints():
        return checkpoints[max(checkpoints)]
    nearby = ", ".join(checkpoint.name for checkpoint in RunFolder(path.parent).checkpoints().values())
    remedy = f"{path.parent} has {nearby}." if nearby else "Give a folder such as RUN/checkpoint-100."
    raise InputError(f"Cannot fork {path}: it is neither a checkpoint nor a run that has one. {remedy}")


def _refuse_foreign_files(folder: RunFolder, task: str) -> None:
    """A command wants the folder to itself. `fit` shares it with the script's files, unless it would overwrite one."""
    path = folder.path
    if path.is_file():
        raise InputError(f"The run folder {path} is a file. Choose another name.")
    if folder.exists() or not path.is_dir():
        return
    taken = {entry.name for entry in path.iterdir() if not entry.name.startswith(".")}
    if task == FIT:
        taken &= {*_WRITTEN_BY_FIT, *(checkpoint.name for checkpoint in folder.checkpoints().values())}
    elif (path / names.LOCK).exists():
        taken.discard(names.DATA)  # Left by a start that was killed while it prepared the data.
    if taken:
        argument = "folder" if task == FIT else "--output-dir"
        raise InputError(f"{path} holds {min(taken)} and is not a stoker run. Choose a new or empty {argument}.")


@contextmanager
def _locked(folder: RunFolder, *, owns_data: bool) -> Iterator[None]:
    """Keep other processes out, and clear what a kill left."""
    import filelock

    path = folder.path
    was_there = path.exists()
    lock = filelock.FileLock(path / names.LOCK, timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(
            f"Another process is training in {path}. Wait for it, stop it, or choose another folder."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot write in {path}: {error.strerror}. Choose another folder.") from error
    try:
        for temporary in path.glob(".checkpoint-*.partial"):
            console.say(f"The save of {temporary.stem[1:]} was cut off; its unfinished files are cleared.")
        clear_leftovers(path)
        if owns_data and not folder.exists():
            remove(path / names.DATA)
        yield
    finally:
        never_began = not folder.exists()
        if never_began and owns_data:
            remove(path / names.DATA)
        lock.release()
        if never_began and owns_data and (path / names.DATA).exists():
            (path / names.LOCK).touch()  # It marks that as ours to clear, and Windows deletes it on release.
        elif never_began:
            with suppress(OSError):
                remove(path / names.LOCK)
                if not was_there:
                    path.rmdir()
