"""Whatever error, signal or time limit ends a fit, every update is saved, and the run ends as it would."""

import errno
import json
import os
import signal

import pytest
import torch
from test_resume import Noisy, assert_same_run, train, untimed
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.data import DataLoader
from toys import toy_batches, toy_trainer

from stoker import Callback, InputError, Run
from stoker.run.writers import JsonlWriter
from stoker.runtime import clock

RARELY = {"run": {"save_steps": 100}, "epochs": 2}
"""Two epochs of five steps, and no checkpoint but the last."""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return train(folder, **RARELY), untimed(folder)


def saved_steps(folder):
    return list(Run(folder).folder.checkpoints())


def assert_ends_as(whole, folder, *callbacks, **options):
    assert_same_run(train(folder, *callbacks, **RARELY, **options), whole[0])
    assert untimed(folder) == whole[1]


def at_forward(number, *, in_training, action):
    """A hook on every layer that acts once, at that call of the dropout layer."""
    calls = []

    def hook(module, inputs, output):
        if isinstance(module, torch.nn.Dropout) and module.training == in_training and fits_begun:
            calls.append(None)
            if len(calls) == number:
                action()

    return register_module_forward_hook(hook)


fits_begun = []


class Begun(Callback):
    """Keeps the check of the first batch, which runs the model too, out of the count."""

    def on_train_begin(self, logs):
        fits_begun.clear()

    def on_batch_end(self, global_step, local_step, logs):
        fits_begun.append(None)


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("hook", "step"),
    [
        ("on_epoch_begin", 5),
        ("on_batch_begin", 7),
        ("on_train_step_end", 7),
        ("on_before_update", 7),
        ("on_batch_end", 7),
        ("on_step_end", 7),
        ("on_dataloader_end", 5),
        ("on_evaluation_end", 5),
        ("on_epoch_end", 5),
        ("on_epoch_end", 10),
        ("on_train_end", 10),
    ],
)
def test_a_callback_that_fails_loses_no_update(whole, tmp_path, hook, step):
    failing = type("Failing", (Callback,), {hook: lambda self, *_: self.trainer.steps_done == step and fail()})
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, failing(), **RARELY)
    assert saved_steps(tmp_path) == [step]
    assert_ends_as(whole, tmp_path)


def test_the_callbacks_before_a_failing_one_do_not_see_its_step_twice(whole, tmp_path):
    class Counting(Callback):
        def __init__(self):
            self.steps = []

        def on_step_end(self, step, logs):
            self.steps.append(step)

    class Failing(Callback):
        def on_step_end(self, step, logs):
            if step == 7:
                fail()

    before, after = Counting(), Counting()
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, before, Failing(), after, **RARELY)
    assert_ends_as(whole, tmp_path, before, after)
    assert before.steps == after.steps == list(range(1, 11))


def test_when_the_last_evaluation_fails_the_weights_are_kept(whole, tmp_path):
    class Arming(Callback):
        def on_step_end(self, step, logs):
            if step == 10:
                self.model.register_forward_hook(lambda *_: fail())

    with pytest.raises(ZeroDivisionError):
        train(tmp_path, Arming(), **RARELY)
    assert saved_steps(tmp_path) == [10]
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"
    assert_ends_as(whole, tmp_path)


def test_data_that_fails_loses_no_update(whole, tmp_path):
    class Failing(Noisy):
        def __getitem__(self, index):
            item = super().__getitem__(index)
            return fail() if len(fits_begun) == 8 else item

    with pytest.raises(ZeroDivisionError):
        train(tmp_path, Begun(), loader=lambda: DataLoader(Failing(), batch_size=2, shuffle=True), **RARELY)
    assert saved_steps(tmp_path) == [8]
    assert_ends_as(whole, tmp_path)


def test_a_loader_with_a_state_gives_the_batch_of_the_failed_update_again(tmp_path):
    class Counter:
        place = 0

        def __iter__(self):
            while self.place < 6:
                self.place += 1
                yield toy_batches([2**self.place])[0]

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    class Failing(Callback):
        def on_before_update(self, logs):
            if self.trainer.steps_done == 4:
                fail()

    with pytest.raises(ZeroDivisionError):
        toy_trainer().fit(Counter(), callbacks=Failing(), run_dir=tmp_path, verbose=0)
    assert saved_steps(tmp_path) == [4]
    trainer = toy_trainer()
    trainer.fit(Counter(), run_dir=tmp_path, verbose=0)
    assert trainer.module.w.item() == -126


def test_weights_that_an_optimizer_has_half_changed_are_not_saved(tmp_path):
    class Arming(Callback):
        def on_step_end(self, step, logs):
            if step == 3:
                self.optimizer.register_step_post_hook(lambda *_: fail())

    with pytest.raises(ZeroDivisionError):
        train(tmp_path, Arming(), run={"save_steps": 2})
    assert saved_steps(tmp_path) == [2]


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), ZeroDivisionError()])
def test_a_log_that_fails_once_has_no_gap(whole, tmp_path, monkeypatch, error):
    write = JsonlWriter.write_events
    errors = [error]

    def failing(self, events):
        if errors and any(step == 7 for *_, step in events):
            raise errors.pop()
        write(self, events)

    monkeypatch.setattr(JsonlWriter, "write_events", failing)
    if not isinstance(error, OSError):
        with pytest.raises(ZeroDivisionError):
            train(tmp_path, **RARELY)
        assert saved_steps(tmp_path) == [7]
    assert_ends_as(whole, tmp_path)
    assert not errors


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_does_not_wait_for_the_end_of_an_evaluation(whole, tmp_path, name):
    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)
    try:
        hook = at_forward(1, in_training=False, action=lambda: os.kill(os.getpid(), number))
        with hook, pytest.raises(SystemExit) as stop:
            train(tmp_path, Begun(), **RARELY)
    finally:
        signal.signal(number, before)
    assert (stop.value.code, saved_steps(tmp_path)) == (128 + number, [5])
    assert not any("eval/loss" in row for row in untimed(tmp_path))
    assert_ends_as(whole, tmp_path)


def test_a_hangup_that_nohup_ignores_stays_ignored(whole, tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with at_forward(2, in_training=True, action=lambda: os.kill(os.getpid(), signal.SIGHUP)):
            assert_ends_as(whole, tmp_path, Begun())
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize(("limit", "least_calls"), [(35, 4), (0, 10)])
def test_a_time_limit_returns_in_time_and_the_same_call_continues(whole, tmp_path, monkeypatch, limit, least_calls):
    now = [0]
    monkeypatch.setattr(clock, "now", lambda: now[0])

    class Slow(Callback):
        def on_train_step_end(self):
            now[0] += 10

    statuses = []
    while "finished" not in statuses and len(statuses) < 20:
        began = now[0]
        result = train(tmp_path, Slow(), **RARELY, time_limit=limit)
        statuses.append(json.loads((tmp_path / "summary.json").read_text())["status"])
        assert now[0] - began <= max(limit, 10)
    assert statuses[:-1] == ["interrupted"] * (len(statuses) - 1)
    assert len(statuses) in (least_calls, least_calls + 1)
    assert_same_run(result, whole[0])
    assert untimed(tmp_path) == whole[1]


@pytest.mark.parametrize(("limit", "has_run"), [(5, False), ("5m", True), (-1, True), (float("nan"), True)])
def test_a_time_limit_that_cannot_work_is_refused(tmp_path, limit, has_run):
    with pytest.raises(InputError, match="time_limit"):
        toy_trainer().fit(toy_batches([1]), run_dir=tmp_path if has_run else None, time_limit=limit)
