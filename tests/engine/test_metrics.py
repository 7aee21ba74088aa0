"""Whole-set metrics against scikit-learn, and metrics of transformers' models against their logits."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from toys import Crash, CrashAt

from stoker import Trainer

SCORES = ["f1", "precision", "recall", "balanced_acc"]


def scored(output, y, loss, metrics, size=7):
    trainer = Trainer(nn.Identity())
    trainer.compile(loss, metrics=metrics)
    return trainer.evaluate(list(zip(output.split(size), y.split(size), strict=True)))


def independent(y, predicted, average):
    from sklearn import metrics

    options = {"average": average, "zero_division": 0}
    scores = {name: getattr(metrics, f"{name}_score")(y, predicted, **options) for name in SCORES[:3]}
    return scores | ({"balanced_acc": metrics.balanced_accuracy_score(y, predicted)} if y.ndim == 1 else {})


def assert_includes(scores, expected):
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize(("classes", "average"), [(2, "binary"), (6, "macro")])
def test_class_scores_are_over_the_whole_set(classes, average):
    torch.manual_seed(0)
    output, y = torch.randn(60, classes), torch.randint(min(classes, 4), (60,)).sort().values
    output[:, 5:] = -9  # The fifth class is only ever predicted, and the sixth never occurs.
    y[::9] = -100
    expected = independent(y[y >= 0], output.argmax(1)[y >= 0], average)
    assert_includes(scored(output, y, nn.CrossEntropyLoss(), SCORES), expected)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(60,), (60, 3)])
@pytest.mark.parametrize("form", ["logits", "probabilities", "unknown"])
def test_scores_of_one_output_for_each_label(shape, form):
    torch.manual_seed(0)
    logits, y = torch.randn(shape), torch.randint(2, shape).float()
    output, loss = {
        "logits": (logits, nn.BCEWithLogitsLoss()),
        "probabilities": (logits.sigmoid(), nn.BCELoss()),
        "unknown": (logits, lambda output, y: (output - y).abs().mean()),
    }[form]
    assert_includes(scored(output, y, loss, SCORES, 1), independent(y, logits > 0, "macro" if y.ndim > 1 else "binary"))


def test_perplexity_is_of_the_targets_alone():
    torch.manual_seed(0)
    output, y = torch.randn(20, 6, 5), torch.randint(5, (20, 6))
    y[5:, 3:] = -100
    perplexity = scored(output, y, nn.CrossEntropyLoss(label_smoothing=0.3), ["perplexity"])["perplexity"]
    assert perplexity == pytest.approx(F.cross_entropy(output.transpose(1, 2), y).exp().item())


def test_accuracy_against_class_probabilities():
    torch.manual_seed(0)
    output, y = torch.randn(20, 3), torch.randn(20, 3).softmax(1)
    accuracy = scored(output, y, lambda output, y: F.cross_entropy(output, y), ["acc"])["acc"]
    assert accuracy == pytest.approx((output.argmax(1) == y.argmax(1)).float().mean().item())


def test_an_epochs_scores_survive_accumulation_and_a_resume(tmp_path):
    def history(run, size, *callbacks):
        torch.manual_seed(0)
        net, x, y = nn.Linear(2, 3), torch.randn(24, 2), torch.randint(3, (24,))
        trainer = Trainer(net)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        trainer.compile(
            nn.CrossEntropyLoss(), optimizer, metrics=[*SCORES, "perplexity"], grad_accumulation_steps=6 // size
        )
        batches = list(zip(x.split(size), y.split(size), strict=True))
        found = trainer.fit(batches, callbacks=callbacks, run_dir=run, save_steps=1, verbose=0).history
        return {name: values[0] for name, values in found.items()}

    with pytest.raises(Crash):
        history(tmp_path / "broken", 2, CrashAt(2))
    assert history(tmp_path / "broken", 2) == pytest.approx(history(tmp_path / "whole", 6))


@pytest.mark.slow
def test_token_classification_takes_class_weights_and_torchmetrics():
    from torchmetrics.classification import MulticlassF1Score

    torch.manual_seed(0)
    output, y, weights = torch.randn(20, 6, 3), torch.randint(3, (20, 6)), torch.tensor([0.5, 1.0, 4.0])
    y[5:, 3:] = -100
    scores = scored(output, y, nn.CrossEntropyLoss(weights), [{"theirs": MulticlassF1Score(3)}, "f1"])
    f1 = MulticlassF1Score(3)(output[y >= 0], y[y >= 0]).item()
    loss = F.cross_entropy(output[y >= 0], y[y >= 0], weights).item()
    assert scores == pytest.approx({"loss": loss, "theirs": f1, "f1": f1})


def assert_one_batch(model, batch, accuracy_of, capsys):
    """Rows taken two, one and the rest at a time give the scores and the update of `batch`."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(module, nn.BatchNorm2d):
            module.train = lambda mode=True, module=module: nn.Module.train(module, False)
    reference = copy.deepcopy(model.eval())
    output = reference(**batch)
    output.loss.backward()
    batches = [{name: value[rows] for name, value in batch.items()} for rows in (slice(2), slice(2, 3), slice(3, None))]
    trainer = Trainer(model)
    trainer.compile(None, torch.optim.SGD(model.parameters(), lr=1), metrics=["acc"], grad_accumulation_steps=3)
    expected = {"loss": output.loss.item(), "acc": accuracy_of(output.logits)}
    assert trainer.evaluate(batches) == pytest.approx(expected, rel=1e-5)
    trainer.fit(batches, verbose=0)
    for trained, start in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(trained, start if start.grad is None else start - start.grad, atol=2e-4, rtol=1e-3)
    assert "Warning" not in capsys.readouterr().err


TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 12}


@pytest.mark.slow
def test_segformer_with_uneven_masks(capsys):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    torch.manual_seed(0)
    shape = {"depths": [1], "hidden_sizes": [8], "num_attention_heads": [1], "sr_ratios": [1], "mlp_ratios": [1]}
    config = SegformerConfig(
        num_encoder_blocks=1,
        patch_sizes=[7],
        strides=[4],
        decoder_hidden_size=8,
        num_labels=3,
        drop_path_rate=0,
        **shape,
    )
    y = torch.randint(3, (5, 16, 16))
    y[2, 2:], y[4, :, 9:] = 255, 255

    def accuracy(logits):
        predicted = F.interpolate(logits, (16, 16), mode="bilinear").argmax(1)
        return (predicted == y)[y != 255].float().mean().item()

    batch = {"pixel_values": torch.randn(5, 3, 16, 16), "labels": y}
    assert_one_batch(SegformerForSemanticSegmentation(config), batch, accuracy, capsys)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llava", "bert", "bart"])
def test_whether_labels_are_shifted_is_measured(family, capsys):
    import transformers as hf

    torch.manual_seed(0)
    ids = torch.randint(3, 11, (5, 9))
    batch = {"input_ids": ids, "labels": ids.clone()}
    batch["labels"][2, 3:] = batch["labels"][4, :4] = -100
    if family == "llava":
        vision = hf.CLIPVisionConfig(image_size=4, patch_size=4, **TEXT)
        config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**TEXT), image_token_index=11)
        model = hf.LlavaForConditionalGeneration(config)
        ids[:, 0] = 11
        batch["pixel_values"] = torch.randn(5, 3, 4, 4)
    elif family == "bert":
        model = hf.BertForMaskedLM(hf.BertConfig(**TEXT))
    else:
        layers = {
            f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
        }
        model = hf.BartForCausalLM(hf.BartConfig(vocab_size=12, d_model=8, dropout=0.0, **layers))  # It does not shift.
        batch["labels"] = batch["labels"].roll(-1, 1)

    def accuracy(logits):
        predicted, y = logits.argmax(-1), batch["labels"]
        if family == "llava":
            predicted, y = predicted[:, :-1], y[:, 1:]
        return (predicted == y)[y >= 0].float().mean().item()

    assert_one_batch(model, batch, accuracy, capsys)


@pytest.mark.slow
def test_a_metric_for_question_answering_sees_the_positions():
    from transformers import BertConfig, BertForQuestionAnswering

    torch.manual_seed(0)
    model = BertForQuestionAnswering(BertConfig(**TEXT)).eval()
    starts = torch.tensor([0, 1, 2, 1, 6, 7, 5])
    batches = [
        {"input_ids": torch.randint(12, (len(part), length)), "start_positions": part, "end_positions": part}
        for part, length in zip(starts.split(4), (3, 8), strict=True)
    ]
    trainer = Trainer(model)
    trainer.compile(metrics={"start": lambda output, batch: batch["start_positions"].float().mean()})
    loss = sum(model(**batch).loss.item() * len(batch["input_ids"]) for batch in batches) / 7
    assert trainer.evaluate(batches) == pytest.approx({"loss": loss, "start": starts.float().mean().item()})
