"""Folders, archives and tables become checked sets of images, and sets become batches."""

import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from image_samples import COLOURS, encoded, picture, write_classes
from PIL import Image

from stoker.data.loader import SeekableLoader
from stoker.data.readers import ReadOptions
from stoker.models.vision.preprocessing import Preprocessing
from stoker.runtime.errors import InputError
from stoker.tasks.classify.images import cache, files
from stoker.tasks.classify.images.batches import Augmentation, EvaluationExamples, TrainingExamples
from stoker.tasks.classify.images.dataset import load_splits
from stoker.tasks.classify.images.layout import find_labelled_images
from stoker.tasks.classify.images.table import LabelOptions

RAW = Preprocessing(16, 16, mean=(0, 0, 0), std=(1 / 255,) * 3)
SPLIT = {"train/a": 3, "train/b": 3, "val/a": 1, "val/b": 2}


@pytest.fixture
def load(tmp_path):
    def load(path, preprocessing=RAW, **options):
        read_options = ReadOptions()
        found = find_labelled_images(path, read_options, LabelOptions())
        sets = load_splits(found, preprocessing, tmp_path / "cache", read_options.report, **options)
        load.notes = "\n".join(read_options.report.lines())
        load.test = sets.test
        return sets.train, sets.val

    return load


@pytest.fixture
def photos(tmp_path):
    return write_classes(tmp_path / "photos", SPLIT)


def fingerprints(sets):
    return [images.fingerprint() for images in sets]


def first_epoch(examples, batch_size, epoch=0, **options):
    size = len(examples)
    batches = SeekableLoader(examples, batch_size, **options).batch_indices(epoch * size, (epoch + 1) * size)
    return [torch.cat(parts) for parts in zip(*map(examples.fetch, batches), strict=True)]


@pytest.mark.parametrize("kind", ["tar", "gztar", "xztar", "zip"])
def test_an_archive_gives_what_its_folder_gives(load, photos, tmp_path, kind):
    archive = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "photos")
    train, val = load(tmp_path / archive)
    assert (train.classes, train.labels.tolist(), val.labels.tolist()) == (("a", "b"), [0, 0, 0, 1, 1, 1], [0, 1, 1])
    assert np.array_equal(val.pixels(2), Image.open(photos / "val/b/1.png"))
    assert fingerprints([train, val]) == fingerprints(load(photos))


def test_a_spreadsheets_csv_gives_what_its_folder_gives(load, photos):
    rows = ["{0}\\{1}\\{2}; {1} ;{0}".format(*path.parts[-3:]) for path in photos.rglob("*.png")]
    (photos / "list.csv").write_text("\r\n".join(["File name;Label;Split", *rows, ""]), encoding="utf-8-sig")
    assert fingerprints(load(photos / "list.csv")) == fingerprints(load(photos))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no images"),
        ("train/a/0.png,0\ntrain/b/0.png,1\n", "header path,label"),
        ("train/a/0.png,a\ntrain/b/0.png,b\n", "header path,label"),
        ("path,colour\ntrain/a/0.png,a\n", "'colour'. Name it with --label-field"),
        ("path,label\ntrain/a/0.png,a\ntrain/b/0.png,\n", "line 3: the label is empty"),
        ("path,label\ntrain/a/0.png,a\ntrain/a/0.png,b\n", "line 3.*line 2"),
        ("path,label,split\ntrain/a/0.png,a,holdout\n", "line 2: unknown split"),
        ("path,label\ntrain/a/0.png,a\ngone.png,b\n", "gone.png: can't be read"),
    ],
)
def test_a_bad_table_is_refused_with_the_place(load, photos, text, message):
    (photos / "list.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load(photos / "list.csv")


def test_stray_files_are_passed_over_and_misnamed_images_are_read(load, photos):
    for name in ("train/.DS_Store", "train/a/._0.png", "train/a/Thumbs.db", "train/a/notes.txt", "__MACOSX/a/0.png"):
        (photos / name).parent.mkdir(exist_ok=True, parents=True)
        (photos / name).write_bytes(b"BM is how a bitmap starts")
    for seed, (name, kind) in enumerate({"X.JPG": "WEBP", "no suffix": "JPEG", "y.dat": "BMP"}.items()):
        (photos / "train/a" / name).write_bytes(encoded(picture(seed=seed), kind))
    (photos / "train/a/loop").symlink_to(photos / "train")
    train, _ = load(photos)
    assert [name.removeprefix("train/a/") for name in train.names[:6]] == [
        "0.png",
        "1.png",
        "2.png",
        "X.JPG",
        "no suffix",
        "y.dat",
    ]
    assert len(train) == 9


def test_broken_files_are_all_named_and_can_be_skipped(load, photos, capsys):
    whole = encoded(picture(size=(64, 64)), "JPEG")
    (photos / "train/a/half.jpg").write_bytes(whole[: len(whole) // 2 + 200])
    (photos / "val/b/empty.png").touch()
    (photos / "val/b/link.png").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"(?s)half.jpg: damaged.*empty.png: the file is empty.*link.png.*--skip-bad"):
        load(photos)
    assert [len(images) for images in load(photos, skip_bad_files=True)] == [6, 3]
    assert "half.jpg" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9])
