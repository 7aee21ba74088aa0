"""What sampling and beam search share: the form of a search, and the rules on which tokens may come next."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from stoker.generation.options import PENALTY_WINDOW, DecodingOptions

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Rules:
    """What a search goes by."""

    options: DecodingOptions
    end_ids: frozenset[int]
    earlier: Tokens = ()
    """The text before the new tokens. Its runs count as written; the keywords' do not, as they are there to be used."""
    is_word: Callable[[int], bool] = lambda token: True
    """Whether a token has a letter or a digit."""

    def penalize(self, scores: Tensor, new: Sequence[int]) -> None:
        """Lower, in one row of scores, those of the words that were written lately."""
        if penalty := self.options.frequency_penalty:
            uses = Counter(filter(self.is_word, (*self.earlier, *new)[-PENALTY_WINDOW:]))
            scores[list(uses)] -= penalty * scores.new_tensor(list(uses.values()))

    def repeating_tokens(self, new: Sequence[int]) -> list[int]:
        """Return the tokens that would complete a run that has been written before."""
        if not (size := self.options.no_repeat_ngram_size):
            return []
        tokens = (*self.earlier, *new)
        tail = tokens[len(tokens) - size + 1 :]
        return [tokens[end] for end in range(size - 1, len(tokens)) if tokens[end - size + 1 : end] == tail]


class Search(Protocol):
    """The writing of one prompt's sequel. It starts with one row."""

    width: int
    """The most rows that it keeps at once."""

    def step(self, logits: Tensor) -> list[tuple[int, int]]:
        """Take the logits of its rows, and return its next rows as (parent row, token): none when it is over."""

    def results(self) -> list[tuple[Tokens, bool]]:
        """Return each output's tokens, without an end token, and whether the model chose to end it."""


def ban(scores: Tensor, tokens: Sequence[int]) -> None:
    """Rule tokens out of one row of scores, unless none would be left."""
    if tokens and len(set(tokens)) < len(scores):
        scores[list(tokens)] = -math.inf


def keep_likeliest(scores: Tensor, options: DecodingOptions) -> Tensor:
    """Return the scores with every token outside top-k and top-p ruled out. The temperature must not be 0."""
    if 0 < options.top_k < scores.shape[-1]:
        scores = scores.masked_fill(scores < scores.topk(options.top_k).values[..., -1:], -math.inf)
    if options.top_p < 1:
        probabilities, order = tempered(scores, options.temperature).sort(descending=True)
        beyond = probabilities.cumsum(-1) - probabilities >= options.top_p
        scores = scores.masked_fill(beyond.scatter(-1, order, beyond), -math.inf)
    return scores


def tempered(scores: Tensor, temperature: float) -> Tensor:
    """Return the probabilities at a temperature, which may be tiny without overflow."""
    return ((scores - scores.amax(-1, keepdim=True)) / max(temperature, 1e-30)).softmax(-1)
