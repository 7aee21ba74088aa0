"""Builds the job: labelled images, their augmentation, and a classifier for them."""

import hashlib
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from stoker.callbacks.averaging import WeightAveraging
from stoker.callbacks.base import Callback, Logs
from stoker.data.images.augmentation import Augmentation
from stoker.data.images.dataset import ImageSet, load_training_sets, training_classes
from stoker.data.images.examples import EvaluationExamples, TrainingExamples
from stoker.data.images.layout import open_labelled_images, some_of, typical_edge
from stoker.data.loader import Draw, SeekableLoader
from stoker.jobs.classify import ClassifySettings
from stoker.jobs.classify.evaluation import validate
from stoker.jobs.classify.model import build_classifier, with_recipe
from stoker.jobs.classify.scores import accuracy, cross_entropy
from stoker.jobs.runner.job import Example, Job, Workspace
from stoker.models.vision.classifier import Classifier
from stoker.models.vision.convnet import ConvNet
from stoker.run.writers import TensorboardWriter
from stoker.runtime import console
from stoker.runtime.randomness import forked_random

_STEM_PIXELS = 500 * 32 * 32  # Enough to estimate how the pixels of a patch vary together.
_FEW_PER_CLASS = 200


def build(settings: ClassifySettings, workspace: Workspace) -> Job:
    classifier, images, held_out = _load(settings, workspace)
    settings = with_recipe(settings, classifier, len(images), workspace.ranks)
    preprocessing = classifier.preprocessing
    run_folder = Path(settings.output_dir).expanduser()
    augmentation = Augmentation(settings.crop, settings.flip, settings.mixup, settings.cutmix, settings.smoothing)
    examples = TrainingExamples(
        images.with_random_labels(settings.random_labels, settings.seed), preprocessing, augmentation
    )
    averaging = WeightAveraging(settings.ema_decay) if settings.ema else None
    curves = EpochCurves(run_folder, settings.logging_steps) if "tensorboard" in settings.log_to else None
    callbacks: list[Callback] = [callback for callback in (averaging, curves) if callback]
    batch_size = settings.eval_batch_size or settings.batch_size
    score = partial(validate, EvaluationExamples(held_out, preprocessing), batch_size, run_folder) if held_out else None
    return Job(
        settings=settings,
        build_model=lambda: classifier.model.train(),
        describe_model=lambda model, folder: classifier.describe(folder),
        loader=SeekableLoader(examples, settings.batch_size, shuffle=True),
        fingerprints=_fingerprints(images, held_out),
        show=partial(_show, examples.images),
        description=(
            f"{len(images):,} training and {len(held_out or ()):,} validation images "
            f"in {len(images.classes):,} classes ({some_of(images.classes)})"
        ),
        announced=("n_layer", "n_head", "n_embd", "model", "input_size"),
        starts_trained=bool(classifier.loaded),
        attention_heads=settings.n_head,
        loss=cross_entropy,
        count="examples",
        metrics=None if augmentation.mixes else {"acc1": accuracy},  # A mixed image has no one right answer.
        lr_scale=classifier.rate_scale(settings.layer_decay),
        callbacks=callbacks,
        unit="images",
        evaluate=score,
        validation_examples=len(held_out or ()),
        watched="acc1",
        higher_is_better=True,
        published_weights=averaging.applied if averaging else nullcontext,
    )


class EpochCurves(Callback):
    """Writes `loss` and `lr` against thousandths of an epoch, so that curves line up across batch sizes."""

    def __init__(self, run_folder: Path, logging_steps: int) -> None:
        self.folder = run_folder / "logs" / "by_epoch"  # TensorBoard follows one growing file in each folder.
        self.logging_steps = logging_steps

    def on_train_begin(self, logs: Logs) -> None:
        writer = TensorboardWriter(self.folder, series="epochs")
        self.writer = self.trainer.fit_recorder.add(writer, position=self._place, in_run_folder=True)

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        step = self.trainer.steps_done
        is_new_place = self._place(step) > self._place(step - self.logging_steps)
        is_due = (step % self.logging_steps == 0 and is_new_place) or step == self.trainer.total_steps
        if is_due:
            self.writer.write_events([(tag, logs[tag], self._place(step)) for tag in ("loss", "lr") if tag in logs])

    def _place(self, step: int) -> int:
        return 1000 * step // (self.trainer.steps_per_epoch or 1)


def _load(settings: ClassifySettings, workspace: Workspace) -> tuple[Classifier, ImageSet, ImageSet | None]:
    """The model comes first, since it decides the size at which the images are cached."""
    with open_labelled_images(Path(settings.data_path).expanduser(), settings.encoding) as files:
        with forked_random(settings.seed):
            classifier = build_classifier(settings, training_classes(files), typical_edge(files))
        images, held_out = load_training_sets(
            files,
            classifier.preprocessing,
            workspace.data / "images",
            val_fraction=settings.val_fraction,
            skip_bad_files=settings.skip_bad_files,
        )
    if settings.freeze_backbone:
        classifier.freeze_backbone()
    if isinstance(classifier.model, ConvNet) and not classifier.loaded:
        classifier.model.fit_stem(_sample(EvaluationExamples(images, classifier.preprocessing)))
        if len(images) < _FEW_PER_CLASS * len(images.classes) and not settings.is_given("model"):
            console.say("With so few images a pretrained model does far better: try --model facebook/dinov2-small.")
    return classifier, images, held_out


def _sample(examples: EvaluationExamples) -> Tensor:
    count = min(len(examples), max(_STEM_PIXELS // examples.preprocessing.size**2, 16))
    indices = np.arange(count) * len(examples) // count
    return examples.fetch(Draw(indices, indices))[0]


def _fingerprints(images: ImageSet, held_out: ImageSet | None) -> dict[str, str]:
    classes = hashlib.sha256(ascii(images.classes).encode()).hexdigest()[:16]
    fingerprints = {"train": images.fingerprint(), "class list": classes}
    if held_out:
        fingerprints["val"] = held_out.fingerprint()
    return fingerprints


def _show(images: ImageSet, draw: Draw) -> list[Example]:
    return [Example(images.classes[images.labels[index]], images.names[index]) for index in draw.indices]
