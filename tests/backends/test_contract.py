"""What every back end promises, on two real ranks."""

import os
import signal
from functools import partial

import pytest
import torch
from rank_models import (
    Tagger,
    VectorToy,
    adamw,
    assert_near,
    backend_for,
    error_of,
    rank,
    tagged,
    tagger_on,
    toy_on,
    toy_weight,
    train_tagger,
    weights_of,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from toys import Recorder, Toy, assert_identical, counting_reruns, toy_batches

from stoker import Callback, EarlyStopping, Trainer, get_scheduler

pytestmark = pytest.mark.slow


def fit_toy(backend, per_rank, kind=VectorToy, **options):
    trainer, recorder = toy_on(backend, kind, **options), Recorder()
    trainer.fit(toy_batches(*per_rank[rank()]), verbose=0, callbacks=recorder)
    return toy_weight(trainer), [update["loss"] for update in recorder.updates]


@pytest.mark.parametrize("kind", [Toy, VectorToy])
def test_ranks_are_weighted_by_their_counts(pair, backend, kind):
    assert pair(fit_toy, backend, [[[4]], [[1, 1, 1]]], kind) == [(-1.75, [0.0])] * 2


def test_clipping_comes_after_the_exchange(pair, backend):
    assert pair(fit_toy, backend, [[[10]], [[-10]]], clip_grad_norm=1) == [(0.0, [0.0])] * 2


def test_nothing_is_clipped_unless_asked(pair, backend):
    assert pair(fit_toy, backend, [[[100]], [[300]]]) == [(-200.0, [0.0])] * 2


@pytest.fixture(scope="module")
def plain_loop():
    """The tagger trained with none of stoker's engine, on whole updates of 8 rows."""
    torch.manual_seed(0)
    net, norms, losses = Tagger(), [], []
    optimizer = adamw(net)
    scheduler = get_scheduler("warmupcosine", optimizer, 2, 8)
    loader = DataLoader(tagged(), 8, shuffle=True, generator=torch.Generator().manual_seed(2))
    for ids, labels in [*loader, *loader]:
        optimizer.zero_grad()
        (loss := F.cross_entropy(net(ids), labels)).backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(net.parameters(), 1.0).item())
        optimizer.step()
        scheduler.step()
    assert max(norms) > 1
    return {"weights": net.state_dict(), "losses": losses, "norms": norms}


def test_two_ranks_end_on_the_weights_of_a_plain_loop(pair, backend, plain_loop):
    first, second = pair(train_tagger, backend)
    assert_near(first["weights"], plain_loop["weights"])
    assert torch.equal(first["outputs"], second["outputs"])
    assert first["logs"] == second["logs"]
    assert [logs["loss"] for logs in first["logs"]] == pytest.approx(plain_loop["losses"], abs=1e-5)
    assert [logs["grad_norm"] for logs in first["logs"]] == pytest.approx(plain_loop["norms"], abs=1e-4)


def test_activations_are_recomputed_when_asked_and_nothing_else_changes(pair, backend):
    noisy = partial(Tagger, dropout=0.3)
    kept, reruns = pair(counting_reruns, train_tagger, backend, model=noisy)[0]
    assert reruns == 0
    recomputed, reruns = pair(counting_reruns, train_tagger, backend, model=noisy, activation_checkpointing=True)[0]
    assert reruns > 0
    assert_near(recomputed["weights"], kept["weights"], 1e-6)


def test_resume_is_exact(pair, backend, tmp_path):
    noisy = partial(Tagger, dropout=0.3)
    unbroken = pair(train_tagger, backend, model=noisy)[0]
    for step in (2, 3, 4):
        pair(train_tagger, backend, tmp_path, crash_at=step, model=noisy)
    resumed = pair(train_tagger, backend, tmp_path, model=noisy)[0]
    assert_identical(resumed["weights"], unbroken["weights"])
    assert resumed["logs"] == unbroken["logs"][4:]


@pytest.mark.parametrize("starts_alone", [False, True])
def test_a_run_moves_between_one_rank_and_two(pair, backend, tmp_path, starts_alone):
    def on_one(**options):
        return train_tagger("auto", tmp_path, batch_size=1, **options)

    def on_two(**options):
        return pair(train_tagger, backend, tmp_path, batch_size=1, **options)[0]

    unbroken = train_tagger("auto", batch_size=1)
    begin, go_on = (on_one, on_two) if starts_alone else (on_two, on_one)
    first, rest = begin(crash_at=3), go_on()
    assert first["rows"] + rest["rows"] == unbroken["rows"]
    assert_near(rest["weights"], unbroken["weights"])


