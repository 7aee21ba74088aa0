"""The families of our GPT, as configuration. Each follows the definition and the names of a class of transformers."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What sets a family apart. The names of a module's parts are listed in the order in which it uses them."""

    model_type: str
    stock_class: str
    rotation: Literal[-1, 0, 1]
    """The direction in which positions turn queries and keys. With 0 they are learned instead, as in GPT-2."""
    norm: Literal["layer", "rms", "weightless_rms"]
    extra_norms: bool = False
    """Whether the embedding, the queries and the keys are normalised too."""
    activation: Literal["gelu_new", "relu2", "silu"]
    gated: bool = False
    trunk_name: str = "model"
    trunk_parts: tuple[str, ...] = ("embed_tokens", "rotary_emb", "layers", "norm")
    block_parts: tuple[str, ...] = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
    feed_forward_parts: tuple[str, ...]


LAYOUTS = {
    "gpt2": Architecture(
        model_type="gpt2",
        stock_class="GPT2LMHeadModel",
        rotation=0,
        norm="layer",
        activation="gelu_new",
        trunk_name="transformer",
        trunk_parts=("wte", "wpe", "h", "ln_f"),
        block_parts=("ln_1", "attn", "ln_2", "mlp"),
        feed_forward_parts=("c_fc", "c_proj"),
    ),
    "modern": Architecture(
        model_type="nanochat",
        stock_class="NanoChatForCausalLM",
        rotation=-1,
        norm="weightless_rms",
        extra_norms=True,
        activation="relu2",
        feed_forward_parts=("fc1", "fc2"),
    ),
    "llama": Architecture(
        model_type="llama",
        stock_class="LlamaForCausalLM",
        rotation=1,
        norm="rms",
        activation="silu",
        gated=True,
        feed_forward_parts=("gate_proj", "up_proj", "down_proj"),
    ),
}
