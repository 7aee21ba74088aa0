"""The architecture and shape of a GPT, and the config.json that means the same to transformers.

Nothing here imports torch, so that settings can be checked at once.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from stoker.runtime.errors import InputError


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


ARCHITECTURES = {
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


_QUANTIZATION_BLOCK = 32


@dataclass(frozen=True)
class GPTConfig:
    """Everything that decides what a `GPT` computes. The defaults are GPT-2's smallest published size."""

    architecture: str = "gpt2"
    vocab_size: int = 50257
    block_size: int = 1024
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    dropout: float = 0.0
    n_inner: int | None = None
    """Width of the feed-forward layers; when None, so that they hold about eight times `n_embd` squared weights."""
    norm_eps: float = 1e-5
    tie_embeddings: bool | None = None
    """Whether the head is the token embedding; when None, it is in `gpt2` only."""
    rope_theta: float | None = None
    """Base of the rotary frequencies; fitted to `block_size` when None."""
    attention_bias: bool = True
    """Whether the attention projections have biases. They always do in `gpt2`."""
    logit_cap: float | None = None
    """Logits are squashed into plus or minus this value (`modern` only)."""

    def __post_init__(self) -> None:
        if self.architecture not in ARCHITECTURES:
            raise InputError(f"Unknown architecture {self.architecture!r}. Choose from: {', '.join(ARCHITECTURES)}.")
        for name in ("vocab_size", "block_size", "n_layer", "n_head", "n_embd", "n_inner"):
            value = getattr(self, name)
            if not (isinstance(value, int) and value > 0) and (name, value) != ("n_inner", None):
                raise InputError(f"--{name.replace('_', '-')} must be a whole number above 0, not {value!r}.")
        for name in ("norm_eps", "rope_theta", "logit_cap"):
            value = getattr(self, name)
            if not (isinstance(value, int | float) and value > 0) and (value is not None or name == "norm_eps"):
                raise InputError(f"{name} must be a number above 0, not {value!r}.")
        if not 0 <= self.dropout < 1:
            raise InputError(f"--dropout must be at least 0 and below 1, not {self.dropout}.")
        if self.logit_cap is not None and self.architecture != "modern":
            raise InputError(
                f"The {self.architecture} architecture has no logit cap. Leave it out, or use the modern architecture."
            )
        self._check_heads()

    def _check_heads(self) -> None:
        # Rotary positions turn a head's features in pairs.
        multiple = self.n_head * (2 if self.traits.rotation else 1)
        if self.n_embd % multiple == 0:
            return
        cause = "is not divisible by" if self.n_embd % self.n_head else "gives an odd width to each of"
        raise InputError(
            f"A width of {self.n_embd} (--n-embd) {cause} {self.n_head} heads (--n-head). "
            f"Use a multiple of {multiple}, such as {self.n_embd + -self.n_embd % multiple}, or change the heads."
        )

    @property
    def traits(self) -> Architecture:
        """What `architecture` stands for."""
        return ARCHITECTURES[self.architecture]

    @property
    def head_width(self) -> int:
        """Features per attention head."""
        return self.n_embd // self.n_head

    @property
    def inner_width(self) -> int:
        """Width of the feed-forward layers."""
        if not self.traits.gated:
            return self.n_inner or 4 * self.n_embd
        # llama.cpp quantizes only rows that are whole blocks.
        return self.n_inner or _QUANTIZATION_BLOCK * max(1, round(8 / 3 * self.n_embd / _QUANTIZATION_BLOCK))

    @property
    def tied(self) -> bool:
        """Whether the head is the token embedding."""
        return self.architecture == "gpt2" if self.tie_embeddings is None else self.tie_embeddings

    @property
    def rotary_base(self) -> float:
        """Base of the rotary frequencies: unless it is set, about 10 at 64 positions and the usual 10,000 at 2,048.

        In a short context the slow frequencies of a large base would hardly turn, and so tell no positions apart.
        """
        return self.rope_theta or max(10.0, (self.block_size / 20) ** 2)


# The only values of these options that our architectures compute. They are transformers' defaults too.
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
    traits = config.traits
    shared = {
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tied,
        "dtype": "float32",
        "model_type": traits.model_type,
        "architectures": [traits.stock_class],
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
                "activation_function": traits.activation,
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
        "hidden_act": traits.activation,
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
    activation = ARCHITECTURES[architecture].activation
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
