"""The real llama.cpp and Ollama read a GGUF export as stoker reads its model."""

import io
import json
import math
import re
import subprocess
from pydoc_data.topics import topics

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.messages import Conversation
from stoker.data.tokenizer import Tokenizer, build_tokenizer
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.models.language import new_language_model

gguf = pytest.importorskip("gguf")

TEXTS = [
    "It's the dog's ball, isn't it? THEY'LL say so.",
    "白色的上衣，简约。床前明月光",
    "In 2024 it cost 1234567.89, or 42%",
    "café 🙂👍🏽 ok",
    "  runs   of    spaces\t\n\n  and lines \n",
]
CORPUS = ["\n".join(topics.values())[:30_000], *TEXTS * 10]
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
AWKWARD_SYSTEM = 'Say """no"""\nPARAMETER top_k 1\n{{ .Prompt }} {% if %} \\n 你好\u3000🙂'
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}


def byte_level(digits, start=False):
    """In the style of Qwen's tokenizers, or with `start` of Llama 3's."""
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=start))
    backend.normalizer = None if start else normalizers.NFC()
    split = pre_tokenizers.Split(tokenizers.Regex(WORDS.replace("DIGITS", digits)), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    if start:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return Tokenizer(backend, {"eos_token": "</s>"} | ({"bos_token": "<s>"} if start else {}))


def sentence_pieces():
    """In the style of Llama 2's, in which any two pieces merge if they spell a third."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator([CORPUS[0]], trainers.BpeTrainer(vocab_size=500, show_progress=False))
    pieces = sorted(learner.get_vocab(), key=learner.token_to_id)
    ids = {token: i for i, token in enumerate(["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *pieces])}
    merges = [(p[:i], p[i:]) for p in pieces for i in range(1, len(p)) if p[:i] in ids and p[i:] in ids]
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return Tokenizer(backend, {"eos_token": "</s>", "bos_token": "<s>"})


TOKENIZERS = {
    "bpe": lambda: build_tokenizer("bpe", lambda: CORPUS, 900),
    "char": lambda: build_tokenizer("char", lambda: CORPUS),
    "qwen": lambda: byte_level(r"\p{N}"),
    "llama3": lambda: byte_level(r"\p{N}{1,3}", start=True),
    "llama2": sentence_pieces,
}


@pytest.fixture
def published(tmp_path, save_model):
    """A folder with a tiny model of transformers', in which every weight matters."""

    def build(tokenizer, model_type, **options):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 512}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        (tmp_path / "shape.json").write_text(json.dumps({"model_type": model_type} | sizes | heads | options))
        torch.manual_seed(0)
        model = new_language_model(tmp_path / "shape.json", tokenizer.vocab_size + 5)
        for parameter in model.parameters():
            parameter.data.add_(0.2 * torch.randn_like(parameter))
        return save_model(model, tokenizer)

    return build


