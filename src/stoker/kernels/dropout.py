"""Dropout whose mask costs a tenth of torch's on a CPU, where torch draws one double per element."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.kernels.matmul import eager_on_cpu


def dropout(x: Tensor, rate: float) -> Tensor:
    """`F.dropout` in training mode."""
    if rate == 0:
        return x
    if not eager_on_cpu(x):
        return F.dropout(x, rate)
    return (x * keep_mask(x.shape, rate)).div_(1 - rate)


def keep_mask(shape: Sequence[int], rate: float) -> Tensor:
    """Bytes that are 0 with probability `rate` (to the nearest 1/65536) and otherwise 1.

    The seed comes from torch's generator, so whatever saves and restores that one covers these masks too.
    """
    size = math.prod(shape)
    seed = int(torch.randint(2**62, ()))
    draws = np.random.SFC64(seed).random_raw(math.ceil(size / 4)).view(np.uint16)[:size]
    return torch.from_numpy((draws >= min(round(rate * 65536), 65535)).view(np.uint8)).view(*shape)
