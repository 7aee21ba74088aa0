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

    def state_bytes(self, vocab_size: int) -> int:
        """Weights, gradients and two moments, in fp32."""
        return 16 * (self.hidden_weights + 2 * self.n_embd * vocab_size)

    def activation_bytes(self, vocab_size: int) -> int:
        """Of a micro-batch in half precision, with its logits and their gradient."""
        return self.batch_size * self.block_size * (34 * self.n_layer * self.n_embd + 8 * vocab_size)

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

# A CPU's run with no flags: arithmetic for a few minutes. A fixed number, so that every machine picks alike.
_CPU_FLOPS = 2e13
_CPU_TOKENS_PER_WEIGHT = 2

# The rule for --time-budget, and for an accelerator's run with no flags. All of its constants are here.
_SIZES = (
    _NANO,
    _TINY,
    _Size(4, 3, 192, 128, 16, 1, 0.01, 0),
    _SMALL,
    _MEDIUM,
    _Size(10, 10, 640, 1024, 8, 8, 0.0035, None),
    _LARGE,
    _Size(16, 8, 1024, 1024, 8, 32, 0.0025, None),
    _Size(20, 10, 1280, 1024, 8, 64, 0.002, None),
)
_ACCELERATOR_SECONDS = 3600
"""The most that a run with no flags takes, on one device."""
_MOST_PASSES = 4
_FEWEST_UPDATES = 200
_TOKENS_PER_WEIGHT = {2e14: 1.5, 1e18: 12.0}
"""At so many FLOPs: as found on CPUs, and as nanochat found on GPUs. A power law joins the two."""
_TEXT_PER_WEIGHT = 0.5
_UPDATES = (400, 2000)
"""A size's own batch suits a run of between so many."""
_BATCH_GROWTH = 0.383
"""Beyond that, the batch grows as this power of the tokens, as nanochat's does."""
_FEWEST_TOKENS_PER_UPDATE = 512
_SHARE_OF_MEMORY = 0.4
"""For the weights with their optimizer state, and as much again for a micro-batch's activations."""


def pick_for_cpu(train_tokens: int, vocab_size: int) -> Recipe:
    """The largest preset's shape that this much text and a few minutes of a CPU can train, and its recipe."""

    def tokens_for(size: _Size) -> float:
        return min(_CPU_FLOPS / size.flops_per_token(vocab_size), _MOST_PASSES * train_tokens)

    sizes = (_LARGE, _MEDIUM, _SMALL, _TINY)
    size = next((size for size in sizes if tokens_for(size) >= _CPU_TOKENS_PER_WEIGHT * size.hidden_weights), _NANO)
    return _with_length(size, tokens_for(size), train_tokens, vocab_size)


def pick_for_accelerator(train_tokens: int, vocab_size: int, flops_per_second: float, memory: float) -> Recipe:
    """What a budget of an hour picks for one such device, ended where the text would only be learnt by heart."""
    flops = _ACCELERATOR_SECONDS * flops_per_second
    size = _largest_size(train_tokens, vocab_size, flops, memory)
    tokens = min(flops / size.flops_per_token(vocab_size), _MOST_PASSES * train_tokens)
    size = _filling_memory(_with_batch_for(size, tokens, train_tokens), vocab_size, memory)
    return _with_length(size, tokens, train_tokens, vocab_size)


def pick_for_budget(train_tokens: int, vocab_size: int, flops: float, memory: float | None = None) -> Recipe:
    """The model and the update for `flops`, with `memory` bytes on each accelerator. The clock sets the length."""
    size = _largest_size(train_tokens, vocab_size, flops, memory or math.inf)
    tokens = flops / size.flops_per_token(vocab_size)
    size = _filling_memory(_with_batch_for(size, tokens, train_tokens), vocab_size, memory or 0)
    return size.recipe(weight_decay=_weight_decay(tokens / max(1, train_tokens), vocab_size))


def largest_vocabulary(flops: float) -> int:
    """For a time budget that buys `flops`. The head's work grows with it, and rare tokens need time to be learnt."""
    share = max(flops, 1) / _CPU_FLOPS
    return max(2 ** round(math.log2(4096 * share ** (1 / 3))), 512)


def _largest_size(train_tokens: int, vocab_size: int, flops: float, memory: float) -> _Size:
    """The largest model that `flops` can train, that there is enough text for, and that fits."""

    def suits(size: _Size) -> bool:
        return (
            flops / size.flops_per_token(vocab_size) >= _tokens_per_weight(flops) * size.hidden_weights
            and train_tokens >= _TEXT_PER_WEIGHT * size.hidden_weights
            and size.state_bytes(vocab_size) <= _SHARE_OF_MEMORY * memory
        )

    return next((size for size in reversed(_SIZES) if suits(size)), _NANO)


def _tokens_per_weight(flops: float) -> float:
    (low, fewest), (high, most) = _TOKENS_PER_WEIGHT.items()
    progress = math.log(min(max(flops, low), high) / low, high / low)
    return fewest * (most / fewest) ** progress


def _with_batch_for(size: _Size, tokens: float, train_tokens: int) -> _Size:
    """A short run gains more from many updates than from large ones, and a long one the reverse."""
    fewest, most = _UPDATES
    own = size.batch_size * size.gradient_accumulation
    examples = own
    while examples > 1 and examples * size.block_size > max(tokens / fewest, _FEWEST_TOKENS_PER_UPDATE):
        examples //= 2
    updates = min(tokens, _MOST_PASSES * train_tokens) / size.tokens_per_update
    if updates > most:
        examples *= 2 ** math.floor(_BATCH_GROWTH * math.log2(updates / most))
    batch_size = min(size.batch_size, examples)
    rate = round(size.learning_rate * math.sqrt(examples / own), 4)
    return size._replace(batch_size=batch_size, gradient_accumulation=examples // batch_size, learning_rate=rate)


def _filling_memory(size: _Size, vocab_size: int, memory: float) -> _Size:
    """The same update in fewer micro-batches, which an accelerator takes faster."""
    room = _SHARE_OF_MEMORY * memory
    while size.gradient_accumulation % 2 == 0 and 2 * size.activation_bytes(vocab_size) <= room:
        size = size._replace(batch_size=2 * size.batch_size, gradient_accumulation=size.gradient_accumulation // 2)
    return size


def _with_length(size: _Size, tokens: float, train_tokens: int, vocab_size: int) -> Recipe:
    updates = max(_FEWEST_UPDATES, int(round(tokens / size.tokens_per_update, -1)))
    passes = updates * size.tokens_per_update / max(1, train_tokens)
    return size.recipe(max_steps=updates, weight_decay=_weight_decay(passes, vocab_size))


def _weight_decay(passes: float, vocab_size: int) -> float:
    """Text that comes round again and again gets learnt by heart, which more decay holds back."""
    return 0.3 if passes > 3 and vocab_size > 1000 else 0.05
