"""A file as a stream of bytes or of text, wherever it lies and whatever its compression, encoding and line ends."""

import codecs
import hashlib
import io
import lzma
import math
import posixpath
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, Self

from stoker.data.readers.read_options import ReadOptions
from stoker.runtime import console
from stoker.runtime.errors import InputError

BLOCK_BYTES = 2**18
HEAD_BYTES = 2**14
MAX_RECORD_CHARACTERS = 32_000_000
MAX_EXPANSION = 200
ALWAYS_UNPACKED_BYTES = 2**28
READ_ERRORS = (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, NotImplementedError)

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = {name: "\ufeff".encode(name) for name in ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")}
_COMPRESSION = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$")
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
_COMMON_ENCODINGS = ["cp1252", "gbk", "big5", "shift_jis", "euc_kr", "cp1251"]


@dataclass(frozen=True)
class Source:
    """One file, on disk or inside an archive."""

    name: str
    """With forward slashes, relative to what the user named."""
    path: Path
    """For messages. That of an archive's member does not exist."""
    size: int
    stamp: str
    """Changes when the content may have."""
    open: Callable[[], IO[bytes]] = field(repr=False, compare=False)
    allowance: int | None = None
    """For an archive's member, its share of what the archive may unpack to."""

    @classmethod
    def on_disk(cls, path: Path, name: str | None = None) -> Self:
        """A missing file is listed all the same, and is reported when it is read."""
        size = 0
        stamp = "missing"
        with suppress(OSError, ValueError):
            status = path.stat()
            size = status.st_size
            stamp = f"{status.st_mtime_ns}-{status.st_ctime_ns}"
        return cls(name or path.name, path, size, stamp, lambda: path.open("rb"))

    @property
    def max_unpacked(self) -> int:
        """The most bytes that its content may have."""
        return self.allowance or max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * self.size)

    @cached_property
    def suffix(self) -> str:
        """The extension in lower case, behind that of any compression."""
        return posixpath.splitext(_COMPRESSION.sub("", self.path.name.lower()))[1]


class _Nameless(io.RawIOBase):
    """Hides a file's name, so that its content says how it is compressed. Browsers unpack a .gz and keep the name."""

    def __init__(self, file: IO[bytes], advance: Callable[[float], None]) -> None:
        self._file = file
        self._advance = advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(buffer)  # type: ignore[attr-defined]
        self._advance(count)
        return count


def read_blocks(
    source: Source, size: int, advance: Callable[[float], None] = lambda amount: None
) -> Generator[bytes, None, None]:
    """A file's content, decompressed if need be."""
    from xopen import xopen

    try:
        with source.open() as file, xopen(io.BufferedReader(_Nameless(file, advance)), "rb", threads=0) as stream:
            for number, block in enumerate(iter(partial(stream.read, size), b"")):
                check_expansion(source, number * size + len(block))
                yield block
    except InputError:
        raise
    except Exception as error:  # Each decompressor has error classes of its own.
        raise _unreadable(source, error) from error


def _unreadable(source: Source, error: Exception) -> InputError:
    """The refusal of a file whose bytes cannot be had."""
    if isinstance(error, OSError) and error.strerror:
        return InputError(f"Cannot read {source.path}: {error.strerror}. Check the path and its permissions.")
    return InputError(f"{source.path} is cut short or damaged ({error}). Copy or download it again.")


def read_head(source: Source, size: int = HEAD_BYTES) -> bytes:
    """The start of a file's content."""
    with closing(read_blocks(source, size)) as blocks:
        return next(blocks, b"")


def file_digest(source: Source, advance: Callable[[float], None] = lambda amount: None) -> str:
    """A hash of a file's bytes as they are stored."""
    digest = hashlib.sha256()
    try:
        with source.open() as stream:
            while block := stream.read(BLOCK_BYTES):
                digest.update(block)
                advance(len(block))
    except READ_ERRORS as error:
        raise _unreadable(source, error) from error
    return digest.hexdigest()[:16]


def open_seekable(source: Source) -> IO[bytes]:
    """A file's content for reading in any order. That of a compressed one is unpacked to a temporary file."""
    head = read_head(source)
    file = source.open()
    if file.read(HEAD_BYTES) != head:
        file.close()
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.writelines(read_blocks(source, BLOCK_BYTES))
    file.seek(0)
    return file


