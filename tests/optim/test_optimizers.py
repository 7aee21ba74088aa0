"""The optimizers against torch's own and against the singular value decomposition."""

import copy

import pytest
import torch
from gpt_samples import random_gpt, random_ids, relative_error
from torch import nn
from torch.testing import assert_close

from stoker.optim import muon
from stoker.optim.build import build_optimizer, hidden_matrices


def train(model, optimizer, steps):
    ids = random_ids(2, 9)
    for _ in range(steps):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def conv_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 40), nn.Linear(40, 2))


@pytest.mark.parametrize(
    ("name", "twin", "options"),
    [("adamw", torch.optim.AdamW, {"betas": (0.8, 0.9), "eps": 1e-3}), ("sgd", torch.optim.SGD, {"momentum": 0.8})],
)
def test_updates_equal_those_of_torch_with_no_decay_on_biases_and_norms(name, twin, options):
    ours, plain = random_gpt("gpt2"), random_gpt("gpt2")
    decayed = {key for key, _ in plain.named_parameters() if not key.endswith("bias") and "ln_" not in key}
    groups = [{"params": [x], "weight_decay": 0.5 * (key in decayed)} for key, x in plain.named_parameters()]
    train(plain, twin(groups, lr=0.01, **options), 4)
    train(ours, build_optimizer(ours, name, learning_rate=0.01, weight_decay=0.5, betas=(0.8, 0.9), eps=1e-3), 4)
    assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", ["adamw", "muon", "sgd"])
def test_a_restored_optimizer_continues_bit_for_bit(tmp_path, name):
    unbroken = random_gpt("modern")
    optimizer = build_optimizer(unbroken, name, learning_rate=0.01, weight_decay=0.1)
    train(unbroken, optimizer, 2)
    resumed = copy.deepcopy(unbroken)
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    restored = build_optimizer(resumed, name, learning_rate=1.0)
    restored.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    train(unbroken, optimizer, 2)
    train(resumed, restored, 2)
    assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["adamw", "muon", "sgd"])
def test_the_order_of_weights_in_memory_does_not_matter(name):
    models = conv_net(), conv_net().to(memory_format=torch.channels_last)
    for model in models:
        torch.manual_seed(1)
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape)
        build_optimizer(model, name, learning_rate=0.1).step()
    assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("name", ["adamw", "muon", "sgd"])
def test_state_that_was_saved_in_another_memory_format_continues_alike(name):
    """FSDP and ZeRO save contiguous state, and one device trains convolutions channels-last."""

    def step(model, optimizer):
        torch.manual_seed(1)
        model(torch.randn(5, 3, 4, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    unbroken = conv_net()
    step(unbroken, optimizer := build_optimizer(unbroken, name, learning_rate=0.1, eps=1e-3))
    resumed = copy.deepcopy(unbroken).to(memory_format=torch.channels_last)
    restored = build_optimizer(resumed, name, learning_rate=0.1)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(unbroken, optimizer)
    step(resumed, restored)
    assert_close(resumed.state_dict(), unbroken.state_dict(), atol=1e-4, rtol=0)


def test_sgd_continues_from_groups_that_name_only_the_settings_that_stoker_uses():
    weights = nn.ParameterList([torch.zeros(2)])
    optimizer = build_optimizer(weights, "sgd", learning_rate=9)
    group = {"lr": 1.0, "momentum": 0.5, "weight_decay": 0.0, "muon": False, "params": [0]}
    optimizer.load_state_dict({"state": {0: {"momentum_buffer": torch.tensor([2.0, 4.0])}}, "param_groups": [group]})
    weights[0].grad = torch.ones(2)
    optimizer.step()
    assert weights[0].tolist() == [-2, -3]


@pytest.mark.parametrize(("rows", "smallest"), [(16, 0.08), (160, 0.08), (260, 0.01)])
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("scale", [1e-5, 1e3])
def test_orthogonalize_comes_near_the_polar_factor(monkeypatch, rows, smallest, bf16, scale):
    monkeypatch.setattr(muon, "has_native_bf16", lambda device: bf16)
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(1, rows, rows + 8), full_matrices=False)
    values = smallest ** torch.linspace(0, 1, rows)
    found = muon.orthogonalize(scale * left * values @ right)
    assert relative_error(found, left @ right) < 0.15


@pytest.mark.parametrize("shape", [(12, 40), (40, 12), (12, 4, 3, 3)])
def test_muon_steps_along_the_polar_factor_of_its_nesterov_momentum(shape):
    torch.manual_seed(0)
    weight, grads = nn.Parameter(torch.randn(shape)), torch.randn(2, *shape)
    optimizer = muon.Muon([{"params": [weight], "muon": True}], 0.1, (0.5, 0.9), 1e-8, 0.3)
    for weight.grad in grads:
        before = weight.detach().clone()
        optimizer.step()
    direction = (0.125 * grads[0] + 0.75 * grads[1]).flatten(1)
    direction /= direction.norm(dim=0 if len(direction) == 12 else 1, keepdim=True)
    left, _, right = torch.linalg.svd(direction, full_matrices=False)
    step = (0.97 * before - weight.detach()).flatten(1)
    assert relative_error(step, 0.1 * 0.2 * max(direction.shape) ** 0.5 * left @ right) < 0.15


def test_muon_leaves_a_matrix_with_zero_gradient_where_it_is():
    weight = nn.Parameter(torch.ones(4, 6))
    weight.grad = torch.zeros(4, 6)
    muon.Muon([{"params": [weight], "muon": True}], 0.1, (0.9, 0.9), 1e-8, 0.0).step()
    assert weight.eq(1).all()


def test_muon_takes_neither_embeddings_nor_heads():
    inner = {"attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"}
    assert hidden_matrices(random_gpt("gpt2", n_layer=1)) == {f"transformer.h.0.{name}.weight" for name in inner}
    assert len(modern := hidden_matrices(random_gpt("modern"))) == 12
    assert all(".layers." in name for name in modern)
    assert hidden_matrices(conv_net()) == {"0.weight", "3.weight"}


def test_learning_rates_are_scaled_by_name_and_frozen_parameters_are_left_out():
    model = conv_net()
    model[1].requires_grad_(False)
    groups = build_optimizer(
        model, "adamw", learning_rate=2, lr_scale=lambda name: 1 if "4" in name else 0.25
    ).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    assert [rates.get(parameter) for parameter in model.parameters()] == [0.5, 0.5, None, None, 0.5, 0.5, 2, 2]
    assert groups[0]["lr"] == 2


def test_momentum_is_for_the_hidden_matrices_alone():
    def trained(**settings):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.Linear(4, 4, bias=False))
        optimizer = build_optimizer(net, "muon", learning_rate=0.1, **settings)
        for _ in range(3):
            for weight in net.parameters():
                weight.grad = torch.randn(4, 4)
            optimizer.step()
        return list(net.parameters())

    hidden, head = trained(betas=(0.5, 0.9), momentum=0.8)
    assert torch.equal(hidden, trained(betas=(0.8, 0.9))[0])
    assert torch.equal(head, trained(betas=(0.5, 0.9))[1])
