"""A variational autoencoder. Its loss is a sum, so the micro-batches add up rather than average."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from stoker import Trainer, seed_everything


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(20, 2 * 16)
        self.decoder = nn.Linear(16, 20)

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        code = mean + (log_variance / 2).exp() * torch.randn(mean.shape)
        return self.decoder(code), mean, log_variance


def negative_elbo(output, x):
    logits, mean, log_variance = output
    reconstruction = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
    divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
    return {"loss": reconstruction + divergence, "kl": divergence}


def build():
    seed_everything(0)
    pixels = (torch.rand(64, 20) < torch.rand(20)).float()
    return VAE(), TensorDataset(pixels, pixels)


def train(callbacks=None):
    net, data = build()
    trainer = Trainer(net)
    trainer.compile(negative_elbo, torch.optim.SGD(net.parameters(), lr=0.01), grad_accumulation_steps=4)
    trainer.fit(DataLoader(data, 4, shuffle=True), epochs=3, callbacks=callbacks, run_dir="runs/vae")
    return trainer


if __name__ == "__main__":
    train()
