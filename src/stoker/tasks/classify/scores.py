"""A classifier's loss and scores, whatever its inputs are: means, figures by class, and the most confident mistakes."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from stoker.data.loader import BatchDataset, SeekableLoader
from stoker.model_kind import Evaluation
from stoker.models.vision.classifier import class_scores
from stoker.reporting.inspection import printable
from stoker.reporting.intervals import INTERVALS, mean_scores, share_interval
from stoker.run.tables import Table
from stoker.tasks.classify.labels import LabelledSet
from stoker.trainer import Trainer

_MISTAKES_KEPT = 24
_MISTAKES_SHOWN = 10
_CONFUSIONS_KEPT = 10
_CONFUSIONS_SHOWN = 3
_WIDEST_MATRIX = 20
_LARGEST_MATRIX = 1000  # Classes. The matrix grows with their square.
_RESAMPLES = 200
_WANTED_ACCURACIES = (95, 99)
_LESSER_ACCURACIES = (90, 80, 70)
_MARGIN = 1.28  # In standard errors: nine times in ten, new rows do as well.


@dataclass(frozen=True)
class ClassLoss:
    """Cross-entropy over the classes, or with `multi_label` the mean of that of each class's yes or no."""

    multi_label: bool = False
    offsets: Tensor | None = None
    """Added to the logits in training only, so that the model need not learn how common each class is."""

    @classmethod
    def for_training(cls, labelled: LabelledSet, *, balance: bool) -> Self:
        if not balance:
            return cls(labelled.multi_label)
        sizes = torch.from_numpy(labelled.class_sizes()).clamp(min=1)
        offsets = (sizes / sizes.max()).log()
        # Halfway for several labels: a rare one that is given on every doubt would seldom be right.
        return cls(labelled.multi_label, offsets / 2 if labelled.multi_label else offsets)

    def __call__(self, output: Any, targets: Tensor) -> Tensor:
        logits = class_scores(output)
        targets = targets.to(logits.device, non_blocking=True)
        if self.offsets is not None and targets.is_floating_point():
            logits = logits + self.offsets.to(logits.device, non_blocking=True)
        if self.multi_label:
            return F.binary_cross_entropy_with_logits(logits, targets.float())
        return F.cross_entropy(logits, targets)


@dataclass(frozen=True)
class NumberLoss:
    """The mean squared error in units of `scale`, so that prices and shares train alike."""

    scale: float = 1.0

    def __call__(self, output: Tensor, targets: Tensor) -> Tensor:
        return ((output[:, 0] - targets.to(output.device, non_blocking=True)) / self.scale).square().mean()


Loss = ClassLoss | NumberLoss


def accuracy(output: Any, targets: Tensor) -> Tensor:
    """In percent."""
    labels = targets.argmax(1) if targets.ndim > 1 else targets
    answers = class_scores(output).argmax(1)
    return 100 * (answers == labels.to(answers.device, non_blocking=True)).mean(dtype=torch.float32)


class Guess(NamedTuple):
    """Ordered from the least confident to the most."""

    probability: float
    example: int
    predicted: tuple[int, ...]
    is_right: bool


@dataclass
class _ClassScores:
    """Sums and counts, so that neither the batch size nor the number of ranks changes the result."""

    loss_sum: float = 0.0
    guesses: list[Guess] = field(default_factory=list)

    @property
    def mistakes(self) -> list[Guess]:
        """The most confident ones."""
        return heapq.nlargest(_MISTAKES_KEPT, (guess for guess in self.guesses if not guess.is_right))

    @property
    def right(self) -> int:
        return sum(guess.is_right for guess in self.guesses)

    def add(self, other: Self) -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value


