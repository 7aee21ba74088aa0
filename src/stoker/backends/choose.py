"""Finds a back end by name. Each engine is imported only when it is chosen."""

from stoker.backends.base import Backend
from stoker.runtime.errors import InputError, did_you_mean
from stoker.runtime.world import join_world

BACKENDS = ("auto", "ddp", "fsdp", "accelerate", "deepspeed")


def choose_backend(backend: str | Backend = "auto", deepspeed_config: str | None = None) -> Backend:
    """The named back end, joined to the other ranks. One that is already built is returned as it is."""
    if isinstance(backend, Backend):
        return backend
    if backend not in BACKENDS:
        hint = did_you_mean(str(backend), BACKENDS)
        raise InputError(f"Unknown back end {backend!r}.{hint} Choose from: {', '.join(BACKENDS)}.")
    if deepspeed_config and backend not in ("auto", "deepspeed"):
        raise InputError(f"--deepspeed-config is for --backend deepspeed, not {backend}. Leave out one of the two.")
    if deepspeed_config or backend == "deepspeed":
        from stoker.backends.deepspeed.backend import DeepSpeedBackend

        return DeepSpeedBackend(deepspeed_config)
    world = join_world()
    if backend == "accelerate":
        from stoker.backends.accelerate import AccelerateBackend

        return AccelerateBackend(world)
    if world.size == 1:
        return Backend()  # There is nothing to exchange or to shard.
    if backend == "fsdp":
        from stoker.backends.fsdp import FSDPBackend

        return FSDPBackend(world)
    from stoker.backends.ddp import DDPBackend

    return DDPBackend(world)
