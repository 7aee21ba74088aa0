"""What the names in a download say: which split a file is in, and whether it describes the data or is code."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from stoker.data.readers.archives import is_archive
from stoker.data.readers.streams import Source
from stoker.data.readers.tables import is_table

TRAIN = "train"
VAL = "val"
TEST = "test"

_SPLITS = {
    **dict.fromkeys(("train", "training", "训练集"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation", "验证集"), VAL),
    **dict.fromkeys(("test", "testing", "测试集"), TEST),
}
_ANY_SPLIT = re.compile("|".join(_SPLITS))
_EXTENSIONS = re.compile(
    r"(\.(txt|text|raw|tokens|bin|npy|[ct]sv|tab|(nd)?json\w*|parquet|pq|arrow|feather|xls\w?|ods"
    r"|zip|tar|t?gz|bz2|xz|zstd?))+$",
    re.IGNORECASE,
)
_SHARD_HASH = re.compile(r"(?<=\d)-[0-9a-f]{16}$")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_a-zA-Z]+")
_GLUED = re.compile(r"(train|training|val|valid|validation|dev|test|testing)(set|data)")
_FILLERS = ("of", "part", "shard", "split", "set", "data", "dataset")
_CARD = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|authors|changelog|data(set)?[_ -]?card|datasheet)"
    r"([._-](dataset|roboflow|data|mit|apache|en|zh|cn|zh[_-]cn))?(\.(md|markdown|txt|rst|cff|bib))?"
    r"|(dataset_infos?|dataset_dict|state|dataset-metadata|croissant|datapackage)\.json"
    r"|\w*submission\w*\.csv(\.zip)?|(md5|sha\d+)sums?(\.txt)?|_success"
    r"|data[_ ]?description\.txt|cache-[0-9a-f]{16}\w*\.arrow"
    r"|(?-i:(\w+[-_])?(README|LICEN[CS]E|COPYING|CONTRIBUTING|CODE_OF_CONDUCT))([-_. ][-\w. ]*)?(?<!\.csv)(?<!\.jsonl)",
    re.IGNORECASE,
)
_CODE = re.compile(
    r"\.(pyi?|ipynb|[cm]?[jt]sx?|[ch](pp|xx)?|cc|cu|cs|go|rs|java|kt|scala|swift|rb|php|lua|jl|r|sh|vue|svelte|s?css"
    r"|dart|hs|exs?|erl|clj|zig|nim|f90|ps1|bat)"
)
_PLAIN_SPLIT_FOLDERS = ("val", "valid", "validation", "test")
_MANIFESTS = ("package.json", "pyproject.toml", "setup.py", "cargo.toml", "go.mod", "pom.xml", "cmakelists.txt")


class _Mention(NamedTuple):
    """A split's word in a name."""

    split: str | None
    rest: tuple[str, ...]
    """The other words, which the name of its counterpart shares."""


def is_card(name: str) -> bool:
    """Whether a file is one of those that come with a data set and describe it."""
    return bool(_CARD.fullmatch(name.rpartition("/")[2]))


def is_code(file: Source) -> bool:
    """Whether a file is named like source code."""
    return bool(_CODE.fullmatch(file.suffix))


def is_repository(files: Sequence[Source]) -> bool:
    """Whether these are the sources of a program, as opposed to data that comes with a script or two."""
    code = [file for file in files if is_code(file)]
    has_manifest = any(file.path.name.lower() in _MANIFESTS for file in files)
    if not code:  # A manual may be a package too.
        return has_manifest and 2 * sum(map(is_table, files)) <= len(files) and not data_splits(files)
    if sum(file.size for file in data_splits(files) if not is_code(file)) > sum(file.size for file in code):
        return False
    tables = [file for file in files if is_table(file) or is_archive(file)]
    splits = find_splits(tables)
    if has_manifest:  # A data set may be packaged, but a program's fixtures are not most of it.
        return TRAIN not in splits or 2 * sum(file.size for file in tables) < sum(file.size for file in files)
    rows = [file for file, split in zip(tables, splits, strict=True) if split or file.suffix != ".json"]
    others = [file for file in files if not is_card(file.name) and not is_table(file)]
    is_mostly_rows = sum(file.size for file in tables) > max(2**16, sum(file.size for file in others))
    return 2 * len(code) >= len(others) and len(code) > len(rows) and not is_mostly_rows


def data_splits(files: Sequence[Source]) -> dict[Source, str]:
    """Of files among code, those of a data set that has several splits."""
    splits = {file: split for file, split in zip(files, find_splits(files), strict=True) if split}
    return splits if len(set(splits.values())) > 1 else {}


def split_named(name: str) -> str | None:
    """The split that the name of one file or folder mentions, as "training_set" and "test-00000-of-00002" do."""
    return _mention(name).split


def find_splits(files: Sequence[Source]) -> list[str | None]:
    """The split of each file, by the part of its path that names one.

    A story may be called night_train.txt and a manual may have a folder dev, so such names count only beside their
    counterpart. Those of tables, a bare test.txt and a bare folder test always do.
    """
    if not _ANY_SPLIT.search("/".join(file.name for file in files).lower()):
        return [None] * len(files)
    paths = [file.name.split("/") for file in files]
    seen = defaultdict(set)
    for parts in paths:
        for depth, part in enumerate(parts):
            mention = _mention(part)
            seen[depth, mention.rest].add(mention.split)
    of_files = {split_named(parts[-1]) for parts in paths}
    all_are_split = TRAIN in of_files and None not in of_files and len(of_files) > 1
    shared = len(os.path.commonprefix([parts[:-1] for parts in paths]))  # noqa: RUF071

    def split_of(file: Source, parts: list[str]) -> str | None:
        found = []
        for depth, part in enumerate(parts[:-1] if is_code(file) else parts):  # train.py and test.py are no splits.
            split, rest = _mention(part)
            if split is None or (depth < shared and rest):  # A zip's top folder may be called project-dev.
                continue
            others = seen[depth, rest] - {split}
            if depth < len(parts) - 1:
                is_paired = bool(others - {None}) and TRAIN in seen[depth, rest]
                is_bare = part.lower() in _PLAIN_SPLIT_FOLDERS
            else:
                is_paired = bool(others - {None}) or all_are_split
                is_bare = not rest or (bool(others) and split != TRAIN)  # As wiki_test.txt is, beside wiki.txt.
            if is_paired or is_bare or is_table(file):
                found.append((is_paired, depth, split))
        return max(found)[2] if found else None

    return [split_of(file, parts) for file, parts in zip(files, paths, strict=True)]


def splits_among_names(paths: Sequence[Path]) -> list[str | None]:
    """The split of each of several inputs, if one is for training and another is not, as a shell makes of data/*."""
    parts = [path.absolute().parts for path in paths]
    shared = len(os.path.commonprefix([folders[:-1] for folders in parts]))  # noqa: RUF071
    names = ["/".join(folders[shared:]) for folders in parts]
    splits = find_splits([Source.on_disk(path, name) for path, name in zip(paths, names, strict=True)])
    return splits if TRAIN in splits and {VAL, TEST} & set(splits) else [None] * len(paths)


@lru_cache(maxsize=2**16)
def _mention(name: str) -> _Mention:
    stem = _SHARD_HASH.sub("", _EXTENSIONS.sub("", name))
    words = [_GLUED.sub(r"\1", word.lower()) for word in _WORDS.findall(stem)]
    splits = {_SPLITS[word] for word in words if word in _SPLITS}
    rest = tuple(word for word in words if word not in _SPLITS and word not in _FILLERS)
    return _Mention(splits.pop() if len(splits) == 1 else None, rest)
