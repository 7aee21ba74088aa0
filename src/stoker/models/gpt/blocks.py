"""The trunk of a GPT and its blocks. Each holds its parts under the names that its layout's stock class gives them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.kernels.dropout import dropout
from stoker.kernels.feed_forward import squared_relu_layers
from stoker.kernels.pointwise import gelu, rms_norm
from stoker.kernels.rotary import rotation_at
from stoker.models.gpt.attention import FusedAttention, RotaryAttention
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.kv_cache import KVCache, LayerCache
from stoker.models.gpt.layers import INIT_STD, Conv1D, Embedding, Linear, Weights, embedding_std, new_norm, residual_std


class Parts(nn.Module):
    """A module whose parts are named by its layout. `children` gives them back in the same order."""

    def __init__(self, config: GPTConfig, names: Sequence[str], parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.config = config
        for name, part in zip(names, parts, strict=True):
            self.add_module(name, part)

    @property
    def stream_dropout(self) -> float:
        """GPT-2's dropout on what enters the residual stream. The rotary layouts' stock classes have none."""
        return self.config.dropout if self.training and not self.config.layout.rotation else 0.0


class FeedForward(Parts):
    """Two layers around an activation; in a gated layout, a third multiplies its result."""

    def __init__(self, config: GPTConfig) -> None:
        width = config.n_embd
        inner = config.inner_width
        parts: list[nn.Module]
        if config.layout.rotation:
            parts = [Linear(width, inner, (2 / width) ** 0.5) for _ in range(2 if config.layout.gated else 1)]
            parts.append(Linear(inner, width, 0.0))
        else:
            parts = [Conv1D(width, inner, INIT_STD), Conv1D(inner, width, residual_std(config))]
        super().__init__(config, config.layout.feed_forward_parts, parts)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        parts: list[Any] = [*self.children()]
        first, *gated, last = parts
        if self.config.layout.activation == "relu2":
            return squared_relu_layers(x, first.weight, last.weight, residual)
        hidden = self._activate(first(x))
        return last(hidden * gated[0](x) if gated else hidden, residual)

    def _activate(self, x: Tensor) -> Tensor:
        if self.config.layout.activation == "silu":
            return F.silu(x)
        if self.training or x.dtype != torch.float32:
            return gelu(x)
        # The same function, rounded as transformers rounds it. The published models' logits are so large
        # that the fused form moves them by more than 1e-4.
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class Block(Parts):
    """Attention, then the feed-forward layers, each added to the residual stream of (batch, positions, width).

    A GPT-2 block that is not `causal` lets every position see all, as the patches of an image should.
    """

    def __init__(self, config: GPTConfig, index: int = 0, causal: bool = True) -> None:
        copies = config.tied and 0 < index == config.n_layer - 1
        attention = RotaryAttention(config, copies) if config.layout.rotation else FusedAttention(config, causal)
        parts = (new_norm(config), attention, new_norm(config), FeedForward(config))
        super().__init__(config, config.layout.block_parts, parts)

    def forward(
        self, x: Tensor, rotation: Tensor | None = None, mask: Tensor | None = None, cache: LayerCache | None = None
    ) -> Tensor:
        attention_norm, attention, feed_forward_norm, feed_forward = self.children()
        if rate := self.stream_dropout:
            x = x + dropout(attention(attention_norm(x), rotation, mask, cache), rate)
            return x + dropout(feed_forward(feed_forward_norm(x)), rate)
        # The last product of each part adds the stream, which saves a pass over it.
        x = attention(attention_norm(x), rotation, mask, cache, x)
        return feed_forward(feed_forward_norm(x), x)


class LearnedPositions(Weights):
    """Adds a row for each position to the embeddings."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__(config.block_size, config.n_embd, INIT_STD)

    def forward(self, x: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        return x + F.embedding(positions, self.weight), None


class RotaryPositions(nn.Module):
    """Leaves the embeddings as they are, and gives the rotation that every block applies."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        return x, rotation_at(positions, config.head_width, config.rotary_base, config.layout.rotation)


class Trunk(Parts):
    """From token ids to the features that the head scores."""

    def __init__(self, config: GPTConfig) -> None:
        parts = (
            Embedding(config.vocab_size, config.n_embd, embedding_std(config)),
            RotaryPositions(config) if config.layout.rotation else LearnedPositions(config),
            nn.ModuleList(Block(config, index) for index in range(config.n_layer)),
            new_norm(config),
        )
        super().__init__(config, config.layout.trunk_parts, parts)

    def forward(self, ids: Tensor, positions: Tensor, mask: Tensor | None, cache: KVCache | None) -> Tensor:
        embedding, positioning, blocks, final_norm = self.children()
        x, rotation = positioning(embedding(ids), positions)
        if self.config.layout.extra_norms:
            x = rms_norm(x, self.config.norm_eps)
        x = dropout(x, self.stream_dropout)
        for index, block in enumerate(blocks.children()):
            x = block(x, rotation, mask, cache.layers[index] if cache else None)
        return final_norm(x)
