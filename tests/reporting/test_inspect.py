import json
import shlex
import shutil
import subprocess
import sys

import filelock
import numpy as np
import pytest
from report_runs import ENGLISH, TINY, state_of, write_run
from toys import rows_of, toy_batches, toy_trainer

from stoker import GradientStats
from stoker.callbacks.spikes import SpikeDetector, Spikes


@pytest.fixture
def inspect(cli):
    return lambda *arguments: json.loads(cli("inspect", *arguments, "--json").out)


def loss_at(run, step):
    return next(row["train/loss"] for row in rows_of(run) if row["step"] == step)


def mean_loss(found):
    return np.mean([example["loss"] for example in found["examples"]])


def flagged(losses):
    detector = SpikeDetector()
    return [step for step, loss in enumerate(losses, 1) if detector.observe(loss) is not None]


@pytest.mark.sweep
def test_planted_foreign_text_is_named_and_a_fork_without_it_has_no_spike(cli, inspect, shared_data, tmp_path):
    plays = (shared_data / "tinyshakespeare.txt").read_text()
    poems = (shared_data / "tang_poems_zh.jsonl").read_text(encoding="utf-8").splitlines()
    corpus, run, fork = tmp_path / "corpus", tmp_path / "run", tmp_path / "fork"
    corpus.mkdir()
    for name, text in {"a": plays[:10_000], "b": json.loads(poems[0])["text"], "c": plays[10_000:20_000]}.items():
        (corpus / f"{name}.txt").write_text(text, encoding="utf-8")
    flags = ["--block-size", 32, "--max-steps", 150, "--save-steps", 10, "--keep-checkpoints", 0, "--val-fraction", 0]
    flags += ["--architecture", "modern"]  # With a llama, one poem makes no spike that counts.
    said = cli("pretrain", corpus, *TINY, *flags, "--gradient-stats-steps", 10, "--output-dir", run).err

    spikes = inspect(run)["spikes"]
    step = max(spikes, key=lambda spike: spike["loss"] - spike["expected"])["step"]
    assert f"stoker inspect {run} --step {step}" in said
    found = inspect(run, "--step", step)
    worst = found["examples"][0]
    assert "b.txt" in worst["source"]
    assert any(character in worst["text"] for character in "重九花寒南薰")
    assert [block["step"] for block in found["blocks"]] == [step, step]
    assert worst["source"] in cli("inspect", run, "--step", step).out

    cli(*shlex.split(found["repair"].replace("NEW_RUN", str(fork)))[1:], "--logging-steps", 1)
    assert [spike for spike in inspect(fork)["spikes"] if abs(spike["step"] - step) < 5] == []
    nearby = [row["train/loss"] for row in rows_of(fork) if abs(row["step"] - step) < 5 and "train/loss" in row]
    assert max(nearby) < loss_at(run, step) - 0.3


@pytest.mark.parametrize("step", [5, 9])
def test_examples_are_the_very_ones_that_gave_the_logged_loss(inspect, pretrain_run, step):
    found = inspect(pretrain_run, "--step", step)
    assert found["checkpoint"] == str(pretrain_run / f"checkpoint-{step - 1}")
    assert mean_loss(found) == pytest.approx(loss_at(pretrain_run, step), rel=1e-5)
    losses = [example["loss"] for example in found["examples"]]
    assert losses == sorted(losses, reverse=True)
    assert all(example["text"] in ENGLISH and "book.txt:" in example["source"] for example in found["examples"])


def test_mixed_images_give_the_logged_loss_and_the_run_is_untouched(inspect, classify_run):
    before = state_of(classify_run)
    found = inspect(classify_run, "--step", 9)
    assert state_of(classify_run) == before
    assert mean_loss(found) == pytest.approx(loss_at(classify_run, 9), rel=1e-5)
    assert all(f"{example['text']}/" in example["source"] for example in found["examples"])


def test_keyword_rows_are_shown_with_their_lines(inspect, keywords_run):
    lines = (keywords_run.parent / "rows.jsonl").read_text().splitlines()
    found = inspect(keywords_run, "--step", 9)
    for example in found["examples"]:
        assert json.loads(lines[int(example["source"].split()[-1].split(":")[-1]) - 1])["text"] in example["text"]
    assert mean_loss(found) == pytest.approx(loss_at(keywords_run, 9), rel=1e-4)  # All passages are equally long.


@pytest.mark.parametrize("other_data", [False, True])
def test_a_fork_with_another_batch_or_other_data_is_followed(cli, inspect, pretrain_run, tmp_path, other_data):
    (tmp_path / "other.txt").write_text(ENGLISH[100:500], encoding="utf-8")
    parent, fork = pretrain_run / "checkpoint-4", tmp_path / "fork"
    data = ["--train-file", tmp_path / "other.txt", "--tokenizer", parent] * other_data
    cli("pretrain", "--fork", parent, "--global-batch-size", 5, "--keep-checkpoints", 2, *data, "--output-dir", fork)
    for step in (5, 9):
        assert mean_loss(inspect(fork, "--step", step)) == pytest.approx(loss_at(fork, step), rel=1e-5)
    assert "parent's" in cli("inspect", fork, "--step", 4, status=2).err


def test_a_moved_run_is_inspected_with_what_checkpoints_it_has(cli, inspect, pretrain_run, tmp_path):
    run = shutil.copytree(pretrain_run, tmp_path / "moved")
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"train_file": ["gone.txt"]}))
    (run / "checkpoint-8" / "model.safetensors").write_bytes(b"")
    assert inspect(run, "--step", 9)["checkpoint"] == str(run / "checkpoint-4")
    assert "no earlier checkpoint" in inspect(run, "--step", 2)["note"]
    for checkpoint in run.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    assert [example["loss"] for example in inspect(run, "--step", 2)["examples"]] == [None] * 8
    assert "book.txt" in cli("inspect", run, "--step", 2).out
    assert "ends with step 12" in cli("inspect", run, "--step", 13, status=2).err


