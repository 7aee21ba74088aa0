"""Rotary positions. Features are turned in adjacent pairs, which makes the turn one complex multiplication."""

import torch
from torch import Tensor

from stoker.kernels.matmul import eager_on_cpu


def frequencies(head_width: int, base: float, device: torch.device) -> Tensor:
    """Radians per position for each pair of a head's features."""
    return 1 / base ** (torch.arange(0, head_width, 2, dtype=torch.float32, device=device) / head_width)


def rotation_at(positions: Tensor, head_width: int, base: float, direction: int = -1) -> Tensor:
    """Cosine and sine of each turn, shaped (batch, positions, 1, pairs, 2). NanoChat's direction is -1, Llama's 1."""
    angles = positions[..., None, None] * frequencies(head_width, base, positions.device)
    return torch.stack((angles.cos(), direction * angles.sin()), dim=-1)


def pair_up(rows: Tensor, heads: int) -> Tensor:
    """Reorder a projection's rows so that each feature of a head's first half lies beside its mate in the second.

    Attention takes dot products of queries and keys, so reordering both alike changes nothing.
    """
    return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turn the pairs of `x`, which is shaped (batch, positions, heads, features), in at least fp32."""
    pairs = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 2))
    if eager_on_cpu(x):
        return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation)).flatten(-2)
    (real, imaginary), (cos, sin) = pairs.unbind(-1), rotation.unbind(-1)
    return torch.stack((real * cos - imaginary * sin, real * sin + imaginary * cos), dim=-1).flatten(-2)
