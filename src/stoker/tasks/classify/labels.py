"""The labels of a set of examples, whatever those are, and which spellings name the same class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.data.loader import Integers, scramble
from stoker.data.readers import TRAIN, LoadReport, Source, join_texts, some_of
from stoker.runtime.errors import InputError

_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0{1,2}")
_PERHAPS_MISSING = frozenset({"NA", "None", "?", "-"})
_SHORTEST_WORD = 3  # Case is all that tells the letter A from a, or the genotype AA from Aa.


@dataclass(frozen=True)
class LabelledFile:
    """A file with its classes, and the split that the data puts it in."""

    file: Source
    labels: tuple[str, ...]
    split: str


@dataclass(frozen=True)
class LabelledText:
    """A row of a table: the text of each of its text columns, and its classes or its number."""

    parts: tuple[str, ...]
    labels: tuple[str, ...]
    split: str
    place: str

    @property
    def text(self) -> str:
        return join_texts(self.parts)


Item = TypeVar("Item", LabelledFile, LabelledText)


@dataclass(frozen=True, kw_only=True)
class LabelledSet:
    """Examples with their class numbers."""

    names: list[str]
    """Where each example comes from."""
    labels: NDArray[Any]
    """The class of each example, for several labels a row with a yes or no for each class, or its number."""
    classes: tuple[str, ...]

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    @property
    def is_regression(self) -> bool:
        return self.labels.dtype.kind == "f"

    def __len__(self) -> int:
        return len(self.labels)

    def class_sizes(self) -> Integers:
        return self.labels.sum(0) if self.multi_label else np.bincount(self.labels, minlength=len(self.classes))

    def label_numbers(self, index: int) -> list[int]:
        return np.flatnonzero(self.labels[index]).tolist() if self.multi_label else [int(self.labels[index])]

    def label_names(self, index: int) -> list[str]:
        if self.is_regression:
            return [f"{self.labels[index]:g}"]
        return [self.classes[number] for number in self.label_numbers(index)]

    def named(self, numbers: Sequence[int]) -> str | list[str]:
        """The name of one class, or for several labels a list."""
        names = [self.classes[number] for number in numbers]
        return names if self.multi_label else names[0]

    def describe(self, index: int) -> dict[str, Any]:
        """What tells a person which example this is."""
        return {"source": self.names[index]}

    def strata(self) -> Integers:
        """What a split should share out evenly: the class, the rarest of several, or the tenth that a number is in."""
        if self.is_regression:
            return np.searchsorted(np.quantile(self.labels, np.arange(1, 10) / 10), self.labels)
        if self.multi_label:
            return np.where(self.labels, self.class_sizes(), len(self) + 1).argmin(1)
        return self.labels

    def smoothed(self, indices: Integers, smoothing: float, shares: NDArray[np.float64] | None) -> NDArray[np.float32]:
        """A probability for each class. The smoothing is spread by the classes' `shares`, or else evenly."""
        if self.is_regression:
            return self.labels[indices].astype(np.float32)
        if self.multi_label:
            spread = smoothing * (0.5 if shares is None else shares)
            return (self.labels[indices] * (1 - smoothing) + spread).astype(np.float32)
        spread = smoothing / len(self.classes) if shares is None else smoothing * shares
        targets = np.full((len(indices), len(self.classes)), spread, np.float32)
        targets[np.arange(len(indices)), self.labels[indices]] += 1 - smoothing
        return targets

    def with_random_labels(self, share: float, seed: int) -> Self:
        """Draw the labels of exactly this share of the examples from all classes, their own included.

        Several labels are replaced together, by those of another example.
        """
        places = np.arange(len(self))
        chosen = np.argsort(scramble(places, seed, 0, 0), kind="stable")[: round(share * len(self))]
        labels = self.labels.copy()
        draws = scramble(chosen, seed, 0, 1)
        is_whole_row = self.multi_label or self.is_regression
        labels[chosen] = self.labels[draws % len(self)] if is_whole_row else draws % len(self.classes)
        return replace(self, labels=labels)