def test_changed_data_is_never_shown_as_the_runs(cli, inspect, keywords_run, tmp_path):
    run, rows = shutil.copytree(keywords_run, tmp_path / "run"), tmp_path / "rows.jsonl"
    rows.write_text((keywords_run.parent / "rows.jsonl").read_text().replace("saw", "was"))
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"train_file": [str(rows)]}))
    shown = [[example["text"] for example in inspect(each, "--step", 2)["examples"]] for each in (run, keywords_run)]
    assert shown[0] == shown[1]
    (run / "data" / "rows.jsonl.gz").unlink()  # A run of 0.1.0 has no copy of its rows.
    assert "training data" in cli("inspect", run, "--step", 2, status=2).err


def test_state_of_a_run(inspect, cli, pretrain_run):
    found, summary = inspect(pretrain_run), json.loads((pretrain_run / "summary.json").read_text())
    assert (found["status"], found["step"], found["checkpoints"]) == ("finished", 12, [4, 8, 12])
    assert found["best_evaluation"] == summary["best_evaluation"]
    assert "step 12 of 12 (100%)" in cli("inspect", pretrain_run).out


def test_a_killed_run_is_not_called_running(inspect, tmp_path):
    run = write_run(tmp_path / "run", [3.0] * 30, summary={"status": "running", "step": 0, "total_steps": 50})
    with filelock.FileLock(run / ".stoker.lock"):
        assert inspect(run)["status"] == "running"
    assert (inspect(run)["status"], inspect(run)["step"]) == ("stopped", 30)


def test_control_characters_do_not_reach_the_terminal(cli, tmp_path):
    run = write_run(tmp_path / "run", summary={"status": "failed", "error": "\x1b[2J坏\udc80"})
    assert r"\x1b[2J坏\udc80" in cli("inspect", run).out


def test_what_is_not_a_run_is_refused(cli, pretrain_run, tmp_path):
    assert "not a run folder" in cli("inspect", tmp_path / "absent", status=2).err
    assert "Give the run itself" in cli("inspect", pretrain_run / "checkpoint-4", status=2).err
    assert "Upgrade" in cli("report", write_run(tmp_path / "new", config={"format_version": 99}), status=2).err


def test_inspect_and_report_import_no_torch(tmp_path):
    run = str(write_run(tmp_path / "run", [1.0, 2.0]))
    script = f"""
import sys
from stoker.cli.main import main
assert main(["inspect", {run!r}]) == main(["report", {run!r}]) == 0 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_noise_and_a_falling_curve_are_not_spikes():
    noise = np.random.default_rng(0).normal(0, 0.1, 20_000)
    assert flagged(2 + 8 / np.sqrt(np.arange(1, 20_001)) + noise) == []
    assert flagged([0.0] * 100) == flagged(2 * 0.9 ** np.arange(200) + 0.01 * (np.arange(200) == 150)) == []


def test_the_hard_batches_of_a_nearly_fitted_classifier_are_not_spikes():
    chance = np.random.default_rng(0)
    losses = 2.3 * 0.97 ** np.arange(3000) + chance.exponential(1, (3000, 8)).mean(1) ** 3 / 10
    losses[2500] = 6
    assert [step for step in flagged(losses) if step > 100] == [2501]


@pytest.mark.sweep
def test_a_short_run_is_logged_often_enough_for_a_curve(cli, tmp_path):
    (book := tmp_path / "book.txt").write_text("abc" * 500)

    def logged(name, *flags):
        cli("pretrain", book, *TINY, "--block-size", 8, *flags, "--output-dir", tmp_path / name)
        rows = rows_of(tmp_path / name)
        return [[row["step"] for row in rows if tag in row] for tag in ("train/loss", "eval/loss")]

    assert logged("a", "--max-steps", 8)[0] == list(range(1, 9))
    assert logged("b", "--max-steps", 8, "--logging-steps", 10, "--eval-steps", 8)[0] == [8]
    trained, validated = logged("c", "--max-steps", 60)
    assert validated == [15, 30, 45, 60]
    assert trained == sorted({*range(2, 61, 2), *validated})


def test_one_spike_does_not_hide_the_next_and_a_new_level_is_accepted():
    losses = 3 + np.random.default_rng(0).normal(0, 0.02, 400)
    losses[[99, 109]] = 1e6, 3.6
    losses[200:] += 2
    steps = flagged(losses)
    assert steps[:3] == [100, 110, 201]
    assert steps[-1] < 260


def test_a_library_run_has_its_spike_and_blocks_but_no_examples(inspect, tmp_path):
    trainer = toy_trainer(loss=lambda output, _: (output * 1e-9).mean() + trainer.train_X.mean())
    batches = toy_batches(*[[9.0 if step == 33 else 1.0] for step in range(1, 41)])
    trainer.fit(batches, callbacks=[Spikes(), GradientStats(10)], verbose=0, run_dir=tmp_path)
    assert inspect(tmp_path)["spikes"] == [{"step": 33, "last_step": 33, "loss": 9.0, "expected": 1.0}]
    found = inspect(tmp_path, "--step", 33)
    assert found["examples"] == []
    assert found["blocks"][0]["ratio"] == pytest.approx(9.0)
