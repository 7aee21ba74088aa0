"""Tokenizers keep text as text, and every fast way of encoding gives what the library itself gives."""

import json
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings, strategies as st
from text_helpers import documents_of, prose, stored_ids, word_tokenizer, write_files, write_jsonl
from tokenizers import models, normalizers, pre_tokenizers, trainers

from stoker.data.text import documents, encoders, vocabulary
from stoker.data.tokenizer import Tokenizer, build_tokenizer
from stoker.runtime.errors import InputError, StokerWarning
from stoker.runtime.hub import local_folder
from stoker.tasks.pretrain.corpus import TextOptions, open_corpus

AWKWARD = [
    *" \n\t\r\x0b\x1c\x85\xa0\u3000\u0301\u200b'.,!-ab1中。🙂",
    "  ",
    "\n\n",
    "'s",
    "123",
    " the",
    "<|endoftext|>",
]
AWKWARD_TEXT = st.lists(st.sampled_from(AWKWARD) | st.characters(codec="utf-8"), max_size=60).map("".join)
ANY_TEXT = (AWKWARD_TEXT | st.text()).filter(str.strip)


@cache
def trained(family):
    """A small tokenizer with the pipeline of a well-known family, which has merged every kind of white space."""
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    qwen = pre_tokenizers.Split(tokenizers.Regex(encoders._SPACE_SEPARATED_RULES[1]), "isolated")
    normalizer, splitter = {
        "gpt2": (None, words),
        "smollm": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(True), words])),
        "qwen": (normalizers.NFC(), pre_tokenizers.Sequence([qwen, bytes_only])),
        "bert": (normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
        "prefixed": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
        "llama2": (normalizers.Prepend("▁"), pre_tokenizers.Metaspace(prepend_scheme="never")),
    }[family]
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    text = prose(2000) + "".join(np.random.default_rng(0).choice(AWKWARD, 8000))
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=["<unk>", "</s>"], show_progress=False)
    backend.train_from_iterator([text], trainer)
    return backend


def wrapped(backend):
    return Tokenizer(backend, {"eos_token": "</s>"})


@pytest.mark.parametrize("kind", [pytest.param("char", marks=pytest.mark.sweep), "bpe"])
@settings(max_examples=25)
@given(texts=st.lists(ANY_TEXT, min_size=1, max_size=4))
def test_decoding_the_tokens_gives_back_the_text(tmp_path, monkeypatch, kind, texts):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 16)
    assert documents_of(write_jsonl(tmp_path / "a.jsonl", texts), tokenizer=kind) == texts


@pytest.mark.parametrize("family", ["gpt2", "smollm", "qwen", "bert"])
def test_encoding_each_word_once_equals_the_library(family, monkeypatch):
    monkeypatch.setattr(encoders, "CACHED_WORDS", 50)
    backend = trained(family)
    encoder = encoders.make_encoder(wrapped(backend))
    assert isinstance(encoder, encoders.WordEncoder)
    draws = np.random.default_rng(1)
    for _ in range(10):
        texts = ["".join(draws.choice(AWKWARD, draws.integers(40))) for _ in range(100)]
        expected = [backend.encode(text).ids for text in texts]
        ids, lengths = encoder(texts, [""] * len(texts))
        assert [row.tolist() for row in np.split(ids, lengths.cumsum()[:-1])] == expected


@pytest.mark.parametrize("family", ["gpt2", "smollm", "qwen", "bert", "prefixed", "llama2"])
def test_cutting_a_long_text_changes_no_token(tmp_path, monkeypatch, family):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 200)
    text = prose(1500) + ("中文中，文中文。" * 100 + "me\nme\n\n" * 100) * (family != "llama2")
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    wrapped(trained(family)).save(tmp_path / "tokenizer")
    options = TextOptions(str(tmp_path / "tokenizer"), val_fraction=0)
    corpus = open_corpus([str(tmp_path / "a.txt")], [], options, tmp_path / "out")
    assert corpus.train.tokens.tolist() == trained(family).encode(text).ids


def test_a_cut_inside_a_token_adds_and_loses_no_text():
    backend = trained("llama2")
    before, text = "the wha", "le of it"
    ids, _ = encoders.PlainEncoder(wrapped(backend))([before, text], ["", before])
    assert "".join(map(backend.id_to_token, ids.tolist())) == "▁the▁whale▁of▁it"


