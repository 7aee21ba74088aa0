"""The `gpt2` layout: learned positions, LayerNorm and GELU, with the parameter names of the published weights."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.kernels.attention import attend
from stoker.kernels.dropout import dropout
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.kv_cache import KVCache, LayerCache
from stoker.models.gpt.layers import INIT_STD, Conv1D, Embedding


def _residual_std(config: GPTConfig) -> float:
    # Every block adds to the residual stream twice; this keeps the sum's variance the same at any depth.
    return INIT_STD / math.sqrt(2 * config.n_layer)


class GPT2Attention(nn.Module):
    """Multi-head self-attention with one projection for queries, keys and values."""

    def __init__(self, config: GPTConfig, causal: bool) -> None:
        super().__init__()
        self.heads, self.dropout, self.causal = config.n_head, config.dropout, causal
        self.c_attn = Conv1D(config.n_embd, 3 * config.n_embd, INIT_STD)
        self.c_proj = Conv1D(config.n_embd, config.n_embd, _residual_std(config))

    def forward(self, x: Tensor, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        parts = self.c_attn(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        if cache is not None:
            key, value = cache.extend(key, value)
        mixed = attend(query, key, value, causal=self.causal, mask=mask, dropout=self.dropout * self.training)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class GPT2FeedForward(nn.Module):
    """Two layers around the tanh form of GELU."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.c_fc = Conv1D(config.n_embd, config.inner_width, INIT_STD)
        self.c_proj = Conv1D(config.inner_width, config.n_embd, _residual_std(config))

    def forward(self, x: Tensor) -> Tensor:
        x = self.c_fc(x)
        if self.training or x.dtype != torch.float32:
            return self.c_proj(F.gelu(x, approximate="tanh"))
        # The same function, rounded as transformers rounds it. The published models' logits are so large
        # that the fused form moves them by more than 1e-4.
        return self.c_proj(0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))


class GPT2Block(nn.Module):
    """One GPT-2 block over (batch, positions, width). Without `causal`, every position sees all, as patches should."""

    def __init__(self, config: GPTConfig, causal: bool = True) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.ln_1 = nn.LayerNorm(config.n_embd, config.norm_eps)
        self.attn = GPT2Attention(config, causal)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.norm_eps)
        self.mlp = GPT2FeedForward(config)

    def forward(self, x: Tensor, mask: Tensor | None = None, cache: LayerCache | None = None) -> Tensor:
        rate = self.dropout * self.training
        x = x + dropout(self.attn(self.ln_1(x), mask, cache), rate)
        return x + dropout(self.mlp(self.ln_2(x)), rate)


class GPT2Trunk(nn.Module):
    """From token ids to the features that the head scores."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.wte = Embedding(config.vocab_size, config.n_embd, INIT_STD)
        self.wpe = Embedding(config.block_size, config.n_embd, INIT_STD)
        self.h = nn.ModuleList(GPT2Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.norm_eps)

    def forward(self, ids: Tensor, positions: Tensor, mask: Tensor | None, cache: KVCache | None) -> Tensor:
        x = dropout(self.wte(ids) + self.wpe(positions), self.dropout * self.training)
        for index, block in enumerate(self.h):
            x = block(x, mask, cache.layers[index] if cache else None)
        return self.ln_f(x)
