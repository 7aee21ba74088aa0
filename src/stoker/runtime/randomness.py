"""The global generators of Python, NumPy and torch, handled as one."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]


def seed_everything(seed: int | None = None) -> int:
    """Seed Python, NumPy and torch on every device, and return the seed. Without one, a fresh one is drawn."""
    seed = random.SystemRandom().randrange(2**32) if seed is None else int(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    return seed


def random_state() -> RandomState:
    """The state of every global generator that this process uses."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state_all()  # The model need not be on the current device.
    if kind := _other_accelerator():
        state[kind] = torch.get_device_module(kind).get_rng_state()
    return state


def set_random_state(state: RandomState) -> None:
    """Put the generators back. The state of a device that this machine lacks is passed over."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    if (kind := _other_accelerator()) and kind in state:
        torch.get_device_module(kind).set_rng_state(state[kind])


@cache
def _other_accelerator() -> str | None:
    """The kind of accelerator that this machine has, such as "mps", unless it is CUDA."""
    device = torch.accelerator.current_accelerator()
    return device.type if device and device.type != "cuda" and torch.accelerator.is_available() else None


@contextmanager
def forked_random(seed: int | None = None) -> Iterator[None]:
    """Use randomness, seeded if asked, without changing what training draws afterwards."""
    state = random_state()
    try:
        if seed is not None:
            seed_everything(seed)
        yield
    finally:
        set_random_state(state)
