"""Encodes a stream of texts in batches, on all cores, to the ids that the tokenizer itself gives for the uncut text."""

import math
import os
import re
import signal
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import numpy as np

from stoker.data.text.documents import Piece
from stoker.data.text.special_tokens import marker_pattern
from stoker.data.text.vocabulary import CODE_POINTS, code_points
from stoker.data.tokenizer import Tokenizer
from stoker.runtime.cores import usable_cores
from stoker.runtime.errors import StokerError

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

EncodedBatch = tuple[list[Piece], Callable[[], Encoded]]
"""Pieces, and a call that gives their ids, or raises if the tokenizer refuses one of them."""

_PIECE_COST = 32  # In characters, so that a batch of very short documents is bounded too.
_encoder: Encoder


def make_encoder(tokenizer: Tokenizer, parse_special: bool = False) -> Encoder:
    """The fastest way that is exact for this tokenizer."""
    if parse_special:
        return _parsing_encoder(tokenizer)
    if tokenizer.is_character_level and tokenizer.unknown_id is not None:
        return _character_encoder(tokenizer)
    gaps = word_gaps(tokenizer.definition)
    return WordEncoder(tokenizer, gaps) if gaps else PlainEncoder(tokenizer)


def _parsing_encoder(tokenizer: Tokenizer) -> Encoder:
    """Turns text that spells a special token into that token. Batches that have none take the faster way."""
    markers = marker_pattern(tokenizer.special_tokens)
    parsing = PlainEncoder(tokenizer.parsing())
    usual = make_encoder(tokenizer)
    return lambda texts, befores: (parsing if any(map(markers.search, [*texts, *befores])) else usual)(texts, befores)


def _character_encoder(tokenizer: Tokenizer) -> Encoder:
    ids = np.full(CODE_POINTS, tokenizer.unknown_id, tokenizer.dtype)
    for index, token in tokenizer.tokens.items():
        if len(token) == 1:
            ids[ord(token)] = index
    return lambda texts, befores: (ids[code_points("".join(texts))], _lengths(texts))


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

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode = tokenizer.encode_quietly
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


def _lengths(items: Sequence[Sequence[Any]]) -> np.ndarray:
    return np.fromiter(map(len, items), np.int64, len(items))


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
        yield batch, partial(encoder, *_texts(batch))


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
    # Forking is not safe once threads have started, and multiprocessing's "spawn" would run the user's script again.
    from loky import BrokenProcessPool, ProcessPoolExecutor

    workers = min(usable_cores(), MAX_WORKERS)
    threads = math.ceil(usable_cores() / workers)
    pool = ProcessPoolExecutor(
        workers,
        initializer=_start_worker,
        initargs=(tokenizer_folder, parse_special, os.getpid()),
        env={"RAYON_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": str(threads > 1).lower()},
    )
    jobs = ((batch, pool.submit(_encode, *_texts(batch))) for batch in batches)
    try:
        with _interrupts_deferred():
            waiting = deque(islice(jobs, 3 * workers))
        while waiting:
            waiting.extend(islice(jobs, 1))
            batch, job = waiting.popleft()
            if isinstance(error := job.exception(), BrokenProcessPool):
                raise error
            yield batch, job.result
    except BrokenProcessPool as error:
        raise StokerError(
            "A tokenizing process was killed, perhaps for lack of memory. Nothing was written."
        ) from error
    finally:
        pool.shutdown()


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Processes started meanwhile inherit the mask, so Ctrl-C cannot catch them while they import."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # Else the first worker's start would start it, and that lifts the mask.
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _start_worker(tokenizer_folder: Path, parse_special: bool, parent: int) -> None:
    global _encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the parent deals with it.
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    _encoder = make_encoder(Tokenizer.load(tokenizer_folder), parse_special)


def _end_with(parent: int) -> None:
    import psutil

    with suppress(psutil.NoSuchProcess):
        while psutil.Process(parent).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def _encode(texts: list[str], befores: list[str]) -> Encoded:
    return _encoder(texts, befores)
