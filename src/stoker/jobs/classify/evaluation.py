"""Scores a classifier, in training and for `stoker evaluate`."""

import json
import tempfile
from pathlib import Path
from typing import Any

from stoker.data.images.dataset import load_evaluation_set
from stoker.data.images.examples import EvaluationExamples
from stoker.data.images.layout import open_labelled_images
from stoker.jobs.classify import ImageEvaluationSettings
from stoker.jobs.classify.scores import cross_entropy, score_images
from stoker.jobs.runner.plan import scoring_trainer
from stoker.models.vision.loading import load_classifier
from stoker.runtime.device import choose_device, choose_precision
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_file, without_nan
from stoker.trainer import Trainer

CLASSIFICATION_FILE = "classification.json"
CLASSIFICATION_FORMAT = 1
_BATCH_SIZE = 32
_WIDEST_MATRIX = 20
_MISTAKES_SHOWN = 10


def validate(examples: EvaluationExamples, batch_size: int, run_folder: Path, trainer: Trainer) -> dict[str, float]:
    """Score the validation images on all ranks, and keep the details for the report."""
    scores = score_images(trainer, examples, batch_size)

    def write_details() -> None:
        details = {"format_version": CLASSIFICATION_FORMAT, "step": trainer.steps_done}
        with atomic_file(run_folder / CLASSIFICATION_FILE) as draft:
            draft.write_text(json.dumps(without_nan(details | scores.details(examples.images, thumbnails=True))))

    trainer.world.on_main(write_details)
    return scores.means(len(examples.images.classes))


def evaluate(folder: Path, settings: ImageEvaluationSettings) -> dict[str, Any]:
    """Score the model on the validation split of the data, or on all of it if it has none."""
    if len(settings.data) != 1:
        raise InputError("A classifier is scored on one folder of class folders, archive or CSV. Give just one.")
    device = choose_device(settings.device)
    precision = choose_precision(settings.precision, device)
    classifier = load_classifier(folder)
    preprocessing = classifier.preprocessing
    trainer = scoring_trainer(classifier.model.to(device), precision, cross_entropy)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        with open_labelled_images(Path(settings.data[0]).expanduser(), settings.encoding) as files:
            images = load_evaluation_set(
                files,
                classifier.classes,
                preprocessing,
                Path(scratch, "images"),
                skip_bad_files=settings.skip_bad_files,
            )
        scores = score_images(trainer, EvaluationExamples(images, preprocessing), settings.batch_size or _BATCH_SIZE)
    details = scores.details(images, thumbnails=False)
    if not settings.json:
        print(_tables(details))
    return scores.means(len(images.classes)) | {"count": len(images)} | details


def _tables(details: dict[str, Any]) -> str:
    """Recall, beside the confusion matrix if that fits a screen, and the worst mistakes."""
    classes = details["classes"]
    width = max(map(len, classes))
    columns = range(len(classes) if len(classes) <= _WIDEST_MATRIX else 0)
    cell = len(str(max(map(max, details["confusion"])))) + 2 if columns else 0
    lines = [f"{'':<{width + 4}}recall" + "".join(f"{column:>{cell}}" for column in columns)]
    for number, (name, recall) in enumerate(zip(classes, details["recall"], strict=True)):
        if recall is not None:
            row = "".join(f"{details['confusion'][number][column]:>{cell}}" for column in columns)
            lines.append(f"{number:>3} {name:<{width}}{recall:6.1f}{row}")
    if details["mistakes"]:
        lines += ["", "Worst mistakes:"]
    template = "  {source}: {label} taken for {predicted} ({probability:.0%})"
    lines += [template.format(**mistake) for mistake in details["mistakes"][:_MISTAKES_SHOWN]]
    return "\n".join(lines).encode(errors="backslashreplace").decode() + "\n"
