"""compile, fit, evaluate and predict: the wiring around the engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from stoker.backends.base import Backend, device_of
from stoker.backends.blocks import recompute_blocks
from stoker.backends.choose import choose_backend
from stoker.backends.parallel import move_to_own_gpu
from stoker.backends.wrappers import unwrap
from stoker.callbacks.averaging import WeightAveraging
from stoker.callbacks.base import Callback
from stoker.callbacks.history import History
from stoker.callbacks.progress import progress_bar
from stoker.callbacks.run_log import RunLog
from stoker.callbacks.validation import Validation
from stoker.compat.aliases import accepts_aliases, view
from stoker.compat.mixin import CompatMixin
from stoker.data.loader import SeekableLoader
from stoker.engine.arguments import (
    check_backend,
    check_choice,
    check_loader,
    check_optimizers,
    check_schedules,
    check_weight_format,
    check_whole_number,
    named_loaders,
)
from stoker.engine.batches import as_list
from stoker.engine.callback_list import CallbackList
from stoker.engine.counting import Count
from stoker.engine.evaluation import Evaluation, evaluation_pass, mean_scores
from stoker.engine.feed import Feed, SeekingFeed
from stoker.engine.loop import Loop
from stoker.engine.metrics import Metrics
from stoker.engine.objective import Objective
from stoker.engine.prediction import predict_all
from stoker.engine.replaying_feed import ReplayingFeed
from stoker.engine.self_check import SelfCheck
from stoker.engine.state import Duration, FitState
from stoker.engine.update import MicroStep, Steps, dry_update
from stoker.run.checkpointing import CheckpointingLoop
from stoker.run.identity import Identity, identify_fit
from stoker.run.recorder import Recorder
from stoker.run.run import Run
from stoker.run.snapshot import Snapshot
from stoker.run.start import Start, open_run
from stoker.run.time_limit import TimeLimit
from stoker.runtime import clock, console
from stoker.runtime.device import to_device
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike
from stoker.runtime.modes import RunningStatistics, TrainingMode, evaluating, uncompiled
from stoker.runtime.randomness import forked_random
from stoker.runtime.signals import Interrupted, OutOfTime, StopSignals
from stoker.runtime.weights import WEIGHTS_FILE, read_weights
from stoker.runtime.world import World

_PRECISIONS = {False: "fp32", None: "fp32", True: "auto", "fp16": "fp16", "bf16": "bf16"}


class NotCompiledError(InputError, RuntimeError):
    """`fit` or `evaluate` came before `compile`."""


class Trainer(Steps, CompatMixin):
    """Trains any `nn.Module`. Batch size, accumulation and the number of devices change speed, never the result."""

    run_start: Start | None = None
    """How the latest fit began, if it has a run folder."""
    run_log: RunLog | None = None
    """The writer of the run folder's metrics, events and summary, during a fit that has one."""
    shows_progress: bool | None = None
    """Whether this rank prints during a fit. None leaves that to rank 0."""

    progress = view("fit_state.progress")
    steps_done = view("fit_state.progress.steps")
    """Steps completed, which is what files and flags call the step. It counts the update in `on_batch_end`."""
    skipped_steps = view("fit_state.progress.skipped")
    window = view("fit_state.window")
    data_seconds = view("fit_state.window.data_seconds")

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"A Trainer trains an nn.Module, not {type(module).__name__}.")
        super().__init__(module)
        self.fit_state = FitState()
        self.optimizer = None
        self.grad_accumulation_steps = 1
        self.stateful_metrics: frozenset[str] = frozenset()
        self.on_nonfinite = "stop"
        self.train_dataloader: Iterable[Any] = ()
        self.batch_size: int | None = None
        self.verbose = 1
        self._is_compiled = False

    @property
    def optimizer(self) -> Any:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, one_or_many: Any) -> None:
        self._optimizer = one_or_many
        self.optimizer_turns = {}
        self.backend.optimizers = as_list(one_or_many)

    @property
    def device(self) -> torch.device:
        return device_of(self.module)

    @device.setter
    def device(self, device: torch.device | str) -> None:
        self.module.to(device)

    @property
    def world(self) -> World:
        return self.backend.world

    def unwrap_model(self) -> nn.Module:
        """The user's own module, without the wrappers of torch.compile or a back end."""
        return unwrap(self.module)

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
        self_check: bool = True,
    ) -> None:
        """Say what to minimise, and how.

        What the loss is a mean over is measured on the first batch, unless `self_check` is off or `count` tells:
        a function of the batch or of (X, y), "examples", or "sum" for a loss that is not a mean.
        The optimizers of a list step together. Those of a dict take turns, each with a pass of its own over the update.
        """
        check_whole_number("grad_accumulation_steps", grad_accumulation_steps)
        check_choice("mixed_precision", mixed_precision, tuple(_PRECISIONS))
        check_choice("on_nonfinite", on_nonfinite, ("stop", "skip", "rollback"))
        turns = dict(optimizer) if isinstance(optimizer, Mapping) else {}
        optimizer = list(turns.values()) or optimizer
        scheduler = list(scheduler.values()) if isinstance(scheduler, Mapping) else scheduler
        check_optimizers(optimizer, scheduler, clip_grad_norm)
        if bar is not None:
            progress_bar(bar)  # An unknown style is refused now, not at fit.
        self.objective = Objective(self.unwrap_model(), loss, count)
        if activation_checkpointing:
            recompute_blocks(self.unwrap_model())
        self.backend = choose_backend(backend)
        if self.world.size > 1:
            move_to_own_gpu(loss)
        check_backend(self.backend, optimizer, mixed_precision, takes_turns=bool(turns))
        optimizer, scheduler = self.backend.complete(self.unwrap_model(), optimizer, scheduler)
        self.self_check = SelfCheck(self.objective, self.backend, is_on=self_check, moves_batches=to_model_device)
        self.metrics = Metrics(metrics, self.self_check, self.world)
        self._evaluation_metrics = Metrics(metrics, self.self_check, self.world)
        self.self_check.finds_targets = bool(self.metrics.builtin or self.metrics.whole_set)
        self.evaluation_step = Evaluation(self)
        self.optimizer = optimizer
        self.optimizer_turns = turns
        self.scheduler = scheduler
        self.bar = bar
        self.stateful_metrics = frozenset(
            [stateful_metrics] if isinstance(stateful_metrics, str) else stateful_metrics or ()
        )
        self.grad_accumulation_steps = grad_accumulation_steps
        self.mixed_precision = mixed_precision
        self.to_model_device = to_model_device
        self.on_nonfinite = on_nonfinite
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
        validation_data: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        run_dir: PathLike | Run | Start | None = None,
        save_steps: int | None = None,
        max_steps: int | None = None,
        eval_steps: int | None = None,
        time_limit: float | None = None,
    ) -> History:
        """Train for `epochs`, or for `max_steps` updates if that is given.

        With `run_dir` the run is checkpointed there, and the same call again continues it. So it does after
        `time_limit` seconds, within which the run is saved and the call returns.
        """
        limit = None if time_limit is None else TimeLimit.of_fit(time_limit, self.module, has_run=run_dir is not None)
        check_loader("fit", train_dataloader, self.objective.criterion, steps_per_epoch)
        validation = self._validation_of(validation_data, eval_steps)
        self._check_fit(
            has_run=run_dir is not None, epochs=epochs, steps_per_epoch=steps_per_epoch, max_steps=max_steps
        )
        self.backend.begin()
        self.backend.clear_gradients()
        self.train_dataloader = train_dataloader
        self.verbose = verbose
        self.batch_size = getattr(train_dataloader, "batch_size", None)
        self.backend.check_batch_size(self.batch_size)
        feed = self._open_feed(endless=steps_per_epoch is not None, resumable=run_dir is not None)
        duration = Duration.of(epochs, steps_per_epoch, max_steps, None if steps_per_epoch else feed.steps_per_pass())
        check_schedules(self.scheduler, duration.epochs, duration.total_steps)
        with _opened(run_dir, save_steps, self.world) as start:
            self.run_start = start
            self._refuse_restart(start)
            self.fit_state = FitState(duration, self._progress_to_start_from(duration))
            history = self._install_callbacks(as_list(callbacks), validation)
            settings = (self, self.fit_state, feed, self.on_nonfinite, self.stateful_metrics)
            if start is None:
                self._run_loop(Loop(*settings))
                return history
            identity = start.identity or self._identify_fit(start.run)
            self.world.on_main(lambda: start.register(identity, feed.size))
            if start.kind == "finished":
                self._reopen_finished(start, Loop(*settings))
                return history
            with StopSignals() as signals, suppress(OutOfTime):
                self._run_loop(CheckpointingLoop(*settings, start, identity, signals, limit))
                self._finish(start.run)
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
        check_loader("evaluate", dataloader, self.objective.criterion)
        options = {"quiet": not self.verbose, "without_targets": on_batch is not None}
        with evaluation_pass(self, dataloader, **options) as results:
            return mean_scores(results, self._evaluation_metrics, self.world, on_batch)

    def predict(self, *inputs: Any, **kwargs: Any) -> Any:
        """The model's output in eval mode and without gradients. The mode is restored afterwards.

        For a DataLoader it is every example's output, in order and joined on the host. All ranks must then call this.
        """
        self.backend.begin()
        if len(inputs) == 1 and isinstance(inputs[0], DataLoader):
            return predict_all(self, inputs[0], kwargs, quiet=not self.verbose)
        if self.to_model_device:
            inputs, kwargs = to_device((inputs, kwargs), self.backend.device)
        module = partial(self.backend.inference_module(), **kwargs)
        with evaluating(self.module):
            return self.objective.forward(module, inputs[0] if len(inputs) == 1 else inputs)

    def dry_step(self, batches: Sequence[Any], *, step_optimizer: bool = False) -> float:
        """Run one update's forward and backward passes, to measure time or memory. All ranks must call this.

        No callback is called, and gradients, modes, running statistics and random generators are left as they were.

        Args:
            batches: This rank's micro-batches of the update.
            step_optimizer: Also step the optimizers and schedulers. That does change the weights.

        Returns:
            The seconds that the optimizers' step took, or 0.0 without one.

        Example:
            >>> trainer.dry_step([next(iter(loader))])
        """
        backend = self.backend
        modes = [(module, module.training) for module in backend.module.modules()]
        statistics = RunningStatistics(backend.module)
        loss_scale = backend.state_dict()
        callbacks, self.callbacks = self.callbacks, CallbackList()
        TrainingMode(backend.module)
        try:
            with forked_random(), uncompiled():
                window = self.self_check.plan(batches)
                if not (window and window.parts):
                    return 0.0
                is_finite = dry_update(window, self)
                began = clock.now()
                if step_optimizer and is_finite:
                    self.step()
                    if self.device.type != "cpu":
                        torch.accelerator.synchronize()
                backend.update_loss_scale(overflowed=False)
                return clock.now() - began if step_optimizer and is_finite else 0.0
        finally:
            self.callbacks = callbacks
            self.last_micro_step = MicroStep()
            self.metrics.reset()
            backend.clear_gradients()
            backend.load_state_dict(loss_scale)
            statistics.put_back()
            for module, was_training in modes:
                module.training = was_training

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """The module's own methods, such as `to`, `parameters` and `state_dict`."""
            if name.startswith("_") or not callable(getattr(nn.Module, name, None)):
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

            def method(*args, **kwargs):
                result = getattr(self.module, name)(*args, **kwargs)
                return self if result is self.module else result

            return method

    def _check_fit(self, *, has_run: bool, **lengths: int | None) -> None:
        if not self._is_compiled or self.optimizer is None:
            raise NotCompiledError("Call compile(loss=..., optimizer=...) before fit.")
        for name, value in lengths.items():
            if value is not None or name == "epochs":
                check_whole_number(name, value)
        check_weight_format(self.backend)
        if self.on_nonfinite == "rollback" and not has_run:
            raise InputError('on_nonfinite="rollback" needs checkpoints to return to. Give fit a run_dir.')
        if hasattr(self.unwrap_model(), "training_step") and not self.override("train_step"):
            console.warn("training_step is not called. Give compile its loss, or move it to train_step(X, y).")
        overrides = (getattr(getattr(owner, "train_step", None), "__code__", None) for owner in (self, self.module))
        if self.grad_accumulation_steps > 1 and any(
            code and "grad_accumulation_steps" in code.co_names for code in overrides
        ):
            console.warn(
                "train_step seems to divide by grad_accumulation_steps. Each micro-batch is weighted already, "
                "so hand loss_backward the plain mean loss."
            )

    def _validation_of(self, validation_data: Any, eval_steps: int | None) -> Validation | None:
        if eval_steps is not None:
            check_whole_number("eval_steps", eval_steps)
            if validation_data is None:
                raise InputError("eval_steps needs something to score. Give fit validation_data too.")
        if validation_data is None:
            return None
        loaders = named_loaders(validation_data, self.objective.criterion)

        def evaluate() -> dict[str, float]:
            scores = {prefix: self.evaluate(loader) for prefix, loader in loaders.items()}
            return {prefix + name: value for prefix in scores for name, value in scores[prefix].items()}

        return Validation(evaluate, every_steps=eval_steps or 0)

    def _open_feed(self, *, endless: bool, resumable: bool) -> Feed:
        def on_end() -> None:
            self.callbacks("on_dataloader_end")

        loader = self.train_dataloader
        accumulation = self.grad_accumulation_steps
        if isinstance(loader, SeekableLoader):
            return SeekingFeed(loader, accumulation, self.world, endless=endless, on_end=on_end)
        return ReplayingFeed(
            lambda: self.train_dataloader, accumulation, self.world, endless=endless, on_end=on_end, resumable=resumable
        )

    def _refuse_restart(self, start: Start | None) -> None:
        if start and start.kind == "new" and self.steps_done and self.world.on_main(start.run.folder.exists):
            raise InputError(
                f"{start.run.path} has no checkpoint, and this Trainer has already changed its model, so the run "
                "cannot start over. Build the model and the optimizer anew, or choose another run_dir to train on."
            )

    def _identify_fit(self, run: Run) -> Identity:
        duration = self.fit_state.duration
        batches = self.grad_accumulation_steps * self.world.size
        settings = {
            "epochs": duration.epochs,
            "steps_per_epoch": duration.epoch_length,
            "max_steps": duration.max_steps,
            "skip_steps": list(run.skip_steps),
            "examples_per_update": self.batch_size and self.batch_size * batches,
            "batches_per_update": batches,
        }
        return identify_fit(self, self.train_dataloader, settings, follows_device=self.mixed_precision is True)

    def _run_loop(self, loop: Loop) -> None:
        with console.speaking(self.shows_progress), closing(self.fit_recorder):
            loop.run()
        self.resume_epoch = self.resume_step = 0  # They have served; a later fit starts at its beginning.

    def _install_callbacks(self, own: list[Callback], validation: Validation | None) -> History:
        for callback in own:
            if not isinstance(callback, Callback):
                raise InputError(f"callbacks takes instances of Callback, not {callback!r}.")
        own = self._with_config_monitors(own)
        own = sorted(own, key=lambda callback: not isinstance(callback, WeightAveraging))  # The others read it.
        self.fit_recorder = Recorder(self)
        history = History()
        self.run_log = RunLog(self.run_start) if self.run_start else None
        first = as_list(validation)
        bar = [progress_bar(self.bar)] if self.verbose and self.bar else []
        last = [history, *as_list(self.run_log)]
        enabled = self.run_callbacks
        self.callbacks = CallbackList([*first, *bar, *own, *last], essential=[*first, *last])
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
        self.world.on_main(lambda: run.save_model("final", weights, self.unwrap_model()))
        if self.run_log:
            self.run_log.write_summary("finished")

    def _reopen_finished(self, start: Start, loop: Loop) -> None:
        """Leave the model, the loss, the optimizers and the callbacks as the finished run left them."""
        console.say(f"The run in {start.run.path} has already finished; there is nothing more to do.")
        if start.checkpoint:
            snapshot = Snapshot(start.checkpoint)
            snapshot.progress.finished = True
            self.fit_state.progress = snapshot.progress
            snapshot.restore(loop)
        self.backend.load_full_state_dict(read_weights(start.run.folder.path / "final" / WEIGHTS_FILE))


def _opened(
    run_dir: PathLike | Run | Start | None, save_steps: int | None, world: World
) -> AbstractContextManager[Start | None]:
    """The run of a fit. A command has opened its own already."""
    if save_steps is not None:
        check_whole_number("save_steps", save_steps)
        if run_dir is None:
            raise InputError("save_steps needs a place for the checkpoints. Give fit a run_dir too.")
    if run_dir is None or isinstance(run_dir, Start):
        return nullcontext(run_dir)
    run = run_dir if isinstance(run_dir, Run) else Run(run_dir, save_each_epoch=save_steps is None)
    run.save_steps = save_steps or run.save_steps
    return open_run(run, world)
