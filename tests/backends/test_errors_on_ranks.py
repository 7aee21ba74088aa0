"""An error reaches the user once, whichever rank has it."""

import io
import os
from contextlib import redirect_stderr
from unittest.mock import patch

import pytest
import torch
from rank_models import rank

from stoker.callbacks.progress import StepBar
from stoker.cli.main import main
from stoker.run.first_error import FOLDER_VARIABLE, is_first_to_tell
from stoker.runtime.errors import InputError, NonFiniteError


def failing(error, on_ranks, folder, *arguments):
    """What a rank prints, with a traceback as Python would, and its status, when `error` follows the first update."""

    def on_step_end(self, step, logs):
        if rank() in on_ranks:
            raise error

    with (
        patch.dict(os.environ, {FOLDER_VARIABLE: str(folder)}),
        patch.object(StepBar, "on_step_end", on_step_end),
        redirect_stderr(io.StringIO()) as printed,
    ):
        try:
            status = main([str(argument) for argument in arguments])
        except KeyError:
            return printed.getvalue() + "Traceback", 1
    return printed.getvalue(), status


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "on_ranks", "statuses"),
    [
        (InputError("the cause"), [1], (1, 2)),
        (NonFiniteError("the cause"), [0, 1], (1, 1)),
        (OSError("the cause"), [0], (1, 1)),
        (KeyError("the cause"), [0, 1], (1, 1)),
    ],
)
def test_an_error_in_training_is_told_once(pair, pretrain, tmp_path, error, on_ranks, statuses):
    printed, found = zip(
        *pair(failing, error, on_ranks, tmp_path, *pretrain, "--output-dir", tmp_path / "run"), strict=True
    )
    assert "".join(printed).count("the cause") == 1
    assert "".join(printed).count("Traceback") == isinstance(error, KeyError)
    assert found == statuses


def test_bad_input_that_only_a_later_rank_meets_is_told(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    assert "Unknown command" in cli("pretrian", status=2).err


def test_more_ranks_than_gpus_are_refused_by_all_before_they_meet(cli, monkeypatch, pretrain, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    printed = ""
    for number in "102":
        monkeypatch.setenv("RANK", number)
        monkeypatch.setenv("LOCAL_RANK", number)
        printed += cli(*pretrain, "--device", "auto", "--nproc", 3, "--output-dir", tmp_path / "run", status=2).err
    assert printed == "Error: 3 processes need a GPU each, and torch finds 2. Use --nproc 2, or --device cpu.\n"


def test_ranks_cannot_share_a_named_gpu(cli, monkeypatch, pretrain, tmp_path):
    monkeypatch.setenv("RANK", "0")
    outcome = cli(*pretrain, "--device", "cuda:1", "--nproc", 2, "--output-dir", tmp_path, status=2)
    assert "CUDA_VISIBLE_DEVICES" in outcome.err


@pytest.mark.sweep
def test_under_torchrun_one_rank_tells_in_each_attempt(tmp_path):
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

    logs = DefaultLogsSpecs(str(tmp_path))
    for attempt in "01":
        environments = {number: {"TORCHELASTIC_RESTART_COUNT": attempt} for number in range(2)}
        logs.reify(environments)
        answers = []
        for environment in environments.values():
            with patch.dict(os.environ, environment):
                answers.append(is_first_to_tell())
        assert answers == [True, False]
