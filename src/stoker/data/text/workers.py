"""Encodes a stream of pieces in batches, in order, on all cores, with a bounded amount of text in flight."""

import math
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

from stoker.data.text.encoders import Encoded, Encoder, make_encoder
from stoker.data.text.pieces import Piece
from stoker.data.tokenizer import Tokenizer
from stoker.runtime.cores import usable_cores
from stoker.runtime.errors import InputError, StokerError

BATCH_CHARACTERS = 2**18
BATCHES_BEFORE_WORKERS = 32
"""A corpus with fewer batches is done before worker processes would have started."""
MAX_WORKERS = 4
"""Each costs memory, and the one reader feeds no more. Further cores go to the tokenizer's threads in each."""

EncodedBatch = tuple[list[Piece], Encoded]

_PIECE_COST = 32  # In characters, so that a batch of very short documents is bounded too.
_encoder: Encoder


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
