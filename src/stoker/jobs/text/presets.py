"""Named sets of settings for the text jobs, and the settings picked when there is no preset. Imports no torch."""

import math
from typing import NamedTuple

Recipe = dict[str, object]
"""Values for settings, by the names of their fields."""

MODEL_SIZES: dict[str, Recipe] = {
    "gpt2": {"n_layer": 12, "n_head": 12, "n_embd": 768},
    "gpt2-medium": {"n_layer": 24, "n_head": 16, "n_embd": 1024},
    "gpt2-large": {"n_layer": 36, "n_head": 20, "n_embd": 1280},
    "gpt2-xl": {"n_layer": 48, "n_head": 25, "n_embd": 1600},
}

CLASSIC_RECIPE: Recipe = {
    "architecture": "gpt2",
    "tokenizer": "openai-community/gpt2",
    "block_size": 1024,
    "batch_size": 4,
    "gradient_accumulation": 8,
    "optimizer": "adamw",
    "learning_rate": 5e-4,
    "weight_decay": 0.01,
    "dropout": 0.1,
    "scheduler": "warmupcosine",
    "num_epochs": 1,
}


class _Size(NamedTuple):
    """A `modern` model with the batch and the rate that suit it."""

    n_layer: int
    n_head: int
    n_embd: int
    block_size: int
    batch_size: int
    gradient_accumulation: int
    learning_rate: float
    warmup_steps: int | None

    @property
    def hidden_weights(self) -> int:
        return 12 * self.n_layer * self.n_embd**2

    @property
    def tokens_per_update(self) -> int:
        return self.block_size * self.batch_size * self.gradient_accumulation

    def flops_per_token(self, vocab_size: int) -> int:
        return 6 * (self.hidden_weights + self.n_embd * (vocab_size + 2 * self.n_layer * self.block_size))

    def recipe(self, **changes: object) -> Recipe:
        shared = {"architecture": "modern", "optimizer": "muon", "scheduler": "warmupstabledecay", "weight_decay": 0.05}
        return shared | self._asdict() | changes


_NANO = _Size(2, 2, 64, 64, 32, 1, 0.025, 0)
_TINY = _Size(3, 4, 128, 128, 16, 1, 0.012, 0)
_SMALL = _Size(4, 4, 256, 256, 16, 1, 0.008, None)
_MEDIUM = _Size(8, 8, 512, 512, 16, 2, 0.004, None)
_LARGE = _Size(12, 6, 768, 1024, 8, 16, 0.003, None)

PRESETS: dict[str, Recipe] = {
    "nano": _NANO.recipe(tokenizer="char", max_steps=125, betas=(0.8, 0.95), weight_decay=0.0, eval_steps=0),
    "tiny": _TINY.recipe(tokenizer="char", max_steps=800, block_size=64, batch_size=24, learning_rate=0.01),
    "small": _SMALL.recipe(num_epochs=2),
    "medium": _MEDIUM.recipe(num_epochs=1),
    "large": _LARGE.recipe(num_epochs=1),
}

# Arithmetic for a few minutes on each kind of device. Fixed numbers, so that a command picks alike on every machine.
_FLOP_BUDGETS = {"cpu": 2e13, "mps": 2e14, "cuda": 1e16}
_MOST_PASSES = 4
_FEWEST_UPDATES = 200
_FEWEST_TOKENS_PER_WEIGHT = 2


def pick_settings(train_tokens: int, vocab_size: int, device_type: str) -> Recipe:
    """The largest model that this much text and a few minutes of this kind of device can train, and its recipe."""
    budget = _FLOP_BUDGETS.get(device_type, _FLOP_BUDGETS["mps"])

    def tokens_for(size: _Size) -> float:
        return min(budget / size.flops_per_token(vocab_size), _MOST_PASSES * train_tokens)

    sizes = (_LARGE, _MEDIUM, _SMALL, _TINY)
    size = next((size for size in sizes if tokens_for(size) >= _FEWEST_TOKENS_PER_WEIGHT * size.hidden_weights), _NANO)
    updates = max(_FEWEST_UPDATES, int(round(tokens_for(size) / size.tokens_per_update, -1)))
    passes = updates * size.tokens_per_update / max(1, train_tokens)
    return size.recipe(max_steps=updates, weight_decay=_weight_decay(passes, vocab_size))


# The rule for --time-budget. The runner then finds the number of updates by the clock.
_BUDGET_SIZES = (_NANO, _TINY, _Size(4, 3, 192, 128, 16, 1, 0.01, 0), _SMALL, _MEDIUM, _LARGE)
_BUDGET_TOKENS_PER_WEIGHT = 1.5
_BUDGET_UPDATES = 400
_FEWEST_TOKENS_PER_UPDATE = 512


def largest_vocabulary(flops: float) -> int:
    """For a time budget that buys `flops`. The head's work grows with it, and rare tokens need time to be learnt."""
    share = max(flops, 1) / _FLOP_BUDGETS["cpu"]
    return max(2 ** round(math.log2(4096 * share ** (1 / 3))), 512)


def pick_for_budget(train_tokens: int, vocab_size: int, flops: float) -> Recipe:
    """The largest model that `flops` can train, and that there is enough text for."""
    size = _NANO
    for larger in _BUDGET_SIZES[1:]:
        tokens = flops / larger.flops_per_token(vocab_size)
        is_short_of_text = train_tokens < larger.hidden_weights / 2
        if is_short_of_text or tokens < _BUDGET_TOKENS_PER_WEIGHT * larger.hidden_weights:
            break
        size = larger
    tokens = flops / size.flops_per_token(vocab_size)
    # A short run gains more from many updates than from large ones.
    batch_size = size.batch_size
    while batch_size * size.block_size > max(tokens / _BUDGET_UPDATES, _FEWEST_TOKENS_PER_UPDATE) and batch_size > 1:
        batch_size //= 2
    rate = round(size.learning_rate * math.sqrt(batch_size / size.batch_size), 4)
    weight_decay = _weight_decay(tokens / max(1, train_tokens), vocab_size)
    return size.recipe(batch_size=batch_size, learning_rate=rate, weight_decay=weight_decay)


def _weight_decay(passes: float, vocab_size: int) -> float:
    """Text that comes round again and again gets learnt by heart, which more decay holds back."""
    return 0.3 if passes > 3 and vocab_size > 1000 else 0.05
