"""Scores the validation data during a fit."""

from collections.abc import Callable, Mapping

from stoker.callbacks.averaging import averaged_weights
from stoker.callbacks.base import Callback, Logs, StoredAttributes, TrainerView
from stoker.runtime.signals import stoppable


class Validation(Callback, StoredAttributes):
    """Puts what `evaluate` returns into the logs with the prefix "val_". A run always ends with an evaluation."""

    state_key = "Validation"
    _stored = ("step", "results")
    inherited_by_forks = False

    def __init__(
        self, evaluate: Callable[[], Mapping[str, float]], *, every_steps: int = 0, each_epoch: bool = True
    ) -> None:
        self.evaluate = evaluate
        self.every_steps = every_steps
        self.each_epoch = each_epoch
        self.step = -1
        self.results: dict[str, float] = {}

    def on_step_end(self, step: int, logs: Logs) -> None:
        if self.every_steps and step % self.every_steps == 0:
            self._add_to(logs)

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        if self.each_epoch or self.trainer.progress.finished:
            self._add_to(logs)

    def _add_to(self, logs: Logs) -> None:
        is_new = self.step != self.trainer.steps_done
        if is_new:
            with stoppable(), averaged_weights(self.trainer):
                self.results = {f"val_{name}": value for name, value in self.evaluate().items()}
        logs.update(self.results)
        if is_new:
            self.trainer.callbacks("on_evaluation_end", self.trainer.steps_done, logs)
            self.step = self.trainer.steps_done  # Only now, so that a run that fails before this evaluates again.


def is_validated_by_steps(trainer: TrainerView, name: str | None) -> bool:
    """Whether `name` is a score of a validation every so many updates. Its watchers then act on each one."""
    if not (name and name.startswith("val_")):
        return False
    validations = (each for each in trainer.callbacks if isinstance(each, Validation) and each.every_steps)
    return any(name in each.results or not each.results for each in validations)


def validated_names(trainer: TrainerView) -> set[str]:
    return {name for each in trainer.callbacks if isinstance(each, Validation) for name in each.results}
