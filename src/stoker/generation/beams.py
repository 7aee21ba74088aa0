"""Beam search, free or with required keywords.

With requirements it follows dynamic beam allocation (Post and Vilar, 2018). Texts compete for a place only with those
that are equally far from done, so each keyword is tried at every position and stays where it costs the least.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.generation.keywords.requirements import KeywordProgress, Requirements
from stoker.generation.search import Output, Rules, Steps, Tokens, ban, keep_likeliest, penalize, require_finite
from stoker.runtime.errors import InputError

# What one token of a keyword is worth, in log-probability, when texts at different stages compete for spare places.
KEYWORD_TOKEN_REWARD = 2.0
PATIENCE_TOKENS = 8


@dataclass(frozen=True)
class Hypothesis:
    """A text in the making."""

    tokens: Tokens
    logprobs: tuple[float, ...]
    """The model's own, for each token."""
    log_probability: float
    """Their sum, less any penalties."""
    progress: KeywordProgress
    parent: int = 0
    luck: float = 0.0
    """Noise that a temperature adds. It counts for a place in the beam at this step, and for nothing after."""

    @property
    def free_rank(self) -> float:
        return self.log_probability + self.luck

    @property
    def rank(self) -> float:
        return self.free_rank - KEYWORD_TOKEN_REWARD * self.progress.needed


