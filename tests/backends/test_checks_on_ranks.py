"""The self-check, validation, prediction and optimizers in turns give on two ranks what they give in one process."""

import io
from contextlib import redirect_stderr, suppress
from functools import partial

import pytest
import torch
from random_losses import assert_as_plain_loop, in_trainer
from rank_models import (
    Tagger,
    adamw,
    assert_near,
    backend_for,
    engines,
    error_of,
    rank,
    ranks,
    tagged,
    tagger_on,
    weights_of,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler
from toys import Crash, CrashAt

from stoker import Trainer, WeightAveraging

pytestmark = pytest.mark.slow

ENGINES = engines("ddp", "fsdp", "accelerate", "zero2", "zero3")


def late_targets(output, y):
    """Nothing tells from outside that this is a mean over the labels above 4."""
    mask = y > 4
    return (F.cross_entropy(output, y.clamp(min=0), reduction="none") * mask).sum() / mask.sum()


class WithOwnSteps(Trainer):
    def eval_step(self, X, y):
        output = self.module(X)
        return output, late_targets(output, y), {}

    def train_step(self, X, y):
        return self.eval_step(X, y)


def fit_and_score(backend, kind, batch_size):
    torch.manual_seed(0)
    net = Tagger()
    trainer = kind(net)
    loss = late_targets if kind is Trainer else None
    options = {"grad_accumulation_steps": 8 // batch_size // ranks(), "backend": backend_for(backend), "bar": None}
    trainer.compile(loss, adamw(net), **options)
    sets = {"all": DataLoader(tagged(), batch_size), "few": DataLoader(tagged(5), batch_size)}
    with redirect_stderr(io.StringIO()) as printed:
        history = trainer.fit(DataLoader(tagged(), batch_size), validation_data=sets, eval_steps=2).history
    scores = {name: values[0] for name, values in history.items()}
    return weights_of(trainer), scores, trainer.predict(DataLoader(tagged(), 5, shuffle=True)), printed.getvalue()


@pytest.mark.parametrize("kind", [Trainer, WithOwnSteps])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_loss_that_must_be_measured_gives_the_numbers_of_one_large_batch(pair, engine, kind):
    weights, scores, outputs, _ = fit_and_score("auto", kind, 8)
    results = pair(fit_and_score, engine, kind, 2)
    assert_near(results[0][0], weights)
    for _, own_scores, own_outputs, printed in results:
        assert own_scores == pytest.approx(scores, rel=1e-4)
        assert_near(own_outputs, outputs, 1e-3)
        assert "mean over its batches" not in printed


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 60), marks=pytest.mark.sweep)], ids=["few", "many"])
def test_a_random_loss_equals_a_plain_loop_for_uneven_splits(pair, seeds):
    for seed in seeds:
        for result in pair(in_trainer, seed, 2):
            assert_as_plain_loop(result, seed)


def in_trainer_on(engine, seed):
    return in_trainer(seed, 2, backend_for(engine))


@pytest.mark.parametrize("engine", engines("zero2", "zero3"))
def test_random_losses_under_deepspeed(pair, engine):
    for seed in range(5):
        assert_as_plain_loop(pair(in_trainer_on, engine, seed)[0], seed)


