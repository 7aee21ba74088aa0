"""`stoker pretrain` with no flags beside a plain PyTorch loop: bits per byte against time.

    python benchmarks/pretraining.py book.txt --plot quality.svg

Both are whole processes with empty caches, and hold out the last twentieth of the text. The plain loop is the race's.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

from common import machine
from race import logged, run_baseline, timed
from race_plot import Curve, draw

TITLE = "Bits per byte on held-out text (dots: the finished run; the plain loop's line: training)"


def run_stoker(text, run):
    lap = timed("-m", "stoker", "pretrain", text, "--output-dir", run)
    score = json.loads((run / "summary.json").read_text())["best_evaluation"]["bits_per_byte"]
    return Curve("stoker, no flags", logged(run, lap, "eval/bits_per_byte"), lap.seconds, score)


def run_plain_loop(text, scratch):
    content = text.read_text(encoding="utf-8")
    cut = len(content) * 19 // 20
    train, val = scratch / "train.txt", scratch / "val.txt"
    train.write_text(content[:cut], encoding="utf-8")
    val.write_text(content[cut:], encoding="utf-8")
    curve = run_baseline(train, val)
    to_bits = (len(content) - cut) / val.stat().st_size / math.log(2)
    return Curve(curve.name, [(at, loss * to_bits) for at, loss in curve.points], curve.seconds, curve.loss * to_bits)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="3 to 6 MB")
    parser.add_argument("--plot", type=Path, help="Draw quality against time in this SVG file.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        curves = [run_stoker(options.text, Path(scratch, "run")), run_plain_loop(options.text, Path(scratch))]
    print(f"{machine()}\n{options.text.name}\n\n| Trainer | Bits per byte | Seconds |\n|---|---|---|")
    for curve in curves:
        print(f"| {curve.name} | {curve.loss:.4f} | {curve.seconds:.0f} |")
    if options.plot:
        options.plot.parent.mkdir(parents=True, exist_ok=True)
        options.plot.write_text(draw(curves, TITLE), encoding="utf-8")


if __name__ == "__main__":
    main()
