"""What holds on a device other than the CPU. test_systems.py runs this, before tour.py and in the same process."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import second_device
import torch
from gpt_samples import random_ids
from second_device import NAME, reads
from small_fits import batches
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from stoker import Trainer
from stoker.data.tokenizer import Tokenizer
from stoker.engine.loop import Loop
from stoker.generation.generator import Generator, Prompt
from stoker.generation.options import DecodingOptions
from stoker.kernels import attention, head, pointwise, rotary
from stoker.models.language import load_for_inference
from stoker.runner.device import with_device_class
from stoker.runtime.world import World
from stoker.settings import TrainingSettings

second_device.install()

TINY = ("--n-layer", 1, "--n-head", 2, "--n-embd", 16)


def test_the_device_refuses_what_real_ones_do():
    x = torch.ones(2, 3, 2, 2, device=NAME)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        F.embedding(torch.tensor([0]), x[0, 0])
    with pytest.raises(TypeError, match="float64"):
        x.to("cpu", torch.float64)
    with pytest.raises(RuntimeError, match="threads"), ThreadPoolExecutor(1) as pool:
        pool.submit(x.cpu).result()
    with pytest.raises(RuntimeError, match="BatchNorm"):
        nn.BatchNorm2d(3).to(NAME)(x.contiguous(memory_format=torch.channels_last)).sum().backward()


@pytest.mark.parametrize("read", [torch.Tensor.tolist, lambda x: x.sum().item(), lambda x: x[x > 0], torch.nonzero])
def test_the_device_counts_each_kind_of_read(read):
    x = torch.ones(3, device=NAME)
    reads.clear()
    read(x)
    assert len(reads) == 1


def assert_twins(function, *shapes):
    """The branch for GPUs gives the values and the gradients of the CPU's, and never has the host wait."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in shapes]
    results = []
    for device in ("cpu", NAME):
        leaves = [x.to(device).requires_grad_() for x in map(torch.clone, inputs)]
        reads.clear()
        output = function(*leaves)
        probe = torch.linspace(1, 2, output.numel()).view(output.shape).to(device)
        results.append([output, *torch.autograd.grad(output, leaves, probe)])
        assert reads == []
    assert_close([each.cpu() for each in results[1]], results[0], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("cap", [None, 2.0])
def test_the_head_with_ignored_targets_and_an_unaligned_vocabulary(monkeypatch, cap):
    monkeypatch.setattr(head, "_CHUNK", 37 * 11)
    targets = random_ids(3, 10)
    targets[targets % 4 == 1] = -100
    assert_twins(lambda x, weight: head.head_loss(x, weight, targets.to(x.device), cap), (3, 10, 8), (37, 8))


def test_the_pointwise_kernels_and_the_rotation():
    assert_twins(lambda x: pointwise.rms_norm(x, 0.1), (2, 5, 8))
    assert_twins(pointwise.squared_relu, (5, 8))
    positions = torch.arange(5)[None]
    assert_twins(lambda x: rotary.rotate(x, rotary.rotation_at(positions.to(x.device), 4, 100)), (2, 5, 3, 4))


@pytest.mark.parametrize("queries", [1, 3, 7])
def test_attention(queries):
    assert_twins(lambda *qkv: attention.attend(*qkv, causal=True), (2, 2, queries, 8), *[(2, 2, 7, 8)] * 2)


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = pointwise.dropout(torch.ones(300, 300, device=NAME), 0.1).cpu()
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)


def test_the_speed_and_the_memory_of_the_device_can_be_measured():
    settings = with_device_class(TrainingSettings(precision="fp32"), torch.device(NAME), World())
    assert settings.device_tflops > 0 and settings.device_memory_gb > 0


@pytest.fixture
def reads_by_step(monkeypatch):
    """All that each step has read: from taking its batches to the last callback."""
    found = []
    run_step = Loop.run_step

    def counted(loop):
        reads.clear()
        if has_stepped := run_step(loop):
            found.append(list(reads))
        return has_stepped

    monkeypatch.setattr(Loop, "run_step", counted)
    return found


