"""The page of `make check-device`, with small programs in place of its parts."""

import importlib
import json
import time
from pathlib import Path

import pytest


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("check_device")


def test_a_part_that_fails_hangs_or_comes_too_late_is_noted_and_the_next_one_runs(check):
    runner = check.Runner(time.monotonic() + 600)
    assert runner.measure("fails", ["-c", "raise SystemExit('the cause')"], 60) is None
    assert runner.measure("hangs", ["-c", "import time; time.sleep(600)"], 1) is None
    assert runner.measure("works", ["-c", "print('noise'); print([3])"], 60) == [3]
    runner.deadline = time.monotonic()
    assert runner.measure("late", ["-c", "print([3])"], 60) is None
    page = check.page(check.Device("cpu", "A card", 8, "fp32"), {}, runner.failures, 0)
    assert all(text in page for text in ("on A card", "Failed: fails; hangs; late.", "the cause", "Stopped after 1 s"))


@pytest.mark.parametrize(("peers_seconds", "verdict"), [(0.16, "is met"), (0.14, "is **missed**")])
def test_lora_on_a_gpu_is_held_against_trl(check, monkeypatch, tmp_path, peers_seconds, verdict):
    pytest.importorskip("trl")

    def run(self, name, arguments, limit):
        return json.dumps({"seconds": 0.1 if arguments[-1] == "stoker" else peers_seconds})

    monkeypatch.setattr(check.Runner, "run", run)
    assert verdict in check.race_lora(check.Runner(0), check.Device("cuda", "Tesla T4", 15, "fp32"), tmp_path)[-1]


def test_an_h100_gets_ratios_utilisation_and_a_verdict_on_its_targets(check, monkeypatch):
    seconds = {"stoker-bf16-compiled": 0.1, "trainer-bf16-compiled": 0.13, "trainer-bf16": 0.2}

    def run(self, name, arguments, limit):
        if arguments[-1] == "peak-bf16":
            return json.dumps({"rate": 8e14})
        if arguments[-1] in seconds:
            return json.dumps({"seconds": [seconds[arguments[-1]]], "flops": 4e13, "bytes": 2e10, "loss": 7})
        return None

    monkeypatch.setattr(check.Runner, "run", run)
    lines = check.race_gpt2(check.Runner(0), check.Device("cuda", "NVIDIA H100 80GB HBM3", 84, "bf16"))
    assert "| stoker-bf16-compiled | 0.100 | 327,680 | 1.30× | 50% | 40% | 20.0 | 7.000 |" in lines
    assert any(line.startswith("| stoker-bf16 | **failed**") for line in lines)
    assert "the peer is met, and that of 45% of the rated peak is **missed**" in lines[-1]
