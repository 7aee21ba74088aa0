"""The spelling of labels: which ones name the same class, and which name none."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from stoker.data.readers import TRAIN, LoadReport
from stoker.tasks.classify.images.files import LabelledFile, some_of

_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0{1,2}")
_MISSING = re.compile(r"#(N/A|NV|NULL!|REF!|VALUE!|NAME\?|DIV/0!|NUM!)|[Nn]/[Aa]|nan|NaN|<NA>|null|NULL")
_PERHAPS_MISSING = frozenset({"NA", "None", "?", "-"})
_SHORTEST_WORD = 3  # Case is all that tells the letter A from a, or the genotype AA from Aa.


def class_name(name: str) -> str:
    """A label or a folder's name, in the one spelling that its class goes by."""
    # macOS stores accents apart from their letters, and a Linux name may hold bytes that are no text at all.
    return unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()


def is_missing(label: str) -> bool:
    """Whether this is what a spreadsheet, pandas or a database writes for a value that it lacks."""
    return bool(_MISSING.fullmatch(label))


def spelling_key(label: str) -> str:
    """The same for labels that differ only as people and spreadsheets make them: Cat and cat, 0 and 0.0."""
    label = " ".join(label.split())
    if number := _WHOLE_NUMBER.fullmatch(label):
        return number[1]
    return label.casefold() if len(label) >= _SHORTEST_WORD else label


def merge_spellings(files: Sequence[LabelledFile], report: LoadReport) -> list[LabelledFile]:
    """Give each class its commonest spelling, and name the labels that may be slips but are kept."""
    counts = Counter(label for item in files for label in item.labels)
    trained = {label for item in files if item.split == TRAIN for label in item.labels}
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
    return renamed(files, names)


def spelt_as(files: Sequence[LabelledFile], classes: Sequence[str]) -> list[LabelledFile]:
    """The files, with each label spelt as the one of `classes` that it stands for."""
    known = {spelling_key(name): name for name in classes}
    strangers = {label for item in files for label in item.labels} - set(classes)
    return renamed(files, {label: known.get(spelling_key(label), label) for label in strangers})


def renamed(files: Sequence[LabelledFile], names: Mapping[str, str]) -> list[LabelledFile]:
    """The files, with the labels that are in `names` replaced."""
    return [replace(item, labels=tuple(sorted({names.get(label, label) for label in item.labels}))) for item in files]


def likely_separator(classes: Iterable[str]) -> tuple[str, str] | None:
    """A character that seems to join several labels in one of the classes, and that class."""
    known = set(classes)
    for separator in ";|, ":
        for name in sorted(known):
            parts = [part.strip() for part in name.split(separator)]
            if len(parts) > 1 and (separator in ";|" or known.issuperset(parts)):
                return separator, name
    return None


def _loose_key(label: str) -> str:
    return re.sub(r"(?<=.)[\s_-]|^0+(?=\d)", "", label.casefold())


def _groups(labels: Iterable[str], key: Callable[[str], str]) -> list[list[str]]:
    groups = defaultdict(list)
    for label in sorted(labels):
        groups[key(label)].append(label)
    return list(groups.values())