@pytest.mark.sweep
def test_a_run_moves_from_back_end_to_back_end(pair, tmp_path, plain_loop):
    for step, backend in enumerate(["fsdp", "zero3", "ddp", "zero2", "fsdp"], start=1):
        pair(train_tagger, backend, tmp_path, crash_at=step)
    assert_near(pair(train_tagger, "accelerate", tmp_path)[0]["weights"], plain_loop["weights"])


def score_first_right(backend, size, batch_size):
    net = nn.Linear(2, 2)
    net.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    trainer, seen = Trainer(net), []
    trainer.compile(F.cross_entropy, torch.optim.SGD(net.parameters()), metrics=["acc"], backend=backend_for(backend))
    data = TensorDataset(torch.tensor([[1.0, 0.0]] * size), (torch.arange(size) > 0).long())
    scores = trainer.evaluate(DataLoader(data, batch_size), on_batch=lambda X, y, output: seen.extend(y))
    return scores["acc"], sum(trainer.world.gather(len(seen)))


@pytest.mark.parametrize(("size", "batch_size", "accuracy"), [(5, 1, 0.2), (5, 2, 0.2), (1, 1, 1.0)])
def test_evaluation_sees_each_example_once(pair, backend, size, batch_size, accuracy):
    assert pair(score_first_right, backend, size, batch_size) == [(pytest.approx(accuracy), size)] * 2


def fit_uneven(backend):
    own = toy_batches(*[[[1], [2], [3]], [[4], [5]]][rank()])
    trainer, seen = toy_on(backend), []
    trainer.fit(own, verbose=0)
    loss = trainer.evaluate(own, on_batch=lambda X, y, output: seen.extend(X))["loss"]
    return toy_weight(trainer), loss, sum(trainer.world.gather(len(seen)))


def test_ranks_with_three_and_two_batches_end_together(pair, backend):
    weight = -(2.5 + 3.5 + 3)
    assert pair(fit_uneven, backend) == [(weight, weight * 3, 5)] * 2


class OnSecondRank(Callback):
    def __init__(self, action):
        self.action = action

    def on_batch_end(self, global_step, local_step, logs):
        if rank() == 1 and global_step == 1:
            if self.action == "stop":
                self.trainer.stop_training = True
            else:
                os.kill(os.getpid(), signal.SIGTERM)


def stop_second_rank(backend, action, run_dir=None):
    trainer, status = toy_on(backend), 0
    try:
        trainer.fit(toy_batches(*[[1]] * 10), verbose=0, callbacks=OnSecondRank(action), run_dir=run_dir)
    except SystemExit as stop:
        status = stop.code
    return trainer.steps_done, toy_weight(trainer), status


def test_a_stop_request_on_one_rank_stops_both(pair, backend):
    assert pair(stop_second_rank, backend, "stop") == [(2, -2.0, 0)] * 2


def test_sigterm_on_one_rank_makes_both_save_and_exit(pair, backend, tmp_path):
    assert pair(stop_second_rank, backend, "signal", tmp_path) == [(2, -2.0, 128 + signal.SIGTERM)] * 2
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def meet_nan(backend, on_nonfinite, run_dir):
    trainer = toy_on(backend, on_nonfinite=on_nonfinite, grad_accumulation_steps=2)
    values = [1, 1, 2, 2, 4, 4] if rank() == 0 else [1, 1, float("nan"), 2, 4, 4]
    error = error_of(trainer.fit, toy_batches(*([value] for value in values)), verbose=0, run_dir=run_dir, save_steps=1)
    return toy_weight(trainer), error


@pytest.mark.parametrize(
    ("on_nonfinite", "weight", "message"),
    [("stop", -1.0, "not finite at step 2"), ("skip", -5.0, "no error"), ("rollback", -5.0, "no error")],
)
def test_nan_on_one_rank_is_met_by_both(pair, backend, tmp_path, on_nonfinite, weight, message):
    for found, error in pair(meet_nan, backend, on_nonfinite, tmp_path):
        assert found == weight
        assert message in error


def start_unseeded(backend):
    torch.manual_seed(rank())
    net = Tagger()
    trainer = Trainer(net)
    trainer.compile(nn.CrossEntropyLoss(), adamw(net), backend=backend_for(backend))
    return trainer.predict(tagged().tensors[0])


def test_all_ranks_start_from_the_weights_of_the_first(pair, backend):
    torch.manual_seed(0)
    expected = Tagger()(tagged().tensors[0])
    assert_near(pair(start_unseeded, backend), [expected] * 2)


