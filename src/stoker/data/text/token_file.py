"""Flat files of token ids: stoker's, with an index back to the text, and those of nanoGPT, llm.c and NumPy."""

import hashlib
import pickletools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from stoker.data.text.options import TextOptions
from stoker.data.text.vocabulary import character_tokenizer, number_tokenizer
from stoker.data.tokenizer import Tokenizer, build_tokenizer, is_named
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_file

INDEX_ROW = np.dtype([("start", "<i8"), ("line", "<i8"), ("file", "<u4"), ("plain", "<u4")])
"""One for each document, and one for about every 64,000 characters of a long one."""

_CHUNK_BYTES = 2**22

DEFAULT_TOKENIZER = "openai-community/gpt2"
GPT2_VOCAB_SIZE = 50257
TOKEN_SUFFIXES = (".bin", ".npy")

_MAX_META_BYTES = 2**24
_LLM_C_HEADER_BYTES = 1024
_LLM_C_WIDTHS = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
"""The number and the version with which llm.c's header begins. The count of tokens follows."""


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


def bare_tokenizer(path: Path, options: TextOptions) -> Tokenizer:
    """The tokenizer named, plain numbers if only the vocabulary's size is, nanoGPT's characters, or else GPT-2's."""
    meta = path.with_name("meta.pkl")
    if options.tokenizer in (None, "char") and options.vocab_size is None and meta.is_file():
        console.say(f"Reading {path} as the characters that {meta.name} lists.")
        return Tokenizer(*character_tokenizer(_characters_in(meta)))
    if options.tokenizer is not None and not is_named(options.tokenizer):
        raise InputError(
            f"{path} holds token ids, so there is no text to make a {options.tokenizer} tokenizer from. "
            "Name the one that wrote it with --tokenizer, or give just its --vocab-size."
        )
    if options.tokenizer is None and options.vocab_size not in (None, GPT2_VOCAB_SIZE):
        console.say(f"{path} has no tokenizer, so prompts and samples are token ids written as numbers.")
        return Tokenizer(*number_tokenizer(options.vocab_size or 0))
    if options.tokenizer is None:
        console.say(f"Reading {path} as GPT-2's tokens; --tokenizer names another.")
    return build_tokenizer(options.tokenizer or DEFAULT_TOKENIZER, list, options.vocab_size)


def open_bare(paths: Sequence[Path], tokenizer: Tokenizer, workspace: Path) -> TokenFile:
    """Check every id and map the file. Several files are first joined into one in `workspace`."""
    _check_characters(paths[0], tokenizer)
    layouts = {path: _layout(path, tokenizer) for path in paths}

    def chunks() -> Iterator[np.ndarray]:
        for path in paths:
            dtype, offset = layouts[path]
            for ids in read_checked(path, dtype, tokenizer.vocab_size, offset):
                yield ids.astype(tokenizer.dtype, copy=False)

    fingerprint = fingerprint_of(chunks())
    names = [str(path) for path in paths]
    arrays = [map_array(path, *layouts[path]) for path in paths]
    if len(paths) == 1:
        return TokenFile(arrays[0], fingerprint, tokenizer, names)
    joined = workspace / f"joined-{fingerprint}.bin"
    if not joined.exists():
        with atomic_file(joined) as temporary, temporary.open("wb") as file:
            file.writelines(ids.tobytes() for ids in chunks())
    lengths = np.array([len(array) for array in arrays])
    index = np.zeros(len(paths), INDEX_ROW)
    index["start"] = lengths.cumsum() - lengths
    index["file"] = range(len(paths))
    return TokenFile(map_array(joined, tokenizer.dtype), fingerprint, tokenizer, names, index)


def _layout(path: Path, tokenizer: Tokenizer) -> tuple[np.dtype[Any], int]:
    """The type of a file's ids, and the byte at which they begin."""
    size = path.stat().st_size
    if not size:
        raise InputError(f"{path} is empty. Give a file with token ids in it.")
    if path.suffix.lower() == ".npy":
        return _npy_layout(path)
    header = np.fromfile(path, "<i4", 3).tolist()
    if len(header) < 3 or tuple(header[:2]) not in _LLM_C_WIDTHS:
        return _width(path, tokenizer), 0
    dtype = np.dtype(_LLM_C_WIDTHS[header[0], header[1]])
    if header[2] < 1 or size != _LLM_C_HEADER_BYTES + header[2] * dtype.itemsize:
        raise InputError(f"{path} has {size:,} bytes, but its llm.c header promises {header[2]:,} ids. Copy it again.")
    return dtype, _LLM_C_HEADER_BYTES


def _npy_layout(path: Path) -> tuple[np.dtype[Any], int]:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # The header is a Python literal, and parsing it fails in many ways.
        raise InputError(f"{path} is not a NumPy array of token ids ({error}). Save them with numpy.save.") from error
    if array.dtype.kind not in "iu" or not array.size or not array.flags.c_contiguous:
        raise InputError(
            f"{path} holds {array.dtype} values in the shape {array.shape}. Save token ids as whole numbers, in order."
        )
    return array.dtype, array.offset


def _width(path: Path, tokenizer: Tokenizer) -> np.dtype[Any]:
    """What the vocabulary needs, unless the file plainly has 32 bits for ids that would fit in 16."""
    halves = np.fromfile(path, "<u2", 2**16)
    if tokenizer.dtype.itemsize == 2 and len(halves) >= 64 and len(set(halves[::2])) > 2 and not halves[1::2].any():
        if not halves[2::4].any():
            raise InputError(f"{path} seems to hold 64-bit ids. Save them as {tokenizer.dtype.name}.")
        console.say(f"Every other 16-bit value in {path} is zero, so it is read as 32-bit ids.")
        return np.dtype("<u4")
    return tokenizer.dtype


def _check_characters(path: Path, tokenizer: Tokenizer) -> None:
    meta = path.with_name("meta.pkl")
    if not meta.is_file() or tokenizer.tokens.get(0) == "0":  # Plain numbers stand for any alphabet.
        return
    try:
        alphabet = _characters_in(meta)
    except InputError:
        return
    if any(tokenizer.tokens.get(index) != character for index, character in enumerate(alphabet)):
        raise InputError(
            f"{meta} says that {path.name} holds characters, which the tokenizer in use would read as other text. "
            "Use no other tokenizer or model on it, or move meta.pkl away if it does not describe these tokens."
        )


def _characters_in(meta: Path) -> list[str]:
    """The alphabet in nanoGPT's {"vocab_size": ..., "itos": ..., "stoi": ...}. The pickle is listed, and never run."""
    characters = {}
    with suppress(ValueError, StopIteration), meta.open("rb") as file:
        listing = pickletools.genops(file.read(_MAX_META_BYTES))
        literals = iter([value for code, value, _ in listing if "INT" in code.name or "UNICODE" in code.name])
        table = next(value for value in literals if value in ("itos", "stoi"))  # The second only refers to the first.
        for pair in zip(literals, literals, strict=False):
            index, character = pair if table == "itos" else reversed(pair)
            if not isinstance(character, str) or not isinstance(index, int) or character in ("itos", "stoi"):
                break
            if character != "vocab_size":
                characters[index] = character
    alphabet = [characters.get(index, "") for index in range(len(characters))]
    if not alphabet or any(len(character) != 1 for character in alphabet) or len(set(alphabet)) < len(alphabet):
        raise InputError(
            f"{meta} describes the tokens beside it, but is not nanoGPT's table of characters, and a pickle is never "
            "run. Name the tokenizer with --tokenizer, or give just its --vocab-size."
        )
    return alphabet
