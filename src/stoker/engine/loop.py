"""The training loop and its step. Read from the top: a fit, an epoch, a step, an update, `optimizer.step()`.

Loop.run -> run_epoch -> run_step -> Steps.make_update -> accumulate_gradients -> train_step, and then step

`Trainer` inherits from `Steps`, so `steps` here is the trainer, and a user's subclass can override its methods.
"""

import time
import warnings
from collections.abc import Callable
from functools import cache
from math import isfinite
from typing import Any

import torch
from torch import Tensor, nn

from stoker.backends.base import Backend
from stoker.backends.wrappers import unwrap
from stoker.engine.batches import SEQUENCES, as_list
from stoker.engine.callback_list import CallbackList
from stoker.engine.counting import AccumulationGroup
from stoker.engine.data_iterators import DataIterator
from stoker.engine.metrics import Metrics
from stoker.engine.objective import Objective
from stoker.engine.optimizers import Closure, ScheduleFree, closure_use
from stoker.engine.overrides import TrainStepWatch
from stoker.engine.self_check import SelfCheck
from stoker.engine.state import Checkpointer, FitState, Position, UnfinishedHooks
from stoker.engine.step_view import MicroStep, Outcome
from stoker.engine.totals import Readings, Totals, means, merge
from stoker.engine.trial import Trial, loss_of
from stoker.engine.turns import update_in_turns
from stoker.engine.two_passes import TwoPasses
from stoker.optim.schedules import Schedule
from stoker.runtime import console
from stoker.runtime.device import to_device
from stoker.runtime.errors import InputError, NonFiniteError
from stoker.runtime.modes import RunningStatistics, TrainingMode
from stoker.runtime.randomness import generators_in, random_state, set_random_state

MOST_SKIPS_IN_A_ROW = 100
_NEW_FORM = "/new form of the loss"
"""Travels with the totals, so that all ranks hear of it without another exchange."""

Logs = dict[str, Any]

_has_accelerator = cache(torch.accelerator.is_available)


