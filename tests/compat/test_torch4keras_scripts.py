"""The same scripts under the real torch4keras, in a process of its own, and under stoker with only imports changed."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

# torch4keras needs np.Inf, and its Summary needs torchinfo and moves the random generator, which ours must not.
UNDER_TORCH4KERAS = """
import runpy, sys, numpy
numpy.Inf = numpy.inf
from torch4keras.callbacks import Summary
Summary.on_train_begin = lambda self, logs=None: None
runpy.run_path(sys.argv[1])
"""


def run_under_stoker(source, folder):
    names = {"__name__": "script"}
    with contextlib.chdir(folder):
        exec(re.sub(r"^from torch4keras\S* import", "from stoker import", source, flags=re.MULTILINE), names)
    return names


@pytest.fixture(scope="module", params=["0.0.9", "0.3.4"])
def peer(request, tmp_path_factory):
    """The version, its script's source, and the folder in which the real torch4keras ran it."""
    package = Path(sys.prefix, "peers", f"torch4keras-{request.param}")
    if not package.is_dir():
        pytest.skip(f"torch4keras {request.param} is not in {package.parent}; `make test` installs it")
    script = Path(__file__).parent / "scripts" / f"written_for_{request.param.replace('.', '_')}.py"
    folder = tmp_path_factory.mktemp("torch4keras")
    command, environment = [sys.executable, "-c", UNDER_TORCH4KERAS, script], os.environ | {"PYTHONPATH": str(package)}
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr
    return request.param, script.read_text(), folder


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.sweep
def test_a_script_reaches_the_same_weights_and_writes_the_same_files(peer, tmp_path):
    _, source, theirs = peer
    run_under_stoker(source, tmp_path)
    assert files_in(tmp_path) == files_in(theirs)
    history = torch.load(tmp_path / "ckpt/history.pt")
    assert history == torch.load(theirs / "ckpt/history.pt")
    assert 2 < len(history["epoch"]) < 30
    for name in files_in(theirs):
        if re.search(r"(model[^/]*|best|last)\.pt$", name):
            torch.testing.assert_close(torch.load(tmp_path / name), torch.load(theirs / name), atol=1e-5, rtol=0)


@pytest.mark.sweep
def test_a_checkpoint_of_torch4keras_resumes(peer, tmp_path):
    version, source, theirs = peer
    script = run_under_stoker(source.partition("callbacks = [")[0], tmp_path)
    model, epochs = script["model"], torch.load(theirs / "ckpt/history.pt")["epoch"][-1]
    if version == "0.0.9":
        kinds = ("model", "optimizer", "scheduler", "steps")
        model.resume_from_checkpoint(*(next(theirs.glob(f"ckpt/{kind}_{epochs}[_.]*")) for kind in kinds))
    else:
        model.resume_from_checkpoint(theirs / "ckpt/end")
    assert model.fit(script["train_loader"], steps_per_epoch=5, epochs=epochs + 1).epoch == [epochs + 1]
    steps = 5 * (epochs + 1)
    assert script["optimizer"].state_dict()["state"][0]["step"] == steps
    assert model.scheduler.last_epoch == steps