class Contrast(nn.Module):
    """A loss over all pairs of rows, with a weight of its own."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, y):
        rows = F.normalize(output.flatten(1))
        return (
            F.cross_entropy(self.scale * rows @ rows.flip(1).T, torch.arange(len(y))) + late_targets(output, y).log1p()
        )


def fit_in_two_passes(backend, batch_size, run_dir=None, crash_at=None, **options):
    """The last update has a batch for only one of two ranks."""
    torch.manual_seed(0)
    net, loss = Tagger(), Contrast()
    trainer = Trainer(net)
    weights = [*(weight for weight in net.parameters() if weight.requires_grad), loss.scale]
    accumulation = 8 // batch_size // ranks()
    optimizer = torch.optim.SGD(weights, 0.05)
    trainer.compile(loss, optimizer, grad_accumulation_steps=accumulation, backend=backend_for(backend), **options)
    loader = DataLoader(tagged(18), batch_size)
    with suppress(Crash):
        saving = {"run_dir": run_dir, "save_steps": run_dir and 1}
        history = trainer.fit(loader, callbacks=CrashAt(crash_at), validation_data=loader, verbose=0, **saving).history
        return weights_of(trainer), loss.scale.item(), history["val_loss"]


@pytest.mark.parametrize("engine", engines("ddp", "fsdp", "accelerate", quick=("ddp", "fsdp")))
def test_two_passes_over_all_ranks_equal_one_large_batch_also_after_a_resume(pair, engine, tmp_path):
    weights, *numbers = fit_in_two_passes("auto", 8)
    options = {"count": "whole_batch", "self_check": False} if engine == "ddp" else {}
    pair(fit_in_two_passes, engine, 2, tmp_path, crash_at=1, **options)
    results = pair(fit_in_two_passes, engine, 2, tmp_path, **options)
    assert_near(results[0][0], weights)
    for _, *own in results:
        torch.testing.assert_close(own, numbers, rtol=1e-4, atol=0)


def fit_changing_loss(backend, batch_size, term):
    torch.manual_seed(0)
    net = nn.Linear(3, 2)
    X, y = torch.randn(32, 3), torch.randn(32, 2)
    trainer = Trainer(net)

    def loss(output, y):
        if term == "penalty":
            return F.mse_loss(output, y).sqrt() + net.weight.square().sum()
        return F.mse_loss(output, y) + (output.std() if trainer.global_step > 1 else 0)

    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    trainer.compile(loss, optimizer, grad_accumulation_steps=8 // batch_size // ranks(), backend=backend_for(backend))
    trainer.fit(list(zip(X.split(batch_size), y.split(batch_size), strict=True)), verbose=0)
    return weights_of(trainer)


@pytest.mark.parametrize("term", ["penalty", "late"])
def test_a_loss_that_reads_the_models_weights_or_gains_a_term(pair, term):
    assert_near(pair(fit_changing_loss, "ddp", 2, term)[0], fit_changing_loss("auto", 8, term))


def see_all_rows(backend):
    trainer = tagger_on(backend, metrics=["f1", "balanced_acc", "perplexity"])
    seen = []
    scores = trainer.evaluate(DataLoader(tagged(9), 1), on_batch=lambda X, y, output: seen.append(X[0, 0].item()))
    only_here = trainer.evaluate(DataLoader(tagged(9), 1), on_batch=None if rank() else lambda *_: None)
    sampler = DistributedSampler(tagged(9), ranks(), rank())
    return seen, scores, only_here, trainer.predict(DataLoader(tagged(9), 2, sampler=sampler))


@pytest.mark.parametrize("engine", engines("ddp", "fsdp"))
def test_each_row_is_seen_once_with_or_without_targets(pair, engine):
    _, scores, _, outputs = see_all_rows("auto")
    first, second = pair(see_all_rows, engine)
    assert sorted(first[0] + second[0]) == list(range(9))
    assert [first[1], second[1], first[2]] == [pytest.approx(scores, rel=1e-5)] * 3
    assert_near(second[3], outputs)


def average(backend, run_dir=None, crash_at=None):
    trainer = tagger_on(backend)
    loader = DataLoader(tagged(), 2)
    options = {"validation_data": loader, "run_dir": run_dir, "save_steps": run_dir and 1, "verbose": 0}
    with suppress(Crash):
        history = trainer.fit(loader, epochs=2, callbacks=[WeightAveraging(0.3), CrashAt(crash_at)], **options)
        return weights_of(trainer), history.history["val_loss"]


@pytest.mark.parametrize("engine", engines("ddp", "fsdp", "zero2"))
def test_the_average_is_that_of_one_process_also_after_a_resume(pair, engine, tmp_path):
    weights, losses = average("auto")
    pair(average, engine, tmp_path, crash_at=4)
    for _ in ("resumed", "finished"):
        own_weights, own_losses = pair(average, engine, tmp_path)[0]
        assert_near(own_weights, weights)
        assert own_losses == pytest.approx(losses, rel=1e-5)


def in_turns(net):
    return {"blocks": adamw(net.blocks), "head": adamw(net.head)}


def lbfgs(net):
    return torch.optim.LBFGS([weight for weight in net.parameters() if weight.requires_grad], lr=0.1, max_iter=2)


def fit_with(backend, optimizer):
    torch.manual_seed(0)
    net = Tagger()
    trainer = Trainer(net)
    options = {"grad_accumulation_steps": 4 // ranks(), "backend": backend_for(backend)}
    trainer.compile(nn.CrossEntropyLoss(), optimizer(net), **options)
    trainer.fit(DataLoader(tagged(), 2), verbose=0)
    return weights_of(trainer)


@pytest.mark.parametrize("optimizer", [in_turns, lbfgs])
def test_optimizers_that_go_over_an_update_again_work_under_ddp_and_are_refused_when_sharded(pair, optimizer):
    for weights in pair(fit_with, "ddp", optimizer):
        assert_near(weights, fit_with("auto", optimizer), 1e-4)
    assert 'backend="ddp"' in pair(partial(error_of, fit_with), "fsdp", optimizer)[0]
