"""Tells the data in a folder or archive from what came with it, and gives each file its split."""

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, islice

from stoker.data.readers.archives import is_archive
from stoker.data.readers.fields import Record
from stoker.data.readers.listing import is_log, open_archives
from stoker.data.readers.names import TRAIN, data_splits, find_splits, is_card, is_code, is_repository
from stoker.data.readers.read_options import BLANK, ReadOptions, plain_name
from stoker.data.readers.streams import Source, read_head
from stoker.data.readers.tables import DataFile, format_of, is_table, read_file
from stoker.runtime.errors import InputError

BINARY = "binary files"


def sort_download(sources: Sequence[Source], read_options: ReadOptions) -> list[DataFile]:
    """The files that are data, in the order given."""
    sources = _without(sources, is_log, "logs of commands", read_options)
    if is_repository(sources):
        return _of_repository(sources, read_options)
    sources = _without_description(sources, read_options)
    files = _readable([source for source in sources if not _is_packed(source)], read_options)
    if packed := [source for source in sources if _is_packed(source)]:
        members = _not_unpacked(packed, sources, read_options)
        if is_repository(members):
            return files + _of_repository(members, read_options)
        files += _readable(_without_description(members, read_options), read_options)
        files.sort(key=lambda file: file.source.name.split("/"))
    splits = find_splits([file.source for file in files])
    if not {TRAIN, None} & set(splits) and len(set(splits)) == 1 and all(file.format == "text" for file in files):
        return files  # A lone test.txt is someone's trial, with no other side to be kept from.
    if TRAIN not in splits:
        _refuse_stray_objects(files, read_options)
    return [replace(file, split=split) for file, split in zip(files, splits, strict=True)]


def _of_repository(sources: Sequence[Source], read_options: ReadOptions) -> list[DataFile]:
    read_options.report.note("Layout: a source repository, whose JSON and CSV files are documents like the others.")
    splits = data_splits(sources)
    sources = _without(
        sources, lambda source: splits.get(source, TRAIN) != TRAIN, "files of held-out splits", read_options
    )
    files = (_as_source_file(file, read_options) for file in _readable(sources, read_options))
    return [file for file in files if file]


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
    has_tables = any(is_table(source) or is_archive(source) for source in others)
    is_data_set = has_tables or TRAIN in find_splits(others) or bool(data_splits(others))
    # Among documents, only what stands at the top describes the collection. In a manual, even that is a page.
    top = min(source.name.count("/") for source in sources)
    is_manual = not is_data_set and 2 * sum(source.suffix == ".md" for source in others) > len(others)

    def describes(source: Source) -> bool:
        is_page = is_manual and source.path.name.lower() == "readme.md"
        return is_card(source.name) and (is_data_set or source.name.count("/") == top) and not is_page

    sources = _without(sources, describes, "files that describe the data", read_options)
    return _without(sources, lambda source: is_data_set and is_code(source), "scripts", read_options)


def _is_packed(source: Source) -> bool:
    return is_archive(source) or source.suffix.startswith((".xls", ".ods"))


def _not_unpacked(packed: Sequence[Source], sources: Sequence[Source], read_options: ReadOptions) -> list[Source]:
    """Workbooks, and the members of archives, but for those whose content lies beside them."""
    loose = [source for source in sources if not _is_packed(source)]
    paths = {path for source in loose for path in accumulate(source.name.split("/"), posixpath.join)}
    tables = {_without_extension(source) for source in loose if is_table(source)}
    by_size = {(source.path.name, source.size): source for source in loose}

    def is_there(source: Source) -> bool:
        return _without_extension(source) in (paths if is_archive(source) else tables)

    def is_copy(member: Source) -> bool:
        twin = by_size.get((member.path.name, member.size))
        return twin is not None and read_head(twin) == read_head(member)

    reason = "packed copies of files that are there already"
    members = open_archives(_without(packed, is_there, reason, read_options), read_options, gitignore=True)
    return _without(members, is_copy, reason, read_options)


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
    objects = [file for file in files if file.source.suffix == ".json"]
    if read_options.include or 2 * sum(file.format == "text" for file in files) < len(files):
        return
    for file in objects:
        records = list(islice(read_file(file, read_options.quietly()), 2))
        if len(records) == 1 and not records[0].position and not _has_wanted_field(records[0], read_options):
            raise InputError(
                f"{file.source.path} lies among plain documents, and could be one more or could describe them. Name "
                f"the field that holds its text with --text-field, or leave it out with --exclude."
            )


def _has_wanted_field(record: Record, read_options: ReadOptions) -> bool:
    return bool(read_options.wanted & set(map(plain_name, record.fields)))


def _as_source_file(file: DataFile, read_options: ReadOptions) -> DataFile | None:
    """Settings and fixtures are text like the code around them. Rows that have the field looked for stay rows."""
    if file.format == "text":
        return file
    try:
        records = list(islice(read_file(file, read_options.quietly()), 2))
    except InputError:
        records = []
    is_one_object = file.source.suffix == ".json" and len(records) == 1
    has_field = bool(records) and _has_wanted_field(records[0], read_options)
    if has_field and not is_one_object and not records[0].is_bare:
        return file
    if file.format in ("json", "csv", "tsv"):
        return replace(file, format="text")
    read_options.report.leave_out(BINARY, file.source.name)
    return None
