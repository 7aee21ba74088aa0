"""A compiled loss that no count explains gives the update and the evaluation of one large batch."""

import copy
import weakref

import numpy as np
import pytest
import torch
from random_losses import assert_as_plain_loop, in_trainer
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from toys import Crash, CrashAt, assert_identical

from stoker import BaseModel, InputError, LambdaCallback, Trainer
from stoker.runtime import memory

SIZES = [5, 1, 4, 2]
X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
Y = torch.randn(12, 4, generator=torch.Generator().manual_seed(1)) * torch.linspace(0.2, 3, 12)[:, None]
PARTS = list(zip(X.split(SIZES), Y.split(SIZES), strict=True))


def rmse(output, y):
    return F.mse_loss(output, y).sqrt()


def info_nce(output, y):
    return F.cross_entropy(F.normalize(output) @ F.normalize(y).T * 5, torch.arange(len(y)))


def dice(output, y):
    chances, truth = output.sigmoid(), (y > 0).float()
    return 1 - 2 * (chances * truth).sum() / (chances.sum() + truth.sum())


def two_means(output, y):
    return (output - y)[y > 0].square().mean() + output.abs().mean()


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), *middle, nn.Tanh(), nn.Linear(8, 4))


def compiled(net, loss, parts=PARTS, weights=(), **options):
    trainer = Trainer(net)
    optimizer = torch.optim.SGD([*net.parameters(), *weights], 0.1)
    trainer.compile(loss, optimizer, grad_accumulation_steps=len(parts), **options)
    return trainer


def descend(net, loss):
    loss.backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    net.zero_grad()


@pytest.mark.parametrize(
    "seed", [*range(25), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(25, 200))]
)
def test_a_random_loss_equals_a_plain_loop_for_uneven_splits(seed):
    assert_as_plain_loop(in_trainer(seed), seed)


@pytest.mark.parametrize("options", [{}, {"self_check": False}, {"self_check": False, "count": "whole_batch"}])
@pytest.mark.parametrize("loss", [rmse, info_nce, dice, two_means])
def test_the_update_and_the_evaluation_are_those_of_one_batch(loss, options, capsys):
    net, plain = mlp(), mlp()
    trainer = compiled(net, loss, **options)
    expected = loss(plain(X), Y)
    assert trainer.evaluate(PARTS) == pytest.approx({"loss": expected.item()})
    assert trainer.fit(PARTS, verbose=0).history["loss"] == [pytest.approx(expected.item())]
    descend(plain, expected)
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("penalty", [0.1, 1e-7])
def test_a_sum_plus_a_penalty_on_the_weights_has_the_penalty_once(penalty):
    def loss_for(net):
        return lambda out, y: (out - y).square().sum() + penalty * sum(w.square().sum() for w in net.parameters())

    net, plain = mlp().double(), mlp().double()
    compiled(net, loss_for(net)).fit([(x.double(), y.double()) for x, y in PARTS], verbose=0)
    descend(plain, loss_for(plain)(plain(X.double()), Y.double()))
    torch.testing.assert_close(net.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)


def test_outputs_in_a_dict_with_a_learned_temperature_and_further_terms():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.unused = mlp(), mlp(nn.ReLU()), nn.Linear(3, 1)
            self.scales = nn.Parameter(torch.ones(4))

        def forward(self, x):
            left, right = self.left(x), self.right(x)
            return {"pair": (left, right), "scales": self.scales.exp(), "all": left @ right.T, "other": self.unused(x)}

    def loss(output, y):
        left, right = output["pair"]
        return {"loss": info_nce(left * output["scales"], right) + rmse(left, y), "rmse": rmse(left, y)}

    net = Towers()
    plain = copy.deepcopy(net)
    received = []
    look = LambdaCallback(on_before_update=lambda logs: received.append(net.unused.weight.grad))
    history = (
        compiled(net, loss, metrics={"mean": lambda out, y: y.mean()}).fit(PARTS, callbacks=look, verbose=0).history
    )
    expected = loss(plain(X), Y)
    descend(plain, expected["loss"])
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
    assert (history["rmse"], history["mean"]) == (
        [pytest.approx(expected["rmse"].item())],
        [pytest.approx(Y.mean().item())],
    )
    assert received == [None]


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.torch_generator, self.numpy_generator = torch.Generator().manual_seed(1), np.random.default_rng(2)

    def forward(self, x):
        own = torch.randn(x.shape, generator=self.torch_generator) + self.numpy_generator.random()
        return x.mul_(0.5) + 0.1 * (own + np.random.rand())


