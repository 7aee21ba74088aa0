"""Matrix products through the faster library for this processor."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.kernels.native import Kernels, kernels_for

# Below this many multiplications, oneDNN's longer way in costs more than its kernels save.
_ONEDNN_MIN_WORK = 1 << 25
# The same for a step of decoding, where reading the weights is all the cost.
_ONEDNN_MIN_WEIGHTS = 1 << 19
# Our own product first rearranges the weights, which fewer rows do not repay.
_NATIVE_MIN_ROWS = 32
# Up to so many, memory is slower than plain dot products.
_NATIVE_MOST_DECODED_ROWS = 4

# MKL, torch's default for fp32, holds back on processors that have SSE4a: it leaves AVX-512 idle, and reads weights
# slowly for a few rows. Elsewhere it wins. Timing it against oneDNN would let a resumed run round differently.
_FEATURES = torch.cpu.get_capabilities()
_HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
PREFER_ONEDNN_TO_DECODE = _HAS_BOTH and bool(_FEATURES.get("sse4a"))
PREFER_ONEDNN = PREFER_ONEDNN_TO_DECODE and bool(_FEATURES.get("avx512_f"))
# Only oneDNN can use these.
HAS_MATRIX_UNITS = bool(_FEATURES.get("amx_bf16"))


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which a matrix product of `tensor` would run now: autocast's, or else its own."""
    device = tensor.device.type
    if tensor.dtype != torch.float64 and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def eager_on_cpu(tensor: Tensor) -> bool:
    """Whether the hand-written CPU paths apply. Under `torch.compile` the plain forms do better: it fuses them."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def multiplier(x: Tensor, *others: Tensor | None) -> Kernels | None:
    """The kernels in C, where products with the rows of `x` are best left to them. In fp32, MKL is faster."""
    if HAS_MATRIX_UNITS or compute_dtype(x) != torch.bfloat16 or x.numel() < _NATIVE_MIN_ROWS * x.shape[-1]:
        return None
    return kernels_for(torch.bfloat16, x, *others)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    """`residual + F.linear(...)`, with `weight` shaped (outputs, inputs)."""
    if kernels := multiplier(x, weight, bias, residual):
        return _NativeLinear.apply(x, weight, bias, residual, kernels)
    output = _OneDnnLinear.apply(x, weight, bias) if _suits_onednn(x, len(weight)) else stock_linear(x, weight, bias)
    return output if residual is None else residual + output


def stock_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` through torch's default library, which rounds as transformers does, unless it is a decoding step."""
    if _is_decoding_step(x, weight):
        if len(x) <= _NATIVE_MOST_DECODED_ROWS and (kernels := kernels_for(weight.dtype, x, weight, bias)):
            return kernels.dot_products(x, weight, bias)
        if PREFER_ONEDNN_TO_DECODE and weight.dtype == torch.float32 and weight.numel() >= _ONEDNN_MIN_WEIGHTS:
            return _onednn_linear(x, weight, bias)
    return F.linear(x, weight, bias)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, outside autograd."""
    if kernels := multiplier(left, right):
        return kernels.product(left, right)
    if not _suits_onednn(left, right.shape[1]):
        return left @ right
    if not left.is_contiguous() and right.numel() < left.numel():
        # oneDNN copies a transposed left operand, so let that be the smaller one.
        return _onednn_linear(right.T, left).T
    return _onednn_linear(left, right.T)


def _suits_onednn(x: Tensor, outputs: int) -> bool:
    return (
        PREFER_ONEDNN
        and eager_on_cpu(x)
        and compute_dtype(x) == torch.float32
        and x.numel() * outputs >= _ONEDNN_MIN_WORK
    )


def _is_decoding_step(x: Tensor, weight: Tensor) -> bool:
    return (
        not torch.is_grad_enabled()
        and x.shape[1:-1] == (1,)
        and eager_on_cpu(x)
        and compute_dtype(x) == weight.dtype
        and weight.is_contiguous()
    )


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn_linear(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = grad.reshape(-1, grad.shape[-1])
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(grad, weight).reshape(x.shape) if for_x else None,
            product(grad.T, x.reshape(len(grad), -1)) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


class _NativeLinear(torch.autograd.Function):
    """Reads the weights in fp32, and gives each gradient in the type and the order of what it belongs to."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, kernels: Kernels
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.kernels = kernels
        dtype = None if residual is None else residual.dtype
        return kernels.product(x.flatten(0, -2), weight.T, dtype, bias=bias, other=residual).view(*x.shape[:-1], -1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        for_x, for_weight, for_bias, for_residual, _ = ctx.needs_input_grad
        return (
            ctx.kernels.product(rows, weight, x.dtype).view(x.shape) if for_x else None,
            weight_gradient(ctx.kernels, rows, x.flatten(0, -2), weight) if for_weight else None,
            rows.sum(0) if for_bias else None,
            grad if for_residual else None,
            None,
        )


def weight_gradient(kernels: Kernels, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`grad.T @ x`, laid out like the weight, so that autograd can keep it without a copy."""
    if weight.is_contiguous():
        return kernels.product(grad.T, x, weight.dtype)
    return kernels.product(x.T, grad, weight.dtype).T
