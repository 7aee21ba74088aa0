"""Conversations and pairs as batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.data.chat.dataset import ChatDataset, Example, TokenSequence
from stoker.data.loader import BatchIndices
from stoker.models.huggingface.scoring import Batch, padded

_NO_SEQUENCE = TokenSequence(np.zeros(2, np.int64), np.zeros(2, bool))


@dataclass(frozen=True)
class Batches:
    """Padded only for the trip to the model, which packs them. The first dimension counts conversations or pairs."""

    examples: ChatDataset
    reference: Tensor | None = None
    """For pairs, (pairs, 2): each answer's log-probability under the model that the run started from."""

    def __len__(self) -> int:
        return len(self.examples)

    def fetch(self, batch: BatchIndices) -> Any:
        rows = [self.examples[index] for index in batch.indices]
        if not self.examples.is_pairs:
            return _stacked(rows)
        both = _stacked([side for pair in rows for side in pair])
        inputs = {name: tensor.unflatten(0, (-1, 2)) for name, tensor in both.items()}
        reference = torch.zeros(len(rows), 2) if self.reference is None else self.reference[batch.indices]
        return inputs | {"by_row": True}, reference


def _stacked(examples: Sequence[Example]) -> Batch:
    """Tensors of (examples, sequences, positions)."""
    most = max(map(len, examples))
    sequences = [sequence for example in examples for sequence in (*example, *[_NO_SEQUENCE] * (most - len(example)))]
    return {name: tensor.unflatten(0, (-1, most)) for name, tensor in padded(sequences).items()}
