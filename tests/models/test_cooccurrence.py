"""A model that starts from its text already knows which token follows which."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from stoker.models.gpt import cooccurrence
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.model import GPT


def started(texts, vocab_size, architecture="modern", width=32):
    torch.manual_seed(0)
    model = GPT(GPTConfig(architecture, vocab_size, block_size=64, n_layer=1, n_head=2, n_embd=width))
    cooccurrence.start_from_text(model, texts)
    return model


def chain(length, seed):
    """Tokens below 40, each of which is followed by one of two."""
    steps = np.random.default_rng(seed).integers(2, size=length)
    tokens = [0]
    for step in steps:
        tokens.append((7 * tokens[-1] + 3 + 11 * step) % 40)
    return np.array(tokens, np.uint16)


@pytest.mark.parametrize("architecture", ["modern", "llama"])
def test_it_predicts_new_text_better_than_the_frequencies_of_its_tokens(architecture):
    model = started([chain(5000, 0)], 300, architecture)
    ids = torch.from_numpy(chain(639, 1).astype(np.int64)).view(10, 64)
    assert model(ids, labels=ids).loss < math.log(40) - 0.5


def test_the_factors_give_the_best_approximation_of_their_rank():
    torch.manual_seed(0)
    matrix = torch.randn(50, 4) @ torch.randn(4, 50) + 0.01 * torch.randn(50, 50)
    rows, columns = torch.ones(50, 50).nonzero()[torch.randperm(2500)].T
    left, right = cooccurrence._factors(cooccurrence._Sparse(rows, columns, matrix[rows, columns]), 50, 4)
    u, strengths, v = torch.linalg.svd(matrix.double())
    assert_close(left @ right.T, u[:, :4] * strengths[:4] @ v[:4], atol=1e-4, rtol=0)
    assert_close(left.T @ left, right.T @ right)


@pytest.mark.parametrize(("tokens", "vocab_size", "width"), [([0, 0], 1, 4), ([1, 2], 500, 8), ([3, 1] * 50, 5, 320)])
def test_any_text_and_shape_give_finite_weights_that_tell_the_tokens_apart(tokens, vocab_size, width):
    model = started([np.array(tokens)], vocab_size, width=width)
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert len(model.get_input_embeddings().weight.unique(dim=0)) == vocab_size


def test_a_long_text_is_sampled_from_end_to_end_and_each_source_alike(monkeypatch):
    monkeypatch.setattr(cooccurrence, "_MOST_TOKENS", 1024)
    sample = cooccurrence._sample([np.arange(100_000), -1 - np.arange(1000)])
    assert (len(sample), (sample < 0).sum()) == (1024, 512)
    assert sample.max() > 98_000
