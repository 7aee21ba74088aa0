"""Conversations and pairs as batches, and the loss of pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.data.chat.examples import ChatDataset, Example, Thread
from stoker.data.loader import BatchIndices
from stoker.models.huggingface.scoring import Batch, RowScores, padded
from stoker.runtime.device import to_device
from stoker.tasks.finetune.dpo import dpo_loss

_NO_THREAD = Thread(np.zeros(2, np.int64), np.zeros(2, bool))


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


def pair_loss(beta: float, output: RowScores, reference: Tensor) -> dict[str, Tensor]:
    """DPO's loss, with the percentage of pairs whose chosen answer is the likelier."""
    log_probs = output.log_probs.sum(-1)
    is_preferred = log_probs[:, 0] > log_probs[:, 1]
    reference = to_device(reference, log_probs.device)
    return dpo_loss(log_probs, reference, beta) | {"preference_accuracy": 100 * is_preferred.float().mean()}


def _stacked(examples: Sequence[Example]) -> Batch:
    """Tensors of (examples, threads, positions)."""
    most = max(map(len, examples))
    threads = [thread for example in examples for thread in (*example, *[_NO_THREAD] * (most - len(example)))]
    return {name: tensor.unflatten(0, (-1, most)) for name, tensor in padded(threads).items()}
