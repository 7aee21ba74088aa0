"""One data set in any layout, format and spelling gives the same examples and splits. Archives stay within bounds."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc

import openpyxl
import pyarrow
import pytest
from pyarrow import feather
from text_helpers import documents_of, jsonl, parquet_bytes, prepared, tarred, write_files, zipped

from stoker.data.readers import ReadOptions, TextField, find_data, find_held_out, read_records, streams
from stoker.runtime.errors import InputError

WORDS = [
    "whale",
    "café,",
    "中文",
    '"Call',
    'me"',
    "a;b",
    "x|y",
    "two\nlines",
    "tab\there",
    "1851",
    "text",
    "🙂",
    "it's",
]
SPELLINGS = {
    "train": ["train", "training", "Train", "TRAIN", "trainset", "training_set", "train_data"],
    "val": ["val", "validation", "valid", "dev", "Validation", "devset", "val_data"],
    "test": ["test", "testing", "Test", "TEST", "testset", "test_set", "test_data"],
}
PLACES = [
    "{split}-{shard:05}-of-00003",
    "data/{split}-{shard:05}-of-00003-0123456789abcdef",
    "{split}/part-{shard:05}",
    "default/{split}/{shard:04}",
    "reviews_{split}_{shard}",
    "corpus v2/raw/reviews.{split}.{shard}",
]
EXTRAS = {
    "README.md": "# Reviews",
    "LICENSE": "Terms",
    "dataset_infos.json": '{"description": "Reviews"}',
    "sample_submission.csv": "id,text\n1,none\n",
    "download.py": "print(1)",
    "cover.png": b"\x89PNG\0\0",
    ".gitattributes": "* lfs",
    "__MACOSX/._train.csv": b"\0\5",
}
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def as_table(draw, columns):
    """The extension and the bytes of one of the ways to save these columns."""
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    title = draw.choice([[], [], [["Reviews"], []]])
    cells = [*title, list(columns), *(list(row.values()) for row in rows)]
    kind = draw.choice([".jsonl", ".json", ".csv", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx"])
    out = io.BytesIO()
    if kind == ".parquet":
        return kind, parquet_bytes(**columns)
    if kind == ".arrow":
        feather.write_feather(pyarrow.table(columns), out)
        return kind, out.getvalue()
    if kind == ".xlsx":
        book = openpyxl.Workbook()
        for row in cells:
            book.active.append(row)
        book.save(out)
        return kind, out.getvalue()
    if kind == ".jsonl":
        text = "".join(json.dumps(row, ensure_ascii=draw.random() < 0.5) + "\n" for row in rows)
    elif kind == ".json":
        text = json.dumps(draw.choice([rows, {"version": 2, "data": rows}]), indent=draw.choice([None, 2]))
    else:
        table = io.StringIO()
        delimiter = "\t" if kind == ".tsv" else draw.choice(",;\t|")
        quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(table, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(cells)
        text = table.getvalue()
    saved = text.replace("\n", draw.choice(["\n", "\r\n"])).encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"]))
    packing = draw.choice(list(COMPRESSORS))
    return draw.choice([kind, kind.upper()]) + packing, COMPRESSORS[packing](saved)


def as_download(draw, splits, folder):
    """Write the splits in some layout, and return what a user would name."""
    place = draw.choice(PLACES)
    field = draw.choice(["text", "Text", "TEXT", "content", "review"])
    files = dict(draw.sample(sorted(EXTRAS.items()), draw.randint(0, len(EXTRAS))))
    for split, texts in splits.items():
        spelling = draw.choice(SPELLINGS[split])
        size = draw.choice([2, 3, 6])
        for shard, start in enumerate(range(0, len(texts), size)):
            part = texts[start : start + size]
            columns = [(field, part), ("id", list(range(len(part)))), ("label", ["pos"] * len(part))]
            suffix, content = as_table(draw, dict(draw.sample(columns[: draw.randint(2, 3)], 2)) | {field: part})
            files[place.format(split=spelling, shard=shard) + suffix] = content
    top = draw.choice(["", "reviews-dev/"])
    members = {top + name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    members = dict(draw.sample(sorted(members.items()), len(members)))
    packing = draw.choice(["folder", "folder", "pattern", ".zip", ".tar", ".tar.gz", ".tar.zst"])
    if packing in ("folder", "pattern"):
        return write_files(folder, members) / ("**" if packing == "pattern" else "")
    archive = zipped(members) if packing == ".zip" else COMPRESSORS[packing.removeprefix(".tar")](tarred(members))
    write_files(folder, {f"download{packing}": archive})
    return draw.choice([folder, folder / f"download{packing}"])


def splits_in(name):
    read_options = ReadOptions()
    data = find_data([name], [], read_options)
    sides = {"train": data.train, "val": data.val, "test": find_held_out([name], read_options)}
    return {
        side: list(map(TextField(read_options).read, read_records(files, read_options)))
        for side, files in sides.items()
    }


@pytest.mark.slow
def test_every_layout_gives_the_clean_forms_examples_and_splits(tmp_path):
    refusals = []
    for seed in range(60):
        draw = random.Random(seed)
        splits = {
            split: [" ".join([f"{split}{row}", *draw.choices(WORDS, k=draw.randint(0, 6))]) for row in range(6)]
            for split in SPELLINGS
        }
        name = as_download(draw, splits, tmp_path / str(seed))
        try:
            assert splits_in(name) == splits, seed
        except InputError as error:
            refusals.append(f"{seed}: {error}")
    # The one form with two readings is a TSV file whose quoted cell looks like rows of its own.
    assert [refusal for refusal in refusals if "a quote opens here" not in refusal] == []
    assert len(refusals) < 4


@pytest.mark.sweep
def test_what_the_datasets_library_writes_is_read_as_it_reads_it_back(tmp_path):
    datasets = pytest.importorskip("datasets")
    draw = random.Random(0)

    def rows(count):
        texts = [" ".join(draw.choices(WORDS, k=5)) for _ in range(count)]
        return datasets.Dataset.from_dict({"text": texts, "label": [0] * count})

    def assert_read_as(folder, theirs):
        names = {"train": "train", "val": "validation", "test": "test"}
        assert splits_in(folder) == {side: list(theirs[name]["text"]) for side, name in names.items()}

    written = datasets.DatasetDict(train=rows(30), validation=rows(5), test=rows(7))
    written.save_to_disk(tmp_path / "disk", num_shards={"train": 3, "validation": 1, "test": 1})
    loaded = datasets.load_from_disk(tmp_path / "disk")
    loaded["train"].map(lambda row: {"text": "changed"})  # It leaves its cache among the shards.
    assert list((tmp_path / "disk" / "train").glob("cache-*"))
    assert_read_as(tmp_path / "disk", loaded)
    for suffix, method in {"parquet": "to_parquet", "jsonl": "to_json", "csv": "to_csv"}.items():
        folder = tmp_path / suffix
        (folder / "data").mkdir(parents=True)
        for split, part in written.items():
            getattr(part, method)(folder / "data" / f"{split}-00000-of-00001.{suffix}")
        assert_read_as(folder, datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache")))


def test_members_cannot_reach_beyond_their_archive(tmp_path):
    secret = write_files(tmp_path, {"outside.txt": "private"}) / "outside.txt"
    members = {"../up.txt": b"one", f"{tmp_path}/z.txt": b"two"}
    links = {"absolute.txt": str(secret), "relative.txt": "../outside.txt", "loop.txt": "loop.txt"}
    folder = write_files(tmp_path / "in", {"a.tar": tarred(members, links), "b.zip": zipped(members)})
    before = sorted(tmp_path.rglob("*"))
    found = prepared(folder / "a.tar", val_fraction=0)
    assert sorted(found.train) == sorted(documents_of(folder / "b.zip")) == ["one", "two"]
    assert "Left out 3 links that lead out of their archive" in found.notes
    assert sorted(tmp_path.rglob("*")) == before


def test_a_link_within_an_archive_is_followed(tmp_path):
    archive = tarred({".blobs/0": jsonl(["row"])}, {"data/train.jsonl": "../.blobs/0"})
    assert documents_of(write_files(tmp_path, {"a.tar": archive})) == ["row"]


LARGE = b"a" * 2_000_000
SMALL = b"a" * 200_000
PAST_THE_LIMIT = {
    "a.zip": lambda: zipped({"a.txt": LARGE}),
    "a.tar.gz": lambda: gzip.compress(tarred({"a.txt": LARGE})),
    "a.txt.gz": lambda: gzip.compress(LARGE),
    "packed twice.zip": lambda: zipped({f"{number}.txt.gz": gzip.compress(SMALL) for number in range(10)}),
    "links.tar.gz": lambda: gzip.compress(tarred({"a.txt": SMALL}, {f"{n}.txt": "a.txt" for n in range(10)})),
}


@pytest.mark.parametrize("name", PAST_THE_LIMIT)
def test_nothing_unpacks_without_bound(tmp_path, monkeypatch, name):
    monkeypatch.setattr(streams, "ALWAYS_UNPACKED_BYTES", 1_000_000)
    with pytest.raises(InputError, match=r"unpacks to more than the limit.*unpack it yourself"):
        documents_of(write_files(tmp_path, {name: PAST_THE_LIMIT[name]()}) / name)


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_an_archive_that_is_cut_short_is_refused(tmp_path, name):
    members = {f"{number}.txt": b"words" for number in range(4)}
    cut = {
        "a.zip": zipped(members)[:-30],
        "a.tar": tarred(members)[:2048],
        "a.tar.gz": gzip.compress(tarred(members))[:-30],
    }
    with pytest.raises(InputError, match="download it again"):
        documents_of(write_files(tmp_path, {name: cut[name]}) / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wrapped.json", "a.csv", "a.tar.gz"])
def test_memory_does_not_grow_with_the_number_of_rows(tmp_path, name):
    def peak(count):
        texts = [f"{number} {'word ' * 200}" for number in range(count)]
        content = {
            "wrapped.json": lambda: json.dumps({"data": [{"text": text} for text in texts]}),
            "a.csv": lambda: "id,text\n" + "".join(f"1,{text}\n" for text in texts),
            "a.tar.gz": lambda: gzip.compress(tarred({"a.jsonl": jsonl(texts)}), 1),
        }
        folder = write_files(tmp_path / str(count), {name: content[name]()})
        tracemalloc.start()
        try:
            assert sum(1 for _ in read_records(find_held_out([folder], ReadOptions()), ReadOptions())) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(800) * 1.5 > peak(8000)