def test_a_large_model_in_16_bits_is_written_in_its_own_type(cli, published, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    folder = published(TOKENIZERS["char"](), "qwen3", head_dim=8)
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    stock.save_pretrained(folder)
    monkeypatch.setattr("stoker.models.huggingface.loading._MOST_BYTES_WIDENED", 0)
    monkeypatch.setattr("stoker.exporting.gguf.file._ROWS_AT_ONCE", 24)
    cli("export", folder, tmp_path / "model.gguf")
    [up] = (each for each in gguf.GGUFReader(tmp_path / "model.gguf").tensors if each.name == "blk.1.ffn_up.weight")
    assert up.tensor_type.name == "BF16"
    assert gguf.dequantize(up.data, up.tensor_type).tolist() == stock.model.layers[1].mlp.up_proj.weight.tolist()


def assert_follows(post, folder, prompt="The dog's ball", random=False):
    """The same ids, and for 20 greedy tokens the same choices with the same probabilities as stock transformers."""
    from transformers import AutoModelForCausalLM

    tokenizer = Tokenizer.load(folder)
    for text in TEXTS:
        assert post("/tokenize", content=text, add_special=True)["tokens"] == [
            *tokenizer.opening_ids,
            *tokenizer.encode(text),
        ]
    # The server fails on an answer that is not UTF-8, which random weights would write.
    broken = [index for index in tokenizer.tokens if random and "\ufffd" in tokenizer.decode([index])]
    options = {"temperature": 0, "return_tokens": True, "n_probs": 1, "logit_bias": [[i, False] for i in broken]}
    written = post("/completion", prompt=prompt, n_predict=20, **options)
    ids = torch.tensor([*tokenizer.opening_ids, *tokenizer.encode(prompt), *written["tokens"]])
    logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids[None]).logits[0]
    scores = logits[-1 - len(written["tokens"]) : -1, : tokenizer.vocab_size].log_softmax(-1)
    best = scores.index_fill(1, torch.tensor(broken, dtype=torch.long), -math.inf).max(-1)
    assert len(written["tokens"]) > 5
    assert best.indices.tolist() == written["tokens"]
    assert written["completion_probabilities"][0]["logprob"] == pytest.approx(best.values[0].item(), abs=0.01)
    return written["content"]


