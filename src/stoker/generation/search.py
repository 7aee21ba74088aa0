"""Choosing the next token: the rules that every search follows, and greedy decoding and sampling."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.generation.options import PENALTY_WINDOW, DecodingOptions
from stoker.runtime.device import to_device
from stoker.runtime.errors import StokerError

Tokens = tuple[int, ...]
Steps = list[tuple[int, int]]
"""The next rows of a search, each as (parent row, token). There are none when it is over."""
Output = tuple[Tokens, tuple[float, ...]]
"""The tokens that a search found, with any end token, and their log-probabilities."""


@dataclass(frozen=True)
class Rules:
    """Which tokens may follow one prompt, and how they are chosen."""

    options: DecodingOptions
    end_ids: frozenset[int]
    earlier: Tokens = ()
    """The tokens before the new ones, which count towards repeats. Keywords do not, as they are there to be used."""
    is_word: Callable[[int], bool] = lambda token: True
    """Whether a token has a letter or a digit."""

    def recent_words(self, new: Sequence[int]) -> Counter[int]:
        """How often each token that the frequency penalty counts was used lately."""
        return Counter(filter(self.is_word, (*self.earlier, *new)[-PENALTY_WINDOW:]))

    def repeating_tokens(self, new: Sequence[int]) -> list[int]:
        """The tokens that would repeat an n-gram."""
        if not (size := self.options.no_repeat_ngram_size):
            return []
        tokens = (*self.earlier, *new)
        tail = tokens[len(tokens) - size + 1 :]
        return [tokens[end] for end in range(size - 1, len(tokens)) if tokens[end - size + 1 : end] == tail]


def penalize(scores: Tensor, uses: Sequence[Counter[int]], penalty: float) -> Tensor:
    """Return the scores less `penalty` for each of a row's uses of a token."""
    entries = [(row, token, count) for row, counts in enumerate(uses) for token, count in counts.items()]
    if not entries:
        return scores
    rows, tokens, counts = to_device(torch.tensor(entries), scores.device).T
    return scores.index_put((rows, tokens), scores[rows, tokens] - penalty * counts.to(scores.dtype))


def ban(scores: Tensor, banned: Sequence[Sequence[int]]) -> Tensor:
    """Return the scores with each row's banned tokens ruled out, unless that would leave it none."""
    entries = [
        (row, token) for row, tokens in enumerate(banned) if len(set(tokens)) < scores.shape[1] for token in tokens
    ]
    if not entries:
        return scores
    rows, tokens = to_device(torch.tensor(entries), scores.device).T
    return scores.index_put((rows, tokens), scores.new_full((), -math.inf))


def require_finite(values: Iterable[float]) -> None:
    """Log-probabilities are NaN throughout a row that has an infinite logit."""
    if any(map(math.isnan, values)):
        raise StokerError("The model's scores are not finite. Try --precision fp32, or an earlier checkpoint.")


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


class Sampling:
    """One completion in the making. It has a random stream of its own, so it does not depend on its batch."""

    width = 1
    """The rows that it takes in a batch."""

    def __init__(self, rules: Rules, random: torch.Generator, on_token: Callable[[int], None] | None = None) -> None:
        self.rules = rules
        self.random = random
        self.tokens: list[int] = []
        self._logprobs: list[float] = []
        self._on_token = on_token

    def append(self, token: int, logprob: float) -> Steps:
        """Add the token that was chosen, and return the row that goes on, if the completion does."""
        self.tokens.append(token)
        self._logprobs.append(logprob)
        if token in self.rules.end_ids:
            return []
        if self._on_token:
            self._on_token(token)
        return [(0, token)] if len(self.tokens) < self.rules.options.max_new_tokens else []

    def step(self, logits: Tensor) -> Steps:
        """Choose a token for this row alone."""
        return sample([self], logits)[0]

    def results(self) -> list[Output]:
        return [(tuple(self.tokens), tuple(self._logprobs))]


def sample(rows: Sequence[Sampling], logits: Tensor) -> list[Steps]:
    """Add a token to each of rows that share their options. The host waits for the device once, to read them all."""
    options = rows[0].rules.options
    scores = logits
    if options.frequency_penalty:
        scores = penalize(scores, [row.rules.recent_words(row.tokens) for row in rows], options.frequency_penalty)
    scores = ban(scores, [row.rules.repeating_tokens(row.tokens) for row in rows])
    if options.temperature:
        # The largest ratio of probability to exponential noise is a sample. Drawn on the host, the noise of a seed
        # is the same for every device.
        noise = torch.empty(logits.shape)
        for row, own_noise in zip(rows, noise, strict=True):
            own_noise.exponential_(generator=row.random)
        scores = tempered(keep_likeliest(scores, options), options.temperature) / to_device(noise, logits.device)
    tokens = scores.argmax(-1, keepdim=True)
    # fp32 holds every id below 2**24 exactly, so one copy carries both.
    chosen = torch.cat([tokens.float(), logits.log_softmax(-1).gather(1, tokens)], dim=1).tolist()
    require_finite(logprob for _, logprob in chosen)
    return [row.append(int(token), logprob) for row, (token, logprob) in zip(rows, chosen, strict=True)]
