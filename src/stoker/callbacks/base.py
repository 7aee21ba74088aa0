"""The base class of callbacks, and what they see of the trainer. `stoker inspect` imports this, so torch is not."""

from collections.abc import Mapping
from copy import copy
from functools import wraps
from typing import TYPE_CHECKING, Any, Protocol

from stoker.run.writers.base import as_number
from stoker.runtime.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from stoker.backends.base import Backend
    from stoker.engine.callback_list import CallbackList
    from stoker.engine.state import FitProgress
    from stoker.run.recorder import Recorder
    from stoker.run.start import Start
    from stoker.runtime.world import World

Logs = dict[str, Any]
METHODS = ("epoch", "step")


class TrainerView(Protocol):
    """The trainer as a callback sees it. Its documented attributes and methods are there too."""

    backend: "Backend"
    world: "World"
    callbacks: "CallbackList"
    fit_recorder: "Recorder"
    run_start: "Start | None"
    progress: "FitProgress"
    steps_done: int
    total_steps: int | None
    steps_per_epoch: int | None
    epoch: int
    stop_training: bool

    def __getattr__(self, name: str) -> Any: ...


class Callback:
    """Override the hooks that you need. Callbacks run in list order, on every rank, on one mutable `logs`.

    Work that must come before or after all other callbacks has hooks of its own: `on_after_update`, `on_after_step`
    and `on_before_train_end`.

    One that defines `state_dict` and `load_state_dict` is checkpointed. On resume its state is restored after
    `on_train_begin`, and after `on_epoch_begin` if the run continues inside an epoch.

    Args:
        run_callback: False switches this callback off, as on all ranks but one.

    Example:
        >>> class StopAtLowLoss(Callback):
        ...     def on_batch_end(self, global_step, local_step, logs):
        ...         self.trainer.stop_training = logs["loss"] < 0.1
        >>> trainer.fit(loader, epochs=9, callbacks=[StopAtLowLoss()])
    """

    # `fit` sets these five.
    trainer: TrainerView = None  # type: ignore[assignment]
    model: "nn.Module" = None  # type: ignore[assignment]
    optimizer: Any = None
    scheduler: Any = None
    params: dict[str, Any]
    """"epochs", "steps" (per epoch, or None), "verbose" and "metrics" (the names known before training)."""

    run_callback = True
    state_key: str
    """The name of this class's state in checkpoints; its own name if unset, and never inherited. Set it on renaming."""
    inherited_by_forks = True
    """Whether a run forked from a checkpoint takes over this callback's state."""

    def __init__(self, run_callback: bool = True) -> None:
        self.run_callback = run_callback

    def set_trainer(self, trainer: Any) -> None:
        self.trainer = trainer

    def set_model(self, model: "nn.Module") -> None:
        self.model = model

    def set_optimizer(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def set_scheduler(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def set_params(self, params: dict[str, Any]) -> None:
        self.params = params

    def on_train_begin(self, logs: Logs) -> None:
        """Training starts or resumes. `trainer.steps_done` says from where."""

    def on_before_train_end(self) -> None:
        """The last step is done. Change the model here for every `on_train_end` to see."""

    def on_train_end(self, logs: Logs) -> None:
        """Training has finished, or a callback stopped it. `logs` is the last epoch's."""

    def on_train_abort(self, error: BaseException) -> None:
        """An error or a signal ends training, in place of `on_train_end`. Release what you hold."""

    def on_epoch_begin(self, global_step: int, epoch: int, logs: Logs) -> None:
        """An epoch starts."""

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        """An epoch has ended, perhaps cut short. `logs` holds its exact means, "lr" and any validation."""

    def on_batch_begin(self, global_step: int, local_step: int, logs: Logs) -> None:
        """An update starts. `logs` holds its "size" in examples and its "lr"."""

    def on_train_step_end(self) -> None:
        """A micro-batch has been through forward and backward."""

    def on_before_update(self, logs: Logs) -> None:
        """The gradients are summed over the micro-batches and the ranks, unscaled and finite, and not yet clipped."""

    def on_after_update(self, logs: Logs) -> None:
        """The weights have just changed, and no `on_batch_end` has seen them yet. A skipped step does not call it."""

    def on_batch_end(self, global_step: int, local_step: int, logs: Logs) -> None:
        """An update has ended. `logs` has gained "loss", its terms, the metrics and "grad_norm", as floats."""

    def on_step_end(self, step: int, logs: Logs) -> None:
        """`step` steps are done. Unlike `on_batch_end`, this also follows a step that was left out."""

    def on_after_step(self, step: int) -> None:
        """Every callback has seen the step, and its validation and logging are done. A checkpoint may follow."""

    def on_evaluation_end(self, step: int, logs: Logs) -> None:
        """The validation data has been scored after `step` steps. `logs` holds the "val_" values."""

    def on_dataloader_end(self) -> None:
        """The training loader has run out. Replace `trainer.train_dataloader` here to go on with other data."""

    def on_rollback(self, step: int) -> None:
        """Training goes back to the checkpoint at `step`. Forget what was recorded after it."""


# Subclasses written for torch4keras call the hooks through super() both with and without `logs`.
for _name in [name for name in vars(Callback) if name.startswith("on_")]:
    setattr(Callback, _name, wraps(getattr(Callback, _name))(lambda *arguments, **keywords: None))


class StoredAttributes:
    """Gives a callback a state that consists of the attributes in `_stored`, keyed without their underscores."""

    _stored: tuple[str, ...]

    def state_dict(self) -> dict[str, Any]:
        return {name.lstrip("_"): copy(getattr(self, name)) for name in self._stored}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self._stored:
            setattr(self, name, copy(state[name.lstrip("_")]))


def one_of(owner: object, name: str, value: str, choices: tuple[str, ...]) -> str:
    """`value`, if it is among `choices`."""
    if value not in choices:
        raise InputError(f"{type(owner).__name__} got {name}={value!r}. Choose from: {', '.join(choices)}.")
    return value


def at_least(owner: object, name: str, value: int, least: int) -> int:
    """`value`, if it is a number no smaller than `least`."""
    if as_number(value) is None or value < least:
        raise InputError(f"{type(owner).__name__} got {name}={value!r}. It must be {least} or more.")
    return value


def numbers_in(logs: Mapping[str, Any] | None) -> dict[str, float]:
    """The entries of `logs` worth reporting, as plain numbers. `size` only weighs the others."""
    numbers = {name: as_number(value) for name, value in (logs or {}).items() if name != "size"}
    return {name: number for name, number in numbers.items() if number is not None}


def readable(number: float, decimals: int = 5) -> str:
    """A number with a fixed count of decimals, or with an exponent where those would hide it."""
    if isinstance(number, int):
        return str(number)
    return f"{number:.{decimals}f}" if number == 0 or 1e-3 <= abs(number) < 1e6 else f"{number:.{decimals - 2}e}"


def validation_scores(logs: Logs) -> Logs:
    """The "val_" entries of `logs`, without that prefix."""
    return {name.removeprefix("val_"): value for name, value in logs.items() if name.startswith("val_")}
