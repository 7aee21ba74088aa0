"""Scores a pair of texts by the cosine of their embeddings, which is what a sentence encoder was trained for.

Read as one text, a pair would leave it to learn comparing from the start. sentence-transformers has no module for a
cosine, so the folder holds the plain encoder, and the line from the cosine to the label lies in a file beside it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.models.encoder.model import Encoder, Head
from stoker.models.encoder.tokens import TextReader, Tokens
from stoker.runtime.errors import check_format_version
from stoker.runtime.files import read_json, write_json

COSINE_FILE = "cosine_head.json"
_FORMAT = 1
_HEAD = "Cosine_Head"


@dataclass(frozen=True)
class PairTokens(Tokens):
    """A batch is shaped (pairs, 2, longest)."""

    sides: Tokens
    """The first text of each pair, then the second of each."""

    @classmethod
    def of(cls, reader: TextReader, pairs: Sequence[tuple[str, str]]) -> Self:
        sides = reader.tokenize([pair[side] for side in (0, 1) for pair in pairs])
        return cls(sides.ids, sides.lengths.reshape(2, -1).sum(0), sides.dropped.reshape(2, -1).sum(0), sides)

    def batch(self, indices: NDArray[np.int64]) -> Tensor:
        return self.sides.batch(np.stack([indices, indices + len(self)], 1))


class CosineEncoder(Encoder):
    """An encoder whose head reads one feature: the cosine of a pair."""

    def __init__(self, encoder: Encoder) -> None:
        encoder.normalize()
        vars(self).update(vars(encoder))
        self.add_module(_HEAD, Head(1, 1).train(self.training))

    @property
    def head(self) -> Any:
        return self.get_submodule(_HEAD)

    def forward(self, ids: Tensor, *, head: bool = True) -> Tensor:
        cosines = self.features(ids).prod(1).sum(1, keepdim=True)
        return self.head(cosines) if head else cosines

    forward.takes_host_batches = True  # type: ignore[attr-defined]

    def line(self) -> dict[str, float]:
        return {"slope": self.head.linear.weight.item(), "intercept": self.head.linear.bias.item()}

    def save_line(self, folder: Path) -> None:
        write_json(folder / COSINE_FILE, {"format_version": _FORMAT, **self.line()})

    def load_line(self, folder: Path) -> Self:
        line = read_json(folder / COSINE_FILE)
        check_format_version(line.get("format_version"), _FORMAT, folder / COSINE_FILE)
        weights = {"weight": torch.tensor([[line["slope"]]]), "bias": torch.tensor([line["intercept"]])}
        self.head.linear.load_state_dict(weights)
        return self
