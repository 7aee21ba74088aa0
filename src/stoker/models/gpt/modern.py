"""The `modern` layout: rotary positions, normalised queries and keys, squared ReLU, and norms without weights.

It follows the definition and the parameter names of transformers' `NanoChatForCausalLM`. The initial weights are ours.
"""

import torch
from torch import Tensor, nn

from stoker.kernels.attention import attend
from stoker.kernels.matmul import linear
from stoker.kernels.pointwise import rms_norm, squared_relu
from stoker.kernels.rotary import frequencies, pair_up, rotate, rotation_at
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.kv_cache import KVCache, LayerCache
from stoker.models.gpt.layers import INIT_STD, Embedding, Linear
from stoker.optim.shards import placed_like

_AIM_STRENGTH = 2.0
_COPY_GAIN = 2.0


class AimedProjection(Linear):
    """Makes queries or keys, with a bias that starts each head off looking a set distance back.

    Under rotary positions, a constant query and key score highest at the distance by which their phases differ.
    Starting head h at distance h + 1 hands a new model the preceding tokens, which it otherwise spends its first
    hundreds of updates learning to find. The bias is trained like any other.
    """

    def __init__(self, config: GPTConfig, queries: bool, strength: float) -> None:
        self.config, self.queries, self.strength = config, queries, strength
        super().__init__(config.n_embd, config.n_embd, 0.5 * config.n_embd**-0.5, config.attention_bias)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the weights and aim the heads."""
        super().reset_parameters()
        if self.bias is None:
            return
        distances = torch.arange(1, self.config.n_head + 1, device=self.bias.device) * self.queries
        phases = distances[:, None] * frequencies(self.config.head_width, self.config.rotary_base, self.bias.device)
        aim = self.strength * torch.cat((phases.cos(), phases.sin()), dim=1).flatten()
        self.bias.copy_(placed_like(self.bias, aim))


class PassThrough(Linear):
    """Starts as a multiple of the identity."""

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Set the weights."""
        super().reset_parameters()
        identity = torch.eye(len(self.weight), device=self.weight.device)
        self.weight.copy_(placed_like(self.weight, _COPY_GAIN * identity))


class ModernAttention(nn.Module):
    """Causal self-attention with rotary positions and normalised queries and keys.

    One that `copies` starts by passing on what it looks at, at any distance. Under a tied head that makes every earlier
    token likelier, which a small model otherwise has to learn for each token of its vocabulary in turn.
    """

    def __init__(self, config: GPTConfig, copies: bool) -> None:
        super().__init__()
        self.config = config
        width = config.n_embd
        strength, projection = (0.0, PassThrough) if copies else (_AIM_STRENGTH, Linear)
        self.q_proj = AimedProjection(config, queries=True, strength=strength)
        self.k_proj = AimedProjection(config, queries=False, strength=strength)
        self.v_proj = projection(width, width, width**-0.5, config.attention_bias)
        self.o_proj = projection(width, width, width**-0.5, config.attention_bias)

    def forward(self, x: Tensor, rotation: Tensor, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        value = self.v_proj(x).unflatten(-1, (self.config.n_head, -1)).transpose(1, 2)
        query, key = (part.transpose(1, 2) for part in self._queries_and_keys(x, rotation).to(value.dtype).unbind(2))
        if cache is not None:
            key, value = cache.extend(key, value)
        mixed = attend(query, key, value, causal=True, mask=mask, dropout=self.config.dropout * self.training)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))

    def _queries_and_keys(self, x: Tensor, rotation: Tensor) -> Tensor:
        """Shaped (batch, positions, query or key, heads, features), with the features that turn together adjacent."""
        heads, q, k = self.config.n_head, self.q_proj, self.k_proj
        weight = pair_up(torch.cat((q.weight, k.weight)), 2 * heads)
        bias = None if q.bias is None or k.bias is None else pair_up(torch.cat((q.bias, k.bias)), 2 * heads)
        both = linear(x, weight, bias).unflatten(-1, (2 * heads, -1))
        return rotate(rms_norm(both, self.config.norm_eps), rotation).unflatten(2, (2, heads))


class ModernFeedForward(nn.Module):
    """Two layers around a squared ReLU. The second starts at zero."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.fc1 = Linear(config.n_embd, config.inner_width, (2 / config.n_embd) ** 0.5)
        self.fc2 = Linear(config.inner_width, config.n_embd, 0.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(squared_relu(self.fc1(x)))


class ModernBlock(nn.Module):
    """Attention, then the feed-forward layers, each added to the residual stream."""

    def __init__(self, config: GPTConfig, index: int) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.self_attn = ModernAttention(config, copies=config.tied and 0 < index == config.n_layer - 1)
        self.mlp = ModernFeedForward(config)

    def forward(self, x: Tensor, rotation: Tensor, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        x = x + self.self_attn(rms_norm(x, self.eps), rotation, mask, cache)
        return x + self.mlp(rms_norm(x, self.eps))


class ModernTrunk(nn.Module):
    """From token ids to the features that the head scores."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        # Embeddings are normalised before use, so their size only sets how fast the learning rate turns them.
        # Each row of a large vocabulary is seen seldom, and has to turn faster.
        std = INIT_STD if config.tied else min(0.3, 2.5 * config.vocab_size**-0.5)
        self.embed_tokens = Embedding(config.vocab_size, config.n_embd, std)
        self.layers = nn.ModuleList(ModernBlock(config, index) for index in range(config.n_layer))

    def forward(self, ids: Tensor, positions: Tensor, mask: Tensor | None, cache: KVCache | None) -> Tensor:
        rotation = rotation_at(positions, self.config.head_width, self.config.rotary_base)
        x = rms_norm(self.embed_tokens(ids), self.config.norm_eps)
        for index, block in enumerate(self.layers):
            x = block(x, rotation, mask, cache.layers[index] if cache else None)
        return rms_norm(x, self.config.norm_eps)
