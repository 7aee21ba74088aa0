"""Progress bars: redrawn in place in a terminal or a notebook, and a plain line now and then in a pipe."""

import io
import math
import shutil
import sys
import time
from collections import deque
from dataclasses import dataclass

from stoker.callbacks.base import Callback, Logs, numbers_in, readable, validation_scores
from stoker.callbacks.throughput import RateMeter
from stoker.runtime import console
from stoker.runtime.errors import InputError, require

REDRAW_SECONDS = 0.1
SMOOTHED_UPDATES = 20
NOTEBOOK_COLUMNS = 140


@dataclass
class Frame:
    """What a bar shows at one moment."""

    title: str
    count: str
    done: int
    total: int | None
    seconds_per_step: float
    timing: str
    figures: str
    columns: int | None
    """The room on the line, or None for a plain line that is not redrawn."""


class ProgressBar(Callback):
    """Decides when a line is drawn and which lines last. A subclass says what is on them."""

    longest_silence: float | None = None
    """The seconds after which a pipe gets a line anyway, if not the console's."""

    def line(self, logs: Logs, columns: int | None) -> str:
        """The line for the present step: to be redrawn within `columns`, or with None a plain one."""
        raise NotImplementedError

    def is_milestone(self, step: int) -> bool:
        """Whether this step's line lasts, in a terminal too."""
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
        if "loss" not in logs:
            return
        now = time.monotonic()
        if self.is_milestone(step):
            self._said_at = now
            console.say(self.line(logs, None))
        elif now - self._said_at >= (self.longest_silence or console.PLAIN_PROGRESS_SECONDS):
            self._said_at = now
            (console.record if self._is_live else console.say)(self.line(logs, None))
        if self._is_live and now - self._drawn_at >= REDRAW_SECONDS:
            self._drawn_at = now
            columns = shutil.get_terminal_size().columns if sys.stderr.isatty() else NOTEBOOK_COLUMNS
            console.status(self.line(logs, columns))

    def on_train_end(self, logs: Logs) -> None:
        console.status("")

    def on_train_abort(self, error: BaseException) -> None:
        console.status("")


class StepBar(ProgressBar):
    """The commands' style: one bar for the run, and a lasting line for each tenth. It follows a `Throughput`."""

    longest_silence = 30.0

    def __init__(self, unit: str) -> None:
        self.unit = unit

    def is_milestone(self, step: int) -> bool:
        total = self.trainer.total_steps or 1
        return self._steps_seen == 1 or step * 10 // total > (step - 1) * 10 // total

    def line(self, logs: Logs, columns: int | None) -> str:
        step = self.trainer.steps_done
        total = self.trainer.total_steps or 1
        rate = logs[f"{self.unit}_per_sec"]
        text = (
            f"step {step:>{len(str(total))}}/{total}  loss {logs['loss']:.4f}  lr {logs['lr']:.1e}  "
            f"{rate:,.0f} {self.unit}/s"
        )
        if self._steps_seen > 1:  # The first step is no guide to the others.
            text += f"  {self.time_left()}"
        return f"{console.bar(step / total, 10)} {text}" if columns else text

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        console.say(f"Evaluation after step {step}: {console.scores(validation_scores(logs))}")


