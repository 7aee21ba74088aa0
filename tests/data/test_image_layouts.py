"""Images as they were downloaded give the right classes and splits, or a message that names the cause."""

import csv
import io
import json
import shutil
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

import pyarrow
import pytest
from hypothesis import given, settings, strategies as st
from image_samples import encoded, picture
from pyarrow import parquet

from stoker.data.readers import ReadOptions
from stoker.runtime.errors import InputError
from stoker.tasks.classify.images.files import read_bytes
from stoker.tasks.classify.images.layout import find_labelled_images
from stoker.tasks.classify.images.table import LabelOptions
from stoker.tasks.classify.labels import merge_spellings

PICTURES = [encoded(picture(seed=seed, size=(2, 2))) for seed in range(12)]
CLEAN = [(number, ("cat", "dog")[number % 2], ("train", "train", "val", "test")[number // 3]) for number in range(12)]


def write(folder, files):
    """`files` maps a name to its text or bytes, or to the number of a picture."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = PICTURES[content] if isinstance(content, int) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def images(*names):
    return {name if "." in name else f"{name}/{number}.png": number for number, name in enumerate(names)}


def read(path, *, fields=None, **flags):
    """The number, the labels and the split of each picture."""
    read_options = ReadOptions(**flags)
    files = merge_spellings(
        find_labelled_images(path, read_options, fields or LabelOptions()).files, read_options.report
    )
    read.notes = "\n".join(read_options.report.lines())
    return sorted((PICTURES.index(read_bytes(item.file)), "+".join(item.labels), item.split) for item in files)


def places(path, **options):
    return " ".join(f"{split}/{label}" for _, label, split in read(path, **options))


def as_parquet(rows):
    buffer = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), buffer, row_group_size=2)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("training_set/cat training_set/dog test_set/cat test_set/dog", "train/cat train/dog test/cat test/dog"),
        ("seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/a seg_pred/seg_pred", "train/a train/b test/a"),
        ("train/train/a train/train/b test/test", "train/a train/b"),
        ("train/a train/b holdout/a holdout/b", "train/a train/b test/a test/b"),
        ("learn/a learn/b validation/a validation/b", "train/a train/b val/a val/b"),
        ("train/a train/b test/unknown", "train/a train/b"),
        ("a/train a/test b/train b/test", "train/a test/a train/b test/b"),
        ("train bus", "train/train train/bus"),
        ("valid invalid", "train/valid train/invalid"),
        ("train/Cat train/dog val/cat", "train/Cat train/dog val/Cat"),
    ],
)
def test_folders_give_classes_and_splits(tmp_path, folders, expected):
    assert places(write(tmp_path, images(*folders.split()))) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/cat.1.jpg train/dog.1.jpg test_images/1.jpg", "folder named after its class.*table of labels"),
        ("first/cat first/dog second/cat second/dog", "as splits do.*--label-field 2"),
        ("cat dog test", "--exclude test"),
        ("set/train/a set/train/b set/val/a docs docs", "--include set to read it alone"),
        ("pets/cat pets/cat pets/dog pets/dog assets", "--include pets to read it alone"),
        ("v1/train/a v1/train/b v1/val/a v2/train/a v2/train/b v2/val/a", "--include v1"),
    ],
)
def test_folders_that_leave_doubt_are_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, images(*names.split())))


def test_the_flags_that_a_refusal_names_settle_it(tmp_path):
    write(tmp_path, images("first/cat", "first/dog", "second/cat", "second/dog"))
    assert places(tmp_path, fields=LabelOptions(label_field="1")) == "train/first train/first train/second train/second"
    assert places(tmp_path, fields=LabelOptions(label_field="2")) == "train/cat train/dog train/cat train/dog"
    assert places(tmp_path, include=["first"]) == places(tmp_path, exclude=["second"]) == "train/cat train/dog"


def test_a_kaggle_download_trains_on_its_labelled_ids_only(tmp_path):
    files = images("train/007.jpg", "train/8.jpg", "train/9.jpg", "train/10.jpg", "test/8.jpg")
    tables = {"train.csv": "id,has_cactus\n7,1\n8,0\n9,1\n10,1\n", "test.csv": "id\n8\n"}
    write(tmp_path, files | tables | {"sample_submission.csv": "id,has_cactus\n8,0.5\n"})
    expected = [(0, "1", "train"), (1, "0", "train"), (2, "1", "train"), (3, "1", "train")]
    assert read(tmp_path) == read(tmp_path / "train.csv") == expected
    assert read(tmp_path, exclude=["10.jpg"]) == read(tmp_path / "train.csv", exclude=["10.jpg"]) == expected[:3]


def test_a_list_of_test_ids_keeps_them_from_training(tmp_path):
    tables = {"labels.csv": "id,label\na,x\nb,y\nc,x\n", "test.csv": "id\nc\n"}
    assert places(write(tmp_path, images("a.png", "b.png", "c.png") | tables)) == "train/x train/y test/x"


def test_several_labels_come_from_one_hot_columns_a_separator_or_a_list(tmp_path):
    write(tmp_path, images("a.png", "b.png", "c.png"))
    expected = "train/sea+sky train/sky train/"
    write(tmp_path, {"_classes.csv": "filename, sky, sea\na.png, 1, 1\nb.png, 1, 0\nc.png, 0, 0\n"})
    assert places(tmp_path) == expected
    write(tmp_path, {"_classes.csv": "image,tags\na,sky | sea\nb,sky\nc,\n"})
    assert places(tmp_path, fields=LabelOptions(label_separator="|")) == expected
    write(tmp_path, {"_classes.csv": "image,labels\na,\"['sky', 'sea']\"\nb,['sky']\nc,[]\n"})
    assert places(tmp_path) == expected
    for cells in (["[0 1]", "[1]", "[]"], ["[1. 1. 0.]", "[0. 1. 0.]", "[0. 0. 0.]"]):
        write(tmp_path, {"_classes.csv": "image,labels\na,{}\nb,{}\nc,{}\n".format(*cells)})
        assert places(tmp_path) == "train/0+1 train/1 train/"


def test_every_column_is_used_or_named_as_left_out(tmp_path):
    rows = [{"id": 1, "path": "a.png", "label": "x", "split": "train"}, {"path": "b.png", "label": "y", "caption": "B"}]
    write(tmp_path, images("a.png", "b.png") | {"labels.jsonl": "\n".join(map(json.dumps, rows))})
    assert places(tmp_path) == "train/x train/y"
    assert "Left out the fields 'id', 'caption'." in read.notes


def test_labels_that_differ_only_in_spelling_are_merged_and_named(tmp_path):
    table = "path,label\na.png,Cat\nb.png,cat\nc.png,0\nd.png,0.0\ne.png,cat\n"
    write(tmp_path, images("a.png", "b.png", "c.png", "d.png", "e.png") | {"labels.csv": table})
    assert places(tmp_path) == "train/cat train/cat train/0 train/0 train/cat"
    assert "'Cat' and 'cat' are taken as one class" in read.notes


@pytest.mark.parametrize(
    ("table", "message", "can_be_skipped"),
    [
        ("path,label\na.png,x\nb.png,y\nc.png,#N/A\n", "line 4: the label is '#N/A'", True),
        ("path,x,y\na.png,1,0\nb.png,0,1\nc.png,0,0\n", "line 4: the image has no label.*--label-separator", True),
        ("a.png,x\nb.png,y\nc.png,x\n", "no header row", False),
        ("path,label\n", "labels.csv lists no images", False),
        ("id,label\n1,x\n2,y\n", "no column of paths that leads to images", False),
        ("a,x\nb,y\nc,x\n", "no header row", False),
        ("path,kind,colour\na.png,x,red\nb.png,y,red\n", "'kind', 'colour'. Name it with --label-field", False),
    ],
)
def test_a_table_that_leaves_doubt_is_refused(tmp_path, table, message, can_be_skipped):
    write(tmp_path, images("a.png", "b.png", "c.png") | {"labels.csv": table})
    with pytest.raises(InputError, match=message):
        read(tmp_path)
    if can_be_skipped:
        assert places(tmp_path, skip_bad_rows=True) == "train/x train/y"
        assert "line 4" in read.notes


def test_class_folders_yield_to_a_table_only_where_it_is_meant(tmp_path):
    write(tmp_path, images("cat", "cat", "dog"))
    by_folders = "train/cat train/cat train/dog"
    write(tmp_path, {"list.csv": "path,label\ncat/0.png,0\ndog/2.png,1\n"})
    assert places(tmp_path) == by_folders
    write(tmp_path, {"list.csv": "path,label,probability\ncat/0.png,cat,1\ncat/1.png,dog,1\ndog/2.png,dog,1\n"})
    assert places(tmp_path) == by_folders
    write(tmp_path, {"list.csv": "path,label\ncat/0.png,manx\ncat/1.png,sphynx\ndog/2.png,pug\n"})
    with pytest.raises(InputError, match=r"--exclude list.csv for the folders, or --image-field 'path'"):
        read(tmp_path)
    assert places(tmp_path, exclude=["list.csv"]) == by_folders
    assert places(tmp_path, fields=LabelOptions(image_field="path")) == "train/manx train/sphynx train/pug"


def test_an_archive_beside_what_was_unpacked_from_it_is_not_read_again(tmp_path):
    folder = write(tmp_path / "data", images("a.png", "b.png") | {"labels.csv": "id,label\na,x\nb,y\n"})
    shutil.move(shutil.make_archive(tmp_path / "archive", "zip", folder), folder)
    assert places(folder) == "train/x train/y"


def test_the_names_in_a_zip_follow_the_encoding(tmp_path):
    with zipfile.ZipFile(tmp_path / "fruit.zip", "w") as archive:
        archive.writestr("AAAA/0.png", PICTURES[0])
        archive.writestr("BBBB/1.png", PICTURES[1])
    data = (tmp_path / "fruit.zip").read_bytes()
    write(
        tmp_path, {"fruit.zip": data.replace(b"AAAA/", "苹果/".encode("gbk")).replace(b"BBBB/", "香蕉/".encode("gbk"))}
    )
    assert places(tmp_path / "fruit.zip", encoding="gbk") == "train/苹果 train/香蕉"


SPLIT_NAMES = [
    {"train": "train", "val": "val", "test": "test"},
    {"train": "Training", "val": "Validation", "test": "Testing"},
    {"train": "training_set", "val": "valid_set", "test": "test_set"},
    {"train": "train_images", "val": "dev_images", "test": "test_images"},
]


def as_table(draw, name, rows):
    """In one of the forms in which people save a table."""
    form = draw(st.sampled_from(["csv", "semicolons", "tsv", "jsonl", "json", "parquet"]))
    if form == "parquet":
        return {f"{name}.parquet": as_parquet(rows)}
    if form.startswith("json"):
        return {f"{name}.{form}": json.dumps({"data": rows}) if form == "json" else "\n".join(map(json.dumps, rows))}
    text = io.StringIO()
    csv.writer(text, delimiter={"csv": ",", "semicolons": ";", "tsv": "\t"}[form]).writerows(
        [list(rows[0]), *(row.values() for row in rows)]
    )
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
    return {f"{name}.{'tsv' if form == 'tsv' else 'csv'}": text.getvalue().encode(encoding)}


@st.composite
def layouts(draw):
    """`CLEAN` as the files of some download."""
    names = draw(st.sampled_from(SPLIT_NAMES))
    kind = draw(st.sampled_from(["folders", "doubled", "one table", "tables", "one-hot", "metadata", "bytes"]))
    image = draw(st.sampled_from(["path", "File Name", "image_id", "photo"]))
    column = draw(st.sampled_from(["label", "Class", "category"]))
    cell = draw(st.sampled_from(["{0}/{1}.png", ".\\{0}\\{1}.png", "/home/me/{0}/{1}.png", "{1}.png", "{1}", "{1:03}"]))
    spell = draw(st.sampled_from([str, str.title, " {} ".format]))
    files = {"README.md": "# Pets", ".DS_Store": "x"} if draw(st.booleans()) else {}
    tables = {}
    for number, label, split in CLEAN:
        folder = "images" if kind == "one table" else names[split]
        label = spell(label) if number % 5 == 0 and kind not in ("folders", "doubled", "one-hot") else label
        row = {image: cell.format(folder, number), column: label}
        table = names[split]
        if kind in ("folders", "doubled"):
            files[f"{folder}/{folder if kind == 'doubled' else '.'}/{label}/{number}.png"] = number
            continue
        if kind == "bytes":
            row[image] = {"bytes": PICTURES[number], "path": None}
        else:
            files[f"{folder}/{number}.png"] = number
        if kind == "one table":
            table = "labels"
            row["split"] = names[split]
        elif kind == "one-hot":
            table = f"{folder}/_classes"
            row = {"filename": f"{number}.png", "cat": int(label == "cat"), "dog": int(label == "dog")}
        elif kind == "metadata":
            table = "metadata"
        tables.setdefault(table, []).append(row)
    for name, rows in tables.items():
        files |= (
            {f"data/{name}-00000-of-00001.parquet": as_parquet(rows)} if kind == "bytes" else as_table(draw, name, rows)
        )
    wrapper = draw(st.sampled_from(["", "pets/", "my_test_project/v1/"]))
    return {wrapper + name: content for name, content in files.items()}


@pytest.mark.slow
@settings(max_examples=60)
@given(layouts(), st.sampled_from([None, "zip", "tar", "gztar"]), st.booleans())
@pytest.mark.sweep
def test_every_layout_gives_the_images_labels_and_splits_of_the_clean_one(files, packing, lies_in_a_folder):
    with tempfile.TemporaryDirectory() as scratch:
        path = write(Path(scratch, "data"), files)
        if packing:
            path = Path(shutil.make_archive(Path(scratch, "download", "archive"), packing, path))
            path = path.parent if lies_in_a_folder else path
        assert read(path) == CLEAN


@pytest.mark.slow
@pytest.mark.parametrize("form", ["class folders", "metadata.csv", "metadata.jsonl", "to_parquet", "save_to_disk"])
@pytest.mark.sweep
def test_what_the_datasets_library_reads_is_read_alike(tmp_path, form):
    datasets = pytest.importorskip("datasets")
    folder = tmp_path / "data"
    for split, name in {"train": "train", "val": "validation", "test": "test"}.items():
        own = [(number, label) for number, label, place in CLEAN if place == split]
        if form.startswith("metadata"):  # The folders below a split then mean nothing.
            rows = [{"file_name": f"part{number // 2 % 2}/{number}.png", "label": label} for number, label in own]
            lines = ["file_name,label", *(",".join(row.values()) for row in rows)]
            text = "\n".join(lines if form.endswith("csv") else map(json.dumps, rows))
            write(folder / name, {row["file_name"]: n for row, (n, _) in zip(rows, own, strict=True)} | {form: text})
        else:
            write(folder / name, {f"{label}/{number}.png": number for number, label in own})
    theirs = datasets.load_dataset("imagefolder", data_dir=folder, cache_dir=tmp_path / "cache")
    theirs = theirs.cast_column("image", datasets.Image(decode=False))
    expected = []
    for name, rows in theirs.items():
        spelt = getattr(rows.features["label"], "int2str", str)
        expected += [
            (int(Path(row["image"]["path"]).stem), spelt(row["label"]), name[:3] if name[0] == "v" else name)
            for row in rows
        ]
    if form == "save_to_disk":
        theirs.save_to_disk(folder := tmp_path / "saved")
    elif form == "to_parquet":
        folder = tmp_path / "saved"
        for name, rows in theirs.items():
            with_bytes = rows.map(
                lambda row: {"image": {"bytes": Path(row["image"]["path"]).read_bytes(), "path": None}}
            )
            with_bytes.to_parquet(folder / f"data/{name}-00000-of-00001.parquet")
    assert read(folder) == sorted(expected)
    assert Counter(split for *_, split in expected) == {"train": 6, "val": 3, "test": 3}
