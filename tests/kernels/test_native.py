"""Each kernel in C against plain PyTorch in fp32, and whole models with and without them."""

import copy
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gpt_samples import relative_error
from hypothesis import given, settings, strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from stoker.kernels import attention, head, int8, lora, matmul, native, pointwise, rotary
from stoker.kernels.native import build
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.model import GPT
from stoker.models.huggingface.packing import Pack
from stoker.optim import muon

HAS = torch.cpu.get_capabilities()
CAN_COMPILE = (sys.platform, platform.machine()) == ("linux", "x86_64") and shutil.which("gcc")
BF16, FP32 = torch.bfloat16, torch.float32
ROW_LENGTHS = [(37, 70), (37, 1), (20, 45), (0, 3), (37, 40), (0, 33)]
"""How many tokens of a row are those of a common prefix, and how many its own."""


@pytest.fixture(scope="module", params=build.BUILDS, ids=lambda each: each.features[-1])
def kernels(request, tmp_path_factory):
    """Each build in turn, as if it were this processor's only one."""
    each = request.param
    path, missing = each.library, [feature for feature in each.features if not HAS.get(feature)]
    can_be_emulated = each.dtype == "bfloat16" and set(missing) <= {"avx512_bf16", "avx512_vnni"}
    if not CAN_COMPILE or (missing and not can_be_emulated):
        pytest.skip(f"needs Linux, gcc and {', '.join(each.features)}")
    assert path.exists(), f"An install with a compiler has the kernels. After a change, run `python {build.__file__}`."
    if missing:
        path = tmp_path_factory.mktemp("emulated") / path.name
        command = each._replace(features=tuple(filter(HAS.get, each.features))).command(path)
        subprocess.run([*command, "-O1", "-include", Path(__file__).with_name("emulated_bf16.h")], check=True)
    found = native.Kernels(path, getattr(torch, each.dtype))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(native, "_load", {found.dtype: found}.get)
        monkeypatch.setattr(matmul, "HAS_MATRIX_UNITS", False)
        monkeypatch.delenv("STOKER_NATIVE", raising=False)
        yield found


@pytest.fixture
def calls(kernels, monkeypatch):
    names, call = [], kernels.call
    monkeypatch.setattr(kernels, "call", lambda name, *arguments: (names.append(name), call(name, *arguments)))
    return names


def computing_with(kernels):
    return torch.autocast("cpu", BF16, enabled=kernels.dtype == BF16)


def leaves(*shapes):
    """In fp32, with values that bf16 holds exactly."""
    torch.manual_seed(0)
    return [torch.randn(shape).bfloat16().float().requires_grad_() for shape in shapes]


def value_and_gradients(function, inputs):
    output = function(*inputs).float()
    probe = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad(output, inputs, probe)


def assert_twins(kernels, fast, plain, inputs):
    found = value_and_gradients(computing_with(kernels)(fast), inputs)
    limit = 0.008 if kernels.dtype == BF16 else 2e-6
    assert max(map(relative_error, found, value_and_gradients(plain, inputs))) < limit


def test_they_are_off_when_asked_and_without_a_library(monkeypatch, tmp_path):
    monkeypatch.setenv("STOKER_NATIVE", "0")
    assert native.kernels_for(FP32, torch.ones(2)) is None
    monkeypatch.setattr(build.Build, "library", tmp_path / "missing.so")
    assert native._load.__wrapped__(FP32) is None
    (tmp_path / "missing.so").write_text("Built for another system.")
    assert native._load.__wrapped__(FP32) is None


sides = st.integers(1, 70) | st.sampled_from([127, 129, 256, 257, 513, 600])


