"""Decoding with a model's own forward pass, on any device. Only its attention is ours, and reads the shared cache."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.data.loader import Integers
from stoker.generation.kv_cache import CachedDecoder, Segment
from stoker.kernels.matmul import compute_dtype
from stoker.kernels.native import kernels_for
from stoker.models.gpt.model import GPT
from stoker.models.huggingface.packing import refuse_unknown_options
from stoker.runtime.device import to_device

_IMPLEMENTATION = "stoker_cached"

Rule = Callable[..., Tensor]
"""A model's own function of (batch, head, query position, key position), such as a sliding window."""

_new_attention: ContextVar[Callable[[Rule], "CachedAttention"]] = ContextVar("attention")


class StockDecoder(CachedDecoder):
    """For our GPT, and for the families of transformers in which tokens meet only through attention."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model
        self._device = next(model.parameters()).device
        self._picks_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        ids = [token for segment in segments for token in segment.tokens]
        positions = np.concatenate([segment.positions for segment in segments])
        slots = np.concatenate([segment.slots[-len(segment.tokens) :] for segment in segments])
        tokens, positions, slots = to_device(torch.from_numpy(np.stack([ids, positions, slots])), self._device)
        last = to_device(torch.tensor([len(segment.tokens) for segment in segments]).cumsum(0) - 1, self._device)
        # Single tokens go as rows of their own, the shape for which linear layers have kernels for decoding.
        shape = (-1, 1) if len(ids) == len(segments) else (1, -1)
        inputs = {"input_ids": tokens.view(shape), "position_ids": positions.view(shape)}
        if len(ids) > len(segments) and self._picks_logits:
            inputs["logits_to_keep"] = last
        numbers = count()

        def store(rows: Tensor) -> Tensor:
            """Layers come in the same order in every pass, with their keys and then their values."""
            return self.storage(next(numbers), rows).index_copy_(0, slots, rows)

        attention = partial(CachedAttention, segments, store, self._device)
        if isinstance(self._model, GPT):
            output = self._model(**inputs, attention_mask=attention(None))
        else:
            with _attending_with(self._model, attention):
                # Without a mask, transformers would take each jump in the positions for the start of a new row.
                output = self._model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), use_cache=False)
        logits: Tensor = output.logits.flatten(0, 1)
        return (logits if len(logits) == len(segments) else logits[last]).float()


class CachedAttention:
    """Attention of one kind of layer in one pass. It travels through the model in place of the mask."""

    def __init__(
        self, segments: Sequence[Segment], store: Callable[[Tensor], Tensor], device: torch.device, rule: Rule | None
    ) -> None:
        self._store = store
        alike: dict[int, list[tuple[Segment, Integers]]] = defaultdict(list)
        places = np.arange(sum(len(segment.tokens) for segment in segments))
        for segment, own in zip(
            segments, np.split(places, np.cumsum([len(segment.tokens) for segment in segments[:-1]])), strict=False
        ):
            alike[((len(own) - 1).bit_length() + 1) // 2].append((segment, own))  # Within a factor of four in length.
        self._groups = [_Group(members, device, rule) for members in alike.values()]

    def dim(self) -> int:
        """Our GPT hands a mask of four dimensions to its layers as it is."""
        return 4

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float | None = None, dropout: float = 0.0
    ) -> Tensor:
        """From three tensors of (rows, heads, tokens, features) to one of (rows, tokens, heads, features)."""
        dtype, shape = compute_dtype(value), (len(query), query.shape[2])
        query, key, value = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
        keys, values = self._store(key.to(dtype)), self._store(value.to(dtype))
        scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
        if shape[1] == 1:  # One token of each row, which is one group and needs no padding.
            return self._groups[0].attend(query[:, None], keys, values, scale)
        mixed = values.new_empty(*query.shape[:2], values.shape[-1])
        for group in self._groups:
            mixed[group.places] = group.attend(query[group.places], keys, values, scale)
        return mixed.unflatten(0, shape)


class _Group:
    """Segments of about one length, padded to a batch by repeating their last token."""

    def __init__(self, members: Sequence[tuple[Segment, Integers]], device: torch.device, rule: Rule | None) -> None:
        def padded(rows: Sequence[Integers]) -> Tensor:
            columns = np.arange(max(map(len, rows)))
            return to_device(torch.from_numpy(np.stack([row.take(columns, mode="clip") for row in rows])), device)

        self.places = padded([places for _, places in members])
        self._slots = padded([segment.slots for segment, _ in members])
        positions = padded([segment.positions for segment, _ in members])[:, :, None]
        key_positions = torch.arange(self._slots.shape[1], device=device)
        self._visible = key_positions <= positions
        if rule is not None:
            first = key_positions.new_zeros(())
            self._visible &= rule(first, first, positions, key_positions)
        self._spans = None
        if device.type == "cpu" and positions.shape[1] == 1:
            # Windows and chunks both leave a token the keys just before it.
            ends = positions.flatten() + 1 + len(key_positions) * torch.arange(len(members))
            self._spans = torch.stack([ends - self._visible.sum((1, 2)), ends], 1)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """For queries of (segments, tokens, heads, features), and the keys and values of all slots."""
        (segments, tokens, heads, width), key_heads, longest = query.shape, keys.shape[1], self._slots.shape[1]
        if self._spans is not None and keys.shape == values.shape and (kernels := kernels_for(keys.dtype, query, keys)):
            mixed = values.new_empty(query.shape)
            kernels.call(
                "decode_attention",
                *(self._slots, self._spans, kernels.scratch("decode", longest), segments, longest),
                *(mixed, query.float().contiguous(), keys, values, heads, key_heads, width, scale),
            )
            return mixed
        # The heads that share a key go as further queries: not every fused kernel takes both groups and a mask.
        query = query.to(keys.dtype).transpose(1, 2).reshape(segments, key_heads, -1, width)
        visible = self._visible[:, None] if tokens == 1 else self._visible[:, None].repeat(1, 1, heads // key_heads, 1)
        key, value = (part[self._slots].transpose(1, 2) for part in (keys, values))
        mixed = F.scaled_dot_product_attention(query, key, value, visible, scale=scale)
        return mixed.reshape(segments, heads, tokens, -1).transpose(1, 2)


@contextmanager
def _attending_with(model: Any, attention: Callable[[Rule], CachedAttention]) -> Iterator[None]:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, lambda *, mask_function, **_: _new_attention.get()(mask_function))
    config = model.config.get_text_config()
    before, token = config._attn_implementation, _new_attention.set(attention)

    def switch(*_: Any) -> None:
        config._attn_implementation = _IMPLEMENTATION

    try:
        # Only once the pass has begun, since a model in training chooses its attention at each call.
        with model.get_input_embeddings().register_forward_pre_hook(switch):
            yield
    finally:
        config._attn_implementation = before
        _new_attention.reset(token)


@torch.compiler.disable
def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CachedAttention,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    refuse_unknown_options(options)
    return attention_mask(query, key, value, scale=scaling), None
