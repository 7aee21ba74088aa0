"""The files that a folder, an archive or a pattern holds, without those that are nobody's data.

Archives are read in place, so no member's name ever becomes a path on disk.
"""

import glob
import os
import posixpath
import re
import shutil
import tarfile
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, cast

from stoker.data.readers.read_options import LoadReport, ReadOptions
from stoker.data.readers.streams import READ_ERRORS, Source, check_expansion, open_seekable, read_head
from stoker.runtime.errors import InputError, did_you_mean
from stoker.runtime.files import PathLike
from stoker.runtime.run_folder import LOCK, METRICS, RunFolder

HIDDEN = "hidden files"
IGNORED = "files that .gitignore names"

_GITIGNORE = ".gitignore"
_MAX_GITIGNORE_BYTES = 2**18
_OUR_TEMPORARY = re.compile(r"\..+\.(lock|partial)")
_LOG = re.compile(r"nohup\.out|slurm-[\d_]+\.(out|err)")
_LOG_SUFFIXES = ("", ".txt", ".log", ".out", ".err")
_LOG_HEAD_BYTES = 2**13
_OUR_OUTPUT = re.compile(rb"\n(Tokenized [\d.]+ \w+ of text from|Training [\d, of]+ parameters for( about)?) \d")
_HIDDEN = re.compile(
    r"\..*|~\$.*|__macosx|__pycache__|@eadir|\$recycle\.bin|system volume information|desktop\.ini|thumbs\.db|icon\r",
    re.IGNORECASE | re.DOTALL,
)

Ignores = Sequence[tuple[str, Any]]
"""The rules of each .gitignore from the top down, with the folder that it lies in."""

_ARCHIVE = re.compile(r".*\.(zip|tgz|tbz2?|txz|tzst|tar(\.(gz|gzip|bz2|xz|zstd?))?)", re.IGNORECASE | re.DOTALL)
_MAX_LINKS_IN_A_ROW = 8
_ENCRYPTED = 0x1
_UTF8_NAME = 0x800


def expand(name: PathLike) -> list[Path]:
    """The path itself if it exists, and else what it matches as a pattern, which Windows shells leave to us."""
    path = Path(name).expanduser()
    if str(name) and os.path.lexists(path):
        return [path]
    is_output = cache(lambda folder: folder not in path.parents and is_our_output(folder))
    matches = sorted(map(Path, glob.glob(str(path), recursive=True) if str(name) else ()))  # noqa: PTH207
    if matches := [match for match in matches if not any(map(is_output, [match, *match.parents]))]:
        return matches
    if re.fullmatch(r"[^/\\*]+ [^/\\*]+[?!.]", str(name)):
        raise InputError(f"{name!r:.60} is read as a file's name, and there is none. Put the text in a file.")
    if re.search(r"[*?]", str(name)):
        raise InputError(f"No file matches {name}. Check the pattern; ** matches folders at any depth.")
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    raise InputError(f"{name} does not exist. Check the path.{did_you_mean(path.name, neighbours)}")


def list_files(
    path: Path, read_options: ReadOptions, *, in_order: bool = False, gitignore: bool = False
) -> list[Source]:
    """The files of a folder in sorted order, those of an archive in its own, or else the file itself.

    `in_order` promises to read them front to back, which saves unpacking a compressed tar.
    """
    if path.is_dir():
        files = _walk(path, "", frozenset(), [] if gitignore else None, read_options)
        return choose(files, read_options)
    source = Source.on_disk(path)
    if not path.is_file() or not _holds_archive(source):
        return [source]
    return list_archive(source, read_options, in_order=in_order, gitignore=gitignore)