@dataclass
class Scores(_ClassScores):
    """Those of one class for each example."""

    top_five: int = 0
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)
    """How often each true class was given each predicted one."""

    @classmethod
    def of_batch(cls, indices: Iterable[int], logits: Tensor, labels: Tensor) -> Self:
        log_probabilities = logits.cpu().double().log_softmax(1)
        best = log_probabilities.max(1)
        leading = log_probabilities.topk(min(5, logits.shape[1])).indices
        answers = best.indices.tolist()
        guesses = zip(best.values.exp().tolist(), indices, answers, labels.tolist(), strict=True)
        return cls(
            F.nll_loss(log_probabilities, labels, reduction="sum").item(),
            [Guess(chance, example, (answer,), answer == label) for chance, example, answer, label in guesses],
            int((leading == labels[:, None]).sum()),
            Counter(zip(labels.tolist(), answers, strict=True)),
        )

    def means(self, classes: int) -> dict[str, float]:
        """Loss, and the others in percent. Top-5 is left out where it could only be 100."""
        count = len(self.guesses)
        means = {"loss": self.loss_sum / count, "acc1": 100 * self.right / count}
        if classes > 5:
            means["acc5"] = 100 * self.top_five / count
        return means | self._means_over_classes(self._times)

    def intervals(self, classes: int) -> dict[str, list[float]]:
        """For the means over classes, from how they vary when the examples are drawn again."""
        count = len(self.guesses)
        intervals = {"acc1": share_interval(self.right, count)}
        if classes > 5:
            intervals["acc5"] = share_interval(self.top_five, count)
        draws = list(map(self._means_over_classes, _resampled(self._times)))
        sizes = np.bincount([label for label, _ in sorted(self.pairs)], self._times)
        for name, mean in self._means_over_classes(self._times).items():
            intervals[name] = _percent_interval(mean, [draw[name] for draw in draws], sizes)
        return intervals

    def by_class(self, labelled: LabelledSet) -> dict[str, Any]:
        """The confusion matrix has a row per true class."""
        names = labelled.classes
        numbers = range(len(names))
        is_small = len(numbers) <= _LARGEST_MATRIX
        commonest, baseline = _commonest_class(labelled)
        confused = sorted((-times, *pair) for pair, times in self.pairs.items() if pair[0] != pair[1])
        sizes = labelled.class_sizes().tolist()
        return {
            "confusion": [[self.pairs[row, column] for column in numbers] for row in numbers] if is_small else None,
            "recall": [100 * self.pairs[row, row] / size if size else None for row, size in enumerate(sizes)],
            "commonest": commonest,
            "baseline": baseline,
            "worst_confusions": [
                {"label": names[label], "predicted": names[predicted], "count": -times}
                for times, label, predicted in confused[:_CONFUSIONS_KEPT]
            ],
            "thresholds": self._thresholds(),
        }

    @property
    def _times(self) -> NDArray[np.int64]:
        return np.array([self.pairs[pair] for pair in sorted(self.pairs)])

    def _means_over_classes(self, times: NDArray[np.int64]) -> dict[str, float]:
        """With each pair counted so many `times`. As in scikit-learn, classes that never occur have no part."""
        labels, predicted = np.array(sorted(self.pairs)).T
        classes = max(labels.max(), predicted.max()) + 1
        hits = np.bincount(labels, times * (labels == predicted), classes)
        given, there = (np.bincount(side, times, classes) for side in (predicted, labels))
        return {
            "balanced_acc": float(_percent(hits, there)[there > 0].mean()),
            "f1": float(_percent(2 * hits, given + there)[given + there > 0].mean()),
        }

    def _thresholds(self) -> list[dict[str, Any]]:
        """Where the wanted accuracies are out of reach, the highest that a threshold gains comes after them."""
        found = list(map(self._threshold, _WANTED_ACCURACIES))
        if found[0]["answered"]:
            return found
        lesser = (self._threshold(each) for each in _LESSER_ACCURACIES if each * len(self.guesses) > 100 * self.right)
        return found + [each for each in lesser if each["answered"]][:1]

    def _threshold(self, wanted: int) -> dict[str, Any]:
        """The lowest probability above which answers are right so often, with a margin for the luck of these rows."""
        probabilities = np.array([guess.probability for guess in self.guesses])
        is_right = np.array([guess.is_right for guess in self.guesses])
        levels = np.arange(1000)
        steps = np.minimum((1000 * probabilities).astype(int), levels[-1])
        answered, right = (np.bincount(steps, weights, 1000)[::-1].cumsum()[::-1] for weights in (None, is_right))
        # The lower end of Wilson's interval is at least the wanted share.
        share = wanted / 100
        holds = (answered > 0) & (right >= share * answered + _MARGIN * np.sqrt(share * (1 - share) * answered))
        if not holds.any():
            return {"accuracy": wanted, "min_probability": None, "answered": 0.0}
        level = levels[holds & (answered == answered[holds].max())][-1]
        return {
            "accuracy": wanted,
            "min_probability": float(level / 1000),
            "answered": float(100 * answered[level] / len(steps)),
        }


