from pydoc_data.topics import topics

import pytest
from rank_models import BACKENDS
from rank_pair import Pair


@pytest.fixture(scope="session")
def pair():
    """`pair(function, ...)` runs it on two ranks and returns both results."""
    ranks = Pair()
    yield ranks
    ranks.close()


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def pretrain(tmp_path_factory):
    """The command for a model that trains in a blink, with sizes that no shard divides. Later flags win."""
    book = tmp_path_factory.mktemp("text") / "book.txt"
    book.write_text("\n".join(topics.values())[:8_000], encoding="utf-8")
    model = "--n-layer 2 --n-head 3 --n-embd 18 --block-size 16 --tokenizer char --dropout 0 --precision fp32"
    recipe = "--optimizer adamw --eps 1e-4 --lr 0.003 --batch-size 2 --global-batch-size 8 --max-steps 6"
    logs = "--logging-steps 1 --eval-batch-size 5 --device cpu --log-to"
    return ["pretrain", "--train-file", book, *f"{logs} {model} {recipe}".split()]
