import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.slow
@pytest.mark.sweep
def test_ranks_decide_alike_and_only_the_first_writes(tmp_path):
    script = Path(__file__).parent / "scripts" / "callbacks_on_two_ranks.py"
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node=2", script]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert (
        first == second == {"lr": [0.1, 0.1, 0.1, 0.05], "weight": torch.load(tmp_path / "best.pt")["weight"].tolist()}
    )
    assert (tmp_path / "log.txt").read_text().count("epoch=") == 4
