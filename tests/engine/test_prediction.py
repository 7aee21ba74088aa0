"""`predict(loader)` gives every example's output once, in order."""

from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from stoker import Trainer

X = torch.arange(21.0).view(7, 3)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Heads(NamedTuple):
    first: torch.Tensor
    rest: dict


@pytest.mark.parametrize("data", [X, TensorDataset(X), TensorDataset(X, torch.full((7,), -100))])
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "drop_last": True}])
def test_a_training_loader_is_predicted_whole_and_in_order(data, options):
    net = nn.Sequential(nn.Dropout(0.9))
    random_state = torch.get_rng_state()
    assert torch.equal(Trainer(net).predict(DataLoader(data, 3, **options)), X)
    assert net.training
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("batch_size", [1, 2, 3, 7])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, :1].squeeze(),
        lambda x: Heads(x[:, 0], {"rest": x[:, 1:]}),
        lambda x: [x + 1, x + 2],
        lambda x: [{"boxes": row[: int(row[0]) % 2 + 1]} for row in x],
        lambda x: x.numpy(),
    ],
    ids=["squeezed", "nested", "heads", "detections", "array"],
)
def test_outputs_of_any_form_are_joined_as_one_batch_would_give_them(function, batch_size):
    torch.testing.assert_close(Trainer(Function(function)).predict(DataLoader(X, batch_size)), function(X))


def test_a_recurrent_state_is_joined_along_its_own_batch_axis():
    net = nn.LSTM(1, 5, num_layers=2, batch_first=True)
    torch.testing.assert_close(Trainer(net).predict(DataLoader(X[..., None], 2)), net(X[..., None]))


def test_batches_of_different_lengths_are_padded_at_the_end():
    rows = [torch.ones(length) for length in (1, 2, 4)]
    loader = DataLoader(rows, 2, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))
    scores, ids = Trainer(Function(lambda x: (x, x.long()))).predict(loader)
    assert ids.tolist() == [[1, 0, -100, -100], [1, 1, -100, -100], [1, 1, 1, 1]]
    assert torch.equal(scores.isnan(), ids == -100)


@pytest.mark.slow
def test_a_transformers_output_keeps_its_class():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=21, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0))
    output = Trainer(model).predict(DataLoader([{"input_ids": ids, "labels": ids} for ids in X.long()], 3))
    torch.testing.assert_close(output.logits, model.eval()(X.long()).logits)
    assert output.loss is None
