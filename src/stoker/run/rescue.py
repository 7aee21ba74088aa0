"""Brings a loop that an error has stopped back to a state that a checkpoint can hold, and goes on from there later."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from stoker.engine.loop import Loop
from stoker.engine.state import Position
from stoker.engine.update import MicroStep
from stoker.engine.window import Window
from stoker.run.writers.base import as_number
from stoker.runtime.randomness import RandomState, random_state, set_random_state


@dataclass(slots=True)
class Mark:
    """What a step changes before it changes the weights, as it was when the step began."""

    steps: int
    window: Window
    """The one before. Once there is another, the update has begun, and has kept the running statistics."""
    random: RandomState
    feed_state: Callable[[], dict[str, Any]]
    metrics: list[Any]

    @classmethod
    def of(cls, loop: Loop) -> Self:
        state = loop.state
        random = random_state()
        return cls(state.progress.steps, state.window, random, loop.feed.mark(random), loop.steps.metrics.mark())

    def can_undo(self, loop: Loop) -> bool:
        return self.steps == loop.state.progress.steps and not loop.steps.is_stepping

    def undo(self, loop: Loop) -> None:
        """Take back all of the step but what the feed has read."""
        loop.steps.last_micro_step = MicroStep()
        loop.steps.backend.clear_gradients()
        if loop.state.window is not self.window and "on_batch_begin" not in loop.callbacks.failures:
            loop.statistics.put_back()
        loop.steps.metrics.go_back(self.metrics)
        set_random_state(self.random)


@dataclass
class Unfinished:
    """The end of a step or an epoch, which only some callbacks have seen. Checkpoints hold these fields by name."""

    hook: str
    logs: dict[str, Any]
    seen: dict[str, list[str]]
    """For that hook and those that it called, the callbacks that got through."""
    should_stop: bool
    finished: bool = False
    is_cut_short: bool = False

    def finish(self, loop: Loop) -> dict[str, Any]:
        """Call the other callbacks, and return the logs."""
        progress = loop.state.progress
        loop.state.position = Position(progress.steps - 1, max(progress.steps_in_epoch - 1, 0), progress.epoch)
        loop.state.should_stop = self.should_stop
        with loop.callbacks.leaving_out(self.seen):
            if self.hook == "on_step_end":
                loop.callbacks("on_step_end", progress.steps, self.logs)
            else:
                progress.finished = self.finished
                loop.end_epoch(self.logs, self.is_cut_short)
        return self.logs


def what_is_left(loop: Loop, ending_epoch: tuple[dict[str, Any], bool] | None) -> Unfinished | None:
    """The hook that an error has cut off after an update, if any."""
    callbacks = loop.callbacks
    failures = callbacks.failures
    seen = {hook: failure.passed for hook, failure in failures.items()}
    if ending_epoch:
        logs, is_cut_short = ending_epoch
        seen.setdefault("on_epoch_end", list(callbacks.by_key()))
        finished = loop.state.progress.finished
        return Unfinished("on_epoch_end", _storable(logs), seen, loop.state.should_stop, finished, is_cut_short)
    if failure := failures.get("on_batch_end"):
        # This hook may read the batch and the output, which no checkpoint has, so the others get it now.
        with suppress(Exception), callbacks.leaving_out({"on_batch_end": [*failure.passed, failure.culprit]}):
            callbacks("on_batch_end", *failure.arguments)
    if failure := failure or failures.get("on_step_end"):
        return Unfinished("on_step_end", _storable(failure.arguments[-1]), seen, loop.state.should_stop)
    return None


def _storable(logs: dict[str, Any]) -> dict[str, Any]:
    values = {name: value if isinstance(value, str) else as_number(value) for name, value in logs.items()}
    return {name: value for name, value in values.items() if value is not None}
