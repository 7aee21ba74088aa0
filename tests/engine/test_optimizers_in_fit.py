"""Optimizers and schedules as people use them: each equals a plain loop, or stoker says why it cannot."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader
from toys import Crash, CrashAt, Recorder, assert_identical, toy_batches, toy_trainer, weight_of

from stoker import InputError, LambdaCallback, Run, Trainer, get_scheduler

X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True).sin()


def batches(size):
    return list(zip(X.split(size), Y.split(size), strict=True))


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_equals_a_plain_loop_with_accumulation_and_a_resume(search, tmp_path):
    def build():
        net = two_layers().double()
        return net, torch.optim.LBFGS(net.parameters(), lr=0.3, max_iter=3, line_search_fn=search)

    def fit(*callbacks):
        net, optimizer = build()
        trainer = Trainer(net)
        trainer.compile(nn.MSELoss(), optimizer, grad_accumulation_steps=3, bar=None)
        trainer.fit([(x.double(), y.double()) for x, y in batches(5)], epochs=3, callbacks=callbacks, run_dir=tmp_path)
        return net

    with pytest.raises(Crash):
        fit(CrashAt(2))
    net, optimizer = build()

    def closure():
        optimizer.zero_grad()
        (loss := F.mse_loss(net(X.double()), Y.double())).backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    torch.testing.assert_close(fit().state_dict(), net.state_dict())


def test_a_group_that_is_added_later_joins_the_schedule(tmp_path):
    def fit(folder, *more):
        net = two_layers()
        optimizer = torch.optim.SGD(net[2].parameters(), lr=0.4)
        rates = []
        optimizer.register_step_pre_hook(lambda *_: rates.append([group["lr"] for group in optimizer.param_groups]))

        def unfreeze(global_step, local_step, logs):
            if global_step == 1:
                net.zero_grad()
                optimizer.add_param_group({"params": net[0].parameters(), "lr": 0.04})

        trainer = Trainer(net)
        trainer.compile(nn.MSELoss(), optimizer, get_scheduler("warmuplinear", optimizer, 0, 4), bar=None)
        callbacks = [*more, LambdaCallback(on_batch_begin=unfreeze)]
        trainer.fit(batches(3), callbacks=callbacks, run_dir=tmp_path / folder, save_steps=1)
        return net.state_dict(), rates

    weights, rates = fit("whole")
    assert rates == [pytest.approx(each) for each in ([0.4], [0.3, 0.03], [0.2, 0.02], [0.1, 0.01])]
    with pytest.raises(Crash):
        fit("broken", CrashAt(3))
    assert_identical(fit("broken")[0], weights)


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda optimizer: get_scheduler("warmupcosine", optimizer, 1, 4),
        lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4),
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step * max(4 - step, 0)),
    ],
)
def test_a_second_fit_after_the_schedule_has_ended_stops(scheduler):
    trainer = toy_trainer(scheduler=scheduler, bar=None)
    trainer.fit(toy_batches([1]), epochs=4)
    with pytest.raises(InputError, match="learning rate is 0"):
        trainer.fit(toy_batches([1]), epochs=4)


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_weights_in_half_precision_stop_with_the_line_to_write(dtype, name, kind):
    def fit(net, **options):
        trainer = Trainer(net)
        trainer.compile(nn.MSELoss(), kind(net.parameters(), lr=2e-5), bar=None, **options)
        trainer.fit([(X.to(dtype), Y)])

    with pytest.raises(InputError, match=rf'are in {name}.*model.float\(\).*mixed_precision="{name}"'):
        fit(two_layers().to(dtype))
    fit(two_layers().to(dtype).float(), mixed_precision=name)


class SharpnessAware(torch.optim.Optimizer):
    """Steps by the gradient at a point a little way uphill."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    def step(self, closure=None):
        weights = self.param_groups[0]["params"]
        rises = [0.5 * weight.grad for weight in weights]
        for weight, rise in zip(weights, rises, strict=True):
            weight.data += rise
        closure()
        for weight, rise in zip(weights, rises, strict=True):
            weight.data -= rise + 0.1 * weight.grad


class NeedsItsClosure(SharpnessAware):
    def step(self, closure):
        closure()
        super().step(closure)


class AsksOnce(torch.optim.SGD):
    def step(self, closure=None):
        if closure is not None:
            closure()
        super().step()


@pytest.mark.parametrize(("kind", "passes"), [(SharpnessAware, 2), (NeedsItsClosure, 2), (AsksOnce, 1)])
def test_an_optimizer_with_a_closure_equals_a_plain_loop_and_gets_no_needless_pass(kind, passes):
    net, plain, calls = two_layers(), two_layers(), []
    net.register_forward_hook(lambda *_: calls.append(None))
    trainer = Trainer(net)
    trainer.compile(nn.MSELoss(), kind(net.parameters()), grad_accumulation_steps=3, self_check=False)
    trainer.fit(batches(5), epochs=4, verbose=0)
    optimizer = kind(plain.parameters())

    def closure():
        optimizer.zero_grad()
        F.mse_loss(plain(X), Y).backward()

    for _ in range(4):
        closure()
        optimizer.step(closure)
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
    assert len(calls) == 4 * 3 * passes


