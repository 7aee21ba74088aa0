"""Solves for a linear head on frozen features, cross-validates it, and calibrates logits."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.tasks.classify.scores import ClassLoss, Loss, NumberLoss

_USUAL_PENALTY = 0.05
_PENALTIES = (2.0, 0.5, 0.125, 0.03, 0.008, 0.002)
"""Noisy labels such as emotions want the first, and clean ones such as intents the last."""
_ITERATIONS = 40
_ITERATIONS_NEARBY = 12  # From the solution for a like penalty, or for most of the same rows.
_ROWS_TO_CHOOSE_BY = 1500
_BIAS_PENALTY = 0.01  # It keeps the logit of a class without examples finite.
_TEMPERATURES = (0.05, 20.0)


class HeadSolver:
    """Logistic or linear regression with an L2 penalty, by L-BFGS.

    It works along the principal axes of the features, each scaled by its curvature. That changes nothing about the
    solution, and takes a fraction of the iterations.
    """

    def __init__(self, features: Tensor, loss: Loss, outputs: int) -> None:
        self.loss = loss
        self.mean = features.mean(0)
        centred = features - self.mean
        variances, axes = torch.linalg.eigh((centred.T @ centred).cpu().double() / len(features))
        total = variances.sum().clamp(min=1e-12)
        self.variances = F.pad(variances.clamp(min=0) / total, (0, 1), value=1).to(features.dtype).to(features.device)
        self.axes = (axes / total.sqrt()).to(features.dtype).to(features.device)  # MPS takes no float64.
        self.inputs = F.pad(centred @ self.axes, (0, 1), value=1)
        self.solution = features.new_zeros(outputs, self.inputs.shape[1])
        """A row for each output, with its bias last."""

    def fit(self, targets: Tensor, penalty: float = _USUAL_PENALTY, rows: Tensor | None = None) -> Self:
        """Go on from the present solution, with these `rows` or with all."""
        inputs, targets = (self.inputs, targets) if rows is None else (self.inputs[rows], targets[rows])
        outputs = len(self.solution)
        penalties = torch.full_like(self.variances, penalty / len(inputs))
        penalties[-1] = _BIAS_PENALTY / len(inputs)
        origin = torch.zeros_like(self.solution)
        unit, curvature = 1.0, 0.25 / outputs
        if isinstance(self.loss, NumberLoss):
            unit, curvature = self.loss.scale, 2
            origin[:, -1] = targets.mean()
        # Each yes or no is a problem of its own, with the whole penalty.
        weight = outputs if isinstance(self.loss, ClassLoss) and self.loss.multi_label else 1
        scales = (self.variances * curvature + penalties).rsqrt()
        is_nearby = bool(self.solution.any())
        iterations = _ITERATIONS_NEARBY if is_nearby else _ITERATIONS
        scaled = ((self.solution - origin) / unit / scales if is_nearby else self.solution.clone()).requires_grad_()
        solver = torch.optim.LBFGS([scaled], max_iter=iterations, tolerance_change=1e-6, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            solver.zero_grad()
            solution = scaled * scales
            total = weight * self.loss(F.linear(inputs, solution * unit + origin), targets)
            total = total + (penalties * solution.square()).sum() / 2
            total.backward()
            return total

        solver.step(objective)
        self.solution = scaled.detach() * scales * unit + origin
        return self

    def logits(self, rows: Tensor) -> Tensor:
        return F.linear(self.inputs[rows], self.solution)

    def weights(self) -> dict[str, Tensor]:
        """The state dict of an `nn.Linear` on the features as they were given."""
        weight = self.solution[:, :-1] @ self.axes.T
        return {"weight": weight, "bias": self.solution[:, -1] - weight @ self.mean}


@dataclass(frozen=True)
class FittedHead:
    """A head that was fitted to all rows, and what it would have said of each had it not seen that one."""

    weight: Tensor
    bias: Tensor
    temperature: Tensor
    out_of_fold: Tensor
    """Calibrated logits."""


def cross_validate(
    features: Tensor, targets: Tensor, labels: Tensor, folds: Tensor, loss: Loss, outputs: int
) -> FittedHead:
    """Choose the penalty and the temperature on rows that a head has not seen, and then fit one to all.

    `targets` are what training takes, and `labels` what is scored. `folds` has the number of each row's fold.
    """
    solver = HeadSolver(features, loss, outputs)
    held = [folds == number for number in folds.unique()]
    solutions = [torch.zeros_like(solver.solution) for _ in held]
    logits = features.new_zeros(len(features), outputs)

    def fit_fold(number: int, penalty: float) -> None:
        solver.solution = solutions[number].clone()  # Never another fold's, which has seen this one's rows.
        logits[held[number]] = solver.fit(targets, penalty, ~held[number]).logits(held[number])
        solutions[number] = solver.solution

    # Many rows tell the best penalty from a few of the folds.
    tried = min(math.ceil(_ROWS_TO_CHOOSE_BY * len(held) / len(features)), len(held))
    scored = torch.stack(held[:tried]).any(0)
    lowest = math.inf
    chosen = _PENALTIES[0], logits.clone()
    for penalty in _PENALTIES:
        for number in range(tried):
            fit_fold(number, penalty)
        temperature = fit_temperature(logits[scored], labels[scored], loss)
        if (found := loss(logits[scored] / temperature, labels[scored]).item()) >= lowest:
            break
        lowest = found
        chosen = penalty, logits.clone()
    penalty, logits = chosen
    for number in range(tried, len(held)):
        fit_fold(number, penalty)

    solver.solution = torch.stack(solutions).mean(0)
    temperature = fit_temperature(logits, labels, loss)
    weights = solver.fit(targets, penalty).weights()
    return FittedHead(**weights, temperature=torch.tensor(temperature), out_of_fold=logits / temperature)


def fit_temperature(logits: Tensor, labels: Tensor, loss: Loss) -> float:
    """What to divide logits by so that the probabilities fit these held-out labels best. 1 for a regression."""
    if isinstance(loss, NumberLoss):
        return 1.0
    # As in Platt's method, one imagined mistake keeps a few rows that are all right from promising certainty.
    doubt = 1 / (len(labels) + 2)
    if loss.multi_label:
        doubt /= logits.shape[1]
        targets = labels * (1 - doubt) + ~labels.bool() * doubt
    else:
        targets = F.one_hot(labels, logits.shape[1]) * (1 - doubt) + doubt / logits.shape[1]

    # The loss is convex in 1 / temperature, so the sign of its slope leads to the lowest point.
    low, high = _TEMPERATURES
    while high > 1.005 * low:
        middle = math.sqrt(low * high)
        probabilities = (logits / middle).sigmoid() if loss.multi_label else (logits / middle).softmax(1)
        low, high = (middle, high) if ((probabilities - targets) * logits).sum() > 0 else (low, middle)
    return math.sqrt(low * high)
