"""Prepares text files into a folder of tokens, once, and whole or not at all."""

import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

from stoker.data.readers import TEST, TRAIN, VAL, Data, DataFile, LoadReport, ReadOptions, find_data
from stoker.data.readers.layouts import BINARY
from stoker.data.readers.listing import HIDDEN
from stoker.data.readers.read_options import BLANK, shown_path, some_of
from stoker.data.text.documents import read_pieces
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
    started = time.monotonic()
    tokenizer = tokenizer or make_tokenizer(data, options)
    with atomic_folder(folder) as temporary:
        _fill(temporary, data, tokenizer, options, read_options)
    prepared = PreparedCorpus(folder, tokenizer)
    _summarize(prepared, time.monotonic() - started)
    return prepared


def make_tokenizer(data: Data, options: TextOptions) -> Tokenizer:
    """The tokenizer that the options name, or one that is learnt from the data."""
    markers = marker_pattern([END]) if options.special_tokens == "parse" else None

    def texts(files: Sequence[DataFile]) -> Iterator[str]:
        with console.progress("Reading", size_of(files)) as advance:
            for piece in read_pieces(files, ReadOptions.from_settings(options, advance=advance), markers):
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


def _fill(folder: Path, data: Data, tokenizer: Tokenizer, options: TextOptions, read_options: ReadOptions) -> None:
    """Write the tokenizer, the tokens of each split, and what describes them."""
    report = read_options.report
    sources = {side: describe_sources(files) for side, files in vars(data).items() if files or side in SIDES}
    counts: dict[str, Any] = {"text_bytes": 0, "unknown_tokens": 0}

    def tokenize(side: str, markers: MarkerCount, fraction: float | None = 0) -> None:
        files = getattr(data, side)
        staged = Staged(folder / f"{side}.bin", files, tokenizer, markers, options.start_token)
        with console.progress("Tokenizing", size_of(files)) as advance:
            staged.write(replace(read_options, advance=advance), options.special_tokens == "parse")
        if not staged.token_count:
            names = some_of([shown_path(file.source.path) for file in files])
            cause = "every row is blank or bad" if options.skip_bad_rows else "it is empty or blank"
            raise InputError(f"There is no text in {names}: {cause}. Give a file with text in it.")
        if problem := _unknown_tokens(staged):
            if side == TEST:
                report.note(f"In the test split, {problem}")
            else:
                console.warn(problem)
        counts["text_bytes"] += staged.text_bytes
        counts["unknown_tokens"] += staged.unknown_count
        counts.update(_write_side(staged, tokenizer, fraction, report))

    tokenizer.save(folder)
    markers = MarkerCount(tokenizer, must_be_rare=options.special_tokens is None)
    tokenize(TRAIN, markers, 0 if data.val else options.val_fraction)
    if data.val:
        if options.val_fraction and not any(file.is_named for file in data.val):
            report.note("--val-fraction has no effect, since the data has a validation split.")
        tokenize(VAL, markers)
    if line := markers.describe(options.special_tokens):
        report.note(line)
    if data.test:
        try:
            tokenize(TEST, MarkerCount(tokenizer))
        except InputError as error:  # Training does not need it.
            report.note(f"The test split will not be scored. {error}")
            for path in folder.glob("test.*"):
                remove(path)
    write_json(folder / SOURCES, sources)
    write_json(folder / META, _meta(tokenizer, options, report) | counts)


def _unknown_tokens(staged: Staged) -> str | None:
    """What to say of them, if there are any. Too many are refused."""
    share = staged.unknown_count / staged.token_count
    problem = (
        f"{console.counted(staged.unknown_count, 'token')} ({share:.2%}) became the unknown token, first for "
        f"{staged.first_unknown}. A tokenizer made with --tokenizer bpe can spell any text."
    )
    if share > 0.5 or (share > _MOST_UNKNOWN_SHARE and staged.unknown_count >= 100):
        raise InputError(f"The tokenizer does not suit this text: {problem}")
    return problem if share else None


def _write_side(staged: Staged, tokenizer: Tokenizer, fraction: float | None, report: LoadReport) -> dict[str, Any]:
    """Give staged tokens their index, and return their counts. Those for training give `fraction` to validation."""
    side = staged.path.stem
    split = choose_split(staged, fraction)
    with ExitStack() as stack:

        def writer(path: Path, mode: str) -> TokenWriter:
            tokens = stack.enter_context(path.open(mode))
            return TokenWriter(tokens, stack.enter_context(path.with_suffix(".idx").open("wb")))

        kept = writer(staged.path, "r+b")  # In place, so the disk need not hold the tokens twice.
        held = writer(staged.path.with_stem(VAL), "wb") if side == TRAIN else TokenWriter(BytesIO(), BytesIO())
        write_split(staged, split, tokenizer, kept, held)
        counts = {side: kept.finish()} | ({VAL: held.finish()} if side == TRAIN else {})
    remove(staged.ledger_path)
    if fraction != 0 and (held_tokens := counts[VAL]["tokens"]):
        share = held_tokens / (held_tokens + counts[TRAIN]["tokens"])
        report.note(f"Validation: {share:.1%} of the tokens, held out from the training files.")
        if split.divided.any() and staged.document_count > 1:
            console.say(f"Documents too long to hold out whole give their last {100 * split.share:.2g}% to validation.")
    elif fraction != 0:
        report.note("There is too little distinct text to hold any out for validation.")
    return counts


def _meta(tokenizer: Tokenizer, options: TextOptions, report: LoadReport) -> dict[str, Any]:
    kind = options.tokenizer if is_named(options.tokenizer) else "char" if tokenizer.is_character_level else "bpe"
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
        "options": options.flags(),
        "skipped": {"hidden": report.counts[HIDDEN], "binary": report.counts[BINARY], "blank": report.counts[BLANK]},
        "notes": report.lines(),
    }


def _summarize(prepared: PreparedCorpus, seconds: float) -> None:
    meta = prepared.meta
    sides = [side for side in prepared.sides if meta[side]["tokens"]]
    files = sum(len(prepared.sources[side]) for side in sides)
    console.say(
        f"Tokenized {console.byte_size(meta['text_bytes'])} of text from {console.counted(files, 'file')} in "
        f"{console.duration(seconds)} with {meta['tokenizer']['kind']} "
        f"(vocabulary {meta['tokenizer']['vocab_size']:,}, {meta['token_bits']}-bit ids)."
    )
    for side in sides:
        console.say(
            f"  {side:<6}{meta[side]['tokens']:>14,} tokens from {console.counted(meta[side]['documents'], 'document')}"
        )
