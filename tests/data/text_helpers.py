"""Reading a prepared folder back with NumPy and `tokenizers` alone, and text to prepare."""

import io
import json
import tarfile
import tempfile
import zipfile
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow
import tokenizers
from pyarrow import parquet

from stoker.data.readers import ReadOptions, find_held_out, read_records
from stoker.tasks.pretrain.corpus import TextOptions, open_corpus

WORDS = ["the", "of", "a", "it's", "whale", "Ahab", "café", "1851", "naïve", "中文", "said,", "long.", '"Call"', "me\n"]


def prose(words, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


def jsonl(texts, field="text"):
    return "".join(json.dumps({field: text}) + "\n" for text in texts).encode()


def write_jsonl(path, texts, field="text"):
    path.write_bytes(jsonl(texts, field))
    return path


def parquet_bytes(**columns):
    out = io.BytesIO()
    parquet.write_table(pyarrow.table(columns), out, row_group_size=2)
    return out.getvalue()


def zipped(files):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


def tarred(files, links=None):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        for name, target in (links or {}).items():
            member = tarfile.TarInfo(name)
            member.type = tarfile.SYMTYPE
            member.linkname = target
            archive.addfile(member)
    return out.getvalue()


def write_files(folder, files):
    """Write each text or bytes under its name, and return the folder."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def records_of(path, **options):
    read_options = ReadOptions(**options)
    return list(read_records(find_held_out([path], read_options), read_options))


def stored_ids(folder, side="train"):
    return np.fromfile(folder / f"{side}.bin", json.loads((folder / "meta.json").read_text())["dtype"]).tolist()


def stored_documents(folder, side="train"):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = json.loads((folder / "meta.json").read_text())["tokenizer"]["end_id"]
    runs = groupby(stored_ids(folder, side), lambda index: index == end)
    return [backend.decode(list(ids), skip_special_tokens=False) for is_end, ids in runs if not is_end]


def prepared(*inputs, val=(), **options):
    """The documents that preparing the inputs stores on each side, and what is said of them."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        settings = TextOptions(**{"tokenizer": "char"} | options)
        corpus = open_corpus(list(map(str, inputs)), list(map(str, val)), settings, out)
        return SimpleNamespace(
            train=stored_documents(out), val=stored_documents(out, "val"), notes="\n".join(corpus.notes)
        )


def documents_of(*inputs, **options):
    """The documents that preparing the inputs stores, with none held out."""
    return prepared(*inputs, **{"val_fraction": 0} | options).train


def word_tokenizer(folder, words):
    """Save a tokenizer whose ids are the positions of `words`, followed by an unknown and an end token."""
    vocabulary = {word: index for index, word in enumerate([*words, "<unk>", "<eos>"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    return str(folder)
