"""Attention: torch's fused kernel where that is the faster, and blocks of matrix products where it is not."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.kernels.matmul import eager_on_cpu
from stoker.kernels.native import Kernels
from stoker.kernels.pointwise import keep_mask

_QUERY_BLOCK = 128
# Attention weights grow with the square of the length. Those over more keys than this are computed again, not kept.
_MOST_KEYS_KEPT = 512


def attend(
    query: Tensor, key: Tensor, value: Tensor, *, causal: bool, mask: Tensor | None = None, dropout: float = 0.0
) -> Tensor:
    """Scaled dot-product attention over (batch, heads, positions, features).

    With `causal`, the queries are the last positions of the keys. A `mask` (True where a query may look) says
    everything itself, causality included.
    """
    queries, keys = query.shape[-2], key.shape[-2]
    causal = causal and mask is None and queries > 1
    if causal and queries != keys:
        causal, mask = False, causal_mask(queries, keys, query.device)
    # On a CPU torch's fused kernel has no dropout, and in bf16 its backward pass is slower than plain products.
    slow_in_torch = dropout > 0 or (query.dtype == torch.bfloat16 and query.requires_grad)
    if mask is None and slow_in_torch and eager_on_cpu(query):
        return _BlockAttention.apply(query, key, value, causal, dropout)
    return F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=causal)


def attend_natively(
    kernels: Kernels,
    parts: Tensor,
    rotation: Tensor | None = None,
    norm_eps: float = 0.0,
    *,
    spans: Tensor | None = None,
) -> Tensor:
    """`attend` in C, from (batch, positions, 3, heads, features) to (batch, positions, heads, features).

    Where g query heads share each key and value, `parts` is (batch, positions, g + 2, key heads, features).
    Queries and keys are first divided by their root mean square, if there is a `norm_eps`, and turned by a `rotation`
    that all examples share. It pairs each feature of a head's first half with its mate in the second.
    `spans`, of (positions, 2) in int32, has the first query that sees each key and the one after the last. Each query
    must see some key. Without them, attention is causal.
    """
    length = parts.shape[1]
    if spans is not None and (spans.shape, spans.dtype) != ((length, 2), torch.int32):
        raise RuntimeError(f"Spans of {tuple(spans.shape)} in {spans.dtype} do not fit {length} positions.")
    angles = None if rotation is None else rotation.view(length, parts.shape[-1] // 2, 2).mT.contiguous()
    return _NativeAttention.apply(parts.to(kernels.dtype).contiguous(), angles, spans, float(norm_eps), kernels)


def causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """True where one of the last `queries` positions may look at one of all `keys`."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)


def visibility(attention_mask: Tensor | None, queries: int) -> Tensor | None:
    """The mask for `attend` that hides padding and the future, or None when hiding the future is enough."""
    if attention_mask is None or attention_mask.dim() == 4:
        return attention_mask
    real = attention_mask.bool()
    if not (real[:, 1:] & ~real[:, :-1]).any():
        return None  # Padding on the right lies in the future of every real token.
    keys = real.shape[1]
    past = causal_mask(queries, keys, real.device)
    # A padding position looks at itself, because a row with nothing to look at is NaN on some devices.
    return (past & real[:, None, None, :]) | past.triu(keys - queries)


def _blocks(queries: int, keys: int, causal: bool) -> Iterator[tuple[slice, int]]:
    """Each block of queries, with the number of keys that it can see."""
    for start in range(0, queries, _QUERY_BLOCK):
        stop = min(start + _QUERY_BLOCK, queries)
        yield slice(start, stop), stop if causal else keys


def _first(x: Tensor, count: int) -> Tensor:
    """The first positions, copied. oneDNN would copy the slice anyway, and after a transpose that is far slower."""
    return x[:, :count].contiguous()


def _weights(q: Tensor, k: Tensor, rows: slice, seen: int, causal: bool) -> Tensor:
    """How much a block of scaled queries attends to each key that it can see."""
    scores = q[:, rows] @ _first(k, seen).mT
    if causal:
        size = seen - rows.start
        scores[:, :, rows].add_(q.new_full((size, size), -torch.inf).triu_(1))
    return scores.softmax(-1)


class _BlockAttention(torch.autograd.Function):
    """Takes the queries a block at a time, so that most of the masked half of the scores is never computed."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, causal: bool, dropout: float) -> Tensor:
        batch, heads, queries, features = query.shape
        q, k, v = (x.contiguous().flatten(0, 1) for x in (query, key, value))
        q = q * features**-0.5
        output = q.new_empty(batch, queries, heads, features).transpose(1, 2)
        saved: list[Tensor | None] = []
        for rows, seen in _blocks(queries, k.shape[1], causal):
            weights = _weights(q, k, rows, seen, causal)
            keep = keep_mask(weights.shape, dropout) if dropout else None
            kept = weights if keep is None else weights * keep
            output[:, :, rows] = (kept @ v[:, :seen]).unflatten(0, (batch, heads))
            saved += [weights if seen <= _MOST_KEYS_KEPT else None, keep]
        ctx.save_for_backward(q, k, v, *saved)
        ctx.causal, ctx.dropout = causal, dropout
        return output.div_(1 - dropout) if dropout else output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *saved = ctx.saved_tensors
        grad = grad / (1 - ctx.dropout) if ctx.dropout else grad
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        blocks = _blocks(q.shape[1], k.shape[1], ctx.causal)
        for (rows, seen), stored, keep in zip(blocks, saved[::2], saved[1::2], strict=True):
            weights = _weights(q, k, rows, seen, ctx.causal) if stored is None else stored
            grad_block = grad[:, :, rows].flatten(0, 1).contiguous()
            grad_v[:, :seen].add_((weights if keep is None else weights * keep).mT @ grad_block)
            grad_weights = grad_block @ _first(v, seen).mT
            if keep is not None:
                grad_weights.mul_(keep)
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_q[:, rows] = grad_scores @ k[:, :seen]
            grad_k[:, :seen].add_(grad_scores.mT @ q[:, rows])
        grad_q.mul_(q.shape[-1] ** -0.5)
        return *(x.unflatten(0, grad.shape[:2]) for x in (grad_q, grad_k, grad_v)), None, None


class _NativeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, parts: Tensor, angles: Tensor | None, spans: Tensor | None, norm_eps: float, kernels: Kernels
    ) -> Tensor:
        batch, length, groups, key_heads, width = parts.shape
        heads = (groups - 2) * key_heads
        ctx.save_for_backward(parts, angles, spans)
        ctx.kernels, ctx.sizes = kernels, (batch, length, heads, key_heads, width, norm_eps)
        output = parts.new_empty(batch, length, heads, width)
        kernels.call("attention", parts, output, angles, spans, kernels.scratch("attention", length, width), *ctx.sizes)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts, angles, spans = ctx.saved_tensors
        batch, length, heads, key_heads, width, _ = ctx.sizes
        grad_parts, scratch = torch.empty_like(parts), ctx.kernels.scratch("attention", length, width)
        by_head = None if heads == key_heads else parts.new_empty(batch, length, 3 * heads, width)
        tensors = (grad.contiguous(), parts, grad_parts, by_head, angles, spans, scratch)
        ctx.kernels.call("attention_backward", *tensors, *ctx.sizes)
        return grad_parts, None, None, None, None