@pytest.mark.slow
def test_worker_processes_write_the_same_files_as_one_process(tmp_path, monkeypatch, cli):
    path = write_jsonl(tmp_path / "a.jsonl", [prose(50, seed) for seed in range(300)])
    cli("prepare", path, "--tokenizer", "bpe", "--output-dir", tmp_path / "one")
    monkeypatch.setattr(encoders, "BATCH_CHARACTERS", 1000)
    monkeypatch.setattr(encoders, "usable_cores", lambda: 2)
    monkeypatch.setattr(encoders, "make_encoder", None)  # Only the workers can still encode.
    cli("prepare", path, "--tokenizer", "bpe", "--output-dir", tmp_path / "two")
    for file in (tmp_path / "one").iterdir():
        assert file.read_bytes() == (tmp_path / "two" / file.name).read_bytes(), file.name


SCRIPT_WITHOUT_A_MAIN_GUARD = """
from pathlib import Path
from stoker.data.text import encoders, options, preparation

print("started")
encoders.BATCHES_BEFORE_WORKERS = 1
encoders.usable_cores = lambda: 2
preparation.prepare(["a.txt"], [], options.TextOptions("dropping.json"), Path("out"))
"""


@pytest.mark.slow
def test_workers_do_not_run_the_users_script_again_and_their_refusal_names_the_line(tmp_path):
    backend = tokenizers.Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2, "\n": 3}, [("a", "b")]))
    backend.save(str(tmp_path / "dropping.json"))
    write_files(tmp_path, {"a.txt": "ab\nc", "script.py": SCRIPT_WITHOUT_A_MAIN_GUARD})
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "started\n"
    assert "a.txt, line 2: The tokenizer cannot encode 'c'" in done.stderr.splitlines()[-1]


def test_text_that_spells_a_special_token_stays_text(tmp_path):
    text = "a <|endoftext|> b <unk> <eos> " * 20
    for kind in ("char", "bpe"):
        tokenizer = build_tokenizer(kind, lambda: [text])
        assert tokenizer.end_id not in tokenizer.encode(text)
        assert tokenizer.decode([*tokenizer.encode(text), tokenizer.end_id]) == text
    words = Tokenizer.load(word_tokenizer(tmp_path / "words", ["a", "b"]))
    assert words.encode("a <eos> b") == [0, words.unknown_id, 1]


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_bytes_are_counted_exactly_and_the_end_token_has_none(kind):
    tokenizer, text = build_tokenizer(kind, lambda: [prose(500)]), prose(200, seed=1)
    assert tokenizer.count_bytes(np.array([*tokenizer.encode(text), tokenizer.end_id])) == len(text.encode())


def test_an_unknown_character_is_named_and_never_dropped(tmp_path, cli):
    letters = build_tokenizer("char", lambda: ["abc\n"])
    with pytest.warns(StokerWarning, match=r"U\+00E9"):
        assert letters.decode(letters.encode("aéb")) == "a<unk>b"
    letters.save(tmp_path / "letters")
    (tmp_path / "a.txt").write_text("abc\nabc\naéb", encoding="utf-8")
    outcome = cli("prepare", tmp_path / "a.txt", "--tokenizer", tmp_path / "letters", "--output-dir", tmp_path / "a")
    assert "(U+00E9) in " in outcome.err
    assert "a.txt, line 3" in outcome.err

    tokenizers.Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2, "\n": 3}, [])).save(str(tmp_path / "dropping.json"))
    with pytest.raises(InputError, match=r"a\.txt, line 3.*U\+00E9"):
        documents_of(tmp_path / "a.txt", tokenizer=str(tmp_path / "dropping.json"))
    for text in ("中文的句子", "abcabcé" * 100):
        (tmp_path / "b.txt").write_text(text, encoding="utf-8")
        with pytest.raises(InputError, match="does not suit"):
            documents_of(tmp_path / "b.txt", tokenizer=str(tmp_path / "letters"))


def test_ever_new_unknown_characters_do_not_flood_the_console():
    letters = build_tokenizer("char", lambda: ["abc"])
    with pytest.warns(StokerWarning, match="has no token for") as told:
        assert all(letters.encode(character) == [letters.unknown_id] for character in "床前明月光疑是地上霜")
    assert len(told) == 3
    assert str(told[-1].message).endswith("Further such characters are not named.")


