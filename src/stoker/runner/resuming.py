"""What a command takes over from the run in its folder: settings, and data."""

import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from stoker.optim.schedules import schedule_name
from stoker.options import flag_of
from stoker.run.start import Start
from stoker.runner.task import Task
from stoker.runtime.device import choose_precision, has_native_bf16
from stoker.runtime.errors import InputError
from stoker.runtime.files import remove, rename, temporary_path
from stoker.runtime.run_folder import DATA, RunFolder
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
    paths = {name: absolute(getattr(settings, name)) for name, about in passed.items() if about.is_path}
    if any(value != start.config.get(name) for name, value in paths.items()):
        return False
    named = [path for value in paths.values() for path in (value if isinstance(value, list) else [value]) if path]
    return not named or not all(Path(path).exists() or glob.glob(path, recursive=True) for path in named)  # noqa: PTH207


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
