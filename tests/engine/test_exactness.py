"""Any split of a batch gives the update and the evaluation of the single batch."""

import copy
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.nn import functional as F

from stoker import Trainer

WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)
LOSSES = {
    "masked": (nn.CrossEntropyLoss(), None),
    "class weights": (nn.CrossEntropyLoss(weight=WEIGHTS, label_smoothing=0.1), None),
    "partial": (partial(F.cross_entropy, weight=WEIGHTS), None),
    "summed": (nn.CrossEntropyLoss(reduction="sum"), None),
    "opaque mean": (lambda output, y: F.cross_entropy(output, y), None),
    "opaque sum": (lambda output, y: F.cross_entropy(output, y, reduction="sum"), "sum"),
    "opaque weights": (lambda output, y: F.cross_entropy(output, y, WEIGHTS), lambda X, y: WEIGHTS[y[y >= 0]].sum()),
}


@st.composite
def split_labels(draw):
    rows = draw(
        st.lists(st.lists(st.sampled_from([-100, -100, 0, 1, 2]), min_size=3, max_size=3), min_size=1, max_size=8)
    )
    labels = torch.tensor([*rows, [1, -100, -100]])
    cuts = draw(st.sets(st.integers(1, len(rows))))
    return labels, [0, *sorted(cuts), len(labels)]


def assert_same_update(trainer, batches, reference, loss):
    loss.backward()
    history = trainer.fit(batches, verbose=0)
    assert history.history["loss"] == [pytest.approx(loss.item(), rel=1e-6)]
    for trained, start in zip(trainer.module.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(trained, start - start.grad, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("name", LOSSES)
@settings(max_examples=8)
@given(split=split_labels())
def test_any_split_equals_the_single_batch(name, split):
    (criterion, count), (y, cuts) = LOSSES[name], split
    torch.manual_seed(0)
    net, x = nn.Conv1d(2, 3, 1).double(), torch.randn(len(y), 2, 3).double()
    reference = copy.deepcopy(net)
    batches = [(x[start:stop], y[start:stop]) for start, stop in pairwise(cuts)]
    metrics = {"right": lambda output, y: (output.argmax(1) == y)[y >= 0].double().mean()}
    trainer = Trainer(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    trainer.compile(
        criterion,
        optimizer,
        metrics=(count is None and metrics) or None,
        grad_accumulation_steps=len(batches),
        count=count,
    )

    loss, scores = criterion(reference(x), y), trainer.evaluate(batches)
    assert scores["loss"] == pytest.approx(loss.item())
    if count is None:
        assert scores["right"] == pytest.approx(metrics["right"](reference(x), y).item())
    assert_same_update(trainer, batches, reference, loss)


def test_an_elementwise_loss_counts_elements_where_lengths_differ():
    torch.manual_seed(0)
    net, parts = nn.Linear(2, 1), [torch.randn(1, 5, 2), torch.randn(2, 1, 2)]
    reference, trainer = copy.deepcopy(net), Trainer(net)
    trainer.compile(nn.MSELoss(), torch.optim.SGD(net.parameters(), lr=1), grad_accumulation_steps=2)
    whole = torch.cat([part.reshape(-1, 2) for part in parts])
    assert_same_update(trainer, [(x, x[..., :1]) for x in parts], reference, F.mse_loss(reference(whole), whole[:, :1]))


@pytest.mark.slow
def test_a_transformers_model_trains_as_it_is_with_its_labels_shifted_once():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    shape = {
        "n_layer": 1,
        "n_head": 1,
        "n_embd": 8,
        "vocab_size": 9,
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
    }
    net, ids = GPT2LMHeadModel(GPT2Config(**shape)).eval(), torch.randint(9, (3, 6))
    labels = ids.clone()
    labels[0, 2:] = labels[1, 1:] = -100  # The second row's only label is lost to the shift.
    batches = [{"input_ids": ids[row : row + 1], "labels": labels[row : row + 1]} for row in range(3)]
    reference, trainer = copy.deepcopy(net), Trainer(net)
    trainer.compile(None, torch.optim.SGD(net.parameters(), lr=1), metrics="acc", grad_accumulation_steps=3)
    output = reference(input_ids=ids, labels=labels)
    hits = (output.logits[:, :-1].argmax(-1) == labels[:, 1:]).sum().item()
    assert trainer.evaluate(batches)["acc"] == hits / 6
    assert_same_update(trainer, batches, reference, output.loss)
