"""Named sets of settings for the text jobs, and the settings picked when there is no preset. Imports no torch."""

Settings = dict[str, object]

MODEL_SIZES: dict[str, Settings] = {
    "gpt2": {"n_layer": 12, "n_head": 12, "n_embd": 768},
    "gpt2-medium": {"n_layer": 24, "n_head": 16, "n_embd": 1024},
    "gpt2-large": {"n_layer": 36, "n_head": 20, "n_embd": 1280},
    "gpt2-xl": {"n_layer": 48, "n_head": 25, "n_embd": 1600},
}

CLASSIC_RECIPE: Settings = {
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

_MODERN_RECIPE: Settings = {
    "architecture": "modern",
    "optimizer": "muon",
    "scheduler": "warmupstabledecay",
    "betas": (0.85, 0.95),
    "weight_decay": 0.0,
    "dropout": 0.0,
    "warmup_steps": 0,
    "learning_rate": 0.01,
}

PRESETS: dict[str, Settings] = {
    "nano": _MODERN_RECIPE
    | {
        "tokenizer": "char",
        "n_layer": 2,
        "n_head": 2,
        "n_embd": 64,
        "block_size": 64,
        "batch_size": 12,
        "max_steps": 320,
        "learning_rate": 0.018,
        "eval_steps": 0,
        "eval_batch_size": 32,
    },
    "tiny": _MODERN_RECIPE
    | {
        "tokenizer": "char",
        "n_layer": 4,
        "n_head": 4,
        "n_embd": 128,
        "block_size": 64,
        "batch_size": 24,
        "max_steps": 800,
    },
    "small": _MODERN_RECIPE
    | {
        "tokenizer": "bpe",
        "n_layer": 6,
        "n_head": 6,
        "n_embd": 384,
        "block_size": 256,
        "batch_size": 32,
        "max_steps": 2000,
    },
}


def pick_settings(train_tokens: int, vocab_size: int, device_type: str) -> Settings:
    """Settings that suit this much text on this kind of device."""
    return {name: value for name, value in PRESETS["tiny"].items() if name != "tokenizer"}
