"""Searches documents for queries, with an encoder or with BM25, and scores what is found."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from stoker.models.encoder.model import Encoder
from stoker.models.encoder.tokens import Role
from stoker.reporting.intervals import joined, mean_scores
from stoker.runtime import console
from stoker.tasks.embed.pairs import Row, key_of

SCALE = 20.0
"""Cosines are multiplied by it before the softmax: a temperature of 0.05."""
NDCG = "ndcg@10"
MOST_DOCUMENTS_FOR_BM25 = 100_000
"""Its index is held in memory."""

_TOP = 10
_DOCUMENTS_AT_ONCE = 8192
_QUERIES_AT_ONCE = 1024
# Scripts without spaces are searched letter by letter.
_TERM = re.compile(r"[\u0e00-\u0eff\u2e80-\u9fff]|[^\W_\u0e00-\u0eff\u2e80-\u9fff]+")


@dataclass
class Search:
    """What an encoder finds for each row's query."""

    by_query: dict[str, NDArray[np.float64]]
    """Each score, for each row."""
    first_hits: list[str]
    documents: int

    def scores(self) -> dict[str, Any]:
        return joined(mean_scores(self.by_query), {"count": len(self.first_hits), "documents": self.documents})  # type: ignore[arg-type]


class Hits:
    """For each query, the most similar documents so far, the best first. The text is None where there are too few."""

    def __init__(self, queries: Tensor, most: int) -> None:
        self._queries, self._most = queries, most
        self.cosines = torch.full((len(queries), most), -torch.inf)
        self.texts = np.full((len(queries), most), None)

    def add(self, texts: Sequence[str], vectors: Tensor) -> None:
        most, new = self._most, np.array(texts, dtype=object)
        for start in range(0, len(self._queries), _QUERIES_AT_ONCE):
            block = slice(start, start + _QUERIES_AT_ONCE)
            cosines = torch.cat([self.cosines[block], self._queries[block] @ vectors.T], 1)
            self.cosines[block], indices = cosines.topk(most)
            places = indices.numpy()
            earlier = np.take_along_axis(self.texts[block], places.clip(max=most - 1), 1)
            self.texts[block] = np.where(places < most, earlier, new[(places - most).clip(min=0)])


def nearest(encoder: Encoder, queries: Sequence[str], documents: Iterable[str], most: int) -> Hits:
    """Rank the distinct documents by cosine. They pass through in chunks."""
    hits = Hits(_unit_vectors(encoder, queries, "query"), most)
    for chunk, vectors in _embedded_chunks(encoder, documents):
        hits.add(list(chunk.values()), vectors)
    return hits


def search(encoder: Encoder, rows: Sequence[Row], documents: Iterable[str]) -> Search:
    """As `nearest`, with the scores of what is found. The documents include the rows' own."""
    queries = _unit_vectors(encoder, [row.query for row in rows], "query")
    hits = Hits(queries, _TOP)
    wanted = {key_of(text) for row in rows for text in row.documents}
    kept: dict[int, Tensor] = {}
    log_totals = torch.full((len(rows),), -torch.inf)
    count = 0
    for chunk, vectors in _embedded_chunks(encoder, documents):
        count += len(chunk)
        hits.add(list(chunk.values()), vectors)
        kept |= {key: vectors[place].clone() for place, key in enumerate(chunk) if key in wanted}
        of_chunk = [(SCALE * (block @ vectors.T)).logsumexp(1) for block in queries.split(_QUERIES_AT_ONCE)]
        log_totals = log_totals.logaddexp(torch.cat(of_chunk))
    right = [torch.stack([kept[key_of(text)] for text in row.documents]) for row in rows]
    log_right = torch.stack([(SCALE * own @ query).logsumexp(0) for own, query in zip(right, queries, strict=True)])
    losses = (log_totals - log_right).clamp(min=0).double().numpy()
    found = [[key_of(text) for text in own if text is not None] for own in hits.texts]
    return Search(_ranking_scores(rows, found) | {"loss": losses}, hits.texts[:, 0].tolist(), count)


@torch.no_grad()
def _unit_vectors(encoder: Encoder, texts: Sequence[str], role: Role, **options: Any) -> Tensor:
    return F.normalize(encoder.encode(encoder.reader.tokenize(texts, role), head=False, **options))


def _embedded_chunks(encoder: Encoder, documents: Iterable[str]) -> Iterator[tuple[dict[int, str], Tensor]]:
    with console.progress("Searching documents") as advance:
        for chunk in _chunks(documents):
            yield chunk, _unit_vectors(encoder, list(chunk.values()), "document", on_batch=advance)


def bm25_scores(rows: Sequence[Row], documents: Iterable[str]) -> dict[str, Any]:
    """The scores of a search by words, named as `bm25_ndcg@10`."""
    import bm25s

    texts = {key: text for chunk in _chunks(documents) for key, text in chunk.items()}
    keys = np.array(list(texts))
    index = bm25s.BM25()
    index.index([_terms(text) for text in texts.values()], show_progress=False)
    found = []
    for row in rows:
        scores = index.get_scores(_terms(row.query))
        hits = np.flatnonzero(scores)  # A document without any of the words is not found.
        found.append(keys[hits[np.argsort(-scores[hits], kind="stable")[:_TOP]]].tolist())
    return mean_scores({f"bm25_{name}": values for name, values in _ranking_scores(rows, found).items()})  # type: ignore[misc]


def _terms(text: str) -> list[str]:
    return _TERM.findall(text.lower()) or [text]


def _chunks(documents: Iterable[str]) -> Iterator[dict[int, str]]:
    """The distinct documents by their keys, some thousand at a time."""
    seen: set[int] = set()
    chunk: dict[int, str] = {}
    for text in documents:
        if (key := key_of(text)) not in seen:
            seen.add(key)
            chunk[key] = text
        if len(chunk) == _DOCUMENTS_AT_ONCE:
            yield chunk
            chunk = {}
    if chunk:
        yield chunk


def _ranking_scores(rows: Sequence[Row], found: Sequence[Sequence[int]]) -> dict[str, NDArray[np.float64]]:
    """In percent, from the keys of each query's first ten documents."""
    hits = np.zeros((len(rows), _TOP))
    for number, (row, keys) in enumerate(zip(rows, found, strict=True)):
        right = set(map(key_of, row.documents))
        hits[number, : len(keys)] = [key in right for key in keys]
    counts = np.array([len(row.documents) for row in rows])
    ranks = np.arange(1, _TOP + 1)
    discounts = 1 / np.log2(ranks + 1)
    return {
        NDCG: 100 * (hits * discounts).sum(1) / ((ranks <= counts[:, None]) * discounts).sum(1),
        "mrr@10": 100 * (hits / ranks).max(1),
        "recall@1": 100 * hits[:, 0] / counts,
        "recall@10": 100 * hits.sum(1) / counts,
    }
