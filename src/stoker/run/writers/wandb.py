"""Logging to Weights & Biases, as one run however often training is interrupted."""

import math
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stoker.run.writers.base import Event, LogWriter, Row, rows_by_step
from stoker.run.writers.tables import JsonlWriter
from stoker.runtime.errors import InputError, check_format_version, require
from stoker.runtime.files import PathLike, read_json, write_json

FORMAT_VERSION = 1


class WandbWriter(LogWriter):
    """Logs to a wandb run. `options` go to `wandb.init`; a run that the user has already started is used instead.

    wandb cannot take a step back, and loses what it had not yet sent when a process is killed. So `folder` keeps the
    run's id and a journal of every row. After `rewind`, an online run is sent the rows that its server lacks and is
    spared those it has; an offline run is written afresh from the journal. Without a folder, every start is a new run.
    """

    def __init__(self, folder: PathLike | None = None, **options: Any) -> None:
        self.folder = None if folder is None else Path(folder)
        self.options = options
        self._journal = LogWriter() if self.folder is None else JsonlWriter(self.folder / "wandb-journal.jsonl")
        self._run: Any = None
        self._watched: Any = None
        self._borrowed = False
        self._first_open_step = 0

    @property
    def run(self) -> Any:
        """The wandb run, started when first needed."""
        return self._run or self._start()

    def watch(self, model: Any, **options: Any) -> None:
        """Have wandb record histograms of `model` until this writer is closed."""
        self.run.watch(model, **options)
        self._watched = model

    def write_events(self, events: Iterable[Event]) -> None:
        listed = list(events)
        run = self.run
        self._journal.write_events(listed)
        for step, row in sorted(rows_by_step(listed).items()):
            self._send(run, step, row)

    def rewind(self, step: int) -> None:
        self.close()
        self._journal.rewind(step)
        self._start()

    def set_aside(self) -> None:
        self.close()
        if self.folder:
            self._journal.set_aside()
            (self.folder / "wandb-run.json").unlink(missing_ok=True)

    def flush(self) -> None:
        self._journal.flush()

    def close(self) -> None:
        run, self._run = self._run, None
        if run is not None and self._watched is not None:
            run.unwatch(self._watched)
            self._watched = None
        if run is not None and not self._borrowed:
            run.finish()
        self._journal.close()

    def _send(self, run: Any, step: int, row: Row) -> None:
        values = {tag: math.nan if value is None else value for tag, value in row.items()}
        if self._borrowed:
            run.log({"step": step, **values})  # The run's own counter belongs to whoever started it.
        elif step >= self._first_open_step:
            run.log(values, step=step)
            self._first_open_step = step

    def _start(self) -> Any:
        wandb = require("wandb", "wandb")
        self._borrowed = wandb.run is not None
        run = wandb.run or self._init(wandb)
        self._run = run
        if self._borrowed:
            run.config.update(self.options.get("config", {}), allow_val_change=True)
        if isinstance(self._journal, JsonlWriter) and not self._borrowed:
            for step, row in self._journal.rows_from(self._first_open_step):
                self._send(run, step, row)
            if run.offline:
                self._remove_superseded(run)
        return run

    def _init(self, wandb: Any) -> Any:
        options = self.options
        if self.folder:
            offline = (options.get("mode") or wandb.setup().settings.mode) in ("offline", "dryrun")
            identity = {"id": run_id(self.folder), "dir": str(self.folder), "resume": None if offline else "allow"}
            options = identity | options
        try:
            run = wandb.init(**options)
        except wandb.Error as error:
            raise InputError(
                f"wandb could not start a run: {error}\nRun `wandb login`, or set WANDB_MODE=offline to log to disk."
            ) from error
        self._first_open_step = run.step if run.resumed else 0
        return run

    def _remove_superseded(self, run: Any) -> None:
        current = Path(run.dir).parent
        for attempt in current.parent.glob(f"offline-run-*-{run.id}*"):
            if attempt != current:
                shutil.rmtree(attempt, ignore_errors=True)


def run_id(folder: Path) -> str:
    """The id of the wandb run that belongs to `folder`, chosen on first use."""
    path = folder / "wandb-run.json"
    if not path.exists():
        write_json(path, {"version": FORMAT_VERSION, "id": secrets.token_hex(6)})
    stored = read_json(path)
    check_format_version(stored.get("version"), FORMAT_VERSION, path)
    return str(stored["id"])
