"""Write tiny unfinished runs, and what this release makes of them when it continues or forks them.

Run it once for a release, with that release installed:
`python scripts/store_unfinished_runs.py tests/release/unfinished/NAME`. What it wrote is never written again.

The validation data contradicts the training data, and the seeds are chosen, so that each run has its best score before
it is cut off. A later release that forgot that score would overwrite best/.
"""

import contextlib
import json
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from store_samples import (
    EXACT,
    PROGRAMS,
    SAMPLES,
    during_update,
    forget_this_machine,
    run_command,
    terminated_after,
    write_rows,
    write_starting_models,
)

import stoker

FITS = PROGRAMS["FITS"]
GPT = "--n-layer 1 --n-head 2 --n-embd 8 --tokenizer char"
SHORT = f"--max-steps 8 --batch-size 4 --eval-steps 2 --lr 0.003 {EXACT}"
TUNING = f"--model base --lora-rank 2 --max-scored 2 {SHORT}"
TICKETS = f"classify tickets.csv --val-file val-tickets.csv --model encoder --text-field text {SHORT} --label-field"
PAIRS = f"classify similar.csv --val-file val-similar.csv --text-field text1,text2 {SHORT} --label-field"
COMMANDS = {
    # It has a spike after the cut, which only a detector that remembers the first 20 steps can see.
    "pretrain": f"pretrain train.txt --val-file val.txt {GPT} --architecture modern --block-size 32 --max-steps 30 "
    f"--batch-size 1 --gradient-accumulation 2 --eval-steps 7 --gradient-stats-steps 11 --log-to csv {EXACT}",
    "pretrain-fork": "pretrain --fork pretrain --optimizer adamw --lr 0.01 --max-steps 32 --eval-steps 2 "
    "--skip-steps 28-29",
    # Its patience runs out after the cut.
    "keywords": f"keywords train.jsonl --val-file val.jsonl {GPT} --architecture gpt2 --block-size 64 --max-steps 20 "
    f"--optimizer adamw --lr 0.01 --batch-size 6 --eval-steps 2 --patience 4 --save-steps 5 {EXACT}",
    "classify": "classify pictures --model gpt2 --n-layer 1 --n-head 2 --n-embd 8 --input-size 8 --epochs 4 "
    f"--batch-size 3 --lr 0.01 --ema --mixup 0.4 {EXACT}",
    "head-first": f"classify pictures --model backbone --head-first {SHORT}",
    "default-architecture": f"pretrain train.txt --val-file val.txt {GPT} --block-size 32 {SHORT}",
    "lora": f"pretrain train.txt --val-file val.txt --pretrained-model base --lora-rank 2 --block-size 32 {SHORT}",
    "sft": f"finetune answers.jsonl --val-file val-answers.jsonl {TUNING}",
    "dpo": f"finetune pairs.jsonl --val-file val-pairs.jsonl {TUNING}",
    "reward": f"finetune answers.jsonl --val-file val-answers.jsonl {TUNING} --lr 0.03 --reward=rewards.py:letters "
    "--num-generations 2 --max-new-tokens 3",
    "embed": f"embed faq.csv --val-file val-faq.csv --model encoder {SHORT}",
    "texts": f"{TICKETS} label",
    "tags": f"{TICKETS} tags --label-separator ;",
    "numbers": f"{TICKETS} price --regression",
    "text-pairs": f"{PAIRS} same --model encoder",
    "similarity": f"{PAIRS} score --regression --model embed/best",
}
CUT_AFTER = dict.fromkeys(COMMANDS, 5) | {"pretrain": 21, "pretrain-fork": 27, "classify": 7}
CUT_AFTER |= {"fit-by-epochs": 7, "fit-by-steps": 6}
KILLED_IN = {"keywords": 8}
"""These get no signal. Their logs are ahead of their checkpoint, and their summary says that they are running."""
FORKS = {"pretrain": "--max-steps 26 --lr 0.01", "classify": "--max-steps 11 --lr 0.005"}
FORKS |= dict.fromkeys(("keywords", "lora", "sft", "dpo", "embed", "texts"), "--max-steps 9 --lr 0.005")
FORKS["reward"] = "--max-steps 7 --reward=rewards.py:letters"
SEEDS = range(1, 11)


