"""Files as people save them give the clean file's text, and anything else is refused with its place."""

import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import os
import random

import pytest
from hypothesis import given, settings, strategies as st
from text_helpers import documents_of, parquet_bytes, records_of, write_jsonl

from stoker.data.readers import ReadOptions, TextField, csv_rows, fields, json_rows, streams
from stoker.runtime.errors import InputError

TEXTS = ['Café, "crème"; 中文', "two\nlines", "plain\tand | piped 🙂"]


def table(delimiter=",", header=("id", "text"), texts=TEXTS):
    out = io.StringIO()
    rows = [header, *([number, text][-len(header) :] for number, text in enumerate(texts))]
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return out.getvalue()


def texts_of(path, text_field=None, encoding=None):
    field = TextField(ReadOptions(text_field=text_field))
    return [field.read(record) for record in records_of(path, encoding=encoding, text_field=text_field)]


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
FORMATS = {
    "a.jsonl": JSONL,
    "lines.json": JSONL,
    "blank_rows.jsonl": "\n" + JSONL.replace("}\n", "}\n \n"),
    "joined.jsonl": JSONL.replace("}\n{", "}\n\ufeff{"),
    "array.json": json.dumps([{"Text": text} for text in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
    "other_name.jsonl": "\n".join(json.dumps({"id": "a", "url": "b", "content": text}) for text in TEXTS),
    "a.csv": table(),
    "semicolons.csv": table(";", ("ID", " TEXT ")),
    "pipes.csv": table("|"),
    "one_column.csv": table(header=("text",)),
    "other_name.csv": table(";", ("", "review")),
    "title.csv": "Reviews, by year\n\n" + table(";"),
    "title_like_a_header.csv": "Reviews, final version\n" + table(),
    "padded_title.csv": "Reviews,\n,\n" + table(header=("id", "body")) + ",\n\n",
    "declared.csv": "sep=;\n" + table(";"),
    "joined.csv": table(texts=TEXTS[:1]) + table(texts=TEXTS[1:]),
    "a.tsv": table("\t"),
}
SAVINGS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_way_of_saving_records_gives_the_same_texts(tmp_path, name):
    for way, save in SAVINGS.items():
        suffix = ".GZ" * (way == "gzip")
        assert texts_of(saved(tmp_path, name.upper() + suffix, save(FORMATS[name]))) == TEXTS, way
    assert texts_of(saved(tmp_path, name, FORMATS[name].rstrip("\n"))) == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv"])
def test_block_boundaries_change_nothing(tmp_path, monkeypatch, name):
    path = saved(tmp_path, name, SAVINGS["utf16"](FORMATS[name]))
    expected = records_of(path)
    for size in range(4, 24):
        monkeypatch.setattr(streams, "BLOCK_BYTES", size)
        assert records_of(path) == expected


@pytest.mark.parametrize("way", SAVINGS)
def test_every_way_of_saving_plain_text_gives_the_same_text(tmp_path, way):
    text = "\n".join(TEXTS) + "\n\n  end\n"
    assert documents_of(saved(tmp_path, "book.TXT", SAVINGS[way](text))) == [text]


def test_parquet_is_read_compressed_or_not_and_by_content(tmp_path):
    content = parquet_bytes(n=[1, 2, 3], TEXT=TEXTS)
    assert documents_of(saved(tmp_path, "a.parquet", content)) == TEXTS
    assert documents_of(saved(tmp_path, "a.parquet.gz", gzip.compress(content))) == TEXTS
    assert texts_of(saved(tmp_path, "shard", parquet_bytes(body=[text.encode() for text in TEXTS]))) == TEXTS


def test_tsv_without_quoting_keeps_its_quotes(tmp_path):
    path = saved(tmp_path, "a.tsv", 'id\ttext\n1\t"Whole"\n2\t"Hello," she said\n')
    assert texts_of(path) == ['"Whole"', '"Hello," she said']


def test_commas_in_a_single_column_are_text(tmp_path):
    assert texts_of(saved(tmp_path, "a.csv", "text\nHello, world\nYes, no\n")) == ["Hello, world", "Yes, no"]


def test_a_cell_that_says_text_is_not_taken_for_the_header(tmp_path):
    path = saved(tmp_path, "a.csv", "category,body\nimage,first\ntext,second\n")
    assert texts_of(path) == ["first", "second"]


@settings(max_examples=20)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]) | st.sampled_from('\n,;"\t'))))
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path, texts):
    for delimiter in ",;\t":
        assert texts_of(saved(tmp_path, "a.csv", table(delimiter, texts=texts))) == texts


