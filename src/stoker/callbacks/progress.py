"""The progress of training: a tqdm bar in a terminal or a notebook, and a plain line now and then in a pipe."""

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from stoker.callbacks.base import Callback, Logs, numbers_in, readable, validation_scores
from stoker.callbacks.throughput import RateMeter
from stoker.runtime import console
from stoker.runtime.errors import InputError

REDRAW_SECONDS = 0.1
SMOOTHED_UPDATES = 20
STYLES: dict[str, dict[str, Any]] = {
    "keras": {"bar_format": "{desc} {n_fmt}/{total_fmt} [{bar}] {remaining} left{postfix}", "ascii": " >="},
    "tqdm": {},
    "progressbar2": {"bar_format": "{l_bar}{bar}| {n_fmt} of {total_fmt}, ETA {remaining}{postfix}", "ascii": " #"},
}
"""tqdm's options for each value of `compile(bar=...)`."""


class TrainingProgress(Callback):
    """Decides when the bar is drawn and when a lasting line is printed. A subclass says what is on them."""

    longest_silence: float | None = None
    """The seconds after which a pipe gets a line anyway, if not the console's."""
    shown: Sequence[str] = ("loss",)
    """A step whose logs lack the first of these has nothing to show."""
    style: dict[str, Any]
    _bar: console.ProgressBar | None = None

    def position(self) -> tuple[str, int, int | None]:
        """The bar's title, its steps done and its total."""
        raise NotImplementedError

    def figures(self, logs: Logs) -> list[str]:
        """The numbers to show for the present step."""
        raise NotImplementedError

    def line(self, logs: Logs) -> str:
        """The present step as a plain line."""
        raise NotImplementedError

    def is_milestone(self, step: int) -> bool:
        """Whether this step gets a lasting line, in a terminal too."""
        return False

    def time_left(self) -> str:
        steps_left = max((self.trainer.total_steps or 0) - self.trainer.steps_done, 0)
        return f"{console.duration(steps_left / self._steps.rate)} left"

    def on_train_begin(self, logs: Logs) -> None:
        self._is_live = console.is_live()
        self._steps = RateMeter()
        self._steps_seen = 0
        self._drawn_at = -math.inf
        self._said_at = time.monotonic()

    def on_step_end(self, step: int, logs: Logs) -> None:
        self._steps_seen += 1
        if self._steps_seen == 2:  # The first step paid for warming up.
            self._steps.reset()
        self._steps.add(1)
        if self.shown[0] not in logs:
            return
        now = time.monotonic()
        if self.is_milestone(step):
            self._said_at = now
            self._drawn_at = -math.inf
            console.say(self.line(logs))
        elif now - self._said_at >= (self.longest_silence or console.PLAIN_PROGRESS_SECONDS):
            self._said_at = now
            (console.record if self._is_live else console.say)(self.line(logs))
        if self._is_live and now - self._drawn_at >= REDRAW_SECONDS:
            self._drawn_at = now
            self._draw(logs)

    def on_rollback(self, step: int) -> None:
        self.close_bar()

    def on_train_end(self, logs: Logs) -> None:
        self.close_bar()

    def on_train_abort(self, error: BaseException) -> None:
        self.close_bar()

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _draw(self, logs: Logs) -> None:
        title, done, total = self.position()
        figures = ", ".join(self.figures(logs))
        if self._bar is None:
            style = self.style if total else {}
            self._bar = console.ProgressBar(
                desc=title, initial=done, total=total, postfix=figures, unit="step", smoothing=0, **style
            )
        else:  # A time budget moves the total.
            self._bar.n, self._bar.total = done, total
            self._bar.set_postfix_str(figures)


class StepBar(TrainingProgress):
    """The commands' style: one bar for the run, and a lasting line for each tenth. It follows a `Throughput`."""

    longest_silence = 30.0

    def __init__(self, unit: str, shown: Sequence[str] = ("loss",)) -> None:
        self.unit = unit
        self.shown = shown
        self.style = {"bar_format": "{desc} {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"}

    def is_milestone(self, step: int) -> bool:
        total = self.trainer.total_steps or 1
        return self._steps_seen == 1 or step * 10 // total > (step - 1) * 10 // total

    def position(self) -> tuple[str, int, int]:
        return "step", self.trainer.steps_done, self.trainer.total_steps or 1

    def figures(self, logs: Logs) -> list[str]:
        shown = [f"{name} {logs[name]:.{1 if name == 'length' else 4}f}" for name in self.shown if name in logs]
        if (throughput := logs.get(f"{self.unit}_per_sec")) is None:
            return [*shown, logs["skipped"]]
        return [*shown, f"lr {logs['lr']:.1e}", f"{throughput:,.0f} {self.unit}/s"]

    def line(self, logs: Logs) -> str:
        _, step, total = self.position()
        left = [self.time_left()] if self._steps_seen > 1 else []  # The first step is no guide to the others.
        return "  ".join([f"step {step:>{len(str(total))}}/{total}", *self.figures(logs), *left])

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        console.say(f"Evaluation after step {step}: {console.scores(validation_scores(logs))}")


