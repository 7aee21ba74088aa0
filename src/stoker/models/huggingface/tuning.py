"""A published model, made ready for tuning."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from stoker.generation.fast_paths import fast_paths_of
from stoker.models.huggingface.adapters import add_lora, load_adapter
from stoker.models.huggingface.layers import fuse_adapters, fuse_norms
from stoker.models.huggingface.scoring import score_targets_only
from stoker.models.language import load_with_transformers


def load_frozen(folder: Path, *, bf16: bool = False, in_4bit: bool = False, dropout: float | None = None) -> Any:
    """A base model to put an adapter on. It is always transformers' class: our GPT reads some weights directly."""
    model = load_with_transformers(folder, dropout, torch.bfloat16 if bf16 else torch.float32, in_4bit=in_4bit)
    return model.requires_grad_(False)


def with_new_adapter(
    model: Any, rank: int, alpha: float, targets: Sequence[str] = (), trained_tokens: Sequence[int] = ()
) -> Any:
    """The model with a LoRA adapter that changes nothing yet."""
    add_lora(model, rank, alpha, targets, trained_tokens)
    return ready_for_rows(model)


def with_stored_adapter(model: Any, folder: Path) -> Any:
    """The model with the adapter in `folder`, to be trained on."""
    load_adapter(model, folder, trainable=True)
    return ready_for_rows(model)


def ready_for_rows(model: Any) -> Any:
    """The model with every shortcut that is exact for it, in evaluation mode."""
    if hasattr(model, "peft_config"):
        fuse_adapters(model)
    fuse_norms(model)
    score_targets_only(model.eval())
    fast_paths_of(model)
    return model
