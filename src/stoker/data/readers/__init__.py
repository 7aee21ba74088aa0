"""The one reader of users' data: folders and archives, their splits, and tables as a stream of records."""

from stoker.data.readers.arrow_rows import class_names
from stoker.data.readers.fields import (
    Record,
    TextField,
    check_characters,
    content_fields,
    find_field,
    is_missing,
    join_texts,
    peek_rows,
    strings_in,
)
from stoker.data.readers.json_rows import json_in_cell
from stoker.data.readers.layouts import TEST, TRAIN, VAL, find_splits, is_card, split_named
from stoker.data.readers.listing import is_archive, list_files, open_archives
from stoker.data.readers.read_options import IN_MEMORY, LoadReport, ReadOptions, shown_path, some_of
from stoker.data.readers.selection import Data, find_data, find_held_out
from stoker.data.readers.streams import READ_ERRORS, Source
from stoker.data.readers.tables import DataFile, is_table, read_records, read_table

__all__ = [
    "IN_MEMORY",
    "READ_ERRORS",
    "TEST",
    "TRAIN",
    "VAL",
    "Data",
    "DataFile",
    "LoadReport",
    "ReadOptions",
    "Record",
    "Source",
    "TextField",
    "check_characters",
    "class_names",
    "content_fields",
    "find_data",
    "find_field",
    "find_held_out",
    "find_splits",
    "is_archive",
    "is_card",
    "is_missing",
    "is_table",
    "join_texts",
    "json_in_cell",
    "list_files",
    "open_archives",
    "peek_rows",
    "read_records",
    "read_table",
    "shown_path",
    "some_of",
    "split_named",
    "strings_in",
]
