"""Everything that stoker tells a person goes through here: to standard error, from one rank, and into the run's log."""

import inspect
import os
import shutil
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from stoker.runtime.errors import StokerWarning

PLAIN_PROGRESS_SECONDS = 10.0
NOTEBOOK_COLUMNS = 120
# As the commands log them. A program's own metrics may have the same names, and be fractions.
IN_PERCENT = {"acc1", "acc5", "balanced_acc", "f1", "f1_micro", "precision", "recall", "coverage"}
IN_PERCENT |= {"exact_match", "ended", "preference_accuracy", "valid_json", "field_f1", "tool_acc", "argument_f1"}
IN_PERCENT |= {"call_acc", "no_call_acc", "ndcg", "mrr", "gain", "tied", "acc", "acc_norm"}

_transcripts: list[list[str] | Path] = []
_bars: list["ProgressBar"] = []
_status: "ProgressBar | None" = None
_is_chosen: bool | None = None
_prints_warnings = False


def is_main_process() -> bool:
    """Whether this is the rank that speaks. It is known before any process group exists."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def speaking(is_chosen: bool | None) -> Iterator[None]:
    """Within the block this rank prints, or does not, whatever its number. None leaves it to rank 0."""
    global _is_chosen
    before, _is_chosen = _is_chosen, is_chosen
    try:
        yield
    finally:
        _is_chosen = before


def _speaks() -> bool:
    return is_main_process() if _is_chosen is None else _is_chosen


def is_live() -> bool:
    """Whether a line can be redrawn in place: a terminal or a notebook, not a pipe."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr.isatty() and os.environ.get("TERM") != "dumb")


def say(text: str, *, every_rank: bool = False) -> None:
    """Print a lasting line, above any progress bar."""
    if every_rank or _speaks():
        status("")
        _print(text + "\n")
    if every_rank or is_main_process():
        record(text)


def warn(text: str) -> None:
    """Tell of something that the user should act on: as a `StokerWarning`, or on the command line as a plain line."""
    if _prints_warnings:
        say(f"Warning: {text}")
        return
    if is_main_process():
        record(f"Warning: {text}")
    if _speaks():
        status("")
        warnings.warn(text, StokerWarning, stacklevel=_level_of_caller())


@contextmanager
def printing_warnings() -> Iterator[None]:
    """Within the block, `warn` prints."""
    global _prints_warnings
    before, _prints_warnings = _prints_warnings, True
    try:
        yield
    finally:
        _prints_warnings = before


def _level_of_caller() -> int:
    """The stack level, seen from `warn`, of the user's line that called stoker."""
    modules = [frame.frame.f_globals.get("__name__", "") for frame in inspect.stack(context=0)[1:]]
    inside = (name.partition(".")[0] in ("stoker", "contextlib") for name in modules)
    return next((level for level, is_ours in enumerate(inside, start=1) if not is_ours), 1)


class ProgressBar(tqdm):
    """tqdm on standard error, which leaves nothing behind and makes way for `say`. It draws only where it is live."""

    monitor_interval = 0  # No thread.
    _lock = threading.RLock()  # tqdm's own is a semaphore between processes, which a kill leaks.

    def __init__(self, **options: Any) -> None:
        if options.pop("disable", False) or not (_speaks() and is_live()):
            options["disable"] = True
        else:
            status("")
        # All bars share one line, since a notebook cannot move up to another.
        columns = shutil.get_terminal_size().columns - 1 if sys.stderr.isatty() else NOTEBOOK_COLUMNS
        super().__init__(file=sys.stderr, leave=False, position=0, ncols=columns, nrows=20, **options)
        _bars.append(self)

    def close(self) -> None:
        _bars[:] = [bar for bar in _bars if bar is not self]
        super().close()


def status(text: str) -> None:
    """Show a line until the next is printed; an empty text clears it, and any bar until that is next drawn."""
    global _status
    if _status is not None:
        _status.close()
        _status = None
    for bar in _bars:
        bar.clear()
    if text:
        _status = ProgressBar(desc=text, bar_format="{desc}")