@pytest.mark.sweep
@settings(max_examples=150, derandomize=True, deadline=None)
@given(sides, sides, sides, st.lists(st.sampled_from([BF16, FP32]), min_size=4, max_size=4), st.integers(0, 15))
def test_a_product_of_small_whole_numbers_is_exact(kernels, rows, depth, columns, types, forms):
    def drawn(shape, dtype, form):
        if form == 0:
            return torch.randint(-3, 4, shape).to(dtype)
        if form == 1:
            return drawn(shape[::-1], dtype, 0).T
        wider = drawn((shape[0], 2 * shape[1]), dtype, 0)
        part = wider[:, ::2] if form == 2 else wider[:, : shape[1]]
        values = part.clone()
        wider.fill_(torch.nan)  # Shows any read beside the matrix.
        return part.copy_(values)

    torch.manual_seed(0)
    types = [torch.promote_types(dtype, kernels.dtype) for dtype in types]
    left, right = drawn((rows, depth), types[0], forms % 4), drawn((depth, columns), types[1], forms // 4)
    bias, other = drawn((columns,), types[2], 0), drawn((rows, columns), types[2], forms % 2)
    expected = left.double() @ right.double() + bias + other
    assert torch.equal(kernels.product(left, right, types[3], bias=bias, other=other), expected.to(types[3]))


def test_matrices_that_do_not_fit_are_refused(kernels):
    with pytest.raises(RuntimeError, match="do not fit"):
        kernels.product(torch.ones(40, 8), torch.ones(9, 4))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_linear(kernels, calls, is_transposed):
    def fast(x, weight, bias, residual):
        return matmul.linear(x, weight.T.contiguous().T if is_transposed else weight, bias, residual)

    inputs = leaves((3, 15, 20), (37, 20), (37,), (3, 15, 37))
    assert_twins(kernels, fast, lambda *x: F.linear(*x[:3]) + x[3], inputs)
    assert calls == ["product"] * 3 * (kernels.dtype == BF16)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 4), sides, sides, st.sampled_from([None, BF16, FP32]))
def test_a_decoding_step_of_small_whole_numbers_is_exact(kernels, rows, depth, outputs, bias_type):
    torch.manual_seed(0)
    x, weight, bias = (torch.randint(-3, 4, size).float() for size in [(rows, 1, depth), (outputs, depth), (outputs,)])
    expected = (x @ weight.T + (bias if bias_type else 0)).to(kernels.dtype)
    bias = bias.to(torch.promote_types(bias_type, kernels.dtype)) if bias_type else None
    assert torch.equal(kernels.dot_products(x, weight.to(kernels.dtype), bias), expected)


def test_only_a_step_of_a_few_rows_is_left_to_dot_products(kernels, calls):
    with torch.no_grad(), computing_with(kernels):
        for shape in [(4, 1, 8), (5, 1, 8), (1, 2, 8)]:
            matmul.stock_linear(torch.ones(shape), torch.ones(3, 8, dtype=kernels.dtype))
    assert calls == ["dot_products"]


def test_squared_relu_layers(kernels, calls):
    inputs = leaves((3, 15, 20), (70, 20), (20, 70), (3, 15, 20))
    assert_twins(kernels, pointwise.squared_relu_layers, lambda x, a, b, r: r + (x @ a.T).relu() ** 2 @ b.T, inputs)
    assert calls == ["product"] * 6 * (kernels.dtype == BF16)


@pytest.mark.parametrize(("turns", "eps"), [(False, 0.0), (True, 0.0), (True, 0.1)])
@pytest.mark.parametrize(("length", "width"), [(2, 6), (31, 32), (64, 48), (161, 64), (40, 130)])
def test_attention(kernels, length, width, turns, eps):
    rotation = rotary.rotation_at(torch.arange(length)[None], width, 100.0) if turns else None

    def positioned(x):
        x = F.rms_norm(x, (width,), eps=eps) if eps else x
        if not turns:
            return x
        (real, imaginary), (cos, sin) = x.chunk(2, -1), rotation.unbind(-1)
        return torch.cat((real * cos - imaginary * sin, real * sin + imaginary * cos), -1)

    def plain(parts):
        query, key, value = parts.unbind(2)
        heads = (x.transpose(1, 2) for x in (positioned(query), positioned(key), value))
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)

    assert_twins(
        kernels, lambda x: attention.attend_natively(kernels, x, rotation, eps), plain, leaves((2, length, 3, 3, width))
    )


