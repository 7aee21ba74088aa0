"""Says when a run has diverged, ended worse than it began or overfitted, and the likely cause."""

from statistics import median
from typing import Any

from stoker.callbacks.base import Callback, Logs
from stoker.callbacks.spikes import SpikeDetector, Spikes
from stoker.run.writers import JsonlWriter
from stoker.runner.plan import Plan
from stoker.runtime import console
from stoker.runtime.errors import NonFiniteError
from stoker.runtime.run_folder import METRICS

FEWEST_UPDATES = 10
"""Fewer training losses than this say nothing."""
SMOOTHED_ROWS = 5
WORSE_SHARE = 0.03
"""How much worse a validation score must be to count."""


class Verdict(Callback):
    """Adds "verdict" to the summary. It judges from what is logged anyway, and so has no state."""

    def __init__(self, plan: Plan, spikes: Spikes) -> None:
        self.job = plan.job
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
            console.warn(message[0].lower() + message[1:])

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
        margin = max(0.1 * seen.start, 2 * seen.noise) * (2 if self.job.starts_trained else 1)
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
        watched = self.job.watched
        if not (best and last):
            return None
        if first and self._is_worse(best, first):
            figures = f"validation {watched} was {first[watched]:.4g} before training, and at best {best[watched]:.4g}"
            seen = self.spikes.detector
            fewer = "Training went well, so the likely cause is overfitting: give more data, or fewer epochs."
            cause = fewer if seen.count >= FEWEST_UPDATES and seen.level < 0.7 * seen.start else self._cause()
            return "worse", f"The run ended worse than it began: {figures}. {cause}"
        if self._is_worse(last, best):
            return "overfit", (
                f"The run overfitted: validation {watched} was {best[watched]:.4g} at step {best['step']:,}, where "
                f"best/ was taken, and {last[watched]:.4g} at the end. Use best/; more data would let it train longer."
            )
        return None

    def _is_worse(self, scores: dict[str, float], other: dict[str, float]) -> bool:
        watched = self.job.watched
        if watched not in scores or watched not in other:
            return False
        loss = other[watched] - scores[watched] if self.job.higher_is_better else scores[watched] - other[watched]
        # On little data a share of right answers moves by chance, so the loss must agree.
        return loss > WORSE_SHARE * abs(other[watched]) and scores.get("loss", 1) > other.get("loss", 0)

    def _cause(self) -> str:
        settings = self.settings
        rate = settings.learning_rate
        advice = [f"--lr {rate / 10:.2g}"]
        if not settings.max_grad_norm:
            advice.append("--max-grad-norm 1")
        if settings.precision == "fp16":
            advice.append("--precision bf16")
        return f"The likely cause is too high a learning rate, {rate:g}: try {' with '.join(advice)}."
