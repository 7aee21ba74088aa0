"""Real launches, and ranks that die: `--nproc` on one machine, and torchrun on two hosts."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch.distributed as dist
from rank_models import command, error_of, final_weights, rank, toy_on
from rank_pair import Pair
from toys import assert_identical, toy_batches

from stoker import Callback, TrainingError
from stoker.runner.launch import launch, local_environment
from stoker.runtime.world import join_world

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and tools")]

LONG = ["--max-steps", 150, "--save-steps", 10, "--dropout", 0.1, "--global-batch-size", 4]


@contextmanager
def started(arguments, log):
    """A process whose output goes to `log`. Nothing that it has started outlives the block."""
    with log.open("w") as file:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        process = psutil.Popen([*map(str, arguments)], stdout=file, stderr=file, env=environment)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()


def wait_for_a_checkpoint(run, process, log):
    deadline = time.monotonic() + 300
    while not any(run.glob("checkpoint-*")):
        assert process.poll() is None, log.read_text()
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.01)


def rank_of(launcher, number):
    return next(child for child in launcher.children(recursive=True) if child.environ().get("RANK") == str(number))


@pytest.fixture(scope="module")
def unbroken(pair, pretrain, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    pair(command, *pretrain, *LONG, "--output-dir", run)
    return final_weights(run)


@pytest.mark.sweep
@pytest.mark.parametrize("mishap", ["ctrl-c", "rank killed", "launcher killed"])
def test_nproc_ends_all_ranks_with_a_message_and_loses_nothing(pair, pretrain, unbroken, tmp_path, mishap):
    run, log = tmp_path / "run", tmp_path / "log"
    arguments = [*pretrain, *LONG, "--output-dir", run]
    with started([sys.executable, "-m", "stoker", *arguments, "--nproc", 2], log) as launcher:
        wait_for_a_checkpoint(run, launcher, log)
        ranks = [rank_of(launcher, number) for number in (0, 1)]
        sockets = [each for member in (launcher, *ranks) for each in member.net_connections()]
        victim = ranks[1] if mishap == "rank killed" else launcher
        victim.send_signal(signal.SIGINT if mishap == "ctrl-c" else signal.SIGKILL)
        status = launcher.wait(120)
        deadline = time.monotonic() + 120
        with suppress(psutil.NoSuchProcess):
            while ranks[0].status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.05)
    expected_status, messages = {
        "ctrl-c": (130, ["Stopped by a signal, and saved"]),
        "rank killed": (1, ["Rank 0 lost contact", "rank 1 was ended by signal 9"]),
        "launcher killed": (-9, ["Stopped by a signal, and saved"]),
    }[mishap]
    assert [log.read_text().count(message) for message in messages] == [1] * len(messages), log.read_text()
    assert "Traceback" not in log.read_text()
    assert status == expected_status
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert "Resuming" in pair(command, *arguments)[0]
    assert_identical(final_weights(run), unbroken)


@pytest.mark.parametrize("in_thread", [False, True])
def test_launching_from_python_leaves_the_caller_as_it_was(capfd, monkeypatch, in_thread):
    def state():
        return dict(os.environ), [signal.getsignal(number) for number in signal.valid_signals()]

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = state()
    with ThreadPoolExecutor(1) as pool:
        status = pool.submit(launch, ["pretrian"], 2).result() if in_thread else launch(["pretrian"], 2)
    assert status == 2
    assert capfd.readouterr().err.count("Unknown command") == 1
    assert state() == before


def test_a_rank_whose_launcher_died_before_it_started_does_not_run():
    with subprocess.Popen(["true"]) as gone:
        environment = os.environ | {"RANK": "0", "STOKER_LAUNCHER": str(gone.pid)}
    rank = subprocess.run([sys.executable, "-m", "stoker", "--version"], env=environment, capture_output=True)
    assert (rank.returncode, rank.stdout) == (-signal.SIGTERM, b"")


@pytest.mark.sweep
def test_bad_input_under_nproc_exits_2_with_one_message(pretrain, tmp_path):
    arguments = [*pretrain, "--train-file", tmp_path / "absent.txt", "--output-dir", tmp_path / "run", "--nproc", 2]
    with started([sys.executable, "-m", "stoker", *arguments], tmp_path / "log") as launcher:
        assert launcher.wait(300) == 2
    [line] = (tmp_path / "log").read_text().splitlines()
    assert "absent.txt" in line
    assert not (tmp_path / "run").exists()


def test_local_ranks_share_the_cores_unless_told_otherwise(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(24))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12)
    assert local_environment(4)["OMP_NUM_THREADS"] == "3"
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert local_environment(4)["OMP_NUM_THREADS"] == "5"


TIMEOUT = 4


class Freeze(Callback):
    def on_batch_begin(self, global_step, local_step, logs):
        if rank() == 1 and global_step == 1:
            time.sleep(2 * TIMEOUT)


def outwait_then_freeze():
    prepared = join_world().on_main(lambda: time.sleep(1.5 * TIMEOUT) or "prepared")
    return prepared, error_of(toy_on("ddp").fit, toy_batches(*[[1]] * 6), verbose=0, callbacks=Freeze())


@pytest.mark.sweep
def test_slow_work_on_rank_0_is_waited_for_but_a_silent_rank_is_given_up():
    impatient = Pair(STOKER_TIMEOUT_SECONDS=str(TIMEOUT))
    try:
        (_, error), (prepared, _) = impatient(outwait_then_freeze)
    finally:
        impatient.close()
    assert prepared == "prepared"
    assert error.startswith("LostRankError: Rank 0 lost contact")
    assert f"silent for {TIMEOUT} seconds" in error


def test_a_rank_that_dies_while_the_groups_are_made_is_explained(monkeypatch):
    def reset(**options):
        raise dist.DistNetworkError("Connection reset by peer")

    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "new_group", reset)
    monkeypatch.setattr("stoker.runtime.world._joined", None)
    with pytest.raises(TrainingError, match=r"did not all meet.*reset by peer"):
        join_world()


UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
TWO_HOSTS = """
set -e
unshare --net sleep 900 > /dev/null & holder=$!
trap "kill $holder" EXIT
while [ "$(readlink /proc/$holder/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.02; done
there="nsenter --target $holder --net"
ip link add wire type veth peer name wire netns $holder
ip address add 192.0.2.1/24 dev wire; $there ip address add 192.0.2.2/24 dev wire
for device in lo wire; do ip link set $device up; $there ip link set $device up; done
export GLOO_SOCKET_IFNAME=wire
$there {second} & other=$!
{first}
wait $other
"""


def two_hosts(first, second):
    """A command that runs these two in network namespaces of their own, joined by one wire."""
    script = TWO_HOSTS.format(first=shlex.join(map(str, first)), second=shlex.join(map(str, second)))
    return [*UNSHARE, "sh", "-c", script]


@pytest.mark.sweep
def test_torchrun_on_two_hosts_restarts_after_a_kill_and_ends_on_the_unbroken_weights(pretrain, unbroken, tmp_path):
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {missing[0]}")
    if (trial := subprocess.run(two_hosts(["true"], ["true"]), capture_output=True, text=True)).returncode:
        pytest.skip(f"network namespaces are not allowed here: {trial.stderr.strip()}")

    run, log = tmp_path / "run", tmp_path / "log"

    def torchrun(host):
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=192.0.2.1:29400", f"--rdzv-conf=is_host={int(host == 1)}"]
        options = ["--nnodes=2", "--nproc-per-node=1", "--max-restarts=2", f"--local-addr=192.0.2.{host}", *meeting]
        job = ["-m", "stoker", *pretrain, *LONG, "--output-dir", run]
        return [sys.executable, "-m", "torch.distributed.run", *options, *job]

    with started(two_hosts(torchrun(1), torchrun(2)), log) as hosts:
        wait_for_a_checkpoint(run, hosts, log)
        networks = {os.readlink(f"/proc/{rank_of(hosts, number).pid}/ns/net") for number in (0, 1)}  # noqa: PTH115
        rank_of(hosts, 1).kill()
        assert hosts.wait(300) == 0, log.read_text()
    assert len(networks) == 2
    assert "Resuming from" in log.read_text()
    assert_identical(final_weights(run), unbroken)
