"""From labelled files to checked sets of decoded images for training, validation and testing."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.data.loader import Integers
from stoker.data.readers import TEST, TRAIN, VAL, LoadReport, Source, some_of
from stoker.models.vision.preprocessing import Pixels, Preprocessing
from stoker.runtime import console
from stoker.runtime.errors import InputError, did_you_mean
from stoker.tasks.classify.images.cache import ImageCache
from stoker.tasks.classify.images.files import LabelledImages
from stoker.tasks.classify.labels import LabelledFile, LabelledSet, label_array, spelt_as

_LISTED = 1000
_FEW_IMAGES = 1000
_FEWEST_TO_VALIDATE = 5  # With fewer, one image moves the recall of its class by a quarter or more.

_SKETCH_EDGE = 16
_SAME_PICTURE = 0.999  # The correlation of two sketches. Saving or scaling a photo again stays above it.
_MOST_DIFFERENCE = 24  # In any level of a pixel, at twice that size. A scratch on a part is more.
_MOST_PAIRS = 10**9  # Some ten seconds. Beyond it, only identical pixels are looked for.
_BLOCK = 2048


@dataclass(frozen=True, kw_only=True)
class ImageSet(LabelledSet):
    """Decoded images with their names and class numbers."""

    cache: ImageCache
    rows: Integers
    originals: Mapping[int, Source] = field(default_factory=dict)
    """The file of each row of the cache, where it is at hand."""

    def pixels(self, index: int) -> Pixels:
        return self.cache[self.rows[index]]

    def fingerprint(self) -> str:
        """A hash of the files' content, order and classes, wherever they are kept."""
        described = self.cache.contents[self.rows].tobytes() + self.labels.tobytes() + ascii(self.classes).encode()
        return hashlib.sha256(described).hexdigest()[:16]


class Splits(NamedTuple):
    train: ImageSet
    val: ImageSet | None
    test: ImageSet | None


@dataclass(frozen=True)
class _Catalog:
    """Files beside their decoded pictures; a row is a place in both."""

    files: Sequence[LabelledFile]
    cache: ImageCache

    def usable_rows(self, skip_bad_files: bool, report: LoadReport, forgiven: str | None = None) -> list[int]:
        """In the order of the names, so that a folder and any archive of it give the same run.

        A broken file of the `forgiven` split is only counted.
        """
        problems = self.cache.problems
        named = [f"{self.name(row)}: {why}" for row, why in problems.items() if self.files[row].split != forgiven]
        report_broken(named, len(self.files), skip_bad_files)
        for row in problems:
            report.leave_out("images that can't be read", self.name(row))
        return sorted((row for row in range(len(self.files)) if row not in problems), key=self.name)

    def name(self, row: int) -> str:
        return self.files[row].file.name

    def class_sizes(self, rows: Iterable[int]) -> Counter[str]:
        return Counter(label for row in rows for label in self.files[row].labels)

    def take(self, rows: list[int], classes: tuple[str, ...], multi_label: bool) -> ImageSet:
        return ImageSet(
            names=[self.name(row) for row in rows],
            labels=label_array([self.files[row].labels for row in rows], classes, multi_label),
            classes=classes,
            cache=self.cache,
            rows=np.array(rows, np.int64),
            originals={row: self.files[row].file for row in rows},
        )


