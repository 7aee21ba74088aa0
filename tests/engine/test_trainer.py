"""Loss forms, metrics, hooks, modes and loaders."""

import copy
import itertools
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import Recorder, mean_output, toy_batches, toy_trainer, weight_of

from stoker import BaseModel, Callback, InputError, Trainer
from stoker.callbacks.throughput import RateMeter, Throughput


def scored(batches, loss, metrics):
    trainer = Trainer(nn.Identity())
    trainer.compile(loss, metrics=metrics)
    return trainer.evaluate(batches)


@pytest.mark.parametrize(
    ("form", "term"), [(lambda loss, extra: {"loss": loss, "extra": extra}, "extra"), (lambda *both: both, "loss1")]
)
def test_further_loss_terms_are_logged_as_exact_means(form, term):
    trainer = toy_trainer(loss=lambda output, y: form(output.mean(), y.mean()), grad_accumulation_steps=2)
    history = trainer.fit([(x, x) for x, _ in toy_batches([4], [1, 1, 1])], verbose=0)
    assert (history.history[term], weight_of(trainer)) == ([1.75], -1.75)


def test_accuracy_covers_every_micro_batch_and_ignores_masked_labels():
    net = nn.Linear(2, 2, bias=False)
    nn.init.eye_(net.weight)
    trainer, right = Trainer(net), torch.tensor([[1.0, 0.0]])
    trainer.compile(
        nn.CrossEntropyLoss(), torch.optim.SGD(net.parameters(), 0), metrics="acc", grad_accumulation_steps=2
    )
    batches = [(right.repeat(4, 1), torch.tensor([0, 0, 0, -100])), (right, torch.tensor([1]))]
    history = trainer.fit(batches, validation_data=batches, verbose=0).history
    assert history["acc"] == history["val_acc"] == [0.75]


def test_accuracy_of_binary_logits():
    batches = [(torch.tensor([0.2, 0.3]), torch.tensor([1.0, 0.0])), (torch.tensor([-2.0]), torch.tensor([0.0]))]
    assert scored(batches, nn.BCEWithLogitsLoss(), "accuracy")["accuracy"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("columns", [1, 2])
def test_auc_is_over_scores_and_the_whole_set(columns):
    torch.manual_seed(0)
    scores, labels = torch.randint(-3, 4, (30,)).float(), torch.arange(30) // 15
    pairs = [
        (good > bad) + 0.5 * (good == bad)
        for good, bad in itertools.product(scores[15:].tolist(), scores[:15].tolist())
    ]
    output = scores if columns == 1 else torch.stack([torch.zeros(30), scores], 1)
    batches = list(zip(output.split(5), labels.split(5), strict=True))  # Each holds a single class.
    assert scored(batches, mean_output, ["auc"])["auc"] == pytest.approx(sum(pairs) / len(pairs))


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize(("outputs", "accuracy"), [([0.3, 0.2, -1, 0.4], 1), ([0.3, 0.2, 0.1, 0.6], 0.5)])
def test_whether_outputs_are_logits_does_not_depend_on_the_batch_size(size, outputs, accuracy):
    batches = list(zip(torch.tensor(outputs).split(size), torch.tensor([1.0, 1, 0, 1]).split(size), strict=True))
    assert scored(batches, mean_output, "acc") == {"loss": pytest.approx(sum(outputs) / 4), "acc": accuracy}


def test_regression_metrics_against_arithmetic():
    batches = [(torch.tensor([[3.0]]), torch.tensor([1.0])), (torch.tensor([[2.0], [1.0]]), torch.tensor([2.0, 2.0]))]
    scores = scored(batches, mean_output, ["mae", "mse", "mape", "msle"])
    msle = (torch.tensor([4 / 2, 3 / 3, 2 / 3]).log() ** 2).mean().item()
    assert scores == pytest.approx({"loss": 2, "mae": 1, "mse": 5 / 3, "mape": 250 / 3, "msle": msle})


@pytest.mark.slow
def test_functions_and_torchmetrics_objects_mix_in_one_list():
    from torchmetrics.classification import MulticlassF1Score

    torch.manual_seed(0)
    output, y = torch.randn(20, 3), torch.randint(3, (20,))
    metrics = [{"f1": MulticlassF1Score(3)}, lambda output, y: {"top": output.amax(1).mean()}]
    scores = scored(list(zip(output.split(7), y.split(7), strict=True)), nn.CrossEntropyLoss(), metrics)
    assert scores["f1"] == pytest.approx(MulticlassF1Score(3)(output, y).item())
    assert scores["top"] == pytest.approx(output.amax(1).mean().item())


def test_hooks_run_in_order_with_zero_based_steps():
    calls = []

    class Spy(Callback):
        pass

    for hook in (
        "train_begin",
        "epoch_begin",
        "batch_begin",
        "train_step_end",
        "batch_end",
        "dataloader_end",
        "epoch_end",
        "train_end",
    ):
        setattr(Spy, f"on_{hook}", lambda _, *given, hook=hook: calls.append((hook, *given[:-1])))
    toy_trainer(grad_accumulation_steps=2).fit(toy_batches([1], [1]), epochs=2, callbacks=[Spy()], verbose=0)

    def epoch(n):
        update = [("batch_begin", n, 0), ("train_step_end",), ("train_step_end",), ("batch_end", n, 0)]
        return [("epoch_begin", n, n), *update, ("dataloader_end",), ("epoch_end", n, n)]

    assert calls == [("train_begin",), *epoch(0), *epoch(1), ("train_end",)]


def test_with_steps_per_epoch_the_loader_carries_on_across_epochs():
    recorder = Recorder()
    toy_trainer().fit(toy_batches([1], [2], [3]), steps_per_epoch=2, epochs=3, callbacks=[recorder], verbose=0)
    assert [x.item() for x in recorder.micro_batches] == [1, 2, 3, 1, 2, 3]


def test_a_generator_works_and_can_be_replaced_when_it_runs_out():
    class Refill(Callback):
        def on_dataloader_end(self):
            self.trainer.train_dataloader = iter(toy_batches([10]))

    trainer = toy_trainer()
    trainer.fit(iter(toy_batches([1], [2])), epochs=2, callbacks=[Refill()], verbose=0)
    assert weight_of(trainer) == -13
    with pytest.raises(InputError, match="generator"):
        trainer.fit(iter(toy_batches([1])), epochs=2, verbose=0)


@pytest.mark.parametrize("afterwards", ["eval", "train"])
def test_a_module_that_the_user_put_in_eval_mode_stays_so(afterwards):
    net, seen = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2).eval(), nn.Dropout()), set()

    class Careless(Callback):
        def on_batch_end(self, global_step, local_step, logs):
            getattr(self.model, afterwards)()

        def on_train_step_end(self):
            seen.add((net[1].training, net[2].training))

    trainer, batches = Trainer(net), [(torch.randn(4, 2), torch.randn(4, 2))] * 2
    trainer.compile(nn.MSELoss(), torch.optim.SGD(net.parameters(), 0.1))
    trainer.fit(batches, epochs=2, validation_data=batches, callbacks=[Careless()], verbose=0)
    assert seen == {(False, True)}


