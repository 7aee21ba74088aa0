"""The three kinds of model, against arithmetic and against stock transformers."""

import csv
import io
import json
import warnings
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
import torchmetrics.functional.classification as reference
from image_samples import write_classes
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional as F

from stoker.models.gpt.config import GPTConfig
from stoker.models.vision.classifier import Classifier
from stoker.models.vision.convnet import ConvNet, ConvNetConfig
from stoker.models.vision.patch_gpt import PatchGPT
from stoker.models.vision.preprocessing import Preprocessing
from stoker.tasks.classify.scores import MultiLabelScores, Scores


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), {"a": 3, "b": 3, "c": 3}, size=(61, 45))


@pytest.mark.parametrize("size", [8, 17, 32, 64, 95, 224])
def test_the_convnet_takes_any_size_and_scores_a_mirror_image_alike(size):
    model, images = ConvNet(ConvNetConfig.for_input(size, 8, True, 0), 3), torch.randn(2, 3, size, size)
    model.fit_stem(images)
    model(images).sum().backward()
    torch.testing.assert_close(model.eval()(images), model(images.flip(-1)))


def test_the_stem_whitens_the_patches_it_was_fitted_to():
    model, images = ConvNet(ConvNetConfig((8, 8)), 2), torch.randn(8, 3, 16, 16).cumsum(-1)
    model.fit_stem(images)
    features = F.conv2d(images, model.stem[:12]).transpose(0, 1).flatten(1)
    torch.testing.assert_close(features @ features.T / features.shape[1], torch.eye(12), atol=0.01, rtol=0)


