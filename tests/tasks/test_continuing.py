"""The same command continues a run; `--fork` branches off it. Signals, kills and full disks are real."""

import csv
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from toys import rows_of

from stoker import InputError

# The real program, but for a signal that it sends itself at a chosen moment, or a disk that fills there.
SABOTAGED = """
import os, resource, signal, sys
from stoker.cli.main import program
from stoker.run import checkpoint
from stoker.callbacks.progress import StepBar

moment, harm = sys.argv.pop(1), sys.argv.pop(1)

def strike():
    for name in harm.split(","):
        if name == "full":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))
        else:
            os.kill(os.getpid(), getattr(signal, name))

if moment.isdigit():
    StepBar.on_train_step_end = lambda self: self.trainer.steps_done + 1 == int(moment) and strike()
else:
    sync = checkpoint.sync
    checkpoint.sync = lambda path: strike() if "checkpoint-20" in str(path) and path.name == moment else sync(path)
program()
"""


@pytest.fixture
def command(small):
    return [*small, "--dropout", 0.1, "--save-steps", 10, "--eval-steps", 5, "--log-to", "tensorboard", "csv"]


def sabotage(command, folder, moment, harm):
    arguments = [sys.executable, "-c", SABOTAGED, moment, harm, *command, "--output-dir", folder]
    return subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=600)


def final_weights(run):
    return (run / "final" / "model.safetensors").read_bytes()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "harm", "status", "resumed_from", "why"),
    [
        (14, "SIGTERM", 143, 14, ""),
        pytest.param(15, "SIGINT", 130, 15, "", marks=pytest.mark.sweep),
        pytest.param(14, "SIGINT,SIGINT", 130, 10, "", marks=pytest.mark.sweep),
        pytest.param(14, "SIGKILL", -signal.SIGKILL, 10, "", marks=pytest.mark.sweep),
        ("optimizer.pt", "SIGKILL", -signal.SIGKILL, 10, "save of checkpoint-20 was cut off"),
        pytest.param(16, "full", 1, 10, "The last attempt ended with", marks=pytest.mark.sweep),
    ],
)
def test_an_interruption_costs_only_time(cli, command, tmp_path, moment, harm, status, resumed_from, why):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cli(*command, "--output-dir", tmp_path / "whole")
    broken = sabotage(command, tmp_path / "broken", moment, harm)
    assert (broken.returncode, "Traceback" in broken.stderr) == (status, False), broken.stderr

    run = shutil.move(tmp_path / "broken", tmp_path / "moved")
    said = cli(*command, "--output-dir", run).err
    assert f"after step {resumed_from}." in said and why in said
    assert final_weights(run) == final_weights(tmp_path / "whole")
    for tag in ("step", "train/loss", "eval/loss", "train/tokens"):
        assert [row.get(tag) for row in rows_of(run)] == [row.get(tag) for row in rows_of(tmp_path / "whole")]
    with (run / "logs" / "metrics.csv").open() as file:
        table = list(csv.DictReader(file))
    assert [(int(row["step"]), bool(row["eval/loss"])) for row in table] == [(n, n % 5 == 0) for n in range(1, 21)]
    assert [event.step for event in EventAccumulator(str(run / "logs")).Reload().Scalars("train/loss")] == [
        *range(1, 21)
    ]
    assert not list(run.glob(".*.partial"))


def test_a_finished_run_does_nothing_more(cli, command, tmp_path):
    cli(*command, "--output-dir", tmp_path)
    before = contents(tmp_path)
    assert "already finished" in cli(*command, "--output-dir", tmp_path, "--logging-steps", 3, "--device", "cpu").err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "difference"),
    [(["--seed", 1], "seed: was 0, is now 1"), (["--batch-size", 2], "was 4, is now 2"), (["--max-steps", 30], "30")],
)
def test_a_changed_setting_is_refused_with_the_difference(cli, command, tmp_path, change, difference):
    cli(*command, "--output-dir", tmp_path)
    before, said = contents(tmp_path), cli(*command, "--output-dir", tmp_path, *change, status=2).err
    assert difference in said and "--fork" in said
    assert contents(tmp_path) == before


def test_changed_data_is_refused(cli, command, book, tmp_path):
    cli(*command, "--output-dir", tmp_path / "run")
    (tmp_path / "book.txt").write_text(book.read_text(encoding="utf-8")[::-1], encoding="utf-8")
    assert (
        "--fork" in cli(*command, "--output-dir", tmp_path / "run", "--train-file", tmp_path / "book.txt", status=2).err
    )