@pytest.mark.parametrize("group", [1, 3])
@pytest.mark.parametrize("kind", ["tree", "separate rows"])
def test_attention_over_spans(kernels, kind, group):
    random = np.random.default_rng(0)
    prefix = random.integers(0, 99, 37)
    rows = [np.concatenate([prefix[:shared], random.integers(0, 99, own)]) for shared, own in ROW_LENGTHS]
    if kind == "tree":
        pack = Pack(rows)
        spans, visible = torch.from_numpy(pack.spans()), torch.zeros(len(pack), len(pack), dtype=torch.bool)
        for path in pack.places:
            visible[np.ix_(path, path)] |= torch.ones(len(path), len(path), dtype=torch.bool).tril()
    else:
        lengths = torch.tensor([len(row) for row in rows])
        spans = torch.stack([lengths.cumsum(0) - lengths, lengths.cumsum(0)], 1).repeat_interleave(lengths, 0).int()
        visible = torch.block_diag(*(torch.ones(length, length) for length in lengths)).bool()

    def plain(parts):
        heads = (x.transpose(1, 2) for x in parts.flatten(2, 3).split([2 * group, 2, 2], dim=2))
        return F.scaled_dot_product_attention(*heads, visible, enable_gqa=True).transpose(1, 2)

    inputs = leaves((1, len(spans), group + 2, 2, 24))
    assert_twins(kernels, lambda x: attention.attend_natively(kernels, x, spans=spans), plain, inputs)


def test_a_norm_with_a_weight_and_swiglu(kernels, calls):
    def fast(x, weight):
        return pointwise.gated(pointwise.rms_norm_for_product(x, 0.1, weight))

    def plain(x, weight):
        gate, rest = F.rms_norm(x, (96,), weight, 0.1).chunk(2, -1)
        return F.silu(gate) * rest

    assert_twins(kernels, fast, plain, leaves((3, 50, 96), (96,)))
    assert calls == ["rms_norm", "swiglu", "swiglu_backward", "rms_norm_backward"]


def in_torch(weight, dtype):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("STOKER_NATIVE", "0")
        return int8.Int8Matrix(weight, dtype)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(1, 110), sides | st.just(2100), sides, st.sampled_from([0, 3, 16, 70]), st.booleans())
def test_a_product_in_8_bits_is_its_twins_and_near_the_true_one(kernels, rows, depth, outputs, rank, has_more):
    x, weight, down, up, bias, other = (
        each.detach()
        for each in leaves((rows, depth), (outputs, depth), (rank, depth), (rank, outputs), outputs, (rows, outputs))
    )
    adapter = int8.LowRank(down, up / 8) if rank else None
    weight = weight.to(kernels.dtype) if rows % 2 else weight
    weight = weight.T.contiguous().T if has_more else weight
    more = {"bias": bias, "other": other} if has_more else {}
    found, narrow = int8.Int8Matrix(weight, kernels.dtype).product(x.to(kernels.dtype), adapter, **more)
    twin, twins_narrow = in_torch(weight, kernels.dtype).product(x.to(kernels.dtype), adapter, **more)
    true = x @ (weight.float().T + down.T @ up / 8) + sum(more.values())
    # A single dot product can be near zero, so errors are set against the usual size of one.
    usual = (rows * outputs * depth * (1 + rank / 64)) ** 0.5
    assert found.dtype == twin.dtype
    assert (found.float() - twin.float()).norm() < 0.003 * usual
    assert (narrow - twins_narrow).norm() <= 0.003 * (rows * rank * depth) ** 0.5
    assert (found.float() - true).norm() < 0.03 * usual


def test_factors_of_the_full_range_do_not_overflow(kernels):
    """Once rotated, every term is 127 or -127, and neighbours agree. AVX2's product of bytes would saturate on them."""
    signs = torch.tensor([[1.0] * 4096, [-1.0] * 4096, [1.0, 1.0, -1.0, -1.0] * 1024])
    rows = (signs.view(3, -1, 64) @ int8._rotation().T).flatten(1)
    found = int8.Int8Matrix(rows, kernels.dtype).product(rows, other=torch.zeros(3, 3))[0]
    assert_close(found, signs @ signs.T, rtol=1e-6, atol=0)


