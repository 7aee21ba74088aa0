"""How the processes that a launcher started find each other, and what each takes of its machine."""

import os
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from stoker.runtime.cores import threads_per_rank
from stoker.runtime.files import lasting_scratch_folder

_POLL_SECONDS = 0.02


def meet(timeout: timedelta) -> None:
    """Start torch's default process group: NCCL for tensors on GPUs, gloo for the rest."""
    store: Any
    rank, size = 0, int(os.environ.get("WORLD_SIZE", "1"))
    if size > 1 and "STOKER_STORE" in os.environ:  # Started by --nproc.
        store, rank = dist.FileStore(os.environ["STOKER_STORE"], size), int(os.environ["RANK"])
        store.set_timeout(timeout)
    elif size > 1:
        store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(_attempt(store, rank, size, timeout), store)
        _share_threads()
    else:
        store = _store_for_one()
    if (gpu := own_gpu()) is not None:
        torch.cuda.set_device(gpu)
    kinds = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    dist.init_process_group(kinds, store=store, rank=rank, world_size=size, timeout=timeout)


def abandon_meeting() -> None:
    """A full disk can leave half a record in the ranks' file, which torch would read for ever as it closes it."""
    if "STOKER_STORE" in os.environ:
        Path(os.environ["STOKER_STORE"]).unlink(missing_ok=True)


def own_gpu() -> torch.device | None:
    """The GPU with this rank's number on its machine, if there is one."""
    index = int(os.environ.get("LOCAL_RANK", "0"))
    return torch.device("cuda", index) if index < torch.cuda.device_count() else None


def _store_for_one() -> Any:
    if hasattr(dist, "HashStore"):
        return dist.HashStore()
    return dist.FileStore(str(lasting_scratch_folder() / "store"), 1)  # Windows has no other that opens no port.


def _attempt(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """A name that these ranks share, and that no earlier start of the job had.

    torchrun keeps its store over a restart, with the addresses of the dead ranks in it, and each host counts
    restarts for itself. So every rank asks with a new token, which no leftover answer can match.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"stoker/asks/{rank}", token)
        name = store.get(f"stoker/answer/{token}").decode()
        store.set(f"{name}/heard/{rank}", "")
        return name
    name, deadline = f"stoker/{token}", time.monotonic() + timeout.total_seconds()
    for other in range(1, size):
        while not store.check([f"{name}/heard/{other}"]):
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"rank {other} has not started")
            store.set(f"stoker/answer/{store.get(f'stoker/asks/{other}').decode()}", name)
            time.sleep(_POLL_SECONDS / size)
    return name


def _share_threads() -> None:
    """torchrun gives each rank one thread, however many cores there are, unless the user has chosen a number."""
    import psutil

    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return
    with suppress(psutil.Error):
        launcher = psutil.Process().parent()
        if launcher and "OMP_NUM_THREADS" not in launcher.environ():
            torch.set_num_threads(threads_per_rank(int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
