"""The metrics that have names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.engine.batches import is_integer
from stoker.engine.counting import loss_setting, torch_loss_of
from stoker.engine.totals import ALTERNATIVE, EVIDENCE, Readings
from stoker.runtime.errors import InputError
from stoker.runtime.labels import IGNORED
from stoker.runtime.world import World

_EPSILON = 1e-7

ERRORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mae": lambda guess, truth: (guess - truth).abs(),
    "mse": lambda guess, truth: (guess - truth).square(),
    "mape": lambda guess, truth: 100 * (guess - truth).abs() / truth.abs().clamp(min=_EPSILON),
    "msle": lambda guess, truth: (guess.clamp(min=_EPSILON).log1p() - truth.clamp(min=_EPSILON).log1p()).square(),
}
LONG_NAMES = {
    "accuracy": "acc",
    "mean_absolute_error": "mae",
    "mean_squared_error": "mse",
    "mean_absolute_percentage_error": "mape",
    "mean_squared_logarithmic_error": "msle",
}


def error_sum(name: str, output: Tensor, y: Tensor) -> tuple[Tensor, int]:
    """The summed error of a regression, and the number of elements."""
    if output.numel() != y.numel():
        raise _shape_error(name, output, y)
    return ERRORS[name](output.reshape(y.shape).float(), y.float()).sum(), y.numel()


def note_accuracy(readings: Readings, name: str, output: Tensor, y: Tensor, criterion: Any) -> None:
    """Note how many unmasked labels were predicted, and how many there are."""
    loss = torch_loss_of(criterion)
    if output.shape == y.shape and loss in (F.cross_entropy, F.nll_loss) and not is_integer(y):
        output, y = output.argmax(1), y.argmax(1)
    elif output.numel() != y.numel():
        output = _classes_last(output, y, criterion, name).argmax(-1)
    output, counted = output.reshape(y.shape), y != loss_setting(criterion, "ignore_index", IGNORED)
    count = counted.sum()

    def note(key: str, hits: Tensor) -> None:
        readings.add_sum(key, (hits & counted).sum(), count)

    if is_integer(output):
        note(name, output == y)
    elif loss is F.binary_cross_entropy_with_logits:
        note(name, (output > 0) == (y > 0.5))
    else:
        # Probabilities, unless some output lies outside 0 to 1. One batch cannot tell, so both are tallied.
        note(name, (output > 0.5) == (y > 0.5))
        note(name + ALTERNATIVE, (output > 0) == (y > 0.5))
        note(name + EVIDENCE, (output < 0) | (output > 1))


class Auc:
    """Area under the ROC curve over all scores seen; with several classes or labels, the mean of each one's."""

    def __init__(self, criterion: Any, world: World) -> None:
        self.criterion, self.world = criterion, world
        self.reset()

    def reset(self) -> None:
        self.scores: list[Tensor] = []
        self.positives: list[Tensor] = []

    @property
    def metric_state(self) -> dict[str, list[Tensor]]:
        return {"scores": self.scores, "positives": self.positives}

    def update(self, output: Tensor, y: Tensor) -> None:
        output = output.float()
        if output.numel() == y.numel():
            columns = y.shape[-1] if y.ndim == 2 and not (y == IGNORED).any() else 1
            scores, labels = output.reshape(-1, columns), y.reshape(-1, columns)
            counted, positives = labels[:, 0] != IGNORED, labels > 0.5
        else:
            scores = _classes_last(output, y, self.criterion, "auc").flatten(0, -2).log_softmax(-1)
            labels = y.reshape(-1, 1)
            counted = labels[:, 0] != loss_setting(self.criterion, "ignore_index", IGNORED)
            positives = labels == torch.arange(scores.shape[1], device=y.device)
        self.scores.append(scores[counted])
        self.positives.append(positives[counted])

    def compute(self) -> float:
        pairs = [(scores.cpu(), positives.cpu()) for scores, positives in zip(self.scores, self.positives, strict=True)]
        pairs = [pair for from_rank in self.world.gather(pairs) for pair in from_rank]
        if not pairs:
            return float("nan")
        scores, positives = (torch.cat(parts).T for parts in zip(*pairs, strict=True))
        return torch.stack([_area(*column) for column in zip(scores, positives, strict=True)]).nanmean().item()


def _area(scores: Tensor, positive: Tensor) -> Tensor:
    """The chance that a positive outscores a negative, ties counting half. NaN if either kind is absent."""
    negatives, positives = scores[~positive].sort().values, scores[positive]
    beaten = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return beaten.double().sum() / (2 * len(negatives) * len(positives))


def _classes_last(output: Tensor, y: Tensor, criterion: Any, metric: str) -> Tensor:
    fits_second = output.ndim > 1 and (output.shape[0], *output.shape[2:]) == y.shape
    fits_last = output.shape[:-1].numel() == y.numel()
    # torch's own losses take classes second, which settles it when both would fit.
    is_stock_loss = torch_loss_of(criterion) and type(criterion).__module__.startswith(("torch.", "functools", "built"))
    if fits_second and (is_stock_loss or not fits_last):
        return output.movedim(1, -1)
    if fits_last:
        return output
    raise _shape_error(metric, output, y)


def _shape_error(metric: str, output: Tensor, y: Tensor) -> InputError:
    return InputError(
        f"The metric {metric} cannot match an output of shape {tuple(output.shape)} with labels of shape "
        f'{tuple(y.shape)}. Pass your own as metrics={{"{metric}": function}}.'
    )
