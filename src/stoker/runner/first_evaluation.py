"""Scores the weights that a run starts from, so that what training adds can be seen."""

from collections.abc import Callable, Mapping

from stoker.callbacks.base import Callback, Logs
from stoker.runtime import clock, console
from stoker.runtime.randomness import forked_random
from stoker.runtime.signals import stoppable


class FirstEvaluation(Callback):
    """The scores are only logged. No callback sees them, so they neither become best/ nor try anyone's patience."""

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
