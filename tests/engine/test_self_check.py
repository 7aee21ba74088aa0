"""With no argument, any loss gives the update of one large batch, or the fit stops and says what to write."""

import copy
import io
import random
from contextlib import redirect_stderr
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from toys import Crash, CrashAt, assert_identical

from stoker import InputError, Trainer, seed_everything

CLASSES = 4
WEIGHTS = torch.tensor([0.2, 1.0, 3.0, 0.5])


def per_token(output, y, ignored):
    return F.cross_entropy(output.transpose(1, 2), y, ignore_index=ignored, reduction="none")


def masked_mean(output, y, ignored):
    mask = (y != ignored).float()
    return (per_token(output, y, ignored) * mask).sum() / mask.sum().clamp(min=1)


def by_hand(output, y, ignored):
    picked = output.log_softmax(-1).gather(-1, y.masked_fill(y == ignored, 0)[..., None])[..., 0]
    return -picked[y != ignored].mean()


def flat(output, y, ignored, **options):
    return F.cross_entropy(output.reshape(-1, CLASSES), y.reshape(-1), ignore_index=ignored, **options)


EXACT = {
    "mean over tokens": flat,
    "class weights": lambda output, y, ignored: flat(output, y, ignored, weight=WEIGHTS),
    "smoothed": lambda output, y, ignored: flat(output, y, ignored, label_smoothing=0.1),
    "masked mean": masked_mean,
    "by hand": by_hand,
    "sum": lambda output, y, ignored: flat(output, y, ignored, reduction="sum"),
    "sum for each example": lambda output, y, ignored: flat(output, y, ignored, reduction="sum") / len(y),
    "mean for each example": lambda output, y, ignored: (
        per_token(output, y, ignored).sum(1) / (y != ignored).sum(1).clamp(min=1)
    ).mean(),
    "mean over positions": lambda output, y, ignored: per_token(output, y, ignored).mean(),
    "shifted": lambda output, y, ignored: flat(output[:, :-1], y[:, 1:], ignored),
    "Python's number": lambda output, y, ignored: (
        per_token(output, y, ignored).sum() / max((y != ignored).sum().item(), 1)
    ),
    "regression": lambda output, y, ignored: F.mse_loss(output[..., 0][y != ignored], y[y != ignored].float()),
}
INEXACT = {
    "two means": lambda output, y, ignored: flat(output, y, ignored) + output.square().mean(),
    "root of a mean": lambda output, y, ignored: flat(output, y, ignored).sqrt(),
    "contrastive": lambda output, y, ignored: F.cross_entropy(output[:, 0] @ output[:, 1].T, torch.arange(len(y))),
}


def labels_and_cuts(seed):
    """Labels, the value that marks ignored ones, and where to cut. The first rows may have nothing ignored."""
    chance = random.Random(seed)
    ignored, length, real = chance.choice([-100, 255, -1, 0]), chance.randint(2, 5), list(range(1, CLASSES))
    rows = [chance.choices(real, k=length) for _ in range(chance.randint(0, 3))]
    rows += [chance.choices([*real, *[ignored] * 3], k=length) for _ in range(chance.randint(1, 6))]
    rows.insert(chance.randint(0, len(rows)), [1, 2, *[ignored] * (length - 2)])
    cuts = chance.sample(range(1, len(rows)), chance.randint(1, len(rows) - 1))
    return torch.tensor(rows), ignored, [0, *sorted(cuts), len(rows)]


class OwnLoss(nn.Module):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.criterion = net, loss

    def forward(self, x, labels):
        logits = self.net(x)
        return {"loss": self.criterion(logits, labels), "logits": logits}


class OwnStep(Trainer):
    def train_step(self, X, y):
        output = self.module(X)
        loss = self.own_loss(output, y)
        self.loss_backward(loss)
        return output, loss, {}


def one_update(loss, y, cuts, form, **options):
    """Whether the update and its loss are those of the whole batch in a plain loop, and what was said."""
    torch.manual_seed(0)
    net, x = nn.Linear(3, CLASSES), torch.randn(*y.shape, 3)
    reference = copy.deepcopy(net)
    expected = loss(reference(x), y)
    expected.backward()
    batches = [(x[start:stop], y[start:stop]) for start, stop in pairwise(cuts)]
    trainer = {"given": Trainer, "own": lambda net: Trainer(OwnLoss(net, loss)), "step": OwnStep}[form](net)
    trainer.own_loss = loss
    if form == "own":
        batches = [{"x": x, "labels": y} for x, y in batches]
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    trainer.compile(loss if form == "given" else None, optimizer, grad_accumulation_steps=len(batches), **options)
    with redirect_stderr(io.StringIO()) as said:
        logged = trainer.fit(batches, verbose=0).history["loss"][0]
    is_right = logged == pytest.approx(expected.item(), rel=1e-4) and all(
        torch.allclose(trained, start - start.grad, atol=1e-4)
        for trained, start in zip(net.parameters(), reference.parameters(), strict=True)
    )
    return is_right, said.getvalue()


