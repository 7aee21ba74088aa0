"""What the text commands report is what a model's logits give, on text that is framed alike everywhere."""

import json
import math
import random
import shutil

import numpy as np
import pytest
import tokenizers
import torch
from chat_samples import write_model
from gpt_samples import in_transformers, sweep_but
from hypothesis import given, strategies as st
from tokenizers import decoders, normalizers, processors
from torch.nn import functional as F
from toys import rows_of

import stoker
from stoker.data.loader import BatchIndices
from stoker.data.text.token_file import TokenFile
from stoker.data.tokenizer import Tokenizer
from stoker.generation.characters import CharacterStream, Continuation
from stoker.models.language import load_language_model, new_language_model, read_state
from stoker.runtime.weights import read_weights, write_weights
from stoker.tasks.pretrain.windows import TokenWindows

LETTERS = "abcdefghijklmnop"
START, END = 1, 2
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
NEW_MODEL = ["--n-layer", 1, "--n-head", 2, "--n-embd", 32, "--architecture", "gpt2", "--optimizer", "adamw"]
BRIEFLY = ["--max-steps", 2, "--batch-size", 4, "--block-size", 16, "--precision", "fp32"]


def sentencepiece(template="<s> $A", added=()):
    """Letters and spaces, with Llama 2's special tokens and its handling of spaces."""
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", "▁", ".", ",", "=", *LETTERS])}
    vocabulary["▁b"] = len(vocabulary)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "b")], unk_token="<unk>"))
    backend.add_special_tokens(["<unk>", "<s>", "</s>", *added])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", START), ("</s>", END)])
    return Tokenizer(backend, {"bos_token": "<s>", "eos_token": "</s>"})


LLAMA = sentencepiece()


@pytest.fixture
def noise(tmp_path):
    (path := tmp_path / "noise.txt").write_text("".join(random.Random(0).choices(LETTERS, k=600)))
    return path


@pytest.fixture
def base(random_gpt, save_model):
    return save_model(random_gpt(LLAMA), LLAMA)


def edit(path, **changes):
    stored = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({name: value for name, value in (stored | changes).items() if value is not ...}))
    return path


def scores_of(cli, *arguments):
    return json.loads(cli("evaluate", *arguments, "--json").out)


@torch.no_grad()
def stock_loss(folder, ids):
    ids = torch.tensor(ids)
    return F.cross_entropy(in_transformers(folder)(ids[None, :-1]).logits[0], ids[1:]).item()


def cut_back(run, step):
    for folder in [run / "final", *run.glob("checkpoint-*")]:
        if folder.name != f"checkpoint-{step}":
            shutil.rmtree(folder)
    (run / "summary.json").unlink()


@pytest.mark.sweep
@pytest.mark.slow
def test_a_class_that_does_not_shift_its_labels_gets_the_true_loss_on_noise(cli, noise, tmp_path):
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    config = edit(tmp_path / "mbart.json", model_type="mbart", **sizes)
    (held := tmp_path / "held.txt").write_text(LETTERS[::-1])
    recipe = [*BRIEFLY, "--max-steps", 25, "--optimizer", "adamw", "--lr", 0.02, "--tokenizer", "char"]
    cli("pretrain", noise, "--val-file", held, "--model-config", config, *recipe, "--output-dir", tmp_path / "run")
    final = tmp_path / "run" / "final"
    truth = stock_loss(final, Tokenizer.load(final).encode(held.read_text()))
    last = rows_of(tmp_path / "run")[-1]
    assert [last["eval/loss"], scores_of(cli, final, held)["loss"]] == pytest.approx([truth] * 2, rel=1e-4)
    assert last["train/loss"] > math.log(16) - 0.2


