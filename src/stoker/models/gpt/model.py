"""Our GPT: any layout behind the calling conventions of transformers' causal language models."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.kernels.attention import visibility
from stoker.kernels.head import head_logits, head_loss
from stoker.models.gpt.blocks import Trunk
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.kv_cache import KVCache
from stoker.models.gpt.layers import INIT_STD, Linear, Weights
from stoker.runtime.errors import InputError
from stoker.runtime.labels import IGNORED


@dataclass
class GPTOutput:
    """What `GPT` returns: `loss` when there were labels, `past_key_values` when a cache was asked for, and `logits`."""

    loss: Tensor | None
    past_key_values: KVCache | None
    scores: Tensor | Callable[[], Tensor] = field(repr=False)

    @cached_property
    def logits(self) -> Tensor:
        """(batch, positions, vocabulary). The loss needs none, so beside a loss they are computed when first read."""
        return self.scores if isinstance(self.scores, Tensor) else self.scores()


class GPT(nn.Module):
    """A decoder-only transformer whose state dict is that of its layout's class in transformers.

    A tied head has no entry of its own, as in the files that transformers writes.
    """

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.add_module(config.layout.trunk_name, Trunk(config))
        head_std = 0.0 if config.layout.rotation else INIT_STD
        self.lm_head = None if config.tied else Linear(config.n_embd, config.vocab_size, head_std)

    @property
    def trunk(self) -> nn.Module:
        """Everything but the head."""
        return getattr(self, self.config.layout.trunk_name)

    def get_input_embeddings(self) -> Weights:
        """The token embedding."""
        return getattr(self.trunk, self.config.layout.trunk_parts[0])

    def get_output_embeddings(self) -> Weights:
        """The layer whose weight scores the tokens: the token embedding when they are tied."""
        return self.get_input_embeddings() if self.lm_head is None else self.lm_head

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        shift_labels: Tensor | None = None,
        past_key_values: KVCache | None = None,
        use_cache: bool = False,
        position_ids: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
    ) -> GPTOutput:
        """Score the next token at every position of `input_ids`, shaped (batch, positions).

        Args:
            input_ids: Token ids; with a cache, only those that it does not hold yet.
            attention_mask: 0 at padding, on either side. It covers the cached positions too. With four
                dimensions, it is added to the attention scores as it is.
            labels: The ids again, with -100 where there is nothing to learn. They are shifted here.
            shift_labels: The token that follows each position. It wins over `labels`.
            past_key_values: The cache from an earlier call, which is extended in place.
            use_cache: Start a cache when none is given.
            position_ids: Needed with padding on the left; by default positions count from the first column.
            logits_to_keep: Give logits for only this many last positions, or for these; 0 means all.
        """
        cache = KVCache(self.config.n_layer) if use_cache and past_key_values is None else past_key_values
        length = input_ids.shape[1]
        if position_ids is None:
            position_ids = self._positions(cache.get_seq_length() if cache else 0, length, input_ids.device)
        hidden = self.trunk(input_ids, position_ids, visibility(attention_mask, length), cache)

        weight, cap = self.get_output_embeddings().weight, self.config.logit_cap
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = partial(head_logits, hidden[:, kept], weight, cap)
        if shift_labels is None and labels is not None:
            shift_labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
        if shift_labels is None:
            return GPTOutput(None, cache, logits())
        return GPTOutput(head_loss(hidden, weight, shift_labels, cap), cache, logits)

    def _positions(self, start: int, length: int, device: torch.device) -> Tensor:
        if not self.config.layout.rotation and start + length > self.config.block_size:
            raise InputError(
                f"{start + length} tokens do not fit this model's context of {self.config.block_size}. "
                "Use shorter sequences, or a model with a larger block size."
            )
        return torch.arange(start, start + length, device=device)[None]
