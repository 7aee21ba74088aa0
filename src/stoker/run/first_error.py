"""Picks the one rank of a machine that tells of a failure. It takes no exchange, since the others may be gone."""

import os
from pathlib import Path

FOLDER_VARIABLE = "STOKER_LAUNCH_FOLDER"


def is_first_to_tell(kind: str = "error") -> bool:
    """True for only one of the ranks that ask, if their launcher gave them a folder to share, and otherwise for all."""
    if (folder := _shared_folder()) is None:
        return True
    try:
        (folder / f"stoker-told-{kind}").touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError:
        pass  # Better twice than never.
    return True


def _shared_folder() -> Path | None:
    if own := os.environ.get(FOLDER_VARIABLE):
        return Path(own)
    # torchrun names ATTEMPT/RANK/error.json, and makes a new folder for each attempt.
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return error_file.parent.parent if error_file.parent.parent.name.startswith("attempt_") else None
