"""Data that a program holds in memory, written to a file so that the one reader of users' data reads it too."""

import glob
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

from PIL import Image, ImageOps

from stoker.data.readers import IN_MEMORY
from stoker.runtime.errors import InputError

Data: TypeAlias = str | os.PathLike[str] | Iterable[Any]
"""A path, several paths, a list of dicts or of strings, a pandas DataFrame or a `datasets.Dataset`."""

_FILE_NAME = re.compile(
    r"[^\n]*\.(txt|md|jsonl?|[ct]sv|parquet|arrow|xlsx?|bin|zip|tar|t?gz|zst|jpe?g|png|webp)|[~.]*/\S+|[a-z][\w.-]*/[\w./*-]*",
    re.IGNORECASE,
)
_LONGEST_PATH = 255
_LOOKED_AT = 100


def rows_of(data: Data, text_field: str | None = None) -> list[dict[str, Any]] | None:
    """The rows of data that is in memory, or None if it is paths. Strings become rows with a `text_field`."""
    if isinstance(data, str | os.PathLike):
        return None
    if hasattr(data, "itertuples"):
        return _rows_of_frame(data)
    if isinstance(data, Mapping):
        raise InputError(
            f"The data is a mapping with the keys {list(data)[:5]}. Give a list of rows, each a dict. "
            'Of a DatasetDict, give one split, such as data["train"], and another as val_data.'
        )
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise InputError(
            f"The data is of type {type(data).__name__}. Give a path, several, a list of dicts, "
            "a pandas DataFrame or a datasets.Dataset."
        )
    items = list(data)
    if not items:
        raise InputError("The data has no rows.")
    if all(isinstance(item, str | os.PathLike) for item in items) and (not text_field or _are_paths(items)):
        return None
    items = [{"image": item} if isinstance(item, Image.Image) else item for item in items]
    for number, item in enumerate(items, start=1):
        if not (isinstance(item, Mapping) or (text_field and isinstance(item, str))):
            raise InputError(f"Row {number} of the data is {item!r:.60}. Give each row as a dict of its columns.")
    return [dict(item) if isinstance(item, Mapping) else {text_field or "": item} for item in items]


def as_files(data: Any, stem: Path, text_field: str | None = None) -> list[str]:
    """The paths that `data` names, or that of a new file called `stem` which holds its rows."""
    if _is_plain_dataset(data):
        import pyarrow.parquet

        table = data.with_format("arrow", columns=data.format["columns"])[:]
        # Parquet keeps the names of its classes and the bytes of its images.
        pyarrow.parquet.write_table(table, path := Path(f"{stem}{IN_MEMORY}.parquet"))
        return [str(path)]
    data = list(data) if isinstance(data, Iterator) else data
    rows = rows_of(data, text_field)
    if rows is None:
        return [os.fspath(path) for path in ([data] if isinstance(data, str | os.PathLike) else data)]
    if hasattr(data, "itertuples"):
        _restore_integers(rows)
    images = (stem.with_name(f"{stem.name}-{number}.png") for number in count())
    path = Path(f"{stem}{IN_MEMORY}.jsonl")
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(_plain(row, images)) + "\n" for row in rows)
    return [str(path)]


def _is_plain_dataset(data: Any) -> bool:
    """One with a transform is read row by row, since its table lacks what the transform does."""
    is_dataset = type(data).__module__.startswith("datasets.") and hasattr(data, "select_columns")
    return is_dataset and hasattr(data, "format") and data.format["type"] != "custom"


def _rows_of_frame(frame: Any) -> list[dict[str, Any]]:
    if not frame.columns.is_unique:
        raise InputError(
            f"The DataFrame has two columns called {frame.columns[frame.columns.duplicated()][0]!r}. Rename one."
        )
    if frame.empty:
        raise InputError("The DataFrame has no rows.")
    if all(frame.index.names):  # A named index is a column to its owner.
        frame = frame.reset_index(drop=not set(frame.index.names).isdisjoint(frame.columns))
    return frame.to_dict("records")


def _restore_integers(rows: list[dict[str, Any]]) -> None:
    """In pandas, one missing value turns a column of integers into floats for good, and so a label 1 into 1.0."""
    for name in rows[0]:
        with_floats = [row for row in rows if isinstance(row[name], float) and not math.isnan(row[name])]
        if all(row[name].is_integer() for row in with_floats):
            for row in with_floats:
                row[name] = int(row[name])


def _are_paths(items: list[Any]) -> bool:
    """A mistyped path must be reported, and not be trained on as text."""
    first = items[:_LOOKED_AT]
    if any(isinstance(item, os.PathLike) for item in first):
        return True
    if any(len(item) > _LONGEST_PATH for item in first):
        return False
    missing = [item for item in first if not os.path.exists(item)]  # noqa: PTH110
    if 2 * len(missing) <= len(first):
        return True
    if not all(map(_FILE_NAME.fullmatch, first)):
        return False
    if typos := [item for item in missing if not glob.glob(os.path.expanduser(item), recursive=True)]:  # noqa: PTH111, PTH207
        raise InputError(f"{typos[0]} does not exist. If it is a text and no path, give each text in a dict.")
    return True


def _plain(value: Any, image_paths: Iterator[Path]) -> Any:
    """As JSON holds it. What is missing, in any of pandas' spellings, becomes null."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item, image_paths) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, image_paths) for item in value]
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if value is None or isinstance(value, str | int):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, os.PathLike):
        return str(Path(value).absolute())
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), image_paths)
    if isinstance(value, Image.Image):
        upright = ImageOps.exif_transpose(value)
        if upright.mode in ("CMYK", "YCbCr", "HSV", "F"):  # PNG has no such modes.
            upright = upright.convert("RGB")
        upright.save(path := next(image_paths), compress_level=1)
        return str(path)
    if isinstance(value, bytes | set) or type(value).__str__ is object.__str__:
        raise InputError(f"A cell holds {value!r:.60}, which is no text, number, list or dict. Convert that column.")
    return str(value)
