"""Validation every so many updates, on named sets, through `eval_step`, and with averaged weights."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from toys import Crash, CrashAt, assert_identical, rows_of, toy_batches, toy_trainer, weight_of

from stoker import (
    BaseModel,
    Callback,
    Checkpoint,
    EarlyStopping,
    Evaluator,
    InputError,
    Logger,
    ReduceLROnPlateau,
    Trainer,
    WeightAveraging,
)
from stoker.runtime.weights import read_weights


def labelled(rows, seed, batch_size=4):
    x = torch.randn(rows, 3, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(x, x.argmax(1)), batch_size)


def classifier(kind=Trainer, **options):
    torch.manual_seed(0)
    net = nn.Linear(3, 3)
    trainer = kind(net)
    trainer.compile(nn.CrossEntropyLoss(), torch.optim.SGD(net.parameters(), lr=0.5), bar=None, **options)
    return trainer


def plain_weights(loader, epochs=1):
    """The weights after each update of a plain loop."""
    torch.manual_seed(0)
    net = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    for x, y in [*loader] * epochs:
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
        yield copy.deepcopy(net.state_dict())


def loss_with(weights, loader):
    x, y = loader.dataset.tensors
    return pytest.approx(F.cross_entropy(F.linear(x, weights["weight"], weights["bias"]), y).item(), rel=1e-5)


def test_named_sets_are_scored_every_few_updates_across_accumulation_and_a_resume(tmp_path):
    sets = {"news": labelled(7, 1), "code": labelled(10, 2)}

    def fit(*callbacks):
        trainer = classifier(metrics=["acc"], grad_accumulation_steps=2)
        options = {"validation_data": sets, "eval_steps": 2, "run_dir": tmp_path, "save_steps": 3}
        return trainer.fit(labelled(40, 0), epochs=2, callbacks=callbacks, **options)

    with pytest.raises(Crash):
        fit(CrashAt(4))
    history = fit().history
    weights = list(plain_weights(labelled(40, 0, 8), 2))
    scored = {row["step"]: row for row in rows_of(tmp_path) if "eval/news_loss" in row}
    assert list(scored) == [2, 4, 5, 6, 8, 10]
    for step, row in scored.items():
        for name, loader in sets.items():
            assert row[f"eval/{name}_loss"] == loss_with(weights[step - 1], loader)
    assert history["val_code_acc"] == [scored[5]["eval/code_acc"], scored[10]["eval/code_acc"]]


def rising_validation_loss(callbacks, steps=10):
    """The weight falls by 1 with each update, and the validation loss is minus the weight."""
    trainer = toy_trainer(bar=None)
    trainer.fit(toy_batches(*[[1]] * steps), validation_data=toy_batches([-1]), eval_steps=2, callbacks=callbacks)
    return trainer


@pytest.mark.parametrize("method", ["epoch", "step"])
def test_watchers_of_a_validation_score_act_on_each_validation(method, tmp_path):
    stopped = rising_validation_loss([EarlyStopping("val_loss", patience=2, method=method, restore_best_weights=True)])
    assert (stopped.steps_done, weight_of(stopped)) == (6, -2)

    slowed = rising_validation_loss([ReduceLROnPlateau("val_loss", 0.5, patience=2, method=method)])
    assert slowed.optimizer.param_groups[0]["lr"] == 0.25

    saving = {"method": method, "step_interval": 3}
    best = Evaluator("val_loss", model_path=tmp_path / "best-{step}.pt", **saving)
    kept = Checkpoint(tmp_path / "kept-{val_loss:.0f}.pt", monitor="val_loss", max_save_count=2, **saving)
    rising_validation_loss([best, kept])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best-2.pt", "kept-2.pt", "kept-4.pt"]


def test_a_text_log_has_the_validations_within_an_epoch(tmp_path):
    rising_validation_loss([Logger(tmp_path / "log")], steps=5)
    assert (tmp_path / "log").read_text().count("val_loss") == 3


def test_the_best_weights_return_when_the_epochs_run_out_first():
    trainer = toy_trainer(bar=None)
    stopping = EarlyStopping("val_loss", patience=9, restore_best_weights=True)
    trainer.fit(toy_batches([1]), epochs=3, validation_data=toy_batches([-1]), callbacks=[stopping])
    assert weight_of(trainer) == -1


X, Y = np.zeros((8, 3), np.float32), np.zeros(8, np.int64)


@pytest.mark.parametrize(
    ("arguments", "keywords", "remedy"),
    [
        ((X, Y), {}, "TensorDataset"),
        ((torch.tensor(X), torch.tensor(Y)), {"epochs": 2}, "TensorDataset"),
        ((X.tolist(), Y.tolist()), {}, "TensorDataset"),
        (((X, Y),), {}, "TensorDataset"),
        ((labelled(8, 0),), {"validation_data": (X, Y)}, "TensorDataset"),
        ((labelled(8, 0),), {"validation_data": (torch.tensor(X), torch.tensor(X))}, "TensorDataset"),
        ((labelled(8, 0),), {"validation_data": {"a": (torch.tensor(X), torch.tensor(Y))}}, "TensorDataset"),
        ((labelled(8, 0),), {"validation_data": {"input": torch.tensor(X)}}, "put it in a list"),
        ((labelled(8, 0),), {"validation_data": [labelled(8, 1), labelled(8, 2)]}, "Pass a dict"),
        ((labelled(8, 0),), {"validation_data": [list(labelled(8, 1))] * 2}, "Pass a dict"),
        ((labelled(8, 0),), {"validation_data": [(torch.tensor(X),) * 3]}, "override eval_step"),
        ((labelled(8, 0),), {"eval_steps": 2}, "validation_data"),
    ],
)
def test_arrays_are_refused_before_training_with_the_line_to_write(arguments, keywords, remedy):
    trainer = classifier()
    with pytest.raises(InputError, match=remedy):
        trainer.fit(*arguments, **keywords)
    assert trainer.steps_done == 0


def test_on_batch_sees_a_batch_that_has_no_target():
    x, y = labelled(64, 0).dataset.tensors
    y[8:16] = -100
    seen = []
    trainer = classifier()
    scores = trainer.evaluate(DataLoader(TensorDataset(x, y), 8), on_batch=lambda X, y, output: seen.append(output))
    torch.testing.assert_close(torch.cat(seen), trainer.predict(x))
    assert scores["loss"] == pytest.approx(F.cross_entropy(trainer.predict(x), y).item())


class PlusTen(Trainer):
    def train_step(self, X, y):
        output, loss, detail = super().train_step(X, y)
        return output, loss + 10, detail


class BothPlusTen(PlusTen):
    def eval_step(self, X, y):
        output, loss, _ = super().eval_step(X, y)
        return output, loss + 10, {"plain": loss}


class HandsOn(Trainer):
    def train_step(self, X, y):
        output = self.module(X)
        return output, F.cross_entropy(output, y), {}


@pytest.mark.parametrize(("kind", "offset", "lines"), [(PlusTen, 0, 1), (BothPlusTen, 10, 0), (HandsOn, 0, 0)])
def test_training_and_validation_agree_or_a_line_names_eval_step(kind, offset, lines, capsys):
    trainer = classifier(kind)
    history = trainer.fit(labelled(8, 0), epochs=2, validation_data=labelled(7, 1)).history
    assert history["val_loss"][-1] - offset == loss_with(trainer.state_dict(), labelled(7, 1))
    assert capsys.readouterr().err.count("eval_step") == lines


def test_steps_with_a_loss_of_their_own_are_counted_by_that_loss():
    class OnlyClassZero(Trainer):
        def eval_step(self, X, y):
            output = self.module(X)
            return output, F.cross_entropy(output[y == 0], y[y == 0]), {}

        def train_step(self, X, y):
            return self.eval_step(X, y)

    split, whole = classifier(OnlyClassZero, grad_accumulation_steps=4), classifier(OnlyClassZero)
    split.fit(labelled(32, 0, 8))
    whole.fit(labelled(32, 0, 32))
    torch.testing.assert_close(split.state_dict(), whole.state_dict())
    assert split.evaluate(labelled(30, 1, 4)) == pytest.approx(whole.evaluate(labelled(30, 1, 30)))


def one_argument(self, batch):
    raise AssertionError


def accuracy_only(self, X, y):
    return {"acc": 1.0}


@pytest.mark.parametrize("own", [one_argument, accuracy_only])
@pytest.mark.parametrize("base", [Trainer, BaseModel])
def test_an_eval_step_that_is_for_other_ends_is_named(own, base):
    trainer = type("Own", (base,), {"eval_step": own})(classifier().module)
    trainer.compile(nn.CrossEntropyLoss())
    with pytest.raises(InputError, match=r"eval_step must.*rename it"):
        trainer.evaluate(labelled(7, 1))


def test_a_module_that_trains_itself_may_override_eval_step():
    class Doubled(BaseModel):
        def eval_step(self, X, y):
            output, loss, detail = super().eval_step(X, y)
            return output, 2 * loss, detail

    model = Doubled(classifier().module)
    model.compile(nn.CrossEntropyLoss())
    assert model.evaluate(labelled(7, 1))["loss"] / 2 == loss_with(model.module.state_dict(), labelled(7, 1))


def plain_averages(weights, decay):
    average = None
    for updates, latest in enumerate(weights):
        kept = min(decay, updates / (updates + 9))
        average = {name: kept * (average or latest)[name] + (1 - kept) * value for name, value in latest.items()}
        yield average


def test_validation_and_saved_models_use_the_average_across_accumulation_and_a_resume(tmp_path):
    def fit(*more):
        trainer = classifier(grad_accumulation_steps=2)
        callbacks = [Checkpoint(tmp_path / "{epoch}.safetensors"), WeightAveraging(0.4), *more]
        options = {"validation_data": labelled(7, 1), "run_dir": tmp_path / "run", "save_steps": 3}
        return trainer, trainer.fit(labelled(40, 0), epochs=2, callbacks=callbacks, **options).history

    with pytest.raises(Crash):
        fit(CrashAt(7))
    trainer, history = fit()
    averages = list(plain_averages(plain_weights(labelled(40, 0, 8), 2), 0.4))
    assert history["val_loss"] == [loss_with(averages[step], labelled(7, 1)) for step in (4, 9)]
    torch.testing.assert_close(read_weights(tmp_path / "1.safetensors"), averages[4])
    torch.testing.assert_close(read_weights(tmp_path / "run/final/model.safetensors"), averages[9])
    assert_identical(fit()[0].state_dict(), trainer.state_dict())


def test_early_stopping_returns_to_the_best_average():
    stopping = EarlyStopping("val_loss", restore_best_weights=True)
    trainer = rising_validation_loss([stopping, WeightAveraging(0.5)])
    assert weight_of(trainer) == pytest.approx(0.1 * -1 + 0.9 * -2)


def test_a_mask_of_infinities_is_not_averaged():
    class Masks(Callback):
        def set_model(self, model):
            model.register_buffer("mask", torch.tensor([0, -torch.inf]))

    assert rising_validation_loss([Masks(), WeightAveraging()]).module.mask.tolist() == [0, -torch.inf]
