"""`stoker predict`: the likeliest class of each image, as CSV."""

import csv
import io
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from stoker.options import argument, option
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.settings import ModelUseSettings

if TYPE_CHECKING:
    from torch import Tensor

    from stoker.data.readers import Source
    from stoker.models.vision.classifier import Classifier
    from stoker.models.vision.preprocessing import Pixels, Preprocessing

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


@dataclass(frozen=True, kw_only=True)
class PredictSettings(ModelUseSettings):
    """Name the class of each image, as CSV on standard output: path,label,probability."""

    inputs: tuple[str, ...] = argument((), "IMAGE_OR_FOLDER", "Images, and folders or archives to search at any depth.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "fp32", "Number format; auto takes the fastest, which can move a probability in its third decimal."
    )
    batch_size: int = option(32, "Images scored at once.", at_least=1)
    skip_bad_files: bool = option(False, "End with status 0 even if some images can't be read.")


def run(settings: PredictSettings) -> None:
    """Print a row for every image that can be read, and then report those that can't."""
    import numpy as np
    import torch

    from stoker.models.vision.classifier import class_scores
    from stoker.models.vision.loading import load_classifier
    from stoker.run.model_folder import model_folder
    from stoker.runtime.device import autocast, choose_device, choose_precision
    from stoker.tasks.classify.images.dataset import report_broken

    files = [file for name in settings.inputs for file in _find_images(name)]
    device = choose_device(settings.device)
    precision = choose_precision(settings.precision, device)
    classifier = load_classifier(model_folder(settings.model))
    model = classifier.model.to(device)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # File names go out as they came in.
    _print_row("path", "label", "probability")
    problems: list[str] = []
    views = _views(files, classifier.preprocessing, problems)
    while batch := list(islice(views, settings.batch_size)):
        pixels = classifier.preprocessing.normalise(np.stack([view for _, view in batch]))
        with torch.inference_mode(), autocast(device, precision):
            logits = class_scores(model(torch.from_numpy(pixels).to(device))).cpu()
        console.status("")
        for (name, _), own in zip(batch, logits, strict=True):
            label, probability = _answer(classifier, own)
            _print_row(as_text_cell(name), as_text_cell(label), probability)
    sys.stdout.flush()
    report_broken(problems, len(files), settings.skip_bad_files)


def as_text_cell(text: str) -> str:
    """`text`, behind an apostrophe if a spreadsheet would take it for a formula."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r", "\n")) else text


def _answer(classifier: "Classifier", logits: "Tensor") -> tuple[str, str]:
    """The cells of one image's label and probability. Several labels stand with the likeliest first."""
    if not classifier.multi_label:
        best = logits.softmax(0).max(0)
        return classifier.classes[best.indices], f"{best.values:.4f}"
    given = logits.argsort(descending=True, stable=True)[: int((logits > 0).sum())].tolist()
    separator = classifier.label_separator or ";"
    labels = separator.join(classifier.classes[number] for number in given)
    return labels, separator.join(f"{logits[number].sigmoid():.4f}" for number in given)


def _print_row(*cells: str) -> None:
    # Some spreadsheets split on semicolons or tabs, which would let a formula start in the middle of a cell.
    risky = any(mark in cell for cell in cells for mark in ";\t\r")
    csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL if risky else csv.QUOTE_MINIMAL).writerow(cells)


def _find_images(name: str) -> list["Source"]:
    from stoker.data.readers import ReadOptions, Source, is_archive, list_files
    from stoker.tasks.classify.images.files import is_image

    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(f"{name} does not exist. Give image files, or folders that hold some.")
    if not path.is_dir() and not is_archive(Source.on_disk(path)):
        return [Source.on_disk(path, name)]
    images = list(filter(is_image, list_files(path, ReadOptions(), in_order=True)))
    if not images:
        raise InputError(f"There are no images in {name}, at any depth. Check the path.")
    return [replace(file, name=str(path / file.name)) for file in images]


def _views(
    files: Sequence["Source"], preprocessing: "Preprocessing", problems: list[str]
) -> Iterator[tuple[str, "Pixels"]]:
    from stoker.tasks.classify.images.cache import decode_files

    with console.progress("Predicting", len(files)) as advance:
        for file, decoded in zip(files, decode_files(files, preprocessing), strict=True):
            if decoded.problem:
                problems.append(f"{file.name}: {decoded.problem}")
            else:
                yield file.name, preprocessing.frame(decoded.pixels)
            advance(1)
