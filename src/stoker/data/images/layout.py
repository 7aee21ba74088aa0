"""Work out from what the user named which class and which split each image belongs to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

from stoker.data.images.files import IMAGE_SUFFIXES, ImageFile, Listing, list_folder, open_archive
from stoker.data.images.table import TABLE_SUFFIXES, class_name, read_label_table
from stoker.runtime import console
from stoker.runtime.errors import InputError

TRAIN, VAL, TEST = "train", "val", "test"
_SPLITS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST} | dict.fromkeys(
    ("val", "valid", "validation", "dev", "eval"), VAL
)
_EXPECTED = "Give a folder with one subfolder of images per class, a tar or zip of one, or a CSV of paths and labels."
_SIZE_SAMPLE = 25


@dataclass(frozen=True)
class LabelledFile:
    """An image file with its class and the split that the data puts it in."""

    file: ImageFile
    label: str
    split: str


@contextmanager
def open_labelled_images(path: Path, encoding: str | None = None) -> Iterator[list[LabelledFile]]:
    """The images of a folder, archive or table, readable while the block lasts. Without splits, all are `TRAIN`."""
    if not path.exists():
        raise InputError(f"{path} does not exist. {_EXPECTED}")
    if path.is_dir():
        yield _label_by_folders(list_folder(path), path)
    elif path.suffix.lower() in TABLE_SUFFIXES:
        yield _label_by_table(path, encoding)
    elif path.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"{path} is a single image, with no class. {_EXPECTED}")
    else:
        with open_archive(path) as listing:
            yield _label_by_folders(listing, path)


def held_out(files: Sequence[LabelledFile]) -> list[LabelledFile]:
    """The validation split, or failing that the test split."""
    return [item for item in files if item.split == VAL] or [item for item in files if item.split == TEST]


def typical_edge(files: Sequence[LabelledFile]) -> int | None:
    """The median shorter edge, from the headers of a few files."""
    names = sorted(item.file.name for item in files)  # The same sample from a folder and from an archive of it.
    sample = set(names[:: max(1, len(names) // _SIZE_SAMPLE)])
    edges = [min(size) for item in files if item.file.name in sample and (size := item.file.peek_size())]
    return median_low(edges) if edges else None


def some_of(names: Sequence[str], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def _label_by_table(path: Path, encoding: str | None) -> list[LabelledFile]:
    labelled = []
    for row in read_label_table(path, encoding):
        split = _SPLITS.get(row.split.lower() or TRAIN)
        if split is None:
            raise InputError(f"{path}, line {row.line}: unknown split {row.split!r}. Use train, val or test.")
        labelled.append(LabelledFile(row.file, row.label, split))
    return labelled


def _label_by_folders(listing: Listing, root: Path) -> list[LabelledFile]:
    if not listing.images:
        found = f", only {some_of(listing.others)}" if listing.others else ""
        raise InputError(f"{root} holds no images{found}. {_EXPECTED}")
    folders = _without_wrappers([file.name.split("/")[:-1] for file in listing.images])
    has_splits = _has_splits(folders)
    labelled, left_out = [], []
    for file, parts in zip(listing.images, folders, strict=True):
        split, *inside = [_SPLITS.get(parts[0].lower(), ""), *parts[1:]] if has_splits and parts else [TRAIN, *parts]
        if split and inside:
            labelled.append(LabelledFile(file, class_name(inside[0]), split))
        else:
            left_out.append(file.name)
    if not labelled:
        raise InputError(f"The images in {root} are not in class folders ({some_of(left_out)}). {_EXPECTED}")
    if left_out:
        console.warn(f"Leaving out images that are in no class folder: {some_of(left_out)}.")
    if listing.others:
        console.say(f"Passing over files that are not images: {some_of(listing.others)}.")
    return labelled


def _without_wrappers(folders: list[list[str]]) -> list[list[str]]:
    """Drop the folders that enclose everything, as the top folder of an archive does."""
    while len({parts[0] for parts in folders if parts}) == 1 and any(len(parts) > 1 for parts in folders):
        folders = [parts[1:] for parts in folders]
    return folders


def _has_splits(folders: list[list[str]]) -> bool:
    """Whether the top folders are splits. Beside car/ and plane/, train/ is a class."""
    tops = {_SPLITS.get(parts[0].lower()) for parts in folders if parts}
    inside_train = [parts[1:2] for parts in folders if parts and _SPLITS.get(parts[0].lower()) == TRAIN]
    holds_only_classes = all(inside_train) and len({name for (name,) in inside_train}) > 1
    return len(tops - {None}) > 1 or holds_only_classes
