"""`stoker evaluate` for an image classifier."""

import tempfile
from pathlib import Path
from typing import Any

from stoker.data.images.dataset import load_evaluation_set
from stoker.data.images.examples import EvaluationExamples
from stoker.data.images.layout import open_labelled_images
from stoker.jobs.classify_scores import score_images
from stoker.jobs.evaluate_settings import EvaluateSettings
from stoker.models.vision.loading import load_classifier
from stoker.runtime.device import autocast, choose_device, choose_precision, to_device
from stoker.runtime.errors import InputError

_BATCH_SIZE = 32
_WIDEST_MATRIX, _MISTAKES_SHOWN = 20, 10


def evaluate(folder: Path, settings: EvaluateSettings) -> dict[str, Any]:
    """Score the model on the validation split of the data, or on all of it if it has none."""
    if len(settings.data) != 1:
        raise InputError("A classifier is scored on one folder of class folders, archive or CSV. Give just one.")
    device = choose_device(settings.device)
    precision = choose_precision(settings.precision, device)
    classifier = load_classifier(folder)
    model, preprocessing = classifier.model.to(device), classifier.preprocessing
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        with open_labelled_images(Path(settings.data[0]).expanduser(), settings.encoding) as files:
            images = load_evaluation_set(
                files,
                classifier.classes,
                preprocessing,
                Path(scratch, "images"),
                skip_bad_files=settings.skip_bad_files,
            )
        examples, batch_size = EvaluationExamples(images, preprocessing), settings.batch_size or _BATCH_SIZE
        with autocast(device, precision):
            scores = score_images(lambda pixels: model(to_device(pixels, device)), examples, batch_size)
    details = scores.details(images, thumbnails=False)
    if not settings.json:
        print(_tables(details))
    return scores.means(len(images.classes)) | {"count": len(images)} | details


def _tables(details: dict[str, Any]) -> str:
    """Recall, beside the confusion matrix if that fits a screen, and the worst mistakes."""
    classes = details["classes"]
    has_matrix, width = len(classes) <= _WIDEST_MATRIX, max(map(len, classes))
    cell = len(str(max(map(max, details["confusion"])))) + 2 if has_matrix else 0
    lines = [f"{'':<{width + 4}}recall" + "".join(f"{n:>{cell}}" for n in range(len(classes) * has_matrix))]
    for number, (name, recall) in enumerate(zip(classes, details["recall"], strict=True)):
        if recall is not None:
            row = "".join(f"{count:>{cell}}" for count in details["confusion"][number]) if has_matrix else ""
            lines.append(f"{number:>3} {name:<{width}}{recall:6.1f}{row}")
    if details["mistakes"]:
        lines += ["", "Worst mistakes:"]
    template = "  {source}: {label} taken for {predicted} ({probability:.0%})"
    lines += [template.format(**mistake) for mistake in details["mistakes"][:_MISTAKES_SHOWN]]
    return "\n".join(lines).encode(errors="backslashreplace").decode() + "\n"
