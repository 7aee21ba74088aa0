"""Packed rows, and the attention over them that transformers' classes call in place of their own.

Rows are laid end to end without padding, and a prefix that several share is stored once. That makes a tree of tokens,
kept in depth-first order. A token attends to its ancestors, which are the tokens before it in any of its rows.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.data.loader import Integers
from stoker.kernels.attention import attend_natively
from stoker.kernels.matmul import compute_dtype
from stoker.kernels.native import Kernels, kernels_for
from stoker.runtime import console
from stoker.runtime.device import to_device


@dataclass(frozen=True)
class Blocks:
    """Runs of a pack's tokens that attend to equally many keys, and so can go through attention as one batch."""

    queries: Integers
    """(blocks, queries): places in the pack."""
    keys: Integers
    """(blocks, keys): places in the pack."""
    visible: np.ndarray
    """(blocks, queries, keys): whether the key is the query or an ancestor of it."""


class Pack:
    """The tree of some rows of token ids."""

    def __init__(self, rows: Sequence[Integers]) -> None:
        room = sum(map(len, rows))
        tokens, positions, ends = np.empty((3, room), dtype=np.int64)
        self.places: list[Integers] = list(rows)
        """For each row, where its tokens are in the pack."""
        self.runs: list[tuple[int, Integers]] = []
        """In the pack's order, for each row that adds tokens to it: how many, and the places of all of its tokens."""
        size = 0
        path = np.empty(0, dtype=np.int64)
        # In sorted order, no earlier row shares more with a row than the one just before it.
        for index in sorted(range(len(rows)), key=lambda index: rows[index].tolist()):
            row = rows[index]
            shared = _shared_length(row, tokens[path])
            own = np.arange(size, size + len(row) - shared)
            tokens[own] = row[shared:]
            positions[own] = np.arange(shared, len(row))
            size += len(own)
            path = np.concatenate([path[:shared], own])
            ends[path] = size
            self.places[index] = path
            if len(own):
                self.runs.append((len(own), path))
        self.tokens = tokens[:size]
        self.positions = positions[:size]
        """Counted along a token's own row."""
        self._ends = ends[:size]  # The descendants of a token lie between it and its end.

    def __len__(self) -> int:
        return len(self.tokens)

    def spans(self) -> np.ndarray:
        """For each token, the first that attends to it and the one after the last."""
        return np.stack([np.arange(len(self)), self._ends], axis=1).astype(np.int32)

    def blocks(self) -> list[Blocks]:
        """The pack cut into runs of equal length. A run needs no keys but its own and its first token's ancestors."""
        # Longer runs copy a row's keys fewer times, and shorter ones compute fewer scores that are then masked.
        length = max(32, 2 ** round(math.log2(5 * math.sqrt(self.positions.max() + 1))))
        step = max(32, length // 2)
        alike = defaultdict(list)
        for start in range(0, len(self), length):
            ancestors = np.flatnonzero(self._ends[:start] > start)
            count = length + step * math.ceil(len(ancestors) / step)
            # Later tokens fill up the count. They are nobody's ancestors here, so they are masked.
            keys = np.concatenate([ancestors, np.arange(start, start + count - len(ancestors))])
            alike[count].append((np.arange(start, start + length), keys))
        return [self._batched(runs) for runs in alike.values()]

    def _batched(self, runs: list[tuple[Integers, Integers]]) -> Blocks:
        last = len(self) - 1
        queries = np.stack([queries for queries, _ in runs]).clip(max=last)
        keys = np.stack([keys for _, keys in runs])
        is_earlier = keys[:, None] <= queries[..., None]
        keys = keys.clip(max=last)
        return Blocks(queries, keys, is_earlier & (queries[..., None] < self._ends[keys][:, None]))


def _shared_length(row: Integers, other: Integers) -> int:
    length = min(len(row), len(other))
    differences = np.flatnonzero(row[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


IMPLEMENTATION = "stoker_packed"
# Plain products keep their weights for the backward pass, which over more keys than this takes too much memory.
_MOST_KEYS_KEPT = 1024
_OPTIONS_WITHOUT_EFFECT = ("position_ids", "cache_position")

_current_pack: ContextVar[Pack] = ContextVar("pack")


class PackedAttention:
    """Attention of one kind of layer over one pack. It travels through the model in place of the mask.

    `rule` is the model's own function of (batch, head, query position, key position). With `is_causal`, it hides no
    earlier token but those beyond a sliding window or a chunk of `local_size`.
    """

    def __init__(
        self,
        pack: Pack,
        device: torch.device,
        rule: Callable[..., Tensor] | None = None,
        *,
        is_causal: bool = True,
        local_size: int | None = None,
    ) -> None:
        self.pack, self.device, self.rule, self.is_causal = pack, device, rule, is_causal
        self._has_flash = has_flash_attention(device)
        self.local_size = local_size if local_size and local_size <= pack.positions.max() else None
        """None where no row is long enough for it to hide anything."""

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float | None = None,
        dropout: float = 0.0,
        cap: float | None = None,
        sinks: Tensor | None = None,
        sliding_window: int | None = None,
    ) -> Tensor:
        """From three tensors of (1, heads, tokens, features) to one of (1, tokens, heads, features)."""
        is_plain = self.is_causal and self.local_size in (None, sliding_window) and cap is None and sinks is None
        if is_plain and not dropout and self._has_flash:
            q, k, v = (x.to(compute_dtype(value)) for x in (query, key, value))
            if _suits_flash_attention(q, k, v):
                return self._flash(q, k, v, scale)
        if is_plain and not dropout and key.shape == value.shape and (kernels := self.kernels(value)):
            if scale is not None and not math.isclose(ratio := scale * query.shape[-1] ** 0.5, 1):
                query = query * ratio
            parts = torch.cat([x.transpose(1, 2).to(kernels.dtype) for x in (query, key, value)], dim=2)
            return attend_natively(kernels, parts.unflatten(2, (-1, key.shape[1])), spans=self.spans)
        return self._blocks(query, key, value, scale, dropout, cap, sinks)

    def kernels(self, x: Tensor) -> Kernels | None:
        """The kernels in C, where they can apply this rule."""
        return kernels_for(compute_dtype(x), x) if self.is_causal and self.local_size is None else None

    @cached_property
    def spans(self) -> Tensor:
        return torch.from_numpy(self.pack.spans())

    @cached_property
    def _flash(self) -> "_FlashAttention":
        return _FlashAttention(self.pack, self.device, self.local_size)

    @cached_property
    def _blocks(self) -> "_BlockAttention":
        return _BlockAttention(self.pack, self.device, self.rule)


def has_flash_attention(device: torch.device) -> bool:
    """Whether torch's `varlen_attn` runs there: on NVIDIA's cards from Ampere on, and on the meta device."""
    if torch.__version__ < "2.13" or torch.version.hip:
        return False
    if device.type != "cuda":
        return device.type == "meta"
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def _suits_flash_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """torch knows which widths of head a card takes, but counts on padding them to a multiple of 8."""
    if query.dtype not in (torch.bfloat16, torch.float16) or query.shape[-1] % 8 or key.shape != value.shape:
        return False
    if not query.is_cuda:
        return True
    call = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, True)
    return torch.backends.cuda.can_use_flash_attention(call) and _flash_is_exact(query.device, query.dtype)


@cache
@torch.no_grad()
def _flash_is_exact(device: torch.device, dtype: torch.dtype) -> bool:
    """A model's own trials are in fp32 and never reach the kernel, so its masks are held against ours here."""
    pack = Pack([np.array(row) for row in ([1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 7, 8, 9], [2, 3])])
    drawn = torch.randn(1, 8, len(pack), 64, generator=torch.Generator().manual_seed(0))
    q, k, v = drawn.to(device, dtype).split([4, 2, 2], dim=1)
    for window, rule in ((None, None), (3, lambda batch, head, query, key: query - key < 3)):
        expected = _BlockAttention(pack, device, rule)(q, k, v, None, 0.0, None, None)
        if not torch.allclose(_FlashAttention(pack, device, window)(q, k, v, None), expected, rtol=0, atol=0.1):
            console.record("Flash attention masks otherwise than expected on this device, and is not used.")
            return False
    return True


class _FlashAttention:
    """One call of variable-length flash attention, in which a shared prefix is still computed once.

    Each run is a sequence. Its queries are its own tokens, and its keys are its whole row. The kernel aligns the last
    query with the last key, so its causal mask is the tree's.
    """

    def __init__(self, pack: Pack, device: torch.device, window: int | None) -> None:
        counts = np.array([(0, 0), *((own, len(path)) for own, path in pack.runs)])
        self._longest = counts.max(0).tolist()
        self._starts = [to_device(torch.from_numpy(each.cumsum(dtype=np.int32)), device) for each in counts.T]
        keys = np.concatenate([path for _, path in pack.runs])
        self._keys = to_device(torch.from_numpy(keys), device) if len(keys) > len(pack) else None
        self._window = (-1 if window is None else window - 1, 0)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
        if self._keys is not None:
            k, v = k.index_select(0, self._keys), v.index_select(0, self._keys)
        q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
        options: dict[str, Any] = {"scale": scale, "window_size": self._window, "enable_gqa": True}
        return cast(Tensor, varlen_attn(q, k, v, *self._starts, *self._longest, **options))[None]


class _BlockAttention:
    """A call for each size of `Blocks`, with a mask. It runs anywhere, and takes any rule."""

    def __init__(self, pack: Pack, device: torch.device, rule: Callable[..., Tensor] | None) -> None:
        def moved(array: np.ndarray) -> Tensor:
            return to_device(torch.from_numpy(array), device)

        groups = pack.blocks()
        queries = np.concatenate([group.queries.ravel() for group in groups])
        keys = np.concatenate([group.keys.ravel() for group in groups])
        self._queries = moved(queries)
        self._keys = moved(keys)
        self._pack_order = moved(np.unique(queries, return_index=True)[1])
        self._visible = [moved(group.visible) for group in groups]
        self._masks: dict[tuple[torch.dtype, int], list[Tensor]] = {}
        if rule is not None:
            first = torch.zeros((), dtype=torch.long, device=device)
            for group, visible in zip(groups, self._visible, strict=True):
                query_positions = moved(pack.positions[group.queries])
                key_positions = moved(pack.positions[group.keys])
                visible &= rule(first, first, query_positions[:, :, None], key_positions[:, None])

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        dropout: float,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        dtype = compute_dtype(value)
        heads, key_heads = query.shape[1], key.shape[1]
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        if dtype != torch.float32 and cap is None and sinks is None:
            # What all keys have in common changes no weight, but it can make scores too large to round well.
            key = key - key.detach().mean(2, keepdim=True)
        query_counts = [len(visible) * visible.shape[1] for visible in self._visible]
        key_counts = [len(visible) * visible.shape[2] for visible in self._visible]
        queries = _gathered(query.to(dtype), self._queries).split(query_counts)
        keys = _gathered(key.to(dtype), self._keys).split(key_counts)
        values = _gathered(value.to(dtype), self._keys).split(key_counts)
        outputs = []
        for *parts, mask in zip(queries, keys, values, self._masks_for(dtype, heads // key_heads), strict=True):
            q, k, v = (part.unflatten(0, (len(mask), -1)).transpose(1, 2) for part in parts)
            # Heads that share their keys count as further queries, so the keys need no copies.
            q = q.reshape(len(mask), key_heads, -1, q.shape[-1])
            if cap is None and sinks is None and not _is_slow_in_torch(q, k):
                mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
            else:
                mixed = _by_products(q * scale, k, v, mask, dropout, cap, sinks)
            outputs.append(mixed.reshape(len(mask), heads, -1, v.shape[-1]).transpose(1, 2))
        return torch.cat(outputs).flatten(0, 1).index_select(0, self._pack_order)[None]

    def _masks_for(self, dtype: torch.dtype, heads_per_key: int) -> list[Tensor]:
        """What to add to the scores. All layers of a kind share it."""
        if (dtype, heads_per_key) not in self._masks:
            masks = (torch.where(visible, 0.0, -torch.inf).to(dtype) for visible in self._visible)
            self._masks[dtype, heads_per_key] = [mask.repeat(1, heads_per_key, 1)[:, None] for mask in masks]
        return self._masks[dtype, heads_per_key]


def _gathered(x: Tensor, places: Tensor) -> Tensor:
    """The tokens of (1, heads, tokens, features) at these places, as (places, heads, features)."""
    return x.squeeze(0).transpose(0, 1).flatten(1).index_select(0, places).unflatten(1, (x.shape[1], -1))


def _is_slow_in_torch(query: Tensor, key: Tensor) -> bool:
    """On a CPU, the backward pass of torch's fused kernel in bf16 is slower than plain products."""
    return query.is_cpu and query.dtype == torch.bfloat16 and key.shape[2] <= _MOST_KEYS_KEPT


def _by_products(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    scores = query @ key.contiguous().mT
    if cap is not None:
        scores = cap * torch.tanh(scores / cap)
    scores += mask
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        # Each head has one more score, whose weight goes to no value.
        by_query = sinks.view(key.shape[1], -1).repeat_interleave(scores.shape[2] * key.shape[1] // len(sinks), dim=1)
        column = by_query.to(scores.dtype).expand(len(scores), -1, -1)[..., None]
        weights = torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1]
    return F.dropout(weights, dropout).to(value.dtype) @ value.contiguous()


@contextmanager
def attending_over(pack: Pack) -> Iterator[None]:
    """Within, a model whose attention is `IMPLEMENTATION` takes its one row of input for this pack."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)
    token = _current_pack.set(pack)
    try:
        yield
    finally:
        _current_pack.reset(token)


def _mask(*, mask_function: Callable[..., Tensor], attention_mask: Tensor, **options: Any) -> PackedAttention:
    # transformers allows skipping the mask where no family has added a rule of its own.
    is_causal, local_size = options.get("allow_is_causal_skip", False), options.get("local_size")
    pack = _current_pack.get()
    return PackedAttention(pack, attention_mask.device, mask_function, is_causal=is_causal, local_size=local_size)


def refuse_unknown_options(options: dict[str, Any]) -> None:
    """A family may give its attention more, such as a choice of keys, whose effect a trial on short rows would miss."""
    for name, option in options.items():
        if (isinstance(option, Tensor) and name not in _OPTIONS_WITHOUT_EFFECT) or (name == "softcap" and option):
            raise NotImplementedError(f"its attention takes {name}")


@torch.compiler.disable
def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: PackedAttention,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    refuse_unknown_options(options)
    return attention_mask(
        query, key, value, scale=scaling, dropout=dropout, cap=softcap, sinks=s_aux, sliding_window=sliding_window
    ), None
