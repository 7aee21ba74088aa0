"""Several corpora with one tokenizer, from which training draws in set shares."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import permutations
from os.path import realpath
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stoker.data.loader import BatchIndices, Integers, Shuffle, scramble
from stoker.data.readers import TEST, VAL, Data, ReadOptions, find_data, find_held_out, some_of
from stoker.data.text.preparation import make_tokenizer, prepare_found
from stoker.data.text.prepared import PreparedCorpus, is_prepared
from stoker.data.text.token_file import TokenFile
from stoker.data.tokenizer import Tokenizer
from stoker.runtime.errors import InputError
from stoker.runtime.run_folder import RunFolder
from stoker.tasks.pretrain.corpus import Corpus, TextOptions, holds_tokens, open_held_out, open_tokens, tokenizer_of
from stoker.tasks.pretrain.windows import TokenWindows

_EXTENSION = re.compile(r"(\.\w+)(\.(gz|gzip|bz2|xz|zstd?))?$", re.IGNORECASE)


@dataclass(frozen=True)
class Mixture:
    """Each input as a corpus of its own, with its own validation tokens."""

    sources: dict[str, Corpus]
    shares: list[float]
    val: TokenFile | None
    """Those of --val-file."""

    @property
    def tokenizer(self) -> Tokenizer:
        return next(iter(self.sources.values())).tokenizer

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of all sources together."""
        parts = [corpus.fingerprints for corpus in self.sources.values()]
        held = [part["val"] for part in parts] + [self.val.fingerprint if self.val else "none"]
        train = [part["train"] for part in parts]
        return parts[0] | {"train": _digest(train), "val": _digest(held)}

    @property
    def notes(self) -> list[str]:
        """Each source's, under its name."""
        lines = [f"[{name}] {line}" for name, corpus in self.sources.items() for line in corpus.notes]
        return lines + ([f"Validation of the whole: {some_of(self.val.files)}"] if self.val else [])


def open_mixture(
    train: Sequence[str],
    weights: Sequence[float],
    val: Sequence[str],
    options: TextOptions,
    workspace: Path,
    *,
    as_kept: bool = False,
) -> Mixture:
    """Open each input, preparing text into a folder of its own in `workspace` unless it is there already.

    With `as_kept`, such a folder is taken as it is, without a look at the text.
    """
    if len(weights) != len(train) or not sum(weights):
        raise InputError(
            f"--weights needs one number for each of the {len(train)} inputs, and not only zeros; it has "
            f"{len(weights)}. A folder or a pattern in quotes is one input."
        )
    folders = [workspace / f"source-{number}" for number in range(1, len(train) + 1)]
    kept = {folder for folder in folders if as_kept and is_prepared(folder)}
    if as_kept and is_prepared(workspace / "val"):
        val = [str(workspace / "val" / "train.bin")]
    val_text = (
        find_held_out(val, ReadOptions.from_settings(options), (VAL, TEST)) if val and not holds_tokens(val) else []
    )

    def find(name: str, read_options: ReadOptions) -> Data:
        return find_data([name], (), read_options, own_val=options.val_fraction != 0, besides=val_text)

    inputs = list(zip(train, folders, strict=True))
    if given := [name for name, folder in inputs if folder not in kept and holds_tokens([name])]:
        tokenizer = tokenizer_of(given, options)
    elif is_prepared(folders[0]):
        tokenizer = PreparedCorpus(folders[0]).tokenizer
    else:
        read_options = ReadOptions.from_settings(options)
        found = [find(name, read_options) for name in train]
        files = Data([file for data in found for file in data.train], [file for data in found for file in data.val])
        files.val += val_text
        tokenizer = make_tokenizer(files, options)

    def open_source(name: str, folder: Path) -> Corpus:
        if folder in kept:  # The flags have done their work on it.
            return Corpus.of(PreparedCorpus(folder))
        if name in given:
            return open_tokens([name], tokenizer, options, folder, besides=val)
        return Corpus.of(prepare_found(partial(find, name), options, folder, tokenizer))

    corpora = [open_source(name, folder) for name, folder in inputs]
    if not as_kept and not RunFolder(workspace.parent).has_work():  # A run that has begun keeps its data.
        _refuse_shared_files(corpora)
    held = open_held_out(val, tokenizer, options, workspace / "val", (VAL, TEST))[0] if val else None
    return Mixture(dict(zip(_names(train), corpora, strict=True)), [weight / sum(weights) for weight in weights], held)


