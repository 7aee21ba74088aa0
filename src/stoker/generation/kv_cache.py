"""The keys and values of all rows, in slots that form a prefix tree.

A token has one slot for each distinct text before it. So whatever rows share is computed and stored once: a system
turn, the prompt of several samples, the parent of a beam, or the earlier turns of a chat.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.data.loader import Integers
from stoker.generation.search import Tokens
from stoker.runtime.device import to_device

KEPT_TOKENS = 4096
"""When slots run out, about so many of those that no row uses are kept: the most recently used."""
_FEWEST_SLOTS = 256
_TOKENS_IN_A_PASS = 2048
_ROOT = -1


class Segment(NamedTuple):
    """Consecutive tokens of one row that are to be computed."""

    tokens: Tokens
    slots: Integers
    """Of the row from its beginning, up to the last of these tokens."""

    @property
    def positions(self) -> Integers:
        return np.arange(len(self.slots) - len(self.tokens), len(self.slots))


class PrefixTree:
    """Says which slot holds each token of a row, and which tokens are yet to be computed."""

    def __init__(self) -> None:
        self._slots: dict[tuple[int, int], int] = {}
        """By the slot before, and the token."""
        self._last_rows: dict[Tokens, Integers] = {}
        self._last_used = np.zeros(0, np.int64)
        self._free: list[int] = []
        self._step = 0

    def __len__(self) -> int:
        """How many slots the cache needs."""
        return len(self._last_used)

    def place(self, rows: Sequence[Tokens]) -> list[Segment]:
        """A segment for each row. It has at least the last token, and may rely on the segments before it."""
        self._step += 1
        known = [self._known(row) for row in rows]
        for slots in known:
            self._last_used[slots] = self._step
        segments = [self._extend(row, slots) for row, slots in zip(rows, known, strict=True)]
        self._last_rows = {row: segment.slots for row, segment in zip(rows, segments, strict=True)}
        return segments

    def _known(self, row: Tokens) -> Integers:
        if (before := self._last_rows.get(row[:-1])) is not None:
            return before
        slots = [_ROOT]
        for token in row:
            if (slot := self._slots.get((slots[-1], token))) is None:
                break
            slots.append(slot)
        return np.array(slots[1:], np.int64)

    def _extend(self, row: Tokens, known: Integers) -> Segment:
        slots = np.resize(known, len(row)) if len(known) else np.empty(len(row), np.int64)
        first_new = len(row) - 1
        for position in range(len(known), len(row)):
            key = (int(slots[position - 1]) if position else _ROOT, row[position])
            if key not in self._slots:
                if not self._free:
                    self._make_room()
                self._slots[key] = self._free.pop()
                first_new = min(first_new, position)
            slots[position] = self._slots[key]
            self._last_used[slots[position]] = self._step
        return Segment(row[first_new:], slots)

    def _make_room(self) -> None:
        """A slot is used whenever one after it is, so dropping the oldest never cuts a row in the middle."""
        idle = np.sort(self._last_used[self._last_used < self._step])
        if len(idle) > KEPT_TOKENS:
            is_old = self._last_used < idle[-KEPT_TOKENS]
            self._slots = {key: slot for key, slot in self._slots.items() if not is_old[slot]}
            self._free = np.flatnonzero(is_old)[::-1].tolist()
        if len(self._free) <= (size := len(self)) // 8:
            self._last_used = np.pad(self._last_used, (0, max(_FEWEST_SLOTS, size // 2)))
            self._free += reversed(range(size, len(self)))


class CachedDecoder(ABC):
    """Scores the next token of rows. The weights must not change while it is in use."""

    def __init__(self) -> None:
        self._tree = PrefixTree()
        self._tensors: dict[int, Tensor] = {}

    def next_logits(self, rows: Sequence[Tokens]) -> Tensor:
        """Return, in fp32, the scores for the token after each of these distinct rows."""
        ends: list[int] = []
        try:
            parts = [self.forward(segments) for segments in _passes(self._tree.place(rows), ends)]
        except BaseException:  # Such as Ctrl-C in a chat. Some slots were handed out and never filled.
            self._tree, self._tensors = PrefixTree(), {}
            raise
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts)[to_device(torch.tensor(ends), parts[0].device)]

    @abstractmethod
    def forward(self, segments: Sequence[Segment]) -> Tensor:
        """Fill the slots of these segments, and return the logits after the last token of each."""

    def storage(self, number: int, like: Tensor) -> Tensor:
        """One layer's keys or its values, with a row for each slot in the shape of a row of `like`."""
        stored = self._tensors.get(number)
        if stored is None or len(stored) < len(self._tree):
            self._tensors[number] = like.new_empty(len(self._tree), *like.shape[1:])
            if stored is not None:
                self._tensors[number][: len(stored)] = stored
        return self._tensors[number]


def spans_of(segments: Sequence[Segment]) -> tuple[Tensor, Tensor]:
    """For the kernels: the slots of all segments, and where each token's own begin and end among them."""
    starts = np.cumsum([0, *(len(segment.slots) for segment in segments[:-1])])
    begins = np.repeat(starts, [len(segment.tokens) for segment in segments])
    ends = begins + np.concatenate([segment.positions for segment in segments]) + 1
    return torch.from_numpy(np.concatenate([segment.slots for segment in segments])), torch.from_numpy(
        np.stack([begins, ends], 1)
    )


def _passes(segments: Sequence[Segment], ends: list[int]) -> Iterator[list[Segment]]:
    """The segments in forward passes of bounded memory. `ends` gets the number of each segment's last piece."""
    pieces: list[Segment] = []
    room, count = _TOKENS_IN_A_PASS, 0
    for tokens, slots in segments:
        while tokens:
            if not room:
                yield pieces
                pieces, room = [], _TOKENS_IN_A_PASS
            taken, tokens = tokens[:room], tokens[room:]
            pieces.append(Segment(taken, slots[: len(slots) - len(tokens)]))
            room -= len(taken)
            count += 1
        ends.append(count - 1)
    yield pieces
