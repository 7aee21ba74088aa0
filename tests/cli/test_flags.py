"""Flags, config files and their precedence."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import stoker
from stoker.cli.commands import commands
from stoker.cli.parser import Parser
from stoker.options import flag_of
from stoker.runtime.errors import InputError
from stoker.tasks.pretrain import PretrainSettings


def read(*flags):
    return Parser("pretrain", PretrainSettings).read(["book.txt", "--output-dir", "run", *map(str, flags)])


def test_spellings_of_one_flag_agree():
    assert read("--max_steps=5", "--lr", 0.1, "--bf16") == read(
        "--max-steps", 5, "--learning_rate", 0.1, "--precision", "bf16"
    )
    assert (read().compile, read("--compile").compile, read("--no_compile").compile) == (None, True, False)
    assert read("--max-steps", -1, "--betas", 0.5, 0.6).betas == (0.5, 0.6)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.toml", b"max-steps = 7\nlr = 1e-3\nseed = 1"),
        ("a.YML", b"max_steps: 7\r\nlr: 1e-3\r\nseed: 1"),
        ("a.json", '{"max_steps": 7, "learning_rate": 0.001, "seed": 1}'.encode("utf-16")),
    ],
)
def test_flags_win_over_a_config_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    settings = read("--seed", 2, "--config", tmp_path / name)
    assert (settings.max_steps, settings.learning_rate, settings.seed) == (7, 0.001, 2)
    assert read("--epochs", 2, "--config", tmp_path / name).max_steps == -1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_step: 1", "Did you mean max_steps"),
        ("seed: [1", "Mend it"),
        ("", "holds no settings"),
        ("compile: maybe", "true or false"),
        ("a: &a [1]\nb: *a", "aliases"),
        ("seed: !!python/name:print", "constructor"),
        pytest.param("#" * 2**21, "over 1 MB", id="oversized"),
    ],
)
def test_a_bad_config_file_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(InputError, match=rf"bad\.yaml.*{message}"):
        read("--config", tmp_path / "bad.yaml")


def test_a_config_file_wins_over_a_preset_and_a_runs_own_repeats_it(cli, book, tmp_path):
    (tmp_path / "short.toml").write_text('preset = "nano"\nmax_steps = 3')
    cli("pretrain", book, "--config", tmp_path / "short.toml", "--output-dir", tmp_path / "a")
    cli("pretrain", "--config", tmp_path / "a" / "config.json", "--output-dir", tmp_path / "b")
    assert json.loads((tmp_path / "b" / "summary.json").read_text())["step"] == 3
    first, second = ((tmp_path / name / "final" / "model.safetensors").read_bytes() for name in "ab")
    assert first == second


def test_a_misspelt_command_gets_a_suggestion(cli):
    assert "Did you mean pretrain" in cli("pretrian", status=2).err


@pytest.mark.parametrize("command", ["pretrain", "finetune", "keywords", "classify", "embed"])
def test_help_begins_with_a_few_flags_and_says_which_defaults_a_recipe_replaces(cli, command):
    _, main, *rest = re.split(r"\n(?=[A-Z].*:\n)", cli(command, "--help").out)
    settings = commands()[command].settings_class()
    flags = re.findall(r"^  (--[\w-]+)", main, re.MULTILINE)
    assert flags == ["--output-dir", *map(flag_of, settings.main_flags)]
    assert len(flags) <= 13
    assert "Peak learning rate. Usually picked for you. Otherwise: " in " ".join(main.split())
    assert [part.split(":")[0] for part in rest if "--eps X" in part] == ["Optimizer and learning rate"]


@pytest.mark.parametrize("command", [name for name in commands() if name != "demo"])
def test_the_example_in_help_is_a_valid_command(cli, command):
    [example] = re.findall(rf"e\.g\. stoker {command} (.*)", cli("help", command).out)
    assert (
        Parser(command, commands()[command].settings_class).read(shlex.split(example.split(" > ")[0])).missing() == []
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("finetune --reward exact_match rows.jsonl --output-dir run", "--reward .* took 'rows.jsonl' too. Put DATA"),
        ("classify --val-file val.csv train.csv --output-dir run", "--val-file .* took 'train.csv' too. Put DATA"),
        ("pretrain --output-dir run --weights 3 1 a.txt b.txt", "--weights .* took 'b.txt' too. Put DATA"),
        ("evaluate --choices yes no run rows.csv", "--choices .* took 'rows.csv' too. Put MODEL and DATA"),
    ],
)
def test_a_flag_that_took_the_data_for_its_own_value_is_named(cli, line, message):
    assert re.search(message, cli(*line.split(), status=2).err)


def test_data_that_was_simply_left_out_is_blamed_on_no_flag(cli):
    said = cli("pretrain", "--betas", 0.8, 0.9, "--val-file", "val.txt", "--output-dir", "run", status=2).err
    assert said == "Error: DATA is required. See `stoker pretrain --help`.\n"
    said = cli("pretrain", "--log-to", "csv", "wandb", "--lr", "fast", "--output-dir", "run", status=2).err
    assert said == "Error: --learning-rate takes a number, not 'fast'.\n"


def test_help_imports_no_torch():
    every = [[], *([name] for name in commands())]
    script = f"""
import sys
from stoker.cli.main import main
assert [main([*command, "--help"]) for command in {every}] == [0] * {len(every)}
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_piped_output_is_utf8_whatever_the_locale():
    script = "from stoker.cli.process import tune_process; tune_process(); print('\\u660e')"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert done.stdout.decode().strip() == "明"


@pytest.mark.slow
def test_pretraining_our_own_model_does_not_import_transformers(tmp_path):
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 200)
    script = """
import sys
from stoker.cli.main import main
assert main(["pretrain", "text.txt", "--preset", "nano", "--max-steps", "2", "--output-dir", "run"]) == 0
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, stdout=subprocess.DEVNULL)


def test_every_flag_that_the_source_names_exists():
    """The fixture `cli` checks further that each message's flags are those of its own command."""
    known = {flag for name, command in commands().items() for flag in Parser(name, command.settings_class).flags}
    known |= {"--help", "--version", "--nproc-per-node"}
    files = [path for path in Path(stoker.__file__).parent.rglob("*.py") if path.parent.name != "native"]
    named = {
        flag
        for path in files
        for flag in re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*[a-z0-9](?![\w-])", path.read_text(encoding="utf-8"))
    }
    assert named - known == set()