class EpochBar(TrainingProgress):
    """A bar for each epoch. It shows means of the last few updates, and the epoch's lasting line the exact ones."""

    def __init__(self, style: dict[str, Any]) -> None:
        self.style = style

    def on_train_begin(self, logs: Logs) -> None:
        super().on_train_begin(logs)
        self._recent: deque[Logs] = deque(maxlen=SMOOTHED_UPDATES)

    def on_epoch_begin(self, global_step: int, epoch: int, logs: Logs) -> None:
        self._epoch_began_at = time.monotonic()
        self._steps_before_epoch = self.trainer.steps_done

    def on_step_end(self, step: int, logs: Logs) -> None:
        if "skipped" not in logs:
            self._recent.append(logs)
        super().on_step_end(step, logs)

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        if "size" in logs or "skipped" in logs:  # An evaluation at an epoch's end is shown on that epoch's line.
            scores = {name: logs[name] for name in logs if name.startswith("val_")}
            console.say(" - ".join([f"Step {step}", *named_numbers(scores)]))

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        self.close_bar()
        seconds = time.monotonic() - self._epoch_began_at
        steps = self.trainer.steps_done - self._steps_before_epoch
        timing = console.duration(seconds) + (f", {step_time(seconds / steps)}" if steps > 0 else "")
        console.say(self._line(timing, named_numbers(logs)))
        self._said_at = time.monotonic()

    def on_rollback(self, step: int) -> None:
        super().on_rollback(step)
        self._recent.clear()

    def position(self) -> tuple[str, int, int | None]:
        trainer = self.trainer
        done = trainer.progress.steps_in_epoch
        left_in_run = trainer.total_steps and trainer.total_steps - trainer.steps_done + done
        limits = [limit for limit in (trainer.steps_per_epoch, left_in_run) if limit]
        title = f"Epoch {trainer.epoch + 1}/{max(trainer.epochs, trainer.epoch + 1)}"
        return title, done, max(min(limits), done) if limits else None

    def figures(self, logs: Logs) -> list[str]:
        latest = dict(self._recent[-1]) if self._recent else {}
        for name in latest.keys() & self.trainer.progress.epoch_totals.keys() - self.trainer.stateful_metrics:
            values = [recent[name] for recent in self._recent if name in recent]
            latest[name] = sum(values) / len(values)
        return named_numbers({name: latest[name] for name in latest if not name.startswith(("grad_", "val_"))})

    def line(self, logs: Logs) -> str:
        timing = self.time_left() if self.trainer.total_steps else step_time(1 / self._steps.rate)
        return self._line(timing, self.figures(logs))

    def _line(self, timing: str, figures: list[str]) -> str:
        title, done, total = self.position()
        return " - ".join([f"{title} {done}/{total}" if total else f"{title} step {done}", timing, *figures])


def progress_bar(style: str = "keras") -> Callback:
    """The callback that draws a bar in `style`."""
    if style not in STYLES:
        raise InputError(f"There is no progress bar {style!r}. Choose from: {', '.join(STYLES)}.")
    return EpochBar(STYLES[style])


def named_numbers(logs: Logs) -> list[str]:
    """The numbers in `logs` as text, the loss first and the learning rate last."""
    numbers = sorted(numbers_in(logs).items(), key=lambda item: (item[0] != "loss") + (item[0] == "lr"))
    return [named_number(name.removeprefix("train/"), value) for name, value in numbers]


def named_number(name: str, value: float) -> str:
    if name.endswith("_per_sec"):
        return f"{value:,.0f} {name.removesuffix('_per_sec')}/s"
    return f"lr: {value:.3g}" if name == "lr" else f"{name}: {readable(value, 4)}"


def step_time(seconds: float) -> str:
    """Such as `12 ms/step`."""
    if seconds >= 1:
        return f"{seconds:.1f} s/step"
    return f"{seconds * 1e3:.0f} ms/step" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us/step"
