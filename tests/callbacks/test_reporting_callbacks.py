"""Callbacks that log, draw and measure."""

import copy
import io
import itertools
import logging
import re
import sys

import pytest
import torch
from logs_on_disk import csv_rows, jsonl_rows, tensorboard_scalars, wandb_history
from small_fits import batches, fit_with_a_crash, small_trainer, weights
from torch.utils.data import DataLoader

import stoker
from stoker import Evaluator, Logger, Monitors, Summary, SystemStateCallback, Tensorboard, WandbCallback
from stoker.callbacks import progress
from stoker.callbacks.throughput import RateMeter, Throughput
from stoker.compat.monitors import monitors_by_name
from stoker.runtime import console
from stoker.runtime.errors import InputError


def steps_of(points):
    return [step for step, _ in points]


def test_constructors_touch_nothing_and_need_no_optional_package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "wandb", None)
    for kind in (Logger, Tensorboard, SystemStateCallback, stoker.Checkpoint, stoker.EmailCallback):
        kind("place/name")
    callback, trainer = WandbCallback(), small_trainer()
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="pip install"):
        trainer.fit(batches(), callbacks=[callback])
    assert trainer.steps_done == 0


def test_tensorboard_has_each_step_and_epoch_once_across_a_resume(tmp_path):
    def callbacks():
        return [Tensorboard(tmp_path / "steps", interval=1), Tensorboard(tmp_path / "epochs", prefix="")]

    _, history = fit_with_a_crash(callbacks, tmp_path / "run", 9, save_steps=6, epochs=3, validation_data=batches())
    steps, epochs = tensorboard_scalars(tmp_path / "steps"), tensorboard_scalars(tmp_path / "epochs")
    assert steps_of(steps["train/loss"]) == list(range(1, 13))
    assert steps_of(steps["train/val_loss"]) == [4, 8, 12]
    assert dict(epochs["loss"]) == pytest.approx(dict(zip(history.epoch, history.history["loss"], strict=True)))
    assert steps_of(epochs["val_loss"]) == [1, 2, 3]


def test_a_new_run_in_the_same_log_folder_keeps_the_earlier_one_apart(tmp_path):
    for epochs in (3, 1):
        small_trainer().fit(batches(), epochs=epochs, callbacks=Tensorboard(tmp_path), verbose=0)
    assert steps_of(tensorboard_scalars(tmp_path)["train/loss"]) == [1]
    assert steps_of(tensorboard_scalars(tmp_path / "earlier-1")["train/loss"]) == [1, 2, 3]


def test_a_fork_sets_its_parents_curves_aside_and_starts_its_own(tmp_path):
    for epochs, run in ((2, tmp_path / "parent"), (3, stoker.Run(tmp_path / "fork", fork=tmp_path / "parent"))):
        small_trainer().fit(batches(), epochs=epochs, callbacks=Tensorboard(tmp_path / "logs"), run_dir=run, verbose=0)
    assert steps_of(tensorboard_scalars(tmp_path / "logs")["train/loss"]) == [3]
    assert steps_of(tensorboard_scalars(tmp_path / "logs/earlier-1")["train/loss"]) == [1, 2]
    assert [event["kind"] for event in jsonl_rows(tmp_path / "fork/events.jsonl")] == ["fork"]


def test_a_rollback_takes_back_the_same_steps_from_every_log(tmp_path):
    data = batches(8)
    data[5][0][0, 0] = torch.nan
    config = {"csv_monitor": {"enabled": True, "output_path": tmp_path, "job_name": "job"}}
    logs = [Tensorboard(tmp_path / "board", interval=1), Logger(tmp_path / "log.txt", interval=1)]
    logs.append(Monitors(stoker.LossMonitor(config)))
    small_trainer(on_nonfinite="rollback").fit(data, callbacks=logs, run_dir=tmp_path / "run", save_steps=3, verbose=0)
    steps = [1, 2, 3, 4, 5, 7, 8]
    assert [row["step"] for row in jsonl_rows(tmp_path / "run/metrics.jsonl") if "train/loss" in row] == steps
    assert steps_of(tensorboard_scalars(tmp_path / "board")["train/loss"]) == steps
    assert [int(row["step"]) for row in csv_rows(tmp_path / "job/monitors.csv")] == steps
    assert [int(step) for step in re.findall(r"\] step=(\d+)", (tmp_path / "log.txt").read_text())] == steps


