"""The errors that stoker raises on purpose, each with its exit status."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from types import ModuleType


class StokerError(Exception):
    """A failure that its message explains in full, so the command line shows no traceback."""

    exit_status = 1


class InputError(StokerError, ValueError):
    """Bad input or usage. The message names the place, the cause and the remedy.

    Example:
        >>> try:
        ...     stoker.finetune("rows.csv", output_dir="runs/a")
        ... except stoker.InputError as error:
        ...     print(error)
    """

    exit_status = 2


class TrainingError(StokerError, RuntimeError):
    """Training began and could not go on. A run with a folder continues from its last checkpoint.

    Example:
        >>> try:
        ...     trainer.fit(loader, run_dir="runs/a")
        ... except stoker.TrainingError as error:
        ...     notify(str(error))
    """


class NonFiniteError(TrainingError, FloatingPointError):
    """A loss or gradient was NaN or infinite. No update was made from it.

    Example:
        >>> try:
        ...     stoker.finetune(rows, output_dir="runs/a", learning_rate=0.1)
        ... except stoker.NonFiniteError:
        ...     stoker.finetune(rows, output_dir="runs/b", learning_rate=0.001)
    """


class NothingLearntError(InputError, TrainingError):
    """No step could make an update. The run is not saved, so that its folder can be used again with other settings."""


class StokerWarning(UserWarning):
    """Something that stoker cannot put right by itself, and that does not make a result wrong.

    Example:
        >>> warnings.simplefilter("error", stoker.StokerWarning)
    """


class MissingPackageError(InputError, ImportError):
    """An optional package is needed and not installed."""


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Put a file and line before the message of an `InputError` raised inside. An empty place adds nothing."""
    try:
        yield
    except InputError as error:
        if not place:
            raise
        raise InputError(f"{place}: {error}") from error


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackageError(
            f"This needs the package {module}, which could not be imported ({error}). "
            f'Install it with: pip install "stoker[{extra}]"'
        ) from error


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, with a leading space; empty if none is near."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def check_format_version(found: object, supported: int, place: object) -> None:
    """Refuse a stored format that this release cannot read."""
    if not isinstance(found, int):
        raise InputError(f"{place} has no format version, so stoker did not write it or it is damaged.")
    if found > supported:
        raise InputError(
            f"{place} has format version {found}, and this stoker reads up to {supported}. Upgrade stoker to open it."
        )
