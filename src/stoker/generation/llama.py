"""Decoding a Llama, Mistral or Qwen on a CPU in one call of C for each step, with any LoRA adapter unmerged.

Its twin in PyTorch is `StockDecoder`. The tables here have the layout of the structures in kernels/native/decoding.c.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoker.generation.kv_cache import CachedDecoder, Segment, spans_of
from stoker.kernels.matmul import compute_dtype
from stoker.kernels.native import Kernels, kernels_for, table
from stoker.models.huggingface.loading import is_llama_like

_LEAST_ROOM = 128

Fields = list[Tensor | int]


class UnsupportedLayerError(Exception):
    """The model has a part that the kernels would not compute as the part itself does."""


class LlamaDecoder(CachedDecoder):
    """A row's logits are the same to the bit, whatever else is in the batch or in the cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not is_llama_like(model, "ForCausalLM") or model.config.hidden_act != "silu":
            raise UnsupportedLayerError
        self._model, self._trunk = model, model.model
        skipped = set(model.modules()) - set(self._trunk.embed_tokens.modules())
        dtype = compute_dtype(self._trunk.norm.weight)
        kernels = kernels_for(dtype, self._trunk.norm.weight)
        if kernels is None or any(module._forward_hooks or module._forward_pre_hooks for module in skipped):
            raise UnsupportedLayerError
        self._kernels: Kernels = kernels
        config = model.config
        self._head_width = self._trunk.layers[0].self_attn.head_dim
        ranks = [len(weight) for name, weight in model.named_parameters() if ".lora_A." in name]
        sizes = (config.hidden_size, config.intermediate_size, config.num_attention_heads * self._head_width)
        self._widest = max(*sizes, *ranks, _LEAST_ROOM)
        self._blocks = table([self._block(block) for block in self._trunk.layers])
        self._last_norm = table([self._norm(self._trunk.norm)])
        self._head = None
        with suppress(UnsupportedLayerError):  # Such as a head with trained rows, which is then called as it is.
            self._head = table([self._linear(model.lm_head)])
        self._slot = torch.empty(0, config.num_key_value_heads * self._head_width, dtype=dtype)

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        kernels, layers = self._kernels, len(self._blocks)
        stream = self._trunk.embed_tokens(
            torch.tensor([token for segment in segments for token in segment.tokens])
        ).float()
        positions = torch.from_numpy(np.concatenate([segment.positions for segment in segments]))
        cosines, sines = self._trunk.rotary_emb(stream, positions[None])
        caches = table([[self.storage(number, self._slot) for number in range(2 * layers)]])
        (tokens, width), longest = stream.shape, max(len(segment.slots) for segment in segments)
        x = stream.new_empty(tokens * self._widest, dtype=kernels.dtype)
        spare = stream.new_empty(4, tokens * self._widest)
        kernels.call(
            "decode_blocks",
            *(*spans_of(segments), kernels.scratch("decode", longest), tokens, longest),
            *(self._blocks, layers, self._last_norm, caches, stream),
            *(cosines.contiguous(), sines.contiguous(), x, spare, self._widest, self._head_width),
        )
        last = x[: tokens * width].view(tokens, width)[np.cumsum([len(segment.tokens) for segment in segments]) - 1]
        if self._head is None:
            return self._model.lm_head(last).float()
        logits = stream.new_empty(len(segments), self._model.lm_head.out_features)
        kernels.call("decode_head", self._head, last, spare, logits, len(segments))
        return logits

    def _block(self, block: Any) -> Fields:
        attention, mlp = block.self_attn, block.mlp
        of_heads = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
        norms = (block.input_layernorm, *of_heads, block.post_attention_layernorm)
        linears = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
        linears += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        config = self._model.config
        window = config.sliding_window if config.model_type == "mistral" else getattr(attention, "sliding_window", 0)
        return [*chain(*map(self._norm, norms), *map(self._linear, linears)), window or 0]

    def _norm(self, norm: Any) -> Fields:
        if norm is None:
            return [*self._matrix(None), 0]
        if not type(norm).__name__.endswith("RMSNorm"):
            raise UnsupportedLayerError
        return [*self._matrix(norm.weight), _double(norm.variance_epsilon)]

    def _linear(self, layer: Any) -> Fields:
        down, up, scale = None, None, 0.0
        if type(layer).__module__ == "peft.tuners.lora.layer" and type(layer).__name__ == "Linear":
            if layer.lora_variant or layer.merged or list(layer.lora_A) != layer.active_adapters[:1]:
                raise UnsupportedLayerError
            [name] = layer.lora_A
            if layer.lora_B[name].bias is not None:
                raise UnsupportedLayerError
            if not layer.disable_adapters:
                down, up, scale = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
            layer = layer.base_layer
        if type(layer) is not nn.Linear:
            raise UnsupportedLayerError
        matrices = chain(*map(self._matrix, (layer.weight, layer.bias, down, up)))
        rounded = vars(layer).get("rounded") if down is None else None
        int8 = rounded.addresses if rounded and rounded.dtype == self._kernels.dtype else 0
        return [*matrices, *layer.weight.shape, 0 if down is None else len(down), _double(scale), int8]

    def _matrix(self, tensor: Tensor | None) -> Fields:
        if tensor is None:
            return [0, 0, 0, 0]
        if not (kernels_for(self._kernels.dtype, tensor) and tensor.is_contiguous()):
            raise UnsupportedLayerError
        return [tensor, tensor.shape[-1], 1, tensor.dtype == torch.float32]


def _double(value: float) -> int:
    """The integer with the same bits."""
    return int(np.float64(value).view(np.int64))
