"""Kernels in C for training on a CPU. Each has a twin in PyTorch, which runs wherever they do not."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from stoker.kernels.native.build import BUILDS

LANES = 16
"""Numbers in the widest vector."""
_FEATURES = torch.cpu.get_capabilities()
_PLAIN = (Tensor, torch.nn.Parameter)
"""A subclass, such as a shard, may keep its numbers anywhere."""


class Ending(IntEnum):
    """What a product makes of its sums."""

    PLUS_OTHER = 0
    SQUARED_RELU = 1
    TIMES_SLOPE = 2
    """Of the squared ReLU, where that gave `other`."""


class Kernels:
    """One compiled library, which multiplies in `dtype` and sums in fp32."""

    def __init__(self, path: Path, dtype: torch.dtype) -> None:
        self.library = ctypes.CDLL(str(path))
        self.dtype = dtype
        if hasattr(self.library, "kmp_set_blocktime"):  # LLVM's threads are not torch's, and must not spin beside them.
            self.library.kmp_set_blocktime(0)

    def call(self, name: str, *arguments: object) -> None:
        """Run a kernel on torch's threads. It writes its results into some of the tensors."""
        getattr(self.library, name)(torch.get_num_threads(), *map(_in_c, arguments))

    def scratch(self, name: str, *sizes: int) -> Tensor:
        """The memory that a kernel asks for. torch allocates it, so that a failure is an exception."""
        function = getattr(self.library, f"{name}_scratch")
        function.restype = ctypes.c_int64
        return torch.empty(function(torch.get_num_threads(), *map(_in_c, sizes)), dtype=torch.float32, device="cpu")

    def product(
        self,
        left: Tensor,
        right: Tensor,
        dtype: torch.dtype | None = None,
        *,
        bias: Tensor | None = None,
        other: Tensor | None = None,
        ending: Ending = Ending.PLUS_OTHER,
    ) -> Tensor:
        """`left @ right + bias`, ended in one of three ways. Both matrices are rounded as they are read."""
        (rows, depth), columns = left.shape, right.shape[1]
        if len(right) != depth or (bias is not None and bias.shape != (columns,)):
            raise RuntimeError(f"Matrices of {tuple(left.shape)} and {tuple(right.shape)} and their bias do not fit.")
        out = torch.empty(rows, columns, dtype=dtype or self.dtype, device="cpu")
        factors = [x if 1 in x.stride() else x.clone(memory_format=torch.contiguous_format) for x in (left, right)]
        terms = [None if x is None else x.contiguous().view(size, columns) for x, size in ((bias, 1), (other, rows))]
        matrices = map(Matrix.of, (*factors, *terms, out))
        self.call("product", *matrices, self.scratch("product", columns, depth), ending, rows, columns, depth)
        return out

    def dot_products(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`F.linear` for a few rows, with a contiguous weight in this library's type."""
        (outputs, depth), rows = weight.shape, x.flatten(0, -2).to(self.dtype).contiguous()
        if x.shape[-1] != depth or weight.dtype != self.dtype:
            raise RuntimeError(f"Rows of {x.shape[-1]} do not fit a {weight.dtype} matrix of {tuple(weight.shape)}.")
        out = rows.new_empty(len(rows), outputs)
        term = Matrix.of(None if bias is None else bias.view(1, outputs))
        self.call("dot_products", Matrix.of(rows), weight, term, Matrix.of(out), len(rows), outputs, depth)
        return out.view(*x.shape[:-1], outputs)


def kernels_for(dtype: torch.dtype, *tensors: Tensor | None) -> Kernels | None:
    """The kernels that multiply in `dtype`, if this processor has any and `STOKER_NATIVE=0` does not turn them off.

    They take plain tensors in this process's memory, in that type or in fp32, that are not empty.
    """
    if torch.compiler.is_compiling() or os.environ.get("STOKER_NATIVE") == "0":
        return None
    types = (dtype, torch.float32)
    if all(x is None or (type(x) in _PLAIN and x.is_cpu and x.dtype in types and x.numel()) for x in tensors):
        return _load(dtype)
    return None


def table(rows: Sequence[Sequence[Tensor | int]]) -> Tensor:
    """An array of structures, in which a tensor stands for its address."""
    fields = [[x.data_ptr() if isinstance(x, Tensor) else x for x in row] for row in rows]
    return torch.tensor(fields, dtype=torch.int64, device="cpu")


@cache
def _load(dtype: torch.dtype) -> Kernels | None:
    for build in BUILDS:
        if getattr(torch, build.dtype) == dtype and all(map(_FEATURES.get, build.features)):
            with suppress(OSError):  # It was not compiled, or not for this system.
                return Kernels(build.library, dtype)
    return None


class Matrix(ctypes.Structure):
    """A tensor of two dimensions as the kernels take it. The caller keeps the tensor alive."""

    _fields_ = (("data", ctypes.c_void_p), *((name, ctypes.c_int64) for name in ("row", "column", "is_float")))

    @classmethod
    def of(cls, x: Tensor | None) -> "Matrix":
        return cls() if x is None else cls(x.data_ptr(), *x.stride(), x.dtype == torch.float32)


def _in_c(value: object) -> object:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, Tensor):
        assert value.is_contiguous()
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, Matrix):
        return ctypes.byref(value)
    return ctypes.c_double(value) if isinstance(value, float) else value
