"""Updates and their numbers, against arithmetic."""

import copy
import math
import weakref

import pytest
import torch
from torch import nn
from toys import Recorder, assert_identical, rows_of, toy_batches, toy_trainer, weight_of

from stoker import Callback, InputError, NonFiniteError, Run, Trainer, get_scheduler


def fitted(groups, accumulation, fit=None, **options):
    trainer, recorder = toy_trainer(grad_accumulation_steps=accumulation, **options), Recorder()
    trainer.fit(toy_batches(*groups), callbacks=[recorder], verbose=0, **(fit or {}))
    return trainer, recorder


def test_micro_batches_are_weighted_by_their_size():
    assert weight_of(fitted([[4], [1, 1, 1]], 2)[0]) == -1.75


@pytest.mark.parametrize(("batches", "updates"), [(5, 2), (3, 1)])
def test_short_last_window_is_a_full_update(batches, updates):
    trainer, recorder = fitted([[1]] * batches, 4)
    assert (len(recorder.updates), weight_of(trainer)) == (updates, -updates)


def test_clipping_happens_once_per_update():
    assert weight_of(fitted([[10], [-10]], 2, clip_grad_norm=1)[0]) == 0
    trainer, recorder = fitted([[10], [4]], 2, clip_grad_norm=1)
    assert (weight_of(trainer), recorder.updates[0]["grad_norm"]) == (pytest.approx(-1), 7)


@pytest.mark.parametrize("name", ["warmuplinear", "warmupcosine", "warmupcosinewithhardrestarts", "warmupstabledecay"])
def test_steps_are_updates_and_the_rate_stays_in_range_past_the_end(name):
    def schedule(optimizer):
        return get_scheduler(name, optimizer, 1, 2)

    _, recorder = fitted([[1]] * 5, 8, {"steps_per_epoch": 4}, scheduler=schedule)
    assert (len(recorder.updates), len(recorder.micro_batches)) == (4, 32)
    assert all(0 <= logs["lr"] <= 1 for logs in recorder.updates)


def test_the_log_shows_the_rate_that_was_applied():
    trainer, recorder = fitted(
        [[1]] * 4, 1, scheduler=lambda optimizer: get_scheduler("warmupconstant", optimizer, 4, 9)
    )
    assert [logs["lr"] for logs in recorder.updates] == [0.25, 0.5, 0.75, 1]
    assert weight_of(trainer) == -2.5


def test_fp16_overflow_skips_one_update_and_holds_the_schedule():
    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)

    trainer, _ = fitted([[1], [1e36], [1], [1]], 1, scheduler=schedule, mixed_precision="fp16")
    assert (weight_of(trainer), trainer.scheduler.last_epoch, trainer.skipped_steps) == (-3, 3, 1)


@pytest.mark.parametrize("groups", [[[4], [1, 1, 1]], [[4, 1], [1, 1]], [[4, 1, 1, 1]]])
def test_evaluation_is_the_same_at_any_batch_size(groups):
    trainer = toy_trainer()
    nn.init.ones_(trainer.unwrap_model().w)
    loss = trainer.evaluate(toy_batches(*groups))["loss"]
    assert (loss, math.exp(loss)) == (1.75, pytest.approx(5.7546, abs=1e-4))


def test_nan_at_step_three_leaves_the_weights_and_checkpoints_of_step_two(tmp_path):
    trainer = toy_trainer()
    with pytest.raises(NonFiniteError, match="loss is not finite at step 3"):
        trainer.fit(toy_batches([1], [1], [math.nan], [1]), verbose=0, run_dir=tmp_path, save_steps=1)
    assert weight_of(trainer) == -2
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]
    trainer.load_weights(tmp_path / "checkpoint-2")
    assert weight_of(trainer) == -2


def test_a_finite_loss_with_an_infinite_gradient_makes_no_update():
    trainer = toy_trainer(loss=lambda output, _: output.sqrt().mean())
    with pytest.raises(NonFiniteError, match="gradient is not finite at step 1"):
        trainer.fit(toy_batches([1]), verbose=0)
    assert weight_of(trainer) == 0


