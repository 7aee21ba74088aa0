"""`--nproc`: the same command in several processes on this machine.

torchrun can start stoker too. It is not used here because it listens on every network interface, turns a second
Ctrl-C into a SIGTERM, kills ranks that take over 30 seconds to save, and keeps the caller's signal handlers replaced.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType

from stoker.run.first_error import FOLDER_VARIABLE
from stoker.runtime import console
from stoker.runtime.cores import threads_per_rank
from stoker.runtime.files import lasting_scratch_folder
from stoker.runtime.signals import OTHER_SIGNALS

GRACE_SECONDS = 30.0
"""How long the other ranks have to report and exit by themselves after one has failed."""


def launch(arguments: Sequence[str], nproc: int) -> int:
    """Run `stoker ARGUMENTS` as `nproc` ranks, pass signals on to them, and return the exit status of the whole."""
    shared = local_environment(nproc)
    shared |= {FOLDER_VARIABLE: str(Path(shared["STOKER_STORE"]).parent), "STOKER_LAUNCHER": str(os.getpid())}
    ranks: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _: FrameType | None) -> None:
        if sys.platform == "win32":
            return  # The console has told each rank itself, and no signal could be sent but one that kills.
        for process in ranks:
            process.send_signal(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    previous = {}
    if threading.current_thread() is threading.main_thread():  # No other may set a handler.
        fatal = [number for number in OTHER_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
        for number in (signal.SIGINT, signal.SIGTERM, *fatal):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, pass_on)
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


def follow_launcher() -> None:
    """In a rank: take the death of `launch`'s process as a SIGTERM, so that no rank trains on unseen."""
    if (launcher := os.environ.pop("STOKER_LAUNCHER", None)) and sys.platform == "linux":
        import ctypes

        set_parent_death_signal = 1  # From linux/prctl.h.
        ctypes.CDLL(None).prctl(set_parent_death_signal, int(signal.SIGTERM))
        if os.getppid() != int(launcher):  # It died while this rank was starting.
            signal.raise_signal(signal.SIGTERM)


def local_environment(nproc: int) -> dict[str, str]:
    """The environment in which `nproc` ranks on this machine find each other, but for each one's own number."""
    defaults = {"OMP_NUM_THREADS": str(threads_per_rank(nproc))}
    # gloo would use the address of the host's name, which on a laptop may not resolve and is open to the network.
    with suppress(OSError):
        for loopback in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:
            defaults["GLOO_SOCKET_IFNAME"] = loopback
    # The ranks meet in a file, since torch's TCPStore listens on every interface, whatever address it is given.
    meeting = {"STOKER_STORE": str(lasting_scratch_folder() / "store")}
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
