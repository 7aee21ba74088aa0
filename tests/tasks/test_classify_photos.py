"""What `stoker classify` does with few, uneven and many-labelled photos, and what a run of it needs to go on."""

import base64
import csv
import io
import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from image_samples import arrow, picture, write_classes, write_drawings
from PIL import Image
from safetensors.torch import load_file

from stoker.runtime.errors import InputError
from stoker.tasks.classify import features
from stoker.tasks.classify.features import FrozenModel
from stoker.tasks.classify.images import recipe

pytestmark = pytest.mark.slow

SMALL = ("--n-embd", 32)
UNFINISHED = shutil.ignore_patterns("final", "checkpoint-6")


def read(path):
    return json.loads(path.read_text())


def weights(folder):
    return load_file(folder / "model.safetensors")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".stoker.lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    counts = {"train/a": 12, "train/b": 4, "val/a": 4, "val/b": 2}
    return write_classes(tmp_path_factory.mktemp("photos"), counts, size=(80, 70))


@pytest.fixture
def backbone(tmp_path, monkeypatch):
    """A tiny model of the picked backbone's kind, in its place."""
    from transformers import BitImageProcessorPil, Dinov2Config, Dinov2Model

    folder = tmp_path / "backbone"
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=112, patch_size=56)
    Dinov2Model(config).save_pretrained(folder)
    BitImageProcessorPil(size={"shortest_edge": 128}, crop_size=112).save_pretrained(folder)
    monkeypatch.setattr(recipe, "BACKBONE", str(folder))
    return folder


@pytest.fixture
def classify(cli, tmp_path):
    def classify(*arguments, run="run", status=0):
        flags = ("--output-dir", tmp_path / run, "--precision", "fp32", "--log-to")
        classify.said = cli("classify", *arguments, *flags, status=status).err
        return tmp_path / run

    return classify


@pytest.fixture
def seen(monkeypatch):
    """The size of each batch whose features are computed."""
    sizes = []
    compute = features.Features._compute
    monkeypatch.setattr(
        features.Features, "_compute", lambda self, rows: sizes.append(sum(map(len, rows))) or compute(self, rows)
    )
    return sizes


def test_few_photos_get_a_head_on_features_that_are_computed_once(classify, cli, photos, backbone, seen):
    run = classify(photos, "--max-steps", 20)

    assert f"pretrained {backbone}" in classify.said
    assert "--freeze-backbone --no-crop --no-flip" in classify.said
    assert "commonest class, a, scores 66.7%" in classify.said
    cli("inspect", run, "--step", 2)
    assert sum(seen) == 22
    best = read(run / "summary.json")["best_evaluation"]
    evaluated = cli("evaluate", run, photos, "--json")
    assert "trained from this data" in evaluated.err
    assert "trained from this data" not in cli("evaluate", run, photos / "val").err
    scores = json.loads(evaluated.out)
    assert (scores["balanced_acc"], best["balanced_acc"]) == (100, 100)
    assert scores["loss"] == pytest.approx(best["loss"], abs=1e-5)


@pytest.mark.sweep
def test_features_go_on_where_they_were_interrupted(classify, photos, backbone, seen, monkeypatch):
    monkeypatch.setattr(features, "_BATCH_SIZE", 4)
    whole = classify(photos, "--max-steps", 3, run="whole")
    seen.clear()
    compute = features.Features._compute

    def interrupted(self, rows):
        if len(seen) == 3:
            raise KeyboardInterrupt
        return compute(self, rows)

    with monkeypatch.context() as patch:
        patch.setattr(features.Features, "_compute", interrupted)
        run = classify(photos, "--max-steps", 3, status=130)
    with next((run / ".features").iterdir()).open("ab") as file:
        file.write(b"half a batch")
    classify(photos, "--max-steps", 3)
    assert sum(seen) == 22
    assert not (run / ".features").exists()
    torch.testing.assert_close(weights(run / "final"), weights(whole / "final"), atol=0, rtol=0)


