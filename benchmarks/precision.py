"""The validation loss of `stoker finetune` in int8 and in the processor's best float type, over seeds and data sets.

    python benchmarks/precision.py FOLDER

FOLDER holds wikisql_train.jsonl, instructions_with_preferences.json and banking77_train.csv. A seed gives both
precisions the same initial adapter and the same order of rows. The loss is that of the saved adapter in fp32.
"""

import argparse
import csv
import json
import random
import tempfile
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from statistics import mean

import torch
from common import machine

import stoker
from stoker.runtime.device import choose_precision


def wikisql(folder):
    return [json.loads(line) for line in (folder / "wikisql_train.jsonl").read_text(encoding="utf-8").splitlines()]


def instructions(folder):
    rows = json.loads((folder / "instructions_with_preferences.json").read_text(encoding="utf-8"))
    return [{name: row[name] for name in ("instruction", "input", "output")} for row in rows]


def banking77(folder):
    with (folder / "banking77_train.csv").open(encoding="utf-8", newline="") as file:
        return [{"prompt": row["text"], "completion": row["category"]} for row in csv.DictReader(file)]


DATA = {"wikisql": wikisql, "instructions": instructions, "banking77": banking77}


def final_loss(rows, precision, seed, arguments):
    held_out = arguments.val_rows
    options = {"max_steps": arguments.steps, "global_batch_size": arguments.rows, "max_scored": 0, "eval_steps": 0}
    with tempfile.TemporaryDirectory() as run, redirect_stderr(StringIO()):
        result = stoker.finetune(
            rows[held_out:], val_data=rows[:held_out], output_dir=run, precision=precision, seed=seed, **options
        )
    return result.scores["loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=DATA, default=list(DATA))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--rows", type=int, default=8, help="In one update.")
    parser.add_argument("--val-rows", type=int, default=64)
    arguments = parser.parse_args()

    print(f"{machine()}\n\n| Rows | Precision | Loss by seed | Mean |\n|---|---|---|---|")
    for name in arguments.sets:
        rows = DATA[name](arguments.data)
        rows = random.Random(0).sample(rows, arguments.val_rows + arguments.steps * arguments.rows)
        for precision in (choose_precision("auto", torch.device("cpu")), "int8"):
            losses = [final_loss(rows, precision, seed, arguments) for seed in arguments.seeds]
            print(
                f"| {name} | {precision} | {', '.join(f'{x:.4f}' for x in losses)} | {mean(losses):.4f} |", flush=True
            )


if __name__ == "__main__":
    main()
