"""Whatever state a file is in, a command gives the right result or refuses it. It never ends in a traceback."""

import contextlib
import itertools
import json
import re
import shutil
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st
from safetensors.torch import load_file

from stoker import InputError
from stoker.cli.main import main
from stoker.config_file import read_config
from stoker.data.readers import ReadOptions, find_held_out, read_records

DAMAGE = {
    "empty": lambda whole: b"",
    "cut short": lambda whole: whole[: len(whole) // 2],
    "an empty object": lambda whole: b"{}",
    "a list": lambda whole: b"[1]\n",
    "nested without end": lambda whole: b"[" * 200_000,
}
READERS = {
    "corpus": ["{pretrain} --output-dir work/new"],
    "pretrain-run": [
        "inspect pretrain-run --step 2 --json",
        "report pretrain-run --output work/page.html",
        "export pretrain-run work/model",
        "{pretrain} --output-dir pretrain-run",
    ],
    "classify-run": ["report classify-run --output work/page.html", "{classify} --output-dir classify-run"],
    "keywords-model": ["generate keywords-model --keywords key --max-new-tokens 4"],
    "classify-model": ["predict classify-model pictures/val"],
}


def result_of(words, printed):
    """What the user came for, from a command that has ended with status 0."""
    target = Path(words[-1])
    match words[0]:
        case "pretrain" | "classify":
            summary = json.loads((target / "summary.json").read_text())
            scores = [summary.get(key, {}).get("loss") for key in ("best_evaluation", "last_evaluation")]
            weights = [load_file(target / name / "model.safetensors") for name in ("best", "final")]
            sizes = [sum(weight.abs().sum().item() for weight in each.values()) for each in weights]
            return scores + sizes
        case "inspect":
            return sorted(example["text"] for example in json.loads(printed)["examples"])
        case "report":
            drawn = json.loads(re.search(r'<script type="application/json" id="data">(.*)<', target.read_text())[1])
            return json.dumps([[curve["y"] for curve in chart["curves"]] for chart in drawn["charts"]])
        case "export":
            return {path.name: zlib.crc32(path.read_bytes()) for path in target.iterdir() if path.suffix != ".md"}
    return printed


def assert_same(result, clean):
    # A run that has to start over rounds as this processor does, where its checkpoint came from another.
    is_numbers = isinstance(clean, list) and isinstance(clean[0], float)
    assert result == (pytest.approx(clean, rel=1e-4) if is_numbers else clean)


def is_beyond_telling(command, file, how):
    """Damage that leaves a well-formed file, or a log that looks as a kill leaves it, which the command passes on."""
    if command.startswith("export"):
        return file.parts[0] == "best" and file.suffix == ".json" and how == "an empty object"
    return command.startswith("report") and file.name == "metrics.jsonl"


@pytest.mark.sweep
@pytest.mark.parametrize("folder", READERS)
@pytest.mark.parametrize("expected", ["0.1.0"], indirect=True)
def test_a_damaged_file_is_refused_or_changes_no_result(expected, capsys, folder):
    tasks = {task: about["command"] for task, about in expected.items()}
    commands = [command.format(**tasks) for command in READERS[folder]]

    def run(command):
        capsys.readouterr()
        status = main(command.split())
        printed, said = capsys.readouterr()
        assert status == 0 or (status == 2 and "Error: " in said), said[-300:]
        return result_of(command.split(), printed) if status == 0 else None

    shutil.copytree(folder, "whole")
    clean = {command: run(command) for command in commands}
    assert all(clean.values())
    files = [path.relative_to("whole") for path in sorted(Path("whole").rglob("*")) if path.is_file()]
    # A checkpoint's files are under checksums, which tests/run/test_resume.py tries one by one.
    files = [file for file in files if not file.parts[0].startswith("checkpoint-") or file.name == "manifest.json"]
    failures = []
    for file, how in itertools.product(files, DAMAGE):
        for stale in (folder, "work"):
            shutil.rmtree(stale, ignore_errors=True)
        shutil.copytree("whole", folder)
        Path(folder, file).write_bytes(DAMAGE[how](Path("whole", file).read_bytes()))
        for command in commands:
            try:
                result = run(command)
                if result is not None and not is_beyond_telling(command, file, how):
                    assert_same(result, clean[command])
            except Exception as error:
                failures.append(f"{file}, {how}: {command}: {error!r}")
    assert files
    assert failures == []


PIECES = [*'{}[],:;"\\\t\n\r -#=&*!|', "text", "word", "null", "1e999", "\\ud83d", "\ufeff", "\0", "中", "sep=", "- "]
near_misses = st.lists(st.sampled_from(PIECES), max_size=30).map(lambda pieces: "".join(pieces).encode())


@pytest.mark.parametrize("suffix", ["txt", "csv", "tsv", "json", "jsonl.gz", "parquet"])
@settings(max_examples=150)
@given(content=near_misses | st.binary(max_size=40))
def test_any_bytes_give_records_or_a_refusal_that_names_the_file(tmp_path, suffix, content):
    (path := tmp_path / f"fuzz.{suffix}").write_bytes(content)
    try:
        records = read_records(find_held_out([str(path)], ReadOptions()), ReadOptions())
        assert all(isinstance(record.fields, dict) for record in records)
    except InputError as error:
        assert path.name in str(error)


@pytest.mark.parametrize("suffix", ["toml", "yaml", "json"])
@settings(max_examples=150)
@given(content=near_misses | st.binary(max_size=40))
def test_any_bytes_give_settings_or_a_refusal(tmp_path, suffix, content):
    (path := tmp_path / f"fuzz.{suffix}").write_bytes(content)
    with contextlib.suppress(InputError):
        assert isinstance(read_config(str(path)), dict)
