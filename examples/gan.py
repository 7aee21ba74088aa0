"""A GAN. The optimizers of a dict take turns, so the generator trains against the updated discriminator."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from stoker import Trainer, seed_everything

NOISE = 16


class GANTrainer(Trainer):
    def train_step(self, real, _):
        gan = self.module
        fake = gan.generator(torch.randn(len(real), NOISE))
        if self.optimizer_name == "d":
            loss = F.softplus(-gan.discriminator(real)).mean() + F.softplus(gan.discriminator(fake.detach())).mean()
        else:
            loss = F.softplus(-gan.discriminator(fake)).mean()
        return fake, loss, {}


def build():
    seed_everything(0)
    generator = nn.Sequential(nn.Linear(NOISE, 32), nn.Tanh(), nn.Linear(32, 2))
    discriminator = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
    gan = nn.ModuleDict({"generator": generator, "discriminator": discriminator})
    return gan, TensorDataset(torch.randn(64, 2) + 3)


def train(callbacks=None):
    gan, data = build()
    optimizers = {
        "d": torch.optim.Adam(gan.discriminator.parameters(), lr=0.01),
        "g": torch.optim.Adam(gan.generator.parameters(), lr=0.01),
    }
    trainer = GANTrainer(gan)
    trainer.compile(optimizer=optimizers, grad_accumulation_steps=4)
    trainer.fit(DataLoader(data, 4, shuffle=True), epochs=3, callbacks=callbacks, run_dir="runs/gan")
    return trainer


if __name__ == "__main__":
    train()
