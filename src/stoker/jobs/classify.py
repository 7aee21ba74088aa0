"""`stoker classify`: train or fine-tune an image classifier."""

import hashlib
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.callbacks.averaging import WeightAveraging
from stoker.callbacks.base import Callback
from stoker.data.images.augmentation import Augmentation
from stoker.data.images.dataset import ImageSet, load_training_sets, training_classes
from stoker.data.images.examples import EvaluationExamples, TrainingExamples
from stoker.data.images.layout import open_labelled_images, some_of, typical_edge
from stoker.data.loader import Draw, SeekableLoader
from stoker.jobs.classify_logs import EpochCurves, validate
from stoker.jobs.classify_model import build_classifier, with_recipe
from stoker.jobs.classify_settings import ClassifySettings
from stoker.jobs.runner.job import Example, Job, Workspace
from stoker.jobs.runner.training import train
from stoker.models.vision.classifier import Classifier, class_scores
from stoker.models.vision.convnet import ConvNet
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.randomness import forked_random
from stoker.runtime.world import join_world

_STEM_PIXELS = 500 * 32 * 32  # Enough to estimate how the pixels of a patch vary together.
_FEW_PER_CLASS = 200


def run(settings: ClassifySettings) -> None:
    train("classify", settings, build)


def build(settings: ClassifySettings, workspace: Workspace) -> Job:
    classifier, images, held_out = _load(settings, workspace)
    settings = with_recipe(settings, classifier, len(images), join_world().size)
    preprocessing, run_folder = classifier.preprocessing, Path(settings.output_dir).expanduser()
    augmentation = Augmentation(settings.crop, settings.flip, settings.mixup, settings.cutmix, settings.smoothing)
    examples = TrainingExamples(
        images.with_random_labels(settings.random_labels, settings.seed), preprocessing, augmentation
    )
    averaging = WeightAveraging(settings.ema_decay) if settings.ema else None
    curves = EpochCurves(run_folder, settings.logging_steps) if "tensorboard" in settings.log_to else None
    callbacks: list[Callback] = [callback for callback in (averaging, curves) if callback]
    batch_size = settings.eval_batch_size or settings.batch_size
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
        loss=_cross_entropy,
        count="examples",
        metrics=None if augmentation.mixes else {"acc1": _accuracy},  # A mixed image has no one right answer.
        lr_scale=classifier.rate_scale(settings.layer_decay),
        callbacks=callbacks,
        unit="images",
        evaluate=partial(validate, EvaluationExamples(held_out, preprocessing), batch_size, run_folder)
        if held_out
        else None,
        validation_examples=len(held_out or ()),
        watched="acc1",
        higher_is_better=True,
        published_weights=averaging.applied if averaging else nullcontext,
    )


def _load(settings: ClassifySettings, workspace: Workspace) -> tuple[Classifier, ImageSet, ImageSet | None]:
    """The model comes first, since it decides the size at which the images are cached."""
    if not settings.data_path:
        raise InputError("--data-path is required, since the checkpoint to fork has no run folder around it.")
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
        if len(images) < _FEW_PER_CLASS * len(images.classes) and "model" not in settings.given:
            console.say("With so few images a pretrained model does far better: try --model facebook/dinov2-small.")
    return classifier, images, held_out


def _sample(examples: EvaluationExamples) -> Tensor:
    count = min(len(examples), max(_STEM_PIXELS // examples.preprocessing.size**2, 16))
    indices = np.arange(count) * len(examples) // count
    return examples.fetch(Draw(indices, indices))[0]


def _fingerprints(images: ImageSet, held_out: ImageSet | None) -> dict[str, str]:
    classes = hashlib.sha256(ascii(images.classes).encode()).hexdigest()[:16]
    return {"train": images.fingerprint(), "class list": classes} | (
        {"val": held_out.fingerprint()} if held_out else {}
    )


def _cross_entropy(output: Any, targets: Tensor) -> Tensor:
    return F.cross_entropy(class_scores(output), targets)


def _accuracy(output: Any, targets: Tensor) -> Tensor:
    return 100 * (class_scores(output).argmax(1) == targets.argmax(1)).mean(dtype=torch.float32)


def _show(images: ImageSet, draw: Draw) -> list[Example]:
    return [Example(images.classes[images.labels[index]], images.names[index]) for index in draw.indices]
