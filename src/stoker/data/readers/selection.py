"""Decides which of the files and rows that a user names are trained on, which validate, and which test."""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, takewhile
from pathlib import Path

from stoker.data.readers.fields import find_field
from stoker.data.readers.layouts import TEST, TRAIN, VAL, data_files, is_card, is_code, split_named, splits_among_names
from stoker.data.readers.listing import IGNORED, choose, expand, is_our_output, list_files
from stoker.data.readers.read_options import ReadOptions, shown_path, some_of
from stoker.data.readers.streams import HEAD_BYTES, Source, file_digest, read_head
from stoker.data.readers.tables import DataFile, format_of, read_file
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike

OTHER = "other"
"""The split of a row whose cell names none."""

_SPLIT_WORDS: dict[str | None, str] = {TRAIN: "training", VAL: "validation", TEST: "test", OTHER: "unnamed"}
_COLUMN = "split"
_MAX_VALUES = 100


@dataclass
class Data:
    """The files to train on, and those that are kept from training."""

    train: list[DataFile] = field(default_factory=list)
    val: list[DataFile] = field(default_factory=list)
    """Empty if validation is to be held out of training."""
    test: list[DataFile] = field(default_factory=list)
    """To score once, when training has ended. Nothing may be chosen by them, and they may lack labels."""


def find_data(
    train: Sequence[PathLike],
    val: Sequence[PathLike],
    read_options: ReadOptions,
    *,
    own_val: bool = True,
    besides: Sequence[DataFile] = (),
) -> Data:
    """Names stay in the order given, and what each holds is sorted. No file is listed twice, or on both sides.

    Without `own_val`, a validation split among `train` is left out. `besides` are files that validate elsewhere.
    """
    paths = [Path(name).expanduser() for name in train]
    data = Data(val=_held_out(val, read_options, (VAL, TEST), set(map(os.path.realpath, paths))))
    taken = set(map(_identity, [*data.val, *besides]))
    if val and all(file.is_named for file in data.val) and taken == set(map(os.path.realpath, paths)):
        taken.clear()  # The same files and no others are named for both sides, which is meant.
    splits = [None] * len(paths) if read_options.takes_names_whole else splits_among_names(paths)
    if any(splits):
        read_options.report.note("Splits: by the names of the inputs. To train on all of them, add --include '*'.")
    for name, split_of_name in zip(train, splits, strict=True):
        for file in _with_clear_splits(_untaken(_find(name, read_options), taken), name, read_options):
            split = file.split or split_of_name
            if split in (TRAIN, None):
                data.train.append(file)
            elif split == VAL and own_val and not val:
                data.val.append(file)
            elif split == TEST:
                data.test.append(file)
            else:
                _leave_out(file, f"of the {_SPLIT_WORDS[split]} split", read_options)
    _leave_out_copies(data, besides, read_options)
    if not data.train:
        for file in data.test:
            _leave_out(file, "of the test split", read_options)
        if data.val and val:
            read_options.report.note(f"Validation has {_listed(data.val)}, and no file is on both sides.")
        elif data.val:
            read_options.report.note(f"There is no training split, and validation has {_listed(data.val)}.")
        raise _nothing_in(train, "to train on", read_options)
    read_options.report.note(f"Training: {_listed(data.train)}")
    if data.val:
        read_options.report.note(f"Validation: {_listed(data.val)}")
    if data.test:
        read_options.report.note(f"Test split, kept out of training and validation: {_listed(data.test)}")
    for file in data.train:
        if not (file.is_named or file.split or is_code(file.source)) and split_named(file.source.path.name) == TEST:
            read_options.report.note(
                "Named like a test split, but trained on for lack of a counterpart", file.source.name
            )
    return data


def find_held_out(
    names: Sequence[PathLike], read_options: ReadOptions, order: Sequence[str] = (TEST, VAL)
) -> list[DataFile]:
    """What to score a model on: of data that has splits, the first in `order` that is there."""
    files = _held_out(names, read_options, order, set())
    if not all(file.is_named and not file.rows_with for file in files):
        read_options.report.note(f"Read: {_listed(files)}")
    return files


