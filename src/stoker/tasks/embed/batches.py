"""Batches of pairs, their hard negatives, and the contrastive loss on them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.data.loader import BatchIndices, SeekableLoader, Shuffle
from stoker.models.encoder.tokens import TextReader
from stoker.tasks.embed.pairs import Row, distinct, documents_of, key_of
from stoker.tasks.embed.scores import SCALE

_GROUP = 16
_POOL = 2**14
"""Groups are found among so many pairs. Among more, they would be so alike that many negatives would be right."""


class Pairs:
    """An example for each query with each of its documents. Every distinct text is tokenized once."""

    def __init__(self, rows: Sequence[Row], reader: TextReader, max_negatives: int) -> None:
        documents = distinct(documents_of(rows))
        numbers = {key: number for number, key in enumerate(documents, start=len(rows))}
        self.rows = rows
        self.texts = [*(row.query for row in rows), *documents.values()]
        self.tokens = reader.tokenize(self.texts[: len(rows)], "query") + reader.tokenize(
            self.texts[len(rows) :], "document"
        )
        self.pairs = np.array(
            [(query, numbers[key_of(text)]) for query, row in enumerate(rows) for text in row.documents]
        )
        self.negatives = [np.array([numbers[key_of(text)] for text in row.negatives], np.int64) for row in rows]
        self.width = min(max_negatives, max(map(len, self.negatives)))
        # Where queries and documents are of one kind, as paraphrases are, a query may be among the documents.
        twins = [(query, numbers[key]) for query, row in enumerate(rows) if (key := key_of(row.query)) in numbers]
        related = np.array([*self.pairs, *twins])
        self._related = torch.from_numpy(related[:, 0] * len(self.texts) + related[:, 1]).unique()

    def __len__(self) -> int:
        return len(self.pairs)

    def lengths(self) -> np.ndarray:
        """The most tokens that each example can have."""
        lengths = self.tokens.lengths
        of_negatives = np.array([np.sort(lengths[own])[::-1][: self.width].sum() for own in self.negatives])
        return lengths[self.pairs].sum(1) + of_negatives[self.pairs[:, 0]]

    def text_numbers(self, batch: BatchIndices) -> np.ndarray:
        """For each example its query, its document and its negatives, with -1 for those that it lacks."""
        numbers = np.pad(self.pairs[batch.indices], ((0, 0), (0, self.width)), constant_values=-1)
        for own, draw in zip(numbers, batch.uniform(1)[:, 0], strict=True):
            negatives = self.negatives[own[0]]
            chosen = np.roll(negatives, int(draw * len(negatives)))[: self.width]
            own[2 : 2 + len(chosen)] = chosen
        return numbers

    def fetch(self, batch: BatchIndices) -> tuple[Tensor, Tensor]:
        numbers = self.text_numbers(batch)
        return self.tokens.batch(numbers), torch.from_numpy(numbers)

    def loss(self, vectors: Tensor, numbers: Tensor) -> Tensor:
        """InfoNCE: each query must pick its document from all distinct ones in the batch.

        Its other right documents are no candidates, so repeats of a query or a document are never negatives.
        """
        numbers = numbers.cpu()
        documents = numbers[:, 1:].flatten()
        _, first, copies = np.unique(documents.numpy(), return_index=True, return_inverse=True)
        targets = torch.from_numpy(copies).view(len(numbers), -1)[:, 0]
        candidates = documents[first]
        codes = numbers[:, :1] * len(self.texts) + candidates
        is_related = self._related[torch.searchsorted(self._related, codes).clamp(max=len(self._related) - 1)] == codes
        is_hidden = (is_related | (candidates < 0)).scatter(1, targets[:, None], False)
        with torch.autocast(vectors.device.type, enabled=False):
            cosines = vectors[:, 0] @ vectors[:, 1:].flatten(0, 1)[torch.from_numpy(first)].T
            logits = (SCALE * cosines).masked_fill(is_hidden.to(vectors.device), -torch.inf)
            return F.cross_entropy(logits, targets.to(vectors.device))


class GroupingLoader(SeekableLoader):
    """Mines hard negatives at no cost: pairs with similar queries follow each other, and so share an update.

    Similarity is that of the frozen word embeddings, in whole numbers. Any rank or checkpoint gives the same order.
    """

    def __init__(self, pairs: Pairs, word_embeddings: Tensor, batch_size: int) -> None:
        super().__init__(pairs, batch_size, shuffle=True)
        lengths = torch.from_numpy(pairs.tokens.lengths[: len(pairs.rows)])
        ids = torch.from_numpy(pairs.tokens.ids[: int(lengths.sum())]).long()
        rarity = (len(lengths) / ids.bincount()[ids]).log().clamp(min=0)
        starts = lengths.cumsum(0) - lengths
        sums = F.embedding_bag(ids, word_embeddings.detach(), starts, mode="sum", per_sample_weights=rarity)
        self._queries = (127 * F.normalize(sums)).round().to(torch.int8).numpy()
        self._query_of = pairs.pairs[:, 0]

    def order(self, epoch: int) -> np.ndarray:
        shuffled = super().order(epoch)[np.arange(len(self.examples))]
        pools = np.split(shuffled, range(_POOL, len(shuffled), _POOL))
        *groups, last = (group for pool in pools for group in self._groups(pool))
        # Only the last group may be short, and elsewhere it would push the others across two updates.
        numbers = Shuffle(len(groups), self.seed, epoch, 1)[np.arange(len(groups))]
        return np.concatenate([*(groups[number] for number in numbers), last])

    def _groups(self, indices: np.ndarray) -> list[np.ndarray]:
        """Halve them again and again, along a direction in which their queries differ much."""
        if len(indices) <= _GROUP:
            return [indices]
        vectors = self._queries[self._query_of[indices]].astype(np.float64)
        vectors -= vectors.mean(0).round()
        direction = vectors[0]
        for _ in range(3):
            direction = np.sign(vectors @ direction) @ vectors
        is_first = np.zeros(len(indices), bool)
        half = math.ceil(len(indices) / _GROUP) // 2 * _GROUP
        is_first[np.argsort(vectors @ direction, kind="stable")[:half]] = True
        return self._groups(indices[is_first]) + self._groups(indices[~is_first])
