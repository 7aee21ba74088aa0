"""Training and validation tokens from whatever a user names: text files, a prepared folder or bare token files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from stoker.data.readers import (
    TEST,
    TRAIN,
    VAL,
    Data,
    ReadOptions,
    Source,
    find_held_out,
    find_splits,
    is_card,
)
from stoker.data.readers.layouts import splits_among_names
from stoker.data.readers.listing import choose, expand
from stoker.data.readers.read_options import some_of
from stoker.data.text.options import TextOptions
from stoker.data.text.preparation import prepare, prepare_found
from stoker.data.text.prepared import SIDES, PreparedCorpus, is_prepared
from stoker.data.text.split import MIN_VALIDATION_TOKENS, validation_share
from stoker.data.text.token_file import TOKEN_SUFFIXES, TokenFile, bare_tokenizer, open_bare
from stoker.data.tokenizer import Tokenizer, build_tokenizer, is_named
from stoker.runtime import console
from stoker.runtime.errors import InputError


@dataclass(frozen=True)
class Corpus:
    """Tokens to train and to validate on, and the tokenizer that gives them meaning."""

    train: TokenFile
    val: TokenFile | None
    tokenizer: Tokenizer
    notes: Sequence[str] = ()
    """What was taken from the inputs and what was left out."""
    test: TokenFile | None = None
    """The test split, to score once when training has ended."""

    @classmethod
    def of(cls, prepared: PreparedCorpus) -> Self:
        """The whole of a prepared folder."""
        test = prepared.open(TEST) if TEST in prepared.sides else None
        return cls(prepared.open(TRAIN), prepared.open(VAL) or None, prepared.tokenizer, prepared.notes, test)

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of content, so that data may move between the starts of a run."""
        val = self.val.fingerprint if self.val else "none"
        return {"train": self.train.fingerprint, "val": val, "tokenizer": self.tokenizer.fingerprint}


def open_corpus(train: Sequence[str], val: Sequence[str], options: TextOptions, workspace: Path) -> Corpus:
    """Open the data, preparing text into `workspace` unless it is there already."""
    if holds_tokens(train):
        tokenizer = tokenizer_of(train, options)
        if not val:
            return open_tokens(train, tokenizer, options, workspace)
        corpus = open_tokens(train, tokenizer, replace(options, val_fraction=0), workspace, besides=val)
        held, notes = open_held_out(val, tokenizer, options, workspace / "val", (VAL, TEST))
        return replace(corpus, val=held, notes=[*corpus.notes, f"Validation: {some_of(val)}", *notes])
    if val_paths := _token_paths(val, (VAL, TEST)):
        tokenizer = _tokenizer_beside(val_paths[0], options)
        corpus = Corpus.of(prepare(train, (), _for_whole(options), workspace, tokenizer))
        return replace(corpus, val=_open(val_paths, tokenizer, workspace))
    return Corpus.of(prepare(train, val, options, workspace))


def open_tokens(
    names: Sequence[str], tokenizer: Tokenizer, options: TextOptions, workspace: Path, besides: Sequence[str] = ()
) -> Corpus:
    """Prepared folders or token files, with the validation tokens that come with them, or else their end."""
    named_for_validation = [path.resolve() for name in besides for path in expand(name)]
    paths = _token_paths(names, (TRAIN,))
    paths = [path for path in paths if path.resolve() not in named_for_validation]
    if not paths:
        raise InputError(f"--val-file takes all of {', '.join(names)}, and no file is on both sides. Give other data.")
    read_options = ReadOptions.from_settings(options)
    splits = [found for name in names for found in _token_splits(name) if found[0] not in paths]
    paths = _chosen(paths, names, read_options)
    if not read_options.takes_names_whole:
        among_named = list(zip(paths, splits_among_names(paths), strict=True))
        paths = [path for path, split in among_named if split in (TRAIN, None)]
        splits += among_named
    tokens = _open(paths, tokenizer, workspace / "joined")
    shards = [path for path, split in splits if split == VAL]
    held = _validation_beside(names, paths, shards) if options.val_fraction != 0 else []
    tests = [path for path, split in splits if split == TEST and path.resolve() not in named_for_validation]
    notes = [f"Training: {some_of(paths)}", *([f"Validation: {some_of(held)}"] if held else [])]
    if tests:
        notes.append(f"Test split, kept out of training and validation: {some_of(tests)}")
    prepared = _prepared_around(paths[0])
    notes = (prepared.notes or notes) if prepared and len(paths) == 1 else notes + read_options.report.lines()
    if held and options.val_fraction is not None:
        notes.append(f"--val-fraction has no effect, since {held[0].parent} is already split.")
    tests += [path.with_name("test.bin") for path in paths if path.stem == TRAIN and _has_test_tokens(path.parent)]
    val = _open(held, tokenizer, workspace / "joined") if held else None
    is_prepared_without = options.val_fraction is None and prepared
    if not held and options.val_fraction != 0 and not is_prepared_without:
        tokens, val = _split_at_end(tokens, options.val_fraction)
    return Corpus(tokens, val, tokenizer, notes, _open(tests, tokenizer, workspace / "joined") if tests else None)


