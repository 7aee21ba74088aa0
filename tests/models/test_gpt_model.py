"""Our GPT computes what stock transformers does, in every architecture, with padding and with a cache."""

import subprocess
import sys

import pytest
import torch
from gpt_samples import VOCABULARY, gradients, in_transformers, random_gpt, random_ids, relative_error, saved
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from stoker.models.gpt import attention
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.model import GPT, Block
from stoker.optim.build import build_optimizer
from stoker.runtime.errors import InputError

every_architecture = pytest.mark.parametrize("architecture", ["gpt2", "modern", "llama"])
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("gpt2", {}),
        ("gpt2", {"tie_embeddings": False, "n_inner": 24, "norm_eps": 0.01}),
        ("modern", {}),
        ("modern", {"tie_embeddings": True, "attention_bias": False, "logit_cap": 3.0, "rope_theta": 1e4}),
        ("llama", {}),
        ("llama", {"tie_embeddings": True, "attention_bias": False, "n_inner": 24, "rope_theta": 1e4}),
    ],
)
def test_logits_loss_and_gradients_equal_those_of_stock_transformers(tmp_path, architecture, changes):
    ours, ids = random_gpt(architecture, **changes).train(), random_ids(3, 20)
    stock = in_transformers(saved(ours, tmp_path))
    labels = ids.masked_fill(ids % 5 == 0, -100)
    found, expected = ours(ids, labels=labels), stock(ids, labels=labels)
    assert_close(found.logits, expected.logits, **CLOSE)
    assert_close(found.loss, expected.loss)
    (found.loss + expected.loss).backward()
    assert_close(gradients(ours), gradients(stock), **CLOSE)


@every_architecture
def test_shift_labels_win_and_are_not_shifted_again(architecture):
    model, window = random_gpt(architecture), random_ids(2, 9)
    inputs, targets = window[:, :-1], window[:, 1:]
    expected = F.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())
    assert_close(model(inputs, labels=inputs, shift_labels=targets).loss, expected)


@every_architecture
@pytest.mark.parametrize("real", [slice(3, 9), slice(0, 6)], ids=["left", "right"])
def test_padding_changes_no_real_position(architecture, real):
    model, ids, mask = random_gpt(architecture), random_ids(2, 9), torch.ones(2, 9, dtype=torch.long)
    mask[0] = 0
    mask[0, real] = 1
    logits = model(ids, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert logits.isfinite().all()
    assert_close(logits[:1, real], model(ids[:1, real]).logits, **CLOSE)
    assert_close(logits[1:], model(ids[1:]).logits, **CLOSE)


@every_architecture
def test_bf16_gradients_are_near_the_fp32_ones_and_the_loss_stays_fp32(architecture):
    model, ids, flat = random_gpt(architecture), random_ids(2, 150), []
    for half in (False, True):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            loss = model(ids, labels=ids).loss
        loss.backward()
        assert loss.dtype == torch.float32
        flat.append(torch.cat([grad.flatten() for grad in gradients(model).values()]))
    assert 0 < relative_error(flat[1], flat[0]) < 0.05


@every_architecture
def test_dropout_acts_only_in_training_and_follows_the_seed(architecture):
    model, ids = random_gpt(architecture, dropout=0.3), random_ids(2, 9)
    assert_close(model(ids).logits, random_gpt(architecture).train()(ids).logits)

    def trained_logits(seed):
        torch.manual_seed(seed)
        return model.train()(ids).logits

    assert torch.equal(trained_logits(1), trained_logits(1))
    assert not torch.equal(trained_logits(1), trained_logits(2))


def test_recomputing_a_block_draws_the_same_dropout():
    block, x, found = Block(GPTConfig(n_head=2, n_embd=8, dropout=0.5)), torch.randn(2, 5, 8).requires_grad_(), []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=False)):
        torch.manual_seed(0)
        found.append(torch.autograd.grad(run(x).square().sum(), x))
    assert_close(*found, atol=0, rtol=0)


def test_a_block_that_is_not_causal_treats_all_positions_alike():
    block, x = Block(GPTConfig(n_head=2, n_embd=8), causal=False), torch.randn(2, 5, 8)
    assert_close(block(x.flip(1)), block(x).flip(1))


