"""List the image files in a folder, a tar or a zip, and read them in place."""

import contextlib
import io
import lzma
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, cast

from stoker.data.images.decoding import BrokenImageError, peek_size
from stoker.runtime.errors import InputError

MAX_FILE_BYTES = 1 << 30
# Files with these suffixes are meant as images, so one that can't be decoded is reported, not passed over.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".jp2"}
    | {".ppm", ".pgm", ".pbm", ".heic", ".heif"}
)
# Raw files and video thumbnails look like TIFF and JPEG, but would only yield a preview.
_CAMERA_SUFFIXES = frozenset({".dng", ".cr2", ".nef", ".arw", ".orf", ".rw2", ".pef", ".srw", ".thm"})
_SYSTEM_NAMES = frozenset(
    {"__macosx", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini", "icon\r"}
)
_READ_ERRORS = (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


@dataclass(frozen=True)
class ImageFile:
    """One file, on disk or inside an archive."""

    name: str  # With forward slashes, relative to what the user named.
    size: int
    stamp: str  # Changes when the content may have.
    open: Callable[[], IO[bytes]] = field(repr=False, compare=False)

    @classmethod
    def on_disk(cls, path: Path, name: str) -> "ImageFile":
        """A file that is missing is listed all the same, and is reported with the other broken ones."""
        size, stamp = 0, "missing"
        with contextlib.suppress(OSError, ValueError):
            size, stamp = path.stat().st_size, _stamp(path)
        return cls(name, size, stamp, lambda: path.open("rb"))

    def read(self) -> bytes:
        """The file's bytes, or `BrokenImageError`."""
        if self.size > MAX_FILE_BYTES:
            raise BrokenImageError(f"{self.size:,} bytes is over the limit of 1 GiB a file")
        try:
            with self.open() as stream:
                return stream.read(MAX_FILE_BYTES if self.size == 0 else self.size)
        except (*_READ_ERRORS, RuntimeError, ValueError) as error:
            raise BrokenImageError(f"can't be read ({getattr(error, 'strerror', None) or error})") from error

    def peek_size(self) -> tuple[int, int] | None:
        """Width and height from the header, or None if it has none."""
        with contextlib.suppress(*_READ_ERRORS, RuntimeError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with self.open() as stream:
                return peek_size(stream)
        return None


@dataclass
class Listing:
    """Images in the order that is quickest to read, and the names of the files that are something else."""

    images: list[ImageFile] = field(default_factory=list)
    others: list[str] = field(default_factory=list)


def list_folder(folder: Path) -> Listing:
    """Every image under `folder`, at any depth."""
    return _pick_images(_walk(folder, "", frozenset()))


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Listing]:
    """Every image in a zip or a tar (plain, gzip, bzip2 or xz). Nothing is unpacked to disk."""
    with contextlib.ExitStack() as stack:
        try:
            if tarfile.is_tarfile(path):
                files = _tar_files(stack.enter_context(tarfile.open(path)), _stamp(path))
            else:
                files = _zip_files(stack.enter_context(zipfile.ZipFile(path)), path)
            listing = _pick_images(file for file in files if not any(map(_is_system, file.name.split("/"))))
        except _READ_ERRORS as error:
            raise InputError(
                f"{path} is not a whole tar or zip archive ({error}). If it is one, copy or download it again. "
                "Otherwise give a folder with one subfolder per class, or a CSV of paths and labels."
            ) from error
        yield listing


def _pick_images(files: Iterable[ImageFile]) -> Listing:
    listing = Listing()
    for file in files:
        suffix = PurePosixPath(file.name).suffix.lower()
        if suffix in IMAGE_SUFFIXES or (suffix not in _CAMERA_SUFFIXES and file.peek_size()):
            listing.images.append(file)
        else:
            listing.others.append(file.name)
    return listing


def _is_system(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_mtime_ns}-{status.st_ctime_ns}"


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[ImageFile]:
    """Follows links, which data sets are often made of, but never in a circle."""
    real = folder.resolve()
    if real in ancestors:
        return
    try:
        names = sorted(entry.name for entry in folder.iterdir() if not _is_system(entry.name))
    except OSError as error:
        raise InputError(f"{folder} can't be listed ({error.strerror}). Check its permissions.") from error
    for entry in map(folder.joinpath, names):
        if entry.is_dir():
            yield from _walk(entry, f"{prefix}{entry.name}/", ancestors | {real})
        elif entry.is_file() or not entry.exists():  # A dead link is reported; a pipe would block.
            yield ImageFile.on_disk(entry, prefix + entry.name)


def _member_name(stored: str) -> str:
    return "/".join(part for part in stored.replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _tar_files(archive: tarfile.TarFile, stamp: str) -> Iterator[ImageFile]:
    def open_member(member: tarfile.TarInfo) -> IO[bytes]:
        with contextlib.suppress(KeyError):
            return archive.extractfile(member) or io.BytesIO()
        raise OSError("it is a link to something outside the archive")

    for member in archive:
        if member.isfile() or member.islnk() or member.issym():
            yield ImageFile(_member_name(member.name), member.size, stamp, partial(open_member, member))
    # tarfile takes a missing or damaged header for the end, which would silently drop the remaining classes.
    stream = cast(IO[bytes], archive.fileobj)
    stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")


def _zip_files(archive: zipfile.ZipFile, path: Path) -> Iterator[ImageFile]:
    encrypted, utf8_name = 0x1, 0x800
    for member in archive.infolist():
        if member.flag_bits & encrypted:
            raise InputError(f"{path} is protected by a password. Unpack it, and give the folder.")
        name = member.filename
        if not member.flag_bits & utf8_name:
            with contextlib.suppress(UnicodeError):  # macOS and many Linux tools write UTF-8 without saying so.
                name = name.encode("cp437").decode("utf-8")
        if not name.endswith(("/", "\\")):
            yield ImageFile(_member_name(name), member.file_size, str(member.CRC), partial(archive.open, member))
