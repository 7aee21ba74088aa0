"""Image files: which files are images, and the upright 8-bit RGB picture that a viewer would show for each."""

import contextlib
import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath
from statistics import median_low
from typing import IO

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from stoker.data.readers import READ_ERRORS, ReadOptions, Source, is_table, list_files
from stoker.data.readers.listing import list_archive
from stoker.runtime.errors import InputError
from stoker.tasks.classify.labels import LabelledFile

MAX_PIXELS = 80_000_000
# Pillow knows many more, some of which (EPS) are programs that it would hand to an interpreter.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000", "HEIF")

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"over the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"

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


class BrokenImageError(Exception):
    """One file can't be used. The message gives the cause; the caller knows the name."""


def decode_image(data: bytes, needed_edge: int | None = None) -> Image.Image:
    """Decode a whole file, whatever its extension claims.

    With `needed_edge`, a large JPEG is decoded at a fraction of its size, several times faster.
    """
    if not data:
        raise BrokenImageError("the file is empty")
    try:
        image = _open(io.BytesIO(data))
        if image.width * image.height > MAX_PIXELS:
            raise BrokenImageError(f"{image.width} x {image.height} pixels is {_TOO_LARGE}")
        if needed_edge:
            image.draft(None, (2 * needed_edge, 2 * needed_edge))  # Twice, to leave the resize something to filter.
        image.load()
        return _turn_upright(_to_rgb(image), _orientation(image))
    except BrokenImageError:
        raise
    except Image.DecompressionBombError as error:
        raise BrokenImageError(f"its size is {_TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        raise BrokenImageError(_explain_unknown(data)) from error
    except Exception as error:  # Pillow's decoders signal damage with a dozen exception types.
        if "MAX_TEXT" in str(error):
            raise BrokenImageError("its metadata is over the limit of 64 MB; save it without") from error
        raise BrokenImageError(f"damaged or cut short ({error})") from error


def _open(stream: IO[bytes]) -> Image.Image:
    return Image.open(stream, formats=_readable_formats())


@cache
def _readable_formats() -> list[str]:
    """Set Pillow up, and name those of `FORMATS` that it has a decoder for."""
    Image.init()
    # Editors store histories and colour profiles beyond the 1 MB that Pillow allows one chunk. Their sum stays bounded.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    with contextlib.suppress(ImportError):
        import pi_heif

        pi_heif.register_heif_opener()
    return [name for name in FORMATS if name in Image.OPEN]


def _explain_unknown(data: bytes) -> str:
    is_heic = data[4:8] == b"ftyp" and data[8:12] in (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
    if is_heic and "HEIF" not in _readable_formats():
        return "HEIC needs an extra: pip install 'stoker[heic]'"
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the image itself; run `git lfs pull`"
    return "not an image, or its header is damaged"


def _orientation(image: Image.Image) -> object:
    # Read after loading, by when the TIFF decoder has applied and removed its own. Bad metadata spoils no pixels.
    with contextlib.suppress(Exception):
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def _turn_upright(image: Image.Image, orientation: object) -> Image.Image:
    turn = _UPRIGHT.get(orientation) if isinstance(orientation, int) else None
    return image if turn is None else image.transpose(turn)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image.convert("RGBA")
    paper = Image.new("RGB", image.size, "white")
    paper.paste(layer, mask=layer)
    return paper


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey levels, which Pillow's own conversion would clip at 255."""
    levels = np.nan_to_num(np.array(image, dtype=np.float32), copy=False, posinf=0, neginf=0)
    if image.mode.startswith("I;16") or image.format in ("PNG", "PPM"):
        white = 65535.0
    else:  # 32-bit and floating-point files don't state their range.
        brightest = float(levels.max())
        white = next((limit for limit in (1.0, 255.0, 65535.0) if brightest <= limit), brightest)
    if "transparency" in image.info:
        levels[levels == image.info["transparency"]] = white
    return Image.fromarray(np.rint(levels * (255 / white)).clip(0, 255).astype(np.uint8))


@dataclass(frozen=True)
class LabelledImages:
    """A data set's images, in the order that is quickest to read. Without splits, all are for training."""

    files: Sequence[LabelledFile]
    multi_label: bool = False
    """Whether an image may have any number of labels, rather than exactly one."""
    from_table: bool = False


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
    # Pillow signals damage with a dozen exception types.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), file.open() as stream:
        return _open(stream).size
    return None


def typical_edge(files: Sequence[LabelledFile]) -> int | None:
    """The median shorter edge, from the headers of a few files."""
    names = sorted(item.file.name for item in files)  # The same sample from a folder and from an archive of it.
    sample = set(names[:: max(1, len(names) // _SIZE_SAMPLE)])
    edges = [min(size) for item in files if item.file.name in sample and (size := stored_size(item.file))]
    return median_low(edges) if edges else None
