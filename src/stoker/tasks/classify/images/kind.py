"""An image classifier: it names the class of each image, and is exported as ONNX."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoker.data.readers import ReadOptions, Source, is_archive, is_table, list_files
from stoker.data.readers.listing import expand
from stoker.model_kind import Evaluation, ModelKind
from stoker.models.language import class_names_in, is_language_model
from stoker.models.vision.classifier import Classifier, class_scores, is_own_classifier, load_own_classifier
from stoker.models.vision.preprocessing import PROCESSOR_FILE, Pixels, Preprocessing
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import scratch_folder
from stoker.settings import EvaluationSettings, PredictionSettings
from stoker.tasks.classify.answers import answers_of, in_cells
from stoker.tasks.classify.images import exporting
from stoker.tasks.classify.images.batches import EvaluationExamples
from stoker.tasks.classify.images.cache import decode_files
from stoker.tasks.classify.images.dataset import load_evaluation_set, report_broken
from stoker.tasks.classify.images.files import is_image
from stoker.tasks.classify.images.layout import find_in_all, open_named_table
from stoker.tasks.classify.images.table import LabelOptions
from stoker.tasks.classify.scores import ClassLoss, evaluation_of, score_examples

_BATCH_SIZE = 32

_CLASSIFIER = re.compile(r"stoker-convnet|stoker-patch-gpt2|\w+ForImageClassification\w*")


class ImageClassifierKind(ModelKind):
    noun = "an image classifier"
    pipeline_tag = "image-classification"

    @classmethod
    def claims(cls, folder: Path, settings: Any) -> bool:
        """Also a backbone without a head, where it is to be run: loading it then says what it lacks."""
        if any(map(_CLASSIFIER.fullmatch, class_names_in(folder))):
            return True
        is_run = isinstance(settings, EvaluationSettings | PredictionSettings)
        return is_run and not is_language_model(folder) and (folder / PROCESSOR_FILE).exists()

    @cached_property
    def classifier(self) -> Classifier:
        if is_own_classifier(self.folder):
            return load_own_classifier(self.folder)
        from stoker.models.vision.pretrained import load_pretrained  # It imports transformers, which is slow.

        return load_pretrained(self.folder)

    def load(self) -> nn.Module:
        return self.classifier.model

    def predict(self) -> Iterator[dict[str, Any]]:
        """A row for every image that can be read, and for every row of a table. Broken files are reported last."""
        paths = [path for name in self.settings.inputs for path in expand(name)]
        inputs = [item for path in paths for item in _images_in(path, self.settings)]
        columns = dict.fromkeys(name for _, cells in inputs for name in cells)
        label, probability = (_unused_name(name, columns) for name in ("label", "probability"))
        problems: list[str] = []
        for (file, cells), logits in zip(inputs, self._logits([file for file, _ in inputs], problems), strict=True):
            if logits is not None or cells:
                answer = (None, None) if logits is None else self._answer(logits)
                yield columns | {"path": file.name} | cells | dict(zip((label, probability), answer, strict=True))
        report_broken(problems, len(inputs), self.settings.skip_bad_files)

    def evaluate(self) -> Evaluation:
        """Score the model on the data's validation split, else on its test split, else on all of it."""
        settings, classifier = self.settings, self.classifier
        preprocessing = classifier.preprocessing
        trainer = self.trainer(classifier.model, ClassLoss(classifier.multi_label), "examples")
        read_options = ReadOptions.from_settings(settings, text_field=None)
        separator = settings.label_separator or classifier.label_separator
        fields = LabelOptions(settings.image_field, settings.label_field, separator, classifier.multi_label)
        with scratch_folder() as scratch:
            images = load_evaluation_set(
                find_in_all(settings.data, read_options, fields),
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
        return evaluation_of(scores, images)

    def probe(self) -> Tensor:
        return exporting.probe_logits(self.classifier)

    def card_sections(self) -> list[str]:
        return exporting.card_sections(self.classifier, self.folder)

    def export_file(self, target: Path) -> float:
        if target.suffix.lower() != ".onnx":
            raise self._unable("llama.cpp does not run. Export a FILE.onnx.")
        return exporting.export_classifier(self.classifier, target, self.settings.dtype)

    def _logits(self, files: Sequence[Source], problems: list[str]) -> Iterator[Tensor | None]:
        """None for a file that can't be read."""
        model = self.load().to(self.device)
        preprocessing = self.classifier.preprocessing
        views = _views(files, preprocessing, problems)
        while batch := list(islice(views, self.settings.batch_size)):
            logits: Iterator[Tensor] = iter(())
            if readable := [view for view in batch if view is not None]:
                pixels = torch.from_numpy(preprocessing.normalise(np.stack(readable)))
                with torch.inference_mode(), self.autocast():
                    logits = iter(class_scores(model(pixels.to(self.device))).cpu())
            yield from (None if view is None else next(logits) for view in batch)

    def _answer(self, logits: Tensor) -> tuple[Any, Any]:
        classifier = self.classifier
        [answer] = answers_of(logits[None], classifier.classes, classifier.multi_label, self.settings.min_probability)
        return in_cells(answer, classifier.label_separator)


def _images_in(path: Path, settings: Any) -> list[tuple[Source, dict[str, Any]]]:
    """Each image, with the cells of its row if a table lists it."""
    source = Source.on_disk(path, str(path))
    if path.is_dir() or is_archive(source):
        images = list(filter(is_image, list_files(path, ReadOptions(), in_order=True)))
        if not images:
            raise InputError(f"There are no images in {path}, at any depth. Check the path.")
        return [(replace(file, name=str(path / file.name)), {}) for file in images]
    if not is_table(source):
        return [(source, {})]
    reader, table = open_named_table(path, ReadOptions.from_settings(settings), LabelOptions(settings.image_field))
    return [
        (
            reader.image_of(table, record),
            {name: cell.name if isinstance(cell, Source) else cell for name, cell in record.fields.items()},
        )
        for record in table.records
    ]


def _unused_name(name: str, columns: Collection[str]) -> str:
    return _unused_name(f"predicted_{name}", columns) if name in columns else name


def _views(files: Sequence[Source], preprocessing: Preprocessing, problems: list[str]) -> Iterator[Pixels | None]:
    with console.progress("Predicting", len(files)) as advance:
        for file, decoded in zip(files, decode_files(files, preprocessing), strict=True):
            if decoded.problem:
                problems.append(f"{file.name}: {decoded.problem}")
            yield None if decoded.problem else preprocessing.frame(decoded.pixels)
            advance(1)
