"""With no argument, any loss gives the update of one large batch, or stoker says that it cannot."""

import copy
import io
from contextlib import redirect_stderr
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.nn import functional as F
from toys import Crash, CrashAt, assert_identical

from stoker import Trainer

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


@st.composite
def windows(draw):
    """Labels, the value that marks ignored ones, and where to cut. The first rows may have nothing ignored."""
    ignored = draw(st.sampled_from([-100, 255, -1, 0]))
    length = draw(st.integers(2, 5))
    real = st.integers(1, CLASSES - 1)
    rows = draw(st.lists(st.lists(real, min_size=length, max_size=length), max_size=3))
    rows += draw(st.lists(st.lists(real | st.just(ignored), min_size=length, max_size=length), min_size=1, max_size=6))
    rows.insert(draw(st.integers(0, len(rows))), [1, 2, *[ignored] * (length - 2)])
    cuts = draw(st.sets(st.integers(1, len(rows) - 1), min_size=1))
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


FORMS = st.sampled_from(["given", "own", "step"])


@pytest.mark.parametrize("name", EXACT)
@settings(max_examples=15)
@given(window=windows(), form=FORMS)
def test_any_split_of_a_mean_or_sum_gives_the_update_of_one_batch_in_silence(name, window, form):
    y, ignored, cuts = window
    assert one_update(lambda output, y: EXACT[name](output, y, ignored), y, cuts, form) == (True, "")


@pytest.mark.parametrize("name", INEXACT)
@settings(max_examples=15)
@given(window=windows(), form=FORMS)
def test_a_loss_that_no_weighting_makes_exact_is_never_silently_wrong(name, window, form):
    y, ignored, cuts = window
    is_right, said = one_update(lambda output, y: INEXACT[name](output, y, ignored), y, cuts, form, on_nonfinite="skip")
    assert is_right or (said.count("split into micro-batches matters") == 1 and "count=" in said)


def test_without_the_check_the_declared_rule_holds():
    y = torch.tensor([[1, 255, 255], [1, 2, 3], [2, 2, 255]])
    arguments = (lambda output, y: flat(output, y, 255), y, [0, 1, 3], "given")
    assert one_update(*arguments) == (True, "")
    assert one_update(*arguments, self_check=False) == (False, "")


def test_a_wrong_count_is_pointed_out():
    y = torch.tensor([[1, 255, 255], [1, 2, 3], [2, 2, 255]])
    assert "matters" in one_update(lambda output, y: flat(output, y, 255), y, [0, 2, 3], "given", count="examples")[1]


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
    assert "Warning" not in capsys.readouterr().err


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


@pytest.mark.parametrize(("accumulation", "is_frozen", "warnings"), [(2, False, 1), (1, False, 0), (2, True, 0)])
def test_batch_norm_under_accumulation_gets_one_warning(accumulation, is_frozen, warnings):
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2).train(not is_frozen))
    batches = [(torch.randn(4, 2), torch.randn(4, 2))] * 4
    assert fit_and_listen(net, nn.MSELoss(), batches, accumulation).count("BatchNorm") == warnings


def test_rows_that_meet_inside_the_model_get_a_warning_under_a_stock_loss():
    class Centred(nn.Linear):
        def forward(self, x):
            return super().forward(x - x.mean(0))

    batches = [(torch.randn(4, 2), torch.randn(4, 2))] * 4
    assert fit_and_listen(Centred(2, 2), nn.MSELoss(), batches, 2).count("matters") == 1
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
        (nn.LazyLinear(2), (torch.randn(5, 3), torch.randn(5, 2))),
    ],
    ids=["time first", "graph", "dropout", "lazy"],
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


def test_the_check_costs_two_forward_passes_once():
    net, rows = nn.Linear(3, CLASSES), []
    net.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    y = torch.randint(CLASSES, (6, 5)).index_fill(1, torch.tensor([4]), 255)
    y[0, 2:] = 255
    fit_and_listen(net, lambda output, y: flat(output, y, 255), [(torch.randn(6, 5, 3), y)] * 10, 2)
    assert sum(rows) == 6 * (20 + 2)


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
