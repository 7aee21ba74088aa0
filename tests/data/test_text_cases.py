"""Downloads and saved files on which guessing goes wrong: each gives the right data, or a message with the cause."""

import io
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import tokenizers
from text_helpers import documents_of, jsonl, parquet_bytes, prepared, stored_ids, word_tokenizer, write_files, zipped

from stoker.cli.parser import Parser
from stoker.data.readers import ReadOptions, find_held_out, read_records
from stoker.runtime.errors import InputError, StokerWarning
from stoker.tasks.keywords.rows import read_rows
from stoker.tasks.pretrain import PretrainSettings
from stoker.tasks.pretrain.corpus import TextOptions, open_corpus, tokenize_for_evaluation

TRAIN = ["first to learn", "second to learn"]
VAL = ["to validate on"]
TEST = ["never to be seen"]
CARD = "# A data set\nIt has rows."
END = "<|endoftext|>"


def test_shards_are_read_and_the_card_is_not(tmp_path):
    shards = {
        f"data/train-0000{n}.jsonl.zst": pyarrow.compress(jsonl([text]), "zstd", True) for n, text in enumerate(TRAIN)
    }
    extras = {"README.md": CARD, "LICENSE-CC-BY-4.0.txt": "terms", "README_ja.md": CARD, "load.py": "pass"}
    found = prepared(write_files(tmp_path, shards | extras), val_fraction=0)
    assert found.train == TRAIN
    assert "Left out 3 files that describe the data" in found.notes


def test_a_card_is_never_all_that_is_trained_on(tmp_path):
    with pytest.raises(InputError, match=r"(?s)no text files to train on.*README\.md.*train\.7z"):
        prepared(write_files(tmp_path, {"README.md": CARD, "train.7z": b"7z\xbc\xaf\0\1\2"}))


@pytest.mark.parametrize(
    "names",
    [
        [f"data/{split}-00000-of-00001.parquet" for split in ("train", "validation", "test")],
        ["trainset.parquet", "devset.parquet", "testset_w_refs.parquet"],
        ["Training Data/0.parquet", "Validation Data/0.parquet", "Test Data/0.parquet"],
    ],
)
def test_splits_are_kept_apart_in_a_folder_a_pattern_and_what_a_shell_makes_of_one(tmp_path, names):
    write_files(
        tmp_path, {name: parquet_bytes(text=rows) for name, rows in zip(names, (TRAIN, VAL, TEST), strict=True)}
    )
    expanded = [tmp_path / name for name in sorted(names)]
    for inputs in ([tmp_path], [tmp_path / "**" / "*.parquet"], expanded):
        found = prepared(*inputs)
        assert (found.train, found.val) == (TRAIN, VAL)
        assert "Test split, kept out of training and validation" in found.notes
    assert sorted(documents_of(*expanded, include=["*"])) == sorted(TRAIN + VAL + TEST)
    scored = read_records(find_held_out([tmp_path], ReadOptions()), ReadOptions())
    assert [record.fields["text"] for record in scored] == TEST


@pytest.mark.parametrize(
    ("kept", "held"),
    [
        ("wiki.train.tokens", "wiki.test.tokens"),
        ("wiki.txt", "wiki_test.txt"),
        ("my_train_file.txt", "final_test.txt"),
        ("plays/lear.txt", "test/hamlet.txt"),
    ],
)
def test_a_test_split_of_plain_text_is_left_out(tmp_path, kept, held):
    assert documents_of(write_files(tmp_path, {kept: "learn", held: "never"})) == ["learn"]


def test_titles_that_mention_a_split_are_documents(tmp_path):
    files = {"acid_test.txt": "a", "dev/setup.txt": "b", "night_train.txt": "c", "other.txt": "d"}
    found = prepared(write_files(tmp_path, files), val_fraction=0)
    assert found.train == list("abcd")
    assert "Named like a test split, but trained on for lack of a counterpart: acid_test.txt" in found.notes


def test_a_download_that_lacks_its_training_split_is_told_so(tmp_path):
    write_files(tmp_path, {"devset.jsonl": jsonl(VAL), "testset.jsonl": jsonl(TEST)})
    with pytest.raises(InputError, match=r"no training split, and validation has devset\.jsonl"):
        prepared(tmp_path)


def test_a_file_beside_the_splits_is_asked_about(tmp_path):
    write_files(tmp_path, {"train.jsonl": jsonl(TRAIN), "test.jsonl": jsonl(TEST), "all.jsonl": jsonl(["more"])})
    with pytest.raises(InputError, match=r"all\.jsonl.*--exclude"):
        prepared(tmp_path)
    assert documents_of(tmp_path, exclude=["all.*"]) == documents_of(tmp_path, include=["train*"]) == TRAIN
    assert documents_of(tmp_path, include=["*"]) == ["more", *TRAIN]


