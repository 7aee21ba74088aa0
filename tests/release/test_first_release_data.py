"""Text that 0.1.0 read gives the same tokens, and its unfinished runs keep data that would now be chosen otherwise."""

import bz2
import gzip
import json
import lzma
import shutil
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet
from toys import rows_of

RELEASE = Path(__file__).with_name("unfinished") / "0.1.0"
FILES = {
    "a.jsonl.gz": gzip.compress(b'{"Text": "one"}\n\n{"Text": null}\n{"Text": ["two", "lines"]}\n'),
    "b.ndjson.bz2": bz2.compress(
        b'{"id": "x", "url": "y", "content": "found by name", "meta": {"from": "a longer note"}}'
    ),
    "c.JSON": b'["bare", "strings"]',
    "part-00001": b'{"text": "a shard"}\n',
    "d.csv": 'Reviews, by year\r\n\r\nid;text\r\n1;"semi;colon"\r\n;\r\nid;text\r\n2;joined\r\n'.encode("utf-8-sig"),
    "e.csv": b"sep=|\nlabel|review\npos|piped, with a comma\n",
    "f.csv.xz": lzma.compress(b"text\nHello, world\n"),
    "g.tsv": b'id\ttext\n1\t"Hello," she said\n',
    "h.tab": 'id\ttext\n1\t"quoted\tcell"\n'.encode("utf-32"),
    "old.txt": "中文的句子，不太短也不太长。\r".encode("gbk"),
    "new.txt": "另一个句子，也不太短，也不太长。\n".encode(),
    "sub/wide.md": "wide\r\n<|endoftext|> text\n".encode("utf-16"),
    "sub/.hidden": b"no",
    "sub/picture.png": b"\x89PNG\r\n\x1a\n\0\0",
}


def write_corpus(folder):
    (folder / "sub").mkdir(parents=True)
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    parquet.write_table(pyarrow.table({"n": [1, 2], "text": ["from", "Parquet"]}), folder / "columns")
    return folder


def test_all_that_the_first_release_listed_gives_the_tokens_that_it_gave(cli, tmp_path):
    flags = ["--encoding", "gbk", "--val-fraction", 0.3, "--json"]
    meta = json.loads(cli("prepare", write_corpus(tmp_path / "corpus"), *flags, "--output-dir", tmp_path / "out").out)
    # As 0.1.0 printed them.
    assert [meta[part]["fingerprint"] for part in ("tokenizer", "train", "val")] == [
        "00e7c7ebb682dff6",
        "6819824cb2f1fe81",
        "de2b705af23f84b0",
    ]


def test_an_unfinished_run_keeps_tokens_that_a_new_one_would_leave_out(cli, tmp_path, monkeypatch):
    shutil.copytree(RELEASE / "start", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    result = RELEASE / "results" / "pretrain"
    _, data, *flags = json.loads((result / "about.json").read_text())["command"].split()
    Path("download").mkdir()
    Path(data).rename(Path("download", "README.txt"))

    assert "README.txt" in cli("pretrain", "download", *flags, "--output-dir", "new", status=2).err
    Path("download", "more.txt").write_text("A file that the run has not seen.")
    assert "--fork pretrain" in cli("pretrain", "download", *flags, "--output-dir", "pretrain", status=2).err
    Path("download", "more.txt").unlink()
    assert "an earlier release chose" in cli("pretrain", "download", *flags, "--output-dir", "pretrain").err

    losses = [[row["train/loss"] for row in rows_of(run)] for run in (Path("pretrain"), result)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