class Loop:
    """Runs epochs of steps from wherever `state` stands."""

    def __init__(self, steps: "Steps", state: FitState, data: DataIterator, checkpointer: Checkpointer) -> None:
        self.steps = steps
        self.state = state
        self.data = data
        self.checkpointer = checkpointer
        self.callbacks = steps.callbacks
        self.world = steps.backend.world
        self.skips_in_a_row = 0
        self.has_seen_targets = False

    def run(self) -> None:
        logs: Logs = {}
        try:
            with self.world.detecting_lost_ranks():
                self._mark_position()
                self.callbacks("on_train_begin", logs)
                self._restore()
                while not self.state.progress.finished:
                    try:
                        with self.checkpointer.guarding_epoch():  # It saves the run if an error ends the epoch.
                            logs = self.run_epoch()
                    except NonFiniteError as error:
                        self.callbacks("on_rollback", self.checkpointer.roll_back_or_raise(error))
                        self._restore()
                self._check_ending()
                self.steps.schedule_free.eval()
                self.callbacks("on_before_train_end")
                self.callbacks("on_train_end", logs)
        except BaseException as error:
            self.callbacks("on_train_abort", error)
            raise

    def run_epoch(self) -> Logs:
        state = self.state
        progress, duration = state.progress, state.duration
        if unfinished := state.unfinished_hooks:
            self._finish_hooks(unfinished)
            if unfinished.hook == "on_epoch_end":
                return unfinished.logs
        if not progress.in_epoch:
            progress.begin_epoch()
            self._begin_epoch()

        self._agree_to_stop()
        while not (state.should_stop or duration.has_no_step_left(progress) or duration.ends_epoch(progress)):
            if not self._try_step():
                self._end_data()
                break
            self._after_step()

        is_cut_short = state.should_stop or (duration.has_no_step_left(progress) and not duration.ends_epoch(progress))
        progress.finished = state.should_stop or duration.is_last_epoch(progress)
        logs = self._epoch_logs()
        if not is_cut_short:
            self._step_schedulers_of("epoch")
        self._end_epoch(logs, is_cut_short)
        return logs

    def _try_step(self) -> bool:
        """Take the next step, again in smaller micro-batches if memory runs out. False if the data has ended."""
        while True:
            self.checkpointer.before_step()
            if self.checkpointer.leaves_out(self.state.progress.steps + 1):
                return self._leave_out_step()
            try:
                return self.run_step()
            except Exception as error:
                if not self.checkpointer.make_room(error):
                    raise
            self.checkpointer.undo_step()

    def run_step(self) -> bool:
        steps, progress = self.steps, self.state.progress
        asked = time.perf_counter()
        batches = self.data.next_batches()
        data_seconds = time.perf_counter() - asked

        previous = self.state.position
        position = self._mark_position()  # A loss under test may read `global_step`.
        logs: Logs = {}
        batches = steps.prepare_batches(batches, logs)  # GRPO samples its answers here.
        group = steps.self_check.plan_update(batches, progress.steps)  # Counts the targets of each micro-batch.
        if group is None:
            self.state.position = previous
            return False
        if not group.count:
            self._pass_over({"skipped": "no targets"} | logs)
            return True
        group.data_seconds = data_seconds
        self.state.group = group

        logs |= {"size": group.examples, "lr": self._learning_rate()}
        self.callbacks("on_batch_begin", position.global_step, position.local_step, logs)
        steps.training_mode.restore()  # A callback may have left the model in eval mode, or set the learning rate.
        logs["lr"] = self._learning_rate()

        outcome = self._update(group, logs) if self.has_seen_targets else self._first_update(group, logs)
        progress.count_step(applied=outcome.applied)
        if outcome.applied:
            self.skips_in_a_row = 0
            progress.scheduler_steps += steps.scheduler_interval != "epoch"
            progress.last_values = dict(logs)
            merge(progress.epoch_totals, [outcome.totals])
            self.callbacks("on_after_update", logs)
        else:
            logs["skipped"] = f"non-finite {outcome.nonfinite}" if outcome.nonfinite else "fp16 overflow"
        self.callbacks("on_batch_end", position.global_step, position.local_step, logs)
        if outcome.nonfinite:
            self._act_on_nonfinite(outcome.nonfinite)
        self.callbacks("on_step_end", progress.steps, logs)
        return True

    def _update(self, group: AccumulationGroup, logs: Logs) -> Outcome:
        steps = self.steps
        return update_in_turns(steps, group, logs) if steps.optimizer_turns else steps.make_update(group, logs)

    def _first_update(self, group: AccumulationGroup, logs: Logs) -> Outcome:
        self.has_seen_targets = True
        console.record(self.steps.self_check.description)
        with self.steps.training_mode.finding_teachers():
            return self._update(group, logs)

    def _after_step(self) -> None:
        self.callbacks("on_after_step", self.state.progress.steps)
        self.checkpointer.after_step()  # The ranks agree here on whether to stop, and whether to save.

    def _leave_out_step(self) -> bool:
        """As `run_step`, but only the data, the schedule and the step number move on."""
        if not self.data.skip_batches():
            return False
        self._pass_over({"skipped": "left out"})
        return True

    def _pass_over(self, logs: Logs) -> None:
        if logs["skipped"] != "no targets":  # Such a batch is as if it had not been there.
            self._step_schedulers_of("step")
        self._mark_position()
        self.state.progress.count_step(applied=False)
        self.callbacks("on_step_end", self.state.progress.steps, logs)

    def _restore(self) -> None:
        """Get ready to go on from where `state` stands."""
        progress = self.state.progress
        if progress.in_epoch and not progress.finished:
            self._begin_epoch()  # Stored state is loaded after this, so a hook that runs once per epoch counts once.
        if not self.checkpointer.restore() and not progress.finished:
            self.data.fast_forward(progress)
        self.steps.schedule_free.train()
        self.checkpointer.before_training()

    def _finish_hooks(self, unfinished: UnfinishedHooks) -> None:
        """Call the callbacks that an error kept from seeing the end of a step or an epoch."""
        state, progress = self.state, self.state.progress
        state.unfinished_hooks = None
        state.position = Position(progress.steps - 1, max(progress.steps_in_epoch - 1, 0), progress.epoch)
        state.should_stop = unfinished.should_stop
        with self.callbacks.leaving_out(unfinished.seen):
            if unfinished.hook == "on_epoch_end":
                progress.finished = unfinished.finished
                self._end_epoch(unfinished.logs, unfinished.is_cut_short)
                return
            self.callbacks("on_step_end", progress.steps, unfinished.logs)
        self._after_step()

    def _begin_epoch(self) -> None:
        position = self._mark_position()
        self.steps.metrics.reset()
        self.callbacks("on_epoch_begin", position.global_step, position.epoch, {})
        self.steps.training_mode.refresh()
        self.steps.self_check.notice_changes()

    def _end_data(self) -> None:
        progress = self.state.progress
        if not progress.steps_in_epoch:
            raise self.data.empty_epoch_error()
        if progress.skipped == progress.steps and not (self.has_seen_targets or progress.scheduler_steps):
            raise InputError("No batch has a target, so no update was made. Check that the labels are not all masked.")
        self.data.end_epoch()

    def _epoch_logs(self) -> Logs:
        progress = self.state.progress
        latest = {name: value for name, value in progress.last_values.items() if name in self.steps.stateful_metrics}
        learning_rate = progress.last_values.get("lr", self._learning_rate())
        return means(progress.epoch_totals) | self.steps.metrics.compute() | latest | {"lr": learning_rate}

    def _end_epoch(self, logs: Logs, is_cut_short: bool) -> None:
        state, progress = self.state, self.state.progress
        state.ending_epoch = (logs, is_cut_short)
        self.callbacks("on_epoch_end", state.position.global_step, state.position.epoch, logs)
        progress.finished |= self._agree_to_stop()
        if not is_cut_short:  # A cut epoch stays open, so that a fork can go on with it.
            progress.epoch += 1
            progress.in_epoch = False
        state.ending_epoch = None

    def _step_schedulers_of(self, interval: str) -> None:
        if (self.steps.scheduler_interval or "step") == interval:
            with warnings.catch_warnings(action="ignore"):  # torch warns of a scheduler stepped before its optimizer.
                self.steps.step_schedulers()
            self.state.progress.scheduler_steps += 1

    def _act_on_nonfinite(self, what: str) -> None:
        step = self.state.progress.steps
        self.skips_in_a_row += 1
        if self.steps.on_nonfinite == "skip" and self.skips_in_a_row <= MOST_SKIPS_IN_A_ROW:
            console.say(f"The {what} is not finite at step {step}, so that step is skipped.")
        elif not self._agree_to_stop():
            raise NonFiniteError(
                f"The {what} is not finite at step {step}, so no update was made from it. "
                "Lower the learning rate or check that step's data; to pass over such steps, set on_nonfinite "
                f"(--on-nonfinite) to skip or rollback. Skipping gives up after {MOST_SKIPS_IN_A_ROW} in a row."
            )

    def _check_ending(self) -> None:
        progress = self.state.progress
        if self.skips_in_a_row and progress.skipped == progress.steps and not self.state.should_stop:
            raise NonFiniteError("No step was finite, so no update was made. Check the data and the loss.")
        if self.skips_in_a_row > 1:
            console.say(f"The last {self.skips_in_a_row} steps were not finite: the model has probably diverged.")

    def _agree_to_stop(self) -> bool:
        """Whether any rank has asked to stop; if so, all now have."""
        self.state.should_stop = self.world.any(self.state.should_stop)
        return self.state.should_stop

    def _learning_rate(self) -> float:
        return float(self.steps.backend.optimizers[0].param_groups[0]["lr"])

    def _mark_position(self) -> Position:
        progress = self.state.progress
        self.state.position = Position(progress.steps, progress.steps_in_epoch, progress.epoch)
        return self.state.position