def test_gbk_is_refused_with_a_suggestion_and_read_on_request(tmp_path):
    path = saved(tmp_path, "zh.txt", bytes.fromhex("d6 d0 ce c4"))
    with pytest.raises(InputError, match=r"zh\.txt.*offset 0.*--encoding gbk"):
        documents_of(path)
    assert documents_of(path, encoding="gbk") == ["中文"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Le café était très bon, n’est-ce pas ?", "cp1252"),
        ("吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。" * 3, "shift_jis"),
        ("Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему. " * 3, "cp1251"),
        ("床前明月光，疑是地上霜。舉頭望明月，低頭思故鄉。這是一首很有名的詩。" * 3, "big5"),
        ("plain words", "utf-16-le"),
    ],
)
def test_the_suggested_encoding_reads_the_file(tmp_path, text, encoding):
    path = saved(tmp_path, "a.txt", text.encode(encoding))
    with pytest.raises(InputError, match="--encoding") as refusal:
        texts_of(path)
    suggested = str(refusal.value).split("--encoding ")[1].split()[0].rstrip(",.")
    assert texts_of(path, encoding=suggested) == [text]


def test_a_bad_byte_far_into_a_file_is_named_by_line_and_offset(tmp_path):
    good = "é line\n".encode() * 70_000
    with pytest.raises(InputError, match=f"line 70001.*offset {len(good) + 2}"):
        documents_of(saved(tmp_path, "a.txt", good + b"ab\xff more"))


def test_encoding_spares_files_that_are_plainly_unicode(tmp_path):
    text = "中文的句子，不太短也不太长。"
    for encoding in ("gbk", "utf-8", "utf-16"):
        saved(tmp_path, f"{encoding}.txt", text.encode(encoding))
    assert documents_of(tmp_path, encoding="gbk") == [text] * 3


