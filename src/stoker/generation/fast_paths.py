"""Finds which of decoding's shortcuts are exact for a model, by writing a few tokens with each."""

from typing import Any

import torch
from torch import Tensor

from stoker.generation.context import Context, FastPaths, Window
from stoker.models.gpt.model import GPT
from stoker.models.huggingface.trial import in_fp32, is_rounding, on_trial, trial_rows
from stoker.runtime import console

_FASTEST_FIRST = [FastPaths(cache=True, padding=True), FastPaths(cache=True), FastPaths(padding=True)]
_LIMIT = 16
# Quantised layers round differently for one row than for several.
_SLACK_WHEN_QUANTISED = 200


def fast_paths_of(model: Any) -> FastPaths:
    """Measured once, and kept on the model. Call it before a model is sharded."""
    if isinstance(model, GPT):
        return _FASTEST_FIRST[0]
    if not hasattr(model, "decoding_shortcuts"):
        # Rounding can tip a router to another expert, but not on every draw of tokens.
        exact = (each for each in _FASTEST_FIRST if any(_is_exact(model, each, seed) for seed in range(2)))
        model.decoding_shortcuts = next(exact, FastPaths())
        if not model.decoding_shortcuts.cache:
            console.record("This model writes without a cache, which would change its logits.")
    return model.decoding_shortcuts


def _is_exact(model: Any, shortcuts: FastPaths, seed: int) -> bool:
    """Two rows are read, swap places as beams do, and grow by a token twice. Each must score as it does alone."""
    first, second, _ = trial_rows(model, seed).tolist()
    padding_id = getattr(model.config, "pad_token_id", None)
    if isinstance(padding_id, int) and 0 <= padding_id < len(model.get_input_embeddings().weight):
        first[1] = padding_id  # It may be an ordinary token to this tokenizer, and some families count it otherwise.
    rows = [first + second[4:], second[::-1][: 5 if shortcuts.padding else None] + first[4:]]
    try:
        with on_trial(model), in_fp32(model):
            context = Context(model, [Window(tuple(row[:-2])) for row in rows], _LIMIT, shortcuts)
            context.next_logits()
            context.advance([(1, rows[1][-2]), (0, rows[0][-2])])
            context.next_logits()
            context.advance([(0, rows[1][-1]), (1, rows[0][-1])])
            found = context.next_logits()
            expected = torch.stack([_last_logits(model, row, found.device) for row in reversed(rows)])
    except Exception:  # A family that cannot take a shortcut fails in a way of its own.
        return False
    slack = 1 if all(weight.is_floating_point() for weight in model.parameters()) else _SLACK_WHEN_QUANTISED
    return is_rounding(torch.where(found == expected, 0, found - expected) / slack, expected)


def _last_logits(model: Any, row: list[int], device: torch.device) -> Tensor:
    return model(input_ids=torch.tensor([row], device=device), use_cache=False).logits[0, -1].float()
