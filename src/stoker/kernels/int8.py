"""Products with frozen weights in 8 bits, which a CPU takes two to three times as fast as in its best float type.

Each row of either factor is rotated, and then rounded to integers of -127 to 127 with a scale of its own. The rotation
(a Hadamard matrix, on blocks of 64 features) leaves dot products as they are. It spreads out the few huge features of
a transformer's activations, which would otherwise round all the rest to zero. No row's result depends on another row,
so splitting a batch changes nothing.
"""

from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.kernels import matmul
from stoker.kernels.native import LANES, Kernels, Matrix, kernels_for, table

_BLOCK = 64
# Longer rows are cut into slices with a scale each. So many terms stay in the cache, and cannot overflow their sum.
_MOST_TERMS = 2048


class LowRank(NamedTuple):
    """What an adapter adds to a product: `x @ down.T @ up`."""

    down: Tensor
    up: Tensor


class _Slice(NamedTuple):
    values: Tensor
    scales: Tensor


class Int8Matrix:
    """A frozen weight of (outputs, inputs), for products with rows in `dtype`."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.outputs, self.inputs = weight.shape
        self.dtype = dtype
        self._kernels = kernels_for(dtype, weight.new_empty(1, dtype=dtype))
        self._slices = [self._stored(part) for part in weight.detach().split(_MOST_TERMS, dim=1)]

    @cached_property
    def addresses(self) -> Tensor:
        """Where the slices lie, for a kernel that takes many products in one call."""
        return table(self._slices)

    def linear(self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
        """`residual + F.linear(x, weight, bias)`, outside autograd."""
        other = None if residual is None else residual.reshape(-1, self.outputs)
        return self.product(x.reshape(-1, x.shape[-1]), bias=bias, other=other)[0].view(*x.shape[:-1], self.outputs)

    def product(
        self, x: Tensor, adapter: LowRank | None = None, *, bias: Tensor | None = None, other: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`x @ weight.T` plus all the rest, in the type of `other` if there is one. And `x @ adapter.down.T`."""
        if x.shape[1] != self.inputs:
            raise RuntimeError(f"Rows of {x.shape[1]} do not fit a matrix of {self.outputs, self.inputs}.")
        dtype = self.dtype if other is None else other.dtype
        multiply = self._in_c if self._kernels and len(x) else self._in_torch
        if len(self._slices) == 1:
            return multiply(x, self._slices[0], adapter, bias, other, dtype)
        narrows = []
        for index, weights in enumerate(self._slices):
            terms = slice(index * _MOST_TERMS, (index + 1) * _MOST_TERMS)
            part = adapter and LowRank(adapter.down[:, terms], adapter.up)
            is_last = weights is self._slices[-1]
            other, narrow = multiply(
                x[:, terms], weights, part, bias if is_last else None, other, dtype if is_last else torch.float32
            )
            narrows.append(narrow)
        assert other is not None
        return other, reduce(torch.add, narrows)

    def _stored(self, weight: Tensor) -> _Slice:
        if self._kernels is None:
            values, scales = _rounded(weight)
            return _Slice(values.to(torch.int8), scales)
        depth = weight.shape[1]
        values = torch.empty(self.outputs + -self.outputs % LANES, depth + -depth % _BLOCK, dtype=torch.uint8)
        scales = torch.empty(self.outputs, dtype=torch.float32)
        weight = _in_either_order(weight, self._kernels)
        self._kernels.call("int8_weights", Matrix.of(weight), values, scales, self.outputs, depth)
        return _Slice(values, scales)

    def _in_c(
        self,
        x: Tensor,
        weights: _Slice,
        adapter: LowRank | None,
        bias: Tensor | None,
        other: Tensor | None,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        kernels = self._kernels
        assert kernels is not None
        (rows, depth), rank = x.shape, len(adapter.down) if adapter else 0
        down, up = (_in_either_order(part, kernels) for part in adapter) if adapter else (None, None)
        x = _readable(x, kernels)
        bias = None if bias is None else _readable(bias.view(1, self.outputs), kernels)
        other = None if other is None else _readable(other.view(rows, self.outputs), kernels)
        out = x.new_empty(rows, self.outputs, dtype=dtype if dtype == kernels.dtype else torch.float32)
        narrow = x.new_empty(rows, rank, dtype=torch.float32)
        matrices = map(Matrix.of, (down, narrow, up, bias, other, out))
        scratch = kernels.scratch("int8_product", rows, self.outputs, depth, rank)
        kernels.call("int8_product", Matrix.of(x), *weights, *matrices, scratch, rows, self.outputs, depth, rank)
        return out.to(dtype), narrow

    def _in_torch(
        self,
        x: Tensor,
        weights: _Slice,
        adapter: LowRank | None,
        bias: Tensor | None,
        other: Tensor | None,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """The same numbers, and no faster than a product in fp32."""
        with torch.autocast(x.device.type, enabled=False):
            rows = _rounded(x)
            out = _dot_products(rows, weights)
            narrow = _dot_products(rows, _rounded(adapter.down)) if adapter else out[:, :0]
            added = narrow.to(self.dtype).float() @ adapter.up.to(self.dtype).float() if adapter else None
            terms = (added, bias, other)
        return sum((term for term in terms if term is not None), out).to(dtype), narrow


@dataclass
class Int8Weight:
    """A frozen weight as training needs it. The backward pass has a copy of its own, rotated the other way."""

    weight: Tensor
    dtype: torch.dtype
    both_ways: bool = True
    """Whether the forward pass is in 8 bits too."""
    is_head: bool = False
    """What all tokens' rows have in common changes no probability, and would only add to the rounding."""
    is_kept: bool = True
    """The two copies are together the size of one in bf16. Unless they are kept, each product makes its own."""
    _copies: dict[bool, Int8Matrix] = field(default_factory=dict)

    @property
    def forward(self) -> Int8Matrix:
        return self._copy(is_transposed=False)

    @property
    def backward(self) -> Int8Matrix:
        return self._copy(is_transposed=True)

    def _copy(self, *, is_transposed: bool) -> Int8Matrix:
        if is_transposed in self._copies:
            return self._copies[is_transposed]
        rows = self.weight - self.weight.mean(0) if self.is_head else self.weight
        copy = Int8Matrix(rows.T if is_transposed else rows, self.dtype)
        if self.is_kept:
            self._copies[is_transposed] = copy
        return copy


def int8_of(layer: nn.Module) -> Int8Weight | None:
    """The 8-bit form that a layer was given, while it is being trained. Evaluation never depends on it."""
    return vars(layer).get("int8") if layer.training and torch.is_grad_enabled() else None


def has_fast_int8(dtype: torch.dtype) -> bool:
    """Whether this processor multiplies faster in 8 bits than in `dtype`. Matrix units beat our kernels."""
    return kernels_for(dtype) is not None and not (matmul.HAS_MATRIX_UNITS and dtype == torch.bfloat16)


def _readable(x: Tensor, kernels: Kernels) -> Tensor:
    x = x if x.dtype == kernels.dtype else x.float()
    return x if x.stride(1) == 1 else x.contiguous()


def _in_either_order(x: Tensor, kernels: Kernels) -> Tensor:
    return _readable(x.T, kernels).T if x.stride(0) == 1 else _readable(x, kernels)


def _rounded(rows: Tensor) -> _Slice:
    blocks = F.pad(rows.float(), (0, -rows.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    rotated = (blocks @ _rotation().to(rows.device)).flatten(1)
    scales = (rotated.abs().amax(1) + 1e-30) / 127
    return _Slice((rotated / scales[:, None]).round(), scales)


def _dot_products(left: _Slice, right: _Slice) -> Tensor:
    return left.values @ right.values.float().T * left.scales[:, None] * right.scales


@cache
def _rotation() -> Tensor:
    """Signs come first, without which a row of equal numbers would turn into one huge number."""
    hadamard = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu")] * 6)
    return hadamard[:8, :8].reshape(_BLOCK, 1) * hadamard / 8
