"""What a training job tells the person who is waiting for it."""

import time
from collections.abc import Mapping
from typing import Any

from stoker.callbacks.base import Callback, Logs
from stoker.jobs.options import flag_of
from stoker.jobs.runner.plan import Plan
from stoker.jobs.settings import TrainingSettings
from stoker.runtime import console
from stoker.runtime.weights import count_parameters
from stoker.trainer import Trainer

REDRAW_SECONDS = 0.1
LONGEST_SILENCE_SECONDS = 30.0
_WORTH_TELLING = (
    *("architecture", "n_layer", "n_head", "n_embd", "block_size", "model", "input_size", "batch_size"),
    *("optimizer", "learning_rate", "scheduler", "warmup_steps"),
)


def announce(plan: Plan, trainer: Trainer, typed: TrainingSettings) -> None:
    """Say what is about to be trained, and what was picked for the user."""
    settings, values = plan.settings, plan.settings.values()
    parameters = count_parameters(trainer.module.parameters())
    ranks = f"{trainer.world.size} ranks of " * (trainer.world.size > 1)
    console.say(f"Data: {plan.job.description}.")
    if values.get("pretrained_model") or values.get("model_config"):
        values |= dict.fromkeys(_WORTH_TELLING[:4])  # Its shape was not ours to pick.
    if picked := [name for name in _WORTH_TELLING if values.get(name) is not None and name not in typed.given]:
        console.say("Picked: " + " ".join(f"{flag_of(name)} {values[name]}" for name in picked))
    console.say(
        f"Training {parameters:,} parameters for {plan.total_steps:,} updates of {settings.global_batch_size} "
        f"examples, on {ranks}{settings.device} in {settings.precision}."
    )


class Throughput(Callback):
    """Logs the targets trained on so far, and their rate since the last logged step, evaluations left out."""

    def __init__(self, unit: str, logging_steps: int) -> None:
        self.unit, self.logging_steps = unit, logging_steps
        self.total = self.recent = self.recent_seconds = 0.0
        self._mark = time.perf_counter()

    def on_train_begin(self, logs: Logs) -> None:
        if self.trainer.run_log:
            self.trainer.run_log.routine |= {self.unit, f"{self.unit}_per_sec"}
        self._mark = time.perf_counter()

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        now, targets = time.perf_counter(), self.trainer.window.targets
        self.total += targets
        self.recent += targets
        self.recent_seconds += now - self._mark
        self._mark = now
        logs[self.unit], logs[f"{self.unit}_per_sec"] = self.total, self.recent / self.recent_seconds
        if self.trainer.steps_done % self.logging_steps == 0:
            self.recent = self.recent_seconds = 0.0

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        self._mark = time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.total, self._mark = state["total"], time.perf_counter()


class Narrator(Callback):
    """A live bar in a terminal, and a lasting line for each tenth of the run; in a pipe, just the lines."""

    def __init__(self, unit: str, logging_steps: int) -> None:
        self.unit, self.logging_steps = unit, logging_steps

    def on_train_begin(self, logs: Logs) -> None:
        self._first_step, self._is_live = self.trainer.steps_done, console.is_live()
        self._started = self._drawn = self._said = time.monotonic()

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        step, total, now = self.trainer.steps_done, self.trainer.total_steps or 1, time.monotonic()
        is_milestone = step == self._first_step + 1 or step * 10 // total > (step - 1) * 10 // total
        is_overdue = step % self.logging_steps == 0 and now - self._said > LONGEST_SILENCE_SECONDS
        if is_milestone or (is_overdue and not self._is_live):
            self._said = now
            console.say(self._line(logs, now))
        if self._is_live and now - self._drawn > REDRAW_SECONDS:
            self._drawn = now
            console.status(f"{console.bar(step / total, 10)} {self._line(logs, now)}")

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        scores = (f"{name[4:].replace('_', ' ')} {value:.4f}" for name, value in logs.items() if name[:4] == "val_")
        console.say(f"Evaluation after step {step}: {', '.join(scores)}")

    def on_train_end(self, logs: Logs) -> None:
        console.status("")

    def on_train_abort(self, error: BaseException) -> None:
        console.status("")

    def _line(self, logs: Logs, now: float) -> str:
        step, total = self.trainer.steps_done, self.trainer.total_steps or 1
        left = (now - self._started) / max(step - self._first_step, 1) * (total - step)
        rate = logs[f"{self.unit}_per_sec"]
        return (
            f"step {step:>{len(str(total))}}/{total}  loss {logs['loss']:.4f}  lr {logs['lr']:.1e}  "
            f"{rate:,.0f} {self.unit}/s  {console.duration(left)} left"
        )