FORMS = ["given", "own", "step"]


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 45), marks=pytest.mark.sweep)], ids=["few", "many"])
@pytest.mark.parametrize("name", EXACT)
def test_any_split_of_a_mean_or_sum_gives_the_update_of_one_batch_in_silence(name, seeds):
    for seed in seeds:
        y, ignored, cuts = labels_and_cuts(f"{name} {seed}")
        assert one_update(partial(EXACT[name], ignored=ignored), y, cuts, FORMS[seed % 3]) == (True, ""), seed


@pytest.mark.parametrize("name", INEXACT)
def test_a_loss_that_no_count_explains_is_exact_if_compiled_and_stops_if_not(name):
    y = torch.tensor([[1, 255, 255], [1, 2, 3], [2, 2, 255], [3, 1, 255], [3, 3, 1]])
    loss = partial(INEXACT[name], ignored=255)
    for cuts in ([0, 3, 5], [0, 1, 2, 3, 4, 5]):
        assert one_update(loss, y, cuts, "given") == (True, "")
        for form in ("own", "step"):
            with pytest.raises(InputError, match=r"compile\(loss=...\).*count="):
                one_update(loss, y, cuts, form)
            assert one_update(loss, y, cuts, form, count="examples") == (False, "")
            assert one_update(loss, y, [0, 5], form) == (True, "")


def test_switching_the_check_off_does_not_change_the_update_of_a_compiled_loss():
    y = torch.tensor([[1, 255, 255], [1, 2, 3], [2, 2, 255]])
    for name in ("mean over tokens", "sum"):
        assert one_update(partial(EXACT[name], ignored=255), y, [0, 1, 3], "given", self_check=False) == (True, "")


class InForward(nn.Module):
    """Makes its own loss of (net, x, labels)."""

    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 4))
        self.generator = torch.Generator().manual_seed(0)
        self.make_loss = loss

    def forward(self, x, labels):
        return self.make_loss(self, x, labels)


def own_batches():
    torch.manual_seed(1)
    return [{"x": torch.randn(size, 4), "labels": torch.randn(size, 4)} for size in (9, 3, 6, 2)]


def gradient_penalty(model, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model.net(x).sum(), x, create_graph=True)
    return F.mse_loss(model.net(x), y) + (slope.norm(dim=1) - 1).square().mean()


def mixup(model, x, y):
    share, order = np.random.beta(1, 1), torch.randperm(len(x))
    return F.mse_loss(model.net(share * x + (1 - share) * x[order]), share * y + (1 - share) * y[order])


NOISES = {
    "normal": lambda model, x: x + torch.randn_like(x),
    "beta": lambda model, x: x * torch.distributions.Beta(1.5, 1.0).sample((len(x), 1)),
    "multinomial": lambda model, x: x + torch.multinomial(x.softmax(1), 1),
    "gumbel": lambda model, x: F.gumbel_softmax(x, hard=True),
    "diffusion": lambda model, x: x + torch.randn_like(x) * torch.randint(1, 100, (len(x), 1)) / 10,
    "stochastic depth": lambda model, x: x * (torch.rand(()) < 0.5),
    "numpy": lambda model, x: x + torch.from_numpy(np.random.randn(*x.shape)).float(),
    "python": lambda model, x: x + torch.tensor([[random.random()] for _ in x]),
    "own generator": lambda model, x: x + torch.randn(x.shape, generator=model.generator),
    "flat draw": lambda model, x: x + torch.rand(x.numel()).view(x.shape),
}


def gradient_of_first_update(loss, **options):
    model, batches = InForward(loss), own_batches()
    trainer = Trainer(model)
    trainer.compile(None, torch.optim.SGD(model.parameters(), 1), grad_accumulation_steps=len(batches), **options)
    seed_everything(0)
    trainer.fit(batches, verbose=0)
    return model.state_dict()