@pytest.mark.parametrize("precision", [False, "bf16", "fp16"])
def test_with_dropout_noise_batch_norm_and_mixed_precision_it_equals_keeping_every_graph(precision):
    def build():
        np.random.seed(0)
        return nn.Sequential(Noisy(), mlp(nn.BatchNorm1d(8), nn.Dropout(0.3)))

    def loss(output, y):
        return info_nce(output.float() + 0.1 * torch.randn(y.shape), y)

    def parts():
        return list(zip(X.clone().split([5, 3, 4]), Y.split([5, 3, 4]), strict=True))

    trainer = compiled(net := build(), loss, parts(), mixed_precision=precision)
    if precision == "fp16":
        trainer.backend.scaler = torch.amp.GradScaler("cpu", init_scale=256)
    trainer.fit(parts() + parts(), verbose=0)
    drawn_next = torch.rand(1)

    plain = build()
    for _ in range(2):
        with torch.autocast("cpu", {"bf16": torch.bfloat16}.get(precision, torch.float16), bool(precision)):
            value = loss(torch.cat([plain(x) for x, _ in parts()]), Y)
        descend(plain, value)
    tolerance = {"atol": 5e-3, "rtol": 0} if precision else {}
    torch.testing.assert_close(net.state_dict(), plain.state_dict(), **tolerance)
    assert torch.rand(1) == drawn_next


def test_a_resumed_run_ends_as_the_unbroken_one(tmp_path):
    def fit(folder, *callbacks):
        np.random.seed(0)
        net = nn.Sequential(mlp(nn.Dropout(0.3)), Noisy())
        trainer = compiled(net, info_nce, PARTS[:2])
        options = {"validation_data": PARTS, "run_dir": tmp_path / folder, "save_steps": 3, "verbose": 0}
        return net.state_dict(), trainer.fit(PARTS, epochs=3, callbacks=callbacks, **options).history

    with pytest.raises(Crash):
        fit("broken", CrashAt(4))
    resumed, whole = fit("broken"), fit("whole")
    assert_identical(resumed[0], whole[0])
    assert resumed[1] == whole[1]


@pytest.mark.parametrize(
    "changing",
    [
        lambda output, y, step: F.mse_loss(output, y) + max(step - 8, 0) * info_nce(output, y),
        lambda output, y, step: F.mse_loss(output, y) + (info_nce(output, y) if step > 8 else 0),
        lambda output, y, step: rmse(output, y) * (step > 8),
    ],
    ids=["weight", "if", "all of it"],
)
def test_a_term_that_is_switched_on_within_an_epoch_is_exact_from_its_first_update(changing):
    net, plain = mlp(), mlp()
    trainer = compiled(net, lambda output, y: changing(output, y, trainer.global_step), metrics=["mae"])
    assert list(trainer.fit(PARTS * 11, verbose=0).history) == ["loss", "mae", "lr"]
    for step in range(11):
        descend(plain, changing(plain(X), Y, step))
    torch.testing.assert_close(net.state_dict(), plain.state_dict())


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_class_weights_that_a_callback_sets_count_in_training_and_validation(is_wrapped):
    labels, weights = Y.argmax(1), torch.tensor([1.0, 9.0, 0.2, 4.0])
    parts = list(zip(X.split(SIZES), labels.split(SIZES), strict=True))
    net, plain, loss = mlp(), mlp(), nn.CrossEntropyLoss()

    def reweight(step, epoch, logs):
        loss.weight = weights if epoch >= 2 else None

    trainer = compiled(net, (lambda output, y: loss(output, y)) if is_wrapped else loss, parts)
    callback = LambdaCallback(on_epoch_begin=reweight)
    history = trainer.fit(parts, epochs=3, callbacks=callback, validation_data=parts, verbose=0).history
    for weight in (None, None, weights):
        descend(plain, F.cross_entropy(plain(X), labels, weight))
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
    assert history["val_loss"][-1] == pytest.approx(F.cross_entropy(plain(X), labels, weights).item())


