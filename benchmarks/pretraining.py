"""`stoker pretrain` beside release 0.1.0, which is taken from git. All runs are whole processes with empty caches.

pretraining.py quality book.txt    0.1.0 with no flags, against no flags and --time-budget with half of its time
pretraining.py speed book.txt      tokens per second in the same shapes, taking turns
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from common import machine, spread
from race import logged, run_baseline, timed
from race_plot import Curve, draw

from stoker.tasks.text.presets import flops_per_token

RELEASE = "8117865"
SHAPES = {
    "0.1.0's default run": "--n-layer 3 --n-head 4 --n-embd 128 --block-size 128 --batch-size 16 --max-steps 80",
    "--preset small": "--preset small --max-steps 14",
}
NATS_PER_BIT = 0.693147


def check_out(scratch: Path) -> Path:
    """The release's sources, to put on PYTHONPATH."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
    return scratch / "src"


def finish(name: str, text: Path, run: Path, *flags: object, sources: Path | None = None) -> Curve:
    lap = timed("-m", "stoker", "pretrain", text, "--output-dir", run, *flags, sources=sources)
    summary = json.loads((run / "summary.json").read_text())
    points = logged(run, lap, "eval/bits_per_byte")
    score = min(value for _, value in points)
    print(f"| {name} | {lap.seconds:.0f} | {score:.4f} | {summary['parameters']:,} | {summary['step']:,} |", flush=True)
    return Curve(name, points, lap.seconds, score)


def plain_loop(text: Path, scratch: Path) -> Curve:
    """The race's baseline, with as much of the text's end held out. Its curve is of the training loss."""
    content = text.read_text(encoding="utf-8")
    cut = len(content) * 19 // 20
    train, val = scratch / "train.txt", scratch / "val.txt"
    train.write_text(content[:cut], encoding="utf-8")
    val.write_text(content[cut:], encoding="utf-8")
    curve = run_baseline(train, val)
    to_bits = (len(content) - cut) / val.stat().st_size / NATS_PER_BIT
    print(f"| Plain loop | {curve.seconds:.0f} | {curve.loss * to_bits:.4f} | | |")
    return Curve(curve.name, [(at, loss * to_bits) for at, loss in curve.points], curve.seconds, curve.loss * to_bits)


def compare_quality(options: argparse.Namespace, release: Path, scratch: Path) -> None:
    text, flags = options.text, ("--precision", options.precision)
    print("| Run | Seconds | Bits per byte | Parameters | Updates |\n|---|---|---|---|---|")
    before = finish("0.1.0, no flags", text, scratch / "before", *flags, sources=release)
    budgets = [f"{share * before.seconds:.0f}s" for share in options.shares]
    curves = [finish(f"--time-budget {at}", text, scratch / at, "--time-budget", at, *flags) for at in budgets]
    curves += [finish("No flags", text, scratch / "now", *flags), before]
    if options.plot:
        curves.insert(-1, plain_loop(text, scratch))
        title = "Bits per byte on held-out text (dots: the finished run; the plain loop's line: training)"
        options.plot.parent.mkdir(parents=True, exist_ok=True)
        options.plot.write_text(draw(curves, title), encoding="utf-8")


def tokens_per_second(tokens: Path, flags: str, sources: Path | None) -> tuple[float, dict]:
    with tempfile.TemporaryDirectory() as run:
        command = ("pretrain", tokens, "--output-dir", run, "--eval-steps", 0, "--logging-steps", 1, *flags.split())
        timed("-m", "stoker", *command, sources=sources)
        rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        rates = [row["train/tokens_per_sec"] for row in rows if "train/tokens_per_sec" in row]
        return median(rates[3:]), json.loads(Path(run, "config.json").read_text())


def compare_speed(options: argparse.Namespace, release: Path, scratch: Path) -> None:
    tokens = scratch / "tokens"
    timed("-m", "stoker", "prepare", options.text, "--vocab-size", 4096, "--output-dir", tokens, sources=release)
    is_bf16 = options.precision == "bf16" or (options.precision == "auto" and "with native bf16" in machine())
    peak = timed(Path(__file__).with_name("gpt2_update.py"), "--child", "peak-bf16" if is_bf16 else "peak-fp32")
    rate = json.loads(peak.out)["rate"]
    print(f"Matrix-product peak: {rate / 1e9:.0f} GFLOP/s\n")
    print("| Shape | 0.1.0, tokens/s | Now | Ratio | Share of peak |\n|---|---|---|---|---|")
    for name, shape in SHAPES.items():
        flags = f"{shape} --precision {options.precision}"
        turns = [[tokens_per_second(tokens, flags, sources) for sources in (release, None)] for _ in range(3)]
        before, now = ([turn[side][0] for turn in turns] for side in (0, 1))
        ratios = [new / old for old, new in zip(before, now, strict=True)]
        share = median(now) * flops_per_token(turns[0][1][1], 4096) / rate
        print(f"| {name} | {median(before):,.0f} | {median(now):,.0f} | {spread(ratios)} | {share:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("text", type=Path, help="3 to 6 MB")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5], help="of 0.1.0's time, to give as budgets")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--plot", type=Path, help="run a plain loop too, and draw quality against time in this SVG")
    options = parser.parse_args()
    print(f"{machine()}\n{options.text.name}\n")
    with tempfile.TemporaryDirectory() as scratch:
        compare = compare_quality if options.measure == "quality" else compare_speed
        compare(options, check_out(Path(scratch)), Path(scratch))


if __name__ == "__main__":
    main()
