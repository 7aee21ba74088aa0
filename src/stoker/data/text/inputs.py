"""Turns the files, folders and patterns that a user names into a list of files to read, in a stable order."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

from stoker.data.text.streams import looks_binary, read_head
from stoker.runtime.errors import InputError, did_you_mean
from stoker.runtime.files import PathLike
from stoker.runtime.run_folder import LOCK, METRICS, RunFolder

Format = Literal["text", "json", "csv", "tsv", "parquet"]

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
}
_COMPRESSION = re.compile(r"\.(gz|gzip|bz2|xz)$")
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_OUR_DRAFT = re.compile(r"\..+\.(lock|partial)")
_HIDDEN = re.compile(r"\..*|~\$.*|__macosx|__pycache__|desktop\.ini|thumbs\.db", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class InputFile:
    """A file to read."""

    path: Path
    format: Format


@dataclass
class Inputs:
    """The files to read, and what was passed over in folders and patterns, by reason."""

    files: list[InputFile] = field(default_factory=list)
    skipped: dict[str, list[Path]] = field(default_factory=dict)

    def size(self) -> int:
        """Bytes on disk."""
        return sum(file.path.stat().st_size for file in self.files)

    def describe_skipped(self) -> list[str]:
        """A sentence for each reason."""
        return [
            f"Skipped {len(paths):,} {reason} {'file' if len(paths) == 1 else 'files'}: "
            f"{', '.join(map(str, paths[:3]))}{', ...' * (len(paths) > 3)}"
            for reason, paths in self.skipped.items()
        ]


def find_inputs(names: Sequence[PathLike], encoding: str | None = None) -> Inputs:
    """Names stay in the order given, and what a folder or pattern holds is sorted. No file is listed twice."""
    inputs, seen = Inputs(), set[Path]()
    for name in names:
        named = Path(name).expanduser()
        if _is_our_output(named):
            raise InputError(f"{name} holds a run or prepared tokens. Give the text itself here.")
        for match in expand(name):
            for path in _walk(match, inputs, seen):
                if kind := _format_of(path, encoding, named=path == named):
                    inputs.files.append(InputFile(path, kind))
                else:
                    inputs.skipped.setdefault("binary", []).append(path)
    if not inputs.files:
        raise InputError(
            f"There are no text files in {', '.join(map(str, names)) or 'the input'}. "
            + " ".join(["Give plain text, JSON, CSV, TSV or Parquet.", *inputs.describe_skipped()])
        )
    return inputs


def expand(name: PathLike) -> list[Path]:
    """The path itself if it exists, and else what it matches as a pattern, which Windows shells leave to us."""
    path = Path(name).expanduser()
    if str(name) and os.path.lexists(path):
        return [path]
    is_output = cache(lambda folder: folder not in path.parents and _is_our_output(folder))
    matches = sorted(map(Path, glob.glob(str(path), recursive=True) if str(name) else ()))  # noqa: PTH207
    if matches := [match for match in matches if not any(map(is_output, [match, *match.parents]))]:
        return matches
    if re.search(r"[*?]", str(name)):
        raise InputError(f"No file matches {name}. Check the pattern; ** matches folders at any depth.")
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    raise InputError(f"{name} does not exist. Check the path.{did_you_mean(path.name, neighbours)}")


def _walk(path: Path, inputs: Inputs, seen: set[Path]) -> Iterator[Path]:
    real = Path(os.path.realpath(path))
    if real in seen:  # Also what ends a circle of links.
        return
    seen.add(real)
    if not path.is_dir():
        yield path
        return
    try:
        entries = sorted(path.iterdir())
    except OSError as error:
        raise InputError(f"Cannot list {path}: {error.strerror}. Check its permissions.") from error
    for entry in entries:
        if _is_our_output(entry) or _OUR_DRAFT.fullmatch(entry.name):
            continue
        if _HIDDEN.fullmatch(entry.name):
            inputs.skipped.setdefault("hidden", []).append(entry)
        else:
            yield from _walk(entry, inputs, seen)


def _is_our_output(path: Path) -> bool:
    """Runs and prepared folders often lie beside their text, and a second start must find the same input."""
    if not path.is_dir():
        return False
    prepared = (path / "meta.json").is_file() and (path / "train.bin").is_file()
    return prepared or (path / LOCK).is_file() or ((path / METRICS).is_file() and RunFolder(path).exists())


def _format_of(path: Path, encoding: str | None, *, named: bool) -> Format | None:
    """None for a binary file that was not asked for by name."""
    if path.exists() and not path.is_file():
        if named:
            raise InputError(f"{path} is a pipe or a device, and text is read more than once. Save it to a file.")
        return None
    head, suffix = read_head(path), Path(_COMPRESSION.sub("", path.name.lower())).suffix
    if head.startswith(b"PAR1\x15") or _FORMATS.get(suffix) == "parquet":
        return "parquet"
    if suffix == ".bin" or looks_binary(head, encoding):
        if not named:
            return None
        if suffix not in (".txt", *_FORMATS) or looks_binary(head.replace(b"\0", b" "), encoding):
            raise InputError(
                f"{path} is binary, not text. Unpack an archive, and save a document or workbook as plain text or "
                "CSV. If it is UTF-16 with no byte-order mark, add --encoding utf-16-le."
            )
    unnamed_json = not suffix.strip(".0123456789") and _JSON_OBJECT.match(head)  # Shards such as part-00001.
    return "json" if unnamed_json else _FORMATS.get(suffix, "text")