@pytest.mark.parametrize("is_trainable", [True, False])
def test_a_pretrained_part_that_was_loaded_in_eval_mode_trains_unless_it_is_frozen(is_trainable):
    class Backbone(nn.Linear):
        @classmethod
        def from_pretrained(cls):
            return cls(2, 2).eval()

    net = nn.Sequential(Backbone.from_pretrained().requires_grad_(is_trainable), nn.Linear(2, 2))
    trainer = Trainer(net)
    trainer.compile(nn.MSELoss(), torch.optim.SGD(net.parameters(), 0.1))
    trainer.fit([(torch.ones(1, 2), torch.ones(1, 2))], verbose=0)
    assert net[0].training == is_trainable


def test_predict_spreads_inputs_and_restores_the_mode():
    class Two(nn.Module):
        def forward(self, a, b, scale=1):
            return nn.functional.dropout(a + b, training=self.training) * scale

    trainer, one = Trainer(Two()), torch.ones(8)
    assert torch.equal(trainer.predict(one, one), 2 * one)
    assert torch.equal(trainer.predict([one, one], scale=2), 4 * one)
    assert torch.equal(trainer.predict(a=one, b=one), 2 * one)
    assert trainer.module.training


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: toy_trainer(metrics=["acuracy"]), "Did you mean accuracy"),
        (lambda: toy_trainer(grad_acumulation_steps=2), "Did you mean grad_accumulation_steps"),
        (lambda: toy_trainer(mixed_precision="int8"), "bf16"),
        (lambda: toy_trainer(count="tokens"), "examples"),
        (lambda: Trainer(nn.Linear(1, 1)).fit([]), "Call compile"),
        (lambda: toy_trainer().fit(toy_batches([1]), save_steps=1), "run_dir"),
        (lambda: toy_trainer().fit([(1, 2, 3)], verbose=0), "group them"),
        (lambda: toy_trainer(loss=lambda output, _: output).fit(toy_batches([1, 2]), verbose=0), "reduction"),
        (lambda: toy_trainer().evaluate([]), "empty"),
        (lambda: toy_trainer(loss=nn.MSELoss()).evaluate([{"x": torch.ones(2)}]), "under one of"),
        (lambda: toy_trainer(loss=None, count="whole_batch"), "Give loss="),
        (lambda: toy_trainer(scheduler_interval="batch"), "'epoch'"),
    ],
)
def test_a_wrong_argument_says_what_to_do(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.slow
@pytest.mark.sweep
def test_importing_every_public_name_changes_nothing_in_the_process():
    script = """
import os, signal, sys, stoker
assert "torch" not in sys.modules
import torch
def state():
    patched = dict(vars(torch.nn.Module)), dict(os.environ), signal.getsignal(signal.SIGINT)
    return patched, torch.get_num_threads(), torch.initial_seed()
before = state()
for name in stoker.__all__:
    getattr(stoker, name)
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_predict_step_shapes_what_predict_returns():
    class Doubles(Trainer):
        def predict_step(self, X):
            return 2 * super().predict_step(X)

    class DoublesItself(BaseModel):
        def predict_step(self, X):
            return 2 * super().predict_step(X)

    net, x = nn.Linear(2, 3), torch.randn(5, 2)
    for trainer in (Doubles(net), DoublesItself(net)):
        torch.testing.assert_close(trainer.predict(x), 2 * net(x))
        torch.testing.assert_close(trainer.predict(DataLoader(x, 2)), 2 * net(x))


def weighted_error(output, y, weight):
    return ((output - y).square() * weight).sum() / weight.sum()


class TakesATuple(Trainer):
    def train_step(self, X, y):
        return (output := self.module(X)), weighted_error(output, *y), {}

    eval_step = train_step


class TakesEachPart(Trainer):
    def train_step(self, X, y, weight):
        return (output := self.module(X)), weighted_error(output, y, weight), {}

    eval_step = train_step


@pytest.mark.parametrize("kind", [TakesATuple, TakesEachPart])
def test_batches_with_weights_reach_overridden_steps_and_count_by_those(kind):
    torch.manual_seed(0)
    net, x, y, weight = nn.Linear(2, 1), torch.randn(9, 2), torch.randn(9, 1), torch.rand(9, 1)
    loader = DataLoader(TensorDataset(x, y, weight), 4)
    (gradient,) = torch.autograd.grad(weighted_error(net(x), y, weight), net.bias)
    expected = net.bias.detach() - gradient
    trainer = kind(net)
    trainer.compile(None, torch.optim.SGD(net.parameters(), 1), grad_accumulation_steps=3)
    history = trainer.fit(loader, validation_data=loader, verbose=0).history
    torch.testing.assert_close(net.bias, expected)
    assert history["val_loss"] == [pytest.approx(weighted_error(net(x), y, weight).item())]


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), lambda output, y: nn.functional.cross_entropy(output, y)])
@pytest.mark.parametrize("keys", [("input", "target"), ("image", "label"), ("x", "y")])
def test_a_dict_may_have_its_labels_under_other_usual_names(keys, loss):
    torch.manual_seed(0)
    net, x, y = nn.Linear(2, 3), torch.randn(6, 2), torch.tensor([0, 1, 2, -100, -100, 1])
    batches = [dict(zip(keys, pair, strict=True)) for pair in zip(x.split(3), y.split(3), strict=True)]
    expected = loss(net(x), y).item(), (net(x).argmax(1) == y).sum().item() / 4
    trainer = Trainer(net)
    trainer.compile(loss, torch.optim.SGD(net.parameters(), 1), metrics="acc", grad_accumulation_steps=2)
    history = trainer.fit(batches, verbose=0).history
    assert (*history["loss"], *history["acc"]) == pytest.approx(expected)


def test_a_dry_step_leaves_no_trace():
    torch.manual_seed(0)
    net, batch = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()).eval(), (torch.randn(4, 2),) * 2
    trainer = Trainer(net)
    trainer.compile(nn.MSELoss(), torch.optim.SGD(net.parameters(), 1))
    before = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    assert trainer.dry_step([batch, batch]) == 0
    torch.testing.assert_close((net.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert (net.training, net[0].weight.grad) == (False, None)
    assert trainer.dry_step([batch], step_optimizer=True) > 0
    assert not torch.equal(net[1].weight, before[0]["1.weight"])


def test_a_speed_in_tokens_counts_prompts_but_no_padding():
    class Model(nn.Embedding):
        def forward(self, input_ids, shift_labels, attention_mask=None):
            return super().forward(input_ids).mean()

    batch = {
        "input_ids": torch.ones(2, 4).long(),
        "shift_labels": torch.tensor([[-100, -100, 1, 1], [-100, 1, -100, -100]]),
    }
    masked = batch | {"attention_mask": torch.tensor([[1, 1, 1, 1], [0, 1, 0, 0]])}
    trainer, throughput, recorder = Trainer(net := Model(2, 2)), Throughput("tokens", 1), Recorder()
    throughput._meter = RateMeter(itertools.count().__next__)  # Each update takes a second.
    trainer.compile(None, torch.optim.SGD(net.parameters(), 1), self_check=False)
    trainer.fit([batch, masked], callbacks=[throughput, recorder], verbose=0)
    assert [(logs["tokens"], logs["tokens_per_sec"]) for logs in recorder.updates] == [(3, 6), (6, 5)]
