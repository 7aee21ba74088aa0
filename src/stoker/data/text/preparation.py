"""Prepares text files into a folder of tokens, once, and whole or not at all."""

import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

from stoker.data.readers import Data, DataFile, ReadOptions, find_data
from stoker.data.readers.layouts import BINARY
from stoker.data.readers.listing import HIDDEN
from stoker.data.readers.read_options import BLANK, shown_path, some_of
from stoker.data.text.documents import Documents
from stoker.data.text.options import TextOptions
from stoker.data.text.prepared import (
    META,
    PREPARED_FORMAT,
    SIDES,
    SOURCES,
    PreparedCorpus,
    describe_sources,
    file_changes,
    is_prepared,
    is_wider_choice,
    option_changes,
    size_of,
)
from stoker.data.text.special_tokens import MarkerCount, marker_pattern
from stoker.data.text.split import Staged, choose_split, write_split
from stoker.data.text.token_file import TokenWriter
from stoker.data.text.tokenizer_files import END
from stoker.data.tokenizer import Tokenizer, build_tokenizer, is_named
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_folder, is_vacant, remove, write_json
from stoker.runtime.run_folder import RunFolder

_MOST_UNKNOWN_SHARE = 0.1
"""The unknown token is easy to predict, so more of it makes a loss look better than it is."""


def prepare(
    train: Sequence[str], val: Sequence[str], options: TextOptions, folder: Path, tokenizer: Tokenizer | None = None
) -> PreparedCorpus:
    """Fill `folder`, unless it already holds exactly this. A given `tokenizer` stands in for the option."""
    return prepare_found(partial(find_data, train, val, own_val=options.val_fraction != 0), options, folder, tokenizer)


def prepare_found(
    find: Callable[[ReadOptions], Data], options: TextOptions, folder: Path, tokenizer: Tokenizer | None = None
) -> PreparedCorpus:
    """`prepare` for the files that `find` chooses."""
    if is_prepared(folder):
        return _reuse(PreparedCorpus(folder), find, options, tokenizer)
    read_options = ReadOptions.from_settings(options)
    data = find(read_options)
    if not is_vacant(folder):
        raise InputError(f"{folder} already holds something else, and nothing was changed. Choose a new --output-dir.")
    preparation = _Preparation(data, read_options, options)
    tokenizer = tokenizer or make_tokenizer(data, options)
    with atomic_folder(folder) as temporary:
        preparation.write(temporary, tokenizer)
    prepared = PreparedCorpus(folder, tokenizer)
    preparation.summarize(prepared.meta)
    return prepared


def make_tokenizer(data: Data, options: TextOptions) -> Tokenizer:
    """The tokenizer that the options name, or one that is learnt from the data."""
    markers = marker_pattern([END]) if options.special_tokens == "parse" else None

    def texts(files: Sequence[DataFile]) -> Iterator[str]:
        with console.progress("Reading", size_of(files)) as advance:
            for piece in Documents(files, ReadOptions.from_settings(options, advance=advance), markers).pieces():
                yield from piece.text.split(END) if markers else [piece.text]

    train = partial(texts, data.train)
    val = partial(texts, data.val)
    return build_tokenizer(options.tokenizer, train, options.vocab_size, val, options.largest_vocabulary)


def _reuse(
    prepared: PreparedCorpus, find: Callable[[ReadOptions], Data], options: TextOptions, tokenizer: Tokenizer | None
) -> PreparedCorpus:
    read_options = ReadOptions.from_settings(options)
    try:
        data = find(read_options)
    except InputError:
        data = Data()
        if prepared.notes or not is_wider_choice(prepared, data, read_options.report.listed, options):
            raise
    changes = file_changes(prepared, data)
    if changes and is_wider_choice(prepared, data, read_options.report.listed, options):
        console.warn(
            f"{prepared.folder} keeps the files that an earlier release chose, though some would now be left out. "
            "To have them chosen anew, give another --output-dir."
        )
        changes = []
    if changes := option_changes(prepared, options, tokenizer) + changes:
        listed = "".join(f"\n  {change}" for change in changes[:10]) + "\n  ..." * (len(changes) > 10)
        run = next((folder for folder in prepared.folder.parents[:2] if RunFolder(folder).exists()), None)
        other = f"To train on these tokens as they are: stoker pretrain {shlex.quote(str(prepared.folder))}"
        if run:
            other = f"With --fork {shlex.quote(str(run))} as well, training carries on there from this run's weights."
        raise InputError(
            f"{prepared.folder} was prepared from other data or settings:{listed}\n"
            f"Nothing was changed. Give the earlier ones again, or choose a new --output-dir. {other}"
        )
    console.say(f"The tokens in {prepared.folder} are up to date.")
    return prepared


