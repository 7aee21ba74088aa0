"""Encodes a stream of texts in batches, on all cores, to the ids that the tokenizer itself gives for the uncut text."""

import math
import os
import re
import signal
import threading
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from stoker.data.text.documents import Piece
from stoker.data.text.special_tokens import marker_pattern
from stoker.data.text.vocabulary import CODE_POINTS, code_points
from stoker.data.tokenizer import Tokenizer
from stoker.runtime.cores import usable_cores
from stoker.runtime.errors import InputError, StokerError

Encoded = tuple[np.ndarray, np.ndarray]
"""The ids of all the texts in a row, and how many each text has."""
Encoder = Callable[[Sequence[str], Sequence[str]], Encoded]
"""Takes texts, and for each the text just before it in its document."""

CACHED_WORDS = 400_000
_LONGEST_CACHED_WORD = 40

# The splitting rule of Llama 3, and of Qwen with single digits. It joins line breaks to the punctuation before them.
_LLAMA_RULE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPACE_SEPARATED_RULES = (_LLAMA_RULE, _LLAMA_RULE.replace("{1,3}", ""))

BATCH_CHARACTERS = 2**18
BATCHES_BEFORE_WORKERS = 32
"""A corpus with fewer batches is done before worker processes would have started."""
MAX_WORKERS = 4
"""Each costs memory, and the one reader feeds no more. Further cores go to the tokenizer's threads in each."""

EncodedBatch = tuple[list[Piece], Encoded]

_PIECE_COST = 32  # In characters, so that a batch of very short documents is bounded too.
_encoder: Encoder


def make_encoder(tokenizer: Tokenizer, parse_special: bool = False) -> Encoder:
    """The fastest way that is exact for this tokenizer."""
    if parse_special:
        return MarkerEncoder(tokenizer)
    if tokenizer.is_character_level and tokenizer.unknown_id is not None:
        return CharacterEncoder(tokenizer, tokenizer.unknown_id)
    gaps = word_gaps(tokenizer.definition)
    return WordEncoder(tokenizer, gaps) if gaps else PlainEncoder(tokenizer)


def word_gaps(definition: dict[str, Any]) -> str:
    """The white space before which this tokenizer always starts afresh, if it follows something visible.

    Only pipelines whose rules are known qualify. In each, the normalizer works character by character, no rule
    matches a visible character followed by one of these gaps, and no rule looks back. The model then sees the same
    pre-tokens whether or not the text is cut there.
    """
    normalizer = (definition["normalizer"] or {}).get("type")
    outer = definition["pre_tokenizer"] or {"type": None}
    *steps, last = outer.get("pretokenizers") or [outer]
    if not all(token["special"] for token in definition["added_tokens"]):
        return ""
    if last["type"] == "BertPreTokenizer" and not steps and normalizer in (None, "BertNormalizer"):
        return " \n"
    if last["type"] != "ByteLevel" or last["add_prefix_space"] or normalizer not in (None, "NFC"):
        return ""
    if last["use_regex"]:
        return " \n" if all(step["type"] == "Digits" for step in steps) else ""
    known = [
        [{"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": False}]
        for rule in _SPACE_SEPARATED_RULES
    ]
    return " " if steps in known else ""


class CharacterEncoder:
    """Looks every character up in a table."""

    def __init__(self, tokenizer: Tokenizer, unknown_id: int) -> None:
        self._ids = np.full(CODE_POINTS, unknown_id, tokenizer.dtype)
        for index, token in tokenizer.tokens.items():
            if len(token) == 1:
                self._ids[ord(token)] = index

    def __call__(self, texts: Sequence[str], befores: Sequence[str]) -> Encoded:
        return self._ids[code_points("".join(texts))], _lengths(texts)


class WordEncoder:
    """Has the tokenizer encode each distinct word once, and remembers a bounded number of the answers."""

    def __init__(self, tokenizer: Tokenizer, gaps: str) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, bytes] = {}
        # A word is gaps and then other characters. If those end in some other white space, it goes on.
        gap, other = f"[{gaps}]", f"[^{gaps}]"
        self._word = re.compile(rf"{gap}*+{other}++(?:(?<=\s){gap}++{other}*+)*+|{gap}+")

    def __call__(self, texts: Sequence[str], befores: Sequence[str]) -> Encoded:
        known, native = self._known, self._tokenizer.dtype.newbyteorder("=")
        if len(known) > CACHED_WORDS:
            known.clear()  # The common words are back within one batch.
        words = list(map(self._word.findall, texts))
        new = list(set(chain.from_iterable(words)).difference(known))
        for word, ids in zip(new, self._tokenizer.encode_quietly(new), strict=True):
            known[word] = array(native.char, ids).tobytes()
        packed = [b"".join(map(known.__getitem__, row)) for row in words]
        for word in new:
            if len(word) > _LONGEST_CACHED_WORD:
                del known[word]
        return np.frombuffer(b"".join(packed), native), _lengths(packed) // native.itemsize


