"""--time-budget, --time-limit and --decay-steps. The clock is a fake one, which only the model's work moves."""

import json
import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest
from torch.nn.modules.module import register_module_forward_pre_hook
from toys import rows_of

from stoker import registry
from stoker.reporting.history import RunHistory
from stoker.reporting.page import settings_table
from stoker.runtime import clock
from stoker.tasks.text.presets import largest_vocabulary, pick_for_budget


@dataclass
class Machine:
    """Takes `seconds` to train on a batch, a third to score one, and `factor` times as long from `change_at`."""

    now: float = 0.0
    seconds: float = 1.0
    change_at: float = 0.0
    factor: float = 1.0

    def work(self, module, inputs):
        if getattr(module, "in_features", None) == 1:
            self.now += self.seconds * (1 if module.training else 1 / 3) * self.slowness

    @property
    def slowness(self):
        return self.factor if self.now >= self.change_at else 1


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(clock, "now", lambda: machine.now)
    monkeypatch.setattr("stoker.runner.device.peak_flops", lambda device, precision: 1e9)
    with register_module_forward_pre_hook(machine.work):
        yield machine


@pytest.fixture
def toy(monkeypatch, tmp_path):
    """50 updates an epoch, so at most 400. An evaluation takes as long as two."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setattr(registry, "TASKS", [*registry.TASKS, registry.TaskPackage("toy", "Fit a line.")])
    points = tmp_path / "points.txt"
    points.write_text("".join(f"{x / 50} {x / 100 + x % 3}\n" for x in range(-50, 50)))
    flags = "--batch-size 2 --precision fp32 --logging-steps 1 --scheduler warmuplinear --log-to"
    return ["toy", points, *flags.split()]


def read(run, name):
    return json.loads((run / f"{name}.json").read_text())


def rates_of(run):
    return [row["train/lr"] for row in rows_of(run)]


def result_of(run):
    rows = [{tag: row[tag] for tag in row if tag != "time" and "per_sec" not in tag} for row in rows_of(run)]
    return rows, *((run / name / "model.safetensors").read_bytes() for name in ("final", "best"))


@pytest.mark.parametrize(("change_at", "factor"), [(0, 1), (40, 3), (100, 2), (30, 0.5)])
def test_a_budget_is_kept_with_the_schedule_completed_and_replays(cli, toy, machine, tmp_path, change_at, factor):
    machine.change_at = change_at
    machine.factor = factor
    run = tmp_path / "run"
    cli(*toy, "--time-budget", "2.5m", "--output-dir", run)

    assert 0.85 * 150 <= machine.now <= 1.03 * 150
    assert read(run, "summary")["budget"] == {"seconds": 150, "spent": pytest.approx(machine.now, abs=0.01)}
    rates = rates_of(run)
    decay = rates[rates.index(max(rates)) + 1 :]
    assert all(0 < earlier - later < 0.02 for earlier, later in pairwise(decay))
    assert rates[-1] == pytest.approx(rates[-2] - rates[-1])  # The next would be 0.
    assert factor == 1 or len(read(run, "config")["plan_changes"]) > 1

    machine.seconds = 50
    cli("toy", "--config", run / "config.json", "--output-dir", tmp_path / "again")
    assert result_of(tmp_path / "again") == result_of(run)


def test_a_budget_counts_across_launches(cli, toy, machine, tmp_path):
    run = tmp_path / "run"
    said = cli(*toy, "--time-budget", "100s", "--time-limit", "1m", "--output-dir", run).err
    assert "time limit" in said and "Finished" not in said
    assert read(run, "summary")["status"] == "interrupted"
    assert 50 < (first := machine.now) <= 60

    machine.now = 5000
    machine.seconds = 2
    assert re.search(r"4\d s of the time budget is left", cli("toy", "--output-dir", run).err)
    assert settings_table([RunHistory(run)])["max_steps"] == [str(read(run, "summary")["step"])]
    assert 85 <= first + machine.now - 5000 <= 103
    cli("toy", "--config", run / "config.json", "--output-dir", tmp_path / "again")
    assert result_of(tmp_path / "again") == result_of(run)
    assert "already finished" in cli(*toy, "--time-budget", "1m40s", "--output-dir", run).err


def test_a_budget_that_is_too_short_is_refused_with_the_least_that_would_do(cli, toy, machine, tmp_path):
    said = cli(*toy, "--time-budget", "2s", "--output-dir", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()
    least = re.search(r"least that would do is (\d+)s", said)[1]
    machine.now = 0
    cli(*toy, "--time-budget", f"{least}s", "--output-dir", tmp_path / "run")
    assert machine.now <= 1.03 * int(least) < 15


@pytest.mark.parametrize(("flags", "steps"), [([], 400), (["--max-steps", 7], 7), (["--epochs", 1], 50)])
def test_time_is_not_spent_on_overfitting_or_beyond_a_given_length(cli, toy, machine, tmp_path, flags, steps):
    assert "ends before its time" in cli(*toy, *flags, "--time-budget", "1h", "--output-dir", tmp_path / "run").err
    assert read(tmp_path / "run", "summary")["step"] == steps


def test_without_a_budget_no_run_depends_on_the_clock(cli, toy, machine, tmp_path):
    cli(*toy, "--output-dir", tmp_path / "quick")
    machine.seconds = 1000
    cli(*toy, "--output-dir", tmp_path / "slow")
    assert result_of(tmp_path / "slow") == result_of(tmp_path / "quick")


def test_a_dry_run_gives_the_time_of_the_run(cli, toy, machine, tmp_path):
    flags = [*toy, "--max-steps", 40, "--eval-steps", 8, "--accum-iter", 2, "--output-dir", tmp_path / "run"]
    minutes, seconds = re.search(r"time: +(\d+) min (\d+) s", cli(*flags, "--dry-run").out).groups()
    machine.now = 0
    cli(*flags)
    assert 60 * int(minutes) + int(seconds) == pytest.approx(machine.now, rel=0.05)


@pytest.mark.parametrize("text", ["5", "0s", "-3m", "soon", "5x", "1e400s", "5m later"])
def test_what_is_no_duration_is_refused(cli, toy, tmp_path, text):
    assert "s, m or h" in cli(*toy, f"--time-budget={text}", "--output-dir", tmp_path / "run", status=2).err


def test_more_time_buys_a_larger_model_and_vocabulary():
    picks = [pick_for_budget(10**9, 4096, flops) for flops in (1e11, 1e13, 1e15, 1e17)]
    assert [pick["n_embd"] for pick in picks] == sorted({pick["n_embd"] for pick in picks})
    assert largest_vocabulary(1e11) < largest_vocabulary(1e13)
    assert pick_for_budget(10**4, 4096, 1e17)["n_embd"] == picks[0]["n_embd"]


@pytest.mark.slow
def test_pretraining_records_what_it_chose_for_its_budget(cli, book, machine, tmp_path):
    run = tmp_path / "run"
    flags = ["--tokenizer", "bpe", "--max-steps", 4, "--log-to"]
    cli("pretrain", book, *flags, "--time-budget", "3s", "--output-dir", run)
    assert (read(run, "config")["vocab_size"], read(run, "config")["batch_size"]) == (512, 8)
    cli("pretrain", "--config", run / "config.json", "--output-dir", tmp_path / "again")
    assert result_of(tmp_path / "again") == result_of(run)


def test_a_fork_decays_to_a_finished_model_and_its_parent_goes_on(cli, toy, machine, tmp_path):
    parent = tmp_path / "parent"
    stable = [*toy, "--scheduler", "warmupstabledecay", "--decay-steps", 4, "--max-steps", 30, "--warmup-steps", 0]
    stable += ["--eval-steps", 0]
    cli(*stable, "--time-limit", "15s", "--output-dir", parent)
    step = read(parent, "summary")["step"]
    fork = ["toy", "--fork", parent, "--decay-steps", 5, "--output-dir", tmp_path / "fork"]
    assert "stable phase" not in cli(*fork).err
    assert "already finished" in cli(*fork).err
    assert rates_of(tmp_path / "fork") == pytest.approx([0.1, 0.08, 0.06, 0.04, 0.02])
    assert read(tmp_path / "fork", "summary")["step"] == step + 5

    cli(*stable, "--output-dir", parent)
    assert rates_of(parent) == pytest.approx([0.1] * 27 + [0.075, 0.05, 0.025])
    assert "not in a stable phase" in cli(*fork[:-1], tmp_path / "late").err


@pytest.mark.parametrize(
    ("flags", "message"), [([], "is for warmupstabledecay"), (["--scheduler", "warmupstabledecay"], "more than")]
)
def test_a_decay_that_cannot_be_is_refused(cli, toy, tmp_path, flags, message):
    assert message in cli(*toy, *flags, "--decay-steps", 51, "--output-dir", tmp_path / "run", status=2).err
