"""A log for people to read, in a file of the user's choosing."""

import logging
import re
from pathlib import Path

from stoker.callbacks.base import Logs
from stoker.callbacks.periodic import PeriodicCallback, continues_own_run, numbers_in, one_of, readable
from stoker.runtime.aliases import accepts_aliases
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike, atomic_file

LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
START = " Start Training ".center(40, "=")
POSITION = re.compile(rb"\[[^]]*\] (step|epoch)=(\d+)")


class Logger(PeriodicCallback):
    """Writes the logs to `log_path` every `interval` updates and after each epoch, each once even across resumes.

    `self.logger` takes messages of your own. With `name`, it is `logging.getLogger(name)`.
    `verbosity` 0, 1 and 2 stand for the levels DEBUG, INFO and WARNING; `level` names one directly.
    """

    @accepts_aliases
    def __init__(
        self,
        log_path: PathLike,
        interval: int = 10,
        mode: str = "a",
        separator: str = "\t",
        verbosity: int = 1,
        name: str | None = None,
        *,
        level: str | None = None,
        run_callback: bool = True,
    ) -> None:
        super().__init__("step", interval, run_callback)
        self.log_path, self.separator, self.name = Path(log_path), separator, name
        self.mode = one_of(self, "mode", mode, ("a", "w"))
        one_of(self, "verbosity", str(verbosity), ("0", "1", "2"))
        self.level = one_of(self, "level", level or LEVELS[verbosity], LEVELS)
        self.logger = logging.Logger("stoker")  # Unregistered, so that it shares nothing with the process's loggers.
        self._handler: logging.Handler = logging.NullHandler()

    def on_train_begin(self, logs: Logs) -> None:
        if continues_own_run(self.trainer):
            self.on_rollback(self.trainer.steps_done)
        else:
            self._open(self.mode)
            self.logger.info(START)

    def on_rollback(self, step: int) -> None:
        self._close()
        if self.trainer.world.is_main and self.log_path.is_file():
            forget_after(self.log_path, {b"step": step, b"epoch": self.trainer.progress.epoch})
        self._open("a")
        self.logger.info(f" Resume after step {step} ".center(40, "="))

    def process(self, number: int, logs: Logs) -> None:
        self._write(f"step={number}", logs)

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        self._write(f"epoch={epoch + 1}", logs)

    def on_train_end(self, logs: Logs) -> None:
        self.logger.info(" Finish Training ".center(40, "="))
        self._close()

    def on_train_abort(self, error: BaseException) -> None:
        self.logger.error("Training ended with %r", error)
        self._close()

    def _write(self, position: str, logs: Logs) -> None:
        values = [f"{name}={readable(value)}" for name, value in numbers_in(logs).items()]
        self.logger.info(self.separator.join([position, *values]))

    def _open(self, mode: str) -> None:
        self._close()
        if not self.trainer.world.is_main:
            return
        try:
            self.log_path.parent.mkdir(parents=True, exist_ok=True)
            self._handler = logging.FileHandler(self.log_path, mode, encoding="utf-8")
        except OSError as error:
            raise InputError(f"Logger cannot write {self.log_path}: {error.strerror}. Choose another path.") from error
        self._handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s"))
        self.logger = self.logger if self.name is None else logging.getLogger(self.name)
        self.logger.setLevel(self.level)
        self.logger.addHandler(self._handler)

    def _close(self) -> None:
        self.logger.removeHandler(self._handler)
        self._handler.close()


def forget_after(path: Path, last_kept: dict[bytes, int]) -> None:
    """Drop the lines of the latest run in the file whose step or epoch is about to be done again."""
    earlier_runs, start, latest = path.read_bytes().rpartition(START.encode())

    def is_kept(line: bytes) -> bool:
        position = POSITION.match(line)
        return line.endswith(b"\n") and (not position or int(position[2]) <= last_kept[position[1]])

    kept = [line for line in latest.splitlines(keepends=True) if is_kept(line)]
    with atomic_file(path) as draft:
        draft.write_bytes(earlier_runs + start + b"".join(kept))
