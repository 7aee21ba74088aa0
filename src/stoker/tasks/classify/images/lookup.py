"""Find the image that a table's cell stands for: a path, a bare id, or the bytes themselves."""

import io
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

from stoker.data.readers import TEST, TRAIN, ReadOptions, Record, Source, read_table, shown_path, split_named
from stoker.tasks.classify.labels import class_name

_NUMBER = re.compile(r"0*(\d+)(\.0)?")


def bytes_in(cell: Any) -> bytes | None:
    """The file that a cell holds, bare or as the `datasets` library stores it."""
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else None


def path_in(cell: Any) -> str:
    """The path or id that a cell holds, with forward slashes. Empty if it has none."""
    content = cell.get("path") if isinstance(cell, dict) else cell
    return str(content).strip().replace("\\", "/") if isinstance(content, str | int | float) else ""


def folder_split(file: Source) -> str | None:
    """The split that the innermost of a file's folders to mention one does."""
    return next(filter(None, map(split_named, reversed(file.name.split("/")[:-1]))), None)


class ImageFinder:
    """The images that lie around some tables. They are listed only if a path does not lead straight to its file."""

    def __init__(self, list_images: Callable[[], Sequence[Source]], *, tries_working_directory: bool = False) -> None:
        self._list_images = list_images
        self._tries_working_directory = tries_working_directory

    def find(self, written: str, table: Source, split: str | None = None) -> list[Source]:
        """The images that fit best. `split` is that of the row."""
        home = posixpath.dirname(table.name)
        name = posixpath.normpath(posixpath.join(home, written))
        if shown_path(table.name) != table.name:  # The images of rows in memory may lie in its temporary folder.
            name = name.removeprefix(f"{table.path.parent.as_posix()}/")
        if table.path.is_file() and os.path.isfile(table.path.parent / written):  # noqa: PTH113 (it takes any length)
            return [Source.on_disk(table.path.parent / written, name)]
        if name in self._by_name:
            return [self._by_name[name]]
        *folders, last = written.split("/")
        folders = [folder for folder in folders if folder not in ("", ".", "..")]
        found = [file for file in self._by_id.get(_id(last), ()) if _lies_in(file, folders, home)]
        if home in self._folders:
            found = [file for file in found if file.name.startswith(f"{home}/")]
        if split not in (None, TEST):
            found = [file for file in found if folder_split(file) != TEST]
        found = [file for file in found if last in (file.path.name, file.path.stem)] or found
        if not found and self._tries_working_directory and os.path.isfile(path := os.path.expanduser(written)):  # noqa: PTH111, PTH113
            return [Source.on_disk(Path(path).absolute(), posixpath.normpath(written))]
        return [file for file in found if folder_split(file) == (split or TRAIN)] or found

    @cached_property
    def _by_name(self) -> dict[str, Source]:
        return {file.name: file for file in self._list_images()}

    @cached_property
    def _by_id(self) -> dict[str, list[Source]]:
        files = defaultdict(list)
        for file in self._by_name.values():
            for key in {_id(file.path.name), _id(file.path.stem)}:
                files[key].append(file)
        return files

    @cached_property
    def _folders(self) -> set[str]:
        """Those below the top that hold images, at any depth."""
        inner = {posixpath.dirname(name) for name in self._by_name}
        return {folder.as_posix() for name in inner for folder in (Path(name), *Path(name).parents)}


class StoredImages:
    """Reads images out of tables again, holding one batch of rows at a time. It is quick from front to back."""

    def __init__(self, read_options: ReadOptions) -> None:
        self._read_options = read_options.quietly()
        self._table: Source | None = None
        self._records: Iterator[Record] = iter(())
        self._record: Record | None = None

    def source(self, table: Source, record: Record, column: str, size: int) -> Source:
        """The image in one row, as a file."""
        name = f"{shown_path(table.name)}, row {record.line}"
        return Source(
            name, table.path / str(record.line), size, table.stamp, partial(self._open, table, column, record.line)
        )

    def _open(self, table: Source, column: str, line: int) -> IO[bytes]:
        if table is not self._table or (self._record and self._record.line > line):
            self._table = table
            self._records = read_table(table, self._read_options, only=[column])
            self._record = None
        while self._record is None or self._record.line < line:
            self._record = next(self._records, None)
            if self._record is None:
                raise OSError("the table has changed")
        return io.BytesIO(bytes_in(self._record.fields[column]) or b"")


def _id(name: str) -> str:
    """A spreadsheet turns the id 007 into 7, and Windows ignores case."""
    number = _NUMBER.fullmatch(name)
    return number[1] if number else class_name(name).casefold()


def _lies_in(file: Source, folders: Sequence[str], home: str) -> bool:
    """Whether the folders that a table gives end as the file's do. Either may begin further up."""
    own = file.name.removeprefix(f"{home}/").split("/")[:-1]
    return all(_id(mine) == _id(given) for mine, given in zip(reversed(own), reversed(folders), strict=False))
