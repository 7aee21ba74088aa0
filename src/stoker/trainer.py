"""compile, fit, evaluate and predict. `fit` sets a run up, and `engine/loop.py` runs it."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from math import isfinite
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from stoker.backends.base import Backend, device_of
from stoker.backends.blocks import recompute_blocks
from stoker.backends.choose import choose_backend
from stoker.backends.parallel import move_to_own_gpu
from stoker.backends.wrappers import unwrap
from stoker.callbacks.base import Callback
from stoker.callbacks.history import History
from stoker.callbacks.progress import progress_bar
from stoker.callbacks.run_log import RunLog
from stoker.callbacks.validation import Validation
from stoker.data.loader import SeekableLoader
from stoker.engine.arguments import check_choice, check_loader, check_whole_number, first_batch_at_hand, named_loaders
from stoker.engine.batches import as_list
from stoker.engine.callback_list import CallbackList
from stoker.engine.counting import Count
from stoker.engine.data_iterators import DataIterator, ReplayingIterator, SeekingIterator
from stoker.engine.evaluation import EvaluationLoop, predict_all
from stoker.engine.loop import Loop, Steps
from stoker.engine.metrics import Metrics
from stoker.engine.objective import Objective
from stoker.engine.optimizers import (
    ScheduleFree,
    check_backend,
    check_optimizers,
    check_schedule_has_not_ended,
    check_schedules,
    check_weight_format,
    outlasts,
)
from stoker.engine.self_check import SelfCheck
from stoker.engine.state import Checkpointer, Duration, FitState
from stoker.engine.step_view import MicroStep
from stoker.run.checkpointer import RunCheckpointer, TimeLimit
from stoker.run.identity import Identity, identify_fit
from stoker.run.recorder import Recorder
from stoker.run.run import Run
from stoker.run.snapshot import Snapshot
from stoker.run.start import Start, open_run
from stoker.run.weight_files import WeightFiles
from stoker.runtime import clock, console
from stoker.runtime.aliases import accepts_aliases, view
from stoker.runtime.device import to_device
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike
from stoker.runtime.modes import evaluating, uncompiled
from stoker.runtime.randomness import forked_random
from stoker.runtime.signals import Interrupted, OutOfTime, StopSignals
from stoker.runtime.weights import WEIGHTS_FILE, read_weights
from stoker.runtime.world import World

_PRECISIONS = {False: "fp32", None: "fp32", True: "auto", "fp16": "fp16", "bf16": "bf16"}


class NotCompiledError(InputError, RuntimeError):
    """`fit` or `evaluate` came before `compile`."""


class Trainer(Steps, WeightFiles):
    """Trains any `nn.Module`: `compile` says what to minimise, and `fit` runs the loop.

    A step is one optimizer update, however many micro-batches and ranks share it. A subclass may override
    `train_step`, `eval_step`, `predict_step`, `loss_backward` and `step`.

    Args:
        module: The model. It is trained in place.

    Example:
        >>> trainer = Trainer(net)
        >>> trainer.compile(nn.CrossEntropyLoss(), torch.optim.AdamW(net.parameters()), metrics=["acc"])
        >>> history = trainer.fit(loader, epochs=5, validation_data=val_loader, run_dir="runs/a")
    """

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
    accumulation_group = view("fit_state.group")
    data_seconds = view("fit_state.group.data_seconds")
    global_step = view("fit_state.position.global_step")
    local_step = view("fit_state.position.local_step")
    epoch = view("fit_state.position.epoch")
    epochs = view("fit_state.duration.epochs")
    steps_per_epoch = view("fit_state.duration.steps_per_epoch")
    total_steps = view("fit_state.duration.total_steps")
    stop_training = view("fit_state.should_stop")

    train_X = view("last_micro_step.X")
    train_y = view("last_micro_step.y")
    output = view("last_micro_step.output")
    loss = view("last_micro_step.loss")
    loss_detail = view("last_micro_step.detail")

    criterion = view("objective.criterion")
    clip_grad_norm = view("backend.max_grad_norm")
    run_callbacks = view("callbacks.enabled")
    largest_evaluation_batch = view("evaluation_loop.largest_batch")

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"A Trainer trains an nn.Module, not {type(module).__name__}.")
        super().__init__(module)
        self.fit_state = FitState()
        self.optimizer = None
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
        self.schedule_free.eval()
        self.schedule_free = ScheduleFree(self.backend.optimizers)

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
        """The user's own module, without the wrappers of torch.compile or a back end.

        Example:
            >>> trainer.unwrap_model().save_pretrained("model")
        """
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
        scheduler_interval: str | None = None,
    ) -> None:
        """Say what to minimise, and how.

        Args:
            loss: `loss(output, y)` gives a tensor, a dict with "loss" and further terms, or a tuple. With None, the
                model's own `.loss` is used.
            optimizer: One, a list whose members step together, or a dict whose members take turns, as a GAN's do.
            scheduler: One learning-rate scheduler, or a list.
            clip_grad_norm: The largest norm of an update's gradient. None or 0 is off.
            mixed_precision: False, True for the device's best, "fp16" or "bf16".
            metrics: Names such as "acc" or "f1", `{name: function}`, torchmetrics objects, or a list of these.
            stateful_metrics: Names that show their latest value instead of a mean.
            grad_accumulation_steps: How many batches make one update, on each rank.
            bar: "keras", "tqdm", "progressbar2" or None.
            to_model_device: Move each batch to the model's device.
            count: What the loss is a mean over: "examples", "sum", or a function of the batch or of (X, y).
                "whole_batch" takes the loss once, on the outputs of all micro-batches and ranks. With None, a test on
                the first batch decides.
            backend: "auto", "ddp", "fsdp", "accelerate" or "deepspeed".
            on_nonfinite: What follows a NaN or an infinity: "stop", "skip" or "rollback".
            activation_checkpointing: Run each block again in the backward pass, to save memory.
            self_check: False leaves out the test of a loss that the model or `train_step` makes, and never stops.
            scheduler_interval: Step the schedulers after each "step" or each "epoch". None is "step", but refuses a
                schedule that seems to count epochs.

        Example:
            >>> trainer.compile(nn.MSELoss(), optimizer, clip_grad_norm=1.0, grad_accumulation_steps=4)
        """
        check_choice("scheduler_interval", scheduler_interval, (None, "step", "epoch"))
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
        self.self_check = SelfCheck(self, is_on=self_check, is_for_training=True)
        self.metrics = Metrics(metrics, self.self_check, self.world)
        self.self_check.finds_targets = self.metrics.needs_targets
        self.evaluation_loop = EvaluationLoop(self, metrics, self_check=self_check)
        self.optimizer = optimizer
        self.optimizer_turns = turns
        self.scheduler = scheduler
        self.scheduler_interval = scheduler_interval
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

        Args:
            train_dataloader: Any iterable of batches. A batch is (X, y), or a dict that the model takes as keywords.
            steps_per_epoch: Make an epoch this many updates. The loader then carries on across epochs.
            epochs: How many epochs to train for.
            callbacks: One `Callback`, or a list.
            verbose: 0 hides the progress bar.
            validation_data: A loader, or a dict of loaders by name, to score after each epoch.
            run_dir: A folder or a `Run` to checkpoint in. The same call again continues the run.
            save_steps: Save a checkpoint every so many updates, in place of after each epoch.
            max_steps: Stop after this many updates, whatever `epochs` is.
            eval_steps: Also score `validation_data` every so many updates.
            time_limit: Seconds within which the run is saved and the call returns, finished or not.

        Returns:
            The logs of each epoch.

        Example:
            >>> trainer.fit(loader, epochs=5, validation_data=val_loader, run_dir="runs/a").history["val_loss"]
        """
        limit = None if time_limit is None else TimeLimit.of_fit(time_limit, self.module, has_run=run_dir is not None)
        check_loader("fit", train_dataloader, self.criterion, steps_per_epoch)
        self._check_fit(
            has_run=run_dir is not None, epochs=epochs, steps_per_epoch=steps_per_epoch, max_steps=max_steps
        )
        validation = self._validation_of(validation_data, eval_steps)
        self.backend.begin()
        self.backend.clear_gradients()
        self.train_dataloader = train_dataloader
        self.verbose = verbose
        self.batch_size = getattr(train_dataloader, "batch_size", None)
        self.backend.check_batch_size(self.batch_size)
        data = self._open_data(endless=steps_per_epoch is not None, resumable=run_dir is not None)
        duration = Duration.of(epochs, steps_per_epoch, max_steps, None if steps_per_epoch else data.steps_in_data())

        with _opened(run_dir, save_steps, self.world) as start:
            self.fit_state = state = self._state_to_start_from(duration, start)
            self.prepare_updates(is_split=self._splits_updates(), is_resumable=start is not None)
            self.evaluation_loop.may_score_by_batch = True
            identity = None
            if start:
                start, identity = (start, start.identity) if start.identity else self._identify_fit(start)
            self.run_start = start
            history = self._install_callbacks(as_list(callbacks), validation)
            if start is None or identity is None:
                self._run(Loop(self, state, data, Checkpointer(state, self.world)))
                return history

            self.world.on_main(lambda: start.register(identity, data.size))
            if start.kind == "finished":
                self._reopen_finished(start, data)
                return history
            with StopSignals() as signals, suppress(OutOfTime):
                self._run(Loop(self, state, data, RunCheckpointer(self, state, data, start, identity, signals, limit)))
                self._save_final_model(start.run)
            if number := max(self.world.gather(signals.received)):
                raise Interrupted(number)  # It came too late to cut this run short, but the script must end.
        return history

    def evaluate(
        self, dataloader: Iterable[Any], *, on_batch: Callable[[Any, Any, Any], None] | None = None
    ) -> dict[str, float]:
        """The loss and each metric over all of the data. With several ranks, all of them must call this.

        Args:
            dataloader: Any iterable of batches.
            on_batch: `on_batch(X, y, output)` sees each batch that this rank scores.

        Example:
            >>> trainer.evaluate(val_loader)
            {'loss': 0.31, 'acc': 0.92}
        """
        if not self._is_compiled:
            raise NotCompiledError("Call compile(loss=...) before evaluate.")
        self.backend.begin()
        check_loader("evaluate", dataloader, self.criterion)
        return self.evaluation_loop.scores(dataloader, quiet=not self.verbose, on_batch=on_batch)

    def predict(self, *inputs: Any, **kwargs: Any) -> Any:
        """What `predict_step` makes of the inputs, in eval mode and without gradients. The mode is restored afterwards.

        Args:
            *inputs: The model's arguments. Or a DataLoader, for every example's output, in order and joined on the
                host. All ranks must then call this.
            **kwargs: Keywords for the model.

        Example:
            >>> trainer.predict(test_loader).argmax(-1)
        """
        self.backend.begin()
        if len(inputs) == 1 and isinstance(inputs[0], DataLoader):
            return predict_all(self, inputs[0], kwargs, quiet=not self.verbose)
        if self.to_model_device:
            inputs, kwargs = to_device((inputs, kwargs), self.backend.device)
        X = inputs[0] if len(inputs) == 1 else inputs
        with self.schedule_free.evaluating(), evaluating(self.module):
            return self.objective.without_gradients(lambda: self.predict_step(X, **kwargs))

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
        loss_scale = backend.state_dict()
        callbacks, self.callbacks = self.callbacks, CallbackList()
        self.prepare_updates(is_split=len(batches) > 1 or self._splits_updates())
        try:
            with forked_random(own=self.own_generators), uncompiled():
                group = self.self_check.plan_update(batches, step=0)
                if not (group and group.count):
                    return 0.0
                self.accumulate_gradients(group)
                seconds = 0.0
                if step_optimizer and isfinite(self.grad_norm):
                    began = clock.now()
                    self.step()
                    if self.device.type != "cpu":
                        torch.accelerator.synchronize()
                    seconds = clock.now() - began
                backend.update_loss_scale(overflowed=False)
                return seconds
        finally:
            self.callbacks = callbacks
            self.last_micro_step = MicroStep()
            self.metrics.reset()
            backend.clear_gradients()
            backend.load_state_dict(loss_scale)
            self.running_statistics.put_back()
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
        if self.on_nonfinite == "rollback" and not has_run:
            raise InputError('on_nonfinite="rollback" needs checkpoints to return to. Give fit a run_dir.')
        if hasattr(self.unwrap_model(), "training_step") and not self.override("train_step"):
            console.say("training_step is not called. To train with it, move it to train_step(X, y).")

    def _splits_updates(self) -> bool:
        splits_itself = getattr(self.train_dataloader, "global_batch_size", None) is not None
        return self.grad_accumulation_steps > 1 or self.world.size > 1 or splits_itself

    def _validation_of(self, validation_data: Any, eval_steps: int | None) -> Validation | None:
        if eval_steps is not None:
            check_whole_number("eval_steps", eval_steps)
            if validation_data is None:
                raise InputError("eval_steps needs something to score. Give fit validation_data too.")
        if validation_data is None:
            return None
        loaders = named_loaders(validation_data, self.criterion)
        self.evaluation_loop.choose_step()
        for batch in filter(lambda batch: isinstance(batch, tuple | list), map(first_batch_at_hand, loaders.values())):
            self.inputs_and_labels(batch, "eval_step")  # A form that cannot be scored fails now, not after an epoch.

        def evaluate() -> dict[str, float]:
            scores = {prefix: self.evaluate(loader) for prefix, loader in loaders.items()}
            return {prefix + name: value for prefix in scores for name, value in scores[prefix].items()}

        return Validation(evaluate, every_steps=eval_steps or 0)

    def _open_data(self, *, endless: bool, resumable: bool) -> DataIterator:
        def on_end() -> None:
            self.callbacks("on_dataloader_end")

        loader = self.train_dataloader
        accumulation = self.grad_accumulation_steps
        if isinstance(loader, SeekableLoader):
            return SeekingIterator(loader, accumulation, self.world, endless=endless, on_end=on_end)
        return ReplayingIterator(
            lambda: self.train_dataloader, accumulation, self.world, endless=endless, on_end=on_end, resumable=resumable
        )

    def _state_to_start_from(self, duration: Duration, start: Start | None) -> FitState:
        """Refuses what would make a new run go wrong. One that is under way keeps its recipe."""
        state = FitState(duration, self._progress_to_start_from(duration))
        if start and start.kind in ("resume", "finished"):
            return state
        if start and start.kind == "new" and self.steps_done and self.world.on_main(start.run.folder.exists):
            raise InputError(
                f"{start.run.path} has no checkpoint, and this Trainer has already changed its model, so the run "
                "cannot start over. Build the model and the optimizer anew, or choose another run_dir to train on."
            )
        check_weight_format(self.backend, is_deliberate=not self.self_check.is_on)
        if self.scheduler_interval is None:
            check_schedules(self.scheduler, duration.epochs, duration.total_steps)
            if not (state.progress.steps or state.progress.finished or (start and start.checkpoint)):
                check_schedule_has_not_ended(self.scheduler, self.backend.optimizers)
        return state

    def _identify_fit(self, start: Start) -> tuple[Start, Identity]:
        """What makes this fit the same run as a stored one. More epochs or steps make it go on."""
        duration = self.fit_state.duration
        batches = self.grad_accumulation_steps * self.world.size
        settings = {
            "epochs": duration.epochs,
            "steps_per_epoch": duration.epoch_length,
            "max_steps": duration.max_steps,
            "skip_steps": list(start.run.skip_steps),
            "examples_per_update": self.batch_size and self.batch_size * batches,
            "batches_per_update": batches,
        }
        identity = identify_fit(self, self.train_dataloader, settings, follows_device=self.mixed_precision is True)
        if not (start.kind in ("resume", "finished") and start.checkpoint and identity.is_longer_than(start.config)):
            return start, identity
        length = duration.epochs if self.scheduler_interval == "epoch" else duration.total_steps or sys.maxsize
        if not all(outlasts(scheduler, length) for scheduler in as_list(self.scheduler)):
            raise InputError(
                f"The run in {start.run.path} cannot go on for longer, since its schedule would end first. "
                "Give a longer schedule to a fork: run_dir=Run(NEW, fork=OLD)."
            )
        identity = replace(identity, may_change=identity.may_change | {"epochs", "max_steps"})
        return replace(start, kind="resume", is_lengthened=True), identity

    def _run(self, loop: Loop) -> None:
        with console.speaking(self.shows_progress), closing(self.fit_recorder):
            loop.run()
        self.resume_epoch = self.resume_step = 0  # They have served; a later fit starts at its beginning.

    def _install_callbacks(self, own: list[Callback], validation: Validation | None) -> History:
        for callback in own:
            if not isinstance(callback, Callback):
                raise InputError(f"callbacks takes instances of Callback, not {callback!r}.")
        self.fit_recorder = Recorder(self)
        history = History()
        self.run_log = RunLog(self.run_start) if self.run_start else None
        # The user's callbacks find the validation's scores in the logs, and what they add to those is recorded.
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

    def _save_final_model(self, run: Run) -> None:
        weights = self.backend.full_state_dict()
        self.world.on_main(lambda: run.save_model("final", weights, self.unwrap_model()))
        if self.run_log:
            self.run_log.write_summary("finished")

    def _reopen_finished(self, start: Start, data: DataIterator) -> None:
        """Leave the model, the loss, the optimizers and the callbacks as the finished run left them."""
        console.say(f"The run in {start.run.path} has already finished; there is nothing more to do.")
        if start.checkpoint:
            snapshot = Snapshot(start.checkpoint)
            snapshot.progress.finished = True
            self.fit_state.progress = snapshot.progress
            snapshot.restore(self, data)
        self.schedule_free.eval()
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
