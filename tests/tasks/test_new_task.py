"""A task with a new kind of model is one package (toy/) and one line in the table. The rest comes with that."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from toys import rows_of

import stoker
from stoker import registry

TOY = registry.TaskPackage("toy", "Fit a line.")


@pytest.fixture
def command(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setattr(registry, "TASKS", [*registry.TASKS, TOY])
    points = tmp_path / "points.txt"
    points.write_text("".join(f"{x / 20} {x / 40}\n" for x in range(-20, 20)))
    return ["toy", points, "--max-steps", 12, "--save-steps", 4, "--precision", "fp32", "--log-to"]


def line_of(run):
    return [weight.item() for _, weight in sorted(load_file(run / "final" / "model.safetensors").items())]


def unfinished_copy(run, copy, lacking=()):
    """The run as a kill after step 4 would leave it, stored by a version without the settings `lacking`."""
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("final", "best", "checkpoint-8", "checkpoint-12"))
    (copy / "summary.json").write_text('{"status": "running"}')
    config = json.loads((run / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps({name: config[name] for name in config if name not in lacking}))
    return copy


def test_it_resumes(cli, command, tmp_path):
    assert "Picked: --scale 2.0" in cli(*command, "--output-dir", tmp_path / "whole").err
    cut = unfinished_copy(tmp_path / "whole", tmp_path / "cut")
    assert "shift: was 0.0, is now 1.0" in cli(*command, "--shift", 1, "--output-dir", cut, status=2).err
    assert "after step 4." in cli(*command, "--output-dir", cut).err
    assert line_of(cut) == line_of(tmp_path / "whole")


def test_a_run_from_before_a_setting_keeps_the_value_that_it_had_in_effect(cli, command, tmp_path):
    cli(*command, "--scale", 1, "--output-dir", tmp_path / "whole")
    old = unfinished_copy(tmp_path / "whole", tmp_path / "old", lacking=("scale", "shift"))
    assert "scale: was 1.0, is now 2.0" in cli(*command, "--scale", 2, "--output-dir", old, status=2).err
    assert "shift: was 0.0, is now 1.0" in cli(*command, "--shift", 1, "--output-dir", old, status=2).err
    cli(*command, "--fork", old, "--output-dir", tmp_path / "fork")
    cli(*command, "--output-dir", old)
    assert line_of(old) == line_of(tmp_path / "fork") == line_of(tmp_path / "whole")


@pytest.mark.slow
def test_it_trains_on_ranks(cli, command, tmp_path, monkeypatch):
    # The ranks are processes of their own, which need the table's line too.
    line = f"from stoker.registry import TASKS, TaskPackage\nTASKS.append({TOY!r})\n"
    (tmp_path / "sitecustomize.py").write_text(line)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{Path(__file__).parent}")
    monkeypatch.setenv("PYTHONPATH", str(Path(stoker.__file__).parents[1]), prepend=os.pathsep)
    cli(*command, "--batch-size", 8, "--output-dir", tmp_path / "one")
    cli(*command, "--batch-size", 4, "--nproc", 2, "--output-dir", tmp_path / "two")
    assert "2 ranks" in (tmp_path / "two" / "log.txt").read_text()
    assert line_of(tmp_path / "two") == pytest.approx(line_of(tmp_path / "one"), abs=1e-5)


def test_inspect_scores_the_examples_of_a_step(cli, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("toy", "points.txt", *command[2:], "--logging-steps", 1, "--output-dir", "run")
    monkeypatch.chdir("run")
    examples = json.loads(cli("inspect", ".", "--step", 5, "--json").out)["examples"]
    [logged] = [row["train/loss"] for row in rows_of(tmp_path / "run") if row["step"] == 5]
    assert len({example["source"] for example in examples}) == 8
    assert sum(example["loss"] for example in examples) / 8 == pytest.approx(logged, rel=1e-4)


def test_its_model_predicts_is_scored_and_is_exported(cli, command, tmp_path):
    points = command[1]
    cli(*command, "--scale", 1, "--output-dir", tmp_path / "run")
    cli("export", tmp_path / "run", tmp_path / "line")
    bias, slope = line_of(tmp_path / "run")

    header, *rows = cli("predict", tmp_path / "line", points).out.splitlines()
    assert header == "x,prediction"
    assert [float(row.split(",")[1]) for row in rows] == pytest.approx(
        [slope * x / 20 + bias for x in range(-20, 20)], abs=1e-6
    )
    closing = json.loads((tmp_path / "run" / "summary.json").read_text())["closing_evaluation"]
    assert stoker.evaluate(tmp_path / "line", points)["loss"] == pytest.approx(closing["loss"])
    assert "is a line, which generates no text" in cli("generate", tmp_path / "line", status=2).err
    assert "cannot be written as .gguf" in cli("export", tmp_path / "run", tmp_path / "a.gguf", status=2).err


def test_report_draws_it(cli, command, tmp_path):
    cli(*command, "--output-dir", tmp_path / "run")
    page = Path(cli("report", tmp_path / "run").out.strip()).read_text(encoding="utf-8")
    assert "points.txt" in page
    assert str(tmp_path) not in page
    assert "points_per_sec" in page or "Points per second" in page
