"""Work out from what the user named which images there are, and where their labels and splits are given."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath

from stoker.data.readers import (
    TEST,
    TRAIN,
    VAL,
    LoadReport,
    ReadOptions,
    Source,
    find_splits,
    is_archive,
    is_card,
    is_table,
    open_archives,
    shown_path,
    some_of,
    split_named,
)
from stoker.data.readers.listing import choose
from stoker.runtime.errors import InputError
from stoker.tasks.classify.images.files import IMAGE_SUFFIXES, LabelledImages, is_image, list_all
from stoker.tasks.classify.images.folders import label_by_folders
from stoker.tasks.classify.images.lookup import ImageFinder, folder_split
from stoker.tasks.classify.images.table import LabelOptions, Table, TableReader
from stoker.tasks.classify.label_columns import Evidence
from stoker.tasks.classify.labels import LabelledFile, spelling_key

_EXPECTED = (
    "Give a folder with one subfolder of images per class, a tar or zip of one, or a table of paths and labels. "
    "For texts, give a table of texts and labels."
)
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|t[gbx]z2?|tzst|tar(\.\w+)?)(?=/)", re.IGNORECASE)
_PREDICTIONS = ["path", "label", "probability"]
_DATASETS_CACHE = re.compile(r"cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow")


def find_labelled_images(path: Path, read_options: ReadOptions, fields: LabelOptions) -> LabelledImages:
    """The images of a folder, an archive or a table, with their labels as they are spelt there."""
    if not path.exists():
        raise InputError(f"{path} does not exist. {_EXPECTED}")
    if path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"{path} is a single image, with no class. {_EXPECTED}")
    if path.is_file() and is_table(Source.on_disk(path)):
        reader, table = open_named_table(path, read_options, fields)
        return reader.label([table])
    return _from_download(path, read_options, fields)


def find_in_all(names: Sequence[str], read_options: ReadOptions, fields: LabelOptions) -> LabelledImages:
    """The images of several such paths, as one data set."""
    parts = [find_labelled_images(Path(name).expanduser(), read_options, fields) for name in dict.fromkeys(names)]
    return LabelledImages(
        [item for part in parts for item in part.files],
        multi_label=any(part.multi_label for part in parts),
        from_table=any(part.from_table for part in parts),
    )


def with_validation_files(
    found: LabelledImages, paths: Sequence[Path], read_options: ReadOptions, fields: LabelOptions
) -> LabelledImages:
    """`found`, with the images of `--val-file` as its validation split."""
    files = [item for item in found.files if item.split != VAL]
    multi_label = found.multi_label
    # Whoever gives a table of validation rows has chosen them, whichever folders their images lie in.
    fields = replace(fields, folders_give_splits=False, multi_label=found.multi_label)
    for path in paths:
        given = find_labelled_images(path, replace(read_options, include=()), fields)
        splits = {item.split for item in given.files}
        if splits == {TRAIN, TEST}:
            raise InputError(
                f"{shown_path(path)} has a training and a test split, but none for validation. Give one part of it as "
                "--val-file, or leave that out to have validation images held out of training."
            )
        files += [replace(item, split=VAL) for item in given.files if item.split == VAL or VAL not in splits]
        multi_label |= given.multi_label
    taken = {item.file.path for item in files if item.split == VAL}
    for item in found.files:
        if item.split == VAL and item.file.path not in taken:
            read_options.report.leave_out("images of the val split, which --val-file replaces", item.file.name)
    # A test split that is given for validation is no test any more.
    files = [item for item in files if item.split != TEST or item.file.path not in taken]
    return replace(found, files=files, multi_label=multi_label)


def open_named_table(path: Path, read_options: ReadOptions, fields: LabelOptions) -> tuple[TableReader, Table]:
    """A table that the user named, and a reader that finds its images around it."""

    @cache
    def nearby() -> list[Source]:
        files = _with_members(list_all(path.parent, read_options.quietly()), read_options.quietly())
        return list(filter(is_image, files))

    unwanted = (
        set(nearby()) - set(_chosen(nearby(), read_options)) if read_options.include or read_options.exclude else ()
    )
    finder = ImageFinder(lambda: _not_excluded(nearby(), read_options), tries_working_directory=True)
    reader = TableReader(finder, read_options, fields, unwanted)
    table = reader.open(Source.on_disk(path), named=True)
    assert table is not None
    return reader, table


def _from_download(root: Path, read_options: ReadOptions, fields: LabelOptions) -> LabelledImages:
    everything = _with_members(list_all(root, read_options), read_options)
    if any(map(_may_hold_labels, everything)):
        everything = _without_top_folder(everything)
    all_images = [file for file in everything if not is_table(file) and is_image(file)]
    stems = {_without_suffix(file) for file in all_images}  # A tool may write one file of notes for each image.
    all_tables = [file for file in everything if _may_hold_labels(file) and _without_suffix(file) not in stems]
    if read_options.include and not choose(everything, read_options.quietly()):
        raise InputError(f"--include {' '.join(read_options.include)} leaves no file of {root}. Check the pattern.")
    images = _chosen(all_images, read_options)
    sources = _chosen(all_tables, read_options)

    level = int(fields.label_field) if fields.label_field and fields.label_field.isdecimal() else None
    try:
        by_folders = label_by_folders(images, root, LoadReport(), level)
    except InputError:
        by_folders = []
    has_classes = len({item.labels for item in by_folders}) > 1
    has_separator = fields.label_separator and not fields.multi_label  # A model's own is no wish of the user's.
    asks_for_table = bool(fields.image_field or has_separator or (fields.label_field and not level))

    finder = ImageFinder(lambda: _not_excluded(all_images, read_options) or all_images)
    reader = TableReader(finder, read_options, fields, unwanted=set(all_images) - set(images))
    tables = _open_tables(sources, reader, forgiving=has_classes and not asks_for_table)
    if not tables and not has_classes and not level:  # A table was meant to give labels; say why it does not.
        tables = _open_tables([file for file in sources if file.suffix != ".json"][:1], reader, named=True)
    if level:  # Unless a table has a column of that name.
        uses_tables = any(table.labels.evidence == Evidence.NAME for table in tables)
    else:
        uses_tables = asks_for_table or not has_classes or _overrule_folders(tables, by_folders, reader)
    tables = tables if uses_tables else []

    data = {*all_images, *all_tables}
    read = {table.source for table in tables}
    others = [file for file in everything if file not in data] + [file for file in sources if file not in read]
    if tables:
        found = _by_tables(tables, images, reader)
    elif asks_for_table or not images:
        raise _no_table(root, images, others, read_options, fields)
    else:
        found = LabelledImages(label_by_folders(images, root, read_options.report, level))
        read_options.report.note("Labels: the names of the folders.")
    for file in others:
        read_options.report.leave_out("files that are neither images nor their labels", file.name)
    return found


def _with_members(files: list[Source], read_options: ReadOptions) -> list[Source]:
    """The files, with those archives opened that hold what no folder does."""
    archives = list(filter(is_archive, files))
    if not archives:
        return files
    loose = [file for file in files if file.suffix in IMAGE_SUFFIXES]
    if covered := {folder_split(file) for file in loose if "/" in file.name}:
        archives = [file for file in archives if split_named(file.path.name) not in {None, *covered}]
    unpacked = {(file.path.name, file.size) for file in files if file.suffix in IMAGE_SUFFIXES or is_table(file)}
    members = {}
    for archive in choose(archives, read_options.quietly()):
        inside = open_archives([archive], replace(read_options, include=(), exclude=()))
        if not any((file.path.name, file.size) in unpacked for file in inside):
            members[archive] = [replace(file, name=_ARCHIVE_SUFFIX.sub("", file.name)) for file in inside]
    return [member for file in files for member in members.get(file, [file])]


def _without_top_folder(files: list[Source]) -> list[Source]:
    """The name of a folder around everything, such as my_test_project, says nothing about splits."""
    while len({file.name.partition("/")[0] for file in files}) == 1 and "/" in files[0].name:
        files = [replace(file, name=file.name.partition("/")[2]) for file in files]
    return files


def _may_hold_labels(file: Source) -> bool:
    return is_table(file) and not is_card(file.name) and not _DATASETS_CACHE.fullmatch(file.path.name)


def _without_suffix(file: Source) -> str:
    return file.name.removesuffix(PurePosixPath(file.name).suffix)


def _chosen(files: list[Source], read_options: ReadOptions) -> list[Source]:
    """--include chooses among the images or among the tables only if it names any, since each needs the other."""
    is_named = read_options.include and choose(files, replace(read_options.quietly(), exclude=()))
    return choose(files, read_options if is_named else replace(read_options, include=()))


def _not_excluded(files: list[Source], read_options: ReadOptions) -> list[Source]:
    return choose(files, replace(read_options.quietly(), include=()))


def _open_tables(
    sources: Sequence[Source], reader: TableReader, *, forgiving: bool = False, named: bool = False
) -> list[Table]:
    """Those that list images. With `forgiving`, one that cannot be read is taken for something else."""
    tables = []
    for source, split in zip(sources, find_splits(sources), strict=True):
        try:
            if table := reader.open(source, split, named=named):
                tables.append(table)
        except InputError as error:
            is_optional = forgiving or (source.suffix == ".json" and not split)
            if not is_optional or _is_metadata(source):
                raise InputError(f"{error} If it holds no labels, add --exclude {source.path.name}.") from error
    return tables


def _is_metadata(source: Source) -> bool:
    """The file that labels an image folder for the `datasets` library."""
    return source.path.name.lower() in ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def _overrule_folders(tables: Sequence[Table], by_folders: Sequence[LabelledFile], reader: TableReader) -> bool:
    """Whether the labels are those of the tables, although the folders could be classes too."""
    tables = [
        table
        for table in tables
        if table.labels.evidence <= Evidence.ONE_HOT and list(table.records[0].fields) != _PREDICTIONS
    ]
    if not tables:
        return False
    if any(table.holds_images or _is_metadata(table.source) for table in tables):
        return True
    lenient = replace(reader.read_options.quietly(), skip_bad_rows=True)
    try:
        listed = TableReader(reader.finder, lenient, reader.fields).label(tables).files
    except InputError:
        return False
    folders = {item.file.name: item for item in by_folders}
    listed = [item for item in listed if item.file.name in folders]
    pairs = {(folders[item.file.name].labels, tuple(map(spelling_key, item.labels))) for item in listed}
    in_folders = {folder for folder, _ in pairs}
    if len(pairs) == len(in_folders) == len({labels for _, labels in pairs}):  # They agree, but for the names.
        return any(item.split != TRAIN for item in listed) and all(item.split == TRAIN for item in by_folders)
    if len(in_folders) == 1:  # As with images/ beside masks/.
        return True
    table = tables[0]
    raise InputError(
        f"The labels could be the folders ({some_of(sorted(name for (name,) in in_folders))}) or those in "
        f"{table.source.path}, which differ. Add --exclude {table.source.path.name} for the folders, or "
        f"--image-field {table.image_column!r} for the table."
    )


def _by_tables(tables: Sequence[Table], images: Sequence[Source], reader: TableReader) -> LabelledImages:
    found = reader.label(tables)
    used = {item.file.name for item in found.files}
    for file in images:
        if file.name not in used:
            reader.read_options.report.leave_out("images that no row gives a label", file.name)
    order = {file.name: number for number, file in enumerate(images)}  # An archive is quick only in its own.
    return replace(found, files=sorted(found.files, key=lambda item: order.get(item.file.name, len(order))))


def _no_table(
    root: Path, images: Sequence[Source], others: Sequence[Source], read_options: ReadOptions, fields: LabelOptions
) -> InputError:
    names = [file.name for file in others]
    if not images and not fields.image_field:
        found = f", only {some_of(names)}" if names else ""
        chosen = " that --include and --exclude let through" if read_options.include or read_options.exclude else ""
        return InputError(f"{root} holds no images{chosen}{found}. {_EXPECTED}")
    wanted = f"a column {fields.image_field!r}" if fields.image_field else "a column that leads to its images"
    return InputError(
        f"--image-field, --label-field and --label-separator are for a table, and {root} has none with {wanted}. "
        "Check the name, give the table itself, or leave the flag out."
    )