def test_fingerprint_survives_saving_and_tells_tokenizers_of_one_size_apart(tmp_path):
    first, second = (build_tokenizer("char", lambda text=text: [text]) for text in ("abc", "abd"))
    first.save(tmp_path)
    assert Tokenizer.load(tmp_path).fingerprint == first.fingerprint != second.fingerprint
    lowercasing = tokenizers.Tokenizer.from_str(trained("gpt2").to_str())
    lowercasing.normalizer = normalizers.Lowercase()
    assert wrapped(lowercasing).fingerprint != wrapped(trained("gpt2")).fingerprint


def test_the_tokenizer_is_picked_for_the_data(monkeypatch, capsys):
    monkeypatch.setattr(vocabulary, "SMALL_CORPUS_BYTES", 5000)
    assert build_tokenizer(None, lambda: [prose(100)]).is_character_level
    assert build_tokenizer(None, lambda: ["床前明月光，疑是地上霜。" * 500]).is_character_level
    assert not build_tokenizer(None, lambda: [prose(2000)]).is_character_level
    assert "Picked --tokenizer bpe" in capsys.readouterr().err
    assert build_tokenizer(None, lambda: [prose(100)], 270).vocab_size == 270
    with pytest.raises(InputError, match="at least 257"):
        build_tokenizer("bpe", lambda: ["a"], 100)


def test_the_bpe_sample_is_bounded_and_reaches_the_end_of_the_corpus(monkeypatch):
    monkeypatch.setattr(vocabulary, "SAMPLE_BYTES", 100_000)
    texts = [" early" * 100_000, " later" * 100_000]
    assert sum(map(len, vocabulary._Survey(texts).sample())) <= 100_000
    assert len(build_tokenizer("bpe", lambda: texts).encode(" early later")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_stock_transformers_gives_the_same_ids(tmp_path, kind):
    from transformers import AutoTokenizer

    text = prose(300) + " <|endoftext|> , n't  "
    ours = build_tokenizer(kind, lambda: [text])
    ours.save(tmp_path)
    stock = AutoTokenizer.from_pretrained(tmp_path)
    assert stock(text)["input_ids"] == ours.encode(text)
    assert (stock.decode(ours.encode(text)), stock.eos_token_id, len(stock)) == (text, ours.end_id, ours.vocab_size)


@pytest.mark.slow
def test_a_chinese_bert_vocabulary_frames_documents_as_bert_does(tmp_path, cli):
    (tmp_path / "bert").mkdir()
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "中", "文", "。"]
    (tmp_path / "bert" / "vocab.txt").write_text("\n".join(tokens), encoding="utf-8")
    path = write_jsonl(tmp_path / "a.jsonl", ["中文。", "文"])
    cli("prepare", path, "--tokenizer", tmp_path / "bert", "--val-fraction", 0, "--output-dir", tmp_path / "out")
    assert stored_ids(tmp_path / "out") == [2, 5, 6, 7, 3, 2, 6, 3]
    assert Tokenizer.load(tmp_path / "out").decode([5, 6, 7, 3]) == "中文。"


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-chinese", "google-t5/t5-small"])
@pytest.mark.sweep
def test_hugging_face_tokenizers_give_their_own_ids_on_real_text(tmp_path, shared_data, name):
    poems = (shared_data / "tang_poems_zh.jsonl").read_text(encoding="utf-8").splitlines()[:100]
    text = (shared_data / "english_novels.txt").read_text(encoding="utf-8")[:150_000]
    text += "".join(json.loads(poem)["text"] for poem in poems)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    corpus = open_corpus([str(tmp_path / "a.txt")], [], TextOptions(name, val_fraction=0), tmp_path / "out")
    library = tokenizers.Tokenizer.from_file(str(local_folder(name, weights=False) / "tokenizer.json"))
    start = [library.token_to_id("[CLS]")] if "bert" in name else []
    assert corpus.train.tokens.tolist() == start + library.encode(text, add_special_tokens=False).ids
    assert corpus.tokenizer.end_id not in corpus.tokenizer.encode("a <|endoftext|> [SEP] </s>")
