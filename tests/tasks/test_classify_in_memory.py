"""`stoker.classify` on rows that a program holds, and with validation data of its own."""

import json
from pathlib import Path

import pytest
from image_samples import write_classes
from PIL import Image

import stoker

QUICK = {"n_embd": 8, "max_steps": 1, "precision": "fp32", "log_to": []}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), {"train/a": 4, "train/b": 4, "val/a": 1, "val/b": 2})


@pytest.fixture(scope="module")
def expected(photos, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    stoker.classify(photos, output_dir=run, **QUICK)
    return outcome(run)


def outcome(run):
    """Other pixels, labels or order would give another loss."""
    classes = json.loads((run / "best/config.json").read_text())["id2label"]
    scores = json.loads((run / "summary.json").read_text())["closing_evaluation"]
    for mistake in scores["mistakes"]:
        del mistake["source"]  # Each form of data has its own names for the images.
    return classes, scores


def rows(folder, cell):
    return [{"image": cell(path), "label": path.parent.name} for path in sorted(folder.glob("*/*.png"))]


def as_frame(folder):
    return pytest.importorskip("pandas").DataFrame(rows(folder, str))


def as_dataset(folder, cell):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["b", "a"])})
    return (
        datasets.Dataset.from_list(rows(folder, str))
        .cast_column("label", features["label"])
        .map(lambda row: {"image": cell(row["image"])}, features=features)
    )


FORMS = {
    "folders": lambda folder: folder,
    "relative paths": lambda folder: rows(folder, str),
    "absolute paths": lambda folder: rows(folder.absolute(), str),
    "Path objects": lambda folder: rows(folder, Path),
    "PIL images": lambda folder: rows(folder, lambda path: Image.open(path).convert("RGB")),
    "DataFrame": as_frame,
    "Dataset of paths": lambda folder: as_dataset(folder, str),
    "Dataset of bytes": lambda folder: as_dataset(folder, lambda path: Path(path).read_bytes()),
}


@pytest.mark.parametrize("form", FORMS)
def test_rows_give_the_run_that_their_folder_gives(photos, expected, tmp_path, monkeypatch, form):
    monkeypatch.chdir(photos)
    data, val_data = (FORMS[form](Path(split)) for split in ("train", "val"))
    result = stoker.classify(data, val_data=val_data, output_dir=tmp_path, **QUICK)
    assert outcome(tmp_path) == expected
    assert "stoker-" not in (tmp_path / "classification.json").read_text()  # The temporary folder.
    assert stoker.evaluate(result.best, val_data)["count"] == 3


def test_validation_rows_are_all_used_whichever_folders_their_images_lie_in(photos, tmp_path):
    train, val = rows(photos / "train", str), rows(photos / "val", str)
    stoker.classify(train[1:], val_data=train[:1] + val, output_dir=tmp_path, **QUICK)
    assert json.loads((tmp_path / "summary.json").read_text())["closing_evaluation"]["count"] == 4


def test_a_missing_image_is_named(photos, tmp_path):
    data = [*rows(photos / "train", str), {"image": "gone/0.png", "label": "a"}]
    with pytest.raises(stoker.InputError, match=r"gone/0\.png: can't be read"):
        stoker.classify(data, output_dir=tmp_path / "run", **QUICK)


def test_val_file_replaces_the_datas_own_validation_split(cli, photos, tmp_path):
    other = write_classes(tmp_path / "other", {"b": 3, "a": 2})
    flags = ("--val-file", other, "--n-embd", 8, "--max-steps", 1, "--log-to")
    said = cli("classify", photos, "--output-dir", tmp_path / "run", *flags).err
    assert "8 training and 5 validation images" in said
    assert "Left out 3 images of the val split" in said
