"""A classifier's evaluation as the page shows it: a row for each class, and the most confident mistakes."""

import base64
import io
from typing import Any

from stoker.reporting.history import CLASSIFICATION_FILE, RunHistory
from stoker.runtime.errors import InputError

MOST_CLASSES = 24
_SCORES = {"recall": "recall", "precision": "precision", "f1": "F1"}
_LARGEST_ICON = 64


def read_classes(history: RunHistory) -> dict[str, Any] | None:
    """Of many classes, those with the lowest recall are kept."""
    if (details := history.classification) is None:
        return None
    try:
        return _laid_out(details)
    except (LookupError, TypeError, ValueError, OSError) as error:
        raise InputError(
            f"{history.path / CLASSIFICATION_FILE} is damaged ({error!r}). Delete it to draw the rest."
        ) from error


def _laid_out(details: dict[str, Any]) -> dict[str, Any]:
    classes = details["classes"]
    recall = details["recall"]
    matrix = details["confusion"]
    sizes = details.get("support") or [sum(row) for row in matrix or ()]
    scores = {title: details[name] for name, title in _SCORES.items() if details.get(name)}
    by_recall = sorted(range(len(classes)), key=lambda row: (recall[row] is None, recall[row]))
    shown = sorted(by_recall[:MOST_CLASSES])
    rows = [
        {
            "name": classes[row],
            "size": sizes[row] if sizes else None,
            "scores": [values[row] for values in scores.values()],
            "counts": [matrix[row][column] for column in shown] if matrix else [],
        }
        for row in shown
    ]
    return {
        "step": details["step"],
        "classes": len(classes),
        "has_matrix": bool(matrix),
        "scores": list(scores),
        "rows": rows,
        "mistakes": [_mistake(mistake) for mistake in details["mistakes"]],
    }


def _mistake(mistake: dict[str, Any]) -> dict[str, Any]:
    from PIL import Image

    with Image.open(io.BytesIO(base64.b64decode(mistake["thumbnail"])), formats=["PNG", "JPEG"]) as picture:
        kind = picture.get_format_mimetype()
        is_tiny = max(picture.size) < _LARGEST_ICON
    names = {key: mistake[key] for key in ("label", "predicted")}
    return {
        **{key: name if isinstance(name, str) else ", ".join(name) or "nothing" for key, name in names.items()},
        "probability": mistake.get("probability"),
        "source": mistake["source"],
        "picture": f"data:{kind};base64,{mistake['thumbnail']}",
        "is_tiny": is_tiny,
    }
