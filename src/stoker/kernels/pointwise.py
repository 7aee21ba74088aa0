"""Norms, activations and dropout for the CPU, where torch's own go over memory several times more."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.kernels.matmul import compute_dtype, eager_on_cpu, linear, multiplier, weight_gradient
from stoker.kernels.native import LANES, Ending, Kernels, Matrix, kernels_for

# The gradient of a norm's weight is summed over so many rows at a time, so that the threads do not change its rounding.
_CHUNK = 64


def rms_norm(x: Tensor, eps: float, weight: Tensor | None = None) -> Tensor:
    """`x` over its root mean square along the last dimension, times the weight, in at least fp32."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if kernels := _kernels(x, x.dtype, weight):
        return rms_norm_natively(kernels, x, eps, weight)
    normed = _RmsNorm.apply(x, eps) if eager_on_cpu(x) else F.rms_norm(x, x.shape[-1:], eps=eps)
    return normed if weight is None else normed * weight


def rms_norm_for_product(x: Tensor, eps: float, weight: Tensor | None = None) -> Tensor:
    """`rms_norm` for a result that only matrix products read, which may therefore come in their type."""
    if kernels := _kernels(x, compute_dtype(x), weight):
        return rms_norm_natively(kernels, x, eps, weight)
    return rms_norm(x, eps, weight)


def rms_norm_natively(kernels: Kernels, x: Tensor, eps: float, weight: Tensor | None) -> Tensor:
    """`rms_norm` in C, with the result in the type of the kernels."""
    return _NativeRmsNorm.apply(x.contiguous(), weight, eps, kernels)


def swiglu(gate: Tensor, x: Tensor) -> Tensor:
    """`silu(gate) * x` for two matrices, outside autograd."""
    if not (kernels := _swiglu_kernels(gate, x)):
        return F.silu(gate).mul_(x)
    output = x.new_empty(x.shape)
    kernels.call("swiglu", Matrix.of(gate), Matrix.of(x), output, *x.shape)
    return output


