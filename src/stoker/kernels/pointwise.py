"""Norms and activations with hand-written gradients, for the CPU, where autograd's take several passes more."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.kernels.matmul import compute_dtype, eager_on_cpu
from stoker.kernels.native import LANES, Kernels, kernels_for


def rms_norm(x: Tensor, eps: float) -> Tensor:
    """`x` over its root mean square along the last dimension, in at least fp32."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if kernels := _kernels(x, x.dtype):
        return _NativeRmsNorm.apply(x.contiguous(), eps, kernels)
    return _RmsNorm.apply(x, eps) if eager_on_cpu(x) else F.rms_norm(x, x.shape[-1:], eps=eps)


def rms_norm_for_product(x: Tensor, eps: float) -> Tensor:
    """`rms_norm` for a result that only matrix products read, which may therefore come in their type."""
    if x.dtype == torch.float32 and (kernels := _kernels(x, compute_dtype(x))):
        return _NativeRmsNorm.apply(x.contiguous(), eps, kernels)
    return rms_norm(x, eps)


def gelu(x: Tensor) -> Tensor:
    """GELU in its tanh form."""
    kernels = _kernels(x, x.dtype)
    return _NativeGelu.apply(x.contiguous(), kernels) if kernels else F.gelu(x, approximate="tanh")


def squared_relu(x: Tensor) -> Tensor:
    """`relu(x) ** 2`."""
    return _SquaredRelu.apply(x) if eager_on_cpu(x) else F.relu(x) * x


def _kernels(x: Tensor, dtype: torch.dtype) -> Kernels | None:
    return None if x.shape[-1] % LANES else kernels_for(dtype, x)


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
    def forward(ctx: Any, x: Tensor, eps: float, kernels: Kernels) -> Tensor:
        ctx.kernels = kernels
        normed = torch.empty_like(x, dtype=kernels.dtype)
        scales = x.new_empty(x.shape[:-1])
        ctx.kernels.call("rms_norm", x, normed, scales, scales.numel(), x.shape[-1], float(eps))
        ctx.save_for_backward(x, scales)
        return normed

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, scales = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        ctx.kernels.call("rms_norm_backward", grad.contiguous(), x, scales, grad_x, scales.numel(), x.shape[-1])
        return grad_x, None, None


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