def test_a_schedule_free_optimizer_is_scored_and_saved_with_the_weights_meant_for_use(tmp_path):
    from schedulefree import AdamWScheduleFree

    def fit(*callbacks, run=tmp_path / "run"):
        trainer = Trainer(net := two_layers())
        trainer.compile(nn.MSELoss(), AdamWScheduleFree(net.parameters(), 0.05), bar=None)
        history = trainer.fit(batches(4), epochs=2, callbacks=callbacks, validation_data=batches(5), run_dir=run)
        return net.state_dict(), history.history["val_loss"], trainer.evaluate(batches(5))["loss"]

    plain, scores = two_layers(), []
    optimizer = AdamWScheduleFree(plain.parameters(), 0.05)
    for _ in range(2):
        optimizer.train()
        for x, y in batches(4):
            descend(optimizer, F.mse_loss(plain(x), y))
        optimizer.eval()
        scores.append(F.mse_loss(plain(X), Y).item())
    with pytest.raises(Crash):
        fit(CrashAt(4))
    for run in (Run(tmp_path / "fork", fork=tmp_path / "run"), tmp_path / "run", tmp_path / "run"):
        torch.testing.assert_close(fit(run=run), (plain.state_dict(), scores, scores[-1]), rtol=1e-5, atol=1e-6)


class InTurns(Trainer):
    def train_step(self, x, y):
        output = self.module(x)
        return output, (F.mse_loss if self.optimizer_name == "first" else F.l1_loss)(output, y), {}


def test_optimizers_in_turns_have_their_own_schedules_clipping_and_logs(capsys):
    def build():
        net = two_layers()
        optimizers = {"first": torch.optim.SGD(net[0].parameters(), 1), "last": torch.optim.SGD(net[2].parameters(), 1)}
        return net, optimizers, [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers.values()]

    net, optimizers, schedulers = build()
    trainer, recorder = InTurns(net), Recorder()
    trainer.compile(None, optimizers, schedulers, clip_grad_norm=0.1, grad_accumulation_steps=3, bar=None)
    history = trainer.fit(batches(5), epochs=3, callbacks=recorder).history

    plain, optimizers, schedulers = build()
    losses = {"first": [], "last": []}
    for _ in range(3):
        for name, loss_of in (("first", F.mse_loss), ("last", F.l1_loss)):
            plain.zero_grad()
            (loss := loss_of(plain(X), Y)).backward()
            nn.utils.clip_grad_norm_(optimizers[name].param_groups[0]["params"], 0.1)
            optimizers[name].step()
            losses[name].append(loss.item())
        for scheduler in schedulers:
            scheduler.step()
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
    assert history["first_loss"] == pytest.approx(losses["first"])
    assert [logs["loss"] for logs in recorder.updates] == pytest.approx(
        list(map(sum, zip(*losses.values(), strict=True)))
    )
    assert capsys.readouterr().err == ""


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class StepsBoth(Trainer):
    def train_step(self, x, y):
        for optimizer in self.backend.optimizers:
            descend(optimizer, loss := F.mse_loss(output := self.module(x), y))
        return output, loss, {}


@pytest.mark.parametrize("layers", [[0], [0, 2]])
def test_an_optimizer_is_never_stepped_twice(layers):
    net = two_layers()
    trainer = StepsBoth(net)
    trainer.compile(optimizer=[torch.optim.SGD(net[layer].parameters(), 0.1) for layer in layers])
    with pytest.raises(InputError, match="take turns"):
        trainer.fit(batches(4))


class HoldsACritic(Trainer):
    """Steps the optimizer of a model that it keeps beside its module."""

    def __init__(self, is_attribute=True, **options):
        super().__init__(two_layers())
        self.critic = nn.Linear(1, 1)
        optimizer = torch.optim.Adam(self.critic.parameters(), 0.1)
        self.critic_optimizer = optimizer if is_attribute else None
        self.train_critic = lambda loss: descend(optimizer, loss)
        self.compile(optimizer=torch.optim.Adam(self.module.parameters(), 0.1), bar=None, **options)

    def train_step(self, x, y):
        output = self.module(x)
        self.train_critic(F.mse_loss(self.critic(output.detach()), y))
        return output, self.loss_backward(F.mse_loss(self.critic(output), y)), {}


def test_an_optimizer_that_is_kept_as_an_attribute_resumes_with_its_weights(tmp_path):
    whole = HoldsACritic()
    whole.fit(batches(4), epochs=3)
    with pytest.raises(Crash):
        HoldsACritic().fit(batches(4), epochs=3, run_dir=tmp_path, callbacks=CrashAt(7))
    resumed = HoldsACritic()
    resumed.fit(batches(4), epochs=3, run_dir=tmp_path)
    assert_identical(resumed.state_dict(), whole.state_dict())
    assert_identical(resumed.critic.state_dict(), whole.critic.state_dict())