class _Preparation:
    """The work of filling one folder."""

    def __init__(self, data: Data, read_options: ReadOptions, options: TextOptions) -> None:
        self._files = {"train": data.train, "val": data.val, "test": data.test}
        self._read_options = read_options
        self._options = options
        self._started = time.monotonic()
        self._text_bytes = 0
        self._unknown_count = 0

    def write(self, folder: Path, tokenizer: Tokenizer) -> None:
        tokenizer.save(folder)
        markers = MarkerCount(tokenizer, must_be_rare=self._options.special_tokens is None)
        sources = {side: describe_sources(self._files[side]) for side in SIDES}
        if self._files["val"]:
            if self._options.val_fraction and not any(file.is_named for file in self._files["val"]):
                self._read_options.report.note("--val-fraction has no effect, since the data has a validation split.")
            counts = {side: self._write_side(side, folder, tokenizer, markers, 0)[side] for side in SIDES}
        else:
            counts = self._write_side("train", folder, tokenizer, markers, self._options.val_fraction)
            if held := counts["val"]["tokens"]:
                share = held / (held + counts["train"]["tokens"])
                self._read_options.report.note(
                    f"Validation: {share:.1%} of the tokens, held out from the training files."
                )
        if line := markers.describe(self._options.special_tokens):
            self._read_options.report.note(line)
        if self._files["test"]:
            sources["test"] = describe_sources(self._files["test"])
            counts |= self._write_test(folder, tokenizer)
        write_json(folder / SOURCES, sources)
        write_json(folder / META, self._meta(tokenizer) | counts)

    def summarize(self, meta: Mapping[str, Any]) -> None:
        sides = [side for side in self._files if side in meta and meta[side]["tokens"]]
        files = sum(len(self._files[side]) for side in sides)
        about = meta["tokenizer"]
        console.say(
            f"Tokenized {console.byte_size(self._text_bytes)} of text from {_counted(files, 'file')} in "
            f"{console.duration(time.monotonic() - self._started)} with {about['kind']} "
            f"(vocabulary {about['vocab_size']:,}, {meta['token_bits']}-bit ids)."
        )
        for side in sides:
            documents = _counted(meta[side]["documents"], "document")
            console.say(f"  {side:<6}{meta[side]['tokens']:>14,} tokens from {documents}")

    def _write_test(self, folder: Path, tokenizer: Tokenizer) -> dict[str, Any]:
        """Training does not need the test split, so one that cannot be read stops nothing."""
        try:
            return {"test": self._write_side("test", folder, tokenizer, MarkerCount(tokenizer), 0)["test"]}
        except InputError as error:
            self._read_options.report.note(f"The test split will not be scored. {error}")
            for path in folder.glob("test.*"):
                remove(path)
            return {}

    def _stage(self, side: str, folder: Path, tokenizer: Tokenizer, markers: MarkerCount) -> Staged:
        files = self._files[side]
        parsed = markers.pattern if self._options.special_tokens == "parse" else None
        with console.progress("Tokenizing", size_of(files)) as advance:
            documents = Documents(files, replace(self._read_options, advance=advance), parsed)
            staged = Staged(folder / f"{side}.bin", documents, tokenizer, markers, self._options.start_token)
            staged.write()
        if not staged.token_count:
            names = some_of([shown_path(file.source.path) for file in files])
            cause = "every row is blank or bad" if self._options.skip_bad_rows else "it is empty or blank"
            raise InputError(f"There is no text in {names}: {cause}. Give a file with text in it.")
        self._account_for(side, staged)
        return staged

    def _account_for(self, side: str, staged: Staged) -> None:
        """Count and say everything that did not become tokens as it stood."""
        if staged.unknown_count:
            share = staged.unknown_count / staged.token_count
            problem = (
                f"{_counted(staged.unknown_count, 'token')} ({share:.2%}) became the unknown token, first for "
                f"{staged.first_unknown}. A tokenizer made with --tokenizer bpe can spell any text."
            )
            if share > 0.5 or (share > _MOST_UNKNOWN_SHARE and staged.unknown_count >= 100):
                raise InputError(f"The tokenizer does not suit this text: {problem}")
            if side == "test":
                self._read_options.report.note(f"In the test split, {problem}")
            else:
                console.warn(problem)
        self._text_bytes += staged.text_bytes
        self._unknown_count += staged.unknown_count

    def _write_side(
        self, side: str, folder: Path, tokenizer: Tokenizer, markers: MarkerCount, fraction: float | None
    ) -> dict[str, Any]:
        """Write the tokens of one side's files; those of "train" give up `fraction` to validation."""
        staged = self._stage(side, folder, tokenizer, markers)
        split = choose_split(staged, fraction)
        with ExitStack() as stack:

            def writer(name: str, mode: str) -> TokenWriter:
                tokens = stack.enter_context((folder / f"{name}.bin").open(mode))
                return TokenWriter(tokens, stack.enter_context((folder / f"{name}.idx").open("wb")))

            kept = writer(side, "r+b")  # In place, so the disk need not hold the tokens twice.
            held = writer("val", "wb") if side == "train" else TokenWriter(BytesIO(), BytesIO())
            write_split(staged, split, tokenizer, kept, held)
            counts = {"val": held.finish()} | {side: kept.finish()}
        remove(staged.ledger_path)
        if fraction != 0 and not counts["val"]["tokens"]:
            self._read_options.report.note("There is too little distinct text to hold any out for validation.")
        elif split.divided.any() and staged.document_count > 1:
            console.say(f"Documents too long to hold out whole give their last {100 * split.share:.2g}% to validation.")
        return {name: counts[name] for name in self._files if name in counts}

    def _meta(self, tokenizer: Tokenizer) -> dict[str, Any]:
        spec = self._options.tokenizer
        left_out = self._read_options.report.counts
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
            "options": self._options.flags(),
            "text_bytes": self._text_bytes,
            "unknown_tokens": self._unknown_count,
            "skipped": {"hidden": left_out[HIDDEN], "binary": left_out[BINARY], "blank": left_out[BLANK]},
            "notes": self._read_options.report.lines(),
        }


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
