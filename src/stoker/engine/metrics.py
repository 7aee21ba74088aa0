"""Reads the `metrics` argument, and measures each micro-batch with what it names."""

import copy
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from stoker.engine.builtin_metrics import ERRORS, LONG_NAMES, WHOLE_SET, WholeSetMetric, add_accuracy, add_error
from stoker.engine.counting import MicroBatch, labels_in
from stoker.engine.self_check import SelfCheck
from stoker.engine.targets import Aligned, scores_in
from stoker.engine.totals import Readings
from stoker.runtime import console
from stoker.runtime.device import to_device
from stoker.runtime.errors import InputError, did_you_mean
from stoker.runtime.world import World

_NAMES = ("acc", "accuracy", *WHOLE_SET, *ERRORS)


class Metrics:
    """Means are measured per update. F1, AUC and torchmetrics objects see a whole epoch or evaluation first."""

    def __init__(self, wanted: Any, check: SelfCheck, world: World) -> None:
        self.check = check
        self.builtin: dict[str, str] = {}
        self.functions: list[tuple[str | None, Callable[..., Any]]] = []
        self.whole_set: dict[str, Any] = {}
        self.names: list[str] = []
        for name, metric in _entries(wanted):
            if isinstance(metric, str):
                kind = LONG_NAMES.get(metric.lower(), metric.lower())
                if kind not in _NAMES:
                    raise InputError(
                        f"Unknown metric {metric!r}.{did_you_mean(metric, _NAMES)} "
                        f"The names are {', '.join(_NAMES)}; for another, pass {{name: function}}."
                    )
                name = name or metric
                if kind in WHOLE_SET:
                    self.whole_set[name] = WHOLE_SET[kind](kind, world)
                else:
                    self.builtin[name] = kind
            elif all(hasattr(metric, method) for method in ("update", "compute", "reset")):
                name = name or type(metric).__name__
                self.whole_set[name] = copy.deepcopy(metric)  # Training and evaluation each need their own.
            elif callable(metric):
                self.functions.append((name, metric))
            else:
                raise InputError(f"A metric is a name, a function or a torchmetrics object, not {metric!r}.")
            self.names += [name] if name else []
        self.is_empty = not (self.builtin or self.functions or self.whole_set)
        self.needs_targets = bool(self.builtin or self.whole_set)
        self._needs_pairs = bool(self.builtin) or any(
            isinstance(metric, WholeSetMetric) or _scores_classes(metric) for metric in self.whole_set.values()
        )

    @torch.no_grad()
    def measure(self, readings: Readings, output: Any, X: Any, y: Any, part: MicroBatch) -> None:
        """Add one micro-batch. A user's function is taken to return a mean over its targets."""
        for name, function in self.functions:
            result = function(output, X if y is None and isinstance(X, Mapping) else y)
            named = result if isinstance(result, Mapping) else {name or getattr(function, "__name__", "metric"): result}
            for key, value in named.items():
                if not readings.add_mean(key, value, part.targets):
                    raise InputError(f"The metric {key} must be one number, not {value!r:.80}.")
        if not self.needs_targets:
            return
        scores = scores_in(output)
        labels = labels_in(X if y is None and isinstance(X, Mapping) else (X, y))
        if scores is None or labels is None:
            raise InputError(
                f"The metrics {', '.join([*self.builtin, *self.whole_set])} need an output and labels that are "
                "tensors. For other forms, pass metrics={name: function}."
            )
        scores = scores.detach()
        pairs = self.check.align(scores, labels, part.batch) if self._needs_pairs else None
        for name, kind in self.builtin.items():
            assert pairs is not None
            if kind == "acc":
                add_accuracy(readings, name, pairs)
            else:
                is_elementwise = pairs.has_classes and scores.shape == labels.shape
                add_error(readings, name, kind, Aligned.plain(scores, labels) if is_elementwise else pairs)
        for metric in self.whole_set.values():
            if isinstance(metric, nn.Module):
                metric.to(scores.device)
            if pairs and isinstance(metric, WholeSetMetric):
                metric.update(pairs)
            elif pairs and pairs.has_classes and _scores_classes(metric):
                metric.update(pairs.scores[pairs.counted], pairs.labels[pairs.counted])
            elif self.check.alignment.is_shifted:
                metric.update(scores[:, :-1], labels[:, 1:])
            else:
                metric.update(scores, labels)

    def compute(self) -> dict[str, float]:
        """The whole-set metrics since the last reset. Every rank calls this."""
        results: dict[str, float] = {}
        for name, metric in self.whole_set.items():
            value = metric.compute()
            for key, part in (value if isinstance(value, Mapping) else {name: value}).items():
                on_host = part.cpu() if isinstance(part, torch.Tensor) else part  # MPS cannot cast as it copies.
                numbers = torch.as_tensor(on_host, dtype=torch.float64, device="cpu").flatten().tolist()
                results |= {key: numbers[0]} if len(numbers) == 1 else {f"{key}_{i}": n for i, n in enumerate(numbers)}
        return results

    def reset(self) -> None:
        for metric in self.whole_set.values():
            metric.reset()

    def mark(self) -> list[tuple[Any, str, Any]]:
        """What `go_back` needs to forget the updates that follow. A list only grows, so its length will do."""
        states = ((part, name, value) for part in self._stateful() for name, value in part.metric_state.items())
        return [(part, name, len(value) if type(value) is list else deepcopy(value)) for part, name, value in states]

    def go_back(self, mark: list[tuple[Any, str, Any]]) -> None:
        for part, name, kept in mark:
            value = getattr(part, name)
            setattr(part, name, value[:kept] if type(value) is list else kept)

    def state_dict(self) -> list[dict[str, Any]]:
        return [part.metric_state | {"_update_count": getattr(part, "_update_count", 0)} for part in self._stateful()]

    def load_state_dict(self, states: list[dict[str, Any]], device: torch.device) -> None:
        parts = list(self._stateful())
        if [{*part.metric_state, "_update_count"} for part in parts] != [set(state) for state in states]:
            console.say("The metrics differ from the checkpoint's, so this epoch's cover only the rest of it.")
            return
        for part, state in zip(parts, states, strict=True):
            for name, value in state.items():
                setattr(part, name, to_device(value, device))

    def _stateful(self) -> Iterator[Any]:
        for metric in self.whole_set.values():
            yield from _parts_with_state(metric)


def _parts_with_state(metric: Any) -> list[Any]:
    parts = metric.modules() if isinstance(metric, nn.Module) else [metric]
    return [part for part in parts if hasattr(type(part), "metric_state")]


def _scores_classes(metric: Any) -> bool:
    """Whether a torchmetrics object takes one row of class scores for each target, in whatever shape they came."""
    parts = _parts_with_state(metric)
    return bool(parts) and all(
        getattr(part, "num_classes", None)
        and getattr(part, "multidim_average", "global") == "global"
        and any(kind.__module__.startswith("torchmetrics.classification") for kind in type(part).__mro__)
        for part in parts
    )


def _entries(wanted: Any) -> Iterator[tuple[str | None, Any]]:
    if isinstance(wanted, list | tuple | set):
        for item in wanted:
            yield from _entries(item)
    elif isinstance(wanted, dict):
        yield from ((name, name if metric is None else metric) for name, metric in wanted.items())
    elif wanted is not None and not (isinstance(wanted, str) and wanted == "loss"):
        yield None, wanted
