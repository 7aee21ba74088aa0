"""Packed rows, against stock transformers on rows taken one at a time."""

import copy

import numpy as np
import pytest
import torch
from gpt_samples import sweep_but
from huggingface_samples import PACKED, PADDED, disturb, gradients, log_probs_alone, loss_alone, sample_rows, tiny_model
from hypothesis import given, strategies as st

from stoker.backends.blocks import recompute_blocks
from stoker.models.huggingface.packing import Pack
from stoker.models.huggingface.scoring import padded, score_targets_only
from stoker.models.huggingface.tuning import ready_for_rows

ROWS = sample_rows()


@given(st.lists(st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=70), min_size=1, max_size=8))
def test_a_pack_holds_each_beginning_once_and_a_token_sees_just_its_own_row(rows):
    pack = Pack([np.array(row) for row in rows])
    assert len(pack) == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    seen = {}
    for group in pack.blocks():
        for queries, keys, visible in zip(group.queries, group.keys, group.visible, strict=True):
            seen |= {query: keys[mask].tolist() for query, mask in zip(queries, visible, strict=True)}
    for row, places in zip(rows, pack.places, strict=True):
        assert pack.tokens[places].tolist() == row
        assert pack.positions[places].tolist() == list(range(len(row)))
        assert all(seen[place] == places[: position + 1].tolist() for position, place in enumerate(places))


@pytest.mark.parametrize("family", sweep_but([0, 3, 5, 12], PACKED | PADDED))
def test_an_update_equals_that_of_stock_transformers_on_rows_taken_alone(family):
    stock = disturb(tiny_model(family))
    model = ready_for_rows(copy.deepcopy(stock)).train()
    assert model.forward.packs == (family in PACKED)
    expected, loss = loss_alone(stock, ROWS), model(**padded(ROWS)).loss
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model, loss), gradients(stock, expected), rtol=1e-3, atol=2e-5)
    torch.testing.assert_close(model(**padded(ROWS), by_row=True).log_probs, log_probs_alone(stock, ROWS))
    ids = torch.tensor(ROWS[0][0])[None]
    torch.testing.assert_close(model(input_ids=ids).logits, stock(input_ids=ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "modern", "llama"])
@pytest.mark.parametrize(("rows", "packs"), [(ROWS, True), (ROWS[:1], False)])
def test_our_gpt_is_packed_where_that_saves_enough(architecture, rows, packs):
    from stoker.models.gpt.config import GPTConfig
    from stoker.models.gpt.model import GPT

    stock = disturb(GPT(GPTConfig(architecture, 96, 64, n_layer=2, n_head=2, n_embd=16)))
    model = ready_for_rows(copy.deepcopy(stock))
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda layer, args: shapes.append(args[0].shape))
    batch = padded(rows)
    expected, loss = loss_alone(stock, rows), model(**batch).loss
    assert (shapes != [batch["input_ids"].shape]) == packs
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model, loss), gradients(stock, expected), rtol=1e-3, atol=2e-5)


def test_what_rows_share_is_computed_once_and_the_head_sees_only_targets():
    model = ready_for_rows(tiny_model("phi"))
    sizes = []
    for layer in (model.model.layers[0].mlp.fc1, model.lm_head):
        layer.register_forward_hook(lambda layer, args, output: sizes.append(output.shape[:-1].numel()))
    model(**padded(ROWS))
    beginnings = {tuple(ids[:end]) for ids, _ in ROWS for end in range(1, len(ids))}
    assert sizes == [len(beginnings), sum(is_target.sum() for _, is_target in ROWS)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weak_leak_and_a_cap_that_does_not_bite_yet_are_found(dtype):
    def scorer(family, **options):
        return score_targets_only(tiny_model(family, initializer_range=0.002, **options).to(dtype))

    assert not scorer("lfm2").packs
    capped, plain = scorer("gemma2", final_logit_softcapping=30.0), scorer("llama")
    assert capped.packs and not capped.has_plain_head
    assert plain.packs and plain.has_plain_head


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_counts_positions_by_itself_is_padded(dtype):
    def by_column(module, args):
        return (torch.arange(args[0].shape[1])[None],)

    model = tiny_model("gpt2").to(dtype)
    model.transformer.wpe.register_forward_pre_hook(by_column)
    assert not score_targets_only(model).packs


def test_the_check_leaves_no_trace():
    model = tiny_model("gpt2", resid_pdrop=0.5).train()
    before = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    assert score_targets_only(model).packs
    torch.testing.assert_close((torch.get_rng_state(), model.state_dict()), before, rtol=0, atol=0)
    assert model.training and all(weight.grad is None for weight in model.parameters())


def test_recomputed_activations_give_the_same_update():
    model = ready_for_rows(tiny_model("mistral")).train()
    expected = gradients(model, model(**padded(ROWS)).loss)
    recompute_blocks(model)
    torch.testing.assert_close(gradients(model, model(**padded(ROWS)).loss), expected)
