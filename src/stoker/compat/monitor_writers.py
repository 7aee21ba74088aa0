"""Where CoLLiE's monitors write: the destinations that a `monitor_config` enables, or else the run folder."""

import atexit
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stoker.callbacks.base import Callback
from stoker.run.writers import CsvWriter, LogWriter, TensorboardWriter, WandbWriter, WriterGroup
from stoker.run.writers.base import Event
from stoker.runtime.console import is_main_process
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json

COMMON_KEYS = ("enabled", "output_path", "job_name")
KEYS = {
    "tensorboard": COMMON_KEYS,
    "csv_monitor": COMMON_KEYS,
    "wandb": (*COMMON_KEYS, "project", "team", "group", "mode"),
}
DEFAULT_JOB_NAME = "stoker"


class SharedWriter(WriterGroup):
    """A group that, unless `rewind` says a run continues, first sets aside what an earlier run left in its place."""

    _placed = False

    def write_events(self, events: Iterable[Event]) -> None:
        if not self._placed:
            self.set_aside()
        super().write_events(events)

    def rewind(self, step: int) -> None:
        self._placed = True
        super().rewind(step)

    def set_aside(self) -> None:
        self._placed = True
        super().set_aside()


_writers: dict[str, SharedWriter] = {}


def get_monitor(config: Any = None) -> WriterGroup:
    """Get the writer that all monitors with this config share. It writes on rank 0, and only what is enabled.

    Args:
        config: A `monitor_config` dict, a DeepSpeed config that holds one, the path of such a JSON file, or an object
            with the config as its `ds_config`.

    Example:
        >>> writer = get_monitor({"csv_monitor": {"enabled": True, "output_path": "logs"}})
        >>> writer.write_events([("loss", 0.25, 100)])  # Tag, value, step.
    """
    settings = monitor_settings(config)
    blocks = {name: checked_keys(f"monitor_config's {name!r}", settings.get(name), keys) for name, keys in KEYS.items()}
    blocks = {name: block for name, block in blocks.items() if block.get("enabled")}
    if not blocks or not is_main_process():
        return WriterGroup([])
    tag = str(settings.get("tag") or "")
    key = json.dumps([Path.cwd(), tag, blocks], sort_keys=True, default=str)
    if key not in _writers:
        _writers[key] = SharedWriter(build_writer(name, block, tag) for name, block in blocks.items())
        atexit.register(_writers[key].close)
    return _writers[key]


def monitor_settings(config: Any) -> Mapping[str, Any]:
    """The mapping that holds `tag` and the blocks, wherever `config` keeps it."""
    config = getattr(config, "ds_config", config)
    if isinstance(config, str | os.PathLike):
        config = read_json(Path(config))
    if hasattr(config, "monitor_config"):
        config = {"monitor_config": config.monitor_config}
    if config is None:
        return {}
    if not isinstance(config, Mapping):
        raise InputError(f"A monitor's config must be a dict or the path of a JSON file, not {type(config).__name__}.")
    if "monitor_config" not in config:
        return config  # DeepSpeed itself keeps the blocks at the top level, among settings that are not ours.
    return checked_keys("monitor_config", config["monitor_config"], ("tag", "enabled", *KEYS))


def checked_keys(place: str, settings: Any, known: tuple[str, ...]) -> Mapping[str, Any]:
    """`settings` as a mapping that holds only `known` keys."""
    if settings is None:
        return {}
    if not isinstance(settings, Mapping):
        raise InputError(f"{place} must be a dict with keys among {', '.join(known)}, not {settings!r}.")
    for key in settings:
        if key not in known:
            raise InputError(f"{place} has an unknown key {key!r}. It takes: {', '.join(known)}.")
    return settings


def build_writer(name: str, block: Mapping[str, Any], tag: str) -> LogWriter:
    """The writer of one block. It writes under `output_path/job_name`, and `tag` stands in for a missing job name."""
    job_name = str(block.get("job_name") or tag or DEFAULT_JOB_NAME)
    folder = Path(block.get("output_path") or "logs", job_name).expanduser().absolute()
    if name == "tensorboard":
        return TensorboardWriter(folder, series="monitors")
    if name == "csv_monitor":
        return CsvWriter(folder / "monitors.csv")
    options = {key: block[key] for key in ("project", "group", "mode") if key in block}
    return WandbWriter(folder, name=job_name, entity=block.get("team"), **options)


class RunWriter(LogWriter):
    """Passes events to the run folder's writers, which open after this callback starts and are not its to close."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback

    def write_events(self, events: Iterable[Event]) -> None:
        if run_log := self._callback.trainer.run_log:
            run_log.writer.write_events(events)


def has_destination(writer: object) -> bool:
    """Whether `writer` was given a place of its own to write to."""
    return bool(writer.writers) if isinstance(writer, WriterGroup) else not isinstance(writer, RunWriter)
