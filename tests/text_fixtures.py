"""Small models and data that tests of text in several folders share."""

import json
import random
from pydoc_data.topics import topics

import pytest
import torch

from stoker.data.tokenizer import build_tokenizer
from stoker.models.gpt.config import GPTConfig
from stoker.models.language import describe_language_model, new_language_model
from stoker.runtime.weights import WEIGHTS_FILE, write_weights

ANIMALS = ["cat", "dog", "fox", "owl"]
THINGS = ["door", "tree", "lamp", "boat"]
TEXT = "The cat sat by a red door, and a category of dogs ran = far. 白色的上衣，简约。 café 🙂\n" * 20


@pytest.fixture(scope="session")
def bpe():
    return build_tokenizer("bpe", lambda: [TEXT, " ".join(ANIMALS + THINGS)], 300)


@pytest.fixture(scope="session")
def characters():
    return build_tokenizer("char", lambda: [TEXT])


@pytest.fixture(scope="session")
def random_gpt():
    """Build a GPT whose weights are large enough for its choices to depend on every token before."""

    def build(tokenizer, architecture="gpt2", block_size=64, dropout=0.1):
        torch.manual_seed(0)
        sizes = {"vocab_size": tokenizer.vocab_size, "block_size": block_size, "n_layer": 2, "n_head": 2, "n_embd": 32}
        model = new_language_model(GPTConfig(architecture=architecture, dropout=dropout, **sizes))
        for parameter in model.parameters():
            if parameter.ndim > 1:
                torch.nn.init.normal_(parameter, std=0.3)
        return model.eval()

    return build


@pytest.fixture
def save_model(tmp_path):
    def save(model, tokenizer, name="model"):
        folder = tmp_path / name
        folder.mkdir()
        describe_language_model(model, folder, tokenizer.end_id)
        tokenizer.save(folder)
        write_weights(model.state_dict(), folder / WEIGHTS_FILE)
        return folder

    return save


@pytest.fixture(scope="session")
def write_rows():
    def write(path, rows):
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
        return path

    return write


@pytest.fixture(scope="session")
def toy_file(tmp_path_factory, write_rows):
    """Passages that can be told only from their keywords."""
    rows = [{"keywords": [a, b], "text": f"the {a} is by the {b}"} for a in ANIMALS for b in THINGS] * 16
    random.Random(0).shuffle(rows)
    return write_rows(tmp_path_factory.mktemp("toy") / "toy.jsonl", rows)


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "book.txt"
    path.write_text("\n".join(topics.values())[:20_000], encoding="utf-8")
    return path


@pytest.fixture
def small(book):
    """The command for a model that trains in a blink. Later flags win."""
    shape = [
        "--n-layer",
        1,
        "--n-head",
        2,
        "--n-embd",
        16,
        "--block-size",
        16,
        "--batch-size",
        4,
        "--tokenizer",
        "char",
    ]
    return ["pretrain", "--train-file", book, *shape, "--max-steps", 20, "--logging-steps", 1, "--eval-batch-size", 64]
