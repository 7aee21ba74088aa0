"""A tiny classifier, and callbacks that script what happens to it."""

import pytest
import torch
from torch import nn

from stoker import Callback, Trainer


def batches(count=4, size=5):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, size, 4, generator=generator)
    return [(X, X[:, :3].argmax(1)) for X in inputs]


def small_trainer(scheduler=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 3))
    optimizer, trainer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), Trainer(model)
    trainer.compile(nn.CrossEntropyLoss(), optimizer, scheduler and scheduler(optimizer), **options)
    return trainer


def weights(trainer):
    return {name: value.clone() for name, value in trainer.unwrap_model().state_dict().items()}


class Scores(Callback):
    """Logs the given scores, one per epoch, and notes the weights that go with each."""

    def __init__(self, *scores, name="score"):
        self.scores, self.name, self.weights = scores, name, []

    def on_epoch_end(self, global_step, epoch, logs):
        self.weights.append(weights(self.trainer))
        if self.scores[epoch] is not None:
            logs[self.name] = self.scores[epoch]


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, step, logs):
        if step == self.step:
            raise ZeroDivisionError


def fit_with_a_crash(callbacks, run_dir, crash_at, save_steps=3, scheduler=None, **options):
    """Fit until a crash, then again in new objects from the last checkpoint. Returns the trainer and its History."""
    options |= {"run_dir": run_dir, "save_steps": save_steps, "verbose": 0}
    with pytest.raises(ZeroDivisionError):
        small_trainer(scheduler).fit(batches(), callbacks=[*callbacks(), Crash(crash_at)], **options)
    trainer = small_trainer(scheduler)
    return trainer, trainer.fit(batches(), callbacks=callbacks(), **options)
