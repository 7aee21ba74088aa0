"""Keeps every log of a fit in step with the training: each step once, across resumes, forks and rollbacks."""

from collections.abc import Callable
from typing import Any

from stoker.run.writers.base import LogWriter, WriterGroup


class Recorder:
    """The one place where logs are rewound, set aside, flushed and closed. Their owners only write to them."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._logs: dict[LogWriter, tuple[WriterGroup, Callable[[int], int]]] = {}

    def add(self, writer: LogWriter, *, position: Callable[[int], int] = int, in_run_folder: bool = False) -> LogWriter:
        """Take charge of a log, in `on_train_begin`. Returns what to write to, which discards on all ranks but 0.

        `position` turns a step into the log's own count, such as epochs. A log is cut back to the present step if
        it is this run's: one `in_run_folder` always is. Otherwise what it holds is an earlier run's, and set aside.
        """
        if not self.trainer.world.is_main:
            return LogWriter()
        is_fork = self.trainer.run_start and self.trainer.run_start.kind == "fork"  # It has a past, but new logs.
        if writer not in self._logs:
            guarded = WriterGroup([writer])
            self._logs[writer] = (guarded, position)
            if in_run_folder and self.trainer.run_start.kind == "new":
                guarded.rewind(-1)  # An earlier attempt may have logged step 0.
            elif in_run_folder or (self.trainer.steps_done and not is_fork):
                guarded.rewind(position(self.trainer.steps_done))
            else:
                guarded.set_aside()
        return self._logs[writer][0]

    def rewind(self) -> None:
        """Have every log forget what came after the present step."""
        for writer, position in self._logs.values():
            writer.rewind(position(self.trainer.steps_done))

    def flush(self) -> None:
        for writer, _ in self._logs.values():
            writer.flush()

    def close(self) -> None:
        for writer, _ in self._logs.values():
            writer.close()