def load_splits(
    found: LabelledImages,
    preprocessing: Preprocessing,
    cache_folder: Path,
    report: LoadReport,
    *,
    val_fraction: float | None = None,
    skip_bad_files: bool = False,
    separate_splits: bool = True,
    spare_folder: Path | None = None,
) -> Splits:
    """Decode everything, and hold out validation images if the data has none.

    With a `spare_folder`, nothing is written in `cache_folder`.
    """
    classes = training_classes(found.files)
    val_split = VAL if separate_splits or any(item.split == VAL for item in found.files) else TEST
    held_out = set() if val_fraction == 0 else {VAL, TEST} if separate_splits else {val_split}
    used = _of_splits(found.files, {TRAIN, *held_out}, report)
    _check_classes([item for item in used if item.split == val_split], classes, "the training images")
    used = _of_known_classes(used, classes, report)
    catalog = _Catalog(used, ImageCache.build([item.file for item in used], preprocessing, cache_folder, spare_folder))
    rows = catalog.usable_rows(skip_bad_files, report, forgiven=TEST if separate_splits else None)
    train = [row for row in rows if used[row].split == TRAIN]
    val = [row for row in rows if used[row].split == val_split]
    test = [row for row in rows if used[row].split not in (TRAIN, val_split)]
    if emptied := sorted(set(classes) - catalog.class_sizes(train).keys()):
        raise InputError(f"No training image of the class {some_of(emptied)} can be read. Mend or remove the class.")

    copies = _find_copies(catalog, train, val) if separate_splits else {}
    if 2 * len(copies) > len(train):
        report.note("The validation data is not used, since it repeats most of the training images.")
        val = []
    if val:
        unused = " --val-fraction is not needed." if val_fraction else ""
        report.note(f"Validation: the {val_split} split ({catalog.name(val[0])}, ...).{unused}")
    elif val_fraction != 0:
        train, val = _hold_out(catalog, train, val_fraction, report)
        copies = _find_copies(catalog, train, val) if separate_splits else {}
    train = _without_copies(catalog, train, _find_copies(catalog, train, test) | copies, report)
    if test:
        report.note(f"The test split ({catalog.name(test[0])}, ...) is scored once, at the end.")

    held = (catalog.take(rows, classes, found.multi_label) if rows else None for rows in (val, test))
    splits = Splits(catalog.take(train, classes, found.multi_label), *held)
    _describe(splits, report)
    return splits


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
    """The validation split, else the test split, else all of it, numbered as a model's `classes` are."""
    if not found.files:
        raise InputError("--include and --exclude leave no image to score. Check the patterns.")
    split = min({item.split for item in found.files}, key=(VAL, TEST, TRAIN).index)
    used = spelt_as(_of_splits(found.files, {split}, report), classes)
    if not multi_label and (odd := next((item for item in used if len(item.labels) != 1), None)):
        raise InputError(
            f"{odd.file.name} has {len(odd.labels)} labels, and the model was trained to give exactly one. "
            "Score it on images with one label each."
        )
    _check_classes(used, classes, "the model")
    catalog = _Catalog(used, ImageCache.build([item.file for item in used], preprocessing, cache_folder))
    return catalog.take(catalog.usable_rows(skip_bad_files, report), classes, multi_label)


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
    console.say(f"{text}\nGoing on without them.")


def _of_splits(files: Sequence[LabelledFile], splits: set[str], report: LoadReport) -> list[LabelledFile]:
    for item in files:
        if item.split not in splits:
            report.leave_out(f"images of the {item.split} split", item.file.name)
    return [item for item in files if item.split in splits]


def _of_known_classes(files: Sequence[LabelledFile], classes: Sequence[str], report: LoadReport) -> list[LabelledFile]:
    """A test split does not stop a run: competitions fill its labels with placeholders."""
    known = set(classes)
    for item in files:
        if not known.issuperset(item.labels):
            report.leave_out("test images of classes that training lacks", item.file.name)
    return [item for item in files if known.issuperset(item.labels)]


def _check_classes(files: Sequence[LabelledFile], classes: tuple[str, ...], owner: str) -> None:
    known = set(classes)
    strangers = {label: item.file.name for item in files for label in item.labels if label not in known}
    if strangers:
        name, example = min(strangers.items())
        raise InputError(
            f"The images to be scored have the class {some_of(sorted(strangers))} (as in {example}), which is not "
            f"among the classes of {owner}: {some_of(classes)}.{did_you_mean(name, classes)} "
            "Rename or remove it, or train with it."
        )


def _hold_out(
    catalog: _Catalog, rows: list[int], fraction: float | None, report: LoadReport
) -> tuple[list[int], list[int]]:
    """Hold out a share of each class, chosen by content so that runs with different seeds are scored alike.

    An image with several labels counts for the rarest of them.
    """
    fraction = fraction or (0.2 if len(rows) < _FEW_IMAGES else 0.1)
    pictures = catalog.cache.pictures.tolist()
    contents = catalog.cache.contents.tolist()
    copies = Counter(pictures[row] for row in rows)
    sizes = catalog.class_sizes(rows)
    by_class = defaultdict(list)
    for row in rows:
        by_class[min(catalog.files[row].labels, key=sizes.__getitem__, default=None)].append(row)
    chosen = set()
    for members in by_class.values():
        members.sort(key=lambda row: (copies[pictures[row]] > 1, contents[row]))  # Copies stay together if they can.
        chosen.update(members[: min(max(1, round(fraction * len(members))), len(members) - 1)])
    # A label that is never an image's rarest could have gone to validation whole.
    lost = set(sizes) - catalog.class_sizes(set(rows) - chosen).keys()
    chosen = {row for row in chosen if lost.isdisjoint(catalog.files[row].labels)}
    if chosen:
        report.note(f"Validation: {fraction:.0%} of each class, since the data has no split for it.")
    else:
        report.note("No class has a second image to hold out, so there will be no evaluation.")
    return [row for row in rows if row not in chosen], [row for row in rows if row in chosen]


