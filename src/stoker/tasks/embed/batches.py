"""Batches of pairs, and the contrastive loss on them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.data.loader import BatchIndices
from stoker.models.encoder.tokens import TextReader
from stoker.tasks.embed.pairs import Row, distinct, documents_of, key_of
from stoker.tasks.embed.scores import SCALE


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
