"""Translation between `GPTConfig` and the config.json of transformers' GPT-2, NanoChat and Llama classes."""

from collections.abc import Mapping
from typing import Any

from stoker.models.gpt.architectures import LAYOUTS
from stoker.models.gpt.config import GPTConfig

# The only values of these options that our layouts compute. They are transformers' defaults too.
_GPT2_FIXED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "reorder_and_upcast_attn": False,
    "add_cross_attention": False,
}
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh")
_GPT2_DROPOUTS = ("embd_pdrop", "attn_pdrop", "resid_pdrop")
# Only a Llama that began as our GPT is read as one. Others keep transformers' class, and so its initial weights, its
# padding row and its order of parameters, on which their checkpoints depend.
_OURS = "stoker_layout"


def to_transformers(config: GPTConfig) -> dict[str, Any]:
    """The config.json with which stock transformers computes the same logits."""
    layout = config.layout
    shared = {
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tied,
        "dtype": "float32",
        "model_type": layout.model_type,
        "architectures": [layout.stock_class],
    }
    if config.architecture == "gpt2":
        return (
            shared
            | dict.fromkeys(_GPT2_DROPOUTS, config.dropout)
            | {
                "n_positions": config.block_size,
                "n_layer": config.n_layer,
                "n_head": config.n_head,
                "n_embd": config.n_embd,
                "n_inner": config.n_inner,
                "activation_function": layout.activation,
                "layer_norm_epsilon": config.norm_eps,
            }
        )
    rotary = {
        "max_position_embeddings": config.block_size,
        "num_hidden_layers": config.n_layer,
        "num_attention_heads": config.n_head,
        "num_key_value_heads": config.n_head,
        "hidden_size": config.n_embd,
        "intermediate_size": config.inner_width,
        "hidden_act": layout.activation,
        "rms_norm_eps": config.norm_eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rotary_base},
        "attention_bias": config.attention_bias,
        "attention_dropout": config.dropout,
    }
    if config.architecture == "modern":
        return shared | rotary | {"final_logit_softcapping": config.logit_cap}
    # Readers from before transformers 5 look for the base at the top, and would silently take 10,000.
    return shared | rotary | {"rope_theta": config.rotary_base, _OURS: config.architecture}


def from_transformers(stored: Mapping[str, Any], dropout: float | None = None) -> GPTConfig | None:
    """Our configuration for a config.json, or None when our GPT would not compute exactly that model.

    A key that is left out has transformers' default. `dropout`, when given, replaces the stored rates.
    """
    if "quantization_config" in stored or stored.get("pruned_heads"):
        return None
    if stored.get("model_type") == "gpt2":
        return _from_gpt2(stored, dropout)
    if stored.get("model_type") == "nanochat":
        return _from_rotary("modern", stored, dropout)
    if stored.get("model_type") == stored.get(_OURS) == "llama":
        return _from_rotary("llama", stored, dropout)
    return None


def _from_gpt2(stored: Mapping[str, Any], dropout: float | None) -> GPTConfig | None:
    rates = {stored.get(name, 0.1) for name in _GPT2_DROPOUTS} if dropout is None else {dropout}
    if (
        len(rates) > 1
        or stored.get("activation_function", "gelu_new") not in _TANH_GELUS
        or any(stored.get(name, value) != value for name, value in _GPT2_FIXED.items())
    ):
        return None
    return GPTConfig(
        architecture="gpt2",
        vocab_size=stored.get("vocab_size", 50257),
        block_size=stored.get("max_position_embeddings", stored.get("n_positions", 1024)),
        n_layer=stored.get("num_hidden_layers", stored.get("n_layer", 12)),
        n_head=stored.get("num_attention_heads", stored.get("n_head", 12)),
        n_embd=stored.get("hidden_size", stored.get("n_embd", 768)),
        dropout=rates.pop(),
        n_inner=stored.get("n_inner"),
        norm_eps=stored.get("layer_norm_epsilon", 1e-5),
        tie_embeddings=stored.get("tie_word_embeddings", True),
    )


def _from_rotary(architecture: str, stored: Mapping[str, Any], dropout: float | None) -> GPTConfig | None:
    activation = LAYOUTS[architecture].activation
    heads, width = stored.get("num_attention_heads", 6), stored.get("hidden_size", 768)
    rope = stored.get("rope_parameters") or {}
    base = rope.get("rope_theta", stored.get("rope_theta", 10000.0))
    if (
        stored.get("num_key_value_heads") not in (None, heads)
        or ("head_dim" in stored and stored["head_dim"] * heads != width)
        or stored.get("hidden_act", activation) != activation
        or stored.get("mlp_bias")
        or rope.get("rope_type", "default") != "default"
        or stored.get("rope_scaling")
        or base is None
    ):
        return None
    return GPTConfig(
        architecture=architecture,
        vocab_size=stored.get("vocab_size", 50304),
        block_size=stored.get("max_position_embeddings", 2048),
        n_layer=stored.get("num_hidden_layers", 12),
        n_head=heads,
        n_embd=width,
        dropout=stored.get("attention_dropout", 0.0) if dropout is None else dropout,
        n_inner=stored.get("intermediate_size", 8192),
        norm_eps=stored.get("rms_norm_eps", 1e-6),
        tie_embeddings=stored.get("tie_word_embeddings", False),
        rope_theta=base,
        attention_bias=stored.get("attention_bias", False),
        logit_cap=stored.get("final_logit_softcapping", 15.0) if architecture == "modern" else None,
    )
