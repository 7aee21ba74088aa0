"""What the model made: text at each evaluation, or a classifier's confusion and worst mistakes."""

from collections import defaultdict
from typing import Any

import numpy as np

from stoker.report.history import RunHistory
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import read_json

CLASSIFICATION_FILE, CLASSIFICATION_FORMAT = "classification.json", 1
MOST_SAMPLED_STEPS, MOST_CLASSES = 40, 24


def samples(record: RunHistory) -> list[tuple[int, list[tuple[str, str]]]]:
    """Steps, newest first, each with its prompts and texts. Of many, an even spread that has the first and the last."""
    by_step = defaultdict(list)
    for event in record.events:
        if event["kind"] == "sample":
            by_step[event["step"]].append((str(event.get("prompt", "")), str(event.get("text", ""))))
    steps = sorted(by_step, reverse=True)
    places = np.linspace(0, len(steps) - 1, min(len(steps), MOST_SAMPLED_STEPS)).round().astype(int)
    return [(steps[place], by_step[steps[place]]) for place in places]


def classification(record: RunHistory) -> dict[str, Any] | None:
    """The last evaluation of a classifier. Of many classes, the matrix keeps those with the lowest recall."""
    path = record.path / CLASSIFICATION_FILE
    if not path.exists():
        return None
    details = read_json(path)
    check_format_version(details.get("format_version"), CLASSIFICATION_FORMAT, path)
    try:
        classes, recall, matrix = details["classes"], details["recall"], details["confusion"]
        by_recall = sorted(range(len(classes)), key=lambda row: (recall[row] is None, recall[row]))
        shown = sorted(by_recall[:MOST_CLASSES])
        rows = [
            {
                "name": classes[row],
                "recall": recall[row],
                "counts": [matrix[row][column] for column in shown] if matrix else [],
                "total": sum(matrix[row]) if matrix else 0,
            }
            for row in shown
        ]
        return {"step": details["step"], "classes": len(classes), "rows": rows, "mistakes": details["mistakes"]}
    except (LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Delete it; the next evaluation writes it anew.") from error
