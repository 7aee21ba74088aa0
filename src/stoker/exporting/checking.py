"""Compares what an export computes with what its model does, on the same made-up input."""

import torch
from torch import Tensor, nn

_PROBE_TOKENS = 64


def probe_ids(vocab_size: int, context: int) -> Tensor:
    """One row of tokens."""
    return torch.randint(vocab_size, (1, min(context, _PROBE_TOKENS)), generator=torch.Generator().manual_seed(0))


def probe_pixels(size: int) -> Tensor:
    """Three normalised images."""
    return torch.randn(3, 3, size, size, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def token_scores(model: nn.Module, ids: Tensor) -> Tensor:
    """The logits for a row of tokens, shaped (positions, vocabulary)."""
    return model(input_ids=ids).logits[0].float()


def centred(logits: Tensor) -> Tensor:
    """Without the offset that a softmax ignores. GPT-2's is so large that it would hide any difference."""
    return logits - logits.mean(-1, keepdim=True)
