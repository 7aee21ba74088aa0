"""Losses built at random from means, sums, roots, ratios and pairwise terms, and a plain loop to hold them to."""

import random
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from stoker import Trainer

ROWS = 12
MEANS = {
    "mean": lambda out, y: (out - y).square().mean(),
    "mean of rows": lambda out, y: (out - y).abs().sum(1).mean(),
    "masked mean": lambda out, y: ((out - y).square() * (y > 0)).sum() / (y > 0).sum(),
    "weighted mean": lambda out, y: (out.square() * y.abs()).sum() / y.abs().sum(),
    "sum": lambda out, y: (out - y).square().sum() / 20,
    "distances": lambda out, y: (out[:, None] - y[None]).square().sum(-1).add(1).log().mean(),
    "contrastive": lambda out, y: F.cross_entropy(out @ y.T, torch.arange(len(y))),
    "variance": lambda out, y: out.var(0, correction=0).mean(),
    "largest": lambda out, y: (out - y).square().max(),
}
UNARY = {"root": lambda a: (a + 0.1).sqrt(), "log": torch.log1p, "half": lambda a: a / 2}
BINARY = {"plus": torch.add, "times": torch.mul, "ratio": lambda a, b: a / (b + 0.5)}


def random_loss(chance, depth):
    """A loss, and its formula."""
    if not depth:
        name = chance.choice(list(MEANS))
        return MEANS[name], name
    name = chance.choice([*UNARY, *BINARY, "plus"])
    inner = [random_loss(chance, chance.randrange(depth)) for _ in range(1 if name in UNARY else 2)]
    formula = f"{name}({', '.join(text for _, text in inner)})"
    return lambda out, y: (UNARY | BINARY)[name](*(loss(out, y) for loss, _ in inner)), formula


def problem(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    x, y = torch.randn(2, ROWS, 3), torch.randn(2, ROWS, 2)
    y[..., 0] = y[..., 0].abs()  # Every row has something for the masked mean.
    parts = chance.choice([2, 4, 6])
    cuts = [[0, *sorted(chance.sample(range(1, ROWS), parts - 1)), ROWS] for _ in x]
    batches = [(x[n, a:b], y[n, a:b]) for n, places in enumerate(cuts) for a, b in pairwise(places)]
    return net, *random_loss(chance, chance.randrange(3)), x, y, batches


def in_plain_loop(seed):
    """The weights after two updates on whole batches, the second update's loss, and the loss of all rows then."""
    net, loss, _, x, y, _ = problem(seed)
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    for inputs, labels in zip(x, y, strict=True):
        optimizer.zero_grad()
        (last := loss(net(inputs), labels)).backward()
        optimizer.step()
    return net.state_dict(), last.item(), loss(net(x.flatten(0, 1)), y.flatten(0, 1)).item()


def in_trainer(seed, ranks=1, backend="auto"):
    """The same from uneven micro-batches."""
    net, loss, _, _, _, batches = problem(seed)
    trainer = Trainer(net)
    accumulation = len(batches) // 2 // ranks
    trainer.compile(
        loss, torch.optim.SGD(net.parameters(), 0.05), grad_accumulation_steps=accumulation, backend=backend
    )
    trainer.fit(batches, verbose=0)
    return trainer.backend.full_state_dict(), trainer.progress.last_values["loss"], trainer.evaluate(batches)["loss"]


def assert_as_plain_loop(result, seed):
    formula = problem(seed)[2]
    torch.testing.assert_close(result, in_plain_loop(seed), rtol=1e-4, atol=1e-5, msg=lambda text: f"{formula}: {text}")