def list_archive(
    source: Source, read_options: ReadOptions, *, in_order: bool = False, gitignore: bool = False, prefix: str = ""
) -> list[Source]:
    """The files of a zip or a tar, whatever it is called, in its own order. It stays open while any is kept."""
    try:
        members = list(
            _tar_members(source, read_options, in_order) if _is_tar(source) else _zip_members(source, read_options)
        )
    except (*READ_ERRORS, UnicodeError) as error:
        raise InputError(
            f"{source.path} is not a whole tar or zip archive ({error}). Copy or download it again."
        ) from error
    total = sum(member.size for member in members)
    check_expansion(source, total)
    # Members may be compressed themselves, and together they get no more room than the archive has.
    members = [
        replace(member, name=prefix + member.name, allowance=member.size * source.max_unpacked // max(total, 1))
        for member in _visible(members, read_options.report, gitignore)
    ]
    return choose(members, read_options)


def open_archives(files: Iterable[Source], read_options: ReadOptions, *, gitignore: bool = False) -> list[Source]:
    """The files with each archive among them replaced by its members. Archives in those stay closed."""
    opened = []
    for file in files:
        if is_archive(file):
            opened += list_archive(file, read_options, gitignore=gitignore, prefix=f"{file.name}/")
        else:
            opened.append(file)
    return opened


def choose(files: Iterable[Source], read_options: ReadOptions) -> list[Source]:
    """Those of the files that --include and --exclude let through."""
    if not read_options.include and not read_options.exclude:
        return list(files)
    is_included = _matcher(read_options.include or ["*"])
    is_excluded = _matcher(read_options.exclude)
    chosen = []
    for file in files:
        if is_excluded(file):
            read_options.report.leave_out("files that --exclude names", file.name)
        elif is_included(file) or is_archive(file):  # Its members are chosen when it is opened.
            chosen.append(file)
        else:
            read_options.report.leave_out("files that --include does not name", file.name)
    return chosen


def is_our_output(path: Path) -> bool:
    """Runs and prepared folders often lie beside their data, and a second start must find the same input."""
    if not path.is_dir():
        return False
    prepared = (path / "meta.json").is_file() and (path / "train.bin").is_file()
    return prepared or (path / LOCK).is_file() or ((path / METRICS).is_file() and RunFolder(path).exists())


def is_log(file: Source) -> bool:
    """Whether this command's output goes to the file, as with `stoker pretrain . > train.log`, or an earlier one's."""
    if _LOG.fullmatch(file.path.name):
        return True
    with suppress(OSError):  # An archive's member is not on disk, and standard output may be closed.
        status = file.path.stat()
        if file.suffix in _LOG_SUFFIXES:
            with file.open() as stream:
                if _OUR_OUTPUT.search(b"\n" + stream.read(_LOG_HEAD_BYTES)):
                    return True
        return any(os.path.samestat(os.fstat(descriptor), status) for descriptor in (2, 1))
    return False


def _matcher(globs: Sequence[str]) -> Callable[[Source], bool]:
    """A glob without a slash matches at any depth. One with a slash may begin at any folder on the way to the file."""
    from pathspec import GitIgnoreSpec

    patterns = [Path(pattern).as_posix().lstrip("/") for pattern in globs]
    try:
        names = GitIgnoreSpec.from_lines(pattern for pattern in patterns if "/" not in pattern)
        paths = GitIgnoreSpec.from_lines(f"**/{pattern}" for pattern in patterns if "/" in pattern)
    except (ValueError, re.error) as error:
        raise InputError(f"--include or --exclude has a glob that is not valid ({error}). Mend it.") from error
    return lambda file: names.match_file(file.name) or paths.match_file(file.path)


def _walk(
    folder: Path, prefix: str, ancestors: frozenset[Path], ignores: Ignores | None, read_options: ReadOptions
) -> Iterator[Source]:
    """Follows links, which data sets are often made of, but never in a circle."""
    real = folder.resolve()
    if real in ancestors:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: os.path.normcase(entry.name))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    if ignores is not None and (folder / _GITIGNORE).is_file():
        ignores = [*ignores, (prefix, _ignore_rules(Source.on_disk(folder / _GITIGNORE)))]
    for entry in entries:
        path = folder / entry.name
        is_folder = path.is_dir() if entry.is_symlink() else entry.is_dir()
        name = f"{prefix}{entry.name}/" if is_folder else prefix + entry.name
        if _OUR_TEMPORARY.fullmatch(entry.name) or (is_folder and is_our_output(path)):
            continue
        if _HIDDEN.fullmatch(entry.name):
            read_options.report.leave_out(HIDDEN, name)
        elif ignores and _is_ignored(name, ignores):
            read_options.report.leave_out(IGNORED, name)
        elif is_folder:
            yield from _walk(path, name, ancestors | {real}, ignores, read_options)
        elif entry.is_file(follow_symlinks=False) or path.is_file() or not path.exists():
            yield Source.on_disk(path, name)  # A dead link is reported. A pipe would block, and is passed over.


def _visible(members: Sequence[Source], report: LoadReport, gitignore: bool) -> Iterator[Source]:
    rules = [member for member in members if gitignore and member.path.name == _GITIGNORE]
    rules.sort(key=lambda member: len(member.name))
    ignores = [(member.name.removesuffix(_GITIGNORE), _ignore_rules(member)) for member in rules]
    for member in {member.name: member for member in members}.values():  # A later member replaces its namesake.
        if any(map(_HIDDEN.fullmatch, member.name.split("/"))):
            report.leave_out(HIDDEN, member.name)
        elif _is_ignored(member.name, ignores):
            report.leave_out(IGNORED, member.name)
        else:
            yield member


def _ignore_rules(file: Source) -> Any:
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for line in read_head(file, _MAX_GITIGNORE_BYTES).decode("utf-8-sig", "replace").splitlines():
        with suppress(ValueError, re.error):  # git, too, passes over a line that it cannot parse.
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(patterns)


def _is_ignored(name: str, ignores: Ignores) -> bool:
    """As in git, the deepest .gitignore that speaks of a file decides."""
    answers = (rules.check_file(name[len(top) :]).include for top, rules in reversed(ignores) if name.startswith(top))
    return next((answer for answer in answers if answer is not None), False)


def is_archive(source: Source) -> bool:
    """Whether a file is named like a zip or a tar."""
    return bool(_ARCHIVE.fullmatch(source.path.name))


def _holds_archive(source: Source) -> bool:
    """Whether a file is one, also where a download has lost its extension. Documents are zips too, but have one."""
    if is_archive(source) or source.suffix:
        return is_archive(source)
    with source.open() as file:
        return _is_tar(source) or zipfile.is_zipfile(file)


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
    open_member = cast(Callable[[tarfile.TarInfo], IO[bytes]], archive.extractfile)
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
        with file as packed:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(packed, file)
    archive = zipfile.ZipFile(file)
    weakref.finalize(archive, file.close)
    for member in archive.infolist():
        if member.flag_bits & _ENCRYPTED:
            raise InputError(f"{source.path} is protected by a password. Unpack it, and give the folder.")
        if not member.filename.endswith(("/", "\\")):
            stored = member.filename.encode("utf-8" if member.flag_bits & _UTF8_NAME else "cp437", "replace")
            name = _member_name(stored, read_options.encoding or "cp437")
            yield Source(name, source.path / name, member.file_size, str(member.CRC), partial(archive.open, member))