def test_a_sum_over_the_number_of_positives_whose_first_batches_have_none():
    def loss(output, y):
        return F.binary_cross_entropy_with_logits(output, y, reduction="sum") / y.sum().clamp(min=1)

    labels = [torch.zeros(12, 4), torch.zeros(12, 4), (Y > 1.5).float()]
    net, plain = mlp(), mlp()
    batches = [part for y in labels for part in zip(X.split(SIZES), y.split(SIZES), strict=True)]
    scored = compiled(net, loss).evaluate(batches)["loss"]
    assert scored == pytest.approx(loss(plain(X.repeat(3, 1)), torch.cat(labels)).item())
    compiled(net, loss).fit(batches, verbose=0)
    for y in labels:
        descend(plain, loss(plain(X), y))
    torch.testing.assert_close(net.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, y: (F.mse_loss(output, y) - 0.5).abs() + 0.5,
        lambda output, y: F.mse_loss(output, y) / F.mse_loss(output, y).detach(),
        lambda output, y: rmse(output.div_(2), y),
    ],
    ids=["flooding", "divided by its own value", "changes the output in place"],
)
def test_a_loss_whose_first_values_mislead(loss):
    net, plain = mlp(), mlp()
    targets = torch.cat([Y[:6] + 3, Y[6:] / 9])
    parts = list(zip(X.split(SIZES), targets.split(SIZES), strict=True))
    trainer = compiled(net, loss)
    assert trainer.evaluate(parts)["loss"] == pytest.approx(loss(plain(X), targets).item())
    trainer.fit(parts, verbose=0)
    descend(plain, loss(plain(X), targets))
    torch.testing.assert_close(net.state_dict(), plain.state_dict())


@pytest.mark.parametrize("main", [rmse, F.mse_loss])
def test_a_router_is_balanced_by_micro_batch_and_the_rest_of_the_loss_is_that_of_one_batch(main):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts, self.router = mlp(), nn.Linear(3, 4)

        def forward(self, x):
            gates = self.router(x).softmax(1)
            return gates * self.experts(x), gates.mean(0).square().sum()

    net, plain = Mixture(), Mixture()
    trainer = compiled(net, lambda output, y: main(output[0], y) + output[1])
    trainer.fit(PARTS, verbose=0)
    descend(plain, main(plain(X)[0], Y) + sum(plain(x)[1] * len(x) / len(X) for x, _ in PARTS))
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
    assert trainer.self_check.takes_two_passes == (main is rmse)


def test_only_one_micro_batch_has_a_graph_at_a_time_and_the_others_run_twice():
    net, graphs, calls = mlp(), [], []

    def note(module, inputs, output):
        if output.requires_grad:
            graphs.append(weakref.ref(output))
        calls.append(sum(each() is not None for each in graphs))

    trainer = compiled(net, rmse)
    trainer.fit(PARTS, verbose=0)
    net[1].register_forward_hook(note)
    trainer.fit(PARTS * 2, verbose=0)
    assert len(calls) == 2 * (2 * len(PARTS) - 1) + 2  # A fit begins by trying one micro-batch twice.
    assert max(calls) == 1


