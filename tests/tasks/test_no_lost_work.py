"""What a command does with a folder that is damaged, moved or half begun, and what it says of a run that went wrong."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from toys import Crash, rows_of

from stoker.run.run import Run
from stoker.runner.callbacks import SaveModels


@pytest.fixture
def command(small):
    return [*small, "--max-steps", 8, "--eval-steps", 2, "--val-fraction", 0.01, "--log-to"]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def weights_of(run):
    return [(run / name / "model.safetensors").read_bytes() for name in ("best", "final")]


def verdict_of(run):
    return json.loads((run / "summary.json").read_text()).get("verdict")


def kill(cli, *command, at):
    def on_step_end(self, step, logs):
        if step == at:
            raise Crash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(SaveModels, "on_step_end", on_step_end)
        cli(*command)


def test_when_every_checkpoint_is_damaged_nothing_sound_is_overwritten(cli, command, tmp_path):
    kill(cli, *command, "--save-steps", 3, "--output-dir", tmp_path, at=7)
    for checkpoint in tmp_path.glob("checkpoint-*"):
        (checkpoint / "optimizer.pt").write_bytes(b"torn")
    best = contents(tmp_path / "best")
    rows = rows_of(tmp_path)
    assert "attempt-1" in cli(*command, "--output-dir", tmp_path).err
    assert (contents(tmp_path / "attempt-1" / "best"), rows_of(tmp_path / "attempt-1")) == (best, rows)
    assert [row["step"] for row in rows_of(tmp_path)] == list(range(1, 9))


def test_killed_before_the_first_save_it_starts_afresh_with_other_settings(cli, command, tmp_path):
    run = tmp_path / "run"
    kill(cli, *command, "--output-dir", run, at=3)
    before = contents(run)
    cli(*command, "--tokenizer", "bpe", "--block-size", 10**6, "--output-dir", run, status=2)
    assert contents(run) == before
    assert "up to date" in cli(*command, "--batch-size", 2, "--output-dir", run).err
    cli(*command, "--batch-size", 2, "--output-dir", tmp_path / "clean")
    assert weights_of(run) == weights_of(tmp_path / "clean")


@pytest.mark.slow
@pytest.mark.parametrize("job", ["pretrain", "keywords"])
def test_the_run_folder_is_enough_to_continue(cli, book, toy_file, bpe, tmp_path, job):
    sources = tmp_path / "sources"
    sources.mkdir()
    bpe.save(sources)
    data = shutil.copy(book if job == "pretrain" else toy_file, sources)
    flags = "--n-layer 1 --n-head 2 --n-embd 16 --block-size 32 --max-steps 4 --save-steps 2 --log-to"
    command = [job, data, "--tokenizer", sources, *flags.split()]
    cli(*command, "--output-dir", tmp_path / "whole")
    kill(cli, *command, "--output-dir", tmp_path / "cut", at=3)
    shutil.copytree(tmp_path / "cut", tmp_path / "moved")
    shutil.rmtree(sources)

    assert "after step 2" in cli(job, "--output-dir", tmp_path / "moved").err
    assert "after step 2" in cli(*command, "--output-dir", tmp_path / "cut").err
    assert weights_of(tmp_path / "moved") == weights_of(tmp_path / "cut") == weights_of(tmp_path / "whole")
    assert "DATA is required" in cli(job, "--output-dir", tmp_path / "empty", status=2).err.replace(
        "--train-file", "DATA"
    )


def test_a_best_model_that_could_not_be_written_is_written_on_resuming(cli, command, tmp_path, monkeypatch):
    command += ["--val-fraction", 0.2, "--lr", 0.003]  # So that the last model is the best.
    cli(*command, "--output-dir", tmp_path / "whole")
    save_model = Run.save_model

    def failing(self, name, *rest):
        if rows_of(tmp_path / "run")[-1]["step"] == 7:
            raise OSError(28, "No space left on device")
        save_model(self, name, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "save_model", failing)
        assert "checkpoint-8" in cli(*command, "--output-dir", tmp_path / "run", status=1).err
    cli(*command, "--output-dir", tmp_path / "run")
    assert weights_of(tmp_path / "run") == weights_of(tmp_path / "whole")
    samples = [
        [(event["step"], event["text"]) for event in Run(tmp_path / name).folder.events() if event["kind"] == "sample"]
        for name in ("run", "whole")
    ]
    assert samples[0] == samples[1] != []


@pytest.mark.slow
def test_a_run_that_ends_worse_than_it_began_says_so_with_the_cause(cli, book, tmp_path):
    nano = ["pretrain", book, "--preset", "nano", "--architecture", "modern", "--batch-size", 8, "--log-to"]
    assert "Warning" not in cli(*nano, "--max-steps", 30, "--output-dir", tmp_path / "good").err
    assert verdict_of(tmp_path / "good") is None
    said = cli(*nano, "--max-steps", 30, "--lr", 0.5, "--output-dir", tmp_path / "bad").err
    assert "Warning: the run ended worse than it began" in said and "learning rate, 0.5" in said
    assert verdict_of(tmp_path / "bad")["kind"] == "worse"


def test_a_run_that_stops_on_nan_has_diverged(cli, command, tmp_path):
    cli(*command, "--optimizer", "sgd", "--lr", 1e30, "--max-grad-norm", 0, "--output-dir", tmp_path, status=1)
    assert verdict_of(tmp_path)["kind"] == "diverged"
    assert "--max-grad-norm 1" in verdict_of(tmp_path)["message"]


@pytest.mark.slow
def test_a_run_that_overfits_says_where_its_best_model_was_taken(cli, command, book, tmp_path):
    text = book.read_text(encoding="utf-8")
    (tmp_path / "train.txt").write_text(text[:200], encoding="utf-8")
    (tmp_path / "val.txt").write_text(text[200:600], encoding="utf-8")
    data = ["--train-file", tmp_path / "train.txt", "--val-file", tmp_path / "val.txt", "--val-fraction", 0]
    said = cli(*command, *data, "--max-steps", 80, "--eval-steps", 10, "--output-dir", tmp_path / "run").err
    best = json.loads((tmp_path / "run" / "summary.json").read_text())["best_evaluation"]["step"]
    assert best < 80 and f"at step {best}, where best/ was taken" in said
    assert verdict_of(tmp_path / "run")["kind"] == "overfit"


@pytest.mark.parametrize("flags", [["--lr", "1e300"], ["--batch-size", "1e30"], ["--max-steps", "1e30"]])
def test_a_number_too_large_to_compute_with_is_refused(cli, command, tmp_path, flags):
    assert "at most" in cli(*command, *flags, "--output-dir", tmp_path / "run", status=2).err


def test_prepare_fills_the_folder_that_the_shell_stands_in(cli, book, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = tmp_path.stat().st_ino
    cli("prepare", book, "--output-dir", ".")
    assert tmp_path.stat().st_ino == before
    assert {"train.bin", "meta.json"} <= set(os.listdir(".")) and not list(tmp_path.glob(".*"))  # noqa: PTH208


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="it takes a POSIX shell")
@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_command_carries_on_with_closed_streams(book, tmp_path, closing):
    program = [sys.executable, "-m", "stoker", "prepare", book, "--json", "--output-dir", tmp_path / "data"]
    done = subprocess.run(["sh", "-c", f'"$@" {closing}', "sh", *program], capture_output=True, text=True)
    assert (done.returncode, (tmp_path / "data" / "meta.json").exists()) == (0, True), done.stderr