def _held_out(
    names: Sequence[PathLike], read_options: ReadOptions, order: Sequence[str], spared: set[str]
) -> list[DataFile]:
    """`spared` are files that a folder or a pattern does not bring along."""
    held = []
    taken: set[str] = set()
    for name in names:
        files = [file for file in _find(name, read_options) if file.is_named or _identity(file) not in spared]
        splits = {file.split for file in files}
        chosen = next((split for split in order if split in splits), None)
        if order[0] == VAL and chosen == TEST and TRAIN in splits:
            raise InputError(
                f"{name} has a training and a test split, but none for validation, and the best model is never chosen "
                "on a test split. Leave out --val-file to have validation data held out of training."
            )
        for file in _untaken(files, taken):
            if chosen in (None, file.split):
                held.append(file)
            elif os.path.realpath(Path(name).expanduser()) not in spared:
                _leave_out(file, f"outside the {_SPLIT_WORDS[chosen]} split", read_options)
    if names and not held:
        raise _nothing_in(names, "to read", read_options)
    return held


def _leave_out_copies(data: Data, besides: Sequence[DataFile], read_options: ReadOptions) -> None:
    """Training on a copy of a validation or test file would flatter its scores."""
    held = [file.source for file in (*data.val, *besides, *data.test) if not file.rows_with]
    sizes = {source.size for source in held} & {file.source.size for file in data.train}
    contents = {file_digest(source) for source in held if source.size in sizes}
    copies = {file for file in data.train if file.source.size in sizes and file_digest(file.source) in contents}
    if copies and len(copies) == len(data.train):
        # With nothing else to train on, this is meant: it shows whether a model can learn its data at all.
        console.warn("the held-out data is the training data, so its scores say nothing about new data.")
        return
    for file in data.train:
        if file in copies:
            read_options.report.leave_out("copies of validation or test files", file.source.name)
    data.train = [file for file in data.train if file not in copies]


def _find(name: PathLike, read_options: ReadOptions) -> list[DataFile]:
    """The data that one name stands for."""
    sources = _list(name, read_options, gitignore=True)
    read_options.report.listed += sources
    if _is_single(sources, name):
        named = DataFile(sources[0], format_of(sources[0], read_options, named=True) or "text", is_named=True)
        return [named] if read_options.takes_names_whole else divide_by_column([named], read_options)
    if IGNORED in read_options.report.counts and all(is_card(source.name) for source in sources):
        # A project's data folder is often ignored whole, which then says nothing about the files in it.
        read_options.report.forget(IGNORED)
        sources = _list(name, read_options.quietly(), gitignore=False)
    return divide_by_column(data_files(sources, read_options), read_options)


def _is_single(sources: Sequence[Source], name: PathLike) -> bool:
    return len(sources) == 1 and sources[0].path == Path(name).expanduser()


def _list(name: PathLike, read_options: ReadOptions, *, gitignore: bool) -> list[Source]:
    path = Path(name).expanduser()
    if is_our_output(path):
        raise InputError(f"{name} holds a run or prepared tokens. Give the text itself here.")
    matches = expand(name)
    if matches == [path]:
        if path.exists() and not path.is_dir() and not path.is_file():
            raise InputError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
        return sorted(list_files(path, read_options, gitignore=gitignore), key=lambda source: source.name.split("/"))
    top = len(list(takewhile(lambda part: glob.escape(part) == part, path.parts)))
    sources: dict[Path, Source] = {}
    for match in matches:
        found = list_files(match, read_options, gitignore=gitignore) if match.is_dir() else [Source.on_disk(match)]
        named = (replace(source, name="/".join(source.path.parts[top:])) for source in found if source.path.is_file())
        sources |= {source.path: source for source in named}
    return choose(sources.values(), read_options)


