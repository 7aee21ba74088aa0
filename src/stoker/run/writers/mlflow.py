"""Logging to MLflow, as one run however often training is interrupted."""

import math
import os
import random
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stoker.run.writers.base import Event, LogWriter, rows_by_step
from stoker.run.writers.tables import JsonlWriter
from stoker.runtime.errors import InputError, check_format_version, require
from stoker.runtime.files import read_json, write_json
from stoker.runtime.run_folder import METRICS, RunFolder, settings_in

FORMAT_VERSION = 1
SEND_SECONDS = 2.0
STATUSES = {"interrupted": "KILLED", "failed": "FAILED"}
CLIENT_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",  # mlflow-skinny has no other local store.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # Otherwise a server that is down holds training for minutes.
}


class MlflowWriter(LogWriter):
    """Logs a run folder's settings and metrics through `MlflowClient`, which leaves the active MLflow run alone.

    Metrics are sent in batches. MLflow cannot take one back, so a run is spared the steps that it has. What a kill
    left unsent is read from metrics.jsonl at the next start.
    """

    def __init__(self, run_folder: Path) -> None:
        self.run_folder = RunFolder(run_folder)
        self._record = run_folder / "logs" / "mlflow-run.json"
        self._client: Any = None
        self._run_id = ""
        self._last_steps: dict[str, int] = {}
        self._unsent: dict[tuple[str, int], tuple[float, int]] = {}
        self._send_at = 0.0

    def write_events(self, events: Iterable[Event]) -> None:
        if self._client is None:
            self._start()
        for step, row in rows_by_step(events).items():
            self._queue(step, row)
        self.flush()

    def rewind(self, step: int) -> None:
        self._unsent = {key: value for key, value in self._unsent.items() if key[1] <= step}
        if self._client is None:
            self._start(afresh=step < 0)

    def flush(self) -> None:
        if (began := time.monotonic()) >= self._send_at:
            try:
                self._send()
            finally:  # However slow the server is, it gets a twentieth of the time at most.
                self._send_at = time.monotonic() + max(SEND_SECONDS, 20 * (time.monotonic() - began))

    def close(self) -> None:
        if self._client is None:
            return
        try:
            self._send()
            with _mlflow():
                status = STATUSES.get(self.run_folder.summary().get("status", ""), "FINISHED")
                self._client.set_terminated(self._run_id, status)
        finally:
            self._client = None

    def _queue(self, step: int, row: dict[str, float | None]) -> None:
        for tag, value in row.items():
            if step > self._last_steps.get(name := _name(tag), -1):
                self._unsent[name, step] = (math.nan if value is None else value, int(time.time() * 1000))

    def _send(self) -> None:
        if self._unsent:
            with _mlflow() as mlflow:
                metrics = [mlflow.entities.Metric(name, *point, step) for (name, step), point in self._unsent.items()]
                self._client.log_batch(self._run_id, metrics, synchronous=True)
            self._last_steps |= dict(sorted(self._unsent.keys()))
            self._unsent = {}

    def _start(self, *, afresh: bool = False) -> None:
        try:
            with _mlflow() as mlflow:
                client = mlflow.MlflowClient(None if mlflow.is_tracking_uri_set() else self._local_store())
                run = self._stored_run(mlflow, client)
                if run and afresh:  # That attempt saved no checkpoint, and its params cannot be changed.
                    client.delete_run(run.info.run_id)
                run = run if run and not afresh else self._create_run(mlflow, client)
                self._run_id = run.info.run_id
                client.update_run(self._run_id, "RUNNING")
                settings = {_name(name): value for name, value in settings_in(self.run_folder.config()).items()}
                new = [mlflow.entities.Param(key, str(settings[key])) for key in settings.keys() - run.data.params]
                client.log_batch(self._run_id, params=new, synchronous=True)
                histories = {name: client.get_metric_history(self._run_id, name) for name in run.data.metrics}
        except OSError as error:
            raise InputError(
                f"MLflow could not start a run: {error}\n"
                "Check MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME, or unset them to log into the run folder."
            ) from error
        self._client = client
        self._last_steps = {name: max(point.step for point in history) for name, history in histories.items()}
        journal = JsonlWriter(self.run_folder.path / METRICS)
        for step, row in journal.rows_from(0):
            self._queue(step, row)
        journal.close()

    def _local_store(self) -> str:
        store = (self.run_folder.path / "logs" / "mlflow").resolve()
        (store / ".trash").mkdir(parents=True, exist_ok=True)  # MLflow makes these only once in a process.
        return store.as_uri()

    def _stored_run(self, mlflow: Any, client: Any) -> Any:
        """The run of earlier attempts, unless it has been deleted or is in another store."""
        if not self._record.exists():
            return None
        stored = read_json(self._record)
        check_format_version(stored.get("version"), FORMAT_VERSION, self._record)
        with _suppress(mlflow, "RESOURCE_DOES_NOT_EXIST"):
            run = client.get_run(stored["id"])
            return run if run.info.lifecycle_stage == "active" else None
        return None

    def _create_run(self, mlflow: Any, client: Any) -> Any:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "stoker"
        if client.get_experiment_by_name(name) is None:
            with _suppress(mlflow, "RESOURCE_ALREADY_EXISTS"):  # Runs of a sweep start at the same moment.
                client.create_experiment(name)
        experiment_id = client.get_experiment_by_name(name).experiment_id
        run = client.create_run(experiment_id, run_name=self.run_folder.path.resolve().name)
        write_json(self._record, {"version": FORMAT_VERSION, "id": run.info.run_id})
        return run


@contextmanager
def _mlflow() -> Iterator[Any]:
    """The package, with `CLIENT_SETTINGS` in force within the block only. Its errors become `OSError`, as a disk's."""
    added = {name: value for name, value in CLIENT_SETTINGS.items() if name not in os.environ}
    os.environ.update(added)
    random_state = random.getstate()  # Its retries draw from the generator that training uses.
    try:
        mlflow = require("mlflow", "mlflow")
        try:
            yield mlflow
        except mlflow.MlflowException as error:
            raise OSError(error.message) from error
    finally:
        random.setstate(random_state)
        for name in added:
            del os.environ[name]


@contextmanager
def _suppress(mlflow: Any, error_code: str) -> Iterator[None]:
    try:
        yield
    except mlflow.MlflowException as error:
        if error.error_code != error_code:
            raise


def _name(tag: str) -> str:
    """A tag in the characters that MLflow takes: `ndcg@10` becomes `ndcg_10`."""
    return "/".join(re.sub(r"[^\w\-. ]", "_", part).strip(". ") or "_" for part in tag.split("/"))
