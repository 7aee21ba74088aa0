"""Encodes documents into one staged file, then divides its tokens into training and validation."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import IO

import numpy as np

from stoker.data.readers import DataFile, ReadOptions, shown_path
from stoker.data.text.documents import Piece, read_pieces
from stoker.data.text.encoders import encode_pieces
from stoker.data.text.special_tokens import MarkerCount
from stoker.data.text.token_file import INDEX_ROW, TokenWriter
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

DEFAULT_FRACTION = 0.05
DEFAULT_MAX_BYTES = 2_000_000
MIN_VALIDATION_TOKENS = 2
"""One to read and one to predict."""

_OVERSHOOT = 1.5
_ROWS_AT_ONCE = 128


class Staged:
    """Every token of some documents in one file, and a ledger on disk with a row for each piece."""

    def __init__(
        self, path: Path, files: Sequence[DataFile], tokenizer: Tokenizer, markers: MarkerCount, start_token: bool
    ) -> None:
        """The tokenizer must already be saved beside `path`."""
        self.path = path
        self.ledger_path = path.with_suffix(".ledger")
        self._files = files
        self._tokenizer = tokenizer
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

    def write(self, read_options: ReadOptions, parse_special: bool) -> None:
        """Read and encode the documents. Each ends with the end token, unless it is the only one."""
        pieces = read_pieces(self._files, read_options, self._markers.pattern if parse_special else None)
        batches = encode_pieces(pieces, self._tokenizer, self.path.parent, parse_special)
        with self.path.open("wb") as tokens, self.ledger_path.open("wb") as ledger, closing(batches):
            for batch, encoded in batches:
                try:
                    ids, lengths = encoded()
                except InputError as error:
                    culprit = next((p for p in batch if self._tokenizer.unknown_characters(p.text)), batch[0])
                    raise InputError(f"{self._place_of_unknown(culprit)}: {error}") from error
                self._count_unknown(batch, ids, lengths)
                if self._opening:
                    ids, lengths = self._opened(batch, ids, lengths)
                ends = np.array([piece.last and not piece.alone for piece in batch])
                if parse_special and len(ids):  # A text may spell its own end token.
                    ends &= (lengths == 0) | (ids[lengths.cumsum() - 1] != self._tokenizer.end_id)
                ids = np.insert(ids, lengths.cumsum()[ends], self._tokenizer.end_id)
                tokens.write(ids.astype(self._tokenizer.dtype, copy=False).tobytes())
                self._write_rows(ledger, batch, (lengths + ends).tolist())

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
        file = self._files[piece.file]
        unit = "row" if file.format in ("parquet", "arrow") else "line"
        return f"{shown_path(file.source.path)}, {unit} {piece.line + below}"


@dataclass(frozen=True)
class Split:
    """What goes to validation: the documents in `whole` buckets, and the ends of the long ones in `divided` buckets."""

    whole: np.ndarray
    divided: np.ndarray
    share: float
    long_from: int = LONG_DOCUMENT_TOKENS

    def held_out(self, rows: np.ndarray) -> np.ndarray:
        """For each ledger row, how many of its last tokens are for validation."""
        lengths, buckets = rows["document_length"], rows["bucket"]
        tails = np.rint(lengths * self.share).astype(np.int64)
        tails *= self.divided[buckets] & (lengths >= self.long_from)
        tails *= (tails >= MIN_VALIDATION_TOKENS) & (tails < lengths)
        return np.clip(np.where(self.whole[buckets], lengths, tails) - rows["following"], 0, rows["length"])


def validation_share(fraction: float | None, text_bytes: float) -> float:
    """The share asked for. The default is capped, since more validation text only makes each evaluation slower."""
    return min(DEFAULT_FRACTION, DEFAULT_MAX_BYTES / max(text_bytes, 1)) if fraction is None else fraction


def choose_split(staged: Staged, fraction: float | None) -> Split:
    """Whole documents in the order of their hashes, unless most of the text is in ones too long to hold out whole."""
    share = validation_share(fraction, staged.text_bytes)
    sizes, nothing = staged.bucket_tokens, np.zeros(BUCKETS, bool)
    if share == 0:
        return Split(nothing, nothing, share)
    if staged.document_count == 1:
        return Split(nothing, sizes > 0, share, long_from=0)
    divided = _too_long(sizes, staged.has_long_document, share)
    if sizes[divided].sum() <= staged.token_count / 2:
        divided = nothing
    candidates = np.flatnonzero(sizes * ~divided)
    whole = _fill(candidates, sizes[candidates], share * sizes[~divided].sum())
    if not whole.any() and not divided.any() and len(candidates) > 1:
        whole[candidates[sizes[candidates].argmin()]] = True
    return Split(whole, divided, share)


def _too_long(sizes: np.ndarray, is_long: np.ndarray, share: float) -> np.ndarray:
    """The buckets of long documents that would each overshoot the validation share of all the smaller ones."""
    too_long, remaining = np.zeros(BUCKETS, bool), sizes.sum()
    for bucket in sorted(np.flatnonzero(is_long), key=lambda bucket: -sizes[bucket]):
        if sizes[bucket] < remaining * min(_OVERSHOOT * share, 1):
            break
        too_long[bucket], remaining = True, remaining - sizes[bucket]
    return too_long


def _fill(buckets: np.ndarray, sizes: np.ndarray, target: float) -> np.ndarray:
    """Take each bucket in turn that brings the sum nearer to the target, but never all of them."""
    chosen, taken, total = np.zeros(BUCKETS, bool), 0, int(sizes.sum())
    for bucket, size in zip(buckets.tolist(), sizes.tolist(), strict=True):
        if taken + size / 2 <= target and taken + size <= min(_OVERSHOOT * target, total - 1):
            chosen[bucket], taken = True, taken + size
        elif taken >= 0.95 * target:
            break
    return chosen


def write_split(staged: Staged, split: Split, tokenizer: Tokenizer, kept: TokenWriter, held: TokenWriter) -> None:
    """Deal the staged tokens out. `kept` may overwrite the staged file, as it never overtakes the reading."""
    with staged.path.open("rb") as source, staged.ledger_path.open("rb") as ledger:
        while len(rows := np.frombuffer(ledger.read(_ROWS_AT_ONCE * LEDGER_ROW.itemsize), LEDGER_ROW)):
            lengths, is_last = rows["length"], rows["following"] == 0
            tokens = np.frombuffer(source.read(int(lengths.sum()) * tokenizer.dtype.itemsize), tokenizer.dtype)
            tails, tail_lines = _find_tails(rows, tokens, split, tokenizer)
            is_held = np.repeat(np.tile([False, True], len(rows)), np.stack([lengths - tails, tails], 1).ravel())
            held.write(tokens[is_held], _index(rows, tails, tail_lines), int((tails[is_last] > 0).sum()))

            # The head of a divided document needs an end token as much as its tail does.
            shares_end = is_last & (tails > 0) & ~split.whole[rows["bucket"]] & (staged.document_count > 1)
            is_held[lengths.cumsum()[shares_end] - 1] = False
            heads, is_first = lengths - tails + shares_end, lengths + rows["following"] == rows["document_length"]
            kept.write(tokens[~is_held], _index(rows, heads, rows["line"]), int((heads[is_first] > 0).sum()))


def _find_tails(
    rows: np.ndarray, tokens: np.ndarray, split: Split, tokenizer: Tokenizer
) -> tuple[np.ndarray, np.ndarray]:
    """How many tokens at the end of each piece are for validation, and the line on which they start."""
    lengths, stops = rows["length"], rows["length"].cumsum()
    tails, lines = split.held_out(rows), rows["line"].copy()
    for number in np.flatnonzero((tails > 0) & (tails < lengths)):
        piece = tokens[stops[number] - lengths[number] : stops[number]]
        cut = _between_characters(piece, len(piece) - tails[number], tokenizer)
        tails[number] = len(piece) - cut
        lines[number] += rows["plain"][number] * tokenizer.decode(piece[:cut]).count("\n")
    return tails, lines


def _between_characters(piece: np.ndarray, cut: int, tokenizer: Tokenizer) -> int:
    """Move a cut back until it is not inside a character, as it can be between byte tokens."""
    for place in range(cut, max(cut - 16, -1), -1):
        if not tokenizer.decode(piece[place : place + 4]).startswith("\ufffd"):
            return place
    return cut


def _index(rows: np.ndarray, lengths: np.ndarray, lines: np.ndarray) -> np.ndarray:
    index = np.zeros(len(rows), INDEX_ROW)
    index["start"], index["line"] = lengths.cumsum() - lengths, lines
    index["file"], index["plain"] = rows["file"], rows["plain"]
    return index[lengths > 0]
