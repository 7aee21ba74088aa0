"""The monitors by name, for the command line."""

import re
from collections.abc import Iterable

from stoker.monitors.base import BaseMonitor
from stoker.monitors.system import CPUMemoryMonitor, DiskIOMonitor, MemoryMonitor, NetworkIOMonitor
from stoker.monitors.training import EvalMonitor, LossMonitor, LRMonitor, StepTimeMonitor, TGSMonitor
from stoker.runtime.errors import InputError

MONITORS: dict[str, type[BaseMonitor]] = {
    "step-time": StepTimeMonitor,
    "tgs": TGSMonitor,
    "memory": MemoryMonitor,
    "cpu-memory": CPUMemoryMonitor,
    "loss": LossMonitor,
    "lr": LRMonitor,
    "eval": EvalMonitor,
    "network-io": NetworkIOMonitor,
    "disk-io": DiskIOMonitor,
}


def monitors_by_name(names: Iterable[str]) -> list[BaseMonitor]:
    """One monitor per name. `step-time`, `step_time` and `StepTimeMonitor` are the same name, and `all` is all nine."""
    by_letters = {letters(name): [kind] for name, kind in MONITORS.items()}
    by_letters["all"] = list(MONITORS.values())
    kinds = []
    for name in names:
        if letters(name) not in by_letters:
            raise InputError(f"There is no monitor {name!r}. Choose from: {', '.join(MONITORS)}, all.")
        kinds += by_letters[letters(name)]
    return [kind() for kind in dict.fromkeys(kinds)]


def letters(name: str) -> str:
    """A name without its case, its punctuation, and the endings that may be left off."""
    return re.sub(r"[^a-z0-9]", "", name.lower()).removesuffix("monitor").removesuffix("io")
