"""What the files of a folder or archive are: data of some split, a description of it, or code."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

from stoker.data.readers.listing import is_archive, is_log, open_archives
from stoker.data.readers.read_options import BLANK, ReadOptions
from stoker.data.readers.streams import Source, file_digest
from stoker.data.readers.tables import DataFile, format_of, is_table, read_file
from stoker.runtime.errors import InputError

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

BINARY = "binary files"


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
    files = [file for file in files if not is_card(file.name)]
    code = [file for file in files if is_code(file)]
    data = set(data_splits(files)) - set(code)
    tables = [file for file in files if is_table(file)]
    if any(file.path.name.lower() in _MANIFESTS for file in files):
        data |= {file for file, split in zip(tables, find_splits(tables), strict=True) if split == TRAIN}
        data |= {file for file in tables if not code and file.suffix != ".json"}
    elif 2 * len(code) > len(files):
        data |= set(tables)
    else:
        return False
    return sum(file.size for file in data) <= sum(file.size for file in code)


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


def data_files(sources: Sequence[Source], read_options: ReadOptions) -> list[DataFile]:
    """The files that are data, in the order given."""
    sources = _without(sources, is_log, "logs of commands", read_options)
    sources = _with_archives_opened(sources, read_options)
    if is_repository(sources):
        read_options.report.note("Layout: a source repository, whose JSON and CSV files are documents like the others.")
        held_out = {source for source, split in data_splits(sources).items() if split != TRAIN}
        sources = _without(sources, held_out.__contains__, "files of held-out splits", read_options)
        return list(filter(None, (_as_source_file(file, read_options) for file in _readable(sources, read_options))))
    files = _readable(_without_description(sources, read_options), read_options)
    splits = find_splits([file.source for file in files])
    if not {TRAIN, None} & set(splits) and len(set(splits)) == 1 and all(file.format == "text" for file in files):
        return files  # A lone test.txt is someone's trial, with no other side to be kept from.
    if TRAIN not in splits:
        _refuse_stray_objects(files, read_options)
    return [replace(file, split=split) for file, split in zip(files, splits, strict=True)]


def _without(
    sources: Sequence[Source], test: Callable[[Source], bool], reason: str, read_options: ReadOptions
) -> list[Source]:
    kept = []
    for source in sources:
        if test(source):
            read_options.report.leave_out(reason, source.name)
        else:
            kept.append(source)
    return kept


def _without_description(sources: Sequence[Source], read_options: ReadOptions) -> list[Source]:
    others = [source for source in sources if not is_card(source.name)]
    if not sources or (read_options.include and not others):
        return list(sources)
    is_data_set = any(map(is_table, others)) or TRAIN in find_splits(others) or bool(data_splits(others))
    top = min(source.name.count("/") for source in sources)

    def describes(source: Source) -> bool:
        """Among documents, only what stands at the top describes the collection."""
        return is_card(source.name) and (is_data_set or source.name.count("/") == top)

    sources = _without(sources, describes, "files that describe the data", read_options)
    return _without(sources, lambda source: is_data_set and is_code(source), "scripts", read_options)


def _is_packed(source: Source) -> bool:
    return is_archive(source) or source.suffix.startswith((".xls", ".ods"))


def _with_archives_opened(sources: Sequence[Source], read_options: ReadOptions) -> list[Source]:
    """Archives give way to their members. An archive or workbook whose content lies beside it is left out."""
    packed = list(filter(_is_packed, sources))
    if not packed:
        return list(sources)
    loose = [source for source in sources if not _is_packed(source)]
    paths = {path for source in loose for path in accumulate(source.name.split("/"), posixpath.join)}
    tables = {_without_extension(source) for source in loose if is_table(source)}
    by_size = {(source.path.name, source.size): source for source in loose}

    def is_there(source: Source) -> bool:
        return _without_extension(source) in (paths if is_archive(source) else tables)

    def is_copy(member: Source) -> bool:
        twin = by_size.get((member.path.name, member.size))
        return twin is not None and file_digest(twin) == file_digest(member)

    reason = "packed copies of files that are there already"
    members = open_archives(_without(packed, is_there, reason, read_options), read_options, gitignore=True)
    return sorted(loose + _without(members, is_copy, reason, read_options), key=lambda source: source.name.split("/"))


def _without_extension(source: Source) -> str:
    return posixpath.splitext(source.name)[0].removesuffix(".tar")


def _readable(sources: Sequence[Source], read_options: ReadOptions) -> list[DataFile]:
    files = []
    for source in sources:
        kind = format_of(source, read_options, named=False)
        if kind == "text" and not source.size:  # `| tee log.txt` is about to fill it.
            read_options.report.leave_out(BLANK, source.name)
        elif kind:
            files.append(DataFile(source, kind))
        else:
            read_options.report.leave_out(BINARY, source.name)
    return files


def _refuse_stray_objects(files: Sequence[DataFile], read_options: ReadOptions) -> None:
    """Among plain documents, one JSON object may be a document in a wrapper, or a note about the others."""
    if read_options.include or 2 * sum(file.format == "text" for file in files) < len(files):
        return
    for file in (file for file in files if file.source.suffix == ".json"):
        records = list(islice(read_file(file, read_options.quietly()), 2))
        if len(records) == 1 and not records[0].position and not read_options.wants_any(records[0].fields):
            raise InputError(
                f"{file.source.path} lies among plain documents, and could be one more or could describe them. Name "
                "the files to read." + read_options.advice("Or leave it out with --exclude, or give its --text-field.")
            )


def _as_source_file(file: DataFile, read_options: ReadOptions) -> DataFile | None:
    """Settings and fixtures are text like the code around them. Rows that have the field looked for stay rows."""
    if file.format == "text":
        return file
    try:
        records = list(islice(read_file(file, read_options.quietly()), 2))
    except InputError:
        records = []
    is_one_object = file.source.suffix == ".json" and len(records) == 1
    has_field = bool(records) and read_options.wants_any(records[0].fields)
    if has_field and not is_one_object and not records[0].is_bare:
        return file
    if file.format in ("json", "csv", "tsv"):
        return replace(file, format="text")
    read_options.report.leave_out(BINARY, file.source.name)
    return None