@pytest.mark.parametrize(("reduction", "count"), [("mean", "examples"), ("sum", "sum")])
@pytest.mark.parametrize("noise", NOISES)
def test_noise_neither_stops_a_loss_inside_forward_nor_hides_that_it_is_a_sum(noise, reduction, count, capsys):
    def loss(model, x, y):
        return F.mse_loss(model.net(NOISES[noise](model, x)), y, reduction=reduction)

    torch.testing.assert_close(gradient_of_first_update(loss), gradient_of_first_update(loss, count=count))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("loss", [gradient_penalty, mixup])
def test_a_gradient_penalty_and_mixup_train_in_silence(loss, capsys):
    torch.testing.assert_close(gradient_of_first_update(loss), gradient_of_first_update(loss, count="examples"))
    assert capsys.readouterr().err == ""


def only_in_train_mode(model, x, y):
    output = model.net(x)
    return F.mse_loss(output, y) + (F.cross_entropy(output @ y.T, torch.arange(len(x))) if model.training else 0)


@pytest.mark.parametrize(
    "loss",
    [
        only_in_train_mode,
        lambda model, x, y: (model.net(x) - y)[torch.rand(x.shape) < 0.5].square().mean(),
        lambda model, x, y: (model.net(x) - y)[torch.from_numpy(np.random.rand(*x.shape) < 0.5)].square().mean(),
        lambda model, x, y: F.mse_loss(model.net(x + torch.randn_like(x)), y).sqrt(),
        lambda model, x, y: F.mse_loss(out := model.net(x + torch.randn_like(x)), y) + 0.01 * out.square().sum(),
    ],
    ids=["train mode only", "random mask", "NumPy's mask", "root with noise", "mean plus sum with noise"],
)
def test_a_loss_inside_forward_that_no_count_explains_stops_before_the_first_update(loss):
    with pytest.raises(InputError, match=r"out of forward.*count="):
        gradient_of_first_update(loss)


def test_evaluating_such_a_loss_stops_unless_it_was_trained_by_whole_batches(capsys):
    model = InForward(lambda model, x, y: F.mse_loss(model.net(x), y).sqrt())
    trainer = Trainer(model)
    trainer.compile(None, torch.optim.SGD(model.parameters(), 0.1))
    trainer.evaluate(own_batches()[:1])
    with pytest.raises(InputError, match="count="):
        trainer.evaluate(own_batches())
    trainer.fit(own_batches(), validation_data=own_batches(), verbose=0)
    assert "a mean over its batches" in capsys.readouterr().err


def test_a_layer_that_takes_its_first_weights_from_data_is_no_alarm_and_gets_them_in_training():
    class ActNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.is_set = nn.Parameter(torch.zeros(4)), False

        def forward(self, x):
            if self.training and not self.is_set:
                self.shift.data.copy_(-x.mean(0))
                self.is_set = True
            return x + self.shift

    net, batches = ActNorm(), [(torch.randn(6, 4), torch.randn(6, 4)) for _ in range(2)]
    trainer = Trainer(net)
    trainer.compile(nn.MSELoss(), torch.optim.SGD(net.parameters(), 0), grad_accumulation_steps=2)
    trainer.fit(batches, verbose=0)
    torch.testing.assert_close(net.shift, -batches[0][0].mean(0))


@pytest.mark.parametrize("divisor", [lambda trainer: trainer.grad_accumulation_steps, lambda trainer: 4])
def test_a_train_step_that_divides_by_the_accumulation_stops(divisor):
    class Divides(Trainer):
        def train_step(self, X, y):
            loss = F.mse_loss(output := self.module(X), y)
            self.loss_backward(loss / divisor(self))
            return output, loss, {}

    net = nn.Linear(2, 2)
    trainer = Divides(net)
    trainer.compile(None, torch.optim.SGD(net.parameters(), 0.1), grad_accumulation_steps=4)
    with pytest.raises(InputError, match="Take the division out"):
        trainer.fit([(torch.randn(5, 2), torch.randn(5, 2))] * 4, verbose=0)


@pytest.mark.parametrize("ignored", [255, 0])
def test_segmentation_scores_equal_those_of_one_batch_though_the_first_ignores_nothing(ignored):
    torch.manual_seed(0)
    net, x, y = nn.Conv2d(2, CLASSES, 1), torch.randn(6, 2, 4, 4), torch.randint(1, CLASSES, (6, 4, 4))
    y[2, 1:], y[4, :, :3], y[5] = ignored, ignored, ignored
    trainer = Trainer(net)
    trainer.compile(lambda output, y: F.cross_entropy(output, y, ignore_index=ignored), metrics=["acc"])
    expected = {
        "loss": F.cross_entropy(net(x), y, ignore_index=ignored).item(),
        "acc": (net(x).argmax(1) == y)[y != ignored].float().mean().item(),
    }
    assert trainer.evaluate(list(zip(x.split(2), y.split(2), strict=True))) == pytest.approx(expected)


