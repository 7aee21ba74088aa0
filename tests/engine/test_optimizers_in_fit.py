"""Optimizers and schedules as people use them: each equals a plain loop, or stoker says why it cannot."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from toys import Crash, CrashAt, Recorder, assert_identical, toy_batches, toy_trainer

from stoker import InputError, LambdaCallback, Trainer, get_scheduler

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
def test_a_second_fit_after_the_schedule_has_ended_is_warned_of(scheduler, capsys):
    trainer = toy_trainer(scheduler=scheduler, bar=None)
    trainer.fit(toy_batches([1]), epochs=4)
    assert capsys.readouterr().err == ""
    trainer.fit(toy_batches([1]), epochs=4)
    assert capsys.readouterr().err.count("learning rate is 0") == 1


def test_weights_in_half_precision_are_named(capsys):
    def fit(dtype, optimizer):
        net = two_layers().to(dtype)
        trainer = Trainer(net)
        trainer.compile(nn.MSELoss(), optimizer(net.parameters(), lr=2e-5), bar=None)
        trainer.fit([(X.to(dtype), Y.to(dtype))])
        return capsys.readouterr().err

    assert "are in bf16" in fit(torch.bfloat16, torch.optim.AdamW)
    assert "are in fp16" in fit(torch.float16, torch.optim.SGD)
    assert fit(torch.float32, torch.optim.AdamW) == ""
    with pytest.raises(InputError, match="are in fp16"):
        fit(torch.float16, torch.optim.AdamW)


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


def test_an_optimizer_that_is_kept_as_an_attribute_resumes_with_its_weights(tmp_path, capsys):
    whole = HoldsACritic()
    whole.fit(batches(4), epochs=3)
    with pytest.raises(Crash):
        HoldsACritic().fit(batches(4), epochs=3, run_dir=tmp_path, callbacks=CrashAt(7))
    resumed = HoldsACritic()
    resumed.fit(batches(4), epochs=3, run_dir=tmp_path)
    assert_identical(resumed.state_dict(), whole.state_dict())
    assert_identical(resumed.critic.state_dict(), whole.critic.state_dict())
    assert "Warning" not in capsys.readouterr().err


def test_an_optimizer_that_checkpoints_cannot_reach_is_named_once(tmp_path, capsys):
    HoldsACritic(is_attribute=False).fit(batches(4), epochs=3, run_dir=tmp_path)
    assert capsys.readouterr().err.count("cannot reach") == 1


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
    ],
)
def test_a_schedule_that_counts_epochs_is_warned_of(capsys, name, in_epochs, in_updates):
    for arguments in (in_epochs, in_updates):
        trainer = Trainer(two_layers())
        optimizer = torch.optim.SGD(trainer.parameters(), 0.1)
        trainer.compile(F.mse_loss, optimizer, getattr(torch.optim.lr_scheduler, name)(optimizer, *arguments))
        trainer.fit(batches(1), epochs=3, verbose=0)
        assert ("an epoch has 12" in capsys.readouterr().err) == (arguments is in_epochs)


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
