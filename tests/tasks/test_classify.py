"""`stoker classify`, `predict` and `evaluate`, as a user runs them."""

import base64
import csv
import io
import json
import math
import shutil

import pytest
import torch
from image_samples import COLOURS, picture, write_classes
from logs_on_disk import tensorboard_scalars
from PIL import Image
from safetensors.torch import load_file

import stoker
from stoker.cli.main import main
from stoker.reporting.evaluation import as_text_cell

SMALL = ("--n-embd", 64, "--device", "cpu", "--precision", "fp32")


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return load_file(folder / "model.safetensors")


def same(first, second, **tolerance):
    torch.testing.assert_close(weights(first), weights(second), **(tolerance or {"atol": 0, "rtol": 0}))


def table(text):
    return list(csv.reader(io.StringIO(text)))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    counts = {"train/a": 6, "train/b": 6, "train/c": 6, "val/b": 2, "val/c": 3}
    return write_classes(tmp_path_factory.mktemp("photos"), counts)


@pytest.fixture(scope="module")
def trained(photos, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained")
    assert main([*map(str, ("classify", photos, "--output-dir", run, "--epochs", 10, "--batch-size", 9, *SMALL))]) == 0
    return run


@pytest.fixture
def classify(cli, photos, tmp_path):
    def classify(name, *flags, data=photos, status=0):
        classify.outcome = cli("classify", data, "--output-dir", tmp_path / name, *SMALL, *flags, status=status)
        return tmp_path / name

    return classify


def test_a_class_missing_from_validation_does_not_shift_the_others(trained):
    assert rows(trained)[-1]["eval/acc1"] == 100
    details = json.loads((trained / "classification.json").read_text())
    assert details == {
        "format_version": 1,
        "step": json.loads((trained / "summary.json").read_text())["best_evaluation"]["step"],
        "classes": ["a", "b", "c"],
        "support": [0, 2, 3],
        "commonest": "c",
        "baseline": {"acc1": 60, "balanced_acc": 50},
        "confusion": [[0, 0, 0], [0, 2, 0], [0, 0, 3]],
        "recall": [None, 100, 100],
        "worst_confusions": [],
        "thresholds": [{"accuracy": wanted, "min_probability": None, "answered": 0} for wanted in (95, 99)],
        "mistakes": [],
    }


def test_with_label_smoothing_the_last_of_equally_accurate_models_is_the_best(trained):
    perfect = [row for row in rows(trained) if row.get("eval/acc1") == 100]
    assert min(perfect, key=lambda row: row["eval/loss"]) is not perfect[-1]
    same(trained / "best", trained / "final")


def test_a_class_only_in_validation_is_refused_and_nothing_is_left(classify, tmp_path):
    data = write_classes(tmp_path / "data", {"train/a": 1, "train/b": 1, "val/zebra": 1})
    assert not classify("run", data=data, status=2).exists()
    assert "zebra" in classify.outcome.err


def test_seven_images_with_mixup_finish_without_top_five_or_training_accuracy(classify, tmp_path):
    data = write_classes(tmp_path / "data", {"a": 3, "b": 2, "c": 2})
    run = classify("run", "--batch-size", 2, "--mixup", 0.8, "--cutmix", 1, "--epochs", 2, data=data)
    assert {"train/loss", "eval/acc1"} <= set(rows(run)[-1])
    assert not {"eval/acc5", "train/acc1"} & {tag for row in rows(run) for tag in row}


def test_a_broken_image_stops_the_run_until_it_is_skipped(classify, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    (data / "train/a/cut.png").write_bytes((data / "train/a/0.png").read_bytes()[:200])
    classify("run", "--max-steps", 1, data=data, status=2)
    assert "train/a/cut.png" in classify.outcome.err
    assert rows(classify("run", "--max-steps", 1, "--skip-bad-files", data=data))[-1]["step"] == 1


@pytest.mark.sweep
def test_the_worst_mistakes_are_stored_with_thumbnails(classify, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    picture(COLOURS["a"], seed=77).save(data / "val/b/red.png")
    run = classify("run", "--max-steps", 20, "--batch-size", 9, data=data)
    (mistake,) = json.loads((run / "classification.json").read_text())["mistakes"]
    assert (mistake["source"], mistake["label"], mistake["predicted"]) == ("val/b/red.png", "b", "a")
    thumbnail = Image.open(io.BytesIO(base64.b64decode(mistake["thumbnail"])))
    assert thumbnail.tobytes() == Image.open(data / "val/b/red.png").tobytes()


def test_a_resumed_run_equals_the_unbroken_one_with_augmentation_and_averaging(classify, tmp_path):
    flags = ("--max-steps", 8, "--batch-size", 4, "--save-steps", 3, "--ema", "--mixup", 1, "--random-labels", 0.3)
    whole = classify("whole", *flags, "--dropout", 0.1)
    resumed = shutil.copytree(whole, tmp_path / "resumed", ignore=shutil.ignore_patterns("final", "checkpoint-[68]"))
    classify("resumed", *flags, "--dropout", 0.1)
    assert "after step 3" in classify.outcome.err
    same(whole / "final", resumed / "final")


def test_a_run_refuses_to_go_on_with_other_images(classify, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    classify("run", "--max-steps", 1, data=data)
    picture(seed=5).save(data / "train/a/0.png")
    classify("run", "--max-steps", 1, data=data, status=2)


@pytest.mark.sweep
def test_accumulation_does_not_change_a_mixed_run(classify):
    flags = ("--model", "gpt2", "--n-layer", 1, "--optimizer", "sgd", "--max-steps", 4, "--mixup", 1, "--cutmix", 1)
    whole, split = (
        classify("whole", *flags, "--batch-size", 8),
        classify("split", *flags, "--batch-size", 3, "--global-batch-size", 8),
    )
    same(whole / "final", split / "final", atol=1e-6, rtol=0)


@pytest.mark.sweep
def test_the_saved_average_is_the_average_of_the_checkpoints_and_training_is_unchanged(classify):
    flags = ("--max-steps", 4, "--save-steps", 1, "--keep-checkpoints", 0, "--eval-steps", 1)
    plain, averaged = classify("plain", *flags), classify("averaged", *flags, "--ema", "--ema-decay", 0.2)
    same(plain / "final", averaged / "checkpoint-4")
    for name in ("head.weight", "blocks.0.2.running_mean"):
        first, *later = (weights(plain / f"checkpoint-{step}")[name] for step in (1, 2, 3, 4))
        for decay, weight in zip((1 / 10, 2 / 11, 0.2), later, strict=True):
            first = decay * first + (1 - decay) * weight
        torch.testing.assert_close(weights(averaged / "final")[name], first)


@pytest.mark.sweep
def test_patience_stops_the_run(classify):
    run = classify("run", "--epochs", 50, "--patience", 2, "--batch-size", 18, "--lr", 0)
    assert 3 <= rows(run)[-1]["step"] < 20


def test_curves_are_also_drawn_against_thousandths_of_an_epoch(trained):
    curve = dict(tensorboard_scalars(trained / "logs/by_epoch")["loss"])
    assert curve == pytest.approx(
        {500 * row["step"]: row["train/loss"] for row in rows(trained) if row["step"] % 10 == 0}
    )


def test_a_trained_run_can_be_a_frozen_backbone_for_new_classes(cli, trained, tmp_path):
    data, run = write_classes(tmp_path / "data", {"new b": 4, "new c": 4}), tmp_path / "run"
    outcome = cli("classify", data, "--output-dir", run, "--model", trained, "--freeze-backbone", "--max-steps", 3)
    assert "New: head.weight" in outcome.err
    before, after = weights(trained / "best"), weights(run / "final")
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["head.weight"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--freeze-backbone",), "no published weights"),
        (("--head-first",), "--head-first is for tuning"),
        (("--n-layer", 2), "--n-layer does not apply"),
        (("--model", "gpt2", "--patch-size", 5), "does not divide"),
        (("--model", "gpt2", "--n-head", 3), "heads"),
        (("--model", "./no/such/folder"), "no folder"),
    ],
)
def test_settings_that_cannot_work_are_refused(classify, flags, message):
    classify("run", *flags, status=2)
    assert message in classify.outcome.err


def test_predict_names_classes_in_a_csv_that_is_safe_in_a_spreadsheet(cli, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path, {"deep/er/c": 1})
    picture(COLOURS["a"], size=(40, 30)).save('=HYPERLINK("x"),1.png')
    picture(COLOURS["b"]).save("x;=1+1.png")
    output = cli("predict", trained, ".").out
    assert [row[:2] for row in table(output)] == [
        ["path", "label"],
        ['\'=HYPERLINK("x"),1.png', "a"],
        ["deep/er/c/0.png", "c"],
        ["x;=1+1.png", "b"],
    ]
    assert '"x;=1+1.png"' in output


def test_only_cells_that_a_spreadsheet_would_run_are_changed():
    formulas = [
        "=A1",
        "\t=1",
        "＝1",
        "-2+3",
        "@SUM(A1)",
        "+A1 log10(2)",
        '+IMAGE ("x")',
        "+cmd|' /C calc'!A0",
        "-[b]s!A1",
        "+A1",
        "\tb",
        "@SUM (A1)",
        "@a b+cmd|' /C calc'!A0",
    ]
    assert [as_text_cell(text) for text in formulas] == [f"'{text}" for text in formulas]
    plain = [
        "+44 20 7946 0000",
        "+44 (0)20",
        "+1-555-0100",
        "-1,5",
        "-1e+30",
        "-5%",
        "-",
        "@user hi!",
        "a=b",
    ]
    assert list(map(as_text_cell, plain)) == plain


def test_several_folders_are_one_data_set(cli, tmp_path):
    folders = [write_classes(tmp_path / name, {"a": 2, other: 2}) for name, other in (("may", "b"), ("june", "c"))]
    cli("classify", *folders, "--output-dir", tmp_path / "run", "--max-steps", 1, "--val-fraction", 0, *SMALL)
    assert json.loads(cli("evaluate", tmp_path / "run", *folders, "--json").out)["count"] == 8


def test_predict_scores_the_rest_and_then_names_a_broken_file(cli, trained, photos, tmp_path):
    (tmp_path / "empty.jpg").touch()
    outcome = cli("predict", trained, tmp_path / "empty.jpg", photos / "val/b", status=2)
    assert (len(table(outcome.out)), "empty.jpg: the file is empty" in outcome.err) == (3, True)
    assert cli("predict", trained, tmp_path / "empty.jpg", photos / "val/b", "--skip-bad-files").out == outcome.out
    assert "does not exist" in cli("predict", trained, tmp_path / "gone", status=2).err


def test_predict_keeps_each_row_and_column_of_a_table(cli, trained, photos, tmp_path):
    listed = [{"photo": photos / "val/c/0.png", "label": "x"}, {"photo": picture(COLOURS["b"]), "label": "y"}]
    answers = stoker.predict(trained, listed)
    assert [(row["photo"], row["label"], row["predicted_label"]) for row in answers] == [
        (listed[0]["photo"], "x", "c"),
        (listed[1]["photo"], "y", "b"),
    ]
    shutil.copy(photos / "val/b/0.png", tmp_path)
    (tmp_path / "list.csv").write_text("id,path\n7,gone.png\n8,0.png\n")
    output = table(cli("predict", trained, tmp_path / "list.csv", "--skip-bad-files", "--batch-size", 1).out)
    assert [row[:3] for row in output] == [["id", "path", "label"], ["7", "gone.png", ""], ["8", "0.png", "b"]]
    assert [row[1] for row in table(cli("predict", trained, photos / "val/*/0.png").out)] == ["label", "b", "c"]


def test_predict_reads_every_awkward_image(cli, trained, shared_data):
    assert len(table(cli("predict", trained, shared_data / "awkward_images").out)) == 1 + 28


def test_evaluate_agrees_with_training_and_with_predict_at_any_batch_size(cli, trained, photos, processor):
    probabilities = [float(row[2]) for row in table(cli("predict", trained / "final", photos / "val").out)[1:]]
    for batch_size in (2, 32):
        scores = json.loads(cli("evaluate", trained / "final", photos, "--json", "--batch-size", batch_size).out)
        assert (scores["count"], scores["acc1"]) == (5, 100)
        assert scores["loss"] == pytest.approx(rows(trained)[-1]["eval/loss"], abs=1e-5)
        assert scores["loss"] == pytest.approx(-sum(map(math.log, probabilities)) / 5, abs=1e-4)  # Four decimals.
    assert "  2 c 100.0  0  0  3" in cli("evaluate", trained, photos).out


def test_predict_takes_bf16_only_when_asked_for_the_fastest_format(cli, trained, photos, processor):
    def predict(*flags):
        return cli("predict", trained, photos / "val", *flags).out

    assert predict() == predict("--precision", "fp32") != predict("--bf16")
    assert predict("--precision", "auto") == (predict("--bf16") if processor == "bf16" else predict())


def test_a_model_from_a_newer_release_or_with_other_weights_is_refused(cli, trained, photos, tmp_path):
    folder = shutil.copytree(trained / "best", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    for change, message in [({"format_version": 99}, "Upgrade"), ({"id2label": {"0": "a"}}, "does not fit")]:
        (folder / "config.json").write_text(json.dumps(config | change))
        assert message in cli("predict", folder, photos, status=2).err