def open_held_out(
    names: Sequence[str], tokenizer: Tokenizer, options: TextOptions, workspace: Path, order: Sequence[str]
) -> tuple[TokenFile, list[str]]:
    """Text or token files as `tokenizer` reads them, and notes. Of data with splits, the first in `order` it has."""
    if paths := _token_paths(names, order):
        return _open(paths, tokenizer, workspace), []

    def find(read_options: ReadOptions) -> Data:
        return Data(find_held_out(names, read_options, order))

    prepared = prepare_found(find, _for_whole(options), workspace, tokenizer)
    return prepared.open("train"), prepared.notes


def tokenize_for_evaluation(
    inputs: Sequence[str], tokenizer: Tokenizer, options: TextOptions, workspace: Path
) -> TokenFile:
    """What to score a model on: the test split, else the validation split, else all. Says what it took."""
    tokens, notes = open_held_out(inputs, tokenizer, options, workspace, (TEST, VAL))
    for line in notes:
        console.say(line)
    return tokens


def holds_tokens(names: Sequence[str]) -> bool:
    """Whether the names stand for a prepared folder or token files, and not for text."""
    return bool(_token_paths(names, (TRAIN,)))


def tokenizer_of(names: Sequence[str], options: TextOptions) -> Tokenizer:
    """The tokenizer of token files. A named one is checked against each prepared folder as that is opened."""
    return _tokenizer_beside(_token_paths(names, (TRAIN,))[0], options)


def _chosen(paths: Sequence[Path], names: Sequence[str], read_options: ReadOptions) -> list[Path]:
    """As for text, --include and --exclude choose among the files of a folder or a pattern."""
    given = {Path(name).expanduser() for name in names}
    kept = [
        path
        for path in paths
        if path in given or _prepared_around(path) or choose([Source.on_disk(path)], read_options)
    ]
    if not kept:
        raise InputError(f"--include and --exclude leave no token file of {', '.join(names)}. Change them.")
    return kept


def _has_test_tokens(folder: Path) -> bool:
    return is_prepared(folder) and TEST in PreparedCorpus(folder).sides


def _for_whole(options: TextOptions) -> TextOptions:
    return replace(options, tokenizer="the model's tokenizer", vocab_size=None, val_fraction=0)


def _token_paths(names: Sequence[str], order: Sequence[str]) -> list[Path]:
    """The token files that `names` stand for, in the first of these splits that each has. Empty for text."""
    paths = []
    for name in names:
        splits = _token_splits(name)
        chosen = next((split for split in order if split in dict(splits).values()), None)
        if splits and (chosen or order[0] != TRAIN):
            paths += [path for path, split in splits if chosen in (split, None) or (chosen, split) == (TRAIN, None)]
        elif unsplit := [path for path, split in splits if split is None]:
            paths += unsplit
        else:
            paths += [_token_file_in(path, order[0]) if path.is_dir() else path for path in expand(name)]
    binary = [path for path in paths if _is_token_file(path)]
    if len(binary) == len(paths):
        return binary
    if named := [path for path in binary if str(path) in names or str(path.parent) in map(str, map(Path, names))]:
        raise InputError(f"{named[0]} holds tokens and the other inputs hold text. Give one kind or the other.")
    return []


def _is_token_file(path: Path) -> bool:
    return path.suffix.lower() in TOKEN_SUFFIXES and not path.is_dir()