def _refuse_shared_files(corpora: Sequence[Corpus]) -> None:
    """Each source holds out its own part of its files, which another source with the same file would train on."""
    for corpus, other in permutations(corpora, 2):
        held = set(map(realpath, corpus.val.files if corpus.val else ()))
        shared = sorted(held.intersection(map(realpath, other.train.files)))
        if shared and corpus.fingerprints != other.fingerprints:
            raise InputError(
                f"Two inputs of the mixture share {some_of(shared)}, so one would train on what the other holds out "
                "for validation. Give each file in one input only, or give --val-file with --val-fraction 0."
            )


class MixedWindows:
    """Training windows from several files. Which one stands at a position depends on the seed and nothing else.

    Sources take turns so evenly that any stretch of positions follows the shares to within a few windows. Each goes
    through its own shuffled epochs, so none repeats a window before it has given them all.
    """

    def __init__(self, sources: Sequence[TokenWindows], shares: Sequence[float]) -> None:
        self.sources = sources
        self.shares = shares
        self._order = lru_cache(maxsize=2 * len(sources))(Shuffle)

    def __len__(self) -> int:
        return sum(len(source) for source, share in zip(self.sources, self.shares, strict=True) if share)

    def describe(self, names: Sequence[str], examples: int) -> list[str]:
        """A line for each source, on how often a run that draws so many windows repeats it."""
        lines = []
        for name, source, share in zip(names, self.sources, self.shares, strict=True):
            epochs = examples * share / len(source)
            repeats = f"each is seen {epochs:,.1f} times" if epochs >= 1 else f"{epochs:.1%} of them are seen, once"
            lines.append(f"[{name}] {share:.1%} of the mixture, from {len(source.file):,} tokens: {repeats}.")
        return lines

    def parts(self, batch: BatchIndices) -> Iterator[tuple[TokenWindows, BatchIndices, Integers]]:
        """The batch as batches from single sources, each with the rows of the batch that it fills."""
        rows = np.arange(len(batch.positions))
        places = batch.positions  # Counted among the positions that no earlier source has taken.
        for number, source in enumerate(self.sources):
            if not self.shares[number]:
                continue
            share = self.shares[number] / sum(self.shares[number:])
            phase = int(scramble(np.array([number]), batch.seed)[0]) % 1024 / 1024
            before, after = (np.floor((places + step) * share + phase).astype(np.int64) for step in (0, 1))
            taken = after > before
            epochs, within = np.divmod(before, len(source))
            for epoch in np.unique(epochs[taken]).tolist():
                chosen = taken & (epochs == epoch)
                indices = self._order(len(source), batch.seed, number, epoch)[within[chosen]]
                yield source, replace(batch, indices=indices, positions=before[chosen], epoch=epoch), rows[chosen]
            rows = rows[~taken]
            places = (places - before)[~taken]

    def fetch(self, batch_indices: BatchIndices) -> dict[str, Tensor]:
        parts = list(self.parts(batch_indices))
        batches = [source.fetch(part) for source, part, _ in parts]
        order = torch.from_numpy(np.argsort(np.concatenate([rows for *_, rows in parts])))
        return {key: torch.cat([batch[key] for batch in batches])[order] for key in batches[0]}


def _names(inputs: Sequence[str]) -> list[str]:
    """Each input's file or folder without extension. Namesakes get their folder's name, or failing that a number."""
    paths = list(map(_without_extension, inputs))
    plain = [path.name for path in paths]
    names = [f"{path.parent.name}-{path.name}" if plain.count(path.name) > 1 else path.name for path in paths]
    return [f"{plain[place]}-{place + 1}" if names.count(name) > 1 else name for place, name in enumerate(names)]


def _without_extension(name: str) -> Path:
    path = Path(os.path.normpath(Path(name).expanduser().absolute()))
    while not path.exists() and re.search(r"[*?]", str(path)):  # A pattern goes by its folder.
        path = path.parent
    return path if path.is_dir() else path.with_name(_EXTENSION.sub("", path.name) or path.name)


def _digest(fingerprints: Sequence[str]) -> str:
    return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:16]
