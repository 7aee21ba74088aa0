"""A file as a stream of bytes or of text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from stoker.runtime.errors import InputError

BLOCK_BYTES = 2**18
HEAD_BYTES = 2**14
MAX_RECORD_CHARACTERS = 32_000_000

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_BINARY_STARTS = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"\x28\xb5\x2f\xfd", b"\xd0\xcf\x11\xe0")
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
# Detection is a toss-up on a few bytes, so the encodings that people mostly have are tried in order of likelihood.
_USUAL_ENCODINGS = {"gbk": "gb2312", "shift_jis": "shift_jis", "big5": "big5", "cp1252": "cp1252"}


@dataclass(frozen=True)
class Reading:
    """How files are to be read."""

    encoding: str | None = None
    text_field: str | None = None
    advance: Callable[[float], None] = lambda amount: None
    """Told how many more bytes of the file on disk have been read."""
    note: Callable[[str], None] = lambda text: None
    """Told about each choice made on the user's behalf."""

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError) as error:
            raise InputError(
                f"--encoding {self.encoding} is not a text encoding. Use a name such as gbk, cp1252 or shift_jis."
            ) from error


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yield the file's content, decompressed if need be, and the file on disk."""
    try:
        with path.open("rb") as raw:
            start = raw.peek(16)
            decompress = next((reader for mark, reader in _DECOMPRESSORS.items() if start.startswith(mark)), None)
            yield cast(IO[bytes], decompress(raw) if decompress else raw), raw
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
        raise InputError(f"{path} is cut short or damaged ({error}). Copy or download it again.") from error


def read_head(path: Path) -> bytes:
    """The start of a file's content."""
    with open_bytes(path) as (stream, _):
        return stream.read(HEAD_BYTES)


def looks_binary(head: bytes, encoding: str | None) -> bool:
    """Whether a file that starts like this is something other than text."""
    if head.startswith(_BINARY_STARTS) or head[257:263] in (b"ustar\x00", b"ustar "):
        return True
    text = head.decode(_marked(head) or _unmarked_utf16(head) or _with_byte_order(encoding or "utf-8"), "replace")
    return len(_CONTROL.findall(text)) > len(text) / 50 or ("\0" in text and "\ufffd" in text[:-1])


def read_text(path: Path, reading: Reading) -> Iterator[str]:
    """A file's text in blocks, with no byte-order mark and with every line end as a line feed."""
    with open_bytes(path) as (stream, raw):
        block = stream.read(BLOCK_BYTES)
        encoding, head = _choose_encoding(path, block, reading), block[:HEAD_BYTES]
        decoder = codecs.getincrementaldecoder(encoding)()
        line_ends = io.IncrementalNewlineDecoder(None, translate=True)
        offset, lines, reported = 0, 1, 0
        while True:
            try:
                text = line_ends.decode(decoder.decode(block, final=not block), final=not block)
            except UnicodeDecodeError as error:
                raise _undecodable(path, encoding, head, error, offset + len(block), lines) from error
            yield text if offset else text.lstrip("\ufeff")
            if not block:
                return
            reading.advance(raw.tell() - reported)
            offset, lines, reported = offset + len(block), lines + text.count("\n"), raw.tell()
            block = stream.read(BLOCK_BYTES)


def read_lines(path: Path, reading: Reading) -> Iterator[str]:
    """A file's lines with their ends. One longer than a record may be is refused."""
    unfinished: list[str] = []
    number = 1
    for block in read_text(path, reading):
        *lines, rest = block.split("\n")
        if lines:
            lines[0], unfinished = "".join([*unfinished, lines[0]]), []
            yield from (line + "\n" for line in lines)
        number += len(lines)
        unfinished.append(rest)
        if sum(map(len, unfinished)) > MAX_RECORD_CHARACTERS:
            raise too_long(f"{path}, line {number}")
    if any(unfinished):
        yield "".join(unfinished)


def too_long(place: str) -> InputError:
    """The refusal of a record beyond the limit."""
    return InputError(
        f"{place}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. Look for a quote or "
        "bracket that is never closed, or split it. For pretraining, a plain text file may be of any size."
    )