REFUSALS = [
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', "line 3: not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "line 2: not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n{"txet": "b"}\n', "line 2: there is no field 'text'.*'txet'"),
    ("a.jsonl", '{"title": "a"}\n{"title": "b", "text": "c"}\n', "line 1: there is no field 'text'"),
    ("a.jsonl", '{"text": "a"}\n{"text": 42}\n', "line 2: .* 42, which is not text"),
    ("a.jsonl", '{"text": "a"}\n17\n', "line 2: 17 is not an object"),
    ("a.jsonl", '{"text": "half \\ud83d"}\n', "line 1: .*half of a character"),
    ("a.jsonl", '{"question": "a", "answer": "b"}\n', "'question', 'answer'.*--text-field"),
    ("a.jsonl", '{"Text": "a", "TEXT": "b"}\n', "'Text', 'TEXT'"),
    ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: .*cut short"),
    ("a.json", '[{"text": "a"}, {"other": "b"}]', r"line 1 \(item 2\)"),
    ("a.jsonl", '{"text": "a", "b": ' + "[" * 101 + "]" * 101 + "}", "line 1: .*deeper than the limit of 100"),
    ("a.json", "[" * 100_000, "deeper than the limit of 100"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: .*this row has 3"),
    ("a.csv", "text,id\na,1\nb\n", "line 3: .*this row has 1"),
    ("a.csv", 'id,text\n1,a\n2,"never closed\n3,b\n', "line 3: a quote is never closed"),
    ("a.csv", "text,text\na,b\n", "column 1.*column 2"),
    ("a.csv", "This first row is a sentence.\nAnd so is the next one.\n", "no header row"),
    ("a.csv", "Survey\nn;What did you think of it?\n1;good\n2;bad\n", "no header row"),
    ("a.parquet", parquet_bytes(text=TEXTS)[:-9], "not readable as Parquet"),
    ("a.parquet", parquet_bytes(text=[1, 2]), "row 1: .*not text"),
    ("a.txt.gz", gzip.compress(b"words " * 100)[:-9], "cut short"),
    ("a.txt", "中文的句子不太短也不太长".encode()[:-1], "offset 33.*cut short"),
    ("a.pdf", b"%PDF-1.7\n", "binary"),
    *((name, "", "no text") for name in ("a.txt", "a.csv", "a.jsonl")),
    ("a.txt", " \n\n", "no text"),
    ("a.json", "[]", "no text"),
    ("a.csv", "id,text\n", "no text"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_bad_input_is_refused_with_its_file_and_place(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as refusal:
        documents_of(saved(tmp_path, name, content))
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "a"}\n{"text": "'), ("a.csv", "text\n"), ("b.csv", 'id,text\n1,"\n')]
)
def test_an_oversized_record_is_refused_without_reading_on(tmp_path, monkeypatch, name, start):
    for module in (streams, fields, json_rows, csv_rows):
        monkeypatch.setattr(module, "MAX_RECORD_CHARACTERS", 300_000)
    filler = "x" * 99 + ("\n" if name == "b.csv" else " ")
    unreached = b"\xff"
    with pytest.raises(InputError, match="line 2: the record is longer than the limit of 300,000"):
        texts_of(saved(tmp_path, name, (start + filler * 20_000).encode() + unreached))
    assert documents_of(saved(tmp_path, "plain.txt", "x" * 400_000)) == ["x" * 400_000]


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "title.csv", "a.tsv", "a.parquet", "a.jsonl.gz"])
def test_damaged_files_are_read_or_refused_and_never_crash(tmp_path, name):
    binary = {"a.parquet": parquet_bytes(text=TEXTS), "a.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0)}
    clean, draws, refused = binary.get(name) or FORMATS[name].encode(), random.Random(0), 0
    for _ in range(150):
        content = bytearray(clean)
        for _ in range(draws.randint(1, 3)):
            start = draws.randrange(len(content) + 1)
            content[start : start + draws.choice([0, 1, 1, 5, 999])] = draws.choices(b'",;\t\n\r[]{}\\:0 \0\xff', k=1)
        refused += 1
        with contextlib.suppress(InputError):
            assert all(isinstance(text, str) for text in texts_of(saved(tmp_path, name, content)))
            refused -= 1
    assert refused > 0


def test_named_field_is_found_in_any_case_and_rows_keep_their_lines(tmp_path):
    path = saved(tmp_path, "a.csv", 'Survey\n\nTitle,Body\nfirst,"a\nb"\n\nsecond,c\n')
    assert texts_of(path, "body") == ["a\nb", "c"]
    assert [record.line for record in records_of(path, text_field="body")] == [4, 7]


def test_folders_are_read_in_order_and_what_is_skipped_is_counted(tmp_path, cli):
    corpus = tmp_path / "corpus [1]"
    (corpus / "a").mkdir(parents=True)
    for name, content in {
        "b.md": "third",
        "a/2.txt": "second",
        ".hidden": "no",
        "x.png": b"\x89PNG",
        "y": b"\0\1",
    }.items():
        saved(corpus, name, content)
    write_jsonl(corpus / "a" / "1.jsonl", ["first", "", None])
    (corpus / "a" / "loop").symlink_to(corpus)
    assert documents_of(corpus, corpus / "b.md") == ["first", "second", "third"]
    assert documents_of(tmp_path / "*" / "a" / "*.txt") == ["second"]
    outcome = cli("prepare", corpus, "--output-dir", tmp_path / "out", "--json")
    assert json.loads(outcome.out)["skipped"] == {"hidden": 1, "binary": 2, "blank": 2}
    assert "2 binary files" in outcome.err
    assert "1.jsonl, line 2" in outcome.err


def test_inputs_that_cannot_be_read_are_named(tmp_path):
    saved(tmp_path, "book.txt", "words")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").mkdir()
    for name, message in {
        "bok.txt": "Did you mean book.txt",
        "*.csv": "No file",
        "pipe": "pipe",
        "empty": "no text",
    }.items():
        with pytest.raises(InputError, match=message):
            documents_of(tmp_path / name)
    with pytest.raises(InputError, match="not a text encoding"):
        texts_of(tmp_path / "book.txt", encoding="rot13")