@pytest.mark.parametrize("contrast", [1, 0.1])
def test_a_convnet_that_learnt_grey_images_in_bf16_scores_them_alike_in_fp32(contrast):
    torch.manual_seed(0)
    labels = torch.arange(64) % 4
    grey = (1 + contrast * torch.randn(64, 1, 8, 8).cumsum(-1) / 4).expand(-1, 3, -1, -1)
    model = ConvNet(ConvNetConfig((24, 24), mirror=False), 4)
    model.fit_stem(grey)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(25):
        with torch.autocast("cpu", torch.bfloat16):
            F.cross_entropy(model(grey), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        in_bf16 = model.eval()(grey).float()
    assert (model(grey) - in_bf16).norm() < 0.03 * in_bf16.norm()


def test_layer_decay_counts_blocks_from_the_head_and_spares_new_layers():
    model = PatchGPT(GPTConfig(n_layer=2, n_head=1, n_embd=4, block_size=4), 4, 2)
    names = ["positions", "h.0.ln_1.weight", "h.1.mlp.c_fc.bias", "ln_f.weight", "head.weight"]
    new = Classifier(model, ("a", "b"), Preprocessing(8, 8))
    assert list(map(new.lr_scale(0.5), names)) == [0.125, 0.25, 0.5, 1, 1]
    tuned = Classifier(model, ("a", "b"), Preprocessing(8, 8), frozenset(names[:-1]))
    assert list(map(tuned.lr_scale(0.5), names)) == [0.125, 0.25, 0.5, 1, 10]


def test_scores_in_uneven_batches_equal_those_of_torchmetrics():
    generator = torch.Generator().manual_seed(0)
    logits, labels, scores = (
        torch.randn(90, 8, generator=generator),
        torch.randint(8, (90,), generator=generator),
        Scores(),
    )
    for batch in torch.arange(90).split([1, 50, 39]):
        scores.add(Scores.of_batch(batch.tolist(), logits[batch], labels[batch]))
    losses = F.cross_entropy(logits, labels, reduction="none")
    expected = {f"acc{k}": 100 * reference.multiclass_accuracy(logits, labels, 8, "micro", k).item() for k in (1, 5)}
    expected["balanced_acc"] = 100 * reference.multiclass_accuracy(logits, labels, 8, "macro").item()
    expected["f1"] = 100 * reference.multiclass_f1_score(logits, labels, 8, "macro").item()
    assert scores.means(8) == pytest.approx(expected | {"loss": losses.mean().item()})
    confusion = reference.multiclass_confusion_matrix(logits, labels, 8).tolist()
    assert [[scores.pairs[row, column] for column in range(8)] for row in range(8)] == confusion
    confidence = logits.softmax(1).amax(1).where(logits.argmax(1) != labels, 0)
    assert [mistake.example for mistake in scores.mistakes] == confidence.topk(24).indices.tolist()


def test_multi_label_scores_in_uneven_batches_equal_those_of_scikit_learn():
    from sklearn import metrics

    torch.manual_seed(0)
    labels = (torch.rand(90, 6) < torch.tensor([0.5, 0.3, 0.1, 0.05, 0, 0])).long()
    logits = torch.randn(90, 6) + 2 * labels - torch.tensor([1, 1, 1, 9, 1, 9])  # Two classes are never given.
    scores = MultiLabelScores()
    for batch in torch.arange(90).split([1, 50, 39]):
        scores.add(MultiLabelScores.of_batch(batch.tolist(), logits[batch], labels[batch]))
    given = (logits > 0).long()
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(labels, given, average="macro", zero_division=0)
    with warnings.catch_warnings(action="ignore"):
        balanced = fmean(map(metrics.balanced_accuracy_score, labels.T, given.T))
    expected = {
        "f1": f1,
        "f1_micro": metrics.f1_score(labels, given, average="micro"),
        "precision": precision,
        "recall": recall,
        "exact_match": metrics.accuracy_score(labels, given),
        "balanced_acc": balanced,
    }
    loss = metrics.log_loss(labels.flatten(), logits.double().sigmoid().flatten())
    assert scores.means(6) == pytest.approx({name: 100 * value for name, value in expected.items()} | {"loss": loss})


def test_a_timm_model_is_described_with_the_size_that_it_was_trained_at(tmp_path):
    from transformers import PreTrainedConfig

    class TimmConfig(PreTrainedConfig):  # timm does not import beside this torch.
        model_type = "timm_wrapper"

    published = {"input_size": [3, 224, 224], "test_input_size": [3, 288, 288], "crop_pct": 0.95, "test_crop_pct": 1.0}
    model = SimpleNamespace(config=TimmConfig(pretrained_cfg=published))
    Classifier(model, ("a", "b"), Preprocessing(112, 128)).describe(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())["pretrained_cfg"]
    assert (stored["input_size"], stored["crop_pct"]) == ([3, 112, 112], 0.875)
    assert stored.get("test_input_size", [3, 112, 112]) == [3, 112, 112]


def stock_model(kind, folder):
    """A tiny model with a head for three other classes, as `save_pretrained` writes it."""
    import transformers as t

    torch.manual_seed(0)
    encoder = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    if kind == "vit":
        config = t.ViTConfig(intermediate_size=16, **encoder)
        processor = t.ViTImageProcessorPil(size=32, image_mean=[0.1, 0.2, 0.3], image_std=[0.6, 0.5, 0.4])
    elif kind == "dinov2":
        config = t.Dinov2Config(**encoder)
        processor = t.BitImageProcessorPil(size={"shortest_edge": 40}, crop_size=32)
    elif kind == "resnet":
        config = t.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        processor = t.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    else:
        config = t.MobileViTConfig(hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7, image_size=32)
        processor = t.MobileViTImageProcessorPil(size={"shortest_edge": 36}, crop_size=32)
    config.num_labels = 3
    t.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def stock_pixels(folder, paths):
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder)([Image.open(path) for path in paths], return_tensors="pt")


