import json

import numpy as np
import pytest
from PIL import Image
from report_runs import ENGLISH, TINY

from stoker.cli.main import main


def trained(folder, *arguments):
    often = ["--logging-steps", 1, "--gradient-stats-steps", 2, "--save-steps", 4, "--keep-checkpoints", 0]
    flags = [*often, "--precision", "fp32", "--max-steps", 12, "--output-dir", folder / "run"]
    assert main([*map(str, [*arguments, *flags])]) == 0
    return folder / "run"


@pytest.fixture(scope="session")
def pretrain_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrain")
    (folder / "book.txt").write_text(ENGLISH[:600], encoding="utf-8")  # Twelve updates make more than one pass.
    flags = ["--block-size", 16, "--eval-steps", 4, "--monitors", "cpu-memory", "--gradient-accumulation", 2]
    return trained(folder, "pretrain", folder / "book.txt", *TINY, *flags)


@pytest.fixture(scope="session")
def keywords_run(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("keywords"), ["cat", "dog", "hen", "fox", "owl", "bee", "ant"]
    rows = [{"keywords": [a, b], "text": f"a {a} saw a {b}"} for a in words for b in words if a < b]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return trained(folder, "keywords", folder / "rows.jsonl", *TINY, "--block-size", 48, "--val-fraction", 0.1)


@pytest.fixture(scope="session")
def classify_run(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("classify"), np.random.default_rng(0)
    for name in ("ant", "bee", "<b onclick=x>"):
        (folder / "images" / name).mkdir(parents=True)
        for number in range(12):
            Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(
                folder / "images" / name / f"{number}.png"
            )
    shape = ["--model", "gpt2", "--n-layer", 2, "--n-head", 2, "--n-embd", 16, "--batch-size", 4, "--mixup", 0.5]
    return trained(folder, "classify", folder / "images", *shape, "--val-fraction", 0.3, "--log-to")
