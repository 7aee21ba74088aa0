"""Decides whether a prepared folder holds what is being asked for, by content and not by path."""

from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from stoker.data.readers import Data, DataFile
from stoker.data.readers.streams import file_digest
from stoker.data.text.options import TextOptions
from stoker.data.text.prepared import ALWAYS_CHECKED_BYTES, PreparedCorpus
from stoker.data.tokenizer import Tokenizer, is_named
from stoker.runtime import console

Source = dict[str, Any]

_stamp = itemgetter("path", "bytes", "modified")
_content = itemgetter("format", "fingerprint")


def size_of(files: Sequence[DataFile]) -> int:
    """Bytes as stored."""
    return sum(file.source.size for file in files)


def describe_sources(files: Sequence[DataFile], earlier: Sequence[Source] = ()) -> list[Source]:
    """What identifies each file. In a large corpus, a file with the same path, size and time is not read again."""
    is_large = size_of(files) > ALWAYS_CHECKED_BYTES
    known = {_stamp(file): file["fingerprint"] for file in earlier if is_large}
    sources = []
    with console.progress("Fingerprinting", size_of(files)) as advance:
        for file in files:
            modified = int(file.source.stamp.partition("-")[0])  # Of a zip's member, its checksum.
            source = {"path": str(file.source.path), "bytes": file.source.size, "modified": modified}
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
    sides = ((prepared.sources["train"], data.train), (prepared.sources["val"], data.val))
    return [line for before, files in sides for line in _file_changes(before, describe_sources(files, before))]


def _same_tokenizer(prepared: PreparedCorpus, spec: str | None, tokenizer: Tokenizer | None) -> bool:
    stated, asked_before = prepared.meta["tokenizer"], prepared.meta["options"].get("tokenizer")
    if tokenizer is None and spec is not None and is_named(spec):
        if spec == asked_before and not Path(spec).exists():
            return True  # Resuming needs neither the network nor the folder that the tokenizer came from.
        tokenizer = Tokenizer.load(spec)
    if tokenizer is not None:
        return tokenizer.fingerprint == stated["fingerprint"]
    return asked_before is None if spec is None else spec.lower() == stated["kind"]


def _file_changes(before: Sequence[Source], now: Sequence[Source]) -> list[str]:
    if list(map(_content, before)) == list(map(_content, now)):
        return []
    old_contents, new_contents = set(map(_content, before)), set(map(_content, now))
    gone = [file["path"] for file in before if _content(file) not in new_contents]
    new = [file["path"] for file in now if _content(file) not in old_contents]
    both = set(gone) & set(new)
    changes = [f"{path} {'has changed' if path in both else 'is new'}" for path in new]
    changes += [f"{path} is no longer among the inputs" for path in gone if path not in both]
    return changes or ["the same files come in another order or number"]
