"""Where an export goes. Its files take their names only when all is well, and never those of something else."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from stoker.runtime.errors import InputError
from stoker.runtime.files import PARTIAL, is_vacant, remove, rename, sync
from stoker.runtime.signals import OTHER_SIGNALS

_INNER = f".stoker.exporting{PARTIAL}"


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder whose files go into `path`, which must be new or empty."""
    if not os.path.lexists(path):
        with new_files(path) as temporary:
            (temporary / path.name).mkdir()
            yield temporary / path.name
        return
    if not path.is_dir() or not is_vacant(path):
        raise InputError(f"{path} already holds something, which export would replace. Choose a new or empty folder.")
    # The files are moved in, because a mount point or a shell's folder must not be replaced.
    with _staged(path / _INNER, path, last="config.json") as temporary:
        yield temporary


@contextmanager
def new_files(path: Path, *beside: Path) -> Iterator[Path]:
    """Yield a folder in which to write `path` and its companions, under their own names."""
    _refuse_taken([path, *beside])
    with _staged(path.with_name(f".{path.name}{PARTIAL}"), path, last=path.name) as temporary:
        yield temporary


@contextmanager
def _staged(temporary: Path, target: Path, last: str) -> Iterator[Path]:
    """On success the files in `temporary` move up one level. The one that makes the others a model is moved `last`."""
    moved: list[Path] = []
    with _ending_on_signals(), _locked(temporary.with_suffix(".lock"), target):
        try:
            remove(temporary)  # That of an export that was killed.
            temporary.mkdir()
            yield temporary
            for entry in temporary.rglob("*"):
                sync(entry)
            files = sorted(temporary.iterdir(), key=lambda file: file.name == last)
            _refuse_taken([temporary.with_name(file.name) for file in files])
            for file in files:
                moved.append(rename(file, temporary.with_name(file.name)))
            temporary.rmdir()
            sync(temporary.parent)
        except BaseException:
            with suppress(OSError):  # The first error is the one to report.
                for path in (*moved, temporary):
                    remove(path)
            raise


@contextmanager
def _locked(path: Path, target: Path) -> Iterator[None]:
    """Keep other exports off `target`. The lock goes afterwards, with any empty folders that were made for it."""
    made = [folder for folder in path.parents if not folder.exists()]
    lock = filelock.FileLock(path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(f"Another export is writing {target}. Wait for it, or choose another name.") from error
    except OSError as error:
        raise InputError(f"Cannot write in {path.parent}: {error.strerror}. Choose another place.") from error
    try:
        yield
    finally:
        with suppress(OSError):  # While it is held, so that it is not another's by then. Windows deletes it on release.
            path.unlink()
        lock.release()
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


@contextmanager
def _ending_on_signals() -> Iterator[None]:
    """Being told to end raises, as Ctrl-C does, so that the temporary folder is removed."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGTERM, *OTHER_SIGNALS] if is_main else []
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _refuse_taken(paths: list[Path]) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise InputError(f"{path} exists, and is never replaced. Remove it, or choose another name.")
