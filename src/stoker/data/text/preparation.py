"""Prepares text files into a folder of tokens, once, and whole or not at all."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache, partial
from io import BytesIO
from pathlib import Path
from typing import Any

from stoker.data.text.inputs import Inputs, find_inputs
from stoker.data.text.options import TextOptions
from stoker.data.text.pieces import Documents
from stoker.data.text.prepared import META, PREPARED_FORMAT, SIDES, SOURCES, Prepared, is_prepared
from stoker.data.text.reuse import describe_sources, differences
from stoker.data.text.split import choose_split, write_split
from stoker.data.text.staging import Staged
from stoker.data.text.streams import Reading
from stoker.data.token_file import TokenWriter
from stoker.data.tokenizer import Tokenizer, build_tokenizer, is_named
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_folder, write_json
from stoker.runtime.run_folder import RunFolder


def prepare(
    train: Sequence[str], val: Sequence[str], options: TextOptions, folder: Path, tokenizer: Tokenizer | None = None
) -> Prepared:
    """Fill `folder`, unless it already holds exactly this. A given `tokenizer` stands in for the option."""
    Reading(options.encoding)  # Refuses an unknown encoding before anything is read with it.
    inputs = {"train": find_inputs(train, options.encoding), "val": Inputs()}
    if val:
        inputs["val"] = find_inputs(val, options.encoding)
    if is_prepared(folder):
        return _reuse(Prepared(folder), inputs, options, tokenizer)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already holds something else, and nothing was changed. Choose a new --output-dir.")
    preparation = _Preparation(inputs, options)
    tokenizer = tokenizer or preparation.make_tokenizer()
    with atomic_folder(folder) as draft:
        preparation.write(draft, tokenizer)
    prepared = Prepared(folder, tokenizer)
    preparation.summarize(prepared.meta)
    return prepared


def _reuse(
    prepared: Prepared, inputs: Mapping[str, Inputs], options: TextOptions, tokenizer: Tokenizer | None
) -> Prepared:
    if changes := differences(prepared, inputs, options, tokenizer):
        listed = "".join(f"\n  {change}" for change in changes[:10]) + "\n  ..." * (len(changes) > 10)
        run = next((folder for folder in prepared.folder.parents[:2] if RunFolder(folder).exists()), None)
        fork = f" With --fork {run} as well, training carries on there from this run's weights." if run else ""
        raise InputError(
            f"{prepared.folder} was prepared from other data or settings:{listed}\n"
            f"Nothing was changed. Give the earlier ones again, or choose a new --output-dir.{fork}"
        )
    console.say(f"The tokens in {prepared.folder} are up to date.")
    return prepared


class _Preparation:
    """The work of filling one folder."""

    def __init__(self, inputs: Mapping[str, Inputs], options: TextOptions) -> None:
        self._inputs, self._options = inputs, options
        self._note = cache(console.say)  # The files may be read twice, and each note is worth saying once.
        self._started = time.monotonic()
        self._text_bytes = 0
        self._skipped = Counter(hidden=0, binary=0, blank=0)
        self._unknown_count = 0

    def make_tokenizer(self) -> Tokenizer:
        train, val = (partial(self._texts, side) for side in SIDES)
        return build_tokenizer(self._options.tokenizer, train, self._options.vocab_size, val)

    def write(self, folder: Path, tokenizer: Tokenizer) -> None:
        tokenizer.save(folder)
        sources = {side: describe_sources(self._inputs[side]) for side in SIDES}
        if self._inputs["val"].files:
            counts = {side: self._write_side(side, folder, tokenizer, 0)[side] for side in SIDES}
        else:
            counts = self._write_side("train", folder, tokenizer, self._options.val_fraction)
        write_json(folder / SOURCES, sources)
        write_json(folder / META, self._meta(tokenizer) | counts)

    def summarize(self, meta: Mapping[str, Any]) -> None:
        files = sum(len(self._inputs[side].files) for side in SIDES)
        about = meta["tokenizer"]
        console.say(
            f"Tokenized {console.byte_size(self._text_bytes)} of text from {_counted(files, 'file')} in "
            f"{console.duration(time.monotonic() - self._started)} with {about['kind']} "
            f"(vocabulary {about['vocab_size']:,}, {meta['token_bits']}-bit ids)."
        )
        for side in SIDES:
            if meta[side]["tokens"]:
                documents = _counted(meta[side]["documents"], "document")
                console.say(f"  {side:<6}{meta[side]['tokens']:>14,} tokens from {documents}")

    def _documents(self, side: str, advance: Callable[[float], None]) -> Documents:
        reading = Reading(self._options.encoding, self._options.text_field, advance, self._note)
        return Documents(self._inputs[side].files, reading)

    def _texts(self, side: str) -> Iterator[str]:
        with console.progress("Reading", self._inputs[side].size()) as advance:
            yield from (piece.text for piece in self._documents(side, advance).pieces())

    def _stage(self, side: str, folder: Path, tokenizer: Tokenizer) -> Staged:
        inputs = self._inputs[side]
        with console.progress("Tokenizing", inputs.size()) as advance:
            documents = self._documents(side, advance)
            staged = Staged(folder / f"{side}.bin", documents, tokenizer)
            staged.write()
        if not staged.token_count:
            names = ", ".join(str(file.path) for file in inputs.files[:3]) + ", ..." * (len(inputs.files) > 3)
            raise InputError(f"There is no text in {names}: it is empty or blank. Give a file with text in it.")
        self._account_for(inputs, documents, staged)
        return staged

    def _account_for(self, inputs: Inputs, documents: Documents, staged: Staged) -> None:
        """Count and say everything that did not become tokens as it stood."""
        for sentence in inputs.describe_skipped():
            console.say(sentence)
        if documents.blank_count:
            blanks = _counted(documents.blank_count, "blank document")
            console.say(f"Skipped {blanks}; the first is {documents.first_blank}.")
        if staged.unknown_count:
            share = staged.unknown_count / staged.token_count
            problem = (
                f"{_counted(staged.unknown_count, 'token')} ({share:.2%}) became the unknown token, first for "
                f"{staged.first_unknown}. A tokenizer made with --tokenizer bpe can spell any text."
            )
            if share > 0.5:
                raise InputError(f"The tokenizer does not suit this text: {problem}")
            console.warn(problem)
        for reason, paths in inputs.skipped.items():
            self._skipped[reason] += len(paths)
        self._skipped["blank"] += documents.blank_count
        self._text_bytes += staged.text_bytes
        self._unknown_count += staged.unknown_count

    def _write_side(self, side: str, folder: Path, tokenizer: Tokenizer, fraction: float | None) -> dict[str, Any]:
        """Write the tokens of one side's files; those of "train" give up `fraction` to validation."""
        staged = self._stage(side, folder, tokenizer)
        split = choose_split(staged, fraction)
        with ExitStack() as stack:

            def writer(name: str, mode: str) -> TokenWriter:
                tokens = stack.enter_context((folder / f"{name}.bin").open(mode))
                return TokenWriter(tokens, stack.enter_context((folder / f"{name}.idx").open("wb")))

            kept = writer(side, "r+b")  # In place, so the disk need not hold the tokens twice.
            held = writer("val", "wb") if side == "train" else TokenWriter(BytesIO(), BytesIO())
            write_split(staged, split, tokenizer, kept, held)
            counts = {"val": held.finish()} | {side: kept.finish()}
        staged.ledger_path.unlink()
        if fraction != 0 and not counts["val"]["tokens"]:
            console.warn("there is too little distinct text to hold any out for validation.")
        elif split.divided.any() and staged.document_count > 1:
            console.say(f"Documents too long to hold out whole give their last {100 * split.share:.2g}% to validation.")
        return {name: counts[name] for name in SIDES if name in counts}

    def _meta(self, tokenizer: Tokenizer) -> dict[str, Any]:
        spec = self._options.tokenizer
        kind = spec if is_named(spec) else "char" if tokenizer.is_character_level else "bpe"
        return {
            "format_version": PREPARED_FORMAT,
            "dtype": tokenizer.dtype.name,
            "token_bits": tokenizer.dtype.itemsize * 8,
            "tokenizer": {
                "kind": kind,
                "vocab_size": tokenizer.vocab_size,
                "end_id": tokenizer.end_id,
                "fingerprint": tokenizer.fingerprint,
            },
            "options": asdict(self._options),
            "text_bytes": self._text_bytes,
            "unknown_tokens": self._unknown_count,
            "skipped": self._skipped,
        }


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