class KerasBar(ProgressBar):
    """A bar for each epoch. It shows means of the last few updates, and at the epoch's end the exact ones."""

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
            console.say(f"Step {step} - {figures({name: logs[name] for name in logs if name.startswith('val_')})}")

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        seconds = time.monotonic() - self._epoch_began_at
        steps = self.trainer.steps_done - self._steps_before_epoch
        pace = seconds / max(steps, 1)
        timing = f"{console.duration(seconds)}, {step_time(pace)}" if steps else console.duration(seconds)
        console.say(self.render(self._frame(pace, timing, logs, None)))
        self._said_at = time.monotonic()

    def on_rollback(self, step: int) -> None:
        self._recent.clear()

    def line(self, logs: Logs, columns: int | None) -> str:
        pace = 1 / self._steps.rate
        timing = self.time_left() if self.trainer.total_steps else step_time(pace)
        return self.render(self._frame(pace, timing, self._smoothed(), columns))

    def render(self, frame: Frame) -> str:
        """One line of text for `frame`."""
        parts = [f"{frame.title} {frame.count}", frame.timing, frame.figures]
        room = min((frame.columns or 0) - len(" - ".join(parts)) - 4, 20)
        if frame.total and room >= 5:  # On a narrow screen the figures matter more than the bar.
            parts[0] += " " + console.bar(frame.done / frame.total, room // 5 * 5)
        return " - ".join(filter(None, parts))

    def _smoothed(self) -> Logs:
        latest = dict(self._recent[-1]) if self._recent else {}
        for name in latest.keys() & self.trainer.progress.epoch_totals.keys() - self.trainer.stateful_metrics:
            values = [logs[name] for logs in self._recent if name in logs]
            latest[name] = sum(values) / len(values)
        return {name: value for name, value in latest.items() if not name.startswith(("grad_", "val_"))}

    def _frame(self, pace: float, timing: str, values: Logs, columns: int | None) -> Frame:
        trainer = self.trainer
        done = self.trainer.progress.steps_in_epoch
        left_in_run = trainer.total_steps and trainer.total_steps - trainer.steps_done + done
        limits = [limit for limit in (trainer.steps_per_epoch, left_in_run) if limit]
        total = max(min(limits), done) if limits else None
        title = f"Epoch {trainer.epoch + 1}/{max(trainer.epochs, trainer.epoch + 1)}"
        count = f"{done}/{total}" if total else f"step {done}"
        return Frame(title, count, done, total, pace, timing, figures(values), columns)


class TqdmBar(KerasBar):
    """The same figures in tqdm's layout."""

    def render(self, frame: Frame) -> str:
        from tqdm import tqdm

        is_unicode = "utf" in (getattr(sys.stderr, "encoding", None) or "").lower()
        meter = tqdm.format_meter(
            frame.done,
            frame.total,
            frame.done * frame.seconds_per_step,
            prefix=frame.title,
            ascii=not is_unicode,
            unit="step",
            postfix=frame.figures.replace(" - ", ", ").replace(": ", "="),
        )
        return str(meter)


class Progressbar2Bar(KerasBar):
    """The same figures, laid out by the progressbar2 package."""

    def on_train_begin(self, logs: Logs) -> None:
        self._package = require("progressbar", "progressbar2")
        super().on_train_begin(logs)

    def render(self, frame: Frame) -> str:
        if not frame.total:
            return super().render(frame)
        drawn = io.StringIO()
        # The package writes into a string, so that its line shares the console with stoker's other messages.
        bar = self._package.ProgressBar(
            max_value=frame.total,
            widgets=[self._package.Percentage(), " ", self._package.Bar()],
            term_width=24,
            fd=drawn,
            line_breaks=True,
            enable_colors=False,
        )
        bar.start().update(frame.done, force=True)
        line = drawn.getvalue().splitlines()[-1]
        bar.finish(dirty=True)
        return f"{frame.title} {frame.count} {line} " + " - ".join(filter(None, (frame.timing, frame.figures)))


STYLES: dict[str, type[ProgressBar]] = {"keras": KerasBar, "tqdm": TqdmBar, "progressbar2": Progressbar2Bar}


def progress_bar(style: str = "keras") -> Callback:
    """The callback that draws a bar in `style`."""
    if style not in STYLES:
        raise InputError(f"There is no progress bar {style!r}. Choose from: {', '.join(STYLES)}.")
    return STYLES[style]()


def figures(logs: Logs) -> str:
    """The numbers in `logs` as text, the loss first and the rate last."""
    numbers = sorted(numbers_in(logs).items(), key=lambda item: (item[0] != "loss") + (item[0] == "lr"))
    return " - ".join(figure(name.removeprefix("train/"), value) for name, value in numbers)


def figure(name: str, value: float) -> str:
    """One number with its name."""
    if name.endswith("_per_sec"):
        return f"{value:,.0f} {name.removesuffix('_per_sec')}/s"
    return f"lr: {value:.3g}" if name == "lr" else f"{name}: {readable(value, 4)}"


def step_time(seconds: float) -> str:
    """Such as `12 ms/step`."""
    if seconds >= 1:
        return f"{seconds:.1f} s/step"
    return f"{seconds * 1e3:.0f} ms/step" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us/step"
