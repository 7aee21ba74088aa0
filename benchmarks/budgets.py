"""Checks what a run promises of time and memory, from outside its process.

budgets.py time 30s 2m 8m -- pretrain book.txt     each budget is kept, and beats the one before
budgets.py estimate -- pretrain book.txt           --dry-run is within 25% of the run
budgets.py memory -- pretrain book.txt --max-steps 3 --precision fp32
                                                   under a cap of half its free peak, it ends on the same weights
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from common import machine

from stoker.runtime.clock import seconds_in

SCORES = {"bits_per_byte": 1, "acc1": -1, "loss": 1}
"""The first of these that a run has is compared, times this sign."""
BYTES = {"MB": 1e6, "GB": 1e9}


class Measured(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def run(command: list[str], folder: Path, *flags: str) -> Measured:
    start = time.perf_counter()
    arguments = [sys.executable, "-m", "stoker", *command, "--output-dir", str(folder), *flags]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output)
    return Measured(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output)


def check_time(command: list[str], scratch: Path, budgets: list[str]) -> bool:
    scores = []
    kept = []
    for budget in budgets:
        measured = run(command, scratch / budget, "--time-budget", budget)
        summary = json.loads((scratch / budget / "summary.json").read_text())
        changes = json.loads((scratch / budget / "config.json").read_text())["plan_changes"]
        name = next(name for name in SCORES if name in summary["best_evaluation"])
        scores.append(SCORES[name] * summary["best_evaluation"][name])
        share = measured.seconds / seconds_in(budget)
        would_overfit = "ends before its time" in measured.output
        kept.append(share <= 1.03 and (share >= 0.85 or would_overfit))
        print(
            f"{budget}: {measured.seconds:.1f} s ({share:.0%}{', more would overfit' if would_overfit else ''}), "
            f"{summary['parameters']:,} parameters, {summary['step']:,} updates, {len(changes) - 1} changes of plan, "
            f"{name} {abs(scores[-1]):.4f}",
            flush=True,
        )
    return all(kept) and all(later < earlier for earlier, later in pairwise(scores))


def check_estimate(command: list[str], scratch: Path) -> bool:
    said = run(command, scratch / "run", "--dry-run").output
    seconds = seconds_in(re.search(r"Estimated time: +(.*)", said)[1])
    number, unit = re.search(r"Estimated memory: +([\d.]+) (\w+)", said).groups()
    real = run(command, scratch / "run")
    errors = (seconds / real.seconds - 1, float(number) * BYTES[unit] / real.peak_bytes - 1)
    print(f"Time: {seconds:.0f} s expected, {real.seconds:.0f} s taken ({errors[0]:+.0%})")
    print(f"Memory: {number} {unit} expected, {real.peak_bytes / 1e9:.2f} GB taken ({errors[1]:+.0%})")
    return max(map(abs, errors)) <= 0.25


def check_memory(command: list[str], scratch: Path) -> bool:
    free = run(command, scratch / "free")
    cap = round(free.peak_bytes / 2e9, 2)
    capped = run(command, scratch / "capped", "--max-memory-gb", str(cap))
    from safetensors.numpy import load_file  # Late, since a child's peak starts from its parent's size.

    weights, others = (load_file(next((scratch / name / "final").glob("*.safetensors"))) for name in ("free", "capped"))
    squares = [(((weights[name] - others[name]) ** 2).sum(), (weights[name] ** 2).sum()) for name in weights]
    distance = (sum(pair[0] for pair in squares) / sum(pair[1] for pair in squares)) ** 0.5
    print(f"Free: {free.peak_bytes / 1e9:.2f} GB. Under a cap of {cap} GB: {capped.peak_bytes / 1e9:.2f} GB.")
    print(*re.findall(r"To stay within.*", capped.output), f"The weights differ by {distance:.1e} of their norm.")
    return capped.peak_bytes <= cap * 1e9 and distance < 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["time", "estimate", "memory"])
    parser.add_argument("budgets", nargs="*")
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:cut])
    command = sys.argv[cut + 1 :]
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        if options.check == "time":
            holds = check_time(command, Path(scratch), options.budgets)
        else:
            holds = (check_estimate if options.check == "estimate" else check_memory)(command, Path(scratch))
    print("It holds." if holds else "It does NOT hold.")
    sys.exit(not holds)


if __name__ == "__main__":
    main()
