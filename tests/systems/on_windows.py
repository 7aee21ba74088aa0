"""What only Windows needs. test_systems.py runs this under windows/sitecustomize.py, before tour.py."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch.distributed as dist

from stoker.runtime import files, signals
from stoker.runtime.weights import read_weights
from stoker.runtime.world import join_world


def test_the_simulation_refuses_what_windows_does(tmp_path):
    path = tmp_path / "folder" / "file"
    path.parent.mkdir()
    path.write_bytes(b"1")
    with path.open("rb"), pytest.raises(PermissionError):
        path.unlink()
    mapped = np.memmap(path, mode="r")
    with pytest.raises(PermissionError):
        path.parent.rename(tmp_path / "other")
    del mapped
    path.unlink()
    assert signals.OTHER_SIGNALS == []
    assert not hasattr(dist, "HashStore")


def test_a_file_that_a_virus_scanner_holds_for_a_moment_is_replaced(tmp_path):
    path = tmp_path / "summary.json"
    files.write_json(path, {"step": 1})
    threading.Timer(0.2, path.open("rb").close).start()
    files.write_json(path, {"step": 2})
    assert files.read_json(path) == {"step": 2}


def test_a_model_in_use_does_not_keep_a_run_from_replacing_its_folder(random_gpt, characters, save_model):
    folder = save_model(random_gpt(characters), characters, "best")
    weights = read_weights(folder / "model.safetensors")
    with files.atomic_folder(folder) as temporary:
        (temporary / "new").touch()
    assert weights and [path.name for path in folder.iterdir()] == ["new"]


def test_one_process_can_be_a_process_group():
    assert join_world(even_alone=True).gather("only") == ["only"]
    assert dist.is_initialized()
    dist.destroy_process_group()


def test_ctrl_c_saves_a_run_on_two_ranks(small, tmp_path):
    run = tmp_path / "运行"
    arguments = [*small, "--max-steps", 10**6, "--nproc", 2, "--output-dir", run, "--log-to"]
    command = [sys.executable, "-m", "stoker", *map(str, arguments)]
    with subprocess.Popen(command, process_group=0, stderr=subprocess.PIPE) as launcher:  # A console of their own.
        try:
            while launcher.poll() is None and not (run / "metrics.jsonl").exists():
                time.sleep(0.05)
            os.killpg(launcher.pid, signal.SIGINT)
            said = launcher.communicate(timeout=120)[1].decode("cp1252")
        except BaseException:
            os.killpg(launcher.pid, signal.SIGKILL)
            raise
    assert launcher.returncode == 128 + signal.SIGINT, said
    assert "Traceback" not in said
    assert list(run.glob("checkpoint-*"))
