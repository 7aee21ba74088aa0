"""Whatever state a file is in, a command works or refuses it. It never ends in a traceback."""

import contextlib
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker import InputError
from stoker.cli.config_file import read_config
from stoker.cli.main import main
from stoker.data.records import read_records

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
        "inspect pretrain-run --step 2",
        "report pretrain-run --output work/page.html",
        "export pretrain-run work/model",
        "{pretrain} --output-dir pretrain-run",
    ],
    "classify-run": ["report classify-run --output work/page.html", "{classify} --output-dir classify-run"],
    "keywords-model": ["generate keywords-model --keywords key --max-new-tokens 4"],
    "classify-model": ["predict classify-model pictures/val"],
}


@pytest.mark.slow
@pytest.mark.parametrize("folder", READERS)
def test_each_stored_file_may_be_damaged(expected, capsys, folder):
    commands = {job: about["command"] for job, about in expected.items()}
    shutil.copytree(folder, "whole")
    files = [path.relative_to("whole") for path in sorted(Path("whole").rglob("*")) if path.is_file()]
    # A checkpoint's files are under checksums, which tests/engine/test_resume.py tries one by one.
    files = [file for file in files if not file.parts[0].startswith("checkpoint-") or file.name == "manifest.json"]
    failures = []
    for file in files:
        for how, damage in DAMAGE.items():
            for stale in (folder, "work"):
                shutil.rmtree(stale, ignore_errors=True)
            shutil.copytree("whole", folder)
            Path(folder, file).write_bytes(damage(Path("whole", file).read_bytes()))
            for command in READERS[folder]:
                try:
                    assert main(command.format(**commands).split()) in (0, 2), capsys.readouterr().err[-300:]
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
        assert all(isinstance(record.fields, dict) for record in read_records([str(path)]))
    except InputError as error:
        assert path.name in str(error)


@pytest.mark.parametrize("suffix", ["toml", "yaml", "json"])
@settings(max_examples=150)
@given(content=near_misses | st.binary(max_size=40))
def test_any_bytes_give_settings_or_a_refusal(tmp_path, suffix, content):
    (path := tmp_path / f"fuzz.{suffix}").write_bytes(content)
    with contextlib.suppress(InputError):
        assert isinstance(read_config(str(path)), dict)
