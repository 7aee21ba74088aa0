"""Which files are images, and their bytes."""

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from statistics import median_low

from stoker.data.readers import READ_ERRORS, ReadOptions, Source, is_table, list_files
from stoker.data.readers.listing import list_archive
from stoker.runtime.errors import InputError
from stoker.tasks.classify.images.decoding import BrokenImageError, peek_size

MAX_FILE_BYTES = 1 << 30
# Files with these suffixes are meant as images, so one that can't be decoded is reported, not passed over.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".jp2"}
    | {".ppm", ".pgm", ".pbm", ".heic", ".heif"}
)
# Raw files and video thumbnails look like TIFF and JPEG, but would only yield a preview.
_CAMERA_SUFFIXES = frozenset({".dng", ".cr2", ".nef", ".arw", ".orf", ".rw2", ".pef", ".srw", ".thm"})
_SIZE_SAMPLE = 25
_FAULTS = (*READ_ERRORS, RuntimeError, ValueError)


@dataclass(frozen=True)
class LabelledFile:
    """An image file with its classes, and the split that the data puts it in."""

    file: Source
    labels: tuple[str, ...]
    split: str


@dataclass(frozen=True)
class LabelledImages:
    """A data set's images, in the order that is quickest to read. Without splits, all are for training."""

    files: Sequence[LabelledFile]
    multi_label: bool = False
    """Whether an image may have any number of labels, rather than exactly one."""


def list_all(path: Path, read_options: ReadOptions) -> list[Source]:
    """The files of a folder, or of an archive by any name, whatever --include and --exclude say."""
    read_options = replace(read_options, include=(), exclude=())
    if path.is_dir():
        return list_files(path, read_options)
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, and images are read more than once. Save it to a file.")
    archive = Source.on_disk(path)
    members = list_archive(archive, read_options, in_order=True)
    # Tables are read back and forth, which a compressed tar is quick at only once it is unpacked.
    return list_archive(archive, read_options.quietly()) if any(map(is_table, members)) else members


def is_image(file: Source) -> bool:
    """Whether a file is named like an image or begins like one."""
    suffix = PurePosixPath(file.name).suffix.lower()
    return suffix in IMAGE_SUFFIXES or (suffix not in _CAMERA_SUFFIXES and stored_size(file) is not None)


def read_bytes(file: Source) -> bytes:
    """The file's bytes, or `BrokenImageError`."""
    if file.size > MAX_FILE_BYTES:
        raise BrokenImageError(f"{file.size:,} bytes is over the limit of 1 GiB a file")
    try:
        with file.open() as stream:
            return stream.read(file.size or MAX_FILE_BYTES)
    except _FAULTS as error:
        raise BrokenImageError(f"can't be read ({getattr(error, 'strerror', None) or error})") from error


def stored_size(file: Source) -> tuple[int, int] | None:
    """Width and height from the header, or None if it has none."""
    with contextlib.suppress(*_FAULTS), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with file.open() as stream:
            return peek_size(stream)
    return None


def typical_edge(files: Sequence[LabelledFile]) -> int | None:
    """The median shorter edge, from the headers of a few files."""
    names = sorted(item.file.name for item in files)  # The same sample from a folder and from an archive of it.
    sample = set(names[:: max(1, len(names) // _SIZE_SAMPLE)])
    edges = [min(size) for item in files if item.file.name in sample and (size := stored_size(item.file))]
    return median_low(edges) if edges else None


def some_of(names: Sequence[str], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