@pytest.mark.parametrize("flags", [("--from-scratch",), SMALL, ("--input-size", 16), ("--model", "convnet")])
@pytest.mark.sweep
def test_a_flag_for_the_shape_keeps_convnet(classify, photos, backbone, flags):
    assert read(classify(photos, "--max-steps", 1, *flags) / "final/config.json")["model_type"] == "stoker-convnet"


@pytest.mark.sweep
def test_many_tiny_images_learn_from_scratch(classify, tmp_path, backbone):
    run = classify(write_classes(tmp_path / "tiny", {"a": 200, "b": 200}, size=(2, 2)), "--max-steps", 1)
    assert read(run / "config.json")["model"] == "convnet"
    assert "many and tiny" in classify.said


def test_a_backbone_that_cannot_be_had_stops_the_run(classify, photos, backbone):
    shutil.rmtree(backbone)
    assert not classify(photos, status=2).exists()
    assert "add --from-scratch" in classify.said


def test_classes_are_told_before_the_features_and_a_later_refusal_leaves_nothing(
    classify, photos, backbone, monkeypatch
):
    def refuse(*arguments):
        raise InputError("Too late.")

    monkeypatch.setattr("stoker.runner.train.MicroBatchFinder", refuse)
    assert not classify(photos, status=2).exists()
    assert "Computing features for 16 training and 6 validation images in 2 classes (a, b)" in classify.said


def test_classes_that_a_mirror_changes_are_not_left_to_the_frozen_backbone(classify, backbone, tmp_path):
    folder = write_drawings(tmp_path / "arrows", arrow, ("left", "right"), 10, size=80)
    assert read(classify(folder, "--max-steps", 1, run="picked") / "config.json")["model"] == "convnet"
    config = read(classify(folder, "--max-steps", 1, "--no-from-scratch") / "config.json")
    assert (config["head_first"], config["freeze_backbone"], config["flip"]) == (True, False, False)


@pytest.mark.sweep
def test_features_give_the_weights_that_images_give_and_only_without_augmentation(
    classify, photos, backbone, seen, monkeypatch
):
    flags = (photos, "--model", backbone, "--freeze-backbone", "--max-steps", 5, "--batch-size", 5, "--no-crop")
    classify(*flags, "--flip", run="flipped")
    assert not seen
    on_features = classify(*flags, "--no-flip", run="features")
    assert sum(seen) == 22
    monkeypatch.setattr(FrozenModel, "of", lambda *arguments: None)
    on_images = classify(*flags, "--no-flip", run="images")
    torch.testing.assert_close(weights(on_features / "final"), weights(on_images / "final"))


@pytest.mark.sweep
def test_a_fork_that_freezes_takes_the_features_of_its_parents_backbone(classify, cli, photos, backbone):
    parent = classify(photos, "--model", backbone, "--max-steps", 2, "--lr", 0.05, run="parent")
    fork = classify("--fork", parent, "--freeze-backbone", "--no-crop", "--no-flip", "--max-steps", 4, "--lr", 0.01)
    loss = json.loads(cli("evaluate", fork / "final", photos, "--json").out)["loss"]
    assert read(fork / "summary.json")["last_evaluation"]["loss"] == pytest.approx(loss, abs=1e-5)


def test_more_time_tunes_the_backbone_which_is_kept_only_if_validation_gains(classify, photos, backbone, monkeypatch):
    monkeypatch.setattr("stoker.runner.device.peak_flops", lambda *arguments: 1e12)
    run = classify(photos, "--time-budget", "1h", "--max-steps", 3, "--lr", 3)  # A learning rate that ruins it.

    summary = read(run / "summary.json")
    assert (summary["best_evaluation"]["step"], summary["best_evaluation"]["acc1"]) == (0, 100)
    assert read(run / "classification.json")["step"] == 0
    name = "encoder.layer.0.mlp.fc1.weight"
    assert torch.equal(weights(run / "best")[f"dinov2.{name}"], weights(backbone)[name])
    assert not torch.equal(weights(run / "final")[f"dinov2.{name}"], weights(backbone)[name])


