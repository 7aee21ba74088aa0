"""Rows of tokens that grow one at a time, with the model's cache of keys and values kept in step."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stoker.generation.prefix_cache import PrefixCache

# When a row outgrows the model's context, this share of it is kept and read again. Sliding by a single token would
# move every position, and so cost a whole context's work for each new token.
KEPT_SHARE = 0.75


@dataclass(frozen=True)
class Window:
    """The tokens of one row that the model sees. The first `pinned` of them stay when the window slides."""

    tokens: tuple[int, ...]
    pinned: int = 0

    def last(self, size: int) -> "Window":
        """Return the window cut to at most `size` tokens, by dropping the oldest that are not pinned."""
        if len(self.tokens) <= size:
            return self
        pinned = min(self.pinned, size - 1)
        return Window(self.tokens[:pinned] + self.tokens[pinned - size :], pinned)


@dataclass(frozen=True)
class FastPaths:
    """What saves work in decoding, and is exact for some models only."""

    cache: bool = False
    """Whether earlier tokens need not be read again."""
    padding: bool = False
    """Whether rows of different lengths can share a batch."""


class Context:
    """A batch of rows being written. What a row sees depends on that row alone, never on its neighbours."""

    def __init__(
        self,
        model: nn.Module,
        windows: Sequence[Window],
        limit: int,
        shortcuts: FastPaths,
        prefix_cache: PrefixCache | None = None,
    ) -> None:
        self._model = model
        self._limit = limit
        self._device = next(model.parameters()).device
        self._accepted = inspect.signature(model.forward).parameters
        self._padded = shortcuts.padding
        self._is_cached = shortcuts.cache
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"
        self._windows = [window.last(limit) for window in windows]
        self._cache: Any = None
        self._width = 0
        self._prefix_cache = prefix_cache if shortcuts.padding and shortcuts.cache else None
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

    def advance(self, steps: Sequence[tuple[int, int]]) -> None:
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

    def _grow(self, window: Window, token: int) -> Window:
        grown = Window((*window.tokens, token), window.pinned)
        return grown if len(grown.tokens) <= self._limit else grown.last(max(1, int(self._limit * KEPT_SHARE)))