def test_a_truncated_or_empty_archive_is_refused(load, photos, tmp_path, kind, share):
    archive = tmp_path / shutil.make_archive(tmp_path / "packed", kind, photos)
    data = archive.read_bytes().rstrip(b"\0")
    archive.write_bytes(data[: int(len(data) * share)])
    with pytest.raises(InputError, match=r"not a whole tar or zip|cut short"):
        load(archive)


def test_a_tar_that_ends_between_two_files_is_refused(load, photos, tmp_path):
    path = tmp_path / shutil.make_archive(tmp_path / "packed", "tar", photos)
    with tarfile.open(path) as archive:
        cut = archive.getmembers()[-1].offset
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(InputError, match="breaks off"):
        load(path)


def test_an_oversized_member_is_refused_without_being_inflated(load, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10_000)
    path = tmp_path / shutil.make_archive(tmp_path / "packed", "zip", photos)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("train/a/huge.png", bytes(20_000))
    with pytest.raises(InputError, match=r"huge\.png: 20,000 bytes is over the limit"):
        load(path)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"a": 0}, "holds no images"),
        ({".": 2}, "not in class folders"),
        ({"train": 2, "val": 2}, "not in class folders"),
        ({"a": 3}, "only the class a"),
        ({"train/a": 1, "train/b": 1, "val/zebra": 1}, "class zebra"),
    ],
)
def test_an_unusable_layout_is_refused(load, tmp_path, counts, message):
    with pytest.raises(InputError, match=message):
        load(write_classes(tmp_path / "photos", counts))


@pytest.mark.parametrize(
    ("counts", "classes", "sizes"),
    [
        ({"car": 5, "train": 5}, ("car", "train"), [8, 2]),
        ({"a/2019": 3, "a/2020": 2, "b": 5}, ("a", "b"), [8, 2]),
        ({"set/train/a": 5, "set/train/b": 5, "set/test": 9}, ("a", "b"), [8, 2]),
        ({"Train/a": 2, "Train/b": 2, "valid/b": 3, "test/b": 9}, ("a", "b"), [4, 3]),
        ({"train/caf\u00e9": 2, "train/b": 2, "val/cafe\u0301": 1}, ("b", "caf\u00e9"), [4, 1]),
    ],
)
def test_common_layouts_are_understood(load, tmp_path, counts, classes, sizes):
    sets = load(write_classes(tmp_path / "photos", counts))
    assert (sets[0].classes, [len(images) for images in sets]) == (classes, sizes)


def test_the_split_is_stratified_and_keeps_copies_together(load, tmp_path):
    folder = write_classes(tmp_path / "photos", {"a": 12, "b": 4, "c": 1})
    for index in range(8):
        Image.open(folder / f"a/{index}.png").save(folder / f"a/{index} copy.bmp")
    train, val = load(folder, val_fraction=0.2)
    assert (np.bincount(train.labels).tolist(), np.bincount(val.labels).tolist()) == ([16, 3, 1], [4, 1])
    assert val.names[:4] == ["a/10.png", "a/11.png", "a/8.png", "a/9.png"]
    assert load(folder, val_fraction=0)[1] is None


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_copy_of_a_held_out_image_is_not_trained_on(load, photos, split):
    (photos / split / "a").mkdir(parents=True, exist_ok=True)
    Image.open(photos / "train/a/1.png").save(photos / split / "a/again.bmp")
    assert [name for name in load(photos)[0].names if "/a/" in name] == ["train/a/0.png", "train/a/2.png"]
    assert f"train/a/1.png = {split}/a/again.bmp" in load.notes
    assert len(load(photos, separate_splits=False)[0]) == 6


