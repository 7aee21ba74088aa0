"""What the step in loop.py shares with the parts that serve it, so that none of them imports it."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from stoker.backends.base import Backend
from stoker.engine.counting import AccumulationGroup, MicroBatch
from stoker.engine.objective import Objective
from stoker.engine.totals import Readings, Totals
from stoker.runtime.modes import TrainingMode


@dataclass(slots=True)
class Outcome:
    """What came of an update. All ranks get the same."""

    totals: Totals
    applied: bool
    nonfinite: str | None = None
    """"loss" or "gradient", unless all was finite or the loss scale explains it."""


@dataclass(slots=True)
class MicroStep:
    """One micro-batch on its way through the model."""

    X: Any = None
    y: Any = None
    output: Any = None
    loss: Any = None
    detail: dict[str, Any] = field(default_factory=dict)
    weight: float = 1.0
    """What `loss_backward` has yet to multiply the loss by. Its public signature has no room for that."""
    has_gone_backward: bool = False

    def measure_loss(self, part: MicroBatch, readings: Readings) -> None:
        readings.add_mean("loss", self.loss, part.count)
        for name, term in self.detail.items():
            readings.add_mean(name, term, part.count)

    def measure_metrics(self, part: MicroBatch, metrics: Any, readings: Readings) -> None:
        if part.count and not metrics.is_empty:
            metrics.measure(readings, self.output, self.X, self.y, part)


class StepsView(Protocol):
    """`Steps`, as those parts see it."""

    module: nn.Module
    backend: Backend
    objective: Objective
    training_mode: TrainingMode
    grad_accumulation_steps: int
    own_generators: list[Any]
    is_stepping: bool
    optimizer_turns: dict[str, Any]
    optimizer_name: str | None
    scheduler: Any
    metrics: Any
    self_check: Any

    def make_update(self, group: AccumulationGroup, logs: dict[str, Any]) -> Outcome: ...
    def weigh_and_backward(self, loss: Tensor) -> None: ...
    def override(self, name: str) -> Any: ...
    def inputs_and_labels(self, batch: Any, step: str | None = None) -> tuple[Any, Any]: ...
