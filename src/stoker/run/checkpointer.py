"""Keeps a run for the loop: all ranks together restore, save, stop, rescue and roll back."""

import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn, Self

from torch import nn

from stoker.engine.counting import AccumulationGroup
from stoker.engine.data_iterators import DataIterator
from stoker.engine.loop import Steps
from stoker.engine.state import Checkpointer, FitState, UnfinishedHooks
from stoker.engine.step_view import MicroStep
from stoker.run.checkpoint import newest_valid_checkpoint, set_aside, set_aside_damaged, write_checkpoint
from stoker.run.first_error import is_first_to_tell
from stoker.run.identity import FIT, Identity
from stoker.run.run import parse_steps
from stoker.run.snapshot import Snapshot, write_snapshot
from stoker.run.start import Start
from stoker.run.writers.base import as_number
from stoker.runtime import clock, console, memory
from stoker.runtime.errors import InputError, NonFiniteError, NothingLearntError
from stoker.runtime.files import discard_folder
from stoker.runtime.randomness import RandomState, random_state, set_random_state
from stoker.runtime.signals import Interrupted, OutOfTime, StopSignals, asked_at_stop_points
from stoker.runtime.weights import count_parameters
from stoker.runtime.world import LostRankError, OtherRankError

MOST_ROLLBACKS = 8
SAVING_SHARE = 0.02
"""Without `save_steps`, checkpoints come as often as takes this share of the time."""
SHORTEST_GAP_SECONDS = 20.0
USUAL_DISK_BYTES_PER_SECOND = 5e8
SLOW_DISK_BYTES_PER_SECOND = 1e8
MARGIN_SHARE = 0.02
LARGEST_MARGIN_SECONDS = 30.0


class _StopNow(BaseException):
    """Leaves an evaluation, on all ranks together. No `except Exception` of the user's stops it."""


@dataclass(slots=True)
class _Mark:
    """What a step changes before it changes the weights, as it was when the step began."""

    steps: int
    group: AccumulationGroup
    """The one before. Once there is another, the update has begun, and has kept the running statistics."""
    random: RandomState
    data_state: Callable[[], dict[str, Any]]
    metrics: list[Any]


