"""Divides staged tokens into training and validation, by whole documents where that is possible."""

from dataclasses import dataclass

import numpy as np

from stoker.data.text.staging import BUCKETS, LONG_DOCUMENT_TOKENS, Staged
from stoker.data.text.token_file import INDEX_ROW, TokenWriter
from stoker.data.tokenizer import Tokenizer

DEFAULT_FRACTION = 0.05
DEFAULT_MAX_BYTES = 2_000_000
MIN_VALIDATION_TOKENS = 2
"""One to read and one to predict."""

_OVERSHOOT = 1.5
_ROWS_AT_ONCE = 128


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
    with staged.path.open("rb") as source:
        for rows in staged.ledger(_ROWS_AT_ONCE):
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
