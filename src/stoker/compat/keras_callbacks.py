"""The small callbacks that torch4keras has from Keras, and the base of those that act at intervals."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from stoker.callbacks.base import METHODS, Callback, Logs, StoredAttributes, at_least, numbers_in, one_of
from stoker.callbacks.early_stopping import PatientCallback
from stoker.engine.batches import as_list, first_tensor
from stoker.run.weight_files import trainable_share
from stoker.runtime.aliases import KeywordError, accepts_aliases
from stoker.runtime.console import say, status
from stoker.runtime.errors import InputError, did_you_mean
from stoker.runtime.weights import count_parameters

Hook = Callable[..., Any] | None


class PeriodicCallback(Callback):
    """Calls `process` after each epoch, or after every `interval` updates when `method` is "step"."""

    def __init__(self, method: str, interval: int, run_callback: bool = True) -> None:
        super().__init__(run_callback=run_callback)
        self.method = one_of(self, "method", method, METHODS)
        self.interval = at_least(self, "interval", interval, 1)

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        if (global_step + 1) % self.interval == 0 and self._acts_by("step"):
            self.process(global_step + 1, logs)

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        if self._acts_by("epoch"):
            self.process(epoch + 1, logs)

    def _acts_by(self, method: str) -> bool:
        return method == self.method

    def process(self, number: int, logs: Logs) -> None:
        """Act on the end of epoch or step `number`, counted from 1."""
        raise NotImplementedError


class TerminateOnNaN(Callback):
    """Ends `fit` without an error once the loss is NaN or infinite. No update is made from such a loss.

    Args:
        run_callback: False switches the callback off, for example on all ranks but one.

    Example:
        >>> trainer.fit(loader, callbacks=[TerminateOnNaN()])
    """

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        loss = logs.get("loss")
        if loss is not None and not math.isfinite(loss):
            say(f"The loss is {float(loss)} at step {global_step + 1}, so training stops.")
            self.trainer.stop_training = True


class BaseLogger(Callback, StoredAttributes):
    """Adds to an epoch's logs the mean, weighted by batch size, of each number that callbacks log per step.

    The loss and the metrics need no such help: the loop averages those exactly.

    Args:
        stateful_metrics: The names for which the last value is reported, and not a mean.
        run_callback: False switches the callback off, for example on all ranks but one.

    Example:
        >>> trainer.fit(loader, callbacks=[my_callback, BaseLogger(stateful_metrics=["temperature"])])
    """

    state_key = "BaseLogger"
    _stored = ("_totals",)

    def __init__(self, stateful_metrics: Iterable[str] | None = None, run_callback: bool = True) -> None:
        super().__init__(run_callback=run_callback)
        self.stateful_metrics = {stateful_metrics} if isinstance(stateful_metrics, str) else set(stateful_metrics or ())
        self._totals: dict[str, tuple[float, float]] = {}

    def on_epoch_begin(self, global_step: int, epoch: int, logs: Logs) -> None:
        self._totals = {}

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        if "skipped" in logs:
            return
        size = logs.get("size") or 1
        for name, value in numbers_in(logs).items():
            total, count = self._totals.get(name, (0, 0))
            self._totals[name] = (value, 1) if name in self.stateful_metrics else (total + value * size, count + size)

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        for name, (total, count) in self._totals.items():
            if name in self.stateful_metrics or name not in logs:
                logs[name] = total / count


class LambdaCallback(Callback):
    """A callback made of functions. Each gets the arguments of the `Callback` hook that it is named for.

    Args:
        on_epoch_begin: Called with `(global_step, epoch, logs)`.
        on_epoch_end: Called with `(global_step, epoch, logs)`.
        on_batch_begin: Called with `(global_step, local_step, logs)`.
        on_batch_end: Called with `(global_step, local_step, logs)`.
        on_train_begin: Called with `(logs)`.
        on_train_end: Called with `(logs)`.
        on_dataloader_end: Called when the loader runs out.
        run_callback: False switches the callback off, for example on all ranks but one.
        **attributes: Any other hook by its name, or attributes to set on the callback.

    Example:
        >>> show = LambdaCallback(on_epoch_end=lambda step, epoch, logs: print(epoch, logs["loss"]))
        >>> trainer.fit(loader, callbacks=[show])
    """

    logs_irregularly = True

    def __init__(
        self,
        on_epoch_begin: Hook = None,
        on_epoch_end: Hook = None,
        on_batch_begin: Hook = None,
        on_batch_end: Hook = None,
        on_train_begin: Hook = None,
        on_train_end: Hook = None,
        on_dataloader_end: Hook = None,
        *,
        run_callback: bool = True,
        **attributes: Any,
    ) -> None:
        functions = {name: value for name, value in locals().items() if name.startswith("on_")}
        super().__init__(run_callback=run_callback)
        hooks = [name for name in dir(Callback) if name.startswith("on_")]
        for name in attributes:
            if name.startswith("on_") and name not in hooks:
                raise KeywordError(f"There is no hook {name!r}.{did_you_mean(name, hooks)} Hooks: {', '.join(hooks)}.")
        for name, value in (functions | attributes).items():
            if value is not None or name not in hooks:
                setattr(self, name, value)


class ReduceLROnPlateau(PatientCallback):
    """Lowers the learning rate when a metric has stopped improving. A scheduler carries on from the lower one.

    Args:
        monitor: The name of the metric in the logs.
        factor: What each learning rate is multiplied by, between 0 and 1.
        patience: How many checks without improvement lead to a reduction.
        method: "epoch" checks after each epoch, and "step" after each step.
        verbose: 1 prints each reduction.
        mode: "min", "max", or "auto" to tell from the name which is better.
        min_delta: The least change that counts as an improvement.
        cooldown: How many checks to leave out after a reduction.
        min_lr: The lowest learning rate.
        run_callback: False switches the callback off, for example on all ranks but one.

    Example:
        >>> plateau = ReduceLROnPlateau("val_loss", factor=0.5, patience=2)
        >>> trainer.fit(loader, epochs=20, validation_data=val_loader, callbacks=[plateau])
    """

    state_key = "ReduceLROnPlateau"
    _stored = (*PatientCallback._stored, "cooldown_counter")
    cooldown_counter: int

    @accepts_aliases
    def __init__(
        self,
        monitor: str = "loss",
        factor: float = 0.1,
        patience: int = 10,
        method: str = "epoch",
        verbose: int = 0,
        mode: str = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0,
        *,
        run_callback: bool = True,
    ) -> None:
        if not 0 < factor < 1:
            raise InputError(f"ReduceLROnPlateau got factor={factor!r}. It must lie between 0 and 1, such as 0.5.")
        super().__init__(monitor, mode, min_delta, patience, method, run_callback)
        self.factor = factor
        self.verbose = verbose
        self.cooldown = cooldown
        self.min_lr = min_lr

    def judge(self, value: float, number: int) -> None:
        if self.cooldown_counter:
            self.cooldown_counter = self.cooldown_counter - 1
            self.wait = 0
        if self.update(value) or self.cooldown_counter or self.wait < self.patience:
            return
        if lowered := [lr for optimizer in as_list(self.trainer.optimizer) for lr in self._lower(optimizer)]:
            self.cooldown_counter = self.cooldown
            self.wait = 0
            if self.verbose:
                say(f"{self.monitor} has stalled at {self.moment(number)}. The learning rate is now {lowered[0]:.4g}.")

    def _reset(self) -> None:
        super()._reset()
        self.cooldown_counter = 0

    def _lower(self, optimizer: Any) -> list[float]:
        """Lower the learning rates that are above the floor, and return their new values."""
        lowered = []
        for index, group in enumerate(optimizer.param_groups):
            lr = float(group.get("lr", 0))
            if lr <= self.min_lr:
                continue
            lowered.append(max(lr * self.factor, self.min_lr))
            group["lr"] = group["lr"].fill_(lowered[-1]) if hasattr(group["lr"], "fill_") else lowered[-1]
            # Most schedulers work each learning rate out afresh from `base_lrs`.
            for scheduler in all_schedulers(self.trainer.scheduler):
                if hasattr(scheduler, "base_lrs") and scheduler.optimizer.param_groups is optimizer.param_groups:
                    scheduler.base_lrs[index] = scheduler.base_lrs[index] * lowered[-1] / lr
        return lowered


def all_schedulers(schedulers: Any) -> list[Any]:
    """Each scheduler, and those inside a sequential or chained one."""
    outer = as_list(schedulers)
    return outer + [inner for scheduler in outer for inner in all_schedulers(getattr(scheduler, "_schedulers", None))]


class Summary(Callback):
    """Prints each layer's output shape and parameter count.

    The shapes are noted during the first real forward pass, so no batch is drawn and no random number is used for it.

    Args:
        depth: How many levels of nested modules to show.
        run_callback: False switches the callback off, for example on all ranks but one.

    Example:
        >>> trainer.fit(loader, callbacks=[Summary(depth=2)])
    """

    @accepts_aliases
    def __init__(self, depth: int = 3, *, run_callback: bool = True) -> None:
        super().__init__(run_callback=run_callback)
        self.depth = depth
        self._shapes: dict[str, str] = {}
        self._hooks: list[RemovableHandle] = []

    def on_train_begin(self, logs: Logs) -> None:
        self._remove_hooks()
        self._shapes = {}
        if self.trainer.world.is_main:
            note = self._note_shape
            self._hooks = [layer.register_forward_hook(functools.partial(note, name)) for name, layer in self._layers()]

    def on_train_step_end(self) -> None:
        if self._hooks:
            self._remove_hooks()
            status("")
            print(self._table(), flush=True)

    def on_train_abort(self, error: BaseException) -> None:
        self._remove_hooks()

    def _layers(self) -> Iterator[tuple[str, nn.Module]]:
        for name, layer in self.model.named_modules():
            if name.count(".") < self.depth and not isinstance(layer, torch.jit.ScriptModule):
                yield name, layer

    def _note_shape(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        tensor = first_tensor(output)
        self._shapes.setdefault(name, "" if tensor is None else str(list(tensor.shape)))

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _table(self) -> str:
        rows = [("Layer", "Output shape", "Parameters")]
        for name, layer in self._layers():
            kind = type(layer).__name__
            label = f"{'  ' * (name.count('.') + 1)}{name.rpartition('.')[2]} ({kind})" if name else kind
            count = count_parameters(layer.parameters())
            rows.append((label, self._shapes.get(name, ""), f"{count:,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"{label:<{widths[0]}}  {shape:<{widths[1]}}  {count:>{widths[2]}}" for label, shape, count in rows]
        return "\n".join([*lines, f"Trainable: {trainable_share(self.model)}"])
