"""A student learns from a teacher. The teacher stays in eval mode, and its frozen weights are stored once."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from stoker import Trainer, seed_everything

TEMPERATURE = 2.0


class Pair(nn.Module):
    def __init__(self, student, teacher):
        super().__init__()
        self.student = student
        self.teacher = teacher.eval().requires_grad_(False)

    def forward(self, x):
        return self.student(x), self.teacher(x)


def distillation_loss(output, y):
    student, teacher = (F.log_softmax(logits / TEMPERATURE, dim=1) for logits in output)
    soft = F.kl_div(student, teacher, reduction="batchmean", log_target=True) * TEMPERATURE**2
    hard = F.cross_entropy(output[0], y)
    return {"loss": soft + hard, "soft": soft, "hard": hard}


def build():
    seed_everything(0)
    teacher = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 3))
    pair = Pair(nn.Linear(8, 3), teacher)
    x = torch.randn(64, 8)
    return pair, TensorDataset(x, teacher(x).argmax(1))


def train(callbacks=None):
    pair, data = build()
    trainer = Trainer(pair)
    trainer.compile(distillation_loss, torch.optim.Adam(pair.student.parameters(), lr=0.03), grad_accumulation_steps=4)
    trainer.fit(DataLoader(data, 4, shuffle=True), epochs=3, callbacks=callbacks, run_dir="runs/distillation")
    return trainer


if __name__ == "__main__":
    train()
