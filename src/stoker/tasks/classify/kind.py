"""An image classifier: it names the class of each image, and is exported as ONNX."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoker.data.readers import ReadOptions, Source, is_archive, list_files
from stoker.model_kind import Evaluation, ModelKind
from stoker.models.kinds import kind_of
from stoker.models.vision.classifier import Classifier, class_scores, load_classifier
from stoker.models.vision.preprocessing import PROCESSOR_FILE, Pixels, Preprocessing
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import scratch_folder
from stoker.settings import EvaluationSettings, PredictionSettings
from stoker.tasks.classify import exporting
from stoker.tasks.classify.images.batches import EvaluationExamples
from stoker.tasks.classify.images.cache import decode_files
from stoker.tasks.classify.images.dataset import load_evaluation_set, report_broken
from stoker.tasks.classify.images.files import is_image
from stoker.tasks.classify.images.layout import find_labelled_images
from stoker.tasks.classify.images.table import LabelOptions
from stoker.tasks.classify.scores import ClassLoss, details_of, score_examples, tables_of

_BATCH_SIZE = 32


class ImageClassifierKind(ModelKind):
    noun = "an image classifier"
    pipeline_tag = "image-classification"

    @classmethod
    def claims(cls, folder: Path, settings: Any) -> bool:
        """Also a backbone without a head, where it is to be run: loading it then says what it lacks."""
        if kind := kind_of(folder):
            return kind == "classifier"
        return isinstance(settings, EvaluationSettings | PredictionSettings) and (folder / PROCESSOR_FILE).exists()

    @cached_property
    def classifier(self) -> Classifier:
        return load_classifier(self.folder)

    def load(self) -> nn.Module:
        return self.classifier.model

    def predict(self) -> Iterator[dict[str, Any]]:
        """A row for every image that can be read. Those that can't are reported at the end."""
        files = [file for name in self.settings.inputs for file in _find_images(name)]
        model = self.load().to(self.device)
        preprocessing = self.classifier.preprocessing
        problems: list[str] = []
        views = _views(files, preprocessing, problems)
        while batch := list(islice(views, self.settings.batch_size)):
            pixels = preprocessing.normalise(np.stack([view for _, view in batch]))
            with torch.inference_mode(), self.autocast():
                logits = class_scores(model(torch.from_numpy(pixels).to(self.device))).cpu()
            for (name, _), own in zip(batch, logits, strict=True):
                yield {"path": name, **self._answer(own)}
        report_broken(problems, len(files), self.settings.skip_bad_files)

    def evaluate(self) -> Evaluation:
        """Score the model on the data's validation split, else on its test split, else on all of it."""
        settings, classifier = self.settings, self.classifier
        if len(settings.data) != 1:
            raise InputError("A classifier is scored on one folder, archive or table of images. Give just one.")
        preprocessing = classifier.preprocessing
        trainer = self.trainer(classifier.model, ClassLoss(classifier.multi_label), "examples")
        read_options = ReadOptions.from_settings(settings, text_field=None)
        separator = settings.label_separator or classifier.label_separator
        fields = LabelOptions(settings.image_field, settings.label_field, separator, classifier.multi_label)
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
            scores = score_examples(trainer, examples, images, settings.batch_size or _BATCH_SIZE)
        details = details_of(scores, images)
        means = scores.means(len(images.classes)) | {"count": len(images)}
        tables = tables_of(details, images)
        if images.multi_label:  # The means have taken these names.
            details["by_class"] = {name: details.pop(name) for name in ("precision", "recall", "f1")}
        return Evaluation(means | details, tables)

    def probe(self) -> Tensor:
        return exporting.probe_logits(self.classifier)

    def card_sections(self) -> list[str]:
        return exporting.card_sections(self.classifier, self.folder)

    def export_file(self, target: Path) -> float:
        if target.suffix.lower() != ".onnx":
            raise self._unable("llama.cpp does not run. Export a FILE.onnx.")
        return exporting.export_classifier(self.classifier, target, self.settings.dtype)

    def _answer(self, logits: Tensor) -> dict[str, Any]:
        """Several labels stand with the likeliest first, and their probabilities are then text too."""
        classifier = self.classifier
        if not classifier.multi_label:
            best = logits.softmax(0).max(0)
            return {"label": classifier.classes[best.indices], "probability": best.values.item()}
        given = logits.argsort(descending=True, stable=True)[: int((logits > 0).sum())].tolist()
        separator = classifier.label_separator or ";"
        return {
            "label": separator.join(classifier.classes[number] for number in given),
            "probability": separator.join(f"{logits[number].sigmoid():.4f}" for number in given),
        }


KINDS = (ImageClassifierKind,)


def _find_images(name: str) -> list[Source]:
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(f"{name} does not exist. Give image files, or folders that hold some.")
    if not path.is_dir() and not is_archive(Source.on_disk(path)):
        return [Source.on_disk(path, name)]
    images = list(filter(is_image, list_files(path, ReadOptions(), in_order=True)))
    if not images:
        raise InputError(f"There are no images in {name}, at any depth. Check the path.")
    return [replace(file, name=str(path / file.name)) for file in images]


def _views(files: Sequence[Source], preprocessing: Preprocessing, problems: list[str]) -> Iterator[tuple[str, Pixels]]:
    with console.progress("Predicting", len(files)) as advance:
        for file, decoded in zip(files, decode_files(files, preprocessing), strict=True):
            if decoded.problem:
                problems.append(f"{file.name}: {decoded.problem}")
            else:
                yield file.name, preprocessing.frame(decoded.pixels)
            advance(1)
