"""A token file as examples for next-token prediction."""

import numpy as np
import torch
from torch import Tensor

from stoker.data.loader import Draw, Integers, scramble
from stoker.data.token_file import TokenFile
from stoker.runtime.labels import IGNORED


class TokenWindows:
    """Windows of `block_size` inputs, each with the tokens that follow them as targets.

    For evaluation every token but the first is a target exactly once. For training only whole windows are used,
    and each pass after the first cuts them at another place.
    """

    def __init__(self, file: TokenFile, block_size: int, *, for_training: bool) -> None:
        self.file, self.block_size, self.for_training = file, block_size, for_training
        self._tokens = np.asarray(file.tokens)

    def __len__(self) -> int:
        whole, rest = divmod(max(len(self._tokens) - 1, 0), self.block_size)
        return whole + (rest > 0 and not self.for_training)

    def starts(self, draw: Draw) -> Integers:
        """Where in the file each window of the draw begins."""
        starts = draw.indices * self.block_size
        if not (self.for_training and draw.epoch):
            return starts
        shift = int(scramble(np.array([draw.epoch]), draw.seed)[0]) % self.block_size
        return np.minimum(starts + shift, len(self._tokens) - 1 - self.block_size)

    def fetch(self, draw: Draw) -> dict[str, Tensor]:
        starts, size = self.starts(draw), len(self._tokens)
        places = starts[:, None] + np.arange(min(self.block_size + 1, size - starts.min()))
        ids = self._tokens[np.minimum(places, size - 1)].astype(np.int64)
        labels = torch.from_numpy(np.where(places < size, ids, IGNORED))
        # transformers' models compute a loss only when they get `labels`, and then prefer `shift_labels`.
        return {
            "input_ids": torch.from_numpy(ids[:, :-1].copy()),
            "labels": labels[:, :-1].contiguous(),
            "shift_labels": labels[:, 1:].contiguous(),
        }
