"""The tokens that a row shows the model, and the choice of the decoder that scores them.

The shared cache, a model's own cache and padded batches are each exact for some models only, so `fast_paths_of` tries
them before they are used. `PaddedDecoder` serves any model.
"""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stoker.generation.kv_cache import CachedDecoder
from stoker.generation.llama import LlamaDecoder, UnsupportedLayerError
from stoker.generation.search import Steps, Tokens
from stoker.generation.stock import StockDecoder
from stoker.models.gpt.model import GPT
from stoker.models.huggingface.trial import in_fp32, is_rounding, on_trial, remembered, trial_rows
from stoker.runtime import console
from stoker.runtime.device import to_device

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

    def grown(self, token: int, limit: int) -> "ContextWindow":
        """Return the window with one more token. It slides if it would have more than `limit`."""
        grown = ContextWindow((*self.tokens, token), self.pinned)
        return grown if len(grown.tokens) <= limit else grown.last(max(1, int(limit * KEPT_SHARE)))


@dataclass(frozen=True)
class FastPaths:
    """What saves work in decoding, and is exact for some models only."""

    cache: bool = False
    """Whether earlier tokens need not be read again."""
    padding: bool = False
    """Whether rows of different lengths can share a batch."""
    shared_cache: bool = False
    """Whether its attention can read our cache, in which rows share their beginnings and need no padding."""


