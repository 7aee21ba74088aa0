"""What each architecture costs in loss: the same recipe, data and seeds, with only --architecture changed.

    python benchmarks/architectures.py english_novels.txt --seeds 3 -- --preset nano

Flags after `--` go to `stoker pretrain`.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from stoker.cli.main import main as stoker


def summary_of(text, architecture, seed, flags):
    with tempfile.TemporaryDirectory() as scratch:
        command = ["pretrain", text, *flags, "--architecture", architecture, "--seed", str(seed)]
        if status := stoker([*command, "--output-dir", scratch]):
            sys.exit(status)
        return json.loads(Path(scratch, "summary.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--architectures", nargs="+", default=["modern", "llama"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_intermixed_args()

    for architecture in options.architectures:
        summaries = [summary_of(options.text, architecture, seed, options.flags) for seed in range(options.seeds)]
        losses = [summary["last_evaluation"]["loss"] for summary in summaries]
        print(
            f"{architecture:<7} {summaries[0]['parameters']:>11,} weights   loss {statistics.mean(losses):.3f} "
            f"({min(losses):.3f} to {max(losses):.3f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
