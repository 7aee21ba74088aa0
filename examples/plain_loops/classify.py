"""What `stoker classify --from-scratch` does, as a plain loop to read: a small convnet on a folder for each class.

python examples/plain_loops/classify.py photos
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

SIZE = 32
BATCH_SIZE = 32


def stage(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.GELU())


def train(folder, steps=200):
    torch.manual_seed(0)
    files = sorted(Path(folder).glob("*/*"))
    classes = sorted({file.parent.name for file in files})
    pixels = np.stack([Image.open(file).convert("RGB").resize((SIZE, SIZE)) for file in files])
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1
    labels = torch.tensor([classes.index(file.parent.name) for file in files])
    head = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, len(classes)))
    model = nn.Sequential(stage(3, 32), stage(32, 64), head)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=steps)

    losses = []
    for _ in range(steps):
        batch = torch.randperm(len(images))[:BATCH_SIZE]
        loss = F.cross_entropy(model(images[batch]), labels[batch], label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(f"Last loss: {train(sys.argv[1])[-1]:.3f}")
