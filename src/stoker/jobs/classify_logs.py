"""What only `stoker classify` writes into its run folder."""

import json
from pathlib import Path

from stoker.callbacks.base import Callback, Logs
from stoker.data.images.examples import EvaluationExamples
from stoker.jobs.classify_scores import Scores, score_images
from stoker.run.writers import TensorboardWriter
from stoker.runtime.device import to_device
from stoker.runtime.files import atomic_file, without_nan
from stoker.runtime.modes import evaluating
from stoker.runtime.randomness import forked_random
from stoker.trainer import Trainer

CLASSIFICATION_FILE, CLASSIFICATION_FORMAT = "classification.json", 1


def validate(examples: EvaluationExamples, batch_size: int, run_folder: Path, trainer: Trainer) -> dict[str, float]:
    """Score the validation images on all ranks, and keep the details for the report."""
    backend, world, scores = trainer.backend, trainer.world, Scores()
    model = backend.inference_module()
    with evaluating(trainer.module), forked_random(), backend.autocast():
        own = score_images(lambda x: model(to_device(x, backend.device)), examples, batch_size, world.rank, world.size)
    for part in world.gather(own):
        scores.add(part)

    def write_details() -> None:
        details = {"format_version": CLASSIFICATION_FORMAT, "step": trainer.steps_done}
        with atomic_file(run_folder / CLASSIFICATION_FILE) as draft:
            draft.write_text(json.dumps(without_nan(details | scores.details(examples.images, thumbnails=True))))

    world.on_main(write_details)
    return scores.means(len(examples.images.classes))


class EpochCurves(Callback):
    """Writes `loss` and `lr` against thousandths of an epoch, so that curves line up across batch sizes."""

    def __init__(self, run_folder: Path, logging_steps: int) -> None:
        # TensorBoard follows one growing file in each folder.
        self.writer = TensorboardWriter(run_folder / "logs" / "by_epoch", series="epochs")
        self.logging_steps = logging_steps

    def on_train_begin(self, logs: Logs) -> None:
        self.on_rollback(self.trainer.steps_done)

    def on_rollback(self, step: int) -> None:
        if self.trainer.world.is_main:
            self.writer.rewind(self._place(step))

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        step = self.trainer.steps_done
        is_new_place = self._place(step) > self._place(step - self.logging_steps)
        is_due = (step % self.logging_steps == 0 and is_new_place) or step == self.trainer.total_steps
        if is_due and self.trainer.world.is_main:
            self.writer.write_events([(tag, logs[tag], self._place(step)) for tag in ("loss", "lr") if tag in logs])
            self.writer.flush()

    def on_train_end(self, logs: Logs) -> None:
        self.writer.close()

    def on_train_abort(self, error: BaseException) -> None:
        self.writer.close()

    def _place(self, step: int) -> int:
        return 1000 * step // (self.trainer.steps_per_epoch or 1)
