"""Writes best/ and model_epochN/, and stops a run that has run out of patience."""

import math
from collections.abc import Mapping
from typing import Any

from stoker.callbacks.base import Callback, Logs
from stoker.jobs.runner.job import Job
from stoker.run.run import Run
from stoker.runtime import console


class KeepModels(Callback):
    inherited_by_forks = False

    def __init__(self, job: Job, run: Run) -> None:
        self.job, self.run = job, run
        self.best: tuple[float, float] | None = None
        self.evaluations_since_best = 0

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        score = logs[f"val_{self.job.watched}"] * (-1 if self.job.higher_is_better else 1)
        has_improved = math.isfinite(score) and (self.best is None or score < self.best[0])
        # Accuracy on little data soon stops rising; among equals, the lower loss is the better model.
        rank = (score, logs.get("val_loss", 0.0))
        if has_improved or (self.best is not None and rank < self.best):
            self.best = rank
            self._save("best")
            if self.trainer.run_log:
                self.trainer.run_log.note_evaluation("best_evaluation", step, logs)
        self.evaluations_since_best = 0 if has_improved else self.evaluations_since_best + 1
        if self.evaluations_since_best == self.job.settings.patience:
            console.say(f"Stopping early: {self.evaluations_since_best} evaluations have not beaten the best.")
            self.trainer.stop_training = True

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        trainer = self.trainer
        may_be_cut = trainer.progress.finished and (trainer.stop_training or self.job.settings.max_steps != -1)
        if self.run.save_each_epoch and (not may_be_cut or trainer.progress.steps_in_epoch == trainer.steps_per_epoch):
            self._save(f"model_epoch{epoch + 1}")
        if self.trainer.progress.finished and self.best is None:
            self._save("best")  # Without a score to go by, the last model is the best.

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "evaluations_since_best": self.evaluations_since_best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best, self.evaluations_since_best = state["best"], state["evaluations_since_best"]

    def _save(self, name: str) -> None:
        with self.job.published_weights():
            weights = self.trainer.backend.full_state_dict()
            self.trainer.world.on_main(lambda: self.run.save_model(name, weights))
