"""Token files that come with no description, as nanoGPT-style scripts write them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.data.text.options import TextOptions
from stoker.data.text.vocabulary import number_tokenizer
from stoker.data.token_file import INDEX_ROW, TokenFile, fingerprint_of, map_array, read_checked
from stoker.data.tokenizer import Tokenizer, build_tokenizer, is_named
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import atomic_file

DEFAULT_TOKENIZER = "openai-community/gpt2"
GPT2_VOCAB_SIZE = 50257


def bare_tokenizer(path: Path, options: TextOptions) -> Tokenizer:
    """The tokenizer named, or plain numbers if only the vocabulary's size is, or else GPT-2's."""
    if options.tokenizer is not None and not is_named(options.tokenizer):
        raise InputError(
            f"{path} holds token ids, so there is no text to make a {options.tokenizer} tokenizer from. "
            "Name the one that wrote it with --tokenizer, or give just its --vocab-size."
        )
    if options.tokenizer is None and options.vocab_size not in (None, GPT2_VOCAB_SIZE):
        console.say(f"{path} has no tokenizer, so prompts and samples are token ids written as numbers.")
        return Tokenizer(*number_tokenizer(options.vocab_size or 0))
    if options.tokenizer is None:
        console.say(f"Reading {path} as GPT-2's tokens; --tokenizer names another.")
    return build_tokenizer(options.tokenizer or DEFAULT_TOKENIZER, list, options.vocab_size)


def open_bare(paths: Sequence[Path], tokenizer: Tokenizer, workspace: Path) -> TokenFile:
    """Check every id and map the file. Several files are first joined into one in `workspace`."""
    dtypes = [_width(path, tokenizer) for path in paths]

    def chunks() -> Iterator[np.ndarray]:
        for path, dtype in zip(paths, dtypes, strict=True):
            for ids in read_checked(path, dtype, tokenizer.vocab_size):
                yield ids.astype(tokenizer.dtype, copy=False)

    fingerprint, names = fingerprint_of(chunks()), [str(path) for path in paths]
    if len(paths) == 1:
        return TokenFile(map_array(paths[0], dtypes[0]), fingerprint, tokenizer, names)
    joined = workspace / f"joined-{fingerprint}.bin"
    if not joined.exists():
        with atomic_file(joined) as draft, draft.open("wb") as file:
            file.writelines(ids.tobytes() for ids in chunks())
    lengths = np.array([path.stat().st_size // dtype.itemsize for path, dtype in zip(paths, dtypes, strict=True)])
    index = np.zeros(len(paths), INDEX_ROW)
    index["start"], index["file"] = lengths.cumsum() - lengths, range(len(paths))
    return TokenFile(map_array(joined, tokenizer.dtype), fingerprint, tokenizer, names, index)


def _width(path: Path, tokenizer: Tokenizer) -> np.dtype[Any]:
    """What the vocabulary needs, unless the file plainly has 32 bits for ids that would fit in 16."""
    if not path.stat().st_size:
        raise InputError(f"{path} is empty. Give a file with token ids in it.")
    halves = np.fromfile(path, "<u2", 2**16)
    if tokenizer.dtype.itemsize == 2 and len(halves) >= 64 and len(set(halves[::2])) > 2 and not halves[1::2].any():
        if not halves[2::4].any():
            raise InputError(f"{path} seems to hold 64-bit ids. Save them as {tokenizer.dtype.name}.")
        console.warn(f"every other 16-bit value in {path} is zero, so it is read as 32-bit ids.")
        return np.dtype("<u4")
    return tokenizer.dtype
