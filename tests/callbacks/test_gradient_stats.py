import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from toys import Crash, CrashAt, Recorder, assert_identical, rows_of

from stoker import GradientStats, Trainer
from stoker.callbacks.gradient_stats import find_blocks
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.model import GPT
from stoker.runtime.errors import InputError


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


def batches(size):
    generator = torch.Generator().manual_seed(1)
    X, y = torch.randn(48, 5, generator=generator), torch.randint(3, (48,), generator=generator)
    return list(zip(X.split(size), y.split(size), strict=True))


def train(callbacks, net=None, data=None, fit=None, **options):
    net = net or network()
    trainer = Trainer(net)
    trainer.compile(nn.CrossEntropyLoss(), torch.optim.SGD(net.parameters(), lr=0.5), clip_grad_norm=0.1, **options)
    trainer.fit(data or batches(8), callbacks=callbacks, verbose=0, **fit or {})
    return trainer


def direct_figures():
    """Each step's figures from a plain loop."""
    net, figures, previous = network(), [], None
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    for X, y in batches(8):
        optimizer.zero_grad()
        F.cross_entropy(net(X), y).backward()
        gradients = [torch.cat([layer.weight.grad.flatten(), layer.bias.grad]) for layer in net[::2]]
        before = copy.deepcopy(net)
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        row = {}
        for i, gradient in enumerate(gradients):
            old, new = (nn.utils.parameters_to_vector(model[2 * i].parameters()) for model in (before, net))
            row[f"grad_norm_block_{i}"] = gradient.norm().item()
            row[f"update_ratio_block_{i}"] = ((new - old).norm() / old.norm()).item()
            if previous:
                row[f"grad_cos_sim_block_{i}"] = F.cosine_similarity(gradient, previous[i], dim=0).item()
        figures.append(row)
        previous = gradients
    return figures


def per_block(logs):
    return {name: value for name, value in logs.items() if "_block_" in name}


@pytest.mark.parametrize("every", [1, 2, 3])
@pytest.mark.parametrize(
    ("size", "options", "tolerance"),
    [(8, {}, 1e-5), (2, {"grad_accumulation_steps": 4}, 1e-5), (8, {"mixed_precision": "fp16"}, 5e-3)],
    ids=["plain", "accumulation", "loss scaling"],
)
def test_figures_equal_a_direct_computation(every, size, options, tolerance):
    recorder = Recorder()
    train([GradientStats(every), recorder], data=batches(size), **options)
    for step, (logs, expected) in enumerate(zip(recorder.updates, direct_figures(), strict=True), start=1):
        assert per_block(logs) == ({} if step % every else pytest.approx(expected, abs=tolerance / 2, rel=tolerance))


def test_training_result_is_unchanged():
    assert_identical(train([GradientStats(1)]).module.state_dict(), train([]).module.state_dict())


def test_cosine_survives_a_resume_just_before_a_report(tmp_path):
    fit = {"run_dir": tmp_path, "save_steps": 1}
    with pytest.raises(Crash):
        train([GradientStats(3), CrashAt(2)], fit=fit)
    train([GradientStats(3)], fit=fit)
    assert per_block(rows_of(tmp_path)[2]) == pytest.approx(direct_figures()[2], abs=1e-5)


def test_no_cosine_is_made_up_after_a_skipped_step():
    data, recorder = batches(8), Recorder()
    data[2] = (data[2][0] * torch.nan, data[2][1])
    train([GradientStats(2), recorder], data=data, on_nonfinite="skip")
    assert ["grad_cos_sim_block_0" in logs for logs in recorder.updates[1::2]] == [True, False, True]
    assert "grad_norm_block_0" in recorder.updates[3]


def test_frozen_block_keeps_its_number_and_has_no_figures():
    net, recorder = network(), Recorder()
    net[0].requires_grad_(False)
    train([GradientStats(2), recorder], net=net)
    assert {name[-1] for name in per_block(recorder.updates[1])} == {"1", "2"}


def test_sparse_gradients_are_measured():
    net, recorder = nn.Sequential(nn.Embedding(9, 3, sparse=True)), Recorder()
    X, y = torch.tensor([1, 1, 4]), torch.tensor([0, 1, 2])
    (expected,) = torch.autograd.grad(F.cross_entropy(net(X), y), net[0].weight)
    trainer = Trainer(net)
    trainer.compile(nn.CrossEntropyLoss(), torch.optim.SGD(net.parameters(), lr=0.5))
    trainer.fit([(X, y)], callbacks=[GradientStats(1), recorder], verbose=0)
    assert recorder.updates[0]["grad_norm_block_0"] == pytest.approx(expected.to_dense().norm().item())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.downsample = nn.Conv2d(2, 2, 3), nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))


def holder(**parts):
    module = nn.Module()
    for name, part in parts.items():
        module.add_module(name, part)
    return module


def resnet():
    stem = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2))
    layers = {f"layer{number}": nn.Sequential(Residual(), Residual()) for number in (1, 2)}
    return holder(stem=stem, **layers, fc=nn.Linear(2, 2))


def gpt(architecture, layers):
    return GPT(GPTConfig(architecture=architecture, vocab_size=9, block_size=4, n_layer=layers, n_head=1, n_embd=8))


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (network, ["0", "2", "4"]),
        (lambda: gpt("gpt2", 2), ["transformer.h.0", "transformer.h.1"]),
        (lambda: gpt("modern", 1), ["model.layers.0"]),
        (resnet, ["layer1.0", "layer1.1", "layer2.0", "layer2.1"]),
        (lambda: holder(first=Residual(), second=Residual()), ["first", "second"]),
        (lambda: holder(body=network(), head=nn.Linear(3, 1)), ["body.0", "body.2", "body.4", "head"]),
        (lambda: nn.DataParallel(network()), ["0", "2", "4"]),
        (lambda: nn.Linear(1, 1), ["Linear"]),
    ],
)
def test_blocks_are_found_unaided(build, names):
    assert list(find_blocks(build())) == names


@pytest.mark.slow
def test_blocks_are_found_in_hugging_face_image_models():
    import transformers

    vit = transformers.ViTConfig(hidden_size=8, num_hidden_layers=3, num_attention_heads=1, intermediate_size=8)
    staged = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 3], layer_type="basic")
    for config, kind, count in ((vit, "ViTLayer", 3), (staged, "ResNetBasicLayer", 4)):
        blocks = find_blocks(transformers.AutoModelForImageClassification.from_config(config))
        assert [type(block).__name__ for block in blocks.values()] == [kind] * count


def test_pattern_picks_the_outermost_matches():
    assert list(find_blocks(resnet(), r"layer\d|fc")) == ["layer1", "layer2", "fc"]


def test_bad_pattern_or_interval_is_refused():
    with pytest.raises(InputError, match=r"such as layer1\.0"):
        find_blocks(resnet(), "encoder")
    with pytest.raises(InputError, match="regular expression"):
        GradientStats(pattern="h.(")
    with pytest.raises(InputError, match="at least 1"):
        GradientStats(0)
