"""The smallest data and models on which every command has something to do."""

import pytest
from chat_samples import write_model, write_tokenizer
from encoder_samples import catalogue, write_encoder
from image_samples import write_classes


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    from transformers import AutoModelForCausalLM

    folder = write_model(tmp_path_factory.mktemp("base"))
    AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=1, use_kernels=False).save_pretrained(folder / "one")
    return write_tokenizer(folder / "one", "chatml")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), {"train/a": 4, "train/b": 4, "val/a": 2, "val/b": 2})


@pytest.fixture
def text(book, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(book.read_text(encoding="utf-8")[:1000] + "白色的上衣 café\n" * 9, encoding="utf-8")
    return path


@pytest.fixture
def answers(write_rows, tmp_path):
    return write_rows(
        tmp_path / "answers.jsonl", [{"prompt": "two " * n + "白", "completion": "six"} for n in range(6)]
    )


@pytest.fixture
def pairs(write_rows, tmp_path):
    rows = [{"prompt": "two " * n + "白", "chosen": "Four", "rejected": "six"} for n in range(6)]
    return write_rows(tmp_path / "pairs.jsonl", rows)


@pytest.fixture
def passages(write_rows, tmp_path):
    rows = [{"keywords": [word], "text": f"a {word}"} for word in ("cat", "dog", "door", "owl")]
    return write_rows(tmp_path / "passages.jsonl", rows)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"), hidden_dropout_prob=0, attention_probs_dropout_prob=0)


@pytest.fixture
def queries(write_rows, tmp_path):
    return write_rows(tmp_path / "queries.jsonl", catalogue()[:24])


@pytest.fixture
def tickets(write_rows, tmp_path):
    rows = [{"text": row["query"], "label": "lamp" if "l" in row["query"] else "other"} for row in catalogue()]
    return write_rows(tmp_path / "tickets.jsonl", rows)


@pytest.fixture
def reward(tmp_path):
    """The flags of a short run on a reward that tells any two answers apart."""
    (tmp_path / "checks.py").write_text("def low(completion_ids):\n    return [-sum(ids) for ids in completion_ids]\n")
    return ("--reward", f"{tmp_path / 'checks.py'}:low", "--num-generations", 2, "--max-new-tokens", 3)


@pytest.fixture
def hurried(monkeypatch):
    """Writing samples and timing the device would take most of a tiny run's time."""
    monkeypatch.setattr("stoker.runner.device.peak_flops", lambda device, precision: 3e12)
    monkeypatch.setattr("stoker.runner.dry_run.TIMED_SECONDS", 0)
    monkeypatch.setattr("stoker.tasks.pretrain.samples.NEW_TOKENS", 3)
    monkeypatch.setattr("stoker.tasks.finetune.scores._ROOM_TOKENS", 1)
