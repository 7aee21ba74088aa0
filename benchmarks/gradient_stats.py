"""What GradientStats costs at every tenth step, on a GPT and on a convolutional network.

Plain and measured runs alternate. The time inside the callback's hooks is given too, since a cost of under a
percent is smaller than the noise between two runs.
"""

import argparse
import time
from itertools import pairwise

import torch
from common import machine, spread
from torch import nn

from stoker import GradientStats, Trainer
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.model import GPT
from stoker.optim.build import build_optimizer


class TimedStats(GradientStats):
    seconds = 0.0

    def on_before_update(self, logs):
        start = time.perf_counter()
        super().on_before_update(logs)
        self.seconds += time.perf_counter() - start

    def on_batch_end(self, global_step, local_step, logs):
        start = time.perf_counter()
        super().on_batch_end(global_step, local_step, logs)
        self.seconds += time.perf_counter() - start


def gpt():
    config = GPTConfig(architecture="gpt2", vocab_size=65, block_size=64, n_layer=4, n_head=4, n_embd=128)
    tokens = torch.randint(65, (12, 64))
    return GPT(config), None, {"input_ids": tokens, "labels": tokens}


def convolutions():
    widths = (3, 32, 64, 128, 128)
    stages = [
        nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))
        for before, after in pairwise(widths)
    ]
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(512, 10))
    return model, nn.CrossEntropyLoss(), (torch.randn(32, 3, 32, 32), torch.randint(10, (32,)))


def seconds_to_train(build, steps, callbacks):
    torch.manual_seed(0)
    model, loss, batch = build()
    trainer = Trainer(model)
    recipe = {"learning_rate": 1e-4, "weight_decay": 0.01, "betas": (0.9, 0.95), "eps": 1e-8}
    trainer.compile(loss, build_optimizer(model, "adamw", **recipe), clip_grad_norm=1.0)
    start = time.perf_counter()
    trainer.fit([batch] * steps, callbacks=callbacks, verbose=0)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print(machine())
    for build in (gpt, convolutions):
        seconds_to_train(build, 10, [GradientStats(10)])
        extra, in_hooks, plain = [], [], []
        for _ in range(arguments.repeats):
            stats = TimedStats(10)
            plain.append(seconds_to_train(build, arguments.steps, []))
            extra.append(100 * (seconds_to_train(build, arguments.steps, [stats]) / plain[-1] - 1))
            in_hooks.append(100 * stats.seconds / plain[-1])
        print(
            f"{build.__name__}: {spread([1000 * run / arguments.steps for run in plain], 1)} ms per plain step; "
            f"extra time {spread(extra)}%; inside the hooks {spread(in_hooks)}%"
        )


if __name__ == "__main__":
    main()
