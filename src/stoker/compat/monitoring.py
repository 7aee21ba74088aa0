"""Moved to `stoker.compat.monitors`."""

from stoker.compat.monitors import BaseMonitor, Monitors, get_monitor

__all__ = ["BaseMonitor", "Monitors", "get_monitor"]
