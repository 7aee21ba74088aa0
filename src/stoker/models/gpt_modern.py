"""The `modern` layout: rotary positions, normalised queries and keys, squared ReLU, and norms without weights.

It follows the definition and the parameter names of transformers' `NanoChatForCausalLM`.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.models.gpt_config import GPTConfig
from stoker.models.gpt_layers import Embedding, Linear
from stoker.models.kernels.attention import attend
from stoker.models.kv_cache import KVCache, LayerCache


def rms_norm(x, eps):
    return F.rms_norm(x, x.shape[-1:], eps=eps)


class ModernAttention(nn.Module):
    """Causal self-attention with rotary positions and normalised queries and keys."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        width, bias = config.n_embd, config.attention_bias
        self.q_proj = Linear(width, width, width**-0.5, bias)
        self.k_proj = Linear(width, width, width**-0.5, bias)
        self.v_proj = Linear(width, width, width**-0.5, bias)
        self.o_proj = Linear(width, width, 0.0, bias)

    def forward(self, x: Tensor, angles: Tensor, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        query, key, value = (
            layer(x).unflatten(-1, (self.config.n_head, -1)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        cos, sin = angles.cos()[:, None], angles.sin()[:, None]

        def turn(y):
            a, b = y.chunk(2, -1)
            return rms_norm(torch.cat((a * cos + b * sin, b * cos - a * sin), -1), self.config.norm_eps).to(y.dtype)

        query, key = turn(query), turn(key)
        if cache is not None:
            key, value = cache.extend(key, value)
        mixed = attend(query, key, value, causal=True, mask=mask, dropout=self.config.dropout * self.training)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class ModernFeedForward(nn.Module):
    """Two layers around a squared ReLU."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.fc1 = Linear(config.n_embd, config.inner_width, config.n_embd**-0.5)
        self.fc2 = Linear(config.inner_width, config.n_embd, 0.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(x).relu().square())


class ModernBlock(nn.Module):
    """One block. Both of its output projections start at zero, so it starts as the identity."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.self_attn = ModernAttention(config)
        self.mlp = ModernFeedForward(config)

    def forward(self, x: Tensor, angles: Tensor, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        x = x + self.self_attn(rms_norm(x, self.eps), angles, mask, cache)
        return x + self.mlp(rms_norm(x, self.eps))


class ModernTrunk(nn.Module):
    """From token ids to the features that the head scores."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = Embedding(config.vocab_size, config.n_embd, 1.0)
        self.layers = nn.ModuleList(ModernBlock(config) for _ in range(config.n_layer))

    def forward(self, ids: Tensor, positions: Tensor, mask: Tensor | None, cache: KVCache | None) -> Tensor:
        width = self.config.head_width
        frequencies = 1 / self.config.rope_theta ** (torch.arange(0, width, 2, device=ids.device) / width)
        angles = positions[..., None] * frequencies
        x = rms_norm(self.embed_tokens(ids), self.config.norm_eps)
        for index, block in enumerate(self.layers):
            x = block(x, angles, mask, cache.layers[index] if cache else None)
        return rms_norm(x, self.config.norm_eps)
