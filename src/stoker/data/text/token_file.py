"""Flat files of little-endian token ids, and the index that leads from a position in one back to the text."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from stoker.data.tokenizer import Tokenizer
from stoker.runtime import console
from stoker.runtime.errors import InputError

INDEX_ROW = np.dtype([("start", "<i8"), ("line", "<i8"), ("file", "<u4"), ("plain", "<u4")])
"""One for each document, and one for about every 64,000 characters of a long one."""

_CHUNK_BYTES = 2**22


@dataclass(frozen=True, eq=False)
class TokenFile:
    """Token ids mapped from disk, so that neither they nor their index need fit in memory."""

    tokens: np.ndarray
    fingerprint: str
    tokenizer: Tokenizer = field(repr=False)
    files: Sequence[str]
    """The names of the files that the tokens came from."""
    index: np.ndarray | None = None
    offset: int = 0
    """Where `tokens` begins in the file that `index` describes."""

    def __len__(self) -> int:
        return len(self.tokens)

    def sources(self, start: int, stop: int) -> list[str]:
        """Where the tokens from `start` to `stop` came from: "file:line" for each document, or a bare file's name."""
        if self.index is None:
            return list(self.files)
        starts = self.index["start"]  # Bisected by hand, since NumPy would copy the whole column first.
        first = max(bisect_right(starts, self.offset + start) - 1, 0)
        places: dict[tuple[int, int], str] = {}
        for begin, line, file, plain in self.index[first : bisect_left(starts, self.offset + stop)].tolist():
            if plain and begin < self.offset + start:
                line += self.tokenizer.decode(self.tokens[max(begin - self.offset, 0) : start]).count("\n")
            places.setdefault((file, 0 if plain else line), f"{self.files[file]}:{line}" if line else self.files[file])
        return list(places.values())

    def part(self, start: int, stop: int) -> Self:
        """A stretch of this file, without copying it."""
        fingerprint = hashlib.sha256(f"{self.fingerprint} {start} {stop}".encode()).hexdigest()[:16]
        return replace(self, tokens=self.tokens[start:stop], fingerprint=fingerprint, offset=self.offset + start)


class TokenWriter:
    """Writes a token file and its index, and keeps their counts."""

    def __init__(self, tokens: IO[bytes], index: IO[bytes]) -> None:
        self._tokens, self._index, self._digest = tokens, index, hashlib.sha256()
        self._token_count = self._document_count = 0

    def write(self, tokens: np.ndarray, index: np.ndarray, documents: int) -> None:
        """Append tokens. The starts in `index` count from the first of them."""
        index["start"] += self._token_count
        self._index.write(index.tobytes())
        self._tokens.write(data := tokens.tobytes())
        self._digest.update(data)
        self._token_count += len(tokens)
        self._document_count += documents

    def finish(self) -> dict[str, Any]:
        """Drop whatever the file held beyond what was written, and describe the rest."""
        self._tokens.truncate()
        fingerprint = self._digest.hexdigest()[:16]
        return {"tokens": self._token_count, "documents": self._document_count, "fingerprint": fingerprint}


def map_array(path: Path, dtype: np.dtype[Any], offset: int = 0) -> np.ndarray:
    """A file as a read-only array."""
    return np.memmap(path, dtype, "r", offset) if path.stat().st_size else np.empty(0, dtype)


def read_checked(path: Path, dtype: np.dtype[Any], vocab_size: int, offset: int = 0) -> Iterator[np.ndarray]:
    """A token file's ids in chunks. It is refused unless it is a whole number of ids, all within the vocabulary."""
    size = path.stat().st_size - offset
    position = 0
    if size % dtype.itemsize:
        raise InputError(
            f"{path} has {size:,} bytes, which is not a whole number of {dtype.itemsize * 8}-bit token ids. "
            "It is cut short or is not a token file: copy or prepare it again."
        )
    with path.open("rb") as file, console.progress(f"Checking {path.name}", size) as advance:
        file.seek(offset)
        while data := file.read(_CHUNK_BYTES):
            ids = np.frombuffer(data, dtype)
            if ids.max() >= vocab_size or ids.min() < 0:
                first = int(np.argmax((ids >= vocab_size) | (ids < 0)))
                raise InputError(
                    f"{path}: token {position + first:,} has the id {ids[first]}, outside the vocabulary of "
                    f"{vocab_size} tokens. Name the tokenizer that wrote it with --tokenizer, or prepare it again."
                )
            yield ids
            position += len(ids)
            advance(len(data))


def fingerprint_of(chunks: Iterator[np.ndarray]) -> str:
    """The fingerprint that `TokenWriter` gives to the same ids."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk.tobytes())
    return digest.hexdigest()[:16]
