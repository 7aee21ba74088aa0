"""Callbacks that save to paths of the user's choosing: regularly, or whenever a score is the best so far."""

import math
import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from stoker.callbacks.averaging import averaged_weights
from stoker.callbacks.base import METHODS, Logs, StoredAttributes, at_least, numbers_in, readable
from stoker.callbacks.best import BestScore, direction
from stoker.callbacks.early_stopping import agreed, not_logged
from stoker.callbacks.validation import is_validated_by_steps
from stoker.compat.keras_callbacks import PeriodicCallback
from stoker.compat.monitors import Monitors
from stoker.run.weight_files import four_paths, read_file, write_file
from stoker.run.writers.base import as_number
from stoker.runtime.aliases import accepts_aliases, view
from stoker.runtime.console import say
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import PathLike

RECORD_FORMAT_VERSION = 1


class Final:
    """Stands for `{epoch}` and `{step}` in the save at the end, whatever number format the template asks for."""

    def __format__(self, specification: str) -> str:
        return "final"


class Checkpoint(PeriodicCallback, StoredAttributes):
    """Saves the model, and what else is given a path, at regular intervals.

    Paths are templates over `{epoch}`, `{step}` (both from 1) and any log, such as `{val_loss:.3f}`. To resume a fit
    bit for bit, use `fit(run_dir=...)`.

    Args:
        model_path: The file for the weights.
        optimizer_path: The file for the optimizer's state.
        scheduler_path: The file for the scheduler's state.
        steps_params_path: The file for the epoch and the step.
        method: "epoch" saves after each epoch, and "step" every `step_interval` steps.
        step_interval: The steps between saves, for "step".
        verbose: 1 prints each save.
        save_dir: A folder for all four files, in place of the paths.
        monitor: The metric that ranks the saves. A path with no `{field}` in it then holds the best one.
        mode: "min", "max", or "auto" to tell from the name which is better.
        max_save_count: How many saves to keep: the latest, or the best by `monitor`.
        max_save_count_path: A file that remembers the kept saves across restarts, for a fit without `run_dir`.
        save_on_train_end: Whether to save once more at the end, with "final" for the epoch and the step.
        mapping: Renames the weights, as in `save_weights`.
        trainable_only: Whether to leave out frozen weights.
        run_callback: False switches the callback off, for example on all ranks but one.

    Example:
        >>> keep = Checkpoint("ckpt/{epoch}_{val_loss:.3f}.pt", monitor="val_loss", max_save_count=3)
        >>> trainer.fit(loader, epochs=10, validation_data=val_loader, callbacks=[keep])
    """

    state_key = "Checkpoint"
    _stored: tuple[str, ...] = ("_saves",)
    _needs_a_place = True
    inherited_by_forks = False  # A fork must not prune what its parent saved.

    @accepts_aliases
    def __init__(
        self,
        model_path: PathLike | None = None,
        optimizer_path: PathLike | None = None,
        scheduler_path: PathLike | None = None,
        steps_params_path: PathLike | None = None,
        method: str = "epoch",
        step_interval: int = 100,
        verbose: int = 0,
        *,
        save_dir: PathLike | None = None,
        monitor: str | None = None,
        mode: str = "auto",
        max_save_count: int | None = None,
        max_save_count_path: PathLike | None = None,
        save_on_train_end: bool = False,
        mapping: Any = None,
        trainable_only: bool = False,
        run_callback: bool = True,
    ) -> None:
        super().__init__(method, step_interval, run_callback)
        if optimizer_path in METHODS:
            raise InputError(f"Checkpoint's second argument is the optimizer's path. Write method={optimizer_path!r}.")
        self.save_dir = save_dir
        self.model_path = model_path
        self.optimizer_path = optimizer_path
        self.scheduler_path = scheduler_path
        self.steps_params_path = steps_params_path
        self.verbose = verbose
        self.monitor = monitor
        self.mode = direction(self, monitor or "", mode)
        self.max_save_count = None if max_save_count is None else at_least(self, "max_save_count", max_save_count, 1)
        self.max_save_count_path = max_save_count_path
        self.save_on_train_end = save_on_train_end
        self.mapping = mapping
        self.trainable_only = trainable_only
        self._saves: list[tuple[float | None, list[str]]] = []

    def on_train_begin(self, logs: Logs) -> None:
        if self._needs_a_place:
            four_paths(*self._templates())
            if self.monitor and not self.max_save_count and "{" not in "".join(map(str, self._templates())):
                self.max_save_count = 1  # One name holds one save, and `monitor` says which.
        if self.max_save_count_path and Path(self.max_save_count_path).exists():
            record = read_file(self.max_save_count_path)
            check_format_version(record.get("version"), RECORD_FORMAT_VERSION, self.max_save_count_path)
            self._saves = record["saves"]

    def _acts_by(self, method: str) -> bool:
        return super()._acts_by(method) and not is_validated_by_steps(self.trainer, self.monitor)

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        if is_validated_by_steps(self.trainer, self.monitor):
            self.process(step, logs)

    def on_train_end(self, logs: Logs) -> None:
        if self.save_on_train_end:
            self._save({**logs, "epoch": Final(), "step": Final()})

    def process(self, number: int, logs: Logs) -> None:
        fields = {**logs, "epoch": self.trainer.epoch + 1, "step": self.trainer.steps_done}
        score = as_number(logs.get(self.monitor)) if self.monitor else None
        if self._would_replace_better(fields, score):
            return
        files = self._save(fields)
        if self.max_save_count and self.trainer.world.is_main:
            if self.monitor and self.monitor not in logs:
                raise not_logged(self, self.monitor, list(numbers_in(logs)))
            self._saves = [save for save in self._saves if save[1] != files] + [(score, files)]
            self._prune(self.max_save_count)

    def _templates(self) -> list[PathLike | None]:
        return [self.save_dir, self.model_path, self.optimizer_path, self.scheduler_path, self.steps_params_path]

    def _paths(self, fields: Mapping[str, Any]) -> list[Path | None]:
        return four_paths(*(template and filled(template, fields) for template in self._templates()))

    def _would_replace_better(self, fields: Mapping[str, Any], score: float | None) -> bool:
        if not (self.monitor and self.max_save_count):
            return False
        files = [str(path) for path in self._paths(fields) if path]
        earlier = (self._badness(old) for old, same in self._saves if same == files and self.monitor in fields)
        return agreed(self, any(badness < self._badness(score) for badness in earlier))

    def _save(self, fields: Mapping[str, Any]) -> list[str]:
        paths = self._paths(fields)
        # Training goes on from a save that has the optimizer, so that one needs the weights as they are.
        with nullcontext() if paths[1] else averaged_weights(self.trainer):
            self.trainer.save_to_checkpoint(*paths, self.mapping, trainable_only=self.trainable_only)
        files = [str(path) for path in paths if path]
        if self.verbose:
            say(f"Saved {files[0]}")
        return files

    def _prune(self, count: int) -> None:
        """Delete the files of all but the best `count` saves; among equals, the later is the better."""
        ranked = sorted(self._saves, key=lambda save: (self._badness(save[0]), -self._saves.index(save)))
        self._saves = [save for save in self._saves if save in ranked[:count]]
        needed = {file for _, files in self._saves for file in files}
        for file in {file for _, files in ranked[count:] for file in files} - needed:
            Path(file).unlink(missing_ok=True)
            with suppress(OSError):  # A folder that holds anything else stays.
                Path(file).parent.rmdir()
        if self.max_save_count_path:
            write_file({"version": RECORD_FORMAT_VERSION, "saves": self._saves}, self.max_save_count_path)

    def _badness(self, score: float | None) -> float:
        if score is None or math.isnan(score):
            return math.inf
        return score if self.mode == "min" else -score