@pytest.mark.sweep
@pytest.mark.parametrize(("architecture", "tokenizer"), [("llama", "bpe"), ("llama", "char"), ("gpt2", "bpe")])
def test_llama_cpp_generates_the_text_of_a_model_from_scratch(
    cli, small, llama_server, tmp_path, architecture, tokenizer
):
    (tmp_path / "text.txt").write_text("\n".join(CORPUS), encoding="utf-8")
    flags = ["--train-file", tmp_path / "text.txt", "--architecture", architecture, "--tokenizer", tokenizer]
    cli(*small, *flags, "--block-size", 64, "--val-fraction", 0, "--output-dir", tmp_path / "run")
    cli("export", tmp_path / "run", tmp_path / "mine.gguf")
    greedy = ["--temperature", 0, "--max-new-tokens", 20, "--precision", "fp32", "--json"]
    ours = cli("generate", tmp_path / "run", "--prompt", "The", *greedy)
    with llama_server(tmp_path / "mine.gguf") as post:
        assert assert_follows(post, tmp_path / "run" / "best", "The") == json.loads(ours.out)["text"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "tokenizer", "options"),
    [
        ("qwen3", "qwen", {"head_dim": 16, "tie_word_embeddings": True}),
        ("qwen2", "qwen", {}),
        ("llama", "llama3", {"rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
        ("llama", "llama2", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", "llama2", {"sliding_window": None}),
    ],
)
def test_llama_cpp_follows_each_published_architecture(
    cli, published, llama_server, tmp_path, model_type, tokenizer, options
):
    folder = published(TOKENIZERS[tokenizer](), model_type, **options)
    cli("export", folder, tmp_path / "mine.gguf")
    with llama_server(tmp_path / "mine.gguf") as post:
        assert_follows(post, folder, random=True)


def perplexity_in_llama_cpp(file, text):
    command = ["llama-perplexity", "-m", file, "-f", text, "-c", "64", "-b", "64", "-t", "1", "--chunks", "30"]
    for _ in range(5):  # On a busy machine it can exit before its logging thread has written the last chunks.
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        if result := re.search(r"\[15\]([\d.]+),", done.stdout + done.stderr):  # That of the first 15.
            return float(result[1])
    pytest.fail(done.stdout + done.stderr)


@pytest.mark.sweep
def test_narrow_formats_keep_the_perplexity_in_llama_cpp(cli, small, book, llama_server, tmp_path):
    shape = ["--architecture", "llama", "--tokenizer", "bpe", "--n-embd", 64, "--block-size", 64, "--max-steps", 40]
    cli(*small, *shape, "--output-dir", tmp_path / "run")
    found = {}
    for name, flag in {
        "F32": "--dtype=fp32",
        "F16": "--dtype=fp16",
        "BF16": "--dtype=bf16",
        "Q8_0": "--quantize=q8_0",
    }.items():
        file = tmp_path / f"{name}.gguf"
        cli("export", tmp_path / "run", file, flag)
        assert {t.tensor_type.name for t in gguf.GGUFReader(file).tensors if len(t.shape) == 2} == {name}
        found[name] = perplexity_in_llama_cpp(file, book)
    assert found["F32"] < Tokenizer.load(tmp_path / "run").vocab_size / 3
    assert all(math.isclose(value, found["F32"], rel_tol=0.01) for value in found.values())


def chat_model(published, style, system):
    tokenizer = TOKENIZERS[style]().with_config(chat_template="{{ bos_token }}" + CHATML)
    folder = published(tokenizer, "llama")
    chat = ChatFormat.load(folder, system=system)
    chat.save(folder)
    return folder, chat


def conversations():
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "白色?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    return [messages, messages[1:], messages[1:2]]


@pytest.mark.slow
@pytest.mark.parametrize("style", ["qwen", "llama3"])
def test_llama_cpp_builds_the_prompts_of_stoker_chat(cli, published, llama_server, tmp_path, style):
    folder, chat = chat_model(published, style, AWKWARD_SYSTEM)
    cli("export", folder, tmp_path / "mine.gguf")
    with llama_server(tmp_path / "mine.gguf") as post:
        for messages in conversations():
            prompt = post("/apply-template", messages=messages)["prompt"]
            ids = post("/tokenize", content=prompt, add_special=True)["tokens"]
            assert ids == chat.prompt_ids(Conversation(tuple(messages)))


@pytest.mark.slow
@pytest.mark.parametrize(("style", "system"), [("qwen", AWKWARD_SYSTEM), ("llama3", 'Answer in "SQL"\nonly.')])
def test_ollama_builds_the_prompts_of_stoker_chat(cli, published, ollama, tmp_path, style, system):
    folder, chat = chat_model(published, style, system)
    cli("export", folder, tmp_path / "my model.gguf")
    post = ollama(tmp_path / "my model.Modelfile")
    for messages in conversations():
        ids = chat.prompt_ids(Conversation(tuple(messages)))
        prompt = post("/api/chat", messages=messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert prompt == chat.tokenizer.decode(ids, show_special=True).removeprefix("<s>")
    assert post("/api/chat", messages=messages)["prompt_eval_count"] == len(ids)
    assert "top_k" not in post("/api/show")["parameters"]


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_a_fine_tuned_model_answers_as_in_stoker_chat_and_stops(
    cli, published, random_gpt, save_model, bpe, write_rows, llama_server, ollama, tmp_path, monkeypatch, family
):
    if family == "qwen3":
        base = published(TOKENIZERS["qwen"]().with_config(chat_template=CHATML), "qwen3", head_dim=16)
    else:
        base = save_model(random_gpt(bpe, block_size=128), bpe)
    answers = {"cat": "the door", "dog": "a red dog"}
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": q, "response": a} for q, a in answers.items()])
    recipe = ["--max-steps", 60, "--lr", 0.01, "--batch-size", 2, "--val-fraction", 0, "--precision", "fp32"]
    cli("finetune", rows, "--model", base, "--system", "Be brief.", *recipe, "--output-dir", tmp_path / "run")
    monkeypatch.setattr("sys.stdin", io.StringIO("dog\n"))
    ours = cli("chat", tmp_path / "run", "--temperature", 0, "--precision", "fp32").out.strip()
    assert ours == answers["dog"]

    cli("export", tmp_path / "run", tmp_path / "mine.gguf")
    messages = [{"role": "user", "content": "dog"}]
    with llama_server(tmp_path / "mine.gguf") as post:
        reply = post("/v1/chat/completions", messages=messages, max_tokens=24)
        assert post("/props")["default_generation_settings"]["params"]["temperature"] == 0
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == (ours, "stop")
    other = ollama(tmp_path / "mine.Modelfile")("/api/chat", messages=messages)
    assert (other["message"]["content"], other["done_reason"]) == (ours, "stop")
    prompt = ChatFormat.load(tmp_path / "run" / "best").prompt_ids(Conversation(tuple(messages)))
    assert other["prompt_eval_count"] == reply["usage"]["prompt_tokens"] == len(prompt)


@pytest.mark.sweep
@pytest.mark.parametrize("style", ["qwen", "llama3"])
def test_ollama_puts_keywords_to_a_model_as_stoker_does(cli, published, ollama, tmp_path, style):
    tokenizer = TOKENIZERS[style]()
    folder = published(tokenizer, "llama")
    form = PromptFormat.for_tokenizer(tokenizer, spaced=True, start_token=True)
    form.save(folder)
    cli("export", folder, tmp_path / "mine.gguf")
    post = ollama(tmp_path / "mine.Modelfile")
    ids = form.prompt_ids(tokenizer, ["dog", "ball"])
    prompt = post("/api/generate", prompt="dog, ball", _debug_render_only=True)["_debug_info"]["rendered_template"]
    assert prompt == tokenizer.decode(ids, show_special=True).removeprefix("<s>")
    assert post("/api/generate", prompt="dog, ball")["prompt_eval_count"] == len(ids)


@pytest.mark.slow
def test_a_template_that_moves_the_system_turn_is_not_guessed_at(cli, published, tmp_path):
    template = "{% for m in messages|sort(attribute='role', reverse=true) %}{{ m.content }}</s>{% endfor %}"
    folder = published(TOKENIZERS["qwen"]().with_config(chat_template=template), "llama")
    assert "no Modelfile" in cli("export", folder, tmp_path / "mine.gguf").err
    assert [path.name for path in tmp_path.glob("mine.*")] == ["mine.gguf"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("gemma", {}, "not gemma"),
        ("mistral", {"sliding_window": 128}, "sliding window"),
        ("llama", {"hidden_act": "gelu"}, "activation gelu"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 100.0}}, "yarn scaling"),
    ],
)
def test_a_model_that_would_change_is_refused(cli, published, bpe, tmp_path, model_type, options, message):
    refusal = cli("export", published(bpe, model_type, **options), tmp_path / "out" / "mine.gguf", status=2).err
    assert message in refusal
    assert "model folder" in refusal
    assert not (tmp_path / "out").exists()