def test_a_rows_product_in_8_bits_depends_on_no_other_row(kernels):
    x, weight, down, up = (each.detach() for each in leaves((103, 200), (90, 200), (8, 200), (8, 90)))
    x[5], x[6, 7], x[8, 9], x[10] = 1e6 * x[5], torch.nan, torch.inf, 0
    matrix, adapter = int8.Int8Matrix(weight, kernels.dtype), int8.LowRank(down, up)
    whole = matrix.product(x, adapter)[0]
    parts = torch.cat([matrix.product(part, adapter)[0] for part in x.split([1, 4, 97, 1])])
    assert_close(whole, parts, rtol=0, atol=0, equal_nan=True)
    assert (~whole.isfinite()).all(1).nonzero().flatten().tolist() == [6, 8]
    assert not whole[10].any()


def test_a_huge_feature_does_not_round_the_others_away(kernels):
    x, weight = (each.detach() for each in leaves((20, 256), (30, 256)))
    x[:, 3], weight[:, 3] = 300, 0
    unrotated = (x * 127 / 300).round() * 300 / 127 @ weight.T
    found = int8.Int8Matrix(weight, kernels.dtype).linear(x).float()
    assert relative_error(found, x @ weight.T) < relative_error(unrotated, x @ weight.T) / 3


@pytest.mark.parametrize("passes", ["none", "backward", "both"])
@pytest.mark.parametrize(("rank", "is_gated"), [(8, True), (3, False), (0, False)])
def test_a_lora_layer(kernels, calls, passes, rank, is_gated):
    x, gate, down, up, weight, bias = leaves((2, 70, 80), (2, 70, 80), (rank, 80), (rank, 50), (50, 80), 50)
    weight, bias = weight.detach(), bias.detach()
    rounded = None if passes == "none" else int8.Int8Weight(weight, kernels.dtype, passes == "both")
    inputs = [x, *[gate] * is_gated, *[down, up] * bool(rank)]

    @computing_with(kernels)
    def fast(*_):
        adapter = int8.LowRank(down, up) if rank else None
        return lora.lora_linear(x, weight, bias, adapter, gate=gate if is_gated else None, int8=rounded)

    def plain(*_):
        return (F.silu(gate) * x if is_gated else x) @ (weight.T + down.T @ up) + bias

    limit = 0.025 if rounded else 0.01 if kernels.dtype == BF16 else 2e-6
    assert max(map(relative_error, value_and_gradients(fast, inputs), value_and_gradients(plain, inputs))) < limit
    assert calls.count("int8_product") == ["none", "backward", "both"].index(passes)


def test_norm_and_gelu(kernels, calls):
    inputs = leaves((3, 5, 48))
    assert_twins(
        kernels, lambda x: pointwise.rms_norm_for_product(x, 0.1), lambda x: F.rms_norm(x, (48,), eps=0.1), inputs
    )
    assert_twins(
        kernels, lambda x: pointwise.gelu(4 * x.to(kernels.dtype)), lambda x: F.gelu(4 * x, approximate="tanh"), inputs
    )
    assert calls == ["rms_norm", "rms_norm_backward", "gelu", "gelu_backward"]


@pytest.mark.parametrize("vocabulary", [7, 64, 531])
def test_loss_in_several_chunks(kernels, calls, monkeypatch, vocabulary):
    monkeypatch.setattr(head, "_CHUNK", 40 * vocabulary)
    targets = torch.randint(vocabulary, (3, 35), generator=torch.Generator().manual_seed(0)).index_fill(
        1, torch.tensor([3, 9]), -100
    )
    assert_twins(
        kernels,
        lambda x, weight: head.head_loss(x / 4, weight, targets),
        lambda x, weight: F.cross_entropy((x / 4 @ weight.T).flatten(0, 1), targets.flatten()),
        leaves((3, 35, 16), (vocabulary, 16)),
    )
    assert calls.count("cross_entropy") == 3


