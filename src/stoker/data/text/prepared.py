"""A prepared folder: opening it with every check, and telling by content whether it holds what is asked for."""

from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

from stoker.data.readers import Data, DataFile, Source, shown_path
from stoker.data.readers.streams import file_digest
from stoker.data.text.options import TextOptions
from stoker.data.text.token_file import INDEX_ROW, TokenFile, fingerprint_of, map_array, read_checked
from stoker.data.tokenizer import Tokenizer, is_named
from stoker.runtime import console
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import read_json

PREPARED_FORMAT = 1
META, SOURCES = "meta.json", "sources.json"
SIDES = ("train", "val")
"""Every folder has these. It has "test" too if the data had a test split."""
ALWAYS_CHECKED_BYTES = 2**28
"""A larger file is read through only if it was touched after it was prepared."""

_META_SHAPE = {
    "options": {},
    "tokenizer": {"kind": str, "vocab_size": int, "fingerprint": str},
    **{side: {"tokens": int, "documents": int, "fingerprint": str} for side in (*SIDES, "test")},
}

FileDescription = dict[str, Any]

_stamp = itemgetter("path", "bytes", "modified")
_content = itemgetter("format", "fingerprint")


def is_prepared(folder: Path) -> bool:
    """Whether stoker prepared this folder, even if it has been damaged since."""
    has_tokens = (folder / "train.idx").is_file() or (folder / "train.bin").is_file()
    if not (has_tokens and (folder / META).is_file()):
        return False
    return (folder / SOURCES).is_file() or "format_version" in read_json(folder / META)