def _marked(head: bytes) -> str | None:
    return next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), None)


def _with_byte_order(encoding: str) -> str:
    """Python's streaming decoders refuse to assume an order for a file with no mark."""
    name = codecs.lookup(encoding).name
    return f"{name}-le" if name in ("utf-16", "utf-32") else encoding


def _unmarked_utf16(head: bytes) -> str | None:
    """Latin text in UTF-16 has a zero in every other byte, and would pass for valid UTF-8."""
    for encoding, low, high in (("utf-16-le", head[::2], head[1::2]), ("utf-16-be", head[1::2], head[::2])):
        if len(high) > 1 and high.count(0) > len(high) * 0.6 and not _CONTROL.search(low.decode("latin-1")[:64]):
            return encoding
    return None


def _is_clearly_utf8(head: bytes) -> bool:
    """Text in another encoding almost never forms several valid multi-byte characters and no invalid one."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return len(text) - len(text.encode("ascii", "ignore")) >= 8


def _choose_encoding(path: Path, head: bytes, reading: Reading) -> str:
    if marked := _marked(head):
        return marked
    if reading.encoding is None:
        if likely := _unmarked_utf16(head[:HEAD_BYTES]):
            raise InputError(
                f"{path} is not UTF-8: from byte offset 0 on, it looks like UTF-16 with no byte-order mark. "
                f"Try --encoding {likely}."
            )
        return "utf-8"
    if not codecs.lookup(reading.encoding).name.startswith("utf") and _is_clearly_utf8(head):
        reading.note(f"Files that are plainly UTF-8 were read as UTF-8, and the others as {reading.encoding}.")
        return "utf-8"
    return _with_byte_order(reading.encoding)


def _undecodable(path: Path, encoding: str, head: bytes, error: UnicodeDecodeError, end: int, lines: int) -> InputError:
    """`error.object` holds the bytes that the decoder had in hand, which stop at offset `end` of the file."""
    data = bytes(error.object)
    line = lines + data[: error.start].decode(encoding, "replace").count("\n")
    problem = (
        f"{path}, line {line}: the bytes {data[error.start : error.start + 4].hex(' ')} at offset "
        f"{end - len(data) + error.start} are not valid {encoding.upper()}."
    )
    was_utf8 = _is_clearly_utf8(head) or _is_clearly_utf8(data[: error.start])
    if was_utf8 or _marked(head) or (encoding != "utf-8" and error.end == len(data)):
        return InputError(f"{problem} The file is damaged, cut short or in mixed encodings: mend it there.")
    start = max(data.rfind(b"\n", 0, error.start) + 1, error.start - 1024)
    if likely := _suggest_encoding(data[start : start + HEAD_BYTES], encoding):
        preview = data[max(start, error.start - 20) : error.start + 40].decode(likely, "ignore").strip()
        return InputError(f"{problem} Try --encoding {likely}, which reads {preview!r} there, or save it as UTF-8.")
    return InputError(f"{problem} Name the file's encoding, as in --encoding cp1252, or save it as UTF-8.")


def _suggest_encoding(sample: bytes, failed: str) -> str | None:
    """An encoding in which the sample makes sense. It is only ever suggested, since detection can be wrong."""
    from charset_normalizer import from_bytes

    if len(sample) == HEAD_BYTES:  # Drop a character that the end of the sample may have halved.
        sample = sample[: sample.rfind(b"\n") + 1] or sample
    high = sum(byte >= 0x80 for byte in sample)
    paired = sum(map(len, re.findall(rb"[\x80-\xff]{2,}", sample)))
    detected = from_bytes(sample).best() if high >= 32 else None
    guesses = {detected.encoding: detected.encoding} if detected else {}
    if paired <= high / 2:  # Single accented letters among Latin ones.
        guesses = {"cp1252": "cp1252"} | guesses
    for name, strict_form in (guesses | _USUAL_ENCODINGS).items():
        try:
            if codecs.lookup(name) != codecs.lookup(failed) and sample.decode(strict_form):
                return "gbk" if name == "gb18030" and "\ufffd" not in sample.decode("gbk", "replace") else name
        except UnicodeError:
            continue
    return None
