"""The size of a report, and the time to write it, for runs of up to a million logged steps.

Every step has the figures that pretraining logs, and every tenth has the gradient statistics of twelve blocks.
One step in the middle is a spike, which must be in the page.
"""

import argparse
import json
import math
import random
import tempfile
import time
from pathlib import Path

from common import machine, spread

from stoker.reporting.history import RunHistory
from stoker.reporting.page import render

SPIKE_LOSS = 23.456


def row_of(step, steps):
    loss = SPIKE_LOSS if step == steps // 2 + 1 else 2.5 + 8 / math.sqrt(step) + random.gauss(0, 0.05)
    row = {"step": step, "epoch": step / steps, "train/lr": 1e-3 * (1 - step / steps), "train/loss": loss}
    row |= {"train/grad_norm": random.lognormvariate(0, 0.2), "train/tokens": step * 8192.0}
    row |= {"train/tokens_per_sec": random.gauss(8e4, 2e3), "time": round(step * 0.1, 3)}
    if step % 10 == 0:
        figures = ("grad_norm", "grad_cos_sim", "update_ratio")
        row |= {f"{figure}_block_{block}": random.random() for figure in figures for block in range(12)}
    return row | ({"eval/loss": loss + 0.1} if step % 1000 == 0 else {})


def write_run(folder, steps):
    (folder / "config.json").write_text(json.dumps({"format_version": 1, "job": "pretrain"}))
    with (folder / "metrics.jsonl").open("w") as file:
        file.writelines(json.dumps(row_of(step, steps)) + "\n" for step in range(1, steps + 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--output", type=Path, help="Keep the last page here.")
    arguments = parser.parse_args()
    random.seed(0)
    print(machine())
    for steps in arguments.steps:
        with tempfile.TemporaryDirectory() as scratch:
            folder, seconds = Path(scratch), []
            write_run(folder, steps)
            output = arguments.output or folder / "report.html"
            for _ in range(arguments.repeats):
                start = time.perf_counter()
                output.write_text(page := render([RunHistory(folder)]), encoding="utf-8")
                seconds.append(time.perf_counter() - start)
            print(
                f"{steps:>9,} steps, {(folder / 'metrics.jsonl').stat().st_size / 1e6:.0f} MB of metrics: "
                f"a page of {output.stat().st_size / 1e6:.2f} MB in {spread(seconds)} s, "
                f"{1e6 * min(seconds) / steps:.1f} us a step; spike kept: {f',{SPIKE_LOSS},' in page}"
            )


if __name__ == "__main__":
    main()