def sequences(lengths, filling):
    torch.manual_seed(0)
    rows = [(torch.randn(length, 3), torch.randint(1, 4, (length,))) for length in lengths]

    def collate(rows):
        x, y = zip(*rows, strict=True)
        return pad_sequence(x, batch_first=True), pad_sequence(y, batch_first=True, padding_value=filling)

    return [collate(rows[:2]), collate(rows[2:4]), collate(rows[4:])], collate(rows)


@pytest.mark.parametrize("ignored", [-100, 0, 255])
def test_outputs_of_different_lengths_are_padded_where_the_loss_ignores_padding(ignored):
    def loss(output, y):
        return F.cross_entropy(output.transpose(1, 2), y, ignore_index=ignored).sqrt()

    parts, (x, y) = sequences([2, 2, 7, 3, 4], ignored)
    net, plain = mlp(), mlp()
    compiled(net, loss, parts).fit(parts, verbose=0)
    descend(plain, loss(plain(x), y))
    torch.testing.assert_close(net.state_dict(), plain.state_dict())


def test_outputs_of_different_lengths_are_laid_end_to_end_where_the_loss_allows():
    parts = [(X[:6].view(2, 3, 3), Y[:6].view(2, 3, 4)), (X[None, 6:], Y[None, 6:])]
    net, plain = mlp(), mlp()
    compiled(net, rmse, parts).fit(parts, verbose=0)
    descend(plain, rmse(plain(X), Y))
    torch.testing.assert_close(net.state_dict(), plain.state_dict())


def assert_stops(net, loss, parts, message):
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(InputError, match=message) as stop:
        compiled(net, loss, parts).fit(parts, verbose=0)
    assert_identical(net.state_dict(), before)
    assert 'count="examples"' in str(stop.value)
    compiled(net, loss, parts, count="examples").fit(parts, verbose=0)


def test_outputs_of_different_lengths_that_cannot_be_evened_stop():
    parts = [(X[:6].view(2, 3, 3), Y[:6].view(2, 3, 4)), (X[6:].view(3, 2, 3), Y[6:].view(3, 2, 4))]
    assert_stops(mlp(), lambda output, y: info_nce(output[:, -1], y[:, -1]), parts, "differ in length")


def test_outputs_that_are_too_large_to_keep_stop_a_fit_but_not_its_validation(monkeypatch, capsys):
    monkeypatch.setattr("stoker.engine.two_passes.SURELY_FITTING_BYTES", 0)
    monkeypatch.setattr(memory, "in_use", lambda device: 0)
    monkeypatch.setattr(memory, "available", lambda device: 100)
    assert_stops(mlp(), rmse, PARTS, "GB are free")
    trainer = compiled(mlp(), rmse, [(X, Y)])
    with pytest.raises(InputError, match="GB are free"):
        trainer.evaluate(PARTS)
    trainer.fit([(X, Y)], validation_data=PARTS, epochs=2, verbose=0)
    assert capsys.readouterr().err.count("a mean over its batches") == 1


def test_an_evaluation_whose_pairs_would_not_fit_stops_before_it_makes_them(monkeypatch):
    monkeypatch.setattr(memory, "in_use", lambda device: 0)
    monkeypatch.setattr(memory, "available", lambda device: 2**27)
    with pytest.raises(InputError, match="GB are free"):
        compiled(mlp(), info_nce).evaluate([(X.repeat(40, 1), Y.repeat(40, 1))] * 16)


class Views(nn.Linear):
    def forward(self, x):
        return torch.cat([super().forward(x), super().forward(x.flip(1))])


class Similarities(nn.Linear):
    def forward(self, x):
        return super().forward(x) @ super().forward(x.flip(1)).T


class KeepsATerm(nn.Linear):
    def forward(self, x):
        self.term = (output := super().forward(x)).square().mean()
        return output


