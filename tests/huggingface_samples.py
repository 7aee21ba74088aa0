"""Tiny models of transformers' families, rows that share their beginnings, and stock scores for them."""

import numpy as np
import torch
from torch.nn import functional as F

VOCABULARY = 96
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
PACKED = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 7},
    "qwen3": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gemma3_text": {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS | {"head_dim": 8, "sliding_window": 6},  # Attention sinks.
    "llama4_text": EXPERTS | {"head_dim": 8, "attention_chunk_size": 6, "intermediate_size_mlp": 48},
    "granite": {"logits_scaling": 4.0},
    "phi": {},  # A head with a bias.
    "gpt2": {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0},
    "nanochat": {},
}
PADDED = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "mamba": {"state_size": 4},
    "bloom": {},
}


def tiny_model(family, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | (PACKED | PADDED)[family] | options)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def sample_rows():
    """Rows with a common system prompt, among them a pair, a repeated row, and one that begins another."""
    random = np.random.default_rng(0)
    system, prompt = random.integers(1, VOCABULARY, 19), random.integers(1, VOCABULARY, 12)
    rows = [np.concatenate([system, random.integers(1, VOCABULARY, length)]) for length in (30, 6, 17)]
    rows += [np.concatenate([system, prompt, random.integers(1, VOCABULARY, length)]) for length in (9, 4)]
    rows += [rows[1], rows[0][:33], random.integers(1, VOCABULARY, 11)]
    return [(ids, (np.arange(len(ids)) >= len(ids) - 4) | (np.arange(len(ids)) % 9 == 5)) for ids in rows]


def log_probs_alone(model, rows):
    """Each row's summed log-probability of its targets, from a plain call on that row."""
    sums = []
    for ids, is_target in rows:
        ids = torch.tensor(ids)
        losses = F.cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none")
        sums.append(-losses[is_target[1:]].sum())
    return torch.stack(sums)


def loss_alone(model, rows):
    return -log_probs_alone(model, rows).sum() / sum(is_target[1:].sum() for _, is_target in rows)


def gradients(model, loss):
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    found = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return {name.removeprefix("base_model.model."): gradient for name, gradient in zip(trained, found, strict=True)}


@torch.no_grad()
def disturb(model):
    """Move all that is trained, since a new adapter does nothing and would equal any other."""
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(0.1 * torch.randn(weight.shape, generator=generator))
    return model