@pytest.mark.parametrize("command", ["pretrain", "keywords", "evaluate", "generate"])
def test_a_model_that_sees_ahead_is_refused(cli, noise, toy_file, bpe, save_model, tmp_path, command):
    config = edit(tmp_path / "bert.json", model_type="bert", is_decoder=True, **SIZES)
    bert = save_model(new_language_model(config, bpe.vocab_size), bpe)
    edit(bert / "config.json", is_decoder=False)
    training = ["--pretrained-model", bert, "--output-dir", tmp_path / "run"]
    arguments = {"pretrain": [noise, *training], "keywords": [toy_file, *training], "evaluate": [bert, noise]}
    assert "sees the tokens that it should predict" in cli(command, *arguments.get(command, [bert]), status=2).err
    assert not (tmp_path / "run").exists()


def test_a_text_is_scored_after_its_start_token_as_transformers_would(cli, base, tmp_path):
    from transformers import AutoTokenizer

    (text := tmp_path / "text.txt").write_text("a bad pig. a big dog")
    ids = AutoTokenizer.from_pretrained(base)(text.read_text()).input_ids
    scores = scores_of(cli, base, text)
    assert ids[0] == START
    assert (scores["loss"], scores["count"]) == (pytest.approx(stock_loss(base, ids), rel=1e-5), len(ids) - 1)


@pytest.mark.slow
def test_what_was_learnt_after_the_start_token_is_scored_and_generated(cli, base, write_rows, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "a bad pig."}] * 60)
    run = tmp_path / "run"
    recipe = [*NEW_MODEL, *BRIEFLY, "--max-steps", 100, "--lr", 0.01, "--block-size", 32, "--val-fraction", 0]
    cli("pretrain", rows, "--tokenizer", base, *recipe, "--output-dir", run)
    (text := tmp_path / "text.txt").write_text("a bad pig.")
    assert stock_loss(run / "best", [START, *LLAMA.encode("a bad pig."), END]) < 0.2
    assert scores_of(cli, run, text)["loss"] < 0.2
    written = json.loads(cli("generate", run, "--temperature", 0, "--json").out)
    assert (written["text"], written["ended"]) == ("a bad pig.", True)


@pytest.mark.parametrize(
    ("template", "flags", "expected"),
    [
        ("<s> $A", [], "<s>▁a</s><s>▁c</s>"),
        ("<s> $A", ["--no-start-token"], "▁a</s>▁c</s>"),
        ("</s> $A", [], "▁a</s>▁c</s>"),
        ("$A", [], "▁a</s>▁c</s>"),
    ],
)
def test_each_prepared_document_follows_one_start_token(cli, write_rows, tmp_path, template, flags, expected):
    sentencepiece(template).save(tmp_path / "tokenizer")
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "a"}, {"text": "c"}])
    options = ["--tokenizer", tmp_path / "tokenizer", "--val-fraction", 0, *flags]
    cli("prepare", rows, *options, "--output-dir", tmp_path / "data")
    assert "".join(LLAMA.tokens[index] for index in np.fromfile(tmp_path / "data" / "train.bin", "<u2")) == expected


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(2, 12), st.booleans(), st.integers(1, 3))
def test_every_window_has_one_start_token_and_every_other_token_is_a_target_once(lengths, block, is_stored, rows):
    text = iter(range(3, 1000))
    documents = [[START] * is_stored + [next(text) % 20 + 3 for _ in range(length)] + [END] for length in lengths]
    tokens = np.concatenate(documents)
    windows = TokenWindows(TokenFile(tokens, "", LLAMA, []), block, for_training=False)
    targets = []
    for indices in np.array_split(np.arange(len(windows)), min(rows, len(windows))):
        batch = windows.fetch(BatchIndices(indices=indices, positions=indices, epoch=0, seed=0))
        for inputs, labels in zip(batch["input_ids"].tolist(), batch["shift_labels"].tolist(), strict=True):
            assert inputs[0] == START and len(inputs) <= block
            assert inputs[1:2] != [START] or set(labels[1:]) == {-100}
            assert all(label in (-100, following) for label, following in zip(labels, inputs[1:], strict=False))
            targets += [label for label in labels if label != -100]
    assert targets == [token for token in tokens if token != START]
    assert windows.totals()[0] == len(targets)


