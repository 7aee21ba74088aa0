"""Starts a GPT's embedding and head as word vectors, from which tokens follow which in its text.

A small model otherwise spends much of a short run learning that. The vectors factor the tokens' pointwise mutual
information, which Levy and Goldberg (2014) showed to be what word2vec finds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from stoker.models.gpt.model import GPT

# These two bound the cost, whatever the corpus and the model.
_MOST_TOKENS = 1 << 20
_MOST_FEATURES = 256
_PIECES = 64
_NEAR = {(1,): 1.0, (2, 3, 4): 0.5}
"""Distances between tokens that are counted together, and their weight."""
_NOISE = 0.2
"""Tells apart the tokens that were seen too seldom to differ."""
_HEAD_GAIN = 0.15
_SHARED = 0.3
"""Of each embedding lies in one direction. The head has no bias, and keeps the tokens' frequencies there."""


class _Sparse(NamedTuple):
    """A square matrix, as its entries."""

    rows: Tensor
    columns: Tensor
    values: Tensor

    def sorted_by_row(self) -> "_Sparse":
        order = self.rows.argsort(stable=True)
        return _Sparse(*(part[order] for part in self))

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Needs sorted rows. It takes a tenth of the time of a sparse tensor's product."""
        starts = torch.searchsorted(self.rows, torch.arange(len(dense)))
        table = dense.float().contiguous()
        return F.embedding_bag(self.columns, table, starts, mode="sum", per_sample_weights=self.values).double()


@torch.no_grad()
def start_from_text(model: GPT, texts: Sequence[NDArray[np.integer]]) -> None:
    """Set the embedding and the head, which must be two matrices, from these sequences of token ids."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    size, width = embedding.weight.shape
    tokens = _sample(texts)
    shares = F.normalize(torch.bincount(tokens, minlength=size).double() + 0.5, p=1, dim=0)
    vectors = _factors(_information(tokens, shares), size, min(width - 1, size, _MOST_FEATURES))
    reads, writes = (F.pad(F.normalize(side), (0, width - 1 - side.shape[1])) for side in vectors)
    reads = F.normalize(reads + _NOISE * F.normalize(torch.randn_like(reads)))
    reads = width**0.5 * F.pad((1 - _SHARED**2) ** 0.5 * reads, (0, 1), value=_SHARED)
    bias = shares.log() - shares.log().mean()
    writes = torch.column_stack((_HEAD_GAIN * width**0.5 * writes, bias / reads[:, -1]))
    # AdamW moves each feature alike, so none should stand out.
    turn = torch.linalg.qr(torch.randn(width, width, dtype=torch.float64)).Q
    embedding.weight.copy_(embedding.std * reads @ turn)
    head.weight.copy_(writes @ turn)


@torch.no_grad()
def enlarge_stream(model: GPT, factor: float) -> None:
    """Scale all that a new llama's residual stream is made of, which its norms undo.

    Updates then change the stream more gently, as in the architecture that normalises its embedding.
    """
    for name, weight in model.named_parameters():
        if name.endswith(("embed_tokens.weight", "o_proj.weight")):
            weight.mul_(factor)


def _sample(texts: Sequence[NDArray[np.integer]]) -> Tensor:
    """Pieces from all over each text."""
    most = max(_MOST_TOKENS // len(texts) // _PIECES, 1)
    pieces = [piece[:most] for text in texts for piece in np.array_split(text, _PIECES)]
    return torch.from_numpy(np.concatenate(pieces).astype(np.int64))


def _information(tokens: Tensor, shares: Tensor) -> _Sparse:
    """The logarithm of how much more often than by chance one token follows another, damped where that is rare."""
    size, parts = len(shares), []
    for distances, weight in _NEAR.items():
        codes = torch.cat([tokens[:-distance] * size + tokens[distance:] for distance in distances])
        pairs, counts = map(torch.from_numpy, np.unique(codes.numpy(), return_counts=True))
        before, after = pairs // size, pairs % size
        expected = len(codes) * shares[before] * shares[after]
        parts.append((before, after, weight * (counts / (1 + expected)).log1p().float()))
    return _Sparse(*map(torch.cat, zip(*parts, strict=True)))


def _factors(entries: _Sparse, size: int, rank: int) -> tuple[Tensor, Tensor]:
    """Two matrices of `rank` columns, with `left @ right.T` near the entries, by subspace iteration."""
    matrix = entries.sorted_by_row()
    transposed = _Sparse(entries.columns, entries.rows, entries.values).sorted_by_row()
    right = torch.randn(size, rank, dtype=torch.float64)
    for _ in range(3):
        left = torch.linalg.qr(matrix @ right).Q
        right = transposed @ left
    # Each side gets the root of the singular values. Unlike singular vectors, this can't flip or turn on a rounding.
    squares, axes = torch.linalg.eigh(right.T @ right)
    roots = squares.clamp(min=1e-6) ** 0.25
    return left @ (axes * roots) @ axes.T, right @ (axes / roots) @ axes.T