@pytest.mark.parametrize("target", [-1, 64])
def test_a_target_that_is_no_token_is_refused(kernels, target):
    with computing_with(kernels), pytest.raises(IndexError, match="out of bounds"):
        head.head_loss(*leaves((40, 16), (64, 16)), torch.full((40,), target))


@pytest.mark.parametrize("shape", [(128, 128), (130, 300), (300, 130), (260, 9, 30), (40, 33)])
def test_muon(kernels, calls, monkeypatch, shape):
    """Against the twin in fp32. A matrix with no gradient at all only decays."""
    monkeypatch.setattr(muon, "_MOST_NATIVE_ROWS_IN_FP32", 512)
    moves = []
    for switch in "10":
        monkeypatch.setenv("STOKER_NATIVE", switch)
        monkeypatch.setattr(muon, "_dtype_for", lambda *_, dtype=kernels.dtype if switch == "1" else FP32: dtype)
        weights = leaves(*[shape] * (torch.get_num_threads() + 1))
        before = torch.stack(weights).detach()
        optimizer = muon.Muon([{"params": weights, "muon": True}], 0.1, (0.9, 0.95), 1e-8, 0.2)
        for _ in range(2):
            for index, weight in enumerate(weights):
                weight.grad = index * torch.randn(shape) * torch.rand(shape[-1])
            optimizer.step()
        moves.append(torch.stack(weights).detach() - 0.98**2 * before)
    assert calls == ["muon"] * 2
    assert relative_error(*moves) < (0.04 if kernels.dtype == BF16 else 1e-4)
    assert moves[0][0].abs().max() < 1e-6


def model_and_ids(architecture):
    torch.manual_seed(0)
    model = GPT(GPTConfig(architecture, vocab_size=100, block_size=40, n_layer=2, n_head=2, n_embd=64))
    for weight in model.parameters():
        weight.data += 0.03 * torch.randn_like(weight)  # Some start at zero, which would hide the layers before.
    return model, torch.randint(100, (5, 40))


def loss_and_gradient(kernels, model, ids):
    with computing_with(kernels):
        loss = model(ids, labels=ids).loss
    return loss, torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("architecture", ["gpt2", "modern", "llama"])
def test_a_model_is_as_near_to_fp64_as_without_them(kernels, calls, monkeypatch, architecture):
    model, ids = model_and_ids(architecture)
    exact = loss_and_gradient(kernels, copy.deepcopy(model).double(), ids)
    assert not calls
    found = loss_and_gradient(kernels, model, ids)
    assert {"attention", "attention_backward", "cross_entropy"} <= set(calls)
    monkeypatch.setenv("STOKER_NATIVE", "0")
    twin = loss_and_gradient(kernels, model, ids)
    assert_close(found[0].double(), exact[0].double(), atol=0, rtol=1e-3)
    assert relative_error(found[1], exact[1]) < 1.3 * relative_error(twin[1], exact[1])


def test_the_same_bits_every_time_although_threads_take_work_as_they_come(kernels):
    model, ids = model_and_ids("modern")
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        first, *others = (loss_and_gradient(kernels, model, ids)[1] for _ in range(5))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", ["gpt2", "modern"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_shows_in_the_loss_or_the_gradient(kernels, architecture, value):
    valid, ids = model_and_ids(architecture)
    for name, _ in valid.named_parameters():
        model = copy.deepcopy(valid)
        model.get_parameter(name).data[0] = value
        loss, gradient = loss_and_gradient(kernels, model, ids.index_fill(1, torch.tensor(0), 0))
        assert not (loss + gradient.norm()).isfinite(), name


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_a_build_without_a_compiler_says_so_and_succeeds(tmp_path, monkeypatch, compiler):
    shutil.copytree(build.FOLDER, tmp_path / "native")
    monkeypatch.setenv("CC", compiler)
    built = subprocess.run([sys.executable, tmp_path / "native/build.py"], capture_output=True, text=True, check=True)
    assert "PyTorch" in built.stderr
    assert not list(tmp_path.rglob("*.so"))
