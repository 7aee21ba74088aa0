from pydoc_data.topics import topics

import pytest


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
