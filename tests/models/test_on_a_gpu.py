"""What a step on a GPU is made of, as far as a CPU and the meta device can show."""

import copy
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from gpt_samples import sweep_but
from huggingface_samples import VOCABULARY, disturb, gradients, log_probs_alone, loss_alone, sample_rows, tiny_model
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode

from stoker.kernels import head
from stoker.models.huggingface import packing
from stoker.models.huggingface.adapters import add_lora
from stoker.models.huggingface.scoring import padded
from stoker.models.huggingface.tuning import ready_for_rows

needs_varlen = pytest.mark.skipif(torch.__version__ < "2.13", reason="stoker uses varlen_attn from torch 2.13 on")
ROWS = sample_rows()


class Kernels(TorchDispatchMode):
    """Counts the operations that would start a kernel, and notes the size of the largest result."""

    def __init__(self):
        super().__init__()
        self.counts, self.largest = Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple | list) else result
        if isinstance(first, torch.Tensor) and not op.is_view and op is not torch.ops.aten._unsafe_view.default:
            self.counts[op.name()] += first.is_meta and "empty" not in op.name()
            self.largest = max(self.largest, first.numel())
        return result


class FusedNorm(torch.autograd.Function):
    """`F.rms_norm` as on CUDA, a kernel each way. On the meta device torch takes it apart."""

    @staticmethod
    def forward(ctx, x, shape, weight, eps):
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return grad.clone(), None, None, None


@needs_varlen
@pytest.mark.parametrize(("shared", "fuses_norms", "most"), [(0, False, 1), (0, True, 0.7), (300, True, 0.7)])
def test_a_step_has_one_attention_call_a_layer_and_fewer_kernels_than_peft(shared, fuses_norms, most, monkeypatch):
    stock = tiny_model("qwen3", max_position_embeddings=1024).bfloat16()
    add_lora(stock, 16, 16)
    model = ready_for_rows(copy.deepcopy(stock)).to("meta").train()
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(4, 1025))
    ids[:, :shared], ids[:, shared] = 0, range(4)
    if fuses_norms:
        monkeypatch.setattr(F, "rms_norm", FusedNorm.apply)
    with Kernels() as ours:
        model(**padded([(row, np.ones(1025, bool)) for row in ids])).loss.backward()

    def flash(*qkv, **options):  # On the meta device torch would count the many kernels of plain products.
        return torch.ops.aten._scaled_dot_product_flash_attention(*qkv[:3])[0]

    monkeypatch.setattr(F, "scaled_dot_product_attention", flash)
    stock.set_attn_implementation("sdpa")
    tokens, no_mask = torch.tensor(ids[:, :-1], device="meta"), {"full_attention": None}
    stock.to("meta").train()
    with Kernels() as pefts:
        stock(input_ids=tokens, labels=tokens, attention_mask=no_mask, use_cache=False).loss.backward()

    of_attention = {name: count for name, count in ours.counts.items() if "attn" in name or "attention" in name}
    assert of_attention == {"torch_attn::_varlen_attn": 2, "torch_attn::_varlen_attn_backward": 2}
    assert ours.counts.total() < most * pefts.counts.total()


@pytest.fixture
def flash_calls(monkeypatch):
    """Stands in for the kernel, a sequence at a time, with the mask for which torch itself calls it as causal."""
    calls = []

    def varlen_attn(query, key, value, query_starts, key_starts, max_q, max_k, *, scale, window_size, enable_gqa):
        assert query_starts.dtype == key_starts.dtype == torch.int32 and window_size[1] == 0
        assert [max_q, max_k] == [query_starts.diff().max(), key_starts.diff().max()]
        calls.append(window_size[0])
        queries = query.split(query_starts.diff().tolist())
        keys, values = (x.split(key_starts.diff().tolist()) for x in (key, value))
        outputs = []
        for q, k, v in zip(queries, keys, values, strict=True):
            mask = causal_lower_right(len(q), len(k))._materialize(q.device)
            mask = mask if window_size[0] == -1 else mask.triu(len(k) - len(q) - window_size[0])
            by_head = (x.transpose(0, 1) for x in (q, k, v))
            outputs.append(F.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=enable_gqa))
        return torch.cat(outputs, 1).transpose(0, 1)

    def turn_on():
        monkeypatch.setenv("STOKER_NATIVE", "0")
        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_attn)
        monkeypatch.setattr(packing, "has_flash_attention", lambda device: True)
        monkeypatch.setattr(packing, "_suits_flash_attention", lambda *qkv: True)
        return calls

    return turn_on