class Evaluator(Checkpoint):
    """Runs your `evaluate`, adds its result to the logs, and saves whenever the monitored metric is at its best.

    Args:
        monitor: The metric to compare: a key of the result or of the logs, or the name for a result that is one number.
        mode: "min", "max", or "auto", which maximises all but a loss or an error.
        verbose: 1 prints each result and each save.
        model_path: The file for the weights, as for `Checkpoint`. Without any path, it only evaluates.
        optimizer_path: The file for the optimizer's state.
        scheduler_path: The file for the scheduler's state.
        steps_params_path: The file for the epoch and the step.
        method: "epoch" evaluates after each epoch, and "step" every `step_interval` steps.
        step_interval: The steps between evaluations, for "step".
        **saving: The other keywords of `Checkpoint`.

    Example:
        >>> class Accuracy(Evaluator):
        ...     def evaluate(self):
        ...         return {"acc": (self.trainer.predict(X_val).argmax(-1) == y_val).float().mean()}
        >>> trainer.fit(loader, epochs=10, callbacks=[Accuracy("acc", model_path="best.pt")])
    """

    state_key = "Evaluator"
    _stored = ("_saves", "best_perf")
    _needs_a_place = False
    best_perf = view("_tracker.best")

    @accepts_aliases
    def __init__(
        self,
        monitor: str = "perf",
        mode: str = "auto",
        verbose: int = 1,
        model_path: PathLike | None = None,
        optimizer_path: PathLike | None = None,
        scheduler_path: PathLike | None = None,
        steps_params_path: PathLike | None = None,
        method: str = "epoch",
        step_interval: int = 100,
        **saving: Any,
    ) -> None:
        paths = (model_path, optimizer_path, scheduler_path, steps_params_path)
        mode = direction(self, monitor, mode, otherwise="max")
        super().__init__(*paths, method, step_interval, verbose, monitor=monitor, mode=mode, **saving)
        self.monitor: str = monitor
        self.logs_irregularly = method == "step"  # An epoch may then end without a result in its logs.
        self._tracker = BestScore(mode)
        self._last_result: tuple[int, dict[str, Any]] = (-1, {})

    def evaluate(self) -> float | Mapping[str, Any] | None:
        """Override this to return a score, or a dict of them. None means that `monitor` is in the logs already."""
        return None

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        step, result = self._last_result
        if self.method == "step" and step == self.trainer.steps_done:
            logs.update(result)
        super().on_epoch_end(global_step, epoch, logs)

    def process(self, number: int, logs: Logs) -> None:
        with averaged_weights(self.trainer):
            result = self.evaluate()
        if not isinstance(result, Mapping):
            result = {} if result is None else {self.monitor: result}
        result = agreed(self, {**result, **numbers_in(result)})
        self._last_result = (self.trainer.steps_done, result)
        logs.update(result)
        for callback in self.trainer.callbacks:
            if isinstance(callback, Monitors) and callback.run_callback:
                callback.report_evaluation(result, logs)
        score = as_number(logs.get(self.monitor))
        if score is None:
            raise not_logged(self, self.monitor, list(numbers_in(logs)))
        improved = self._tracker.update(score) or score == self.best_perf  # Among equals, the later one is saved.
        if self.verbose:
            shown = numbers_in(result) | {self.monitor: score, f"best_{self.monitor}": self.best_perf}
            say(" - ".join(f"{name}: {readable(value)}" for name, value in shown.items()))
        if improved and any(self._templates()):
            super().process(number, logs)


def filled(template: PathLike, fields: Mapping[str, Any]) -> str:
    """A path template with its fields filled in."""
    try:
        return os.fspath(template).format_map({**fields, **numbers_in(fields)})
    except (LookupError, ValueError, AttributeError) as error:
        raise InputError(
            f"Cannot fill in the path {template}: {'it names ' if isinstance(error, KeyError) else ''}{error}. "
            f"Available: {', '.join(fields)}. A callback that adds a name must come earlier in the list."
        ) from error