class BeamSearch:
    """Finds the `count` best outputs of one prompt."""

    has_stopped = False
    """Only an end token ends a beam."""

    def __init__(
        self, rules: Rules, generator: torch.Generator, requirements: Requirements | None = None, count: int = 1
    ) -> None:
        options = rules.options
        self.rules, self._options, self._generator = rules, options, generator
        self._requirements, self._count = requirements, count
        self._beams = max(options.num_beams, count)
        self._alive = [Hypothesis((), (), 0.0, self._progress(()))]
        self._finished: list[Hypothesis] = []
        self._unfinished = self._alive
        needed = self._alive[0].progress.needed
        if needed > options.max_new_tokens:
            raise InputError(
                f"The keywords take {needed} tokens, so they cannot fit in --max-new-tokens {options.max_new_tokens}. "
                f"Raise it to at least {needed}, and further to leave room for other words."
            )
        self.width = 2 * self._beams + needed if needed else self._beams

    def step(self, logits: Tensor) -> Steps:
        """Take the logits of the beam's rows, which must be on the host."""
        logprobs = logits.log_softmax(-1)
        require_finite(logprobs[:, 0].tolist())
        candidates = sorted(self._candidates(logprobs), key=lambda candidate: -candidate.rank)
        self._alive = self._select(candidates)
        self._unfinished = [alive for alive in self._alive if not alive.progress.needed] or self._unfinished
        if self._alive and len(self._alive[0].tokens) == self._options.max_new_tokens:
            if not self._requirements:
                self._finish(self._alive)  # With requirements, a text that was cut off is only a last resort.
            return []
        return [] if self._is_settled() else [(alive.parent, alive.tokens[-1]) for alive in self._alive]

    def results(self) -> list[Output]:
        best = (self._finished + [text for text in self._unfinished if text not in self._finished])[: self._count]
        return [(text.tokens, text.logprobs) for text in best]

    def _candidates(self, logprobs: Tensor) -> Iterator[Hypothesis]:
        """Yield the ways to add a token that can still fit every keyword in the tokens left."""
        scores = logprobs
        if penalty := self._options.frequency_penalty:
            scores = penalize(scores, [self.rules.recent_words(alive.tokens) for alive in self._alive], penalty)
        luck = self._luck(scores)
        steps = sorted(self._likely_steps(scores, luck) | self._keyword_steps(scores))
        rows, columns = (list(part) for part in zip(*steps, strict=True))
        values = [table[rows, columns].tolist() for table in (logprobs, scores, luck)]
        for (row, token), logprob, gain, chance in zip(steps, *values, strict=True):
            parent = self._alive[row]
            tokens = (*parent.tokens, token)
            is_end = token in self.rules.end_ids
            progress = parent.progress if is_end else self._progress(tokens)
            if progress.needed <= (0 if is_end else self._options.max_new_tokens - len(tokens)):
                yield Hypothesis(
                    tokens, (*parent.logprobs, logprob), parent.log_probability + gain, progress, row, chance
                )

    def _likely_steps(self, scores: Tensor, luck: Tensor) -> set[tuple[int, int]]:
        """Return the best (row, token) pairs of the whole beam, and under requirements those of each row too."""
        ends = list(self.rules.end_ids)
        banned = [
            self.rules.repeating_tokens(text.tokens) + (ends if text.progress.needed else []) for text in self._alive
        ]
        scores = ban(scores, banned)
        if self._options.temperature:
            scores = keep_likeliest(scores, self._options) + luck
        enough = self._beams * (1 + len(self.rules.end_ids))  # So that a full beam goes on even if every row may end.
        gains, tokens = (part.tolist() for part in scores.topk(min(enough, scores.shape[1])))
        ranked = sorted(
            (-(alive.log_probability + gain), place, row, token)
            for row, alive in enumerate(self._alive)
            for place, (gain, token) in enumerate(zip(gains[row], tokens[row], strict=True))
            if gain > -math.inf
        )
        own_best = 2 if self._requirements else 0
        return {(row, token) for at, (_, place, row, token) in enumerate(ranked) if at < enough or place < own_best}

    def _keyword_steps(self, scores: Tensor) -> set[tuple[int, int]]:
        """Return the pairs that work towards a keyword, however unlikely the model finds them."""
        steps = set()
        for row, alive in enumerate(self._alive):
            if offered := [token for group in alive.progress.choices for token in group]:
                score = dict(zip(offered, scores[row, offered].tolist(), strict=True))
                steps |= {(row, max(group, key=score.__getitem__)) for group in alive.progress.choices}
        return steps

    def _luck(self, scores: Tensor) -> Tensor:
        """Return Gumbel noise: taking the best of scores plus this is sampling at the temperature."""
        if not self._options.temperature:
            return scores.new_zeros(()).expand_as(scores)
        uniform = torch.rand(scores.shape, generator=self._generator).clamp(min=1e-20)
        return (-uniform.log()).log().mul(-self._options.temperature)

    def _select(self, candidates: list[Hypothesis]) -> list[Hypothesis]:
        """Keep the best candidate at each distance from done, the best of the rest, and a free search's own."""
        complete = [candidate for candidate in candidates if not candidate.progress.needed]
        self._finish([candidate for candidate in complete[: self._beams] if self._has_ended(candidate)])
        leaders: dict[int, Hypothesis] = {}
        others = []
        for candidate in candidates:
            if self._has_ended(candidate):
                continue
            if leaders.setdefault(candidate.progress.needed, candidate) is not candidate:
                others.append(candidate)
        kept = [*leaders.values(), *others[: self._beams - 1]]
        # The reward hurries keywords in. Without these, a quarter of the texts lose to one that a free search finds.
        likeliest = sorted([*leaders.values(), *others], key=lambda candidate: -candidate.free_rank)[: self._beams]
        return kept + [candidate for candidate in likeliest if candidate not in kept]

    def _finish(self, texts: list[Hypothesis]) -> None:
        self._finished = sorted(self._finished + texts, key=lambda text: -self._score(text))[: self._beams]

    def _is_settled(self) -> bool:
        """Tell whether a beam's worth of texts has ended, all better than any that goes on."""
        if not self._alive or len(self._finished) < self._beams:
            return not self._alive
        if self._requirements:
            # Texts that put their keywords off look good for ever, so they get only so long to overtake the best.
            best = len(self._finished[0].tokens)
            if len(self._alive[0].tokens) > best + max(PATIENCE_TOKENS, best // 2):
                return True
        return all(self._score(alive) <= self._score(self._finished[-1]) for alive in self._alive)

    def _score(self, text: Hypothesis) -> float:
        return float(text.log_probability / len(text.tokens) ** self._options.length_penalty)

    def _has_ended(self, text: Hypothesis) -> bool:
        return bool(text.tokens) and text.tokens[-1] in self.rules.end_ids

    def _progress(self, tokens: Tokens) -> KeywordProgress:
        return self._requirements.progress(tokens) if self._requirements else KeywordProgress(0)
