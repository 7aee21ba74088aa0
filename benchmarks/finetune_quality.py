"""Exact answers of `stoker finetune` on Banking77's test rows.

    python benchmarks/finetune_quality.py FOLDER budget    # All rows for ten minutes, at the default learning rate.
    python benchmarks/finetune_quality.py FOLDER sweep     # 1,500 rows with no flags, and at other rates and lengths.

FOLDER holds banking77_train.csv and banking77_test.csv. With `--keep DIR`, the same command continues a cut-off sweep.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from common import machine

SWEPT_ROWS = 1500


def stoker(*arguments):
    command = [sys.executable, "-m", "stoker", *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        sys.exit(finished.stderr)
    return finished.stdout


def write_sample(source, size, target):
    with source.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    with target.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *random.Random(0).sample(rows, min(size, len(rows)))])
    return target


def train_and_score(rows, flags, test, folder, arguments):
    run = folder / "_".join(["run", *map(str, flags)])
    stoker("finetune", rows, "--output-dir", run, *flags, *(["--model", arguments.model] if arguments.model else []))
    scores = json.loads(stoker("evaluate", run, test, "--precision", "auto", "--json"))
    config, summary = (json.loads((run / name).read_text()) for name in ("config.json", "summary.json"))
    cells = [
        " ".join(map(str, flags)) or "None",
        f"{config['learning_rate']:g}",
        f"{summary['step']:,}",
        f"{summary['seconds']:.0f}",
        f"{scores['exact_match']:.1f}%",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("what", choices=["budget", "sweep"])
    parser.add_argument("--model")
    parser.add_argument("--budget", default="10m")
    parser.add_argument("--rows", type=int, default=SWEPT_ROWS)
    parser.add_argument("--rates", nargs="*", default=["0.0005", "0.001", "0.002", "0.004"])
    parser.add_argument("--epochs", nargs="*", default=["3", "10"])
    parser.add_argument("--test-rows", type=int, default=3080)
    parser.add_argument("--keep", type=Path, help="A folder for the runs; a temporary one if unset.")
    arguments = parser.parse_args()

    print(f"{machine()}\n\n| Flags | Rate | Updates | Seconds | Exact answers |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        train = arguments.data / "banking77_train.csv"
        test = write_sample(arguments.data / "banking77_test.csv", arguments.test_rows, folder / "test.csv")
        if arguments.what == "budget":
            train_and_score(train, ["--time-budget", arguments.budget], test, folder, arguments)
            return
        rows = write_sample(train, arguments.rows, folder / "rows.csv")
        grid = (["--lr", rate, "--epochs", epochs] for rate, epochs in product(arguments.rates, arguments.epochs))
        for flags in ([], *grid):
            train_and_score(rows, flags, test, folder, arguments)


if __name__ == "__main__":
    main()