def _identity(file: DataFile, real_folder: Callable[[Path], str] = os.path.realpath) -> str:
    """The same for every name and link that leads to a file."""
    given = file.source.path
    path = os.path.realpath(given) if given.is_symlink() else os.path.join(real_folder(given.parent), given.name)  # noqa: PTH118
    return f"{path}\0{file.split}" if file.rows_with else path


def _untaken(files: Iterable[DataFile], taken: set[str]) -> list[DataFile]:
    """Those of the files that no name or link has led to yet. They are added to `taken`."""
    real_folder = cache(os.path.realpath)
    new = []
    for file in files:
        if (identity := _identity(file, real_folder)) not in taken:
            taken.add(identity)
            new.append(file)
    return new


def _with_clear_splits(files: list[DataFile], name: PathLike, read_options: ReadOptions) -> list[DataFile]:
    """Beside splits, a file of their kind could be more training data, or all of the splits in one."""
    splits = {file.split for file in files}
    if read_options.include or not {TRAIN, None} < splits:
        return files
    kinds = {file.source.suffix for file in files if file.split}
    outside = [file.source for file in files if file.split is None]
    if doubtful := [source.name for source in outside if source.suffix in kinds]:
        raise InputError(
            f"{name} is split, and also holds {some_of(doubtful)}, which could be more training data or could repeat "
            "the other splits. Choose among the files with --exclude or --include; --include '*' trains on these too."
        )
    for source in outside:
        read_options.report.leave_out("files outside the splits", source.name)
    return [file for file in files if file.split]


def _leave_out(file: DataFile, where: str, read_options: ReadOptions) -> None:
    if file.rows_with:
        read_options.report.note(f"Left out the rows {where} in", file.source.name)
    else:
        read_options.report.leave_out(f"files {where}", file.source.name)


def _listed(files: Sequence[DataFile]) -> str:
    names = [shown_path(file.source.path) if file.is_named else file.source.name for file in files]
    if split := next((file.split for file in files if file.rows_with), None):
        return f"the {_SPLIT_WORDS[split]} rows of {some_of(names)}"
    return f"{some_of(names)} ({console.byte_size(sum(file.source.size for file in files))})"


def _nothing_in(names: Sequence[PathLike], purpose: str, read_options: ReadOptions) -> InputError:
    report = "".join(f"\n  {line}" for line in read_options.report.lines())
    return InputError(
        f"There are no text files {purpose} in {', '.join(map(shown_path, names)) or 'the input'}. Give plain "
        f"text, JSON, CSV, TSV, Parquet, Arrow or a workbook. To read a file that was left out, name it.{report}"
    )


def divide_by_column(files: Sequence[DataFile], read_options: ReadOptions) -> list[DataFile]:
    """Each table as one file for each split in it, if the tables have several between them."""
    parts = [
        _parts(file, read_options.quietly()) if file.split is None and file.format != "text" else [] for file in files
    ]
    if len({part.split for own in parts for part in own} - {OTHER}) < 2:
        return list(files)
    advice = read_options.advice("To take all rows, name the file and add --include '*'.")
    read_options.report.note(f"Splits: by the column {_COLUMN!r}.{advice}")
    return [part for file, own in zip(files, parts, strict=True) for part in own or [file]]


def _parts(file: DataFile, read_options: ReadOptions) -> list[DataFile]:
    head = read_head(file.source)
    shows_all_names = file.format in ("csv", "tsv") or (file.format == "json" and len(head) < HEAD_BYTES)
    if shows_all_names and _COLUMN.encode() not in head.lower().replace(b"\0", b""):
        return []  # Opening a table costs more than this look.
    records = read_file(file, read_options, only=[_COLUMN])
    first = next(records, None)
    if first is None or (column := find_field(first, _COLUMN)) is None:
        return []
    values: set[str] = set()
    for record in chain([first], records):
        values.add(str(record.fields.get(column)))
        if len(values) > _MAX_VALUES:
            return []
    splits = defaultdict(set)
    for value in sorted(values):
        splits[split_named(value) or OTHER].add(value)
    return [replace(file, split=split, rows_with=(column, frozenset(own))) for split, own in splits.items()]
