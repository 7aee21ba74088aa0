"""From labelled files to checked training and validation sets."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.data.loader import Integers, scramble
from stoker.data.readers import TEST, TRAIN, VAL, LoadReport, Source
from stoker.models.vision.preprocessing import Pixels, Preprocessing
from stoker.runtime import console
from stoker.runtime.errors import InputError, did_you_mean
from stoker.tasks.classify.images.cache import ImageCache
from stoker.tasks.classify.images.duplicates import find_duplicates
from stoker.tasks.classify.images.files import LabelledFile, LabelledImages, some_of
from stoker.tasks.classify.images.labels import likely_separator, spelt_as

_LISTED = 1000
_FEW_IMAGES = 1000
_FEWEST_TO_VALIDATE = 5  # With fewer, one image moves the recall of its class by a quarter or more.


@dataclass(frozen=True)
class ImageSet:
    """Decoded images with their names and class numbers."""

    cache: ImageCache
    rows: Integers
    names: list[str]
    labels: NDArray[Any]
    """The class of each image, or for several labels a row with a yes or no for each class."""
    classes: tuple[str, ...]
    originals: Mapping[int, Source] = field(default_factory=dict)
    """The file of each row of the cache, where it is at hand."""

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    def __len__(self) -> int:
        return len(self.rows)

    def pixels(self, index: int) -> Pixels:
        return self.cache[self.rows[index]]

    def class_sizes(self) -> Integers:
        return self.labels.sum(0) if self.multi_label else np.bincount(self.labels, minlength=len(self.classes))

    def label_names(self, index: int) -> list[str]:
        numbers = np.flatnonzero(self.labels[index]) if self.multi_label else [self.labels[index]]
        return [self.classes[number] for number in numbers]

    def fingerprint(self) -> str:
        """A hash of the files' content, order and classes, wherever they are kept."""
        described = self.cache.contents[self.rows].tobytes() + self.labels.tobytes() + ascii(self.classes).encode()
        return hashlib.sha256(described).hexdigest()[:16]

    def with_random_labels(self, share: float, seed: int) -> "ImageSet":
        """Draw the labels of exactly this share of the images from all classes, their own included.

        Several labels are replaced together, by those of another image.
        """
        places = np.arange(len(self))
        chosen = np.argsort(scramble(places, seed, 0, 0), kind="stable")[: round(share * len(self))]
        labels = self.labels.copy()
        draws = scramble(chosen, seed, 0, 1)
        labels[chosen] = self.labels[draws % len(self)] if self.multi_label else draws % len(self.classes)
        return replace(self, labels=labels)


@dataclass(frozen=True)
class _Catalog:
    """Files beside their decoded pictures; a row is a place in both."""

    files: Sequence[LabelledFile]
    cache: ImageCache

    def usable_rows(self, skip_bad_files: bool, report: LoadReport) -> list[int]:
        """In the order of the names, so that a folder and any archive of it give the same run."""
        problems = self.cache.problems
        report_broken([f"{self.name(row)}: {why}" for row, why in problems.items()], len(self.files), skip_bad_files)
        for row in problems:
            report.leave_out("images that can't be read", self.name(row))
        return sorted((row for row in range(len(self.files)) if row not in problems), key=self.name)

    def name(self, row: int) -> str:
        return self.files[row].file.name

    def take(self, rows: list[int], classes: tuple[str, ...], multi_label: bool) -> ImageSet:
        numbers = {name: number for number, name in enumerate(classes)}
        labels = label_array(
            [[numbers[name] for name in self.files[row].labels] for row in rows], len(classes), multi_label
        )
        originals = {row: self.files[row].file for row in rows}
        names = [self.name(row) for row in rows]
        return ImageSet(self.cache, np.array(rows, np.int64), names, labels, classes, originals)


def label_array(numbers: Sequence[Sequence[int]], classes: int, multi_label: bool) -> NDArray[Any]:
    """`ImageSet.labels`, from the class numbers of each image."""
    if not multi_label:
        return np.array([number for (number,) in numbers], np.int64)
    labels = np.zeros((len(numbers), classes), bool)
    for row, own in zip(labels, numbers, strict=True):
        row[list(own)] = True
    return labels


