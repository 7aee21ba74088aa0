"""Models small enough to work out by hand."""

import json

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.module_tracker import ModuleTracker

from stoker import Callback, Trainer


class Toy(nn.Module):
    """One weight, 0 at first. Its loss is the mean of w * x, so SGD at rate 1 gives w = -mean(x)."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.w * x


def mean_output(output, _):
    return output.mean()


def toy_batches(*groups):
    return [(torch.tensor(values, dtype=torch.float32), torch.zeros(len(values))) for values in groups]


def toy_trainer(kind=Trainer, scheduler=None, loss=mean_output, **options):
    toy = Toy()
    optimizer = torch.optim.SGD(toy.parameters(), lr=1)
    trainer = kind(toy)
    trainer.compile(loss, optimizer, scheduler and scheduler(optimizer), **options)
    return trainer


def weight_of(trainer):
    return trainer.unwrap_model().w.item()


class Recorder(Callback):
    def __init__(self):
        self.updates, self.micro_batches = [], []

    def on_train_step_end(self):
        self.micro_batches.append(self.trainer.train_X)

    def on_batch_end(self, global_step, local_step, logs):
        self.updates.append(dict(logs))


class Crash(BaseException):
    """As a kill, it gives the run no chance to save."""


class CrashAt(Callback):
    """Fails as the update after `step` begins."""

    def __init__(self, step):
        self.step = step

    def on_batch_begin(self, global_step, local_step, logs):
        if global_step == self.step:
            raise Crash


def counting_reruns(function, *arguments, **keywords):
    """What `function` returns, and how many layers it ran forward within a backward pass, as recomputing does."""
    tracker = ModuleTracker()
    in_backward = []
    with register_module_forward_pre_hook(lambda *_: in_backward.append(tracker.is_bw)):
        result = function(*arguments, **keywords)
    return result, sum(in_backward)


def rows_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_identical(weights, others):
    assert weights.keys() == others.keys()
    assert [name for name in weights if not torch.equal(weights[name], others[name])] == []
