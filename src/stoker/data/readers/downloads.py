"""Tells the data in a folder or archive from what came with it, and gives each file its split."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

from stoker.data.readers.archives import is_archive
from stoker.data.readers.listing import is_log, open_archives
from stoker.data.readers.names import TRAIN, find_splits, is_card, is_code, is_repository, split_named
from stoker.data.readers.reading import Reading, plain_name
from stoker.data.readers.streams import Source
from stoker.data.readers.tables import DataFile, format_of, is_table, read_file
from stoker.runtime.errors import InputError

BINARY = "binary files"


def sort_download(sources: Sequence[Source], reading: Reading) -> list[DataFile]:
    """The files that are data, in the order given."""
    sources = _without(sources, lambda source: is_log(source.path), "logs of commands", reading)
    if is_repository(sources):
        reading.account.note("Layout: a source repository, whose JSON and CSV files are documents like the others.")
        files = (_as_source_file(file, reading) for file in _readable(sources, reading))
        return [file for file in files if file]
    sources = _without_description(sources, reading)
    files = _readable([source for source in sources if not _is_packed(source)], reading)
    if packed := _needed([source for source in sources if _is_packed(source)], files, reading):
        files += _readable(_without_description(open_archives(packed, reading), reading), reading)
        files.sort(key=lambda file: file.source.name.split("/"))
    splits = find_splits([file.source for file in files])
    if not {TRAIN, None} & set(splits) and len(set(splits)) == 1 and all(file.format == "text" for file in files):
        return files  # A lone test.txt is someone's trial, with no other side to be kept from.
    return [replace(file, split=split) for file, split in zip(files, splits, strict=True)]


def _without(sources: Sequence[Source], test: Callable[[Source], bool], reason: str, reading: Reading) -> list[Source]:
    kept = []
    for source in sources:
        if test(source):
            reading.account.leave_out(reason, source.name)
        else:
            kept.append(source)
    return kept


def _without_description(sources: Sequence[Source], reading: Reading) -> list[Source]:
    others = [source for source in sources if not is_card(source.name)]
    if len(others) == len(sources) or (reading.include and not others):
        return list(sources)
    has_tables = any(is_table(source) or is_archive(source) for source in others)
    is_data_set = has_tables or TRAIN in find_splits(others)
    # Among documents, only what stands at the top describes the collection. In a manual, even that is a page.
    top = min(source.name.count("/") for source in sources)
    is_manual = not is_data_set and 2 * sum(source.suffix == ".md" for source in others) > len(others)

    def describes(source: Source) -> bool:
        is_page = is_manual and source.path.name.lower() == "readme.md"
        return is_card(source.name) and (is_data_set or source.name.count("/") == top) and not is_page

    sources = _without(sources, describes, "files that describe the data", reading)
    return _without(sources, lambda source: has_tables and is_code(source), "scripts", reading)


def _is_packed(source: Source) -> bool:
    return is_archive(source) or source.suffix.startswith((".xls", ".ods"))


def _needed(packed: Sequence[Source], files: Sequence[DataFile], reading: Reading) -> list[Source]:
    """Beside other data, an archive or a workbook is mostly what that was unpacked or exported from."""
    if not packed or not files or reading.include:
        return list(packed)
    covered = {None, *find_splits([file.source for file in files])}
    reason = "archives and workbooks beside other data, which are read only when named"
    return _without(packed, lambda source: split_named(source.path.name) in covered, reason, reading)


def _readable(sources: Sequence[Source], reading: Reading) -> list[DataFile]:
    files = []
    for source in sources:
        if kind := format_of(source, reading, named=False):
            files.append(DataFile(source, kind))
        else:
            reading.account.leave_out(BINARY, source.name)
    return files


def _as_source_file(file: DataFile, reading: Reading) -> DataFile | None:
    """Settings and fixtures are text like the code around them. Rows that have the field looked for stay rows."""
    if file.format == "text":
        return file
    try:
        records = list(islice(read_file(file, reading.quietly()), 2))
    except InputError:
        records = []
    is_one_object = file.source.suffix == ".json" and len(records) == 1
    has_field = bool(records) and bool(reading.wanted & set(map(plain_name, records[0].fields)))
    if has_field and not is_one_object and not records[0].is_bare:
        return file
    if file.format in ("json", "csv", "tsv"):
        return replace(file, format="text")
    reading.account.leave_out(BINARY, file.source.name)
    return None