def load_training_sets(
    found: LabelledImages,
    preprocessing: Preprocessing,
    cache_folder: Path,
    report: LoadReport,
    *,
    val_fraction: float | None = None,
    skip_bad_files: bool = False,
    spare_folder: Path | None = None,
) -> tuple[ImageSet, ImageSet | None]:
    """Decode everything, and return the training set and the validation set, if there is to be one.

    With a `spare_folder`, nothing is written in `cache_folder`.
    """
    classes = training_classes(found.files)
    val_files = [] if val_fraction == 0 else held_out(found.files)
    _check_classes(val_files, classes, "the training images")
    used = _of_splits(found.files, {TRAIN, *(item.split for item in val_files)}, report)
    cache = ImageCache.build([item.file for item in used], preprocessing, cache_folder, spare_folder)
    catalog = _Catalog(used, cache)
    rows = catalog.usable_rows(skip_bad_files, report)
    train_rows = [row for row in rows if used[row].split == TRAIN]
    if emptied := sorted(set(classes) - {label for row in train_rows for label in used[row].labels}):
        raise InputError(f"No training image of the class {some_of(emptied)} can be read. Mend or remove the class.")

    val_rows = [row for row in rows if used[row].split != TRAIN]
    if val_rows:
        report.note(f"Validation: the {val_files[0].split} split ({catalog.name(val_rows[0])}, ...).")
    if val_rows and val_files[0].split == TEST:
        report.note("Warning: there is no val split, so the test split picks the best model, which flatters its score.")
    if val_rows and val_fraction:
        report.note("Warning: the data has a validation split of its own, so --val-fraction is not used.")
    if not val_rows and val_fraction != 0:
        train_rows, val_rows = _split(catalog, train_rows, val_fraction, report)
    train = catalog.take(train_rows, classes, found.multi_label)
    _describe_labels(train, report)
    if not val_rows:
        return train, None
    val = catalog.take(val_rows, classes, found.multi_label)
    _check_validation(train, val, report)
    return train, val


def load_evaluation_set(
    found: LabelledImages,
    classes: tuple[str, ...],
    preprocessing: Preprocessing,
    cache_folder: Path,
    report: LoadReport,
    *,
    multi_label: bool = False,
    skip_bad_files: bool = False,
) -> ImageSet:
    """The held-out split if the data has one, else all of it, numbered as a model's `classes` are."""
    if not found.files:
        raise InputError("--include and --exclude leave no image to score. Check the patterns.")
    split = (held_out(found.files) or found.files)[0].split
    used = spelt_as(_of_splits(found.files, {split}, report), classes)
    if not multi_label and (odd := next((item for item in used if len(item.labels) != 1), None)):
        raise InputError(
            f"{odd.file.name} has {len(odd.labels)} labels, and the model was trained to give exactly one. "
            "Score it on images with one label each."
        )
    _check_classes(used, classes, "the model")
    catalog = _Catalog(used, ImageCache.build([item.file for item in used], preprocessing, cache_folder))
    return catalog.take(catalog.usable_rows(skip_bad_files, report), classes, multi_label)


def held_out(files: Sequence[LabelledFile]) -> list[LabelledFile]:
    """The validation split, or failing that the test split."""
    return [item for item in files if item.split == VAL] or [item for item in files if item.split == TEST]


def training_classes(files: Sequence[LabelledFile]) -> tuple[str, ...]:
    """The names of the classes, in the order in which they are numbered."""
    classes = tuple(sorted({label for item in files if item.split == TRAIN for label in item.labels}))
    if files and all(item.split != TRAIN for item in files):
        splits = " and ".join(sorted({item.split for item in files}))
        raise InputError(
            f"The data has no training split: the names of its folders or tables, or a column of splits, set every "
            f"image aside as {splits}. To train on them, give that folder or table itself, without such a column."
        )
    if len(classes) < 2:
        found = f"only the class {classes[0]}" if classes else "no labelled image to train on"
        raise InputError(f"The data has {found}. Training needs images of two classes or more, each in its own folder.")
    return classes