def test_an_optimizer_that_checkpoints_cannot_reach_stops_a_fit_that_has_a_run(tmp_path):
    HoldsACritic(is_attribute=False).fit(batches(4))
    with pytest.raises(InputError, match="cannot reach"):
        HoldsACritic(is_attribute=False).fit(batches(4), epochs=3, run_dir=tmp_path)


def test_stepping_by_hand_under_accumulation_is_refused_before_any_weight_moves():
    trainer = HoldsACritic(grad_accumulation_steps=2)
    with pytest.raises(InputError, match="take turns"):
        trainer.fit(batches(4))
    assert_identical(trainer.critic.state_dict(), HoldsACritic().critic.state_dict())


@pytest.mark.slow
def test_a_shuffled_stream_comes_in_a_new_order_in_each_epoch_also_after_a_resume(tmp_path):
    from datasets import Dataset

    def stream():
        return Dataset.from_dict({"x": list(range(12))}).to_iterable_dataset().shuffle(seed=0).with_format("torch")

    def order(*callbacks):
        recorder = Recorder()
        loader = DataLoader(stream(), 4, collate_fn=lambda rows: torch.stack([row["x"] for row in rows]))
        toy_trainer(bar=None).fit(loader, epochs=3, callbacks=[recorder, *callbacks], run_dir=tmp_path, save_steps=4)
        return [value for batch in recorder.micro_batches for value in batch.tolist()]

    with pytest.raises(Crash):
        order(CrashAt(4))
    expected = []
    for epoch in range(3):
        (data := stream()).set_epoch(epoch)
        expected += [row["x"].item() for row in data]
    assert expected[:12] != expected[12:24]
    assert order() == expected[16:]


@pytest.mark.parametrize(
    ("name", "in_epochs", "in_updates"),
    [
        ("StepLR", (1, 0.5), (12, 0.5)),
        ("ExponentialLR", (0.5,), (0.95,)),
        ("MultiStepLR", ([1, 2],), ([12, 24],)),
        ("CosineAnnealingLR", (3,), (36,)),
        ("PolynomialLR", (3,), (36,)),
        ("LambdaLR", (lambda epoch: 0.9**epoch,), (lambda step: 0.9**step,)),
        ("LambdaLR", (lambda n: 0.3**n,), (lambda n: min(1, (n + 1) / 3),)),
        ("LambdaLR", (lambda n: 1 - n / 3,), (lambda n: 1 - n / 36,)),
        ("LambdaLR", (lambda n: 0.1 if n > 1 else 1,), (lambda n: (n + 1) ** -0.5,)),
    ],
)
def test_a_schedule_that_counts_epochs_stops_until_its_interval_is_named(name, in_epochs, in_updates):
    def learning_rates(arguments, **options):
        def scheduler(optimizer):
            return getattr(torch.optim.lr_scheduler, name)(optimizer, *arguments)

        recorder = Recorder()
        toy_trainer(scheduler=scheduler, **options).fit(toy_batches([1]) * 12, epochs=3, callbacks=recorder, verbose=0)
        return [logs["lr"] for logs in recorder.updates]

    with pytest.raises(InputError, match=r"an epoch has 12.*scheduler_interval"):
        learning_rates(in_epochs)
    learning_rates(in_updates)
    by_step = learning_rates(in_epochs, scheduler_interval="step")
    assert learning_rates(in_epochs, scheduler_interval="epoch") == [lr for lr in by_step[:3] for _ in range(12)]


def test_a_schedule_in_epochs_also_stops_a_fit_of_many_short_epochs():
    with pytest.raises(InputError, match="an epoch has 2"):
        toy_trainer(scheduler=lambda each: ExponentialLR(each, 0.5)).fit(toy_batches([1], [1]), epochs=20, verbose=0)


def test_a_schedule_in_epochs_keeps_its_place_in_a_resume_a_fork_and_a_longer_run(tmp_path):
    def weight(run, *callbacks, epochs=4):
        trainer = toy_trainer(scheduler=lambda each: ExponentialLR(each, 0.5), scheduler_interval="epoch")
        trainer.fit(toy_batches([1], [1]), epochs=epochs, callbacks=callbacks, run_dir=run, save_steps=1, verbose=0)
        return weight_of(trainer)

    with pytest.raises(Crash):
        weight(tmp_path / "a", CrashAt(4))
    assert weight(Run(tmp_path / "b", fork=tmp_path / "a")) == -2 * (1 + 1 / 2 + 1 / 4 + 1 / 8)
    assert weight(tmp_path / "a", epochs=4) == -3.75
    assert weight(tmp_path / "a", epochs=5) == -3.875


def test_what_comes_from_lightning_is_read_or_explained(capsys, tmp_path):
    model = two_layers()
    model.training_step = None
    trainer = Trainer(model)
    trainer.compile(F.mse_loss, torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(InputError, match="validation_data="):
        trainer.fit(batches(4), DataLoader(X))
    trainer.fit(batches(4), verbose=0)
    assert "training_step is not called" in capsys.readouterr().err
    torch.save({"epoch": 3, "state_dict": two_layers().state_dict()}, tmp_path / "old.ckpt")
    trainer.load_weights(tmp_path / "old.ckpt")
    torch.testing.assert_close(model.state_dict(), two_layers().state_dict())