def assert_stock_transformers_agrees(cli, folder, photos):
    from transformers import AutoModelForImageClassification

    rows = list(csv.DictReader(io.StringIO(cli("predict", folder, photos, "--precision", "fp32").out)))
    model, report = AutoModelForImageClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    best = model(**stock_pixels(folder, [row["path"] for row in rows])).logits.softmax(1).max(1)
    assert [row["label"] for row in rows] == [model.config.id2label[number] for number in best.indices.tolist()]
    assert [float(row["probability"]) for row in rows] == pytest.approx(best.values.tolist(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["dinov2", *(pytest.param(kind, marks=pytest.mark.sweep) for kind in ("vit", "resnet", "mobilevit"))]
)
def test_a_fine_tuned_model_keeps_its_preprocessing_and_loads_in_stock_transformers(cli, photos, tmp_path, kind):
    source, run = stock_model(kind, tmp_path / "source"), tmp_path / "run"
    outcome = cli("classify", photos, "--model", source, "--output-dir", run, "--max-steps", 3, "--lr", 0.003)
    assert "New: classifier." in outcome.err  # Though the old head had the right shape.
    assert json.loads((run / "final/config.json").read_text())["id2label"] == {"0": "a", "1": "b", "2": "c"}
    assert_stock_transformers_agrees(cli, run / "final", photos)
    paths = sorted(photos.rglob("*.png"))
    torch.testing.assert_close(*(stock_pixels(folder, paths)["pixel_values"] for folder in (source, run / "final")))


@pytest.mark.sweep
def test_a_vit_trained_at_another_size_loads_in_stock_transformers(cli, photos, tmp_path):
    source, run = stock_model("vit", tmp_path / "source"), tmp_path / "run"
    cli("classify", photos, "--model", source, "--output-dir", run, "--max-steps", 3, "--lr", 0.003, "--input-size", 24)
    assert load_file(run / "final/model.safetensors")["vit.embeddings.position_embeddings"].shape == (1, 10, 16)
    assert_stock_transformers_agrees(cli, run / "final", photos)


@pytest.mark.slow
def test_a_model_without_its_image_processor_is_not_run_on_a_guess(cli, photos, tmp_path):
    (stock_model("vit", tmp_path) / "preprocessor_config.json").unlink()
    assert "has no preprocessor_config.json" in cli("predict", tmp_path, photos, status=2).err


@pytest.mark.sweep
def test_a_frozen_backbone_keeps_its_weights_and_batch_statistics(cli, photos, tmp_path):
    source, run = stock_model("resnet", tmp_path / "source"), tmp_path / "run"
    cli("classify", photos, "--model", source, "--output-dir", run, "--max-steps", 3, "--freeze-backbone")
    before, after = (load_file(folder / "model.safetensors") for folder in (source, run / "final"))
    assert {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])} == {"classifier"}


@pytest.mark.sweep
def test_a_last_batch_of_one_image_trains_through_batch_norm(cli, tmp_path):
    photos = write_classes(tmp_path / "photos", {"a": 17, "b": 16}, size=(8, 8))
    flags = ("--model", stock_model("resnet", tmp_path / "source"), "--input-size", 8, "--val-fraction", 0)
    cli("classify", photos, "--output-dir", tmp_path / "run", *flags, "--batch-size", 32, "--epochs", 2)
    assert (tmp_path / "run/checkpoint-4").is_dir()


@pytest.mark.sweep
def test_gpt2_takes_the_first_blocks_of_a_language_model(cli, photos, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    source, run = GPT2LMHeadModel(GPT2Config(n_layer=3, n_head=2, n_embd=16, vocab_size=9)), tmp_path / "run"
    source.save_pretrained(tmp_path / "source")
    flags = ("--model", tmp_path / "source", "--n-layer", 2, "--freeze-backbone", "--max-steps", 2)
    cli("classify", photos, "--output-dir", run, *flags)
    blocks = {name: weight for name, weight in load_file(run / "final/model.safetensors").items() if name[:2] == "h."}
    torch.testing.assert_close(blocks, dict(source.transformer.h[:2].state_dict(prefix="h.")), atol=0, rtol=0)
    assert len(cli("predict", run, photos).out.splitlines()) == 10


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.sweep
def test_a_published_backbone_learns_from_a_few_images(cli, photos, tmp_path):
    flags = ("--model", "facebook/dinov2-small", "--input-size", 28, "--freeze-backbone", "--max-steps", 8)
    outcome = cli("classify", photos, "--output-dir", tmp_path, *flags)
    assert "New: classifier.weight, classifier.bias." in outcome.err
    assert json.loads((tmp_path / "summary.json").read_text())["last_evaluation"]["acc1"] == 100
    assert "can't name classes" in cli("predict", "facebook/dinov2-small", photos, status=2).err
