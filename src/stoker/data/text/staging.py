"""Encodes documents into one token file, with a ledger from which the split and the index are then made."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from operator import itemgetter
from pathlib import Path
from typing import IO

import numpy as np

from stoker.data.text.pieces import Documents, Piece
from stoker.data.text.special_tokens import MarkerCount
from stoker.data.text.workers import EncodingError, encode_pieces
from stoker.data.tokenizer import Tokenizer, name_characters
from stoker.runtime.errors import InputError

BUCKETS = 2**20
"""Documents are grouped by a hash of their text, so exact duplicates always share a bucket."""
LONG_DOCUMENT_TOKENS = 10_000

LEDGER_ROW = np.dtype(
    [
        ("length", "<i8"),  # Tokens in the piece.
        ("following", "<i8"),  # Tokens after it in its document.
        ("document_length", "<i8"),
        ("bucket", "<i8"),
        ("file", "<i8"),
        ("line", "<i8"),
        ("plain", "<i8"),
    ]
)

_length = itemgetter(0)


class Staged:
    """Every token of some documents in one file, and a ledger on disk with a row for each piece."""

    def __init__(
        self, path: Path, documents: Documents, tokenizer: Tokenizer, markers: MarkerCount, start_token: bool
    ) -> None:
        """The tokenizer must already be saved beside `path`."""
        self.path, self.ledger_path = path, path.with_suffix(".ledger")
        self._documents, self._tokenizer = documents, tokenizer
        self.document_count = self.token_count = self.text_bytes = self.unknown_count = 0
        self.first_unknown = ""
        self._markers = markers
        # Where the start token is also the end token, as in OPT, one between two documents is enough.
        is_opened = start_token and tokenizer.opening_ids != (tokenizer.end_id,)
        self._opening = tokenizer.opening_ids if is_opened else ()
        self.bucket_tokens = np.zeros(BUCKETS, np.int64)
        self.has_long_document = np.zeros(BUCKETS, bool)
        self._digest = hashlib.blake2s()
        self._open_document: list[tuple[int, int, int, bool]] = []

    def write(self) -> None:
        """Read and encode the documents. Each ends with the end token, unless it is the only one."""
        parse_special = self._documents.markers is not None
        batches = encode_pieces(self._documents.pieces(), self._tokenizer, self.path.parent, parse_special)
        with self.path.open("wb") as tokens, self.ledger_path.open("wb") as ledger, closing(batches):
            try:
                for batch, (ids, lengths) in batches:
                    self._count_unknown(batch, ids, lengths)
                    if self._opening:
                        ids, lengths = self._opened(batch, ids, lengths)
                    ends = np.array([piece.last and not piece.alone for piece in batch])
                    if parse_special and len(ids):  # A text may spell its own end token.
                        ends &= (lengths == 0) | (ids[lengths.cumsum() - 1] != self._tokenizer.end_id)
                    ids = np.insert(ids, lengths.cumsum()[ends], self._tokenizer.end_id)
                    tokens.write(ids.astype(self._tokenizer.dtype, copy=False).tobytes())
                    self._write_rows(ledger, batch, (lengths + ends).tolist())
            except EncodingError as error:
                culprit = next((p for p in error.batch if self._tokenizer.unknown_characters(p.text)), error.batch[0])
                raise InputError(f"{self._place_of_unknown(culprit)}: {error}") from error

    def ledger(self, rows: int) -> Iterator[np.ndarray]:
        """The ledger, so many rows at a time."""
        with self.ledger_path.open("rb") as file:
            while data := file.read(rows * LEDGER_ROW.itemsize):
                yield np.frombuffer(data, LEDGER_ROW)

    def _opened(self, batch: list[Piece], ids: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With the start token before each document that does not spell its own."""
        starts = lengths.cumsum() - lengths
        is_spelt = (lengths > 0) & (np.append(ids, 0)[starts] == self._opening[0])
        opens = np.array([not piece.before for piece in batch]) & ~is_spelt
        count = len(self._opening)
        opened = np.insert(ids, starts[opens].repeat(count), np.tile(self._opening, opens.sum()))
        return opened, lengths + count * opens

    def _write_rows(self, ledger: IO[bytes], batch: list[Piece], lengths: list[int]) -> None:
        """A document's rows wait until it ends, because only then are its length and hash known."""
        finished = []
        for piece, length in zip(batch, lengths, strict=True):
            self._markers.add(piece.text, piece.before)
            text = piece.text.encode()
            self._digest.update(text)
            self.text_bytes += len(text)
            self._open_document.append((length, piece.file, piece.line, piece.plain))
            if piece.last:
                finished += self._close_document()
        rows = np.array(finished, LEDGER_ROW)
        self.token_count += sum(lengths)
        np.add.at(self.bucket_tokens, rows["bucket"], rows["length"])
        self.has_long_document[rows["bucket"][rows["document_length"] >= LONG_DOCUMENT_TOKENS]] = True
        ledger.write(rows.tobytes())

    def _close_document(self) -> list[tuple[int, ...]]:
        bucket = int.from_bytes(self._digest.digest()[:4]) % BUCKETS
        following = total = sum(map(_length, self._open_document))
        rows = []
        for length, *origin in self._open_document:
            following -= length
            rows.append((length, following, total, bucket, *origin))
        self._digest, self._open_document = hashlib.blake2s(), []
        self.document_count += 1
        return rows

    def _count_unknown(self, batch: list[Piece], ids: np.ndarray, lengths: np.ndarray) -> None:
        if self._tokenizer.unknown_id is None:
            return
        positions = np.flatnonzero(ids == self._tokenizer.unknown_id)
        self.unknown_count += len(positions)
        if len(positions) and not self.first_unknown:
            piece = batch[int(lengths.cumsum().searchsorted(positions[0], "right"))]
            characters = self._tokenizer.unknown_characters(piece.text)
            self.first_unknown = f"{name_characters(characters) or 'a word'} in {self._place_of_unknown(piece)}"

    def _place_of_unknown(self, piece: Piece) -> str:
        characters = self._tokenizer.unknown_characters(piece.text)
        below = piece.text.partition(characters[0])[0].count("\n") if characters and piece.plain else 0
        unit = "row" if self._documents.files[piece.file].format in ("parquet", "arrow") else "line"
        return f"{self._documents.path(piece)}, {unit} {piece.line + below}"
