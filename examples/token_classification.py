"""Tag each token of padded sentences, with class weights. The outputs may have their classes last."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stoker import Trainer, seed_everything

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 2.0])


def build():
    seed_everything(0)
    words = torch.randint(30, (64, 10))
    tags = (words % 6 - 3).clamp(min=0)
    tags[torch.arange(10) >= torch.randint(1, 11, (64, 1))] = -100  # Padding.
    return nn.Sequential(nn.Embedding(30, 16), nn.Tanh(), nn.Linear(16, 3)), TensorDataset(words, tags)


def train(callbacks=None):
    net, data = build()
    trainer = Trainer(net)
    trainer.compile(
        loss=nn.CrossEntropyLoss(weight=CLASS_WEIGHTS),
        optimizer=torch.optim.Adam(net.parameters(), lr=0.03),
        metrics=["f1"],
        grad_accumulation_steps=4,
    )
    trainer.fit(DataLoader(data, 4, shuffle=True), epochs=3, callbacks=callbacks, run_dir="runs/tagger")
    return trainer


if __name__ == "__main__":
    train()
