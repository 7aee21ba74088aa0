"""The feed-forward layers of the `modern` layout, with the activation done by the products on either side of it."""

from typing import Any

import torch
from torch import Tensor

from stoker.kernels.matmul import linear, multiplier, weight_gradient
from stoker.kernels.native import Ending, Kernels
from stoker.kernels.pointwise import squared_relu


def squared_relu_layers(x: Tensor, first: Tensor, last: Tensor, residual: Tensor | None = None) -> Tensor:
    """`residual + relu(x @ first.T) ** 2 @ last.T`."""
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
