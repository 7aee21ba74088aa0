"""Losses and batches of less usual forms: each gives the update of one batch, or one line that says why not."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import default_collate

from stoker import InputError, Trainer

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
def test_what_no_count_can_weight_is_exact_though_the_first_batch_hides_it(compare, loss, labels):
    rows = [(torch.randn(4), torch.tensor(label)) for label in labels]
    assert compare(nn.Linear(4, 1), loss, rows, default_collate) == (True, "")


def graphs(rows):
    return torch.cat([x for x, _ in rows]), torch.tensor([len(x) for x, _ in rows])


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, torch.norm])
def test_a_compiled_loss_on_a_batch_that_cannot_be_sliced(compare, reduce):
    rows = [(torch.randn(length, 4), None) for length in LENGTHS]
    assert compare(nn.Linear(4, 1), lambda output, sizes: reduce(output.square()), rows, graphs) == (True, "")


def test_a_loss_inside_forward_on_such_a_batch_must_be_a_plain_mean_or_have_its_count(compare):
    class OnGraphs(nn.Linear):
        def forward(self, x, sizes):
            return {"loss": self.finish(super().forward(x).square().mean())}

    def collate(rows):
        return dict(zip(["x", "sizes"], graphs(rows), strict=True))

    net, rows = OnGraphs(4, 1), [(torch.randn(length, 4), None) for length in LENGTHS]
    net.finish = lambda mean: mean
    assert compare(net, None, rows, collate) == (True, "")
    net.finish = torch.sqrt
    with pytest.raises(InputError, match=r"cannot slice.*count="):
        compare(net, None, rows, collate)


def tiny_language_model(family, **more):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    decoder = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "intermediate_size": 8}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, vocab_size=18, **shape, **decoder, **more))


def token_batches():
    ids = torch.randint(2, 18, (6, 8))
    labels = ids.masked_fill(torch.arange(8) > torch.tensor([7, 2, 5, 1, 3, 7])[:, None], -100)
    return [{"input_ids": ids[rows], "labels": labels[rows]} for rows in (slice(4), slice(4, 6))]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "fault"), [("mbart", "was just given"), ("bert", "sees ahead")])
def test_a_language_model_that_can_read_its_answers_stops(family, fault):
    trainer = Trainer(model := tiny_language_model(family))
    trainer.compile(optimizer=torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(InputError, match=fault):
        trainer.fit(token_batches(), verbose=0)


SMALL_EXPERTS = {"moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("mixtral", {}),
        ("mixtral", {"router_jitter_noise": 0.1}),
        ("qwen3_moe", SMALL_EXPERTS),
        ("olmoe", SMALL_EXPERTS | {"eos_token_id": 0}),
        ("granitemoe", {}),
    ],
)
def test_a_mixture_of_experts_accumulates_by_its_targets_with_a_balancing_term_for_each_micro_batch(
    family, more, capsys
):
    model = tiny_language_model(family, output_router_logits=True, router_aux_loss_coef=0.5, **more)
    plain, batches = copy.deepcopy(model), token_batches()
    trainer = Trainer(model)
    trainer.compile(optimizer=torch.optim.SGD(model.parameters(), 1), grad_accumulation_steps=2)
    torch.manual_seed(0)
    trainer.fit(batches, validation_data=batches, verbose=0)
    torch.manual_seed(0)
    counts = [(batch["labels"][:, 1:] != -100).sum() for batch in batches]
    for batch, count in zip(batches, counts, strict=True):
        (plain(**batch).loss * count / sum(counts)).backward()
    torch.optim.SGD(plain.parameters(), 1).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert "batches" not in capsys.readouterr().err
