"""Decoding against an uncached loop and against transformers' own `generate`."""

from collections import Counter
from itertools import pairwise

import pytest
import tokenizers
import torch
from gpt_samples import sweep_but

from stoker.data.tokenizer import Tokenizer
from stoker.generation.characters import CharacterStream
from stoker.generation.generator import Generator, Prompt
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.generation.kv_cache import PrefixTree
from stoker.generation.options import Constraint, DecodingOptions
from stoker.generation.search import Rules, Sampling
from stoker.runtime.errors import InputError, StokerError

PROMPTS = ["The cat", "a", "sat by a red door, and a category of dogs", ""]
GREEDY = DecodingOptions(temperature=0, max_new_tokens=12)


def generate_text(model, tokenizer, prompts, options):
    return [completion.text for completion in Generator(model, tokenizer).generate([*map(Prompt, prompts)], options)]


def uncached_greedy(model, tokenizer, prompt, count, limit=10**6):
    """One whole forward pass for each token. A full window drops to its last three quarters."""
    window, new = (tokenizer.encode(prompt) or [tokenizer.end_id])[-limit:], []
    for _ in range(count):
        token = int(model(input_ids=torch.tensor([window])).logits[0, -1].argmax())
        if token == tokenizer.end_id:
            break
        new.append(token)
        window = [*window, token] if len(window) < limit else [*window, token][-(limit * 3 // 4) :]
    return tokenizer.decode(new).rstrip("\ufffd")


def stock_model(kind, tokenizer, **sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    ends = {"bos_token_id": tokenizer.end_id, "eos_token_id": tokenizer.end_id, "pad_token_id": None}
    config = AutoConfig.for_model(kind, vocab_size=tokenizer.vocab_size, initializer_range=0.3, **ends, **sizes)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("architecture", ["gpt2", "modern"])
def test_cached_batch_equals_one_uncached_prompt_at_a_time(random_gpt, characters, architecture):
    model = random_gpt(characters, architecture)
    expected = [uncached_greedy(model, characters, prompt, 12) for prompt in PROMPTS]
    assert generate_text(model, characters, PROMPTS, GREEDY) == expected
    assert len(set(expected)) > 2


@pytest.mark.parametrize("architecture", ["gpt2", "modern"])
def test_prompt_and_output_may_be_longer_than_the_context(random_gpt, characters, architecture):
    model = random_gpt(characters, architecture, block_size=16)
    expected = [uncached_greedy(model, characters, prompt, 40, limit=16) for prompt in PROMPTS]
    assert generate_text(model, characters, PROMPTS, DecodingOptions(temperature=0, max_new_tokens=40)) == expected
    assert max(map(len, expected)) > 16


def test_keywords_stay_in_view_when_the_window_slides(random_gpt, characters, monkeypatch):
    reads, place = [], PrefixTree.place
    monkeypatch.setattr(PrefixTree, "place", lambda tree, rows: reads.extend(rows) or place(tree, rows))
    generator = Generator(random_gpt(characters, block_size=16), characters, PromptFormat())
    list(generator.generate([Prompt("The cat sat by a red door", ("dog",))], GREEDY))
    assert sum(len(later) < len(row) for row, later in pairwise(reads)) > 1
    assert all(characters.decode(row).startswith(" dog =") for row in reads)


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes"),
    sweep_but(
        [1, 3],
        [
            ("llama", SMALL | {"intermediate_size": 64}),
            ("mistral", SMALL | {"intermediate_size": 64, "num_key_value_heads": 1, "sliding_window": 6}),
            ("opt", SMALL | {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3}),
            ("lfm2", SMALL | {"intermediate_size": 64, "num_key_value_heads": 1, "full_attn_idxs": [1]}),
            ("bloom", SMALL),
            ("rwkv", {"hidden_size": 32, "num_hidden_layers": 2}),
            ("mamba", {"hidden_size": 32, "num_hidden_layers": 1}),
        ],
    ),
)
def test_other_architectures_generate_as_without_a_cache(characters, kind, sizes):
    model = stock_model(kind, characters, **sizes)
    assert generate_text(model, characters, PROMPTS, GREEDY) == [
        uncached_greedy(model, characters, p, 12) for p in PROMPTS
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 1},
        {"num_beams": 1, "no_repeat_ngram_size": 2},
        {"num_beams": 4},
        {"num_beams": 3, "length_penalty": 0.0},
        {"num_beams": 3, "length_penalty": 2.0, "no_repeat_ngram_size": 2},
    ],
)
def test_search_equals_stock_transformers(random_gpt, characters, save_model, settings):
    from transformers import AutoModelForCausalLM

    ours = random_gpt(characters)
    with torch.no_grad():
        ours.get_input_embeddings().weight[characters.end_id] *= 1.6  # So that some texts end early.
    stock = AutoModelForCausalLM.from_pretrained(save_model(ours, characters))
    prompts = PROMPTS[:3]
    count = min(settings["num_beams"], 2)
    expected = []
    for ids in map(characters.encode, prompts):
        rows = stock.generate(torch.tensor([ids]), max_new_tokens=10, num_return_sequences=count, **settings)
        expected += [characters.decode(row[len(ids) :]) for row in rows]
    options = DecodingOptions(temperature=0, max_new_tokens=10, num_samples=count, **settings)
    assert generate_text(ours, characters, prompts, options) == expected
    assert generate_text(stock, characters, prompts, options) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
        ({"temperature": 1, "top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"temperature": 1, "top_p": 0.9}, [0.526, 0.316, 0.158, 0]),
        ({"temperature": 1, "top_p": 0.01}, [1, 0, 0, 0]),
        ({"temperature": 1e-45}, [1, 0, 0, 0]),
    ],
)
def test_samples_follow_the_distribution_asked_for(settings, expected):
    search = Sampling(
        Rules(DecodingOptions(max_new_tokens=10**4, **settings), frozenset()), torch.Generator().manual_seed(0)
    )
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    counts = Counter(search.step(logits)[0][1] for _ in range(1000))
    assert [counts[token] / 1000 for token in range(4)] == pytest.approx(expected, abs=0.045)
    assert not any(counts[token] for token in range(4) if not expected[token])


