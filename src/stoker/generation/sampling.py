"""Greedy decoding and sampling."""

from collections.abc import Callable

import torch
from torch import Tensor

from stoker.generation.search import Rules, Tokens, ban, keep_likeliest, tempered


class Sampling:
    """Writes one output, token by token. With a generator of its own, it does not depend on the rest of its batch."""

    width = 1

    def __init__(self, rules: Rules, generator: torch.Generator, on_token: Callable[[int], None] | None = None) -> None:
        self._rules, self._options, self._generator, self._on_token = rules, rules.options, generator, on_token
        self._tokens: list[int] = []
        self._ended = False

    def step(self, logits: Tensor) -> list[tuple[int, int]]:
        token = self._choose(logits[0])
        if token in self._rules.end_ids:
            self._ended = True
            return []
        self._tokens.append(token)
        if self._on_token:
            self._on_token(token)
        return [(0, token)] if len(self._tokens) < self._options.max_new_tokens else []

    def results(self) -> list[tuple[Tokens, bool]]:
        return [(tuple(self._tokens), self._ended)]

    def _choose(self, scores: Tensor) -> int:
        self._rules.penalize(scores, self._tokens)
        ban(scores, self._rules.repeating_tokens(self._tokens))
        if self._options.temperature == 0:
            return int(scores.argmax())
        probabilities = tempered(keep_likeliest(scores, self._options), self._options.temperature)
        return int(torch.multinomial(probabilities.cpu(), 1, generator=self._generator))
