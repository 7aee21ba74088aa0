"""Norms and activations with hand-written gradients, for the CPU, where autograd's take several passes more."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.kernels.matmul import eager_on_cpu


def rms_norm(x: Tensor, eps: float) -> Tensor:
    """`x` over its root mean square along the last dimension, in at least fp32."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return _RmsNorm.apply(x, eps) if eager_on_cpu(x) else F.rms_norm(x, x.shape[-1:], eps=eps)


def squared_relu(x: Tensor) -> Tensor:
    """`relu(x) ** 2`."""
    return _SquaredRelu.apply(x) if eager_on_cpu(x) else F.relu(x) * x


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
