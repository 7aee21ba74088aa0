"""Train GPT-2 blocks on images twice, with true and with random labels, and compare how each block learned.

    python examples/random_labels.py cifar10_subset.tar

Further flags go to `stoker classify`. Draw the runs with: stoker report runs/labels/true runs/labels/random

On 5,000 images of CIFAR-10, with one seed, true labels reached 38% validation accuracy and random ones 11.5%, about
chance. These figures go from the first block to the last. Early and late are the first and third quarter of 20 epochs.

                                              True labels               Random labels
    Gradient norm, early                      0.22  0.13  0.11  0.10    0.029  0.026  0.025  0.026
    Gradient norm, late                       0.73  0.42  0.31  0.23    0.16   0.07   0.06   0.05
    Cosine with the gradient before, early    0.27  0.27  0.24  0.18    0.04   0.04   0.04   0.05
    Cosine, late                              0.12  0.10  0.12  0.09    0.04  -0.05  -0.06   0.00

With true labels, successive batches agree on a direction. With random ones the gradients are smaller and hardly agree.
The update ratio does not tell the two apart, since AdamW makes steps of about one size.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

# Without crops, flips and smoothing, random labels can be learned by heart.
RECIPE = (
    "--model gpt2 --n-layer 4 --n-embd 64 --patch-size 8 --epochs 20 --optimizer adamw --lr 2e-3 "
    "--no-crop --no-flip --smoothing 0 --gradient-stats-steps 10"
)
FIGURES = {"gradient norm": "grad_norm_block_", "cosine": "grad_cos_sim_block_", "update ratio": "update_ratio_block_"}


def train(data, run, share, flags):
    """Returns the logged rows."""
    command = ["classify", data, "--output-dir", str(run), "--random-labels", str(share), *RECIPE.split(), *flags]
    subprocess.run([sys.executable, "-m", "stoker", *command], check=True)
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def describe(name, rows):
    """Prints each figure's mean per block, over the first and the third quarter of the run."""
    last = rows[-1]
    print(f"{name} labels: training accuracy {last['train/acc1']:.0f}%, validation {last['eval/acc1']:.1f}%")
    for title, prefix in FIGURES.items():
        for label, start in (("early", 0), ("late", last["step"] / 2)):
            part = [row for row in rows if start < row["step"] <= start + last["step"] / 4]
            tags = dict.fromkeys(tag for row in part for tag in row if tag.startswith(prefix))
            means = [fmean(row[tag] for row in part if row.get(tag) is not None) for tag in tags]
            print(f"  {title:<14}{label:<6}" + "".join(f"{mean:9.4f}" for mean in means))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="class folders, an archive of them, or a CSV")
    parser.add_argument("--output-dir", type=Path, default=Path("runs/labels"))
    arguments, flags = parser.parse_known_args()
    for name, share in (("true", 0), ("random", 1)):
        describe(name, train(arguments.data, arguments.output_dir / name, share, flags))
