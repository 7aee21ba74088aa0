"""The device of this rank. What would fail on some ranks is refused on all, so that none waits for another."""

import os

import torch

from stoker.jobs.settings import TrainingSettings
from stoker.runtime.device import choose_device
from stoker.runtime.errors import InputError


def own_device(settings: TrainingSettings) -> torch.device:
    name = settings.device
    if settings.nproc > 1 and name.startswith(("cuda:", "mps")):
        raise InputError(
            f"--device {name} is one device, and --nproc {settings.nproc} needs one for each process. "
            "Leave out either. To choose among GPUs, set CUDA_VISIBLE_DEVICES."
        )
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name in ("auto", "cuda") and 0 < gpus < ranks:
        flag = "--nproc" if settings.nproc > 1 else "--nproc-per-node"
        raise InputError(
            f"{ranks} processes need a GPU each, and torch finds {gpus}. Use {flag} {gpus}, or --device cpu."
        )
    return choose_device(name)
