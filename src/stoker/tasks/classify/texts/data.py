"""A run's rows: read from the user's files, split so that no text is on two sides, and kept in the run."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.data.loader import BatchIndices, Integers
from stoker.data.readers import TEST, TRAIN, VAL, LoadReport, ReadOptions, find_data, shown_path, some_of
from stoker.data.rows import RowStore, SplitRows, hold_out, read_test_split, without_shared
from stoker.models.encoder.tokens import Tokens
from stoker.runtime.errors import InputError, did_you_mean
from stoker.runtime.run_folder import DATA, RunFolder
from stoker.tasks.classify import ClassifySettings
from stoker.tasks.classify.labels import LabelledSet, LabelledText, merge_spellings, refuse_joined_labels, spelt_as
from stoker.tasks.classify.texts.table import (
    find_columns,
    is_regression,
    looking_for_texts,
    open_tables,
    read_rows,
    with_numbers,
)

Rows = SplitRows[LabelledText]

_LARGEST_SHARE = 0.2
_HELD_OUT_PER_ROOT = 6  # 100 of 500 rows, 600 of 10,000: each row that is held out is one less to learn from.
_FOLDS = 5
_FOLDS_OF_MANY = 3
_MANY_ROWS = 5000
_FEW_ROWS = 3


@dataclass(frozen=True, kw_only=True)
class TextSet(LabelledSet):
    """Labelled rows with their tokens. As a data set, it gives batches of ids and the labels that are scored."""

    rows: Sequence[LabelledText]
    tokens: Tokens

    def targets(self, indices: Integers) -> NDArray[Any]:
        return self.labels[indices].astype(np.float32 if self.is_regression else np.int64)

    def fetch(self, batch: BatchIndices) -> tuple[Tensor, Tensor]:
        return self.tokens.batch(batch.indices), torch.from_numpy(self.targets(batch.indices))

    def describe(self, index: int) -> dict[str, Any]:
        return {"source": self.names[index], "text": self.rows[index].text}

    @cached_property
    def fingerprint(self) -> str:
        described = ascii([(row.parts, row.labels) for row in self.rows])
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def folds(self) -> Integers:
        """Each row's fold in cross-validation. Each fold has its share of each class, and a text stays in one."""
        count = _FOLDS if len(self) < _MANY_ROWS else _FOLDS_OF_MANY
        keys = list(map(key_of, self.rows))
        in_order = dict.fromkeys(key for _, key in sorted(zip(self.strata().tolist(), keys, strict=True)))
        fold_of = {key: number % count for number, key in enumerate(in_order)}
        return np.array([fold_of[key] for key in keys])


def row_store(folder: Path) -> RowStore[LabelledText]:
    return RowStore(
        folder,
        lambda row: {"texts": row.parts, "labels": row.labels, "place": row.place},
        lambda line: LabelledText(tuple(line["texts"]), tuple(line["labels"]), line["part"], line["place"]),
    )


def read_data(settings: ClassifySettings, read_options: ReadOptions) -> tuple[ClassifySettings, Rows]:
    """The settings with the columns and the kind of label that were found, and the rows in the data's own splits."""
    if settings.val_file and settings.val_fraction == 0:
        raise InputError("--val-file gives validation rows, and --val-fraction 0 asks for none. Leave one out.")
    read_options = looking_for_texts(read_options)
    files = find_data(settings.data_path, settings.val_file, read_options, own_val=settings.val_fraction != 0)
    shown = " or ".join(map(shown_path, settings.data_path))
    if not (tables := open_tables(files.train, read_options)):
        raise InputError(f"{shown} has no rows. Below the header text,label, give some.")
    records = [record for _, own in tables for record in own]
    columns = find_columns(records, read_options, settings.label_field, settings.label_separator)
    read_options = replace(read_options, text_field=columns.text_field, named_columns=[columns.label_field])

    rows = read_rows(tables, columns, TRAIN, read_options)
    if not rows:
        raise InputError(f"No row of {shown} has both a text and a label. Check its columns.")
    if (regression := settings.regression) is None:
        regression = is_regression(rows, columns, read_options)
    rows += read_rows(open_tables(files.val, read_options), columns, VAL, read_options)
    # A test split never stops a run: competitions fill its labels with placeholders.
    lenient = replace(read_options, skip_bad_rows=True)
    test = read_test_split(lambda: read_rows(open_tables(files.test, lenient), columns, TEST, lenient), lenient)

    rows = with_numbers(rows, read_options) if regression else merge_spellings(rows, read_options.report)
    train, val = ([row for row in rows if row.split == split] for split in (TRAIN, VAL))
    _check_labels(train, settings, columns.label_field, regression, read_options.report)
    if regression:
        test = with_numbers(test, lenient)
    else:
        classes, multi_label = classes_of(train), has_several_labels(train)
        val = of_classes(val, classes, multi_label, "the training rows", read_options)
        test = of_classes(test, classes, multi_label, "the training rows", lenient)

    if held := set(map(key_of, [*val, *test])):
        reason = "training rows whose text is in the validation or test data"
        unshared = without_shared(train, lambda row: key_of(row) in held, reason, read_options)
        train = train if not unshared else unshared if regression else _keeping_classes(train, unshared)
    settings = settings.suggest(text_field=columns.text_field, label_field=columns.label_field, regression=regression)
    return settings, SplitRows(train, val, test)


