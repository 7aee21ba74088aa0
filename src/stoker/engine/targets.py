"""Which output belongs to which label, and which labels are targets. Metrics see the two through this."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.engine.batches import is_integer
from stoker.runtime.errors import InputError
from stoker.runtime.labels import IGNORED

Mask = Callable[[Any], Tensor]


class Aligned(NamedTuple):
    scores: Tensor
    """One for each label, or with a last dimension of classes."""
    labels: Tensor
    counted: Tensor
    """Whether each label is a target."""
    are_logits: bool = False
    """Whether single scores are known to be logits."""

    @classmethod
    def plain(cls, scores: Tensor, labels: Tensor) -> "Aligned":
        return cls(scores, labels, torch.ones_like(labels, dtype=torch.bool))

    @property
    def has_classes(self) -> bool:
        return self.scores.ndim > self.labels.ndim


@dataclass(frozen=True)
class Alignment:
    classes_second: bool = False
    """Where the classes are if the shapes allow both: second, as torch's own losses take them, or last."""
    is_shifted: bool = False
    """Whether each position predicts the next label, as in a causal language model."""
    loss: Any = None
    """The function of torch's that scores the output, where that is known."""
    ignored: int = IGNORED
    masks: tuple[Mask, ...] = ()
    """Each gives for a batch the positions that the loss counts."""

    def align(self, scores: Tensor, labels: Tensor, batch: Any) -> Aligned:
        if scores.shape == labels.shape and self.loss in (F.cross_entropy, F.nll_loss) and not is_integer(labels):
            scores = scores.movedim(1, -1)
            labels = labels.argmax(1)  # They are the probabilities of the classes.
        elif scores.numel() == labels.numel():
            scores = scores.reshape(labels.shape)
        else:
            scores = self._classes_last(scores, labels)
        if self.is_shifted:
            scores = scores[:, :-1]
            labels = labels[:, 1:]
        # In a type too narrow for it, the ignored value would wrap round to a real label.
        counted = (labels if labels.is_signed() else labels.long()) != self.ignored
        if scores.ndim > labels.ndim:
            counted &= (labels >= 0) & (labels < scores.shape[-1])
        elif labels.is_floating_point():
            counted &= ~labels.isnan()
        for mask in self.masks:
            if (fitted := self.fit_mask(mask(batch), labels)) is not None:
                counted &= fitted
        return Aligned(scores, labels, counted, self.loss is F.binary_cross_entropy_with_logits)

    def fit_mask(self, mask: Tensor, labels: Tensor) -> Tensor | None:
        """`mask` in the shape of aligned labels, or None if it is over something else."""
        mask = mask.to(labels.device)
        if self.is_shifted and mask.numel() == labels.numel() + len(labels):
            mask = mask.reshape(len(labels), -1)[:, :-1]  # The labels were shifted by padding their end.
        if mask.numel() == labels.numel():
            return mask.reshape(labels.shape)
        for dimensions in range(1, labels.ndim):
            if mask.numel() == labels.shape[:dimensions].numel():
                return mask.reshape(*labels.shape[:dimensions], *[1] * (labels.ndim - dimensions)).expand_as(labels)
        return None

    def measured(self, scores: Tensor, labels: Tensor, picks: Sequence[tuple[Tensor, Tensor]]) -> "Alignment":
        """The alignment whose pairs of prediction and label are most like those that the loss itself formed."""
        if not picks or not is_integer(labels) or scores.numel() == labels.numel():
            return self
        seen = [_pair_counts(*pick) for pick in picks]
        distances = {}
        for is_shifted in (False, True) if labels.ndim == 2 else (False,):
            for classes_second in (self.classes_second, not self.classes_second):
                option = replace(self, classes_second=classes_second, is_shifted=is_shifted)
                with suppress(InputError):
                    aligned = option.align(scores, labels, None)
                    pairs = _pair_counts(aligned.scores.argmax(-1)[aligned.counted], aligned.labels[aligned.counted])
                    distances[option] = min((pairs - other).total() + (other - pairs).total() for other in seen)
        return min(distances, key=distances.__getitem__, default=self)

    def _classes_last(self, scores: Tensor, labels: Tensor) -> Tensor:
        fits_second = scores.ndim > 1 and (scores.shape[0], *scores.shape[2:]) == labels.shape
        fits_last = scores.shape[:-1].numel() == labels.numel()
        if fits_second and (self.classes_second or not fits_last):
            return scores.movedim(1, -1)
        if fits_last:
            return scores.reshape(*labels.shape, -1)
        if scores.ndim == 4 and labels.ndim == 3 and len(scores) == len(labels):
            # Segmentation models give a coarser map than the labels, and enlarge it like this for their loss.
            return F.interpolate(scores, labels.shape[1:], mode="bilinear").movedim(1, -1)
        raise InputError(
            f"The metrics cannot match an output of shape {tuple(scores.shape)} with labels of shape "
            f"{tuple(labels.shape)}. Pass your own as metrics={{name: function}}."
        )


def scores_in(output: Any) -> Tensor | None:
    """The tensor in a model's output that metrics are about."""
    if not isinstance(output, Tensor):
        output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    scores = output[0] if isinstance(output, tuple | list) else output
    return scores if isinstance(scores, Tensor) else None


def _pair_counts(predicted: Tensor, labels: Tensor) -> Counter[int]:
    codes, counts = torch.unique(predicted.cpu() * 2**32 + labels.cpu(), return_counts=True)
    return Counter(dict(zip(codes.tolist(), counts.tolist(), strict=True)))
