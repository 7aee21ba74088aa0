"""Self-attention. It has two forms: GPT-2's, and a rotary one with initial weights of our own."""

import torch
from torch import Tensor, nn

from stoker.kernels.attention import attend, attend_natively
from stoker.kernels.matmul import compute_dtype, linear
from stoker.kernels.native import Kernels, kernels_for
from stoker.kernels.pointwise import rms_norm
from stoker.kernels.rotary import frequencies, pair_up, rotate
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.layers import INIT_STD, Conv1D, Linear, residual_std, stream_scale
from stoker.optim.shards import placed_like

_AIM_STRENGTH = 2.0
_AIM_STRENGTH_WITHOUT_NORM = 1.4  # About what a norm leaves of the other.
_COPY_GAIN = 2.0


class Attention(nn.Module):
    """Mixes the positions. A subclass holds the weights, and says how they make the input and the output."""

    def __init__(self, config: GPTConfig, causal: bool = True) -> None:
        super().__init__()
        self.config = config
        self.causal = causal

    def project_in(self, x: Tensor, rotation: Tensor | None) -> tuple[Tensor, ...]:
        """Queries, keys and values, each shaped (batch, positions, heads, features)."""
        raise NotImplementedError

    def project_together(self, x: Tensor) -> Tensor:
        """Queries, keys and values side by side, before any norm or rotation."""
        raise NotImplementedError

    def project_out(self, mixed: Tensor, residual: Tensor | None) -> Tensor:
        raise NotImplementedError

    def kernels(self, x: Tensor) -> Kernels | None:
        """The kernels in C, where they may do the mixing."""
        return kernels_for(compute_dtype(x), x)

    def forward(
        self, x: Tensor, rotation: Tensor | None, mask: Tensor | None, residual: Tensor | None = None
    ) -> Tensor:
        return self.project_out(self._mix(x, rotation, mask).flatten(2), residual)

    def _mix(self, x: Tensor, rotation: Tensor | None, mask: Tensor | None) -> Tensor:
        config = self.config
        dropout = config.dropout if self.training else 0.0
        is_plain = self.causal and mask is None and not dropout
        if is_plain and (rotation is None or len(rotation) == 1) and (kernels := self.kernels(x)):
            parts = self.project_together(x).unflatten(-1, (3, config.n_head, -1))
            return attend_natively(kernels, parts, rotation, config.norm_eps if config.traits.extra_norms else 0.0)
        query, key, value = (part.transpose(1, 2) for part in self.project_in(x, rotation))
        if callable(mask):  # Packed rows, and generation with its KV cache, bring their own attention.
            return mask(query, key, value, dropout=dropout)
        return attend(query, key, value, causal=self.causal, mask=mask, dropout=dropout).transpose(1, 2)


class FusedAttention(Attention):
    """GPT-2's: one projection makes queries, keys and values."""

    def __init__(self, config: GPTConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.c_attn = Conv1D(config.n_embd, 3 * config.n_embd, INIT_STD)
        self.c_proj = Conv1D(config.n_embd, config.n_embd, residual_std(config))

    def project_in(self, x: Tensor, rotation: Tensor | None) -> tuple[Tensor, ...]:
        return self.c_attn(x).unflatten(-1, (3, self.config.n_head, -1)).unbind(2)

    def project_together(self, x: Tensor) -> Tensor:
        return self.c_attn(x)

    def project_out(self, mixed: Tensor, residual: Tensor | None) -> Tensor:
        return self.c_proj(mixed, residual)

    def kernels(self, x: Tensor) -> Kernels | None:
        """None for scoring in fp32, which rounds as transformers does."""
        return super().kernels(x) if self.training or compute_dtype(x) != torch.float32 else None


class RotaryAttention(Attention):
    """Turns queries and keys by their positions.

    One that `copies` starts by passing on what it looks at, at any distance. Under a tied head that makes every earlier
    token likelier, which a small model otherwise has to learn for each token of its vocabulary in turn.
    """

    def __init__(self, config: GPTConfig, copies: bool) -> None:
        super().__init__(config)
        strength = _AIM_STRENGTH if config.traits.extra_norms else _AIM_STRENGTH_WITHOUT_NORM
        self.q_proj = AimedProjection(config, queries=True, strength=0.0 if copies else strength)
        self.k_proj = AimedProjection(config, queries=False, strength=0.0 if copies else strength)
        self.v_proj = ValueProjection(config, copies, scale=1.0)
        self.o_proj = ValueProjection(config, copies, scale=stream_scale(config))

    def project_in(self, x: Tensor, rotation: Tensor | None) -> tuple[Tensor, ...]:
        assert rotation is not None
        heads = self.config.n_head
        value = self.v_proj(x).unflatten(-1, (heads, -1))
        # One product makes queries and keys, with the features that turn together adjacent.
        q, k = self.q_proj, self.k_proj
        weight = pair_up(torch.cat((q.weight, k.weight)), 2 * heads)
        bias = None if q.bias is None or k.bias is None else pair_up(torch.cat((q.bias, k.bias)), 2 * heads)
        both = linear(x, weight, bias).unflatten(-1, (2 * heads, -1))
        if self.config.traits.extra_norms:
            both = rms_norm(both, self.config.norm_eps)
        query, key = rotate(both, rotation).unflatten(2, (2, heads)).to(value.dtype).unbind(2)
        return query, key, value

    def project_together(self, x: Tensor) -> Tensor:
        layers = (self.q_proj, self.k_proj, self.v_proj)
        biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
        return linear(x, torch.cat([layer.weight for layer in layers]), torch.cat(biases) if biases else None)

    def project_out(self, mixed: Tensor, residual: Tensor | None) -> Tensor:
        return self.o_proj(mixed, residual)


class AimedProjection(Linear):
    """Makes queries or keys, with a bias that starts each head off looking a set distance back.

    Under rotary positions, a constant query and key score highest at the distance by which their phases differ.
    Starting head h at distance h + 1 hands a new model the preceding tokens, which it otherwise spends its first
    hundreds of updates learning to find. The bias is trained like any other.
    """

    def __init__(self, config: GPTConfig, queries: bool, strength: float) -> None:
        self.config = config
        self.queries = queries
        self.strength = strength
        super().__init__(config.n_embd, config.n_embd, 0.5 * config.n_embd**-0.5, config.attention_bias)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the weights and aim the heads."""
        super().reset_parameters()
        if self.bias is None:
            return
        distances = torch.arange(1, self.config.n_head + 1, device=self.bias.device) * self.queries
        turns = frequencies(self.config.head_width, self.config.rotary_base, self.bias.device)
        phases = -self.config.traits.rotation * distances[:, None] * turns
        aim = self.strength * torch.cat((phases.cos(), phases.sin()), dim=1).flatten()
        self.bias.copy_(placed_like(self.bias, aim))


class ValueProjection(Linear):
    """Starts by multiplying the size of its input by `scale`; one that `copies`, as a multiple of the identity."""

    def __init__(self, config: GPTConfig, copies: bool, scale: float) -> None:
        self.gain = _COPY_GAIN * scale if copies else None
        super().__init__(config.n_embd, config.n_embd, scale * config.n_embd**-0.5, config.attention_bias)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw or set the weights."""
        super().reset_parameters()
        if self.gain is not None:
            identity = torch.eye(len(self.weight), device=self.weight.device)
            self.weight.copy_(placed_like(self.weight, self.gain * identity))
