"""Choosing the next token: the rules that every search follows, and greedy decoding and sampling."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.generation.constraints import Matcher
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
        # NumPy sorts a vocabulary twenty times as fast as torch does on a CPU.
        rising = torch.from_numpy(np.sort(scores.numpy())) if scores.is_cpu else scores.sort().values
        probabilities = tempered(falling := rising.flip(-1), options.temperature)
        beyond = (probabilities.cumsum(-1) - probabilities >= options.top_p) & (falling < falling[..., :1])
        scores = scores.masked_fill(scores < falling.masked_fill(beyond, math.inf).amin(-1, keepdim=True), -math.inf)
    return scores


def tempered(scores: Tensor, temperature: float) -> Tensor:
    """Return the probabilities at a temperature, which may be tiny without overflow."""
    return ((scores - scores.amax(-1, keepdim=True)) / max(temperature, 1e-30)).softmax(-1)


class Sampling:
    """One completion in the making. It has a random stream of its own, so it does not depend on its batch."""

    width = 1
    """The rows that it takes in a batch."""

    def __init__(
        self,
        rules: Rules,
        random: torch.Generator,
        matcher: Matcher | None = None,
        on_token: Callable[[int], bool] | None = None,
    ) -> None:
        """`on_token` is given each token but an end token, and tells whether the text has reached a stop string."""
        self.rules = rules
        self.random = random
        self.matcher = matcher
        self.tokens: list[int] = []
        self.has_stopped = False
        """Whether a stop string or the end of its grammar has ended it."""
        self._logprobs: list[float] = []
        self._on_token = on_token
        self._error: StokerError | None = None

    def append(self, token: int, logprob: float) -> Steps:
        """Add the token that was chosen, and return the row that goes on, if the completion does."""
        self.tokens.append(token)
        self._logprobs.append(logprob)
        try:
            require_finite([logprob])
            is_whole = self.matcher is not None and self.matcher.consume(token)
        except StokerError as error:  # It is this row's alone, so the rest of the batch goes on.
            self._error = error
            return []
        if token in self.rules.end_ids:
            return []
        self.has_stopped = (self._on_token is not None and self._on_token(token)) or is_whole
        return [] if self.has_stopped or len(self.tokens) == self.rules.options.max_new_tokens else [(0, token)]

    def step(self, logits: Tensor) -> Steps:
        """Choose a token for this row alone."""
        return sample([self], logits)[0]

    def results(self) -> list[Output]:
        if self._error:
            raise self._error
        return [(tuple(self.tokens), tuple(self._logprobs))]


def sample(rows: Sequence[Sampling], logits: Tensor) -> list[Steps]:
    """Add a token to each row, by its own options. The host waits for the device once, to read them all."""
    alike = defaultdict(list)
    for place, row in enumerate(rows):
        options = row.rules.options
        alike[options.temperature, options.top_k, options.top_p, options.frequency_penalty].append(place)
    tokens = logits.new_empty(len(rows), 1, dtype=torch.long)
    for places in alike.values():
        index = slice(None) if len(alike) == 1 else to_device(torch.tensor(places), logits.device)
        tokens[index] = _next_tokens([rows[place] for place in places], logits[index])
    # fp32 holds every id below 2**24 exactly, so one copy carries both.
    chosen = torch.cat([tokens.float(), logits.log_softmax(-1).gather(1, tokens)], dim=1).tolist()
    return [row.append(int(token), logprob) for row, (token, logprob) in zip(rows, chosen, strict=True)]


def _next_tokens(rows: Sequence[Sampling], scores: Tensor) -> Tensor:
    """For rows that sample alike."""
    options = rows[0].rules.options
    if options.frequency_penalty:
        scores = penalize(scores, [row.rules.recent_words(row.tokens) for row in rows], options.frequency_penalty)
    scores = ban(scores, [row.rules.repeating_tokens(row.tokens) for row in rows])
    if any(row.matcher for row in rows):
        forbidden = torch.zeros(scores.shape, dtype=torch.bool)
        for row, own in zip(rows, forbidden, strict=True):
            if row.matcher:
                own.copy_(row.matcher.forbidden()[: len(own)])
        # A banned repeat is still better than a token that the constraint forbids.
        scores = scores.clamp(min=-1e30).masked_fill(to_device(forbidden, scores.device), -math.inf)
    if not options.temperature:
        return scores.max(-1, keepdim=True).indices
    return _draw(keep_likeliest(scores, options), options.temperature, [row.random for row in rows])


def _draw(scores: Tensor, temperature: float, streams: Sequence[torch.Generator]) -> Tensor:
    """A token for each row. The largest ratio of probability to exponential noise is a sample.

    A block of tokens is drawn first and then one within it, which takes far less noise than all tokens at once.
    Drawn on the host, the noise of a seed is the same for every device.
    """
    count = scores.shape[1]
    side = math.isqrt(count - 1) + 1
    padded = F.pad(scores, (0, side * side - count), value=-math.inf)
    blocks = padded.sub_(padded.amax(-1, keepdim=True)).div_(max(temperature, 1e-30)).exp_().view(-1, side, side)
    noise = torch.stack([torch.empty(2, side).exponential_(generator=stream) for stream in streams], 1)
    of_blocks, of_tokens = to_device(noise.clamp(min=1e-20), blocks.device)
    block = (blocks.sum(-1) / of_blocks).argmax(-1, keepdim=True)
    within = blocks.take_along_dim(block[..., None], 1)[:, 0]
    return (block * side + (within / of_tokens).argmax(-1, keepdim=True)).clamp(max=count - 1)
