"""Training and validation tokens from whatever a user names: text files, a prepared folder or bare token files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stoker.data.readers.listing import expand
from stoker.data.text.bare_tokens import bare_tokenizer, open_bare
from stoker.data.text.options import TextOptions
from stoker.data.text.preparation import prepare
from stoker.data.text.prepared import SIDES, Prepared, is_prepared
from stoker.data.text.split import MIN_VALIDATION_TOKENS, validation_share
from stoker.data.token_file import TokenFile
from stoker.data.tokenizer import Tokenizer, build_tokenizer, is_named
from stoker.runtime import console
from stoker.runtime.errors import InputError

__all__ = ["Corpus", "TextOptions", "holds_tokens", "open_corpus", "tokenize_for_evaluation"]


@dataclass(frozen=True)
class Corpus:
    """Tokens to train and to validate on, and the tokenizer that gives them meaning."""

    train: TokenFile
    val: TokenFile | None
    tokenizer: Tokenizer

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of content, so that data may move between the starts of a run."""
        val = self.val.fingerprint if self.val else "none"
        return {"train": self.train.fingerprint, "val": val, "tokenizer": self.tokenizer.fingerprint}


def open_corpus(train: Sequence[str], val: Sequence[str], options: TextOptions, workspace: Path) -> Corpus:
    """Open the data, preparing text into `workspace` unless it is there already."""
    paths, val_paths = _token_paths(train, "train"), _token_paths(val, "val")
    if not paths and not val_paths:
        prepared = prepare(train, val, options, workspace)
        return Corpus(prepared.open("train"), prepared.open("val") or None, prepared.tokenizer)
    if not paths:
        tokenizer = _tokenizer_of(val_paths, options)
        tokens = _tokenize_whole(train, tokenizer, options, workspace)
        return Corpus(tokens, _open(val_paths, tokenizer, workspace), tokenizer)
    tokenizer = _tokenizer_of(paths, options)
    tokens = _open(paths, tokenizer, workspace / "joined")
    if val:
        return Corpus(tokens, tokenize_for_evaluation(val, tokenizer, options, workspace / "val"), tokenizer)
    if options.val_fraction == 0:
        return Corpus(tokens, None, tokenizer)
    if held := _validation_beside(train, paths, tokenizer, options, workspace):
        return Corpus(tokens, held, tokenizer)
    if options.val_fraction is None and _prepared_around(paths[0]):
        return Corpus(tokens, None, tokenizer)  # It was prepared to have no validation.
    return Corpus(*_split_at_end(tokens, options.val_fraction), tokenizer)


def tokenize_for_evaluation(
    inputs: Sequence[str], tokenizer: Tokenizer, options: TextOptions, workspace: Path
) -> TokenFile:
    """All of some text or token files as `tokenizer` reads them. Of a prepared folder, the validation tokens."""
    if paths := _token_paths(inputs, "val"):
        return _open(paths, tokenizer, workspace)
    return _tokenize_whole(inputs, tokenizer, options, workspace)


def holds_tokens(names: Sequence[str]) -> bool:
    """Whether the names stand for a prepared folder or token files, and not for text."""
    return bool(_token_paths(names, "train"))


def _tokenize_whole(inputs: Sequence[str], tokenizer: Tokenizer, options: TextOptions, workspace: Path) -> TokenFile:
    reading = replace(options, tokenizer="the model's tokenizer", vocab_size=None, val_fraction=0)
    return prepare(inputs, (), reading, workspace, tokenizer).open("train")


def _token_paths(names: Sequence[str], side: str) -> list[Path]:
    """The token files that `names` stand for, where a folder stands for its file of that side. Empty for text."""
    paths = [_token_file_in(path, side) if path.is_dir() else path for name in names for path in expand(name)]
    binary = [path for path in paths if path.suffix.lower() == ".bin" and not path.is_dir()]
    if len(binary) == len(paths):
        return binary
    if named := [path for path in binary if str(path) in names or str(path.parent) in map(str, map(Path, names))]:
        raise InputError(f"{named[0]} holds tokens and the other inputs hold text. Give one kind or the other.")
    return []


def _token_file_in(folder: Path, side: str) -> Path:
    if not is_prepared(folder) and not (folder / "train.bin").is_file():
        return folder
    path = folder / f"{side}.bin"
    if side == "val" and not (path.is_file() and path.stat().st_size):
        raise InputError(f"{folder} has no validation tokens. To use its training tokens, name {folder / 'train.bin'}.")
    return path


def _prepared_around(path: Path) -> Prepared | None:
    return Prepared(path.parent) if path.stem in SIDES and is_prepared(path.parent) else None


def _tokenizer_of(paths: Sequence[Path], options: TextOptions) -> Tokenizer:
    """The tokenizer of token files. A named one is checked against each prepared folder as that is opened."""
    prepared = _prepared_around(paths[0])
    if prepared is None:
        return bare_tokenizer(paths[0], options)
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
            opened.append(Prepared(path.parent, tokenizer).open(path.stem))
    return opened[0] if len(paths) == len(opened) == 1 and opened[0] else open_bare(paths, tokenizer, workspace)


def _validation_beside(
    names: Sequence[str], paths: Sequence[Path], tokenizer: Tokenizer, options: TextOptions, workspace: Path
) -> TokenFile | None:
    """The val.bin of each folder that was named, or that a prepared train.bin lies in."""
    folders = {path for name in names for path in expand(name)}
    ours = [path for path in paths if path.stem == "train" and (path.parent in folders or _prepared_around(path))]
    held = [path.with_name("val.bin") for path in ours]
    held = [path for path in held if path not in paths and path.is_file() and _should_hold_tokens(path)]
    if held and options.val_fraction is not None:
        console.warn(f"--val-fraction has no effect, since {held[0].parent} is already split.")
    return _open(held, tokenizer, workspace / "joined") if held else None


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
