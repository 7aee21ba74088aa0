"""Named sets of settings for the text tasks, and the settings picked when there is no preset. Imports no torch."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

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

LR_SCALES: Recipe = {"embedding_lr_scale": 3.0, "head_lr_scale": 0.5}
"""Every update moves all of the head, and few rows of the embedding."""
FOR_SHORT_RUNS: Recipe = {"init": "text", "betas": (0.5, 0.99), "momentum": 0.8, **LR_SCALES}
"""A run of a few thousand small updates changes too fast for long averages of its gradients to help."""


class _Size(NamedTuple):
    """A `llama` model with the batch and the learning rate that suit it."""

    n_layer: int
    n_head: int
    n_embd: int
    block_size: int
    batch_size: int
    gradient_accumulation: int
    learning_rate: float
    warmup_steps: int | None
    n_inner: int | None = None

    @property
    def hidden_weights(self) -> int:
        return self.n_layer * self.n_embd * (4 * self.n_embd + (3 * self.n_inner if self.n_inner else 8 * self.n_embd))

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
        shared = {"architecture": "llama", "optimizer": "muon", "scheduler": "warmupstabledecay", "weight_decay": 0.05}
        return shared | self._asdict() | changes

    def fitted_recipe(self, **changes: object) -> Recipe:
        """With what the ladder found, for the sizes that it reached."""
        return self.recipe(**changes) | (FOR_SHORT_RUNS if self.hidden_weights <= _SMALL.hidden_weights else {})


_NANO = _Size(2, 2, 64, 64, 32, 1, 0.025, 0)
_TINY = _Size(3, 4, 128, 128, 16, 1, 0.012, 0)
_SMALL = _Size(4, 4, 256, 256, 16, 1, 0.008, None)
_MEDIUM = _Size(8, 8, 512, 512, 16, 2, 0.004, None)
_LARGE = _Size(12, 6, 768, 1024, 8, 16, 0.003, None)

PRESETS: dict[str, Recipe] = {
    "nano": _NANO.recipe(tokenizer="char", max_steps=125, betas=(0.8, 0.95), weight_decay=0.0, eval_steps=0),
    "tiny": _TINY.recipe(tokenizer="char", max_steps=800, block_size=64, batch_size=24, learning_rate=0.01),
    "small": _SMALL.fitted_recipe(num_epochs=2),
    "medium": _MEDIUM.recipe(num_epochs=1),
    "large": _LARGE.recipe(num_epochs=1),
}

# The rule for --time-budget and for a run with no flags. Its constants for CPUs come from benchmarks/ladder.py.
CPU_FLOPS = 1.14e13
"""A CPU's run with no flags: arithmetic for a minute or two. A fixed number, so that every machine picks alike."""
_SIZES = (
    _Size(2, 2, 64, 64, 16, 1, 0.018, 0, n_inner=96),
    _Size(2, 3, 96, 128, 16, 1, 0.014, 0, n_inner=128),
    _Size(3, 4, 128, 128, 16, 1, 0.012, 0, n_inner=192),
    _Size(4, 3, 192, 128, 16, 1, 0.01, 0, n_inner=256),
    _SMALL,
    _MEDIUM,
    _Size(10, 10, 640, 1024, 8, 8, 0.0035, None),
    _LARGE,
    _Size(16, 8, 1024, 1024, 8, 32, 0.0025, None),
    _Size(20, 10, 1280, 1024, 8, 64, 0.002, None),
)
_ACCELERATOR_SECONDS = 3600
"""The most that a run with no flags takes, on one device."""
_MOST_EPOCHS = 4
_MOST_EPOCHS_ON_A_CPU = 3
MOST_DECAY = 0.3
_MOST_DECAY_ON_A_CPU = 1.0
"""More weight decay helps a small llama on repeated text. A model for keywords then learns far more slowly."""
_LONGER_CONTEXT = 4
MOST_EPOCHS_IN_A_BUDGET = 8
_FEWEST_UPDATES = 200
_TOKENS_PER_WEIGHT = {2e14: 3.5, 1e18: 12.0}
"""At so many FLOPs: as found on CPUs, and as nanochat found on GPUs. A power law joins the two."""
_TEXT_PER_WEIGHT = 0.5
_VOCABULARY = 4096
_FLOPS_FOR_VOCABULARY = (1e12, 2e13)
"""It suits all runs between these. Outside, it follows the cube root of the FLOPs."""
_UPDATES = (400, 2000)
"""A size's own batch suits a run of between so many."""
_BATCH_GROWTH = 0.383
"""Beyond that, the batch grows as this power of the tokens, as nanochat's does."""
_FEWEST_TOKENS_PER_UPDATE = 512
_SHARE_OF_MEMORY = 0.4
"""For the weights with their optimizer state, and as much again for a micro-batch's activations."""


def flops_per_token(recipe: Mapping[str, Any], vocab_size: int) -> int:
    """Of training a `llama` model, by the usual count."""
    shape: dict[str, Any] = {name: recipe.get(name) for name in _Size._fields}
    return _Size(**shape).flops_per_token(vocab_size)