@dataclass
class MultiLabelScores(_ClassScores):
    """Those of several labels. A class is given where its logit is above 0."""

    tallies: Any = 0
    """For each class: how often it was rightly given, how often it was given, and how often it was there."""

    @classmethod
    def of_batch(cls, indices: Iterable[int], logits: Tensor, labels: Tensor) -> Self:
        logits = logits.cpu().double()
        given = logits > 0
        there = labels.bool()
        confidence = logits.abs().where(given != there, 0).amax(1).sigmoid()
        guesses = zip(confidence.tolist(), indices, given.numpy(), (given == there).all(1).tolist(), strict=True)
        return cls(
            F.binary_cross_entropy_with_logits(logits, labels.double(), reduction="none").mean(1).sum().item(),
            [Guess(chance, at, tuple(np.flatnonzero(row).tolist()), right) for chance, at, row, right in guesses],
            torch.stack([given & there, given, there]).sum(1).numpy(),
        )

    def means(self, classes: int) -> dict[str, float]:
        """In percent. As in scikit-learn, a mean is over all classes, and a ratio of nothing is 0."""
        hits, given, there = self.tallies
        count = len(self.guesses)
        absent = count - there
        sides = _percent(hits, there) + _percent(absent - (given - hits), absent)
        return {
            "loss": self.loss_sum / count,
            "f1": float(_percent(2 * hits, given + there).mean()),
            "f1_micro": float(_percent(2 * hits.sum(), given.sum() + there.sum())),
            "precision": float(_percent(hits, given).mean()),
            "recall": float(_percent(hits, there).mean()),
            "exact_match": 100 * self.right / count,
            "balanced_acc": float((sides / np.count_nonzero([there, absent], axis=0)).mean()),
        }

    def intervals(self, classes: int) -> dict[str, list[float]]:
        """F1's takes each class's right and wrong answers as independent counts."""
        hits, given, there = self.tallies
        draws = _resampled(np.concatenate([hits, given + there - 2 * hits])).reshape(_RESAMPLES, 2, -1)
        right, wrong = 2 * draws[:, 0], draws[:, 1]
        drawn = {
            "f1": _percent(right, right + wrong).mean(1),
            "f1_micro": _percent(right.sum(1), (right + wrong).sum(1)),
        }
        means = self.means(classes)
        sizes = {"f1": there, "f1_micro": there.sum(keepdims=True)}
        intervals = {name: _percent_interval(means[name], values, sizes[name]) for name, values in drawn.items()}
        return intervals | {"exact_match": share_interval(self.right, len(self.guesses))}

    def by_class(self, labelled: LabelledSet) -> dict[str, Any]:
        hits, given, there = self.tallies
        return {
            "confusion": None,
            "recall": [
                share if size else None for share, size in zip(_percent(hits, there).tolist(), there, strict=True)
            ],
            "precision": _percent(hits, given).tolist(),
            "f1": _percent(2 * hits, given + there).tolist(),
        }


@dataclass
class NumberScores:
    """Those of a regression, from the predictions for a whole set in its order."""

    predictions: Tensor
    labels: Tensor
    loss: float

    def means(self, classes: int) -> dict[str, float]:
        both = torch.stack([self.predictions, self.labels]).double()
        return {
            "loss": self.loss,
            "mae": (both[0] - both[1]).abs().mean().item(),
            "pearson": _correlation(*both),
            "spearman": _correlation(*map(_ranks, both)),
        }


AnyScores = Scores | MultiLabelScores | NumberScores


def score_examples(
    trainer: Trainer, examples: BatchDataset, labelled: LabelledSet, batch_size: int
) -> Scores | MultiLabelScores:
    """The scores of the whole set, of which `examples` are the batches. Every rank must call it."""
    kind: Any = MultiLabelScores if labelled.multi_label else Scores
    own = kind()
    for_each_batch(trainer, examples, batch_size, lambda *batch: own.add(kind.of_batch(*batch)))
    scores = kind()
    for part in trainer.world.gather(own):
        scores.add(part)
    return scores


def for_each_batch(
    trainer: Trainer, examples: BatchDataset, batch_size: int, take: Callable[[list[int], Tensor, Tensor], Any]
) -> None:
    """Call `take` with the indices, logits and labels of each of this rank's batches."""
    loader = SeekableLoader(examples, batch_size)
    batches = loader.batch_indices(0, len(examples), trainer.world.rank, trainer.world.size)

    def on_batch(inputs: Tensor, labels: Tensor, output: Any) -> None:
        take(next(batches).indices.tolist(), class_scores(output).cpu(), labels.cpu())

    trainer.evaluate(loader, on_batch=on_batch)


def score_logits(logits: Tensor, labelled: LabelledSet, loss: Loss) -> AnyScores:
    """The scores of a whole set's logits."""
    labels = torch.from_numpy(labelled.labels)
    if labelled.is_regression:
        return NumberScores(logits[:, 0], labels, loss(logits, labels).item())
    return (MultiLabelScores if labelled.multi_label else Scores).of_batch(range(len(labels)), logits, labels)


