"""The members of a zip or a tar, read in place. No member's name ever becomes a path on disk."""

import posixpath
import re
import shutil
import tarfile
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import IO, cast

from stoker.data.readers.read_options import ReadOptions
from stoker.data.readers.streams import READ_ERRORS, Source, check_expansion, open_seekable, read_head
from stoker.runtime.errors import InputError

_ARCHIVE = re.compile(r".*\.(zip|tgz|tbz2?|txz|tzst|tar(\.(gz|gzip|bz2|xz|zstd?))?)", re.IGNORECASE | re.DOTALL)
_MAX_LINKS_IN_A_ROW = 8
_ENCRYPTED = 0x1
_UTF8_NAME = 0x800


def is_archive(source: Source) -> bool:
    """Whether a file is named like a zip or a tar."""
    return bool(_ARCHIVE.fullmatch(source.path.name))


def holds_archive(source: Source) -> bool:
    """Whether a file is one, also where a download has lost its extension. Documents are zips too, but have one."""
    if is_archive(source) or source.suffix:
        return is_archive(source)
    with source.open() as file:
        return _is_tar(source) or zipfile.is_zipfile(file)


def list_members(archive: Source, read_options: ReadOptions, *, in_order: bool = False) -> list[Source]:
    """The files in an archive, in its own order. It stays open for as long as any of them is kept."""
    try:
        members = list(
            _tar_members(archive, read_options, in_order) if _is_tar(archive) else _zip_members(archive, read_options)
        )
    except (*READ_ERRORS, UnicodeError) as error:
        raise InputError(
            f"{archive.path} is not a whole tar or zip archive ({error}). Copy or download it again."
        ) from error
    total = sum(member.size for member in members)
    check_expansion(archive, total)
    # Members may be compressed themselves, and together they get no more room than the archive has.
    return [replace(member, allowance=member.size * archive.max_unpacked // max(total, 1)) for member in members]


def _is_tar(source: Source) -> bool:
    with suppress(tarfile.HeaderError):
        return bool(tarfile.TarInfo.frombuf(read_head(source)[: tarfile.BLOCKSIZE], "utf-8", "replace"))
    return False


def _member_name(stored: bytes, fallback: str) -> str:
    """macOS and many Linux tools write UTF-8 without saying so, and Windows writes its own code page."""
    try:
        name = stored.decode()
    except UnicodeDecodeError:
        name = stored.decode(fallback, "surrogateescape")
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _tar_members(source: Source, read_options: ReadOptions, in_order: bool) -> Iterator[Source]:
    # A compressed stream seeks backwards by starting over. tarfile itself reads all but zstd.
    in_place = in_order and "zst" not in source.path.suffix.lower()
    file = source.open() if in_place else open_seekable(source)
    archive = tarfile.open(fileobj=file, encoding="utf-8")  # noqa: SIM115
    weakref.finalize(archive, file.close)

    def open_member(member: tarfile.TarInfo) -> IO[bytes]:
        return cast(IO[bytes], archive.extractfile(member))

    unpacked = 0
    for member in archive:
        unpacked += member.size + tarfile.BLOCKSIZE
        check_expansion(source, unpacked)
    by_name = {posixpath.normpath(member.name): member for member in archive}
    for member in archive:
        name = _member_name(member.name.encode(errors="surrogateescape"), read_options.encoding or "utf-8")
        if (content := _behind_links(member, by_name)) and content.isfile():
            yield Source(name, source.path / name, content.size, source.stamp, partial(open_member, content))
        elif content is None:
            read_options.report.leave_out("links that lead out of their archive", name)
    # tarfile takes a missing or damaged header for the end, which would silently drop the remaining files.
    stream = cast(IO[bytes], archive.fileobj)
    stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")


def _behind_links(member: tarfile.TarInfo, by_name: dict[str, tarfile.TarInfo]) -> tarfile.TarInfo | None:
    for _ in range(_MAX_LINKS_IN_A_ROW):
        if not member.issym() and not member.islnk():
            return member
        folder = posixpath.dirname(member.name) if member.issym() else ""
        if (target := by_name.get(posixpath.normpath(posixpath.join(folder, member.linkname)))) is None:
            break
        member = target
    return None


def _zip_members(source: Source, read_options: ReadOptions) -> Iterator[Source]:
    file = source.open()
    if isinstance(file, zipfile.ZipExtFile):  # A zip in a zip would be decompressed anew for each seek.
        file = _spooled(file)
    archive = zipfile.ZipFile(file)
    weakref.finalize(archive, file.close)
    for member in archive.infolist():
        if member.flag_bits & _ENCRYPTED:
            raise InputError(f"{source.path} is protected by a password. Unpack it, and give the folder.")
        if not member.filename.endswith(("/", "\\")):
            stored = member.filename.encode("utf-8" if member.flag_bits & _UTF8_NAME else "cp437", "replace")
            name = _member_name(stored, read_options.encoding or "cp437")
            yield Source(name, source.path / name, member.file_size, str(member.CRC), partial(archive.open, member))


def _spooled(member: IO[bytes]) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    with member:
        shutil.copyfileobj(member, file)
    return file
