"""Time to equal loss: `stoker pretrain --preset nano` against a plain PyTorch loop, as whole processes.

Both train from scratch on the first 90% of a text, with empty caches. Stock transformers then scores the model that
stoker wrote on the last 10%, in windows of 64 characters, as the baseline scores its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch
from common import machine, spread
from race_plot import Curve, draw
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT = 64
TITLE = "Loss per character: training (lines) and final validation (dots)"
CACHES = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


@dataclass
class Lap:
    """A finished process, with the clock time at which it began."""

    began: float
    seconds: float
    out: str
    err: str


def timed(*arguments: object) -> Lap:
    """Run Python with empty caches, so that any compiling and tokenizing is paid for."""
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, *map(str, arguments)], os.environ | dict.fromkeys(CACHES, cache)
        began, start = time.time(), time.perf_counter()
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        seconds = time.perf_counter() - start
    if result.returncode:
        sys.exit(f"{result.stderr[-2000:]}\nexit status {result.returncode}")
    return Lap(began, seconds, result.stdout, result.stderr)


@torch.no_grad()
def score(folder: Path, text: str) -> float:
    """Mean loss per character of a model folder on a text."""
    ids = AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False)["input_ids"]
    if len(ids) != len(text):
        sys.exit(f"The race is per character, but {len(text)} characters gave {len(ids)} tokens.")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    windows, total = torch.tensor(ids).unfold(0, CONTEXT + 1, CONTEXT), 0.0
    for part in windows.split(64):
        logits = model(part[:, :-1]).logits.flatten(0, 1)
        total += torch.nn.functional.cross_entropy(logits, part[:, 1:].flatten(), reduction="sum").item()
    return total / (len(windows) * CONTEXT)


def logged(run: Path, lap: Lap, name: str) -> list[tuple[float, float]]:
    """Seconds since the process began, and a value then, from the run's TensorBoard log."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    [folder] = {file.parent for file in (run / "logs").rglob("events.out.*")}
    events = EventAccumulator(str(folder)).Reload().Scalars(name)
    return [(event.wall_time - lap.began, event.value) for event in events]


def run_baseline(train: Path, val: Path) -> Curve:
    lap = timed(Path(__file__).with_name("race_baseline.py"), train, val)
    rows = [line.split()[1:] for line in lap.err.splitlines() if line.startswith("curve ")]
    points = [(float(clock) - lap.began, float(loss)) for clock, loss in rows]
    return Curve("plain loop", points, lap.seconds, float(lap.out))


def run_stoker(preset: str, seed: int, train: Path, val: Path, precision: str) -> Curve:
    run = train.with_name(f"{preset}-{seed}")
    flags = ["--preset", preset, "--train-file", train, "--val-file", val, "--output-dir", run, "--seed", seed]
    lap = timed("-m", "stoker", "pretrain", *flags, "--precision", precision)
    loss = score(run / "final", val.read_text(encoding="utf-8"))
    return Curve(f"stoker {preset}", logged(run, lap, "train/loss"), lap.seconds, loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="about a megabyte of prose, such as tiny Shakespeare")
    parser.add_argument("--characters", type=int, help="use only this many from the start of the text")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--also", nargs="*", default=[], metavar="PRESET", help="presets to run once each besides")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--at-least", type=float, default=0, help="exit 1 unless nano is this many times sooner")
    parser.add_argument("--plot", type=Path, help="write loss against time to this SVG file")
    options = parser.parse_args()

    text = options.text.read_text(encoding="utf-8")[: options.characters]
    cut = len(text) * 9 // 10
    with tempfile.TemporaryDirectory() as scratch:
        train, val = Path(scratch, "train.txt"), Path(scratch, "val.txt")
        train.write_text(text[:cut], encoding="utf-8")
        val.write_text(text[cut:], encoding="utf-8")
        nanos = [run_stoker("nano", seed, train, val, options.precision) for seed in range(options.seeds)]
        others = [run_stoker(preset, 0, train, val, options.precision) for preset in options.also]
        baseline = run_baseline(train, val)

    seconds, losses = [curve.seconds for curve in nanos], [curve.loss for curve in nanos]
    ratio, reached = baseline.seconds / median(seconds), median(losses) <= baseline.loss
    print(machine())
    print(f"stoker nano: loss {spread(losses, 4)} in {spread(seconds)} s")
    for curve in (*others, baseline):
        print(f"{curve.name}: loss {curve.loss:.4f} in {curve.seconds:.1f} s")
    print(f"nano is {ratio:.1f} times sooner" if reached else "nano did not reach the baseline's loss")
    curves = [sorted(nanos, key=lambda curve: curve.seconds)[len(nanos) // 2], *others, baseline]
    if options.plot:
        options.plot.parent.mkdir(parents=True, exist_ok=True)
        options.plot.write_text(draw(curves, TITLE), encoding="utf-8")
    sys.exit(0 if reached and ratio >= options.at_least else 1)


if __name__ == "__main__":
    main()
