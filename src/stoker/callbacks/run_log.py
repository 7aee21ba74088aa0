"""Writes a run's metrics, events and summary, with no gap and no doubled step across resumes."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

from stoker.callbacks.base import Callback, Logs, validation_scores
from stoker.run.start import Start
from stoker.run.writers import LogWriter, run_writers
from stoker.runtime import console
from stoker.runtime.files import atomic_file, without_nan, write_json
from stoker.runtime.run_folder import EVENTS, SUMMARY
from stoker.runtime.signals import Interrupted
from stoker.runtime.weights import count_parameters

SUMMARY_SECONDS = 20.0
LASTING_EVENTS = ("resume", "fork", "rollback", "interrupt", "failure")
"""These did happen, even if training then went back to before them."""


class RunLog(Callback):
    """The loop's own figures are logged as train/ every `logging_steps`, and validation as eval/.

    Any other number that a callback puts in the logs is written under its own name at that very step.
    """

    state_key = "RunLog"

    def __init__(self, start: Start) -> None:
        self.run = start.run
        self._start_kind = start.kind
        self.writer = LogWriter()
        self.summary: dict[str, Any] = {}
        """What summary.json holds. Callbacks may add to it."""
        self.routine = {"lr", "grad_norm"}
        """The log names that appear at every step, and are written as train/ at logging steps only."""
        self._row: dict[str, float] = {}
        self._written: set[str] = set()
        self._logged_before: list[dict[str, Any]] = []
        """What an earlier attempt logged at the checkpoint's own step. The end of that step may be done again."""
        self._started = self._summarised = time.monotonic()

    @property
    def seconds(self) -> float:
        """Time spent in the run so far, over all its attempts."""
        return time.monotonic() - self._started

    def event(self, kind: str, **details: Any) -> None:
        """Add a line to events.jsonl at the present step."""
        if self.trainer.world.is_main:
            step = self.trainer.steps_done
            if (untimed := without_nan({"kind": kind, "step": step, "time": None, **details})) in self._logged_before:
                self._logged_before.remove(untimed)
            else:
                self.run.folder.add_event(kind, step, **details)

    def note_evaluation(self, key: str, step: int, logs: Logs) -> None:
        """Keep the validation scores in `logs` in the summary."""
        self.summary[key] = {"step": step, **validation_scores(logs)}

    def note_first_evaluation(self, scores: Mapping[str, float]) -> None:
        """Log the scores of the weights that the run starts from."""
        self.summary["first_evaluation"] = {"step": 0, **scores}
        numbers = {f"eval/{name}": value for name, value in console.numbers_in(scores).items()}
        row = {"epoch": 0, **numbers, "time": round(self.seconds, 3)}
        self.writer.write_events([(tag, value, 0) for tag, value in row.items()])
        self.write_summary("running")

    def on_train_begin(self, logs: Logs) -> None:
        self._started = time.monotonic()
        self.writer = self.trainer.fit_recorder.add(
            run_writers(self.run.folder.path, self.run.log_to), in_run_folder=True
        )
        # A run that starts over forgets the evaluation at step 0 too.
        self._forget_events_after(-1 if self._start_kind == "new" else self.trainer.steps_done)
        if self._start_kind != "new":
            self.event(self._start_kind)
        self.write_summary("running")

    def on_rollback(self, step: int) -> None:
        self._start_kind = "resume"  # The state that follows is this run's own, also in a fork.
        self.trainer.fit_recorder.rewind()
        self._forget_events_after(step)
        self.event("rollback", from_step=self.trainer.global_step + 1)

    def on_step_end(self, step: int, logs: Logs) -> None:
        self._row = {}
        self._written = set()
        if "skipped" in logs:
            self.event("skip", reason=logs["skipped"])
        has_news = self._take(logs, with_routine=True)
        if has_news or step % self.run.logging_steps == 0:
            self._write_row()
        if time.monotonic() - self._summarised > SUMMARY_SECONDS:
            self.write_summary("running")

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        self.note_evaluation("last_evaluation", step, logs)

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        whole_set = self.trainer.metrics.whole_set
        news = {f"train/{name}" if name in whole_set else name: value for name, value in logs.items()}
        if self._take(news, with_routine=False) or self.trainer.progress.finished:
            self._write_row()

    def on_train_abort(self, error: BaseException) -> None:
        was_signal = isinstance(error, Interrupted | KeyboardInterrupt)
        with suppress(OSError):  # The disk may be the very cause; the first error is the one to show.
            self.write_summary("interrupted" if was_signal else "failed", None if was_signal else str(error))
            if was_signal:
                self.event("interrupt")
            else:
                console.record(f"Error: {error}")
                self.event("failure", message=str(error))

    def write_summary(self, status: str, error: str | None = None) -> None:
        self._summarised = time.monotonic()
        if not self.trainer.world.is_main:
            return
        trainer = self.trainer
        state = {
            "status": status,
            "step": trainer.steps_done,
            "total_steps": trainer.total_steps,
            "skipped_steps": trainer.skipped_steps,
            "parameters": count_parameters(self.model.parameters()),
            "seconds": round(self.seconds, 3),
        }
        write_json(self.run.folder.path / SUMMARY, state | self.summary | ({"error": error} if error else {}))

    def state_dict(self) -> dict[str, Any]:
        self.trainer.fit_recorder.flush()  # What a checkpoint has passed must be in the logs already.
        return {
            "seconds": self.seconds,
            "summary": self.summary,
            "row": self._row,
            "written": self._written,
            "routine": sorted(self.routine),  # The end of a step may be repeated before its figures are named again.
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._started = time.monotonic() - state["seconds"]
        if self._start_kind != "fork":  # A fork has scores of its own.
            self.summary = state["summary"]
            self._row = state["row"]
            self._written = state["written"]
            self.routine.update(state.get("routine", ()))

    def _take(self, logs: Logs, *, with_routine: bool) -> bool:
        """Add the numbers in `logs` to this step's row. True if one of them is out of the routine."""
        self.routine.update(self.trainer.progress.epoch_totals)
        has_news = False
        for name, value in logs.items():
            if name == "size" or not (isinstance(value, Real) or getattr(value, "shape", None) == ()):
                continue
            if name not in self.routine:
                has_news = True
                self._row["eval/" + name[4:] if name.startswith("val_") else name] = float(value)
            elif with_routine:
                self._row[f"train/{name}"] = float(value)
        return has_news

    def _write_row(self) -> None:
        trainer = self.trainer
        within = trainer.progress.steps_in_epoch / trainer.steps_per_epoch if trainer.steps_per_epoch else 0
        row = {"epoch": round(trainer.epoch + min(within, 1), 6), **self._row, "time": round(self.seconds, 3)}
        self.writer.write_events([(tag, row[tag], trainer.steps_done) for tag in row if tag not in self._written])
        self._written.update(row)

    def _forget_events_after(self, step: int) -> None:
        if self.trainer.world.is_main and (events := self.run.folder.events()):
            kept = [event for event in events if event["step"] <= step or event["kind"] in LASTING_EVENTS]
            again = (event for event in kept if event["step"] == step and event["kind"] not in LASTING_EVENTS)
            self._logged_before = [event | {"time": None} for event in again]
            with atomic_file(self.run.folder.path / EVENTS) as temporary:
                temporary.write_text("".join(json.dumps(event) + "\n" for event in kept), encoding="utf-8")