class RunCheckpointer(Checkpointer):
    """The checkpointer of a fit that has a run folder. Its base class says when the loop calls what."""

    def __init__(
        self,
        steps: Steps,
        state: FitState,
        data: DataIterator,
        start: Start,
        identity: Identity,
        signals: StopSignals,
        time_limit: "TimeLimit | None",
    ) -> None:
        super().__init__(state, steps.backend.world)
        self.steps = steps
        self.data = data
        self.start = start
        self.identity = identity
        self.signals = signals
        self.time_limit = time_limit
        self.run = start.run
        self.folder = start.run.folder
        self.skip_steps = parse_steps(self.run.skip_steps)
        self.rollbacks = 0
        self._snapshot: Snapshot | None = None
        self._must_save_first = start.kind == "fork" or start.is_lengthened
        self._mark: _Mark | None = None
        self._signal = 0
        self._is_out_of_time = self._is_saving = self._save_is_due = self._interim_save_is_due = False
        self._first_step = self._saved_step = 0
        self._updates_saved = -1
        self._saved_at = self._interim_saved_at = time.monotonic()
        self._save_seconds = checkpoint_bytes(steps.backend.module) / USUAL_DISK_BYTES_PER_SECOND
        self._interim: Path | None = None
        """A checkpoint that came only because saving is cheap. The next replaces it, so it pushes out no other."""
        if start.checkpoint:
            self._start_from(start.checkpoint)
        else:
            self._must_save_first = steps.on_nonfinite == "rollback"  # A rollback needs somewhere to go.

    def restore(self) -> bool:
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            snapshot.restore(self.steps, self.data)
            self.state.unfinished_hooks = snapshot.unfinished_hooks
        return snapshot is not None

    def before_training(self) -> None:
        self._first_step = self._saved_step = self.state.progress.steps
        self._mark = None
        if self.time_limit:
            self.time_limit.is_near()  # The first wait begins.
        if self._must_save_first:  # Such as a fork, which must outlive its parent.
            self._must_save_first = False
            self.save()

    @contextmanager
    def guarding_epoch(self) -> Iterator[None]:
        try:
            with asked_at_stop_points(self._stop_if_asked):
                yield
            self._mark = None
            self._agree()
        except _StopNow:
            self._save_and_exit()
        except (NonFiniteError, NothingLearntError, Interrupted, LostRankError):
            raise
        except (Exception, SystemExit) as error:
            # A signal kills the loader's workers too. Other ranks would not be here to save with this one.
            if self.signals.received and self.world.size == 1 and self._can_undo() and not self._is_in_update():
                self._signal = self.signals.received
                self._save_and_exit()
            self._rescue(error)
            raise
        if self._must_exit() and not self.state.progress.finished:
            self._save_and_exit()
        if self._save_is_due or self.run.save_each_epoch or self.state.progress.finished:
            self.save()

    def before_step(self) -> None:
        random = random_state(self.steps.own_generators)
        state = self.state
        self._mark = _Mark(state.progress.steps, state.group, random, self.data.mark(random), self.steps.metrics.mark())

    def leaves_out(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.skip_steps)

    def make_room(self, error: Exception) -> bool:
        # Other ranks would be waiting in the backward pass, and can't be called back.
        may_repeat = memory.is_allocation_failure(error) and self.world.size == 1 and self._can_undo()
        return bool(may_repeat and self.start.make_room and self.start.make_room())

    def undo_step(self) -> None:
        assert self._mark is not None
        self.data.load_state_dict(self._mark.data_state())
        self._undo()
        self.steps.callbacks.failures.clear()
        memory.release(self.steps.backend.device)

    def after_step(self) -> None:
        self._agree()
        if self.run.save_steps and self.state.progress.steps % self.run.save_steps == 0:
            self._save_is_due = True
        if self.state.should_stop:
            return  # The run's last checkpoint is about to come.
        if self._must_exit():
            self._save_and_exit()
        if self._save_is_due or self._interim_save_is_due:
            self.save(is_interim=not self._save_is_due)

    def roll_back_or_raise(self, error: NonFiniteError) -> int:
        if self.steps.on_nonfinite != "rollback":
            raise error
        step = self.state.progress.steps
        # Trouble straight after a skipped stretch has a wider cause, before or after: skip twice as much again.
        width = max((last - first + 1 for first, last in self.skip_steps if last == step - 1), default=0)
        checkpoint = self.world.on_main(lambda: self._checkpoint_before(step - 2 * width))
        if checkpoint is None or self.rollbacks == MOST_ROLLBACKS:
            raise NonFiniteError(
                f"The loss or gradient is not finite at step {step}, and {self.rollbacks} rollbacks have not cured it. "
                "Fork an earlier checkpoint with a lower learning rate, or check the data."
            ) from error
        self.rollbacks += 1
        self._interim = None
        saved_step = self._go_to(Snapshot(checkpoint)).progress.steps
        first = max(step - 2 * width, saved_step + 1)
        last = step + width
        self.skip_steps.append([first, last])
        left_out = f"step {step}" if first == last else f"steps {first} to {last}"
        console.say(f"Step {step} is not finite. Rolling back to {checkpoint.name} and leaving out {left_out}.")
        return saved_step

    def save(self, *, is_interim: bool = False) -> Path:
        """Write the checkpoint of this step, and only then prune the old ones."""
        progress = self.state.progress
        checkpoint = self.folder.checkpoint(progress.steps)
        began = clock.now()
        self._is_saving = True
        data_state = self._mark.data_state() if self._mark and self._can_undo() else self.data.state_dict()
        unfinished = self.state.unfinished_hooks
        more = {
            "progress": asdict(progress),
            "stopped": self.state.should_stop,
            "unfinished": unfinished and asdict(unfinished),
            "skip_steps": self.skip_steps,
            "rollbacks": self.rollbacks,
        }

        def fill(temporary: Path) -> None:
            write_snapshot(self.steps, temporary, self.run, data_state, more)
            if self.world.is_main and self.run.describe_model:
                self.run.describe_model(temporary)

        facts = {
            "step": progress.steps,
            "position": self.data.position and data_state["position"],
            "examples": self.data.size,
            "fingerprints": dict(self.identity.fingerprints),
        }
        write_checkpoint(checkpoint, self.world, fill, facts)
        if self.world.is_main:
            self._prune(checkpoint, is_interim)
        self._save_seconds = clock.now() - began
        self._interim_saved_at = time.monotonic()
        if not is_interim:
            self._saved_at = self._interim_saved_at
        self._save_is_due = self._interim_save_is_due = self._is_saving = False
        self._saved_step = progress.steps
        if self.time_limit:
            self.time_limit.save_seconds = self._save_seconds
        return checkpoint

    def _prune(self, newest: Path, is_interim: bool) -> None:
        if self._interim and self._interim != newest:
            discard_folder(self._interim)
        checkpoints = list(self.folder.checkpoints().values())
        self._interim = newest if is_interim and len(checkpoints) > 1 else None
        # While every step is being skipped, the old checkpoints may be the only valid ones.
        updates = self.state.progress.steps - self.state.progress.skipped
        if self.run.keep_checkpoints and updates != self._updates_saved:
            kept = self.run.keep_checkpoints + bool(self._interim and self.run.keep_checkpoints > 1)
            for old in checkpoints[:-kept]:
                discard_folder(old)
        self._updates_saved = updates

    def _start_from(self, checkpoint: Path) -> None:
        is_fork = self.start.kind == "fork"
        snapshot = self._go_to(Snapshot(checkpoint, is_fork=is_fork))
        step = snapshot.progress.steps
        if is_fork and step >= (self.state.duration.total_steps or math.inf):
            raise InputError(f"{checkpoint} is already at the end of this run. Ask for more steps or epochs.")
        if not is_fork:
            self.skip_steps = snapshot.shared["skip_steps"]
            self.rollbacks = snapshot.shared["rollbacks"]
            has_more = self.identity.task == FIT and not self.state.duration.is_over(snapshot.progress)
            if (
                has_more
                and snapshot.progress.finished
                and not snapshot.shared.get("stopped", not self.start.is_lengthened)
            ):
                snapshot.progress.finished = False
            if self.start.is_lengthened and (unfinished := snapshot.unfinished_hooks):
                unfinished.finished = unfinished.should_stop
        console.say(f"{'Forking' if is_fork else 'Resuming'} from {checkpoint}, after step {step}.")

    def _go_to(self, snapshot: Snapshot) -> Snapshot:
        """Take the snapshot's progress now, so that callbacks know the step. `restore` loads the rest."""
        self._snapshot = snapshot
        self.state.progress = snapshot.progress
        return snapshot

    def _checkpoint_before(self, step: int) -> Path | None:
        """The newest checkpoint before `step`, or else the oldest. Later ones may hold the damage, and are renamed."""
        for number, later in list(self.folder.checkpoints().items())[1:]:
            if number >= step:
                set_aside(later, "abandoned")
        checkpoint, damaged = newest_valid_checkpoint(self.folder)
        set_aside_damaged(damaged)
        return checkpoint

    def _agree(self) -> None:
        """Share stop requests, signals and the clock, since each may be true on one rank only."""
        now, run = time.monotonic(), self.run
        is_overdue = 0 < run.save_minutes * 60 <= now - self._saved_at
        gap = max(self._save_seconds / SAVING_SHARE, SHORTEST_GAP_SECONDS)
        is_cheap = run.save_minutes > 0 and not run.save_steps and now - self._interim_saved_at >= gap
        is_late = self.time_limit is not None and self.time_limit.is_near()
        votes = self.world.gather((self.state.should_stop, self.signals.received, is_overdue, is_cheap, is_late))
        stops, signals, overdues, cheaps, lates = zip(*votes, strict=True)
        self.state.should_stop = any(stops)
        self._signal = max(signals)
        self._save_is_due |= any(overdues)
        self._interim_save_is_due = cheaps[0]
        self._is_out_of_time = any(lates)

    def _stop_if_asked(self, on_all_ranks: bool) -> None:
        if on_all_ranks or self.world.size == 1:
            self._agree()
            if self._must_exit():
                raise _StopNow

    def _must_exit(self) -> bool:
        # Each launch makes an update, so that a run ends even if its slots are shorter than an evaluation.
        return bool(self._signal) or (self._is_out_of_time and self.state.progress.steps > self._first_step)

    def _save_and_exit(self) -> NoReturn:
        self._go_back_to_good_state()
        cause = "by a signal" if self._signal else "at the time limit"
        saved = f"and saved {self.save()}" if self.state.progress.steps else "before the first update"
        console.say(f"Stopped {cause}, {saved}. The same command continues the run.")
        raise Interrupted(self._signal) if self._signal else OutOfTime()

    def _rescue(self, error: BaseException) -> None:
        """Save the last good state. If that fails too, the first error is still the one to show."""
        if self._is_saving or self.steps.is_stepping or (self._is_in_update() and self.world.size > 1):
            return
        if memory.is_allocation_failure(error):
            traceback.clear_frames(error.__traceback__)
        if self.world.size > 1 and not isinstance(error, OtherRankError) and is_first_to_tell():
            console.say(f"Rank {self.world.rank} failed, and waits for the others to save: {error}", every_rank=True)
        try:
            self._go_back_to_good_state()
            self.world.report(error)
            steps = set(self.world.gather(self.state.progress.steps))
            if len(steps) == 1 and steps != {self._saved_step}:
                console.say(f"Saved {self.save()} after an error. The same command continues the run.")
        except Exception as second:
            console.say(f"The run could not be saved after its error: {second}")

    def _can_undo(self) -> bool:
        is_same_step = self._mark is not None and self._mark.steps == self.state.progress.steps
        return is_same_step and not (self.steps.is_stepping or self.state.ending_epoch)

    def _is_in_update(self) -> bool:
        return self._mark is not None and self._can_undo() and self._mark.group is not self.state.group

    def _undo(self) -> None:
        """Take back all of the step but what the data iterator has read."""
        assert self._mark is not None
        steps = self.steps
        steps.last_micro_step = MicroStep()
        steps.backend.clear_gradients()
        if self._is_in_update() and "on_batch_begin" not in steps.callbacks.failures:
            steps.running_statistics.put_back()
        steps.metrics.go_back(self._mark.metrics)
        set_random_state(self._mark.random, steps.own_generators)

    def _go_back_to_good_state(self) -> None:
        if self._can_undo():
            self._undo()
            return
        self.state.unfinished_hooks = self._cut_off_hooks()
        if self.state.unfinished_hooks:
            self.state.progress.finished = False
        elif "on_epoch_begin" in self.steps.callbacks.failures:
            self.state.progress.in_epoch = False

    def _cut_off_hooks(self) -> UnfinishedHooks | None:
        """The hook that an error has cut off after an update, if any."""
        state, callbacks = self.state, self.steps.callbacks
        failures = callbacks.failures
        seen = {hook: failure.passed for hook, failure in failures.items()}
        if state.ending_epoch:
            logs, is_cut_short = state.ending_epoch
            seen.setdefault("on_epoch_end", list(callbacks.by_key()))
            finished = state.progress.finished
            return UnfinishedHooks("on_epoch_end", _storable(logs), seen, state.should_stop, finished, is_cut_short)
        if failure := failures.get("on_batch_end"):
            # This hook may read the batch and the output, which no checkpoint has, so the others get it now.
            with suppress(Exception), callbacks.leaving_out({"on_batch_end": [*failure.passed, failure.culprit]}):
                callbacks("on_batch_end", *failure.arguments)
        if failure := failure or failures.get("on_after_update") or failures.get("on_step_end"):
            return UnfinishedHooks("on_step_end", _storable(failure.arguments[-1]), seen, state.should_stop)
        return None