def test_a_fork_leaves_its_parent_untouched_and_sees_the_same_data(cli, command, tmp_path):
    parent, same, skipping = (tmp_path / name for name in ("parent", "same", "skipping"))
    cli(*command, "--output-dir", parent, "--lr", 0.003)
    before = contents(parent)
    cli("pretrain", "--fork", parent / "checkpoint-10", "--output-dir", same, "--keep-checkpoints", 1)
    cli("pretrain", "--fork", parent / "checkpoint-10", "--output-dir", skipping, "--skip-steps", 12, "14-15")
    assert contents(parent) == before
    assert final_weights(same) == final_weights(parent)
    assert {path.name for path in same.glob("[bc][eh]*")} == {"best", "checkpoint-20"}
    assert json.loads((same / "config.json").read_text())["parent"]["step"] == 10

    rates = {row["step"]: row["train/lr"] for row in rows_of(skipping) if "train/lr" in row}
    assert rates == {row["step"]: row["train/lr"] for row in rows_of(parent) if row["step"] in (11, 13, *range(16, 21))}
    positions = [
        json.loads((run / "checkpoint-20" / "manifest.json").read_text())["position"] for run in (parent, skipping)
    ]
    assert positions == [80, 80]


def test_a_finished_run_is_extended_by_a_fork_with_another_rate(cli, command, tmp_path):
    cli(*command, "--output-dir", tmp_path / "a")
    fork = ["pretrain", "--fork", tmp_path / "a", "--output-dir", tmp_path / "b"]
    assert "larger --max-steps" in cli(*fork, status=2).err
    assert "model differs" in cli(*fork, "--max-steps", 23, "--n-layer", 2, status=2).err
    cli(*fork, "--max-steps", 23, "--lr", 0.125, "--scheduler", "constantlr")
    assert [(row["step"], row["train/lr"]) for row in rows_of(tmp_path / "b")] == [(n, 0.125) for n in (21, 22, 23)]


@pytest.mark.parametrize(
    ("change", "message"),
    [(["--n-head", 4], "model differs"), (["--preset", "tiny"], "cannot change"), (["--skip-steps", "9-12"], "before")],
)
def test_a_fork_that_could_not_do_what_was_asked_is_refused(cli, command, tmp_path, change, message):
    cli(*command, "--output-dir", tmp_path / "a")
    fork = ["pretrain", "--fork", tmp_path / "a" / "checkpoint-10", "--output-dir", tmp_path / "b"]
    assert message in cli(*fork, *change, status=2).err
    assert not (tmp_path / "b").exists()


def test_a_run_that_failed_before_saving_anything_takes_new_settings(cli, command, tmp_path):
    cli(*command, "--output-dir", tmp_path, "--optimizer", "sgd", "--lr", 1e30, "--max-grad-norm", 0, status=1)
    cli(*command, "--output-dir", tmp_path)
    assert [row["step"] for row in rows_of(tmp_path)] == list(range(1, 21))


def test_fine_tuning_resumes_without_the_model_that_it_started_from(cli, command, tmp_path):
    source, run = tmp_path / "source", tmp_path / "run"
    cli(*command, "--output-dir", source)
    tune = ["pretrain", command[2], "--pretrained-model", source, "--max-steps", 6, "--save-steps", 3, "--dropout", 0.2]
    cli(*tune, "--output-dir", run)
    unbroken = final_weights(run)
    for folder in (source, run / "final", run / "checkpoint-6"):
        shutil.rmtree(folder)
    assert "after step 3" in cli(*tune, "--output-dir", run).err
    assert final_weights(run) == unbroken


def test_export_overwrites_nothing(cli, command, tmp_path):
    cli(*command, "--output-dir", tmp_path / "run")
    assert "already holds" in cli("export", tmp_path / "run", tmp_path, status=2).err


@pytest.mark.sweep
def test_a_short_soak_of_mixed_interruptions_ends_bit_for_bit():
    soak = Path(__file__).parents[2] / "benchmarks" / "soak.py"
    done = subprocess.run(
        [sys.executable, soak, "--interruptions", "7", "--tasks", "pretrain"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_run_whose_untouched_files_are_read_differently_goes_on_with_its_own_copy(
    cli, tmp_path, write_rows, monkeypatch
):
    rows = write_rows(tmp_path / "rows.jsonl", [{"keywords": ["cat"], "text": f"cat {n}"} for n in range(30)])
    shape = "--n-layer 1 --n-head 2 --n-embd 8 --tokenizer char --max-steps 4 --save-steps 2 --log-to"
    command = ["keywords", rows, *shape.split(), "--output-dir", run := tmp_path / "run"]
    cli(*command)
    whole = final_weights(run)

    def cut_back():
        for name in ("final", "checkpoint-4"):
            shutil.rmtree(run / name)

    def newer_reader(*arguments, **options):
        raise InputError("Such a file is refused today.")

    monkeypatch.setattr("stoker.data.readers.selection.DataFile.__init__", newer_reader)
    cut_back()
    assert "the data that it began with" in cli(*command).err
    assert final_weights(run) == whole

    cut_back()
    rows.write_text(rows.read_text().replace("cat 1", "cat one"))
    assert "refused today" in cli(*command, status=2).err


def test_a_fork_with_another_optimizer_must_name_a_learning_rate(cli, command, tmp_path):
    cli(*command, "--max-steps", 2, "--output-dir", tmp_path / "run")
    fork = [
        "pretrain",
        "--fork",
        tmp_path / "run",
        "--optimizer",
        "sgd",
        "--max-steps",
        3,
        "--output-dir",
        tmp_path / "fork",
    ]
    assert "Give an --lr" in cli(*fork, status=2).err
    cli(*fork, "--lr", 0.1)