def record(text: str) -> None:
    """Add to the run's log without printing."""
    if not _transcripts:
        return
    stamp = time.strftime("%Y-%m-%d %H:%M:%S")
    _append(_transcripts[-1], [f"{stamp} {line}\n" for line in text.splitlines()])


@contextmanager
def transcript() -> Iterator[None]:
    """Hold what is said until `log_to` names the log file, so that a refused run writes nothing."""
    _transcripts.append([])
    try:
        yield
    finally:
        _transcripts.pop()


def log_to(path: Path) -> None:
    """Write the open transcript to `path`, from its beginning."""
    if isinstance(held := _transcripts[-1], list):
        _append(path, held)
    _transcripts[-1] = path


@contextmanager
def progress(description: str, total: float | None = None, *, quiet: bool = False) -> Iterator[Callable[[float], None]]:
    """Show the progress of a task other than training. Call the yielded function with each amount done."""
    if not (quiet or is_live()):
        yield _plain_progress(description, total)
        return
    layout = "{desc} {percentage:3.0f}% |{bar}| {remaining} left" if total else "{desc} {n:,.0f}"
    with ProgressBar(desc=description, total=total, bar_format=layout, delay=0.2, miniters=0, disable=quiet) as bar:

        def advance(amount: float = 1) -> None:
            bar.update(min(amount, total - bar.n) if total else amount)  # A total is sometimes an estimate.

        yield advance


def _plain_progress(description: str, total: float | None) -> Callable[[float], None]:
    start = said = time.monotonic()
    done = 0.0

    def advance(amount: float = 1) -> None:
        nonlocal done, said
        done += amount
        if done and time.monotonic() - said >= PLAIN_PROGRESS_SECONDS:
            said = time.monotonic()
            if not total:
                say(f"{description} {done:,.0f}")
            elif done < total:
                say(f"{description} {done / total:.0%}, {duration((said - start) * (total / done - 1))} left")

    return advance


def duration(seconds: float) -> str:
    """Seconds as people say them: 8.2 s, 4 min 05 s, 2 h 10 min."""
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def counted(count: int, noun: str, plural: str = "") -> str:
    """A number with its noun: 1 update, 2,000 updates."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def is_percent(name: str) -> bool:
    """Whether a command's score is in percent, also as recall@10, earlier_recall or bm25_recall."""
    return name.removeprefix("earlier_").removeprefix("bm25_").partition("@")[0] in IN_PERCENT


def score(name: str, value: float) -> str:
    """The value of a command's score: 1.2345, 87.5% or 1,000."""
    if is_percent(name):
        return f"{value:.1f}%"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


def scores(values: Mapping[str, Any]) -> str:
    """A command's scores on one line: loss 1.2345, count 1,000."""
    return ", ".join(f"{name} {score(name, value)}" for name, value in numbers_in(values).items()).replace("_", " ")


def numbers_in(scores: Mapping[str, Any]) -> dict[str, float]:
    """Scores and counts, without intervals and other details."""
    return {name: value for name, value in scores.items() if isinstance(value, int | float)}


def interval(name: str, scores: Mapping[str, Any]) -> str:
    """The 95% interval of one of these scores, as 81.2 to 93.5. Empty if it has none."""
    ends = scores.get("intervals", {}).get(name, ())
    return " to ".join(score(name, end).removesuffix("%") for end in ends)


def byte_size(count: float) -> str:
    """Bytes as people say them: 512 B, 1.5 GB."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def _print(text: str) -> None:
    with suppress(OSError):  # A closed pipe or terminal must not cost the run.
        sys.stderr.write(text)
        sys.stderr.flush()


def _append(target: list[str] | Path, lines: list[str]) -> None:
    if isinstance(target, list):
        target.extend(lines)
        return
    # On a full disk, the message that says so must still reach the screen.
    with suppress(OSError), target.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(lines)
