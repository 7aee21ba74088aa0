"""A frozen linear layer with a LoRA adapter, in one step of autograd that keeps only its input."""

from typing import Any

import torch
from torch import Tensor

from stoker.kernels.int8 import Int8Weight, LowRank
from stoker.kernels.matmul import compute_dtype, product
from stoker.kernels.native import Matrix, kernels_for
from stoker.kernels.pointwise import swiglu, swiglu_backward

_TILE_ROWS, _PANEL = 8, 32


def lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    adapter: LowRank | None,
    *,
    gate: Tensor | None = None,
    int8: Int8Weight | None = None,
) -> Tensor:
    """`x @ (weight.T + down.T @ up) + bias`. With a gate, the input is `silu(gate) * x`. `int8` is the same weight."""
    dtype = compute_dtype(x)
    rows = x.to(dtype).reshape(-1, x.shape[-1])
    gate = None if gate is None else gate.to(dtype).reshape(rows.shape)
    down, up = adapter or (None, None)
    return _LoraLinear.apply(rows, gate, down, up, weight, bias, int8).view(*x.shape[:-1], len(weight))


class _LoraLinear(torch.autograd.Function):
    """A gated input is computed again in the backward pass. Keeping it would take a quarter of a block's memory."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        int8: Int8Weight | None,
    ) -> Tensor:
        inputs = x if gate is None else swiglu(gate, x)
        if down is not None and up is not None and int8 is None:
            down, up = down.to(x.dtype), up.to(x.dtype)
        adapter = None if down is None or up is None else LowRank(down, up)
        narrow: Tensor | None
        if int8 and int8.both_ways:
            output, narrow = int8.forward.product(inputs, adapter, bias=bias)
        else:
            output, narrow = _float_product(inputs, weight, adapter, bias)
        ctx.int8 = int8
        ctx.save_for_backward(x if adapter or gate is not None else None, gate, narrow, down, up, weight)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, narrow, down, up, weight = ctx.saved_tensors
        reversed_adapter = None if down is None else LowRank(up, down)
        grad_x = grad_gate = grad_down = grad_up = None
        if not any(ctx.needs_input_grad[:2]):
            grad_narrow = grad @ up.to(grad.dtype).T
        elif ctx.int8:
            grad_x, grad_narrow = ctx.int8.backward.product(grad, reversed_adapter)
        else:
            grad_x, grad_narrow = _float_product(grad, weight.T, reversed_adapter)
        if gate is not None and grad_x is not None:
            grad_gate, grad_x, x = swiglu_backward(grad_x, gate, x)
        elif gate is not None:
            x = swiglu(gate, x)
        if reversed_adapter:
            grad_down, grad_up = _adapter_gradient(grad_narrow, x), _adapter_gradient(narrow, grad)
        return grad_x, grad_gate, grad_down, grad_up, None, None, None


def _float_product(
    x: Tensor, weight: Tensor, adapter: LowRank | None, bias: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """As `Int8Matrix.product`. The adapter's part is added by the product that makes it."""
    output, narrow = product(x, weight.to(x.dtype).T), None
    if adapter:
        narrow = x @ adapter.down.to(x.dtype).T
        output.addmm_(narrow, adapter.up.to(x.dtype))
    return output if bias is None else output.add_(bias), narrow


def _adapter_gradient(narrow: Tensor, wide: Tensor) -> Tensor:
    """`narrow.T @ wide`."""
    (rows, rank), columns = narrow.shape, wide.shape[1]
    if wide.stride(1) != 1 or not (kernels := kernels_for(wide.dtype, narrow, wide)):
        return narrow.to(wide.dtype).T @ wide
    narrow, scratch = narrow.contiguous(), kernels.scratch("adapter_gradient", rows, rank)
    gradient = wide.new_empty(rank + -rank % _TILE_ROWS, columns + -columns % _PANEL, dtype=torch.float32)
    kernels.call("adapter_gradient", Matrix.of(narrow), Matrix.of(wide), gradient, scratch, rows, columns, rank)
    return gradient[:rank, :columns]
