"""Compares what an export computes with what its model does, on the same made-up input."""

import torch
from torch import Tensor, nn

from stoker.runtime.errors import InputError, StokerError

# Rounding stays well below these; weights in the wrong place give differences near 1.
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.2, "q8_0": 0.2}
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


def compare(found: Tensor, expected: Tensor, number_format: str) -> float:
    """How far an export's logits are from the model's, relative to their size. It raises unless that is rounding."""
    if not expected.isfinite().all():
        raise InputError("The model's scores are not finite, so it was not exported. Try an earlier checkpoint.")
    if number_format == "fp16" and not found.isfinite().all():
        raise InputError("The model has weights that are too large for fp16. Use --dtype bf16 or fp32.")
    # The logits of a model that has hardly been trained are near zero, and no measure of anything.
    size = expected.square().mean().sqrt().clamp(min=0.1)
    difference = float((found - expected).square().mean().sqrt() / size)
    if not difference <= _TOLERANCES[number_format]:
        remedy = "Export a model folder instead." if number_format == "fp32" else "Try a wider number format."
        raise StokerError(
            f"The export failed its check, and was removed: in {number_format} its logits differ from the model's "
            f"by {difference:.1%}. {remedy}"
        )
    return difference