def test_metrics_leave_out_what_a_hand_written_mask_leaves_out():
    def loss(output, y):
        losses = F.cross_entropy(output.transpose(1, 2), y, reduction="none")
        return (losses * (y > 0)).sum() / (y > 0).sum()

    torch.manual_seed(0)
    net, x, y = nn.Linear(3, CLASSES), torch.randn(6, 9, 3), torch.randint(1, CLASSES, (6, 9))
    y[3:, 4:] = 0
    trainer = Trainer(net)
    trainer.compile(loss, metrics=["acc"])
    accuracy = trainer.evaluate(list(zip(x.split(2), y.split(2), strict=True)))["acc"]
    assert accuracy == pytest.approx((net(x).argmax(-1) == y)[y > 0].float().mean().item())


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(5, 4), nn.Linear(2, 5)

    def forward(self, x):
        mean, log_variance = self.encode(x).chunk(2, 1)
        self.kl = -0.5 * (1 + log_variance - mean.square() - log_variance.exp()).sum()
        return self.decode(mean + 1e-3 * torch.randn_like(mean))


def test_a_loss_that_sums_is_the_same_at_any_batch_size(capsys):
    torch.manual_seed(0)
    vae, x = VAE(), torch.randn(64, 5)
    losses = []
    for size in (1, 4, 64):
        trainer = Trainer(vae)
        trainer.compile(lambda output, y: (output - y).square().sum() + vae.kl)
        losses.append(trainer.evaluate([(part, part) for part in x.split(size)])["loss"])
    assert losses == pytest.approx([((vae(x) - x).square().sum() + vae.kl).item()] * 3, rel=1e-3)
    assert "mean over" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("loss", "is_per_example"),
    [
        (lambda output, y: (output - y).square().mean(), False),
        (lambda output, y: (output - y).square().sum() / y.numel(), False),
        (lambda output, y: (output - y).square().sum() / len(y), True),
    ],
)
def test_batches_of_different_lengths_count_as_the_loss_divides(loss, is_per_example):
    torch.manual_seed(0)
    net, parts = nn.Linear(2, 1), [torch.randn(1, 7, 2), torch.randn(3, 2, 2)]
    trainer = Trainer(net)
    trainer.compile(loss)
    total = sum((net(x) - x[..., :1]).square().sum().item() for x in parts)
    assert trainer.evaluate([(x, x[..., :1]) for x in parts])["loss"] == pytest.approx(
        total / (4 if is_per_example else 13)
    )


def fit_and_listen(net, loss, batches, accumulation):
    trainer = Trainer(net)
    trainer.compile(loss, torch.optim.SGD(net.parameters(), lr=0.1), grad_accumulation_steps=accumulation)
    with redirect_stderr(io.StringIO()) as said:
        trainer.fit(batches, epochs=2, verbose=0)
    return said.getvalue()


@pytest.mark.parametrize("loss", [nn.MSELoss(), lambda output, y: (output - y).abs().mean()], ids=["stock", "own"])
@pytest.mark.parametrize("tracks", [True, False])
def test_batch_norm_accumulates_as_in_a_plain_loop(loss, tracks):
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, track_running_stats=tracks))
    plain, batches = copy.deepcopy(net), [(torch.randn(4, 2), torch.randn(4, 2)) for _ in range(2)]
    assert fit_and_listen(net, loss, batches, 2) == ""
    for _ in range(2):
        plain.zero_grad()
        for x, y in batches:
            (loss(plain(x), y) / 2).backward()
        torch.optim.SGD(plain.parameters(), 0.1).step()
    torch.testing.assert_close(net.state_dict(), plain.state_dict())


def test_rows_that_meet_inside_the_model_stop_under_a_stock_loss():
    class Centred(nn.Linear):
        def forward(self, x):
            return super().forward(x - x.mean(0))

    batches = [(torch.randn(4, 2), torch.randn(4, 2))] * 4
    with pytest.raises(InputError, match="mixes the rows"):
        fit_and_listen(Centred(2, 2), nn.MSELoss(), batches, 2)
    assert fit_and_listen(Centred(2, 2), nn.MSELoss(), batches, 1) == ""


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


class OnGraph(nn.Linear):
    def forward(self, x, edges):
        return super().forward(x.index_add(0, edges[0], x[edges[1]]))


