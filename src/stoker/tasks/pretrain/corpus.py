"""Training and validation tokens from whatever a user names: text files, a prepared folder or bare token files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from stoker.data.readers import TEST, TRAIN, VAL, Data, ReadOptions, Source, find_held_out, find_splits, is_card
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

TokenSplits = dict[Path, str | None]
"""Token files, each with the split that its name gives it."""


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
    if val_paths := _held_out_files(val, (VAL, TEST)):
        tokenizer = _tokenizer_beside(val_paths[0], options)
        corpus = Corpus.of(prepare(train, (), _for_whole(options), workspace, tokenizer))
        return replace(corpus, val=_open(val_paths, tokenizer, workspace))
    return Corpus.of(prepare(train, val, options, workspace))


def open_tokens(
    names: Sequence[str], tokenizer: Tokenizer, options: TextOptions, workspace: Path, besides: Sequence[str] = ()
) -> Corpus:
    """Prepared folders or token files, with the validation tokens that come with them, or else their end."""
    read_options = ReadOptions.from_settings(options)
    named_for_validation = {path.resolve() for name in besides for path in expand(name)}
    files = [
        (path, split)
        for found in _token_inputs(names)
        for path, split in found.items()
        if path.resolve() not in named_for_validation
    ]
    paths = [path for path, split in files if split in (TRAIN, None)]
    if not paths:
        cause = "--val-file takes them all, and no file is on both sides" if besides else "it has only other splits"
        raise InputError(f"There are no training tokens in {', '.join(names)}: {cause}. Give other data.")
    paths = _chosen(paths, names, read_options)
    if not read_options.takes_names_whole:
        among_named = list(zip(paths, splits_among_names(paths), strict=True))
        paths = [path for path, split in among_named if split in (TRAIN, None)]
        files += among_named
    # A prepared train.bin that is named alone brings the other splits of its folder.
    beside = [_splits_of_folder(path.parent) for path in paths if path.stem == TRAIN and _prepared_around(path)]
    others = {path: split for found in (*beside, dict(files)) for path, split in found.items() if path not in paths}
    held = [
        path
        for path, split in others.items()
        if split == VAL and options.val_fraction != 0 and _should_hold_tokens(path)
    ]
    held.sort(key=lambda path: path.name != "val.bin")  # Runs have stored the fingerprint of this order.
    tests = [path for path, split in others.items() if split == TEST and path.resolve() not in named_for_validation]

    titles = {"Training": paths, "Validation": held, "Test split, kept out of training and validation": tests}
    notes = [f"{title}: {some_of(own)}" for title, own in titles.items() if own] + read_options.report.lines()
    prepared = _prepared_around(paths[0])
    if prepared and len(paths) == 1:
        notes = prepared.notes or notes
    if held and options.val_fraction is not None:
        notes.append(f"--val-fraction has no effect, since {held[0].parent} is already split.")
    tokens = _open(paths, tokenizer, workspace / "joined")
    val, test = (_open(own, tokenizer, workspace / "joined") if own else None for own in (held, tests))
    is_prepared_without = options.val_fraction is None and prepared
    if not held and options.val_fraction != 0 and not is_prepared_without:
        tokens, val = _split_at_end(tokens, options.val_fraction)
    return Corpus(tokens, val, tokenizer, notes, test)


def open_held_out(
    names: Sequence[str], tokenizer: Tokenizer, options: TextOptions, workspace: Path, order: Sequence[str]
) -> tuple[TokenFile, list[str]]:
    """Text or token files as `tokenizer` reads them, and notes. Of data with splits, the first in `order` it has."""
    if paths := _held_out_files(names, order):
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
    return bool(_token_inputs(names))


def tokenizer_of(names: Sequence[str], options: TextOptions) -> Tokenizer:
    """The tokenizer of token files. A named one is checked against each prepared folder as that is opened."""
    return _tokenizer_beside(next(iter(_token_inputs(names)[0])), options)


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


def _for_whole(options: TextOptions) -> TextOptions:
    return replace(options, tokenizer="the model's tokenizer", vocab_size=None, val_fraction=0)


def _token_inputs(names: Sequence[str]) -> list[TokenSplits]:
    """The token files of each name. Empty if they stand for text."""
    inputs = list(map(_token_files, names))
    tokens = [found for found in inputs if found]
    if tokens and not all(inputs):
        first = next(iter(tokens[0]))
        raise InputError(f"{first} holds tokens and the other inputs hold text. Give one kind or the other.")
    return tokens


def _token_files(name: str) -> TokenSplits:
    """A token file, folders with a train.bin, or a folder or pattern of nothing but shards, as llm.c writes them."""
    paths = expand(name)
    if all(is_prepared(path) or (path / "train.bin").is_file() for path in paths):
        return {path: split for folder in paths for path, split in _splits_of_folder(folder).items()}
    is_folder = Path(name).expanduser().is_dir()
    if is_folder:
        paths = [path for path in sorted(paths[0].glob("[!.]*")) if not is_card(path.name) and path.name != "meta.pkl"]
    if not all(path.suffix.lower() in TOKEN_SUFFIXES and not path.is_dir() for path in paths):
        return {}
    splits = find_splits([Source.on_disk(path) for path in paths])
    if not is_folder and len(set(splits)) == 1:  # Files of one split are picked on purpose.
        return dict.fromkeys(paths)
    return dict(zip(paths, splits, strict=True))


def _splits_of_folder(folder: Path) -> TokenSplits:
    paths = {folder / f"{split}.bin": split for split in (TRAIN, VAL, TEST)}
    return {path: split for path, split in paths.items() if split == TRAIN or _should_hold_tokens(path)}


def _should_hold_tokens(path: Path) -> bool:
    """A file that was emptied or removed after it was prepared counts too, so that opening it reports the damage."""
    if prepared := _prepared_around(path):
        return path.stem in prepared.sides and prepared.meta[path.stem]["tokens"] > 0
    return Source.on_disk(path).size > 0


def _held_out_files(names: Sequence[str], order: Sequence[str]) -> list[Path]:
    """Of each name's token files, those of the first split in `order` that it has, or else all. Empty for text."""
    paths = []
    for found in _token_inputs(names):
        splits = set(found.values())
        chosen = next((split for split in order if split in splits), None)
        train = next((path for path, split in found.items() if split == TRAIN), None)
        # The best model is never chosen on a test split.
        if train and ((chosen, order[0]) == (TEST, VAL) or (not chosen and train.name == "train.bin")):
            raise InputError(f"{train.parent} has no validation tokens. To use its training tokens, name {train}.")
        paths += [path for path, split in found.items() if chosen in (split, None)]
    return paths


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


def _split_at_end(tokens: TokenFile, fraction: float | None) -> tuple[TokenFile, TokenFile | None]:
    start = tokens.tokens[: 2**16]
    text_bytes = tokens.tokenizer.count_bytes(start) / len(start) * len(tokens)
    cut = len(tokens) - round(len(tokens) * validation_share(fraction, text_bytes))
    if len(tokens) - cut < MIN_VALIDATION_TOKENS:
        return tokens, None
    return tokens.part(0, cut), tokens.part(cut, len(tokens))
