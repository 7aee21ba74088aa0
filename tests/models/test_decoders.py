"""The decoders against whole forward passes, and the batch that requests join and leave."""

import copy
import random
from contextlib import nullcontext

import pytest
import torch
from huggingface_samples import PACKED, PADDED, SIZES, VOCABULARY, disturb, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from stoker.generation import kv_cache
from stoker.generation.context import PaddedDecoder, decoder_for
from stoker.generation.generator import Generator, Prompt
from stoker.generation.kv_cache import PrefixTree
from stoker.generation.llama import LlamaDecoder
from stoker.generation.options import Constraint, DecodingOptions
from stoker.generation.stock import StockDecoder
from stoker.kernels.native import kernels_for
from stoker.models.huggingface.adapters import add_lora
from stoker.models.huggingface.tuning import ready_for_rows

GREEDY = DecodingOptions(max_new_tokens=5, temperature=0)
ODD = {"hidden_size": 36, "intermediate_size": 50, "num_attention_heads": 6, "head_dim": 6, "vocab_size": 99}


def model_of(family, **options):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | options)).eval()


def steps_of_rows():
    """Rows that share beginnings, fork, leave, come back, and join while others go on."""
    draw = random.Random(0)
    system, *own = (tuple(draw.choices(range(1, VOCABULARY), k=length)) for length in (19, 9, 1, 21))
    a, b, c = system + own[0], system + own[1], own[2]
    return [
        [a, b, system],
        [(*a, 5), (*a, 6), c],
        [(*c, 7), (*a, 6, 8), (*b, 3, 4)],
        [(*a, 6, 8, 9), (*c, 7, 2)],
        [a, (1,)],
    ]


@torch.no_grad()
def assert_as_alone(decoder, model, tolerance=2e-4, context=None):
    for rows in steps_of_rows():
        expected = torch.stack([model(input_ids=torch.tensor([row]), use_cache=False).logits[0, -1] for row in rows])
        with context or nullcontext():
            torch.testing.assert_close(decoder.next_logits(rows), expected, atol=tolerance, rtol=0)


def tokens_read(model):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


def in_c(dtype=torch.float32):
    if not kernels_for(dtype):
        pytest.skip("This processor has no kernels for the type.")
    return torch.autocast("cpu", enabled=dtype == torch.bfloat16)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family in ("gemma3_text", "lfm2") else pytest.mark.sweep)
        for family in PACKED | PADDED
    ],
)
def test_each_family_scores_rows_as_it_does_alone(family):
    model = tiny_model(family).eval()
    decoder = decoder_for(model, 128)
    assert isinstance(decoder, PaddedDecoder) == (family in (*PADDED, "gemma2", "gpt_oss", "llama4_text"))
    assert_as_alone(decoder, model)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", ODD | {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 7}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 80, "tie_word_embeddings": True}),
    ],
)
def test_the_kernels_and_their_twin_score_as_the_model_does(family, options, monkeypatch):
    model = disturb(model_of(family, **options))
    monkeypatch.setattr(kv_cache, "_TOKENS_IN_A_PASS", 16)
    assert_as_alone(StockDecoder(model), model)
    with in_c():
        assert_as_alone(LlamaDecoder(model), model)
    monkeypatch.setenv("STOKER_NATIVE", "0")
    assert_as_alone(decoder_for(model, 128), model)


@pytest.mark.parametrize("trained_tokens", [(), (5, 6)])
def test_an_adapter_in_training_is_read_unmerged_and_as_it_is_now(trained_tokens):
    model = model_of("llama", tie_word_embeddings=True)
    add_lora(model, 5, 7.0, trained_tokens=trained_tokens)
    ready_for_rows(model)
    for _ in range(2):
        disturb(model)
        assert_as_alone(StockDecoder(model), model, 1e-3)
        with in_c():
            decoder = decoder_for(model, 128)
            assert isinstance(decoder, LlamaDecoder)
            assert_as_alone(decoder, model, 1e-3)