@pytest.mark.parametrize(
    ("net", "batch"),
    [
        (Recurrent(2, 2), (torch.randn(6, 4, 2), torch.randn(6, 4, 2))),
        (OnGraph(2, 2), ((torch.randn(5, 2), torch.randint(5, (2, 7))), torch.randn(5, 2))),
        (nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), (torch.randn(5, 3, 4), torch.randn(5, 3, 4))),
        (Recurrent(2, 2), (torch.randn(6, 2), torch.randn(6, 2))),
        (nn.TransformerEncoderLayer(4, 2, 8), (torch.randn(5, 3, 4), torch.randn(5, 3, 4))),
        (nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)), (torch.randn(6, 2), torch.randn(6, 2))),
        (nn.LazyLinear(2), (torch.randn(5, 3), torch.randn(5, 2))),
    ],
    ids=["time first", "graph", "dropout", "one sequence", "time first with dropout", "spectral norm", "lazy"],
)
@pytest.mark.parametrize("loss", [nn.MSELoss(), lambda output, y: (output - y).abs().mean()], ids=["stock", "own"])
def test_an_ordinary_model_raises_no_alarm(net, batch, loss):
    assert fit_and_listen(copy.deepcopy(net), loss, [batch] * 4, 2) == ""


class Restless(nn.Module):
    """Changes all that a forward pass can change, in any mode."""

    def __init__(self):
        super().__init__()
        self.first = nn.LazyLinear(3)
        self.rest = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, CLASSES))
        self.register_buffer("calls", torch.zeros(()))
        self.sizes, self.carried = [], 0.0

    def forward(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        hidden = self.first(x.mul_(2) + self.carried + torch.rand_like(x))
        self.carried = hidden.detach().mean()
        return self.rest(hidden)


def test_the_check_leaves_no_trace_even_on_a_stream_that_is_read_once():
    results = []
    for self_check in (True, False):
        torch.manual_seed(0)
        net = Restless()
        stream = ((torch.randn(5, 2), torch.randint(CLASSES, (5,))) for _ in range(6))
        trainer = Trainer(net)
        optimizer = torch.optim.Adam(net.parameters())
        trainer.compile(lambda o, y: F.cross_entropy(o, y), optimizer, metrics=["acc"], self_check=self_check)
        history = trainer.fit(stream, verbose=0).history
        results.append((net.state_dict(), history, net.sizes, torch.rand(1).item()))
    assert_identical(results[0][0], results[1][0])
    assert results[0][1:] == results[1][1:]


def test_a_loss_that_a_count_explains_costs_a_few_forward_passes_in_all():
    net, rows = nn.Linear(3, CLASSES), []
    net.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    y = torch.randint(CLASSES, (8, 5)).index_fill(1, torch.tensor([4]), 255)
    y[0, 2:] = 255
    fit_and_listen(net, lambda output, y: flat(output, y, 255), [(torch.randn(8, 5, 3), y)] * 60, 2)
    assert sum(rows) == 8 * (120 + 3 + 2 * 2) + 2  # The test, and its repeats at the steps 4 and 16.


def test_an_epochs_mean_survives_a_resume_onto_a_batch_of_another_length(tmp_path):
    def history(run, *callbacks):
        torch.manual_seed(0)
        net = nn.Linear(2, 2)
        batches = [(x, x) for x in (torch.randn(3, length, 2) for length in (2, 5, 9, 3))]
        trainer = Trainer(net)
        trainer.compile(lambda output, y: (output - y).square().mean(), torch.optim.SGD(net.parameters(), lr=0.1))
        return trainer.fit(batches, callbacks=callbacks, run_dir=run, save_steps=1, verbose=0).history

    with pytest.raises(Crash):
        history(tmp_path / "broken", CrashAt(2))
    assert history(tmp_path / "broken") == history(tmp_path / "whole")


@pytest.mark.parametrize("whole_is_in_eval_mode", [False, True])
def test_a_loaded_teacher_that_runs_without_gradients_stays_in_eval_mode(whole_is_in_eval_mode):
    class Loaded(nn.Sequential):
        @classmethod
        def from_pretrained(cls):
            return cls(nn.Linear(2, 2), nn.Dropout()).eval()

    class Distiller(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = Loaded.from_pretrained(), Loaded.from_pretrained()

        def forward(self, x):
            with torch.no_grad():
                target = self.teacher(x)
            if torch.is_grad_enabled():
                modes.add((self.teacher[1].training, self.student[1].training))
            return F.mse_loss(self.student(x), target)

    modes, net = set(), Distiller()
    fit_and_listen(net.eval() if whole_is_in_eval_mode else net, None, [(torch.randn(4, 2),)] * 4, 2)
    assert modes == {(False, True)}
