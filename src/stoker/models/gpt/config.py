"""The shape of a GPT, in any layout. Imports no torch, so that settings can be checked at once."""

from dataclasses import dataclass

from stoker.models.gpt.architectures import LAYOUTS, Architecture
from stoker.runtime.errors import InputError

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
        if self.architecture not in LAYOUTS:
            raise InputError(f"Unknown architecture {self.architecture!r}. Choose from: {', '.join(LAYOUTS)}.")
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
                f"The {self.architecture} layout has no logit cap. Leave it out, or use the modern layout."
            )
        self._check_heads()

    def _check_heads(self) -> None:
        # Rotary positions turn a head's features in pairs.
        multiple = self.n_head * (2 if self.layout.rotation else 1)
        if self.n_embd % multiple == 0:
            return
        cause = "is not divisible by" if self.n_embd % self.n_head else "gives an odd width to each of"
        raise InputError(
            f"A width of {self.n_embd} (--n-embd) {cause} {self.n_head} heads (--n-head). "
            f"Use a multiple of {multiple}, such as {self.n_embd + -self.n_embd % multiple}, or change the heads."
        )

    @property
    def layout(self) -> Architecture:
        """What `architecture` stands for."""
        return LAYOUTS[self.architecture]

    @property
    def head_width(self) -> int:
        """Features per attention head."""
        return self.n_embd // self.n_head

    @property
    def inner_width(self) -> int:
        """Width of the feed-forward layers."""
        if not self.layout.gated:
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