class PaddedBatch:
    """A padded batch of rows that began together, with the model's own cache kept in step."""

    def __init__(self, model: nn.Module, rows: Sequence[Tokens], limit: int, fast_paths: FastPaths) -> None:
        self.rows = list(rows)
        self._model = model
        self._limit = limit
        self._device = next(model.parameters()).device
        self._accepted = inspect.signature(model.forward).parameters
        self._fast_paths = fast_paths
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"
        self._cache: Any = None
        self._width = 0

    def next_logits(self) -> Tensor:
        """Return, in fp32, each row's scores for its next token. Call it once before each `advance`."""
        lengths = to_device(torch.tensor([len(row) for row in self.rows]), self._device)
        if self._cache is None:
            self._width = max(map(len, self.rows))
            rows = [(0,) * (self._width - len(row)) + row for row in self.rows]
        else:
            self._width += 1
            rows = [row[-1:] for row in self.rows]
        positions = torch.arange(self._width, device=self._device) - (self._width - lengths)[:, None]
        is_padded, is_cached = self._fast_paths.padding, self._fast_paths.cache
        optional = {
            "attention_mask": (positions >= 0).long() if is_padded else None,
            "position_ids": positions[:, -len(rows[0]) :].clamp(min=0) if is_padded else None,
            self._cache_name: self._cache,
            "logits_to_keep": 1,
        }
        output = self._model(
            input_ids=to_device(torch.tensor(rows), self._device),
            use_cache=is_cached and self._cache_name in self._accepted,
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        self._cache = getattr(output, self._cache_name, None) if is_cached else None
        logits: Tensor = output.logits[:, -1].float()
        return logits

    def advance(self, steps: Steps) -> None:
        """Make the rows anew, one for each (parent row, next token). A parent may be used twice or not at all."""
        parents = [parent for parent, _ in steps]
        unchanged = parents == list(range(len(self.rows)))
        self.rows = [(*self.rows[parent], token) for parent, token in steps]
        if self._width >= self._limit or not hasattr(self._cache, "reorder_cache"):
            self._cache = None
        elif not unchanged:
            self._cache.reorder_cache(to_device(torch.tensor(parents), self._device))


class PaddedDecoder:
    """Keeps a `PaddedBatch` for each set of rows that began together."""

    def __init__(self, model: nn.Module, limit: int, fast_paths: FastPaths) -> None:
        self._model, self._limit, self._fast_paths = model, limit, fast_paths
        self._batches: list[PaddedBatch] = []

    def next_logits(self, rows: Sequence[Tokens]) -> Tensor:
        """Return, in fp32, the scores for the token after each of these distinct rows."""
        parents = {row: (batch, place) for batch in self._batches for place, row in enumerate(batch.rows)}
        self._batches = []  # Until the pass is over, as Ctrl-C can leave some layers ahead of others.
        going_on: dict[PaddedBatch, Steps] = defaultdict(list)
        new: dict[int, list[Tokens]] = defaultdict(list)  # Without padding, a batch for each length.
        for row in rows:
            if row[:-1] in parents:
                batch, place = parents[row[:-1]]
                going_on[batch].append((place, row[-1]))
            else:
                new[0 if self._fast_paths.padding else len(row)].append(row)
        for batch, steps in going_on.items():
            batch.advance(steps)
        batches = [*going_on, *(PaddedBatch(self._model, own, self._limit, self._fast_paths) for own in new.values())]
        logits = {row: own for each in batches for row, own in zip(each.rows, each.next_logits(), strict=True)}
        self._batches = batches
        return torch.stack([logits[row] for row in rows])


def decoder_for(model: Any, limit: int) -> CachedDecoder | PaddedDecoder:
    """The fastest that is exact for a model, under the present autocast."""
    if not _may_share_cache(model):
        return PaddedDecoder(model, limit, fast_paths_of(model))
    with suppress(UnsupportedLayerError):
        return LlamaDecoder(model)
    return _decoder_with(model, limit, fast_paths_of(model))


def _decoder_with(model: Any, limit: int, fast_paths: FastPaths) -> StockDecoder | PaddedDecoder:
    return StockDecoder(model) if fast_paths.shared_cache else PaddedDecoder(model, limit, fast_paths)


def _may_share_cache(model: Any) -> bool:
    """Rules out what a trial on short rows could miss: a weak recurrence, or a rule that begins far into a text."""
    if isinstance(model, GPT):
        return True
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        return False
    config = model.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", None))
    return not (
        getattr(model, "_is_stateful", False)
        or any(isinstance(module, nn.Conv1d) for module in model.modules())
        or any(getattr(config, name, None) for name in ("window_size", "attn_temperature_tuning"))
        or any(kind in rope for kind in ("dynamic", "longrope"))  # These turn a key by the length of the whole pass.
    )


_FASTEST_FIRST = [
    FastPaths(cache=True, padding=True, shared_cache=True),
    FastPaths(cache=True, padding=True),
    FastPaths(cache=True),
    FastPaths(padding=True),
]
_LIMIT = 16
# Quantised layers round differently for one row than for several.
_SLACK_WHEN_QUANTISED = 200


def fast_paths_of(model: Any) -> FastPaths:
    """The fast paths that are exact for a model. They are tried once, so call this before the model is sharded."""
    if isinstance(model, GPT):
        return _FASTEST_FIRST[0]
    if not hasattr(model, "decoding_fast_paths"):
        candidates = _FASTEST_FIRST if _may_share_cache(model) else _FASTEST_FIRST[1:]
        model.decoding_fast_paths = next((each for each in candidates if _is_exact(model, each)), FastPaths())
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
        decoder = _decoder_with(model, _LIMIT, fast_paths)
        decoder.next_logits([tuple(row[:-2]) for row in rows])
        decoder.next_logits([tuple(row[:-1]) for row in reversed(rows)])
        found = decoder.next_logits([tuple(row) for row in reversed(rows)])
        expected = torch.stack([_last_logits(model, row, found.device) for row in reversed(rows)])
    slack = 1 if all(weight.is_floating_point() for weight in model.parameters()) else _SLACK_WHEN_QUANTISED
    return is_rounding(torch.where(found == expected, 0, found - expected) / slack, expected)


def _last_logits(model: Any, row: list[int], device: torch.device) -> Tensor:
    return model(input_ids=torch.tensor([row], device=device), use_cache=False).logits[0, -1].float()
