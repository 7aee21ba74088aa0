"""What a command takes over from the run in its folder: settings, and data."""

import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from stoker.data.readers import IN_MEMORY
from stoker.optim.schedules import schedule_name
from stoker.options import flag_of
from stoker.run.start import Start
from stoker.runner.task import Task, Workspace
from stoker.runtime import console
from stoker.runtime.device import choose_precision, has_native_bf16
from stoker.runtime.errors import InputError
from stoker.runtime.files import remove, rename, temporary_path
from stoker.runtime.run_folder import CONFIG, DATA, RunFolder
from stoker.settings import TrainingSettings


def settings_for(passed: TrainingSettings, start: Start, device: torch.device) -> TrainingSettings:
    """Add the stored layer, resolve the precision, and switch on what the device does well."""
    config = dict(start.config)
    if config and not start.has_own_config:
        config["time_budget"] = None  # A fork follows its parent's recorded plan, or has a budget of its own.
    settings = passed.with_stored(config) if config else passed
    if missing := settings.missing():
        flag = flag_of(missing[0])
        raise InputError(f"{flag} is required, since the checkpoint to fork has no run folder around it.")
    for name, about in settings.options().items():
        is_gone = about.is_path and settings.is_inherited(name) and IN_MEMORY in str(getattr(settings, name))
        if is_gone and not start.has_own_config:
            raise InputError(
                f"The parent's {'data' if about.positional else 'val_data'} was in memory. Give it to the fork too."
            )
    parents = config.get("optimizer", settings.optimizer)
    if passed.fork and settings.optimizer != parents and settings.is_inherited("learning_rate"):
        raise InputError(
            f"The parent's learning rate, {settings.learning_rate:g}, was for {parents}. "
            f"Give an --lr, and perhaps --betas, that suit {settings.optimizer}."
        )
    schedule_name(settings.scheduler)  # A misspelt name is refused before the data is prepared.
    precision = settings.precision
    is_native = device.type == "cuda" if precision == "fp16" else precision != "bf16" or has_native_bf16(device)
    if passed.precision == "auto" and not is_native:
        precision = "auto"  # The run has moved to hardware that lacks the format it began in.
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")
        settings = settings.suggest(num_workers=2)
    device_name = device.type if passed.device == "auto" else passed.device
    return replace(settings, device=device_name, precision=choose_precision(precision, device))


def goes_by_own_data(settings: TrainingSettings, start: Start) -> bool:
    """Whether the run's copy of its data will do: no other is named, or what it was made from has gone."""
    if not start.has_own_config:
        return False
    passed = {name: about for name, about in settings.options().items() if settings.is_passed(name)}
    if not start.checkpoint and any(name not in TrainingSettings.options() for name in passed):
        return False  # It starts afresh, so these flags may ask for other data.
    named = _same_files_named(settings, start)
    return named is not None and (not named or not all(Path(name).exists() or _files_of(name) for name in named))


def build_or_reopen(
    build: Callable[[Any, Workspace], Task[Any]], settings: TrainingSettings, workspace: Workspace, start: Start
) -> Task[Any]:
    """The task of a run that is continued.

    Where its files are as they were and yet give other data, a newer stoker reads them differently. The run then
    goes on with its own copy.
    """
    if workspace.is_reopened or not workspace.fingerprints or not _is_input_unchanged(settings, start):
        return build(settings, workspace)
    with suppress(InputError):
        task = build(settings, workspace)
        if all(workspace.fingerprints.get(name, value) == value for name, value in task.fingerprints.items()):
            return task
    task = build(settings, replace(workspace, is_reopened=True))
    console.say("This run's files are read differently today, so it goes on with the data that it began with.")
    return task


def _is_input_unchanged(settings: TrainingSettings, start: Start) -> bool:
    """Whether the command repeats the run's own, and no file that it names has been touched since the run's start."""
    named = _same_files_named(settings, start)
    own = {name: getattr(settings, name) for name in settings.options() if name not in TrainingSettings.options()}
    stored = type(settings)().with_stored(start.config)
    if named is None or any(own[name] != getattr(stored, name) for name in own if not settings.options()[name].is_path):
        return False
    started = (start.run.folder.path / CONFIG).stat().st_mtime_ns
    # A rename or a copy may keep a file's time of modification, but not its time of change.
    times = (file.stat() for name in named for file in _files_of(name) if file.exists())
    return all(max(each.st_mtime_ns, each.st_ctime_ns) < started for each in times)


def _same_files_named(settings: TrainingSettings, start: Start) -> list[str] | None:
    """The paths that the command names, or None if they are not the run's own."""
    passed = [name for name, about in settings.options().items() if about.is_path and settings.is_passed(name)]
    paths = {name: absolute(getattr(settings, name)) for name in passed}
    if any(value != start.config.get(name) for name, value in paths.items()):
        return None
    return [path for value in paths.values() for path in (value if isinstance(value, list) else [value]) if path]


def _files_of(name: str) -> list[Path]:
    """What a path or a pattern stands for."""
    path = Path(name)
    return [path, *path.rglob("*")] if path.exists() else list(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207


def absolute(paths: str | tuple[str, ...] | None) -> Any:
    if isinstance(paths, tuple):
        return [absolute(path) for path in paths]
    return paths and str(Path(paths).expanduser().absolute())


@contextmanager
def building_afresh(
    folder: RunFolder, build: Callable[[], Task[Any]], *, may_reuse: bool
) -> Iterator[Callable[[], Task[Any]]]:
    """Yield `build` for a folder whose data an attempt has left that saved nothing. A refusal keeps that data."""
    data = folder.path / DATA
    retired = temporary_path(folder.path / "earlier-data")

    def build_over_old_data() -> Task[Any]:
        if may_reuse:
            try:
                return build()
            except InputError:
                pass  # It was prepared from other files or flags.
        rename(data, retired)
        return build()

    try:
        yield build_over_old_data
    except BaseException:
        if retired.exists():
            remove(data)
            rename(retired, data)
        raise
    remove(retired)