def fit_with_batch_norm(backend, **options):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1))
    trainer, X = Trainer(net), torch.randn(16, 3)
    trainer.compile(nn.MSELoss(), torch.optim.SGD(net.parameters(), lr=0.1), backend=backend_for(backend), **options)
    trainer.fit(DataLoader(TensorDataset(X, X[:, :1]), 4), verbose=0)
    return trainer.predict(X), net[0][1].num_batches_tracked.item()


def test_ranks_share_their_batch_statistics_and_count_each_batch_once(pair, backend):
    results = pair(counting_reruns, fit_with_batch_norm, backend, activation_checkpointing=True)
    ((first, batches), reruns), ((second, _), _) = results
    assert reruns > 0
    assert torch.equal(first, second)
    assert batches == 2


def fit_a_block_that_reads_the_data(backend):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4)), nn.Linear(4, 1))
    trainer, X = Trainer(net), torch.randn(16, 3)
    trainer.compile(nn.MSELoss(), torch.optim.SGD(net.parameters(), lr=0.1), backend=backend_for(backend))
    trainer.fit(DataLoader(TensorDataset(X, X[:, :1]), 16 // trainer.world.size), epochs=2, verbose=0)
    return trainer.predict(X)


def test_a_block_whose_input_has_no_gradient_is_trained(pair, backend):
    assert_near(pair(fit_a_block_that_reads_the_data, backend), [fit_a_block_that_reads_the_data("auto")] * 2)


class Squares(Callback):
    def on_before_update(self, logs):
        for name in ("gradient_pieces", "weight_pieces"):
            own = sum(piece.square().sum().item() for piece in getattr(self.trainer.backend, name)().values())
            logs[name] = sum(self.trainer.world.gather(own)) ** 0.5


def test_pieces_of_gradients_and_weights_add_up_over_the_ranks(pair, backend):
    alone, together = train_tagger("auto", callbacks=[Squares()]), pair(train_tagger, backend, callbacks=[Squares()])[0]
    for ours, theirs in zip(together["logs"], alone["logs"], strict=True):
        assert ours["gradient_pieces"] == pytest.approx(theirs["grad_norm"], abs=1e-4)
        assert ours["weight_pieces"] == pytest.approx(theirs["weight_pieces"], abs=1e-4)


def restore_best(backend):
    trainer = toy_on(backend)
    stopping = EarlyStopping("val_loss", patience=1, restore_best_weights=True)
    trainer.fit(toy_batches([1], [1]), epochs=5, verbose=0, validation_data=toy_batches([-1]), callbacks=stopping)
    restored = toy_weight(trainer)
    trainer.fit(toy_batches([2], [2]), verbose=0)
    return restored, toy_weight(trainer)


def test_restored_weights_reach_every_rank_and_are_trained_on(pair, backend):
    assert pair(restore_best, backend) == [(-1.0, -3.0)] * 2


def through_files(backend, folder):
    loader = DataLoader(tagged(), 2)
    first, second = tagger_on(backend), tagger_on(backend)
    first.fit(loader, verbose=0)
    first.save_to_checkpoint(*(folder / name for name in ("model.pt", "optimizer.pt", "scheduler.pt")))
    first.world.gather(None)
    second.resume_from_checkpoint(*(folder / name for name in ("model.pt", "optimizer.pt", "scheduler.pt")))
    for trainer in (first, second):
        trainer.fit(loader, verbose=0)
    return weights_of(first), weights_of(second)


def test_weight_and_optimizer_files_are_whole_and_plain(pair, backend, tmp_path):
    assert_identical(*pair(through_files, backend, tmp_path)[0])
    net = Tagger()
    net.load_state_dict(torch.load(tmp_path / "model.pt"))
    state = torch.load(tmp_path / "optimizer.pt")["state"]
    assert state[0]["exp_avg"].shape == net.embedding.weight.shape


def test_bf16_follows_fp32_and_saves_fp32(pair, backend, plain_loop, tmp_path):
    unbroken = pair(train_tagger, backend, mixed_precision="bf16")[0]
    losses = [logs["loss"] for logs in unbroken["logs"]]
    assert losses == pytest.approx(plain_loop["losses"], rel=0.03)
    assert losses != pytest.approx(plain_loop["losses"], abs=1e-5)
    assert {tensor.dtype for tensor in unbroken["weights"].values()} == {torch.float32}
    pair(train_tagger, backend, tmp_path, crash_at=2, mixed_precision="bf16")
    assert_identical(pair(train_tagger, backend, tmp_path, mixed_precision="bf16")[0]["weights"], unbroken["weights"])