def swiglu_backward(grad: Tensor, gate: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the gate and of `x`, and the result again. `grad` is overwritten."""
    if not (kernels := _swiglu_kernels(gate, x)):
        opening = F.silu(gate)
        output, grad_x = opening * x, opening.mul_(grad)
        return torch.ops.aten.silu_backward(grad.mul_(x), gate), grad_x, output
    grads, grad = x.new_empty(len(x), 2, x.shape[1]), grad.to(x.dtype).contiguous()
    kernels.call("swiglu_backward", grad, Matrix.of(gate), Matrix.of(x), grads, grad, *x.shape)
    return grads[:, 0], grads[:, 1], grad


def gated(both: Tensor) -> Tensor:
    """SwiGLU, whose gate is the first half of the last dimension."""
    gate, x = both.flatten(0, -2).chunk(2, dim=1)
    kernels = _swiglu_kernels(gate, x)
    output = _NativeSwiglu.apply(both.flatten(0, -2), kernels) if kernels else F.silu(gate) * x
    return output.view(*both.shape[:-1], -1)


def gelu(x: Tensor) -> Tensor:
    """GELU in its tanh form."""
    kernels = _kernels(x, x.dtype)
    return _NativeGelu.apply(x.contiguous(), kernels) if kernels else F.gelu(x, approximate="tanh")


def squared_relu(x: Tensor) -> Tensor:
    """`relu(x) ** 2`."""
    return _SquaredRelu.apply(x) if eager_on_cpu(x) else F.relu(x) * x


def _kernels(x: Tensor, dtype: torch.dtype, other: Tensor | None = None) -> Kernels | None:
    return None if x.shape[-1] % LANES else kernels_for(dtype, x, other)


def _swiglu_kernels(gate: Tensor, x: Tensor) -> Kernels | None:
    is_alike = (gate.shape, gate.dtype, gate.stride()) == (x.shape, x.dtype, x.stride())
    return _kernels(x, x.dtype, gate) if is_alike and x.stride(1) == 1 else None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        normed = x * scale
        ctx.save_for_backward(normed, scale)
        return normed

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        normed, scale = ctx.saved_tensors
        along = (grad * normed).sum(-1, keepdim=True)
        return torch.addcmul(grad, normed, along, value=-1 / normed.shape[-1]).mul_(scale), None


class _SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        positive = x.relu()
        ctx.save_for_backward(positive)
        return positive * positive

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (positive,) = ctx.saved_tensors
        return torch.addcmul(grad.new_zeros(()), grad, positive, value=2)


class _NativeRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float, kernels: Kernels) -> Tensor:
        ctx.kernels, width = kernels, x.shape[-1]
        weight = None if weight is None else weight.float().contiguous().view(width)
        normed = torch.empty_like(x, dtype=kernels.dtype)
        scales = x.new_empty(x.numel() // width, dtype=torch.float32)
        kernels.call("rms_norm", _rows(x), weight, _rows(normed), scales, len(scales), width, float(eps))
        ctx.save_for_backward(x, weight, scales)
        return normed

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scales = ctx.saved_tensors
        grad, grad_x, rows, width = grad.contiguous(), torch.empty_like(x), len(scales), x.shape[-1]
        shares = scales.new_zeros(math.ceil(rows / _CHUNK), width) if ctx.needs_input_grad[1] else None
        arrays = (_rows(grad), _rows(x), weight, scales, _rows(grad_x), shares)
        ctx.kernels.call("rms_norm_backward", *arrays, rows, width, _CHUNK)
        return grad_x, None if shares is None else shares.sum(0), None, None


def _rows(x: Tensor) -> Matrix:
    return Matrix.of(x.view(-1, x.shape[-1]))


class _NativeSwiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, kernels: Kernels) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(both)
        return swiglu(*both.chunk(2, dim=1))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (both,) = ctx.saved_tensors
        grads, halves = both.new_empty(both.shape), map(Matrix.of, both.chunk(2, dim=1))
        ctx.kernels.call("swiglu_backward", grad.contiguous(), *halves, grads, None, *grad.shape)
        return grads, None


class _NativeGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: Kernels) -> Tensor:
        ctx.kernels = kernels
        output = torch.empty_like(x)
        ctx.kernels.call("gelu", x, output, x.numel())
        ctx.save_for_backward(x)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        ctx.kernels.call("gelu_backward", grad.contiguous(), x, grad_x, x.numel())
        return grad_x, None


def squared_relu_layers(x: Tensor, first: Tensor, last: Tensor, residual: Tensor | None = None) -> Tensor:
    """`residual + relu(x @ first.T) ** 2 @ last.T`. In C, the products on either side of the activation compute it."""
    if residual is not None and (kernels := multiplier(x, first, last, residual)):
        return _NativeLayers.apply(x, first, last, residual, kernels)
    return linear(squared_relu(linear(x, first)), last, residual=residual)


class _NativeLayers(torch.autograd.Function):
    """Keeps only the activation's result, from which its slope follows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, first: Tensor, last: Tensor, residual: Tensor, kernels: Kernels) -> Tensor:
        hidden = kernels.product(x.flatten(0, -2), first.T, ending=Ending.SQUARED_RELU)
        ctx.save_for_backward(x, first, last, hidden)
        ctx.kernels = kernels
        return kernels.product(hidden, last.T, residual.dtype, other=residual).view(residual.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, first, last, hidden = ctx.saved_tensors
        rows, kernels = grad.flatten(0, -2), ctx.kernels
        for_x, for_first, for_last = ctx.needs_input_grad[:3]
        grad_last = weight_gradient(kernels, rows, hidden, last) if for_last else None
        grad_hidden = kernels.product(rows, last, other=hidden, ending=Ending.TIMES_SLOPE)
        grad_first = weight_gradient(kernels, grad_hidden, x.flatten(0, -2), first) if for_first else None
        grad_x = kernels.product(grad_hidden, first, x.dtype).view(x.shape) if for_x else None
        return grad_x, grad_first, grad_last, grad, None


def dropout(x: Tensor, rate: float) -> Tensor:
    """`F.dropout` in training mode. On a CPU its mask costs a tenth of torch's, which draws a double per element."""
    if rate == 0:
        return x
    if not eager_on_cpu(x):
        return F.dropout(x, rate)
    return (x * keep_mask(x.shape, rate)).div_(1 - rate)


def keep_mask(shape: Sequence[int], rate: float) -> Tensor:
    """Bytes that are 0 with probability `rate` (to the nearest 1/65536) and otherwise 1.

    The seed comes from torch's generator, so whatever saves and restores that one covers these masks too.
    """
    size = math.prod(shape)
    seed = int(torch.randint(2**62, ()))
    draws = np.random.SFC64(seed).random_raw(math.ceil(size / 4)).view(np.uint16)[:size]
    return torch.from_numpy((draws >= min(round(rate * 65536), 65535)).view(np.uint8)).view(*shape)