class Steps:
    """A model with its loss, metrics and optimizers, and the update that they make. `Trainer` is its subclass.

    Users' subclasses have attributes of their own, so none here has a name as short as `mode` or `update`.
    """

    metrics: Metrics
    self_check: SelfCheck
    two_passes: TwoPasses
    training_mode: TrainingMode
    running_statistics: RunningStatistics
    optimizer_name: str | None = None
    """Whose turn it is, if `compile` was given a dict of optimizers."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.backend = Backend()
        self.backend.attach(module, [])
        self.objective = Objective(unwrap(module))
        self.callbacks = CallbackList()
        self.prepare_batches: Callable[[list[Any], Logs], list[Any]] = _as_they_are
        """A task's `prepare_step`."""
        self.scheduler: Any = None
        self.scheduler_interval: str | None = None
        self.schedule_free = ScheduleFree([])
        self.optimizer_turns: dict[str, Any] = {}
        self.grad_accumulation_steps = 1
        self.on_nonfinite = "stop"
        self.stateful_metrics: frozenset[str] = frozenset()
        self.to_model_device = True
        self.retain_graph = False
        self.grad_norm = 0.0
        self.is_stepping = False
        """True while the weights change. After an error there, they are neither the old ones nor the new."""
        self.last_micro_step = MicroStep()
        self.train_step_watch: TrainStepWatch | None = None
        self.own_generators: list[Any] = []
        """Random generators that the model, the loss or the trainer keeps as attributes."""
        self._updating: tuple[AccumulationGroup, list[float]] | None = None

    def make_update(self, group: AccumulationGroup, logs: Logs) -> Outcome:
        """One update, equal to that of the group taken as a single batch. Nothing that is not finite is applied."""
        self.running_statistics.keep()
        totals = self.accumulate_gradients(group)
        if totals.pop(_NEW_FORM, None) and self.self_check.must_repeat(group):  # The loss has gained a term.
            self.backend.clear_gradients()
            self.running_statistics.put_back()
            totals |= self.accumulate_gradients(group, is_repeat=True)
        logs.update(means(totals))
        del totals["grad_norm"]

        nonfinite = "loss" if not isfinite(logs["loss"]) else None if isfinite(logs["grad_norm"]) else "gradient"
        if nonfinite:
            self.backend.clear_gradients()
            self.running_statistics.put_back()
        else:
            self.callbacks("on_before_update", logs)
            self.is_stepping = True
            self.step()
            self.is_stepping = False
        scale_was_too_high = self.backend.update_loss_scale(overflowed=nonfinite == "gradient")
        return Outcome(totals, applied=not nonfinite, nonfinite=None if scale_was_too_high else nonfinite)

    def accumulate_gradients(self, group: AccumulationGroup, *, is_repeat: bool = False) -> Totals:
        """Take the group's gradient. Returns its loss, its metrics and the gradient's norm, over all ranks."""
        backend = self.backend
        readings = Readings()
        # A loss that no count explains is taken once, on the outputs of a first pass over all micro-batches.
        needs_all_outputs = self.self_check.takes_two_passes and (len(group.parts) > 1 or backend.world.size > 1)
        cache = self.two_passes.first_pass(group, readings) if needs_all_outputs else None

        for number, part in enumerate(group.parts):
            # Replacing the last micro-batch frees it before this one takes its memory.
            self.last_micro_step = micro = MicroStep(*self.inputs_and_labels(part.batch, "train_step"))
            random = random_state(self.own_generators) if part.is_dummy else None
            with backend.micro_batch(is_last=part is group.parts[-1]):
                if cache:
                    micro.output, surrogate = self.two_passes.second_pass(cache, number, micro.X)
                    micro.loss, micro.detail = cache.loss, cache.detail
                    self.loss_backward(surrogate)
                else:
                    # Ranks average their gradients, which `loss_factor` undoes.
                    micro.weight = group.share(part) * backend.loss_factor
                    if self.train_step_watch:
                        self.train_step_watch.run(micro, is_first=not number)
                    else:
                        micro.output, micro.loss, micro.detail = self.train_step(micro.X, micro.y)
            if random:  # A dummy batch must not change what the real ones draw.
                set_random_state(random, self.own_generators)
            if part.count and not cache:
                micro.measure_loss(part, readings)
            if not (part.is_dummy or is_repeat):
                micro.measure_metrics(part, self.metrics, readings)
                self.callbacks("on_train_step_end")
        if cache:
            self.two_passes.finish(cache)

        readings.norms = [*backend.finish_gradients()]
        totals = readings.read()  # The update's only wait for the device.
        if self.self_check.has_new_form():
            totals[_NEW_FORM] = [1.0, 1.0]
        if backend.world.size > 1:
            totals = merge({}, backend.world.gather(totals))
        self.grad_norm = totals["grad_norm"][0] / totals["grad_norm"][1]
        self._updating = (group, totals["loss"])
        return totals

    def train_step(self, train_X: Any, train_y: Any) -> tuple[Any, Tensor, dict[str, Any]]:
        """Run one micro-batch forward and backward. Override it to make the loss in your own way.

        Args:
            train_X: The inputs, on the model's device. For a dict batch, the whole dict.
            train_y: The labels. For a batch of more than two parts, a tuple of all but the first.

        Returns:
            The output, the micro-batch's own loss (never divided by the accumulation), and further terms to log.

        Example:
            >>> def train_step(self, X, y):
            ...     output = self.module(X)
            ...     return output, F.cross_entropy(output, y), {}
        """
        with self.backend.autocast():
            output = self.objective.forward(self.backend.runner, train_X)
            loss, detail = self.objective.training_loss(output, train_y)
        self.weigh_and_backward(loss)
        return output, loss, detail

    def loss_backward(self, loss: Tensor) -> Tensor:
        """Add the gradient of a micro-batch's loss, weighted by that micro-batch's share of the update.

        Args:
            loss: The micro-batch's own loss. Call this from `train_step` in place of `loss.backward()`.

        Example:
            >>> self.loss_backward(F.mse_loss(self.module(X), y))
        """
        self.backend.backward(_weighted(loss, self.last_micro_step.weight), self.retain_graph)
        self.last_micro_step.has_gone_backward = True
        return loss

    def step(self) -> None:
        """Clip the gradients, update the weights and move the schedulers. It is called only when all is finite.

        Example:
            >>> def step(self):
            ...     super().step()
            ...     self.module.weight.data.clamp_(-1, 1)
        """
        schedulers = as_list(self.scheduler)
        for scheduler in schedulers:
            if isinstance(scheduler, Schedule):
                scheduler.take_new_groups()
        with self.backend.updating(self.grad_norm) as optimizers:
            for optimizer in optimizers:
                if closure_use(optimizer.__class__):
                    optimizer.step(self._closure_for(optimizer))
                else:
                    optimizer.step()
        if schedulers and self.scheduler_interval != "epoch":
            self.step_schedulers()

    def step_schedulers(self) -> None:
        for scheduler in as_list(self.scheduler):
            scheduler.step()

    def eval_step(self, X: Any, y: Any) -> tuple[Any, Tensor, dict[str, Any]]:
        """Score one batch in eval mode, for validation and `evaluate`. It takes and returns what `train_step` does.

        Args:
            X: The inputs.
            y: The labels.

        Example:
            >>> def eval_step(self, X, y):
            ...     output, loss, _ = super().eval_step(X, y)
            ...     return output, loss, {"largest": output.max()}
        """
        with self.backend.autocast():
            output = self.objective.forward(self.backend.inference_module(), X)
            return output, *self.objective.loss(output, y)

    def predict_step(self, X: Any, **kwargs: Any) -> Any:
        """The prediction for one batch, in eval mode. `predict` returns it, or joins it over a loader.

        Args:
            X: The inputs. A tuple or a list is spread over the model's arguments.
            **kwargs: The keywords that `predict` was given.

        Example:
            >>> def predict_step(self, X):
            ...     return super().predict_step(X).softmax(-1)
        """
        module = self.backend.inference_module()
        return self.objective.forward(lambda *inputs, **named: module(*inputs, **named | kwargs), X)

    def prepare_updates(self, *, is_split: bool, is_resumable: bool = False) -> None:
        """Look at the model and the overridden steps as they are now. `is_split` if updates come in parts."""
        self.training_mode = TrainingMode(self.backend.module)
        self.running_statistics = RunningStatistics(self.backend.module)
        self.own_generators = generators_in(self, self.backend.module, self.objective.criterion)
        self.is_stepping = False
        own = self.override("train_step")
        self.train_step_watch = TrainStepWatch(self, own, is_resumable=is_resumable) if own else None
        # An override may do more than make a loss, so it is run out of turn only where nothing else will do.
        is_tested = own and (is_split or self.objective.criterion is None)
        self.self_check.test_step(self._train_step_on_trial if is_tested else None)
        self.two_passes = TwoPasses(Trial(self), self.self_check.joiner)

    def override(self, name: str) -> Any:
        """What a subclass has under the name of one of the steps, if anything."""
        own = self._step_named(name)
        return None if getattr(own, "__func__", None) is getattr(Steps, name) else own

    def inputs_and_labels(self, batch: Any, step: str | None = None) -> tuple[Any, Any]:
        """A batch on the model's device, as the `step` of that name takes it."""
        if step and isinstance(batch, SEQUENCES) and len(batch) > 2 and not self.override(step):
            raise InputError(
                f"A batch has {len(batch)} parts, but should be (X, y) or a dict. To give the model several inputs, "
                f"group them: ((x1, x2), y). For anything else, such as weights, override {step}."
            )
        if self.to_model_device and (_has_accelerator() or self.backend.device.type != "cpu"):
            batch = to_device(batch, self.backend.device)
        return self.objective.split(batch)

    def weigh_and_backward(self, loss: Tensor) -> None:
        # Weighted before the call, so that an override of loss_backward that never reaches ours is exact too.
        micro = self.last_micro_step
        weight, micro.weight = micro.weight, 1.0
        self.loss_backward(_weighted(loss, weight))
        micro.weight = weight
        micro.has_gone_backward = True

    def _train_step_on_trial(self, X: Any, y: Any) -> tuple[Any, Tensor, dict[str, Any]]:
        self.last_micro_step = MicroStep(X, y)
        assert self.train_step_watch is not None
        step = self.train_step_watch.step
        if not self.optimizer_turns:
            return step(X, y)
        losses = []
        for name in self.optimizer_turns:
            self.optimizer_name = name
            losses.append(loss_of(step, X, y).reshape(()))
        return None, torch.stack(losses).sum(), {}

    def _closure_for(self, optimizer: Any) -> Any:
        assert self._updating is not None
        group, loss = self._updating

        def take_gradient_again() -> float:
            self.backend.clear_gradients()
            totals = self.accumulate_gradients(group, is_repeat=True)
            self.backend.clip(self.grad_norm)
            return means(totals)["loss"]

        return Closure(optimizer, self.backend, means({"loss": loss})["loss"], take_gradient_again)

    def _step_named(self, name: str) -> Any:
        return getattr(self, name)


def _as_they_are(batches: list[Any], logs: Logs) -> list[Any]:
    return batches


def _weighted(loss: Tensor, weight: float) -> Tensor:
    return loss if weight == 1.0 else loss * weight
