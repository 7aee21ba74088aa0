"""Gives an engine's `monitor_config` something to record."""

from collections.abc import Mapping
from typing import Any

from stoker.callbacks.base import Callback
from stoker.callbacks.monitoring import Monitors
from stoker.monitors.shared_writer import get_monitor
from stoker.monitors.training import LossMonitor, LRMonitor


def with_monitors(callbacks: list[Callback], config: Mapping[str, Any]) -> list[Callback]:
    """`callbacks`, with their monitors writing where `config` says. If they have none, the loss and rate are added."""
    own = [callback for callback in callbacks if isinstance(callback, Monitors)]
    for monitors in own:
        monitors.fall_back_on(get_monitor(config))
    return callbacks if own else [*callbacks, Monitors([LossMonitor(), LRMonitor()], config)]