@pytest.mark.slow
def test_wandb_has_each_step_once_across_a_resume(tmp_path):
    trainer, _ = fit_with_a_crash(lambda: [WandbCallback(interval=1)], tmp_path, 5, epochs=2)
    logged = jsonl_rows(tmp_path / "metrics.jsonl")
    assert [(row["_step"], row["loss"]) for row in wandb_history(tmp_path)] == [
        (row["step"], row["train/loss"]) for row in logged
    ]
    assert len(logged) == 8
    assert not trainer.unwrap_model()[0].weight._backward_hooks


def test_system_state_is_written_even_by_a_short_run(tmp_path):
    small_trainer().fit(batches(), callbacks=SystemStateCallback(tmp_path), verbose=0)
    ((step, memory),) = tensorboard_scalars(tmp_path)["Process/Memory bytes"]
    assert step == 4
    assert memory > 1e7


@pytest.mark.parametrize("mode", ["a", "w"])
def test_logger_has_each_line_once_across_a_resume_and_leaves_logging_alone(tmp_path, monkeypatch, mode):
    monkeypatch.chdir(tmp_path)
    handlers = list(logging.getLogger().handlers)
    fit_with_a_crash(lambda: [Logger("log.txt", interval=2, mode=mode)], "run", 5, epochs=2)
    positions = re.findall(r"\] (\w+=\d+)\t.*loss=", (tmp_path / "log.txt").read_text())
    assert positions == ["step=2", "step=4", "epoch=1", "step=6", "step=8", "epoch=2"]
    assert logging.getLogger().handlers == handlers


def test_summary_shows_shapes_and_counts_without_disturbing_the_data(capsys):
    results = []
    for callbacks in ([], [Summary()]):
        trainer = small_trainer()
        trainer.fit(DataLoader(batches(), batch_size=None, shuffle=True), callbacks=callbacks, verbose=0)
        results.append(weights(trainer))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    printed = capsys.readouterr().out
    assert re.search(r"0 \(Linear\) +\[5, 8\] +40\n", printed)
    assert "67 of 67" in printed


def test_monitors_without_a_config_join_the_run_folders_rows(tmp_path):
    options = {"epochs": 2, "validation_data": batches()}
    fit_with_a_crash(lambda: [Monitors(monitors_by_name(["all"]))], tmp_path, 5, **options)
    rows = jsonl_rows(tmp_path / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 9))
    assert all(row["Training Loss"] == row["train/loss"] and row["Learning Rate"] == 0.1 for row in rows)
    assert all(row["Step Time"] > 0 and row["TGS"] > 0 for row in rows)
    assert [row.get("Metric loss") for row in rows] == [row.get("eval/loss") for row in rows]


@pytest.mark.parametrize("order", [1, -1])
def test_monitors_with_a_config_see_evaluators_and_continue_across_a_resume(tmp_path, order):
    class StepNumber(Evaluator):
        def evaluate(self):
            return self.trainer.steps_done

    def callbacks():
        config = {"csv_monitor": {"enabled": True, "output_path": tmp_path, "job_name": "job"}}
        monitors = Monitors([stoker.LossMonitor(config), stoker.EvalMonitor(config)])
        return [StepNumber(method="step", step_interval=2), monitors][::order]

    fit_with_a_crash(callbacks, tmp_path / "run", 5, epochs=2)
    rows = csv_rows(tmp_path / "job/monitors.csv")
    assert [row["Metric perf"] for row in rows] == ["", "2", "", "4", "", "6", "", "8"]
    assert all(row["Training Loss"] for row in rows)


def test_a_monitor_with_nowhere_to_write_stops_the_fit_unless_a_config_has_switched_it_off():
    trainer = small_trainer()
    with pytest.raises(InputError, match=r"LossMonitor has nowhere to write.*run_dir"):
        trainer.fit(batches(), callbacks=Monitors(stoker.LossMonitor()), verbose=0)
    assert trainer.steps_done == 0
    trainer.fit(batches(), callbacks=Monitors(stoker.LossMonitor({"csv_monitor": {"enabled": False}})), verbose=0)
    assert trainer.steps_done == 4


