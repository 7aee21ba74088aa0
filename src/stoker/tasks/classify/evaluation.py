"""Scores a classifier, in training and for `stoker evaluate`."""

import base64
import io
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from stoker.data.loader import BatchDataset
from stoker.data.readers import ReadOptions
from stoker.model_kind import Evaluation, ModelKind
from stoker.models.vision.classifier import Classifier
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_file, scratch_folder, without_nan
from stoker.tasks.classify.images.columns import Fields
from stoker.tasks.classify.images.dataset import ImageSet, load_evaluation_set
from stoker.tasks.classify.images.decoding import BrokenImageError, decode_image
from stoker.tasks.classify.images.examples import EvaluationExamples
from stoker.tasks.classify.images.files import read_bytes
from stoker.tasks.classify.images.layout import find_labelled_images
from stoker.tasks.classify.losses import ClassLoss
from stoker.tasks.classify.scores import MultiLabelScores, Scores, commonest_class, details_of, score_images
from stoker.trainer import Trainer

CLASSIFICATION_FILE = "classification.json"
CLASSIFICATION_FORMAT = 1
_BATCH_SIZE = 32
_WIDEST_MATRIX = 20
_MISTAKES_SHOWN = 10
_THUMBNAIL_EDGE = 224
_LOSSLESS_EDGE = 64  # JPEG's blocks would show where so few pixels are enlarged.


class Validator:
    """Scores a run's validation images, and keeps the details of the best evaluation for the report."""

    def __init__(self, examples: BatchDataset, images: ImageSet, batch_size: int, run_folder: Path) -> None:
        self.examples = examples
        self.images = images
        self.batch_size = batch_size
        self.path = run_folder / CLASSIFICATION_FILE
        self._last: tuple[int, Scores | MultiLabelScores] | None = None

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        scores = score_images(trainer, self.examples, self.images, self.batch_size)
        self._last = trainer.steps_done, scores
        return scores.means(len(self.images.classes))

    def write_details(self) -> None:
        """Those of the evaluation that has just made best/."""
        if self._last is None:
            return
        step, scores = self._last
        details = {"format_version": CLASSIFICATION_FORMAT, "step": step, **details_of(scores, self.images)}
        thumbnails = _thumbnails(self.images, [mistake.image for mistake in scores.mistakes])
        for described, mistake in zip(details["mistakes"], scores.mistakes, strict=True):
            described["thumbnail"] = thumbnails[mistake.image]
        with atomic_file(self.path) as temporary:
            temporary.write_text(json.dumps(without_nan(details)), encoding="utf-8")


def evaluate(saved: ModelKind, classifier: Classifier) -> Evaluation:
    """Score the model on the validation split of the data, or on all of it if it has none."""
    settings = saved.settings
    if len(settings.data) != 1:
        raise InputError("A classifier is scored on one folder, archive or table of images. Give just one.")
    preprocessing = classifier.preprocessing
    trainer = saved.trainer(classifier.model, ClassLoss(classifier.multi_label), "examples")
    read_options = ReadOptions.from_settings(settings, text_field=None)
    separator = settings.label_separator or classifier.label_separator
    fields = Fields(settings.image_field, settings.label_field, separator, classifier.multi_label)
    with scratch_folder() as scratch:
        images = load_evaluation_set(
            find_labelled_images(Path(settings.data[0]).expanduser(), read_options, fields),
            classifier.classes,
            preprocessing,
            scratch / "images",
            read_options.report,
            multi_label=classifier.multi_label,
            skip_bad_files=settings.skip_bad_files,
        )
        read_options.report.say()
        examples = EvaluationExamples(images, preprocessing)
        scores = score_images(trainer, examples, images, settings.batch_size or _BATCH_SIZE)
    details = details_of(scores, images)
    means = scores.means(len(images.classes)) | {"count": len(images)}
    tables = _tables(details, images)
    if images.multi_label:  # The means have taken these names.
        details["by_class"] = {name: details.pop(name) for name in ("precision", "recall", "f1")}
    return Evaluation(means | details, tables)


def baseline_line(images: ImageSet) -> str:
    """What a score has to beat to mean anything."""
    name, scores = commonest_class(images)
    return (
        f"Always giving the commonest class, {name}, scores {scores['acc1']:.1f}% on the {len(images):,} images "
        f"that are scored, and {scores['balanced_acc']:.1f}% balanced."
    )


def _thumbnails(images: ImageSet, indices: Sequence[int]) -> dict[int, str]:
    """From the files where they are at hand, since a small model's copies are too small to judge."""
    thumbnails = {}
    for index in sorted(indices, key=lambda index: images.rows[index]):  # An archive is quick only in its own order.
        image = Image.fromarray(images.pixels(index))
        if max(image.size) < _THUMBNAIL_EDGE and (file := images.originals.get(images.rows[index])):
            with suppress(BrokenImageError):
                image = decode_image(read_bytes(file), _THUMBNAIL_EDGE)
        image.thumbnail((_THUMBNAIL_EDGE, _THUMBNAIL_EDGE))
        image.info = {}
        encoded = io.BytesIO()
        image.save(encoded, "PNG" if max(image.size) <= _LOSSLESS_EDGE else "JPEG", quality=80)
        thumbnails[index] = base64.b64encode(encoded.getvalue()).decode()
    return thumbnails


def _tables(details: dict[str, Any], images: ImageSet) -> str:
    """The figures of each class, and the most confident mistakes."""
    lines = _label_table(details) if images.multi_label else [*_recall_table(details), "", baseline_line(images)]
    if details["mistakes"]:
        lines += ["", "Most confident mistakes:"]
    for mistake in details["mistakes"][:_MISTAKES_SHOWN]:
        label, predicted = (_joined(mistake[key]) for key in ("label", "predicted"))
        lines.append(f"  {mistake['source']}: {label} taken for {predicted} ({mistake['probability']:.0%})")
    return "\n".join(lines).encode(errors="backslashreplace").decode() + "\n"


def _recall_table(details: dict[str, Any]) -> list[str]:
    """With the confusion matrix, if that fits a screen."""
    classes = details["classes"]
    width = max(map(len, classes))
    columns = range(len(classes) if len(classes) <= _WIDEST_MATRIX else 0)
    cell = len(str(max(map(max, details["confusion"])))) + 2 if columns else 0
    lines = [f"{'':<{width + 4}}recall" + "".join(f"{column:>{cell}}" for column in columns)]
    for number, (name, recall) in enumerate(zip(classes, details["recall"], strict=True)):
        if recall is not None:
            row = "".join(f"{details['confusion'][number][column]:>{cell}}" for column in columns)
            lines.append(f"{number:>3} {name:<{width}}{recall:6.1f}{row}")
    return lines


def _label_table(details: dict[str, Any]) -> list[str]:
    width = max(map(len, details["classes"]))
    lines = [f"{'':<{width}}  precision  recall     f1  images"]
    rows = zip(*(details[key] for key in ("classes", "precision", "recall", "f1", "support")), strict=True)
    for name, precision, recall, f1, size in rows:
        lines.append(f"{name:<{width}}{precision:11.1f}{recall or 0:8.1f}{f1:7.1f}{size:8,}")
    return lines


def _joined(labels: str | list[str]) -> str:
    return labels if isinstance(labels, str) else " + ".join(labels) or "nothing"
