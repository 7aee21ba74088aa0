"""A model's shape and weights under llama.cpp's names and conventions."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from stoker.kernels.rotary import frequencies, pair_up
from stoker.models.gpt.config import GPTConfig, to_transformers
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json
from stoker.runtime.run_folder import CONFIG

_ARCHITECTURES = {
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
OTHER_WAY = "Export a model folder instead, which transformers runs and llama.cpp's convert_hf_to_gguf.py may convert."


def architecture_of(folder: Path) -> str:
    """llama.cpp's name for the architecture of the model in `folder`."""
    kind = read_json(folder / CONFIG).get("model_type")
    if kind == "nanochat":
        raise InputError(
            "llama.cpp does not know the modern architecture. It runs a model from `stoker pretrain --architecture "
            "llama`. Export this one as a model folder, which transformers runs."
        )
    if not isinstance(kind, str) or kind not in _ARCHITECTURES:
        raise InputError(
            f"stoker writes GGUF for the architectures {', '.join(_ARCHITECTURES)}, not {kind}. {OTHER_WAY}"
        )
    return gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[kind]]


class Network:
    """A loaded model that llama.cpp can run. One with an option that would be lost is refused."""

    def __init__(self, model: Any) -> None:
        self.model = model
        ours = isinstance(model.config, GPTConfig)
        self.config: dict[str, Any] = to_transformers(model.config) if ours else model.config.to_dict()
        self.architecture = _ARCHITECTURES[self.config["model_type"]]
        self.is_gpt2 = self.architecture == gguf.MODEL_ARCH.GPT2
        self.layers: int = self.config["n_layer" if self.is_gpt2 else "num_hidden_layers"]
        self.heads: int = self.config["n_head" if self.is_gpt2 else "num_attention_heads"]
        self.width: int = self.config["n_embd" if self.is_gpt2 else "hidden_size"]
        self.context: int = self.config["n_positions" if self.is_gpt2 else "max_position_embeddings"]
        self.key_heads: int = self.config.get("num_key_value_heads") or self.heads
        self.head_width: int = self.config.get("head_dim") or self.width // self.heads
        self.rope: dict[str, Any] = self.config.get("rope_parameters") or {}
        if lost := self._lost_option():
            raise InputError(f"This model has {lost}, which stoker cannot carry over to GGUF. {OTHER_WAY}")

    def describe(self, writer: gguf.GGUFWriter) -> None:
        """Add the shape."""
        writer.add_context_length(self.context)
        writer.add_block_count(self.layers)
        writer.add_embedding_length(self.width)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.key_heads)
        writer.add_key_length(self.head_width)
        writer.add_value_length(self.head_width)
        if self.is_gpt2:
            writer.add_feed_forward_length(self.config["n_inner"] or 4 * self.width)
            writer.add_layer_norm_eps(self.config["layer_norm_epsilon"])
        else:
            writer.add_feed_forward_length(self.config["intermediate_size"])
            writer.add_layer_norm_rms_eps(self.config["rms_norm_eps"])
            writer.add_rope_dimension_count(self.head_width)
            writer.add_rope_freq_base(self.rope["rope_theta"])

    def tensors(self, vocab_size: int) -> Iterator[tuple[str, Tensor]]:
        """The weights. A tied head has no entry, and rows that pad the vocabulary are left out."""
        names = gguf.get_tensor_name_map(self.architecture, self.layers)
        for stock_name, parameter in self.model.named_parameters():
            name = names.get_name(stock_name, try_suffixes=(".weight", ".bias"))
            if name is None:
                raise InputError(f"llama.cpp has no place for this model's {stock_name}. {OTHER_WAY}")
            yield name, self._arranged(name.split(".")[-2], parameter.detach(), vocab_size)
        if self.rope.get("rope_type", "default") != "default":
            plain = frequencies(self.head_width, self.rope["rope_theta"], torch.device("cpu"))
            yield "rope_freqs.weight", plain / self.model.model.rotary_emb.inv_freq

    def _arranged(self, role: str, tensor: Tensor, vocab_size: int) -> Tensor:
        if role in ("token_embd", "output"):
            return tensor[:vocab_size]
        if self.is_gpt2 and tensor.dim() == 2 and role != "position_embd":
            return tensor.T
        # For Llama alone, llama.cpp turns neighbouring features together, and not a head's two halves.
        if self.architecture == gguf.MODEL_ARCH.LLAMA and role in ("attn_q", "attn_k"):
            return pair_up(tensor, self.heads if role == "attn_q" else self.key_heads)
        return tensor

    def _lost_option(self) -> str | None:
        config = self.config
        if self.is_gpt2:
            return None if isinstance(self.model.config, GPTConfig) else "another activation or scaling than GPT-2's"
        if config["hidden_act"] != "silu":
            return f"the activation {config['hidden_act']}"
        slides = "sliding_attention" in (config.get("layer_types") or ["sliding_attention"])
        if slides and (config.get("sliding_window") or self.context) < self.context:
            return "a sliding window"
        scalings = ("default", "linear", "llama3") if self.architecture == gguf.MODEL_ARCH.LLAMA else ("default",)
        if self.rope.get("rope_type", "default") not in scalings:
            return f"{self.rope['rope_type']} scaling of its rotary positions"
        if self.architecture == gguf.MODEL_ARCH.QWEN3 and config["attention_bias"]:
            return "biases in its attention"
        if self.architecture == gguf.MODEL_ARCH.QWEN2 and self.heads * self.head_width != self.width:
            return "heads that do not add up to its width"
        return None
