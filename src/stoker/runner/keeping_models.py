"""Writes best/ and model_epochN/, and stops a run that has run out of patience."""

import math
from collections.abc import Mapping
from typing import Any

from stoker.callbacks.base import Callback, Logs
from stoker.callbacks.best import BestScore
from stoker.run.run import Run
from stoker.runner.task import Job
from stoker.runtime import console


class KeepModels(Callback):
    state_key = "KeepModels"
    inherited_by_forks = False

    def __init__(self, job: Job, run: Run) -> None:
        self.job = job
        self.run = run
        self.score = BestScore("min")  # Checkpoints hold the negative of a score that should rise.
        self.loss_at_best = math.inf

    @property
    def has_best(self) -> bool:
        return math.isfinite(self.score.best)

    def on_epoch_begin(self, global_step: int, epoch: int, logs: Logs) -> None:
        if self.job.start_may_be_best and self.job.evaluate and not self.trainer.steps_done:
            scores = self.trainer.run_log.summary["first_evaluation"]
            self.on_evaluation_end(0, {f"val_{name}": value for name, value in scores.items() if name != "step"})

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        score = logs[f"val_{self.job.watched}"] * (-1 if self.job.higher_is_better else 1)
        loss = logs.get("val_loss", 0.0)
        # Accuracy on little data soon stops rising; among equals, the lower loss is the better model.
        wins_tie = self.has_best and score == self.score.best and loss < self.loss_at_best
        if score < self.score.best or wins_tie:
            self._save("best")  # First, so that after a failed write the score does not count as kept.
            self.loss_at_best = loss
            if self.job.describe_best:
                self.trainer.world.on_main(self.job.describe_best)
            if self.trainer.run_log:
                self.trainer.run_log.note_evaluation("best_evaluation", step, logs)
        self.score.update(score)
        if self.score.wait == self.job.settings.patience:
            console.say(f"Stopping early: {self.score.wait} evaluations have not beaten the best.")
            self.trainer.stop_training = True

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        trainer = self.trainer
        settings = self.job.settings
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
        with self.job.published_weights():
            weights = self.trainer.backend.full_state_dict()
            self.trainer.world.on_main(lambda: self.run.save_model(name, weights))
