"""Runs a model on rows that grow by one token at a time, with its KV cache kept in step.

A cache and padded batches are exact for some models only, so `fast_paths_of` tries both before they are used.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stoker.generation.prefix_cache import PrefixCache
from stoker.generation.search import Steps
from stoker.models.gpt.model import GPT
from stoker.models.huggingface.trial import in_fp32, is_rounding, on_trial, remembered, trial_rows
from stoker.runtime import console

# When a row outgrows the model's context, this share of it is kept and read again. Sliding by a single token would
# move every position, and so cost a whole context's work for each new token.
KEPT_SHARE = 0.75


@dataclass(frozen=True)
class ContextWindow:
    """The tokens of one row that the model sees. The first `pinned` of them stay when the window slides."""

    tokens: tuple[int, ...]
    pinned: int = 0

    def last(self, size: int) -> "ContextWindow":
        """Return the window cut to at most `size` tokens, by dropping the oldest that are not pinned."""
        if len(self.tokens) <= size:
            return self
        pinned = min(self.pinned, size - 1)
        return ContextWindow(self.tokens[:pinned] + self.tokens[pinned - size :], pinned)


@dataclass(frozen=True)
class FastPaths:
    """What saves work in decoding, and is exact for some models only."""

    cache: bool = False
    """Whether earlier tokens need not be read again."""
    padding: bool = False
    """Whether rows of different lengths can share a batch."""


class Context:
    """A batch of rows being generated. What a row sees depends on that row alone, never on its neighbours."""

    def __init__(
        self,
        model: nn.Module,
        windows: Sequence[ContextWindow],
        limit: int,
        fast_paths: FastPaths,
        prefix_cache: PrefixCache | None = None,
    ) -> None:
        self._model = model
        self._limit = limit
        self._device = next(model.parameters()).device
        self._accepted = inspect.signature(model.forward).parameters
        self._padded = fast_paths.padding
        self._is_cached = fast_paths.cache
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"
        self._windows = [window.last(limit) for window in windows]
        self._cache: Any = None
        self._width = 0
        self._prefix_cache = prefix_cache if fast_paths.padding and fast_paths.cache else None
        self._shared = 0
        """How many tokens all rows begin with and were read once. Padding stands after them."""

    def next_logits(self) -> Tensor:
        """Return, in fp32, each row's scores for its next token. Call it once before each `advance`."""
        lengths = torch.tensor([len(window.tokens) for window in self._windows], device=self._device)
        if self._cache is None:
            self._width = max(len(window.tokens) for window in self._windows)
            self._read_shared()
            rests = [window.tokens[self._shared :] for window in self._windows]
            rows = [(0,) * (self._width - self._shared - len(rest)) + rest for rest in rests]
        else:
            self._width += 1
            rows = [window.tokens[-1:] for window in self._windows]
        slots = torch.arange(self._width, device=self._device)
        positions = slots - (self._width - lengths)[:, None]
        is_token = (slots < self._shared) | (positions >= self._shared)
        optional = {
            "attention_mask": is_token.long() if self._padded else None,
            "position_ids": positions[:, -len(rows[0]) :].clamp(min=0) if self._padded else None,
            self._cache_name: self._cache,
            "logits_to_keep": 1,
        }
        output = self._model(
            input_ids=torch.tensor(rows, device=self._device),
            use_cache=self._is_cached and self._cache_name in self._accepted,
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        self._cache = getattr(output, self._cache_name, None) if self._is_cached else None
        logits: Tensor = output.logits[:, -1].float()
        return logits

    def advance(self, steps: Steps) -> None:
        """Make the rows anew, one for each (parent row, next token). A parent may be used twice or not at all."""
        parents = [parent for parent, _ in steps]
        unchanged = parents == list(range(len(self._windows)))
        self._windows = [self._grow(self._windows[parent], token) for parent, token in steps]
        if self._width >= self._limit or not hasattr(self._cache, "reorder_cache"):
            self._cache = None
        elif not unchanged:
            self._cache.reorder_cache(torch.tensor(parents, device=self._device))

    def _read_shared(self) -> None:
        self._shared = 0
        if self._prefix_cache is not None:
            self._shared, self._cache = self._prefix_cache.begin([window.tokens for window in self._windows])

    def _grow(self, window: ContextWindow, token: int) -> ContextWindow:
        grown = ContextWindow((*window.tokens, token), window.pinned)
        return grown if len(grown.tokens) <= self._limit else grown.last(max(1, int(self._limit * KEPT_SHARE)))


_FASTEST_FIRST = [FastPaths(cache=True, padding=True), FastPaths(cache=True), FastPaths(padding=True)]
_LIMIT = 16
# Quantised layers round differently for one row than for several.
_SLACK_WHEN_QUANTISED = 200


def fast_paths_of(model: Any) -> FastPaths:
    """The fast paths that are exact for a model. They are tried once, so call this before the model is sharded."""
    if isinstance(model, GPT):
        return _FASTEST_FIRST[0]
    if not hasattr(model, "decoding_fast_paths"):
        model.decoding_fast_paths = next((each for each in _FASTEST_FIRST if _is_exact(model, each)), FastPaths())
        if not model.decoding_fast_paths.cache:
            console.record("This model generates without a cache, which would change its logits.")
    return model.decoding_fast_paths


def _is_exact(model: Any, fast_paths: FastPaths) -> bool:
    def trial() -> bool:
        # Rounding can tip a router to another expert, but not on every draw of tokens.
        return any(_decodes_as_alone(model, fast_paths, seed) for seed in range(2))

    try:
        return remembered(model, f"decodes with {fast_paths}", trial)
    except Exception:  # A family that cannot take a fast path fails in a way of its own.
        return False


def _decodes_as_alone(model: Any, fast_paths: FastPaths, seed: int) -> bool:
    """Two rows are read, swap places as beams do, and grow by a token twice. Each must score as it does alone."""
    first, second, _ = trial_rows(model, seed).tolist()
    padding_id = getattr(model.config, "pad_token_id", None)
    if isinstance(padding_id, int) and 0 <= padding_id < len(model.get_input_embeddings().weight):
        first[1] = padding_id  # It may be an ordinary token to this tokenizer, and some families count it otherwise.
    rows = [first + second[4:], second[::-1][: 5 if fast_paths.padding else None] + first[4:]]
    with on_trial(model), in_fp32(model):
        context = Context(model, [ContextWindow(tuple(row[:-2])) for row in rows], _LIMIT, fast_paths)
        context.next_logits()
        context.advance([(1, rows[1][-2]), (0, rows[0][-2])])
        context.next_logits()
        context.advance([(0, rows[1][-1]), (1, rows[0][-1])])
        found = context.next_logits()
        expected = torch.stack([_last_logits(model, row, found.device) for row in reversed(rows)])
    slack = 1 if all(weight.is_floating_point() for weight in model.parameters()) else _SLACK_WHEN_QUANTISED
    return is_rounding(torch.where(found == expected, 0, found - expected) / slack, expected)


def _last_logits(model: Any, row: list[int], device: torch.device) -> Tensor:
    return model(input_ids=torch.tensor([row], device=device), use_cache=False).logits[0, -1].float()