def test_a_column_that_names_each_rows_split_is_followed(tmp_path):
    rows = f"text,Split\n{TRAIN[0]},train\n{TEST[0]},TEST\n{VAL[0]},dev\nunlabelled,\n{TRAIN[1]},train\n"
    table = write_files(tmp_path, {"all.csv": rows}) / "all.csv"
    for name in (tmp_path, table):
        found = prepared(name)
        assert (found.train, found.val) == (TRAIN, VAL)
        assert "kept out of training and validation: the test rows of" in found.notes
        assert "Warning" not in found.notes
    assert len(documents_of(table, include=["*"])) == 5


def test_no_file_is_on_both_sides(tmp_path):
    corpus = write_files(tmp_path / "corpus", {"a.txt": "one", "b.txt": "two", "held.txt": "three"})
    (corpus / "link.txt").symlink_to("held.txt")
    found = prepared(corpus, val=[corpus / "held.txt"])
    assert (found.train, found.val) == (["one", "two"], ["three"])
    write_files(corpus, {"copy.txt": "three"})
    found = prepared(corpus, val=[corpus / "held.txt"])
    assert found.train == ["one", "two"]
    assert "Left out copy.txt (copies of validation or test files)" in found.notes
    with pytest.raises(InputError, match="no file is on both sides"):
        prepared(corpus, val=[corpus])


def test_validation_is_held_out_of_training_and_the_test_split_is_kept_for_the_end(tmp_path):
    folder = write_files(tmp_path / "data", {"train.jsonl": jsonl(TRAIN), "test.jsonl": jsonl(["in store"])})
    made = open_corpus([str(folder)], [], TextOptions(), tmp_path / "out")
    reopened = open_corpus([str(tmp_path / "out")], [], TextOptions(), tmp_path / "work")
    for corpus in (made, reopened):
        train, val, test = (corpus.tokenizer.decode(file.tokens) for file in (corpus.train, corpus.val, corpus.test))
        assert (sorted([train, val]), test) == (TRAIN, "in store")
    scored = tokenize_for_evaluation([str(tmp_path / "out")], made.tokenizer, TextOptions(), tmp_path / "work")
    assert made.tokenizer.decode(scored.tokens) == "in store"
    with pytest.raises(InputError, match="never chosen on a test split"):
        prepared(folder, val=[folder])

    write_files(folder, {"test.jsonl": '{"id": 1, "score": 2}\n'})
    with pytest.raises(InputError, match=r"test\.jsonl has changed"):
        open_corpus([str(folder)], [], TextOptions(), tmp_path / "out")
    unreadable = open_corpus([str(folder)], [], TextOptions(), tmp_path / "other")
    assert (unreadable.test, unreadable.fingerprints) == (None, made.fingerprints)
    assert any(line.startswith("The test split will not be scored.") for line in unreadable.notes)


def test_the_only_file_may_be_named_for_both_sides_and_is_warned_of(tmp_path):
    text = write_files(tmp_path / "corpus", {"a.txt": "one"}) / "a.txt"
    with pytest.warns(StokerWarning, match="the held-out data is the training data"):
        found = prepared(text, val=[text])
    assert (found.train, found.val) == (["one"], ["one"])


@pytest.mark.parametrize("manifest", ['{"name": "demo", "license": "MIT"}', '{"name": "demo", "version": "1.0.0"}'])
@pytest.mark.parametrize("source", ["a.py", "guide.md"])
def test_a_repository_is_its_files(tmp_path, manifest, source):
    files = {"README.md": CARD, source: "print(1)", "package.json": manifest}
    everything = files | {".gitignore": "node_modules/\n", "node_modules/x/index.js": "no"}
    packed = zipped({f"demo-dev/{name}": content for name, content in everything.items()})
    assert documents_of(write_files(tmp_path / "demo", everything)) == list(files.values())
    download = write_files(tmp_path / "download", {"demo.zip": packed})
    assert documents_of(download / "demo.zip") == documents_of(download) == list(files.values())