@pytest.mark.sweep
def test_a_budget_too_short_for_the_features_learns_from_scratch(classify, photos, backbone, monkeypatch):
    monkeypatch.setattr("stoker.runner.device.peak_flops", lambda *arguments: 1e6)
    run = classify(photos, "--time-budget", "1h", "--max-steps", 1, "--batch-size", 2)
    assert read(run / "config.json")["model"] == "convnet"
    assert "--time-budget is too short" in classify.said


@pytest.mark.sweep
def test_a_rare_class_is_learnt_where_classes_overlap(classify, tmp_path):
    """The classes differ by one deviation in brightness, so the best rule finds 69% of each."""
    random = np.random.default_rng(0)
    for name, count in {"train/common": 340, "train/rare": 30, "val/common": 60, "val/rare": 60}.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for number, level in enumerate(random.normal(115 if "rare" in name else 140, 25, count)):
            Image.new("L", (2, 2), int(level)).save(tmp_path / "data" / name / f"{number}.png")
    flags = (tmp_path / "data", "--model", "gpt2", "--n-layer", 1, "--n-embd", 8, "--n-head", 1, "--input-size", 8)
    flags += ("--patch-size", 8, "--batch-size", 370, "--max-steps", 25, "--eval-steps", 0, "--lr", 0.05)

    assert read(classify(*flags, "--no-balance", run="plain") / "classification.json")["recall"][1] < 20
    assert min(read(classify(*flags) / "classification.json")["recall"]) > 50


@pytest.mark.sweep
def test_mistakes_are_shown_larger_than_a_small_model_sees_them(classify, photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "data")
    picture((220, 30, 30), size=(600, 400)).save(folder / "val/b/red.jpg")
    run = classify(folder, *SMALL, "--input-size", 16, "--max-steps", 20)
    (mistake,) = read(run / "classification.json")["mistakes"]
    assert Image.open(io.BytesIO(base64.b64decode(mistake["thumbnail"]))).size == (224, 149)