@pytest.mark.parametrize("beams", [1, 3])
def test_seed_alone_decides_the_samples(random_gpt, characters, beams):
    model, prompts = random_gpt(characters), [Prompt(text) for text in PROMPTS]

    def texts(seed, rows):
        options = DecodingOptions(max_new_tokens=8, num_samples=2, num_beams=beams, temperature=3, seed=seed)
        return [output.text for output in Generator(model, characters, rows=rows).generate(prompts, options)]

    assert texts(1, rows=1) == texts(1, rows=32) != texts(2, rows=32)
    assert len(set(texts(1, rows=32))) > len(prompts)


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 5, "frequency_penalty": 1.0}, {"num_beams": 3, "frequency_penalty": 1.0}]
)
def test_a_completion_has_its_ids_and_the_models_own_log_probabilities(random_gpt, characters, settings):
    model, ends = random_gpt(characters), frozenset(characters.encode("aeo"))
    options = DecodingOptions(max_new_tokens=5, temperature=5, num_samples=4, **settings)
    completions = list(Generator(model, characters, other_end_ids=ends).generate([*map(Prompt, PROMPTS[:3])], options))
    for completion in completions:
        prompt, new = characters.encode(completion.prompt.text), completion.token_ids
        logprobs = model(input_ids=torch.tensor([[*prompt, *new]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        assert completion.logprobs == pytest.approx(logprobs[range(len(new)), new].tolist(), abs=1e-4)
        assert completion.prompt_tokens == len(prompt)
        if new[-1] in {*ends, characters.end_id}:
            assert (completion.finish_reason, completion.text) == ("stop", characters.decode(new[:-1]))
        else:
            assert (completion.finish_reason, completion.text, len(new)) == ("length", characters.decode(new), 5)
    assert {completion.ended for completion in completions} == {False, True}


class OnDevice(torch.Tensor):
    """Counts the calls at which the host would wait for a GPU. All that is computed from one is one too."""

    waits = 0
    is_cpu = False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function.__name__ in ("tolist", "item", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__"):
            OnDevice.waits += 1
            return result.as_subclass(torch.Tensor) if isinstance(result, torch.Tensor) else result
        return result


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"top_k": 9, "top_p": 0.9, "frequency_penalty": 1, "no_repeat_ngram_size": 2},
        {"num_beams": 3},
        {"constraint": Constraint(choices=("a cat", "a dog"))},
    ],
)
def test_a_step_waits_for_the_device_once_for_the_whole_batch(random_gpt, characters, monkeypatch, settings):
    model, steps = random_gpt(characters), []

    def move_logits(module, args, output):
        steps.append(len(output.logits.flatten(0, 1)))
        output.logits = output.logits.as_subclass(OnDevice)

    model.register_forward_hook(move_logits)
    monkeypatch.setattr(OnDevice, "waits", 0)
    generate_text(model, characters, PROMPTS, DecodingOptions(max_new_tokens=9, **settings))
    assert steps[0] == len(PROMPTS)
    assert OnDevice.waits == len(steps)


def test_generating_leaves_training_mode_and_random_state_alone(random_gpt, characters):
    model = random_gpt(characters)
    expected = generate_text(model, characters, ["a"], DecodingOptions(max_new_tokens=8))
    state = torch.get_rng_state()
    assert generate_text(model.train(), characters, ["a"], DecodingOptions(max_new_tokens=8)) == expected
    assert all(module.training for module in model.modules())
    assert torch.equal(state, torch.get_rng_state())


def test_stream_gives_whole_characters_as_soon_as_they_are_whole(bpe):
    text = "a 龘🜚é b"
    ids = bpe.encode(text)
    stream = CharacterStream(bpe, bpe.encode("白"))
    pieces = [stream.add(token) for token in ids]
    assert "" in pieces
    assert ["".join(pieces[:n]) for n in range(len(ids) + 1)] == [
        bpe.decode(ids[:n]).rstrip("\ufffd") for n in range(len(ids) + 1)
    ]


@pytest.fixture
def llama_like():
    vocabulary = {"▁a": 0, "▁cat": 1, "</s>": 2, "<unk>": 3, "<s>": 4}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 4)])
    return Tokenizer(backend, {"eos_token": "</s>"})


