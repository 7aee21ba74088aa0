"""Decides whether a prepared folder holds what is being asked for, by content and not by path."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from operator import itemgetter
from pathlib import Path
from typing import Any

from stoker.data.text.inputs import InputFile, Inputs
from stoker.data.text.options import TextOptions
from stoker.data.text.prepared import ALWAYS_CHECKED_BYTES, SIDES, Prepared
from stoker.data.text.streams import BLOCK_BYTES
from stoker.data.tokenizer import Tokenizer, is_named
from stoker.runtime import console

Source = dict[str, Any]

_stamp = itemgetter("path", "bytes", "modified")
_content = itemgetter("format", "fingerprint")


def describe_sources(inputs: Inputs, earlier: Sequence[Source] = ()) -> list[Source]:
    """What identifies each file. In a large corpus, a file with the same path, size and time is not read again."""
    is_large = inputs.size() > ALWAYS_CHECKED_BYTES
    known = {_stamp(file): file["fingerprint"] for file in earlier if is_large}
    sources = []
    with console.progress("Fingerprinting", inputs.size()) as advance:
        for file in inputs.files:
            status = file.path.stat()
            source = {"path": str(file.path), "bytes": status.st_size, "modified": status.st_mtime_ns}
            fingerprint = known.get(_stamp(source)) or _fingerprint(file, advance)
            sources.append(source | {"format": file.format, "fingerprint": fingerprint})
    return sources


def differences(
    prepared: Prepared, inputs: Mapping[str, Inputs], options: TextOptions, tokenizer: Tokenizer | None
) -> list[str]:
    """A line for each way in which a request differs from what the folder was prepared from."""
    stated, found = prepared.meta["options"], []
    for name, value in asdict(options).items():
        if name == "tokenizer":
            same = _same_tokenizer(prepared, value, tokenizer)
        else:
            resolved = prepared.meta["tokenizer"]["vocab_size"] if name == "vocab_size" else stated.get(name)
            same = value in (stated.get(name), resolved)
        if not same:
            was, now = (("unset" if item is None else item) for item in (stated.get(name), value))
            change = "has changed" if was == now else f"was {was}, and is now {now}"
            found.append(f"--{name.replace('_', '-')} {change}")
    for side in SIDES:
        found += _file_changes(prepared.sources[side], describe_sources(inputs[side], prepared.sources[side]))
    return found


def _fingerprint(file: InputFile, advance: Callable[[float], None]) -> str:
    digest = hashlib.sha256()
    with file.path.open("rb") as stream:
        while block := stream.read(BLOCK_BYTES):
            digest.update(block)
            advance(len(block))
    return digest.hexdigest()[:16]


def _same_tokenizer(prepared: Prepared, spec: str | None, tokenizer: Tokenizer | None) -> bool:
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
