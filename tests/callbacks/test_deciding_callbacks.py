"""Callbacks that stop, lower the rate, evaluate and save."""

import math
from pathlib import Path

import pytest
import torch
from small_fits import Scores, batches, fit_with_a_crash, small_trainer, weights
from torch.optim.lr_scheduler import LambdaLR, StepLR

import stoker
from stoker import BaseLogger, Checkpoint, EarlyStopping, Evaluator, LambdaCallback, ReduceLROnPlateau, TerminateOnNaN
from stoker.runtime.errors import InputError
from stoker.runtime.run_folder import RunFolder


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(*callbacks, epochs, trainer=None, **options):
    return (trainer or small_trainer()).fit(batches(), epochs=epochs, callbacks=list(callbacks), verbose=0, **options)


def names_in(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


class Scripted(Evaluator):
    def __init__(self, scores, **options):
        super().__init__(**options)
        self.scores = scores

    def evaluate(self):
        return self.scores[self.trainer.epoch]


@pytest.mark.parametrize(
    ("name", "scores", "options", "epochs"),
    [
        ("score", (3, 2, 2, 2, 1), {"patience": 2}, 4),
        ("score", (3, 2.95, 2.91, 1, 1), {"patience": 2, "min_delta": 0.1}, 3),
        ("score", (3, 2, 1, 0, 0), {"patience": 2, "baseline": 1}, 2),
        ("score", (3, math.nan, math.nan, 1, 1), {"patience": 2}, 3),
        ("score", (None, 3, None, 4, 1), {"patience": 1}, 4),
        ("score", (1, 2, 1, 3, 4), {"min_max": "max"}, 3),
        ("dev_f1", (1, 2, 3, 2, 4), {}, 4),
        ("accumulated_loss", (3, 2, 3, 2, 1), {}, 3),
    ],
)
def test_early_stopping_stops_when_patience_runs_out(name, scores, options, epochs):
    assert len(fit(Scores(*scores, name=name), EarlyStopping(name, **options), epochs=5).epoch) == epochs


def test_early_stopping_by_step_stops_at_once():
    trainer, rising = small_trainer(), LambdaCallback(on_batch_end=lambda step, _, logs: logs.update(score=step))
    fit(rising, EarlyStopping("score", patience=2, method="step"), epochs=2, trainer=trainer)
    assert trainer.steps_done == 3


@pytest.mark.parametrize("crash_at", [10, 13])
def test_early_stopping_its_best_weights_and_history_survive_a_resume(tmp_path, crash_at):
    def callbacks():
        return [Scores(3, 1, 2, 2, 0, 0), EarlyStopping("score", patience=2, restore_best_weights=True)]

    unbroken = callbacks()
    expected = fit(*unbroken, epochs=6)
    trainer, history = fit_with_a_crash(callbacks, tmp_path / "run", crash_at, epochs=6)
    assert history.epoch == [1, 2, 3, 4]
    assert history.history == expected.history
    torch.testing.assert_close(weights(trainer), unbroken[0].weights[1], atol=0, rtol=0)


@pytest.mark.parametrize("watcher", [EarlyStopping, ReduceLROnPlateau, Evaluator])
def test_a_name_that_is_not_logged_is_an_error_after_one_epoch(watcher):
    trainer = small_trainer()
    with pytest.raises(InputError, match=r"'val_los'.*Did you mean val_loss\? Available: .*loss"):
        fit(watcher("val_los"), epochs=9, trainer=trainer, validation_data=batches())
    assert trainer.steps_done == 4


def test_a_name_that_a_callback_might_have_logged_but_never_did_is_an_error():
    with pytest.raises(InputError, match=r"Available: .*score"):
        fit(Scores(1, 2), EarlyStopping("other"), epochs=2)


@pytest.mark.parametrize("scheduler", [None, lambda o: LambdaLR(o, lambda step: 1), lambda o: StepLR(o, 1, 1)])
def test_a_plateau_lowers_the_rate_for_good_also_across_a_resume(tmp_path, scheduler):
    def callbacks():
        return [Scores(*[1] * 9), ReduceLROnPlateau("score", factor=0.5, patience=2, cooldown=2, min_lr=0.03)]

    _, history = fit_with_a_crash(callbacks, tmp_path / "run", 17, scheduler=scheduler, epochs=9)
    assert history.history["lr"] == pytest.approx([0.1] * 3 + [0.05] * 3 + [0.03] * 3)


def test_a_run_records_an_early_stop_and_the_weights_that_it_ends_on(tmp_path):
    fit(Scores(2, 1, 3), EarlyStopping("score", restore_best_weights=True), epochs=5, run_dir=tmp_path)
    assert [(event["kind"], event["message"]) for event in RunFolder(tmp_path).events()] == [
        ("stop", "Stopped early: score has not beaten 1."),
        ("restore", "The final model has the weights with the best score, 1."),
    ]


def test_terminate_on_nan_ends_quietly_with_the_weights_from_before():
    data, trainer = batches(), small_trainer()
    data[2][0][0, 0] = math.nan
    trainer.fit(data, epochs=3, callbacks=[TerminateOnNaN()], verbose=0)
    reference = small_trainer()
    reference.fit(data[:2], verbose=0)
    torch.testing.assert_close(weights(trainer), weights(reference), atol=0, rtol=0)


def test_checkpoint_paths_are_templates_over_epoch_step_and_logs():
    by_step = Checkpoint("step{step}-of-{epoch}.pt", epoch_or_step="step", interval=3)
    fit(Scores(0.5, 0.25), Checkpoint("{epoch:02}_{score:.3f}.pt", save_on_train_end=True), by_step, epochs=2)
    assert names_in() == ["01_0.500.pt", "02_0.250.pt", "final_0.250.pt", "step3-of-1.pt", "step6-of-2.pt"]


@pytest.mark.parametrize(("monitor", "kept"), [(None, ["3", "4"]), ("score", ["2", "4"])])
def test_only_the_latest_or_best_saves_are_kept_also_across_a_resume(tmp_path, monitor, kept):
    def callbacks():
        return [Scores(5, 1, math.nan, 2), Checkpoint("saves/{epoch}", monitor=monitor, max_save_count=2)]

    fit_with_a_crash(callbacks, tmp_path / "run", 11, epochs=4)
    assert names_in("saves") == kept


def test_a_fixed_name_keeps_the_best(capsys):
    callbacks = [Checkpoint("{epoch}.pt"), Checkpoint("best.pt", monitor="score", max_save_count=1)]
    fit(Scores(5, 1, 2, math.nan), *callbacks, epochs=4)
    torch.testing.assert_close(*(torch.load(name, weights_only=True) for name in ("best.pt", "2.pt")), atol=0, rtol=0)
    assert not capsys.readouterr().err


def test_pruning_deletes_nothing_but_its_own_outdated_files(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/notes.txt").write_text("mine")
    fit(Checkpoint("{epoch}/model.pt", optimizer_path="optimizer.pt", max_save_count=1), epochs=2)
    files = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*"))
    assert files == ["1/notes.txt", "2/model.pt", "optimizer.pt"]


def test_an_evaluator_saves_only_its_best_also_across_a_resume(tmp_path):
    def callbacks():
        return [Scripted([1, 3, 2, 4], model_path="best/{epoch}.pt")]

    _, history = fit_with_a_crash(callbacks, tmp_path / "run", 11, epochs=4)
    assert history.history["perf"] == [1, 3, 2, 4]
    assert names_in("best") == ["1.pt", "2.pt", "4.pt"]


def test_a_plain_evaluator_keeps_the_lowest_validation_loss():
    evaluator = Evaluator("val_loss", model_path="best.pt")
    history = fit(evaluator, epochs=3, validation_data=batches())
    trainer = small_trainer()
    trainer.load_weights("best.pt")
    assert trainer.evaluate(batches())["loss"] == evaluator.best_perf == min(history.history["val_loss"])


def test_scores_from_within_an_epoch_serve_early_stopping_at_its_end():
    evaluator = Scripted([2, 1, 3], method="step", step_interval=3)
    assert fit(evaluator, EarlyStopping("perf"), epochs=3).epoch == [1, 2]


def test_base_logger_averages_what_callbacks_log_by_batch_size():
    extra = LambdaCallback(on_batch_end=lambda step, _, logs: logs.update(mean=step, last=step))
    data = [*batches(1, size=1), *batches(1, size=3)]
    history = small_trainer().fit(data, callbacks=[extra, BaseLogger("last")], verbose=0).history
    assert (history["mean"], history["last"]) == ([0.75], [1])


def test_lambda_callback_calls_each_function_at_its_own_hook():
    calls = []
    hooks = ("on_train_begin", "on_batch_begin", "on_train_step_end", "on_dataloader_end", "on_train_end")
    callback = LambdaCallback(**{hook: lambda *_, hook=hook: calls.append(hook) for hook in hooks})
    small_trainer().fit(batches(1), callbacks=callback, verbose=0)
    assert tuple(calls) == hooks


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: EarlyStopping(patiense=2), "Did you mean patience"),
        (lambda: EarlyStopping(mode="max", min_max="max"), "twice"),
        (lambda: EarlyStopping(mode="up"), "auto, min, max"),
        (lambda: Evaluator(save_dri="x"), "Did you mean save_dir"),
        (lambda: Checkpoint("a.pt", method="batch"), "epoch, step"),
        (lambda: Checkpoint("a.pt", step_interval=0), "1 or more"),
        (lambda: Checkpoint("saves", "step"), "Write method='step'"),
        (lambda: ReduceLROnPlateau(factor=2), "between 0 and 1"),
        (lambda: LambdaCallback(on_epoch_ned=print), "Did you mean on_epoch_end"),
        (lambda: stoker.Monitors([stoker.LossMonitor]), "instances of BaseMonitor"),
        (lambda: fit(Checkpoint(), epochs=1), "needs a place"),
        (lambda: fit(Checkpoint("{accuracy}.pt"), epochs=1), "names 'accuracy'. Available: loss"),
    ],
)
def test_a_wrong_argument_says_what_would_be_right(build, message):
    with pytest.raises(InputError, match=message):
        build()
