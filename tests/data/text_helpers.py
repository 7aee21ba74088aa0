"""Reading a prepared folder back with NumPy and `tokenizers` alone, and text to prepare."""

import json
import tempfile
from itertools import groupby
from pathlib import Path

import numpy as np
import tokenizers

from stoker.data.corpus import TextOptions, open_corpus

WORDS = ["the", "of", "a", "it's", "whale", "Ahab", "café", "1851", "naïve", "中文", "said,", "long.", '"Call"', "me\n"]


def prose(words, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


def write_jsonl(path, texts, field="text"):
    path.write_text("".join(json.dumps({field: text}) + "\n" for text in texts), encoding="utf-8")
    return path


def stored_ids(folder, side="train"):
    return np.fromfile(folder / f"{side}.bin", json.loads((folder / "meta.json").read_text())["dtype"]).tolist()


def stored_documents(folder, side="train"):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = json.loads((folder / "meta.json").read_text())["tokenizer"]["end_id"]
    runs = groupby(stored_ids(folder, side), lambda index: index == end)
    return [backend.decode(list(ids), skip_special_tokens=False) for is_end, ids in runs if not is_end]


def documents_of(*inputs, **options):
    """The documents that preparing the inputs stores."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = TextOptions(**{"tokenizer": "char", "val_fraction": 0} | options)
        open_corpus([str(name) for name in inputs], [], settings, Path(scratch, "out"))
        return stored_documents(Path(scratch, "out"))


def word_tokenizer(folder, words):
    """Save a tokenizer whose ids are the positions of `words`, followed by an unknown and an end token."""
    vocabulary = {word: index for index, word in enumerate([*words, "<unk>", "<eos>"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    return str(folder)