def _describe(splits: Splits, report: LoadReport) -> None:
    if splits.train.multi_label:
        counts = splits.train.labels.sum(1)
        report.note(
            f"Each class is a yes or no of its own. Training images with several labels: {(counts > 1).sum():,}; "
            f"with none: {(counts == 0).sum():,}."
        )
    sizes = zip(splits.val.class_sizes().tolist(), splits.val.classes, strict=True) if splits.val else ()
    if small := [f"{name} ({size})" for size, name in sorted(sizes) if size < _FEWEST_TO_VALIDATE]:
        report.note(
            f"Classes with fewer than {_FEWEST_TO_VALIDATE} images to validate on, whose scores say little: "
            f"{some_of(small)}."
        )


def _without_copies(catalog: _Catalog, train: list[int], copies: Mapping[int, int], report: LoadReport) -> list[int]:
    """Copies of held-out images would flatter the scores. A class that is mostly such copies can't spare them."""
    sizes = catalog.class_sizes(train)
    repetitive = {label for label, count in catalog.class_sizes(copies).items() if 2 * count > sizes[label]}
    if repetitive:
        report.note(
            f"Most images of {some_of(sorted(repetitive))} are the same few pictures, in training and held out alike, "
            "so their scores say nothing of new pictures."
        )
    dropped = {row for row in copies if repetitive.isdisjoint(catalog.files[row].labels)}
    for row in sorted(dropped, key=catalog.name):
        pair = f"{catalog.name(row)} = {catalog.name(copies[row])}"
        report.leave_out("training images that are copies of held-out ones", pair)
    return [row for row in train if row not in dropped]


def _find_copies(catalog: _Catalog, train: list[int], held_out: list[int]) -> dict[int, int]:
    """For rows of `train`, a held-out row with the same labels and picture, also in another size or quality."""
    if not held_out:
        return {}
    pictures = catalog.cache.pictures.tolist()
    seen = {pictures[row]: row for row in held_out}
    found = _alike(catalog.cache, train, held_out) if len(train) * len(held_out) <= _MOST_PAIRS else {}
    found |= {row: seen[pictures[row]] for row in train if pictures[row] in seen}
    return {row: twin for row, twin in found.items() if catalog.files[row].labels == catalog.files[twin].labels}


def _alike(cache: ImageCache, train: list[int], held_out: list[int]) -> dict[int, int]:
    held = _sketches(cache, held_out)
    found = {}
    block = min(_BLOCK, _BLOCK**2 // len(held) + 1)
    for start in range(0, len(train), block):
        correlations = _sketches(cache, train[start : start + block]) @ held.T
        for place in np.flatnonzero(correlations.max(1) > _SAME_PICTURE).tolist():
            row, twin = train[start + place], held_out[correlations[place].argmax()]
            first, second = (_shrunk(Image.fromarray(cache[each]), 2 * _SKETCH_EDGE) for each in (row, twin))
            if np.abs(first - second).max() <= _MOST_DIFFERENCE:
                found[row] = twin
    return found


def _shrunk(image: Image.Image, edge: int) -> NDArray[np.float32]:
    return np.asarray(image.resize((edge, edge), Image.Resampling.BILINEAR), np.float32)


def _sketches(cache: ImageCache, rows: list[int]) -> NDArray[np.float32]:
    """Each image as a few grey levels, without its brightness and contrast. A blank one is like no other."""
    levels = np.stack([_shrunk(Image.fromarray(cache[row]).convert("L"), _SKETCH_EDGE).ravel() for row in rows])
    levels -= levels.mean(1, keepdims=True)
    return levels / np.linalg.norm(levels, axis=1, keepdims=True).clip(min=1)
