"""The part of a Trainer that the loop drives: its attributes, and the three steps that a subclass may override."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stoker.backends.base import Backend, device_of
from stoker.backends.wrappers import unwrap
from stoker.engine.callback_list import CallbackList
from stoker.engine.metrics import Metrics
from stoker.engine.objective import Objective
from stoker.engine.totals import Totals
from stoker.engine.window import Window
from stoker.runtime.errors import InputError
from stoker.runtime.modes import TrainingMode
from stoker.runtime.world import World


@dataclass
class Progress:
    """How far a run has come. A checkpoint holds exactly this."""

    steps: int = 0
    skipped: int = 0
    """Steps that changed no weight: left out, without targets, or not finite."""
    scheduler_steps: int = 0
    epoch: int = 0
    steps_in_epoch: int = 0
    in_epoch: bool = False
    finished: bool = False
    epoch_totals: Totals = field(default_factory=dict)
    last_values: dict[str, float] = field(default_factory=dict)


class Stepper:
    """Holds the state of training, in a plain object so that none of it leaks into the model's state dict."""

    metrics: Metrics
    mode: TrainingMode
    window: Window
    """The micro-batches of the update in progress, and their counts."""

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"A Trainer trains an nn.Module, not {type(module).__name__}.")
        self.module = module
        self.backend = Backend()
        self.backend.attach(module, [])
        self.objective = Objective(unwrap(module))
        self.callbacks = CallbackList()
        self.progress = Progress()
        self.optimizer = None
        self.scheduler: Any = None
        self.grad_accumulation_steps = 1
        self.stateful_metrics: frozenset[str] = frozenset()
        self.to_model_device = True
        self.on_nonfinite = "stop"

        self.global_step = self.local_step = self.epoch = self.resume_step = self.resume_epoch = 0
        self.epochs, self.verbose = 0, 1
        self.shows_progress: bool | None = None
        """Whether this rank prints during a fit. None leaves that to rank 0."""
        self.steps_per_epoch: int | None = None
        self.total_steps: int | None = None
        self.batch_size: int | None = None
        self.train_dataloader: Iterable[Any] = ()
        self.stop_training = self.retain_graph = False

        self.train_X: Any = None
        self.train_y: Any = None
        self.output: Any = None
        self.loss: Any = None
        self.loss_detail: dict[str, Any] = {}
        self.grad_norm = 0.0
        self.data_seconds = 0.0
        """How long the update in progress waited for its batches."""
        self.loss_weight = 1.0
        """The share of the update that the micro-batch in progress has."""
        self.backward_has_run = False

    @property
    def criterion(self) -> Any:
        return self.objective.criterion

    @criterion.setter
    def criterion(self, loss: Any) -> None:
        self.objective.criterion, self.objective.rule = loss, None

    @property
    def optimizer(self) -> Any:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, one_or_many: Any) -> None:
        self._optimizer, self.backend.optimizers = one_or_many, as_list(one_or_many)

    @property
    def clip_grad_norm(self) -> float | None:
        return self.backend.max_grad_norm

    @clip_grad_norm.setter
    def clip_grad_norm(self, norm: float | None) -> None:
        self.backend.max_grad_norm = norm

    @property
    def run_callbacks(self) -> bool:
        return self.callbacks.enabled

    @run_callbacks.setter
    def run_callbacks(self, enabled: bool) -> None:
        self.callbacks.enabled = enabled

    @property
    def device(self) -> torch.device:
        return device_of(self.module)

    @device.setter
    def device(self, device: torch.device | str) -> None:
        self.module.to(device)

    @property
    def world(self) -> World:
        return self.backend.world

    @property
    def steps_done(self) -> int:
        """Steps completed, which is what files and flags call the step. It counts the update in `on_batch_end`."""
        return self.progress.steps

    @property
    def skipped_steps(self) -> int:
        return self.progress.skipped

    def unwrap_model(self) -> nn.Module:
        """The user's own module, without the wrappers of torch.compile or a back end."""
        return unwrap(self.module)

    def train_step(self, train_X: Any, train_y: Any) -> tuple[Any, Tensor, dict[str, Any]]:
        """Run one micro-batch forward and backward. Returns the output, its own unweighted loss, and further terms."""
        with self.backend.autocast():
            output = self.objective.forward(self.backend.runner, train_X)
            loss, detail = self.objective.loss(output, train_y)
        self.backward_share(loss)
        return output, loss, detail

    def loss_backward(self, loss: Tensor) -> Tensor:
        """Add the gradient of a micro-batch's mean loss, weighted by that micro-batch's share."""
        self.backend.backward(self._weighted(loss), self.retain_graph)
        self.backward_has_run = True
        return loss

    def step(self) -> None:
        """Clip, update the weights and move the schedulers. It is called only when everything is finite."""
        self.backend.apply(self.grad_norm)
        self.step_schedulers()

    def step_schedulers(self) -> None:
        for scheduler in as_list(self.scheduler):
            scheduler.step()

    def backward_share(self, loss: Tensor) -> None:
        # Weighted before the call, so that an override of loss_backward that never reaches ours is exact too.
        weighted, weight = self._weighted(loss), self.loss_weight
        self.loss_weight = 1.0
        self.loss_backward(weighted)
        self.loss_weight, self.backward_has_run = weight, True

    def _weighted(self, loss: Tensor) -> Tensor:
        return loss if self.loss_weight == 1.0 else loss * self.loss_weight


def as_list(one_or_many: Any) -> list[Any]:
    return list(one_or_many) if isinstance(one_or_many, list | tuple) else [] if one_or_many is None else [one_or_many]
