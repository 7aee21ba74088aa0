"""Token files: the split, the index, reuse, and the checks made before training."""

import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest
from filelock import FileLock
from text_helpers import prose, stored_documents, stored_ids, word_tokenizer, write_jsonl

from stoker.data.text import documents, encoders, split
from stoker.data.tokenizer import Tokenizer, build_tokenizer
from stoker.runtime.errors import InputError
from stoker.tasks.pretrain.corpus import TextOptions, open_corpus, tokenize_for_evaluation


@pytest.fixture
def opened(tmp_path):
    def run(*train, val=(), into="out", **options):
        return open_corpus(list(map(str, train)), list(map(str, val)), TextOptions(**options), tmp_path / into)

    return run


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_text(prose(2000), encoding="utf-8")
    return tmp_path / "book.txt"


def bare(path, ids, dtype="<u2"):
    np.array(ids, dtype).tofile(path)
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("size", "bits"), [pytest.param(2**16 - 2, 16, marks=pytest.mark.sweep), (70_001, 32)])
def test_a_large_id_reads_back_as_itself(tmp_path, opened, size, bits):
    tokenizer = word_tokenizer(tmp_path / "words", map(str, range(size)))
    path = write_jsonl(tmp_path / "a.jsonl", [f"{size - 1} 1", "2"])
    corpus = opened(path, tokenizer=tokenizer, val_fraction=0)
    expected = [size - 1, 1, size + 1, 2, size + 1]
    assert (
        corpus.train.tokens.tolist() == np.fromfile(tmp_path / "out/train.bin", f"<u{bits // 8}").tolist() == expected
    )
    assert json.loads((tmp_path / "out/meta.json").read_text())["token_bits"] == bits


def test_split_is_by_document_and_keeps_duplicates_together_in_any_order(tmp_path, opened):
    texts = [prose(5 + seed % 30, seed % 300) for seed in range(900)]
    opened(write_jsonl(tmp_path / "a.jsonl", texts), val_fraction=0.2)
    opened(write_jsonl(tmp_path / "b.jsonl", texts[::-1]), val_fraction=0.2, into="reversed")
    train, val = stored_documents(tmp_path / "out"), stored_documents(tmp_path / "out", "val")
    assert train == [text for text in texts if text not in val]
    assert sorted(train + val) == sorted(texts)
    assert sum(map(len, val)) / sum(map(len, texts)) == pytest.approx(0.2, abs=0.015)
    assert stored_documents(tmp_path / "reversed", "val") == val[::-1]
    meta = json.loads((tmp_path / "out/meta.json").read_text())
    assert (meta["train"]["documents"], meta["val"]["documents"]) == (len(train), len(val))


@pytest.mark.parametrize("fraction", [None, 0.9])
def test_a_few_short_documents_leave_whole_ones_on_each_side(tmp_path, opened, fraction):
    texts = ["the first one", "the second", "and the third one"]
    opened(write_jsonl(tmp_path / "a.jsonl", texts), val_fraction=fraction)
    train, val = stored_documents(tmp_path / "out"), stored_documents(tmp_path / "out", "val")
    assert train and val and sorted(train + val) == sorted(texts)


@pytest.mark.parametrize("fraction", [0.1, 0.101, 0.102])
def test_a_single_text_is_split_at_its_end_between_characters(tmp_path, opened, fraction):
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 300)))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    corpus = opened(tmp_path / "a.txt", tokenizer="bpe", vocab_size=257, val_fraction=fraction)
    assert stored_documents(tmp_path / "out")[0] + stored_documents(tmp_path / "out", "val")[0] == text
    assert len(corpus.val) == pytest.approx(900 * fraction, abs=3)


def test_a_few_long_documents_each_give_their_end(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 90)
    texts = [prose(4000, seed) for seed in (0, 1, 2, 0)]
    opened(write_jsonl(tmp_path / "a.jsonl", texts))
    heads, tails = stored_documents(tmp_path / "out"), stored_documents(tmp_path / "out", "val")
    assert [head + tail for head, tail in zip(heads, tails, strict=True)] == texts
    assert [len(tail) for tail in tails] == pytest.approx([len(text) / 20 for text in texts], abs=2)
    assert tails[0] == tails[3]


def test_a_long_document_among_many_short_ones_stays_whole(tmp_path, opened):
    texts = [prose(4000), *(prose(30, seed) for seed in range(300))]
    opened(write_jsonl(tmp_path / "a.jsonl", texts))
    assert sorted(stored_documents(tmp_path / "out") + stored_documents(tmp_path / "out", "val")) == sorted(texts)


def test_the_default_validation_share_is_capped(book, opened, monkeypatch):
    monkeypatch.setattr(split, "DEFAULT_MAX_BYTES", 100)
    assert 80 < len(opened(book).val) <= 100


