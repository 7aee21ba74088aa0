"""Loss, perplexity and bits per byte of a language model on a token file."""

import math

from stoker.data.loader import SeekableLoader
from stoker.data.token_file import TokenFile
from stoker.data.windows import TokenWindows
from stoker.trainer import Trainer

_CHUNK_TOKENS = 2**22
_LARGEST_EXPONENT = 700


class LanguageScores:
    """Scores every token but the first, in windows of `block_size` that do not overlap."""

    def __init__(self, file: TokenFile, block_size: int, batch_size: int) -> None:
        self.loader = SeekableLoader(TokenWindows(file, block_size, for_training=False), batch_size)
        self.count = len(file) - 1
        chunks = (file.tokens[start : start + _CHUNK_TOKENS] for start in range(1, len(file), _CHUNK_TOKENS))
        self.text_bytes = sum(map(file.tokenizer.count_bytes, chunks))

    def __call__(self, trainer: Trainer) -> dict[str, float]:
        loss = trainer.evaluate(self.loader)["loss"]
        scores = {"loss": loss, "perplexity": perplexity(loss)}
        if self.text_bytes:
            scores["bits_per_byte"] = loss * self.count / math.log(2) / self.text_bytes
        return scores


def perplexity(loss: float) -> float:
    return math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)