def check_expansion(source: Source, unpacked_bytes: int) -> None:
    """Refuse a file that would fill the disk or the memory out of all proportion to its size."""
    if unpacked_bytes > source.max_unpacked:
        raise InputError(
            f"{source.path} unpacks to more than the limit of {console.byte_size(source.max_unpacked)} for a "
            "download of its size. If you trust it, unpack it yourself and give the result."
        )


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark declares."""
    return next((encoding for encoding, mark in _MARKS.items() if head.startswith(mark)), None)


def looks_binary(head: bytes, encoding: str | None) -> bool:
    """Whether a file that starts like this is something other than text."""
    text = head.decode(marked_encoding(head) or _with_byte_order(encoding or "utf-8"), "replace")
    return len(_CONTROL.findall(text)) > len(text) / 50 or ("\0" in text and "\ufffd" in text[:-1])


def read_text(source: Source, read_options: ReadOptions, errors: str = "strict") -> Iterator[str]:
    """A file's text in blocks, with no byte-order mark and with every line end as a line feed."""
    with closing(read_blocks(source, BLOCK_BYTES, read_options.advance)) as blocks:
        block = next(blocks, b"")
        encoding = marked_encoding(block) or _unmarked_encoding(source, read_options)
        decoder = codecs.getincrementaldecoder(encoding)(errors)
        line_ends = io.IncrementalNewlineDecoder(None, translate=True)
        offset = 0
        line = 1
        while True:
            try:
                text = line_ends.decode(decoder.decode(block, final=not block), final=not block)
            except UnicodeDecodeError as error:
                raise _undecodable(source, encoding, error, offset + len(block), line) from error
            yield text if offset else text.lstrip("\ufeff")
            if not block:
                return
            offset += len(block)
            line += text.count("\n")
            block = next(blocks, b"")


def read_row_text(source: Source, read_options: ReadOptions) -> Iterator[str]:
    """Where bad rows are skipped, bad bytes pass as halves of characters, and spoil only the row that they are in."""
    return read_text(source, read_options, "surrogateescape" if read_options.skip_bad_rows else "strict")


def read_lines(source: Source, read_options: ReadOptions) -> Iterator[str]:
    """A file's lines with their ends. One longer than a record may be is refused."""
    return chain.from_iterable(_blocks_of_lines(source, read_options))


def _blocks_of_lines(source: Source, read_options: ReadOptions) -> Iterator[list[str]]:
    unfinished: list[str] = []
    number = 1
    for block in read_row_text(source, read_options):
        *lines, rest = block.split("\n")
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished = []
            yield [line + "\n" for line in lines]
        number += len(lines)
        unfinished.append(rest)
        if sum(map(len, unfinished)) > MAX_RECORD_CHARACTERS:
            raise too_long(f"{source.path}, line {number}")
    if any(unfinished):
        yield ["".join(unfinished)]


def too_long(place: str) -> InputError:
    """The refusal of a record beyond the limit."""
    return InputError(
        f"{place}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. Look for a quote or "
        "bracket that is never closed, or split it. For pretraining, a plain text file may be of any size."
    )


def _with_byte_order(encoding: str) -> str:
    """Python's streaming decoders refuse to assume an order for a file with no mark."""
    name = codecs.lookup(encoding).name
    return f"{name}-le" if name in ("utf-16", "utf-32") else encoding


def _unmarked_encoding(source: Source, read_options: ReadOptions) -> str:
    """UTF-8, unless --encoding names another and the file is not UTF-8."""
    if read_options.encoding is None:
        return "utf-8"
    if codecs.lookup(read_options.encoding).name.startswith("utf") or not _is_utf8(source):
        return _with_byte_order(read_options.encoding)
    read_options.report.note(f"Read as UTF-8, which they are, and not as {read_options.encoding}", source.name)
    return "utf-8"


def _is_utf8(source: Source) -> bool:
    """Whether a file decodes, and to more than ASCII."""
    try:
        return False in set(map(str.isascii, codecs.iterdecode(read_blocks(source, BLOCK_BYTES), "utf-8")))
    except UnicodeDecodeError:
        return False


def _undecodable(source: Source, encoding: str, error: UnicodeDecodeError, end: int, line: int) -> InputError:
    """`error.object` holds the bytes that the decoder had in hand, which stop at offset `end` of the file."""
    from charset_normalizer import from_bytes

    data = bytes(error.object)
    line += data[: error.start].decode(encoding, "replace").count("\n")
    sample = b"\n".join(data[data.rfind(b"\n", 0, error.start) + 1 :].split(b"\n", 20)[:20])
    # No threshold, since detection only orders the offers: the person who reads them can tell which makes sense.
    matches = from_bytes(sample, cp_isolation=_COMMON_ENCODINGS, threshold=math.inf)
    shown = data[error.start :][:24].partition(b"\n")[0].removesuffix(b"\r")
    offers = [f"--encoding {match.encoding} reads {shown.decode(match.encoding, 'ignore')!r}" for match in matches]
    return InputError(
        f"{source.path}, line {line}: the bytes {shown[:4].hex(' ')} at offset {end - len(data) + error.start} are "
        f"not valid {encoding.upper()}. If the file is damaged or cut short, mend it there. Otherwise name its "
        f"encoding: {'; '.join(offers[:4]) or 'give --encoding'}."
    )