def with_validation(
    rows: Rows, strata: Integers, settings: ClassifySettings, seen: Collection[bytes], report: LoadReport
) -> Rows:
    """Hold out a share of each class, by content, so that runs with different seeds are scored alike.

    Texts that the model has `seen` in an earlier run stay in training.
    """
    total = len(rows.train)
    share = settings.val_fraction or min(_LARGEST_SHARE, _HELD_OUT_PER_ROOT / total**0.5)
    keys = list(map(key_of, rows.train))
    stratum_of = {key: stratum for key, stratum in zip(keys, strata.tolist(), strict=True) if key not in seen}
    sizes = Counter(stratum_of.values())
    ranks = Counter[int]()
    turns = {}
    for key, stratum in sorted(stratum_of.items()):
        turns[key] = ((ranks[stratum] + 0.5) / sizes[stratum], key)
        ranks[stratum] += 1

    new = [(row, turns[key]) for row, key in zip(rows.train, keys, strict=True) if key in turns]
    count = max(round(share * len(new)), 1)
    _, val = hold_out([row for row, _ in new], [turn for _, turn in new], count, at_most=round(1.2 * count))
    held = set(map(key_of, val))
    train = [row for row, key in zip(rows.train, keys, strict=True) if key not in held]
    if not settings.regression:
        held -= set(map(key_of, _keeping_classes(rows.train, train)))
    train, val = (
        [row for row, key in zip(rows.train, keys, strict=True) if (key in held) == side] for side in (False, True)
    )
    if val:
        report.note(f"Validation: {len(val) / total:.0%} of the rows, since the data has no split for it.")
    else:
        report.note("No row can be held out that is new to the model, so there will be no evaluation.")
    return replace(rows, train=train, val=val)


def seen_by(model: str) -> set[bytes]:
    """The texts that an encoder was tuned on, if it is that of a run on texts, and in the runs before that one."""
    seen: set[bytes] = set()
    visited = set()  # A run that was renamed can seem to start from itself.
    while (path := Path(model).expanduser().resolve()).is_dir() and path not in visited:
        visited.add(path)
        run = next((run for run in map(RunFolder, (path, path.parent)) if run.exists()), None)
        if run is None or (config := run.config()).get("inputs") != "texts":
            break
        if not config["freeze_backbone"] and (rows := row_store(run.path / DATA).read()):
            seen.update(map(key_of, rows.train))
        model = config["model"]
    return seen


def key_of(row: LabelledText) -> bytes:
    """The same for texts that differ only in case, spaces and punctuation."""
    parts = sorted(" ".join(re.findall(r"\w+", part.casefold())) or part.strip() for part in row.parts)
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=8).digest()


def classes_of(rows: Sequence[LabelledText]) -> tuple[str, ...]:
    return tuple(sorted({label for row in rows for label in row.labels}))


def has_several_labels(rows: Sequence[LabelledText]) -> bool:
    return any(len(row.labels) != 1 for row in rows)


def of_classes(
    rows: Sequence[LabelledText], classes: Sequence[str], multi_label: bool, owner: str, read_options: ReadOptions
) -> list[LabelledText]:
    """Rows to score, spelt as `classes` are. Those with labels that the model cannot give are bad rows."""
    known = set(classes)
    kept = []
    for row in spelt_as(rows, classes):
        if stranger := next((label for label in row.labels if label not in known), None):
            hint = did_you_mean(stranger, classes)
            problem = f"{stranger!r:.60} is not among the classes of {owner}, {some_of(classes)}.{hint}"
        elif not multi_label and len(row.labels) != 1:
            problem = f"the row has {len(row.labels)} labels, and the model gives exactly one."
        else:
            kept.append(row)
            continue
        read_options.bad_row(InputError(f"{row.place}: {problem}"))
    return kept


def _check_labels(
    train: Sequence[LabelledText], settings: ClassifySettings, column: str, regression: bool, report: LoadReport
) -> None:
    sizes = Counter(label for row in train for label in row.labels)
    if len(sizes) < 2 and not (sizes and has_several_labels(train)):
        found = f"only the label {next(iter(sizes))!r}" if sizes else "no label"
        raise InputError(f"The column {column!r} has {found}. Training needs rows of two labels or more.")
    if len(set(map(key_of, train))) < 2:
        raise InputError("All rows have the same text. Name the column of texts with --text-field.")
    if regression:
        return
    if settings.label_separator is None and not has_several_labels(train):
        refuse_joined_labels(list(sizes))
    if len(sizes) > 0.8 * len(train) and max(sizes.values()) < _FEW_ROWS:
        raise InputError(
            f"{column!r} has {len(sizes):,} different labels in {len(train):,} rows, and a class needs several rows. "
            "Name another column with --label-field. To learn answers in free text, use `stoker finetune`."
        )
    if few := [f"{name} ({size})" for name, size in sorted(sizes.items()) if size < _FEW_ROWS]:
        report.note(f"Classes with too few rows to be learnt well or scored: {some_of(few)}.")


def _keeping_classes(rows: Sequence[LabelledText], kept: Sequence[LabelledText]) -> list[LabelledText]:
    """The rows that are `kept`, and those of the classes that would be left without any."""
    lost = set(classes_of(rows)) - set(classes_of(kept))
    return [*kept, *(row for row in rows if not lost.isdisjoint(row.labels))]
