"""The layers that hold a GPT's weights. Each can be built on the meta device and initialised later, by itself."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.kernels.matmul import linear, stock_linear
from stoker.kernels.pointwise import rms_norm_for_product
from stoker.models.gpt.config import GPTConfig

INIT_STD = 0.02


def residual_std(config: GPTConfig) -> float:
    """For GPT-2's layers that add to the residual stream, so that its variance is the same at any depth."""
    return INIT_STD / math.sqrt(2 * config.n_layer)


def embedding_std(config: GPTConfig) -> float:
    """The size at which the token embedding starts."""
    if config.tied or not config.traits.rotation:
        return INIT_STD
    # Blocks normalise what they read, so this size only sets how fast the learning rate turns the rows.
    # Each row of a large vocabulary is seen seldom, and has to turn faster.
    return min(0.3, 2.5 * config.vocab_size**-0.5)


def stream_scale(config: GPTConfig) -> float:
    """The size of the residual stream where it begins, which a new attention's output should match."""
    return 1.0 if config.traits.extra_norms else embedding_std(config)


class Weights(nn.Module):
    """A matrix drawn from a normal distribution, with a bias that starts at zero or with none."""

    def __init__(self, rows: int, columns: int, std: float, bias_size: int = 0) -> None:
        super().__init__()
        self.std = std
        self.weight = nn.Parameter(torch.empty(rows, columns))
        self.bias = nn.Parameter(torch.empty(bias_size)) if bias_size else None
        if not self.weight.is_meta:  # Drawing there would import torch's compiler, which `generate` never needs.
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the initial weights."""
        nn.init.normal_(self.weight, std=self.std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"weight={tuple(self.weight.shape)}, bias={self.bias is not None}"


class Embedding(Weights):
    """One row per token."""

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class Linear(Weights):
    """A linear layer stored as (outputs, inputs), like `nn.Linear`."""

    def __init__(self, inputs: int, outputs: int, std: float, bias: bool = False) -> None:
        super().__init__(outputs, inputs, std, outputs if bias else 0)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return linear(x, self.weight, self.bias, residual)


class Conv1D(Weights):
    """A linear layer stored as (inputs, outputs), under the name that GPT-2's checkpoints gave it."""

    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__(inputs, outputs, std, outputs)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.training:
            return linear(x, self.weight.T, self.bias, residual)
        output = stock_linear(x, self.weight.T, self.bias)
        return output if residual is None else residual + output


class RMSNorm(nn.Module):
    """Divides by the root mean square. With a `width`, it then multiplies by a weight that starts at one."""

    def __init__(self, width: int | None, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width)) if width else None

    def reset_parameters(self) -> None:
        """Set the initial weights."""
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm_for_product(x, self.eps, self.weight)


def new_norm(config: GPTConfig) -> nn.Module:
    """The architecture's norm over the residual stream."""
    if config.traits.norm == "layer":
        return nn.LayerNorm(config.n_embd, config.norm_eps)
    return RMSNorm(config.n_embd if config.traits.norm == "rms" else None, config.norm_eps)