def _storable(logs: dict[str, Any]) -> dict[str, Any]:
    values = {name: value if isinstance(value, str) else as_number(value) for name, value in logs.items()}
    return {name: value for name, value in values.items() if value is not None}


def checkpoint_bytes(model: nn.Module) -> int:
    """At most: each weight, and two moments of each that is trained."""
    return sum(count_parameters([weight]) * (12 if weight.requires_grad else 4) for weight in model.parameters())


class TimeLimit:
    """Tells when a run must stop to be saved in time. It learns how long the wait between two questions can be."""

    def __init__(self, seconds: float, saved_bytes: int) -> None:
        self._asked_at: float | None = None
        self._longest_wait = 0.0
        self._deadline = clock.now() + seconds - min(MARGIN_SHARE * seconds, LARGEST_MARGIN_SECONDS)
        self.save_seconds = saved_bytes / SLOW_DISK_BYTES_PER_SECOND
        """A guess, until a save has been timed."""

    @classmethod
    def of_fit(cls, seconds: Any, model: nn.Module, *, has_run: bool) -> Self:
        if not has_run:
            raise InputError("time_limit needs a place to save the unfinished run. Give fit a run_dir too.")
        if not (isinstance(seconds, Real) and float(seconds) >= 0):
            raise InputError(f"time_limit is a number of seconds, such as 3600, not {seconds!r}.")
        return cls(float(seconds), checkpoint_bytes(model))

    def is_near(self) -> bool:
        now = clock.now()
        if self._asked_at is not None:
            self._longest_wait = max(self._longest_wait, now - self._asked_at)
        self._asked_at = now
        # A run that ends instead writes its models besides the checkpoint.
        return now + self._longest_wait + 2 * self.save_seconds >= self._deadline