def evaluation_of(scores: AnyScores, labelled: LabelledSet) -> Evaluation:
    """All that `stoker evaluate` gives, and that a run ends with."""
    means = scores.means(len(labelled.classes)) | {"count": len(labelled)}
    if isinstance(scores, NumberScores):
        return _evaluation_of_numbers(scores, labelled, means)
    details = details_of(scores, labelled)
    text = _as_text(details, labelled)
    tables = [] if labelled.multi_label else _tables(details)
    if labelled.multi_label:  # The means have taken these names.
        details["by_class"] = {name: details.pop(name) for name in ("precision", "recall", "f1")}
    intervals = {INTERVALS: scores.intervals(len(labelled.classes))}
    return Evaluation(means | intervals | details, text, tables, _rows(scores, labelled))


def details_of(scores: Scores | MultiLabelScores, labelled: LabelledSet) -> dict[str, Any]:
    """The classes, the figures of each, and the most confident mistakes."""
    mistakes = [
        {
            **labelled.describe(mistake.example),
            "label": labelled.named(labelled.label_numbers(mistake.example)),
            "predicted": labelled.named(mistake.predicted),
            "probability": round(mistake.probability, 4),
        }
        for mistake in scores.mistakes
    ]
    sizes = labelled.class_sizes().tolist()
    return {"classes": list(labelled.classes), "support": sizes, **scores.by_class(labelled), "mistakes": mistakes}


def baseline_line(labelled: LabelledSet) -> str:
    """What a score has to beat to mean anything."""
    if labelled.is_regression:
        median, error = _median_and_error(labelled)
        return f"Always giving the median, {median:.4g}, has a mean absolute error of {error:.4g}."
    name, scores = _commonest_class(labelled)
    return (
        f"Always giving the commonest class, {name}, scores {scores['acc1']:.1f}% on the {len(labelled):,} examples "
        f"that are scored, and {scores['balanced_acc']:.1f}% balanced."
    )


def advice_lines(details: dict[str, Any], labelled: LabelledSet) -> list[str]:
    """The baseline, the worst confusions, and how much can be left to the model."""
    lines = [] if labelled.multi_label else [baseline_line(labelled)]
    if confusions := details.get("worst_confusions"):
        named = (f"{each['label']} taken for {each['predicted']} ({each['count']:,})" for each in confusions)
        lines.append(f"Worst confusions: {'; '.join(list(named)[:_CONFUSIONS_SHOWN])}.")
    for each in details.get("thresholds", ()):
        if each["min_probability"] is None:
            lines.append(f"At {each['accuracy']}% accuracy: these examples show no threshold that would keep it.")
        else:
            lines.append(
                f"At {each['accuracy']}% accuracy it answers {each['answered']:.0f}% of the examples: "
                f"`stoker predict --min-probability {each['min_probability']:g}`."
            )
    return list(map(printable, lines))


def _evaluation_of_numbers(scores: NumberScores, labelled: LabelledSet, means: dict[str, Any]) -> Evaluation:
    errors = (scores.predictions - scores.labels).abs()
    intervals = mean_scores({"mae": errors.tolist()}).get(INTERVALS, {})
    for name in ("pearson", "spearman") if len(labelled) > 3 else ():  # By Fisher's transformation.
        middle, reach = math.atanh(0.999999 * means[name]), 1.96 / math.sqrt(len(labelled) - 3)
        intervals[name] = [math.tanh(middle - reach), math.tanh(middle + reach)]

    def row(at: int) -> dict[str, Any]:
        numbers = {"label": scores.labels[at], "prediction": scores.predictions[at], "mae": errors[at]}
        return labelled.describe(at) | {name: float(f"{value:.7g}") for name, value in numbers.items()}

    worst = [row(at) for at in errors.argsort(descending=True, stable=True)[:_MISTAKES_KEPT].tolist()]
    return Evaluation(
        means | {INTERVALS: intervals, "baseline": {"mae": _median_and_error(labelled)[1]}},
        baseline_line(labelled) + "\n",
        [Table("Largest errors", worst, "where a good model is far off, check the label")],
        map(row, range(len(labelled))),
    )


def _rows(scores: Scores | MultiLabelScores, labelled: LabelledSet) -> Iterator[dict[str, Any]]:
    for guess in sorted(scores.guesses, key=lambda guess: guess.example):
        label = labelled.named(labelled.label_numbers(guess.example))
        row = labelled.describe(guess.example) | {"label": label, "prediction": labelled.named(guess.predicted)}
        if labelled.multi_label:
            yield row | {"exact_match": 100.0 * guess.is_right}
        else:
            yield row | {"probability": guess.probability, "acc1": 100.0 * guess.is_right}


