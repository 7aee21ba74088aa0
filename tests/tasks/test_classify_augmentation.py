"""Mirror images and crops are trained on only where they keep an image's class."""

import json

import numpy as np
import pytest
from image_samples import arrow, dot_in_row, dot_of_size, letter, write_drawings
from PIL import Image

import stoker
from stoker.data.readers import TRAIN, ReadOptions
from stoker.tasks.classify.images.dataset import training_classes
from stoker.tasks.classify.images.invariance import InvarianceTest
from stoker.tasks.classify.images.layout import find_labelled_images
from stoker.tasks.classify.images.table import LabelOptions
from stoker.tasks.classify.labels import LabelledFile


def files_in(path):
    return [item for item in find_labelled_images(path, ReadOptions(), LabelOptions()).files if item.split == TRAIN]


def measure(files):
    return InvarianceTest(files, training_classes(files))


@pytest.mark.parametrize(
    ("draw", "classes", "count", "mirror_harms", "crop_harms"),
    [
        (arrow, ("left", "right"), 8, True, False),
        (arrow, ("up", "down"), 40, False, False),
        (letter, "bd", 10, True, False),
        (letter, "AHMOTUVWXYbd", 20, True, False),
        (letter, "AHOT", 30, False, False),
        (dot_in_row, "0123", 50, False, True),
        (dot_of_size, "012", 50, False, True),
    ],
)
def test_harm_is_found_where_the_class_is_a_side_a_place_or_a_size(
    tmp_path, draw, classes, count, mirror_harms, crop_harms
):
    test = measure(files_in(write_drawings(tmp_path, draw, classes, count, size=64)))
    assert (test.is_conclusive, test.mirror_harms, test.crop_harms(64)) == (True, mirror_harms, crop_harms)


def test_harm_is_found_in_one_of_several_labels(tmp_path):
    files = files_in(write_drawings(tmp_path, arrow, ("left", "right"), 20))
    assert measure([LabelledFile(item.file, ("arrow", *item.labels), TRAIN) for item in files]).mirror_harms


def test_handwritten_digits_are_not_mirrored(tmp_path):
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number in range(60):
        (folder := tmp_path / str(digits.target[number])).mkdir(exist_ok=True)
        Image.fromarray((15 * digits.images[number]).astype(np.uint8)).save(folder / f"{number}.png")
    assert measure(files_in(tmp_path)).mirror_harms


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "size"), [("cifar10_subset.tar", 32), ("flowers_uneven.tar", 64)])
def test_ordinary_photos_keep_mirror_images_and_crops(shared_data, name, size):
    files = files_in(shared_data / name)
    for sample in (files, files[::4]):
        test = measure(sample)
        assert (test.is_conclusive, test.mirror_harms, test.crop_harms(size)) == (True, False, False)


@pytest.mark.parametrize(
    ("classes", "count", "given", "flip"),
    [
        (("left", "right"), 10, {}, False),
        (("left", "right"), 10, {"flip": True}, True),
        (("up", "down"), 10, {}, True),
        (("up", "down"), 3, {}, False),
    ],
)
def test_the_choice_is_stored_and_the_saved_model_follows_it(tmp_path, classes, count, given, flip):
    folder = write_drawings(tmp_path / "data", arrow, classes, count)
    stoker.classify(folder, output_dir=tmp_path / "run", n_embd=8, max_steps=1, log_to=[], **given)
    assert json.loads((tmp_path / "run/config.json").read_text())["flip"] == flip
    assert json.loads((tmp_path / "run/best/config.json").read_text())["network"]["mirror"] == flip


@pytest.mark.sweep
@pytest.mark.parametrize("count", [20, 200])
def test_arrows_that_point_left_and_right_are_all_told_apart_with_no_flags(tmp_path, count):
    result = stoker.classify(
        write_drawings(tmp_path / "data", arrow, ("left", "right"), count), output_dir=tmp_path / "run"
    )
    new = write_drawings(tmp_path / "new", arrow, ("left", "right"), 50, seed=1)
    assert stoker.evaluate(result.best, new)["acc1"] == 100
