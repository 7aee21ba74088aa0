"""Fixtures and skips that the whole suite shares."""

import os
import re
import signal
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
)

# A shell's background jobs ignore Ctrl-C, and the processes that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

pytest_plugins = ["text_fixtures"]

DATA = Path(os.environ.get("STOKER_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))

PROCESSORS = ["bf16", "no-bf16"]


def pytest_addoption(parser):
    parser.addoption(
        "--processor",
        choices=PROCESSORS,
        help="Take the paths of this kind of processor, whatever the machine has.",
    )
    parser.addoption("--on-device", help="Run the tests marked `device` on this one: cpu, cuda or mps.")


def pretend_processor(monkeypatch, kind):
    """Have stoker choose as on that kind of processor. torch emulates bf16 where it must, so the numbers are real."""
    import torch

    from stoker.kernels import matmul

    has_bf16 = kind == "bf16"
    features = {**torch.cpu.get_capabilities(), "avx512_bf16": has_bf16, "amx_bf16": False}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setenv("STOKER_TEST_PROCESSOR", kind)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("pretending")), prepend=os.pathsep)
    # Claiming AVX-512 itself would have torch.compile emit instructions that the machine may lack.
    for choice in ("PREFER_ONEDNN", "PREFER_ONEDNN_TO_DECODE"):
        monkeypatch.setattr(matmul, choice, has_bf16 and torch.backends.mkldnn.is_available())


@pytest.fixture(scope="session", autouse=True)
def processor_of_the_session(pytestconfig):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if kind := pytestconfig.getoption("processor"):
            pretend_processor(monkeypatch, kind)
        yield


@pytest.fixture(params=PROCESSORS)
def processor(request, monkeypatch):
    """Run the test once as on a processor with bf16, and once as on one without."""
    pretend_processor(monkeypatch, request.param)
    return request.param


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real corpora and images, which is not part of the repository."""
    if not DATA.is_dir():
        pytest.skip("real data is absent; set STOKER_TEST_DATA to its folder")
    return DATA


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def assert_advice_can_be_followed(said, arguments):
    """Every flag in a message is one that the command has, unless the message names another command."""
    from stoker.cli.commands import commands
    from stoker.cli.parser import Parser

    typed = " ".join(map(str, arguments))
    if not (flags := set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+", said)) - {"--help", "--nproc-per-node"}):
        return
    for name, command in commands().items():
        if name == arguments[0] or f"stoker {name}" in said:
            flags -= set(Parser(name, command.settings_class).flags)
    assert {flag for flag in flags if flag not in typed.replace("_", "-")} == set(), said


@pytest.fixture
def cli(capsys):
    """Run a command in this process: `cli("generate", folder, "--prompt", "a")`. It must exit with `status`."""
    from stoker.cli.main import main

    def run(*arguments, status=0):
        capsys.readouterr()
        outcome = Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())
        assert outcome.status == status, outcome.err
        assert_advice_can_be_followed(outcome.err, arguments)
        return outcome

    return run


@cache
def hub_has(name):
    from stoker.runtime.errors import InputError
    from stoker.runtime.hub import local_folder

    try:
        return local_folder(name, weights=False).is_dir()
    except InputError:
        return False


def pytest_runtest_setup(item):
    is_long = item.get_closest_marker("slow") and "shared_data" in item.fixturenames
    if is_long and item.config.getoption("processor") == "bf16":
        pytest.skip("training on real data takes too long where bf16 may be emulated")
    for marker in item.iter_markers("hub"):
        if not hub_has(name := marker.kwargs.get("model", "openai-community/gpt2")):
            pytest.skip(f"{name} cannot be had from Hugging Face")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
