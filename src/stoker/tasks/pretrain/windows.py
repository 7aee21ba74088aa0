"""A token file as examples for next-token prediction."""

import numpy as np
import torch
from torch import Tensor

from stoker.data.loader import BatchIndices, Integers, scramble
from stoker.data.text.token_file import TokenFile
from stoker.runtime.errors import InputError
from stoker.runtime.labels import IGNORED

_CHUNK_TOKENS = 2**22


class TokenWindows:
    """Windows of `block_size` inputs, each with the tokens that follow them as targets.

    For evaluation every token but the first is a target exactly once. For training only whole windows are used,
    and each epoch after the first cuts them at another place.

    With `start_token`, every window begins with the tokenizer's start token if it has one, as every prompt does.
    The file's first token is then a target too, and a start token never is.
    """

    def __init__(self, file: TokenFile, block_size: int, *, for_training: bool, start_token: bool = True) -> None:
        self.file = file
        self.for_training = for_training
        self.opening = file.tokenizer.opening_ids if start_token else ()
        self.stride = block_size - len(self.opening)
        """How many of a window's inputs come from the file."""
        if self.stride < 1:
            raise InputError(f"--block-size {block_size} leaves no room after the start token. Raise it.")
        self._tokens = np.asarray(file.tokens)
        self._first = len(self.opening) if tuple(self._tokens[: len(self.opening)]) == self.opening else 0
        self._never_targets = [token for token in self.opening if token != file.tokenizer.end_id]

    def __len__(self) -> int:
        size = len(self._tokens) - self._first
        whole, rest = divmod(max(size - 1, 0), self.stride)
        has_part = rest > 0 or (size == 1 and bool(self.opening))
        return whole + (has_part and not self.for_training)

    def totals(self) -> tuple[int, int]:
        """How many targets an evaluation has, and how many bytes of text they stand for."""
        count = text_bytes = 0
        for start in range(self._first if self.opening else 1, len(self._tokens), _CHUNK_TOKENS):
            chunk = self._tokens[start : start + _CHUNK_TOKENS]
            count += len(chunk) - int(np.isin(chunk, self._never_targets).sum())
            text_bytes += self.file.tokenizer.count_bytes(chunk)
        return count, text_bytes

    def starts(self, batch: BatchIndices) -> Integers:
        """Where in the file each window of the batch begins."""
        starts = self._first + batch.indices * self.stride
        if not (self.for_training and batch.epoch):
            return starts
        shift = int(scramble(np.array([batch.epoch]), batch.seed)[0]) % self.stride
        return np.minimum(starts + shift, len(self._tokens) - 1 - self.stride)

    def tokens_at(self, start: int) -> list[int]:
        """The inputs of the window that begins there, and its last target."""
        tokens = self._tokens[start : start + self.stride + 1].tolist()
        return tokens if tuple(tokens[: len(self.opening)]) == self.opening else [*self.opening, *tokens]

    def fetch(self, batch: BatchIndices) -> dict[str, Tensor]:
        starts = self.starts(batch)
        size = len(self._tokens)
        places = starts[:, None] + np.arange(min(self.stride + 1, size - starts.min()))
        ids = self._tokens[np.minimum(places, size - 1)].astype(np.int64)
        labels = np.where(places < size, ids, IGNORED)
        if self.opening:
            ids, labels = self._opened(ids, labels, starts)
        return {
            "input_ids": torch.from_numpy(ids[:, :-1].copy()),
            "shift_labels": torch.from_numpy(labels[:, 1:].copy()),
        }

    def _opened(self, ids: Integers, labels: Integers, starts: Integers) -> tuple[Integers, Integers]:
        # Only the file's first token is the beginning of a text. Any other was the last target of the window before.
        labels[starts != self._first, 0] = IGNORED
        labels[np.isin(labels, self._never_targets)] = IGNORED
        count = len(self.opening)
        opening = np.tile(self.opening, (len(ids), 1))
        ids = np.hstack([opening, ids])
        labels = np.hstack([np.full_like(opening, IGNORED), labels])
        if ids.shape[1] >= 2 * count:
            # Where a document brings its own start token, the added one becomes padding at the other end.
            is_doubled = (ids[:, count : 2 * count] == opening).all(1) & (starts != self._first)
            ids[is_doubled] = np.roll(ids[is_doubled], -count, 1)
            labels[is_doubled] = np.roll(labels[is_doubled], -count, 1)
        return ids, labels