@pytest.mark.parametrize("is_pretrained", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_several_labels_go_through_training_evaluate_and_predict(classify, cli, tmp_path, backbone, is_pretrained):
    from sklearn.metrics import f1_score

    names = ["blue", "green", "red"]
    truth = np.array([[number >> bit & 1 for bit in range(3)] for number in range(48)])
    rows = ["image,tags"]
    (folder := tmp_path / "data").mkdir()
    for number, flags in enumerate(truth):
        picture(40 + 170 * flags[::-1], number).save(folder / f"{number:02}.png")
        rows.append(f"{number},{'|'.join(np.array(names)[flags > 0])}")
    (folder / "tags.csv").write_text("\n".join(rows))
    flags = ("--lr", 0.03) if is_pretrained else (*SMALL, "--input-size", 8, "--lr", 0.06)
    run = classify(folder, "--label-separator", "|", "--max-steps", 40, "--eval-steps", 0, *flags)

    predicted = list(csv.DictReader(io.StringIO(cli("predict", run, folder).out)))
    given = [[name in row["label"].split("|") for name in names] for row in predicted]
    scores = json.loads(cli("evaluate", run, folder, "--json").out)
    assert scores["f1"] == pytest.approx(100 * f1_score(truth, given, average="macro"))
    assert scores["f1"] > 85
    assert all(len(row["probability"].split("|")) == len(row["label"].split("|")) for row in predicted)
    assert "precision  recall" in cli("evaluate", run, folder).out
    assert read(run / "best/config.json")["problem_type"] == "multi_label_classification"
    cli("report", run)


@pytest.mark.parametrize("flags", [(), pytest.param(("--head-first",), marks=pytest.mark.sweep)], ids=["head", "whole"])
def test_the_run_folder_alone_resumes_without_the_images_and_the_base_model(
    classify, photos, backbone, seen, tmp_path, flags
):
    folder = shutil.copytree(photos, tmp_path / "data")
    whole = classify(folder, "--max-steps", 6, "--save-steps", 3, *flags, run="whole")
    shutil.copytree(whole, tmp_path / "run", ignore=UNFINISHED)
    shutil.rmtree(folder)
    shutil.rmtree(backbone)
    seen.clear()

    torch.testing.assert_close(weights(classify() / "final"), weights(whole / "final"), atol=0, rtol=0)
    assert "after step 3" in classify.said
    assert not seen


@pytest.mark.sweep
def test_a_refused_resume_and_a_dry_run_write_nothing(classify, photos, backbone, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "data")
    whole = classify(folder, "--max-steps", 6, "--save-steps", 3, run="whole")
    before = contents(shutil.copytree(whole, tmp_path / "run", ignore=UNFINISHED))

    classify(shutil.copytree(folder, tmp_path / "moved"), "--dry-run")
    classify(folder, "--input-size", 56, status=2)
    picture(seed=5).save(folder / "train/a/0.png")
    run = classify(folder, status=2)

    assert "train data has changed" in classify.said
    assert contents(run) == before


def test_a_run_with_no_copy_of_data_that_gives_other_classes_is_told_a_command_that_works(classify, cli, tmp_path):
    folder = write_classes(tmp_path / "data", {"a": 3, "b": 3})
    whole = classify(folder, *SMALL, "--max-steps", 6, "--save-steps", 3, run="whole")
    (shutil.copytree(whole, tmp_path / "run", ignore=UNFINISHED) / "data/image_sets.json").unlink()
    (folder / "b").rename(folder / "c")

    classify(status=2)

    *command, _ = shlex.split(classify.said.rpartition(": stoker ")[2])
    cli(*command, tmp_path / "branch", "--max-steps", 1, "--log-to")
    assert read(tmp_path / "branch/final/config.json")["id2label"] == {"0": "a", "1": "c"}


def test_the_test_split_is_scored_once_at_the_end_also_after_the_files_have_gone(classify, cli, tmp_path):
    folder = write_classes(tmp_path / "data", {"train/a": 5, "train/b": 5, "test/a": 3, "test/b": 4})
    whole = classify(folder, *SMALL, "--max-steps", 6, "--save-steps", 3, run="whole")
    summary = read(whole / "summary.json")
    scores = json.loads(cli("evaluate", whole, folder / "test", "--json").out)
    assert (summary["closing_evaluation"]["count"], summary["test_evaluation"]["count"]) == (2, 7)
    assert summary["test_evaluation"]["loss"] == pytest.approx(scores["loss"], abs=1e-5)

    shutil.copytree(whole, tmp_path / "run", ignore=UNFINISHED)
    shutil.rmtree(folder)
    assert read(classify() / "summary.json")["test_evaluation"] == summary["test_evaluation"]


def test_an_unfinished_run_that_validated_on_the_test_split_keeps_its_split(classify, tmp_path):
    folder = write_classes(tmp_path / "data", {"train/a": 5, "train/b": 5, "test/a": 3, "test/b": 4})
    (tmp_path / "earlier.json").write_text('{"separate_splits": false}')
    flags = ("--max-steps", 6, "--save-steps", 3, "--config", tmp_path / "earlier.json")
    whole = classify(folder, *SMALL, *flags, run="whole")
    run = shutil.copytree(whole, tmp_path / "run", ignore=UNFINISHED)
    config = read(run / "config.json")
    del config["separate_splits"]
    (run / "config.json").write_text(json.dumps(config))

    classify(folder)

    assert "10 training and 7 validation images" in classify.said
    torch.testing.assert_close(weights(run / "final"), weights(whole / "final"), atol=0, rtol=0)


def test_labels_that_may_be_lists_stop_the_run_until_a_separator_is_given(classify, tmp_path):
    folder = write_classes(tmp_path / "data", {"images": 3})
    (folder / "labels.csv").write_text("id,label\n0,sea\n1,sea;sky\n2,sand\n")
    classify(folder, *SMALL, status=2)
    assert "--label-separator ';'" in classify.said
    run = classify(folder, *SMALL, "--max-steps", 1, "--label-separator", "")
    assert list(read(run / "final/config.json")["id2label"].values()) == ["sand", "sea", "sea;sky"]
