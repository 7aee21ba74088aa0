"""Segmentation with unlabelled pixels. The loss and the accuracy count the labelled ones, with no argument."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from stoker import Trainer, seed_everything

UNLABELLED = 255


def build():
    seed_everything(0)
    images = torch.randn(64, 3, 12, 12)
    masks = images.argmax(1)
    masks[torch.rand(64, 12, 12) < torch.rand(64, 1, 1)] = UNLABELLED  # Some images are mostly unlabelled.
    net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1))
    return net, TensorDataset(images, masks)


def train(callbacks=None):
    net, data = build()
    trainer = Trainer(net)
    trainer.compile(
        loss=lambda output, y: F.cross_entropy(output, y, ignore_index=UNLABELLED),
        optimizer=torch.optim.Adam(net.parameters(), lr=0.03),
        metrics=["acc", "f1"],
        grad_accumulation_steps=4,
    )
    trainer.fit(DataLoader(data, 4, shuffle=True), epochs=3, callbacks=callbacks, run_dir="runs/segmentation")
    return trainer


if __name__ == "__main__":
    train()
