"""compile, fit, evaluate and predict: the wiring around the engine."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stoker.backends.base import Backend
from stoker.backends.blocks import recompute_blocks
from stoker.backends.choose import choose_backend
from stoker.callbacks.base import Callback
from stoker.callbacks.history import History
from stoker.callbacks.progress import progress_bar
from stoker.callbacks.run_log import RunLog
from stoker.callbacks.validation import Validation
from stoker.compat.aliases import accepts_aliases
from stoker.compat.mixin import CompatMixin
from stoker.data.loader import SeekableLoader
from stoker.engine import evaluation
from stoker.engine.callback_list import CallbackList
from stoker.engine.counting import Count
from stoker.engine.feed import Feed, SeekingFeed
from stoker.engine.keeper import Keeper
from stoker.engine.loop import Loop
from stoker.engine.metrics import Metrics
from stoker.engine.objective import Objective
from stoker.engine.replaying_feed import ReplayingFeed
from stoker.engine.stepper import Stepper, as_list
from stoker.run.checkpointer import RunKeeper
from stoker.run.identity import identify_fit
from stoker.run.recorder import Recorder
from stoker.run.run import Run
from stoker.runtime import console
from stoker.runtime.device import to_device
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike
from stoker.runtime.modes import evaluating
from stoker.runtime.signals import Interrupted, StopSignals
from stoker.runtime.weights import WEIGHTS_FILE, read_weights

_PRECISIONS = {False: "fp32", None: "fp32", True: "auto", "fp16": "fp16", "bf16": "bf16"}


class NotCompiledError(InputError, RuntimeError):
    """`fit` or `evaluate` came before `compile`."""


class Trainer(Stepper, CompatMixin):
    """Trains any `nn.Module`. Batch size, accumulation and the number of devices change speed, never the result."""

    run_log: RunLog | None = None
    """The writer of the run folder's metrics, events and summary, during a fit that has one."""
    _is_compiled = False

    @accepts_aliases
    def compile(
        self,
        loss: Callable[..., Any] | None = None,
        optimizer: Any = None,
        scheduler: Any = None,
        clip_grad_norm: float | None = None,
        mixed_precision: bool | str = False,
        metrics: Any = None,
        stateful_metrics: Iterable[str] | None = None,
        grad_accumulation_steps: int = 1,
        *,
        bar: str | None = "keras",
        to_model_device: bool = True,
        count: Count = None,
        backend: str | Backend = "auto",
        on_nonfinite: str = "stop",
        activation_checkpointing: bool = False,
    ) -> None:
        """Say what to minimise, and how.

        `count` tells what the loss is a mean over, where that cannot be inferred: a function of the batch or of
        (X, y), "examples", or "sum" for a loss that is not a mean.
        """
        _check_whole_number("grad_accumulation_steps", grad_accumulation_steps)
        _check_choice("mixed_precision", mixed_precision, tuple(_PRECISIONS))
        _check_choice("on_nonfinite", on_nonfinite, ("stop", "skip", "rollback"))
        _check_optimizers(optimizer, scheduler, clip_grad_norm)
        if bar is not None:
            progress_bar(bar)  # An unknown style is refused now, not at fit.
        self.objective = Objective(self.unwrap_model(), loss, count)
        if activation_checkpointing:
            recompute_blocks(self.unwrap_model())
        self.backend = choose_backend(backend)
        optimizer, scheduler = self.backend.complete(self.unwrap_model(), optimizer, scheduler)
        self.metrics = Metrics(metrics, self.objective, self.world)
        self._evaluation_metrics = Metrics(metrics, self.objective, self.world)
        self.optimizer, self.scheduler, self.bar = optimizer, scheduler, bar
        self.stateful_metrics = frozenset(
            [stateful_metrics] if isinstance(stateful_metrics, str) else stateful_metrics or ()
        )
        self.grad_accumulation_steps = grad_accumulation_steps
        self.mixed_precision, self.to_model_device, self.on_nonfinite = mixed_precision, to_model_device, on_nonfinite
        self.backend.attach(
            self.module,
            as_list(optimizer),
            precision=_PRECISIONS[mixed_precision],
            max_grad_norm=clip_grad_norm,
            accumulation=grad_accumulation_steps,
        )
        self._is_compiled = True

    @accepts_aliases
    def fit(
        self,
        train_dataloader: Iterable[Any],
        steps_per_epoch: int | None = None,
        epochs: int = 1,
        callbacks: Callback | Sequence[Callback] | None = None,
        verbose: int = 1,
        *,
        validation_data: Iterable[Any] | None = None,
        run_dir: PathLike | Run | None = None,
        save_steps: int | None = None,
        max_steps: int | None = None,
    ) -> History:
        """Train for `epochs`, or for `max_steps` updates if that is given.

        With `run_dir` the run is checkpointed there, and the same call again continues it.
        """
        run = _as_run(run_dir, save_steps)
        self._check_fit(run, epochs=epochs, steps_per_epoch=steps_per_epoch, max_steps=max_steps)
        self.backend.begin()
        self.backend.clear_gradients()
        self.train_dataloader, self.verbose, self.stop_training = train_dataloader, verbose, False
        self.batch_size = getattr(train_dataloader, "batch_size", None)
        self.backend.check_batch_size(self.batch_size)
        feed = self._open_feed(endless=steps_per_epoch is not None, resumable=run is not None)
        self._set_length(steps_per_epoch or feed.steps_per_pass(), epochs, max_steps)
        history = self._install_callbacks(as_list(callbacks), validation_data, run)
        loop = partial(Loop, self, feed, epoch_length=steps_per_epoch, max_steps=max_steps)
        if run is None:
            plain = Keeper(self, feed)
            plain.find_start()
            with closing(self.recorder):
                loop(plain).run()
            return history
        with run.hold(self.world), StopSignals() as signals:
            keeper = RunKeeper(self, feed, run, signals)
            keeper.open(run.identity or identify_fit(self, steps_per_epoch, max_steps, run.skip_steps))
            if self.world.on_main(run.is_finished):
                self._reopen_finished(run, keeper, history)
            else:
                with closing(self.recorder):
                    loop(keeper).run()
                self._finish(run)
                if number := max(self.world.gather(signals.received)):
                    raise Interrupted(number)  # It came too late to cut this run short, but the script must end.
        return history

    def evaluate(
        self, dataloader: Iterable[Any], *, on_batch: Callable[[Any, Any, Any], None] | None = None
    ) -> dict[str, float]:
        """The loss and each metric over all of the data. With several ranks, all of them must call this.

        `on_batch(X, y, output)` sees each batch that this rank scores.
        """
        if not self._is_compiled:
            raise NotCompiledError("Call compile(loss=...) before evaluate.")
        self.backend.begin()
        self._evaluation_metrics.reset()
        with self.world.in_touch():
            return evaluation.evaluate(self, dataloader, self._evaluation_metrics, on_batch)

    def predict(self, *inputs: Any, **kwargs: Any) -> Any:
        """The model's output in eval mode and without gradients. The mode is restored afterwards."""
        self.backend.begin()
        if self.to_model_device:
            inputs, kwargs = to_device((inputs, kwargs), self.backend.device)
        module = partial(self.backend.inference_module(), **kwargs)
        with evaluating(self.module):
            return self.objective.forward(module, inputs[0] if len(inputs) == 1 else inputs)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """The module's own methods, such as `to`, `parameters` and `state_dict`."""
            if name.startswith("_") or not callable(getattr(nn.Module, name, None)):
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

            def method(*args, **kwargs):
                result = getattr(self.module, name)(*args, **kwargs)
                return self if result is self.module else result

            return method

    def _check_fit(self, run: Run | None, **lengths: int | None) -> None:
        if not self._is_compiled or self.optimizer is None:
            raise NotCompiledError("Call compile(loss=..., optimizer=...) before fit.")
        for name, value in lengths.items():
            if value is not None or name == "epochs":
                _check_whole_number(name, value)
        if self.on_nonfinite == "rollback" and run is None:
            raise InputError('on_nonfinite="rollback" needs checkpoints to return to. Give fit a run_dir.')
        overrides = (getattr(getattr(owner, "train_step", None), "__code__", None) for owner in (self, self.module))
        if self.grad_accumulation_steps > 1 and any(
            code and "grad_accumulation_steps" in code.co_names for code in overrides
        ):
            console.warn(
                "train_step seems to divide by grad_accumulation_steps. Each micro-batch is weighted already, "
                "so hand loss_backward the plain mean loss."
            )

    def _open_feed(self, *, endless: bool, resumable: bool) -> Feed:
        def on_end() -> None:
            self.callbacks("on_dataloader_end")

        loader, accumulation = self.train_dataloader, self.grad_accumulation_steps
        if isinstance(loader, SeekableLoader):
            return SeekingFeed(loader, accumulation, self.world, endless=endless, on_end=on_end)
        return ReplayingFeed(
            lambda: self.train_dataloader, accumulation, self.world, endless=endless, on_end=on_end, resumable=resumable
        )

    def _set_length(self, steps_per_epoch: int | None, epochs: int, max_steps: int | None) -> None:
        self.steps_per_epoch = steps_per_epoch
        self.epochs = -(-max_steps // steps_per_epoch) if max_steps and steps_per_epoch else epochs
        self.total_steps = max_steps or (steps_per_epoch and steps_per_epoch * epochs)

    def _install_callbacks(self, own: list[Callback], validation_data: Any, run: Run | None) -> History:
        for callback in own:
            if not isinstance(callback, Callback):
                raise InputError(f"callbacks takes instances of Callback, not {callback!r}.")
        own = self._with_config_monitors(own)
        self.recorder = Recorder(self)
        history, self.run_log = History(), RunLog(run) if run else None
        first = [] if validation_data is None else [Validation(partial(self.evaluate, validation_data))]
        bar = [progress_bar(self.bar)] if self.verbose and self.bar else []
        last = [history, *as_list(self.run_log)]
        enabled, self.callbacks = (
            self.run_callbacks,
            CallbackList([*first, *bar, *own, *last], essential=[*first, *last]),
        )
        self.run_callbacks = enabled
        running = {type(callback).__name__ for callback in own if callback.run_callback and enabled}
        self.callbacks.on_every_rank = set.intersection(*self.world.gather(running))
        names = ["loss", *self.metrics.names]
        params = {"epochs": self.epochs, "steps": self.steps_per_epoch, "verbose": self.verbose, "metrics": names}
        for callback in self.callbacks:
            callback.set_trainer(self)
            callback.set_model(self.unwrap_model())
            callback.set_optimizer(self.optimizer)
            callback.set_scheduler(self.scheduler)
            callback.set_params(params)
        return history

    def _finish(self, run: Run) -> None:
        weights = self.backend.full_state_dict()
        self.world.on_main(lambda: run.save_model("final", weights))
        if self.run_log:
            self.run_log.write_summary("finished")

    def _reopen_finished(self, run: Run, keeper: RunKeeper, history: History) -> None:
        """Leave the model and the History as the finished run left them."""
        console.say(f"The run in {run.path} has already finished; there is nothing more to do.")
        if keeper.snapshot is not None:
            history.load_state_dict(keeper.snapshot.shared["callbacks"]["History-1"])
        self.backend.load_full_state_dict(read_weights(run.folder.path / "final" / WEIGHTS_FILE))


def _as_run(run_dir: PathLike | Run | None, save_steps: int | None) -> Run | None:
    if save_steps is not None:
        _check_whole_number("save_steps", save_steps)
    if run_dir is None:
        if save_steps is not None:
            raise InputError("save_steps needs a place for the checkpoints. Give fit a run_dir too.")
        return None
    run = run_dir if isinstance(run_dir, Run) else Run(run_dir, save_each_epoch=save_steps is None)
    run.save_steps = save_steps or run.save_steps
    return run


def _check_whole_number(name: str, value: Any) -> None:
    if not hasattr(value, "__index__") or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")


def _check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise InputError(f"{name} cannot be {value!r}. Choose from: {', '.join(map(repr, choices))}.")


def _check_optimizers(optimizer: Any, scheduler: Any, clip_grad_norm: float | None) -> None:
    for each in as_list(optimizer):
        if not hasattr(each, "param_groups"):
            raise InputError(f"optimizer must be an optimizer, such as AdamW(model.parameters()), not {each!r}.")
    for each in as_list(scheduler):
        if isinstance(each, ReduceLROnPlateau):
            raise InputError("torch's ReduceLROnPlateau needs a score. Use stoker's callback of that name instead.")
        if not hasattr(each, "step"):
            raise InputError(f"scheduler must have a step method, as get_scheduler's result has, not be {each!r}.")
    if clip_grad_norm is not None and not clip_grad_norm >= 0:
        raise InputError(
            f"clip_grad_norm must be a positive number, or None or 0 for no clipping, not {clip_grad_norm}."
        )