def test_a_folder_prepared_without_validation_is_split_only_on_request(tmp_path, book, opened):
    whole = opened(book, val_fraction=0)
    assert (whole.val, opened(tmp_path / "out").fingerprints) == (None, whole.fingerprints)
    assert opened(tmp_path / "out/train.bin", tmp_path / "out/val.bin").fingerprints == whole.fingerprints
    assert len(opened(tmp_path / "out", val_fraction=0.5).val) == round(len(whole.train) / 2)


def test_given_validation_text_is_kept_whole_and_covered_by_the_characters(tmp_path, book, opened):
    (tmp_path / "val.txt").write_text("Zürich", encoding="utf-8")
    corpus = opened(book, val=[tmp_path / "val.txt"], tokenizer="char")
    assert corpus.tokenizer.decode(corpus.val.tokens) == "Zürich"
    assert corpus.tokenizer.decode(corpus.train.tokens) == book.read_text(encoding="utf-8")
    assert corpus.val.sources(0, 3) == [f"{tmp_path / 'val.txt'}:1"]


def test_every_position_leads_back_to_its_file_and_line(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 100)
    (tmp_path / "a.txt").write_text("".join(f"a.txt:{line} is here\n" for line in range(1, 1001)))
    write_jsonl(tmp_path / "b.jsonl", [f"b.jsonl:{line} is\nhere" for line in range(1, 11)])
    corpus = opened(tmp_path / "a.txt", tmp_path / "b.jsonl", val_fraction=0.2)
    for side in (corpus.train, corpus.val):
        starts = np.flatnonzero(np.isin(side.tokens, corpus.tokenizer.encode("ab")))
        texts = {start: corpus.tokenizer.decode(side.tokens[start : start + 14]) for start in starts.tolist()}
        names = {start: match[0] for start, text in texts.items() if (match := re.match(r"\S+:\d+(?= is)", text))}
        assert len(names) >= len(starts) - 1  # The split may have cut one short.
        for start, name in names.items():
            assert side.sources(start, start + 5) == [str(tmp_path / name)]
    assert len(corpus.val.sources(0, len(corpus.val))) == 1 + 2  # The end of the text, and a fifth of the rows.


def test_prepared_tokens_are_reused_after_everything_has_moved(tmp_path, book, opened, monkeypatch):
    first = opened(book, tokenizer="bpe")
    shutil.move(tmp_path / "out", tmp_path / "moved")
    monkeypatch.setattr(encoders, "make_encoder", None)
    assert (
        opened(book.rename(tmp_path / "renamed.txt"), tokenizer="bpe", into="moved").fingerprints == first.fingerprints
    )
    assert (
        opened(tmp_path / "moved").fingerprints
        == opened(tmp_path / "moved/train.bin").fingerprints
        == first.fingerprints
    )


def test_other_data_or_settings_are_refused_with_the_difference(tmp_path, book, opened):
    opened(book, tokenizer="char")
    before = contents(tmp_path / "out")
    with pytest.raises(InputError, match=r"(?s)--tokenizer was char, and is now bpe.*--val-fraction was unset"):
        opened(book, tokenizer="bpe", val_fraction=0.5)
    book.write_text(prose(2000)[::-1], encoding="utf-8")
    with pytest.raises(InputError, match=r"book\.txt has changed"):
        opened(book, tokenizer="char")
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("pattern", ["", "*", "**/*.*"])
def test_output_inside_the_input_folder_is_not_read_as_input(tmp_path, book, cli, pattern):
    cli("prepare", tmp_path / pattern, "--output-dir", tmp_path / "out")
    assert "up to date" in cli("prepare", tmp_path / pattern, "--output-dir", tmp_path / "out").err


