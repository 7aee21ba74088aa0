"""A training engine on PyTorch. Names load on first use, so `import stoker` is quick and changes nothing."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "trainer": ["Trainer"],
    "callbacks.base": ["Callback"],
    "optim.schedules": ["get_scheduler"],
    "runtime.randomness": ["seed_everything"],
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    return getattr(import_module(f"stoker.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
