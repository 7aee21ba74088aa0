"""Finds a back end by name."""

from stoker.backends.base import Backend
from stoker.runtime.errors import InputError
from stoker.runtime.world import join_world


def choose_backend(backend: str | Backend = "auto", deepspeed_config: str | None = None) -> Backend:
    """The named back end, joined to the other ranks. One that is already built is returned as it is."""
    if isinstance(backend, Backend):
        return backend
    if backend != "auto" or deepspeed_config or join_world().size > 1:
        raise InputError(f"The back end {backend} is not available.")
    return Backend()