def test_in_bf16_the_kernels_round_no_worse_than_autocast():
    model = model_of("llama", **ODD)
    add_lora(model, 4, 8.0)
    rows = steps_of_rows()[1]
    with torch.no_grad():
        exact = StockDecoder(disturb(model)).next_logits(rows)
        model.model.layers[0].mlp.bfloat16()
        with in_c(torch.bfloat16):
            ours, stock = ((each(model).next_logits(rows) - exact).norm() for each in (LlamaDecoder, StockDecoder))
    assert 0 < ours < 1.5 * stock


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_with_the_kernels_a_row_has_the_same_bits_in_any_company(dtype):
    model = model_of("llama", **ODD)
    with in_c(dtype):
        shared = LlamaDecoder(model)
        for rows in steps_of_rows():
            alone = torch.cat([LlamaDecoder(model).next_logits([row]) for row in rows])
            assert torch.equal(shared.next_logits(rows), alone)


def test_a_hook_or_a_class_of_the_users_is_not_passed_over():
    model = model_of("llama")
    own = copy.deepcopy(model)
    own.__class__ = type("LlamaForCausalLM", (type(model),), {})
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: 2 * output)
    assert_as_alone(decoder_for(model, 128), model)
    assert isinstance(decoder_for(own, 128), StockDecoder)


@pytest.mark.parametrize(
    ("family", "options", "is_shared"),
    [
        ("llama", {}, True),
        ("gemma3_text", PACKED["gemma3_text"], True),
        ("gpt_neo", {"window_size": 8, "attention_types": [[["global", "local"], 1]]}, False),
    ],
)
def test_a_shared_beginning_is_read_once_where_that_changes_no_answer(bpe, family, options, is_shared):
    model = model_of(family, **options, vocab_size=bpe.vocab_size)
    prompts = [Prompt(tokens=(*range(10, 50), *own)) for own in [(1,), (2, 3), (4, 5, 6)] * 2]
    generator = Generator(model, bpe, rows=4)
    alone = [output.token_ids for prompt in prompts for output in generator.generate([prompt], GREEDY)]
    counts = tokens_read(model)
    assert [output.token_ids for output in generator.generate(prompts, GREEDY)] == alone
    assert (sum(counts) < 2 * 40) == is_shared


def test_a_kept_cache_is_reused_as_far_as_it_agrees(bpe):
    model = model_of("llama", vocab_size=bpe.vocab_size)
    keeping = Generator(model, bpe, keeps_cache=True)
    first = tuple(range(10, 60))
    counts = tokens_read(model)
    for tokens, new in [(first, 50), ((*first, 7, 8, 9), 3), ((*first[:30], 5, 6), 2), (first, 1)]:
        [expected] = Generator(model, bpe).generate([Prompt(tokens=tokens)], GREEDY)
        counts.clear()
        [found] = keeping.generate([Prompt(tokens=tokens)], GREEDY)
        assert found.token_ids == expected.token_ids
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert counts[0] == new


def test_an_interrupted_pass_leaves_nothing_half_computed():
    model = model_of("llama")
    decoder = StockDecoder(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt), torch.no_grad():
        decoder.next_logits(steps_of_rows()[0])
    assert_as_alone(decoder, model)


def test_the_cache_stays_bounded_and_never_hands_out_another_texts_slot(monkeypatch):
    monkeypatch.setattr(kv_cache, "KEPT_TOKENS", 100)
    draw, tree, held, computed = random.Random(0), PrefixTree(), {}, 0
    system = tuple(range(30))
    rows = []
    for _ in range(1500):
        rows = [(*row, draw.randrange(3)) for row in rows if draw.random() < 0.8 and len(row) < 60]
        rows = list(dict.fromkeys([*rows, system + tuple(draw.choices(range(4), k=draw.randrange(9)))]))
        for row, run in zip(rows, tree.place(rows), strict=True):
            held |= {run.slots[position]: row[: position + 1] for position in run.positions}
            assert all(held[slot] == row[: position + 1] for position, slot in enumerate(run.slots))
            computed += len(run.tokens) > 8
    assert len(tree) <= 512 and computed == 1