def test_what_joining_the_outputs_would_get_wrong_stops():
    torch.manual_seed(0)
    even = list(zip(X.split(4), Y.split(4), strict=True))
    numbered = [(x, torch.arange(4)) for x, _ in even]
    keeps = KeepsATerm(3, 4)
    hidden = np.random.default_rng(0)
    draws_unseen = mlp()
    draws_unseen.register_forward_hook(lambda module, inputs, output: output + hidden.random() / 1000)
    for net, loss, parts in [
        (Views(3, 4), lambda output, y: info_nce(*output.chunk(2)), even),
        (Similarities(3, 4), lambda output, y: F.cross_entropy(output, torch.arange(len(y))), even),
        (Similarities(3, 4), nn.CrossEntropyLoss(), numbered),
        (mlp(), lambda output, y: F.cross_entropy(output @ output.flip(1).T, y), numbered),
        (keeps, lambda output, y: rmse(output, y) + keeps.term, even),
    ]:
        assert_stops(net, loss, parts, "depends on how a batch is split")
    assert_stops(draws_unseen, rmse, even, "another output the second time")


def test_a_model_that_takes_gradients_itself_also_in_validation():
    class Slope(nn.Linear):
        def forward(self, x):
            x = x.clone().requires_grad_()
            return torch.autograd.grad(super().forward(x).tanh().sum(), x, create_graph=True)[0]

    net, parts = Slope(3, 4), [(x, y[:, :3]) for x, y in PARTS]
    plain = copy.deepcopy(net)
    trainer = compiled(net, rmse)
    history = trainer.fit(parts, validation_data=parts, verbose=0).history
    descend(plain, rmse(plain(X), Y[:, :3]))
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
    assert history["val_loss"] == [pytest.approx(rmse(plain(X), Y[:, :3]).item())]
    torch.testing.assert_close(trainer.predict(X), plain(X))


def test_examples_along_the_second_axis():
    def loss(output, y):
        return info_nce(output[0][-1], y[-1])

    torch.manual_seed(0)
    net, x, y = nn.GRU(3, 4), torch.randn(5, 9, 3), torch.randn(5, 9, 4)
    plain, parts = copy.deepcopy(net), list(zip(x.split([4, 2, 3], 1), y.split([4, 2, 3], 1), strict=True))
    compiled(net, loss, parts).fit(parts, verbose=0)
    descend(plain, loss(plain(x), y))
    torch.testing.assert_close(net.state_dict(), plain.state_dict())


def per_row(output, y):
    return F.cross_entropy(output, y, reduction="none")


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, y: per_row(output, y).topk(max(1, len(y) // 2)).values.mean(),
        lambda output, y: per_row(output, y).median(),
        lambda output, y: F.cross_entropy(output, y, weight=1 / y.bincount(minlength=4).clamp(min=1)),
        lambda output, y: (F.cross_entropy(output, y) - 0.3).abs() + 0.3,
        lambda output, y: 1e-7 * F.cross_entropy(output, y).sqrt(),
    ],
    ids=["hard examples", "median", "balanced by the batch", "flooding", "tiny"],
)
def test_a_loss_that_looks_like_a_mean_on_a_few_rows_of_a_new_model_is_not_taken_for_one(loss):
    for seed in range(4):
        torch.manual_seed(seed)
        parts = [(torch.randn(2 + seed, 3), torch.randint(4, (2 + seed,))) for _ in range(3)]
        trainer = compiled(mlp(), loss, parts)
        trainer.dry_step(parts)
        assert trainer.self_check.takes_two_passes, seed


def test_with_activation_checkpointing_in_a_module_that_trains_itself():
    def build():
        return nn.Sequential(mlp(nn.BatchNorm1d(8), nn.Dropout(0.3)), nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3)))

    parts = list(zip(X.split(4), Y.split(4), strict=True))
    model = BaseModel(net := build())
    model.compile(
        info_nce, torch.optim.SGD(net.parameters(), 0.1), grad_accumulation_steps=3, activation_checkpointing=True
    )
    model.fit(parts, verbose=0)
    plain = build()
    descend(plain, info_nce(torch.cat([plain(x) for x, _ in parts]), Y))
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