@pytest.mark.sweep
def test_a_run_and_a_corpus_from_before_the_start_token_go_on_as_they_were(cli, base, noise, tmp_path):
    run = tmp_path / "run"
    command = ["pretrain", noise, "--pretrained-model", base, *BRIEFLY, "--max-steps", 4, "--save-steps", 2]
    cli(*command, "--no-start-token", "--logging-steps", 1, "--output-dir", run)
    whole = rows_of(run)
    cut_back(run, 2)
    edit(run / "config.json", start_token=...)
    meta = json.loads((run / "data" / "meta.json").read_text())
    del meta["options"]["start_token"]
    edit(run / "data" / "meta.json", **meta)

    assert "after step 2" in cli(*command, "--output-dir", run).err
    assert [row.get("train/loss") for row in rows_of(run)] == [row.get("train/loss") for row in whole]
    (run / "final" / "framing.json").unlink()
    assert scores_of(cli, run / "final", run / "data")["loss"] == pytest.approx(whole[-1]["eval/loss"], rel=1e-5)
    on_old_corpus = ["pretrain", run / "data", "--pretrained-model", base, *BRIEFLY, "--output-dir", tmp_path / "new"]
    assert cli(*on_old_corpus, "--dry-run").out.count("'<s>") == 4


def test_keywords_follow_the_start_token(cli, base, write_rows, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"keywords": [word], "text": f"a {word}"} for word in ("pig", "dog")])
    flags = ["--pretrained-model", base, "--val-fraction", 0, "--dry-run", "--output-dir", tmp_path / "run"]
    assert cli("keywords", rows, *flags).out.count("'<s>") == 2


def test_a_run_s_model_or_data_gives_the_run_s_window(cli, base, noise, tmp_path):
    run = tmp_path / "run"
    cli("pretrain", noise, "--pretrained-model", base, *BRIEFLY, "--output-dir", run)
    cli("export", run, tmp_path / "exported")
    assert cli("evaluate", base, noise).out.split()[-3:] == ["block", "size", "64"]
    assert scores_of(cli, tmp_path / "exported", noise)["block_size"] == 16
    before = scores_of(cli, base, run / "data")
    assert (before["block_size"], before["loss"]) == (16, pytest.approx(rows_of(run)[0]["eval/loss"], rel=1e-5))


def test_a_new_model_generates_within_the_window_that_it_was_trained_on(cli, noise, tmp_path):
    config = edit(tmp_path / "gpt2.json", model_type="gpt2", n_layer=1, n_head=2, n_embd=16)
    cli("pretrain", noise, "--model-config", config, "--tokenizer", "char", *BRIEFLY, "--output-dir", tmp_path / "run")
    said = cli("generate", tmp_path / "run", "--prompt", "a" * 17, "--max-new-tokens", 1).err
    assert "context of 16 tokens" in said


@pytest.mark.parametrize("activation", sweep_but([0], ["gelu_new", "relu"]), ids=["our GPT", "transformers' class"])
def test_all_end_tokens_are_saved_also_after_a_resume(cli, base, noise, tmp_path, activation):
    edit(base / "config.json", activation_function=activation)
    edit(base / "generation_config.json", eos_token_id=[END, 4])
    run = tmp_path / "run"
    for is_resumed in (False, True):
        if is_resumed:
            cut_back(run, 1)
        cli("pretrain", noise, "--pretrained-model", base, *BRIEFLY, "--save-steps", 1, "--output-dir", run)
        assert in_transformers(run / "final").generation_config.eos_token_id == [END, 4]


