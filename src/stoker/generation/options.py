"""How to choose tokens. Nothing here imports torch."""

from dataclasses import dataclass

from stoker.runtime.errors import InputError

# Counted over a whole long text, even "the" would soon be out of reach.
PENALTY_WINDOW = 128


@dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    """Sampling with one beam, beam search with more. A temperature of 0 takes all chance out of either."""

    max_new_tokens: int = 200
    temperature: float = 0.8
    top_k: int = 0
    """Choose among this many likeliest tokens; 0 is all."""
    top_p: float = 1.0
    """Choose among the fewest tokens that hold this much probability."""
    num_samples: int = 1
    num_beams: int = 1
    length_penalty: float = 1.0
    """Beams are ranked by log-probability over length to this power, so more favours longer text."""
    no_repeat_ngram_size: int = 0
    """Never repeat an n-gram of this many tokens; 0 is off."""
    frequency_penalty: float = 0.0
    """Taken off a token's log-probability for each recent use of it. Punctuation is free."""
    seed: int = 0

    def __post_init__(self) -> None:
        least = {"max_new_tokens": 1, "num_samples": 1, "num_beams": 1}
        for name in (*least, "temperature", "top_k", "no_repeat_ngram_size", "frequency_penalty"):
            if not getattr(self, name) >= least.get(name, 0):
                raise InputError(f"{name} must be at least {least.get(name, 0)}, not {getattr(self, name)}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
