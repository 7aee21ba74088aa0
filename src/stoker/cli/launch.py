"""`--nproc`: the same command in several processes on this machine. It imports no torch, and so costs no time."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType

from stoker.run.first_error import FOLDER_VARIABLE
from stoker.runtime import console
from stoker.runtime.cores import threads_per_rank
from stoker.runtime.signals import OTHER_SIGNALS

GRACE_SECONDS = 30.0
"""How long the other ranks have to report and leave by themselves after one has failed."""

_LOOPBACK = "127.0.0.1"


def launch(arguments: Sequence[str], nproc: int) -> int:
    """Run `stoker ARGUMENTS` as `nproc` ranks, pass signals on to them, and return the exit status of the whole."""
    folder = tempfile.TemporaryDirectory(prefix="stoker-", ignore_cleanup_errors=True)
    shared = local_environment(nproc) | {FOLDER_VARIABLE: folder.name}
    ranks: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _: FrameType | None) -> None:
        if sys.platform == "win32":
            return  # The console has told each rank itself, and no signal could be sent but one that kills.
        for process in ranks:
            process.send_signal(signal.SIGTERM if number not in (signal.SIGINT, signal.SIGTERM) else number)

    signals = [signal.SIGINT, signal.SIGTERM, *OTHER_SIGNALS]
    previous = {n: signal.signal(n, pass_on) for n in signals if signal.getsignal(n) != signal.SIG_IGN}
    try:
        for rank in range(nproc):
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            # In a session of its own, so that Ctrl-C reaches it once, through us, and not a second time directly.
            command = [sys.executable, "-m", "stoker", *arguments]
            ranks.append(subprocess.Popen(command, env=environment, start_new_session=True))
        return _wait_for(ranks)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
        for number, handler in previous.items():
            signal.signal(number, handler)
        folder.cleanup()


def follow_launcher() -> None:
    """In a rank: take the death of `launch`'s process as a SIGTERM, so that no rank trains on unseen."""
    if sys.platform == "linux" and os.environ.get("STOKER_LAUNCHER") == str(os.getppid()):
        import ctypes

        set_parent_death_signal = 1  # From linux/prctl.h.
        ctypes.CDLL(None).prctl(set_parent_death_signal, int(signal.SIGTERM))


def local_environment(nproc: int) -> dict[str, str]:
    """The environment in which `nproc` ranks on this machine find each other, but for each one's own number."""
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        port = probe.getsockname()[1]
    defaults = {"OMP_NUM_THREADS": str(threads_per_rank(nproc))}
    # gloo would use the address of the host's name, which on a laptop may not resolve and is open to the network.
    with suppress(OSError):
        for loopback in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:
            defaults["GLOO_SOCKET_IFNAME"] = loopback
    meeting = {"MASTER_ADDR": _LOOPBACK, "MASTER_PORT": str(port), "STOKER_LAUNCHER": str(os.getpid())}
    return defaults | dict(os.environ) | meeting | {"WORLD_SIZE": str(nproc), "LOCAL_WORLD_SIZE": str(nproc)}


def _wait_for(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    """The first failure is the cause, and gives the status. The others' only follow from it."""
    failure = 0
    deadline = float("inf")
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in ranks]
        failed = [(status, rank) for rank, status in enumerate(statuses) if status]
        if failed and not failure:
            failure = _explain(*max(failed, key=lambda pair: pair[0] != 1))
            deadline = time.monotonic() + GRACE_SECONDS
        if None not in statuses:
            break
        time.sleep(0.05)
    return failure


def _explain(status: int, rank: int) -> int:
    if status > 0:
        return status
    if -status in (signal.SIGINT, signal.SIGTERM):  # It came before training began, with nothing to save.
        return 128 - status
    cause = " The system does that when memory runs out." if -status == 9 else ""
    console.say(
        f"Error: rank {rank} was ended by signal {-status} ({signal.strsignal(-status)}).{cause} "
        "The same command continues the run from its last checkpoint."
    )
    return 1
