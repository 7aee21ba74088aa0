import math
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from logs_on_disk import csv_rows, jsonl_rows, tensorboard_scalars, wandb_history

from stoker.run.writers import CsvWriter, JsonlWriter, TensorboardWriter, WandbWriter, WriterGroup, run_writers
from stoker.runtime.errors import InputError, StokerWarning

KILLED_AT_14 = """
import os, signal, sys
from stoker.run.writers import run_writers
writers = run_writers(sys.argv[1], ["csv", "tensorboard", "wandb"])
writers.rewind(0)
for step in range(1, 15):
    writers.write_events([("train/loss", step if step <= 10 else -1, step)])
os.kill(os.getpid(), signal.SIGKILL)
"""


def log_steps(writer, steps):
    for step in steps:
        writer.write_events([("loss", step / 2, step)])


@pytest.mark.slow
def test_every_log_has_each_step_once_after_a_kill(tmp_path, monkeypatch):
    # A child that shared this process's wandb service would leave its run open there.
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_14, tmp_path], check=False, timeout=120)
    assert killed.returncode == -signal.SIGKILL
    writers = run_writers(tmp_path, ["csv", "tensorboard", "wandb"])
    writers.rewind(10)
    for step in range(11, 21):
        writers.write_events([("train/loss", step, step)])
    writers.write_events([("eval/loss", 0.5, 20)])
    writers.close()

    expected = [(step, step) for step in range(1, 21)]
    table, history = csv_rows(tmp_path / "logs/metrics.csv"), wandb_history(tmp_path)
    assert [(row["step"], row["train/loss"]) for row in jsonl_rows(tmp_path / "metrics.jsonl")] == expected
    assert [(int(row["step"]), float(row["train/loss"])) for row in table] == expected
    assert [row["eval/loss"] for row in table] == [""] * 19 + ["0.5"]
    assert tensorboard_scalars(tmp_path / "logs") == {"train/loss": expected, "eval/loss": [(20, 0.5)]}
    assert [(row["_step"], row["train/loss"]) for row in history] == expected
    assert history[-1]["eval/loss"] == 0.5


@pytest.mark.parametrize(("server_has", "sent"), [(14, range(15, 21)), (7, range(8, 21))])
def test_an_online_wandb_run_is_sent_exactly_the_steps_it_lacks(tmp_path, monkeypatch, server_has, sent):
    steps, ids = [], []

    def init(**options):
        ids.append(options["id"])
        log = lambda values, step: steps.append(step)  # noqa: E731
        return SimpleNamespace(resumed=len(ids) > 1, step=server_has + 1, offline=False, log=log, finish=lambda: None)

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=None, init=init))
    log_steps(WandbWriter(tmp_path, mode="online"), range(1, 15))
    steps.clear()
    resumed = WandbWriter(tmp_path, mode="online")
    resumed.rewind(10)
    log_steps(resumed, range(11, 21))
    assert steps == list(sent)
    assert ids[0] == ids[1]