def test_a_checkpoint_with_a_monitor_and_one_name_keeps_the_best(tmp_path):
    seen = []

    def score(global_step, epoch, logs):
        logs["acc"] = [1, 3, 2][epoch]
        seen.append(copy.deepcopy(trainer.unwrap_model().state_dict()))

    trainer = small_trainer()
    callbacks = [stoker.LambdaCallback(on_epoch_end=score), stoker.Checkpoint(tmp_path / "best.pt", monitor="acc")]
    trainer.fit(batches(), epochs=3, callbacks=callbacks, verbose=0)
    torch.testing.assert_close(torch.load(tmp_path / "best.pt"), seen[1], atol=0, rtol=0)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("style", progress.STYLES)
@pytest.mark.parametrize("screen", [Terminal, Notebook, io.StringIO])
@pytest.mark.parametrize("has_length", [True, False])
def test_a_bar_is_redrawn_only_where_it_can_be_and_leaves_one_exact_line(monkeypatch, style, screen, has_length):
    monkeypatch.setattr(sys, "stderr", screen())
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    data = batches() if has_length else iter(batches())
    history = small_trainer(bar=style, metrics="acc").fit(data).history
    *redrawn, lasting = sys.stderr.getvalue().split("\r")
    assert lasting.count("\n") == 1
    assert re.search(rf"loss: {history['loss'][0]:.4f} - acc: {history['acc'][0]:.4f}", lasting)
    assert ("4/4" in lasting) == has_length
    assert sum("loss" in line for line in redrawn) == (0 if screen is io.StringIO else 4)
    assert all(len(line) < 100 for line in redrawn if screen is Terminal)


def test_other_work_has_a_bar_in_a_terminal_that_makes_way_for_messages(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("tqdm.std.time", itertools.count().__next__)
    with console.progress("Reading", 4) as advance:
        advance(1)
        console.say("A message")
        advance(9)  # A total is sometimes an estimate.
    drawn = [line.strip()[:12] for line in sys.stderr.getvalue().split("\r") if line]
    assert drawn == ["Reading  25%", "", "A message", "Reading 100%", ""]


def test_other_work_gives_a_pipe_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr(console, "PLAIN_PROGRESS_SECONDS", 0)
    for total, quiet in ((4, False), (None, False), (4, True)):
        with console.progress("Reading", total, quiet=quiet) as advance:
            advance(1)
            console.status("Not for a pipe")
    assert re.fullmatch(r"Reading 25%, [\d.]+ s left\nReading 1\n", capsys.readouterr().err)


def test_a_pipe_gets_plain_lines_during_a_long_epoch(monkeypatch, capsys):
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0)
    monkeypatch.setattr(console, "PLAIN_PROGRESS_SECONDS", 0)
    small_trainer().fit(batches(), epochs=2, max_steps=6)
    counts = re.findall(r"^Epoch (\d/2 \d/\d)", capsys.readouterr().err, flags=re.MULTILINE)
    assert counts == ["1/2 1/4", "1/2 2/4", "1/2 3/4", "1/2 4/4", "1/2 4/4", "2/2 1/2", "2/2 2/2", "2/2 2/2"]


def test_the_commands_bar_leaves_a_line_for_the_first_step_and_each_tenth(capsys):
    callbacks = [Throughput("rows", 1), progress.StepBar("rows")]
    small_trainer().fit(batches(30), callbacks=callbacks, verbose=0)
    line = r"^step +(\d+)/30  loss \d\.\d{4}  lr 1\.0e-01  [\d,]+ rows/s(  [\d.]+ s left)?$"
    found = re.findall(line, capsys.readouterr().err, flags=re.MULTILINE)
    assert [(int(step), bool(left)) for step, left in found] == [(step, step > 1) for step in (1, *range(3, 31, 3))]


def test_a_rate_leaves_out_pauses():
    meter = RateMeter(clock=iter([0, 2, 50, 53]).__next__)
    meter.add(10)
    meter.skip_pause()
    meter.add(20)
    assert meter.rate == 30 / 5


def test_monitors_follow_the_runs_logging_steps(tmp_path):
    run = stoker.Run(tmp_path, logging_steps=3)
    small_trainer().fit(batches(), callbacks=Monitors(stoker.LossMonitor()), run_dir=run, verbose=0)
    rows = jsonl_rows(tmp_path / "metrics.jsonl")
    assert [(row["step"], row["epoch"]) for row in rows if "Training Loss" in row] == [(3, 0.75), (4, 1)]