def _token_splits(name: str) -> list[tuple[Path, str | None]]:
    """The files and their splits, if this is a folder or pattern of nothing but shards, as llm.c writes them."""
    paths = expand(name)
    if paths == [Path(name).expanduser()]:
        if not paths[0].is_dir() or (paths[0] / "train.bin").is_file() or is_prepared(paths[0]):
            return []
        entries = sorted(paths[0].glob("[!.]*"))
        paths = [path for path in entries if not is_card(path.name) and path.name != "meta.pkl"]
    if not all(map(_is_token_file, paths)):
        return []
    return list(zip(paths, find_splits([Source.on_disk(path) for path in paths]), strict=True))


def _token_file_in(folder: Path, side: str) -> Path:
    if not is_prepared(folder) and not (folder / "train.bin").is_file():
        return folder
    if side == TEST and not _has_test_tokens(folder):
        side = VAL
    path = folder / f"{side}.bin"
    if side == "val" and not (path.is_file() and path.stat().st_size):
        raise InputError(f"{folder} has no validation tokens. To use its training tokens, name {folder / 'train.bin'}.")
    return path


def _prepared_around(path: Path) -> PreparedCorpus | None:
    return PreparedCorpus(path.parent) if path.stem in (*SIDES, TEST) and is_prepared(path.parent) else None


def _tokenizer_beside(path: Path, options: TextOptions) -> Tokenizer:
    prepared = _prepared_around(path)
    if prepared is None:
        return bare_tokenizer(path, options)
    if is_named(options.tokenizer):
        return build_tokenizer(options.tokenizer, list, options.vocab_size)
    stated = prepared.meta["tokenizer"]
    sizes = (None, stated["vocab_size"], prepared.meta["options"].get("vocab_size"))
    if (options.tokenizer or stated["kind"]).lower() != stated["kind"].lower() or options.vocab_size not in sizes:
        raise InputError(
            f"{prepared.folder} was prepared with the tokenizer {stated['kind']} of {stated['vocab_size']:,} tokens, "
            "which is not the one asked for. Leave out --tokenizer and --vocab-size, or prepare the text again."
        )
    return prepared.tokenizer


def _open(paths: Sequence[Path], tokenizer: Tokenizer, workspace: Path) -> TokenFile:
    opened = []
    for path in paths:
        if prepared := _prepared_around(path):
            stated = prepared.meta["tokenizer"]
            if stated["fingerprint"] != tokenizer.fingerprint:
                raise InputError(
                    f"{path} was written by another tokenizer ({stated['kind']}, {stated['vocab_size']:,} tokens, "
                    f"fingerprint {stated['fingerprint']}) than the one in use ({tokenizer.vocab_size:,} tokens, "
                    f"fingerprint {tokenizer.fingerprint}), so its ids would mean other text. Give the text itself, "
                    "or prepare it again with the model's folder or name as --tokenizer."
                )
            opened.append(PreparedCorpus(path.parent, tokenizer).open(path.stem))
    return opened[0] if len(paths) == len(opened) == 1 and opened[0] else open_bare(paths, tokenizer, workspace)


def _validation_beside(names: Sequence[str], paths: Sequence[Path], shards: Sequence[Path]) -> list[Path]:
    """The val.bin of each folder that was named or that a prepared train.bin lies in, and shards of that split."""
    folders = {path for name in names for path in expand(name)}
    ours = [path for path in paths if path.stem == "train" and (path.parent in folders or _prepared_around(path))]
    held = list(dict.fromkeys([*(path.with_name("val.bin") for path in ours), *shards]))
    return [path for path in held if path not in paths and path.is_file() and _should_hold_tokens(path)]


def _should_hold_tokens(path: Path) -> bool:
    """A file that was emptied after it was prepared counts too, so that opening it reports the damage."""
    prepared = _prepared_around(path)
    return bool(path.stat().st_size or (prepared and prepared.meta[path.stem]["tokens"]))


def _split_at_end(tokens: TokenFile, fraction: float | None) -> tuple[TokenFile, TokenFile | None]:
    start = tokens.tokens[: 2**16]
    text_bytes = tokens.tokenizer.count_bytes(start) / len(start) * len(tokens)
    cut = len(tokens) - round(len(tokens) * validation_share(fraction, text_bytes))
    if len(tokens) - cut < MIN_VALIDATION_TOKENS:
        return tokens, None
    return tokens.part(0, cut), tokens.part(cut, len(tokens))
