"""Logging to MLflow, read back with its own client."""

import math
import os
import random
import shutil
import sys
from unittest.mock import patch

import pytest
import torch
from logs_on_disk import jsonl_rows
from small_fits import batches, small_trainer

from stoker import InputError, LambdaCallback, Run, StokerWarning
from stoker.run.writers import run_writers
from stoker.runtime.files import write_json


@pytest.fixture(autouse=True)
def mlflow(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    kept = {name: value for name, value in os.environ.items() if "MLFLOW" not in name}
    with patch.dict(os.environ, kept, clear=True, MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_ALLOW_FILE_STORE="true"):
        yield pytest.importorskip("mlflow")


def only_run(mlflow, store, experiment="stoker"):
    """The run, and its `{name: [(step, value)]}`."""
    client = mlflow.MlflowClient(store.as_uri())
    [run] = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    histories = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return run, {name: [(each.step, each.value) for each in history] for name, history in histories.items()}


def fit(folder, *, fails_at=None, error=ZeroDivisionError, epochs=2):
    def fail(global_step, local_step, logs):
        if global_step == fails_at:
            raise error

    run = Run(folder, log_to=["mlflow"], save_steps=2)
    small_trainer().fit(batches(), epochs=epochs, run_dir=run, callbacks=LambdaCallback(on_batch_end=fail), verbose=0)


def writers_of(folder):
    write_json(folder / "config.json", {"format_version": 1, "job": "fit", "seed": 3})
    return run_writers(folder, ["mlflow"])


def test_an_interrupted_fit_is_one_run_with_its_settings_and_each_step_once(mlflow, tmp_path):
    first, moved = tmp_path / "first", tmp_path / "moved"
    for step, error, status in ((2, ZeroDivisionError, "FAILED"), (4, KeyboardInterrupt, "KILLED")):
        with pytest.raises(error):
            fit(first, fails_at=step, error=error)
        assert only_run(mlflow, first / "logs/mlflow")[0].info.status == status
    fit(first.rename(moved))

    run, curves = only_run(mlflow, moved / "logs/mlflow")
    assert curves["train/loss"] == [(row["step"], row["train/loss"]) for row in jsonl_rows(moved / "metrics.jsonl")]
    assert len(curves["train/loss"]) == 8
    assert (run.info.status, run.info.run_name, run.data.params["epochs"]) == ("FINISHED", "first", "2")
    assert list(tmp_path.iterdir()) == [moved]


@pytest.mark.parametrize("sent", [0, 3, 7])
def test_what_a_kill_left_unsent_is_sent_and_nothing_twice(mlflow, tmp_path, sent):
    killed = writers_of(tmp_path)
    killed.rewind(-1)
    killed.write_events([("loss", step, step) for step in range(1, sent + 1)])
    killed.writers[0].write_events([("loss", step, step) for step in range(sent + 1, 8)])
    resumed = writers_of(tmp_path)
    resumed.rewind(5)
    resumed.write_events([("loss", step, step) for step in range(6, 10)])
    resumed.close()
    assert only_run(mlflow, tmp_path / "logs/mlflow")[1] == {"loss": [(step, step) for step in range(1, 10)]}


def test_a_run_that_starts_over_replaces_the_attempt_before(mlflow, tmp_path):
    for value in (1, 2):
        writers = writers_of(tmp_path)
        writers.rewind(-1)
        writers.write_events([("loss", value, 1)])
        writers.close()
    assert only_run(mlflow, tmp_path / "logs/mlflow")[1] == {"loss": [(1, 2)]}


def test_a_deleted_folder_can_be_used_again(mlflow, tmp_path):
    fit(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    fit(tmp_path / "run", epochs=1)
    assert len(only_run(mlflow, tmp_path / "run/logs/mlflow")[1]["train/loss"]) == 4


def test_the_callers_store_and_experiment_are_used_and_their_active_run_is_left_alone(mlflow, tmp_path):
    os.environ |= {"MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(), "MLFLOW_EXPERIMENT_NAME": "lamps"}
    with mlflow.start_run(experiment_id="0") as theirs:
        before = dict(os.environ)
        fit(tmp_path / "run")
        assert dict(os.environ) == before
        assert mlflow.active_run() is theirs
    assert not mlflow.get_run(theirs.info.run_id).data.metrics
    assert len(only_run(mlflow, tmp_path / "store", "lamps")[1]["train/loss"]) == 8
    assert not (tmp_path / "run/logs/mlflow").exists()


def test_telemetry_is_off_during_each_call_and_the_environment_is_put_back(mlflow, monkeypatch, tmp_path):
    del os.environ["MLFLOW_DISABLE_TELEMETRY"], os.environ["MLFLOW_ALLOW_FILE_STORE"]
    seen = []

    def is_telemetry_disabled():
        seen.append(mlflow.environment_variables.MLFLOW_DISABLE_TELEMETRY.get())
        return True

    monkeypatch.setattr("mlflow.telemetry.track.is_telemetry_disabled", is_telemetry_disabled)
    fit(tmp_path / "run")
    assert set(seen) == {True}
    assert not [name for name in os.environ if "MLFLOW" in name]


def test_any_tag_and_any_number_is_logged(mlflow, tmp_path):
    writers = writers_of(tmp_path)
    values = {"eval/ndcg@10": torch.tensor(2.0), "Disk IO (Read) bytes/second": 3, "../up": 4, "loss": math.nan}
    writers.write_events([(tag, value, 1) for tag, value in values.items()])
    writers.close()
    found = only_run(mlflow, tmp_path / "logs/mlflow")[0].data.metrics
    assert math.isnan(found.pop("loss"))
    assert found == {"eval/ndcg_10": 2, "Disk IO _Read_ bytes/second": 3, "_/up": 4}


def test_a_store_that_fails_for_a_while_costs_one_warning_and_no_step(mlflow, monkeypatch, tmp_path):
    def fail(*arguments, **options):
        random.random()
        raise mlflow.MlflowException("the server is down")

    writers = writers_of(tmp_path)
    writers.rewind(-1)
    before = random.getstate()
    with monkeypatch.context() as failing, pytest.warns(StokerWarning, match="the server is down"):
        failing.setattr(mlflow.MlflowClient, "log_batch", fail)
        writers.write_events([("loss", 1, 1)])
    writers.write_events([("loss", 2, 2)])
    writers.close()
    assert only_run(mlflow, tmp_path / "logs/mlflow")[1] == {"loss": [(1, 1), (2, 2)]}
    assert random.getstate() == before


def test_a_store_that_cannot_be_used_stops_the_run_before_training(tmp_path):
    os.environ["MLFLOW_TRACKING_URI"] = "nonsense://"
    with pytest.raises(InputError, match="MLFLOW_TRACKING_URI"):
        fit(tmp_path / "run", fails_at=0)


def test_a_missing_package_is_named_before_training(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(InputError, match=r"pip install.*mlflow"):
        fit(tmp_path / "run", fails_at=0)