def test_images_that_differ_by_a_scratch_are_no_copies(load, photos):
    part = np.tile(np.linspace(0, 255, 64).astype(np.uint8), (64, 1))
    Image.fromarray(part).save(photos / "train/a/part.png")
    part[20:24, 40:42] = 0
    Image.fromarray(part).save(photos / "val/a/part.png")
    assert "train/a/part.png" in load(photos, Preprocessing(64, 64))[0].names


def test_a_validation_split_that_repeats_the_training_images_gives_way_to_a_held_out_one(load, tmp_path):
    folder = write_classes(tmp_path / "photos", {"train/a": 5, "train/b": 5})
    shutil.copytree(folder / "train", folder / "val")
    train, val = load(folder)
    assert (len(train), len(val)) == (8, 2)
    assert all(name.startswith("train/") and name not in train.names for name in val.names)


def test_a_class_of_one_picture_keeps_its_training_images(load, photos):
    for path in photos.glob("*/a/*.png"):
        picture().save(path)
    assert len(load(photos)[0]) == 6
    assert "Most images of a are the same few pictures" in load.notes


def test_a_test_split_is_kept_apart_and_cannot_stop_a_run(load, tmp_path):
    folder = write_classes(tmp_path / "photos", {"train/a": 5, "train/b": 5, "test/a": 2, "test/b": 1, "test/zebra": 1})
    (folder / "test/b/empty.png").touch()
    train, val = load(folder)
    assert all(name.startswith("train/") for name in train.names + val.names)
    assert load.test.names == ["test/a/0.png", "test/a/1.png", "test/b/0.png"]
    assert "test/zebra/0.png" in load.notes
    assert "test/b/empty.png" in load.notes


