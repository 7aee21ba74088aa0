"""`stoker prepare`: turn text files into a folder of tokens."""

import shlex
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stoker.data.text.options import TextOptions
from stoker.data.text.preparation import prepare
from stoker.data.text.prepared import SIDES
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import is_vacant, temporary_path
from stoker.runtime.run_folder import LOCK
from stoker.tasks.text import PrepareSettings


def prepare_folder(settings: PrepareSettings) -> dict[str, Any]:
    """Prepare the inputs, or find them prepared already. Returns what meta.json holds."""
    folder = Path(settings.output_dir).expanduser()
    is_filled = folder.is_dir() and is_vacant(folder)  # Its parent need not be ours to write in.
    lock = FileLock(folder / LOCK if is_filled else temporary_path(folder.resolve(), ".lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(
            f"Another process is preparing {folder}. Wait for it, or choose a new --output-dir."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}. Choose another --output-dir.") from error
    try:
        prepared = prepare(settings.inputs, settings.val_file, TextOptions.from_settings(settings), folder)
        for side in SIDES:
            prepared.open(side)  # A folder that is reused may have been damaged since.
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
    for line in prepared.notes:
        console.say(line)
    console.say(f"Train on it with: stoker pretrain {shlex.quote(str(folder))} --output-dir RUN")
    return prepared.meta