def pick_for_cpu(train_tokens: int, vocab_size: int) -> Recipe:
    """The model and the whole run for a minute or two of a CPU."""
    return _pick_whole_run(train_tokens, vocab_size, CPU_FLOPS, None, _MOST_EPOCHS_ON_A_CPU, _MOST_DECAY_ON_A_CPU)


def pick_for_accelerator(train_tokens: int, vocab_size: int, flops_per_second: float, memory: float) -> Recipe:
    """The same for an hour of one such device."""
    return _pick_whole_run(
        train_tokens, vocab_size, _ACCELERATOR_SECONDS * flops_per_second, memory, _MOST_EPOCHS, MOST_DECAY
    )


def pick_for_budget(train_tokens: int, vocab_size: int, flops: float, memory: float | None = None) -> Recipe:
    """The model and the update for `flops`, with `memory` bytes on each accelerator. The clock sets the length."""
    size, tokens = _size_and_tokens(train_tokens, vocab_size, flops, memory, MOST_EPOCHS_IN_A_BUDGET * train_tokens)
    return size.fitted_recipe(weight_decay=min(_weight_decay(size, tokens, train_tokens, vocab_size), MOST_DECAY))


def with_longer_context(recipe: Mapping[str, Any]) -> Recipe:
    """The same update in fewer and longer examples, from which a model of middling size gains more than they cost."""
    if recipe["block_size"] != 128 or recipe["n_embd"] < 128 or recipe["batch_size"] < 4 * _LONGER_CONTEXT:
        return dict(recipe)
    return {
        **recipe,
        "block_size": recipe["block_size"] * _LONGER_CONTEXT,
        "batch_size": recipe["batch_size"] // _LONGER_CONTEXT,
        "n_head": recipe["n_embd"] // 64,  # Wide heads make attention cheaper.
    }


def largest_vocabulary(flops: float) -> int:
    """For a run of `flops`. The head's work grows with it, and rare tokens need time to be learnt."""
    low, high = _FLOPS_FOR_VOCABULARY
    share = max(flops, 1) / min(max(flops, low), high)
    return max(2 ** round(math.log2(_VOCABULARY * share ** (1 / 3))), 512)


def _pick_whole_run(
    train_tokens: int, vocab_size: int, flops: float, memory: float | None, epochs: int, most_decay: float
) -> Recipe:
    """What a budget picks, ended where the text would only be learnt by heart."""
    size, tokens = _size_and_tokens(train_tokens, vocab_size, flops, memory, epochs * train_tokens)
    updates = max(_FEWEST_UPDATES, int(round(tokens / size.tokens_per_update, -1)))
    decay = _weight_decay(size, updates * size.tokens_per_update, train_tokens, vocab_size)
    return size.fitted_recipe(max_steps=updates, weight_decay=min(decay, most_decay))


def _size_and_tokens(
    train_tokens: int, vocab_size: int, flops: float, memory: float | None, most_tokens: float
) -> tuple[_Size, float]:
    size = _largest_size(train_tokens, vocab_size, flops, memory or math.inf)
    tokens = min(flops / size.flops_per_token(vocab_size), most_tokens)
    return _filling_memory(_with_batch_for(size, tokens, train_tokens), vocab_size, memory or 0), tokens


def _largest_size(train_tokens: int, vocab_size: int, flops: float, memory: float) -> _Size:
    """The largest model that `flops` can train, that there is enough text for, and that fits."""

    def suits(size: _Size) -> bool:
        return (
            flops / size.flops_per_token(vocab_size) >= _tokens_per_weight(flops) * size.hidden_weights
            and train_tokens >= _TEXT_PER_WEIGHT * size.hidden_weights
            and size.state_bytes(vocab_size) <= _SHARE_OF_MEMORY * memory
        )

    return next((size for size in reversed(_SIZES) if suits(size)), _SIZES[0])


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
    updates = min(tokens, _MOST_EPOCHS * train_tokens) / size.tokens_per_update
    if updates > most:
        examples *= 2 ** math.floor(_BATCH_GROWTH * math.log2(updates / most))
    batch_size = min(size.batch_size, examples)
    learning_rate = round(size.learning_rate * math.sqrt(examples / own), 4)
    return size._replace(
        batch_size=batch_size, gradient_accumulation=examples // batch_size, learning_rate=learning_rate
    )


def _filling_memory(size: _Size, vocab_size: int, memory: float) -> _Size:
    """The same update in fewer micro-batches, which an accelerator takes faster."""
    room = _SHARE_OF_MEMORY * memory
    while size.gradient_accumulation % 2 == 0 and 2 * size.activation_bytes(vocab_size) <= room:
        size = size._replace(batch_size=2 * size.batch_size, gradient_accumulation=size.gradient_accumulation // 2)
    return size


def _weight_decay(size: _Size, tokens: float, train_tokens: int, vocab_size: int) -> float:
    """Text that comes round again and again gets learnt by heart, which more decay holds back."""
    if tokens <= 2.5 * train_tokens or vocab_size <= 1000:
        return 0.05
    # Decay forgets within 1 / (learning rate * decay) updates. Less than a quarter of the run is too soon.
    return round(max(4 * size.tokens_per_update / (size.learning_rate * tokens), 0.05), 2)
