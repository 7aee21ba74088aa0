"""Rows laid end to end without padding, with each beginning that rows share stored once.

That makes a tree of tokens, kept in depth-first order. A token attends to its ancestors, which are the tokens before
it in any row that it belongs to.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker.data.loader import Integers


@dataclass(frozen=True)
class Blocks:
    """Runs of a pack's tokens that attend to equally many keys, and so can go through attention as one batch."""

    queries: Integers
    """(blocks, queries): places in the pack."""
    keys: Integers
    """(blocks, keys): places in the pack."""
    visible: np.ndarray
    """(blocks, queries, keys): whether the key is the query or an ancestor of it."""


class Pack:
    """The tree of some rows of token ids."""

    def __init__(self, rows: Sequence[Integers]) -> None:
        room = sum(map(len, rows))
        tokens, positions, ends = np.empty((3, room), dtype=np.int64)
        self.places: list[Integers] = list(rows)
        """For each row, where its tokens are in the pack."""
        size = 0
        path = np.empty(0, dtype=np.int64)
        # In sorted order, no earlier row shares more with a row than the one just before it.
        for index in sorted(range(len(rows)), key=lambda index: rows[index].tolist()):
            row = rows[index]
            shared = _shared_length(row, tokens[path])
            own = np.arange(size, size + len(row) - shared)
            tokens[own] = row[shared:]
            positions[own] = np.arange(shared, len(row))
            size += len(own)
            path = np.concatenate([path[:shared], own])
            ends[path] = size
            self.places[index] = path
        self.tokens = tokens[:size]
        self.positions = positions[:size]
        """Counted along a token's own row."""
        self._ends = ends[:size]  # The descendants of a token lie between it and its end.

    def __len__(self) -> int:
        return len(self.tokens)

    def blocks(self) -> list[Blocks]:
        """The pack cut into runs of equal length. A run needs no keys but its own and its first token's ancestors."""
        # Longer runs copy a row's keys fewer times, and shorter ones compute fewer scores that are then masked.
        length = max(32, 2 ** round(math.log2(5 * math.sqrt(self.positions.max() + 1))))
        step = max(32, length // 2)
        alike = defaultdict(list)
        for start in range(0, len(self), length):
            ancestors = np.flatnonzero(self._ends[:start] > start)
            count = length + step * math.ceil(len(ancestors) / step)
            # Later tokens fill up the count. They are nobody's ancestors here, so they are masked.
            keys = np.concatenate([ancestors, np.arange(start, start + count - len(ancestors))])
            alike[count].append((np.arange(start, start + length), keys))
        return [self._batched(runs) for runs in alike.values()]

    def _batched(self, runs: list[tuple[Integers, Integers]]) -> Blocks:
        last = len(self) - 1
        queries = np.stack([queries for queries, _ in runs]).clip(max=last)
        keys = np.stack([keys for _, keys in runs])
        is_earlier = keys[:, None] <= queries[..., None]
        keys = keys.clip(max=last)
        return Blocks(queries, keys, is_earlier & (queries[..., None] < self._ends[keys][:, None]))


def _shared_length(row: Integers, other: Integers) -> int:
    length = min(len(row), len(other))
    differences = np.flatnonzero(row[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
