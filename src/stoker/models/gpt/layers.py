"""The layers that hold a GPT's weights. Each can be built on the meta device and initialised later, by itself."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.kernels.matmul import linear, stock_linear

INIT_STD = 0.02


class Weights(nn.Module):
    """A matrix drawn from a normal distribution, with a bias that starts at zero or with none."""

    def __init__(self, rows: int, columns: int, std: float, bias_size: int = 0) -> None:
        super().__init__()
        self.std = std
        self.weight = nn.Parameter(torch.empty(rows, columns))
        self.bias = nn.Parameter(torch.empty(bias_size)) if bias_size else None
        if not self.weight.is_meta:  # Drawing on the meta device would import torch's compiler, for nothing.
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the initial weights."""
        nn.init.normal_(self.weight, std=self.std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"weight={tuple(self.weight.shape)}, bias={self.bias is not None}"


class Embedding(Weights):
    """One row per token or position."""

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class Linear(Weights):
    """A linear layer stored as (outputs, inputs), like `nn.Linear`."""

    def __init__(self, inputs: int, outputs: int, std: float, bias: bool = False) -> None:
        super().__init__(outputs, inputs, std, outputs if bias else 0)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Conv1D(Weights):
    """A linear layer stored as (inputs, outputs), under the name that GPT-2's checkpoints gave it."""

    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__(inputs, outputs, std, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return (linear if self.training else stock_linear)(x, self.weight.T, self.bias)