@needs_varlen
@pytest.mark.parametrize(
    ("family", "windows"),
    sweep_but(
        [0, 3],
        [
            ("gemma3_text", [4, -1]),
            ("llama", [-1, -1]),
            ("mistral", [6, 6]),
            ("llama4_text", []),  # Chunks are no window.
            ("gpt2", [-1, -1]),
            ("gemma2", []),  # A cap on the scores.
            ("gpt_oss", []),  # Sinks.
        ],
    ),
)
def test_flash_attention_gives_the_update_of_rows_taken_alone(family, windows, flash_calls):
    stock = disturb(tiny_model(family))
    model = ready_for_rows(copy.deepcopy(stock)).train()
    calls = flash_calls()
    for rows in (ROWS, [ROWS[0], ROWS[-1]]):
        expected, loss = loss_alone(stock, rows), model(**padded(rows)).loss
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(gradients(model, loss), gradients(stock, expected), rtol=1e-3, atol=2e-5)
    assert calls == 2 * windows


@needs_varlen
def test_a_flash_kernel_that_aligns_its_mask_otherwise_is_found_out(flash_calls, monkeypatch):
    flash_calls()
    is_exact = partial(packing._flash_is_exact.__wrapped__, torch.device("cpu"), torch.bfloat16)
    assert is_exact()
    monkeypatch.setitem(globals(), "causal_lower_right", causal_upper_left)
    assert not is_exact()


@pytest.mark.parametrize("is_frozen", [True, False])
def test_the_head_is_chunked_for_losses_by_token(is_frozen, monkeypatch):
    monkeypatch.setattr(head, "_CHUNK", 5 * 4000)
    stock = tiny_model("qwen3", vocab_size=4000, hidden_size=8, num_hidden_layers=1)
    stock.lm_head.requires_grad_(not is_frozen)
    model = ready_for_rows(copy.deepcopy(stock))
    weights = torch.linspace(-1, 2, len(ROWS))
    with Kernels() as kernels:
        log_probs = model(**padded(ROWS), by_row=True, temperature=0.7).log_probs
        found = gradients(model, log_probs @ weights)
    assert kernels.largest < 4000 * sum(is_target.sum() for _, is_target in ROWS) / 2
    stock.lm_head.register_forward_hook(lambda layer, args, logits: logits / 0.7)
    expected = log_probs_alone(stock, ROWS)
    torch.testing.assert_close(log_probs, expected)
    torch.testing.assert_close(found, gradients(stock, expected @ weights), rtol=1e-3, atol=1e-4)


def test_the_head_is_chunked_in_fp16_and_its_sums_do_not_overflow(monkeypatch):
    monkeypatch.setattr(head, "_CHUNK", 512 * 64)
    torch.manual_seed(0)
    hidden, weight, targets = torch.randn(2048, 8), 0.1 * torch.randn(64, 8), torch.zeros(2048, dtype=torch.long)
    hidden[:, 0], weight[:, 0] = 300, 0  # An outlier, such as GPT-2 has.
    inputs = [hidden.requires_grad_(), weight.requires_grad_()]
    with Kernels() as kernels, torch.autocast("cpu", torch.float16):
        found = torch.autograd.grad(2.0**16 * head.head_loss(*inputs, targets), inputs)
    assert kernels.largest == 512 * 64
    expected = torch.autograd.grad(2.0**16 * F.cross_entropy(hidden @ weight.T, targets), inputs)
    assert all((a - b).norm() < 2e-3 * b.norm() for a, b in zip(found, expected, strict=True))
