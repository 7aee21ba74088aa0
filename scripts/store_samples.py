"""Write a tiny corpus, and a finished and an unfinished run of each kind, for every later release to open and resume.

Run it once for a release that changes a stored format: `python scripts/store_samples.py tests/release/stored/NAME`.
What earlier releases stored is never written again.
"""

import contextlib
import io
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

from stoker import Trainer
from stoker.cli.main import main

SAMPLES = Path(__file__).resolve().parents[1] / "tests" / "release" / "samples"
fit_with_frozen_weights = runpy.run_path(str(SAMPLES.with_name("stored_fits.py")))["fit_with_frozen_weights"]
RUN = "--max-steps 6 --batch-size 4 --eval-steps 2 --logging-steps 1 --precision fp32 --device cpu"
GPT = "--n-layer 1 --n-head 2 --n-embd 8 --block-size 64"
TUNING = "--model base --lora-rank 2 --max-scored 1 --val-fraction 0.2"
COMMANDS = {
    "pretrain": f"pretrain corpus {GPT} --architecture modern {RUN}",
    "keywords": f"keywords rows.jsonl {GPT} --architecture gpt2 --tokenizer char --val-fraction 0.2 {RUN}",
    "classify": f"classify pictures --model gpt2 --n-layer 1 --n-head 2 --n-embd 8 --input-size 8 {RUN}",
    "mixture": f"pretrain rows.jsonl text.txt --weights 3 1 {GPT} --architecture llama --tokenizer char {RUN}",
    "budget": f"pretrain corpus {GPT} --n-inner 16 --time-budget 10m {RUN}",
    "finetune": f"finetune answers.csv {TUNING} --system Hello {RUN}",
    "preferences": f"finetune pairs.jsonl {TUNING} {RUN}",
    "labels": f"classify labels.csv --label-separator ; --model convnet --n-embd 8 --input-size 16 {RUN}",
}
SHARDED = f"pretrain corpus {GPT} --architecture modern --nproc 2 --backend fsdp --save-steps 3 {RUN}"


def write_inputs() -> None:
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    Path("text.txt").write_text(" ".join(row["text"].upper() for row in rows * 3))
    lines = [f"{' '.join(row['keywords'])} {number},{row['keywords'][0]}\n" for number, row in enumerate(rows)]
    Path("answers.csv").write_text("".join(["question,answer\n", *lines]))
    pairs = [{"prompt": row["text"], "chosen": row["keywords"][0], "rejected": "no"} for row in rows]
    Path("pairs.jsonl").write_text("".join(f"{json.dumps(pair)}\n" for pair in pairs))
    pictures = sorted(Path("pictures").rglob("*.png"))
    lines = [f"{path.as_posix()},{path.parent.name}{';odd' * (int(path.stem) % 2)}\n" for path in pictures]
    Path("labels.csv").write_text("".join(["image,tags\n", *lines]))
    base = f"pretrain rows.jsonl {GPT} --architecture llama --block-size 128 --vocab-size 270 {RUN} --output-dir made"
    assert main(base.split()) == 0
    assert main(["export", "made/final", "base"]) == 0
    shutil.rmtree("made")


def store_sharded() -> None:
    subprocess.run([sys.executable, "-m", "stoker", *SHARDED.split(), "--output-dir", "sharded-run"], check=True)


def store_frozen() -> None:
    with patch.object(Trainer, "step", interrupt_at_step_three), contextlib.suppress(SystemExit):
        fit_with_frozen_weights("frozen-run")
    fit_with_frozen_weights("frozen-finished")


def interrupt_at_step_three(trainer: Trainer, step: Callable[[Trainer], None] = Trainer.step) -> None:
    if trainer.steps_done == 2:
        os.kill(os.getpid(), signal.SIGTERM)
    step(trainer)


def losses(run: Path) -> list[float]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row["train/loss"] for row in rows if row["step"]]


def store(target: Path) -> None:
    shutil.copytree(SAMPLES, target)
    os.chdir(target)
    assert (
        main(["prepare", "rows.jsonl", "--tokenizer", "char", "--val-fraction", "0.2", "--output-dir", "corpus"]) == 0
    )
    write_inputs()
    store_sharded()
    expected = {}
    for name, command in COMMANDS.items():
        with patch.object(Trainer, "step", interrupt_at_step_three):
            assert main([*command.split(), "--output-dir", f"{name}-run"]) == 143
        assert main([*command.split(), "--output-dir", f"{name}-finished"]) == 0
        assert main(["export", f"{name}-finished/final", f"{name}-model"]) == 0
        data = "answers.csv" if name == "preferences" else command.split()[1]  # Pairs have no loss of their own.
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert main(["evaluate", f"{name}-model", data, "--json", "--precision", "fp32"]) == 0
        expected[name] = {
            "command": command,
            "losses": losses(Path(f"{name}-finished")),
            "scored_on": data,
            "loss": json.loads(printed.getvalue())["loss"],
        }
    store_frozen()
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    for path in Path().rglob("*"):  # Runs note where their data lay, which is nobody else's business.
        if path.name in ("config.json", "log.txt", "sources.json", "meta.json") and "checkpoint-" not in str(path):
            path.write_text(path.read_text().replace(f"{Path.cwd()}{os.sep}", ""))
    for lock in Path().rglob("*.lock"):
        lock.unlink()
    for sample in SAMPLES.iterdir():
        shutil.rmtree(sample.name) if sample.is_dir() else Path(sample.name).unlink()


if __name__ == "__main__":
    # An adapter would otherwise name its base by this machine's path, also in checkpoints, which can't be edited.
    with patch.object(Path, "absolute", lambda path: path):
        store(Path(sys.argv[1]).resolve())
