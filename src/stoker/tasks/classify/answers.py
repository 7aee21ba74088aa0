"""From a classifier's logits to what it answers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def answers_of(
    logits: Tensor, classes: Sequence[str], multi_label: bool, min_probability: float | None = None
) -> list[dict[str, Any]]:
    """A "label" and its "probability" for each row. Of several labels both are lists, the likeliest first."""
    least = min_probability or 0
    if not multi_label:
        best = logits.softmax(1).max(1)
        return [
            {"label": classes[number] if probability >= least else None, "probability": probability}
            for number, probability in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]
    ordered = logits.sort(dim=1, descending=True, stable=True)
    probabilities = ordered.values.sigmoid()
    counts = ((ordered.values > 0) & (probabilities >= least)).sum(1).tolist()
    return [
        {"label": [classes[number] for number in numbers[:count]], "probability": own[:count]}
        for numbers, own, count in zip(ordered.indices.tolist(), probabilities.tolist(), counts, strict=True)
    ]


def in_cells(answer: dict[str, Any], separator: str | None) -> tuple[Any, Any]:
    """The label and the probability for a table. Several are joined, and both are then text."""
    label, probability = answer["label"], answer.get("probability")
    if not isinstance(label, list):
        return label, probability
    separator = separator or ";"
    return separator.join(label), separator.join(f"{each:.4f}" for each in answer["probability"])
