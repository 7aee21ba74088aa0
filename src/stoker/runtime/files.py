"""Files and folders that appear whole or not at all."""

import atexit
import gc
import json
import math
import os
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from stoker.runtime.errors import InputError

PathLike = str | os.PathLike[str]

PARTIAL, REPLACED = ".partial", ".replaced"
_INNER_TEMPORARY = ".stoker.partial"
MAX_JSON_BYTES = 256 * 2**20
_PAUSES = (0, 0.05, 0.1, 0.25, 0.5, 1, 2, 4)
"""Seconds between attempts to rename or delete a file that is in use."""

T = TypeVar("T")


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder, and journals its renames anyway.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
        if path.exists():
            gc.collect()  # Windows deletes no file that is mapped, if only by garbage.
            shutil.rmtree(path, ignore_errors=True)
    else:
        _once_free(lambda: path.unlink(missing_ok=True))


def rename(path: Path, target: Path) -> Path:
    """Give a file or a folder another name, and return that. A file that has it already is replaced."""
    return _once_free(lambda: path.replace(target))


def _once_free(change: Callable[[], T]) -> T:
    """Windows refuses to change what is open or mapped. Virus scanners hold every new file for a moment."""
    for pause in _PAUSES if sys.platform == "win32" else ():
        try:
            return change()
        except PermissionError:
            gc.collect()
            time.sleep(pause)
    return change()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder. What is still mapped when the block ends, Windows lets go of only at the exit."""
    folder = Path(tempfile.mkdtemp(prefix="stoker-"))
    try:
        yield folder
    finally:
        remove(folder)
        if folder.exists():
            atexit.register(_remove_at_exit, folder)


def lasting_scratch_folder() -> Path:
    """A temporary folder that lasts as long as the process."""
    folder = Path(tempfile.mkdtemp(prefix="stoker-"))
    atexit.register(_remove_at_exit, folder)
    return folder


def _remove_at_exit(folder: Path) -> None:
    gc.unfreeze()  # The program has frozen its garbage, to leave sooner.
    remove(folder)


def temporary_path(path: Path, suffix: str = PARTIAL) -> Path:
    """The hidden neighbour under which `path` is written or retired."""
    path = path.absolute()
    return path.with_name(f".{path.name}{suffix}")


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yield a name to write to; it becomes `path` only if the block ends well."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_path(path)
    try:
        yield temporary
        sync(temporary)
        rename(temporary, path)
        sync(path.parent)
    finally:
        remove(temporary)


@contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """Yield an empty folder to fill; it replaces `path` only if the block ends well."""
    path = Path(path).resolve()
    # An empty folder may be a mount point, or where a shell stands, so it is filled and not replaced.
    is_filled = path.is_dir() and is_vacant(path)
    temporary = path / _INNER_TEMPORARY if is_filled else temporary_path(path)
    remove(temporary)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        (_move_up if is_filled else publish_folder)(temporary, path)
    finally:
        remove(temporary)


def is_vacant(path: Path) -> bool:
    """Whether `atomic_folder` would replace nothing: there is no such name, or a folder with nothing of the user's."""
    if not path.is_dir():
        return not path.exists()
    return all(entry.name.startswith(".stoker.") or entry.name == "lost+found" for entry in path.iterdir())


def _move_up(temporary: Path, path: Path) -> None:
    for entry in temporary.rglob("*"):
        sync(entry)
    # A folder is known by its JSON files, so they come last.
    for entry in sorted(temporary.iterdir(), key=lambda entry: entry.suffix == ".json"):
        rename(entry, path / entry.name)
    sync(path)


def publish_folder(temporary: Path, path: Path) -> None:
    """Sync a finished folder and rename it into place.

    Replacing takes two renames. `clear_leftovers` brings the old folder back if a kill fell between them.
    """
    for entry in [*temporary.rglob("*"), temporary]:
        sync(entry)
    retired = temporary_path(path, REPLACED)
    if path.exists():
        remove(retired)
        rename(path, retired)
    rename(temporary, path)
    sync(path.parent)
    remove(retired)


def discard_folder(path: Path) -> None:
    """Delete a folder so that a kill never leaves half of it under its own name."""
    doomed = temporary_path(path)
    remove(doomed)
    rename(path, doomed)
    remove(doomed)


def clear_leftovers(folder: Path) -> None:
    """Undo what a killed write left in `folder`. Call it only while holding the folder's lock."""
    for retired in folder.glob(f".*{REPLACED}"):
        original = folder / retired.name[1:].removesuffix(REPLACED)
        if original.exists():
            remove(retired)
        else:
            rename(retired, original)
    for temporary in folder.glob(f".*{PARTIAL}"):
        remove(temporary)


def without_nan(value: Any) -> Any:
    """`value` with NaN and infinities turned to None, since JSON has no spelling for them."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: PathLike, content: Any) -> None:
    """Write readable JSON, atomically."""
    text = json.dumps(without_nan(content), indent=2, ensure_ascii=False, default=str)
    with atomic_file(path) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def read_json(path: PathLike) -> dict[str, Any]:
    """Read a JSON object, or raise an `InputError` that names the file and what is wrong with it."""
    try:
        if Path(path).stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES // 2**20} MB")
        content = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Mend it, or restore it from a copy.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object, not {type(content).__name__}.")
    return content


def crc_of_file(path: Path) -> int:
    crc = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc
