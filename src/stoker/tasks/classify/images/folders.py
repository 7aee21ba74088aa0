"""Tell from the folders that images lie in which class and which split each belongs to."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from stoker.data.readers import TEST, TRAIN, VAL, LoadReport, Source, some_of, split_named
from stoker.runtime.errors import InputError
from stoker.tasks.classify.labels import LabelledFile, class_name, spelling_key

HOW_TO_LABEL = (
    "Put each image in a folder named after its class, such as train/cat/1.jpg, or add a table of labels, "
    "such as a CSV with the header path,label."
)
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
}
HELD_OUT_WORDS = ("test", "testing", "val", "validation")  # Not "valid", whose other class is "invalid".

_NEARLY_ALL = 0.8
_FIRST_WORD = re.compile(r"[a-z]*")

Folders = Sequence[str]
"""The folders on the way to one image."""
Place = tuple[str, str] | None
"""An image's class and split, if it has both."""


@dataclass(frozen=True)
class _Top:
    """A folder at the top of the data, which is a class or a split."""

    name: str
    split: str | None
    """The split that its name mentions."""
    images: int
    subfolders: frozenset[str]
    """Their spelling keys, below any folder that only wraps them, as in train/train/CLASS."""
    depth: int
    """The place of those subfolders in a path."""


def label_by_folders(
    images: Sequence[Source], root: Path, report: LoadReport, level: int | None = None
) -> list[LabelledFile]:
    """`level` says which folders name the classes, from 1 for the outermost that differ."""
    paths = [file.name.split("/")[:-1] for file in images]
    wrappers = wrapping_folders(paths)
    paths = [folders[len(wrappers) :] for folders in paths]
    if level:
        places = [_at_level(folders, level) for folders in paths]
    elif wrappers and SPLIT_WORDS.get(wrappers[-1].lower()) == TEST:
        places = [(folders[0], TEST) if folders else None for folders in paths]
    else:
        places = _places(paths, images, root)
    if not any(places):
        found = some_of([file.name for file in images])
        tops = sorted({folders[0] for folders in paths if folders})
        otherwise = f" If {some_of(tops)} are the classes, add --label-field 1." if len(tops) > 1 and not level else ""
        raise InputError(f"The images in {root} are not in class folders ({found}). {HOW_TO_LABEL}{otherwise}")
    labelled = []
    for file, place in zip(images, places, strict=True):
        if place:
            labelled.append(LabelledFile(file, (class_name(place[0]),), place[1]))
        else:
            report.leave_out("images that are in no class folder of a split", file.name)
    return labelled


def wrapping_folders(paths: Sequence[Folders], classes: Collection[str] = ()) -> list[str]:
    """The folders that enclose all others, as the top folder of an archive does. None of `classes` is one."""
    wrappers: list[str] = []
    while True:
        depth = len(wrappers)
        names = {folders[depth] for folders in paths if len(folders) > depth}
        is_innermost = not any(len(folders) > depth + 1 for folders in paths)
        if len(names) != 1 or is_innermost or _key(min(names)) in classes:
            return wrappers
        wrappers += names


def _places(paths: Sequence[Folders], images: Sequence[Source], root: Path) -> list[Place]:
    tops = _tops(paths)
    splits = _split_folders(tops, root) if not _classes_hold_splits(tops) else {}
    _refuse_whole_sets([top for top in tops if top.name not in splits], paths, root)
    if _classes_hold_splits(tops):
        return [(folders[0], split_named(folders[1]) or TRAIN) if len(folders) > 1 else None for folders in paths]
    depths = {top.name: top.depth for top in tops}
    own_splits = _splits_in_file_names(images) if not splits else None
    places: list[Place] = []
    for number, folders in enumerate(paths):
        top = folders[0] if folders else ""
        if top and top not in splits:
            places.append((top, own_splits[number] if own_splits else TRAIN))
        elif (split := splits.get(top)) and len(folders) > depths[top]:
            places.append((folders[depths[top]], split))
        else:
            places.append(None)
    return places


def _tops(paths: Sequence[Folders]) -> list[_Top]:
    below = defaultdict(list)
    for folders in paths:
        if folders:
            below[folders[0]].append(folders[1:])
    # A split may hold a single class, whose folder is no wrapper.
    tops: list[_Top] = []
    classes: set[str] = set()
    for name in sorted(below, key=lambda name: (split_named(name) != TRAIN, name)):
        skipped = len(wrapping_folders(below[name], classes))
        subfolders = frozenset(_key(folders[skipped]) for folders in below[name] if len(folders) > skipped)
        tops.append(_Top(name, split_named(name), len(below[name]), subfolders, skipped + 1))
        if tops[-1].split == TRAIN:
            classes |= subfolders
    return tops


def _refuse_whole_sets(classes: Sequence[_Top], paths: Sequence[Folders], root: Path) -> None:
    """A folder that holds a data set of its own is hardly a class, as with dataset/ beside a repository's docs/."""
    trained = defaultdict(set)
    for folders in paths:
        for outer, inner in pairwise(folders[1:]):
            if split_named(outer) == TRAIN:
                trained[folders[0]].add(inner)
    total = sum(top.images for top in classes)
    for top in classes:
        is_nearly_all = len(top.subfolders) > 1 and top.images >= _NEARLY_ALL * total
        if len(classes) > 1 and (is_nearly_all or len(trained[top.name]) > 1):
            others = some_of([other.name for other in classes if other is not top])
            raise InputError(
                f"{root / top.name} is either a data set of its own or a class beside {others}. "
                f"Add --include {top.name} to read it alone, or --label-field 1 to make it a class."
            )


def _classes_hold_splits(tops: Sequence[_Top]) -> bool:
    """As in cats/train beside cats/test."""
    inner = {split_named(name) for top in tops for name in top.subfolders}
    are_classes = all(top.subfolders and top.depth == 1 for top in tops) and not all(top.split for top in tops)
    return are_classes and TRAIN in inner and None not in inner and len(inner) > 1


def _split_folders(tops: Sequence[_Top], root: Path) -> dict[str, str | None]:
    """The top folders that are no classes, each with its split, or None if it is to be left out."""
    if training := [top for top in tops if _is_training_split(top, tops)]:
        return _beside_training(training, tops)
    named = [top for top in tops if top.split]
    others = [top for top in tops if not top.split]
    held_out = [top for top in named if top.split != TRAIN and top.subfolders]
    held_classes = frozenset[str]().union(*(top.subfolders for top in held_out))
    if held_out and held_classes <= {_key(top.name) for top in tops if top not in held_out}:
        return {top.name: top.split for top in held_out}
    same = _sharing_classes(others, held_classes)
    if held_out and len(same) == 1:
        return _beside_training(same, tops)
    if len(same) > 1 and (held_out or 2 * sum(top.images for top in same) > sum(top.images for top in tops)):
        raise _unnamed_splits(same, root)
    plain_words = {SPLIT_WORDS.get(top.name.lower()) for top in named} - {None}
    if len(plain_words) > 1 or (len({top.split for top in named}) > 1 and len(named) >= len(others)):
        return {top.name: top.split for top in tops}
    for top in named:
        if top.name.lower() in HELD_OUT_WORDS and others:
            raise InputError(
                f"In {root}, {top.name}/ is either a class beside {some_of([top.name for top in others])} or "
                f"images without labels. Add --label-field 1 to make it a class, or --exclude {top.name}."
            )
    return {}


def _is_training_split(top: _Top, tops: Sequence[_Top]) -> bool:
    """Beside car/ and plane/, train/ is a class, unless it holds class folders itself."""
    if top.split != TRAIN or len(top.subfolders) < 2:
        return False
    has_counterpart = any(other.split in (VAL, TEST) and other.subfolders & top.subfolders for other in tops)
    is_most = 2 * top.images >= sum(other.images for other in tops)
    return has_counterpart or is_most or top.name.lower() in SPLIT_WORDS


def _beside_training(training: Sequence[_Top], tops: Sequence[_Top]) -> dict[str, str | None]:
    classes = frozenset[str]().union(*(top.subfolders for top in training))
    splits: dict[str, str | None] = dict.fromkeys(top.name for top in tops)
    for top in tops:
        if top in training:
            splits[top.name] = TRAIN
        elif top.split == VAL or (top.split and top.subfolders & classes):  # Not test/unknown/, which has no labels.
            splits[top.name] = top.split
    if not any(splits[top.name] in (VAL, TEST) and top.subfolders for top in tops):
        unnamed = [top for top in tops if not splits[top.name] and top.subfolders and top.subfolders <= classes]
        splits |= {top.name: TEST for top in unnamed}
    return splits


def _sharing_classes(tops: Sequence[_Top], classes: frozenset[str]) -> list[_Top]:
    """Those that hold these class folders, or without any given, the same ones as the fullest."""
    if classes:
        return [top for top in tops if len(top.subfolders) > 1 and classes <= top.subfolders]
    fullest = max((top.subfolders for top in tops), key=len, default=classes)
    return [top for top in tops if len(top.subfolders) > 1 and top.subfolders <= fullest]


def _unnamed_splits(tops: Sequence[_Top], root: Path) -> InputError:
    outer = some_of([top.name for top in tops])
    inner = some_of(sorted({name for top in tops for name in top.subfolders}))
    return InputError(
        f"In {root}, {outer} hold the same folders ({inner}), as splits do, but no name says which to train on. "
        "Name them train, val and test, or choose one with --include. To pool them, add --label-field 2; "
        f"if {outer} are the classes, --label-field 1."
    )


def _splits_in_file_names(images: Sequence[Source]) -> list[str] | None:
    """As in cats/train_1.jpg beside cats/test_1.jpg, if every file is named so."""
    words = (_FIRST_WORD.match(file.path.name.lower()) for file in images)
    splits = [SPLIT_WORDS.get(word[0], "") if word else "" for word in words]
    counts = Counter(splits)
    return splits if TRAIN in counts and "" not in counts and len(counts) > 1 else None


def _at_level(folders: Folders, level: int) -> Place:
    if len(folders) < level:
        return None
    return folders[level - 1], next(filter(None, map(split_named, folders[: level - 1])), TRAIN)


def _key(name: str) -> str:
    return spelling_key(class_name(name))
