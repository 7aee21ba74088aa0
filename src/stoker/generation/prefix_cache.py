"""Reads what prompts begin with alike once: a system turn, tool schemas, or the earlier turns of a chat."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

# Fewer tokens are not worth a call of their own.
SHORTEST = 16


class PrefixCache:
    """The keys and values of the last beginning that was asked for. The next one reuses what it can of them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._accepted = inspect.signature(model.forward).parameters
        # GPT-Neo's local layers keep every key, so its cache does not show that they have a window.
        has_window = getattr(getattr(model, "config", None), "window_size", None)
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"
        self._is_usable = self._cache_name in self._accepted and not has_window
        self._tokens: tuple[int, ...] = ()
        self._cache: Any = None

    def begin(self, rows: Sequence[tuple[int, ...]]) -> tuple[int, Any]:
        """How many first tokens of these rows have been read, and a cache of them for each row; or 0 and None."""
        first = rows[0]
        shared = min(_common_length(first, row[:-1]) for row in rows)
        if not self._is_usable or shared < SHORTEST:
            return 0, None
        self._read(first[:shared])
        if not _is_plain(self._cache):
            self._is_usable = False
            self._cache = None
            return 0, None
        cache = copy.deepcopy(self._cache)
        cache.batch_repeat_interleave(len(rows))
        return shared, cache

    def _read(self, tokens: tuple[int, ...]) -> None:
        known = _common_length(self._tokens, tokens)
        cache: Any = self._cache if known else None
        if 0 < known < len(self._tokens):
            cache.crop(known - len(self._tokens))
        # Forgotten for now, since Ctrl-C in a chat can leave some layers ahead of others.
        self._tokens = ()
        if known < len(tokens):
            ids = torch.tensor([tokens[known:]], device=next(self._model.parameters()).device)
            last_only = {"logits_to_keep": 1} if "logits_to_keep" in self._accepted else {}
            output = self._model(input_ids=ids, use_cache=True, **{self._cache_name: cache}, **last_only)
            cache = getattr(output, self._cache_name, None)
        self._tokens = tokens
        self._cache = cache


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _is_plain(cache: Any) -> bool:
    """Whether every layer attends to all earlier tokens. A window or a recurrent state would count padding."""
    layers = getattr(cache, "layers", None)
    kinds = {type(layer).__name__ for layer in layers or ()}
    return type(cache).__name__ == "DynamicCache" and kinds == {"DynamicLayer"}
