"""How many processor cores this process may use, alone or as one of several ranks."""

import os


def usable_cores() -> int:
    """The cores that this process is allowed on, which a scheduler may make fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_per_rank(local_ranks: int) -> int:
    """An equal share of the physical cores. Two threads on one core only slow arithmetic down."""
    import psutil

    return max(1, min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores()) // local_ranks)