def test_a_skipped_nan_leaves_no_trace_even_in_batch_norm():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    good = [(torch.randn(4, 2), torch.randn(4, 2)) for _ in range(2)]
    results = []
    for batches in (good, [good[0], (torch.full((4, 2), math.nan), good[0][1]), good[1]]):
        trainer = Trainer(model := copy.deepcopy(net))
        trainer.compile(nn.MSELoss(), torch.optim.Adam(model.parameters()), on_nonfinite="skip")
        history = trainer.fit(batches, verbose=0)
        results.append((model.state_dict(), history.history["loss"]))
    assert_identical(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


def test_rollback_passes_over_the_offending_data_and_finishes(tmp_path):
    groups = [[1], [2], [4], [8], [math.nan], [16]]
    trainer, _ = fitted(groups, 1, {"run_dir": tmp_path, "save_steps": 3}, on_nonfinite="rollback")
    assert weight_of(trainer) == -31
    assert [row["step"] for row in rows_of(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert [event["kind"] for event in Run(tmp_path).folder.events()] == ["rollback", "skip"]


def test_rollback_goes_back_past_a_checkpoint_that_holds_the_damage(tmp_path):
    def loss(output, _):  # Once the weight is huge, no batch has a finite loss.
        return output.mean() + torch.where(output.detach().abs().min() > 1e9, math.nan, 0)

    groups, run = [[1], [1], [1], [1, 1e12], *[[1]] * 6], {"run_dir": tmp_path, "save_steps": 2}
    trainer, _ = fitted(groups, 1, run, loss=loss, on_nonfinite="rollback")
    assert weight_of(trainer) == -6  # Steps 4 to 7 are left out.
    assert (tmp_path / "abandoned-checkpoint-4").is_dir()


def test_a_run_in_which_every_step_is_skipped_fails():
    with pytest.raises(NonFiniteError, match="No step was finite"):
        fitted([[math.nan]] * 3, 1, on_nonfinite="skip")


def test_rollback_gives_up_after_a_bounded_number_of_tries(tmp_path):
    with pytest.raises(NonFiniteError, match="8 rollbacks"):
        fitted([[1], [math.nan]] * 20, 1, {"run_dir": tmp_path}, on_nonfinite="rollback")


def test_a_run_that_would_make_no_update_is_an_error():
    with pytest.raises(InputError, match="empty"):
        toy_trainer().fit([], verbose=0)
    with pytest.raises(InputError, match="empty"):
        toy_trainer().fit([], steps_per_epoch=3, verbose=0)
    with pytest.raises(InputError, match="epochs"):
        toy_trainer().fit(toy_batches([1]), epochs=0)
    with pytest.raises(InputError, match="No batch has a target"):
        toy_trainer().fit([(torch.ones(1), torch.tensor([-100]))], verbose=0)


def test_evaluation_holds_on_to_no_batch():
    net, outputs, most_alive = nn.Linear(2, 3), [], []

    def watch(_module, _inputs, output):
        most_alive.append(sum(reference() is not None for reference in outputs))
        outputs.append(weakref.ref(output))

    net.register_forward_hook(watch)
    trainer = Trainer(net)
    trainer.compile(nn.CrossEntropyLoss(), metrics=["acc"])
    peaks = []
    for count in (10, 1000):
        outputs.clear()
        trainer.evaluate((torch.randn(4, 2), torch.tensor([0, 1, 2, 0])) for _ in range(count))
        peaks.append(max(most_alive))
    assert peaks[0] == peaks[1] <= 1


def test_an_update_reads_the_device_once(monkeypatch):
    net, reads = nn.Linear(2, 3), []
    trainer = Trainer(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    trainer.compile(nn.CrossEntropyLoss(), optimizer, None, 0.1, metrics=["acc"], grad_accumulation_steps=3)
    batches = [(torch.randn(4, 2), torch.tensor([0, 1, 2, 0]))] * 15
    for name in ("item", "tolist", "__float__", "__bool__", "__int__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, read=read: reads.append(read) or read(self))
    trainer.fit(batches[:3])  # The loss checks itself once.
    reads.clear()
    trainer.fit(batches)
    assert len(reads) == 5


class OwnForward(Trainer):
    def train_step(self, X, y):
        output = self.module(X)
        return output, output.mean(), {}


class OwnForwardAndBackward(Trainer):
    def train_step(self, X, y):
        output = self.module(X)
        return output, self.loss_backward(output.mean()), {}


class OwnBackward(Trainer):
    def loss_backward(self, loss):
        loss.backward()
        return loss


class DelegatingBackward(Trainer):
    def loss_backward(self, loss):
        return super().loss_backward(loss)


class OwnStep(Trainer):
    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


@pytest.mark.parametrize("kind", [OwnForward, OwnForwardAndBackward, OwnBackward, DelegatingBackward, OwnStep])
def test_overridden_steps_stay_exact(kind):
    assert weight_of(fitted([[4], [1, 1, 1]], 2, {"epochs": 2}, kind=kind)[0]) == -3.5


def test_a_raw_backward_in_train_step_is_refused_only_where_it_would_be_wrong():
    class Raw(Trainer):
        def train_step(self, X, y):
            (loss := self.module(X).mean()).backward()
            return None, loss, {}

    assert weight_of(fitted([[4], [1, 1, 1]], 1, kind=Raw)[0]) == -5
    with pytest.raises(InputError, match="loss_backward"):
        fitted([[4], [1, 1, 1]], 2, kind=Raw)


def test_a_stop_request_takes_effect_at_once():
    class Stop(Callback):
        def on_batch_end(self, global_step, local_step, logs):
            self.trainer.stop_training = global_step == 1

    trainer = toy_trainer()
    history = trainer.fit(toy_batches(*[[1]] * 5), epochs=3, callbacks=Stop(), verbose=0)
    assert (weight_of(trainer), len(history.epoch)) == (-2, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [False, "bf16", "fp16"])
def test_the_toy_on_a_gpu(precision):
    trainer = toy_trainer(grad_accumulation_steps=2, mixed_precision=precision)
    trainer.module.cuda()
    trainer.fit(toy_batches([4], [1, 1, 1]), verbose=0)
    assert weight_of(trainer) == -1.75
