"""Write a tiny prepared corpus and an unfinished run of each kind, for every later release to open and resume.

Run it once for a release that changes a stored format: `python scripts/store_samples.py tests/release/stored/NAME`.
What earlier releases stored is never written again.
"""

import contextlib
import io
import json
import os
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

from stoker import Trainer
from stoker.cli.main import main

SAMPLES = Path(__file__).resolve().parents[1] / "tests" / "release" / "samples"
RUN = "--max-steps 6 --batch-size 4 --eval-steps 2 --logging-steps 1 --precision fp32 --device cpu"
GPT = "--n-layer 1 --n-head 2 --n-embd 8 --block-size 64"
COMMANDS = {
    "pretrain": f"pretrain corpus {GPT} --architecture modern {RUN}",
    "keywords": f"keywords rows.jsonl {GPT} --architecture gpt2 --tokenizer char --val-fraction 0.2 {RUN}",
    "classify": f"classify pictures --model gpt2 --n-layer 1 --n-head 2 --n-embd 8 --input-size 8 {RUN}",
}


def interrupt_at_step_three(trainer: Trainer, step: Callable[[Trainer], None] = Trainer.step) -> None:
    if trainer.steps_done == 2:
        os.kill(os.getpid(), signal.SIGTERM)
    step(trainer)


def losses(run: Path) -> list[float]:
    return [json.loads(line)["train/loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def store(target: Path) -> None:
    shutil.copytree(SAMPLES, target)
    os.chdir(target)
    assert (
        main(["prepare", "rows.jsonl", "--tokenizer", "char", "--val-fraction", "0.2", "--output-dir", "corpus"]) == 0
    )
    expected = {}
    for name, command in COMMANDS.items():
        with patch.object(Trainer, "step", interrupt_at_step_three):
            assert main([*command.split(), "--output-dir", f"{name}-run"]) == 143
        assert main([*command.split(), "--output-dir", "whole"]) == 0
        assert main(["export", "whole/final", f"{name}-model"]) == 0
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert main(["evaluate", f"{name}-model", command.split()[1], "--json", "--precision", "fp32"]) == 0
        expected[name] = {
            "command": command,
            "losses": losses(Path("whole")),
            "loss": json.loads(printed.getvalue())["loss"],
        }
        shutil.rmtree("whole")
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    for path in Path().rglob("*"):  # Runs note where their data lay, which is nobody else's business.
        if path.name in ("config.json", "log.txt", "sources.json", "meta.json") and "checkpoint-" not in str(path):
            path.write_text(path.read_text().replace(f"{Path.cwd()}{os.sep}", ""))
    for lock in Path().rglob("*.lock"):
        lock.unlink()
    for sample in SAMPLES.iterdir():
        shutil.rmtree(sample.name) if sample.is_dir() else Path(sample.name).unlink()


if __name__ == "__main__":
    store(Path(sys.argv[1]).resolve())
