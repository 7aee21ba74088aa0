"""The writer that monitors share, built from a DeepSpeed-style `monitor_config`."""

import atexit
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stoker.monitors.writers import CsvWriter, Event, TensorboardWriter, WandbWriter, Writer, WriterGroup
from stoker.runtime.console import is_main_process
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json

COMMON_KEYS = ("enabled", "output_path", "job_name")
BLOCK_KEYS = {
    "tensorboard": COMMON_KEYS,
    "csv_monitor": COMMON_KEYS,
    "wandb": (*COMMON_KEYS, "project", "team", "group", "mode"),
}
DEFAULT_JOB_NAME = "stoker"


class SharedWriter(WriterGroup):
    """A group that, unless `rewind` says a run continues, first sets aside what an earlier run left in its place."""

    def __init__(self, writers: Iterable[Writer]) -> None:
        super().__init__(writers)
        self._placed = False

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
    """The writer for `config`: the same object for equal configs, and one that discards events if nothing is enabled.

    `config` is a `monitor_config` mapping, a DeepSpeed config that holds one, the path of such a JSON file, or an
    object with the config as its `ds_config`. Only rank 0 writes.
    """
    settings = monitor_settings(config)
    blocks = {name: block for name in BLOCK_KEYS if (block := checked_block(name, settings.get(name))).get("enabled")}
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
    return checked_keys("monitor_config", config["monitor_config"], ("tag", "enabled", *BLOCK_KEYS))


def checked_block(name: str, block: Any) -> Mapping[str, Any]:
    """One writer's settings, refused if misspelt."""
    return checked_keys(f"monitor_config's {name!r}", block, BLOCK_KEYS[name])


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


def build_writer(name: str, block: Mapping[str, Any], tag: str) -> Writer:
    """The writer of one block. It writes under `output_path/job_name`, and `tag` stands in for a missing job name."""
    job_name = str(block.get("job_name") or tag or DEFAULT_JOB_NAME)
    folder = Path(block.get("output_path") or "logs", job_name).expanduser().absolute()
    if name == "tensorboard":
        return TensorboardWriter(folder, series="monitors")
    if name == "csv_monitor":
        return CsvWriter(folder / "monitors.csv")
    options = {key: block[key] for key in ("project", "group", "mode") if key in block}
    return WandbWriter(folder, name=job_name, entity=block.get("team"), **options)
