"""What the names in a download say: which split a file is in, and whether it describes the data or is code."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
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
    r"|\w*submission\w*\.csv(\.zip)?|(md5|sha\d+)sums?(\.txt)?|_success",
    re.IGNORECASE,
)
_CODE = re.compile(r"\.(pyi?|[cm]?[jt]sx?|[ch](pp|xx)?|cc|cu|cs|go|rs|java|kt|scala|swift|rb|php|lua|jl|r|sh|vue)")
_MANIFESTS = ("package.json", "pyproject.toml", "setup.py", "cargo.toml", "go.mod", "pom.xml", "cmakelists.txt")


class _Mention(NamedTuple):
    """A split's word in a name."""

    split: str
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
    code = sum(map(is_code, files))
    if not code:
        return False
    has_manifest = any(file.path.name.lower() in _MANIFESTS for file in files)
    tables = [file for file in files if is_table(file) or is_archive(file)]
    splits = find_splits(tables)
    if has_manifest:  # A data set may be packaged, but a program's fixtures are not most of it.
        return TRAIN not in splits or 2 * sum(file.size for file in tables) < sum(file.size for file in files)
    rows = [file for file, split in zip(tables, splits, strict=True) if split or file.suffix != ".json"]
    others = [file for file in files if not is_card(file.name) and not is_table(file)]
    is_mostly_rows = sum(file.size for file in tables) > max(2**16, sum(file.size for file in others))
    return 2 * code >= len(others) and code > len(rows) and not is_mostly_rows


def split_named(name: str) -> str | None:
    """The split that the name of one file or folder mentions, as "training_set" and "test-00000-of-00002" do."""
    mention = _mention(name)
    return mention.split if mention else None


def find_splits(files: Sequence[Source]) -> list[str | None]:
    """The split of each file, by the part of its path that names one.

    A story may be called night_train.txt and a manual may have a folder dev, so such names count only beside their
    counterpart in another split. Those of tables, and a bare test.txt, always do.
    """
    paths = [file.name.split("/") for file in files]
    seen = defaultdict(set)
    for parts in paths:
        for depth, part in enumerate(parts):
            if mention := _mention(part):
                seen[depth, mention.rest].add(mention.split)

    def split_of(file: Source, parts: list[str]) -> str | None:
        found = []
        for depth, part in enumerate(parts):
            if mention := _mention(part):
                is_paired = len(seen[depth, mention.rest]) > 1 and TRAIN in seen[depth, mention.rest]
                is_bare_file = depth == len(parts) - 1 and not mention.rest
                if is_paired or is_bare_file or is_table(file):
                    found.append((is_paired, depth, mention.split))
        return max(found)[2] if found else None

    return [split_of(file, parts) for file, parts in zip(files, paths, strict=True)]


@lru_cache(maxsize=4096)
def _mention(name: str) -> _Mention | None:
    stem = _SHARD_HASH.sub("", _EXTENSIONS.sub("", name))
    words = [_GLUED.sub(r"\1", word.lower()) for word in _WORDS.findall(stem)]
    splits = {_SPLITS[word] for word in words if word in _SPLITS}
    if len(splits) != 1:
        return None
    return _Mention(splits.pop(), tuple(word for word in words if word not in _SPLITS and word not in _FILLERS))