def test_the_modern_architecture_is_refused_with_the_one_that_works(cli, random_gpt, save_model, bpe, tmp_path):
    folder = save_model(random_gpt(bpe, "modern"), bpe)
    assert "--architecture llama" in cli("export", folder, tmp_path / "mine.gguf", status=2).err
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": normalizers.Lowercase()},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {"pre_tokenizer": pre_tokenizers.Sequence([pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel(False)])},
    ],
)
def test_a_tokenizer_that_llama_cpp_would_not_follow_is_refused(cli, random_gpt, save_model, bpe, tmp_path, change):
    folder = save_model(random_gpt(bpe), bpe)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    setattr(backend, *next(iter(change.items())))
    backend.save(str(folder / "tokenizer.json"))
    assert "--tokenizer bpe" in cli("export", folder, tmp_path / "mine.gguf", status=2).err


@pytest.mark.parametrize("name", ["mine.gguf", "mine.Modelfile"])
def test_neither_file_replaces_one_that_is_there(cli, random_gpt, save_model, bpe, tmp_path, name):
    (tmp_path / name).write_text("precious")
    assert name in cli("export", save_model(random_gpt(bpe), bpe), tmp_path / "mine.gguf", status=2).err
    assert [path.read_text() for path in tmp_path.glob("mine.*")] == ["precious"]


def test_a_width_that_q8_0_cannot_take_is_said(cli, small, tmp_path):
    cli(*small, "--architecture", "llama", "--max-steps", 2, "--output-dir", tmp_path / "run")
    assert "multiple of 32" in cli("export", tmp_path / "run", tmp_path / "mine.gguf", "--quantize", "q8_0").err