def test_a_failure_leaves_nothing_and_other_files_are_never_overwritten(tmp_path, book, cli):
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{')
    build_tokenizer("bpe", lambda: ["a"]).save(tmp_path / "tokenizer")
    before = sorted(tmp_path.rglob("*"))
    inputs = [book, tmp_path / "bad.jsonl", "--tokenizer", tmp_path / "tokenizer"]
    assert "bad.jsonl, line 2" in cli("prepare", *inputs, "--output-dir", tmp_path / "out", status=2).err
    assert "something else" in cli("prepare", book, "--output-dir", tmp_path / "tokenizer", status=2).err
    assert "Cannot create" in cli("prepare", book, "--output-dir", book / "out", status=2).err
    assert sorted(tmp_path.rglob("*")) == before
    with FileLock(tmp_path / ".out.lock"):
        assert "Another process" in cli("prepare", book, "--output-dir", tmp_path / "out", status=2).err


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train.bin", lambda data: data[:-2], "bytes where meta.json says"),
        ("train.bin", lambda data: data[2:] + data[:2], "content has changed"),
        ("val.bin", lambda data: b"\xff\xff" + data[2:], "id 65535, outside the vocabulary"),
        ("train.idx", lambda data: data[:-1], "cut short"),
        ("tokenizer.json", lambda data: data.replace(b'"a"', b'"Q"'), "not the tokenizer that wrote"),
        ("tokenizer.json", lambda data: data[:50], "not a readable tokenizer"),
        ("meta.json", lambda data: data.replace(b'"format_version": 1', b'"format_version": 2'), "Upgrade"),
        ("meta.json", lambda data: data.replace(b'"tokens"', b'"tokes"'), "malformed"),
        ("sources.json", lambda data: b"{}", "malformed"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, book, opened, name, damage, message):
    opened(book)
    path = tmp_path / "out" / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        opened(tmp_path / "out")


def test_tokens_of_another_tokenizer_of_the_same_size_are_refused(tmp_path, opened):
    first, second = word_tokenizer(tmp_path / "A", "abc"), word_tokenizer(tmp_path / "B", "cba")
    (tmp_path / "a.txt").write_text("a b c " * 50)
    opened(tmp_path / "a.txt", tokenizer=first)
    assert opened(tmp_path / "out", tokenizer=first).train.tokens[:3].tolist() == [0, 1, 2]
    for data in (tmp_path / "out", tmp_path / "out/train.bin"):
        with pytest.raises(InputError, match="another tokenizer"):
            opened(data, tokenizer=second)
        with pytest.raises(InputError, match="another tokenizer"):
            tokenize_for_evaluation([str(data)], Tokenizer.load(second), TextOptions(), tmp_path / "scratch")
    with pytest.raises(InputError, match="not the one asked for"):
        opened(tmp_path / "out", tokenizer="char")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\1\0\2", "3 bytes"), (b"\1\0\x63\0", "token 1 has the id 99, outside"), (b"", "is empty")],
)
def test_a_bad_bare_file_is_refused(tmp_path, opened, content, message):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.bin.*{message}"):
        opened(tmp_path / "a.bin", vocab_size=10)


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_bare_files_are_joined_and_split_at_their_end(tmp_path, opened, dtype):
    shards = [bare(tmp_path / "0.bin", range(100), dtype), bare(tmp_path / "1.bin", range(100, 200), dtype)]
    corpus = opened(tmp_path / "*.bin", vocab_size=200, val_fraction=0.1)
    assert (corpus.train.tokens.tolist(), corpus.val.tokens.tolist()) == (list(range(180)), list(range(180, 200)))
    assert (corpus.train.sources(99, 101), corpus.val.sources(0, 5)) == (list(map(str, shards)), [str(shards[1])])
    assert opened(shards[0], vocab_size=200, val_fraction=0).train.tokens.tolist() == list(range(100))


@pytest.mark.sweep
@pytest.mark.hub
def test_a_nanogpt_folder_is_read_as_gpt2_tokens(tmp_path, opened):
    bare(tmp_path / "train.bin", [15496, 995])
    bare(tmp_path / "val.bin", [995, 50256])
    corpus = opened(tmp_path)
    assert (corpus.tokenizer.decode(corpus.train.tokens), corpus.val.tokens.tolist()) == ("Hello world", [995, 50256])


def test_text_and_tokens_can_be_mixed_across_training_and_validation(tmp_path, book, opened):
    prepared = opened(book)
    everything = stored_ids(tmp_path / "out") + stored_ids(tmp_path / "out", "val")
    assert opened(tmp_path / "out", val=[book], into="a").val.tokens.tolist() == everything
    mixed = opened(book, val=[tmp_path / "out"], into="b")
    assert (mixed.train.tokens.tolist(), mixed.val.fingerprint) == (everything, prepared.val.fingerprint)
    with pytest.raises(InputError, match="one kind or the other"):
        opened(book, tmp_path / "out", into="c")


@pytest.mark.slow
def test_memory_does_not_grow_with_a_text_that_has_no_line_break(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(encoders, "BATCHES_BEFORE_WORKERS", 1)
    monkeypatch.setattr(split, "_ROWS_AT_ONCE", 8)
    build_tokenizer("char", lambda: ["ab "]).save(tmp_path / "letters")
    peaks = []
    for megabytes in (2, 16):
        (tmp_path / "a.txt").write_text("aba " * 250_000 * megabytes)
        tracemalloc.start()
        corpus = opened(tmp_path / "a.txt", tokenizer=str(tmp_path / "letters"), into=f"out{megabytes}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(corpus.train) + len(corpus.val) == megabytes * 10**6
    assert peaks[1] < peaks[0] + 4e6
