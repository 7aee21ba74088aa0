import re
import runpy
from pathlib import Path

import pytest
from logs_on_disk import jsonl_rows

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run(name):
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_custom_model_learns_and_a_second_run_finds_it_finished(run_example):
    printed = run_example("custom_model")
    assert float(printed.split()[-1]) > 0.9
    assert run_example("custom_model") == printed


@pytest.mark.slow
def test_the_hugging_face_model_learns_its_sentence(run_example):
    assert run_example("hugging_face_model").splitlines()[-1] == "keep the fire burning"


def test_the_custom_callback_stops_and_the_custom_monitor_records(run_example):
    updates = int(
        re.fullmatch(r"y = 3.00 x -1.00 after (\d+) updates\n", run_example("custom_callback_and_monitor"))[1]
    )
    assert updates < 200
    assert [row["Largest Input"] > 0 for row in jsonl_rows("runs/line/metrics.jsonl")] == [True] * updates
