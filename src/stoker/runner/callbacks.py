"""The callbacks that every task gets: they score the start, keep the best model, and say what went wrong."""

import math
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

from stoker.callbacks.averaging import averaged_weights
from stoker.callbacks.base import Callback, Logs
from stoker.callbacks.best import BestScore
from stoker.callbacks.spikes import SpikeDetector, Spikes
from stoker.run.run import Run
from stoker.run.writers import JsonlWriter
from stoker.runner.plan import Plan
from stoker.runner.result import CLOSING
from stoker.runner.task import Task
from stoker.runtime import clock, console
from stoker.runtime.errors import NonFiniteError
from stoker.runtime.randomness import forked_random
from stoker.runtime.run_folder import METRICS
from stoker.runtime.signals import stoppable

FEWEST_UPDATES = 10
"""Fewer training losses than this say nothing."""
SMOOTHED_ROWS = 5
WORSE_SHARE = 0.03
"""How much worse a validation score must be to count."""


class KeepNotes(Callback):
    """Puts what the task says of its data into summary.json."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes

    def on_train_begin(self, logs: Logs) -> None:
        self.trainer.run_log.summary["data"] = self._notes


class FirstEvaluation(Callback):
    """Scores the weights that a run starts from.

    The scores are only logged. No callback sees them, so they neither become best/ nor try anyone's patience.
    """

    def __init__(self, evaluate: Callable[[], Mapping[str, float]]) -> None:
        self.evaluate = evaluate
        self.seconds: float | None = None

    def on_epoch_begin(self, global_step: int, epoch: int, logs: Logs) -> None:
        if self.trainer.steps_done:
            return
        start = clock.now()
        with forked_random(), stoppable():
            scores = dict(self.evaluate())
        self.seconds = clock.now() - start
        self.trainer.run_log.note_first_evaluation(scores)
        console.say(f"Evaluation before training: {console.scores(scores)}")


class SaveModels(Callback):
    """Writes best/ and model_epochN/, and stops a run that has run out of patience."""

    state_key = "KeepModels"
    inherited_by_forks = False

    def __init__(self, task: Task[Any], run: Run) -> None:
        self.task = task
        self.run = run
        self.score = BestScore("min")  # Checkpoints hold the negative of a score that should rise.
        self.loss_at_best = math.inf

    @property
    def has_best(self) -> bool:
        return math.isfinite(self.score.best)

    def on_train_end(self, logs: Logs) -> None:
        if self.task.validation_size:
            self.trainer.run_log.summary[CLOSING] = None  # Still to come, even if a kill comes first.

    def on_epoch_begin(self, global_step: int, epoch: int, logs: Logs) -> None:
        if self.task.initial_weights == "fitted" and self.task.validation_size and not self.trainer.steps_done:
            scores = self.trainer.run_log.summary["first_evaluation"]
            self.on_evaluation_end(
                0, {f"val_{name}": value for name, value in console.numbers_in(scores).items() if name != "step"}
            )

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        score = logs[f"val_{self.task.monitored.name}"] * (-1 if self.task.monitored.mode == "max" else 1)
        if not self.task.may_be_best():
            score = math.inf
        loss = logs.get("val_loss", 0.0)
        # Accuracy on little data soon stops rising; among equals, the lower loss is the better model.
        is_tie = self.has_best and score == self.score.best
        wins_tie = is_tie and (self.task.monitored.later_wins_ties or loss < self.loss_at_best)
        if score < self.score.best or wins_tie:
            self._save("best")  # First, so that after a failed write the score does not count as kept.
            self.loss_at_best = loss
            self.trainer.world.on_main(self.task.on_new_best)
            if self.trainer.run_log:
                self.trainer.run_log.note_evaluation("best_evaluation", step, logs)
        self.score.update(score)
        if self.score.wait == self.task.settings.patience:
            console.say(f"Stopping early: the best has stood for {console.counted(self.score.wait, 'evaluation')}.")
            self.trainer.stop_training = True

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        trainer = self.trainer
        settings = self.task.settings
        goes_by_steps = settings.max_steps != -1 or settings.time_budget or settings.plan_changes
        may_be_cut = trainer.progress.finished and (trainer.stop_training or goes_by_steps)
        if self.run.save_each_epoch and (not may_be_cut or trainer.progress.steps_in_epoch == trainer.steps_per_epoch):
            self._save(f"model_epoch{epoch + 1}")
        if trainer.progress.finished and not self.has_best:
            self._save("best")  # Without a score to go by, the last model is the best.

    def state_dict(self) -> dict[str, Any]:
        best = (self.score.best, self.loss_at_best) if self.has_best else None
        return {"best": best, "evaluations_since_best": self.score.wait}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.score.best, self.loss_at_best = state["best"] or (math.inf, math.inf)
        self.score.wait = state["evaluations_since_best"]

    def _save(self, name: str) -> None:
        with averaged_weights(self.trainer):
            weights = self.trainer.backend.full_state_dict()
            self.trainer.world.on_main(lambda: self.run.save_model(name, weights))


class Diagnosis(Callback):
    """Says when a run has diverged, ended worse than it began or overfitted, and the likely cause.

    It judges from what is logged anyway, and so has no state. The summary keeps the finding as "verdict".
    """

    def __init__(self, plan: Plan, spikes: Spikes) -> None:
        self.task = plan.task
        self.settings = plan.settings
        self.spikes = spikes

    def on_train_end(self, logs: Logs) -> None:
        if not self.trainer.world.is_main:
            return
        run_log = self.trainer.run_log
        log = JsonlWriter(run_log.run.folder.path / METRICS)
        losses = [loss for _, row in log.rows_from(1) if (loss := row.get("train/loss")) is not None]
        log.close()
        if found := self._of_training(self.spikes.detector, losses) or self._of_validation(run_log.summary):
            kind, message = found
            run_log.summary["verdict"] = {"kind": kind, "message": message}

    def on_train_abort(self, error: BaseException) -> None:
        if isinstance(error, NonFiniteError):
            message = f"The run diverged: step {self.trainer.steps_done:,} was not finite. {self._cause()}"
            self.trainer.run_log.summary["verdict"] = {"kind": "diverged", "message": message}

    def _of_training(self, seen: SpikeDetector, losses: list[float]) -> tuple[str, str] | None:
        skipped = self.trainer.run_log.run.folder.events()
        failed = {event["step"] for event in skipped if str(event.get("reason")).startswith("non-finite")}
        if {self.trainer.steps_done - 1, self.trainer.steps_done} <= failed:
            return "diverged", f"The run diverged: its last steps were not finite. {self._cause()}"
        if seen.count < FEWEST_UPDATES:
            return None
        # A new model's first loss is that of guessing, and hardly varies. A trained one's is as noisy as any.
        margin = max(0.1 * seen.start, 2 * seen.noise) * (1 if self.task.initial_weights == "random" else 2)
        if seen.level > seen.start + margin:
            figures = f"its training loss went from {seen.start:.3g} to {seen.level:.3g}"
            return "worse", f"The run ended worse than it began: {figures}. {self._cause()}"
        smoothed = [median(losses[end - SMOOTHED_ROWS : end]) for end in range(SMOOTHED_ROWS, len(losses) + 1)]
        lowest = min(smoothed, default=seen.level)
        if seen.level - lowest > max(0.25 * lowest, 0.5 * (seen.start - lowest), 3 * seen.noise):
            figures = f"its training loss fell to {lowest:.3g}, and ended at {seen.level:.3g}"
            return "diverged", f"The run diverged: {figures}. {self._cause()}"
        return None

    def _of_validation(self, summary: dict[str, Any]) -> tuple[str, str] | None:
        first, best, last = (summary.get(f"{which}_evaluation") for which in ("first", "best", "last"))
        metric = self.task.monitored.name
        if not (best and last):
            return None
        if self.task.initial_weights == "fitted" and not best["step"]:  # Tuning was only tried, as the task says.
            return None
        if first and self._is_worse(best, first):
            figures = f"validation {metric} was {first[metric]:.4g} before training, and at best {best[metric]:.4g}"
            seen = self.spikes.detector
            fewer = "Training went well, so the likely cause is overfitting: give more data, or fewer epochs."
            cause = fewer if seen.count >= FEWEST_UPDATES and seen.level < 0.7 * seen.start else self._cause()
            return "worse", f"The run ended worse than it began: {figures}. {cause}"
        if self._is_worse(last, best):
            return "overfit", (
                f"The run overfitted: validation {metric} was {best[metric]:.4g} at step {best['step']:,}, where "
                f"best/ was taken, and {last[metric]:.4g} at the end. Use best/; more data would let it train longer."
            )
        return None

    def _is_worse(self, scores: dict[str, float], other: dict[str, float]) -> bool:
        metric = self.task.monitored.name
        if metric not in scores or metric not in other:
            return False
        loss = other[metric] - scores[metric] if self.task.monitored.mode == "max" else scores[metric] - other[metric]
        if "loss" not in self.task.figures:  # With no loss to confirm it, a fall must be beyond chance.
            first = self.trainer.run_log.summary.get("first_evaluation", {})
            low, high = first.get("intervals", {}).get(metric, (0, 0))
            return loss > max(WORSE_SHARE * abs(other[metric]), (high - low) / 2)
        # On little data a share of right answers moves by chance, so the loss must agree.
        return loss > WORSE_SHARE * abs(other[metric]) and scores.get("loss", 1) > other.get("loss", 0)

    def _cause(self) -> str:
        settings = self.settings
        advice = [f"--lr {settings.learning_rate / 10:.2g}"]
        if not settings.max_grad_norm:
            advice.append("--max-grad-norm 1")
        if settings.precision == "fp16":
            advice.append("--precision bf16")
        return f"The likely cause is too high a learning rate, {settings.learning_rate:g}: try {' with '.join(advice)}."
