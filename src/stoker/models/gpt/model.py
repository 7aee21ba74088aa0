"""Our GPT, from its blocks up, with the calling conventions of transformers' causal language models.

Each module holds its parts under the names that transformers' class for the same architecture gives them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.kernels.attention import visibility
from stoker.kernels.head import head_logits, head_loss
from stoker.kernels.matmul import linear
from stoker.kernels.pointwise import dropout, gated, gelu, rms_norm, squared_relu_layers
from stoker.kernels.rotary import rotation_at
from stoker.models.gpt.attention import FusedAttention, RotaryAttention
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.layers import INIT_STD, Conv1D, Embedding, Linear, Weights, embedding_std, new_norm, residual_std
from stoker.runtime.errors import InputError
from stoker.runtime.labels import IGNORED


class Parts(nn.Module):
    """A module whose parts are named by its architecture. `children` gives them back in the same order."""

    def __init__(self, config: GPTConfig, names: Sequence[str], parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.config = config
        for name, part in zip(names, parts, strict=True):
            self.add_module(name, part)

    @property
    def stream_dropout(self) -> float:
        """GPT-2's dropout on what enters the residual stream. The rotary architectures' stock classes have none."""
        return self.config.dropout if self.training and not self.config.traits.rotation else 0.0


class FeedForward(Parts):
    """Two layers around an activation; in a gated architecture, a third multiplies its result."""

    def __init__(self, config: GPTConfig) -> None:
        width = config.n_embd
        inner = config.inner_width
        parts: list[nn.Module]
        if config.traits.rotation:
            parts = [Linear(width, inner, (2 / width) ** 0.5) for _ in range(2 if config.traits.gated else 1)]
            parts.append(Linear(inner, width, 0.0))
        else:
            parts = [Conv1D(width, inner, INIT_STD), Conv1D(inner, width, residual_std(config))]
        super().__init__(config, config.traits.feed_forward_parts, parts)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        parts: list[Any] = [*self.children()]
        first, *up, last = parts
        if self.config.traits.activation == "relu2":
            return squared_relu_layers(x, first.weight, last.weight, residual)
        if not up:
            return last(self._gelu(first(x)), residual)
        if not torch.is_grad_enabled() and x.shape[1] == 1:  # Joining the weights would cost more than a decoding step.
            return last(F.silu(first(x)) * up[0](x), residual)
        return last(gated(linear(x, torch.cat((first.weight, up[0].weight)))), residual)

    def _gelu(self, x: Tensor) -> Tensor:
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
        attention = RotaryAttention(config, copies) if config.traits.rotation else FusedAttention(config, causal)
        parts = (new_norm(config), attention, new_norm(config), FeedForward(config))
        super().__init__(config, config.traits.block_parts, parts)

    def forward(self, x: Tensor, rotation: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        attention_norm, attention, feed_forward_norm, feed_forward = self.children()
        if rate := self.stream_dropout:
            x = x + dropout(attention(attention_norm(x), rotation, mask), rate)
            return x + dropout(feed_forward(feed_forward_norm(x)), rate)
        # The last product of each part adds the stream, which saves a pass over it.
        x = attention(attention_norm(x), rotation, mask, x)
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
        return x, rotation_at(positions, config.head_width, config.rotary_base, config.traits.rotation)


class Trunk(Parts):
    """From token ids to the features that the head scores."""

    def __init__(self, config: GPTConfig) -> None:
        parts = (
            Embedding(config.vocab_size, config.n_embd, embedding_std(config)),
            RotaryPositions(config) if config.traits.rotation else LearnedPositions(config),
            nn.ModuleList(Block(config, index) for index in range(config.n_layer)),
            new_norm(config),
        )
        super().__init__(config, config.traits.trunk_parts, parts)

    def forward(self, ids: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        embedding, positioning, blocks, final_norm = self.children()
        x, rotation = positioning(embedding(ids), positions)
        if self.config.traits.extra_norms:
            x = rms_norm(x, self.config.norm_eps)
        x = dropout(x, self.stream_dropout)
        for block in blocks.children():
            x = block(x, rotation, mask)
        return final_norm(x)


@dataclass
class GPTOutput:
    """What `GPT` returns: `logits`, and `loss` when there were labels."""

    loss: Tensor | None
    scores: Tensor | Callable[[], Tensor] = field(repr=False)

    @cached_property
    def logits(self) -> Tensor:
        """(batch, positions, vocabulary). The loss needs none, so beside a loss they are computed when first read."""
        return self.scores if isinstance(self.scores, Tensor) else self.scores()


class GPT(nn.Module):
    """A decoder-only transformer whose state dict is that of its architecture's class in transformers.

    A tied head has no entry of its own, as in the files that transformers writes.
    """

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.add_module(config.traits.trunk_name, Trunk(config))
        head_std = 0.0 if config.traits.rotation else INIT_STD
        self.lm_head = None if config.tied else Linear(config.n_embd, config.vocab_size, head_std)

    @property
    def trunk(self) -> nn.Module:
        """Everything but the head."""
        return getattr(self, self.config.traits.trunk_name)

    def get_input_embeddings(self) -> Weights:
        """The token embedding."""
        return getattr(self.trunk, self.config.traits.trunk_parts[0])

    def get_output_embeddings(self) -> Weights:
        """The layer whose weight scores the tokens: the token embedding when they are tied."""
        return self.get_input_embeddings() if self.lm_head is None else self.lm_head

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        shift_labels: Tensor | None = None,
        use_cache: bool = False,
        position_ids: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
    ) -> GPTOutput:
        """Score the next token at every position of `input_ids`, shaped (batch, positions).

        Args:
            input_ids: Token ids.
            attention_mask: 0 at padding, on either side. With four dimensions, it is added to the attention scores.
            labels: The ids again, with -100 where there is nothing to learn. They are shifted here.
            shift_labels: The token that follows each position. It wins over `labels`.
            use_cache: Ignored. The KV cache belongs to the `Generator`.
            position_ids: Needed with padding on the left; by default positions count from the first column.
            logits_to_keep: Give logits for only this many last positions, or for these; 0 means all.
        """
        length = input_ids.shape[1]
        if position_ids is None:
            position_ids = self._positions(length, input_ids.device)
        hidden = self.trunk(input_ids, position_ids, visibility(attention_mask, length))

        weight, cap = self.get_output_embeddings().weight, self.config.logit_cap
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = partial(head_logits, hidden[:, kept], weight, cap)
        if shift_labels is None and labels is not None:
            shift_labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
        if shift_labels is None:
            return GPTOutput(None, logits())
        return GPTOutput(head_loss(hidden, weight, shift_labels, cap), logits)

    def _positions(self, length: int, device: torch.device) -> Tensor:
        if not self.config.traits.rotation and length > self.config.block_size:
            raise InputError(
                f"{length} tokens do not fit this model's context of {self.config.block_size}. "
                "Use shorter sequences, or a model with a larger block size."
            )
        return torch.arange(length, device=device)[None]