@every_architecture
def test_a_model_built_on_meta_initialises_to_the_same_weights(architecture):
    config = GPTConfig(architecture, VOCABULARY, 16, 2, 2, 16)
    torch.manual_seed(0)
    expected = GPT(config).state_dict()
    with torch.device("meta"):
        model = GPT(config)
    torch.manual_seed(0)
    for module in model.to_empty(device="cpu").modules():
        if list(module.parameters(recurse=False)):
            module.reset_parameters()
    assert_close(model.state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("architecture", ["modern", "llama"])
def test_new_rotary_heads_look_one_two_and_three_tokens_back(monkeypatch, architecture):
    scores = []

    def attend(query, key, value, **options):
        scores.append((query @ key.mT).mean(0)[:, -1])
        return value

    monkeypatch.setenv("STOKER_NATIVE", "0")
    monkeypatch.setattr(attention, "attend", attend)
    torch.manual_seed(0)
    GPT(GPTConfig(architecture, VOCABULARY, 64, 1, 3, 96))(random_ids(32, 64))
    assert (63 - scores[0].argmax(-1)).tolist() == [1, 2, 3]


@every_architecture
def test_a_model_learns_to_continue_a_cycle(architecture):
    torch.manual_seed(0)
    model, ids = GPT(GPTConfig(architecture, 3, 12, 1, 2, 16)), torch.arange(12)[None] % 3
    optimizer = build_optimizer(model, "muon", learning_rate=0.02)
    for _ in range(30):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model(ids[:, :5]).logits.argmax(-1).tolist() == [[1, 2, 0, 1, 2]]


@pytest.mark.sweep
@pytest.mark.slow
@every_architecture
def test_the_compiler_traces_one_graph_with_the_same_gradients(architecture):
    model, ids, found = random_gpt(architecture, n_layer=1), random_ids(2, 9), []
    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        found.append(torch.autograd.grad(run(ids, labels=ids).loss, list(model.parameters())))
    assert_close(*found, **CLOSE)


@pytest.mark.gpu
@every_architecture
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_gpu_gives_the_gradients_of_the_cpu(architecture, dtype):
    model, ids = random_gpt(architecture), random_ids(2, 150)
    labels = ids.masked_fill(ids % 5 == 0, -100)
    expected = torch.autograd.grad(model(ids, labels=labels).loss, list(model.parameters()))
    with torch.autocast("cuda", dtype):
        loss = model.cuda()(ids.cuda(), labels=labels.cuda()).loss
    found = torch.autograd.grad(loss, list(model.parameters()))
    assert relative_error(*(torch.cat([x.cpu().flatten() for x in grads]) for grads in (found, expected))) < 0.05


def test_more_tokens_than_learned_positions_are_refused():
    with pytest.raises(InputError, match="161 tokens do not fit"):
        random_gpt("gpt2")(random_ids(1, 161))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_embd": 100, "n_head": 3}, "100 .* not divisible by 3 heads .* such as 102"),
        ({"architecture": "modern", "n_embd": 12, "n_head": 4}, "odd width .* such as 16"),
        ({"n_layer": 0}, "--n-layer"),
        ({"dropout": 1.0}, "--dropout"),
        ({"norm_eps": "small"}, "norm_eps"),
        ({"architecture": "mamba"}, "gpt2, modern, llama"),
    ],
)
def test_an_impossible_shape_is_refused_with_a_remedy(settings, message):
    with pytest.raises(InputError, match=message):
        GPTConfig(**settings)


@pytest.mark.sweep
@pytest.mark.slow
def test_loading_and_training_do_not_import_transformers(tmp_path):
    script = """
import sys, torch
from stoker.models.language import load_language_model
from stoker.optim.build import build_optimizer
from stoker.optim.schedules import get_scheduler
model, ids = load_language_model(sys.argv[1]), torch.arange(8)[None]
optimizer = build_optimizer(model, "muon", learning_rate=0.01)
schedule = get_scheduler("warmupcosine", optimizer, 1, 2)
model(ids, labels=ids).loss.backward()
optimizer.step(), schedule.step(), optimizer.zero_grad(), optimizer.load_state_dict(optimizer.state_dict())
print("transformers" in sys.modules)
"""
    command = [sys.executable, "-c", script, saved(random_gpt("modern"), tmp_path)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "False\n"


@pytest.mark.parametrize("architecture", ["modern", "llama"])
def test_a_new_rotary_model_with_a_tied_head_favours_the_tokens_that_it_has_read(architecture):
    torch.manual_seed(0)
    model = GPT(GPTConfig(architecture, 500, block_size=8, n_layer=2, n_head=2, n_embd=256, tie_embeddings=True))
    assert set(model(torch.tensor([[7, 300, 42]])).logits[0, -1].topk(3).indices.tolist()) == {7, 300, 42}
