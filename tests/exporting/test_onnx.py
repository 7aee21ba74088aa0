"""ONNX Runtime, fed photos that were prepared from the file's metadata alone, gives what `stoker predict` does."""

import csv
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from image_samples import write_classes
from PIL import Image

import stoker

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.slow

GUIDE = Path(__file__).parents[2] / "docs" / "export.md"
TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
RESNET = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
TRAINING = ("--max-steps", 4, "--batch-size", 4, "--val-fraction", 0, "--precision", "fp32")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), {"苹果 a": 3, "b": 3, "c": 3}, size=(32, 32))


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    """One for each step of the preparation."""
    folder = tmp_path_factory.mktemp("unseen")
    noise = np.random.default_rng(0).integers(0, 256, (6, 6, 4), dtype=np.uint8)
    blotches = Image.fromarray(noise).resize((90, 90), Image.Resampling.NEAREST)
    blotches.save(folder / "transparent.png")
    blotches = blotches.convert("RGB")
    blotches.resize((700, 501)).save(folder / "large.jpg")
    blotches.resize((13, 20)).save(folder / "small.png")
    blotches.resize((301, 40)).save(folder / "strip.png")
    blotches.convert("L").save(folder / "grey.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    blotches.resize((50, 71)).save(folder / "turned.jpg", exif=exif)
    return folder


def served(file, paths):
    """The classes and each photo's probabilities, by the program in the guide."""
    [program] = [block for block in GUIDE.read_text(encoding="utf-8").split("```") if "def classify" in block]
    names = {}
    exec(program.removeprefix("python"), names)
    return names["classify"](file, paths)


def predicted(cli, run, folder):
    return list(csv.DictReader(io.StringIO(cli("predict", run, folder).out)))


def backbone(folder, model_type, shape, processor):
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model(model_type, **shape)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def assert_serves(cli, run, unseen):
    file = run.with_suffix(".onnx")
    cli("export", run, file)
    rows = predicted(cli, run, unseen)
    classes, probabilities = served(file, [row["path"] for row in rows])
    assert len({row["probability"] for row in rows}) > 3
    assert [classes[index] for index in probabilities.argmax(1)] == [row["label"] for row in rows]
    assert probabilities.max(1) == pytest.approx([float(row["probability"]) for row in rows], abs=1e-4)
    for place in (run.parent, Path(stoker.__file__).parent, Path(torch.__file__).parent):
        assert bytes(place) not in file.read_bytes()


def test_our_convnet(cli, photos, unseen, tmp_path):
    cli("classify", photos, "--n-embd", 32, *TRAINING, "--output-dir", tmp_path / "run")
    assert_serves(cli, tmp_path / "run", unseen)


@pytest.mark.sweep
def test_our_gpt2_with_several_labels(cli, photos, unseen, tmp_path):
    tags = {"a": "red|warm", "b": "green", "c": "blue|warm"}
    rows = [f"{path},{tags[path.parent.name[-1]]}" for path in sorted(photos.rglob("*.png"))]
    (tmp_path / "tags.csv").write_text("\n".join(["image,tags", *rows]), encoding="utf-8")
    flags = ("--label-separator", "|", "--model", "gpt2", "--n-embd", 16, "--n-layer", 1, *TRAINING)
    cli("classify", tmp_path / "tags.csv", *flags, "--output-dir", tmp_path / "run")
    cli("export", tmp_path / "run", tmp_path / "run.onnx")
    rows = [row for row in predicted(cli, tmp_path / "run", unseen) if row["label"]]
    classes, probabilities = served(tmp_path / "run.onnx", [row["path"] for row in rows])
    assert rows
    for row, found in zip(rows, probabilities, strict=True):
        expected = dict(zip(row["label"].split("|"), map(float, row["probability"].split("|")), strict=True))
        given = {name: value for name, value in zip(classes, found, strict=True) if value > 0.5}
        assert given == pytest.approx(expected, abs=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "shape", "processor", "flags"),
    [
        ("resnet", RESNET, {"image_processor_type": "ViTImageProcessor", "size": 32}, ()),
        (
            "dinov2",
            TRANSFORMER | {"image_size": 64},
            {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 36}, "crop_size": 32},
            ("--freeze-backbone",),
        ),
    ],
)
def test_published_classifiers(cli, photos, unseen, tmp_path, model_type, shape, processor, flags):
    base = backbone(tmp_path / "base", model_type, shape, processor)
    cli("classify", photos, "--model", base, *flags, *TRAINING, "--lr", 0.01, "--output-dir", tmp_path / "run")
    assert_serves(cli, tmp_path / "run", unseen)
    cli("export", tmp_path / "run", tmp_path / "folder")
    assert "| Base model | `base` |" in (tmp_path / "folder" / "README.md").read_text(encoding="utf-8")
    assert not any(bytes(tmp_path) in file.read_bytes() for file in (tmp_path / "folder").iterdir())


def test_what_does_not_fit_a_format_is_told_the_one_that_does(
    cli, photos, random_gpt, save_model, bpe, tmp_path, monkeypatch
):
    cli("classify", photos, "--n-embd", 32, *TRAINING, "--output-dir", tmp_path / "run")
    assert "FILE.gguf" in cli("export", save_model(random_gpt(bpe), bpe), tmp_path / "out" / "a.onnx", status=2).err
    assert "FILE.onnx" in cli("export", tmp_path / "run", tmp_path / "out" / "a.gguf", status=2).err
    assert "--dtype" in cli("export", tmp_path / "run", tmp_path / "out" / "a.onnx", "--dtype", "fp16", status=2).err
    for package in ("onnxscript", "onnxruntime"):
        monkeypatch.setitem(sys.modules, package, None)
        assert (
            'pip install "stoker[onnx]"' in cli("export", tmp_path / "run", tmp_path / "out" / "a.onnx", status=2).err
        )
    assert not (tmp_path / "out").exists()