@pytest.mark.slow
def test_photos_that_were_scaled_and_saved_again_are_left_out_and_no_others(load, shared_data, tmp_path):
    with tarfile.open(shared_data / "flowers_uneven.tar") as archive:
        photos = [Image.open(archive.extractfile(file)) for file in archive if "train/tulips/" in file.name]
        for number, photo in enumerate(photos):
            folder = tmp_path / "photos" / ("val" if number >= 80 else "train") / "ab"[number % 2]
            folder.mkdir(parents=True, exist_ok=True)
            photo.save(folder / f"{number}.jpg", quality=95)
    for number, photo in enumerate(photos[:10]):
        copy = photo.resize((photo.width * 2 // 3, photo.height * 2 // 3))
        copy.save(folder.with_name("ab"[number % 2]) / f"copy{number}.jpg", quality=60)
    train, _ = load(tmp_path / "photos", Preprocessing(64, 73))
    assert sorted(train.names) == sorted(f"train/{'ab'[number % 2]}/{number}.jpg" for number in range(10, 80))


def test_classes_too_small_to_validate_are_named(load, tmp_path):
    load(write_classes(tmp_path / "photos", {"a": 25, "b": 6, "c": 1}, (2, 2)))
    assert "whose scores say little: c (0), b (1)." in load.notes


def test_the_cache_is_reused_until_a_file_changes_or_it_is_damaged(load, photos, tmp_path, monkeypatch):
    decoded, decode = [], cache.decode_image
    monkeypatch.setattr(cache, "decode_image", lambda *arguments: decoded.append(1) or decode(*arguments))
    before = fingerprints(load(photos))
    assert (fingerprints(load(photos)), len(decoded)) == (before, 9)
    (tmp_path / "cache/pixels.bin").write_bytes(b"short")
    assert (fingerprints(load(photos)), len(decoded)) == (before, 18)
    picture(seed=99).save(photos / "train/a/0.png")
    train, val = load(photos)
    assert np.array_equal(train.pixels(0), picture(seed=99))
    assert (train.fingerprint() != before[0], val.fingerprint()) == (True, before[1])


@pytest.mark.parametrize("stretch", [False, True])
def test_images_of_any_shape_make_one_batch_and_take_bounded_room(load, tmp_path, stretch):
    folder = write_classes(tmp_path / "photos", {"a": 1, "b": 1})
    for size in [(1, 1), (1, 3000), (900, 2), (640, 480), (65, 63)]:
        picture(size=size).save(folder / f"a/{size}.png")
    preprocessing = Preprocessing(56, 64, stretch)
    train, _ = load(folder, preprocessing, val_fraction=0)
    assert max(train.pixels(index).size for index in range(7)) <= 64 * 192 * 3
    for examples in (EvaluationExamples(train, preprocessing), TrainingExamples(train, preprocessing, Augmentation())):
        assert first_epoch(examples, 7)[0].shape == (7, 3, 56, 56)


def test_random_labels_are_a_fixed_share_for_a_seed(load, tmp_path):
    train, _ = load(write_classes(tmp_path / "photos", {f"k{n}": 2 for n in range(50)}, (2, 2)), val_fraction=0)
    noisy = train.with_random_labels(0.4, seed=1).labels
    assert 36 <= (noisy != train.labels).sum() <= 40
    assert np.array_equal(noisy, train.with_random_labels(0.4, seed=1).labels)
    assert not np.array_equal(noisy, train.with_random_labels(0.4, seed=2).labels)


@pytest.mark.parametrize("size", [16, 56])
def test_augmentation_depends_on_seed_and_position_alone(load, photos, size):
    preprocessing = Preprocessing(size, size)
    examples = TrainingExamples(load(photos, preprocessing)[0], preprocessing, Augmentation(mixup=0.8, cutmix=1))
    pixels, targets = first_epoch(examples, 6)
    assert all(map(torch.equal, first_epoch(examples, 4), (pixels, targets)))
    assert not torch.equal(first_epoch(examples, 6, seed=1)[0], pixels)
    assert not torch.equal(first_epoch(examples, 6, epoch=2)[0], pixels)


def test_each_image_shows_its_other_side_in_the_next_epoch(load, photos):
    examples = TrainingExamples(load(photos)[0], RAW, Augmentation(crop=False))
    assert torch.equal(first_epoch(examples, 6)[0], first_epoch(examples, 6, epoch=1)[0].flip(-1))


@pytest.mark.parametrize("mixing", [{"mixup": 1.0}, {"cutmix": 1.0}])
def test_a_mixed_target_is_the_share_of_each_class_in_the_pixels(load, tmp_path, mixing):
    for name, colour in COLOURS.items():
        (tmp_path / "plain" / name).mkdir(parents=True)
        for index in range(4):
            Image.new("RGB", (16, 16), colour).save(tmp_path / "plain" / name / f"{index}.png")
    examples = TrainingExamples(load(tmp_path / "plain", val_fraction=0)[0], RAW, Augmentation(**mixing))
    pixels, targets = first_epoch(examples, 5)
    assert (targets.max(1).values < 0.95).any()
    assert torch.allclose(pixels.mean((2, 3)), targets @ torch.tensor([*COLOURS.values()]).float(), atol=0.6)


def test_smoothed_targets_give_torchs_smoothed_loss(load, photos):
    train, _ = load(photos)
    _, targets = first_epoch(TrainingExamples(train, RAW, Augmentation(smoothing=0.2)), 6)
    scores, loss = torch.arange(12.0).view(6, 2).sin(), torch.nn.functional.cross_entropy
    assert torch.allclose(loss(scores, targets), loss(scores, torch.from_numpy(train.labels), label_smoothing=0.2))


def test_a_label_is_one_class_however_its_accent_is_stored(tmp_path):
    (tmp_path / "labels.csv").write_text("path,label\na.png,caf\u00e9\nb.png,cafe\u0301\n", encoding="utf-8")
    found = find_labelled_images(tmp_path / "labels.csv", ReadOptions(), LabelOptions())
    assert [item.labels for item in found.files] == [("caf\u00e9",)] * 2


def test_data_that_is_all_held_out_says_why_and_the_remedy_works(tmp_path, load):
    root = write_classes(tmp_path / "download", {"images/a": 6, "images/b": 6})
    paths = sorted(root.glob("images/*/*"))
    rows = [f"{path.rename(root / 'images' / f'{n}{path.suffix}').name},{'ab'[n // 6]}" for n, path in enumerate(paths)]
    (root / "test.csv").write_text("\n".join(["filename,label", *rows]))
    with pytest.raises(InputError, match=r"aside as test\..*table itself"):
        load(root)
    assert load(root / "test.csv")[0].classes == ("a", "b")