def report_broken(problems: Sequence[str], total: int, skip_bad_files: bool) -> None:
    """Name the files that can't be used, and stop unless they are to be skipped and others remain."""
    if not problems:
        return
    lines = [*problems[:_LISTED], *([f"and {len(problems) - _LISTED:,} more"] if len(problems) > _LISTED else [])]
    text = f"{len(problems):,} of {total:,} images can't be used:" + "".join(f"\n  {line}" for line in lines)
    if len(problems) == total:
        raise InputError(f"{text}\nCheck the paths and the files.")
    if not skip_bad_files:
        raise InputError(f"{text}\nMend or remove them, or leave them out with --skip-bad-files.")
    console.warn(f"{text}\nGoing on without them.")


def _of_splits(files: Sequence[LabelledFile], splits: set[str], report: LoadReport) -> list[LabelledFile]:
    for item in files:
        if item.split not in splits:
            report.leave_out(f"images of the {item.split} split", item.file.name)
    return [item for item in files if item.split in splits]


def _check_classes(files: Sequence[LabelledFile], classes: tuple[str, ...], owner: str) -> None:
    known = set(classes)
    strangers = {label: item.file.name for item in files for label in item.labels if label not in known}
    if strangers:
        name, example = min(strangers.items())
        raise InputError(
            f"The images to be scored have the class {some_of(sorted(strangers))} (as in {example}), which is not "
            f"among the classes of {owner}: {some_of(classes, 10)}.{did_you_mean(name, classes)} "
            "Rename or remove it, or train with it."
        )


def _split(
    catalog: _Catalog, rows: list[int], fraction: float | None, report: LoadReport
) -> tuple[list[int], list[int]]:
    """Hold out a share of each class, chosen by content so that runs with different seeds are scored alike.

    An image with several labels counts for the rarest of them.
    """
    fraction = fraction or (0.2 if len(rows) < _FEW_IMAGES else 0.1)
    pictures = catalog.cache.pictures.tolist()
    contents = catalog.cache.contents.tolist()
    copies = Counter(pictures[row] for row in rows)
    sizes = Counter(label for row in rows for label in catalog.files[row].labels)
    by_class = defaultdict(list)
    for row in rows:
        by_class[min(catalog.files[row].labels, key=sizes.__getitem__, default=None)].append(row)
    chosen = set()
    for members in by_class.values():
        members.sort(key=lambda row: (copies[pictures[row]] > 1, contents[row]))  # Copies stay together if they can.
        chosen.update(members[: min(max(1, round(fraction * len(members))), len(members) - 1)])
    # A label that is never an image's rarest could have gone to validation whole.
    lost = set(sizes) - {label for row in rows if row not in chosen for label in catalog.files[row].labels}
    chosen = {row for row in chosen if lost.isdisjoint(catalog.files[row].labels)}
    if chosen:
        report.note(f"Validation: {fraction:.0%} of each class, since the data has no split for it.")
    else:
        report.note("Warning: no class has a second image to hold out, so there will be no evaluation.")
    return [row for row in rows if row not in chosen], [row for row in rows if row in chosen]


def _describe_labels(train: ImageSet, report: LoadReport) -> None:
    if train.multi_label:
        counts = train.labels.sum(1)
        report.note(
            f"Each class is a yes or no of its own. Training images with several labels: {(counts > 1).sum():,}; "
            f"with none: {(counts == 0).sum():,}."
        )
    if joined := likely_separator(train.classes):
        report.note(
            f"Warning: {joined[1]!r} is taken as one class. If it is several labels in a table, "
            f"add --label-separator {joined[0]!r}."
        )


def _check_validation(train: ImageSet, val: ImageSet, report: LoadReport) -> None:
    sizes = zip(val.class_sizes().tolist(), val.classes, strict=True)
    if small := [f"{name} ({size})" for size, name in sorted(sizes) if size < _FEWEST_TO_VALIDATE]:
        report.note(
            f"Warning: classes with fewer than {_FEWEST_TO_VALIDATE} images to validate on, whose scores say little: "
            f"{some_of(small)}."
        )
    copies = find_duplicates(train.cache, train.rows, val.rows)
    if pairs := [f"{val.names[held]} = {train.names[trained]}" for held, trained in sorted(copies.items())]:
        report.note(
            f"Warning: {len(pairs):,} of {len(val):,} validation images show the same picture as a training image, "
            f"and such duplicates flatter the scores: {some_of(pairs, 20)}."
        )
