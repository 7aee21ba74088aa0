"""Finds the examples whose label is probably wrong, by what a model says that was not trained on them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.reporting.evaluation import write_csv
from stoker.run.tables import Table, store_tables
from stoker.runtime.files import atomic_file
from stoker.tasks.classify.labels import LabelledSet

SUSPECTS_FILE = "suspect_labels.csv"
_COLUMNS = ("text", "label", "prediction", "label_probability", "place")

_ROWS_IN_REPORT = 20
_MOST_PROBABILITY = 0.1
_LEAST_RIVAL = 0.5
_MOST_DEVIATIONS = 3
_FEWEST_OF_CLASS = 3  # A model that lacks the only other example cannot know the class.


def suspects_in(labelled: LabelledSet, logits: Tensor, separator: str | None) -> list[tuple[float, dict[str, Any]]]:
    """For each: a number that is the lower the likelier the label is wrong, and its row of the file."""
    labels = torch.from_numpy(labelled.labels)
    if labelled.is_regression:
        errors = (logits[:, 0] - labels).abs()
        deviations = errors / (1.48 * errors.median()).clamp(min=1e-12)  # As for a normal distribution.
        chances = torch.special.erfc(deviations / 2**0.5)
        is_suspect = deviations > _MOST_DEVIATIONS
    elif labelled.multi_label:
        is_known = torch.from_numpy(labelled.class_sizes() >= _FEWEST_OF_CLASS)
        chances = logits.where(labels, -logits).sigmoid().where(is_known, 1).amin(1)
        is_suspect = chances < _MOST_PROBABILITY**2  # Each row has many chances to look wrong.
    else:
        probabilities = logits.softmax(1)
        chances = probabilities.gather(1, labels[:, None])[:, 0]
        is_known = torch.from_numpy(labelled.class_sizes() >= _FEWEST_OF_CLASS)[labels]
        is_suspect = is_known & (chances < _MOST_PROBABILITY) & (probabilities.amax(1) > _LEAST_RIVAL)

    def prediction(own: Tensor) -> str:
        if labelled.is_regression:
            return f"{own[0]:.4g}"
        numbers = np.flatnonzero(own > 0) if labelled.multi_label else [int(own.argmax())]
        return (separator or ";").join(labelled.classes[number] for number in numbers)

    found = []
    for index in is_suspect.nonzero()[:, 0].tolist():
        label = (separator or ";").join(labelled.label_names(index))
        chance = chances[index].item()
        cells = (
            labelled.describe(index)["text"],
            label,
            prediction(logits[index]),
            round(chance, 4),
            labelled.names[index],
        )
        found.append((chance, dict(zip(_COLUMNS, cells, strict=True))))
    return found


def store_suspects(run: Path, suspects: list[tuple[float, dict[str, Any]]]) -> None:
    """As a table for a spreadsheet, and its first rows for the report."""
    rows = [row for _, row in sorted(suspects, key=lambda suspect: suspect[0])]
    with (
        atomic_file(run / SUSPECTS_FILE) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        write_csv(rows, file)
        if not rows:
            print(",".join(_COLUMNS), file=file)
    note = f"{len(rows):,} in {SUSPECTS_FILE}, each judged by a head that had not seen it"
    store_tables(run, [Table("Labels that are probably wrong", rows[:_ROWS_IN_REPORT], note)])
