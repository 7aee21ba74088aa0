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


@torch.no_grad()
def search(encoder: Encoder, rows: Sequence[Row], documents: Iterable[str]) -> Search:
    """Rank the distinct documents, which include the rows' own, by cosine. They pass through in chunks."""

    def embed(texts: Sequence[str], role: Any, **options: Any) -> Tensor:
        return F.normalize(encoder.encode(encoder.reader.tokenize(texts, role), head=False, **options))

    queries = embed([row.query for row in rows], "query")
    wanted = {key_of(text) for row in rows for text in row.documents}
    vectors: dict[int, Tensor] = {}
    top_scores = torch.full((len(rows), _TOP), -torch.inf)
    top_keys = torch.zeros(len(rows), _TOP, dtype=torch.int64)
    log_totals = torch.full((len(rows),), -torch.inf)
    first_hits = [""] * len(rows)
    count = 0
    with console.progress("Searching documents") as advance:
        for chunk in _chunks(documents):
            keys, texts = list(chunk), list(chunk.values())
            count += len(keys)
            embedded = embed(texts, "document", on_batch=advance)
            vectors |= {key: embedded[place].clone() for place, key in enumerate(keys) if key in wanted}
            for start in range(0, len(rows), _QUERIES_AT_ONCE):
                block = slice(start, start + _QUERIES_AT_ONCE)
                cosines = queries[block] @ embedded.T
                log_totals[block] = log_totals[block].logaddexp((SCALE * cosines).logsumexp(1))
                top_scores[block], places = torch.cat([top_scores[block], cosines], 1).topk(_TOP)
                candidates = torch.cat([top_keys[block], torch.tensor(keys).expand(len(cosines), -1)], 1)
                top_keys[block] = candidates.gather(1, places)
                for number, place in enumerate(places[:, 0].tolist(), start):
                    first_hits[number] = texts[place - _TOP] if place >= _TOP else first_hits[number]
    right = [torch.stack([vectors[key_of(text)] for text in row.documents]) for row in rows]
    log_right = torch.stack([(SCALE * own @ query).logsumexp(0) for own, query in zip(right, queries, strict=True)])
    losses = (log_totals - log_right).clamp(min=0).double().numpy()
    return Search(_ranking_scores(rows, top_keys.tolist()) | {"loss": losses}, first_hits, count)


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
