"""Machines that the tests do not run on: another device, Windows, and what is known of drivers and of the Hub."""

import os
import platform
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

from stoker.cli import process
from stoker.runtime import device, hub
from stoker.runtime.errors import InputError
from stoker.runtime.modes import evaluating

HERE = Path(__file__).parent
PARTS = "test_the_trainer or test_the_device or test_the_simulation or virus or update_of_the_trainer"
in_part_and_whole = pytest.mark.parametrize(
    "selection", [pytest.param(PARTS, id="the trainer"), pytest.param("", id="every command", marks=pytest.mark.sweep)]
)


def take_the_tour(folder, first, selection, **environment):
    """Run the tests in `first` and in tour.py in a new process. They must pass, and leave no scratch folder behind."""
    if sys.platform != "linux" or torch.accelerator.is_available():
        pytest.skip("the simulations need Linux, and no accelerator")
    options = ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", "--basetemp", folder / "tests"]
    command = [sys.executable, "-m", "pytest", *options, "-k", selection, HERE / first, HERE / "tour.py"]
    plain = {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TMPDIR": str(folder)}
    done = subprocess.run(command, env=os.environ | plain | environment, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    assert list(folder.glob("stoker-*")) == []


@pytest.mark.slow
@in_part_and_whole
def test_stoker_runs_on_a_second_device(tmp_path, selection):
    take_the_tour(tmp_path, "on_second_device.py", selection, STOKER_TEST_DEVICE="second")


@pytest.mark.slow
@in_part_and_whole
def test_stoker_runs_within_the_limits_of_windows(tmp_path, monkeypatch, selection):
    monkeypatch.setenv("PYTHONPATH", str(HERE / "windows"), prepend=os.pathsep)
    take_the_tour(tmp_path, "on_windows.py", selection, PYTHONIOENCODING="cp1252", PYTHONWARNDEFAULTENCODING="1")


def test_piped_input_is_utf8_whatever_the_console():
    script = "from stoker.cli.process import tune_process; tune_process(); print(ascii(input()))"
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-c", script], input="白\n".encode(), capture_output=True, env=environment)
    assert done.stdout.decode().strip() == ascii("白")


@pytest.mark.parametrize(
    ("system", "kernel", "expands"),
    [
        ("linux", "6.8.0-45-generic", True),
        ("linux", "5.15.153.1-microsoft-standard-WSL2", False),
        ("linux", "5.15.148-tegra", False),
        ("win32", "10", False),
    ],
)
def test_expandable_segments_are_asked_for_only_where_they_work(monkeypatch, system, kernel, expands):
    environment = {}
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(platform, "release", lambda: kernel)
        patch.setattr(os, "environ", environment)
        process.tune_gpu_allocator()
    assert environment == ({"PYTORCH_ALLOC_CONF": "expandable_segments:True"} if expands else {})


def test_an_expanded_tensor_reaches_a_gpu(monkeypatch):
    def pin_memory(tensor):  # As torch's: new memory of the same strides, and a copy into it.
        return torch.empty_strided(tensor.shape, tensor.stride()).copy_(tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking=False: non_blocking)
    batch = {"plain": torch.ones(2, 3).T, "expanded": torch.ones(3).expand(2, 3), "sparse": torch.eye(2).to_sparse()}
    overlaps = device.to_device(batch, torch.device("cuda", 0))
    assert overlaps == {"plain": True, "expanded": False, "sparse": False}


def test_a_gated_model_says_how_to_get_access(monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def download(*_, **__):
        raise GatedRepoError.__new__(GatedRepoError)  # Its constructor wants a response of the HTTP library's.

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(InputError, match=r"some/model is gated\. Ask for access .*hf auth login"):
        hub.local_folder("some/model")


def test_a_model_that_was_downloaded_at_a_commit_is_known_by_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (snapshot := tmp_path / "models--openai-community--gpt2/snapshots" / ("a" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    names = ("gpt2", "models/gpt2", "../gpt2")
    assert [hub.downloaded_name(name) for name in names] == ["openai-community/gpt2", None, None]


def test_a_model_that_swaps_its_kernels_for_evaluation_swaps_them_back():
    class Swapping(nn.Module):
        def train(self, mode=True):
            self.has_backward = mode
            return super().train(mode)

    model = nn.Sequential(Swapping(), nn.Dropout().eval())
    with evaluating(model):
        assert not model[0].has_backward
    assert model[0].has_backward and not model[1].training


@pytest.mark.slow
def test_deterministic_holds_for_the_run_alone_and_a_fork_inherits_it(cli, small, tmp_path, monkeypatch):
    from stoker.backends.base import Backend

    def backward(backend, loss, retain_graph):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))  # It has no deterministic form, even on a CPU.
        loss.backward()

    run = tmp_path / "run"
    cli(*small, "--max-steps", 2, "--save-steps", 1, "--eval-steps", 0, "--deterministic", "--output-dir", run)
    monkeypatch.setattr(Backend, "backward", backward)
    fork = ("pretrain", "--fork", run / "checkpoint-1", "--output-dir", tmp_path / "fork")
    assert "needs put_, of which torch has no deterministic form" in cli(*fork, status=2).err
    assert not torch.are_deterministic_algorithms_enabled()
    cli(*fork, "--no-deterministic")


@pytest.fixture
def nvidia(monkeypatch):
    """A machine with NVIDIA's driver, whose torch finds no card."""
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for library in (torch.cuda, torch.backends.mps):
        monkeypatch.setattr(library, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 0)
    monkeypatch.setattr(device, "_tell_of_idle_gpu", device._tell_of_idle_gpu.__wrapped__)


@pytest.mark.parametrize(("cuda", "cause"), [(None, "built without CUDA"), ("13.0", "needs a driver for CUDA 13.0")])
def test_a_gpu_that_torch_cannot_use_is_told_of(nvidia, monkeypatch, capsys, cuda, cause):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update it.")

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert device.choose_device().type == "cpu"
    assert cause in capsys.readouterr().err
    with pytest.raises(InputError, match=cause):
        device.choose_device("cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.choose_device().type == "cpu"
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "builds", "runs"),
    [
        ((6, 0), "sm_75 sm_80 sm_120 compute_120", False),
        ((7, 0), "sm_75 sm_80", False),
        ((8, 9), "sm_75 sm_86 sm_90a", True),
        ((12, 0), "sm_50 sm_90", False),
        ((12, 0), "sm_50 sm_90 compute_90", True),
    ],
)
def test_a_card_that_torch_has_no_kernels_for_is_refused(monkeypatch, capability, builds, runs):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", builds.split)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla")
    with nullcontext() if runs else pytest.raises(InputError, match="no kernels for the Tesla"):
        assert device.choose_device("cuda") == torch.device("cuda", 0)


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="the kernels are for x86 Linux")
def test_training_says_why_the_c_kernels_are_missing(monkeypatch, tmp_path, capsys):
    from stoker.kernels.native import build
    from stoker.runner.device import own_device
    from stoker.settings import TrainingSettings

    def said():
        own_device(TrainingSettings(device="cpu"))
        return capsys.readouterr().err

    monkeypatch.delenv("STOKER_NATIVE", raising=False)
    monkeypatch.setattr(build, "FOLDER", tmp_path)
    assert "are not compiled" in said()
    build.BUILDS[-1].library.write_text("damaged")
    assert "do not load" in said()
    monkeypatch.setenv("STOKER_NATIVE", "0")
    assert not said()
