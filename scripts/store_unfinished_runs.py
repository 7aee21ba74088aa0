"""Write tiny unfinished runs, and what this release makes of them when it continues or forks them.

Run it once for a release, with that release installed:
`python scripts/store_unfinished_runs.py tests/release/unfinished/NAME`. What it wrote is never written again.

The validation data contradicts the training data. So each run has its best score before it is cut off, and a later
release that forgot that score would overwrite best/.
"""

import contextlib
import json
import os
import runpy
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import stoker
from stoker.cli.main import main

RELEASE_TESTS = Path(__file__).resolve().parents[1] / "tests" / "release"
FITS = runpy.run_path(str(RELEASE_TESTS / "stored_fits.py"))["FITS"]

RUN = "--logging-steps 1 --precision fp32 --device cpu"
GPT = "--n-layer 1 --n-head 2 --n-embd 8 --tokenizer char"
COMMANDS = {
    # It has a spike after the cut, which only a detector that remembers the first 20 steps can see.
    "pretrain": f"pretrain train.txt --val-file val.txt {GPT} --architecture modern --block-size 32 --max-steps 30 "
    f"--batch-size 1 --gradient-accumulation 2 --eval-steps 7 --gradient-stats-steps 11 --log-to csv --seed 1 {RUN}",
    "pretrain-fork": "pretrain --fork pretrain --optimizer adamw --lr 0.01 --max-steps 32 --eval-steps 2 "
    "--skip-steps 28-29",
    # Its patience runs out after the cut.
    "keywords": f"keywords train.jsonl --val-file val.jsonl {GPT} --architecture gpt2 --block-size 64 --max-steps 20 "
    f"--optimizer adamw --lr 0.01 --batch-size 6 --eval-steps 2 --patience 4 --save-steps 5 {RUN}",
    "classify": "classify pictures --model gpt2 --n-layer 1 --n-head 2 --n-embd 8 --input-size 8 --epochs 4 "
    f"--batch-size 3 --lr 0.01 --ema --mixup 0.4 --seed 1 {RUN}",
}
CUT_AFTER = {"pretrain": 21, "pretrain-fork": 25, "keywords": 5, "classify": 7, "fit-by-epochs": 7, "fit-by-steps": 6}
KILLED_IN = {"keywords": 8}
"""These get no signal. Their logs are ahead of their checkpoint, and their summary says that they are running."""
FORKS = {
    "pretrain": "--max-steps 26 --lr 0.01",
    "keywords": "--max-steps 9 --lr 0.005",
    "classify": "--max-steps 11 --lr 0.005",
}


def write_data() -> None:
    samples = RELEASE_TESTS / "samples"
    lines = (samples / "rows.jsonl").read_text().splitlines()
    sentences = [json.loads(line)["text"] for line in lines]
    Path("train.txt").write_text(" ".join([*sentences[:3] * 10, "QXZJ" * 16, *sentences[:3] * 10]))
    Path("val.txt").write_text("#%&@" * 12)
    rare_row = {"keywords": ["toad"], "text": "QXZJ toad."}
    Path("train.jsonl").write_text("\n".join([*lines[:19], json.dumps(rare_row)]) + "\n")
    Path("val.jsonl").write_text(json.dumps({"keywords": ["QZ"], "text": "JZXQ" * 8 + " QZ"}) + "\n")
    shutil.copytree(samples / "pictures/train", "pictures/train")
    shutil.copytree(samples / "pictures/val/red", "pictures/val/blue")
    shutil.copytree(samples / "pictures/val/blue", "pictures/val/red")


@contextlib.contextmanager
def during_update(number: int, act: Callable[[], Any]) -> Iterator[None]:
    step = stoker.Trainer.step

    def act_and_step(trainer: Any) -> None:
        if trainer.steps_done + 1 == number:
            act()
        step(trainer)

    with patch.object(stoker.Trainer, "step", act_and_step):
        yield


def run_command(command: str, folder: str, status: int = 0) -> None:
    assert main([*command.split(), "--output-dir", folder]) == status


def leave_unfinished(name: str) -> None:
    terminate = partial(os.kill, os.getpid(), signal.SIGTERM)
    if name in KILLED_IN:
        with during_update(KILLED_IN[name], partial(shutil.copytree, name, "killed")):
            run_command(COMMANDS[name], name)
        shutil.rmtree(name)
        Path("killed").rename(name)
    elif name in COMMANDS:
        with during_update(CUT_AFTER[name], terminate):
            run_command(COMMANDS[name], name, status=128 + signal.SIGTERM)
    else:
        with during_update(CUT_AFTER[name], terminate), contextlib.suppress(SystemExit):
            FITS[name](name)
    for checkpoint in Path(name).glob("checkpoint-*"):
        if checkpoint.name != f"checkpoint-{CUT_AFTER[name]}":
            shutil.rmtree(checkpoint)


def forget_this_machine() -> None:
    """Runs note where their data lay, which is nobody else's business."""
    here = f"{Path.cwd()}{os.sep}".encode()
    for path in Path().rglob("*"):
        if path.name.endswith(".lock"):
            path.unlink()
        elif path.is_file() and here in path.read_bytes():
            assert path.suffix in (".json", ".txt") and "checkpoint-" not in str(path), path
            path.write_bytes(path.read_bytes().replace(here, b""))


def record(start: Path, name: str, run: str, train: Callable[[], Any], **about: Any) -> None:
    """Call `train` in a copy of `start`, and keep what it leaves in `run` as the result `name`."""
    result = start.parent / "results" / name
    result.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copytree(start, scratch, dirs_exist_ok=True)
        about["returned"] = train()
        for file in ("metrics.jsonl", "events.jsonl", "summary.json", "final/model.safetensors"):
            shutil.copy(Path(run, file), result)
    (result / "about.json").write_text(json.dumps(about) + "\n")


def fork_fit(name: str) -> Any:
    return FITS[name](stoker.Run("fork", fork=name))


def store(target: Path) -> None:
    start = target / "start"
    start.mkdir(parents=True)
    with contextlib.chdir(start):
        write_data()
        for name in CUT_AFTER:
            leave_unfinished(name)
        forget_this_machine()
    for name, command in COMMANDS.items():
        record(start, name, name, partial(run_command, command, name), command=command, cut=CUT_AFTER[name])
    for name, flags in FORKS.items():
        command = f"{name} --fork {name} {flags}"
        record(start, f"fork-of-{name}", "fork", partial(run_command, command, "fork"), command=command)
    for name, fit in FITS.items():
        record(start, name, name, partial(fit, name), cut=CUT_AFTER[name])
        record(start, f"fork-of-{name}", "fork", partial(fork_fit, name))


if __name__ == "__main__":
    store(Path(sys.argv[1]).resolve())
