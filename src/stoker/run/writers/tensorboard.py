"""TensorBoard event files, written by torch's `SummaryWriter`."""

import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from stoker.run.writers.base import Event, LogWriter, rows_by_step, unused_path
from stoker.runtime.files import PathLike, remove, rename, sync


class TensorboardWriter(LogWriter):
    """Writes scalars into `folder`. Writers with different `series` names can share it and leave each other alone."""

    def __init__(self, folder: PathLike, series: str = "stoker") -> None:
        self.folder = Path(folder)
        self.series = series
        self._writer: Any = None
        self._already_written: set[tuple[str, int]] = set()

    def write_events(self, events: Iterable[Event]) -> None:
        rows = rows_by_step(events)
        scalars = [(tag, value, step) for step, row in rows.items() for tag, value in row.items()]
        self._add([scalar for scalar in scalars if (scalar[0], scalar[2]) not in self._already_written])

    def rewind(self, step: int) -> None:
        """Copy the scalars up to `step` into a new file. `purge_step` hides the rest from some readers only."""
        self.close()
        earlier = self._own_files()
        kept = {(scalar[0], scalar[2]): scalar for path in earlier for scalar in _read(path) if scalar[2] <= step}
        # What followed the checkpoint within its own step, such as an epoch's evaluation, may be logged again.
        self._already_written = {key for key in kept if key[1] == step}
        self._add(list(kept.values()))
        self.flush()
        for path in earlier:
            remove(path)

    def set_aside(self) -> None:
        self.close()
        self._already_written = set()
        if earlier := self._own_files():
            shelf = unused_path(self.folder, "earlier-{}")
            shelf.mkdir()
            for path in earlier:
                rename(path, shelf / path.name)

    def flush(self) -> None:
        for path in self._own_files():
            sync(path)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _own_files(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("events.out.tfevents.*") if path.suffix == f".{self.series}")

    def _add(self, scalars: list[tuple[Any, ...]]) -> None:
        try:
            for scalar in scalars:
                (self._writer or self._open()).add_scalar(*scalar)
            if self._writer:
                self._writer.flush()  # A kill would lose what is queued.
        except OSError:
            with suppress(OSError):
                self.close()  # Nothing after a torn record can be read, so later events need a new file.
            raise

    def _open(self) -> Any:
        _keep_tensorflow_out()
        from torch.utils.tensorboard import SummaryWriter

        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.folder) as probe:
            probe.write(bytes(1024))  # A full disk must fail here. In SummaryWriter's thread it prints a traceback.
        self._writer = SummaryWriter(str(self.folder.absolute()), filename_suffix=f".{self.series}")
        return self._writer


def _read(path: Path) -> list[tuple[str, float, int, float]]:
    """Each scalar's tag, value, step and time, up to the first torn record."""
    _keep_tensorflow_out()
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = LegacyEventFileLoader(str(path.absolute())).Load()
    return [(one.tag, one.simple_value, event.step, event.wall_time) for event in events for one in event.summary.value]


def _keep_tensorflow_out() -> None:
    """TensorBoard imports TensorFlow wherever that is installed, which takes seconds, unless this module exists."""
    if "tensorflow" not in sys.modules:
        sys.modules.setdefault("tensorboard.compat.notf", ModuleType("tensorboard.compat.notf"))
