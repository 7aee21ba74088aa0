"""Measures how fast training goes."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from stoker.callbacks.base import Callback, Logs
from stoker.runtime.labels import IGNORED

SHORTEST_SECONDS = 1e-9


class RateMeter:
    """Adds up amounts, and the time that they took."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self.reset()
        self._mark = clock()

    @property
    def rate(self) -> float:
        return self.count / self.seconds

    def add(self, count: float) -> None:
        """`count` more were done since the last call."""
        now = self._clock()
        self.count += count
        self.seconds += max(now - self._mark, SHORTEST_SECONDS)
        self._mark = now

    def skip_pause(self) -> None:
        """Leave out the time since the last call."""
        self._mark = self._clock()

    def reset(self) -> None:
        self.count: float = 0.0
        self.seconds: float = 0.0


class Throughput(Callback):
    """Logs the targets trained on so far, and the speed since the last logged step, evaluations left out.

    A speed in tokens is of all that the model has read, prompts included and padding left out.
    """

    state_key = "Throughput"

    def __init__(self, unit: str, logging_steps: int) -> None:
        self.unit = unit
        self.logging_steps = logging_steps
        self.total = 0.0
        self._meter = RateMeter()

    def on_train_begin(self, logs: Logs) -> None:
        if self.trainer.run_log:
            self.trainer.run_log.routine |= {self.unit, f"{self.unit}_per_sec"}

    def on_epoch_begin(self, global_step: int, epoch: int, logs: Logs) -> None:
        self._meter.skip_pause()

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        group = self.trainer.accumulation_group
        self.total += group.targets
        if self.unit == "tokens":
            own = sum(_tokens_read(part.batch) or part.targets for part in group.parts if not part.is_dummy)
            self._meter.add(sum(self.trainer.world.gather(own)))
        else:
            self._meter.add(group.targets)
        logs[self.unit] = self.total
        logs[f"{self.unit}_per_sec"] = self._meter.rate
        if self.trainer.steps_done % self.logging_steps == 0:
            self._meter.reset()

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        self._meter.skip_pause()

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.total = state["total"]
        self._meter.skip_pause()


def _tokens_read(batch: Any) -> int | None:
    if not (isinstance(batch, Mapping) and "input_ids" in batch):
        return None
    if (mask := batch.get("attention_mask")) is not None:
        return int(mask.count_nonzero())
    labels = batch.get("shift_labels", batch.get("labels"))
    if labels is None:
        return int(batch["input_ids"].numel())
    # Without a mask, rows are padded at their end, and what follows the last target is padding.
    return int((labels != IGNORED).flip(-1).cumsum(-1).count_nonzero())
