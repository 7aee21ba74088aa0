"""A run: its folder, who may write there, and what makes it the same run when the command is given again."""

import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import torch

import stoker
from stoker.run.checkpoint import DamagedCheckpointError, verify_checkpoint
from stoker.run.identity import Identity
from stoker.runtime import console
from stoker.runtime import run_folder as names
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike, atomic_folder, clear_leftovers, write_json
from stoker.runtime.run_folder import RunFolder, is_checkpoint
from stoker.runtime.weights import WEIGHTS_FILE, write_weights
from stoker.runtime.world import World

_OWN_NAMES = (names.CONFIG, names.SUMMARY, names.METRICS, names.EVENTS, "best", "final")


@dataclass
class Run:
    """How `fit` keeps a run. Pass it as `run_dir` when a path and `save_steps` are not enough."""

    path: PathLike
    _: KW_ONLY
    save_steps: int | None = None
    save_minutes: float = 10.0
    save_each_epoch: bool = False
    keep_checkpoints: int = 3
    logging_steps: int = 1
    log_to: Sequence[str] = ()
    fork: PathLike | None = None
    skip_steps: Sequence[int | str] = ()
    describe_model: Callable[[Path], None] | None = None
    """Writes the files that make a folder of weights a model folder, such as config.json and a tokenizer."""

    identity: Identity | None = field(default=None, init=False)
    _verified: Path | None = field(default=None, init=False)
    _is_held: bool = field(default=False, init=False)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.path).expanduser())

    @contextmanager
    def hold(self, world: World) -> Iterator[None]:
        """Lock the folder against other processes and clear what a kill left. Holding it twice is harmless."""
        if self._is_held:
            yield
            return
        with ExitStack() as stack:
            self._start_transcript = stack.enter_context(console.transcript())
            world.on_main(lambda: self._lock(stack))
            self._is_held = True
            stack.callback(setattr, self, "_is_held", False)
            self._verified = None
            yield

    def register(self, identity: Identity, parent: dict[str, Any] | None) -> None:
        """Write config.json, unless it describes another run. Call it on rank 0, while holding the folder."""
        if self.folder.has_work():
            identity.refuse_changes(self.folder)
            if self.is_finished():
                return
            parent = self.folder.config().get("parent")
        versions = {"stoker": stoker.__version__, "torch": torch.__version__, "python": platform.python_version()}
        record = {"versions": versions, "fingerprints": identity.fingerprints, "parent": parent}
        config = {"format_version": names.RUN_FORMAT, "job": identity.job, **identity.settings, **record}
        write_json(self.folder.path / names.CONFIG, config)
        self._start_transcript(self.folder.path / names.LOG)

    def is_finished(self) -> bool:
        return self.folder.summary().get("status") == "finished" and (self.folder.path / "final").is_dir()

    def newest_sound_checkpoint(self) -> Path | None:
        """The checkpoint to continue from. Damaged ones after it are set aside, never deleted."""
        for checkpoint in reversed(self.folder.checkpoints().values()):
            try:
                if checkpoint != self._verified:
                    verify_checkpoint(checkpoint)
            except DamagedCheckpointError as error:
                console.warn(f"{error} It is set aside as {set_aside(checkpoint, 'damaged').name}.")
            else:
                self._verified = checkpoint
                return checkpoint
        return None

    def save_model(self, name: str, weights: Mapping[str, torch.Tensor]) -> None:
        """Write or replace the model folder `name`, such as best or final. Call it on rank 0."""
        with atomic_folder(self.folder.path / name) as draft:
            write_weights(weights, draft / WEIGHTS_FILE)
            if self.describe_model:
                self.describe_model(draft)

    def _lock(self, stack: ExitStack) -> None:
        import filelock

        path = self.folder.path
        if path.is_file():
            raise InputError(f"The run folder {path} is a file. Choose another name.")
        taken = [name for name in _OWN_NAMES if (path / name).exists()] + [
            *map(str, self.folder.checkpoints().values())
        ]
        if taken and not self.folder.exists():
            raise InputError(f"{path} holds {taken[0]} but is not a stoker run. Choose a new or empty folder.")
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path / names.LOCK, timeout=0))
        except filelock.Timeout as error:
            raise InputError(
                f"Another process is training in {path}. Wait for it, stop it, or choose another folder."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot write in {path}: {error.strerror}. Choose another folder.") from error
        for draft in path.glob(".checkpoint-*.partial"):
            console.warn(f"the save of {draft.stem[1:]} was cut off; its unfinished files are cleared.")
        clear_leftovers(path)


def set_aside(checkpoint: Path, reason: str) -> Path:
    """Rename a checkpoint so that no run continues from it."""
    taken = len(list(checkpoint.parent.glob(f"{reason}-{checkpoint.name}*")))
    return checkpoint.rename(checkpoint.with_name(f"{reason}-{checkpoint.name}" + f".{taken}" * bool(taken)))


def checkpoint_to_fork(source: PathLike) -> Path:
    """The checkpoint that `source` names: itself, or a run's newest."""
    path = Path(source).expanduser()
    if is_checkpoint(path):
        return path
    if checkpoints := RunFolder(path).checkpoints():
        return checkpoints[max(checkpoints)]
    nearby = ", ".join(checkpoint.name for checkpoint in RunFolder(path.parent).checkpoints().values())
    raise InputError(
        f"Cannot fork {path}: it is neither a checkpoint nor a run that has one."
        + (f" {path.parent} has {nearby}." if nearby else " Give a folder such as RUN/checkpoint-100.")
    )


def position_of_fork(parent: Mapping[str, Any], examples: int | None) -> int:
    """Where in its data a fork starts: where the parent stood, or at the beginning of other data."""
    return (parent["position"] or 0) if parent.get("examples", examples) == examples else 0


def parse_steps(items: Sequence[int | str]) -> list[list[int]]:
    """Steps written as N or A-B, as [first, last] pairs."""
    ranges = []
    for item in filter(None, ",".join(map(str, items)).split(",")):
        match = re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", item)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
            raise InputError(f"Cannot skip the steps {item!r}. Write N or A-B, counting from 1, as in 120 130-135.")
        ranges.append([int(match[1]), int(match[2] or match[1])])
    return ranges