def test_first_space_survives_a_tokenizer_that_drops_it_when_decoding(llama_like):
    stream = CharacterStream(llama_like, [0])
    assert [stream.add(1), stream.add(0)] == [" cat", " a"]


def test_a_prompt_gets_the_start_token_that_its_tokenizer_calls_for(random_gpt, llama_like):
    generator = Generator(random_gpt(llama_like), llama_like)
    assert [generator.window(Prompt(text)).tokens for text in ("a cat", "")] == [(4, 0, 1), (4,)]


@pytest.mark.parametrize("beams", [1, 2])
def test_streamed_text_is_the_output(random_gpt, bpe, beams):
    pieces = []
    options = DecodingOptions(max_new_tokens=40, num_beams=beams, temperature=2)
    [output] = Generator(random_gpt(bpe), bpe).generate([Prompt("白")], options, on_text=pieces.append)
    assert "".join(pieces) == output.text
    assert len(pieces) > 10 if beams == 1 else len(pieces) == 1


def test_a_prompts_own_decoding_gives_the_text_and_its_stream(random_gpt, bpe):
    pieces, options = [], DecodingOptions(max_new_tokens=30, temperature=2)
    prompt = Prompt("白", decode=lambda tokens: bpe.decode(tokens[3:]))
    [output] = Generator(random_gpt(bpe), bpe).generate([prompt], options, on_text=pieces.append)
    assert "".join(pieces) == output.text == bpe.decode(output.token_ids[3:]).rstrip("\ufffd")
    assert len(pieces) > 10


def test_broken_weights_are_reported_and_not_sampled_from(random_gpt, characters):
    model = random_gpt(characters)
    torch.nn.init.constant_(model.get_input_embeddings().weight, float("nan"))
    with pytest.raises(StokerError, match="not finite"):
        generate_text(model, characters, ["a"], DecodingOptions())


@pytest.mark.parametrize("settings", [{"top_p": 0}, {"temperature": -1}, {"num_beams": 0}, {"max_new_tokens": 0}])
def test_impossible_options_are_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        DecodingOptions(**settings)
