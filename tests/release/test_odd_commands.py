"""Command lines with odd flags and damaged files, drawn with a seed: each gives a result or an error that says why.

STOKER_TEST_SEED draws others.
"""

import io
import os
import random
import shlex
import shutil
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import pytest
from encoder_samples import write_encoder

from stoker.cli.commands import commands
from stoker.cli.main import main
from stoker.options import flag_of, without_none

SHORT = "--max-steps 2 --log-to --output-dir new"
SHAPE = "--n-layer 1 --n-head 2 --n-embd 8"
VALID = {
    "demo": ["--output-dir corpus/train.bin/new"],  # It takes no data, and a valid one is slow.
    "prepare": ["rows.jsonl --output-dir new", "answers.csv --text-field question --output-dir new"],
    "pretrain": [f"corpus {SHAPE} {SHORT}", "--output-dir mixture-run", "--output-dir budget-run"],
    "finetune": [f"answers.csv --model base --max-scored 1 {SHORT}", "--output-dir preferences-run"],
    "keywords": [f"rows.jsonl {SHAPE} {SHORT}", "--output-dir keywords-run"],
    "classify": [f"pictures --model convnet --n-embd 8 {SHORT}", "--output-dir labels-run"],
    "embed": [f"answers.csv --model encoder {SHORT}"],
    "serve": ["finetune-finished --port 0"],
    "generate": ["pretrain-model --max-new-tokens 3", "keywords-model --keywords key --max-new-tokens 5"],
    "chat": ["finetune-finished --max-new-tokens 3"],
    "predict": ["classify-model pictures/val", "labels-model pictures/val"],
    "evaluate": ["finetune-finished answers.csv --max-scored 1", "pretrain-model corpus", "labels-model labels.csv"],
    "export": ["finetune-finished new", "base new.gguf", "mixture-run new"],
    "report": ["finetune-finished labels-finished", "budget-run"],
    "inspect": ["finetune-run --step 2", "labels-finished --step 1", "sharded-run"],
}
# These start processes, compile, download or reach a service, which other tests do with care.
LEFT_ALONE = {"nproc", "backend", "compile", "log_to", "model_size", "from_scratch", "deterministic", "load_in_4bit"}
LEFT_ALONE |= {"host", "port"}
VALUES = {
    int: ["0", "-1", "1", "3", "2.5", "", "1" + "0" * 30],
    float: ["0", "-1", "0.5", "1", "1e-30", "1e30", "nan", "inf", "1,5"],
    str: ["", " ", "none of it", "./missing", "rows.jsonl", "pictures", "base", "corpus", "中", "{0}%s", "3", "1s"],
}
DAMAGE = [
    lambda whole: b"",
    lambda whole: whole[: len(whole) // 2],
    lambda whole: whole + whole,
    lambda whole: whole[::-1],
    lambda whole: whole.decode("latin-1").encode("utf-16"),
    lambda whole: b"{}",
    lambda whole: b"null",
]
TRIALS = 30


def odd_flag(command, draw):
    settings = commands()[command].settings_class
    name = draw.choice([name for name, about in settings.options().items() if about.flag and name not in LEFT_ALONE])
    kind = without_none(get_type_hints(settings)[name])
    count = 1
    if get_origin(kind) is tuple:
        kind, count = get_args(kind)[0], draw.randrange(4)
    if kind is bool:
        return [flag_of(name)]
    values = [*get_args(kind), "other"] if get_origin(kind) is Literal else VALUES[kind]
    return [flag_of(name), *draw.choices(values, k=count)]


def damage_a_file(words, draw):
    named = [Path(word) for word in words if Path(word).exists()]
    files = sorted(file for path in named for file in (path, *path.rglob("*")) if file.is_file())
    file, way = draw.choice(files), draw.randrange(len(DAMAGE) + 1)
    file.write_bytes(DAMAGE[way](file.read_bytes())) if way < len(DAMAGE) else file.unlink()
    return f"{file} damaged in way {way}"


def link_or_copy(source, work, words):
    """A command gets its own copy of what it names, and reads the rest through links."""
    for entry in source.iterdir():
        if not any(word.split("/")[0] == entry.name for word in words):
            (work / entry.name).symlink_to(entry)
        else:
            (shutil.copytree if entry.is_dir() else shutil.copyfile)(entry, work / entry.name)


@pytest.mark.sweep
@pytest.mark.parametrize("command", commands())
@pytest.mark.parametrize("expected", ["0.2.0"], indirect=True)
def test_no_odd_command_ends_in_a_traceback(expected, command, tmp_path, tmp_path_factory, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("stoker.serving.server.Server.run", lambda server: server._socket.close())
    write_encoder(tmp_path / "encoder")
    draw = random.Random(f"{command} {os.environ.get('STOKER_TEST_SEED', 0)}")
    failures, statuses = [], set()
    for _ in range(TRIALS):
        words = draw.choice(VALID[command]).split()
        monkeypatch.chdir(work := tmp_path_factory.mktemp("trial"))
        link_or_copy(tmp_path, work, words)
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
        if draw.random() < 0.4 and command != "demo":
            harm = damage_a_file(words, draw)
        else:
            harm = "valid files"
            words += [word for _ in range(draw.randint(1, 2)) for word in odd_flag(command, draw)]
        capsys.readouterr()
        try:
            status = main([command, *words])
            statuses.add(status)
            said = capsys.readouterr().err
            assert status == 0 or (status in (1, 2) and "Error: " in said), said[-300:]
        except Exception as error:
            failures.append(f"stoker {command} {shlex.join(words)}, with {harm}: {error!r}")
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(work)
    assert not failures, "\n".join(failures)
    assert statuses >= ({2} if command == "demo" else {0, 2})