def test_a_missing_wandb_is_reported_at_the_start_and_not_by_the_constructor(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    writer = WandbWriter(tmp_path)
    with pytest.raises(InputError, match="pip install"):
        writer.rewind(0)


ACTIONS = st.lists(
    st.tuples(
        st.sampled_from(["a", "b,c", 'd"', "a", "b,c", "rewind", "reopen"]), st.integers(0, 6), st.integers(0, 99)
    ),
    max_size=15,
)


@given(ACTIONS)
def test_tables_hold_one_row_per_step_after_any_writes_and_rewinds(tmp_path_factory, actions):
    folder, expected = tmp_path_factory.mktemp("tables"), {0: {"a": 1}}
    writers = WriterGroup([JsonlWriter(folder / "m.jsonl"), CsvWriter(folder / "m.csv")])
    writers.write_events([("a", 1, 0)])
    for action, step, value in actions:
        if action == "rewind":
            writers.rewind(step)
            expected = {kept: row for kept, row in expected.items() if kept <= step}
        elif action == "reopen":
            writers.close()
        else:
            writers.write_events([(action, value, step)])
            expected.setdefault(step, {})[action] = value
    rows = [{"step": step, **row} for step, row in sorted(expected.items())]
    assert jsonl_rows(folder / "m.jsonl") == rows
    assert [{tag: int(cell) for tag, cell in row.items() if cell} for row in csv_rows(folder / "m.csv")] == rows


@pytest.mark.parametrize("lost_bytes", [1, 3, 5])
@pytest.mark.parametrize("filler", [b"", b"\0" * 3000])
def test_a_torn_end_is_dropped(tmp_path, lost_bytes, filler):
    writers = run_writers(tmp_path, ["csv", "tensorboard"])
    log_steps(writers, [1, 2, 3])
    writers.close()
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        path.write_bytes(path.read_bytes()[:-lost_bytes] + filler)
    writers.rewind(2)
    log_steps(writers, [3, 4])
    assert [row["loss"] for row in jsonl_rows(tmp_path / "metrics.jsonl")] == [0.5, 1, 1.5, 2]
    assert [row["loss"] for row in csv_rows(tmp_path / "logs/metrics.csv")] == ["0.5", "1.0", "1.5", "2.0"]
    assert tensorboard_scalars(tmp_path / "logs") == {"loss": [(1, 0.5), (2, 1), (3, 1.5), (4, 2)]}


def test_a_csv_saved_by_a_spreadsheet_carries_on(tmp_path):
    path = tmp_path / "m.csv"
    path.write_bytes(b"\xef\xbb\xbfstep,loss\r\n1,0.5\r\n2,9\r\nmy note,\r\n")
    writer = CsvWriter(path)
    writer.rewind(1)
    writer.write_events([("loss", 1.0, 2), ("=late", 7, 2)])
    assert path.read_text() == "step,loss,'=late\n1,0.5,\nmy note,,\n2,1.0,7\n"


def test_what_is_logged_again_at_the_checkpoints_own_step_is_not_doubled(tmp_path):
    writer = TensorboardWriter(tmp_path)
    writer.write_events([("eval/loss", 1, 10)])
    writer.rewind(10)
    writer.write_events([("eval/loss", 1, 10), ("eval/acc", 2, 10)])
    assert tensorboard_scalars(tmp_path) == {"eval/loss": [(10, 1)], "eval/acc": [(10, 2)]}


def test_a_rewind_that_was_killed_between_copying_and_deleting_doubles_nothing(tmp_path):
    log_steps(TensorboardWriter(tmp_path), [1, 2, 3])
    log_steps(TensorboardWriter(tmp_path), [1])
    TensorboardWriter(tmp_path).rewind(2)
    assert tensorboard_scalars(tmp_path) == {"loss": [(1, 0.5), (2, 1)]}


@pytest.mark.slow
def test_tensorboard_imports_no_tensorflow_where_that_is_installed(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    script = """
from stoker.run.writers import TensorboardWriter
TensorboardWriter(".").write_events([("a", 1, 1)])
TensorboardWriter(".").rewind(1)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert tensorboard_scalars(tmp_path) == {"a": [(1, 1)]}


def test_rewinding_leaves_other_event_files_alone(tmp_path):
    TensorboardWriter(tmp_path, series="other").write_events([("theirs", 1, 5)])
    TensorboardWriter(tmp_path).rewind(0)
    assert tensorboard_scalars(tmp_path) == {"theirs": [(5, 1)]}


def test_scalars_of_any_kind_are_logged_and_nan_stays_valid_json(tmp_path):
    values = {"tensor": torch.tensor([1.5], requires_grad=True), "numpy": np.float32(2), "nan": math.nan, "中文": 3}
    JsonlWriter(tmp_path / "m.jsonl").write_events((tag, value, 1) for tag, value in values.items())
    assert jsonl_rows(tmp_path / "m.jsonl") == [{"step": 1, "tensor": 1.5, "numpy": 2, "nan": None, "中文": 3}]


@pytest.mark.parametrize("value", ["text", torch.ones(2), None])
def test_a_value_that_is_no_number_is_refused_by_name(tmp_path, value):
    with pytest.raises(InputError, match="'odd' at step 1"):
        JsonlWriter(tmp_path / "m.jsonl").write_events([("odd", value, 1)])


def test_a_writer_that_cannot_write_is_reported_once_and_the_others_go_on(tmp_path):
    (tmp_path / "logs").write_text("a file in the folder's place")
    writers = run_writers(tmp_path, ["csv", "tensorboard"])
    with pytest.warns(StokerWarning) as caught:
        log_steps(writers, [1, 2])
    assert [str(each.message).split(" cannot write")[0] for each in caught] == ["CsvWriter", "TensorboardWriter"]
    assert len(jsonl_rows(tmp_path / "metrics.jsonl")) == 2


def test_an_unknown_destination_lists_the_known_ones(tmp_path):
    with pytest.raises(InputError, match="tensorboard, csv, wandb, mlflow"):
        run_writers(tmp_path, ["comet"])
