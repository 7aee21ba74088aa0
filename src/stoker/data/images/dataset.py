"""From labelled files to checked training and validation sets."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stoker.data.images.cache import ImageCache
from stoker.data.images.layout import TEST, TRAIN, LabelledFile, held_out, some_of
from stoker.data.images.preprocessing import Pixels, Preprocessing
from stoker.data.loader import Integers, scramble
from stoker.runtime import console
from stoker.runtime.errors import InputError, did_you_mean

_LISTED = 1000
_FEW_IMAGES = 1000


@dataclass(frozen=True)
class ImageSet:
    """Decoded images with their names and class numbers."""

    cache: ImageCache
    rows: Integers
    names: list[str]
    labels: Integers
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def pixels(self, index: int) -> Pixels:
        return self.cache[self.rows[index]]

    def fingerprint(self) -> str:
        """A hash of the files' content, order and classes, wherever they are kept."""
        described = self.cache.contents[self.rows].tobytes() + self.labels.tobytes() + ascii(self.classes).encode()
        return hashlib.sha256(described).hexdigest()[:16]

    def with_random_labels(self, share: float, seed: int) -> "ImageSet":
        """Draw the labels of exactly this share of the images from all classes, their own included."""
        places = np.arange(len(self))
        chosen = np.argsort(scramble(places, seed, 0, 0), kind="stable")[: round(share * len(self))]
        labels = self.labels.copy()
        labels[chosen] = scramble(chosen, seed, 0, 1) % len(self.classes)
        return replace(self, labels=labels)


@dataclass(frozen=True)
class _Catalog:
    """Files beside their decoded pictures; a row is a place in both."""

    files: Sequence[LabelledFile]
    cache: ImageCache

    def usable_rows(self, skip_bad_files: bool) -> list[int]:
        """In the order of the names, so that a folder and any archive of it give the same run."""
        problems = self.cache.problems
        report_broken([f"{self.name(row)}: {why}" for row, why in problems.items()], len(self.files), skip_bad_files)
        return sorted((row for row in range(len(self.files)) if row not in problems), key=self.name)

    def name(self, row: int) -> str:
        return self.files[row].file.name

    def take(self, rows: list[int], classes: tuple[str, ...]) -> ImageSet:
        numbers = {name: number for number, name in enumerate(classes)}
        labels = np.array([numbers[self.files[row].label] for row in rows], np.int64)
        return ImageSet(self.cache, np.array(rows, np.int64), [self.name(row) for row in rows], labels, classes)


def load_training_sets(
    files: Sequence[LabelledFile],
    preprocessing: Preprocessing,
    cache_folder: Path,
    *,
    val_fraction: float | None = None,
    skip_bad_files: bool = False,
) -> tuple[ImageSet, ImageSet | None]:
    """Decode everything, and return the training set and the validation set, if there is to be one."""
    classes = training_classes(files)
    val_files = [] if val_fraction == 0 else held_out(files)
    _check_classes(val_files, classes, "the training images")
    splits = {TRAIN, *(item.split for item in val_files)}
    used = [item for item in files if item.split in splits]
    catalog = _Catalog(used, ImageCache.build([item.file for item in used], preprocessing, cache_folder))
    rows = catalog.usable_rows(skip_bad_files)
    train_rows = [row for row in rows if used[row].split == TRAIN]
    if emptied := sorted(set(classes) - {used[row].label for row in train_rows}):
        raise InputError(f"No training image of the class {some_of(emptied)} can be read. Mend or remove the class.")

    val_rows = [row for row in rows if used[row].split != TRAIN]
    if TEST in splits:
        console.warn("There is no val split, so the test split picks the best model, which flatters its score.")
    if val_rows and val_fraction:
        console.warn("The data has a validation split of its own, so --val-fraction is not used.")
    if not val_rows and val_fraction != 0:
        train_rows, val_rows = _split(catalog, train_rows, val_fraction)
    _report_overlap(catalog, train_rows, val_rows)
    return catalog.take(train_rows, classes), catalog.take(val_rows, classes) if val_rows else None


def load_evaluation_set(
    files: Sequence[LabelledFile],
    classes: tuple[str, ...],
    preprocessing: Preprocessing,
    cache_folder: Path,
    *,
    skip_bad_files: bool = False,
) -> ImageSet:
    """The held-out split if the data has one, else all of it, numbered as a model's `classes` are."""
    used = held_out(files) or files
    _check_classes(used, classes, "the model")
    catalog = _Catalog(used, ImageCache.build([item.file for item in used], preprocessing, cache_folder))
    return catalog.take(catalog.usable_rows(skip_bad_files), classes)


def training_classes(files: Sequence[LabelledFile]) -> tuple[str, ...]:
    """The names of the classes, in the order in which they are numbered."""
    classes = tuple(sorted({item.label for item in files if item.split == TRAIN}))
    if len(classes) < 2:
        found = f"only the class {classes[0]}" if classes else "no training split"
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


def _check_classes(files: Sequence[LabelledFile], classes: tuple[str, ...], owner: str) -> None:
    known = set(classes)
    strangers = {item.label: item.file.name for item in files if item.label not in known}
    if strangers:
        name, example = min(strangers.items())
        raise InputError(
            f"The images to be scored have the class {some_of(sorted(strangers))} (as in {example}), which is not "
            f"among the classes of {owner}: {some_of(classes, 10)}.{did_you_mean(name, classes)} "
            "Rename or remove it, or train with it."
        )


def _split(catalog: _Catalog, rows: list[int], fraction: float | None) -> tuple[list[int], list[int]]:
    """Hold out a share of each class, chosen by content so that runs with different seeds are scored alike."""
    fraction = fraction or (0.2 if len(rows) < _FEW_IMAGES else 0.1)
    pictures, contents = catalog.cache.pictures.tolist(), catalog.cache.contents.tolist()
    copies = Counter(pictures[row] for row in rows)
    by_class = defaultdict(list)
    for row in rows:
        by_class[catalog.files[row].label].append(row)
    chosen = set()
    for members in by_class.values():
        members.sort(key=lambda row: (copies[pictures[row]] > 1, contents[row]))  # Copies stay together if they can.
        chosen.update(members[: min(max(1, round(fraction * len(members))), len(members) - 1)])
    if not chosen:
        console.warn("No class has a second image to hold out, so there will be no evaluation.")
    return [row for row in rows if row not in chosen], [row for row in rows if row in chosen]


def _report_overlap(catalog: _Catalog, train_rows: list[int], val_rows: list[int]) -> None:
    pictures = catalog.cache.pictures.tolist()
    seen = {pictures[row]: row for row in train_rows}
    pairs = [f"{catalog.name(row)} = {catalog.name(seen[pictures[row]])}" for row in val_rows if pictures[row] in seen]
    if pairs:
        console.warn(
            f"{len(pairs):,} of {len(val_rows):,} validation images are identical to training images, and such "
            f"duplicates flatter the scores: {some_of(pairs, 20)}."
        )
