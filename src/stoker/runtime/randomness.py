"""The global generators of Python, NumPy and torch, and those that a model keeps for itself, handled as one."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def seed_everything(seed: int | None = None) -> int:
    """Seed Python, NumPy and torch on every device.

    Args:
        seed: Any whole number. Without one, a fresh one is drawn.

    Returns:
        The seed.

    Example:
        >>> seed_everything(0)
        0
    """
    seed = random.SystemRandom().randrange(2**32) if seed is None else int(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    return seed


def generators_in(*holders: Any) -> list[Any]:
    """The random generators that are attributes of these objects, or of their submodules."""
    parts = (part for each in holders for part in (each.modules() if isinstance(each, torch.nn.Module) else [each]))
    values = (value for part in parts for value in getattr(part, "__dict__", {}).values())
    return list({id(value): value for value in values if type(value) in _GENERATORS}.values())


def random_state(own: Sequence[Any] = ()) -> RandomState:
    """The state of every global generator that this process uses, and of the `own` ones."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state_all()  # The model need not be on the current device.
    if kind := _other_accelerator():
        state[kind] = torch.get_device_module(kind).get_rng_state()
    if own:
        state["own"] = [(_kind_of(generator), _state_of(generator)) for generator in own]
    return state


def set_random_state(state: RandomState, own: Sequence[Any] = ()) -> None:
    """Put the generators back. The state of a device that this machine lacks is passed over."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    if (kind := _other_accelerator()) and kind in state:
        torch.get_device_module(kind).set_rng_state(state[kind])
    for generator, (kind, value) in zip(own, state.get("own", ()), strict=False):
        if kind == _kind_of(generator):
            _set_state(generator, value)


@contextmanager
def forked_random(seed: int | None = None, own: Sequence[Any] = ()) -> Iterator[None]:
    """Use randomness, seeded if asked, without changing what training draws afterwards."""
    state = random_state(own)
    try:
        if seed is not None:
            seed_everything(seed)
            for generator in own:
                _seed(generator, seed)
        yield
    finally:
        set_random_state(state, own)


@cache
def _other_accelerator() -> str | None:
    """The kind of accelerator that this machine has, such as "mps", unless it is CUDA."""
    device = torch.accelerator.current_accelerator()
    return device.type if device and device.type != "cuda" and torch.accelerator.is_available() else None


def _kind_of(generator: Any) -> str:
    return generator.device.type if isinstance(generator, torch.Generator) else type(generator).__name__


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)