def test_an_update_of_the_trainer_reads_once(reads_by_step):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8).eval(), nn.Linear(8, 3)).to(NAME)
    trainer = Trainer(model)
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0], device=NAME))
    options = {"metrics": ["acc", "f1", "perplexity"], "grad_accumulation_steps": 2, "clip_grad_norm": 0.1}
    trainer.compile(loss, torch.optim.AdamW(model.parameters()), **options)
    trainer.fit(batches(8), epochs=1)
    assert reads_by_step[1:] == [["copy"]] * 3  # The first step has the self-check.


def test_a_base_is_loaded_and_tried_on_the_device(cli, base, answers, tmp_path, monkeypatch):
    from transformers import LlamaModel

    passes, forward = [], LlamaModel.forward

    def noted(model, *arguments, **options):
        passes.append(model.device.type)
        return forward(model, *arguments, **options)

    monkeypatch.setattr(LlamaModel, "forward", noted)
    flags = ("--max-steps", 1, "--val-fraction", 0.3, "--max-scored", 0, "--device", NAME)
    cli("finetune", answers, "--model", base, *flags, "--output-dir", tmp_path / "run")
    cli("generate", tmp_path / "run", "--prompt", "two", "--max-new-tokens", 2, "--device", NAME)
    assert set(passes) == {NAME}


@pytest.mark.parametrize("temperature", [0, 1])
def test_generating_reads_once_a_token_however_many_rows(base, temperature):
    model = load_for_inference(base, torch.device(NAME), "fp32")
    options = DecodingOptions(max_new_tokens=5, temperature=temperature)
    generator = Generator(model, Tokenizer.load(base), rows=6)
    list(generator.generate([Prompt("two")], options))  # With the trials.
    reads.clear()
    completions = list(generator.generate([Prompt("two " * count) for count in range(1, 7)], options))
    assert sum(len(each.token_ids) for each in completions) > 20
    assert reads == ["copy"] * 5


@pytest.fixture
def shapes_for_cudnn(monkeypatch):
    """The shapes of attention for which cuDNN would have made a plan."""
    shapes = set()
    attend = F.scaled_dot_product_attention

    def noted(query, key, *others, **options):
        if not query.is_cpu and torch.backends.cuda.cudnn_sdp_enabled():
            shapes.add((query.shape, key.shape))
        return attend(query, key, *others, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noted)
    return shapes


@pytest.mark.parametrize("task", ["pretrain", "finetune", "preferences", "keywords", "classify", "texts", "embed"])
def test_an_update_of_a_command_reads_once_and_changing_lengths_avoid_cudnn(
    cli, request, tmp_path, hurried, reads_by_step, shapes_for_cudnn, task
):
    data = request.getfixturevalue
    arguments = {
        "pretrain": ("pretrain", data("text"), *TINY, "--block-size", 16, "--tokenizer", "char", "--optimizer", "muon"),
        "finetune": ("finetune", data("answers"), "--model", data("base"), "--val-fraction", 0),
        "preferences": ("finetune", data("pairs"), "--model", data("base"), "--val-fraction", 0),
        "keywords": ("keywords", data("passages"), *TINY, "--val-fraction", 0),
        "classify": ("classify", data("photos"), "--model", "convnet", "--n-embd", 16, "--ema"),
        "texts": ("classify", data("tickets"), "--model", data("encoder")),
        "embed": ("embed", data("queries"), "--model", data("encoder"), "--val-fraction", 0),
    }[task]
    # A contrastive loss over several micro-batches takes two passes, and reads to compare them.
    batches = ("--batch-size", 2, "--gradient-accumulation", 1 if task == "embed" else 2)
    flags = ("--max-steps", 3, *batches, "--eval-steps", 0, "--logging-steps", 1)
    cli(*arguments, *flags, "--device", NAME, "--output-dir", tmp_path / "run")
    assert reads_by_step == [["copy"]] * 3
    # Pretraining has one shape for updates, and up to two for validation. Its samples would add one for each token.
    assert len(shapes_for_cudnn) in ((1, 2, 3) if task == "pretrain" else (0,))
    assert torch.backends.cuda.cudnn_sdp_enabled()
