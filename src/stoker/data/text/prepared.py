"""A prepared folder: its layout, and opening it with every check that can be made before training."""

from functools import cached_property
from pathlib import Path
from typing import Any

from stoker.data.text.token_file import INDEX_ROW, TokenFile, fingerprint_of, map_array, read_checked
from stoker.data.tokenizer import Tokenizer
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import read_json

PREPARED_FORMAT = 1
META, SOURCES = "meta.json", "sources.json"
SIDES = ("train", "val")
ALWAYS_CHECKED_BYTES = 2**28
"""A larger file is read through only if it was touched after it was prepared."""

_META_SHAPE = {
    "options": {},
    "tokenizer": {"kind": str, "vocab_size": int, "fingerprint": str},
    **{side: {"tokens": int, "documents": int, "fingerprint": str} for side in SIDES},
}


def is_prepared(folder: Path) -> bool:
    """Whether stoker prepared this folder, even if it has been damaged since."""
    has_tokens = (folder / "train.idx").is_file() or (folder / "train.bin").is_file()
    return (folder / META).is_file() and has_tokens and ((folder / SOURCES).is_file() or _is_ours(folder / META))


def _is_ours(meta: Path) -> bool:
    return "format_version" in read_json(meta)


class PreparedCorpus:
    """A folder that `stoker prepare` wrote."""

    def __init__(self, folder: Path, tokenizer: Tokenizer | None = None) -> None:
        """Giving the `tokenizer` that it was just written with saves loading it again."""
        self.folder, self._tokenizer = folder, tokenizer
        self.meta = read_json(folder / META)
        check_format_version(self.meta.get("format_version"), PREPARED_FORMAT, folder / META)
        for section, shape in _META_SHAPE.items():
            found = self.meta.get(section)
            if not isinstance(found, dict) or any(not isinstance(found.get(key), kind) for key, kind in shape.items()):
                raise self._damaged(META, f"its {section!r} is missing or malformed")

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
        """The input files given for training and for validation."""
        sources = read_json(self.folder / SOURCES)
        keys = {"path", "format", "bytes", "modified", "fingerprint"}
        for side in SIDES:
            files = sources.get(side)
            if not isinstance(files, list) or not all(isinstance(file, dict) and keys <= set(file) for file in files):
                raise self._damaged(SOURCES, f"its {side!r} is missing or malformed")
        return sources

    def open(self, side: str) -> TokenFile:
        """The tokens of "train" or "val", which may be none."""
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