def test_requests_with_options_of_their_own_join_and_leave_between_steps(bpe):
    generator = Generator(model_of("llama", vocab_size=bpe.vocab_size), bpe, rows=3)
    asked = [
        (Prompt("The cat"), DecodingOptions(max_new_tokens=12, temperature=0)),
        (Prompt("The cat"), DecodingOptions(max_new_tokens=4, temperature=2, seed=1)),
        (Prompt("A dog"), DecodingOptions(max_new_tokens=9, top_p=0.7, frequency_penalty=1, seed=2)),
        (Prompt("A"), DecodingOptions(temperature=2, constraint=Constraint(choices=("a red door", "a cat")))),
        (Prompt("The"), DecodingOptions(max_new_tokens=30, temperature=2, top_k=9, stop=("e",))),
    ]
    batch, requests = generator.new_batch(), []
    with torch.no_grad():
        [unwanted] = generator.requests(Prompt("The cat sat"), DecodingOptions())
        batch.add(unwanted)
        for prompt, options in asked:
            requests += generator.requests(prompt, options)
            batch.add(requests[-1])
            batch.step()
        batch.drop(lambda request: request is unwanted)
        while batch:
            batch.step()
    alone = [completion for prompt, options in asked for completion in generator.generate([prompt], options)]
    assert [request.completions()[0].token_ids for request in requests] == [each.token_ids for each in alone]
    assert len(unwanted.search.tokens) == len(asked)


@torch.no_grad()
def test_a_long_prompt_is_read_in_chunks_while_other_rows_go_on(bpe):
    generator = Generator(model_of("llama", vocab_size=bpe.vocab_size), bpe)
    prompts = [Prompt(tokens=tuple(range(10, 45))), Prompt(tokens=tuple(range(10, 20)))]
    expected = [each.token_ids for each in generator.generate(prompts, GREEDY)]
    batch, counts = generator.new_batch(prompt_chunk=10), tokens_read(generator.model)
    requests = [request for prompt in prompts for request in generator.requests(prompt, GREEDY)]
    for request in requests:
        batch.add(request)
    while batch:
        batch.step()
    assert counts == [10, 11, 11, 6, 2, 1, 1, 1]
    assert [request.completions()[0].token_ids for request in requests] == expected


def test_a_prompt_with_a_seed_is_sampled_alike_wherever_it_stands(bpe):
    generator = Generator(model_of("llama", vocab_size=bpe.vocab_size), bpe)
    options = DecodingOptions(max_new_tokens=6, temperature=2)
    texts = [each.text for each in generator.generate([Prompt("A", seed=7), Prompt("A"), Prompt("A", seed=7)], options)]
    assert texts[0] == texts[2] != texts[1]


def test_a_stop_string_ends_the_text_and_is_never_streamed(bpe):
    generator, options = Generator(model_of("llama", vocab_size=bpe.vocab_size), bpe), {"max_new_tokens": 30}
    [whole] = generator.generate([Prompt("A")], DecodingOptions(**options))
    for start in range(0, len(whole.text) - 4, 3):
        pieces, stop = [], (whole.text[start : start + 4], whole.text[-2:] + "never")
        [cut] = generator.generate([Prompt("A")], DecodingOptions(**options, stop=stop), on_text=pieces.append)
        assert "".join(pieces) == cut.text == whole.text.partition(stop[0])[0] and cut.ended
    pieces = []
    [uncut] = generator.generate([Prompt("A")], DecodingOptions(**options, stop=stop[1:]), on_text=pieces.append)
    assert "".join(pieces) == uncut.text == whole.text
