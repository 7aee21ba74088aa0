"""Runs a GGUF file by llama.cpp's rules, from nothing but the file, so that an export can be checked without it."""

from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from torch.nn import functional as F


class Replay:
    """Reads each weight when it is needed, so it takes little memory."""

    def __init__(self, path: Path) -> None:
        self._reader = gguf.GGUFReader(path)
        self._tensors = {tensor.name: tensor for tensor in self._reader.tensors}
        self._architecture = self._reader.fields["general.architecture"].contents()

    def logits(self, ids: Tensor) -> Tensor:
        """The scores after each of a row of tokens."""
        x = self._weight("token_embd.weight")[ids]
        if self._architecture == "gpt2":
            x = x + self._weight("position_embd.weight")[: len(ids)]
        for index in range(self._setting("block_count")):
            block = f"blk.{index}"
            x = x + self._attention(self._norm(x, f"{block}.attn_norm"), block)
            x = x + self._feed_forward(self._norm(x, f"{block}.ffn_norm"), block)
        head = "output" if "output.weight" in self._tensors else "token_embd"
        return self._linear(self._norm(x, "output_norm"), head)

    def _attention(self, x: Tensor, block: str) -> Tensor:
        if self._architecture == "gpt2":
            parts = self._linear(x, f"{block}.attn_qkv").chunk(3, dim=-1)
        else:
            parts = tuple(self._linear(x, f"{block}.attn_{part}") for part in "qkv")
        head_width = self._setting("attention.key_length")
        query, key, value = (part.unflatten(-1, (-1, head_width)).transpose(0, 1) for part in parts)
        if self._architecture == "qwen3":
            query = self._norm(query, f"{block}.attn_q_norm")
            key = self._norm(key, f"{block}.attn_k_norm")
        if self._architecture != "gpt2":
            query = self._rotate(query)
            key = self._rotate(key)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return self._linear(mixed.transpose(0, 1).flatten(1), f"{block}.attn_output")

    def _rotate(self, x: Tensor) -> Tensor:
        positions, width = x.shape[1:]
        turns = self._setting("rope.freq_base") ** -(torch.arange(0, width, 2) / width)
        if "rope_freqs.weight" in self._tensors:
            turns = turns / self._weight("rope_freqs.weight")
        angles = torch.arange(positions)[:, None] * turns
        first, second = (x[..., 0::2], x[..., 1::2]) if self._architecture == "llama" else x.chunk(2, dim=-1)
        # Queries and keys come out in the same order, which is all that their product needs.
        return torch.cat(
            (first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()), 2
        )

    def _feed_forward(self, x: Tensor, block: str) -> Tensor:
        hidden = self._linear(x, f"{block}.ffn_up")
        if self._architecture == "gpt2":
            hidden = F.gelu(hidden, approximate="tanh")
        else:
            hidden = hidden * F.silu(self._linear(x, f"{block}.ffn_gate"))
        return self._linear(hidden, f"{block}.ffn_down")

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight = self._weight(f"{name}.weight")
        if self._architecture == "gpt2":
            eps = self._setting("attention.layer_norm_epsilon")
            return F.layer_norm(x, weight.shape, weight, self._weight(f"{name}.bias"), eps)
        return F.rms_norm(x, weight.shape, weight, self._setting("attention.layer_norm_rms_epsilon"))

    def _linear(self, x: Tensor, name: str) -> Tensor:
        bias = self._weight(f"{name}.bias") if f"{name}.bias" in self._tensors else None
        return F.linear(x, self._weight(f"{name}.weight"), bias)

    def _weight(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))

    def _setting(self, name: str) -> Any:
        return self._reader.fields[f"{self._architecture}.{name}"].contents()
