"""Each fast path gives the values and the gradients of its plain twin."""

import pytest
import torch
from gpt_samples import relative_error
from torch.nn import functional as F
from torch.testing import assert_close

from stoker.kernels import attention, head, matmul, pointwise, rotary
from stoker.kernels.pointwise import dropout, keep_mask


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape).requires_grad_() for shape in shapes]


def value_and_gradients(function, inputs):
    output = function(*inputs)
    probe = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return output, *torch.autograd.grad(output, [x for x in inputs if x.requires_grad], probe)


def assert_twins(fast, plain, inputs):
    assert_close(value_and_gradients(fast, inputs), value_and_gradients(plain, inputs), atol=2e-5, rtol=1e-4)


@pytest.fixture
def onednn(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(matmul, "PREFER_ONEDNN", True)
    monkeypatch.setattr(matmul, "_ONEDNN_MIN_WORK", 1)


@pytest.mark.parametrize(("inputs", "outputs"), [(8, 20), (20, 8), (8, 8)])
def test_linear_through_onednn_in_either_storage_order(onednn, inputs, outputs):
    x, weight, stored_transposed, bias = leaves((2, 5, inputs), (outputs, inputs), (inputs, outputs), (outputs,))
    assert "OneDnn" in matmul.linear(x, weight).grad_fn.name()
    assert_twins(matmul.linear, F.linear, [x, weight, bias])
    assert_twins(matmul.linear, F.linear, [x, weight.detach()])
    assert_twins(lambda x, w: matmul.linear(x[:, -1:], w.T), lambda x, w: x[:, -1:] @ w, [x, stored_transposed])


@torch.no_grad()
def test_a_decoding_step_through_onednn(onednn, monkeypatch):
    monkeypatch.setattr(matmul, "PREFER_ONEDNN_TO_DECODE", True)
    monkeypatch.setenv("STOKER_NATIVE", "0")
    x, weight, bias = leaves((3, 2, 512), (1024, 512), (1024,))
    with torch.profiler.profile() as profile:
        found = matmul.stock_linear(x[:, -1:], weight, bias)
    assert any("mkldnn" in event.name for event in profile.events())
    torch.testing.assert_close(found, F.linear(x[:, -1:], weight, bias), atol=1e-3, rtol=0)


def test_onednn_leaves_autocast_alone(onednn):
    with torch.autocast("cpu", torch.bfloat16):
        assert matmul.linear(*leaves((4, 8), (6, 8))).dtype == torch.bfloat16


def plain_attention(query, key, value, causal, keep=1.0):
    scores = query @ key.mT / query.shape[-1] ** 0.5
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    return (scores.softmax(-1) * keep) @ value


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("length", [1, 7, 128, 530])
def test_attention_in_blocks_with_dropout(monkeypatch, causal, length):
    keep = torch.rand(4, length, length, generator=torch.Generator().manual_seed(2)) > 0.25
    blocks = iter(keep.split(128, dim=1))
    monkeypatch.setattr(attention, "keep_mask", lambda shape, rate: next(blocks)[..., : shape[-1]])
    assert_twins(
        lambda *qkv: attention.attend(*qkv, causal=causal, dropout=0.25),
        lambda *qkv: plain_attention(*qkv, causal, keep.unflatten(0, (2, 2)) / 0.75),
        leaves(*[(2, 2, length, 8)] * 3),
    )


def test_attention_in_blocks_in_bf16():
    inputs = leaves(*[(2, 2, 300, 16)] * 3)
    found = value_and_gradients(lambda *qkv: attention.attend(*(x.bfloat16() for x in qkv), causal=True), inputs)
    expected = value_and_gradients(lambda *qkv: plain_attention(*qkv, causal=True), inputs)
    assert "BlockAttention" in found[0].grad_fn.name()
    assert max(map(relative_error, found, expected)) < 0.01


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    x = torch.ones(1001, 999, requires_grad=True)
    dropped = dropout(x, 0.1)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert (dropped == 0).float().mean() == pytest.approx(0.1, abs=0.001)
    assert_close(torch.autograd.grad(dropped.sum(), x)[0], dropped)
    assert not torch.equal(keep_mask((99,), 0.5), keep_mask((99,), 0.5))


def plain_loss(hidden, weight, targets):
    return F.cross_entropy((hidden @ weight.T).flatten(0, 1), targets.flatten())


@pytest.fixture
def targets(monkeypatch):
    """Targets with gaps, for a head whose 30 rows take several chunks of several slabs."""
    monkeypatch.setattr(head, "_CHUNK", 37 * 11)
    monkeypatch.setattr(head, "_SLAB", 37 * 4)
    targets = torch.randint(37, (3, 10), generator=torch.Generator().manual_seed(0))
    return targets.masked_fill(targets % 4 == 1, -100)


@pytest.mark.parametrize("through_onednn", [False, True])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_chunked_loss(request, targets, through_onednn, frozen):
    if through_onednn:
        request.getfixturevalue("onednn")
    inputs = [x.requires_grad_(index != frozen) for index, x in enumerate(leaves((3, 10, 8), (37, 8)))]
    assert_twins(lambda *x: head.head_loss(*x, targets), lambda *x: plain_loss(*x, targets), inputs)
    with torch.no_grad():
        assert_close(head.head_loss(*inputs, targets), plain_loss(*inputs, targets))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_padding_the_vocabulary_in_half_precision_changes_nothing(targets, dtype):
    def loss(*inputs):
        with torch.autocast("cpu", dtype):
            return head.head_loss(*inputs, targets)

    inputs = leaves((3, 10, 8), (37, 8))
    found, expected = value_and_gradients(loss, inputs), value_and_gradients(lambda *x: plain_loss(*x, targets), inputs)
    assert {x.dtype for x in found} == {torch.float32}
    assert max(map(relative_error, found, expected)) < 0.02


def test_a_batch_without_targets_has_zero_loss_and_gradient():
    results = value_and_gradients(lambda *x: head.head_loss(*x, torch.full((2, 3), -100)), leaves((2, 3, 8), (37, 8)))
    assert [x.abs().sum().item() for x in results] == [0, 0, 0]


def test_a_retained_graph_gives_the_same_gradients_again(targets):
    inputs = leaves((3, 10, 8), (37, 8))
    loss = 3 * head.head_loss(*inputs, targets)
    assert_close(*(torch.autograd.grad(loss, inputs, retain_graph=True) for _ in range(2)))


def test_rms_norm():
    assert_twins(lambda x: pointwise.rms_norm(x, 0.1), lambda x: F.rms_norm(x, (8,), eps=0.1), leaves((2, 5, 8)))


def test_squared_relu():
    assert_twins(pointwise.squared_relu, lambda x: x.relu() ** 2, leaves((5, 8)))


@pytest.mark.parametrize("as_complex", [True, False])
def test_rotation_turns_each_pair_clockwise_by_its_angle(monkeypatch, as_complex):
    monkeypatch.setattr(rotary, "eager_on_cpu", lambda x: as_complex)
    angles = torch.arange(5)[:, None, None] * torch.tensor([1, 0.1])

    def plain(x):
        a, b = x[..., 0::2], x[..., 1::2]
        return torch.stack((a * angles.cos() + b * angles.sin(), b * angles.cos() - a * angles.sin()), -1).flatten(-2)

    rotation = rotary.rotation_at(torch.arange(5)[None], 4, 100)
    assert_twins(lambda x: rotary.rotate(x, rotation), plain, leaves((2, 5, 3, 4)))