def _tables(details: dict[str, Any]) -> list[Table]:
    thresholds = [
        {
            "accuracy": f"{each['accuracy']}%",
            "examples answered": f"{each['answered']:.0f}%",
            "--min-probability": "none is safe" if each["min_probability"] is None else each["min_probability"],
        }
        for each in details["thresholds"]
    ]
    return [
        Table("How much it can answer", thresholds, "below the threshold, predict leaves the answer empty"),
        Table("Worst confusions", details["worst_confusions"], "classes that are often mixed up may be one"),
    ]


def _as_text(details: dict[str, Any], labelled: LabelledSet) -> str:
    """The figures of each class, and the most confident mistakes."""
    lines = _label_table(details) if labelled.multi_label else [*_recall_table(details), ""]
    lines += advice_lines(details, labelled)
    if details["mistakes"]:
        lines += ["", "Most confident mistakes:"]
    for mistake in details["mistakes"][:_MISTAKES_SHOWN]:
        label, predicted = (_joined(mistake[key]) for key in ("label", "predicted"))
        text = f" {mistake['text']!r:.80}" if "text" in mistake else ""
        lines.append(f"  {mistake['source']}: {label} taken for {predicted} ({mistake['probability']:.0%}){text}")
    return "\n".join(map(printable, lines)).encode(errors="backslashreplace").decode() + "\n"


def _recall_table(details: dict[str, Any]) -> list[str]:
    """With the confusion matrix, if that fits a screen."""
    classes = details["classes"]
    width = max(map(len, classes))
    columns = range(len(classes) if len(classes) <= _WIDEST_MATRIX else 0)
    cell = len(str(max(map(max, details["confusion"])))) + 2 if columns else 0
    lines = [f"{'':<{width + 4}}recall" + "".join(f"{column:>{cell}}" for column in columns)]
    for number, (name, recall) in enumerate(zip(classes, details["recall"], strict=True)):
        if recall is not None:
            row = "".join(f"{details['confusion'][number][column]:>{cell}}" for column in columns)
            lines.append(f"{number:>3} {name:<{width}}{recall:6.1f}{row}")
    return lines


def _label_table(details: dict[str, Any]) -> list[str]:
    width = max(map(len, details["classes"]))
    lines = [f"{'':<{width}}  precision  recall     f1   count"]
    rows = zip(*(details[key] for key in ("classes", "precision", "recall", "f1", "support")), strict=True)
    for name, precision, recall, f1, size in rows:
        lines.append(f"{name:<{width}}{precision:11.1f}{recall or 0:8.1f}{f1:7.1f}{size:8,}")
    return lines


def _joined(labels: str | list[str]) -> str:
    return labels if isinstance(labels, str) else " + ".join(labels) or "nothing"


def _commonest_class(labelled: LabelledSet) -> tuple[str, dict[str, float]]:
    """Its name, and the scores of always giving it."""
    sizes = labelled.class_sizes()
    scores = {"acc1": 100 * int(sizes.max()) / len(labelled), "balanced_acc": 100 / int(np.count_nonzero(sizes))}
    return labelled.classes[sizes.argmax()], scores


def _percent(part: NDArray[Any], whole: NDArray[Any]) -> NDArray[np.float64]:
    return 100 * part / np.maximum(whole, 1)


def _median_and_error(labelled: LabelledSet) -> tuple[float, float]:
    median = float(np.median(labelled.labels))
    return median, float(np.abs(labelled.labels - median).mean())


def _resampled(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """The bootstrap: what these counts could have been on other examples, a row for each draw."""
    total = int(counts.sum())
    return np.random.default_rng(0).multinomial(total, counts / max(total, 1), _RESAMPLES)


def _percent_interval(mean: float, draws: Any, sizes: NDArray[Any]) -> list[float]:
    """That of a mean over classes of these sizes.

    Resampling finds no spread in a class that is all right, however small. So the interval is at least that of a plain
    share, on as many examples as would make it equally exact.
    """
    sizes = sizes[sizes > 0]
    count = round(len(sizes) ** 2 / (1 / sizes).sum()) if len(sizes) else 1
    low, high = share_interval(round(mean * count / 100), count)
    reach = 1.96 * float(np.std(draws))
    return [max(min(low, mean - reach), 0.0), min(max(high, mean + reach), 100.0)]


def _correlation(first: Tensor, second: Tensor) -> float:
    """0 where either side does not vary."""
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / size) if (size := first.norm() * second.norm()) else 0.0


def _ranks(values: Tensor) -> Tensor:
    """Equal values share the mean of their ranks."""
    _, places, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - counts.double() / 2)[places]