def test_data_among_code_keeps_its_splits(tmp_path):
    code = {"setup.py": "setup()", "train.py": "fit()", "test.py": "check()" * 20}
    write_files(tmp_path, code | {"data/ptb.train.txt": "learn", "data/ptb.test.txt": "never"})
    assert documents_of(tmp_path) == ["learn", "setup()", code["test.py"], "fit()"]
    write_files(tmp_path, {"data/ptb.train.txt": "learn " * 100})
    assert documents_of(tmp_path) == ["learn " * 100]
    (tmp_path / "data/ptb.train.txt").rename(tmp_path / "data/ptb.valid.txt")
    with pytest.raises(InputError, match="no text files to train on"):
        prepared(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("about.json", {"title": "A book", "year": 1851}, "could describe them.*--exclude"),
        ("a.jsonl", {"system": "Be kind.", "turns": [{"value": "A much longer question"}]}, "'turns'.*--text-field"),
        ("a.json", {"data": [{"title": "Whales", "paragraphs": [{"context": "They swim far."}]}]}, "--text-field"),
    ],
)
def test_a_file_never_shrinks_to_a_value_that_is_not_its_text(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        prepared(write_files(tmp_path, {"book.txt": "words", name: json.dumps(content)}))


def test_an_archive_beside_other_files_is_read_unless_it_is_unpacked_there(tmp_path):
    files = {
        "a.txt": "one",
        "backup.zip": zipped({"a.txt": "one"}),
        "more.zip": zipped({"a.txt": "two"}),
        "part.zip": zipped({"b.txt": "old"}),
        "part/b.txt": "three",
    }
    assert documents_of(write_files(tmp_path, files)) == ["one", "two", "three"]


@pytest.fixture
def chat_tokenizer(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=[END, "<|im_start|>"], initial_alphabet=alphabet)
    backend.train_from_iterator(["once upon a time"], trainer)
    backend.save(str(tmp_path / "tokenizer.json"))
    return backend


def test_special_tokens_in_text_are_counted_and_parsed_on_request(tmp_path, cli, chat_tokenizer):
    # Long enough to be cut into pieces, with nothing but markers to cut at.
    text = f"once{END}<|im_start|>upon" * 5000
    write_files(tmp_path, {"a.txt": text})
    command = ["prepare", tmp_path / "a.txt", "--tokenizer", tmp_path / "tokenizer.json", "--val-fraction", 0]

    assert "--special-tokens parse if" in cli(*command, "--output-dir", tmp_path / "unset", status=2).err
    said = cli(*command, "--output-dir", tmp_path / "text", "--special-tokens", "text").err
    assert f"read as text: {END} (5,000), <|im_start|> (5,000)" in said
    assert not {0, 1} & set(stored_ids(tmp_path / "text"))
    cli(*command, "--output-dir", tmp_path / "parse", "--special-tokens", "parse")
    assert stored_ids(tmp_path / "parse") == chat_tokenizer.encode(text).ids


def test_a_text_that_only_mentions_a_special_token_needs_no_flag(tmp_path):
    text = f"GPT-2 ends a document with {END}. " + "The <unk> of WikiText is no marker. " * 200
    found = prepared(write_files(tmp_path, {"a.txt": text}), val_fraction=0)
    assert found.train == [text]
    assert f"read as text: <unk> (200), {END} (1)" in found.notes


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_stories_joined_by_the_end_token_are_documents_to_a_new_tokenizer(tmp_path, tokenizer):
    write_files(tmp_path, {"a.txt": f"one tale{END}another{END}", "b.txt": "a third"})
    assert documents_of(tmp_path, tokenizer=tokenizer, special_tokens="parse") == ["one tale", "another", "a third"]


def test_a_file_that_is_valid_utf8_is_never_garbled(tmp_path):
    texts = ["It’s a naïve café", "plain " * 60_000 + "café", "déjà vu, café"]
    write_files(tmp_path, {"a.txt": texts[0], "b.txt": texts[1], "c.txt": texts[2].encode("cp1252")})
    assert documents_of(tmp_path, encoding="cp1252") == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", ",type,body\n0,image,a cat\n1,text,see you at noon\n2,image,a dog\n", "'type', 'body'.*--text-field"),
        ("a.csv", "1,text,see you at noon\n2,image,a dog\n", "no header row"),
        ("a.csv", "text,see you at noon\nimage,a dog\ntext,bye\n", "no header row"),
        ("a.tsv", 'id\ttext\n1\t"Wide screen\n2\tgood\n3\tbad\n4\tabout 15"\n', "line 2: a quote opens here"),
        ("a.csv", "apple\nbanana\ncherry\n", "no header row.*--text-field"),
        ("a.csv", "first line\nsecond line\n", "no header row"),
    ],
)
def test_no_row_of_a_table_is_taken_for_its_header_or_swallowed(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        prepared(write_files(tmp_path, {name: content}))


def test_excels_unicode_text_is_a_table_of_keywords(tmp_path):
    write_files(tmp_path, {"a.txt": 'keywords\ttext\r\n"cat, door"\tThe cat is by the door.\r\n'.encode("utf-16")})
    [row] = read_rows([str(tmp_path / "a.txt")])
    assert (row.keywords, row.text) == (("cat", "door"), "The cat is by the door.")


def test_half_a_character_in_a_field_that_is_not_used_does_no_harm(tmp_path):
    assert documents_of(write_files(tmp_path, {"a.jsonl": '{"text": "whole", "user": "\\ud83d"}\n'})) == ["whole"]


@pytest.mark.parametrize(
    ("name", "content", "bad"),
    [
        (
            "a.jsonl",
            b'{"txet": "no"}\n{"text": "a"}\n{"text": "cut\n17\n{"text": "\xff"}\n{"text": 1}\n{"text": "b"}',
            5,
        ),
        ("a.json", b'[{"text": "a"}, 17, {"other": 1}, {"text": "b"}]', 2),
        ("a.csv", b'id,text\n1,a\n2,too,many\n3\n4,"stray" quote\n5,\xff\n6,b\n', 4),
    ],
)
def test_bad_rows_stop_the_work_or_are_counted(tmp_path, name, content, bad):
    write_files(tmp_path, {name: content})
    with pytest.raises(InputError, match=rf"{name}, line \d"):
        prepared(tmp_path)
    found = prepared(tmp_path, skip_bad_rows=True, val_fraction=0)
    assert found.train == ["a", "b"]
    assert f"Left out {bad} rows that cannot be read" in found.notes


def test_a_bad_row_counts_once_however_many_splits_its_table_has(tmp_path):
    write_files(tmp_path, {"a.csv": "text,split\none,train\ntoo,many,cells\ntwo,dev\nthree,test\n"})
    assert "a.csv, line 3 (rows that cannot be read)" in prepared(tmp_path, skip_bad_rows=True).notes
    read_options = ReadOptions(skip_bad_rows=True)
    assert len(list(read_records(find_held_out([tmp_path], read_options, ["val"]), read_options))) == 1
    assert read_options.report.counts["rows that cannot be read"] == 1


@pytest.mark.parametrize("count", ["1,024 parameters for 20", "1,024 of 9,000 parameters for about 20"])
def test_the_log_of_an_earlier_run_is_not_data(tmp_path, count):
    write_files(tmp_path, {"a.txt": "words", "out.txt": f"Training {count} updates of 8 examples, on cpu in fp32."})
    assert documents_of(tmp_path) == ["words"]


def test_a_file_that_is_dated_before_1970_is_read(tmp_path):
    os.utime(write_files(tmp_path, {"a.txt": "words"}) / "a.txt", (-3600, -3600))
    assert documents_of(tmp_path) == ["words"]


class Touches:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_nanogpts_characters_are_read_without_running_the_pickle(tmp_path, protocol):
    text = "to be, or not to be\n中"
    stoi = {character: index for index, character in enumerate(sorted(set(text)))}
    meta = {"vocab_size": len(stoi), "itos": {index: character for character, index in stoi.items()}, "stoi": stoi}
    ids = np.array([stoi[character] for character in text], "<u2").tobytes()
    folder = write_files(
        tmp_path / "data", {"train.bin": ids, "val.bin": ids[:10], "meta.pkl": pickle.dumps(meta, protocol)}
    )
    corpus = open_corpus([str(folder)], [], TextOptions(), tmp_path / "work")
    assert (corpus.tokenizer.decode(corpus.train.tokens), corpus.tokenizer.decode(corpus.val.tokens)) == (text, "to be")
    other = word_tokenizer(tmp_path / "words", "abcdefghijklmnop")
    with pytest.raises(InputError, match="holds characters, which the tokenizer in use would read as other text"):
        open_corpus([str(folder)], [], TextOptions(tokenizer=other), tmp_path / "work")

    write_files(folder, {"meta.pkl": pickle.dumps(Touches(tmp_path / "ran"), protocol)})
    with pytest.raises(InputError, match=r"meta\.pkl"):
        open_corpus([str(folder / "train.bin")], [], TextOptions(), tmp_path / "work")
    assert not (tmp_path / "ran").exists()


def llm_c(ids):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(ids)
    return header.tobytes() + np.array(ids, "<u2").tobytes()


def npy(ids):
    out = io.BytesIO()
    np.save(out, np.array(ids))
    return out.getvalue()


@pytest.mark.parametrize(("suffix", "save"), [("bin", llm_c), ("npy", npy)])
def test_shards_of_tokens_are_read_with_their_splits(tmp_path, suffix, save):
    shards = {"web_train_1": [1, 2, 3], "web_train_2": [4, 5], "web_val_0": [6, 7], "web_test_0": [8, 9]}
    folder = write_files(tmp_path / "data", {f"{name}.{suffix}": save(ids) for name, ids in shards.items()})
    for inputs in ([folder], sorted(folder.iterdir())):
        corpus = open_corpus(list(map(str, inputs)), [], TextOptions(vocab_size=10), tmp_path / "work")
        assert (corpus.train.tokens.tolist(), corpus.val.tokens.tolist()) == ([1, 2, 3, 4, 5], [6, 7])
        assert corpus.test.tokens.tolist() == [8, 9]
    chosen = open_corpus([str(folder)], [], TextOptions(vocab_size=10, exclude=["*_1.*"]), tmp_path / "work")
    assert chosen.train.tokens.tolist() == [4, 5]
    write_files(folder, {f"web_train_2.{suffix}": save([4, 5])[:-2]})
    with pytest.raises(InputError, match="web_train_2"):
        open_corpus([str(folder)], [], TextOptions(vocab_size=10), tmp_path / "work")


@pytest.mark.parametrize("names", [("web_train_0", "web_test_0"), ("train", "test")])
def test_a_test_split_of_tokens_is_scored_and_never_validates(tmp_path, names):
    folder = str(
        write_files(tmp_path / "data", {f"{names[0]}.bin": llm_c([1, 2, 3]), f"{names[1]}.bin": llm_c([8, 9])})
    )
    assert open_corpus([folder], [], TextOptions(vocab_size=10), tmp_path / "work").test.tokens.tolist() == [8, 9]
    with pytest.raises(InputError, match="has no validation tokens"):
        open_corpus([folder], [folder], TextOptions(vocab_size=10), tmp_path / "work")


@pytest.mark.parametrize("typed", ["2026_12_25", "2026-12-25", "1.10", "007", "12:30", "no"])
def test_yaml_values_are_read_as_typed(tmp_path, typed):
    write_files(
        tmp_path, {"a.yaml": f"output_dir: {typed}\nmax_steps: 1_000\nlr: 1e-3\ncompile: no\nseed: 010\npreset:\n"}
    )
    settings = Parser("pretrain", PretrainSettings).read(["book.txt", "--config", str(tmp_path / "a.yaml")])
    assert settings.output_dir == typed
    assert (settings.max_steps, settings.learning_rate, settings.seed) == (1000, 1e-3, 10)
    assert settings.compile is False
    assert settings.preset is None


@pytest.mark.slow
@pytest.mark.parametrize("output", ["> progress 2>&1", "2>&1 | tee log.txt"])
def test_a_commands_own_log_is_not_data(tmp_path, cli, monkeypatch, output):
    monkeypatch.chdir(write_files(tmp_path, {"a.txt": "some words " * 50}))
    subprocess.run(f'"{sys.executable}" -m stoker prepare . --output-dir out {output}', shell=True, check=True)
    assert "are up to date" in cli("prepare", ".", "--output-dir", "out").err
    assert [file["path"] for file in json.loads(Path("out/sources.json").read_text())["train"]] == ["a.txt"]


@pytest.mark.slow
def test_keywords_and_evaluate_take_a_download_with_the_same_flags(tmp_path, cli, small):
    def rows(*animals):
        return "".join(json.dumps({"keywords": [name], "text": f"a {name}{END}"}) + "\n" for name in animals)

    files = {"train.jsonl": rows("cat", "dog") + "{broken\n", "dev.jsonl": rows("cod"), "test.jsonl": rows("goat") * 3}
    download = write_files(tmp_path / "download", files | {"all.jsonl": rows("ox"), "README.md": CARD})
    flags = ["--exclude", "all.*", "--skip-bad-rows", "--special-tokens", "parse"]
    said = cli("keywords", download, *small[3:], *flags, "--max-steps", 1, "--output-dir", tmp_path / "run").err
    assert "2 training and 1 validation rows" in said
    assert "train.jsonl, line 3 (rows that cannot be read)" in said
    assert f"read as tokens: {END} (3)" in said

    scores = cli("evaluate", tmp_path / "run", download, *flags, "--max-new-tokens", 2, "--json")
    assert "Read: test.jsonl" in scores.err
    assert json.loads(scores.out)["count"] == 3 * (len(" a goat") + 2)  # The spelt end token, and the passage's own.