class PlainEncoder:
    """Hands whole texts to the tokenizer."""

    def __init__(self, tokenizer: Tokenizer, *, parse_special: bool = False) -> None:
        self._encode = partial(tokenizer.encode_quietly, parse_special=parse_special)
        self._dtype = tokenizer.dtype

    def __call__(self, texts: Sequence[str], befores: Sequence[str]) -> Encoded:
        # Many tokenizers put a space before a text, so a later piece is encoded behind its context.
        rows = self._encode([before + text for before, text in zip(befores, texts, strict=True)])
        for number, before in enumerate(befores):
            if before:
                rows[number] = self._without_context(rows[number], before, texts[number])
        return np.fromiter(chain.from_iterable(rows), self._dtype), _lengths(rows)

    def _without_context(self, row: list[int], before: str, text: str) -> list[int]:
        """If a token spans the cut, a stand-in for the context still keeps a space from being made up there."""
        encode = self._encode
        for context in (before, "0", "\n"):
            [prefix], [ids] = encode([context]), [row] if context is before else encode([context + text])
            if ids[: len(prefix)] == prefix:
                return ids[len(prefix) :]
        return encode([text])[0]


class MarkerEncoder:
    """Turns text that spells a special token into that token. Batches that have none take the faster way."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._markers = marker_pattern(tokenizer.special_tokens)
        self._parsing = PlainEncoder(tokenizer, parse_special=True)
        self._usual = make_encoder(tokenizer)

    def __call__(self, texts: Sequence[str], befores: Sequence[str]) -> Encoded:
        has_markers = any(map(self._markers.search, chain(texts, befores)))
        return (self._parsing if has_markers else self._usual)(texts, befores)


def _lengths(items: Sequence[Sequence[Any]]) -> np.ndarray:
    return np.fromiter(map(len, items), np.int64, len(items))


class EncodingError(InputError):
    """The tokenizer refused something in a batch."""

    def __init__(self, cause: InputError, batch: list[Piece]) -> None:
        super().__init__(str(cause))
        self.batch = batch


def encode_pieces(
    pieces: Iterable[Piece], tokenizer: Tokenizer, saved_in: Path, parse_special: bool = False
) -> Generator[EncodedBatch, None, None]:
    """Each batch of pieces with its ids. Worker processes load the tokenizer from the folder it is `saved_in`."""
    batches = _batches(pieces)
    first = deque(islice(batches, BATCHES_BEFORE_WORKERS))
    is_large = len(first) == BATCHES_BEFORE_WORKERS
    batches = chain((first.popleft() for _ in range(len(first))), batches)
    if is_large and usable_cores() > 1 and not tokenizer.is_character_level:
        yield from _in_workers(batches, saved_in, parse_special)
        return
    encoder = make_encoder(tokenizer, parse_special)
    for batch in batches:
        try:
            yield batch, encoder(*_texts(batch))
        except InputError as error:
            raise EncodingError(error, batch) from error


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + _PIECE_COST
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _texts(batch: list[Piece]) -> tuple[list[str], list[str]]:
    return [piece.text for piece in batch], [piece.before for piece in batch]


def _in_workers(batches: Iterator[list[Piece]], tokenizer_folder: Path, parse_special: bool) -> Iterator[EncodedBatch]:
    import multiprocessing
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    workers = min(usable_cores(), MAX_WORKERS)
    threads = math.ceil(usable_cores() / workers)
    # Forking is not safe once the tokenizer or torch has started threads.
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("spawn"), _start_worker, (tokenizer_folder, threads, parse_special)
    )
    jobs = ((batch, pool.submit(_encode, *_texts(batch))) for batch in batches)
    try:
        with _interrupts_deferred():
            waiting = deque(islice(jobs, 3 * workers))
        while waiting:
            waiting.extend(islice(jobs, 1))
            batch, job = waiting.popleft()
            if isinstance(error := job.exception(), InputError):
                raise EncodingError(error, batch) from error
            yield batch, job.result()
    except BrokenExecutor as error:
        raise StokerError(
            "A tokenizing process was killed, perhaps for lack of memory. Nothing was written."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Processes started meanwhile inherit the mask, so Ctrl-C cannot catch them while they import."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _start_worker(tokenizer_folder: Path, threads: int, parse_special: bool) -> None:
    global _encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the parent deals with it.
    os.environ.update(RAYON_NUM_THREADS=str(threads), TOKENIZERS_PARALLELISM=str(threads > 1).lower())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _encoder = make_encoder(Tokenizer.load(tokenizer_folder), parse_special)


def _end_with_parent() -> None:
    import multiprocessing

    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode(texts: list[str], befores: list[str]) -> Encoded:
    return _encoder(texts, befores)
