"""Decode every image once, into a file that training maps instead of holding in memory."""

import hashlib
import os
import shutil
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from stoker.data.readers import Source
from stoker.models.vision.preprocessing import Pixels, Preprocessing
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_folder, read_json, write_json
from stoker.tasks.classify.images.files import BrokenImageError, decode_image, read_bytes

CACHE_FORMAT = 1
_PIXELS, _INDEX, _ABOUT = "pixels.bin", "index.npy", "about.json"
_ROW = np.dtype([("offset", "<i8"), ("height", "<i4"), ("width", "<i4"), ("content", "<u8"), ("picture", "<u8")])
_MAX_THREADS = 8  # Each holds one full-size picture at a time.


@dataclass(frozen=True)
class Decoded:
    """The outcome for one file: its shrunk picture, or else the reason why there is none."""

    pixels: Pixels
    content: int = 0
    problem: str | None = None


def decode_files(files: Sequence[Source], preprocessing: Preprocessing) -> Iterator[Decoded]:
    """Decode in order on several threads, reading only a few files ahead."""
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    pending: deque[Future[Decoded]] = deque()
    with ThreadPoolExecutor(threads) as pool, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # Remarks on metadata, which name no file.
        for file in files:
            pending.append(pool.submit(_decode, _read(file), preprocessing))  # An archive takes one reader at a time.
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


class ImageCache:
    """The decoded pictures of a list of files, by their place in that list."""

    def __init__(self, folder: Path) -> None:
        about = read_json(folder / _ABOUT)
        index = np.load(folder / _INDEX)
        self.folder = folder
        self.key: str = about["key"]
        """Tells which files it was made from, and at what size."""
        self._layout = np.stack([index["offset"], index["height"], index["width"]], axis=1)
        self.contents = index["content"]
        """A hash of each file's bytes, which no setting or version of a decoder changes."""
        self.pictures = index["picture"]
        """A hash of each file's pixels, the same for copies in other formats or with other metadata."""
        self.problems: dict[int, str] = {int(row): why for row, why in about["problems"].items()}
        size = int((index["height"].astype(np.int64) * index["width"]).sum()) * 3
        self._pixels = np.asarray(np.memmap(folder / _PIXELS, np.uint8, "r", shape=size) if size else ())

    def __len__(self) -> int:
        return len(self.contents)

    def __getitem__(self, row: int) -> Pixels:
        offset, height, width = self._layout[row].tolist()
        return self._pixels[offset : offset + height * width * 3].reshape(height, width, 3)

    @classmethod
    def open(cls, folder: Path, key: str) -> "ImageCache | None":
        """None if it is absent, damaged or of other files. Nothing in it is irreplaceable."""
        try:
            cache = cls(folder)
        except (InputError, OSError, ValueError, EOFError, KeyError, AttributeError):
            return None
        return cache if cache.key == key else None

    @classmethod
    def build(
        cls, files: Sequence[Source], preprocessing: Preprocessing, folder: Path, spare: Path | None = None
    ) -> "ImageCache":
        """Reuse `folder` if it was made from these very files at this size. Else make it anew, or in `spare`."""
        key = _key(files, preprocessing)
        if (cache := cls.open(folder, key)) is not None:
            return cache
        folder = spare / key if spare else folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):  # One rank decodes them, and the others wait.
            if cls.open(folder, key) is None:
                with atomic_folder(folder) as temporary:
                    problems = _fill(temporary, files, preprocessing)
                    write_json(temporary / _ABOUT, {"format_version": CACHE_FORMAT, "key": key, "problems": problems})
            return cls(folder)

    def copy_to(self, folder: Path) -> None:
        """Have `folder` hold this cache."""
        if self.open(folder, self.key) is None:
            with atomic_folder(folder) as temporary:
                shutil.copytree(self.folder, temporary, dirs_exist_ok=True)


def _fill(folder: Path, files: Sequence[Source], preprocessing: Preprocessing) -> dict[int, str]:
    index, problems = np.zeros(len(files), _ROW), {}
    with (folder / _PIXELS).open("wb") as output, console.progress("Decoding images", len(files)) as advance:
        for row, decoded in enumerate(decode_files(files, preprocessing)):
            data = decoded.pixels.tobytes()
            index[row] = (output.tell(), *decoded.pixels.shape[:2], decoded.content, _hash(data))
            output.write(data)
            if decoded.problem:
                problems[row] = decoded.problem
            advance(1)
    np.save(folder / _INDEX, index)
    return problems


def _read(file: Source) -> bytes | BrokenImageError:
    try:
        return read_bytes(file)
    except BrokenImageError as error:
        return error


def _decode(data: bytes | BrokenImageError, preprocessing: Preprocessing) -> Decoded:
    try:
        if isinstance(data, BrokenImageError):
            raise data
        return Decoded(np.asarray(preprocessing.shrink(decode_image(data, preprocessing.edge))), _hash(data))
    except BrokenImageError as error:
        return Decoded(np.zeros((0, 0, 3), np.uint8), problem=str(error))


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def _key(files: Sequence[Source], preprocessing: Preprocessing) -> str:
    digest = hashlib.sha256(repr((CACHE_FORMAT, preprocessing)).encode())
    for file in files:
        digest.update(f"ImageFile(name={file.name!a}, size={file.size}, stamp={file.stamp!a})".encode())
    return digest.hexdigest()
