"""Losses and batches of less usual forms: each gives the update of one batch, or one line that says why not."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import default_collate

from stoker import Trainer

LENGTHS = (2, 3, 1, 8, 9, 9)


@pytest.fixture
def compare(capsys):
    def run(net, loss, rows, collate, size=2):
        """Whether the split update and a split evaluation equal one batch in a plain loop, and what was said."""
        reference = copy.deepcopy(net)
        whole = collate(rows)
        expected = loss(reference(whole[0]), whole[1]) if loss else reference(**whole)["loss"]
        expected.backward()
        parts = [collate(rows[first : first + size]) for first in range(0, len(rows), size)]
        trainer = Trainer(net)
        trainer.compile(loss, torch.optim.SGD(net.parameters(), 1), grad_accumulation_steps=len(parts))
        logged = trainer.fit(parts, verbose=0).history["loss"][0]
        pairs = zip(net.parameters(), reference.parameters(), strict=True)
        is_right = logged == pytest.approx(expected.item(), rel=1e-4)
        is_right &= all(torch.allclose(trained, start - start.grad, atol=1e-4) for trained, start in pairs)
        if loss:
            wider = trainer.evaluate([collate(rows[:-1]), collate(rows[-1:])])
            is_right &= wider["loss"] == pytest.approx(loss(net(whole[0]), whole[1]).item(), rel=1e-4)
        return is_right, capsys.readouterr().err

    torch.manual_seed(0)
    return run


def pad(rows):
    return pad_sequence(list(rows), batch_first=True)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("join", [pad, torch.cat])
def test_ctc(compare, join, reduction, size):
    def collate(rows):
        x, targets = zip(*rows, strict=True)
        return pad(x), (join(targets), torch.full((len(x),), 20), torch.tensor([len(each) for each in targets]))

    def loss(output, y):
        return F.ctc_loss(output.log_softmax(-1).transpose(0, 1), *y, reduction=reduction)

    rows = [(torch.randn(20, 4), torch.randint(1, 6, (length,))) for length in LENGTHS]
    assert compare(nn.Linear(4, 6), loss, rows, collate, size) == (True, "")


def packed(output, y):
    scores, labels = (pack_padded_sequence(each, y[1], True, False).data for each in (output, y[0]))
    return F.cross_entropy(scores, labels)


def masked_by_arange(output, y):
    mask = torch.arange(output.shape[1]) < torch.as_tensor(y[1])[:, None]
    return (F.cross_entropy(output.transpose(1, 2), y[0], reduction="none") * mask).sum() / mask.sum()


@pytest.mark.parametrize("kind", [list, torch.tensor])
@pytest.mark.parametrize("loss", [packed, masked_by_arange])
def test_a_mean_over_the_lengths_that_the_batch_gives(compare, loss, kind):
    def collate(rows):
        x, labels = zip(*rows, strict=True)
        return pad(x), (pad(labels), kind([len(each) for each in labels]))

    rows = [(torch.randn(length, 4), torch.randint(3, (length,))) for length in LENGTHS]
    assert compare(nn.Linear(4, 3), loss, rows, collate) == (True, "")


def test_labels_as_a_list_with_an_item_for_each_example(compare):
    def collate(rows):
        return torch.cat([x for x, _ in rows]), [{"labels": labels} for _, labels in rows]

    def loss(output, y):
        return F.cross_entropy(output, torch.cat([item["labels"] for item in y]))

    rows = [(torch.randn(length, 4) * length, torch.randint(3, (length,))) for length in LENGTHS]
    assert compare(nn.Linear(4, 3), loss, rows, collate) == (True, "")


def test_a_model_that_makes_its_loss_only_in_train_mode(compare):
    class Detector(nn.Linear):
        def forward(self, x, labels):
            output = super().forward(x)
            return {"loss": (output - labels)[labels > 0].square().mean()} if self.training else {"logits": output}

    rows = [{"x": torch.randn(4), "labels": (torch.arange(4) < count) * float(count)} for count in (1, 1, 4, 4)]
    assert compare(Detector(4, 4), None, rows, default_collate) == (True, "")


def test_one_example_with_its_steps_in_time_first(compare):
    def collate(rows):
        return tuple(torch.stack(part, 1) for part in zip(*rows, strict=True))

    rows = [(torch.randn(7, 3), torch.randn(7, 2)) for _ in range(3)]
    assert compare(nn.LSTM(3, 2), lambda output, y: (output[0] - y).square().mean(), rows, collate, 1) == (True, "")


def hinge(output, y):
    return F.relu(y - output[:, 0])


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (lambda output, y: hinge(output, y).sum() / (hinge(output, y) > 0).float().sum(), [9.0, 9, 5, -9]),
        (lambda output, y: hinge(output, y)[hinge(output, y) > 0].mean(), [9.0, 9, 5, -9]),
        (lambda output, y: (output[:, 0] - y).square().sum() / y.sum().clamp(min=1), [1.0, 2, 0, 0]),
        (lambda output, y: (output[:, 0] - y).square().sum() / max(y.sum().item(), 1), [1.0, 2, 0, 0]),
    ],
    ids=["divided by the active", "mean of the active", "clamped positives", "positives as a number"],
)
def test_what_no_count_beforehand_can_weight_is_said_though_the_first_batch_hides_it(compare, loss, labels):
    rows = [(torch.randn(4), torch.tensor(label)) for label in labels]
    is_right, said = compare(nn.Linear(4, 1), loss, rows, default_collate)
    assert not is_right
    assert said.count("the split into micro-batches matters") == 1


def test_a_loss_that_cannot_be_measured_is_said_to_be_so(compare):
    def collate(rows):
        return torch.cat([x for x, _ in rows]), torch.tensor([len(x) for x, _ in rows])

    rows = [(torch.randn(length, 4), None) for length in LENGTHS]
    _, said = compare(nn.Linear(4, 1), lambda output, sizes: output.square().sum(), rows, collate)
    assert said.count("could not be measured") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "warning"), [("mbart", "was just given"), ("bert", "sees ahead"), ("gpt2", None), ("mixtral", None)]
)
def test_a_language_model_that_can_read_its_answers_is_warned_of(family, warning, capsys):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    decoder = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "intermediate_size": 8}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, vocab_size=18, **shape, **decoder))
    ids = torch.randint(2, 18, (4, 8))
    trainer = Trainer(model)
    trainer.compile(optimizer=torch.optim.SGD(model.parameters(), 0.1))
    trainer.fit([{"input_ids": ids, "labels": ids.masked_fill(torch.arange(8) < 2, -100)}], verbose=0)
    said = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]
    assert [warning in line for line in said] == ([True] if warning else [])
