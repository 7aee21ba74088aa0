"""Divides staged tokens into training and validation, by whole documents where that is possible."""

from dataclasses import dataclass

import numpy as np

from stoker.data.text.staging import BUCKETS, LONG_DOCUMENT_TOKENS, Staged
from stoker.data.token_file import INDEX_ROW, TokenWriter
from stoker.data.tokenizer import Tokenizer

DEFAULT_FRACTION = 0.05
DEFAULT_MAX_BYTES = 2_000_000
MIN_VALIDATION_TOKENS = 2
"""One to read and one to predict."""

_ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class Split:
    """What goes to validation: the documents in some buckets, and the same share of the end of each long one."""

    buckets: np.ndarray
    tail_share: float = 0.0
    long_from: int = LONG_DOCUMENT_TOKENS

    def held_out(self, rows: np.ndarray) -> np.ndarray:
        """For each ledger row, how many of its last tokens are for validation."""
        lengths = rows["document_length"]
        tails = np.where(lengths >= self.long_from, np.rint(lengths * self.tail_share).astype(np.int64), 0)
        tails[(tails < MIN_VALIDATION_TOKENS) | (tails >= lengths)] = 0
        of_document = np.where(self.buckets[rows["bucket"]], lengths, tails)
        return np.clip(of_document - rows["following"], 0, rows["length"])


def validation_share(fraction: float | None, text_bytes: float) -> float:
    """The share asked for. The default is capped, since more validation text only makes each evaluation slower."""
    return min(DEFAULT_FRACTION, DEFAULT_MAX_BYTES / max(text_bytes, 1)) if fraction is None else fraction


def choose_split(staged: Staged, fraction: float | None) -> Split:
    """Take buckets in the order of their hashes until the share is reached, passing over those far too large."""
    sizes, total = staged.bucket_tokens, staged.token_count
    share = validation_share(fraction, staged.text_bytes)
    chosen, target, taken = np.zeros(BUCKETS, bool), share * total, 0
    if share == 0 or staged.document_count == 1:
        return Split(chosen, share, long_from=0)
    occupied = np.flatnonzero(sizes)
    for bucket, size in zip(occupied.tolist(), sizes[occupied].tolist(), strict=True):
        if taken + size / 2 <= target and taken + size <= 1.5 * target and taken + size < total:
            chosen[bucket], taken = True, taken + size
        elif taken >= 0.95 * target:
            break
    long_tokens = int(staged.long_bucket_tokens[~chosen].sum())
    if taken < target / 2 and long_tokens:
        return Split(chosen, (target - taken) / long_tokens)
    if not taken and len(occupied) > 1:
        chosen[occupied[sizes[occupied].argmin()]] = True
    return Split(chosen)


def write_split(staged: Staged, split: Split, tokenizer: Tokenizer, kept: TokenWriter, held: TokenWriter) -> None:
    """Deal the staged tokens out. `kept` may overwrite the staged file, as it never overtakes the reading."""
    with staged.path.open("rb") as source:
        for rows in staged.ledger(_ROWS_AT_ONCE):
            lengths = rows["length"]
            tokens = np.frombuffer(source.read(int(lengths.sum()) * tokenizer.dtype.itemsize), tokenizer.dtype)
            stops, tails = lengths.cumsum(), split.held_out(rows)
            tail_lines = rows["line"].copy()
            for number in np.flatnonzero((tails > 0) & (tails < lengths)):
                piece = tokens[stops[number] - lengths[number] : stops[number]]
                cut = _whole_characters(piece, len(piece) - tails[number], tokenizer)
                tails[number] = len(piece) - cut
                tail_lines[number] += rows["plain"][number] * tokenizer.decode(piece[:cut]).count("\n")
            is_held = np.repeat(np.tile([False, True], len(rows)), np.stack([lengths - tails, tails], 1).ravel())
            held.write(
                tokens[is_held], _index(rows, tails, tail_lines), np.count_nonzero(tails[rows["following"] == 0])
            )
            # The head of a divided document needs an end token as much as its tail does.
            shares_end = (rows["following"] == 0) & (tails > 0) & ~split.buckets[rows["bucket"]]
            shares_end &= staged.document_count > 1
            is_held[stops[shares_end] - 1] = False
            heads = lengths - tails + shares_end
            is_first = lengths + rows["following"] == rows["document_length"]
            kept.write(tokens[~is_held], _index(rows, heads, rows["line"]), np.count_nonzero(heads[is_first]))


def _whole_characters(piece: np.ndarray, cut: int, tokenizer: Tokenizer) -> int:
    """Move a cut back until it is not inside a character, as it can be between byte tokens."""
    earlier = range(cut, max(cut - 16, 0), -1)
    return next(
        (place for place in earlier if not tokenizer.decode(piece[place : place + 4]).startswith("\ufffd")), cut
    )


def _index(rows: np.ndarray, lengths: np.ndarray, lines: np.ndarray) -> np.ndarray:
    index = np.zeros(len(rows), INDEX_ROW)
    index["start"], index["line"] = lengths.cumsum() - lengths, lines
    index["file"], index["plain"] = rows["file"], rows["plain"]
    return index[lengths > 0]