def write_data() -> None:
    lines = (SAMPLES / "rows.jsonl").read_text().splitlines()
    sentences = [json.loads(line)["text"] for line in lines]
    Path("train.txt").write_text(" ".join([*sentences[:3] * 10, "QXZJ" * 16, *sentences[:3] * 10]))
    Path("val.txt").write_text("#%&@" * 12)
    rare_row = {"keywords": ["toad"], "text": "QXZJ toad."}
    Path("train.jsonl").write_text("\n".join([*lines[:19], json.dumps(rare_row)]) + "\n")
    Path("val.jsonl").write_text(json.dumps({"keywords": ["QZ"], "text": "JZXQ" * 8 + " QZ"}) + "\n")
    shutil.copytree(SAMPLES / "pictures/train", "pictures/train")
    shutil.copytree(SAMPLES / "pictures/val/red", "pictures/val/blue")
    shutil.copytree(SAMPLES / "pictures/val/blue", "pictures/val/red")

    prompts = list(dict.fromkeys(sentences))
    for prefix, own, good, bad in (("", prompts[:14], "toad", "QXZJ"), ("val-", prompts[14:16], "QXZJ", "toad")):
        write_rows(f"{prefix}answers.jsonl", [{"prompt": prompt, "response": good} for prompt in own])
        write_rows(f"{prefix}pairs.jsonl", [{"prompt": prompt, "chosen": good, "rejected": bad} for prompt in own])
    shutil.copy(SAMPLES / "rewards.py", ".")
    for name in ("tickets.csv", "similar.csv", "faq.csv"):
        header, *rows = (SAMPLES / name).read_text().splitlines(keepends=True)
        Path(name).write_text("".join([header, *rows[8:]]))
        texts, rests = zip(*(row.split(",", 1) for row in rows[:8]), strict=True)
        Path(f"val-{name}").write_text("".join([header, *map("{},{}".format, texts, reversed(rests))]))


def with_early_best(name: str) -> str:
    """The command, with the first seed under which the best model is from before the cut."""
    for seed in SEEDS:
        command = f"{COMMANDS[name]} --seed {seed}"
        run_command(command, "trial")
        best = json.loads(Path("trial/summary.json").read_text())["best_evaluation"]
        shutil.rmtree("trial")
        if best["step"] < CUT_AFTER[name]:
            return command
    sys.exit(f"{name} has its best score after the cut, whatever the seed. Give it more contrary validation data.")


def leave_unfinished(name: str, command: str | None = None) -> None:
    if command is None:
        with terminated_after(CUT_AFTER[name]), contextlib.suppress(SystemExit):
            FITS[name](name)
    elif name in KILLED_IN:
        with during_update(KILLED_IN[name], partial(shutil.copytree, name, "killed")):
            run_command(command, name)
        shutil.rmtree(name)
        Path("killed").rename(name)
    else:
        with terminated_after(CUT_AFTER[name]):
            run_command(command, name, status=128 + signal.SIGTERM)
    for checkpoint in Path(name).glob("checkpoint-*"):
        if checkpoint.name != f"checkpoint-{CUT_AFTER[name]}":
            shutil.rmtree(checkpoint)


def record(start: Path, name: str, run: str, train: Callable[[], Any], **about: Any) -> None:
    """Call `train` in a copy of `start`, and keep what it leaves in `run` as the result `name`."""
    result = start.parent / "results" / name
    result.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copytree(start, scratch, dirs_exist_ok=True)
        about["returned"] = train()
        for file in ("metrics.jsonl", "events.jsonl", "summary.json"):
            shutil.copy(Path(run, file), result)
        final = Path(run, "final")
        for weights in final.rglob("*.safetensors"):
            (result / weights.relative_to(final)).parent.mkdir(exist_ok=True)
            shutil.copy(weights, result / weights.relative_to(final))
    (result / "about.json").write_text(json.dumps(about) + "\n")


def fork_fit(name: str) -> Any:
    return FITS[name](stoker.Run("fork", fork=name))


def store(target: Path) -> None:
    start = target / "start"
    start.mkdir(parents=True)
    commands = {}
    with contextlib.chdir(start):
        write_data()
        write_starting_models()
        for name in COMMANDS:
            commands[name] = with_early_best(name)
            leave_unfinished(name, commands[name])
            forget_this_machine()  # Or a fork would copy its parent's paths into a checkpoint.
        for name in FITS:
            leave_unfinished(name)
        forget_this_machine()
    for name, command in commands.items():
        record(start, name, name, partial(run_command, command, name), command=command, cut=CUT_AFTER[name])
    for name, flags in FORKS.items():
        command = f"{commands[name].split()[0]} --fork {name} {flags}"
        record(start, f"fork-of-{name}", "fork", partial(run_command, command, "fork"), command=command)
    for name, fit in FITS.items():
        record(start, name, name, partial(fit, name), cut=CUT_AFTER[name])
        record(start, f"fork-of-{name}", "fork", partial(fork_fit, name))
    with contextlib.chdir(target / "results"):
        forget_this_machine()


if __name__ == "__main__":
    store(Path(sys.argv[1]).resolve())
