"""`stoker classify` with its defaults beside a plain PyTorch loop: accuracy and time, each as a whole process.

    python benchmarks/convnet.py cifar10_subset.tar

The tar holds train/CLASS/ and val/CLASS/ folders of 32 x 32 images. The plain loop trains seven layers for 15 epochs
with flips and shifts, channels last, in bf16 where the processor has it.
"""

import argparse
import json
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from common import machine


def read_split(path, split):
    import numpy as np
    import torch
    from PIL import Image

    with tarfile.open(path) as archive:
        members = [member for member in archive if member.isfile() and member.name.startswith(split)]
        images = np.stack([Image.open(archive.extractfile(member)).convert("RGB") for member in members])
    labels = np.unique([member.name.split("/")[1] for member in members], return_inverse=True)[1]
    return (torch.from_numpy(images).permute(0, 3, 1, 2) / 255 - 0.47) / 0.25, torch.from_numpy(labels)


def plain_loop(path, epochs, seed):
    """Train as a tutorial would, and return the validation accuracy in percent."""
    import torch
    from torch import nn
    from torch.nn import functional as F

    def layer(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    torch.manual_seed(seed)
    (x, y), (val_x, val_y) = read_split(path, "train"), read_split(path, "val")
    model = nn.Sequential(
        *(layer(3, 32), layer(32, 32), nn.MaxPool2d(2)),
        *(layer(32, 64), layer(64, 64), nn.MaxPool2d(2)),
        *(layer(64, 128), layer(128, 128), nn.AdaptiveMaxPool2d(1)),
        *(nn.Flatten(), nn.Linear(128, int(y.max()) + 1)),
    ).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=epochs * -(-len(x) // 64))
    bf16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    padded = F.pad(x, (2, 2, 2, 2), mode="reflect")
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(64):
            top, left = torch.randint(5, (2,)).tolist()
            images = padded[batch, :, top : top + 32, left : left + 32]
            images = torch.where(torch.rand(len(batch), 1, 1, 1) < 0.5, images.flip(3), images)
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                loss = F.cross_entropy(model(images.contiguous(memory_format=torch.channels_last)), y[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.no_grad():
        predicted = torch.cat([model(images).argmax(1) for images in val_x.split(250)])
    return 100 * (predicted == val_y).float().mean().item()


def timed(*command):
    start = time.perf_counter()
    output = subprocess.run([sys.executable, *map(str, command)], check=True, stdout=subprocess.PIPE, text=True).stdout
    return output, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, help="for both sides, to try the script out")
    parser.add_argument("--plain-only", action="store_true", help="run the plain loop alone and print its accuracy")
    arguments = parser.parse_args()
    if arguments.plain_only:
        print(plain_loop(arguments.data, arguments.epochs or 15, arguments.seed))
        return

    shared = [arguments.data, "--seed", arguments.seed, *(["--epochs", arguments.epochs] if arguments.epochs else [])]
    plain_accuracy, plain_seconds = timed(__file__, *shared, "--plain-only")
    with tempfile.TemporaryDirectory() as run:
        _, seconds = timed("-m", "stoker", "classify", *shared, "--output-dir", run, "--device", "cpu")
        rows = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    accuracy = [row["eval/acc1"] for row in rows if "eval/acc1" in row][-1]  # The last, as for the plain loop.
    print(machine())
    print(f"plain loop       {float(plain_accuracy):5.1f}%  {plain_seconds:6.1f} s")
    print(
        f"stoker classify  {accuracy:5.1f}%  {seconds:6.1f} s  ({seconds / plain_seconds:.2f} of the plain loop's time)"
    )


if __name__ == "__main__":
    main()
