"""`stoker prepare`: turn text files into a folder of tokens."""

import json
import shlex
from pathlib import Path

from filelock import FileLock, Timeout

from stoker.data.text.options import TextOptions
from stoker.data.text.preparation import prepare
from stoker.data.text.prepared import SIDES
from stoker.jobs.prepare_settings import PrepareSettings
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import aside


def run(settings: PrepareSettings) -> None:
    """Prepare the inputs, or find them prepared already."""
    folder = Path(settings.output_dir).expanduser()
    lock = FileLock(aside(folder.resolve(), ".lock"), blocking=False)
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
    console.say(f"Train on it with: stoker pretrain {shlex.quote(str(folder))} --output-dir RUN")
    if settings.json:
        print(json.dumps(prepared.meta))