def test_an_added_token_without_an_embedding_is_refused_only_where_it_is_used(cli, base, noise, tmp_path):
    sentencepiece(added=["<image>"]).save(base)
    cli("pretrain", noise, "--pretrained-model", base, *BRIEFLY, "--output-dir", tmp_path / "run")
    assert cli("generate", tmp_path / "run", "--max-new-tokens", 3, "--num-beams", 2).out
    noise.write_text("a <image> b")
    assert "no embedding" in cli("evaluate", base, noise, "--special-tokens", "parse", status=2).err


def test_a_class_that_the_program_has_registered_is_tuned_generates_and_is_exported(tmp_path, noise):
    from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    class MirrorConfig(LlamaConfig):
        model_type = "mirror"

    class MirrorForCausalLM(LlamaForCausalLM):
        config_class = MirrorConfig

        def forward(self, input_ids, **options):
            output = super().forward(input_ids, **options)
            output.logits = output.logits.flip(-1)
            return output

    base = write_model(tmp_path / "base")
    edit(base / "config.json", model_type="mirror", architectures=["MirrorForCausalLM"])
    with pytest.raises(stoker.InputError, match=r"AutoModelForCausalLM\.register"):
        stoker.generate(base, ["two"])
    AutoConfig.register("mirror", MirrorConfig)
    AutoModelForCausalLM.register(MirrorConfig, MirrorForCausalLM)

    briefly = {"max_steps": 2, "val_fraction": 0, "precision": "fp32", "log_to": ()}
    rows = [{"prompt": "two", "completion": "Four"}]
    tuned = stoker.finetune(rows, model=base, output_dir=tmp_path / "tuned", **briefly)
    trained = stoker.pretrain(noise, pretrained_model=base, block_size=16, output_dir=tmp_path / "trained", **briefly)
    for result in (tuned, trained):
        folder = stoker.export(result.final, result.path.with_suffix(".model"))
        model, tokenizer = in_transformers(folder), Tokenizer.load(folder)
        assert type(model) is MirrorForCausalLM and model.config.architectures == ["MirrorForCausalLM"]
        token = model(torch.tensor([tokenizer.encode("two")])).logits[0, -1].argmax()
        options = {"chat": False, "temperature": 0, "max_new_tokens": 1, "precision": "fp32"}
        assert stoker.generate(result.final, ["two"], **options) == [tokenizer.decode([token]).rstrip("\ufffd")]


def test_transformers_says_nothing_while_a_model_loads_and_is_left_as_it_was(tmp_path, capfd, caplog, monkeypatch):
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    base = write_model(tmp_path)
    write_weights(read_state(base) | {"value_head.weight": torch.ones(1)}, tmp_path / "more.safetensors")
    (tmp_path / "more.safetensors").replace(base / "model.safetensors")
    monkeypatch.setattr(logging, "_tqdm_active", True)
    monkeypatch.setattr(logging.get_logger(), "propagate", True)
    caplog.set_level("INFO", "transformers")
    capfd.readouterr()
    load_language_model(base)
    assert not capfd.readouterr().err and not caplog.records
    AutoModelForCausalLM.from_pretrained(base)
    assert "Loading weights" in capfd.readouterr().err and "value_head" in caplog.text


def test_a_second_head_is_left_out(cli, base, noise):
    expected = scores_of(cli, base, noise)
    weights = {name: tensor.clone() for name, tensor in read_weights(base / "model.safetensors").items()}
    write_weights(weights | {"multiple_choice_head.summary.weight": torch.ones(1, 32)}, base / "model.safetensors")
    assert scores_of(cli, base, noise) == expected


@given(st.text("ab. ", max_size=12), st.sampled_from(["", "a", "a "]))
def test_streamed_text_keeps_every_space(text, prompt):
    earlier = [START, *LLAMA.encode(prompt)]
    tokens = LLAMA.encode("a.  b" + text)
    stream = CharacterStream(LLAMA, earlier)
    streamed = "".join(map(stream.add, tokens))
    assert streamed == Continuation(LLAMA, earlier).text(tokens)
    assert streamed.lstrip() == "a.  b" + text
