"""BaseModel, add_trainer and the dataset bases."""

import copy
import pickle

import pytest
import torch
from small_fits import batches, small_trainer, weights
from torch import nn
from torch.utils.data import DataLoader

from stoker import BaseModel, Callback, IterDataset, LambdaCallback, ListDataset, add_trainer
from stoker.runtime.errors import InputError


class Net(BaseModel):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, X):
        return self.layer(X)


def compiled(model, loss=None, **options):
    model.compile(loss or nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), **options)
    return model


@pytest.mark.parametrize("wrap", [BaseModel, add_trainer])
def test_a_module_that_trains_itself_reaches_the_trainers_weights(wrap):
    reference = small_trainer()
    reference.fit(batches(), epochs=2, verbose=0)
    inner = small_trainer().unwrap_model()
    model = compiled(wrap(inner))
    model.fit(batches(), epochs=2, verbose=0)
    torch.testing.assert_close(inner.state_dict(), weights(reference), atol=0, rtol=0)
    assert (model.global_step, model.epoch, model.total_steps, model.device.type) == (7, 1, 8, "cpu")


def test_nothing_of_the_trainer_enters_the_state_dict_or_a_copy():
    model = compiled(Net(), nn.CrossEntropyLoss(weight=torch.ones(3)))
    model.fit(iter(batches()), verbose=0)
    model.criterion = nn.CrossEntropyLoss(weight=torch.ones(3))
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]
    assert copy.deepcopy(model).optimizer is None


def test_a_model_may_use_the_trainers_names_for_its_own_parts():
    class Clashing(BaseModel):
        def __init__(self):
            super().__init__()
            self.output, self.step, self.loss = nn.Linear(4, 3), nn.Tanh(), nn.Parameter(torch.ones(1))
            self.add_module("criterion", nn.Identity())
            self.register_buffer("global_step", torch.zeros(()))
            self.scheduler, self.batch_size, self.device = "noise schedule", 99, "mine"

        def forward(self, X):
            self.global_step += 10
            return self.criterion(self.step(self.output(X))) * self.loss

    model = compiled(Clashing())
    model.fit(batches(), verbose=0)
    assert sorted(model.state_dict()) == ["global_step", "loss", "output.bias", "output.weight"]
    assert (model.global_step, model.scheduler, model.batch_size, model.device) == (40, "noise schedule", 99, "mine")
    assert model.loss != 1


def test_overridden_steps_are_called_and_can_call_their_base():
    calls = []

    class Traced(Net):
        def train_step(self, X, y):
            calls.append("train_step")
            return super().train_step(X, y)

        def loss_backward(self, loss):
            calls.append("loss_backward")
            return BaseModel.loss_backward(self, loss)

        def step(self):
            calls.append("step")
            super().step()

    model = compiled(Traced(), grad_accumulation_steps=2, self_check=False)
    before = model.layer.weight.clone()
    model.fit(batches(2), verbose=0)
    assert calls == ["train_step", "loss_backward"] * 2 + ["step"]
    assert not torch.equal(model.layer.weight, before)


def test_setting_stop_training_on_the_model_stops_at_once():
    model = compiled(Net())
    model.fit(batches(), callbacks=LambdaCallback(on_batch_end=lambda *_: setattr(model, "stop_training", True)))
    assert model.steps_done == 1


def test_a_callback_reaches_the_models_own_members_through_its_trainer():
    class Peek(Callback):
        def on_train_end(self, logs):
            self.seen = self.trainer.layer

    model, peek = compiled(Net()), Peek()
    model.fit(batches(1), callbacks=peek, verbose=0)
    assert peek.seen is model.layer


class Opinionated(nn.Linear):
    def predict(self, X):
        return "its own"


def test_add_trainer_leaves_own_methods_unless_included_and_omits_excluded_ones():
    X = torch.ones(1, 4)
    assert add_trainer(Opinionated(4, 3)).predict(X) == "its own"
    assert add_trainer(Opinionated(4, 3), include="predict").predict(X).shape == (1, 3)
    assert not hasattr(add_trainer(Opinionated(4, 3), exclude=["save_weights"]), "save_weights")
    assert not hasattr(Opinionated(4, 3), "fit")
    with pytest.raises(InputError, match="Did you mean predict"):
        add_trainer(Opinionated(4, 3), include="predcit")


def test_a_module_with_a_trainer_added_can_be_pickled():
    model = compiled(add_trainer(Opinionated(4, 3)))
    restored = compiled(pickle.loads(pickle.dumps(model)))
    assert isinstance(restored, Opinionated)
    assert restored.evaluate(batches()) == model.evaluate(batches())


def test_list_dataset_takes_data_or_what_load_data_reads(tmp_path):
    class Words(ListDataset):
        @staticmethod
        def load_data(path):
            return path.read_text().split()

    (tmp_path / "words.txt").write_text("a b c")
    assert list(Words(tmp_path / "words.txt")) == list(ListDataset(data=["a", "b", "c"])) == list(ListDataset([*"abc"]))
    with pytest.raises(InputError, match="needs examples"):
        ListDataset()


@pytest.mark.parametrize("workers", [0, 2])
def test_iter_dataset_gives_each_line_once_with_any_number_of_workers(tmp_path, workers):
    (tmp_path / "a.txt").write_bytes("一\r\nb\r\n".encode("utf-8-sig"))
    (tmp_path / "b.txt").write_text("c\n")
    lines = DataLoader(IterDataset([tmp_path / "a.txt", tmp_path / "b.txt"]), batch_size=None, num_workers=workers)
    assert list(lines) == ["一\n", "b\n", "c\n"]