def label_array(labels: Sequence[Sequence[Hashable]], classes: Sequence[Hashable], multi_label: bool) -> NDArray[Any]:
    """`LabelledSet.labels`, from those of `classes` that each example has."""
    numbers = {name: number for number, name in enumerate(classes)}
    if not multi_label:
        return np.array([numbers[name] for (name,) in labels], np.int64)
    array = np.zeros((len(labels), len(classes)), bool)
    for row, own in zip(array, labels, strict=True):
        row[[numbers[name] for name in own]] = True
    return array


def class_name(name: str) -> str:
    """A label or a folder's name, in the one spelling that its class goes by."""
    # macOS stores accents apart from their letters, and a Linux name may hold bytes that are no text at all.
    return unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()


def spelling_key(label: str) -> str:
    """The same for labels that differ only as people and spreadsheets make them: Cat and cat, 0 and 0.0."""
    label = " ".join(label.split())
    if number := _WHOLE_NUMBER.fullmatch(label):
        return number[1]
    return label.casefold() if len(label) >= _SHORTEST_WORD else label


def merge_spellings(items: Sequence[Item], report: LoadReport) -> list[Item]:
    """Give each class its commonest spelling, and name the labels that may be slips but are kept."""
    counts = Counter(label for item in items for label in item.labels)
    trained = {label for item in items if item.split == TRAIN for label in item.labels}
    names: dict[str, str] = {}
    for spellings in _groups(counts, spelling_key):
        best = min(spellings, key=lambda label: (label not in trained, len(label), -counts[label], label))
        names |= dict.fromkeys(spellings, best)
        if len(spellings) > 1:
            report.note(f"The labels {' and '.join(map(repr, spellings))} are taken as one class, {best!r}.")
    classes = set(names.values())
    alike = [" and ".join(map(repr, group)) for group in _groups(classes, _loose_key) if len(group) > 1]
    if alike:
        report.note(f"Kept as separate classes, though spelt much alike: {some_of(alike)}.")
    for name in sorted(classes & _PERHAPS_MISSING):
        report.note(f"{name!r} is taken as a class. If it stands for a missing label, remove those rows.")
    return _renamed(items, names)


def spelt_as(items: Sequence[Item], classes: Sequence[str]) -> list[Item]:
    """The items, with each label spelt as the one of `classes` that it stands for."""
    known = {spelling_key(name): name for name in classes}
    strangers = {label for item in items for label in item.labels} - set(classes)
    return _renamed(items, {label: known.get(spelling_key(label), label) for label in strangers})


def _renamed(items: Sequence[Item], names: Mapping[str, str]) -> list[Item]:
    """The items, with the labels that are in `names` replaced."""
    return [replace(item, labels=tuple(sorted({names.get(label, label) for label in item.labels}))) for item in items]


def refuse_joined_labels(classes: Sequence[str]) -> None:
    """Stop where a table's cells seem to hold several labels, which would be learnt as one class."""
    for separator in ";|, ":
        parts = {name: {part.strip() for part in name.split(separator)} for name in classes}
        counts = Counter(part for own in parts.values() for part in own)
        for name, own in parts.items():
            # Commas and spaces are also in plain names, so there every part must be a class by itself.
            is_list = any(counts[part] > 1 for part in own) if separator in ";|" else own <= parts.keys()
            if len(own) > 1 and is_list:
                raise InputError(
                    f"The label {name!r} could be one class or several. Add --label-separator {separator!r} to learn "
                    "several labels for each example, or --label-separator '' to keep it whole."
                )


def _loose_key(label: str) -> str:
    return re.sub(r"(?<=.)[\s_-]|^0+(?=\d)", "", label.casefold())


def _groups(labels: Iterable[str], key: Callable[[str], str]) -> list[list[str]]:
    groups = defaultdict(list)
    for label in sorted(labels):
        groups[key(label)].append(label)
    return list(groups.values())
