"""Finds out whether long texts tell their label in their first words, as tickets with pasted logs do."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from stoker.models.encoder.tokens import Tokens

_LENGTHS = (128, 256, 512)
_BUCKETS = 8192
_NEARLY_AS_WELL = 0.95
_TELLING = (0.1, 0.8)
"""Below the first, words tell too little to go by. Above the second, tuning has little left to gain."""


def telling_opening(tokens: Tokens, labels: NDArray[np.float64], longest: int) -> int | None:
    """The fewest first tokens whose words predict the labels about as well as those of the whole texts, if any do."""
    texts = np.split(tokens.ids, tokens.lengths.cumsum()[:-1])
    whole = _explained(texts, labels)
    if not _TELLING[0] < whole < _TELLING[1]:
        return None
    lengths = (length for length in _LENGTHS if length <= longest)
    return next((n for n in lengths if _explained([ids[:n] for ids in texts], labels) > _NEARLY_AS_WELL * whole), None)


def _explained(texts: list[NDArray[np.int32]], labels: NDArray[np.float64]) -> float:
    """The leave-one-out R² of ridge regression on TF-IDF."""
    counts = torch.from_numpy(np.stack([np.bincount(ids % _BUCKETS, minlength=_BUCKETS) for ids in texts]))
    features = F.normalize(counts.log1p() * (len(texts) / counts.count_nonzero(0).clamp(min=1)).log())
    inverse = torch.linalg.inv(features @ features.T + torch.eye(len(texts)))
    targets = torch.from_numpy(labels - labels.mean(0)).float()
    errors = inverse @ targets / inverse.diagonal()[:, None]
    return float(1 - errors.square().sum() / targets.square().sum())