class PreparedCorpus:
    """A folder that `stoker prepare` wrote."""

    def __init__(self, folder: Path, tokenizer: Tokenizer | None = None) -> None:
        """Giving the `tokenizer` that it was just written with saves loading it again."""
        self.folder, self._tokenizer = folder, tokenizer
        self.meta = read_json(folder / META)
        check_format_version(self.meta.get("format_version"), PREPARED_FORMAT, folder / META)
        for section, shape in _META_SHAPE.items():
            found = self.meta.get(section)
            if section == "test" and found is None:
                continue
            if not isinstance(found, dict) or any(not isinstance(found.get(key), kind) for key, kind in shape.items()):
                raise self._damaged(META, f"its {section!r} is missing or malformed")

    @property
    def sides(self) -> tuple[str, ...]:
        """The splits that it has token files for."""
        return (*SIDES, "test") if "test" in self.meta else SIDES

    @property
    def notes(self) -> list[str]:
        """What was taken from the inputs and what was left out. 0.1.0 kept none."""
        notes = self.meta.get("notes")
        return [str(line) for line in notes] if isinstance(notes, list) else []

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that wrote the tokens."""
        tokenizer = self._tokenizer or Tokenizer.load(self.folder)
        if tokenizer.fingerprint != self.meta["tokenizer"]["fingerprint"]:
            raise self._damaged("tokenizer.json", "it is not the tokenizer that wrote the tokens")
        return tokenizer

    @cached_property
    def sources(self) -> dict[str, list[dict[str, Any]]]:
        """The input files of each split."""
        sources = read_json(self.folder / SOURCES)
        keys = {"path", "format", "bytes", "modified", "fingerprint"}
        for side in self.sides:
            files = sources.get(side)
            if not isinstance(files, list) or not all(isinstance(file, dict) and keys <= set(file) for file in files):
                raise self._damaged(SOURCES, f"its {side!r} is missing or malformed")
        return sources

    def open(self, side: str) -> TokenFile:
        """The tokens of one of its `sides`, which may be none."""
        if side not in self.sides:
            raise self._damaged(META, f"its {side!r} is missing")
        path, stated, tokenizer = self.folder / f"{side}.bin", self.meta[side], self.tokenizer
        if not path.is_file():
            raise self._damaged(path.name, "it is missing")
        size, expected = path.stat().st_size, stated["tokens"] * tokenizer.dtype.itemsize
        if size != expected:
            raise self._damaged(path.name, f"it has {size:,} bytes where {META} says {expected:,}")
        touched = path.stat().st_mtime_ns > (self.folder / META).stat().st_mtime_ns
        is_checked = touched or size <= ALWAYS_CHECKED_BYTES
        if (
            is_checked
            and fingerprint_of(read_checked(path, tokenizer.dtype, tokenizer.vocab_size)) != stated["fingerprint"]
        ):
            raise self._damaged(path.name, "its content has changed")
        index = path.with_suffix(".idx")
        if not index.is_file() or index.stat().st_size % INDEX_ROW.itemsize:
            raise self._damaged(index.name, "it is missing or cut short")
        files = [file["path"] for file in self.sources[side] or self.sources["train"]]
        tokens = map_array(path, tokenizer.dtype)
        return TokenFile(tokens, stated["fingerprint"], tokenizer, files, map_array(index, INDEX_ROW))

    def _damaged(self, name: str, cause: str) -> InputError:
        return InputError(
            f"{self.folder / name} is damaged: {cause}. Copy {self.folder} again, or delete it and prepare it anew."
        )


def size_of(files: Sequence[DataFile]) -> int:
    """Bytes as stored."""
    return sum(file.source.size for file in files)


def describe_sources(files: Sequence[DataFile], earlier: Sequence[FileDescription] = ()) -> list[FileDescription]:
    """What identifies each file. In a large corpus, a file with the same path, size and time is not read again."""
    is_large = size_of(files) > ALWAYS_CHECKED_BYTES
    known = {_stamp(file): file["fingerprint"] for file in earlier if is_large}
    sources = []
    with console.progress("Fingerprinting", size_of(files)) as advance:
        for file in files:
            modified = int(file.source.stamp.rsplit("-", 1)[0])  # Of a zip's member, its checksum.
            source = {"path": shown_path(file.source.path), "bytes": file.source.size, "modified": modified}
            fingerprint = known.get(_stamp(source)) or file_digest(file.source, advance)
            sources.append(source | {"format": file.format, "fingerprint": fingerprint})
    return sources


def option_changes(prepared: PreparedCorpus, options: TextOptions, tokenizer: Tokenizer | None) -> list[str]:
    """A line for each option that differs from those that the folder was prepared with."""
    stated = prepared.meta["options"]
    found = []
    for name, value in options.flags().items():
        earlier = stated.get(name)
        if name == "tokenizer":
            same = _same_tokenizer(prepared, value, tokenizer)
        elif name == "vocab_size":
            same = value in (earlier, prepared.meta["tokenizer"]["vocab_size"])
        elif name == "start_token":
            same = earlier in (None, value)  # 0.1.0 stored none, and its tokens serve either way.
        elif name == "special_tokens":
            same = (value or "text") == (earlier or "text")
        else:  # What a choice of files does shows in the files.
            same = name in ("include", "exclude") or value == stated.get(name, getattr(TextOptions, name))
        if not same:
            was, now = ("unset" if item is None else item for item in (earlier, value))
            change = "has changed" if was == now else f"was {was}, and is now {now}"
            found.append(f"--{name.replace('_', '-')} {change}")
    return found


def file_changes(prepared: PreparedCorpus, data: Data) -> list[str]:
    """A line for each way in which the files differ from those that the folder was prepared from."""
    changes = []
    for side in prepared.sides:
        before = prepared.sources[side]
        changes += _file_changes(before, describe_sources(getattr(data, side), before))
    return changes


def is_wider_choice(prepared: PreparedCorpus, data: Data, listed: Sequence[Source], options: TextOptions) -> bool:
    """Whether the same inputs and flags made this folder, under a release that left out fewer of their files."""
    stated = prepared.meta["options"]
    if any(list(stated.get(name, ())) != list(getattr(options, name)) for name in ("include", "exclude")):
        return False
    train, val = ({file["fingerprint"] for file in prepared.sources[side]} for side in SIDES)
    sizes = {file["bytes"] for side in SIDES for file in prepared.sources[side]}
    return (
        train | val <= {file_digest(source) for source in listed if source.size in sizes}
        and all(file_digest(file.source) in train for file in data.train)
        and all(file_digest(file.source) in (train | val if file.split else val) for file in data.val)
        and len(data.train) < len(prepared.sources["train"])
    )


def _same_tokenizer(prepared: PreparedCorpus, spec: str | None, tokenizer: Tokenizer | None) -> bool:
    stated, asked_before = prepared.meta["tokenizer"], prepared.meta["options"].get("tokenizer")
    if tokenizer is None and spec is not None and is_named(spec):
        if spec == asked_before and not Path(spec).exists():
            return True  # Resuming needs neither the network nor the folder that the tokenizer came from.
        tokenizer = Tokenizer.load(spec)
    if tokenizer is not None:
        return tokenizer.fingerprint == stated["fingerprint"]
    return asked_before is None if spec is None else spec.lower() == stated["kind"]


def _file_changes(before: Sequence[FileDescription], now: Sequence[FileDescription]) -> list[str]:
    if list(map(_content, before)) == list(map(_content, now)):
        return []
    old_contents, new_contents = set(map(_content, before)), set(map(_content, now))
    gone = [file["path"] for file in before if _content(file) not in new_contents]
    new = [file["path"] for file in now if _content(file) not in old_contents]
    both = set(gone) & set(new)
    changes = [f"{path} {'has changed' if path in both else 'is new'}" for path in new]
    changes += [f"{path} is no longer among the inputs" for path in gone if path not in both]
    return changes or ["the same files come in another order or number"]
