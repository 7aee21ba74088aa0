"""A run's images and the classifier for them: from the user's files, or from the copy that the run keeps."""

import hashlib
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from stoker.data.readers import TRAIN, ReadOptions, some_of
from stoker.models.vision.classifier import Classifier
from stoker.runner.task import Workspace
from stoker.runtime.errors import InputError
from stoker.runtime.files import lasting_scratch_folder, read_json, write_json
from stoker.tasks.classify import ClassifySettings
from stoker.tasks.classify.images.cache import ImageCache
from stoker.tasks.classify.images.dataset import ImageSet, Splits, load_splits, training_classes
from stoker.tasks.classify.images.files import LabelledImages, typical_edge
from stoker.tasks.classify.images.invariance import InvarianceTest
from stoker.tasks.classify.images.layout import find_in_all, with_validation_files
from stoker.tasks.classify.images.model import classifier_for
from stoker.tasks.classify.images.recipe import with_crop, with_flip, with_model
from stoker.tasks.classify.images.table import LabelOptions
from stoker.tasks.classify.labels import label_array, merge_spellings, refuse_joined_labels

SETS_FORMAT = 1
_CACHE_FOLDER = "images"
_SETS_FILE = "image_sets.json"
_CLASS_LIST = "class list"


@dataclass(frozen=True)
class RunImages:
    """The images of a run. They are kept in its folder, so that it can go on without the user's files."""

    splits: Splits
    edge: int | None
    """The usual shorter edge of the files."""
    notes: list[str]
    is_stored: bool = False

    def fingerprints(self) -> dict[str, str]:
        train, val, _ = self.splits
        classes = hashlib.sha256(ascii(train.classes).encode()).hexdigest()[:16]
        return {"train": train.fingerprint(), _CLASS_LIST: classes} | ({"val": val.fingerprint()} if val else {})

    def save(self, folder: Path) -> None:
        train = self.splits.train
        train.cache.copy_to(folder / _CACHE_FOLDER)
        content = {
            "format_version": SETS_FORMAT,
            "cache": train.cache.key,
            "classes": train.classes,
            "multi_label": train.multi_label,
            "edge": self.edge,
            "notes": self.notes,
            **{name: images and _described(images) for name, images in self.splits._asdict().items()},
        }
        write_json(folder / _SETS_FILE, content)

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """None where they are damaged, or were never saved."""
        try:
            stored = read_json(folder / _SETS_FILE)
            cache = ImageCache.open(folder / _CACHE_FOLDER, stored["cache"])
            if cache is None or stored["format_version"] != SETS_FORMAT:
                return None
            held_out = (_restored(stored, name, cache) if stored.get(name) else None for name in ("val", "test"))
            splits = Splits(_restored(stored, "train", cache), *held_out)
            return cls(splits, stored["edge"], stored["notes"], is_stored=True)
        except (InputError, LookupError, TypeError, ValueError):
            return None


def load_data(settings: ClassifySettings, workspace: Workspace) -> tuple[ClassifySettings, Classifier, RunImages]:
    """The settings with the model and the augmentation picked, that model, and the images at its size.

    The folder of a run that has begun is not written to, since this start may yet be refused.
    """
    if stored := _stored_images(settings, workspace):
        train = stored.splits.train
        return settings, classifier_for(settings, workspace, train.classes, stored.edge, train.multi_label), stored

    read_options = ReadOptions.from_settings(settings)
    report = read_options.report
    found = _find_images(settings, read_options)
    classes = training_classes(found.files)
    if found.from_table and not found.multi_label and settings.label_separator is None and not workspace.origin:
        refuse_joined_labels(classes)
    edge = typical_edge(found.files)

    # The model comes before the pixels, since it decides the size at which they are cached.
    invariance = InvarianceTest([item for item in found.files if item.split == TRAIN], classes)
    settings = with_model(settings, workspace, found.files, edge, invariance)
    settings = with_flip(settings, invariance, report)
    classifier = classifier_for(settings, workspace, classes, edge, found.multi_label)
    settings = with_crop(settings, invariance, classifier.preprocessing.size, report)
    splits = load_splits(
        found,
        classifier.preprocessing,
        workspace.data / _CACHE_FOLDER,
        report,
        val_fraction=settings.val_fraction,
        skip_bad_files=settings.skip_bad_files,
        separate_splits=settings.separate_splits,
        spare_folder=lasting_scratch_folder() if workspace.fingerprints else None,
    )
    images = RunImages(splits, edge, report.lines())
    _refuse_other_classes(settings, workspace, images)
    return settings, classifier, images


def _stored_images(settings: ClassifySettings, workspace: Workspace) -> RunImages | None:
    chooses_anew = any(settings.is_passed(name) for name in ("include", "exclude"))
    has_files = all(Path(name).expanduser().exists() for name in settings.data_path)
    if not workspace.is_reopened or (chooses_anew and has_files):
        return None
    images = RunImages.load(workspace.data)
    return images if images and images.fingerprints().items() <= workspace.fingerprints.items() else None


def _find_images(settings: ClassifySettings, read_options: ReadOptions) -> LabelledImages:
    fields = LabelOptions(settings.image_field, settings.label_field, settings.label_separator)
    found = find_in_all(settings.data_path, read_options, fields)
    if settings.val_file:
        if settings.val_fraction == 0:
            raise InputError("--val-file gives validation images, and --val-fraction 0 asks for none. Leave one out.")
        paths = [Path(name).expanduser() for name in settings.val_file]
        found = with_validation_files(found, paths, read_options, fields)
    return replace(found, files=merge_spellings(found.files, read_options.report))


def _refuse_other_classes(settings: ClassifySettings, workspace: Workspace, images: RunImages) -> None:
    """For other changes the runner advises --fork, but a fork keeps its parent's head."""
    if workspace.fingerprints and workspace.fingerprints.get(_CLASS_LIST) != images.fingerprints()[_CLASS_LIST]:
        model = str(workspace.origin or settings.output_dir)
        command = shlex.join(["stoker", "classify", *settings.data_path, "--model", model, "--output-dir", "NEW"])
        raise InputError(
            f"The data gives the classes {some_of(images.splits.train.classes)}, and the run in {settings.output_dir} "
            f"began with others. To branch off from its weights, under a new head: {command}"
        )


def _described(images: ImageSet) -> dict[str, Any]:
    numbers = [images.label_numbers(index) for index in range(len(images))]
    return {"rows": images.rows.tolist(), "names": images.names, "labels": numbers}


def _restored(stored: dict[str, Any], split: str, cache: ImageCache) -> ImageSet:
    classes = tuple(stored["classes"])
    rows = np.arange(len(cache))[stored[split]["rows"]]
    labels = label_array(stored[split]["labels"], range(len(classes)), stored["multi_label"])
    return ImageSet(names=stored[split]["names"], labels=labels, classes=classes, cache=cache, rows=rows)
